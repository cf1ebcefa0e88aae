"""Give each clip that lacks a caption one from the cache's table, after a model has written those that it lacks."""

import json
from collections import ChainMap
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from cosmos25.data.cache.folder import CacheFolder
from cosmos25.data.cache.plan import ClipPlan
from cosmos25.data.cache_marks import STATE_FOLDER
from cosmos25.data.clip import Clip, read_clips
from cosmos25.data.keys import content_key, public_name
from cosmos25.data.sources.captions import clean_caption
from cosmos25.data.sources.tables import read_table
from cosmos25.errors import InputError
from cosmos25.ranks import join_processes, on_all, on_main, our_part, progress
from cosmos25.storage.outputs import failing_to_write, write_file
from cosmos25.storage.text_files import FormatError

LONG_SIDE = 512  # The captioner sees the clip's own crop at this size, however small or large the clip is.
TABLE = "captions.csv"
COLUMNS = ["source", "start_seconds", "end_seconds", "caption", "written_by", "clip", "check"]
Row = dict[str, str]


class Captioning:
    """Make it and call `caption_clips` in every process. Only that call changes the cache's folder."""

    def __init__(self, model: str, plan: ClipPlan) -> None:
        """Load the model, if there is one and any caption is to be written. A dry run loads only its processor."""
        # Slow to import, and a trainer comes to this module only for `unapplied_corrections`.
        from cosmos25.data.captioner import DEFAULT_PROMPT, PIPELINE, Captioner, load_processor, pipeline_around

        options, pipeline = plan.options, plan.options.pretrained_model_name_or_path
        self.plan, self.prompt = plan, options.caption_prompt or DEFAULT_PROMPT
        is_pipeline = model in (PIPELINE, pipeline)
        self.name = f"{public_name(pipeline)}/text_encoder" if is_pipeline else model and public_name(model)
        self.table = CaptionTable(options.output_dir, self.name, self.prompt)
        self.captioner: Captioner | None = None
        self.uncaptioned = {clip_id(clip): clip for clip in plan.clips if not clip.sample.has_own_caption}
        known = on_main(self.table.rows_in_force)
        self.wanted = [clip for key, clip in self.uncaptioned.items() if model and key not in known]

        def load_model() -> None:
            if not options.dry_run:
                self.captioner = Captioner(model, pipeline, options.revision, join_processes().device)
            elif not is_pipeline and not pipeline_around(model):
                load_processor(model)

        if self.wanted:
            on_all(load_model)

    def caption_clips(self) -> None:
        """In a dry run, a clip whose caption is yet to be written stays without one."""
        from cosmos25.model.encoders import release_memory

        plan = self.plan
        if not plan.options.dry_run:
            causes = ChainMap(*on_all(self._write_share))
            plan.skip({clip.pixels_key: causes[clip.content] for clip in plan.clips if clip.content in causes})
            if self.captioner:
                self.captioner = None
                release_memory()
            on_main(self.table.take_in_new_rows)
        rows = on_main(self.table.rows_in_force)
        self._describe({key for key, row in rows.items() if is_corrected(row)})
        if rows:
            plan.manifest["corrections"] = list(_corrections(rows))
        trigger_word = plan.manifest.get("trigger_word", "")
        for position, clip in enumerate(plan.clips):
            if not clip.sample.has_own_caption and clip_id(clip) in rows:
                caption = f"{trigger_word} {rows[clip_id(clip)]['caption']}".strip()
                plan.clips[position] = replace(clip, sample=replace(clip.sample, captions=(caption,)))

    def _write_share(self) -> dict[str, str]:
        """Return the cause for each clip that could not be decoded, by its content."""
        failures = {}
        share = [_enlarged(clip) for clip in our_part(self.wanted)]
        for clip, pixels in progress(read_clips(share, self.plan.options.threads), "Captioning", len(share), "clip"):
            if isinstance(pixels, np.ndarray) and self.captioner:
                self.table.add(clip, self.captioner.describe(pixels, clip.fps, self.prompt))
            else:
                failures[clip.content] = str(pixels)
        return failures

    def _describe(self, corrected: set[str]) -> None:
        used, notes = self.uncaptioned.keys(), self.plan.notes
        if self.name and used:
            self.plan.manifest["caption_model"] = self.name
            notes.append(
                f"Captions by the model {self.name}: {len(used):,}, of which {len(self.wanted):,} are new and"
                f" {len(used & corrected):,} corrected. Read and correct them in the cache's {TABLE}"
            )
        elif self.name:
            notes.append("Every clip has a caption of its own, so --caption_model wrote none")
        elif used & corrected:
            notes.append(f"{len(used & corrected):,} corrected captions in {TABLE} come before the default caption")
        if unused := corrected - used:
            notes.append(f"{len(unused):,} corrected captions are kept for clips that this run does not make")


