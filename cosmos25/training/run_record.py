"""What makes a run this run: run.json, and the check that a resumed run is the same one."""

import argparse
import importlib.metadata
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cosmos25.data.flags import RAW_DATA_DEFAULTS
from cosmos25.errors import fail
from cosmos25.model_files import fingerprint
from cosmos25.training.schedules import check_schedule
from cosmos25.training.starting_adapter import adapter_fingerprint

logger = logging.getLogger(__name__)
LIBRARIES = ["cosmos25", "torch", "diffusers", "accelerate", "transformers", "peft", "datasets", "numpy"]
LIBRARIES += ["safetensors", "huggingface_hub", "bitsandbytes", "torchao", "av", "wandb", "tensorboard"]
# Flags that may change when a run resumes. Every other flag counts, also one that is added to a copied trainer.
FREE_FLAGS = {
    "counted through the weights, the data and the schedule": """revision height width num_frames
        eval_fraction max_train_samples stopping_strategy num_train_epochs max_train_steps settings""",
    "counted through the cache's index": " ".join(RAW_DATA_DEFAULTS),
    "counted through the global batch": "train_batch_size gradient_accumulation_steps data_parallel_size",
    "the same numbers by other means": """context_parallel_size fsdp forward compile gradient_checkpointing
        gpu_memory_gib use_paged_adam ema_on_host""",
    "watching": """dry_run profile report_to max_nonfinite_steps eval_steps max_eval_samples early_stopping_patience
        validation_prompt validation_file validation_steps num_inference_steps guidance_scale safety_checker""",
    "saving": """output_dir checkpointing_steps checkpointing_minutes checkpoints_total_limit resume_from_checkpoint
        push_to_hub hub_model_id hub_public hub_push_checkpoints""",
}


def record_run(
    folder: Path,
    checkpoint: dict[str, Any],
    model_dir: Path,
    caches: Sequence[Any],
    args: argparse.Namespace,
    make_schedule: Callable[..., Any],
) -> None:
    """Complete `args.settings`, refuse to go on from another run, and write run.json into `folder`."""
    args.settings |= run_settings(model_dir, caches, args, make_schedule)
    check_same_run(checkpoint, args)
    write_record(folder, args)
    logger.info(f"A global batch of {args.global_batch_size}, with --mixed_precision {args.mixed_precision}")


def run_settings(
    model_dir: Path, caches: Sequence[Any], args: argparse.Namespace, make_schedule: Callable[..., Any]
) -> dict[str, Any]:
    """All that decides the run's weights. It holds no path, so it can go on the model card."""
    free = " ".join(FREE_FLAGS.values()).split()
    settings = {name: value for name, value in vars(args).items() if name not in free}
    last = args.max_train_steps
    check_schedule(args, last, make_schedule)  # now that the run's length is known
    if last and make_schedule(args, last)(last) != make_schedule(args, 2 * last + 1)(last):
        settings["max_train_steps"] = last  # the schedule ends with the run, so the run cannot be lengthened
    if settings.get("init_lora"):
        settings["init_lora"] = adapter_fingerprint(args)
    settings["pretrained_model_name_or_path"] = fingerprint(model_dir, "transformer")
    settings["dataset_name"] = [f"{len(cache.rows)} clips of {cache.manifest['index']['train']}" for cache in caches]
    return json.loads(json.dumps(settings, default=str))


def check_same_run(checkpoint: dict[str, Any], args: argparse.Namespace) -> None:
    """Compare `args.settings` with the checkpoint's, and with those of the run in the output folder."""
    earlier, record = [checkpoint.get("settings", {})], args.output_dir / "run.json"
    if record.exists() and b'"loss"' in read_if_there(args.output_dir / "metrics.jsonl"):  # else it never took a step
        try:
            earlier.append(json.loads(record.read_bytes())["settings"])
        except (ValueError, KeyError, TypeError) as error:
            fail(f"{record} is damaged ({error!r}): delete it, and it will be written again")
    for was in earlier:
        now = {"max_train_steps": args.max_train_steps} | args.settings
        if changes := [f"{key} was {was[key]}, is {now[key]}" for key in was if was[key] != now.get(key, was[key])]:
            fail(f"this is another run: {'; '.join(changes)}. Restore that, or start in a new --output_dir")


def read_if_there(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def write_record(folder: Path, args: argparse.Namespace) -> None:
    """No flag takes a token, so none can end up here."""
    flags = {name: value for name, value in vars(args).items() if name != "settings"}
    versions = {name: each.version for name in LIBRARIES for each in importlib.metadata.distributions(name=name)}
    record = {"flags": flags, "settings": args.settings, "versions": versions}
    (folder / "run.json").write_text(json.dumps(record, indent=2, default=str))
