"""What makes a run this run: run.json, and the check that a resumed run is the same one."""

import importlib.metadata
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from cosmos25.convert.locating import checkpoints_in
from cosmos25.errors import InputError
from cosmos25.model.files import fingerprint
from cosmos25.trainer_types import FLAG_NAMES, Cache, FixedFlags, FreeFlags, Record, Settings, names_in
from cosmos25.training.checkpoints.starting_weights import adapter_fingerprint
from cosmos25.training.schedules import Schedule, check_schedule

logger = logging.getLogger(__name__)
CHECKPOINT_FORMAT = 1
LIBRARIES = ["cosmos25", "torch", "diffusers", "accelerate", "transformers", "peft", "datasets", "numpy"]
LIBRARIES += ["safetensors", "huggingface_hub", "bitsandbytes", "torchao", "av", "wandb", "tensorboard"]
# These are recorded by what they stand for, such as a hash of the weights, and not as they were typed.
BY_CONTENT = {"pretrained_model_name_or_path", "init_lora", "dataset_name", "max_train_steps"}


def describe_run(
    saved: Record, model_dir: Path, caches: Sequence[Cache], settings: Settings, schedule_for: Callable[[int], Schedule]
) -> Record:
    """What belongs in run.json. Refuses to resume another run. `saved` is the checkpoint's own record."""
    defining = defining_flags(settings) | describe_data(caches, settings)
    defining["pretrained_model_name_or_path"] = fingerprint(model_dir, "transformer")
    last = settings.max_train_steps
    if saved["step"] > last:
        raise InputError(f"the checkpoint is past the run's end, step {last}: raise --max_train_steps")
    check_schedule(settings, last, schedule_for)  # now that the run's length is known
    if last and schedule_for(last)(last) != schedule_for(2 * last + 1)(last):
        defining["max_train_steps"] = last  # the schedule ends with the run, so lengthening it is a change
    if settings.is_lora:
        defining["init_lora"] = starting_adapter(saved, settings)
    changes = check_changes(saved, {"max_train_steps": last} | defining, settings)
    flags = {name: value for name, value in settings.flags.items() if name not in ("typed_words", "shadowed_flags")}
    if (base := Path(settings.pretrained_model_name_or_path)).is_dir() and str(base) != "miniature":
        flags["pretrained_model_name_or_path"] = base.absolute()  # export.py may be run from another folder
    versions = {name: each.version for name in LIBRARIES for each in importlib.metadata.distributions(name=name)}
    record: Record = {"flags": flags, "settings": defining, "added_flags": settings.added_flags, "changes": changes}
    source = resumed_folder(settings)
    if source and source.resolve().parent != settings.output_dir.resolve():
        record["branched_from"] = source.resolve()
    return as_json(record | {"versions": versions})


def defining_flags(settings: Settings) -> Record:
    """The package's own flags that decide the weights. They hold no path, so they can go on the model card."""
    counted = FLAG_NAMES - names_in(FreeFlags) - BY_CONTENT - set(settings.shadowed_flags)
    return {name: value for name, value in settings.flags.items() if name in counted}


def describe_data(caches: Sequence[Cache], settings: Settings) -> Record:
    actions = caches[0].manifest.get("actions")
    return {
        "clips": [len(cache.rows) for cache in caches],
        "dataset_name": [f"{len(cache.rows)} clips of {cache.manifest['index']['train']}" for cache in caches],
        "held_out_clips": [len(cache.held_out or ()) for cache in caches],
        "held_out_by": held_out_by(settings),
        "actions": actions and {key: actions[key] for key in ("size", "frame_skip")},
        "outcomes": [kind for kind in ("states", "rewards") if kind in caches[0].manifest],
    }


def held_out_by(settings: Settings) -> str:
    """Runs of release b888e7b held out single videos, and keep their split."""
    recorded = recorded_settings(settings)
    return recorded.get("held_out_by", "video" if recorded else "episode")


def starting_adapter(saved: Record, settings: Settings) -> str | None:
    """A checkpoint holds all of the adapter, so the original may be gone by now."""
    if not settings.init_lora:
        return None
    before, known = flags_before_resuming(settings).get("init_lora"), saved.get("settings", {}).get("init_lora")
    is_same = before and Path(before).absolute() == Path(settings.init_lora).absolute()
    return known if is_same and known else adapter_fingerprint(settings)


