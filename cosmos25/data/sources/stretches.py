"""The stretch of a video that a row or a caption is about, in seconds, clock times or frames."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from cosmos25.data.frames.video import frame_times
from cosmos25.data.samples import WHOLE_VIDEO, ImageSequence, Segment
from cosmos25.data.sources.captions import NoCaption, to_captions
from cosmos25.data.sources.rows import Reader, Row
from cosmos25.data.sources.tables import MAYBE_THOUSANDS, NO_VALUE, Table, caption_ranks, fold, table_of_objects
from cosmos25.storage.text_files import Cell, FormatError, remark

SECONDS, MILLISECONDS, FRAMES = "seconds", "milliseconds", "frames"
# The names of the start and of the end, in order of preference.
COLUMN_PAIRS = (
    ({"startseconds"}, {"endseconds"}, SECONDS),
    ({"startframe", "framestart", "startframeidx"}, {"endframe", "frameend", "stopframe", "endframeidx"}, FRAMES),
    (
        {"starttime", "timestart", "startsec", "starts", "starttimestamp", "fromtimestamp"},
        {"endtime", "timeend", "stoptime", "endsec", "ends", "endtimestamp", "stoptimestamp", "totimestamp"},
        SECONDS,
    ),
    ({"startms", "starttimems"}, {"endms", "endtimems"}, MILLISECONDS),
    ({"start", "begin"}, {"end", "stop"}, SECONDS),
)
# Columns that hold both, as [start, end].
SPAN_COLUMNS = (({"cut", "framerange"}, FRAMES), ({"span", "segment", "timestamp", "timerange"}, SECONDS))
STRETCH_NAMES = set().union(*(names for *columns, _ in (*COLUMN_PAIRS, *SPAN_COLUMNS) for names in columns))
CLOCK_TIME = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:\.\d*)?)")
ALREADY_CUT = "Videos that are taken whole, as they have been cut to their rows' stretches already"


class Stretch(NamedTuple):
    """As it is written. Other tools' columns often outlive the cutting of the files; our own are `exact`."""

    start: float
    end: float
    in_frames: bool = False
    exact: bool = False


Captioned = tuple[tuple[str, ...], Stretch | None]


def stretch_reader(table: Table, *, last_frame_included: bool = False) -> Callable[[int], Stretch | None]:
    """What gives a row's stretch. A column that holds no stretch in any row, such as a date, is left unused."""
    for positions, cells, unit in _candidates(table):
        exact = any(fold(table.columns[position]) in ("startseconds", "endseconds") for position in positions)
        if exact or any(_holds_stretch(*pair, unit) for pair in cells):
            break
    else:
        return lambda _: None
    table.used.update(positions)
    if unit == SECONDS:
        table.check_decimal_mark(cells, "seconds")

    def read(row: int) -> Stretch | None:
        first, last = cells[row]
        start, end = _number(first, unit, 0.0), _number(last, unit, math.inf)
        end += unit == FRAMES and last_frame_included
        if not 0 <= start < end:
            raise FormatError(f"{table.places[row]}: {first!r} to {last!r} is not a stretch in {unit}")
        return None if (start, end) == WHOLE_VIDEO else Stretch(start, end, unit == FRAMES, exact)

    return read


def captioned_stretches(reader: Reader, row: Row, cell: Cell, place: str, key: str | None = None) -> list[Captioned]:
    """A cell's or a JSON file's captions: those of each of its windows, if it has any, or else of the whole."""
    windows, inner_key = _windows(cell, key)
    if not windows:
        return [(to_captions(cell, place, key), None)]
    table = table_of_objects(enumerate(windows, start=1), place, "window")
    # In lists of windows, which are NVIDIA's, end_frame is the last frame. Elsewhere it is the first one after.
    read = stretch_reader(table, last_frame_included=windows != [cell])
    captioned: list[Captioned] = []
    failures = []
    for number, window in enumerate(windows):
        try:
            captioned.append((to_captions(window, table.places[number], inner_key), read(number)))
        except NoCaption as error:
            failures.append(error)
            if len(failures) == len(windows):
                raise
            if not reader.options.needs_captions:
                captioned.append(((), read(number)))
    if reader.options.needs_captions:
        for failure in failures:
            reader.skip(row, str(failure))
    return captioned


def set_stretch(row: Row, stretch: Stretch | None, *, is_only_one: bool) -> None:
    """Frames are turned into seconds when the video is on disk. Until then they tell the row from its fellows."""
    if stretch:
        row.segment = Segment(stretch.start, stretch.end)
        row.complete = None if stretch.exact else partial(_place_in_video, stretch, is_only_one)


