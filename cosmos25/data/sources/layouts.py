"""Read a dataset, in whatever layout, into the samples that the options choose."""

import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from cosmos25.data.cache_marks import MANIFEST, is_cache
from cosmos25.data.samples import DatasetOptions, Listing, Sample
from cosmos25.data.sources.captions import clean_caption
from cosmos25.data.sources.drafts import as_draft, finish_drafts
from cosmos25.data.sources.file_tree import FileTree, is_archive, is_litter, is_media, suffix_of
from cosmos25.data.sources.files.archives import unpack
from cosmos25.data.sources.files.dataset_card import config_files
from cosmos25.data.sources.files.hub_tree import open_hub_tree
from cosmos25.data.sources.recognition import read_file, read_files
from cosmos25.data.sources.robots import lerobot
from cosmos25.data.sources.splits import choose_splits
from cosmos25.data.sources.tables import TABLE_SUFFIXES
from cosmos25.errors import fail
from cosmos25.storage.text_files import FormatError, assumed_encodings

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def read_dataset(options: DatasetOptions) -> Listing:
    """The samples that the options choose, with their files on disk and their captions final."""
    try:
        with assumed_encodings() as encodings:
            tree, file = _locate(options)
            listing = read_file(tree, file, options) if file else _read_folder(tree, options)
            _check_flags_apply(listing, options, is_file=file is not None)
            choose_splits(listing, options.split)
            _merge_repeated_videos(listing)
            listing.samples = _first_of_each_split(listing.samples, options.max_samples)
            finish_drafts(listing, tree, options)
        listing.samples = _with_final_captions(listing.samples, options)
    except FormatError as error:
        fail(str(error))
    for encoding in sorted(set(encodings.values())):
        names = [name for name, assumed in encodings.items() if assumed == encoding]
        listing.note_files(names, f"Not Unicode, and read as {encoding} (if that is wrong, save as UTF-8)")
    return listing


def _locate(options: DatasetOptions) -> tuple[FileTree, str | None]:
    """The tree that the name stands for and, if it names one file, that file."""
    name, data_dir = os.path.expanduser(options.dataset_name), ""
    if not os.path.exists(name) and "@" in name:
        name, data_dir = name.rsplit("@", 1)
        data_dir = data_dir.replace("\\", "/").strip("/")
    if HUB_ID.fullmatch(name) and not (os.path.exists(name) or _is_table_or_archive(name) or is_media(name)):
        file = data_dir if _is_table_or_archive(data_dir) else None
        tree = open_hub_tree(name, options.dataset_revision, "" if file else data_dir)
    else:
        is_packed = is_archive(name) and os.path.isfile(name)
        path = _unpacked(Path(name), data_dir) if is_packed else Path(os.path.abspath(os.path.join(name, data_dir)))
        if not name or not os.path.exists(path):
            fail(f"there is no folder or file {options.dataset_name!r}, and that is no Hub id (owner/name)")
        tree, file = (FileTree(path), None) if path.is_dir() else (FileTree(path.parent, is_dataset=False), path.name)
    if file and is_archive(file):
        return FileTree(_unpacked(tree.local(file), "")), None
    return tree, file


def _is_table_or_archive(name: str) -> bool:
    return suffix_of(name) in TABLE_SUFFIXES or is_archive(name)


def _unpacked(archive: Path, data_dir: str) -> Path:
    """A folder is mostly packed together with its own name."""
    folder = unpack(archive, archive.name)
    while not data_dir or not (folder / data_dir).exists():
        entries = [entry for entry in folder.iterdir() if not is_litter(entry.name)]
        if len(entries) != 1 or not entries[0].is_dir():
            break
        folder = entries[0]
    return folder / data_dir


def _read_folder(tree: FileTree, options: DatasetOptions) -> Listing:
    tree.fetch(filter(tree.exists, [MANIFEST]))
    if is_cache(tree.root):
        fail(f"{options.dataset_name} is already a cache: pass it to a trainer as --dataset_name")
    if tree.exists(lerobot.INFO):
        return lerobot.read_lerobot(tree, options)
    by_split = config_files(tree, options.dataset_config_name) or {None: tree.files}
    whole = Listing("")
    for split, files in by_split.items():
        part = read_files(tree, files, options)
        whole.layout, whole.action_scale = part.layout, part.action_scale
        whole.samples += [replace(sample, split=split) for sample in part.samples] if split else part.samples
        whole.skipped += [skip._replace(split=split or skip.split) for skip in part.skipped]
        whole.notes = list(dict.fromkeys(whole.notes + part.notes))
    return whole


def _check_flags_apply(listing: Listing, options: DatasetOptions, *, is_file: bool) -> None:
    layout = listing.layout
    for flag in ("camera", "tile_cameras"):
        if getattr(options, flag) and not layout.startswith(("LeRobot", "Bridge")):
            fail(f"--{flag} is for LeRobot and Bridge, and this is: {layout}. In a table, use --video_column")
    has_no_effect = {
        "dataset_revision": os.path.exists(os.path.expanduser(options.dataset_name.partition("@")[0])),
        "dataset_config_name": is_file or layout.startswith("LeRobot"),
        "video_column": layout.startswith(("finetrainers", "one video", "Cosmos-Curate")),
        "caption_column": layout.startswith("finetrainers"),
        "default_caption": bool(options.caption_model),
    }
    for flag in (flag for flag, is_idle in has_no_effect.items() if is_idle and getattr(options, flag)):
        beside = "--caption_model" if flag == "default_caption" else "this dataset"
        listing.notes.append(f"--{flag} has no effect with {beside}")


def _merge_repeated_videos(listing: Listing) -> None:
    """Several rows for one video are one clip with several captions."""
    merged: dict[object, Sample] = {}
    repeated = {}
    for position, sample in enumerate(listing.samples):
        can_merge = isinstance(sample.media, Path) and not as_draft(sample).values  # Each row's values are its own.
        key = (sample.source, sample.split, sample.segment) if can_merge else position
        if key in merged:
            repeated[sample.source] = True
            sample = replace(sample, captions=tuple(dict.fromkeys(merged[key].captions + sample.captions)))
        merged[key] = sample
    listing.samples = list(merged.values())
    listing.note_files(list(repeated), "Videos in several rows, each kept as one clip with all its captions")


def _first_of_each_split(samples: list[Sample], cap: int | None) -> list[Sample]:
    counts: Counter[str] = Counter()
    kept = []
    for sample in samples:
        counts[sample.split] += 1
        if cap is None or counts[sample.split] <= cap:
            kept.append(sample)
    return kept


def _with_final_captions(samples: list[Sample], options: DatasetOptions) -> list[Sample]:
    # A clip without a caption stays so for --caption_model to caption.
    default = [] if options.caption_model else [clean_caption(options.default_caption or "", "--default_caption")]
    trigger = clean_caption(options.trigger_word or "", "--trigger_word")
    return [
        replace(
            sample,
            # A name that is not UTF-8 cannot go into the index as it is.
            source=sample.source.encode(errors="backslashreplace").decode(),
            captions=tuple(f"{trigger} {caption}".strip() for caption in sample.captions or default),
        )
        for sample in samples
    ]
