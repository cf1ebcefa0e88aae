"""The library behind the Cosmos-Predict2.5 scripts. Importing the package itself loads no other library."""

import importlib
import sys
from typing import TYPE_CHECKING

from cosmos25.cli.libraries import check_versions
from cosmos25.cli.startup import start_script
from cosmos25.errors import InputError

if TYPE_CHECKING:
    from cosmos25.generation.environment import WorldEnv, make_env
    from cosmos25.generation.stable_baselines import make_sb3_env
    from cosmos25.generation.world_model import WorldModel

__all__ = ["InputError", "WorldEnv", "WorldModel", "make_env", "make_sb3_env", "start_script"]
LAZY_IMPORTS = {
    "WorldModel": "cosmos25.generation.world_model",
    "WorldEnv": "cosmos25.generation.environment",
    "make_env": "cosmos25.generation.environment",
    "make_sb3_env": "cosmos25.generation.stable_baselines",
}
ENV_ID = "Cosmos25-v0"


def register_env() -> None:
    import gymnasium

    if ENV_ID not in gymnasium.registry:
        module = LAZY_IMPORTS["WorldEnv"]
        gymnasium.register(ENV_ID, f"{module}:WorldEnv", vector_entry_point=f"{module}:make_vector")


if "gymnasium" in sys.modules:  # as it is in gymnasium.make("cosmos25:Cosmos25-v0")
    register_env()


def __getattr__(name: str) -> object:
    if name not in LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_versions()
    return getattr(importlib.import_module(LAZY_IMPORTS[name]), name)
