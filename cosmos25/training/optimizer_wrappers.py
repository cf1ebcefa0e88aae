"""Optimizers whose state is sharded or paged, made to save and load it as a plain one does."""

from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from cosmos25.training.sharding import as_sharded, local_part, shard_of

BLOCK = 256  # values that share a scale, in bitsandbytes and torchao alike
SMALLEST_QUANTIZED = 4096
MOMENTS = {"1": "exp_avg", "2": "exp_avg_sq"}  # bitsandbytes' suffixes, and torchao's names


class OptimizerWrapper:
    """An optimizer in all but what a subclass overrides."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)


class PagedOptimizer(OptimizerWrapper):
    """bitsandbytes pages only the state that it makes itself, and would load all of it onto the GPU."""

    def load_state_dict(self, state_dict: dict) -> None:
        self.optimizer.load_state_dict(state_dict, move_to_device=False)  # type: ignore[call-arg]
        for parameter, state in self.state.items():
            for key in state.keys() & self.non_castable_tensor_keys:
                if key in ("state1", "state2"):
                    state[key] = self.get_state_buffer(parameter, state[key].dtype).copy_(state[key])
                else:
                    state[key] = state[key].to(parameter.device)


class ShardedOptimizer(OptimizerWrapper):
    """Any optimizer of torch.optim. PyTorch names its state by a model, and in a list the names are the positions."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self.numbered = torch.nn.ParameterList(parameters_of(optimizer))

    def load_state_dict(self, state_dict: dict) -> None:
        if state := {str(number): state for number, state in state_dict["state"].items()}:
            groups = [group | {"params": list(map(str, group["params"]))} for group in state_dict["param_groups"]]
            named: dict = {"state": state, "param_groups": groups}
            set_optimizer_state_dict(
                self.numbered, self.optimizer, named, options=StateDictOptions(full_state_dict=True)
            )


def parameters_of(optimizer: Optimizer | OptimizerWrapper) -> list[DTensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class ShardedAdamW8bit(OptimizerWrapper):
    """Saves and loads torchao's state in bitsandbytes' form. The two use the same codes and blocks."""

    def __init__(self, groups: list[dict]) -> None:
        from torchao.optim import AdamW8bit  # bitsandbytes fails on sharded tensors

        super().__init__(AdamW8bit(groups, block_size=BLOCK))

    def step(self) -> None:
        for group in self.param_groups:
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32)  # torchao refuses a float
        for parameter in parameters_of(self):
            if not self.state[parameter]:
                self.start_state(parameter)
        self.optimizer.step()

    def start_state(self, parameter: DTensor) -> dict:
        """Quantized only if every rank's shard is made of whole blocks, so that all ranks decide alike."""
        from torchao.optim.subclass_8bit import OptimState8bit

        local = local_part(parameter)
        is_even = len(parameter) % parameter.device_mesh.size() == 0
        self.state[parameter] = state = {"step": torch.tensor(0.0)}
        for name in MOMENTS.values():
            moment = torch.zeros_like(local)
            if is_even and local.numel() >= SMALLEST_QUANTIZED and local.numel() % BLOCK == 0:
                moment = OptimState8bit.zeros(local.shape, name == "exp_avg", BLOCK, local.device)
            state[name] = as_sharded(moment, parameter)
        return state

    def state_dict(self) -> dict:
        saved = {}
        for number, parameter in enumerate(parameters_of(self)):
            if not (state := self.state.get(parameter)):
                continue
            tensors = {}
            for suffix, name in MOMENTS.items():
                moment = state[name].to_local()
                tensors[f"state{suffix}"] = as_sharded(getattr(moment, "codes", moment), parameter)
                if hasattr(moment, "codes"):
                    tensors[f"absmax{suffix}"] = DTensor.from_local(
                        moment.scale, parameter.device_mesh, parameter.placements
                    )
                    tensors[f"qmap{suffix}"] = moment.qmap
            saved[number] = {"step": int(state["step"])} | tensors
        return {"state": saved, "param_groups": self.param_groups}

    def load_state_dict(self, state_dict: dict) -> None:
        parameters = parameters_of(self)
        for number, saved in state_dict["state"].items():
            saved = saved | saved.get("__bnb_optimizer_quant_state__", {})
            parameter = parameters[number]
            state = self.start_state(parameter)
            state["step"].fill_(saved["step"])
            for suffix, name in MOMENTS.items():
                moment = state[name]._local_tensor
                values = saved[f"state{suffix}"]
                if values.dtype == torch.uint8 and hasattr(moment, "codes"):
                    moment.codes.copy_(shard_of(values, parameter))
                    moment.scale.copy_(shard_of(saved[f"absmax{suffix}"], parameter))
                    continue
                if values.dtype == torch.uint8:
                    scales = saved[f"absmax{suffix}"].repeat_interleave(BLOCK)[: values.numel()].view_as(values)
                    values = saved[f"qmap{suffix}"][values.long()] * scales
                moment.copy_(shard_of(values, parameter).to(moment.device))
