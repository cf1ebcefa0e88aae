"""Count the FLOPs that each idea needs to reach the default run's held-out loss, on two tasks of the miniature.

python benchmarks/convergence.py [--ideas NAME ...] [--tasks NAME ...]

Every run is the real LoRA trainer. Finished runs are kept in --work_dir, so the study can be stopped and started again.
"""

import argparse
import contextlib
import json
import logging
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import torch
from accelerate.state import AcceleratorState
from torch.utils.flop_counter import FlopCounterMode

import preprocess
import train_cosmos25_t2w_lora as trainer
from benchmarks import convergence_ideas as ideas
from cosmos25.checkup.measuring import table
from cosmos25.model import shapes
from cosmos25.storage.video_writer import write_mp4
from cosmos25.training import Checkpointer, MetricsLogger, MicroBatch, Validator
from cosmos25.training.run import TrainState
from cosmos25.tuned import step_flops

SEEDS = (0, 1, 2)
STEPS = 100  # of the baseline
FEWEST_STEPS = 25
FIRST_LEARNING_RATE = 8e-3
CLIPS, HELD_OUT_CLIPS = 80, 8
ROBOT_FRAMES = 49


class Idea(NamedTuple):
    edits: Sequence[ideas.Edit] = ()
    flags: str = ""


class Task(NamedTuple):
    write_clips: Callable[[Path], None]
    data_flags: str
    training_flags: str


class Outcome(NamedTuple):
    flops: int
    loss: float


def write_yellow_clips(folder: Path) -> None:
    shapes.write_clips(folder, CLIPS, 0, ["yellow"])


def write_episodes(folder: Path) -> None:
    rng = np.random.default_rng(0)
    rows = []
    for number in range(CLIPS):
        start, moves = shapes.random_moves(ROBOT_FRAMES - 1, rng)
        video = shapes.draw_path(shapes.COLORS["red"], "square", np.cumsum([start, *moves], axis=0))
        write_mp4(folder / f"{number:03}.mp4", video)
        rows.append({"file_name": f"{number:03}.mp4", "text": "A red square.", "action": moves.tolist()})
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


TASKS = {
    "colour": Task(write_yellow_clips, f"--num_frames {shapes.NUM_FRAMES}", "--rank 8"),
    "robot": Task(write_episodes, f"--num_frames {ROBOT_FRAMES} --action_column action", "--rank 16"),
}
COMMON_FLAGS = f"""--train_batch_size 4 --eval_fraction 0.2 --max_eval_samples {HELD_OUT_CLIPS}
    --validation_episodes 0 --mixed_precision no --compile off --gradient_checkpointing none"""
LINEAR_DECAY = "--lr_scheduler linear"  # Defazio et al., Optimal Linear Decay Learning Rate Schedules (2023)
IDEAS = {
    "baseline": Idea(),
    "lora_plus": Idea([ideas.lora_plus]),
    "short_clips_first": Idea([ideas.short_clips_first]),
    "stratified_sigmas": Idea([ideas.stratified_sigmas]),
    "muon": Idea([ideas.muon]),
    "linear_decay": Idea(flags=LINEAR_DECAY),
    "stratified_and_decay": Idea([ideas.stratified_sigmas], LINEAR_DECAY),
    "those_and_lora_plus": Idea([ideas.stratified_sigmas, ideas.lora_plus], LINEAR_DECAY),
}


class FlopMeter:
    """Counts the passes at the shapes that they really had, and the matrix products of the optimiser."""

    def __init__(self, pass_flops: dict[tuple[int, ...], int]) -> None:
        self.pass_flops, self.total = pass_flops, 0
        self.stock_accumulate = trainer.accumulate_gradients
        self.stock_optimizer = trainer.make_optimizer

    def accumulate_gradients(self, model: Any, batches: list[MicroBatch], *others: Any) -> Any:
        for batch in batches:
            key = tuple(batch.batch["latents"].shape)
            size, _, frames, height, width = key
            if key not in self.pass_flops:
                shape = (4 * frames - 3, 8 * height, 8 * width)
                self.pass_flops[key] = step_flops(model, shape=shape, batch_size=size, mode="none")
            self.total += self.pass_flops[key]
        return self.stock_accumulate(model, batches, *others)

    def make_optimizer(self, model: Any, args: Any) -> Any:
        optimizer: Any = self.stock_optimizer(model, args)

        def first_step() -> None:
            del optimizer.step
            with FlopCounterMode(display=False) as counter:
                optimizer.step()
            self.total += counter.get_total_flops() * args.max_train_steps

        optimizer.step = first_step
        return optimizer


def train(idea: Idea, flags: list[str], pass_flops: dict[tuple[int, ...], int]) -> dict[str, Any]:
    """One run that saves nothing and is evaluated once, at its end. Returns that evaluation and the run's FLOPs."""
    stock_evaluate = Validator.evaluate

    def evaluate_at_end(validator: Validator, transformer: Any, state: TrainState, logger: MetricsLogger) -> None:
        if state.step == validator.args.max_train_steps:
            stock_evaluate(validator, transformer, state, logger)

    with contextlib.ExitStack() as stack:
        output = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)

        def replace(**functions: Any) -> None:
            for name, function in functions.items():
                stack.enter_context(mock.patch.object(trainer, name, function))

        for edit in idea.edits:
            replace(**edit(trainer))
        meter = FlopMeter(pass_flops)
        replace(accumulate_gradients=meter.accumulate_gradients, make_optimizer=meter.make_optimizer)
        stack.enter_context(mock.patch.object(Checkpointer, "save"))
        stack.enter_context(mock.patch("cosmos25.training.try_largest_batch"))
        stack.enter_context(mock.patch.object(Validator, "evaluate", evaluate_at_end))
        words = [*COMMON_FLAGS.split(), *flags, *idea.flags.split(), "--output_dir", str(output)]
        trainer.main(trainer.parse_args(words))
        evaluation = json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])
    return evaluation | {"flops": meter.total}


