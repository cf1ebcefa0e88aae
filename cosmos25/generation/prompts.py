"""What to make videos of: prompts from flags or a file, with their settings and their first frames."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from cosmos25.data.frames.video import read_clip, read_last_frames
from cosmos25.data.samples import ClipError
from cosmos25.errors import fail
from cosmos25.generation.prompt_files import SMALLEST, Entry, checked_prompt, read_prompt_file
from cosmos25.model.clip_shape import check_clip_shape

MAX_STEPS = 1000  # the scheduler has no more timesteps
VIDEO_CONDITION_FRAMES = 5  # two latent frames


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """All that decides a video, but for the model."""

    prompt: str
    height: int
    width: int
    num_frames: int
    num_inference_steps: int
    guidance_scale: float
    seed: int = 0
    first_frames: np.ndarray | None = None  # uint8 [frames, height, width, 3] to go on from
    negative_prompt: str | None = None  # in place of the usual one
    name: str | None = None  # for the file, in place of the prompt's first words
    total_frames: int | None = None  # of a video that is made in chunks of `num_frames`
    fps: float = 16
    video_path: str | None = None  # where `first_frames` are the end of a video

    @property
    def digest(self) -> str:
        settings = [self.prompt, *(getattr(self, name) for name in SMALLEST)]
        settings += [self.negative_prompt] if self.negative_prompt else []
        pixels = b"" if self.first_frames is None else self.first_frames.tobytes()
        return xxhash.xxh32_hexdigest(ascii(settings).encode() + pixels)


def read_entries(prompts: list[str] | None, file: str | Path | None) -> list[Entry]:
    """Each prompt with the settings that its file gives it."""
    typed: list[Entry] = [{"prompt": checked_prompt(prompt, "a prompt")} for prompt in prompts or ()]
    return typed + (read_prompt_file(Path(file)) if file else [])


def make_request(entry: Entry, defaults: dict[str, Any]) -> Request:
    """Fill an entry's gaps from `defaults`, and read the frames that it starts from."""
    settings = defaults | entry
    image, video = settings.pop("image_path", None), settings.pop("video_path", None)
    video_frames = settings.pop("video_frames", VIDEO_CONDITION_FRAMES)
    size = {"height": settings["height"], "width": settings["width"]}
    check_clip_shape(**size, num_frames=settings["num_frames"])
    if settings["num_inference_steps"] > MAX_STEPS:
        fail(f"num_inference_steps {settings['num_inference_steps']} is past the limit of {MAX_STEPS}")
    if (settings.get("total_frames") or 0) > settings["num_frames"] and settings[
        "num_frames"
    ] <= VIDEO_CONDITION_FRAMES:
        fail(f"each chunk repeats {VIDEO_CONDITION_FRAMES} frames, so a longer video needs num_frames of 9 or more")
    if not image and not video:
        return Request(**settings)
    count = 1 if image else video_frames
    if min(settings["num_frames"], settings.get("total_frames") or math.inf) <= count:
        fail(f"{image or video} fills {count} of the frames, leaving none to make: ask for {count + 4} or more")
    try:
        read = read_clip if image else read_last_frames
        frames = read(Path(image or video), **size, num_frames=count, fps=settings.get("fps", Request.fps))
    except ClipError as error:
        fail(f"cannot start a video from {image or video}: {error}")
    return Request(**settings, first_frames=frames, video_path=None if image else str(video))