def check_same_flags(saved: Record, indexes: list[str | None], unsettled: list[str], settings: Settings) -> None:
    """As much of the comparison as can be made before anything is encoded. An index is named by its content."""
    flags = defining_flags(settings) | {"max_train_steps": settings.max_train_steps}
    now = {name: value for name, value in flags.items() if name not in unsettled}
    was = [described.rpartition(" ")[2] for described in saved.get("settings", {}).get("dataset_name", [])]
    if was and indexes and None not in indexes and was != indexes:
        now["dataset_name"] = indexes
    check_changes(saved, now, settings)


def check_changes(saved: Record, now: Record, settings: Settings) -> list[Record]:
    """Compare with the checkpoint and with the run in the output folder. Returns all the run's changes so far."""
    now = as_json(now | settings.added_flags)
    record = read_record(settings.output_dir) if has_taken_a_step(settings.output_dir) else {}
    was = everything_in(saved if saved["step"] else record) or everything_in(record)
    was = was and {"outcomes": []} | was  # Earlier releases had none.
    was = {name: value for name, value in everything_in(record).items() if name in record.get("added_flags", ())} | was
    changed = [name for name in was if was[name] != now.get(name, was[name])]
    changes = [{"step": saved["step"], "setting": name, "was": was[name], "now": now[name]} for name in changed]
    # A change that was allowed once needs no flag again when the run is preempted before its next checkpoint.
    new = [change for change in changes if change not in record.get("changes", [])]
    described = "; ".join(f"{each['setting']} was {each['was']}, is {each['now']}" for each in new)
    fixed = [name for name in changed if name in names_in(FixedFlags) or name in ("actions", "outcomes")]
    other_run = "start a new --output_dir from these weights: --init_lora takes an adapter, export.py a whole model"
    if fixed:
        raise InputError(
            f"this is another run: {described}. A checkpoint fits no other {fixed[0]}: restore it, or {other_run}"
        )
    if new and not settings.resume_with_changes:
        raise InputError(
            f"this is another run: {described}. Restore that, resume with --resume_with_changes, or {other_run}"
        )
    return saved.get("changes", []) + changes


def everything_in(record: Record) -> Record:
    return record.get("settings", {}) | record.get("added_flags", {})


def has_taken_a_step(output: Path) -> bool:
    metrics = output / "metrics.jsonl"
    return metrics.is_file() and b'"loss"' in metrics.read_bytes()


def read_checkpoint(checkpoint: Path | None) -> Record:
    """checkpoint.json, of a checkpoint that is known to be whole."""
    saved = json.loads((checkpoint / "checkpoint.json").read_bytes()) if checkpoint else {"step": 0}
    if saved.get("format_version", CHECKPOINT_FORMAT) != CHECKPOINT_FORMAT:
        raise InputError(f"{checkpoint} has format {saved['format_version']}, not {CHECKPOINT_FORMAT}: update cosmos25")
    return saved


def resumed_folder(settings: Settings) -> Path | None:
    """A checkpoint of the run that is resumed, for what all its checkpoints have in common."""
    wanted, output = settings.resume_from_checkpoint, settings.output_dir
    if not wanted:
        return None
    newest_first = [path for _, path in sorted(checkpoints_in(output).items(), reverse=True)]
    for folder in newest_first + branched_from(output) if wanted == "latest" else [output / wanted, Path(wanted)]:
        with suppress(OSError, ValueError, AttributeError):
            if read_checkpoint(folder).get("settings"):
                return folder
    return None


def branched_from(output: Path) -> list[Path]:
    """The other run's checkpoint that this folder's run was last resumed from, if any."""
    return [Path(source)] if (source := read_record(output).get("branched_from")) else []


def recorded_settings(settings: Settings) -> Record:
    return read_checkpoint(resumed_folder(settings)).get("settings", {})


def flags_before_resuming(settings: Settings) -> Record:
    """Those that the run in the output folder was last started with; none for a new run."""
    return read_record(settings.output_dir).get("flags", {}) if settings.resume_from_checkpoint else {}


def record_before_resuming(settings: Settings) -> Record:
    """run.json of the output folder or, for a new branch, of the checkpoint's run. Empty for a new run."""
    record = read_record(settings.output_dir) if settings.resume_from_checkpoint else {}
    checkpoint = resumed_folder(settings)
    return record or (read_record(checkpoint.resolve().parent) if checkpoint else {})


def read_record(output: Path) -> Record:
    """Empty if there is no run.json, or if it is not a run's."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((output / "run.json").read_bytes())
        if isinstance(record["flags"], dict) and isinstance(record["settings"], dict):
            return record
    return {}


def as_json(record: Record) -> Record:
    return json.loads(json.dumps(record, default=str))
