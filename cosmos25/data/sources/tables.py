"""A table, whatever its file's format, and how its columns are found by name."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from cosmos25.storage.text_files import FormatError

NUMBER = re.compile(r"[+-]?(?:(?:0|[1-9]\d*)(?:[.,]\d*)?|\.\d+)(?:e[+-]?\d+)?|[+-]?inf|nan", re.IGNORECASE)
MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
NO_VALUE = {"", "none", "null", "nan", "na", "n/a", "#n/a"}  # as Python, SQL, R and spreadsheets write it

# The names of a column, folded, in order of preference. Two of one rank in a table are ambiguous.
ColumnNames = Sequence[set[str]]
VIDEO_COLUMNS = (
    {"filename"},
    {"video"},
    {"videopath", "videofile", "videofilename", "videos", "videobytes", "mp4"},
    {"path", "file", "filepath", "mediapath", "media", "clip", "clippath", "videoname"},
    {"image"},
    {"imagepath", "imagefile", "imagefilename", "images"},
    {"visionpath"},
)
CAPTION_COLUMNS = (
    {"caption", "captions", "cap", "text", "prompt", "prompts"},
    {"description", "txt", "sentence", "instruction", "task", "tasks"},
)


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    header_place: str
    places: Sequence[str]  # where each row is, for messages
    cells: Callable[[int], Sequence[object]]  # of the column at this position
    has_decimal_commas: bool = False
    used: set[int] = field(default_factory=set)  # the positions of the columns that have been taken

    @property
    def names(self) -> str:
        return ", ".join(repr(column[:40]) for column in self.columns[:30]) or "none"

    def find(self, ranks: ColumnNames, flag: str) -> int | None:
        return find_column(self.columns, ranks, self.header_place, flag)

    def take(self, ranks: ColumnNames, flag: str) -> Sequence[object] | None:
        """The cells of the best-ranked column, if there is one."""
        position = self.find(ranks, flag)
        if position is None:
            return None
        self.used.add(position)
        return self.cells(position)

    def check_decimal_mark(self, rows: Sequence[Sequence[object]], what: str) -> None:
        """Beside 2.5, the comma of 1,200 may mark thousands; beside 2,5, so may the point of 1.200."""
        texts = [
            (place, cell)
            for place, row in zip(self.places, rows, strict=True)
            for cell in row
            if isinstance(cell, str) and ":" not in cell
        ]
        commas = [(place, text) for place, text in texts if "," in text]
        points = [(place, text) for place, text in texts if "." in text]
        if not commas:
            return
        place, text = commas[0]
        if points:
            other_place, other_text = points[0]
            other = "" if points[0] == commas[0] else f", and {other_place} has {other_text!r}"
            raise FormatError(f"{place}: the {what} are {text!r}{other}; use one decimal mark, and none for thousands")
        if not self.has_decimal_commas and all(MAYBE_THOUSANDS.fullmatch(text) for _, text in commas):
            readings = f"{text.replace(',', '')} or {text.replace(',', '.')}"
            raise FormatError(f"{place}: does {text!r} mean {readings}? Write the {what} in one of these ways")


def fold(name: object) -> str:
    """A header without its case, spaces and punctuation: "File Name" and "file_name" are one column."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def is_number(cell: object) -> bool:
    return isinstance(cell, str | int | float) and NUMBER.fullmatch(str(cell)) is not None


def file_ranks(column: str) -> ColumnNames:
    """`datasets` shows a videofolder's left_file_name as "left"."""
    return [{fold(column)}, {fold(column) + "filename"}]


def video_ranks(asked: str | None) -> ColumnNames:
    if asked is None:
        return VIDEO_COLUMNS
    if fold(asked) in ("video", "image"):  # as `datasets` shows a videofolder's file_name
        return [*file_ranks(asked), {"filename"}]
    return file_ranks(asked)


def caption_ranks(asked: str | None) -> ColumnNames:
    return CAPTION_COLUMNS if asked is None else [{fold(asked)}]


def find_column(columns: Sequence[str], ranks: ColumnNames, place: str, flag: str) -> int | None:
    """The position of the best-ranked column, or None."""
    folded = [fold(column) for column in columns]
    for names in ranks:
        found = [position for position, name in enumerate(folded) if name in names]
        if len(found) > 1:
            rivals = " and ".join(repr(columns[position]) for position in found)
            can_choose = len({folded[position] for position in found}) == len(found)
            way_out = f"choose with {flag}" if can_choose else "rename one"
            raise FormatError(f"{place}: the columns {rivals} could each be meant; {way_out}")
        if found:
            return found[0]
    return None