class CaptionTable:
    """It is its user's to correct, so rows are only ever added to it.

    Each new caption is first a file of its own, so a kill loses none and processes do not meet.
    """

    def __init__(self, cache_folder: Path, model: str = "", prompt: str = "") -> None:
        self.path, self.model = cache_folder / TABLE, model
        self.new_folder = cache_folder / STATE_FOLDER / "captions"
        self.request = f"ask-{content_key(model, prompt)[:8]}"

    def rows_in_force(self) -> dict[str, Row]:
        """By clip: its corrected caption, or else the one that this model wrote for this prompt."""
        rows = self._read() + list(self._new_rows().values())
        written = {row["clip"]: row for row in rows if row.get("check", "").startswith(self.request)}
        return written | {row["clip"]: row for row in rows if is_corrected(row)}

    def add(self, clip: Clip, caption: str) -> None:
        caption = clean_caption(caption, self.model)
        times = [f"{seconds:.3f}" for seconds in (clip.start_seconds, clip.start_seconds + clip.seconds)]
        check = f"{self.request}-{content_key(caption)[:8]}"
        cells = [clip.sample.source, *times, caption, f"model {self.model}", clip_id(clip), check]
        row = dict(zip(COLUMNS, cells, strict=True))
        write_file(self.new_folder / f"{clip_id(clip)}-{self.request}.json", json.dumps(row).encode(), durable=True)

    def take_in_new_rows(self) -> None:
        """The table is read afresh, so what its user corrected during the run stays too."""
        if not (new := self._new_rows()):
            return
        rows = self._read()
        present = {(row["clip"], row.get("check")) for row in rows}
        unlisted = [row for row in new.values() if (row["clip"], row["check"]) not in present]
        rows += sorted(unlisted, key=lambda row: (row["source"], float(row["start_seconds"])))
        text = pd.DataFrame(rows).fillna("").map(_as_text).to_csv(index=False, lineterminator="\r\n")
        write_file(self.path, text.encode("utf-8-sig"), durable=True)
        with failing_to_write(self.new_folder):
            for path in new:
                path.unlink()

    def _new_rows(self) -> dict[Path, Row]:
        return {path: json.loads(path.read_bytes()) for path in self.new_folder.glob("clip-*.json")}

    def _read(self) -> list[Row]:
        if not self.path.exists():
            return []
        try:
            table = read_table(self.path, str(self.path), [{"clip"}, {"caption"}])
            names = [name.lower() if name.lower() in COLUMNS else name for name in table.columns]
            if not {"clip", "caption"} <= set(names):
                raise FormatError(f"{self.path} needs its columns clip and caption")
            rows = [
                dict(zip(names, cells, strict=True))
                for cells in zip(*map(table.values, range(len(names))), strict=True)
            ]
            for row, place in zip(rows, table.places, strict=True):
                row["caption"] = clean_caption(row["caption"], place)
        except FormatError as error:
            raise InputError(
                f"{error}. Mend the table of captions, or move it away to have them written anew"
            ) from error
        return rows


def unapplied_corrections(folder: Path) -> int:
    """How many captions have been corrected in a cache's table since it was last preprocessed."""
    corrections = _corrections(CaptionTable(folder).rows_in_force())
    manifest = CacheFolder(folder).manifest()
    if "corrections" in manifest or not corrections:
        return len(corrections.keys() - manifest.get("corrections", []))
    # A released cache does not say which it has taken, but its index shows them.
    captions = pd.read_parquet(folder / "index").caption
    taken = set(captions.str.removeprefix(manifest.get("trigger_word", "")).str.strip())
    return sum(caption not in taken for caption in corrections.values())


def _corrections(rows: dict[str, Row]) -> dict[str, str]:
    """The corrected captions, each by a key that stands for it and its clip."""
    return {content_key(key, row["caption"]): row["caption"] for key, row in rows.items() if is_corrected(row)}


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula. The space is dropped again on reading."""
    return f" {cell}" if cell.startswith(("=", "+", "-", "@")) else cell


def clip_id(clip: Clip) -> str:
    return f"clip-{clip.content[:16]}"  # The letters keep a spreadsheet from taking it for a number.


def is_corrected(row: Row) -> bool:
    return not row.get("check", "").endswith(f"-{content_key(row['caption'])[:8]}")


def _enlarged(clip: Clip) -> Clip:
    scale = LONG_SIDE / max(clip.bucket.height, clip.bucket.width)
    height, width = (max(32, round(side * scale)) for side in clip.bucket[1:])
    return replace(clip, bucket=clip.bucket._replace(height=height, width=width))
