"""Find the video and the caption among a table's columns."""

import re
from collections.abc import Sequence

from cosmos25.storage.text_files import FormatError

# Names in order of preference. Two of one rank in a table are ambiguous.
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


def fold(name: object) -> str:
    """A header without its case, spaces and punctuation: "File Name" and "file_name" are one column."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def video_ranks(asked: str | None) -> Sequence[set[str]]:
    if asked is None:
        return VIDEO_COLUMNS
    # `datasets` shows a videofolder's file_name as "video", and left_file_name as "left".
    shown_as = [{"filename"}] if fold(asked) in ("video", "image") else []
    return [{fold(asked)}, {fold(asked) + "filename"}, *shown_as]


def caption_ranks(asked: str | None) -> Sequence[set[str]]:
    return CAPTION_COLUMNS if asked is None else [{fold(asked)}]


def find_column(columns: Sequence[str], ranks: Sequence[set[str]], place: str, flag: str) -> int | None:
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
