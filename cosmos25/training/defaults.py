"""The one place that resolves the defaults which depend on the model or the data. Until then they are None."""

import logging
import math
from collections.abc import Sequence

from cosmos25.data.cache.reader import Cache
from cosmos25.model.clip_shape import FRAMES_PER_LATENT
from cosmos25.model.files import SIGMA, clean_frame_timestep
from cosmos25.model.released_configs import SIZES
from cosmos25.ranks import sync_errors
from cosmos25.training.base_model import transformer_config
from cosmos25.training.data.blends import epoch_size
from cosmos25.training.flags import Args, check_context_frames
from cosmos25.training.run import Run
from cosmos25.training.schedules import check_schedule

logger = logging.getLogger(__name__)
CHECKPOINTING_STEPS = 500
FOR_VIDEO = {"conditional_frame_probs": [1.0, 0.0, 0.0], "cfg_dropout": 0.2, "guidance_scale": 7.0}
FOR_ACTIONS = {
    "conditional_frame_probs": [0.0, 1.0, 0.0],
    "conditional_frame_timestep": SIGMA,
    "cfg_dropout": 0.0,
    "guidance_scale": 1.0,
}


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
    set_default(args, "max_train_steps", math.ceil(args.num_train_epochs * samples / args.global_batch_size))
    if args.checkpointing_epochs:
        set_default(
            args, "checkpointing_steps", math.ceil(args.checkpointing_epochs * samples / args.global_batch_size)
        )
        logger.info(f"A checkpoint is saved every {args.checkpointing_steps:,} steps")
    set_default(args, "checkpointing_steps", CHECKPOINTING_STEPS)
    set_default(args, "eval_steps", args.checkpointing_steps)
    check_schedule(args, args.max_train_steps, args.global_batch_size)  # now that the run's length is known


def set_default(args: Args, name: str, value: object) -> None:
    if getattr(args, name) is None:
        setattr(args, name, value)


def context_probs(context_frames: int) -> list[float]:
    """The whole context is three times as likely as each shorter one, from which an episode may have to begin."""
    shorter_contexts = context_frames // FRAMES_PER_LATENT
    odds = [0, *[1] * shorter_contexts, 3]
    odds += [0] * (3 - len(odds))  # as many as the flag has
    return [odd / sum(odds) for odd in odds]
