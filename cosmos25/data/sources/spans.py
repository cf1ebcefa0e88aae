"""The segment of a video that a row or a caption is about, as datasets state it: in seconds, clock times or frames."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple, TypeGuard

from cosmos25.data.frames.video import frame_times
from cosmos25.data.samples import WHOLE_VIDEO, DatasetOptions, ImageSequence, Sample, Segment, Skip, Span, View
from cosmos25.data.sources.captions import NoCaption, to_captions
from cosmos25.data.sources.reader import SampleOrSkip
from cosmos25.data.sources.table_files import table_of_objects
from cosmos25.data.sources.tables import MAYBE_THOUSANDS, NO_VALUE, Table, caption_ranks, fold
from cosmos25.storage.file_warnings import warn
from cosmos25.storage.text_files import FormatError

SECONDS = "seconds"
MILLISECONDS = "milliseconds"
FRAMES = "frames"
CLOCK_TIME = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:\.\d*)?)")


class SpanColumns(NamedTuple):
    unit: str
    start: set[str]
    end: set[str] | None = None  # Without one, a cell of the start's column holds both, as [start, end].
    is_literal: bool = False  # Other tools' columns often outlive the cutting of the files; ours do not.


# In order of preference.
SPAN_COLUMNS = (
    SpanColumns(SECONDS, {"startseconds"}, {"endseconds"}, is_literal=True),
    SpanColumns(
        FRAMES,
        {"startframe", "framestart", "startframeidx"},
        {"endframe", "frameend", "stopframe", "endframeidx"},
    ),
    SpanColumns(
        SECONDS,
        {"starttime", "timestart", "startsec", "starts", "starttimestamp", "fromtimestamp"},
        {"endtime", "timeend", "stoptime", "endsec", "ends", "endtimestamp", "stoptimestamp", "totimestamp"},
    ),
    SpanColumns(MILLISECONDS, {"startms", "starttimems"}, {"endms", "endtimems"}),
    SpanColumns(SECONDS, {"start", "begin"}, {"end", "stop"}),
    SpanColumns(FRAMES, {"cut", "framerange"}),
    SpanColumns(SECONDS, {"span", "segment", "timestamp", "timerange"}),
)
SPAN_NAMES = {name for columns in SPAN_COLUMNS for name in columns.start.union(columns.end or ())}


def span_reader(table: Table, *, includes_end_frame: bool = False) -> Callable[[int], Span | None]:
    """What gives a row's span. A column that holds none in any row, such as a date, is left unused."""
    for columns, positions, ends in _candidates(table):  # noqa: B007
        if columns.is_literal or any(_holds_span(*pair, columns.unit) for pair in ends):
            break
    else:
        return lambda _: None
    table.used.update(positions)
    unit = columns.unit
    if unit == SECONDS:
        table.check_decimal_mark(ends, "seconds")

    def read(row: int) -> Span | None:
        first, last = ends[row]
        start = _number(first, unit, 0.0)
        end = _number(last, unit, math.inf)
        if unit == FRAMES and includes_end_frame:
            end += 1
        if not 0 <= start < end:
            raise FormatError(f"{table.places[row]}: {first!r} to {last!r} is not a segment in {unit}")
        if (start, end) == WHOLE_VIDEO:
            return None
        return Span(start, end, in_frames=unit == FRAMES, is_literal=columns.is_literal)

    return read


def with_captions(
    sample: Sample, cell: object, place: str, options: DatasetOptions, key: str | None = None
) -> list[SampleOrSkip]:
    """The sample with the captions of a cell or a JSON file or, if those are of windows, an entry for each window."""
    windows, inner_key = _windows(cell, key)
    if not windows:
        sample.captions = to_captions(cell, place, key)
        return [sample]
    table = table_of_objects(enumerate(windows, start=1), place, "window")
    # In lists of windows, which are NVIDIA's, end_frame is the last frame. Elsewhere it is the first one after.
    span_of = span_reader(table, includes_end_frame=windows != [cell])
    entries: list[SampleOrSkip] = []
    failures = 0
    for row, window in enumerate(windows):
        try:
            captions = to_captions(window, table.places[row], inner_key)
        except NoCaption as error:
            failures += 1
            if failures == len(windows):
                raise
            if options.needs_captions:
                entries.append(Skip.from_error(error, sample.source, sample.split))
                continue
            captions = ()
        entries.append(replace(sample, captions=captions, span=span_of(row), values=dict(sample.values)))
    return entries


def mark_shared_videos(entries: Sequence[SampleOrSkip]) -> None:
    """Note in each span whether its video has others."""
    samples = [entry for entry in entries if isinstance(entry, Sample)]
    distinct = {(sample.source, sample.span) for sample in samples}
    counts = Counter(source for source, _ in distinct)
    for sample in samples:
        if sample.span and counts[sample.source] > 1:
            sample.span = sample.span._replace(is_only_one=False)


def apply_span(sample: Sample) -> None:
    """Narrow the sample to its span. Its video must be on disk."""
    if sample.span:
        sample.cameras = (_view_of(sample, sample.span),)


