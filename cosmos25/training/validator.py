"""Measure whether the run learns: the held-out loss, and validation videos."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from diffusers import CosmosTransformer3DModel
from torch import Tensor

from cosmos25.cli.parser import flags_in
from cosmos25.data.cache.reader import Cache
from cosmos25.errors import InputError
from cosmos25.evaluation.held_out import HeldOutLoss, choose_clips
from cosmos25.evaluation.loss_terms import Loss
from cosmos25.evaluation.ranks import eval_mode, is_model_parallel
from cosmos25.evaluation.rollouts import Rollouts
from cosmos25.evaluation.sampling import ValidationSampler
from cosmos25.evaluation.shared_videos import list_shared_videos
from cosmos25.evaluation.split import BY_CONTENT
from cosmos25.evaluation.trust import trust_file
from cosmos25.evaluation.vae_check import warn_if_vae_is_blind
from cosmos25.evaluation.verdicts import FEW_EPISODES, announce, on_actions
from cosmos25.evaluation.videos import ValidationVideos
from cosmos25.generation.edited_trainer import Trainer
from cosmos25.generation.guardrail import find_checker
from cosmos25.generation.prompts import check_entries
from cosmos25.ranking.from_cache import check_weights
from cosmos25.ranks import is_main, on_main, sync_errors
from cosmos25.records.checkpoint_info import HeldOutInfo
from cosmos25.records.history import ON_TRAINING_CLIPS, START_KEY, History
from cosmos25.storage.outputs import check_replaceable, claim
from cosmos25.training.checkpoints.settings import resume_rule
from cosmos25.training.data.selection import held_out_by
from cosmos25.training.data.training_data import TrainingData
from cosmos25.training.flags import NEW_BEST, Args
from cosmos25.training.metrics_logger import MetricsLogger
from cosmos25.training.run import Run, TrainState

logger = logging.getLogger(__name__)


class Validator:
    """Every rank calls each method. Make it before the transformer loads: it may need the GPU to encode prompts."""

    @sync_errors()
    def __init__(
        self,
        run: Run,
        data: TrainingData,
        flow_matching_loss: Callable[..., Loss],
        predict_velocity: Callable[..., Tensor],
    ) -> None:
        self.run = run
        self.args = args = run.args
        self.caches = data.caches
        self.recorded = run.checkpoint_info.held_out if run.checkpoint_info else HeldOutInfo()
        check_validation_data(run, self.caches)
        on_main(warn_if_vae_is_blind, args, self.caches)
        self.is_on_training_clips = measures_training_clips(run, self.caches)
        measured = [replace(each, held_out=each.rows) if self.is_on_training_clips else each for each in self.caches]
        clips = choose_clips(measured, args, History.parse(run.metrics).clips_measured, self.recorded.clips)
        self.held_out = HeldOutLoss(clips, self.caches, args, run.accelerator, data.load_sample, flow_matching_loss)
        if clips and args.max_train_steps:
            kind = (
                "training clips, since too few videos are there to hold any out"
                if self.is_on_training_clips
                else "held-out clips"
            )
            logger.info(
                f"Every {args.eval_steps} steps the loss is measured on {len(clips)} {kind}"
                f" (at most {self.held_out.cost:.1%} of the work)"
            )

        self.start_estimate = math.nan
        self.sampler: ValidationSampler | None = None
        self.videos: ValidationVideos | None = None
        self.rollouts: Rollouts | None = None
        try:
            self._prepare_videos(predict_velocity)
        except InputError as error:
            if asks_for_videos(args):
                raise
            self.sampler = None  # Nobody asked for them, so their needs must not stop the run.
            self.videos = None
            self.rollouts = None
            lack = (
                "No validation videos are made"
                if args.num_validation_videos
                else "Held-out episodes are not rolled out"
            )
            logger.warning(f"{lack}: {error}")

    def resume(self, state: TrainState) -> None:
        """Decide which of the earlier held-out losses can be compared with those to come."""
        history = state.history
        recorded = self.recorded
        state.held_out = HeldOutInfo(self.held_out.seeds, self.held_out.fingerprint)
        has_same_files = recorded.fingerprint in (None, state.held_out.fingerprint)
        has_same_clips = has_same_files and bool(recorded.clips) and recorded.clips == state.held_out.clips
        history.since = recorded.since
        if has_same_clips:
            history.clip_losses = dict(recorded.losses)

        changes = self.run.info.changes
        history.last_change = max((change.step for change in changes), default=0)
        changed = {change.setting for change in changes if change.step == state.step}
        may_have_other_clips = recorded.clips or changed & {"dataset_name", "held_out_clips"}
        alters_the_loss = any(resume_rule(self.args, setting) == NEW_BEST for setting in changed)
        if alters_the_loss or (may_have_other_clips and not has_same_clips):
            history.since = state.step
            logger.warning(f"The held-out loss now measures something else, so the best is sought after {state.step}")
        state.stops_early = self._has_lost_patience(state)
        if state.stops_early:
            logger.warning("This run has stopped early and takes no more steps: raise --early_stopping_patience")

    def start(self, transformer: CosmosTransformer3DModel, state: TrainState, metrics_logger: MetricsLogger) -> None:
        """Before the first step: measure where the run starts, or make up for what a stopped run left out."""
        if self.sampler:
            on_main(self._open_folder, state)
        if state.history.since:
            self.start_estimate = self._estimate_start_loss(transformer, state)
        self.evaluate(transformer, state, metrics_logger)
        state.needs_checkpoint = False  # No step has been taken since the last one.
        self.make_videos(transformer, state, metrics_logger)

    def evaluate(self, transformer: CosmosTransformer3DModel, state: TrainState, metrics_logger: MetricsLogger) -> None:
        """Measure the held-out loss, if it is due."""
        history = state.history
        if is_model_parallel(self.args) and self._videos_are_due(state):
            state.needs_checkpoint = True  # A failure in them would end all ranks.
        is_due = state.step % self.args.eval_steps == 0 or state.step == self.args.max_train_steps
        is_known = any(line["step"] == state.step for line in history.evaluations[-1:])
        if not self.held_out.clips or not is_due or is_known:
            return

        started = time.perf_counter()
        with self._evaluating(transformer, state):
            line, clip_losses = self.held_out.measure(transformer, state.step)
        line["eval_seconds"] = time.perf_counter() - started
        if history.since:
            line["eval_since"] = history.since
        if math.isfinite(self.start_estimate):
            line[START_KEY] = self.start_estimate
        loss = line["eval_loss"]
        if self.is_on_training_clips:
            line = {key if key == "step" else ON_TRAINING_CLIPS + key: value for key, value in line.items()}
        with state.changing():
            history.clip_losses[state.step] = clip_losses
            history.add_evaluation(line)
            metrics_logger.log_evaluation(line)

        is_best = state.step == history.best_step and not history.evaluations_since_best
        logger.info(f"Step {state.step}: {history.loss_name} {loss:.4f}{' (the best so far)' if is_best else ''}")
        if verdict := on_actions(history, state.step):
            announce(verdict)
        if self._has_lost_patience(state):
            logger.info(f"Stopping early: no gain in {history.evaluations_since_best} evaluations")
            state.stops_early = True
            state.needs_checkpoint = True

    def make_videos(
        self, transformer: CosmosTransformer3DModel, state: TrainState, metrics_logger: MetricsLogger
    ) -> None:
        """If they are due, and the run did not make them before it was resumed."""
        if not self._videos_are_due(state) and not state.stops_early:
            return
        for maker in (self.videos, self.rollouts):
            if maker is None or on_main(maker.is_made, state.step):
                continue
            with self._evaluating(transformer, state):
                maker.make(state.step, transformer)
            self._list_results(state, state.step)
            scores = maker.mean_scores(state.step) if isinstance(maker, Rollouts) else {}
            metrics_logger.log_videos(state.step, maker.shared_at(state.step), scores)
        if state.stops_early or state.step == self.args.max_train_steps:
            self._check_ranking(transformer, state)

    def _estimate_start_loss(self, transformer: CosmosTransformer3DModel, state: TrainState) -> float:
        """Step 0's weights are gone, so their loss is taken to change as much as these weights' does."""
        history = state.history
        if not (history.evaluations and self.held_out.clips):
            return math.nan
        last = history.evaluations[-1]
        if history.comparable:
            return history.start_loss(last)
        with self._evaluating(transformer, state):
            line, _ = self.held_out.measure(transformer, state.step)
        return history.start_loss(last) * line["eval_loss"] / (last["eval_loss"] or math.nan)

    def _check_ranking(self, transformer: CosmosTransformer3DModel, state: TrainState) -> None:
        output = self.args.output_dir
        if not (self.sampler and self.sampler.info.actions) or on_main(trust_file(output, state.step).exists):
            return
        with self._evaluating(transformer, state):
            trust = check_weights(self.sampler, self.caches, transformer, state.step)
        if trust.horizons:
            on_main(trust.write, output, state.step)

    @sync_errors()
    def _prepare_videos(self, predict_velocity: Callable[..., Tensor]) -> None:
        run = self.run
        args = self.args
        episodes = episodes_wanted(args, self.caches)
        has_videos = has_prompts(args) or args.num_validation_videos
        if not episodes and not has_videos:
            return
        find_checker(args.pretrained_model_name_or_path, args.safety_checker)  # before any download
        if not run.is_resuming or not asks_for_videos(args):
            on_main(check_replaceable, args.output_dir, ["validation"])
        trainer = Trainer(args, predict_velocity)
        self.sampler = ValidationSampler(args, run.accelerator, trainer, run.training_info, asks_for_videos(args))
        if has_videos:
            self.videos = ValidationVideos(self.sampler, self.caches, flags_in(args.words))
        if episodes:
            self.rollouts = Rollouts(self.sampler, self.caches, episodes)

    def _open_folder(self, state: TrainState) -> None:
        assert self.sampler
        claim(self.sampler.folder)
        self.sampler.forget_after(state.step, self.rollouts.files if self.rollouts else ())
        if self.videos:
            self.videos.begin(state.step)
        for step in self.sampler.steps():
            self._list_results(state, step)

    def _list_results(self, state: TrainState, step: int) -> None:
        makers = [maker for maker in (self.videos, self.rollouts) if maker]
        state.videos[step] = [video for maker in makers for video in maker.at(step)]
        if self.sampler and is_main():
            shared = [video for maker in makers for video in maker.shared_at(step)]
            list_shared_videos(self.sampler.folder / f"step-{step}", shared)
        if self.rollouts and self.rollouts.is_made(step):
            state.rollout_scores[step] = self.rollouts.scores(step)

    @contextmanager
    def _evaluating(self, transformer: CosmosTransformer3DModel, state: TrainState) -> Iterator[None]:
        """With an EMA, its weights are the ones that are evaluated."""
        with state.with_average(), eval_mode(transformer, self.run.accelerator.device):
            yield

    def _videos_are_due(self, state: TrainState) -> bool:
        interval = self.args.validation_steps or self.args.checkpointing_steps
        return bool(self.sampler) and (state.step % interval == 0 or state.step == self.args.max_train_steps)

    def _has_lost_patience(self, state: TrainState) -> bool:
        patience = self.args.early_stopping_patience
        return patience is not None and state.history.evaluations_since_best >= patience


def has_prompts(args: Args) -> bool:
    return bool(args.validation_prompt or args.validation_file)


def asks_for_videos(args: Args) -> bool:
    has_count = "--num_validation_videos" in flags_in(args.words) and args.num_validation_videos
    return has_prompts(args) or bool(args.validation_episodes or has_count)


def measures_training_clips(run: Run, caches: Sequence[Cache]) -> bool:
    """Where nothing can be held out, and the user has not switched the loss off."""
    is_wanted = run.args.eval_fraction != 0 and held_out_by(run) == BY_CONTENT
    return is_wanted and not any(cache.held_out for cache in caches)


def episodes_wanted(args: Args, caches: Sequence[Cache]) -> int:
    if args.validation_episodes is not None:
        return args.validation_episodes
    if not any(cache.held_out for cache in caches):
        return 0
    if caches[0].manifest.actions:
        return FEW_EPISODES
    if any(args.conditional_frame_probs[1:]):
        logger.info("--validation_episodes 2 would compare predictions from a first frame with the true future")
    return 0


def check_validation_flags(args: Args) -> None:
    """Refuse what cannot work, before any data or model is touched."""
    if has_prompts(args):
        check_entries(args.validation_prompt, args.validation_file)
    if asks_for_videos(args):
        find_checker(args.pretrained_model_name_or_path, args.safety_checker)


def check_validation_steps(args: Args, has_actions: bool) -> None:
    if args.validation_steps and not (has_actions or asks_for_videos(args) or args.num_validation_videos is None):
        raise InputError(
            "--validation_steps has nothing to do: add --validation_prompt, --validation_file or --validation_episodes"
        )


def check_validation_data(run: Run, caches: Sequence[Cache]) -> None:
    """Refuse what cannot work on this data. It reads only the index."""
    args = run.args
    has_actions = caches[0].manifest.actions is not None
    if not any(cache.held_out for cache in caches):
        for flag in ("early_stopping_patience", "validation_episodes"):
            if getattr(args, flag):
                raise InputError(f"--{flag} needs held-out clips, and there are none: raise --eval_fraction")
        if has_actions or not measures_training_clips(run, caches):
            lacks = "no held-out loss, no best step"
            if has_actions:
                lacks += " and no comparison with a still frame"
            logger.warning(
                f"Nothing is held out, so the run will have {lacks}. With two videos or more, --eval_fraction 0.1"
                " holds some out"
            )
    if has_actions and (has_prompts(args) or args.num_validation_videos):
        raise InputError("a model with actions makes no video from a prompt alone: use --validation_episodes instead")
