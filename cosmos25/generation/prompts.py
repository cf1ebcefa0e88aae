"""What to make videos of: prompts from flags or a file, with their settings and their first frames."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.frames.video import too_short
from cosmos25.errors import InputError
from cosmos25.generation.cameras import framed, read_views
from cosmos25.generation.extras import Extras
from cosmos25.generation.prompt_files import SMALLEST, Entry, checked_prompt, read_prompt_file
from cosmos25.generation.rollout import fit_context
from cosmos25.model.clip_shape import check_clip_shape
from cosmos25.storage.text_files import FormatError

logger = logging.getLogger(__name__)
MAX_STEPS = 1000  # the scheduler has no more timesteps
VIDEO_CONDITION_FRAMES = 5  # two latent frames


@dataclass(frozen=True, eq=False)
class Request:
    """All that decides a video, but for the model."""

    prompt: str
    height: int
    width: int
    num_frames: int
    num_inference_steps: int
    guidance_scale: float
    seed: int = 0
    first_frames: np.ndarray | None = None  # uint8 [frames, height, width, 3] to continue
    negative_prompt: str | None = None  # in place of the usual one
    name: str | None = None  # for the file, in place of the prompt's first words
    total_frames: int | None = None  # of a video that is made in chunks of `num_frames`
    fps: float = 16
    video_path: str | None = None  # where `first_frames` are the end of a video
    extras: Extras | None = None
    first_frame_number: int = 0  # of this chunk, in the whole video
    contexts: Sequence[int] = (1, VIDEO_CONDITION_FRAMES)  # the numbers of frames that the model can start from

    @property
    def settings(self) -> dict[str, object]:
        """What videos.jsonl says of it."""
        left_out = ("first_frames", "extras", "first_frame_number", "contexts")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    @property
    def digest(self) -> str:
        settings = [self.prompt, *(getattr(self, name) for name in SMALLEST)]
        settings += [self.negative_prompt] if self.negative_prompt else []
        pixels = b"" if self.first_frames is None else self.first_frames.tobytes()
        return xxhash.xxh32_hexdigest(ascii(settings).encode() + pixels)


def read_entries(prompts: list[str] | None, file: str | Path | None) -> list[Entry]:
    """Each prompt with the settings that its file gives it."""
    try:
        typed: list[Entry] = [{"prompt": checked_prompt(prompt, "a prompt")} for prompt in prompts or ()]
        return typed + (read_prompt_file(Path(file)) if file else [])
    except FormatError as error:
        raise InputError(str(error)) from error


def make_request(entry: Entry, defaults: dict[str, Any], info: TrainingInfo | None = None) -> Request:
    """Fill an entry's gaps from `defaults`, and read the frames that it starts from, as the model of `info` needs."""
    settings = defaults | entry
    image, video = settings.pop("image_path", None), settings.pop("video_path", None)
    video_frames = settings.pop("video_frames", VIDEO_CONDITION_FRAMES)
    request = Request(**settings)
    check_clip_shape(request.height, request.width, request.num_frames)
    if request.num_inference_steps > MAX_STEPS:
        raise InputError(f"num_inference_steps {request.num_inference_steps} is past the limit of {MAX_STEPS}")
    info = replace(info or TrainingInfo(), height=request.height, width=request.width, fps=request.fps)
    # The stock pipeline takes no more. A model that was trained from text alone has the base's.
    if contexts := [count for count in info.contexts if count <= VIDEO_CONDITION_FRAMES]:
        request = replace(request, contexts=contexts)
    length = request.total_frames or request.num_frames
    if length > request.num_frames <= request.contexts[-1]:
        raise InputError(
            f"each chunk repeats {request.contexts[-1]} frames, so a longer video needs num_frames of 9 or more"
        )
    if not (start := image or video):
        if 0 not in (info.context_frames or [0]):
            logger.warning("These weights were trained only to continue from frames: start from an image or a video")
        return request
    count = 1 if image else min(video_frames, request.contexts[-1])
    given = max(count, request.contexts[0])
    if min(request.num_frames, length) <= given:
        raise InputError(f"{start} fills {given} of the frames, leaving none to make: ask for {given + 4} or more")
    views = read_views(start if isinstance(start, dict) else Path(start), count, info, from_the_end=not image)
    if len(views) < count:
        raise InputError(f"cannot start a video from {start}: {too_short(len(views), count, request.fps)}")
    frames = fit_context(np.stack([framed(view, info) for view in views]), request.contexts)
    return replace(request, first_frames=frames, video_path=None if image or isinstance(video, dict) else str(video))
