"""Cameras' pictures into the frame that the model was trained on, and out of it again."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from cosmos25.convert.training_info import Camera, TrainingInfo
from cosmos25.data.frames.pictures import Framing, fit_still
from cosmos25.data.frames.video import probe, read_clip, read_last_frames
from cosmos25.data.samples import ClipError
from cosmos25.errors import InputError

Picture = ArrayLike | Image.Image
View = Picture | Mapping[str, Picture]  # a whole frame, or each camera's picture by its name
Views = Any  # one view, or several: in a list, in an array, or in a dict of either


def as_array(values: object) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values  # NumPy has no bf16
    return np.asarray(values)


def as_image(picture: Picture) -> Image.Image:
    if isinstance(picture, Image.Image):
        return picture.convert("RGB")
    pixels = as_array(picture)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[-1] != 3:
        raise InputError(f"a frame must be uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}")
    return Image.fromarray(pixels)


def is_several(views: object) -> bool:
    """Whether there is an axis in front, for a batch or for time."""
    first = next(iter(views.values()), None) if isinstance(views, Mapping) else views
    return isinstance(first, list | tuple) or getattr(first, "ndim", 3) > 3


def unstack(views: Views) -> list:
    """Along the first axis, which in a dict is that of each camera."""
    if isinstance(views, Mapping):
        return [dict(zip(views, each, strict=True)) for each in zip(*views.values(), strict=True)]
    return list(views)


def framed(view: View, info: TrainingInfo) -> np.ndarray:
    """At the trained size, framed as the training clips were."""
    height, width, resize = info.framing_options.values()
    if not isinstance(view, Mapping):
        image = as_image(view)
        _check_whole(image.size, info)
        return fit_still(image, height, width, resize=resize)
    frame = np.zeros((height, width, 3), np.uint8)
    for name, camera in cameras_of(view, info).items():
        tile = tile_of(frame, camera, info)
        tile[:] = fit_still(as_image(view[name]), *tile.shape[:2], resize=resize)
    return frame


def read_views(
    start: Path | dict[str, Path], most: int, info: TrainingInfo, *, from_the_end: bool = True
) -> list[View]:
    """A picture, or up to so many frames of a video at the trained rate. Named cameras keep their own sizes."""
    if isinstance(start, dict):
        clips = {}
        for name, camera in cameras_of(start, info).items():
            alone = TrainingInfo(
                height=camera.height, width=camera.width, fps=info.fps, framing="resize" if info.tiles else None
            )
            clips[name] = read_views(start[name], most, alone, from_the_end=from_the_end)
        count = min(map(len, clips.values()))
        return unstack({name: frames[-count:] for name, frames in clips.items()})
    try:
        facts, fps = probe(start), info.fps or 16
        _check_whole((facts.width, facts.height), info)
        read = read_last_frames if from_the_end else read_clip
        count = 1 if facts.is_still else min(most, facts.frames_at(fps))
        return list(read(start, num_frames=count, fps=fps, **info.framing_options))
    except ClipError as error:
        raise InputError(f"cannot start a video from {start}: {error}") from error


def _check_whole(size: tuple[float, float], info: TrainingInfo) -> None:
    """A picture in the proportions of one tiled camera, and not of the frame, is taken for that camera's."""

    def has_shape_of(other: Camera | TrainingInfo) -> bool:
        return math.isclose(size[0] * (other.height or 0), size[1] * (other.width or 0), rel_tol=0.02)

    if any(map(has_shape_of, info.tiles)) and not has_shape_of(info):
        raise one_camera_error(info)


def one_camera_error(info: TrainingInfo) -> InputError:
    names = [camera.short_name for camera in info.tiles]
    return InputError(
        f"this model sees the cameras {names} in one frame. Name each picture, as in --image {names[0]}=FILE"
        f" or in a dict, or pass whole tiled frames of {info.height}x{info.width} in one array"
    )


def cameras_of(view: Mapping[str, object], info: TrainingInfo) -> dict[str, Camera]:
    """By the names in `view`, which are whole or the last part."""
    cameras = info.cameras or (Camera("image", info.height or 0, info.width or 0),)
    known = {name: camera for camera in cameras for name in (camera.short_name, camera.name)}
    found = {name: known[name] for name in view if name in known}
    if not len(view) == len(set(found.values())) == (len(info.tiles) or 1):
        wanted = f"{'all' if info.tiles else 'one'} of {[camera.name for camera in cameras]}"
        raise InputError(f"this model takes a whole frame, or {wanted} by name, and not {list(view)}")
    return found


def tile_of(frames: np.ndarray, camera: Camera, info: TrainingInfo) -> np.ndarray:
    """The camera's part of [..., height, width, 3], as a view."""
    grid = info.tiles or [camera]
    height = frames.shape[-3] // (max(each.row for each in grid) + 1)
    width = frames.shape[-2] // (max(each.column for each in grid) + 1)
    top, left = camera.row * height, camera.column * width
    return frames[..., top : top + height, left : left + width, :]


def by_camera(video: np.ndarray, first: Mapping[str, Picture], info: TrainingInfo) -> dict[str, np.ndarray]:
    """The inverse of `framed`, for [frames, height, width, 3]. What a crop cut off stays as it is in `first`."""
    videos = {}
    for name, camera in cameras_of(first, info).items():
        still = fit_still(as_image(first[name]), camera.height, camera.width, resize=True)
        videos[name] = np.repeat(still[None], len(video), axis=0)
        tiles = tile_of(video, camera, info)
        size = camera.height, camera.width
        if not info.framing_options["resize"]:
            scale = min(np.divide(size, tiles.shape[1:3]))
            size = round(tiles.shape[1] * scale), round(tiles.shape[2] * scale)
        for picture, tile in zip(videos[name], tiles, strict=True):
            Framing().upright_crop(picture, *size)[:] = fit_still(Image.fromarray(tile), *size, resize=True)
    return videos
