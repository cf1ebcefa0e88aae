"""A stored picture as the model sees it: upright, in 8-bit SDR RGB, scaled to cover and cropped at the center."""

import io
from functools import cache
from typing import BinaryIO, NamedTuple

import av
import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorRange, Interpolation
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from cosmos25.data.samples import ClipError

# Far above what real datasets hold.
MAX_FRAME_SIDE = 16_384
MAX_FRAME_PIXELS = 8_192 * 8_192
STILL_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF")
STILL_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"BM", b"II*\0", b"MM\0*")
# Pillow reports damage in all of these ways.
PILLOW_ERRORS = (OSError, SyntaxError, ValueError, EOFError, ImageCms.PyCMSError)
REFERENCE_WHITE_NITS = 203.0  # ITU-R BT.2408
PEAK_NITS = 1000.0
KNEE = 0.3  # Light below this share of the reference white passes unchanged.
DISPLAY_GAMMA = 2.4  # ITU-R BT.1886

BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
P3_TO_BT709 = np.array([[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]], np.float32)

# The numbers of primaries, transfer curves and color matrices in ITU-T H.273.
TO_BT709 = {1: np.eye(3, dtype=np.float32), 12: P3_TO_BT709}  # BT.709 itself, and Display P3
PQ = 16
HLG = 18
HDR_CURVES = {PQ, HLG}
UNTAGGED = 2
RESERVED = 3
YCGCO = 8
CONSTANT_LUMINANCE = 10
ICTCP = 14
RARE_MATRICES = {RESERVED, YCGCO, *range(CONSTANT_LUMINANCE, 256)}
YCGCO_TO_RGB = np.array([[1, -1, 1], [1, 1, 0], [1, -1, -1]])
BT601_TO_RGB = np.array([[1, 0, 1.402], [1, -0.3441, -0.7141], [1, 1.772, 0]])
BT2020_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
LMS_TO_ICTCP = {  # By whether the curve is HLG.
    False: np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096,
    True: np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096,
}

# swscale's flags, which PyAV names only from version 18
ACCURATE_RND = 0x40000
FULL_CHR_H_INT = 0x2000
# swscale widens its kernel with the ratio, so shrinking is antialiased.
ACCURATE_BICUBIC = Interpolation.BICUBIC | ACCURATE_RND | FULL_CHR_H_INT
IS_OLD_PYAV = not hasattr(VideoFrame, "color_trc")  # Below version 17. LeRobot needs 15.
# An old PyAV scales on one thread anyway. It takes every matrix for BT.601 unless the result's is said to differ.
REFORMAT: dict = {"dst_colorspace": RESERVED} if IS_OLD_PYAV else {"threads": 1}


def check_frame_size(width: int, height: int) -> None:
    if max(width, height) > MAX_FRAME_SIDE or width * height > MAX_FRAME_PIXELS:
        raise ClipError(
            f"its frames are {width}x{height}, past the limit of {MAX_FRAME_SIDE} a side or {MAX_FRAME_PIXELS:,} pixels"
        )


class Framing(NamedTuple):
    """What a file says about showing its pictures. The flips apply after the transposition."""

    pixel_aspect: float = 1.0
    transposed: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    @classmethod
    def from_display_matrix(cls, matrix: bytes, pixel_aspect: float) -> "Framing":
        # A stored point (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        if abs(b) > abs(a):
            return cls(pixel_aspect, transposed=True, flip_rows=b < 0, flip_columns=c < 0)
        return cls(pixel_aspect, flip_rows=d < 0, flip_columns=a < 0)

    def shown_size(self, stored_height: int, stored_width: int) -> tuple[float, float]:
        size = (float(stored_height), stored_width * self.pixel_aspect)
        return size[::-1] if self.transposed else size

    def cover_size(
        self, stored_height: int, stored_width: int, height: int, width: int, *, resize: bool = False
    ) -> tuple[int, int]:
        """The (height, width) to scale the stored picture to, so that once upright it just covers the wanted size.

        With `resize` it takes exactly that size, and nothing is cropped.
        """
        if resize:
            return (width, height) if self.transposed else (height, width)
        shown_height, shown_width = self.shown_size(stored_height, stored_width)
        scale = max(height / shown_height, width / shown_width)
        size = (
            max(height, round(shown_height * scale)),
            max(width, round(shown_width * scale)),
        )
        if max(size) > MAX_FRAME_SIDE:
            raise ClipError(f"its frames, {shown_width:.0f}x{shown_height:.0f}, are too narrow for {width}x{height}")
        return size[::-1] if self.transposed else size

    def upright_crop(self, picture: np.ndarray, height: int, width: int) -> np.ndarray:
        if self.transposed:
            picture = picture.swapaxes(0, 1)
        if self.flip_rows:
            picture = picture[::-1]
        if self.flip_columns:
            picture = picture[:, ::-1]
        top = (picture.shape[0] - height) // 2
        left = (picture.shape[1] - width) // 2
        return picture[top : top + height, left : left + width]


