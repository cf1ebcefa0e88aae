"""Show how the run goes: metrics.jsonl, the progress bar, the trackers and report.html."""

import json
import logging
import math
import sys
import time
from collections import Counter
from contextlib import ExitStack
from types import TracebackType

import torch
from tqdm.contrib.logging import tqdm_logging_redirect

from cosmos25.errors import InputError
from cosmos25.evaluation.held_out import dataset_labels
from cosmos25.evaluation.report import Report
from cosmos25.evaluation.trackers import Trackers
from cosmos25.evaluation.trust import Trust
from cosmos25.evaluation.verdicts import Verdict, announce, on_run
from cosmos25.model.clip_shape import count_tokens
from cosmos25.ranks import is_main, largest, on_main
from cosmos25.records.checkpoint_info import checkpoints_in
from cosmos25.records.choice import choose_step
from cosmos25.records.history import Metrics, Video
from cosmos25.records.run_info import METRICS_FILE
from cosmos25.storage.outputs import claim, why_write_failed
from cosmos25.training.data.training_data import Step, TrainingData
from cosmos25.training.run import Run, TrainState

logger = logging.getLogger(__name__)
REPORT_SECONDS = 30


class MetricsLogger:
    """A context manager. Every rank calls each method, and the main one writes."""

    def __init__(self, run: Run, data: TrainingData, state: TrainState) -> None:
        self.run = run
        self.args = run.args
        self.state = state
        self.caches = data.caches
        self.labels = dict(zip(data.caches, dataset_labels(data.caches), strict=True))
        self.drawn: Counter[str] = Counter()  # the samples of each dataset since this start
        self.last_line: Metrics = {}
        self.next_report = 0.0
        self.profiler: torch.profiler.profile | None = None
        self.on_exit = ExitStack()

    def __enter__(self) -> "MetricsLogger":
        on_main(self._open_outputs)
        bar = tqdm_logging_redirect(
            initial=self.state.step, total=self.args.max_train_steps, unit="step", disable=not is_main()
        )
        self.progress = self.on_exit.enter_context(bar)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.on_exit.close()
        if not is_main():
            return
        if len(self.caches) > 1 and self.drawn:
            shares = [f"{name} {count / self.drawn.total():.1%}" for name, count in self.drawn.items()]
            logger.info(f"Shares of the samples drawn since this start: {', '.join(shares)}")
        self.trackers.finish(has_failed=error is not None)
        self._write_report()
        if self.state.history.last_step:
            for verdict in self._verdicts(self._chosen_step()):
                announce(verdict)
        logger.info(f"See {self.report.path}")

    def log_step(self, step: Step, metrics: Metrics, learning_rate: float) -> None:
        seconds = time.perf_counter() - step.started
        (peak_bytes,) = largest(peak_memory(self.run.accelerator.device))
        line = {
            "step": step.number,
            "lr": float(learning_rate),
            **metrics,
            "step_seconds": seconds,
            "data_wait_seconds": step.data_wait_seconds,
            "peak_memory_gib": peak_bytes / 2**30,
            "samples_per_second": len(step.draws) / seconds,
            "tokens_per_second": sum(count_tokens(draw.row) for draw in step.draws) / seconds,
        }
        if len(self.caches) > 1:
            for cache, label in self.labels.items():
                count = sum(draw.cache is cache for draw in step.draws)
                self.drawn[label] += count
                line[f"share/{label}"] = count / len(step.draws)
        self.state.history.add_step(line)
        self._write(line)
        self.last_line = line

    def show_step(self) -> None:
        """Apart from `log_step`, so that a tracker or a report that fails does not cost the step."""
        self._track(self.last_line)
        self.progress.set_postfix(loss=f"{self.last_line['loss']:.4f}", refresh=False)
        self.progress.update()
        if self.profiler:
            self.profiler.step()
        if time.monotonic() >= self.next_report:
            self._write_report()

    def log_evaluation(self, line: Metrics) -> None:
        self._write(line)
        self._track(line)
        self._write_report()

    def log_videos(self, step: int, videos: list[Video], scores: Metrics) -> None:
        if is_main():
            self.trackers.log_videos(step, videos)
            if scores:
                self.trackers.log_metrics({"step": step} | scores)
        self._write_report()

    def _open_outputs(self) -> None:
        run = self.run
        self.trackers = Trackers(self.args, run.first_step, run.info)
        self.report = Report(self.args, self.state.history, run.start_name, run.info, run.training_info.trigger_word)
        if self.args.profile:
            trace = self.args.output_dir / "trace.json"
            claim(trace)
            profiler = torch.profiler.profile(
                schedule=torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1),
                on_trace_ready=lambda done: done.export_chrome_trace(str(trace)),
                record_shapes=True,
                acc_events=True,
            )
            self.profiler = self.on_exit.enter_context(profiler)

    def _write(self, line: Metrics) -> None:
        if not is_main():
            return
        as_json = {key: value if math.isfinite(value) else None for key, value in line.items()}
        try:
            with open(self.args.output_dir / METRICS_FILE, "a") as file:
                file.write(json.dumps(as_json) + "\n")
        except OSError as error:
            raise InputError(f"cannot write the metrics: {why_write_failed(error)}. Make room, then resume") from error

    def _track(self, line: Metrics) -> None:
        if is_main():
            self.trackers.log_metrics(line)

    def _write_report(self) -> None:
        self.next_report = time.monotonic() + REPORT_SECONDS
        if is_main():
            step = self._chosen_step()
            self.report.write(
                step, self._verdicts(step), self.state.videos, *self.state.rollouts_of(step), self._trust(step)
            )

    def _chosen_step(self) -> int:
        """That of the weights which the run's name stands for."""
        history = self.state.history
        return choose_step(history, [*checkpoints_in(self.args.output_dir), history.last_step])

    def _verdicts(self, step: int) -> list[Verdict]:
        _, scores = self.state.rollouts_of(step)
        trust = self._trust(step)
        return on_run(self.state.history, step, self.run.start_name, scores, trust.verdict() if trust else None)

    def _trust(self, step: int) -> Trust | None:
        return Trust.of_step(self.args.output_dir, step, self.run.training_info)


def peak_memory(device: torch.device) -> int:
    """In bytes: the GPU's, or on a CPU the process's."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
