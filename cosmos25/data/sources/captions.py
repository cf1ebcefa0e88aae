"""Turn a cell or a caption file into a clip's captions."""

import ast
import math
import re
import unicodedata
from pathlib import Path

from cosmos25.data.sources.tables import caption_ranks, find_column, fold
from cosmos25.storage.text_files import FormatError, parse_json, read_text

# Far above what real datasets hold.
MAX_CAPTION_CHARACTERS = 100_000
MAX_CAPTION_FILE_BYTES = 16 * 2**20
NVIDIA_LENGTHS = ("long", "medium", "short")
USABLE_STATUSES = (None, "success", "truncated")  # Those that Cosmos-Curate itself exports for training, or none.
# Left by fixed-width exports, and by captioners whose terminal output was saved.
INVISIBLE = re.compile(r"\0|\x1b\[[0-9;?]*[A-Za-z]")
QUOTED = r"""(?:"(?:[^"\\\n]|\\[\\"'nrt]|\\u[0-9a-fA-F]{4})*"|'(?:[^'\\\n]|\\[\\"'nrt]|\\x[0-9a-f]{2})*')"""
QUOTED_LIST = re.compile(rf"\[\s*(?:{QUOTED}\s*(?:,\s*)?)+\]")


class NoCaption(FormatError):
    """An object has no caption among its keys, or says that its captioner failed."""


def load_caption_file(path: Path, name: str) -> object:
    """A .json file may hold several captions. Any other file is one caption, however many lines it has."""
    text = read_text(path, name, MAX_CAPTION_FILE_BYTES)
    if not name.lower().endswith(".json") or not text.strip():
        return text
    # NVIDIA's loader takes an object without its outer braces.
    is_bare = re.match(r'\s*"[^"\\]*"\s*:', text)
    return parse_json(f"{{{text}}}" if is_bare else text, name)


def to_captions(value: object, place: str, key: str | None = None) -> tuple[str, ...]:
    """The distinct captions in a string, a list, or an object such as {"caption": ...} or {model: {"long": ...}}."""
    captions = dict.fromkeys(clean_caption(text, place) for text in _texts(value, place, key))
    return tuple(filter(None, captions))


def split_list_cell(cell: str) -> str | list[str]:
    """pandas writes a list into a CSV cell as ['one', 'two']."""
    if len(cell) > MAX_CAPTION_CHARACTERS or not QUOTED_LIST.fullmatch(cell):
        return cell
    return [ast.literal_eval(quoted) for quoted in re.findall(QUOTED, cell)]


def clean_caption(text: str, place: str) -> str:
    if len(text) > MAX_CAPTION_CHARACTERS:
        raise FormatError(f"{place}: a caption of {len(text):,} characters; the limit is {MAX_CAPTION_CHARACTERS:,}")
    try:
        # Through UTF-16, so that an escaped surrogate pair becomes its character.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError as error:
        raise FormatError(f"{place}: the caption holds half a character (a lone surrogate)") from error
    text = INVISIBLE.sub("", text).replace("\r\n", "\n").replace("\xa0", " ")
    return unicodedata.normalize("NFC", text).strip()


def _texts(value: object, place: str, key: str | None) -> list[str]:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return []
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        return [str(value)]
    if isinstance(value, list):
        return [text for item in value for text in _texts(item, place, key)]
    if not isinstance(value, dict):
        raise FormatError(f"{place}: a value of type {type(value).__name__} where a caption is expected")
    status = value.get("caption_status")
    if status not in USABLE_STATUSES:
        raise NoCaption(f"{place}: its caption_status is {status!r}")
    if entries := _caption_entries(value, place, key):
        return _texts(entries, place, key)
    wanted = repr(key) if key else "caption, text, prompt, long, medium or short"
    raise NoCaption(f"{place}: an object without {wanted} where a caption is expected")


def _caption_entries(entry: dict[str, object], place: str, key: str | None) -> list[object]:
    """The values of an object that are captions, looking into the objects within it if it has none of its own."""
    position = find_column(list(entry), caption_ranks(key), place, "--caption_column")
    if position is not None:
        return [list(entry.values())[position]]
    by_name = {fold(name): value for name, value in entry.items() if not isinstance(value, bool)}
    by_length = [by_name[length] for length in NVIDIA_LENGTHS if length in by_name]
    # Cosmos-Curate names each caption after its model, as in qwen_caption. Its has_caption is a boolean.
    by_model = [value for name, value in by_name.items() if name.endswith("caption")]
    if key is None and (by_length or by_model):
        return by_length or by_model
    inner = (value for value in entry.values() if isinstance(value, dict))
    return [found for value in inner for found in _caption_entries(value, place, key)]
