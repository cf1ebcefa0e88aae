"""Open the weights that --weights names, with their base model, and check that the two fit. Several are stacked."""

import argparse
import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from diffusers import CosmosTransformer3DModel

from cosmos25.convert.adapter import Adapter, Shapes, Tensors, add_adapters
from cosmos25.convert.locating import locate_weights
from cosmos25.convert.reading import read_caption_features, read_extra_weights, read_file
from cosmos25.convert.training_info import EXTRA_FILE, INFO_FILE, LORA_FILE, TrainingInfo, recorded_info
from cosmos25.errors import InputError
from cosmos25.model.actions import BRIDGE_SCALE, EMBEDDERS, Normalizer
from cosmos25.model.clip_shape import FRAMES_PER_LATENT
from cosmos25.model.distilled import DISTILLED_FILE
from cosmos25.model.files import (
    NEARLY_ZERO,
    OUR_MODELS,
    PROJECTION_KEYS,
    SIGMA,
    add_model_flags,
    clean_frame_timestep,
    fingerprint,
    locate_model,
    read_json,
    stored_tensors,
)
from cosmos25.model.outcome_head import ROBOT_MODULES, add_robot_modules
from cosmos25.model.released_configs import released_size

logger = logging.getLogger(__name__)
Part = TypeVar("Part")
FLATTENED_INPUTS = 12 * len(BRIDGE_SCALE)


@dataclass
class Base:
    name: str = "miniature"
    revision: str | None = None
    conditional_frame_timestep: float | None = None
    fingerprint: str | None = None
    shared: dict | None = None  # what is loaded already, where several models run on this base

    def once(self, part: Hashable, load: Callable[[], Part]) -> Part:
        if self.shared is None:
            return load()
        if part not in self.shared:
            self.shared[part] = load()
        return self.shared[part]

    def locate(self, *parts: str) -> Path:
        return locate_model(self.name, self.revision, parts)

    def timestep_of_clean_frames(self) -> float:
        """As trained, or else as the base was: negative means sigma."""
        if self.conditional_frame_timestep is not None:
            return self.conditional_frame_timestep
        timestep, reason = clean_frame_timestep(self.name, self.revision, self.config())
        if reason:
            logger.info(reason)
        return timestep

    def config(self) -> dict[str, Any]:
        return read_json(self.locate() / "transformer" / "config.json")


class Source(NamedTuple):
    """One of --weights."""

    name: str
    lora_scale: float
    step: int | None


@dataclass
class Weights:
    """A transformer: `own` tensors or, where there are none, the base's; and perhaps an adapter on top."""

    base: Base
    config: dict[str, Any]
    own: Tensors
    adapter: Adapter | None
    unfrozen: Tensors = field(default_factory=dict)  # stock parameters that were trained beside an adapter
    added: Tensors = field(default_factory=dict)  # the parameters of modules that an edited trainer attached
    info: TrainingInfo = field(default_factory=TrainingInfo)
    embedders: Tensors = field(default_factory=dict)  # a world model's, for its actions, state and reward
    caption_features: torch.Tensor | None = None  # of `info.caption`
    sources: list[Source] = field(default_factory=list)

    @property
    def changed(self) -> list[str]:
        """The keys of what lies on top of the model."""
        return [*self.unfrozen, *self.added, *(self.adapter.tensors if self.adapter else ())]

    def tensors(self) -> Tensors:
        return (self.own or base_tensors(self.base)) | self.unfrozen


