"""A policy as the user names it: a LeRobot checkpoint, or module:function."""

import importlib.util
import pkgutil
import runpy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from numpy.typing import ArrayLike

from cosmos25.errors import InputError
from cosmos25.generation.guardrail import current_folder_importable


class Policy(Protocol):
    predict_every: int  # It reads a new observation after so many steps,
    n_obs_steps: int  # with so many in a row.

    def reset(self) -> None: ...

    def __call__(self, observation: dict, tasks: Sequence[str]) -> ArrayLike: ...


@dataclass
class FunctionPolicy:
    function: Callable[[dict], ArrayLike]
    predict_every: int
    n_obs_steps: int = 1

    def reset(self) -> None:
        """A callable object with a state may have this method too."""
        if hasattr(self.function, "reset"):
            self.function.reset()

    def __call__(self, observation: dict, tasks: Sequence[str]) -> ArrayLike:
        return self.function(observation)


def find_policy(name: str, predict_every: int, rename_map: Mapping[str, str]) -> Callable[[torch.device], Policy]:
    """What loads it. No weights are read yet, so a wrong name is refused at once."""
    if ":" in name and not Path(name).is_dir():
        function = _import_function(name)
        return lambda device: FunctionPolicy(function, predict_every)
    if importlib.util.find_spec("lerobot") is None:
        raise InputError(
            f"--policy {name} is not module:function, so it must be a LeRobot checkpoint, and LeRobot is not installed:"
            ' run `pip install "lerobot[dataset,evaluation]"`'
        )
    from cosmos25.ranking.lerobot_policy import LeRobotPolicy, read_config

    config = read_config(name)
    return lambda device: LeRobotPolicy(config, device, rename_map)


def _import_function(name: str) -> Callable[[dict], ArrayLike]:
    module, _, attribute = name.rpartition(":")
    try:
        with current_folder_importable():
            function = runpy.run_path(module).get(attribute) if module.endswith(".py") else pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError, OSError) as error:
        raise InputError(f"cannot import the policy {name} ({error}): --policy takes module:function") from error
    if not callable(function) or isinstance(function, type):
        raise InputError(f"the policy {name} must be a function from an observation to its actions")
    return function
