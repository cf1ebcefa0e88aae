"""A moved module still imports under its released name."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "cosmos25.clip_shape": "cosmos25.model.clip_shape",
    "cosmos25.commands": "cosmos25.cli.commands",
    "cosmos25.data.buckets": "cosmos25.data.clips.buckets",
    "cosmos25.data.build": "cosmos25.data.cache.build",
    "cosmos25.data.captions": "cosmos25.data.sources.captions",
    "cosmos25.data.colour": "cosmos25.data.frames.colour",
    "cosmos25.data.columns": "cosmos25.data.sources.columns",
    "cosmos25.data.dataset_card": "cosmos25.data.sources.files.dataset_card",
    "cosmos25.data.encoding": "cosmos25.data.cache.encoding",
    "cosmos25.data.file_tree": "cosmos25.data.sources.file_tree",
    "cosmos25.data.frame_picker": "cosmos25.data.frames.frame_picker",
    "cosmos25.data.framing": "cosmos25.data.frames.framing",
    "cosmos25.data.hub_push": "cosmos25.data.cache.hub_push",
    "cosmos25.data.hub_tree": "cosmos25.data.sources.files.hub_tree",
    "cosmos25.data.inspection": "cosmos25.data.cache.inspection",
    "cosmos25.data.layouts": "cosmos25.data.sources.layouts",
    "cosmos25.data.lerobot": "cosmos25.data.sources.robots.lerobot",
    "cosmos25.data.listed_layouts": "cosmos25.data.sources.listed_layouts",
    "cosmos25.data.paired_layouts": "cosmos25.data.sources.paired_layouts",
    "cosmos25.data.plan": "cosmos25.data.cache.plan",
    "cosmos25.data.report": "cosmos25.data.cache.report",
    "cosmos25.data.splits": "cosmos25.data.sources.splits",
    "cosmos25.data.stills": "cosmos25.data.frames.stills",
    "cosmos25.data.summary": "cosmos25.data.cache.summary",
    "cosmos25.data.tables": "cosmos25.data.sources.tables",
    "cosmos25.data.text_files": "cosmos25.storage.text_files",
    "cosmos25.data.video": "cosmos25.data.frames.video",
    "cosmos25.encoders": "cosmos25.model.encoders",
    "cosmos25.guardrail": "cosmos25.generation.guardrail",
    "cosmos25.help_text": "cosmos25.cli.help_text",
    "cosmos25.hub_errors": "cosmos25.storage.hub",
    "cosmos25.libraries": "cosmos25.cli.libraries",
    "cosmos25.miniature": "cosmos25.model.miniature",
    "cosmos25.model_files": "cosmos25.model.files",
    "cosmos25.released": "cosmos25.model.released_configs",
    "cosmos25.shapes": "cosmos25.model.shapes",
    "cosmos25.training.blend": "cosmos25.training.clips.blend",
    "cosmos25.training.caches": "cosmos25.training.clips.caches",
    "cosmos25.training.extras": "cosmos25.compatibility.extras",
    "cosmos25.training.throughput": "cosmos25.training.run.throughput",
    "cosmos25.training.watch": "cosmos25.compatibility.watch",
    "cosmos25.training.integrity": "cosmos25.training.checkpoints.integrity",
    "cosmos25.training.launch": "cosmos25.training.parallel.launch",
    "cosmos25.training.prefetch": "cosmos25.training.clips.prefetch",
    "cosmos25.training.repository": "cosmos25.training.checkpoints.repository",
    "cosmos25.training.run_record": "cosmos25.training.checkpoints.run_record",
    "cosmos25.training.selection": "cosmos25.training.clips.selection",
    "cosmos25.training.sharded_optimizer": "cosmos25.training.parallel.sharded_optimizer",
    "cosmos25.training.sharding": "cosmos25.training.parallel.sharding",
    "cosmos25.training.starting_adapter": "cosmos25.training.checkpoints.starting_weights",
    "cosmos25.tuned.budget": "cosmos25.tuned.memory.budget",
    "cosmos25.tuned.cost": "cosmos25.tuned.memory.cost",
    "cosmos25.tuned.planning": "cosmos25.tuned.memory.planning",
    "cosmos25.tuned.rehearsal": "cosmos25.tuned.memory.rehearsal",
    "cosmos25.tuned.tally": "cosmos25.tuned.memory.tally",
    "cosmos25.video_writer": "cosmos25.storage.video_writer",
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