class _OneOrMore(argparse.Action):
    """Collects the values of a flag that may be repeated. A single value stays one, and is no list."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, values: list, *_: object) -> None:  # type: ignore[override]
        earlier = getattr(args, self.dest)
        values = values if earlier is self.default else [*_as_list(earlier), *values]
        setattr(args, self.dest, values[0] if len(values) == 1 else values)


def _as_list(value: object) -> list:
    return value if isinstance(value, list) else [value]


def add_weights_flags(parser: argparse.ArgumentParser, *, required: bool) -> None:
    add_model_flags(parser)
    parser.set_defaults(pretrained_model_name_or_path=None)
    add = parser.add_argument_group("fine-tuned weights", "A run knows its base, so needs no model flags.").add_argument
    add(
        "--weights",
        nargs="+",
        action=_OneOrMore,
        required=required,
        help="Name a run, RUN/best, a checkpoint, a file, or a Hub id with or without a /path. Several are stacked.",
    )
    add("--use_ema", action="store_true", help="Take the moving average of the first --weights.")
    add(
        "--lora_scale",
        nargs="+",
        action=_OneOrMore,
        type=float,
        default=1.0,
        help="Give each adapter's strength, as a factor on the trained one.",
    )
    add("--lora_alpha", type=float, help="Give the alpha of a LoRA whose file does not say it, such as NVIDIA's.")


def open_weights(args: argparse.Namespace) -> Weights:
    """What the flags name."""
    return load_stacked(
        _as_list(args.weights),
        args.pretrained_model_name_or_path,
        args.revision,
        use_ema=args.use_ema,
        lora_scales=_as_list(args.lora_scale),
        lora_alpha=args.lora_alpha,
        distilled=getattr(args, "distilled", None),  # only generate.py has this flag
    )


def load_stacked(
    names: Sequence[str | None],
    model: str | None,
    revision: str | None,
    *,
    use_ema: bool = False,
    lora_scales: Sequence[float] = (1,),
    lora_alpha: float | None = None,
    distilled: str | None = None,
) -> Weights:
    """The first of several weights decides the base."""
    scales = [1] * len(names) if list(lora_scales) == [1] else lora_scales
    if not names or len(scales) != len(names):
        raise InputError(
            f"there are {len(scales)} values of --lora_scale for {len(names)} --weights: give one for each"
        )
    parts: list[Weights] = []
    for name, scale in zip(names, scales, strict=True):
        if name is None and distilled:
            continue
        use_ema = use_ema and not parts
        parts.append(load_weights(name, model, revision, use_ema=use_ema, lora_scale=scale, lora_alpha=lora_alpha))
        model, revision = parts[0].base.name, parts[0].base.revision
    if distilled:
        parts.append(load_weights(distilled, model, revision, distilled=True))
        if not parts[-1].own:
            raise InputError(f"--distilled takes a whole model, and {distilled} is an adapter: pass that as --weights")
    model, revision = parts[0].base.name, parts[0].base.revision
    logger.info(f"Base model: {model}" + (f" at {revision}" if revision else ""))
    if len(names) > 1:
        logger.info(f"The {len(names)} --weights are summed into one model. compare.py runs them side by side")
    return _stack(parts)


def load_weights(
    name: str | None,
    base_model: str | None = None,
    revision: str | None = None,
    *,
    use_ema: bool = False,
    lora_scale: float = 1.0,
    lora_alpha: float | None = None,
    distilled: bool = False,
) -> Weights:
    """Maps the files, and checks every name and shape against the base's config."""
    if not math.isfinite(lora_scale) or not (lora_alpha is None or 0 < lora_alpha < math.inf):
        raise InputError("--lora_scale must be a finite number, and --lora_alpha one above 0")
    path = locate_weights(name, use_ema) if name is not None else None
    info = recorded_info(path) if path else TrainingInfo()
    if distilled or (path and path.name == DISTILLED_FILE):  # NVIDIA's sampler gives its clean frames this timestep
        info = replace(info, distilled=True, conditional_frame_timestep=NEARLY_ZERO)
    base = Base(info.base_model or Base.name, info.revision, fingerprint=info.base_fingerprint)
    if not info.base_model and name and released_size(repository := "/".join(name.split("/")[:2])):
        base.name = repository
        if info.conditional_frame_timestep is None and path and path.suffix == ".pt" and "post-trained" not in name:
            info = replace(info, conditional_frame_timestep=SIGMA)
    if base_model not in (None, base.name):
        base.name, base.revision = base_model, None
    base.revision = revision or base.revision
    weights = Weights(base, base.config(), {}, None, info=info)
    if path:
        _read_into(weights, path, use_ema, lora_alpha)
        weights.sources = [Source(str(name), lora_scale, info.step)]
    if not weights.own:
        _take_after_base(weights)
    if weights.adapter and lora_scale != 1:
        weights.adapter = weights.adapter.scaled(lora_scale)
    elif not weights.adapter and (lora_scale != 1 or lora_alpha or (use_ema and not path)):
        raise InputError("--lora_scale and --lora_alpha need an adapter in --weights, and --use_ema needs --weights")
    if weights.info.actions:
        complaint = f"the action embedders, which belong in {EXTRA_FILE}, do not fit {INFO_FILE} and the model"
        shapes = shapes_of(weights.config, **weights.info.specs)
        _check_fit(weights.embedders, {key: shapes[key] for key in shapes if key.startswith(ROBOT_MODULES)}, complaint)
    elif weights.embedders:
        raise InputError(
            f"{name} is a world model without its {INFO_FILE}, which has the scale of its actions: copy that too"
        )
    base.conditional_frame_timestep = weights.info.conditional_frame_timestep
    return weights


