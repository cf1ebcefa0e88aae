"""Bring what earlier releases stored into today's form. No other module knows of releases.

Each function takes a file's content, and leaves that of a current file as it is.
"""

import json
import re
from collections.abc import Iterable, Mapping

from huggingface_hub import ModelCard

WEIGHTS_AND_METRICS = ["metrics.jsonl", "pytorch_lora_weights.safetensors", "transformer", "extra_weights.safetensors"]
READING_FLAGS = ("dataset_config_name", "split", "video_column", "caption_column")
DEFAULTS_VERSION = 2  # A cache and a run record it, and keep the defaults that they began with.


def earlier_data_defaults(version: int, has_actions: bool) -> dict[str, object]:
    """Version 1 is that of 8cb0f3b and before."""
    if version == DEFAULTS_VERSION:
        return {}
    if has_actions:
        return {"allow_skipped": True, "success_column": "none", "action_shift": 0, "has_earlier_robot_clips": True}
    return {"allow_skipped": True, "max_windows": 1, "fps": 16}


def earlier_training_defaults(version: int) -> dict[str, object]:
    if version == DEFAULTS_VERSION:
        return {}
    return {
        "sampler": "stock",
        "num_inference_steps": 36,
        "num_validation_videos": 0,
        "eval_split": ["validation", "test"],
    }


def repeats_all_actions(version: int) -> bool:
    """Version 1 repeated the actions of a blend's slower dataset, whatever they were."""
    return version != DEFAULTS_VERSION


def upgrade_run(content: dict) -> dict:
    """For run.json. Today's readers may make other clips of the same data than the run's own did.

    That holds before 8cb0f3b, which began to record commits, and in it too where a caption had the trigger word.
    """
    may_repeat_trigger_word = "defaults_version" not in content and bool(content["flags"].get("trigger_word"))
    keeps_own_cache = "dataset_commits" not in content or may_repeat_trigger_word
    return {"keeps_own_cache": keeps_own_cache} | _upgrade_settings(content)


def upgrade_checkpoint(content: dict) -> dict:
    return {"is_temporary": content.get("only_as_best", False)} | _upgrade_settings(content)


def _upgrade_settings(content: dict) -> dict:
    """For run.json and checkpoint.json, which both hold a run's settings and their changes."""
    # Up to e3b3607 there were no states or rewards, and b888e7b held out single videos.
    settings = {"outcomes": [], "held_out_by": "video"} | content["settings"]
    if "dataset_name" in settings:
        settings["dataset_name"] = _index_files(settings["dataset_name"])
    changes = []
    for change in content.get("changes", []):
        if change["setting"] == "dataset_name":
            change = change | {"was": _index_files(change["was"]), "now": _index_files(change["now"])}
        changes.append(change)
    return content | {"settings": settings, "changes": changes}


def _index_files(described: list[str]) -> list[str]:
    """Up to 8cb0f3b, each dataset was described as "6 clips of index/train-….parquet"."""
    return [re.sub(r"^\d+ clips of ", "", each) for each in described]


def upgrade_training_info(content: dict, settings: dict, flags: dict, card: ModelCard, is_final: bool) -> dict:
    """Fill training_info.json from the run's settings and flags or, on the Hub, from its model card.

    b888e7b wrote no such file, and up to 8cb0f3b it lacked the flow shift and the datasets. `is_final` is false for a
    checkpoint.
    """
    settings = _settings_on_card(card) | settings
    if content:
        reading = {name: flags[name] for name in READING_FLAGS if flags.get(name)} | {"action_shift": 0}
        default_caption = flags.get("default_caption")
        dataset = {"reading": reading, "has_added_captions": bool(default_caption), "default_caption": default_caption}
        return {"flow_shift": settings.get("flow_shift"), "datasets": [dataset]} | content
    base_model = card.data.get("base_model")
    if isinstance(base_model, list):
        base_model = next(iter(base_model), None)
    revision = re.search(r"revision='([^']+)'", card.text)
    return {
        "base_model": base_model if isinstance(base_model, str) else None,
        "revision": revision[1] if revision else None,
        "base_fingerprint": settings.get("pretrained_model_name_or_path"),
        "conditional_frame_timestep": settings.get("conditional_frame_timestep"),
        "flow_shift": settings.get("flow_shift"),
        "step": settings.get("steps") if is_final else None,
        **{name: flags.get(name) for name in ("height", "width", "num_frames", "trigger_word")},
    }


def _settings_on_card(card: ModelCard) -> dict:
    """Key by key, since the card may have been edited."""
    number = r"-?\d+(?:\.\d+)?(?:e-?\d+)?"
    patterns = {
        "pretrained_model_name_or_path": r'"[0-9a-f]{32}"',
        "conditional_frame_timestep": number,
        "flow_shift": number,
        "steps": r"\d+",
    }
    found = {name: re.search(rf'(?m)^  "{name}": ({value})', card.text) for name, value in patterns.items()}
    return {name: json.loads(match[1]) for name, match in found.items() if match}


def unmarked_outputs(run: dict | None, entries: set[str]) -> set[str]:
    """Those of a run folder's entries that the run made without marking them. `run` is its run.json.

    b888e7b kept no marks, and up to 8cb0f3b neither did a trainer that ran without the package.
    """
    made = set()
    if any(re.fullmatch(r"checkpoint-\d+", name) for name in entries):
        made.update(WEIGHTS_AND_METRICS)
    if run is None:
        return made & entries
    made.update(["run.json", "metrics.jsonl"])
    has_marks = run["script"] and ".made-by-cosmos25" in entries
    if run["versions"] and not has_marks:
        made.update(["report.html", "training_info.json", "caption_features.safetensors", "best.json"])
        flags = run["flags"]
        if flags.get("use_ema"):
            made.add("ema")
        if flags.get("profile"):
            made.add("trace.json")
        if flags.get("validation_prompt") or flags.get("validation_file"):
            made.add("validation")
    return made & entries


def episode_id_from_source(source: str) -> str:
    """Up to 8cb0f3b an index had no `episode` column, and only a row's source named its episode."""
    episode = re.search(r"episode_\d{6}(?!\d)", source)
    return episode[0] if episode else source


def applied_corrections(corrections: Mapping[str, str], captions: Iterable[str], trigger_word: str) -> list[str]:
    """Before 8cb0f3b a manifest did not list the keys of its `corrections`, but the index's captions show them."""
    applied = {caption.removeprefix(trigger_word).strip() for caption in captions}
    return [key for key, caption in corrections.items() if caption in applied]
