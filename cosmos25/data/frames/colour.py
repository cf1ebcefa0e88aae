"""Turn decoded frames into 8-bit SDR RGB, by the range, matrix and transfer curve that they are tagged with."""

from functools import cache

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc

from cosmos25.data.samples import ClipError

REFERENCE_WHITE_NITS = 203.0  # ITU-R BT.2408
PEAK_NITS = 1000.0
KNEE = 0.3  # Light below this share of the reference white passes unchanged.
DISPLAY_GAMMA = 2.4  # ITU-R BT.1886

BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
P3_TO_BT709 = np.array([[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]], np.float32)
TO_BT709: dict[int, np.ndarray] = {
    ColorPrimaries.BT709: np.eye(3, dtype=np.float32),
    ColorPrimaries.SMPTE432: P3_TO_BT709,
}

HDR_CURVES = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)

# The numbers of colour matrices in ITU-T H.273.
UNTAGGED, RESERVED, YCGCO, CONSTANT_LUMINANCE, ICTCP = 2, 3, 8, 10, 14
RARE_MATRICES = {RESERVED, YCGCO, *range(CONSTANT_LUMINANCE, 256)}
YCGCO_TO_RGB = np.array([[1, -1, 1], [1, 1, 0], [1, -1, -1]])
BT601_TO_RGB = np.array([[1, 0, 1.402], [1, -0.3441, -0.7141], [1, 1.772, 0]])
BT2020_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
LMS_TO_ICTCP = {  # By whether the curve is HLG.
    False: np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096,
    True: np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096,
}


def on_white(frame: VideoFrame) -> VideoFrame | None:
    """A frame that has transparent pixels, laid on white as stills are. None for any other."""
    if frame.colorspace in RARE_MATRICES or not any(component.is_alpha for component in frame.format.components):
        return None
    pixels = frame.reformat(format="rgba", src_color_range=frame.color_range, threads=1).to_ndarray()
    if pixels[..., 3].min() == 255:
        return None
    opacity = pixels[..., 3:] / np.float32(255)
    return VideoFrame.from_ndarray((pixels[..., :3] * opacity + 255 * (1 - opacity) + 0.5).astype(np.uint8), "rgb24")


def from_rare_matrix(frame: VideoFrame, size: tuple[int, int], interpolation: int) -> VideoFrame:
    """swscale refuses these matrices. Told that it is a common one, it still scales the three planes."""
    matrix = frame.colorspace
    if matrix not in (RESERVED, YCGCO, CONSTANT_LUMINANCE, ICTCP):
        raise ClipError(f"its colour matrix, number {matrix} of H.273, is not supported: convert it to BT.709")
    frame.colorspace = UNTAGGED
    try:
        planes = frame.reformat(
            height=size[0],
            width=size[1],
            format="yuv444p16le",
            src_color_range=frame.color_range or ColorRange.MPEG,
            dst_color_range=ColorRange.JPEG,
            interpolation=interpolation,
            threads=1,
        ).planes
    finally:
        frame.colorspace = matrix
    codes = [np.frombuffer(memoryview(plane), "<u2").reshape(size[0], -1)[:, : size[1]] for plane in planes]
    signal = np.stack(codes, axis=-1) / np.float32(65535) - np.array([0, 0.5, 0.5], np.float32)
    rgb = _rare_to_rgb(signal, matrix, frame.color_trc)
    return VideoFrame.from_ndarray((np.clip(rgb, 0, 1) * 65535 + 0.5).astype(np.uint16), "rgb48le")


def _rare_to_rgb(signal: np.ndarray, matrix: int, transfer: int) -> np.ndarray:
    """By ITU-T H.273. Two of the matrices mix linear light, so they pass through the transfer curve and back."""
    curve = _light_table(transfer)

    def light(coded: np.ndarray) -> np.ndarray:
        return curve[(np.clip(coded, 0, 1) * 65535 + 0.5).astype(np.uint16)]

    if matrix == CONSTANT_LUMINANCE:
        luma, blue, red = np.moveaxis(signal, -1, 0)
        blue = luma + blue * np.where(blue <= 0, 1.9404, 1.5816)
        red = luma + red * np.where(red <= 0, 1.7184, 0.9936)
        red_share, green_share, blue_share = BT2020_LUMINANCE
        green = (light(luma) - red_share * light(red) - blue_share * light(blue)) / green_share
        return np.stack([red, np.searchsorted(curve, green.astype(np.float32)) / 65535, blue], axis=-1)
    if matrix == ICTCP:
        cones = light(signal @ np.linalg.inv(LMS_TO_ICTCP[transfer == ColorTrc.ARIB_STD_B67]).T)
        return np.searchsorted(curve, (cones @ np.linalg.inv(BT2020_TO_LMS).T).astype(np.float32)) / 65535
    return signal @ (YCGCO_TO_RGB if matrix == YCGCO else BT601_TO_RGB).T


def tone_map(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Map 16-bit PQ or HLG RGB to 8-bit BT.709. The curve is fixed, so that no clip flickers."""
    light = _light_table(transfer)[signal]
    if transfer == ColorTrc.ARIB_STD_B67:
        # HLG codes the scene's light; a 1000-nit display shows it with a system gamma of 1.2.
        light *= (light @ BT2020_LUMINANCE)[..., None] ** 0.2 * (PEAK_NITS / REFERENCE_WHITE_NITS)
    light = np.maximum(light @ TO_BT709.get(primaries, BT2020_TO_BT709).T, 0)
    # One gain for all three channels keeps the hue.
    brightest = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], KNEE))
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
    if transfer == ColorTrc.SMPTE2084:
        root = code ** (32 / 2523)
        nits = 10_000 * (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
        light = nits / REFERENCE_WHITE_NITS
    elif transfer != ColorTrc.ARIB_STD_B67:  # The camera's curve of BT.709 and BT.2020.
        light = np.where(code < 0.081243, code / 4.5, ((code + 0.099297) / 1.099297) ** (1 / 0.45))
    else:
        light = np.where(code <= 0.5, code**2 / 3, (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return light.astype(np.float32)
