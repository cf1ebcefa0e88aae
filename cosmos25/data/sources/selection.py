"""Choose among the samples that a reader has listed, fetch their files, and make their captions and values final."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from cosmos25.data.samples import DatasetOptions, ImageSequence, Listing, Sample, ValueFile
from cosmos25.data.sources.captions import clean_caption
from cosmos25.data.sources.hub_tree import describe_files
from cosmos25.data.sources.named_numbers import finish_values, open_value_files
from cosmos25.data.sources.reader import Reader, first_of_each_split, subset_rank
from cosmos25.data.sources.spans import apply_span
from cosmos25.data.sources.splits import split_name
from cosmos25.data.trigger_words import TRIGGER_MARK, with_trigger_word
from cosmos25.errors import InputError
from cosmos25.storage.file_warnings import warn

HELD_OUT_SPLITS = ("validation", "test")


def select_samples(listing: Listing, options: DatasetOptions) -> None:
    _choose_splits(listing, options.split)
    _merge_repeated_videos(listing)
    if options.max_samples:
        _keep_subset(listing, options.max_samples, options.shuffle_seed)


def complete_samples(listing: Listing, reader: Reader) -> None:
    tree = reader.tree
    options = reader.options

    def needed_files() -> Iterator[str]:
        paths = set(chain.from_iterable(map(_paths_of, listing.samples)))
        yield from (os.path.relpath(path, tree.root) for path in paths)
        yield from reader.files_to_complete(listing.samples)

    def complete(sample: Sample) -> None:
        reader.complete(sample)
        apply_span(sample)
        open_value_files(sample, options)

    absent = tree.absent(needed_files()) if tree.metadata_only else {}
    if absent:
        warn(f"Still to download: {describe_files(absent)}. A dry run fetches only metadata")
        _use_placeholders(listing, reader)
    else:
        tree.fetch(needed_files())
        listing.apply(complete)
    if options.value_columns:
        finish_values(listing, options)
    _finish_captions(listing, options)
    for sample in listing.samples:
        sample.source = sample.source.encode(errors="backslashreplace").decode()  # The index takes only UTF-8.


def _choose_splits(listing: Listing, asked: str) -> None:
    """Make the asked split the one to train on, keep validation and test as they are, and drop the rest."""
    found = list(dict.fromkeys(entry.split for entry in listing.entries))
    chosen = split_name(asked)
    if found and chosen not in found:
        if len(found) > 1:
            raise InputError(f"the dataset has no split {asked!r}: choose among {', '.join(found)} with --split")
        chosen = found[0]
        warn(f"There is no split {asked!r}, so the only split, {chosen!r}, is the one to train on")
    dropped = [split for split in found if split not in (chosen, *HELD_OUT_SPLITS)]
    if dropped:
        warn(f"Splits left out (see --split): {', '.join(dropped)}")
    listing.skipped = [skip for skip in listing.skipped if skip.split not in dropped]
    listing.samples = [sample for sample in listing.samples if sample.split not in dropped]
    for sample in listing.samples:
        if sample.split == chosen:
            sample.split = "train"


def _merge_repeated_videos(listing: Listing) -> None:
    """Several rows for one video are one clip with several captions, unless each has values of its own."""
    merged: dict[object, Sample] = {}
    for sample in listing.samples:
        key: object = sample
        if isinstance(sample.media, Path) and not sample.values:
            segment = (sample.span.start, sample.span.end) if sample.span else sample.segment
            key = (sample.source, sample.split, segment)
        if key in merged:
            warn("Videos in several rows, each kept as one clip with all its captions", sample.source)
            sample.captions = tuple(dict.fromkeys(merged[key].captions + sample.captions))
        merged[key] = sample
    listing.samples = list(merged.values())


def _keep_subset(listing: Listing, size: int, seed: int | None) -> None:
    if seed is not None:
        listing.samples.sort(key=lambda sample: subset_rank(sample.episode_id, seed))
    kept = list(first_of_each_split(listing.samples, lambda sample: sample.split, size))
    if len(kept) < len(listing.samples):
        listing.replaced_skips = len(listing.skipped)
    if seed is not None:
        kept.sort(key=lambda sample: sample.episode_id)  # Neighboring episodes share their tables.
    listing.samples = kept


def _paths_of(sample: Sample) -> list[Path]:
    files: list[object] = [value.file for value in sample.values.values() if isinstance(value, ValueFile)]
    for view in sample.videos:
        files += view.media.frames if isinstance(view.media, ImageSequence) else [view.media]
    return [file for file in files if isinstance(file, Path)]


def _use_placeholders(listing: Listing, reader: Reader) -> None:
    """A dry run goes by what the metadata states."""
    listing.is_downloaded = False
    placeholders = {column: reader.placeholder(column) for column in reader.options.value_columns}
    for sample in listing.samples:
        stated = {column: value for column, value in sample.values.items() if not isinstance(value, ValueFile)}
        sample.values = placeholders | stated


def _finish_captions(listing: Listing, options: DatasetOptions) -> None:
    trigger_word = clean_caption(options.trigger_word or "", "--trigger_word")
    default = clean_caption(options.default_caption or "", "--default_caption")
    for sample in listing.samples:
        sample.has_own_caption = bool(sample.captions)
        if not sample.captions and not options.caption_model:
            sample.captions = (default,)
        if not trigger_word and any(map(TRIGGER_MARK.search, sample.captions)):
            warn("Captions whose [trigger] is left out, since there is no --trigger_word", sample.source)
        sample.captions = tuple(with_trigger_word(caption, trigger_word) for caption in sample.captions)
