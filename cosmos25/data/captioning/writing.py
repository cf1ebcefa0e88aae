"""Give each clip that lacks a caption the table's, after writing those that the table lacks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cosmos25.data.captioning.captioner import DEFAULT_PROMPT, PIPELINE, Captioner, is_pipelines_own, load_processor
from cosmos25.data.captioning.table import CaptionTable, clip_id, is_corrected
from cosmos25.data.clips.clip import Clip, read_clips
from cosmos25.data.keys import public_name
from cosmos25.model import encoders
from cosmos25.ranks import join_processes, on_all, on_main, our_part, progress

LONG_SIDE = 512  # The captioner sees the clip's own crop at this size, however small or large the clip is.


class Captioning:
    """Call `load`, `write` and `captioned` in turn, in every process. Only `write` changes the cache's folder."""

    def __init__(self, model: str, prompt: str | None, pipeline: str, cache_folder: Path) -> None:
        self.model, self.prompt, self.pipeline = model, prompt or DEFAULT_PROMPT, pipeline
        self.is_pipelines_own = is_pipelines_own(model, pipeline)
        self.name = f"{public_name(pipeline)}/text_encoder" if model in (PIPELINE, pipeline) else public_name(model)
        self.table = CaptionTable(cache_folder, self.name, self.prompt)
        self.wanted: list[Clip] = []
        self.captioner: Captioner | None = None

    def load(self, clips: Sequence[Clip], revision: str | None, *, dry_run: bool) -> None:
        """Load the model if any caption is to be written. A dry run loads only its processor."""
        known = on_main(lambda: set(self.table.rows_in_force()))
        lacking = {clip_id(clip): clip for clip in clips if not clip.sample.captions}
        self.wanted = [clip for key, clip in lacking.items() if key not in known]

        def load_model() -> None:
            if not dry_run:
                self.captioner = Captioner(self.model, self.pipeline, revision, join_processes().device)
            elif not self.is_pipelines_own:
                load_processor(self.model)

        if self.wanted:
            on_all(load_model)

    def write(self, threads: int) -> dict[str, str]:
        """Then free the model. Return the cause for each clip that could not be decoded, by its content."""

        def write_share() -> dict[str, str]:
            failures = {}
            share = [_enlarged(clip) for clip in our_part(self.wanted)]
            for clip, pixels in progress(read_clips(share, threads), "Captioning", len(share), "clip"):
                if isinstance(pixels, np.ndarray) and self.captioner:
                    self.table.add(clip, self.captioner.describe(pixels, clip.fps, self.prompt))
                else:
                    failures[clip.content] = str(pixels)
            return failures

        failures = {key: cause for some in on_all(write_share) for key, cause in some.items()}
        if self.captioner:
            self.captioner = None
            encoders.release_memory()
        on_main(self.table.take_in_new_rows)
        return failures

    def captioned(self, clips: Sequence[Clip], trigger_word: str, notes: list[str]) -> list[Clip]:
        """In a dry run, a clip whose caption is yet to be written stays without one."""
        rows = on_main(self.table.rows_in_force)
        used = {clip_id(clip) for clip in clips if not clip.sample.captions}
        corrected = {key for key, row in rows.items() if is_corrected(row)}
        notes.append(
            f"Captions by the model {self.name}: {len(used):,}, of which {len(self.wanted):,} are new and"
            f" {len(used & corrected):,} corrected. Read and correct them in the cache's {self.table.path.name}"
            if used
            else "Every clip has a caption of its own, so --caption_model wrote none"
        )
        if unused := corrected - used:
            notes.append(f"{len(unused):,} corrected captions are kept for clips that this run does not make")

        def with_caption(clip: Clip) -> Clip:
            if clip.sample.captions or clip_id(clip) not in rows:
                return clip
            caption = f"{trigger_word} {rows[clip_id(clip)]['caption']}".strip()
            return replace(clip, sample=replace(clip.sample, captions=(caption,)))

        return list(map(with_caption, clips))


def _enlarged(clip: Clip) -> Clip:
    scale = LONG_SIDE / max(clip.bucket.height, clip.bucket.width)
    height, width = (max(32, round(side * scale)) for side in clip.bucket[1:])
    return replace(clip, bucket=clip.bucket._replace(height=height, width=width))
