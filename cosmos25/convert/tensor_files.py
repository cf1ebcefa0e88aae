"""Map a file of tensors from disk, as it is, without running any code from it."""

import io
import json
import mmap
import os
import pickle
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from safetensors import SafetensorError, safe_open

from cosmos25.convert.adapter import Tensors
from cosmos25.convert.locating import PEFT_CONFIG, PEFT_FILE
from cosmos25.errors import InputError


class TensorFile(NamedTuple):
    tensors: Tensors
    header: dict[str, str]
    peft_config: dict[str, object]  # empty if the file has none


def read_safetensors(path: Path) -> TensorFile:
    try:
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
            header = _without_prefix(file.metadata() or {})
        config = json.loads(header.get("lora_adapter_metadata", "{}"))
        config_file = path.with_name(PEFT_CONFIG)
        if not config and path.name == PEFT_FILE and config_file.is_file():
            config = json.loads(config_file.read_bytes())
        return TensorFile(tensors, header, _without_prefix(config))
    except (OSError, SafetensorError, ValueError, AttributeError) as error:
        raise InputError(f"cannot read {path} ({error}): download or export it again") from error


def _without_prefix(entries: dict) -> dict:
    return {key.removeprefix("transformer."): value for key, value in entries.items()}


def read_pickle(path: Path) -> TensorFile:
    try:
        with _mapping_for(path), torch.serialization.safe_globals([io.BytesIO]):  # Transformer Engine's extra state
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than tensors, and loading it could run code: save its state dict alone"
        ) from None
    except (OSError, RuntimeError, EOFError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"cannot read {path} as a .pt or .safetensors file of weights ({cause})") from error
    if isinstance(state, dict):
        state = state.get("model", state.get("state_dict", state))
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise InputError(f"{path} is not a state dict")
    return TensorFile(state, {}, {})


def _mapping_for(path: Path) -> AbstractContextManager:
    """Linux refuses a private mapping larger than its memory, as 14B's can be. We never write to the tensors."""
    is_larger_than_memory = path.stat().st_size > psutil.virtual_memory().total
    if sys.platform == "linux" and is_larger_than_memory and os.access(path, os.W_OK):
        return torch.serialization.set_default_mmap_options(mmap.MAP_SHARED)
    return nullcontext()
