"""A run's report.html: one static page with no scripts and nothing from the network."""

import logging
import math
from argparse import Namespace
from pathlib import Path
from typing import cast

from cosmos25.evaluation.charts import Chart, Series, horizon_charts, lay_out, render
from cosmos25.evaluation.scores import Scores
from cosmos25.evaluation.trust import QUESTIONS, Trust
from cosmos25.evaluation.verdicts import Verdict
from cosmos25.records.history import SIGMA_KEY, History, Video, label_of
from cosmos25.records.run_info import RunInfo
from cosmos25.storage.outputs import atomic_write, claim

logger = logging.getLogger(__name__)
TRAINING_CURVES = {
    "loss": "Training loss (mostly noise)",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "step_seconds": "Seconds a step",
}


# What tells one run of a sweep from another. run.json has the rest.
SHOWN_FLAGS = """learning_rate lr_scheduler lr_warmup_steps global_batch_size max_train_steps rank lora_alpha
    lora_layers use_ema adam_weight_decay flow_shift cfg_dropout conditional_frame_probs seed
    mixed_precision revision"""


class Report:
    def __init__(
        self, args: Namespace, history: History, start_name: str, run_info: RunInfo, trigger_word: str | None
    ) -> None:
        self.args = args
        self.history = history
        self.start_name = start_name
        self.changes = run_info.changes
        flags = run_info.flags | {"trigger_word": trigger_word}
        numbers = [name for name, value in run_info.added_flags.items() if isinstance(value, int | float)]
        self.shown = {"model": Path(args.pretrained_model_name_or_path).name}
        self.shown["data"] = ", ".join(Path(name).name for name in args.dataset_name)
        self.shown["training clips"] = str(sum(cast(list[int], run_info.settings["clips"])))
        for name in ["trigger_word", *SHOWN_FLAGS.split(), *numbers]:
            if flags.get(name) is not None:
                self.shown[name] = str(flags[name])
        self.path = args.output_dir / "report.html"
        claim(self.path)

    def write(
        self,
        chosen_step: int,
        verdicts: list[Verdict],
        videos: dict[int, list[Video]],
        scored_step: int,
        scores: Scores,
        trust: Trust | None,
    ) -> None:
        """A failure costs no training."""
        history = self.history
        start_name = self.start_name
        videos = {step: found for step, found in sorted(videos.items(), reverse=True) if found}
        open_step = min(videos.keys() - {0} or videos, key=lambda step: abs(step - chosen_step), default=None)
        lines, rows = history.table(chosen_step)
        page = render(
            "report",
            verdicts=verdicts,
            trust=trust,
            questions=QUESTIONS,
            scored_step=scored_step,
            name=self.args.output_dir.resolve().name,
            args=self.args,
            shown=self.shown,
            changes=self.changes,
            history=history,
            start_name=start_name,
            lines=lines,
            rows=rows,
            held_out_charts=filter(None, _held_out_charts(history, start_name)),
            rollout_charts=horizon_charts({"prediction": scores}),
            training_charts=filter(None, _training_charts(history)),
            videos=videos,
            open_step=open_step,
        )
        try:
            with atomic_write(self.path) as draft:
                draft.write_text(page, encoding="utf-8", errors="replace")
        except OSError as error:
            logger.warning(f"Cannot update report.html: {error}")


def _training_charts(history: History) -> list[Chart | None]:
    steps = history.curves["step"]
    terms = {key: f"Training loss: {label_of(key)}" for key in history.curves if key.startswith("loss/")}
    curves = ((title, history.curves[key]) for key, title in (TRAINING_CURVES | terms).items())
    # A term that an edit added on resuming has only the latest steps.
    return [lay_out(title, "step", [Series("", steps[len(steps) - len(y) :], y)]) for title, y in curves]


def _held_out_charts(history: History, start_name: str) -> list[Chart | None]:
    if not history.comparable:
        return []
    steps, last = [line["step"] for line in history.comparable], history.comparable[-1]

    def values(key: str) -> list[float]:
        return [line.get(key, math.nan) for line in history.comparable]

    keys = [key for key in last if key.startswith("eval_loss") and not key.startswith(SIGMA_KEY)]
    overall = [Series(label_of(key), steps, values(key)) for key in keys]
    levels = [key for key in last if key.startswith(SIGMA_KEY)]
    sigmas = [float(key.removeprefix(SIGMA_KEY)) for key in levels]
    ladders = [
        Series(f"step {line['step']}" if line["step"] else start_name, sigmas, [line[key] for key in levels])
        for line in history.table()[0]
    ]
    start = history.start or {}
    changes = [
        Series(label_of(key), steps, [100 * (value / start[key] - 1) for value in values(key)])
        for key in levels
        if start.get(key)
    ]
    return [
        lay_out(history.loss_name.capitalize(), "step", overall),
        lay_out("Loss by noise level", "σ (1 is pure noise)", ladders),
        lay_out(f"Change from the {start_name}, in %", "step", changes),
    ]
