"""Save and restore any optimizer's state, and make it work on sharded parameters.

A sharded optimizer's saved state is that of the one-process optimizer, so a checkpoint resumes on any number of
processes.
"""

from pathlib import Path
from typing import cast

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from cosmos25.errors import InputError
from cosmos25.training.flags import Args
from cosmos25.training.optimizer_wrappers import PagedOptimizer, ShardedAdamW8bit, ShardedOptimizer, parameters_of
from cosmos25.training.sharding import gather_on_main

STATE_FILE, GROUPS_FILE = "optimizer.pt", "optimizer_groups.pt"


def optimizer_bytes(args: Args) -> int:
    """AdamW's two moments, for each trained parameter."""
    return 2 if args.use_8bit_adam else 8


def prepare_optimizer(optimizer: Optimizer, transformer: nn.Module, is_sharded: bool) -> Optimizer:
    """Wrap it if need be, and note how each group of parameters begins."""
    kind = type(optimizer).__name__
    if is_sharded:
        optimizer = for_shards(optimizer)
    elif getattr(optimizer, "is_paged", False):
        optimizer = cast(Optimizer, PagedOptimizer(optimizer))
    names = {parameter: name for name, parameter in transformer.named_parameters()}
    for group in optimizer.param_groups:
        group["initial_lr"] = float(group["lr"])
        group["as_made"] = group | {"params": None}  # so that a checkpoint can tell what has changed since
        group["layout"] = [kind, *map(names.get, group["params"])]
    return optimizer


def for_shards(optimizer: Optimizer) -> Optimizer:
    if not all(isinstance(parameter, DTensor) for parameter in parameters_of(optimizer)):
        raise InputError("a trained parameter was added after the model was sharded: attach it in `add_modules`")
    library = type(optimizer).__module__
    name = type(optimizer).__name__
    if library.startswith("bitsandbytes") and name == "AdamW8bit":
        kept = ("params", "lr", "betas", "eps", "weight_decay")
        groups = [{key: group[key] for key in kept} for group in optimizer.param_groups]
        return cast(Optimizer, ShardedAdamW8bit(groups))
    if not library.startswith("torch.optim"):
        raise InputError(f"{name} is not known to work on FSDP2's shards: use one of torch.optim, or launch with DDP")
    return cast(Optimizer, ShardedOptimizer(optimizer))


def gather_optimizer_state(optimizer: Optimizer, cpu_group: ProcessGroup | None) -> dict:
    """Its state dict, whole on the main rank. Under FSDP2 every rank must call it."""
    state_dict = optimizer.state_dict()
    for number, state in sorted(state_dict["state"].items()):
        if any(isinstance(value, DTensor) for value in state.values()):
            state_dict["state"][number] = gather_on_main(state.items(), cpu_group)
    return state_dict


def save_optimizer_state(state_dict: dict, checkpoint: Path) -> None:
    contents = {STATE_FILE: state_dict["state"], GROUPS_FILE: [state_in(group) for group in state_dict["param_groups"]]}
    for name, content in contents.items():
        with (checkpoint / name).open("wb") as file:  # Given a path, torch hides why a write failed.
            torch.save(content, file)


def state_in(group: dict) -> dict:
    """What the optimizer has written into a group since it was made, as Prodigy does. The rest follows from flags."""
    as_made = group["as_made"]
    keys = group.keys() - {"params", "lr", "as_made"}
    return {key: group[key] for key in keys if torch.is_tensor(group[key]) or group[key] != as_made.get(key)}


def load_optimizer_state(optimizer: Optimizer, checkpoint: Path, device: torch.device) -> None:
    groups = optimizer.param_groups
    if (checkpoint / GROUPS_FILE).exists():
        saved_groups = torch.load(checkpoint / GROUPS_FILE, device, weights_only=True)
        if [saved.get("layout") for saved in saved_groups] != [group["layout"] for group in groups]:
            raise InputError(f"{checkpoint} had another optimizer, or other groups of parameters: undo that edit")
        for group, saved in zip(groups, saved_groups, strict=True):
            group.update(saved)
    state = torch.load(checkpoint / STATE_FILE, "cpu", weights_only=True, mmap=True)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})  # the saved state, in today's groups