def _read_into(weights: Weights, path: Path, use_ema: bool, lora_alpha: float | None) -> None:
    shapes = shapes_of(weights.config)
    if path.is_dir():
        weights.config, weights.own = read_json(path / "config.json"), dict(stored_tensors(path))
        _check_family(weights.own, path)
        _check_fit(weights.own, shapes_of(weights.config), f"{path} does not fit its own config")
    else:
        weights.own, weights.adapter = read_file(path, use_ema=use_ema, lora_alpha=lora_alpha)
        weights.embedders = _pop_embedders(weights.own)
        if weights.embedders and not weights.info.actions:
            weights.info = _nvidias_recipe(weights.info, weights.embedders, path)
    if path.is_dir() or path.name == LORA_FILE or weights.info.states or weights.info.rewards:
        extra = read_extra_weights(path.parent)
        weights.embedders |= _pop_embedders(extra)
        for key, tensor in extra.items():
            is_resized = weights.info.trainer_flags and tensor.shape != shapes.get(key)
            (weights.added if key not in shapes or is_resized else weights.unfrozen)[key] = tensor
    weights.caption_features = read_caption_features(path.parent)
    misfit = f"{path} does not fit {weights.base.name} (name its base with --pretrained_model_name_or_path)"
    _check_fit(weights.unfrozen, {key: shapes[key] for key in weights.unfrozen}, misfit)
    if weights.own:
        _check_family(weights.own, path)
        _check_fit(weights.own, shapes, misfit)
    if weights.adapter:
        _check_fit(weights.adapter.tensors, weights.adapter.shapes_for(shapes), misfit)
    if weights.adapter and weights.adapter.changes_base:
        if weights.own:
            raise InputError(f"{path} holds a model beside an adapter that changes its base: merge the two with PEFT")
        weights.adapter = weights.adapter.on_unchanged_base(base_tensors(weights.base))


def _check_family(tensors: Tensors, path: Path) -> None:
    """Predict2 and Cosmos 3 have no text projection, and Transfer adds attention to an image."""
    if tensors and (not tensors.keys() & set(PROJECTION_KEYS) or any("img" in key for key in tensors)):
        raise InputError(f"{path} holds another model, or only part of one: {OUR_MODELS}")


def _pop_embedders(tensors: Tensors) -> Tensors:
    return {key: tensors.pop(key) for key in list(tensors) if key.startswith(ROBOT_MODULES)}


def _nvidias_recipe(info: TrainingInfo, embedders: Tensors, path: Path) -> TrainingInfo:
    """NVIDIA's checkpoints hold only tensors, so all that tells one from another is the width of the first layer."""
    first_layer = embedders.get(f"{EMBEDDERS[0]}.fc1.weight")
    inputs = first_layer.shape[-1] if first_layer is not None and first_layer.ndim else 0
    if inputs == FLATTENED_INPUTS or inputs % FRAMES_PER_LATENT:
        raise InputError(
            f"{path} is of the flattened variant in NVIDIA's tutorial, which embeds all of a clip's actions at once."
            " Only the per-frame variant is supported, such as robot/action-cond. If it is an export of this"
            f" project's, put its {INFO_FILE} beside it"
        )
    if not inputs:
        raise InputError(f"{path} is damaged: it has part of an action embedder, without {EMBEDDERS[0]}.fc1.weight")
    size = inputs // FRAMES_PER_LATENT
    is_bridge = size == len(BRIDGE_SCALE)
    scale = "Bridge's scale" if is_bridge else "no scale, so pass them as the network received them in training"
    logger.warning(
        f"{path.name} has no {INFO_FILE} beside it, so NVIDIA's recipe is assumed: 13 frames of 256x320, an empty"
        f" caption, and actions of {size} numbers with {scale}"
    )
    return TrainingInfo(
        info.base_model,
        info.revision,
        conditional_frame_timestep=SIGMA,
        height=256,
        width=320,
        num_frames=13,
        fps=5,
        caption="",
        framing="resize",
        actions=Normalizer.from_scale(BRIDGE_SCALE if is_bridge else [1.0] * size),
    )


