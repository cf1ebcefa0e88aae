"""What compare.py collects: a grid of videos, and each model's scores and times at each number of steps."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from cosmos25.evaluation.compared_model import ComparedModel
from cosmos25.evaluation.scores import Scores, average
from cosmos25.generation.guardrail import BlockedError
from cosmos25.records.history import History
from cosmos25.storage.outputs import failing_to_write, write_file
from cosmos25.storage.spreadsheets import spreadsheet
from cosmos25.storage.video_writer import write_mp4

logger = logging.getLogger(__name__)
PAGE_FILE = "comparison.html"
SCORES_FILE = "scores.csv"
VIDEO_FOLDER = "videos"
OUTPUTS = (PAGE_FILE, VIDEO_FOLDER, SCORES_FILE)
TRUTH = "truth"  # the label of the column of recorded videos


@dataclass(eq=False)
class Column:
    """A model at one number of sampling steps."""

    label: str
    model: ComparedModel
    steps: int
    scores: dict[str, pd.DataFrame] = field(default_factory=dict)  # by the source of each episode's video
    seconds: list[float] = field(default_factory=list)  # for each chunk, or each video

    def by_episode(self) -> pd.DataFrame:
        return pd.DataFrame({source: table.mean() for source, table in self.scores.items()}).T

    def by_frame(self) -> Scores:
        return average(list(self.scores.values()))


@dataclass
class VideoRow:
    """One prompt with its seed, or one episode."""

    title: str
    files: dict[int, str] = field(default_factory=dict)  # the path from the page, by column: 0 is the truth's


class Comparison:
    def __init__(self, models: Sequence[ComparedModel], step_counts: Iterable[int], folder: Path) -> None:
        self.models = models
        self.folder = folder
        self.step_counts = sorted(set(step_counts))
        self.columns = [Column(self._label(each, steps), each, steps) for each in models for steps in self.step_counts]
        self.rows: dict[int, VideoRow] = {}

    @property
    def first_trained(self) -> ComparedModel:
        """The first of --weights. The base may stand before it."""
        return next(model for model in self.models if model.weights.sources)

    @property
    def scored_columns(self) -> list[Column]:
        return [column for column in self.columns if column.scores]

    def columns_of(self, model: ComparedModel) -> list[Column]:
        """From the fewest steps to the most."""
        return [column for column in self.columns if column.model is model]

    def histories(self) -> dict[str, History]:
        """Of the runs that are on this machine, and measured a held-out loss."""
        runs = dict.fromkeys(model.run for model in self.models)
        histories = {str(run): History.of_run(run) for run in runs if run}
        return {name: history for name, history in histories.items() if history.best}

    def add_video(self, row: int, title: str, column: Column | None, frames: Iterable[np.ndarray], fps: float) -> None:
        """No column means the truth's. If the guardrail blocks the frames as they come, the cell stays empty."""
        files = self.rows.setdefault(row, VideoRow(f"{row + 1}. {title}")).files
        label = column.label if column else TRUTH
        column_number = self.columns.index(column) + 1 if column else 0
        file = f"{VIDEO_FOLDER}/row{row + 1}-column{column_number}.mp4"
        try:
            with failing_to_write(self.folder):
                write_mp4(self.folder / file, frames, fps)
        except BlockedError:
            logger.error(f"The safety checker blocked the video of {label} for {title}")
            return
        files[column_number] = file

    def write_scores(self) -> None:
        tables = {(column.label, source): table for column in self.columns for source, table in column.scores.items()}
        table = pd.concat(tables, names=["model", "episode", "frame"])
        write_file(self.folder / SCORES_FILE, spreadsheet(table.reset_index()).encode())

    def _label(self, model: ComparedModel, steps: int) -> str:
        if len(self.step_counts) == 1:
            return model.label
        return f"{model.label}, 1 step" if steps == 1 else f"{model.label}, {steps} steps"
