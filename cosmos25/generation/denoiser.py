"""The transformer as a sampler calls it, by way of the trainer's own `predict_velocity`."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import NamedTuple

import torch
from diffusers import CosmosTransformer3DModel
from torch import Tensor, nn

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import InputError
from cosmos25.generation.extras import Given
from cosmos25.model.outcome_head import HEAD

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
    except (OSError, ImportError, SyntaxError, AttributeError, InputError) as error:
        raise InputError(
            f"cannot use {path} ({error!r}): --trainer takes a copy of a trainer, with add_modules, predict_velocity"
            " and a default for each flag. Put any modules of your own on PYTHONPATH"
        ) from error
    flags = vars(trainer.args)
    for flag, value in (info.trainer_flags or {}).items():
        flags[flag] = Path(str(value)) if isinstance(flags.get(flag), Path) else value
    if unknown := flags.keys() - trainer.args.resume_rules.keys() - (info.trainer_flags or {}).keys():
        logger.warning(f"The weights do not record {', '.join(sorted(unknown))}, so {path} gives the defaults")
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
        self.outcome_head = getattr(transformer, HEAD, None)
        self.extra: dict[str, object] = {}  # of the batch that is being sampled

    @torch.no_grad()
    def project(self, text: Tensor) -> Tensor:
        """The text as training's batches held it."""
        if not self._is_raw(text) or (self.trainer and getattr(self.trainer.args, "raw_text", False)):
            return text
        projection = self.transformer.crossattn_proj
        return projection(text.to(projection[0].weight))

    def forward(self, encoder_hidden_states: Tensor, **inputs: Tensor) -> tuple[Tensor]:
        text = encoder_hidden_states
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
                raise InputError(
                    f"predict_velocity reads {error}, and sampling has only {list(batch)}, with {list(extra)}"
                ) from error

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
