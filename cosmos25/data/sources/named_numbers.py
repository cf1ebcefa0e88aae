"""Line up the samples' numbers: in one order by their names, and of one size."""

import statistics
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from cosmos25.data.samples import DatasetOptions, Listing, Numbers, Sample, Value, ValueFile, View
from cosmos25.data.sources.arrays import NAMED_SUFFIXES, holds_footage, read_numbers, read_value, with_names
from cosmos25.data.sources.file_tree import suffix_of
from cosmos25.storage.file_warnings import warn
from cosmos25.storage.text_files import FormatError


def open_value_files(sample: Sample, options: DatasetOptions) -> None:
    """A table is read now, for its names, and a video becomes an aligned one. Arrays may be large, and wait."""
    for column in options.frame_columns:
        value = sample.values.get(column)
        if not isinstance(value, ValueFile):
            continue
        if suffix_of(value.name) in NAMED_SUFFIXES:
            sample.values[column] = read_numbers(value.file, value.name, column)
        elif column in options.aligned_column and holds_footage(value):
            sample.aligned_videos += (View(value.file, name=column),)


def finish_values(listing: Listing, options: DatasetOptions) -> None:
    """Make each sample's `robot`, and leave in its `values` only what the cache carries by name."""
    orders = {column: _usual_names(listing.samples, column) for column in options.frame_columns}
    extra_names = {column: list(orders[column]) for column in options.aligned_column if orders[column]}

    def finish(sample: Sample) -> None:
        for column, names in orders.items():
            _reorder(sample.values, column, names)
        sample.robot = {kind: _join(sample.values, columns) for kind, columns in options.robot_columns.items()}
        videos = [view.name for view in sample.aligned_videos]
        sample.values = {column: sample.values[column] for column in options.carried_columns if column not in videos}
        sample.per_frame = (*sample.per_frame, *options.aligned_column)
        sample.extra_names = extra_names

    listing.apply(finish)
    for kind in options.robot_columns:  # One model takes actions and states of one size: that of most samples.
        sizes = [sample.robot[kind].rows.shape[1] for sample in listing.samples]
        usual = 1 if kind in ("rewards", "successes") else statistics.mode(sizes or [0])
        listing.apply(partial(_check_size, kind=kind, usual=usual))
    _shift_actions(listing, options.action_shift)


def _shift_actions(listing: Listing, shift: int | None) -> None:
    """A converter may have copied each frame's state into its action, which then tells where the robot already is."""
    if shift is None:
        shift = int(sum(map(_copies_its_state, listing.samples)) > len(listing.samples) / 2)
        if shift:
            warn("Each action is a copy of its frame's state, so the next row's is taken. --action_shift 0 keeps them")
    listing.action_shift = shift
    for sample in listing.samples:
        if shift and (actions := sample.robot.get("actions")):
            later = np.concatenate([actions.rows[1:], actions.rows[-1:]])
            sample.robot = {**sample.robot, "actions": actions._replace(rows=later)}


def _copies_its_state(sample: Sample) -> bool:
    if not sample.robot.keys() >= {"actions", "states"}:
        return False
    actions = sample.robot["actions"].rows
    states = sample.robot["states"].rows[: len(actions)]
    if actions.shape != states.shape:
        return False
    has_moved = np.ptp(states, axis=0) > 0
    is_copied = np.isclose(actions, states, rtol=1e-5, atol=1e-7).all(axis=0)
    return bool(has_moved.any() and is_copied[has_moved].mean() > 0.5)


def _names_of(value: Value | None) -> tuple[str, ...]:
    return value.names if isinstance(value, Numbers) and value.names else ()


def _usual_names(samples: Sequence[Sample], column: str) -> tuple[str, ...]:
    """The names that most samples have, in the order that most of those have."""
    orders = [_names_of(sample.values.get(column)) for sample in samples]
    orders = list(filter(None, orders)) or [()]
    usual = statistics.mode(map(frozenset, orders))
    return statistics.mode(names for names in orders if set(names) == usual)


def _reorder(values: dict[str, Value], column: str, usual: tuple[str, ...]) -> None:
    """Numbers without names go by their position."""
    names = _names_of(values.get(column))
    if not names or names == usual:
        return
    if set(names) != set(usual):
        raise FormatError(f"its {column} has {', '.join(names)}, and the others' has {', '.join(usual)}")
    rows = read_value(values[column], column)
    positions = [names.index(name) for name in usual]
    values[column] = Numbers(np.take(rows, positions, axis=1), usual)


def _join(values: Mapping[str, Value], columns: Sequence[str]) -> Numbers:
    """float32 [steps, size]: the columns side by side. A name that several have follows that of its column."""
    parts = [_as_rows(read_value(values[column], column), column) for column in columns]
    if len(set(map(len, parts))) > 1:
        counts = ", ".join(f"{column} has {len(part)}" for column, part in zip(columns, parts, strict=True))
        raise FormatError(f"its columns differ in length: {counts}")
    pairs = [(column, name) for column in columns for name in _names_of(values[column])]
    plain = [name for _, name in pairs]
    names = [f"{column}.{name}" if plain.count(name) > 1 else name for column, name in pairs]
    return with_names(np.hstack(parts), names)


def _as_rows(value: np.ndarray | str, column: str) -> np.ndarray:
    if isinstance(value, str) or not value.ndim or not value.size:
        raise FormatError(f"its {column} is {str(value)[:40]!r}, where numbers for each frame are expected")
    with np.errstate(over="ignore"):  # What overflows is named below.
        rows = value.reshape(len(value), -1).astype(np.float32)
    is_finite = np.isfinite(rows).all(axis=1)
    if not is_finite.all():
        raise FormatError(f"its {column} is not finite at frame {is_finite.argmin()}")
    return rows


def _check_size(sample: Sample, kind: str, usual: int) -> None:
    size = sample.robot[kind].rows.shape[1]
    if size != usual:
        raise FormatError(f"its {kind} have {size} numbers each, and the others' have {usual}")
