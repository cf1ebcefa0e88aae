"""A model in a comparison, with what its run recorded."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from cosmos25.convert.loading import load_weights
from cosmos25.convert.weights import Weights
from cosmos25.data.cache_marks import MANIFEST
from cosmos25.errors import InputError
from cosmos25.records.run_info import RUN_FILE, RunInfo


@dataclass(eq=False)
class ComparedModel:
    label: str
    weights: Weights

    @classmethod
    def base_of(cls, trained: Weights) -> "ComparedModel":
        """What their training began with. For a world model that includes its own modules, at zero."""
        weights = load_weights(None, trained.base.name, trained.base.revision)
        if trained.info.actions and not weights.info.actions:
            weights.robot_modules = {key: torch.zeros_like(tensor) for key, tensor in trained.robot_modules.items()}
            weights.info = replace(trained.info, trainer_flags=None)
        return cls("the base model", weights)

    @property
    def run(self) -> Path | None:
        """The folder of the run that made it, if that is on this machine."""
        for source in self.weights.sources:
            path = Path(source.name)
            named_parents = path.parents[: len(path.parts) - 1]
            for folder in (path, *named_parents[:2]):  # as in RUN/checkpoint-1/FILE
                if (folder / RUN_FILE).is_file():
                    return folder
        return None

    @property
    def run_info(self) -> RunInfo:
        """It is empty without a run."""
        return (self.run and RunInfo.load(self.run)) or RunInfo(flags={}, settings={})

    def dataset(self, may_be_cache: bool = True) -> str:
        """The first that its run trained on. Where that is not here, the run's own cache of it will do."""
        names = self.run_info.flags.get("dataset_name")
        if not (self.run and names and isinstance(names, list)):
            raise InputError(f"{self.label} does not say what it was trained on: pass --dataset_name")
        name = str(names[0])
        cache = self.run / "cache"
        if may_be_cache and not Path(name).exists() and (cache / MANIFEST).is_file():
            return str(cache)
        return name

    def settings(self) -> dict[str, object]:
        """Of the flags that an edit added, only numbers: any other may be a key."""
        run_info = self.run_info
        info = self.weights.info
        return {
            "step": info.step,
            "trigger_word": info.trigger_word,
            "lora_scale": self.weights.sources[0].lora_scale,
            **info.shape,
            **run_info.settings,
            **{name: value for name, value in run_info.added_flags.items() if isinstance(value, int | float)},
        }
