"""Make a trainer's optimiser work on sharded parameters, and keep a paged one paged after a resume.

A sharded optimiser's saved state is that of the one-process optimiser, so a checkpoint resumes on any number of
processes. Its `state_dict` is a collective: every rank calls it, and rank 0 gets the tensors.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import CosmosTransformer3DModel
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from cosmos25.errors import InputError
from cosmos25.trainer_types import Record, Settings
from cosmos25.training.checkpoints.starting_weights import load_extra_weights
from cosmos25.training.parallel.sharding import local_part, shard_of


def prepare_optimizer(
    optimizer: Optimizer,
    transformer: CosmosTransformer3DModel,
    checkpoint: Path | None,
    settings: Settings,
    resume_optimizer: Callable,
) -> Optimizer:
    """Wrap the trainer's `resume_optimizer`. The weights that the stock format cannot hold are restored here too."""
    if "layout" in optimizer.param_groups[0]:  # An edit has called a function of an earlier release, which did this.
        return optimizer
    load_extra_weights(transformer, settings, checkpoint)
    adapted = adapt_optimizer(optimizer, settings)
    resume_optimizer(adapted, type(optimizer).__name__, transformer, checkpoint)
    return adapted


def adapt_optimizer(optimizer: Optimizer, settings: Settings) -> Any:
    if not settings.fsdp:
        return Paged(optimizer) if getattr(optimizer, "is_paged", False) else optimizer
    if not all(isinstance(each, DTensor) for each in parameters_of(optimizer)):
        raise InputError("a trained parameter was added after the model was sharded: attach it in `add_modules`")
    library, name = type(optimizer).__module__, type(optimizer).__name__
    if library.startswith("bitsandbytes") and name == "AdamW8bit":
        kept = ("params", "lr", "betas", "eps", "weight_decay")
        return ShardedAdamW8bit([{key: group[key] for key in kept} for group in optimizer.param_groups])
    if not library.startswith("torch.optim"):
        raise InputError(
            f"{name} is not known to work on FSDP2's shards: use an optimiser of torch.optim, or launch with DDP"
        )
    return WholeState(optimizer)


BLOCK = 256  # values that share a scale, in bitsandbytes and torchao alike
SMALLEST_QUANTISED = 4096
MOMENTS = {"1": "exp_avg", "2": "exp_avg_sq"}  # bitsandbytes' suffixes, and torchao's names


class StandIn:
    """An optimiser in all but what a subclass overrides."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer: Any = optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)


class Paged(StandIn):
    """bitsandbytes pages only the state that it makes itself, and would load all of it onto the GPU."""

    def load_state_dict(self, state_dict: Record) -> None:
        self.optimizer.load_state_dict(state_dict, move_to_device=False)
        for parameter, state in self.state.items():
            for key in state.keys() & self.non_castable_tensor_keys:
                if key in ("state1", "state2"):
                    state[key] = self.get_state_buffer(parameter, state[key].dtype).copy_(state[key])
                else:
                    state[key] = state[key].to(parameter.device)


class WholeState(StandIn):
    """Any optimiser of torch.optim. PyTorch names its state by a model, and in a list the names are the positions."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self.numbered = torch.nn.ParameterList(parameters_of(optimizer))

    def state_dict(self) -> Record:
        plain = self.optimizer.state_dict()
        if not self.state:  # PyTorch would make some up
            return plain
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        whole: Any = get_optimizer_state_dict(self.numbered, self.optimizer, options=options)
        return plain | {"state": {int(name): state for name, state in whole.get("state", {}).items()}}

    def load_state_dict(self, state_dict: Record) -> None:
        if state := {str(number): state for number, state in state_dict["state"].items()}:
            groups = [group | {"params": list(map(str, group["params"]))} for group in state_dict["param_groups"]]
            named: Any = {"state": state, "param_groups": groups}
            set_optimizer_state_dict(
                self.numbered, self.optimizer, named, options=StateDictOptions(full_state_dict=True)
            )


def parameters_of(optimizer: Optimizer | StandIn) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def as_sharded(local: torch.Tensor, like: Any) -> DTensor:
    return DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def on_first_rank(tensor: torch.Tensor) -> torch.Tensor | None:
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return whole.cpu() if torch.distributed.get_rank() == 0 else None


class ShardedAdamW8bit(StandIn):
    """Saves and loads torchao's state in bitsandbytes' form. The two use the same codes and blocks."""

    def __init__(self, groups: list[Record]) -> None:
        from torchao.optim import AdamW8bit  # bitsandbytes fails on sharded tensors

        super().__init__(AdamW8bit(groups, block_size=BLOCK))

    def step(self) -> None:
        for group in self.param_groups:
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32)  # torchao refuses a float
        for parameter in parameters_of(self):
            if not self.state[parameter]:
                self.start_state(parameter)
        self.optimizer.step()

    def start_state(self, parameter: Any) -> Record:
        """Quantised only if every rank's shard is made of whole blocks, so that all ranks decide alike."""
        from torchao.optim.subclass_8bit import OptimState8bit

        local = local_part(parameter)
        is_even = len(parameter) % parameter.device_mesh.size() == 0
        self.state[parameter] = state = {"step": torch.tensor(0.0)}
        for name in MOMENTS.values():
            moment = torch.zeros_like(local)
            if is_even and local.numel() >= SMALLEST_QUANTISED and local.numel() % BLOCK == 0:
                moment = OptimState8bit.zeros(local.shape, name == "exp_avg", BLOCK, local.device)
            state[name] = as_sharded(moment, parameter)
        return state

    def state_dict(self) -> Record:
        saved = {}
        for number, parameter in enumerate(parameters_of(self)):
            if not (state := self.state.get(parameter)):
                continue
            tensors = {}
            for suffix, name in MOMENTS.items():
                moment: Any = local_part(state[name])
                tensors[f"state{suffix}"] = as_sharded(getattr(moment, "codes", moment), parameter)
                if hasattr(moment, "codes"):
                    tensors[f"absmax{suffix}"] = DTensor.from_local(
                        moment.scale, parameter.device_mesh, parameter.placements
                    )
                    tensors[f"qmap{suffix}"] = moment.qmap
            saved[number] = {"step": int(state["step"])} | {key: on_first_rank(x) for key, x in tensors.items()}
        return {"state": saved, "param_groups": self.param_groups}

    def load_state_dict(self, state_dict: Record) -> None:
        parameters = parameters_of(self)
        for number, saved in state_dict["state"].items():
            saved = saved | saved.get("__bnb_optimizer_quant_state__", {})
            parameter = parameters[number]
            state = self.start_state(parameter)
            state["step"].fill_(saved["step"])
            for suffix, name in MOMENTS.items():
                moment: Any = state[name]._local_tensor
                values = saved[f"state{suffix}"]
                if values.dtype == torch.uint8 and hasattr(moment, "codes"):
                    moment.codes.copy_(shard_of(values, parameter))
                    moment.scale.copy_(shard_of(saved[f"absmax{suffix}"], parameter))
                    continue
                if values.dtype == torch.uint8:
                    scales = saved[f"absmax{suffix}"].repeat_interleave(BLOCK)[: values.numel()].view_as(values)
                    values = saved[f"qmap{suffix}"][values.long()] * scales
                moment.copy_(shard_of(values, parameter).to(moment.device))
