"""Open one set of weights with its base model, and check that the two fit."""

import logging
from dataclasses import replace
from pathlib import Path

from cosmos25.convert.adapter import Tensors
from cosmos25.convert.locating import locate_weights
from cosmos25.convert.reading import read_caption_features, read_extra_weights, read_file
from cosmos25.convert.training_info import LORA_FILE, TrainingInfo, recorded_info
from cosmos25.convert.weights import Base, Weights, WeightsSource, check_fit, shapes_of
from cosmos25.errors import InputError
from cosmos25.model.actions import BRIDGE_SCALE, TIME_EMBEDDER, Normalizer
from cosmos25.model.clip_shape import FRAMES_PER_LATENT
from cosmos25.model.distilled import DISTILLED_FILE
from cosmos25.model.files import (
    EXTRA_FILE,
    INFO_FILE,
    NEARLY_ZERO,
    OUR_MODELS,
    PROJECTION_KEYS,
    SIGMA,
    read_json,
    stored_tensors,
)
from cosmos25.model.outcome_head import ROBOT_MODULES
from cosmos25.model.released_configs import released_size

logger = logging.getLogger(__name__)
FLATTENED_INPUTS = 12 * len(BRIDGE_SCALE)  # of the action embedder in NVIDIA's tutorial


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
    """Map the files, and check every name and shape against the base's config. Without a name, it is the base."""
    if name is None:
        if use_ema:
            raise InputError("--use_ema takes the moving average of a run: add --weights")
        base = _choose_base(TrainingInfo(), base_model, revision)
        weights = Weights(base, base.config(), TrainingInfo())
    else:
        path = locate_weights(name, use_ema)
        info = _info_of(name, path, distilled)
        base = _choose_base(info, base_model, revision, _nvidias_repository(name))
        weights = Weights(base, base.config(), info)
        _read_tensors(weights, path, use_ema, lora_alpha)
        is_alpha_guessed = bool(weights.adapter and weights.adapter.is_alpha_guessed)
        weights.sources = [WeightsSource(name, lora_scale, info.step, path, is_alpha_guessed)]
        _check_fits_base(weights, path)
        _undo_change_to_base(weights, path)

    if not weights.own:
        _inherit_from_base(weights)
    if not weights.adapter and (lora_scale != 1 or lora_alpha):
        raise InputError("--lora_scale and --lora_alpha need an adapter in --weights")
    if weights.adapter and lora_scale != 1:
        weights.adapter = weights.adapter.scaled(lora_scale)
    _check_robot_modules(weights, name)
    base.conditional_frame_timestep = weights.info.conditional_frame_timestep
    return weights


def _nvidias_repository(name: str) -> str | None:
    """The Hub repository, if these are weights in one of NVIDIA's."""
    repository = "/".join(name.split("/")[:2])
    return repository if released_size(repository) else None


def _info_of(name: str, path: Path, distilled: bool) -> TrainingInfo:
    info = recorded_info(path)
    if distilled or path.name == DISTILLED_FILE:
        return _as_distilled(info)
    is_unrecorded = not info.base_model and info.conditional_frame_timestep is None
    is_nvidias_checkpoint = path.suffix == ".pt" and _nvidias_repository(name)
    if is_unrecorded and is_nvidias_checkpoint and "post-trained" not in name:
        return replace(info, conditional_frame_timestep=SIGMA)
    return info


def _as_distilled(info: TrainingInfo) -> TrainingInfo:
    """NVIDIA's sampler for that model gives clean frames this timestep."""
    return replace(info, distilled=True, conditional_frame_timestep=NEARLY_ZERO)


def _choose_base(info: TrainingInfo, name: str | None, revision: str | None, repository: str | None = None) -> Base:
    """The one that is named, or else the recorded one. A recorded revision holds only for the recorded base."""
    recorded = info.base_model or repository or Base.name
    if name in (None, recorded):
        revision = revision or info.revision
    is_named = name is not None
    return Base(name or recorded, revision, fingerprint=info.base_fingerprint, is_named=is_named)


def _read_tensors(weights: Weights, path: Path, use_ema: bool, lora_alpha: float | None) -> None:
    shapes = shapes_of(weights.config)
    if path.is_dir():
        weights.config = read_json(path / "config.json")
        weights.own = dict(stored_tensors(path))
        _check_family(weights.own, path)
        check_fit(weights.own, shapes_of(weights.config), f"{path} does not fit its own config")
    else:
        weights.own, weights.adapter = read_file(path, use_ema=use_ema, lora_alpha=lora_alpha)
        weights.robot_modules = _pop_robot_modules(weights.own)
        _check_family(weights.own, path)
        if weights.robot_modules and not weights.info.actions:
            weights.info = _nvidias_recipe(weights.info, weights.robot_modules, path)

    # Extra weights that lie beside a file of any other name may belong to another.
    if path.is_dir() or path.name == LORA_FILE or len(weights.info.specs) > 1:
        extra = read_extra_weights(path.parent)
        weights.robot_modules |= _pop_robot_modules(extra)
        for key, tensor in extra.items():
            is_resized = weights.info.trainer_flags and tensor.shape != shapes.get(key)
            if key not in shapes or is_resized:
                weights.added[key] = tensor
            else:
                weights.unfrozen[key] = tensor
    weights.caption_features = read_caption_features(path.parent)