@dataclass
class Runs:
    """The runs of one task. Each is made once."""

    task: Task
    folder: Path

    def __post_init__(self) -> None:
        self.pass_flops: dict[tuple[int, ...], int] = {}
        if not (self.folder / "cache" / "manifest.json").exists():
            self.task.write_clips(self.folder / "clips")
            folders = ["--dataset_name", str(self.folder / "clips"), "--output_dir", str(self.folder / "cache")]
            preprocess.main(preprocess.parse_args([*folders, *self.task.data_flags.split()]))

    def __call__(self, idea: str, learning_rate: float, steps: int, seed: int) -> Outcome:
        file = self.folder / f"{idea}-lr{learning_rate:g}-steps{steps}-seed{seed}.json"
        if not file.exists():
            started = time.process_time()
            flags = (
                f"{self.task.training_flags} --learning_rate {learning_rate} --max_train_steps {steps} --seed {seed}"
            )
            result = train(IDEAS[idea], ["--dataset_name", str(self.folder / "cache"), *flags.split()], self.pass_flops)
            file.write_text(json.dumps(result))
            print(f"{file}: {result['eval_loss']:.5f} in {time.process_time() - started:.0f} core-seconds", flush=True)
        result = json.loads(file.read_text())
        return Outcome(result["flops"], result["eval_loss"])


def tune(loss_at: Callable[[float], float], learning_rate: float) -> float:
    """Walk by factors of 2 to a learning rate whose two neighbours are both worse."""
    while (best := min([learning_rate, learning_rate / 2, learning_rate * 2], key=loss_at)) != learning_rate:
        learning_rate = best
    return learning_rate


def flops_to_reach(target: float, curve: Sequence[Outcome]) -> float:
    """On the line, in logarithms, between the two runs around the target, or else through the two nearest to it."""
    reached = next((place for place, run in enumerate(curve) if run.loss <= target), len(curve) - 1)
    short, long = curve[max(reached, 1) - 1], curve[max(reached, 1)]
    if long.loss >= short.loss:
        return short.flops if short.loss <= target else math.inf
    share = math.log(short.loss / target) / math.log(short.loss / long.loss)
    return short.flops * (long.flops / short.flops) ** share


def mean_of(outcomes: Sequence[Outcome]) -> Outcome:
    return Outcome(outcomes[0].flops, statistics.mean(each.loss for each in outcomes))


def study(runs: Runs, idea: str) -> list[str]:
    """A row of the table. Each length is a run of its own, since the schedule ends with the run."""
    learning_rate = tune(lambda value: runs("baseline", value, STEPS, SEEDS[0]).loss, FIRST_LEARNING_RATE)
    baseline = [runs("baseline", learning_rate, STEPS, seed) for seed in SEEDS]
    target = mean_of(baseline)
    if idea != "baseline":
        learning_rate = tune(lambda value: runs(idea, value, STEPS // 2, SEEDS[0]).loss, learning_rate)
    by_steps: dict[int, list[Outcome]] = {}
    steps = STEPS // 2  # Halve it while the target is reached, and otherwise double it.
    while FEWEST_STEPS <= steps <= STEPS and steps not in by_steps:
        by_steps[steps] = [runs(idea, learning_rate, steps, seed) for seed in SEEDS]
        steps = steps // 2 if mean_of(by_steps[steps]).loss <= target.loss else steps * 2
    lengths = sorted(by_steps)
    curve = [mean_of(by_steps[steps]) for steps in lengths]
    gains = [
        target.flops / flops_to_reach(own.loss, [by_steps[steps][place] for steps in lengths])
        for place, own in enumerate(baseline)
    ]
    is_between = min(run.loss for run in curve) <= target.loss <= max(run.loss for run in curve)
    needed = flops_to_reach(target.loss, curve)
    return [
        idea,
        f"{learning_rate:g}",
        ", ".join(f"{run.loss:.4f} ({steps})" for steps, run in zip(lengths, curve, strict=True)),
        f"{needed / 1e9:.0f}" + ("" if is_between else ", extrapolated"),
        f"{target.flops / needed:.2f}× ({min(gains):.2f} to {max(gains):.2f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ideas", nargs="+", choices=IDEAS, default=list(IDEAS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--work_dir", type=Path, default="outputs/convergence")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    tasks = {name: Runs(TASKS[name], args.work_dir / name) for name in args.tasks}
    rows = [[name, *study(runs, idea)] for idea in args.ideas for name, runs in tasks.items()]
    header = ["task", "idea", "learning rate", "held-out loss (steps)", "GFLOP to the target", "gain (seeds)"]
    print(table(header, sorted(rows, key=lambda row: row[0])))


if __name__ == "__main__":
    main()
