"""Cameras' pictures into the frame that the model was trained on, and out of it again."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from cosmos25.convert.training_info import Camera, TrainingInfo
from cosmos25.data.frames.pictures import Framing, fit_still
from cosmos25.errors import InputError

Picture = ArrayLike | Image.Image
Frame = Picture | Mapping[str, Picture]  # a whole frame, or each camera's picture by its name
Frames = Frame | Sequence[Frame] | Mapping[str, Sequence[Picture]]  # one, or several along a first axis
FrameArrays = np.ndarray | dict[str, np.ndarray]  # whole frames, or each camera's
ASPECT_TOLERANCE = 0.02


def as_array(values: object, name: str, dtype: type[np.generic] | None = None) -> np.ndarray:
    """Of a tensor, a table or nested lists. `name` is the argument's, for the error."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values  # NumPy has no bf16.
    try:
        return np.asarray(values, dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers ({error})") from error


def as_image(picture: Picture) -> Image.Image:
    if isinstance(picture, Image.Image):
        return picture.convert("RGB")
    pixels = as_array(picture, "a frame")
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[-1] != 3:
        raise InputError(f"a frame must be uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}")
    return Image.fromarray(pixels)


def is_several(frames: Frames) -> bool:
    """Whether there is an axis in front, for a batch or for time."""
    first = next(iter(frames.values()), None) if isinstance(frames, Mapping) else frames
    return isinstance(first, list | tuple) or getattr(first, "ndim", 3) > 3


def unstack(frames: Frames) -> list[Frame]:
    """Along the first axis, which in a dict is that of each camera."""
    if not isinstance(frames, Mapping):
        return _as_list(frames)
    videos = {name: _as_list(video) for name, video in frames.items()}
    lengths = {name: len(video) for name, video in videos.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"every camera must have as many frames, and these have {lengths}")
    return [dict(zip(videos, pictures, strict=True)) for pictures in zip(*videos.values(), strict=True)]


def as_batch(frames: Frames, is_batch: bool) -> list[Frame]:
    return unstack(frames) if is_batch else _as_list([frames])


def _as_list(frames: object) -> list:
    if not isinstance(frames, Iterable):
        raise InputError(f"a batch or a history is a list or an array of frames, and not a {type(frames).__name__}")
    return list(frames)


def to_model_frame(frame: Frame, info: TrainingInfo) -> np.ndarray:
    """At the trained size, framed as the training clips were."""
    height, width, resize = info.framing_options.values()
    if not isinstance(frame, Mapping):
        image = as_image(frame)
        check_is_whole_frame(image.height, image.width, info)
        return fit_still(image, height, width, resize=resize)
    whole = np.zeros((height, width, 3), np.uint8)
    for name, camera in cameras_of(frame, info).items():
        tile = tile_of(whole, camera, info)
        tile[:] = fit_still(as_image(frame[name]), *tile.shape[:2], resize=resize)
    return whole


def to_cameras(video: np.ndarray, first: Mapping[str, Picture], info: TrainingInfo) -> dict[str, np.ndarray]:
    """The inverse of `to_model_frame`, for [frames, height, width, 3]. What a crop cut off stays as in `first`."""
    videos = {}
    for name, camera in cameras_of(first, info).items():
        background = fit_still(as_image(first[name]), camera.height, camera.width, resize=True)
        videos[name] = np.repeat(background[None], len(video), axis=0)
        tiles = tile_of(video, camera, info)
        height, width = _size_in_camera(tiles.shape[1], tiles.shape[2], camera, info)
        for picture, tile in zip(videos[name], tiles, strict=True):
            predicted_part = Framing().upright_crop(picture, height, width)
            predicted_part[:] = fit_still(Image.fromarray(tile), height, width, resize=True)
    return videos


def _size_in_camera(height: int, width: int, camera: Camera, info: TrainingInfo) -> tuple[int, int]:
    """Of the part of the camera's own picture that a tile of this size shows."""
    if info.framing_options["resize"]:
        return camera.height, camera.width
    scale = min(camera.height / height, camera.width / width)
    return round(height * scale), round(width * scale)


def check_is_whole_frame(height: float, width: float, info: TrainingInfo) -> None:
    """A picture in the proportions of one tiled camera, and not of the frame, is taken for that camera's."""

    def has_aspect_of(other: Camera | TrainingInfo) -> bool:
        return math.isclose(width * (other.height or 0), height * (other.width or 0), rel_tol=ASPECT_TOLERANCE)

    if any(has_aspect_of(camera) for camera in info.tiles) and not has_aspect_of(info):
        raise _unnamed_cameras_error(info)


def check_is_batch(frames: Sequence[Frame], info: TrainingInfo) -> None:
    """A list with a picture for each tiled camera is not taken for a batch, unless they are surely whole frames."""
    pictures = [frame for frame in frames if not isinstance(frame, Mapping)]
    if not len(frames) == len(pictures) == len(info.tiles):
        return
    camera_sizes = {(camera.width, camera.height) for camera in info.tiles}
    whole_sizes = {(info.width, info.height)} - camera_sizes
    if any(as_image(picture).size not in whole_sizes for picture in pictures):
        raise _unnamed_cameras_error(info)


def _unnamed_cameras_error(info: TrainingInfo) -> InputError:
    names = [camera.short_name for camera in info.tiles]
    return InputError(
        f"this model sees the cameras {names} in one frame. Name each picture, as in --image {names[0]}=FILE"
        f" or in a dict, or pass whole tiled frames of {info.height}x{info.width} in one array"
    )


def known_cameras(info: TrainingInfo) -> tuple[Camera, ...]:
    """Where the dataset named none, the whole frame is one."""
    return info.cameras or (Camera("image", info.height or 0, info.width or 0),)


def cameras_of(frame: Mapping[str, object], info: TrainingInfo) -> dict[str, Camera]:
    """By the names in `frame`, which are whole or the last part."""
    cameras = known_cameras(info)
    by_any_name = {camera.name.rpartition(".")[2]: camera for camera in cameras}
    by_any_name |= {name: camera for camera in cameras for name in (camera.short_name, camera.name)}
    found = {name: by_any_name[name] for name in frame if name in by_any_name}
    num_needed = len(info.tiles) or 1
    if not len(frame) == len(set(found.values())) == num_needed:
        which = "all" if info.tiles else "one"
        names = [camera.name for camera in cameras]
        raise InputError(f"this model takes a whole frame, or {which} of {names} by name, and not {list(frame)}")
    return found


def tile_of(frames: np.ndarray, camera: Camera, info: TrainingInfo) -> np.ndarray:
    """The camera's part of [..., height, width, 3], as a view."""
    grid = info.tiles or [camera]
    height = frames.shape[-3] // (max(tile.row for tile in grid) + 1)
    width = frames.shape[-2] // (max(tile.column for tile in grid) + 1)
    top = camera.row * height
    left = camera.column * width
    return frames[..., top : top + height, left : left + width, :]
