"""Describe the inputs that the weights were trained on, so that they can be used without the run."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import pyarrow.compute as pc

from cosmos25.convert.training_info import Camera, TrainingInfo
from cosmos25.data.cache.index import episode_ids
from cosmos25.data.cache.manifest import Manifest
from cosmos25.data.cache.reader import Cache
from cosmos25.data.clip import tile_grid
from cosmos25.data.held_out import split_hash
from cosmos25.evaluation.held_out import usual_shape
from cosmos25.model.clip_shape import FRAMES_PER_LATENT
from cosmos25.training.base_model import BaseModel
from cosmos25.training.data.lineage import describe_datasets, knows_its_episodes
from cosmos25.training.data.training_data import TrainingData
from cosmos25.training.run import Run


def describe_weights(run: Run, base: BaseModel, data: TrainingData) -> TrainingInfo:
    args = run.args
    caches = data.caches
    manifest = caches[0].manifest
    normalizers = caches[0].normalizers
    num_frames, height, width = usual_shape(caches[0])
    model_name = args.pretrained_model_name_or_path
    is_local = model_name != "miniature" and Path(model_name).exists()
    held_out = [
        name for cache in caches if cache.held_out for name in episode_ids(cache.held_out.with_format("arrow")[:])
    ]
    extras = dict.fromkeys(manifest.extras, "whole") | manifest.aligned
    info = TrainingInfo(
        base_model=None if is_local else model_name,
        revision=args.revision,
        base_fingerprint=base.fingerprint,
        conditional_frame_timestep=args.conditional_frame_timestep,
        flow_shift=args.flow_shift,
        height=height,
        width=width,
        num_frames=num_frames,
        fps=manifest.fps,
        framing=manifest.framing,
        caption=only_caption(caches),
        actions=normalizers.get("actions"),
        states=normalizers.get("states"),
        rewards=normalizers.get("rewards"),
        action_columns=manifest.actions.columns if manifest.actions else None,
        state_columns=manifest.states.columns if manifest.states else None,
        reward_column=manifest.rewards.columns[0] if manifest.rewards else None,
        successes=normalizers.get("successes"),
        success_column=manifest.successes.columns[0] if manifest.successes and "successes" in normalizers else None,
        datasets=describe_datasets(run, caches),
        knows_its_episodes=knows_its_episodes(run, caches),
        held_out=tuple(sorted({split_hash(name) for name in held_out})),
        cameras=cameras_of(manifest, width / height) or None,
        context_frames=trained_contexts(args.conditional_frame_probs, num_frames),
        extras=extras or None,
        extra_names=manifest.extra_names,
    )
    return info.with_trigger_words(cache.manifest.trigger_word for cache in caches)


def only_caption(caches: Sequence[Cache]) -> str | None:
    """None if there are several."""
    captions = set()
    for cache in caches:
        column = cache.rows.select_columns("captions").with_format("arrow")[:]["captions"]
        captions.update(pc.unique(pc.list_flatten(column))[:2].to_pylist())
    return captions.pop() if len(captions) == 1 else None


def cameras_of(manifest: Manifest, frame_aspect: float) -> tuple[Camera, ...]:
    cameras = [Camera(**asdict(camera)) for camera in manifest.cameras]
    if not manifest.tiled:
        return tuple(cameras)
    _, columns = tile_grid(len(cameras), cameras[0].width / cameras[0].height, frame_aspect)
    return tuple(replace(camera, row=cell // columns, column=cell % columns) for cell, camera in enumerate(cameras))


def trained_contexts(conditional_frame_probs: Sequence[float], num_frames: int) -> tuple[int, ...]:
    """The numbers of clean pixel frames that a clip could begin with."""
    contexts = set()
    for clean_latents, probability in enumerate(conditional_frame_probs):
        if probability:
            frames = FRAMES_PER_LATENT * (clean_latents - 1) + 1
            frames = min(frames, num_frames - FRAMES_PER_LATENT)  # One latent frame is always left to predict.
            contexts.add(max(frames, 0))
    return tuple(sorted(contexts))
