"""Read the clips of a finished cache."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from cosmos25.data.cache.index import IndexRow
from cosmos25.data.cache.manifest import Manifest
from cosmos25.errors import InputError
from cosmos25.model.actions import Normalizer

Batch = dict[str, Any]  # what a trainer's `load_sample` returns, to which an edit may add anything


class Row(IndexRow, total=False):
    """A row of a cache's index, with what a run adds."""

    step: int
    index: int
    sigma: float


@dataclass(frozen=True, eq=False)
class Cache:
    name: str  # as it was typed
    folder: Path
    manifest: Manifest
    rows: Dataset  # those to train on
    held_out: Dataset | None
    commit: str | None = None  # of the dataset or the cache on the Hub
    held_out_split: str = "train"  # the split that `held_out` is, or is taken from
    null_text: Tensor = torch.zeros(())  # what stands in for every token of a dropped caption
    normalizers: Mapping[str, Normalizer] = field(default_factory=dict)  # of a robot's actions, states and rewards
    column_order: Mapping[str, np.ndarray] = field(default_factory=dict)  # which puts those in the model's order
    action_gain: Tensor | None = None  # on each number of a frame's actions, where changes are spread over more steps

    def read(self, file: str) -> dict[str, Tensor]:
        if Path(file).anchor or ".." in file:
            raise InputError(f"the cache {self.name} names a file outside it, {file!r}: run preprocess.py on its data")
        try:
            tensors = load_file(self.folder / file)
        except (OSError, SafetensorError) as error:
            problem = f"the cache {self.name} is damaged at {file} ({error})"
            raise InputError(f"{problem}: run preprocess.py on it again") from error
        for kind in tensors.keys() & self.column_order.keys():
            tensors[kind] = tensors[kind][:, self.column_order[kind]]
        if self.action_gain is not None and "actions" in tensors:
            tensors["actions"] = tensors["actions"] * self.action_gain
        return tensors

    def read_extra(self, row: Row) -> Batch:
        """A clip's other columns by name, with a robot's actions normalized."""
        extra = json.loads(row.get("extra_text") or "{}")
        if row.get("extra_file"):
            extra |= self.read(row["extra_file"])
        if "actions" in self.normalizers:
            extra["actions"] = self.normalizers["actions"].normalize(extra["actions"])
            if "successes" not in self.normalizers:  # Another dataset of the blend lacks them.
                extra.pop("successes", None)
        return extra
