"""Find the files of a cache that cannot be trained on."""

import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from safetensors import SafetensorError, safe_open

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

# The index columns that name files, with the tensor that each must hold. Extra data has any, and may well be zero.
TENSOR_OF_COLUMN = {"latent_file": "latents", "text_files": "text", "extra_file": None}
LEAVES_FOLDER = r"^[/\\]|^[A-Za-z]:|(^|[/\\])\.\.([/\\]|$)"
BLOCK = 256  # No encoder gives this many zeros in a row, and a lost page of a disk gives more.
SECONDS_TO_CHECK = 5.0
OUTSIDE = "the path leaves the cache's folder"


def damaged_files(folder: Path, rows: "pa.Table | Dataset", seconds: float = SECONDS_TO_CHECK) -> list[str]:
    """A line "name: cause" for each bad file that `rows` names.

    Every path is checked. Files are sampled, in random order, for `seconds` at most, so call it in one process.
    """
    table = rows if isinstance(rows, pa.Table) else rows.with_format("arrow")[:]
    columns = files_by_column(table)
    for names in columns.values():
        outside = names.filter(pc.match_substring_regex(names, LEAVES_FOLDER))
        if len(outside):
            return [f"{name}: {OUTSIDE}" for name in outside.tolist()]
    damaged = set()
    unchecked = 0
    for column, names in columns.items():
        deadline = time.monotonic() + seconds / len(columns)
        order = np.random.default_rng(0).permutation(len(names))
        for done, position in enumerate(order):
            if time.monotonic() > deadline:
                unchecked += len(names) - done
                break
            name = names[int(position)].as_py()
            if cause := damage_of(folder / name, TENSOR_OF_COLUMN[column], read_all=False):
                damaged.add(f"{name}: {cause}")
    if unchecked:
        logger.info(f"To start quickly, {unchecked:,} files of {folder} were not checked. preprocess.py checks all")
    return sorted(damaged)


def files_by_column(index: pa.Table) -> dict[str, pa.Array]:
    """The distinct files that each column names."""
    columns = {column: index[column] for column in TENSOR_OF_COLUMN if column in index.column_names}
    if "text_files" in columns:
        columns["text_files"] = pc.list_flatten(columns["text_files"])
    return {column: pc.unique(names).drop_null() for column, names in columns.items()}


def damage_of(path: Path, tensor_name: str | None, *, read_all: bool) -> str | None:
    """Why the file cannot be used, if so. Unless `read_all`, only its header and three blocks of values are read."""
    try:
        with safe_open(path, "pt") as file:
            if tensor_name is None:
                return None
            values = file.get_tensor(tensor_name).flatten()
    except FileNotFoundError:
        return "it is missing"
    except (OSError, SafetensorError):
        return "it is cut short or damaged"
    size = min(BLOCK, len(values))
    blocks = values.unfold(0, size, max(size, 1))
    if not read_all:
        blocks = blocks[[0, len(blocks) // 2]]
    last = values[-size:][None]
    for part in (blocks, last):
        if not part.isfinite().all():
            return "it holds NaN or infinity"
        if not part.view(torch.uint8).any(dim=1).all():
            return "it has been overwritten with zeros"
    return None