def _check_fits_base(weights: Weights, path: Path) -> None:
    shapes = shapes_of(weights.base.config())
    complaint = f"{path} does not fit {weights.base.name} (name its base with --pretrained_model_name_or_path)"
    check_fit(weights.unfrozen, {key: shapes[key] for key in weights.unfrozen}, complaint)
    if weights.own:
        check_fit(weights.own, shapes, complaint)
    if weights.adapter:
        check_fit(weights.adapter.tensors, weights.adapter.shapes_for(shapes), complaint)


def _undo_change_to_base(weights: Weights, path: Path) -> None:
    """Some of PEFT's initialisers make one."""
    if not (weights.adapter and weights.adapter.changes_base):
        return
    if weights.own:
        raise InputError(f"{path} holds a model beside an adapter that changes its base: merge the two with PEFT")
    weights.adapter = weights.adapter.on_unchanged_base(weights.base.tensors())


def _check_family(tensors: Tensors, path: Path) -> None:
    """Predict2 and Cosmos 3 have no text projection, and Transfer adds attention to an image."""
    has_projection = any(key in tensors for key in PROJECTION_KEYS)
    attends_to_image = any("img" in key for key in tensors)
    if tensors and (attends_to_image or not has_projection):
        raise InputError(f"{path} holds another model, or only part of one: {OUR_MODELS}")


def _check_robot_modules(weights: Weights, name: str | None) -> None:
    if weights.info.actions:
        shapes = shapes_of(weights.config, **weights.info.specs)
        expected = {key: shape for key, shape in shapes.items() if key.startswith(ROBOT_MODULES)}
        complaint = f"the action embedders, which belong in {EXTRA_FILE}, do not fit {INFO_FILE} and the model"
        check_fit(weights.robot_modules, expected, complaint)
    elif weights.robot_modules:
        raise InputError(
            f"{name} is a world model without its {INFO_FILE}, which has the scale of its actions: copy that too"
        )


def _pop_robot_modules(tensors: Tensors) -> Tensors:
    return {key: tensors.pop(key) for key in list(tensors) if key.startswith(ROBOT_MODULES)}


def _nvidias_recipe(info: TrainingInfo, robot_modules: Tensors, path: Path) -> TrainingInfo:
    """NVIDIA's checkpoints hold only tensors, so all that tells one from another is the width of the first layer."""
    key = f"{TIME_EMBEDDER}.fc1.weight"
    if key not in robot_modules or not robot_modules[key].ndim or not robot_modules[key].numel():
        raise InputError(f"{path} is damaged: it has part of an action embedder, without {key}")
    num_inputs = robot_modules[key].shape[-1]
    if num_inputs == FLATTENED_INPUTS or num_inputs % FRAMES_PER_LATENT:
        raise InputError(
            f"{path} is of the flattened variant in NVIDIA's tutorial, which embeds all of a clip's actions at once."
            " Only the per-frame variant is supported, such as robot/action-cond. If it is an export of this"
            f" project's, put its {INFO_FILE} beside it"
        )
    size = num_inputs // FRAMES_PER_LATENT
    is_bridge = size == len(BRIDGE_SCALE)
    scale = "Bridge's scale" if is_bridge else "no scale, so pass them as the network received them in training"
    logger.warning(
        f"{path.name} has no {INFO_FILE} beside it, so NVIDIA's recipe is assumed: 13 frames of 256x320, an empty"
        f" caption, and actions of {size} numbers with {scale}"
    )
    return TrainingInfo(
        base_model=info.base_model,
        revision=info.revision,
        conditional_frame_timestep=SIGMA,
        height=256,
        width=320,
        num_frames=13,
        fps=5,
        caption="",
        framing="resize",
        actions=Normalizer.from_scale(BRIDGE_SCALE if is_bridge else [1.0] * size),
    )


def _inherit_from_base(weights: Weights) -> None:
    """A base may itself be distilled, or a world model, such as an import of one of NVIDIA's checkpoints."""
    base_info = TrainingInfo.read(weights.base.locate())
    if base_info.distilled:
        weights.info = _as_distilled(weights.info)
    if base_info.actions and not weights.robot_modules:
        folder = weights.base.locate("transformer")
        weights.robot_modules = _pop_robot_modules(read_extra_weights(folder))
        if not weights.info.actions:
            weights.info = replace(base_info, base_fingerprint=weights.info.base_fingerprint)
            weights.caption_features = read_caption_features(folder)
