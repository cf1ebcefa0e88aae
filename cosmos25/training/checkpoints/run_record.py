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
from cosmos25.model.files import fingerprint
from cosmos25.training.checkpoints.integrity import set_aside_later
from cosmos25.training.checkpoints.starting_adapter import adapter_fingerprint
from cosmos25.training.schedules import check_schedule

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
    if getattr(args, "init_lora", None):  # a checkpoint holds all of the adapter, so the original may be gone by now
        is_same = args.init_lora == flags_before_resuming(args).get("init_lora")
        known = checkpoint.get("settings", {}).get("init_lora")
        args.settings["init_lora"] = known if is_same and known else adapter_fingerprint(args)
    check_same_run(checkpoint, args)
    set_aside_later(args.output_dir, checkpoint["step"])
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
    settings["pretrained_model_name_or_path"] = fingerprint(model_dir, "transformer")
    settings["dataset_name"] = [f"{len(cache.rows)} clips of {cache.manifest['index']['train']}" for cache in caches]
    settings["held_out_clips"] = [len(cache.held_out or ()) for cache in caches]
    return json.loads(json.dumps(settings, default=str))


def check_same_run(checkpoint: dict[str, Any], args: argparse.Namespace) -> None:
    """Compare `args.settings` with the checkpoint's, and with those of the run in the output folder."""
    earlier, record = [checkpoint.get("settings", {})], args.output_dir / "run.json"
    if record.exists() and b'"loss"' in read_if_there(args.output_dir / "metrics.jsonl"):  # else it never took a step
        earlier.append(read_record(record, "settings"))
    for was in earlier:
        now = {"max_train_steps": args.max_train_steps} | args.settings
        if changes := [f"{key} was {was[key]}, is {now[key]}" for key in was if was[key] != now.get(key, was[key])]:
            fail(f"this is another run: {'; '.join(changes)}. Restore that, or start in a new --output_dir")


def flags_before_resuming(args: argparse.Namespace) -> dict[str, Any]:
    """Those that the run in the output folder was last started with; none for a new run."""
    record = args.output_dir / "run.json"
    return read_record(record, "flags") if args.resume_from_checkpoint and record.exists() else {}


def read_record(record: Path, part: str) -> dict[str, Any]:
    try:
        return dict(json.loads(record.read_bytes())[part])
    except (ValueError, KeyError, TypeError) as error:
        fail(f"{record} is damaged ({error!r}): delete it, and it will be written again")


def read_if_there(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def write_record(folder: Path, args: argparse.Namespace) -> None:
    """No flag takes a token, so none can end up here."""
    flags = {name: value for name, value in vars(args).items() if name != "settings"}
    if (
        args.pretrained_model_name_or_path != "miniature"
        and (base := Path(args.pretrained_model_name_or_path)).is_dir()
    ):
        flags["pretrained_model_name_or_path"] = base.absolute()  # export.py may be run from another folder
    versions = {name: each.version for name in LIBRARIES for each in importlib.metadata.distributions(name=name)}
    record = {"flags": flags, "settings": args.settings, "versions": versions}
    (folder / "run.json").write_text(json.dumps(record, indent=2, default=str))
