"""Tell a video's split and its episode from the names around it."""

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
EPISODE_NAME = re.compile(r"episode_\d{6}(?!\d)")


def episode_name(index: int) -> str:
    """As LeRobot names an episode's files."""
    return f"episode_{index:06}"


def episode_of_path(name: str) -> str | None:
    """Files that users keep under LeRobot's names, such as top/episode_000012.mp4, show that episode."""
    found = EPISODE_NAME.search(name)
    return found[0] if found else None


def split_name(written: str) -> str:
    word = fold(unicodedata.normalize("NFKC", written))
    return SPLIT_WORDS.get(word, written.strip())


def split_of_folder(name: str) -> str | None:
    """The split that a file's folders name. Only a whole name counts: test_drive/ is no test split."""
    folders = name.lower().replace("\\", "/").split("/")[:-1]
    if ".." in folders or folders[:1] == [""]:  # These folders belong to the machine, not to the dataset.
        return None
    for folder in folders:
        split = split_of_table(folder) if is_archive(folder) else SPLIT_WORDS.get(folder)
        if split:
            return split
    return None


def split_of_table(name: str) -> str | None:
    """The split in a name such as val.csv or data/train-00000-of-00004.parquet."""
    words = re.split(r"[^a-z]+", posixpath.basename(name).lower())
    splits = (SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS)
    return split_of_folder(name) or next(splits, None)
