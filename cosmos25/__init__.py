"""What the Cosmos-Predict2.5 scripts draw on. Importing the package itself loads no library."""

import importlib
import pkgutil
import sys
from typing import Any

from cosmos25.cli.startup import start_script
from cosmos25.compatibility.moved_modules import MovedModules
from cosmos25.errors import InputError

__all__ = ["InputError", "start_script"]
LOADED_ON_USE = {
    "Run": "cosmos25.training.run.run",
    "WorldModel": "cosmos25.generation.world_model",
    "WorldEnv": "cosmos25.generation.environment",
    "make_env": "cosmos25.generation.environment",
    "add_released_names": "cosmos25.compatibility.trainer_functions",
}

sys.meta_path.insert(0, MovedModules())


def __getattr__(name: str) -> Any:
    if name not in LOADED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("cosmos25.cli.libraries")
    return pkgutil.resolve_name(f"{LOADED_ON_USE[name]}:{name}")
