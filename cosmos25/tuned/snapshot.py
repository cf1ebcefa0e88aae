"""Tell that a block has not changed, in a fraction of the time that looking it over takes."""

from collections.abc import Iterator
from itertools import chain
from operator import attrgetter, is_

from torch import nn
from torch.utils.hooks import RemovableHandle

from cosmos25.tuned.model_edits import HOOK_TABLES, SETTINGS

# All that decides whether a block is edited, and what its layers' matrices are.
ATTRIBUTES = (*SETTINGS, "forward", "processor", "scaling", "_active_adapter", "_disable_adapters", "merged_adapters")
TABLES = ("_modules", "_parameters", "scaling", "lora_variant")
CODE = attrgetter("forward", "__call__")


class Snapshot:
    def __init__(self, block: nn.Module) -> None:
        modules = list(block.modules())
        self._modules = [each for each in modules if not isinstance(each, nn.ModuleDict | nn.ParameterDict)]
        watched = [(each, name) for each in self._modules for name in ATTRIBUTES if name in vars(each)]
        watched += [(each, "training") for each in self._modules if isinstance(each, nn.Dropout)]
        self._owners, self._names = zip(*watched, strict=True)
        self._tables = [table for each in modules for name in TABLES if (table := vars(each).get(name))]
        self._lists = [vars(each)["merged_adapters"] for each in self._modules if "merged_adapters" in vars(each)]
        self._processors = [each.processor for each in self._modules if "processor" in vars(each)]
        self._hooks = [vars(each)[table] for each in self._modules for table in HOOK_TABLES]
        self._hook_counts, self._hooks_ever = list(map(len, self._hooks)), RemovableHandle.next_id
        self._sizes, self._seen = list(map(len, map(vars, self._modules))), self._contents()

    def is_current(self) -> bool:
        if self._hooks_ever != RemovableHandle.next_id or any(self._hook_counts):  # One may have come or gone.
            if self._hook_counts != list(map(len, self._hooks)):
                return False
            self._hooks_ever = RemovableHandle.next_id
        contents = self._contents()
        is_same = len(contents) == len(self._seen) and all(map(is_, contents, self._seen))
        return is_same and self._sizes == list(map(len, map(vars, self._modules)))

    def _contents(self) -> list[object]:
        """Every long loop here runs in C."""
        kinds = list(map(type, self._modules))
        code = chain(*map(CODE, dict.fromkeys(kinds)), (type(each).__call__ for each in self._processors))
        values: Iterator = map(dict.get, map(vars, self._owners), self._names)  # type: ignore[arg-type]
        return [*kinds, *code, *values, *chain(*self._lists), *chain(*map(dict.values, self._tables))]
