"""What to make videos of: prompts with their settings and their first frames."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import InputError
from cosmos25.generation.cameras import to_model_frame
from cosmos25.generation.extras import NO_EXTRAS, Extras
from cosmos25.generation.prompt_files import Entry, checked_prompt, read_prompt_file
from cosmos25.generation.rollout_state import fit_context
from cosmos25.generation.sampler import SamplingOptions
from cosmos25.generation.video_files import StartFiles, read_start
from cosmos25.model.clip_shape import DEFAULT_FPS, FRAMES_PER_LATENT, check_clip_shape
from cosmos25.model.distilled import SIGMAS
from cosmos25.storage.text_files import FormatError

logger = logging.getLogger(__name__)
BASE_CONTEXTS = (1, 5)  # The stock pipeline starts from one latent frame, or from two.


@dataclass(frozen=True, eq=False)
class Request:
    """All that decides a video, but for the model."""

    prompt: str
    negative_prompt: str | None  # in place of the usual one
    options: SamplingOptions
    seed: int
    first_frames: np.ndarray  # uint8 [frames, height, width, 3] to continue, with no frames for text alone
    total_frames: int | None  # of a video that is made in chunks
    fps: float
    name: str | None  # for the file, in place of the prompt's first words
    video_path: Path | None = None  # where `first_frames` are the end of a video
    extras: Extras = NO_EXTRAS

    @property
    def height(self) -> int:
        return self.first_frames.shape[1]

    @property
    def width(self) -> int:
        return self.first_frames.shape[2]

    @property
    def num_frames(self) -> int:
        return self.options.num_frames

    @property
    def length(self) -> int:
        """Of the whole video, in frames."""
        return self.total_frames or self.num_frames

    @property
    def num_chunks(self) -> int:
        return 1 + math.ceil(max(self.length - self.num_frames, 0) / max(self.options.chunk_frames, 1))

    @property
    def settings(self) -> dict[str, object]:
        """What videos.jsonl says of it."""
        return {
            "prompt": self.prompt,
            "height": self.height,
            "width": self.width,
            "num_frames": self.num_frames,
            "num_inference_steps": self.options.num_inference_steps,
            "guidance_scale": self.options.guidance_scale,
            "seed": self.seed,
            "negative_prompt": self.negative_prompt,
            "name": self.name,
            "total_frames": self.total_frames,
            "fps": self.fps,
            "video_path": str(self.video_path) if self.video_path else None,
        }

    @property
    def digest(self) -> str:
        """A run's validation videos are stored under it, so it must not change."""
        keys = ["prompt", "height", "width", "num_frames", "num_inference_steps", "seed", "guidance_scale"]
        if self.negative_prompt:
            keys.append("negative_prompt")
        if self.length != self.num_frames:
            keys.append("total_frames")
        values = [self.settings[key] for key in keys]
        return xxhash.xxh32_hexdigest(ascii(values).encode() + self.first_frames.tobytes())

    def at_own_shape(self, info: TrainingInfo) -> TrainingInfo:
        """For reading pictures as the model's training did, but at this video's size and rate."""
        return replace(info, height=self.height, width=self.width, fps=self.fps)


def read_entries(prompts: Sequence[str] | None, file: str | Path | None) -> list[Entry]:
    """Each prompt with the settings that its file gives it."""
    try:
        entries = [Entry(prompt=checked_prompt(prompt, "a prompt")) for prompt in prompts or ()]
        if file:
            entries += read_prompt_file(Path(file))
    except FormatError as error:
        raise InputError(str(error)) from error
    return entries


def check_entries(prompts: Sequence[str] | None, file: str | Path | None) -> None:
    """Refuse what no model could make, before the model's own shape is known."""
    stand_ins = Entry(height=16, width=16, num_frames=9, num_inference_steps=1, guidance_scale=1.0)
    for entry in read_entries(prompts, file):
        make_request(entry, stand_ins, TrainingInfo())


def trained_settings(info: TrainingInfo) -> Entry:
    """As far as they are recorded."""
    settings = Entry()
    for name in ("height", "width", "num_frames", "fps"):
        if value := getattr(info, name):
            settings[name] = value
    return settings


def make_request(entry: Entry, defaults: Entry, info: TrainingInfo, sampler: str | None = None) -> Request:
    """Fill an entry's gaps from `defaults`, and read the frames that it starts from, as the model of `info` needs."""
    settings = defaults | entry
    check_clip_shape(settings["height"], settings["width"], settings["num_frames"])
    request = Request(
        prompt=settings["prompt"],
        negative_prompt=settings.get("negative_prompt"),
        options=_sampling_options(settings, info, sampler),
        seed=settings.get("seed", 0),
        first_frames=np.zeros((0, settings["height"], settings["width"], 3), np.uint8),
        total_frames=settings.get("total_frames"),
        fps=settings.get("fps", DEFAULT_FPS),
        name=settings.get("name"),
    )
    max_context = request.options.contexts[-1]
    if request.length > request.num_frames and request.num_frames <= max_context:
        raise InputError(
            f"each chunk repeats {max_context} frames, so a longer video needs num_frames of"
            f" {max_context + FRAMES_PER_LATENT} or more"
        )

    if image := settings.get("image_path"):
        return replace(request, first_frames=_read_first_frames(request, image, 1, info, from_the_end=False))
    if video := settings.get("video_path"):
        count = min(settings.get("video_frames", max_context), max_context)
        frames = _read_first_frames(request, video, count, info, from_the_end=True)
        return replace(request, first_frames=frames, video_path=None if isinstance(video, dict) else video)
    if info.context_frames and 0 not in info.context_frames:
        logger.warning("These weights were trained only to continue from frames: start from an image or a video")
    return request


def _sampling_options(settings: Entry, info: TrainingInfo, sampler: str | None) -> SamplingOptions:
    # A model that was trained from text alone has the base's contexts.
    contexts = tuple(count for count in info.contexts if count <= BASE_CONTEXTS[-1]) or BASE_CONTEXTS
    steps = settings["num_inference_steps"]
    options = SamplingOptions(settings["num_frames"], contexts, steps, settings["guidance_scale"])
    if info.distilled:  # It has its guidance built in.
        return replace(options, num_inference_steps=min(steps, len(SIGMAS)), guidance_scale=1.0)
    return replace(options, sampler=sampler)


def _read_first_frames(
    request: Request, files: StartFiles, count: int, info: TrainingInfo, *, from_the_end: bool
) -> np.ndarray:
    contexts = request.options.contexts
    num_given = max(count, contexts[0])
    if min(request.num_frames, request.length) <= num_given:
        raise InputError(
            f"{files} fills {num_given} of the frames, leaving none to make: ask for num_frames of"
            f" {num_given + FRAMES_PER_LATENT} or more"
        )
    info = request.at_own_shape(info)
    frames = read_start(files, count, info, from_the_end=from_the_end)
    if len(frames) < count:
        raise InputError(
            f"cannot start a video from {files}: it gives {len(frames)} of the {count} frames needed at"
            f" {request.fps:g} fps"
        )
    return fit_context(np.stack([to_model_frame(frame, info) for frame in frames]), contexts)
