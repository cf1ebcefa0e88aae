"""All that a trainer needs to know whether its run learns."""

import argparse
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from cosmos25.errors import fail
from cosmos25.evaluation.held_out import Cache, HeldOutLoss, choose_clips, eval_interval
from cosmos25.evaluation.history import History, Line
from cosmos25.evaluation.model_card import EMA_NOTE, held_out_section
from cosmos25.evaluation.ranks import in_lockstep, undisturbed
from cosmos25.evaluation.report import write_report
from cosmos25.evaluation.trackers import Trackers, tracker_names
from cosmos25.generation.guardrail import find_checker

logger = logging.getLogger(__name__)
REPORT_SECONDS = 30


def wants_videos(args: argparse.Namespace) -> bool:
    return bool(args.validation_prompt or args.validation_file)


def check_flags(args: argparse.Namespace) -> None:
    """Refuse what cannot work, before any data or model is touched."""
    tracker_names(args.report_to)
    if args.eval_fraction == 1:
        fail("--eval_fraction 1 leaves nothing to train on: pass a small share, such as 0.03")
    if args.eval_fraction == 0 and args.early_stopping_patience:
        fail("--early_stopping_patience needs the held-out loss, which --eval_fraction 0 switches off: drop one")
    if wants_videos(args):
        from cosmos25.generation.prompts import make_request, read_entries

        # Sizes that the file leaves open come from the data later; these stand in so that the rest is checked now.
        defaults = {"height": 16, "width": 16, "num_frames": 9, "num_inference_steps": 1, "guidance_scale": 1.0}
        for entry in read_entries(args.validation_prompt, args.validation_file):
            make_request(entry, defaults)
        find_checker(args.pretrained_model_name_or_path, args.safety_checker)
    elif args.validation_steps:
        fail("--validation_steps has nothing to show: add --validation_prompt or --validation_file")


class Monitor:
    """Made on every rank. What it knows of a resumed run comes from metrics.jsonl."""

    def __init__(
        self,
        args: argparse.Namespace,
        accelerator: Accelerator,
        caches: Sequence[Cache],
        *,
        loss: Callable[..., torch.Tensor],
        load_sample: Callable[..., dict[str, Any]],
    ) -> None:
        self.args, self.device, self.is_main = args, accelerator.device, accelerator.is_main_process
        self.start_name = "starting adapter" if getattr(args, "init_lora", None) else "base model"
        self.history = history = History.read(args.output_dir / "metrics.jsonl") if self.is_main else History()
        history.evaluations, done = broadcast_object_list([history.evaluations, history.last_step])
        clips = choose_clips(caches, args, history.evaluations[0].get("eval_clips") if history.evaluations else None)
        if args.early_stopping_patience and not clips:
            fail("--early_stopping_patience needs held-out clips, and there are none: raise --eval_fraction")
        self.held_out = HeldOutLoss(clips, caches, args, accelerator, loss, load_sample) if clips else None
        self.videos = None
        if wants_videos(args):
            from cosmos25.evaluation.videos import ValidationVideos  # brings in the pipeline and both encoders

            self.videos = ValidationVideos(args, accelerator, caches, done)
        self.trackers = Trackers(args, done) if self.is_main else None
        self.next_report = 0.0
        self.evaluated_weights: Callable[[], AbstractContextManager[None]] = nullcontext  # an EMA swaps its own in

    @property
    def best_step(self) -> int | None:
        return best["step"] if (best := self.history.best) else None

    @property
    def should_stop(self) -> bool:
        patience = self.args.early_stopping_patience
        return bool(patience) and self.history.evaluations_since_best >= patience

    def wants_checkpoint(self, step: int) -> bool:
        """For the best step, before an early stop, and before videos whose failure would end all ranks."""
        return step == self.best_step or self.should_stop or (in_lockstep(self.args) and self._videos_are_due(step))

    def evaluate(self, step: int, transformer: Any) -> Line | None:
        """On every rank. Returns the line for metrics.jsonl if the held-out loss is due."""
        if not (self.held_out and self._loss_is_due(step)):
            return None
        started = time.perf_counter()
        with self.evaluated_weights(), undisturbed(transformer, self.device):
            line = {"step": step} | self.held_out.measure(transformer)
        line["eval_seconds"] = time.perf_counter() - started
        self.history.evaluations.append(line)
        self._announce(line)
        return line

    def make_videos(self, step: int, transformer: Any) -> None:
        """On every rank. Makes the videos if they are due, unless the run made them before it was resumed."""
        if not (self.videos and (self._videos_are_due(step) or self.should_stop)):
            return
        if broadcast_object_list([len(self.videos.at(step)) == len(self.videos.requests)])[0]:
            return
        with self.evaluated_weights(), undisturbed(transformer, self.device):
            self.videos.make(step, transformer)
        if self.trackers:
            self.trackers.send("log_videos", step, self.videos.at(step))
            self._report()

    def log(self, line: Line) -> None:
        """On the main rank, for every line of metrics.jsonl."""
        if "loss" in line:
            self.history.add_step(line)
        if self.trackers:
            self.trackers.send("log", line)
        if time.monotonic() >= self.next_report or "eval_loss" in line:
            self._report()

    def close(self) -> None:
        if self.trackers:
            self.trackers.send("close")
            self._report()
            verdict = f"{self.history.verdict(self.start_name)} " if self.history.best else ""
            logger.info(f"{verdict}See {self.args.output_dir / 'report.html'}")

    def for_model_card(self) -> tuple[str, list[dict[str, Any]]]:
        """Markdown, and the Hub's widgets with paths relative to the run."""
        sections, widgets = [held_out_section(self.history, self.start_name)], []
        if getattr(self.args, "use_ema", False):
            sections.insert(0, EMA_NOTE)
        videos = self.videos.at(self.history.last_step) if self.videos else []
        for video in videos:
            url = video.path.relative_to(self.args.output_dir).as_posix()
            widgets.append({"text": video.prompt, "output": {"url": url}})
        if videos:
            sides = f"In each pair the {self.start_name} is on the left, with the same seed.\n\n"
            sections.append(f"## Videos\n\n{sides * any(video.has_start_beside_it for video in videos)}<Gallery />")
        return "\n\n".join(filter(None, sections)), widgets

    def _loss_is_due(self, step: int) -> bool:
        return bool(self.held_out) and (step % eval_interval(self.args) == 0 or step == self.args.max_train_steps)

    def _videos_are_due(self, step: int) -> bool:
        interval = self.args.validation_steps or self.args.checkpointing_steps
        return bool(self.videos) and (step % interval == 0 or step == self.args.max_train_steps)

    def _announce(self, line: Line) -> None:
        note = (
            " (the best so far)" if line["step"] == self.best_step and not self.history.evaluations_since_best else ""
        )
        logger.info(f"Step {line['step']}: held-out loss {line['eval_loss']:.4f}{note}")
        if self.should_stop:
            logger.info(f"Stopping early: no gain in {self.history.evaluations_since_best} evaluations")

    def _report(self) -> None:
        self.next_report = time.monotonic() + REPORT_SECONDS
        videos = {step: self.videos.at(step) for step in self.videos.steps()} if self.videos else {}
        try:
            write_report(self.args, self.history, videos, self.start_name)
        except OSError as error:
            logger.warning(f"Cannot update report.html: {error}")
