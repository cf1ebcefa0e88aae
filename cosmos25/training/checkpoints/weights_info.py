"""What is saved beside trained weights, and shown on their model card, so that they can be used without the run."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

import pyarrow.compute as pc

from cosmos25.convert.training_info import CAPTION_FILE, EXTRA_FILE, TrainingInfo
from cosmos25.evaluation.held_out import usual_shape
from cosmos25.evaluation.model_card import as_text
from cosmos25.generation.card_code import example_code
from cosmos25.trainer_types import Cache, Settings


class WeightsInfo:
    def __init__(self, settings: Settings, caches: Sequence[Cache], base_fingerprint: str | None) -> None:
        self.settings = settings
        base, manifest = settings.pretrained_model_name_or_path, caches[0].manifest
        captions = {caption for cache in caches for caption in two_captions(cache)}
        trigger_words = dict.fromkeys(filter(None, (cache.manifest.get("trigger_word") for cache in caches)))
        self.info = TrainingInfo(
            base_model=base if base == "miniature" or not Path(base).exists() else None,
            revision=settings.revision,
            base_fingerprint=base_fingerprint,
            conditional_frame_timestep=settings.conditional_frame_timestep,
            fps=manifest["fps"],
            framing=manifest.get("framing"),
            trigger_word=" ".join(trigger_words) or None,
            caption=captions.pop() if len(captions) == 1 else None,
            actions=getattr(caches[0], "actions", None),
            action_columns=manifest.get("actions", {}).get("columns"),
            **usual_shape(caches[0]),  # type: ignore[arg-type]
        )
        # With these, a world model needs no text encoder.
        has_one_text = self.info.actions and self.info.caption is not None
        self.caption_file = caches[0].folder / caches[0].rows[0]["text_files"][0] if has_one_text else None

    def write(self, folder: Path, step: int) -> None:
        for place in filter(Path.is_dir, (folder, folder / "ema")):
            dataclasses.replace(self.info, step=step).write(place)
            if self.caption_file:
                shutil.copyfile(self.caption_file, place / CAPTION_FILE)

    def usage(self) -> str:
        weights = self.settings.hub_model_id if self.settings.push_to_hub else "."
        sections = [f"```python\n{example_code(self.info, str(weights), self.settings.is_lora).strip()}\n```"]
        if not self.info.actions and (self.settings.output_dir / EXTRA_FILE).exists():
            sections.append(f"The stock pipeline does not load `{EXTRA_FILE}`, which holds weights that an edit added.")
        if self.info.trigger_word:
            sections.append(f"Begin each prompt with the trigger word: {as_text(self.info.trigger_word)}")
        return "\n\n".join(sections)


def two_captions(cache: Cache) -> list[str]:
    """Enough to tell whether there is only one."""
    captions = cache.rows.select_columns("captions").with_format("arrow")[:1000]["captions"]
    if len(pc.unique(pc.list_flatten(captions))) == 1:
        captions = cache.rows.select_columns("captions").with_format("arrow")[:]["captions"]
    return pc.unique(pc.list_flatten(captions))[:2].to_pylist()
