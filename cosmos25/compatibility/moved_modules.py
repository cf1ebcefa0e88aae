"""A moved module still imports under its released name. moved_modules.txt has a line "old new" for each."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

TABLES = Path(__file__).parent.glob("moved_*.txt")
MOVED = dict(line.split() for table in TABLES for line in table.read_text().splitlines())


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
