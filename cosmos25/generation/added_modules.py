"""Tell which of the modules that an edit trained take part in the prediction."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cosmos25.convert.weights import top_level_module
from cosmos25.errors import InputError
from cosmos25.tuned.probing import filled_with_nan, same_random_draws

logger = logging.getLogger(__name__)


def warn_of_unused(modules: Sequence[str]) -> None:
    logger.warning(
        f"The run also trained {', '.join(modules)}, which is not used here. If it takes part in the prediction, attach"
        " it in a trainer's add_modules, apply it in predict_velocity, and pass --trainer"
    )


@dataclass(frozen=True)
class AddedModules:
    keys: Collection[str]  # of their tensors, in the transformer's state dict
    input_modules: Collection[str]  # those that shaped the network's input in training

    def check_use(self, transformer: nn.Module, predict: Callable[[], Tensor]) -> None:
        """Refuse a prediction that lacks an input which training had, and warn of any other unused module."""
        modules = sorted({top_level_module(key) for key in self.keys})
        unused = [module for module in modules if not self._is_used(module, transformer, predict)]
        if needed := [module for module in unused if module in self.input_modules]:
            raise InputError(
                f"in training, {', '.join(needed)} shaped the network's input, and predict_velocity does not use it:"
                " apply it in predict_velocity, since sampling does not run the loss"
            )
        if unused:
            warn_of_unused(unused)

    def _is_used(self, module: str, transformer: nn.Module, predict: Callable[[], Tensor]) -> bool:
        state = transformer.state_dict()
        tensors = [state[key] for key in self.keys if top_level_module(key) == module]
        device = tensors[0].device
        # An edit may draw random numbers. Each pass here gets the same, and leaves them for sampling.
        with filled_with_nan(tensors), same_random_draws(device):
            without_module = predict()
        if without_module.isnan().any():
            return True
        with same_random_draws(device):  # A comparison or an argmax hides a NaN, but changes the result.
            return not torch.equal(without_module, predict())
