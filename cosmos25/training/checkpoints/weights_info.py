"""What is saved beside trained weights, and shown on their model card, so that they can be used without the run."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

import pyarrow.compute as pc

from cosmos25.convert.training_info import CAPTION_FILE, EXTRA_FILE, Camera, TrainingInfo
from cosmos25.data.cache.held_out import episode_id, split_hash
from cosmos25.data.clip import tile_grid
from cosmos25.evaluation.held_out import usual_shape
from cosmos25.evaluation.model_card import as_text
from cosmos25.generation.card_code import env_code, example_code
from cosmos25.model.clip_shape import FRAMES_PER_LATENT
from cosmos25.trainer_types import Cache, Record, Settings

ENVIRONMENT = """## As a Gymnasium environment

`make_env()` below gives a vector of environments that start from your dataset's episodes and take one action a step.
Saved as `env.py` in a folder or a Space, it is what LeRobot's EnvHub needs, with `--env.use_native_batch=true`."""


class WeightsInfo:
    def __init__(self, settings: Settings, caches: Sequence[Cache]) -> None:
        self.settings = settings
        base, manifest = settings.pretrained_model_name_or_path, caches[0].manifest
        captions = {caption for cache in caches for caption in two_captions(cache)}
        trigger_words = dict.fromkeys(filter(None, (cache.manifest.get("trigger_word") for cache in caches)))
        held_out = [source for cache in caches if cache.held_out for source in cache.held_out["source"]]
        shape = usual_shape(caches[0])
        self.info = TrainingInfo(
            base_model=base if base == "miniature" or not Path(base).exists() else None,
            revision=settings.revision,
            conditional_frame_timestep=settings.conditional_frame_timestep,
            flow_shift=settings.flow_shift,
            fps=manifest["fps"],
            framing=manifest.get("framing"),
            trigger_word=" ".join(trigger_words) or None,
            caption=captions.pop() if len(captions) == 1 else None,
            action_columns=manifest.get("actions", {}).get("columns"),
            state_columns=manifest.get("states", {}).get("columns"),
            reward_column=manifest["rewards"]["columns"][0] if "rewards" in manifest else None,
            held_out=tuple(sorted({split_hash(episode_id(source)) for source in held_out})),
            cameras=cameras_of(manifest, shape["width"] / shape["height"]) or None,
            context_frames=trained_contexts(settings.conditional_frame_probs or [1], shape["num_frames"]),
            extras=dict.fromkeys(manifest.get("extras", ()), "whole") | manifest.get("aligned", {}) or None,
            extra_names=manifest.get("extra_names"),
            **shape | getattr(caches[0], "specs", {}),  # type: ignore[arg-type]
        )
        # With these, a world model needs no text encoder.
        has_one_text = self.info.actions and self.info.caption is not None
        self.caption_file = caches[0].folder / caches[0].rows[0]["text_files"][0] if has_one_text else None

    def add(self, **facts: object) -> None:
        self.info = dataclasses.replace(self.info, **facts)  # type: ignore[arg-type]

    def write(self, folder: Path, step: int) -> None:
        for place in filter(Path.is_dir, (folder, folder / "ema")):
            dataclasses.replace(self.info, step=step).write(place)
            if self.caption_file:
                shutil.copyfile(self.caption_file, place / CAPTION_FILE)

    def usage(self) -> str:
        weights = self.settings.hub_model_id if self.settings.push_to_hub else "."
        sections = [f"```python\n{example_code(self.info, str(weights), self.settings.is_lora).strip()}\n```"]
        if self.info.actions:
            sections += [ENVIRONMENT, f"```python\n{env_code(self.info, str(weights))}```"]
        if self.info.trainer_flags:
            sections.append(
                "These weights need the edited trainer that made them, which is not part of this repository."
            )
        elif not self.info.actions and (self.settings.output_dir / EXTRA_FILE).exists():
            sections.append(f"The stock pipeline does not load `{EXTRA_FILE}`, which holds weights that an edit added.")
        if self.info.trigger_word:
            sections.append(f"Begin each prompt with the trigger word: {as_text(self.info.trigger_word)}")
        return "\n\n".join([*sections, self.info.describe_inputs()])


def cameras_of(manifest: Record, frame_aspect: float) -> tuple[Camera, ...]:
    cameras = [Camera(**each) for each in manifest.get("cameras", ())]
    if not manifest.get("tiled"):
        return tuple(cameras)
    _, columns = tile_grid(len(cameras), cameras[0].width / cameras[0].height, frame_aspect)
    return tuple(
        dataclasses.replace(camera, row=cell // columns, column=cell % columns) for cell, camera in enumerate(cameras)
    )


def trained_contexts(odds: Sequence[float], num_frames: int) -> tuple[int, ...]:
    """In pixel frames, from the odds of each number of clean latent frames. One is always left to predict."""
    counts = (
        min(FRAMES_PER_LATENT * clean - 3, num_frames - FRAMES_PER_LATENT) for clean, odd in enumerate(odds) if odd
    )
    return tuple(sorted({max(count, 0) for count in counts}))


def two_captions(cache: Cache) -> list[str]:
    """Enough to tell whether there is only one."""
    captions = cache.rows.select_columns("captions").with_format("arrow")[:]["captions"]
    return pc.unique(pc.list_flatten(captions))[:2].to_pylist()
