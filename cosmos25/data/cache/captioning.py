"""Give each clip that lacks a caption one from the cache's table, after a model has written those that it lacks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from cosmos25.data.cache.caption_table import (
    CaptionRow,
    CaptionTable,
    clip_id,
    corrections_in,
    inherited_corrections,
    is_corrected,
)
from cosmos25.data.cache.folder import CAPTION_TABLE
from cosmos25.data.cache.plan import CachePlan
from cosmos25.data.captioner import Captioner, load_processor
from cosmos25.data.clip import Clip
from cosmos25.data.keys import public_name
from cosmos25.data.samples import ClipError
from cosmos25.data.trigger_words import with_trigger_word
from cosmos25.model.encoders import release_memory
from cosmos25.model.files import locate_model
from cosmos25.ranks import progress

DEFAULT_PROMPT = (
    "Describe this video in one plain paragraph: the scene and what is in it, how things move, and how the camera"
    " moves. Use no lists or headings, and say only what can be seen."
)
LONG_SIDE = 512  # The captioner sees the clip's own crop at this size, however small or large the clip is.


class Captioning:
    def __init__(self, plan: CachePlan) -> None:
        options = plan.options
        self.plan = plan
        self.prompt = options.caption_prompt or DEFAULT_PROMPT
        self.model = options.caption_model or ""
        self.is_own_encoder = self.model in ("pipeline", options.pretrained_model_name_or_path)
        if self.is_own_encoder:
            name = f"{public_name(options.pretrained_model_name_or_path)}/text_encoder"
        else:
            name = public_name(self.model) if self.model else ""
        self.table = CaptionTable(options.output_dir, name, self.prompt)
        self.uncaptioned = {clip_id(clip): clip for clip in plan.clips if not clip.sample.has_own_caption}
        self.captioner: Captioner | None = None

    def clips_for_model(self, rows: dict[str, CaptionRow]) -> list[Clip]:
        known = rows | inherited_corrections(rows, self.uncaptioned)
        return [clip for key, clip in self.uncaptioned.items() if self.model and key not in known]

    def check_model(self) -> None:
        """As far as that takes no weights."""
        if not self.is_own_encoder and not _pipeline_around(self.model):
            load_processor(self.model)

    def load_model(self, device: torch.device) -> None:
        options = self.plan.options
        pipeline = _pipeline_around(self.model)
        if self.is_own_encoder:
            parts = ["tokenizer", "text_encoder"]
            pipeline = locate_model(options.pretrained_model_name_or_path, options.revision, parts)
        self.captioner = Captioner(self.model, pipeline, device)

    def write_captions(self, clips: Sequence[Clip]) -> dict[str, ClipError]:
        """Then free the model. Returns the errors of the clips that could not be decoded, by their footage_key."""
        assert self.captioner
        errors = {}
        decoded = self.plan.read_clips([_enlarged(clip) for clip in clips])
        for clip, pixels in progress(decoded, "Captioning", len(clips), "clip"):
            if isinstance(pixels, ClipError):
                errors[clip.footage_key] = pixels
            else:
                self.table.add(clip, self.captioner.describe(pixels, clip.fps, self.prompt))
        self.captioner = None
        release_memory()
        return errors

    def apply(self, rows: dict[str, CaptionRow], new_count: int) -> None:
        """Give the plan's clips their captions. One that has no row stays as it is."""
        plan = self.plan
        by_clip = rows | inherited_corrections(rows, self.uncaptioned)
        for clip in plan.clips:
            if not clip.sample.has_own_caption and clip_id(clip) in by_clip:
                caption = by_clip[clip_id(clip)]["caption"]
                clip.captions = (with_trigger_word(caption, plan.manifest.trigger_word or ""),)
        if rows:
            plan.manifest = replace(plan.manifest, corrections=list(corrections_in(rows)))

        corrected = {key for key, row in rows.items() if is_corrected(row)}
        used = corrected & {by_clip[key]["clip"] for key in self.uncaptioned if key in by_clip}
        if self.model and self.uncaptioned:
            plan.manifest = replace(plan.manifest, caption_model=self.table.model)
            plan.notes.append(
                f"Captions by the model {self.table.model}: {len(self.uncaptioned):,}, of which {new_count:,} are new"
                f" and {len(used):,} corrected. Read and correct them in the cache's {CAPTION_TABLE}"
            )
        elif self.model:
            plan.notes.append("Every clip has a caption of its own, so --caption_model wrote none")
        elif used:
            plan.notes.append(f"{len(used):,} corrected captions in {CAPTION_TABLE} come before the default caption")
        if unused := corrected - used:
            plan.notes.append(f"{len(unused):,} corrected captions are kept for clips that this run does not make")


def _pipeline_around(name: str) -> Path | None:
    """The folder of a pipeline, if the name is that or its text encoder's."""
    path = Path(name)
    if path.name == "text_encoder" and (path.parent / "tokenizer").is_dir():
        return path.parent
    return path if (path / "text_encoder").is_dir() else None


def _enlarged(clip: Clip) -> Clip:
    scale = LONG_SIDE / max(clip.bucket.height, clip.bucket.width)
    height = max(32, round(clip.bucket.height * scale))
    width = max(32, round(clip.bucket.width * scale))
    return replace(clip, bucket=clip.bucket._replace(height=height, width=width))
