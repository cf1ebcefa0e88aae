"""Read a still image as one upright sRGB frame."""

import io
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from cosmos25.data.frames.framing import MAX_FRAME_PIXELS, Framing, check_frame_size
from cosmos25.data.samples import ClipError

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF")
SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"BM", b"II*\0", b"MM\0*")
# Pillow reports damage in all of these ways.
DAMAGE = (OSError, SyntaxError, ValueError, EOFError, ImageCms.PyCMSError)


def is_still(head: bytes) -> bool:
    """Judge by a file's first 12 bytes, as names lie and embedded files have none."""
    return head.startswith(SIGNATURES) or head[8:12] == b"WEBP" or head[4:12] == b"ftypavif"


def open_still(file: BinaryIO) -> Image.Image:
    try:
        image = Image.open(file, formats=FORMATS)
        check_frame_size(*image.size)
        # A phone's JPEG, or a TIFF, may hold further pictures too, but they are no animation.
        if image.format in ("PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False):
            raise ClipError(f"an animated {image.format} is not read: convert it to a video")
        return _to_srgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError as error:
        raise ClipError(f"the image is past the limit of {MAX_FRAME_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise ClipError("the image is damaged") from error
    except DAMAGE as error:
        raise ClipError(f"the image is damaged ({error})") from error


def fit_still(image: Image.Image, height: int, width: int, *, stretch: bool = False) -> np.ndarray:
    framing = Framing()
    cover_height, cover_width = framing.cover_size(image.height, image.width, height, width, stretch=stretch)
    scaled = image.resize((cover_width, cover_height), Image.Resampling.BICUBIC)
    return framing.upright_crop(np.asarray(scaled), height, width)


def _to_srgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    # Bytes 16 to 20 of a profile name the colour space that it describes.
    if profile and image.mode in ("RGB", "CMYK") and profile[16:20].strip() == image.mode.encode():
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")
