"""All that a trainer needs to know whether its run learns."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from accelerate import Accelerator
from diffusers import CosmosTransformer3DModel

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import InputError
from cosmos25.evaluation.held_out import HeldOutLoss, choose_clips, eval_interval, fingerprint
from cosmos25.evaluation.history import History, Video
from cosmos25.evaluation.model_card import EMA_NOTE, held_out_section, verdicts_section
from cosmos25.evaluation.ranks import in_lockstep, undisturbed
from cosmos25.evaluation.report import Report
from cosmos25.evaluation.scores import Scores
from cosmos25.evaluation.trackers import Trackers, tracker_names
from cosmos25.evaluation.verdicts import Level, Verdict, on_actions, on_run
from cosmos25.generation.edited_trainer import Trainer
from cosmos25.generation.guardrail import find_checker
from cosmos25.generation.prompts import check_entries
from cosmos25.ranks import on_main, sync_errors
from cosmos25.storage.outputs import check_replaceable, claim
from cosmos25.trainer_types import Cache, Line, Method, Record, Settings, TrainingFlags, names_in

logger = logging.getLogger(__name__)
REPORT_SECONDS = 30
DEFAULT_EPISODES = 2
NOTHING_TO_SHOW = (
    "--validation_steps has nothing to show: add --validation_prompt, --validation_file or --validation_episodes"
)


def has_prompts(settings: Settings) -> bool:
    return bool(settings.validation_prompt or settings.validation_file)


def check_flags(settings: Settings, may_have_actions: bool) -> None:
    """Refuse what cannot work, before any data or model is touched."""
    tracker_names(settings.report_to)
    if settings.eval_fraction == 1:
        raise InputError("--eval_fraction 1 leaves nothing to train on: pass a small share, such as 0.03")
    if settings.eval_fraction == 0 and settings.early_stopping_patience:
        raise InputError(
            "--early_stopping_patience needs the held-out loss, which --eval_fraction 0 switches off: drop one"
        )
    if has_prompts(settings):
        check_entries(settings.validation_prompt, settings.validation_file)
    if has_prompts(settings) or settings.validation_episodes:
        find_checker(settings.pretrained_model_name_or_path, settings.safety_checker)
    elif settings.validation_steps and not may_have_actions:
        raise InputError(NOTHING_TO_SHOW)


def check_data(caches: Sequence[Cache], settings: Settings) -> None:
    """Refuse what cannot work on this data. It reads only the index."""
    has_actions = "actions" in caches[0].manifest
    for flag in ("early_stopping_patience", "validation_episodes"):
        if getattr(settings, flag) and not any(cache.held_out for cache in caches):
            raise InputError(f"--{flag} needs held-out clips, and there are none: raise --eval_fraction")
    if not any(cache.held_out for cache in caches):
        lacks = ", no comparison with a still frame and no check that the model uses its actions" * has_actions
        logger.warning(
            f"Nothing is held out, so the report cannot say whether the run learns: it will have no held-out loss,"
            f" no best step{lacks}. With two videos or more, --eval_fraction 0.1 holds some out"
        )
    if has_actions and has_prompts(settings):
        raise InputError(
            "a model with actions makes no video from a prompt alone: use --validation_episodes in place of prompts"
        )
    if settings.validation_steps and not (has_actions or has_prompts(settings) or settings.validation_episodes):
        raise InputError(NOTHING_TO_SHOW)


def episodes_wanted(caches: Sequence[Cache], settings: Settings) -> int:
    if settings.validation_episodes is not None or not any(cache.held_out for cache in caches):
        return settings.validation_episodes or 0
    if "actions" not in caches[0].manifest:
        if any((settings.conditional_frame_probs or [])[1:]):
            logger.info("--validation_episodes 2 would compare predictions from a first frame with the true future")
        return 0
    return DEFAULT_EPISODES


class Monitor:
    """Made on every rank. It writes nothing until `reporting`."""

    def __init__(
        self,
        settings: Settings,
        accelerator: Accelerator,
        caches: Sequence[Cache],
        history: History,
        measured: Record,
        method: Method,
        info: TrainingInfo,
    ) -> None:
        """`measured` is what `measured()` gave when the checkpoint was saved."""
        self.settings, self.device, self.is_main = settings, accelerator.device, accelerator.is_main_process
        self.start_name = "starting adapter" if settings.init_lora else "base model"
        self.history, self.info = history, info
        raw_text = caches[0].manifest["text_features"] == "raw"
        self.trainer = Trainer(settings.replace(raw_text=raw_text).as_args(), method.predict_velocity)
        used_so_far = int(history.evaluations[-1]["eval_clips"]) if history.evaluations else None
        if settings.resume_with_changes:  # Their number may change too.
            settings, used_so_far = settings.replace(max_eval_samples=settings.max_eval_samples or used_so_far), None
        self.clips = choose_clips(caches, settings, used_so_far, measured.get("clips", ()))
        history.since = measured.get("since", 0)
        self.fingerprint = fingerprint(self.clips, caches, settings)
        self.has_same_clips = [clip.seed for clip in self.clips] == measured.get("clips")
        self.has_same_clips &= self.fingerprint == measured.get("fingerprint", self.fingerprint)
        if self.has_same_clips:
            history.clip_losses = {int(step): losses for step, losses in measured["losses"].items()}
        self.had_other_clips = bool(measured.get("clips")) and not self.has_same_clips
        self.held_out = HeldOutLoss(self.clips, caches, settings, accelerator, method) if self.clips else None
        self.renderer: Any = None
        self.videos: Any = None
        self.rollouts: Any = None
        try:
            with sync_errors():
                if (episodes := episodes_wanted(caches, settings)) or has_prompts(settings):
                    self._prepare_videos(caches, episodes, accelerator)
        except InputError as lack:
            if settings.validation_episodes or has_prompts(settings):
                raise
            self.renderer = self.rollouts = None  # Nobody asked for the rollouts, so their needs must not stop the run.
            logger.warning(f"Held-out episodes are not rolled out, because of this {lack}")
        self.evaluated_weights: Callable[[], AbstractContextManager[None]] = nullcontext  # an EMA swaps its own in

    def _prepare_videos(self, caches: Sequence[Cache], episodes: int, accelerator: Accelerator) -> None:
        from cosmos25.evaluation import rollouts, sampling, videos  # These bring in the pipeline and its guardrail.

        find_checker(self.settings.pretrained_model_name_or_path, self.settings.safety_checker)  # before any download
        if not self.settings.resume_from_checkpoint:
            on_main(check_replaceable, self.settings.output_dir, ["validation"])
        self.renderer = sampling.ValidationSampler(self.settings, accelerator, self.trainer, self.info)
        if has_prompts(self.settings):
            self.videos = videos.ValidationVideos(self.renderer, caches)
        if episodes:
            self.rollouts = rollouts.Rollouts(self.renderer, caches, episodes)

    @contextmanager
    def reporting(self, done: int, record: Record) -> Iterator[None]:
        """`record` is run.json."""
        self._note_changes(done, record["changes"])
        on_main(self._begin, done, record)
        try:
            yield
        finally:
            if self.is_main:
                self.trackers.send("finish")
                self._report()
                for verdict in self.verdicts() if self.history.last_step else ():
                    announce(verdict)
                logger.info(f"See {self.settings.output_dir / 'report.html'}")

    def verdicts(self) -> list[Verdict]:
        return on_run(self.history, self.start_name, self._latest_rollouts()[1], bool(self.info.actions))

    def _latest_rollouts(self) -> tuple[int, Scores]:
        steps = self.renderer.steps() if self.rollouts else []
        step = max(filter(self.rollouts.is_made, steps), default=0) if steps else 0
        return step, self.rollouts.scores(step) if step > self.history.since else {}

    def _note_changes(self, done: int, changes: list[Record]) -> None:
        history, changed = self.history, [change["setting"] for change in changes if change["step"] == done]
        history.last_change = max((change["step"] for change in changes), default=0)
        may_have_other_clips = not self.has_same_clips and {"dataset_name", "held_out_clips"} & set(changed)
        alters_the_loss = set(changed) - names_in(TrainingFlags) - {"clips", "held_out_clips"}
        if self.had_other_clips or may_have_other_clips or alters_the_loss:
            history.since = done
            logger.warning(f"The held-out loss now measures something else, so the best step is sought after {done}")
        if self.should_stop:
            logger.warning("This run has stopped early and takes no more steps: raise --early_stopping_patience")

    def _begin(self, done: int, record: Record) -> None:
        self.trackers = Trackers(self.settings, done, record)
        self.report = Report(self.settings, self.history, self.start_name, record, self.info.trigger_word)
        self.next_report = 0.0
        if self.renderer:
            claim(self.renderer.folder)
            self.renderer.forget_after(done, self.rollouts.files if self.rollouts else ())
        if self.videos:
            self.videos.begin(done)

    @property
    def best_step(self) -> int | None:
        return int(best["step"]) if (best := self.history.best) else None

    @property
    def should_stop(self) -> bool:
        patience = self.settings.early_stopping_patience
        return patience is not None and self.history.evaluations_since_best >= patience

    def needs_checkpoint(self, step: int) -> bool:
        """Before an early stop, and before videos whose failure would end all ranks."""
        return self.should_stop or (in_lockstep(self.settings) and self._videos_are_due(step))

    def measured(self) -> Record:
        """Which clips are measured, and their own losses at the two steps that the verdict compares."""
        losses = {step: each for step, each in self.history.clip_losses.items() if step in (0, self.best_step)}
        seeds = [clip.seed for clip in self.clips]
        return {"clips": seeds, "fingerprint": self.fingerprint, "losses": losses, "since": self.history.since}

    def evaluate(self, step: int, transformer: CosmosTransformer3DModel) -> Line | None:
        """On every rank. Returns the line for metrics.jsonl if the held-out loss is due."""
        is_known = any(line["step"] == step for line in self.history.evaluations[-1:])
        if is_known or not (self.held_out and self._loss_is_due(step)):
            return None
        started = time.perf_counter()
        with self.evaluated_weights(), undisturbed(transformer, self.device):
            line, self.history.clip_losses[step] = self.held_out.measure(transformer, step)
        line["eval_seconds"] = time.perf_counter() - started
        if self.history.since:
            line["eval_since"] = self.history.since
        self.history.evaluations.append(line)
        self._announce(line)
        return line

    def make_videos(self, step: int, transformer: CosmosTransformer3DModel) -> None:
        """On every rank. Makes the videos if they are due, unless the run made them before it was resumed."""
        if not (self._videos_are_due(step) or self.should_stop):
            return
        for maker in filter(None, (self.videos, self.rollouts)):
            if on_main(maker.is_made, step):
                continue
            with self.evaluated_weights(), undisturbed(transformer, self.device):
                maker.make(step, transformer)
            if self.is_main:
                self.trackers.send("log_videos", step, maker.at(step))
                if maker is self.rollouts:
                    self.trackers.send("log_line", maker.line(step))
                self._report()

    def log(self, line: Line) -> None:
        """On the main rank, for every line of metrics.jsonl."""
        if "loss" in line:
            self.history.add_step(line)
        self.trackers.send("log_line", line)
        if time.monotonic() >= self.next_report or "eval_loss" in line:
            self._report()

    def for_model_card(self, usage: str = "") -> tuple[str, list[Record]]:
        """Markdown, and the Hub's widgets with paths relative to the run."""
        sections = [verdicts_section(self.verdicts()), usage, EMA_NOTE * self.settings.use_ema]
        sections.append(held_out_section(self.history))
        videos = self._videos_at(self.history.last_step)
        urls = [video.path.relative_to(self.settings.output_dir).as_posix() for video in videos]
        widgets = [{"text": video.prompt, "output": {"url": url}} for video, url in zip(videos, urls, strict=True)]
        if videos:
            sections.append("## Videos")
        if any(video.has_start_beside_it for video in videos):
            sections.append(f"In each pair of a prompt the {self.start_name} is on the left, with the same seed.")
        if any(video.has_truth_beside_it for video in videos):
            sections.append(
                "In each pair of a held-out video the truth is on the left, and the prediction on the right."
            )
        return "\n\n".join(filter(None, [*sections, "<Gallery />" * bool(videos)])), widgets

    def _videos_at(self, step: int) -> list[Video]:
        return [video for maker in filter(None, (self.videos, self.rollouts)) for video in maker.at(step)]

    def _loss_is_due(self, step: int) -> bool:
        return step % eval_interval(self.settings) == 0 or step == self.settings.max_train_steps

    def _videos_are_due(self, step: int) -> bool:
        interval = self.settings.validation_steps or self.settings.checkpointing_steps
        return bool(self.renderer) and (step % interval == 0 or step == self.settings.max_train_steps)

    def _announce(self, line: Line) -> None:
        is_best = line["step"] == self.best_step and not self.history.evaluations_since_best
        logger.info(f"Step {line['step']}: held-out loss {line['eval_loss']:.4f}{' (the best so far)' * is_best}")
        if verdict := on_actions(self.history):
            announce(verdict)
        if self.should_stop:
            logger.info(f"Stopping early: no gain in {self.history.evaluations_since_best} evaluations")

    def _report(self) -> None:
        self.next_report = time.monotonic() + REPORT_SECONDS
        steps = self.renderer.steps() if self.renderer else []
        self.report.write(self.verdicts(), {step: self._videos_at(step) for step in steps}, *self._latest_rollouts())


def announce(verdict: Verdict) -> None:
    logger.log(logging.INFO if verdict.level == Level.GOOD else logging.WARNING, verdict.sentence)
