"""Turn decoded frames into 8-bit SDR RGB, by the range, matrix and transfer curve that they are tagged with."""

from functools import cache

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorPrimaries, ColorTrc, Interpolation, VideoReformatter

from cosmos25.data.frames.framing import Framing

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

ACCURATE_RND, FULL_CHR_H_INT = 0x40000, 0x2000  # swscale's flags, which PyAV names only from version 18
# swscale widens its kernel with the ratio, so shrinking is antialiased.
RESIZE = Interpolation.BICUBIC | ACCURATE_RND | FULL_CHR_H_INT


def render(frame: VideoFrame, scaler: VideoReformatter, framing: Framing, height: int, width: int) -> np.ndarray:
    """The frame as the model sees it: uint8 [height, width, 3]."""
    is_hdr = frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
    size = framing.cover_size(frame.height, frame.width, height, width)
    # At its own size a frame takes swscale's default path, and so equals what ffmpeg and other loaders give.
    is_plain = size == (frame.height, frame.width) and not is_hdr
    scaled = scaler.reformat(
        frame,
        height=size[0],
        width=size[1],
        format="rgb48le" if is_hdr else "rgb24",
        src_color_range=frame.color_range,
        interpolation=Interpolation.BICUBIC if is_plain else RESIZE,
        threads=1,
    )
    picture = framing.upright_crop(scaled.to_ndarray(), height, width)
    return tone_map(picture, frame.color_trc, frame.color_primaries) if is_hdr else picture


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
    picture: np.ndarray = (np.minimum(light, 1) ** (1 / DISPLAY_GAMMA) * 255 + 0.5).astype(np.uint8)
    return picture


def _roll_off(light: np.ndarray) -> np.ndarray:
    """The Möbius curve that leaves the knee with slope 1 and takes the peak to 1."""
    bend = 1 / (1 - KNEE) - 1 / (PEAK_NITS / REFERENCE_WHITE_NITS - KNEE)
    return KNEE + (light - KNEE) / (1 + bend * (light - KNEE))


@cache
def _light_table(transfer: int) -> np.ndarray:
    """Linear light for each 16-bit code, by ITU-R BT.2100: in reference whites for PQ, from 0 to 1 for HLG."""
    code = np.linspace(0, 1, 2**16)
    if transfer == ColorTrc.SMPTE2084:
        root = code ** (32 / 2523)
        nits = 10_000 * (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
        light: np.ndarray = nits / REFERENCE_WHITE_NITS
    else:
        light = np.where(code <= 0.5, code**2 / 3, (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return light.astype(np.float32)
