"""The table of captions in a cache. It is its user's to correct, so rows are only ever added to it."""

import csv
import io
import json
from pathlib import Path

from cosmos25.data.cache_marks import STATE_FOLDER
from cosmos25.data.clips.clip import Clip
from cosmos25.data.keys import content_key
from cosmos25.data.sources.captions import clean_caption
from cosmos25.data.sources.tables import read_table
from cosmos25.errors import fail
from cosmos25.storage.outputs import failing_to_write, write_file
from cosmos25.storage.text_files import FormatError

TABLE = "captions.csv"
COLUMNS = ["source", "start_seconds", "end_seconds", "caption", "written_by", "clip", "check"]
Row = dict[str, str]


def clip_id(clip: Clip) -> str:
    return f"clip-{clip.content[:16]}"  # The letters keep a spreadsheet from taking it for a number.


def is_corrected(row: Row) -> bool:
    return not row.get("check", "").endswith(f"-{content_key(row['caption'])[:8]}")


class CaptionTable:
    """Each new caption is first a file of its own, so a kill loses none and processes do not meet."""

    def __init__(self, cache_folder: Path, model: str, prompt: str) -> None:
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
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys([*rows[0], *COLUMNS])))
        writer.writeheader()
        writer.writerows({column: _as_text(cell) for column, cell in row.items()} for row in rows)
        write_file(self.path, text.getvalue().encode("utf-8-sig"), durable=True)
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
            fail(f"{error}. Mend the table of captions, or move it away to have them written anew")
        return rows


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula. The space is dropped again on reading."""
    return f" {cell}" if cell.startswith(("=", "+", "-", "@")) else cell
