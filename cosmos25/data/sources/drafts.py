"""Read what costs time or traffic only for the samples that the split and --max_samples leave."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from cosmos25.data.samples import ClipError, DatasetOptions, ImageSequence, Listing, Sample, Skip
from cosmos25.data.sources.file_tree import FileTree
from cosmos25.data.sources.values.actions import join_actions, skip_other_sizes
from cosmos25.data.sources.values.extras import Extras, Stored, Value
from cosmos25.storage.text_files import FormatError


@dataclass(frozen=True)
class Draft(Sample):
    """A sample as a layout lists it. `complete`, if any, does the rest once the sample's files are on disk."""

    values: Mapping[str, Value] = field(default_factory=dict, compare=False)  # By the column that was asked for.
    needs: tuple[Path, ...] = ()  # Further files that `complete` reads.
    complete: Callable[["Draft"], "Draft"] | None = None
    remark: str = ""  # For a note that lists the samples of which it is true.


def as_draft(sample: Sample) -> Draft:
    return sample if isinstance(sample, Draft) else Draft(**vars(sample))


def finish_drafts(listing: Listing, tree: FileTree, options: DatasetOptions) -> None:
    drafts = list(map(as_draft, listing.samples))
    _fetch(tree, drafts)
    listing.samples, completed = [], []
    remarks = defaultdict(list)
    for draft in drafts:
        try:
            completed.append(draft.complete(draft) if draft.complete else draft)
            listing.samples.append(_finish(completed[-1], options))
            remarks[completed[-1].remark].append(draft.source)
        except (FormatError, ClipError) as error:
            listing.skipped.append(Skip(draft.source, str(error), draft.split))
    _fetch(tree, [done for done in completed if done.needs])  # What was needed may name further files.
    skip_other_sizes(listing)
    for remark in filter(None, remarks):
        listing.note_files(list(dict.fromkeys(remarks[remark])), remark)


def _finish(draft: Draft, options: DatasetOptions) -> Sample:
    extras = Extras({column: draft.values[column] for column in options.extra_column}) if options.extra_column else {}
    actions = join_actions(draft.values, options.action_column) if options.action_column else None
    return replace(draft, extras=extras, actions=actions, values={}, needs=(), complete=None)


def _fetch(tree: FileTree, drafts: list[Draft]) -> None:
    tree.fetch(os.path.relpath(file, tree.root) for draft in drafts for file in _files(draft) if isinstance(file, Path))


def _files(draft: Draft) -> Iterator[object]:
    for media in (draft.media, *(tile.media for tile in draft.tiles)):
        yield from media.frames if isinstance(media, ImageSequence) else [media]
    yield from (value.file for value in draft.values.values() if isinstance(value, Stored))
    yield from draft.needs
