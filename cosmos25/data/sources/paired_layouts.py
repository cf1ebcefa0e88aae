"""Layouts in which a caption file shares its video's name: beside it, or in NVIDIA's metas/ or captions/."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence

from cosmos25.data.samples import DatasetOptions, Listing, Sample, Skip
from cosmos25.data.sources.captions import read_caption_file
from cosmos25.data.sources.file_tree import IMAGE_SUFFIXES, VIDEO_SUFFIXES, FileTree, fold_name, is_media, suffix_of
from cosmos25.data.sources.splits import split_of_folder
from cosmos25.storage.text_files import FormatError

CAPTION_SUFFIXES = (".txt", ".caption", ".json")
MEDIA_FOLDERS = ("videos", "images", "clips")
CAPTION_FOLDERS = ("metas", "captions")


def pair_files(files: Sequence[str], options: DatasetOptions) -> dict[str, list[str]]:
    """For each video or image, the caption files that could be its own; more than one is ambiguous."""
    caption_files = defaultdict(list)
    for name in files:
        if suffix_of(name) in CAPTION_SUFFIXES:
            caption_files[_folded_stem(name), suffix_of(name)].append(name)
    # Text comes first, unless a key is asked for: only JSON has keys.
    suffixes = CAPTION_SUFFIXES[::-1] if options.caption_column else CAPTION_SUFFIXES
    pairs = {}
    for name in filter(is_media, files):
        stems = _caption_stems(name)
        keys = ((stem, suffix) for suffix in suffixes for stem in stems)
        found = next((caption_files[key] for key in keys if key in caption_files), [])
        same_case = [other for other in found if posixpath.splitext(other)[0] == posixpath.splitext(name)[0]]
        pairs[name] = same_case or found
    return pairs


def add_pairs(listing: Listing, tree: FileTree, files: Sequence[str], options: DatasetOptions) -> None:
    pairs = pair_files(files, options)
    used = {caption_file for found in pairs.values() for caption_file in found}
    tree.fetch(used)
    video_stems = {_folded_stem(name) for name in pairs if suffix_of(name) in VIDEO_SUFFIXES}
    previews = []
    for name, found in pairs.items():
        if suffix_of(name) in IMAGE_SUFFIXES and _folded_stem(name) in video_stems:
            previews.append(name)
            continue
        split = split_of_folder(name) or "train"
        try:
            listing.samples.append(Sample(name, tree.path(name), _captions(tree, name, found, options), split))
        except FormatError as error:
            listing.skipped.append(Skip(name, str(error), split))
    listing.note_files(previews, "Images left out as previews of the videos that they are named after")
    listing.note_files([n for n in files if suffix_of(n) == ".txt" and n not in used], "Text files without a video")


def _captions(tree: FileTree, name: str, found: list[str], options: DatasetOptions) -> tuple[str, ...]:
    if len(found) > 1:
        raise FormatError(f"{' and '.join(found)} could each be its caption; remove one")
    if found:
        return read_caption_file(tree.path(found[0]), found[0], options.caption_column)
    if options.default_caption is None:
        expected = posixpath.splitext(posixpath.basename(name))[0] + ".txt"
        raise FormatError(f"it has no caption: add {expected}, or pass --default_caption")
    return ()


def _folded_stem(name: str) -> str:
    return fold_name(posixpath.splitext(name)[0]).rstrip()


def _caption_stems(name: str) -> list[str]:
    stem = _folded_stem(name)
    parts = stem.split("/")
    stems = [fold_name(name), stem]
    for position, folder in enumerate(parts[:-1]):
        if folder in MEDIA_FOLDERS:
            stems += ["/".join([*parts[:position], other, *parts[position + 1 :]]) for other in CAPTION_FOLDERS]
    return stems + ["/".join([*parts[:-1], other, parts[-1]]) for other in CAPTION_FOLDERS]