def _take_after_base(weights: Weights) -> None:
    """A base may itself be distilled, or a world model, such as an import of one of NVIDIA's checkpoints."""
    info = TrainingInfo.read(weights.base.locate())
    if info.distilled:
        weights.info = replace(weights.info, distilled=True, conditional_frame_timestep=NEARLY_ZERO)
    if info.actions and not weights.embedders:
        folder = weights.base.locate("transformer")
        weights.embedders = _pop_embedders(read_extra_weights(folder))
        if not weights.info.actions:
            weights.info = replace(info, base_fingerprint=weights.info.base_fingerprint)
            weights.caption_features = read_caption_features(folder)


def base_tensors(base: Base) -> Tensors:
    model_dir = base.locate("transformer")
    if base.fingerprint not in (None, fingerprint(model_dir, "transformer")):
        logger.warning(f"{base.name} is not the model that these weights were trained on")
    tensors = dict(stored_tensors(model_dir / "transformer"))
    _check_fit(tensors, shapes_of(base.config()), f"the transformer of {base.name} does not fit its own config")
    return tensors


def modules_of(tensors: Tensors) -> str:
    """For a message: the top-level modules that these tensors belong to."""
    return ", ".join(sorted({key.partition(".")[0] for key in tensors}))


def empty_transformer(config: dict[str, object]) -> CosmosTransformer3DModel:
    with torch.device("meta"):
        return CosmosTransformer3DModel.from_config(config)


def shapes_of(config: dict[str, object], **specs: Normalizer) -> Shapes:
    if not config.get("use_crossattn_projection"):
        raise InputError("this is not Cosmos-Predict2.5: the transformer's config has no text projection")
    transformer = empty_transformer(config)
    add_robot_modules(transformer, **specs)
    return {key: tensor.shape for key, tensor in transformer.state_dict().items()}


def _check_fit(tensors: Tensors, shapes: Shapes, complaint: str) -> None:
    found = {key: tensor.shape for key, tensor in tensors.items()}
    if wrong := sorted(key for key in found.keys() | shapes.keys() if found.get(key) != shapes.get(key)):
        has, needs = (list(each[wrong[0]]) if wrong[0] in each else "absent" for each in (found, shapes))
        raise InputError(f"{complaint}. {len(wrong)} tensors differ: {wrong[0]} is {has}, and should be {needs}")


def _stack(parts: list[Weights]) -> Weights:
    """All were opened on the first one's base. Where their training differed, the earlier one's settings win."""
    if len(parts) == 1:
        return parts[0]
    models = [part for part in parts if part.own]
    world_models = [part for part in parts if part.embedders]
    if len(models) > 1 or len(world_models) > 1:
        raise InputError(
            "only adapters can be stacked: at most one of the weights may be a whole model, and one a world model"
        )
    extra_keys = [key for part in parts for key in (*part.unfrozen, *part.added)]
    if len(set(extra_keys)) < len(extra_keys):
        raise InputError(
            f"two of the --weights trained {max(extra_keys, key=extra_keys.count)} whole, so they cannot be stacked"
        )
    if len({part.info.base_fingerprint for part in parts} - {None}) > 1:
        logger.warning("These --weights were trained on different base models")
    leading = [*world_models, *parts]
    if world_models and any(part.info.distilled for part in parts):
        raise InputError("the distilled model takes no actions, so a world model cannot be put on it")
    info = _joined_info([part.info for part in leading])
    if models and models[0].info.distilled:
        info = replace(info, conditional_frame_timestep=models[0].info.conditional_frame_timestep)
    return replace(
        (models or parts)[0],
        base=replace(parts[0].base, conditional_frame_timestep=info.conditional_frame_timestep),
        adapter=add_adapters([part.adapter for part in parts if part.adapter]),
        unfrozen={key: tensor for part in parts for key, tensor in part.unfrozen.items()},
        added={key: tensor for part in parts for key, tensor in part.added.items()},
        info=replace(info, caption=leading[0].info.caption),
        embedders=leading[0].embedders,
        caption_features=leading[0].caption_features,
        sources=[source for part in parts for source in part.sources],
    )


def _joined_info(infos: list[TrainingInfo]) -> TrainingInfo:
    known = {name: value for info in reversed(infos) for name, value in vars(info).items() if value is not None}
    if infos[0].actions:  # An adapter on top of a world model does not change what goes in.
        known |= {"cameras": infos[0].cameras, "context_frames": infos[0].context_frames}
    trigger_words = dict.fromkeys(info.trigger_word for info in infos if info.trigger_word)
    return replace(TrainingInfo(**known), step=None, trigger_word=" ".join(trigger_words) or None)
