"""Tell a sample's split from the names around it, and choose the splits that go into a cache."""

import posixpath
import re
import unicodedata
from dataclasses import replace

from cosmos25.data.samples import Listing
from cosmos25.data.sources.columns import fold
from cosmos25.data.sources.file_tree import is_archive
from cosmos25.errors import fail

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
HELD_OUT = ("validation", "test")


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


def choose_splits(listing: Listing, asked: str) -> None:
    """Make the asked split the one to train on, keep validation and test as they are, and drop the rest."""
    found = list(dict.fromkeys([sample.split for sample in listing.samples] + [skip.split for skip in listing.skipped]))
    chosen = split_name(asked)
    if found and chosen not in found:
        if len(found) > 1:
            fail(f"the dataset has no split {asked!r}: choose among {', '.join(found)} with --split")
        chosen = found[0]
        listing.notes.append(f"There is no split {asked!r}, so the only split, {chosen!r}, is the one to train on")
    if dropped := [split for split in found if split not in (chosen, *HELD_OUT)]:
        listing.notes.append(f"Splits left out (see --split): {', '.join(dropped)}")
    listing.skipped = [skip for skip in listing.skipped if skip.split not in dropped]
    kept = (sample for sample in listing.samples if sample.split not in dropped)
    listing.samples = [replace(sample, split="train") if sample.split == chosen else sample for sample in kept]
