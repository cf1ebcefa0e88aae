"""Sum several weights into one model."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from cosmos25.convert.adapter import add_adapters
from cosmos25.convert.loading import load_weights
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.convert.weights import Weights
from cosmos25.errors import InputError

logger = logging.getLogger(__name__)


def load_stacked(
    names: Sequence[str | None],
    base_model: str | None,
    revision: str | None,
    *,
    use_ema: bool = False,
    lora_scales: Sequence[float] = (1,),
    lora_alpha: float | None = None,
    distilled: str | None = None,
) -> Weights:
    """The first decides the base, and only it has `use_ema`. None names the base itself."""
    if not names:
        raise InputError("the list of weights is empty: name a run")
    scales = [1] * len(names) if list(lora_scales) == [1] else lora_scales
    if len(scales) != len(names):
        raise InputError(
            f"there are {len(scales)} values of --lora_scale for {len(names)} --weights: give one for each"
        )

    is_base_named = base_model is not None
    parts: list[Weights] = []
    for name, scale in zip(names, scales, strict=True):
        if name is None and distilled:
            continue
        is_first = not parts
        part = load_weights(
            name, base_model, revision, use_ema=use_ema and is_first, lora_scale=scale, lora_alpha=lora_alpha
        )
        parts.append(part)
        base_model = parts[0].base.name
        revision = parts[0].base.revision
    if distilled:
        parts.append(_load_distilled(distilled, base_model, revision))

    if len({part.info.base_fingerprint for part in parts} - {None}) > 1 and not is_base_named:
        raise InputError(
            "these --weights were trained on different base models: name the one to use with"
            " --pretrained_model_name_or_path"
        )
    base = parts[0].base
    logger.info(f"Base model: {base.name} at {base.revision}" if base.revision else f"Base model: {base.name}")
    if len(names) > 1:
        logger.info(f"The {len(names)} --weights are summed into one model. compare.py runs them side by side")
    return parts[0] if len(parts) == 1 else _stack(parts)


def _load_distilled(name: str, base_model: str | None, revision: str | None) -> Weights:
    weights = load_weights(name, base_model, revision, distilled=True)
    if not weights.own:
        raise InputError(f"--distilled takes a whole model, and {name} is an adapter: pass that as --weights")
    return weights


def _stack(parts: list[Weights]) -> Weights:
    """All were opened on the first one's base. Where their training differed, the earlier one's settings win."""
    _check_stackable(parts)
    whole = next((part for part in parts if part.own), parts[0])
    leader = next((part for part in parts if part.robot_modules), parts[0])  # It decides what goes in.
    info = _join_infos(leader.info, [part.info for part in parts])
    if whole.own and whole.info.distilled:
        info = replace(info, conditional_frame_timestep=whole.info.conditional_frame_timestep)
    return Weights(
        base=replace(parts[0].base, conditional_frame_timestep=info.conditional_frame_timestep),
        config=whole.config,
        info=info,
        own=whole.own,
        adapter=add_adapters([part.adapter for part in parts if part.adapter]),
        unfrozen={key: tensor for part in parts for key, tensor in part.unfrozen.items()},
        added={key: tensor for part in parts for key, tensor in part.added.items()},
        robot_modules=leader.robot_modules,
        caption_features=leader.caption_features,
        sources=[source for part in parts for source in part.sources],
    )


def _check_stackable(parts: list[Weights]) -> None:
    num_whole = sum(bool(part.own) for part in parts)
    num_world_models = sum(bool(part.robot_modules) for part in parts)
    if num_whole > 1 or num_world_models > 1:
        raise InputError(
            "only adapters can be stacked: at most one of the --weights may be a whole model, and one a world model"
        )
    times_trained = Counter(key for part in parts for key in (*part.unfrozen, *part.added))
    for key, count in times_trained.items():
        if count > 1:
            raise InputError(f"two of the --weights trained {key} whole, so they cannot be stacked")
    if num_world_models and any(part.info.distilled for part in parts):
        raise InputError("the distilled model takes no actions, so a world model cannot be put on it")


def _join_infos(leader: TrainingInfo, others: list[TrainingInfo]) -> TrainingInfo:
    infos = [leader, *others]
    joined = TrainingInfo()
    for info in reversed(infos):
        joined = replace(joined, **{name: value for name, value in vars(info).items() if value is not None})
    if leader.actions:  # An adapter on top of a world model does not change what goes in.
        joined = replace(joined, cameras=leader.cameras, context_frames=leader.context_frames)
    joined = joined.with_trigger_words(word for info in infos for word in info.each_trigger_word)
    input_modules = sorted({module for info in infos for module in info.input_modules or ()})
    return replace(
        joined,
        step=None,
        caption=leader.caption,
        input_modules=input_modules or None,
    )
