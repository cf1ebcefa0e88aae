"""What the Cosmos-Predict2.5 scripts draw on. Importing the package itself loads no library."""

import sys
from typing import Any

from cosmos25.compatibility.moved_modules import MovedModules

sys.meta_path.append(MovedModules())


def __getattr__(name: str) -> Any:
    if name != "WorldModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cosmos25.generation.world_model import WorldModel

    return WorldModel
