"""Saved weights, with what their run's folder knows of them. A card and a push are made from this alone."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from cosmos25.convert.training_info import TrainingInfo, run_folder_of
from cosmos25.evaluation.rollouts import SCORES_FILE
from cosmos25.evaluation.scores import Scores
from cosmos25.evaluation.shared_videos import read_shared_videos
from cosmos25.evaluation.trust import Trust
from cosmos25.evaluation.verdicts import Verdict, on_run
from cosmos25.records.checkpoint_info import CHECKPOINT_FILE, CheckpointInfo
from cosmos25.records.history import History, Video
from cosmos25.records.run_info import RunInfo, Settings


@dataclass(frozen=True)
class SavedStep:
    folder: Path  # that holds the weights
    info: TrainingInfo
    run_folder: Path | None = None
    run_info: RunInfo | None = None
    settings: Settings = field(default_factory=dict)
    history: History = field(default_factory=History)

    @classmethod
    def read(cls, folder: Path) -> "SavedStep":
        info = TrainingInfo.read(folder)
        run_folder = run_folder_of(folder)
        run_info = RunInfo.load(run_folder)
        if not run_info:
            return cls(folder, info)
        settings = CheckpointInfo.load(folder).settings if (folder / CHECKPOINT_FILE).exists() else run_info.settings
        return cls(folder, info, run_folder, run_info, settings, History.of_run(run_folder))

    def exported_to(self, folder: Path) -> "SavedStep":
        return replace(self, folder=folder, info=TrainingInfo.read(folder))

    @property
    def step(self) -> int:
        return self.info.step or 0

    @property
    def start_name(self) -> str:
        """What the weights of step 0 are called."""
        return "starting adapter" if self.settings.get("init_lora") else "base model"

    @property
    def is_clearly_worse(self) -> bool:
        return self.history.is_clearly_worse(self.step)

    def videos(self) -> dict[str, Video]:
        """By their paths in the run's folder, which they have in a repository too."""
        if not self.run_folder:
            return {}
        videos = read_shared_videos(self.run_folder / "validation" / f"step-{self.step}")
        return {video.path.relative_to(self.run_folder).as_posix(): video for video in videos}

    def verdicts(self) -> list[Verdict]:
        if not self.run_folder:
            return []
        trust = Trust.of_step(self.run_folder, self.step, self.info)
        return on_run(self.history, self.step, self.start_name, self._scores(), trust.verdict() if trust else None)

    def _scores(self) -> Scores:
        """Of the last rollouts up to this step."""
        assert self.run_folder
        files = self.run_folder.glob(f"validation/step-*/{SCORES_FILE}")
        by_name = {file.parent.name: file for file in files}
        for step in range(self.step, self.history.since, -1):
            if file := by_name.get(f"step-{step}"):
                return json.loads(file.read_bytes())
        return {}