def is_still(head: bytes) -> bool:
    """Judge by a file's first 12 bytes, as names lie and embedded files have none."""
    return head.startswith(STILL_SIGNATURES) or head[8:12] == b"WEBP" or head[4:12] == b"ftypavif"


def open_still(file: BinaryIO) -> Image.Image:
    try:
        image = Image.open(file, formats=STILL_FORMATS)
        check_frame_size(*image.size)
        # A phone's JPEG, or a TIFF, may hold further pictures too, but they are no animation.
        if image.format in ("PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False):
            raise ClipError(f"an animated {image.format} is not read: convert it to a video")
        return _to_srgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError as error:
        raise ClipError(f"the image is past the limit of {MAX_FRAME_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise ClipError("the image is damaged") from error
    except PILLOW_ERRORS as error:
        raise ClipError(f"the image is damaged ({error})") from error


def fit_still(image: Image.Image, height: int, width: int, *, resize: bool = False) -> np.ndarray:
    framing = Framing()
    cover_height, cover_width = framing.cover_size(image.height, image.width, height, width, resize=resize)
    scaled = image.resize((cover_width, cover_height), Image.Resampling.BICUBIC)
    return framing.upright_crop(np.asarray(scaled), height, width)


def _to_srgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255.
        high_bytes = (np.asarray(image) >> 8).astype(np.uint8)
        return Image.fromarray(high_bytes).convert("RGB")
    profile = image.info.get("icc_profile") or b""
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    profile_mode = profile[16:20].strip()  # the color space that it describes
    if image.mode in ("RGB", "CMYK") and profile_mode == image.mode.encode():
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")


def on_white(frame: VideoFrame) -> VideoFrame | None:
    """A frame that has transparent pixels, laid on white as stills are. None for any other."""
    has_alpha = any(component.is_alpha for component in frame.format.components)
    if not has_alpha or frame.colorspace in RARE_MATRICES:
        return None
    pixels = frame.to_ndarray(
        format="rgba",
        src_color_range=frame.color_range,
        # Before this version, the fast path to RGBA overruns its buffer or leaves columns unwritten at some widths.
        interpolation=ACCURATE_BICUBIC if av.__version__ < "18.1.1" else None,
        **REFORMAT,
    )
    if pixels[..., 3].min() == 255:
        return None
    opacity = pixels[..., 3:] / np.float32(255)
    blended = pixels[..., :3] * opacity + 255 * (1 - opacity)
    return VideoFrame.from_ndarray((blended + 0.5).astype(np.uint8), "rgb24")


def from_rare_matrix(frame: VideoFrame, size: tuple[int, int], interpolation: int, transfer: int) -> VideoFrame:
    """swscale refuses these matrices. Told that it is a common one, it still scales the three planes."""
    matrix = frame.colorspace
    if matrix not in (RESERVED, YCGCO, CONSTANT_LUMINANCE, ICTCP):
        raise ClipError(f"its color matrix, number {matrix} of H.273, is not supported: convert it to BT.709")
    frame.colorspace = UNTAGGED
    try:
        codes = frame.reformat(
            height=size[0],
            width=size[1],
            # An old PyAV leaves the range as it is where it can copy the planes.
            format="ayuv64le" if IS_OLD_PYAV else "yuv444p16le",
            src_color_range=frame.color_range or ColorRange.MPEG,
            dst_color_range=ColorRange.JPEG,
            interpolation=interpolation,
            **REFORMAT,
        ).to_ndarray(format="yuv444p16le")
    finally:
        frame.colorspace = matrix
    signal = codes / np.float32(65535) - np.array([0, 0.5, 0.5], np.float32)
    rgb = _rare_to_rgb(signal, matrix, transfer)
    return VideoFrame.from_ndarray(_to_16_bits(rgb), "rgb48le")


def _to_16_bits(signal: np.ndarray) -> np.ndarray:
    return (np.clip(signal, 0, 1) * 65535 + 0.5).astype(np.uint16)


def _rare_to_rgb(signal: np.ndarray, matrix: int, transfer: int) -> np.ndarray:
    """By ITU-T H.273. Two of the matrices mix linear light, so they pass through the transfer curve and back."""
    curve = _light_table(transfer)

    def to_light(signal: np.ndarray) -> np.ndarray:
        return curve[_to_16_bits(signal)]

    def from_light(light: np.ndarray) -> np.ndarray:
        return np.searchsorted(curve, light.astype(np.float32)) / 65535

    if matrix == CONSTANT_LUMINANCE:
        luma, blue, red = np.moveaxis(signal, -1, 0)
        blue = luma + blue * np.where(blue <= 0, 1.9404, 1.5816)
        red = luma + red * np.where(red <= 0, 1.7184, 0.9936)
        red_share, green_share, blue_share = BT2020_LUMINANCE
        green_light = (to_light(luma) - red_share * to_light(red) - blue_share * to_light(blue)) / green_share
        return np.stack([red, from_light(green_light), blue], axis=-1)
    if matrix == ICTCP:
        to_lms = np.linalg.inv(LMS_TO_ICTCP[transfer == HLG])
        cones = to_light(signal @ to_lms.T)
        return from_light(cones @ np.linalg.inv(BT2020_TO_LMS).T)
    return signal @ (YCGCO_TO_RGB if matrix == YCGCO else BT601_TO_RGB).T


def tone_map(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Map 16-bit PQ or HLG RGB to 8-bit BT.709. The curve is fixed, so that no clip flickers."""
    light = _light_table(transfer)[signal]
    if transfer == HLG:
        # HLG codes the scene's light; a 1000-nit display shows it with a system gamma of 1.2.
        light *= (light @ BT2020_LUMINANCE)[..., None] ** 0.2 * (PEAK_NITS / REFERENCE_WHITE_NITS)
    light = np.maximum(light @ TO_BT709.get(primaries, BT2020_TO_BT709).T, 0)
    # One gain for all three channels keeps the hue.
    red, green, blue = np.moveaxis(light, -1, 0)
    brightest = np.maximum(np.maximum(red, green), np.maximum(blue, KNEE))
    light *= (_roll_off(brightest) / brightest)[..., None]
    return (np.minimum(light, 1) ** (1 / DISPLAY_GAMMA) * 255 + 0.5).astype(np.uint8)


def _roll_off(light: np.ndarray) -> np.ndarray:
    """The Möbius curve that leaves the knee with slope 1 and takes the peak to 1."""
    bend = 1 / (1 - KNEE) - 1 / (PEAK_NITS / REFERENCE_WHITE_NITS - KNEE)
    return KNEE + (light - KNEE) / (1 + bend * (light - KNEE))


@cache
def _light_table(transfer: int) -> np.ndarray:
    """Linear light for each 16-bit code, by ITU-R BT.2100: in reference whites for PQ, else from 0 to 1."""
    code = np.linspace(0, 1, 2**16)
    if transfer == PQ:
        root = code ** (32 / 2523)
        nits = 10_000 * (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
        light = nits / REFERENCE_WHITE_NITS
    elif transfer == HLG:
        bright = (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(code <= 0.5, code**2 / 3, bright)
    else:  # the camera's curve of BT.709 and BT.2020
        bright = ((code + 0.099297) / 1.099297) ** (1 / 0.45)
        light = np.where(code < 0.081243, code / 4.5, bright)
    return light.astype(np.float32)