def _place_in_video(stretch: Stretch, is_only_one: bool, row: Row) -> None:
    row.segment = WHOLE_VIDEO
    media = row.media
    if isinstance(media, ImageSequence):
        if not media.fps and not stretch.in_frames:
            raise FormatError("its stretch is in seconds, but its frames have no rate: add an fps column")
        times = [number / (media.fps or 1) for number in range(len(media.frames))]
    else:
        times = frame_times(media)
    if len(times) == 1:  # A still image among a table's videos.
        return
    step = 1.0 if stretch.in_frames else times[-1] / (len(times) - 1)
    length = len(times) * step
    reaches_end = stretch.end > length - step / 2
    end = None if reaches_end else int(stretch.end)

    if _is_already_cut(stretch, length, step, is_only_one):
        remark(row.source, ALREADY_CUT)
    elif stretch.start >= length:
        unit = FRAMES if stretch.in_frames else SECONDS
        raise FormatError(f"its stretch starts at {stretch.start:g}, at or past the file's end ({length:g} {unit})")
    elif not stretch.in_frames:
        row.segment = Segment(stretch.start, math.inf if reaches_end else stretch.end)
    elif isinstance(media, ImageSequence):
        row.media = replace(media, frames=media.frames[int(stretch.start) : end])
    else:
        row.segment = Segment(times[int(stretch.start)], math.inf if end is None else times[end])


def _is_already_cut(stretch: Stretch, length: float, step: float, is_only_one: bool) -> bool:
    """Whether a stretch that is not inside its file tells where the file itself was cut from."""
    if stretch.start == 0 or (stretch.start < length and stretch.end <= length + step / 2):
        return False
    asked = stretch.end - stretch.start
    if abs(asked - length) <= max(2 * step, 0.05 * length):
        return True
    # The cut may have been trimmed, or saved at a lower frame rate.
    return is_only_one and (stretch.start >= length or (stretch.in_frames and length < asked <= 4 * length))


def _candidates(table: Table) -> Iterator[tuple[list[int], list[tuple[Cell, Cell]], str]]:
    """The positions of the columns, each row's start and end, and their unit."""
    folded = [fold(column) for column in table.columns]
    blank = [None] * len(table.places)
    for *both, unit in COLUMN_PAIRS:
        found = [next((position for position, name in enumerate(folded) if name in names), None) for names in both]
        if found != [None, None]:
            starts, ends = (blank if position is None else table.values(position) for position in found)
            yield [position for position in found if position is not None], list(zip(starts, ends, strict=True)), unit
    for names, unit in SPAN_COLUMNS:
        for position in (position for position, name in enumerate(folded) if name in names):
            yield [position], list(map(_two_ends, table.values(position))), unit


def _two_ends(cell: Cell) -> tuple[Cell, Cell]:
    if isinstance(cell, str) and cell.startswith(("[", "(")):
        cell = re.findall(r"""[^\s,'"\[\]()]+""", cell)
    if isinstance(cell, list) and len(cell) == 2:
        return cell[0], cell[1]
    return (None, None) if _is_blank(cell) else (cell, cell)  # No stretch ends where it starts, so the row is named.


def _holds_stretch(start: Cell, end: Cell, unit: str) -> bool:
    is_filled = not (_is_blank(start) and _is_blank(end))
    return is_filled and 0 <= _number(start, unit, 0.0) < _number(end, unit, math.inf)


def _is_blank(cell: Cell) -> bool:
    return str(cell).strip().lower() in NO_VALUE


def _number(cell: Cell, unit: str, default: float) -> float:
    """Frames or seconds; NaN if the cell holds neither."""
    if _is_blank(cell):
        return default
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    text = str(cell).strip()
    text = text.replace(",", "" if unit != SECONDS and MAYBE_THOUSANDS.fullmatch(text) else ".")
    if unit == SECONDS and (clock := CLOCK_TIME.fullmatch(text)):
        return 3600 * float(clock[1] or 0) + 60 * float(clock[2]) + float(clock[3])
    try:
        number = float(text.removesuffix("s") if unit == SECONDS else text)
    except ValueError:
        return math.nan
    if unit == FRAMES and not number.is_integer():
        return math.nan
    return number / 1000 if unit == MILLISECONDS else number


def _windows(cell: Cell, key: str | None) -> tuple[list[dict[str, Cell]], str | None]:
    """The objects that each caption a stretch, and the key of their captions."""
    if _are_windows(cell):
        return cell, key
    if not isinstance(cell, dict):
        return [], key
    lists = {fold(name): value for name, value in cell.items() if _are_windows(value)}
    if key and fold(key) in lists:
        return lists[fold(key)], None
    if any(fold(name) in rank for name in cell for rank in caption_ranks(key) if fold(name) not in lists):
        return [cell] if _are_windows([cell]) else [], key
    return next((windows for name, windows in lists.items() if not name.startswith("filtered")), []), key


def _are_windows(value: Cell) -> bool:
    if not isinstance(value, list) or not all(isinstance(item, dict) and item for item in value):
        return False
    return any(fold(name) in STRETCH_NAMES for item in value for name in item)
