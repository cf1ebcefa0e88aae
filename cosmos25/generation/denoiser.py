"""The transformer as a sampler calls it, by way of the trainer's own `predict_velocity`."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock

import torch
from diffusers import CosmosTransformer3DModel
from torch import Tensor, nn

from cosmos25.convert.training_info import WITHHELD, TrainingInfo
from cosmos25.errors import InputError, fail
from cosmos25.generation.extras import Given

logger = logging.getLogger(__name__)


class Trainer(NamedTuple):
    """What a prediction needs of a trainer."""

    args: Namespace
    predict_velocity: Callable[..., Tensor] | None = None  # Earlier releases' trainers have none.


def import_trainer(path: Path, info: TrainingInfo) -> tuple[Trainer, Callable]:
    """The trainer with the run's flags, and its `add_modules`. This runs the file, so the user must have named it."""
    loader = SourceFileLoader("edited_trainer", str(path))
    module = sys.modules[loader.name] = module_from_spec(spec_from_file_location(loader.name, path, loader=loader))  # type: ignore[arg-type]
    try:
        loader.exec_module(module)
        trainer, add_modules = Trainer(module.parse_args([]), module.predict_velocity), module.add_modules
    except (OSError, ImportError, SyntaxError, AttributeError, SystemExit) as error:
        fail(
            f"cannot use {path} ({error!r}): --trainer takes a copy of a trainer, with add_modules, predict_velocity"
            " and a default for each flag. Put any modules of your own on PYTHONPATH"
        )
    for flag, value in (info.trainer_flags or {}).items():
        if value == WITHHELD:
            logger.warning(f"Only the run's run.json has the value of --{flag}, so the default of {path} is used")
        else:
            setattr(trainer.args, flag, value)
    return trainer, add_modules


class Denoiser(nn.Module):
    """Autocast stays in here: it would round the sampler and the VAE too."""

    def __init__(
        self,
        transformer: CosmosTransformer3DModel,
        device: torch.device,
        dtype: torch.dtype,
        trainer: Trainer | None = None,
    ) -> None:
        super().__init__()
        self.transformer, self.config = transformer, transformer.config
        self.device, self.dtype = device, dtype
        self.trainer = trainer
        self.tuning = getattr(transformer, "tuning", None)
        self.extra: dict[str, object] = {}  # of the batch that is being sampled

    def project(self, text: Tensor) -> Tensor:
        """The text as training's batches held it."""
        if not self._is_raw(text) or (self.trainer and getattr(self.trainer.args, "raw_text", False)):
            return text
        projection = self.transformer.crossattn_proj
        return projection(text.to(projection[0].weight))

    def forward(self, encoder_hidden_states: Tensor, **inputs: Tensor) -> tuple[Tensor]:
        text = self.project(encoder_hidden_states)
        autocast = torch.autocast(self.device.type, torch.bfloat16, bool(self.trainer) and self.dtype != torch.float32)
        with self._taking(text), autocast:
            if not self.trainer or not (predict_velocity := self.trainer.predict_velocity):
                return self.transformer(encoder_hidden_states=text, **inputs)
            clean = inputs["condition_mask"][..., :1, :1].bool()
            timestep = inputs["timestep"].reshape(len(clean), 1, -1, 1, 1).expand_as(clean)
            extra = Given(self.extra | {name: inputs[name] for name in inputs.keys() & {"actions"}})
            batch = {"text": text, "clean": clean, "sigma": timestep[:, 0, -1, 0, 0], "extra": extra}
            noisy = inputs["hidden_states"].float()
            try:
                return (predict_velocity(self.transformer, noisy, timestep, batch, self.trainer.args),)
            except KeyError as error:
                fail(f"predict_velocity reads {error}, and sampling has only {list(batch)}, with {list(extra)}")

    def _is_raw(self, text: Tensor) -> bool:
        return text.shape[-1] == self.config.crossattn_proj_in_channels

    @contextmanager
    def _taking(self, text: Tensor) -> Iterator[None]:
        """Only for a while, so that the transformer otherwise takes what it did."""
        before = self.transformer.config.use_crossattn_projection
        self.transformer.register_to_config(use_crossattn_projection=self._is_raw(text))
        try:
            yield
        finally:
            self.transformer.register_to_config(use_crossattn_projection=before)


def is_plain(trainer: Trainer, info: TrainingInfo) -> bool:
    """Whether its `predict_velocity` only hands the stock inputs to the model, and the output back."""
    latents = torch.arange(1.0, 9).view(1, 1, 2, 2, 2)
    inputs = {
        "hidden_states": latents,
        "timestep": latents[..., :1, :1] / 9,
        "encoder_hidden_states": latents[0, 0],
        "condition_mask": (latents < 5).float(),
        "padding_mask": torch.zeros(1, 1, 16, 16),
    }
    if info.actions:
        inputs["actions"] = -latents
    model = Mock(["config", "register_to_config", "__call__"], return_value=[latents.sqrt()])
    denoiser = Denoiser(model, torch.device("cpu"), torch.float32, trainer)
    denoiser.extra = dict.fromkeys(info.extras or ())
    with suppress(InputError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):  # all signs of an edit
        (output,) = denoiser(**{name: tensor.clone() for name, tensor in inputs.items()})
        given = {name: each for name, each in model.call_args.kwargs.items() if name != "return_dict"}
        is_same = all(torch.equal(given[name], inputs[name]) for name in given.keys() | inputs.keys())
        return is_same and torch.equal(output, latents.sqrt())
    return False


def wiring(transformer: nn.Module) -> set[tuple]:
    """What decides a prediction, besides the weights. A module that is only attached leaves the rest as it is."""
    found: set[tuple] = {(name, parameter.shape) for name, parameter in transformer.named_parameters()}
    for name, module in transformer.named_modules():
        code = type(module), vars(module).get("forward"), type(getattr(module, "processor", None))
        length = isinstance(module, Sized) and len(module)
        found.add((name, code, length, *module._forward_pre_hooks, *module._forward_hooks))
    return found
