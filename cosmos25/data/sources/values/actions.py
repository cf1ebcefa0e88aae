"""Join and check the values of --action_column."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from cosmos25.data.samples import Listing, Skip
from cosmos25.data.sources.columns import fold
from cosmos25.data.sources.values.extras import Value, read_value
from cosmos25.storage.text_files import FormatError


def join_actions(values: Mapping[str, Value], columns: Sequence[str]) -> np.ndarray:
    """float32 [steps, size]: the columns side by side, in the order given."""
    parts = [_as_rows(read_value(values[column], column), column) for column in columns]
    if len({len(part) for part in parts}) > 1:
        counts = ", ".join(f"{column} has {len(part)}" for column, part in zip(columns, parts, strict=True))
        raise FormatError(f"its action columns differ in length: {counts}")
    return np.concatenate(parts, axis=1)


def skip_other_sizes(listing: Listing) -> None:
    """One model takes actions of one size: the size of most samples."""
    sizes = [0 if sample.actions is None else sample.actions.shape[1] for sample in listing.samples]
    if len(set(sizes)) < 2:
        return
    ((usual, _),) = Counter(sizes).most_common(1)
    sized = list(zip(listing.samples, sizes, strict=True))
    listing.samples = [sample for sample, size in sized if size == usual]
    cause = "its actions have {} numbers each, and the others' have {}"
    listing.skipped += [Skip(s.source, cause.format(size, usual), s.split) for s, size in sized if size != usual]


def is_action_name(name: str) -> bool:
    """action, actions, action.joint_position, and the like."""
    return fold(name).startswith("action")


def note_unread_actions(listing: Listing, columns: Sequence[str]) -> None:
    note = f"The dataset's actions are not read. To train a world model, pass --action_column {' '.join(columns)}"
    if columns:
        listing.note_once(note)


def _as_rows(value: np.ndarray | str, column: str) -> np.ndarray:
    if isinstance(value, str) or not value.ndim or not value.size:
        raise FormatError(f"its {column} is {str(value)[:40]!r}, where numbers for each frame are expected")
    with np.errstate(over="ignore"):  # What overflows is named below.
        rows = value.reshape(len(value), -1).astype(np.float32)
    if bad := np.flatnonzero(~np.isfinite(rows).all(axis=1)).tolist():
        raise FormatError(f"its {column} is not finite at frame {bad[0]}")
    return rows
