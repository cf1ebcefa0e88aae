"""Tell a video's split from the names around it."""

import posixpath
import re
import unicodedata

from cosmos25.data.sources.file_tree import is_archive
from cosmos25.data.sources.tables import fold

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def split_name(written: str) -> str:
    return SPLIT_WORDS.get(fold(unicodedata.normalize("NFKC", written)), written.strip())


def split_of_folder(name: str) -> str | None:
    """The split that a file's folders name. Only a whole name counts: test_drive/ is no test split."""
    folders = name.lower().replace("\\", "/").split("/")[:-1]
    if ".." in folders or folders[:1] == [""]:  # These folders belong to the machine, not to the dataset.
        return None
    splits = (split_of_table(folder) if is_archive(folder) else SPLIT_WORDS.get(folder) for folder in folders)
    return next(filter(None, splits), None)


def split_of_table(name: str) -> str | None:
    """The split in a name such as val.csv or data/train-00000-of-00004.parquet."""
    words = re.split(r"[^a-z]+", posixpath.basename(name).lower())
    return split_of_folder(name) or next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)
