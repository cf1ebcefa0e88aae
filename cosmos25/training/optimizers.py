"""Make a trainer's optimiser work on sharded parameters, and keep a paged one paged after a resume."""

from typing import Any

from torch.distributed.tensor import DTensor

from cosmos25.cli.run_settings import Settings
from cosmos25.errors import fail
from cosmos25.training.parallel.sharded_optimizer import StandIn, WholeState, make_sharded_8bit_adamw


def adapt_optimizer(optimizer: Any, settings: Settings) -> Any:
    if not settings.fsdp:
        return Paged(optimizer) if getattr(optimizer, "is_paged", False) else optimizer
    if not all(isinstance(each, DTensor) for group in optimizer.param_groups for each in group["params"]):
        fail("a trained parameter was added after the model was sharded: attach it before `prepare_model`")
    library, name = type(optimizer).__module__, type(optimizer).__name__
    if library.startswith("bitsandbytes") and name == "AdamW8bit":
        kept = ("params", "lr", "betas", "eps", "weight_decay")
        return make_sharded_8bit_adamw([{key: group[key] for key in kept} for group in optimizer.param_groups])
    if not library.startswith("torch.optim"):
        fail(f"{name} is not known to work on FSDP2's shards: use an optimiser of torch.optim, or launch with DDP")
    return WholeState(optimizer)


class Paged(StandIn):
    """bitsandbytes pages only the state that it makes itself, and would load all of it onto the GPU."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict, move_to_device=False)
        for parameter, state in self.optimizer.state.items():
            for key in state.keys() & self.optimizer.non_castable_tensor_keys:
                if key in ("state1", "state2"):
                    state[key] = self.optimizer.get_state_buffer(parameter, state[key].dtype).copy_(state[key])
                else:
                    state[key] = state[key].to(parameter.device)
