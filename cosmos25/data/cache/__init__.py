"""Planning, encoding, the index, the report and the Hub."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """The module `folder` was released under this package's name, and `CacheFolder` as `Cache`."""
    return getattr(importlib.import_module("cosmos25.data.cache.folder"), "CacheFolder" if name == "Cache" else name)