def _view_of(sample: Sample, span: Span) -> View:
    media = sample.media
    if span.is_literal:
        return View(media, Segment(span.start, span.end))
    if not isinstance(media, ImageSequence):
        times = frame_times(media)
    elif media.fps or span.in_frames:
        times = [number / (media.fps or 1) for number in range(len(media.frames))]
    else:
        raise FormatError("its segment is in seconds, but its frames have no rate: add an fps column")
    if len(times) == 1:  # a still image among a table's videos
        return View(media)

    step = 1.0 if span.in_frames else times[-1] / (len(times) - 1)
    length = len(times) * step
    if _is_already_cut(span, length, step):
        warn("Videos that are taken whole, as they have been cut to their rows' segments already", sample.source)
        return View(media)
    if span.start >= length:
        unit = FRAMES if span.in_frames else SECONDS
        raise FormatError(f"its segment starts at {span.start:g}, at or past the file's end ({length:g} {unit})")
    reaches_end = span.end > length - step / 2
    if not span.in_frames:
        return View(media, Segment(span.start, math.inf if reaches_end else span.end))
    first = int(span.start)
    stop = len(times) if reaches_end else int(span.end)
    if isinstance(media, ImageSequence):
        return View(replace(media, frames=media.frames[first:stop]))
    return View(media, Segment(times[first], math.inf if reaches_end else times[stop]))


def _is_already_cut(span: Span, length: float, step: float) -> bool:
    """Whether a span that is not inside its file tells where the file itself was cut from."""
    is_inside = span.start < length and span.end <= length + step / 2
    if span.start == 0 or is_inside:
        return False
    stated_length = span.end - span.start
    if abs(stated_length - length) <= max(2 * step, 0.05 * length):
        return True
    # The cut may have been trimmed, or saved at a lower frame rate.
    has_lower_rate = span.in_frames and length < stated_length <= 4 * length
    return span.is_only_one and (span.start >= length or has_lower_rate)


def _candidates(table: Table) -> Iterator[tuple[SpanColumns, list[int], list[tuple[object, object]]]]:
    """The kinds of columns that the table has, with their positions, and each row's start and end."""
    folded = [fold(column) for column in table.columns]
    blank = [None] * len(table.places)
    for columns in SPAN_COLUMNS:
        starts = [position for position, name in enumerate(folded) if name in columns.start]
        if columns.end is None:
            for position in starts:
                yield columns, [position], list(map(_two_ends, table.cells(position)))
            continue
        ends = [position for position, name in enumerate(folded) if name in columns.end]
        if starts or ends:
            start_cells = table.cells(starts[0]) if starts else blank
            end_cells = table.cells(ends[0]) if ends else blank
            yield columns, starts[:1] + ends[:1], list(zip(start_cells, end_cells, strict=True))


def _two_ends(cell: object) -> tuple[object, object]:
    if isinstance(cell, str) and cell.startswith(("[", "(")):
        cell = re.findall(r"""[^\s,'"\[\]()]+""", cell)
    if isinstance(cell, list) and len(cell) == 2:
        return cell[0], cell[1]
    return cell, cell  # No span ends where it starts, so unless the cell is blank, the row is named.


def _holds_span(start: object, end: object, unit: str) -> bool:
    if _is_blank(start) and _is_blank(end):
        return False
    return 0 <= _number(start, unit, 0.0) < _number(end, unit, math.inf)


def _is_blank(cell: object) -> bool:
    return str(cell).strip().lower() in NO_VALUE


def _number(cell: object, unit: str, default: float) -> float:
    """Frames or seconds; NaN if the cell holds neither."""
    if _is_blank(cell):
        return default
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    text = str(cell).strip()
    if unit != SECONDS and MAYBE_THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    text = text.replace(",", ".")
    if unit == SECONDS:
        if clock := CLOCK_TIME.fullmatch(text):
            hours, minutes, seconds = map(float, clock.groups("0"))
            return 3600 * hours + 60 * minutes + seconds
        text = text.removesuffix("s")
    try:
        number = float(text)
    except ValueError:
        return math.nan
    if unit == FRAMES and not number.is_integer():
        return math.nan
    return number / 1000 if unit == MILLISECONDS else number


def _windows(cell: object, key: str | None) -> tuple[list[dict[str, object]], str | None]:
    """The objects that each caption a span, and the key of their captions."""
    if _are_windows(cell):
        return cell, key
    if not isinstance(cell, dict):
        return [], key
    lists = {fold(name): value for name, value in cell.items() if _are_windows(value)}
    if key and fold(key) in lists:
        return lists[fold(key)], None
    other_names = set(map(fold, cell)) - lists.keys()
    if any(other_names & names for names in caption_ranks(key)):  # It has a caption of its own.
        return [cell] if _are_windows([cell]) else [], key
    accepted = (windows for name, windows in lists.items() if not name.startswith("filtered"))
    return next(accepted, []), key


def _are_windows(value: object) -> TypeGuard[list[dict[str, object]]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) and item for item in value):
        return False
    return any(fold(name) in SPAN_NAMES for item in value for name in item)
