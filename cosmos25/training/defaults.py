"""The one place that resolves the defaults which depend on the model or the data. Until then they are None."""

import logging
import math
from collections.abc import Sequence

from cosmos25 import migrations
from cosmos25.convert.locating import locate_weights
from cosmos25.convert.training_info import recorded_info
from cosmos25.data.cache.reader import Cache
from cosmos25.data.flags import model_for_shape
from cosmos25.evaluation.held_out import FORWARDS_PER_TRAINING_CLIP
from cosmos25.generation.schedulers import DEFAULT_SAMPLING_STEPS, WORLD_MODEL_STEPS
from cosmos25.model.clip_shape import FRAMES_PER_LATENT
from cosmos25.model.files import SIGMA, clean_frame_timestep, default_revision, describe_model
from cosmos25.model.released_configs import SIZES
from cosmos25.ranks import on_main, sync_errors
from cosmos25.training.base_model import transformer_config
from cosmos25.training.data.blends import epoch_size
from cosmos25.training.data.sources import stored_model
from cosmos25.training.flags import Args, check_context_frames
from cosmos25.training.run import Run
from cosmos25.training.schedules import check_schedule

logger = logging.getLogger(__name__)
DEFAULT_STEPS = 2000
CHECKPOINTING_STEPS = 500
VIDEO_SHARE = 0.05  # of the run's work, for the videos that nobody asked for
# How many videos, in how many sampling steps: first at each checkpoint, and then only at the start and the end.
FREQUENT_VIDEOS = [(2, 36), (2, 16), (1, 16)]
RARE_VIDEOS = [(2, 16), (1, 16), (1, 8), (1, 4)]
VIDEO_FLAGS = ("num_validation_videos", "num_inference_steps", "validation_steps")
FOR_VIDEO = {"conditional_frame_probs": [1.0, 0.0, 0.0], "cfg_dropout": 0.2, "guidance_scale": 7.0}
FOR_ACTIONS = {
    "conditional_frame_probs": [0.0, 1.0, 0.0],
    "conditional_frame_timestep": SIGMA,
    "cfg_dropout": 0.0,
    "guidance_scale": 1.0,
}


def resolve_early_defaults(run: Run) -> None:
    """Those that do not wait for the data: the model, and what a resumed run keeps."""
    args = run.args
    if not args.pretrained_model_name_or_path:
        args.pretrained_model_name_or_path, revision = on_main(unnamed_model, run)
        set_default(args, "revision", revision)
    args.revision = default_revision(args.pretrained_model_name_or_path, args.revision)
    logger.info(describe_model(args.pretrained_model_name_or_path, args.revision))

    for name, value in migrations.earlier_training_defaults(run.defaults_version).items():
        set_default(args, name, value)
    set_default(args, "eval_split", ["validation"])
    if not args.num_train_epochs:
        set_default(args, "max_train_steps", run.recorded_flags.get("max_train_steps"))


def unnamed_model(run: Run) -> tuple[str, str | None]:
    """That of the run, of its starting weights or of its cache, with its revision."""
    flags: dict = run.recorded_flags
    if flags.get("pretrained_model_name_or_path"):
        return flags["pretrained_model_name_or_path"], flags.get("revision")
    weights = str(run.checkpoint or run.init_lora or "")
    info = recorded_info(locate_weights(weights)) if weights else None
    if info and info.base_model:
        return info.base_model, info.revision
    return stored_model(run.args) or (model_for_shape(run.args), None)


