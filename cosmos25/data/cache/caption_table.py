"""A cache's captions.csv: the captions that a model wrote, which are its user's to correct."""

import itertools
import json
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import pandas as pd

from cosmos25.data.cache.folder import CAPTION_TABLE, CacheFolder
from cosmos25.data.cache_marks import STATE_FOLDER
from cosmos25.data.clip import Clip, footage_key
from cosmos25.data.keys import content_key
from cosmos25.data.sources.captions import clean_caption
from cosmos25.data.sources.table_files import read_table
from cosmos25.errors import InputError
from cosmos25.migrations import applied_corrections
from cosmos25.storage.outputs import failing_to_write, write_file
from cosmos25.storage.spreadsheets import spreadsheet
from cosmos25.storage.text_files import FormatError

COLUMNS = ["source", "start_seconds", "end_seconds", "caption", "written_by", "clip", "check"]
LEAST_OVERLAP = 0.5
ROUNDING = 0.002  # of the table's seconds
CaptionRow = dict[str, str]  # by column, its user's own too


class CaptionTable:
    """Rows are only ever added to it.

    Each new caption is first a file of its own, so a kill loses none and processes do not meet. A row's `check` holds a
    hash of the request and one of the caption as written, by which a correction is known.
    """

    def __init__(self, cache_folder: Path, model: str = "", prompt: str = "") -> None:
        self.path = cache_folder / CAPTION_TABLE
        self.pending_folder = cache_folder / STATE_FOLDER / "captions"
        self.model = model
        self.request = f"ask-{content_key(model, prompt)[:8]}"

    def current_rows(self) -> dict[str, CaptionRow]:
        """By clip: its corrected caption, or else the one that this model wrote for this prompt."""
        rows = [*self._read(), *self._pending_rows().values()]
        written = {row["clip"]: row for row in rows if row.get("check", "").startswith(self.request)}
        corrected = {row["clip"]: row for row in rows if is_corrected(row)}
        return written | corrected

    def add(self, clip: Clip, caption: str) -> None:
        caption = clean_caption(caption, self.model)
        row = {
            "source": clip.source,
            "start_seconds": f"{clip.start_seconds:.3f}",
            "end_seconds": f"{clip.start_seconds + clip.seconds:.3f}",
            "caption": caption,
            "written_by": f"model {self.model}",
            "clip": clip_id(clip),
            "check": self.request + _caption_check(caption),
        }
        path = self.pending_folder / f"{clip_id(clip)}-{self.request}.json"
        write_file(path, json.dumps(row).encode(), durable=True)

    def merge_pending_rows(self) -> None:
        """The table is read afresh, so what its user corrected during the run stays too."""
        pending = self._pending_rows()
        if not pending:
            return
        rows = self._read()
        present = {(row["clip"], row.get("check")) for row in rows}
        new = [row for row in pending.values() if (row["clip"], row["check"]) not in present]
        rows += sorted(new, key=lambda row: (row["source"], float(row["start_seconds"])))
        text = spreadsheet(pd.DataFrame(rows).fillna(""))
        write_file(self.path, text.encode("utf-8-sig"), durable=True)
        with failing_to_write(self.pending_folder):
            for path in pending:
                path.unlink()

    def _pending_rows(self) -> dict[Path, CaptionRow]:
        return {path: json.loads(path.read_bytes()) for path in self.pending_folder.glob("clip-*.json")}

    def _read(self) -> list[CaptionRow]:
        if not self.path.exists():
            return []
        try:
            table = read_table(self.path, str(self.path), [{"clip"}, {"caption"}])
            names = [name.lower() if name.lower() in COLUMNS else name for name in table.columns]
            if not {"clip", "caption"} <= set(names):
                raise FormatError(f"{self.path} needs its columns clip and caption")
            columns = {name: table.cells(position) for position, name in enumerate(names)}
            rows = []
            for number, place in enumerate(table.places):
                row = {name: str(cells[number]) for name, cells in columns.items()}
                row["caption"] = clean_caption(row["caption"], place)
                rows.append(row)
        except FormatError as error:
            raise InputError(f"{error}. Fix the table, or move it away to have its captions written anew") from error
        return rows


def unapplied_corrections(folder: Path) -> int:
    """How many captions have been corrected in a cache's table since it was last preprocessed."""
    corrections = corrections_in(CaptionTable(folder).current_rows())
    manifest = CacheFolder(folder).last_manifest()
    if not corrections or manifest is None:
        return len(corrections)
    applied = manifest.corrections
    if applied is None:
        captions = pd.read_parquet(folder / "index")["caption"]
        applied = applied_corrections(corrections, captions, manifest.trigger_word or "")
    return len(corrections.keys() - applied)


def inherited_corrections(rows: dict[str, CaptionRow], clips: Mapping[str, Clip]) -> dict[str, CaptionRow]:
    """By clip: a correction for the same footage, made when it was cut into clips of another length or rate."""
    by_source = defaultdict(list)
    for key, row in rows.items():
        if key not in clips and is_corrected(row):
            by_source[row.get("source", "").strip()].append(row)
    inherited = {}
    for key, clip in clips.items():
        if key in rows and is_corrected(rows[key]):
            continue
        best = max(by_source[clip.source], key=partial(_overlap, clip), default=None)
        if best and _overlap(clip, best) >= LEAST_OVERLAP:
            inherited[key] = best
    return inherited


def _overlap(clip: Clip, row: CaptionRow) -> float:
    """As a share of the shorter of the two. It is 0 if the row is of another video that had the clip's name."""
    try:
        start, end = (float(row[column].replace(",", ".")) for column in ("start_seconds", "end_seconds"))
    except (KeyError, ValueError):
        return 0.0
    spans = itertools.product([start - ROUNDING, start + ROUNDING], [end - start - ROUNDING, end - start + ROUNDING])
    keys = [footage_key(clip.digests, max(0.0, first), seconds) for first, seconds in spans]
    if not any(key.startswith(row["clip"].removeprefix("clip-")) for key in keys):
        return 0.0
    shared = min(end, clip.start_seconds + clip.seconds) - max(start, clip.start_seconds)
    return shared / min(end - start, clip.seconds)


def corrections_in(rows: dict[str, CaptionRow]) -> dict[str, str]:
    """The corrected captions, each by a key that stands for it and its clip."""
    return {content_key(clip, row["caption"]): row["caption"] for clip, row in rows.items() if is_corrected(row)}


def clip_id(clip: Clip) -> str:
    return f"clip-{clip.footage_key[:16]}"  # The letters keep a spreadsheet from taking it for a number.


def is_corrected(row: CaptionRow) -> bool:
    return not row.get("check", "").endswith(_caption_check(row["caption"]))


def _caption_check(caption: str) -> str:
    return f"-{content_key(caption)[:8]}"
