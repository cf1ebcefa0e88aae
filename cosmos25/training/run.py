"""What a run knows from its start, and what changes with its steps."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Literal

import torch
from accelerate import Accelerator

from cosmos25.convert.training_info import LORA_FILE, TrainingInfo
from cosmos25.evaluation.scores import Scores
from cosmos25.migrations import DEFAULTS_VERSION
from cosmos25.records.checkpoint_info import CheckpointInfo, HeldOutInfo
from cosmos25.records.history import History, Video
from cosmos25.records.run_info import RunInfo, Settings
from cosmos25.training.ema import PowerEMA
from cosmos25.training.flags import Args

Kind = Literal["lora", "full"]


@dataclass
class Run:
    """Plain data. `open_run` reads the first part once, and `describe_run` adds the last two fields."""

    args: Args
    accelerator: Accelerator
    kind: Kind
    source_code: bytes  # of the trainer
    is_resuming: bool = False  # even if there turns out to be no checkpoint
    is_rollback: bool = False  # to a checkpoint that was named, and so perhaps not the newest
    checkpoint: Path | None = None
    checkpoint_info: CheckpointInfo | None = None
    metrics: bytes = b""  # metrics.jsonl up to the checkpoint
    previous: RunInfo | None = None  # the output folder's run.json
    resumed_run: RunInfo | None = None  # the same if it is resumed or, for a new branch, that of the checkpoint's run
    replaces_run: str | None = None  # the id of the run whose model is in the Hub's repository

    info: RunInfo = field(init=False)
    training_info: TrainingInfo = field(init=False)

    @property
    def first_step(self) -> int:
        """The steps that were taken before this start."""
        return self.checkpoint_info.step if self.checkpoint_info else 0

    @property
    def defaults_version(self) -> int:
        """A resumed run keeps the defaults that it began with."""
        record = self.resumed_run or self.checkpoint_info
        return record.defaults_version if record else DEFAULTS_VERSION

    @property
    def recorded_flags(self) -> Settings:
        """Those of the run that is resumed, as they were resolved."""
        return self.resumed_run.flags if self.resumed_run else {}

    @property
    def weights_name(self) -> str:
        return LORA_FILE if self.kind == "lora" else "transformer/"

    @property
    def script_name(self) -> str:
        """That of the run's copy of the trainer."""
        return f"trainer-{sha256(self.source_code).hexdigest()[:8]}.py"

    @property
    def frozen_dtype(self) -> torch.dtype:
        """What is trained is always fp32."""
        is_bf16 = self.kind == "lora" and self.args.mixed_precision == "bf16"
        return torch.bfloat16 if is_bf16 else torch.float32

    @property
    def uses_ema(self) -> bool:
        return self.kind == "full" and self.args.use_ema

    @property
    def init_lora(self) -> str | None:
        return self.args.init_lora if self.kind == "lora" else None

    @property
    def start_name(self) -> str:
        """What the weights of step 0 are called."""
        return "starting adapter" if self.init_lora else "base model"


@dataclass
class TrainState:
    step: int  # the steps that are finished
    history: History
    ema: PowerEMA | None = None
    held_out: HeldOutInfo = HeldOutInfo()
    videos: dict[int, list[Video]] = field(default_factory=dict)  # by step
    rollout_scores: dict[int, Scores] = field(default_factory=dict)
    skipped_in_a_row: int = 0  # as not finite
    is_updating: bool = False
    needs_checkpoint: bool = False  # out of turn
    stops_early: bool = False
    # A signal is served by another thread, so whatever a checkpoint holds changes only under this lock.
    lock: threading.Lock = field(default_factory=threading.Lock)
    updated: torch.cuda.Event | None = None  # on a GPU: the point in its queue after the last such change

    def rollouts_of(self, step: int) -> tuple[int, Scores]:
        """The last up to that step: their own step, and their scores unless the run has changed since."""
        step = max((each for each in self.rollout_scores if each <= step), default=0)
        return step, self.rollout_scores[step] if step > self.history.since else {}

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.lock:
            yield
            if self.updated:
                self.updated.record()

    @contextmanager
    def with_average(self) -> Iterator[None]:
        """Meanwhile the model has the EMA's weights, if there is one."""
        if not self.ema:
            yield
            return
        with self.changing():
            self.ema.swap()
        try:
            yield
        finally:
            with self.changing():
                self.ema.swap()

    @contextmanager
    def taking_step(self) -> Iterator[None]:
        """Count a step. Nothing is saved meanwhile, nor afterwards if the block fails: the weights are half updated."""
        with self.changing():
            self.is_updating = True
            yield
            self.step += 1
            self.is_updating = False
