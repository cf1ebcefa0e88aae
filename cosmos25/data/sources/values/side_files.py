"""Values in files that share a video's name, as mask/clip.png or clip.mask.png do."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from cosmos25.data.samples import Listing, Skip
from cosmos25.data.sources.columns import fold
from cosmos25.data.sources.drafts import as_draft
from cosmos25.data.sources.file_tree import FileTree, is_media, suffix_of
from cosmos25.data.sources.files.path_ends import PathEnds
from cosmos25.data.sources.values.arrays import ARRAY_SUFFIXES
from cosmos25.data.sources.values.extras import Stored
from cosmos25.storage.text_files import FormatError

SIDE_FILE_SUFFIXES = ARRAY_SUFFIXES | {".txt"}


def side_files(files: Sequence[str], column: str) -> dict[str, str]:
    """The files that are named after a column, each with what its name says of its clip's path."""
    labels = (fold(column), fold(column) + "s")
    found = {}
    for name in (name for name in files if suffix_of(name) in SIDE_FILE_SUFFIXES and labels[0] in fold(name)):
        stem = posixpath.splitext(name)[0]
        clip, label = posixpath.splitext(stem)
        if fold(label) in labels:
            found[name] = clip
        elif any(fold(folder) in labels for folder in name.split("/")[:-1]):
            found[name] = stem
    if not found:
        return {}
    # labels/train.csv may be the dataset's table. But a mask whose video is gone is still no clip.
    videos = PathEnds(name for name in files if name not in found and is_media(name))
    return {name: clip for name, clip in found.items() if is_media(name) or videos.find(clip).names}


def add_side_files(listing: Listing, tree: FileTree, column: str, files: dict[str, str]) -> None:
    """Give each sample that has no value for the column its file among `files`, which are `side_files`."""
    drafts = list(map(as_draft, listing.samples))
    if all(column in draft.values for draft in drafts):
        return
    if not files:
        raise FormatError(f"there is no column {column!r}, and no file such as {column}/clip.npy or clip.{column}.npy")
    videos = PathEnds({draft.source for draft in drafts} | {skip.source for skip in listing.skipped})
    by_video = defaultdict(list)
    for name, clip in files.items():
        owners = videos.find_nearest(clip)
        if len({posixpath.dirname(owner) for owner in owners}) == 1:
            for owner in owners:
                by_video[owner].append(name)
    listing.samples = []
    for draft in drafts:
        found = by_video[draft.source]
        if column in draft.values:
            listing.samples.append(draft)
        elif len(found) == 1:
            stored = Stored(tree.path(found[0]), found[0])
            listing.samples.append(replace(draft, values={**draft.values, column: stored}))
        else:
            cause = f"{' and '.join(found)} could each be" if found else "no file of the same name holds"
            listing.skipped.append(Skip(draft.source, f"{cause} its {column}", draft.split))
