"""Run a user's copy of a trainer, for weights whose prediction needs its code."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from diffusers import CosmosTransformer3DModel
from torch import Tensor

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.convert.weights import Weights
from cosmos25.errors import InputError

logger = logging.getLogger(__name__)
MODULE_NAME = "edited_trainer"
PredictVelocity = Callable[..., Tensor]  # of (model, noisy, timestep, batch, args)
AddModules = Callable[[CosmosTransformer3DModel, Namespace], None]


class Trainer(NamedTuple):
    """What a prediction needs of a trainer."""

    args: Namespace
    predict_velocity: PredictVelocity


def check_trainer(info: TrainingInfo, trainer: Path | None) -> None:
    if info.trainer_flags and not trainer:
        raise InputError(
            "these weights predict through an edited add_modules or predict_velocity: pass --trainer with that file,"
            " or `trainer=` in Python. A run keeps a copy as trainer-HASH.py: read it before you run it"
        )


def apply_edits(transformer: CosmosTransformer3DModel, path: Path, weights: Weights, dtype: torch.dtype) -> Trainer:
    """Attach the trainer's modules to a frozen transformer, and give them their trained weights."""
    trainer, add_modules = import_trainer(path, weights.info)
    trainer.args.mixed_precision = "no" if dtype == torch.float32 else "bf16"
    add_modules(transformer, trainer.args)

    saved = weights.own | weights.added | weights.unfrozen  # An edit may have replaced a stock layer.
    shapes = {key: tensor.shape for key, tensor in transformer.state_dict().items()}
    trainable = [key for key, parameter in transformer.named_parameters() if parameter.requires_grad]
    differing = [key for key, tensor in weights.added.items() if shapes.get(key) != tensor.shape]
    differing += [key for key in trainable if key not in saved]
    if differing:
        raise InputError(
            f"{path} and these weights differ in {differing[0]}: --trainer takes the trainer that made them"
        )
    transformer.load_state_dict(saved, strict=False)
    return trainer


def import_trainer(path: Path, info: TrainingInfo) -> tuple[Trainer, AddModules]:
    """The trainer with the run's flags, and its `add_modules`. This runs the file, so the user must have named it."""
    try:
        module = _import_file(path)
        args = module.parse_args([])
        trainer = Trainer(args, module.predict_velocity)
        add_modules = module.add_modules
    except (OSError, ImportError, SyntaxError, AttributeError, InputError) as error:
        raise InputError(
            f"cannot use {path} ({error!r}): --trainer takes a copy of a trainer, with add_modules, predict_velocity"
            " and a default for each flag. Put any modules of your own on PYTHONPATH"
        ) from error

    recorded = info.trainer_flags or {}
    if unrecorded := unrecorded_flags(args, recorded):
        logger.warning(f"The weights do not record {', '.join(unrecorded)}, so {path} gives the defaults")
    for flag, value in recorded.items():
        is_path = isinstance(vars(args).get(flag), Path)
        setattr(args, flag, Path(str(value)) if is_path else value)
    return trainer, add_modules


def unrecorded_flags(args: Namespace, recorded: Mapping[str, object]) -> list[str]:
    """Those that an edit added, and whose defaults must stand in for the run's own values."""
    shipped = getattr(args, "resume_rules", {})  # Each flag of a shipped trainer declares one.
    return sorted(vars(args).keys() - shipped.keys() - recorded.keys())


def _import_file(path: Path) -> ModuleType:
    loader = SourceFileLoader(MODULE_NAME, str(path))
    module = module_from_spec(ModuleSpec(MODULE_NAME, loader))
    module.__file__ = str(path.absolute())
    sys.modules[MODULE_NAME] = module  # A dataclass looks its module up there.
    loader.exec_module(module)
    return module