@sync_errors()
def resolve_defaults(run: Run, caches: Sequence[Cache]) -> None:
    """From here on, `run.args` is only read."""
    args = run.args
    args.raw_text = caches[0].manifest.has_raw_text
    if args.context_frames:
        shortest = min(min(cache.rows.unique("num_frames")) for cache in caches)
        check_context_frames(args.context_frames, shortest)
        set_default(args, "conditional_frame_probs", context_probs(args.context_frames))
    if run.checkpoint_info:
        set_default(args, "conditional_frame_timestep", run.checkpoint_info.settings.get("conditional_frame_timestep"))

    has_actions = caches[0].manifest.actions is not None
    defaults = FOR_ACTIONS if has_actions else FOR_VIDEO
    for name, value in defaults.items():
        set_default(args, name, value)
    if has_actions:
        logger.info(f"The data has actions: {', '.join(f'--{name} {getattr(args, name)}' for name in defaults)}")

    config = transformer_config(args)
    is_14b = config["num_attention_heads"] == SIZES["14B"][0]
    set_default(args, "high_sigma_prob", 0.05 if is_14b else 0.0)
    if args.conditional_frame_timestep is None:
        timestep, reason = clean_frame_timestep(args.pretrained_model_name_or_path, args.revision, config)
        args.conditional_frame_timestep = timestep
        if reason:
            logger.info(reason)

    samples = epoch_size([len(cache.rows) for cache in caches], args.dataset_probs, args.stopping_strategy)
    steps = math.ceil((args.num_train_epochs or 1) * samples / args.global_batch_size)
    set_default(args, "max_train_steps", steps if args.num_train_epochs else max(steps, DEFAULT_STEPS))
    if args.checkpointing_epochs:
        set_default(
            args, "checkpointing_steps", math.ceil(args.checkpointing_epochs * samples / args.global_batch_size)
        )
        logger.info(f"A checkpoint is saved every {args.checkpointing_steps:,} steps")
    set_default(args, "checkpointing_steps", CHECKPOINTING_STEPS)
    set_default(args, "eval_steps", args.checkpointing_steps)
    check_schedule(args, args.max_train_steps, args.global_batch_size)  # now that the run's length is known
    plan_videos(run, has_actions)


def plan_videos(run: Run, has_actions: bool) -> None:
    """Those of the dataset's own captions, within their share of the work. The shortest run still gets one."""
    args = run.args
    has_other_videos = args.validation_prompt or args.validation_file or args.validation_episodes
    if has_actions or has_other_videos or not args.conditional_frame_probs[0]:
        set_default(args, "num_validation_videos", 0)
    if args.num_validation_videos != 0 and not has_other_videos:
        if run.recorded_flags.get("num_validation_videos"):
            for name in VIDEO_FLAGS:
                set_default(args, name, run.recorded_flags[name])
        plans = [(*videos, args.checkpointing_steps) for videos in FREQUENT_VIDEOS]
        plans += [(*videos, max(args.max_train_steps, 1)) for videos in RARE_VIDEOS]
        affordable = (plan for plan in plans if video_cost(args, *plan) <= VIDEO_SHARE)
        for name, value in zip(VIDEO_FLAGS, next(affordable, plans[-1]), strict=True):
            set_default(args, name, value)
    set_default(args, "num_inference_steps", WORLD_MODEL_STEPS if has_actions else DEFAULT_SAMPLING_STEPS)


def video_cost(args: Args, videos: int, sampling_steps: int, interval: int) -> float:
    """As a share of training's forward passes. What was typed stands."""
    rounds = 1 + math.ceil(args.max_train_steps / (args.validation_steps or interval))
    passes = (args.num_inference_steps or sampling_steps) * (2 if args.guidance_scale > 1 else 1)
    training_passes = FORWARDS_PER_TRAINING_CLIP * max(args.max_train_steps, 1) * args.global_batch_size
    return rounds * (args.num_validation_videos or videos) * passes / training_passes


def set_default(args: Args, name: str, value: object) -> None:
    if getattr(args, name) is None:
        setattr(args, name, value)


def context_probs(context_frames: int) -> list[float]:
    """The whole context is three times as likely as each shorter one, from which an episode may have to begin."""
    shorter_contexts = context_frames // FRAMES_PER_LATENT
    odds = [0, *[1] * shorter_contexts, 3]
    odds += [0] * (3 - len(odds))  # as many as the flag has
    return [odd / sum(odds) for odd in odds]
