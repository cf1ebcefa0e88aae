"""The settings that make a run this run, and the check that a resumed run still has them."""

import importlib.metadata
import json
import uuid
from collections.abc import Mapping, Sequence

from cosmos25.data.cache.manifest import Manifest
from cosmos25.data.cache.reader import Cache
from cosmos25.errors import InputError
from cosmos25.ranks import on_main
from cosmos25.records.run_info import Change, RunInfo, Settings
from cosmos25.training.adapters import starting_adapter_fingerprint
from cosmos25.training.base_model import BaseModel
from cosmos25.training.checkpoints.output_dir import absolute_if_local, has_taken_a_step
from cosmos25.training.checkpoints.weights_info import describe_weights
from cosmos25.training.data.selection import held_out_by
from cosmos25.training.data.sources import keeps_own_cache
from cosmos25.training.data.training_data import TrainingData
from cosmos25.training.flags import CONFIRM, FIXED, FREE, NEW_BEST, Args, OnResume
from cosmos25.training.run import Run
from cosmos25.training.schedules import depends_on_length

LIBRARIES = """cosmos25 torch diffusers accelerate transformers peft datasets numpy safetensors huggingface_hub
    bitsandbytes torchao av wandb tensorboard"""
# Settings that are worked out, and that no flag declares.
DERIVED_RULES = {
    "fsdp": FREE,
    "data_parallel_size": FREE,
    "global_batch_size": CONFIRM,
    "max_train_steps": CONFIRM,  # a setting only under a schedule that ends with the run
    "dataset_name": CONFIRM,
    "clips": CONFIRM,
    "held_out_clips": CONFIRM,
    "held_out_files": CONFIRM,
    "columns": NEW_BEST,
    "trained": FIXED,
    "actions": FIXED,
    "outcomes": FIXED,
}
BY_HASH = ("pretrained_model_name_or_path", "init_lora")  # and not by the name that was typed
START_ANEW = "start a new --output_dir from these weights: --init_lora takes an adapter, export.py a whole model"


def describe_run(run: Run, base: BaseModel, data: TrainingData) -> None:
    """Fill in `run.info` and `run.training_info`. Refuses to resume a run whose settings were others."""
    run.info = on_main(make_run_info, run, base, data.caches)
    run.training_info = describe_weights(run, base, data)


def make_run_info(run: Run, base: BaseModel, caches: Sequence[Cache]) -> RunInfo:
    args = run.args
    if run.first_step > args.max_train_steps:
        raise InputError(f"the checkpoint is past the run's end, step {args.max_train_steps}: raise --max_train_steps")
    settings = settings_from_flags(run) | settings_from_data(run, caches)
    settings["pretrained_model_name_or_path"] = base.fingerprint
    if run.kind == "lora":
        settings["init_lora"] = starting_adapter_fingerprint(run)
    if depends_on_length(args):
        settings["max_train_steps"] = args.max_train_steps
    changes = check_changes(run, {"max_train_steps": args.max_train_steps} | settings)

    flags = dict(vars(args))
    flags["pretrained_model_name_or_path"] = absolute_if_local(args.pretrained_model_name_or_path)
    branched_from = None
    if run.checkpoint and run.checkpoint.resolve().parent != args.output_dir.resolve():
        branched_from = str(run.checkpoint.resolve())
    earlier = run.previous if run.is_resuming else None
    return RunInfo(
        flags=as_json(flags),
        settings=as_json(settings),
        added_flags=as_json(added_flags(args)),
        changes=changes,
        branched_from=branched_from,
        versions=library_versions(),
        dataset_commits={cache.name: cache.commit for cache in caches if cache.commit},
        keeps_own_cache=keeps_own_cache(run),
        script=run.script_name,
        defaults_version=run.defaults_version,
        run_id=(earlier and earlier.run_id) or uuid.uuid4().hex,
        replaces_run=run.replaces_run or (earlier.replaces_run if earlier else None),
    )


def resume_rule(args: Args, setting: str) -> OnResume:
    return DERIVED_RULES.get(setting) or args.resume_rules.get(setting, NEW_BEST)


def added_flags(args: Args) -> dict[str, object]:
    """Those that an edit added without a rule."""
    declared = args.resume_rules.keys() | DERIVED_RULES.keys()
    return {name: value for name, value in vars(args).items() if name not in declared}


def settings_from_flags(run: Run) -> dict[str, object]:
    args = run.args
    names = [name for name, rule in args.resume_rules.items() if rule != FREE and name not in BY_HASH]
    settings = {name: getattr(args, name) for name in names}
    return settings | {"trained": run.weights_name, "global_batch_size": args.global_batch_size}


def settings_from_data(run: Run, caches: Sequence[Cache]) -> dict[str, object]:
    manifest = caches[0].manifest
    actions = manifest.actions
    return {
        "clips": [len(cache.rows) for cache in caches],
        "dataset_name": [cache.manifest.index["train"] for cache in caches],  # An index is named by its content.
        "held_out_clips": [len(cache.held_out or ()) for cache in caches],
        "held_out_files": [held_out_file(cache) for cache in caches],
        "columns": [describe_columns(cache.manifest) for cache in caches],
        "held_out_by": held_out_by(run),
        "actions": {"size": actions.size, "frame_skip": actions.frame_skip} if actions else None,
        "outcomes": [kind for kind in manifest.robot_columns if kind != "actions"],
    }


def held_out_file(cache: Cache) -> str | None:
    """The index of the dataset's own held-out split, if the run uses one."""
    return cache.manifest.index[cache.held_out_split] if cache.held_out and cache.held_out_split != "train" else None


def describe_columns(manifest: Manifest) -> dict[str, object]:
    """What the numbers and the pictures in a cache mean. Its index stays the same when only their names change."""
    names: dict[str, object] = {kind: columns.names for kind, columns in manifest.robot_columns.items()}
    return names | {"cameras": [camera.name for camera in manifest.cameras], "extras": manifest.extra_names or {}}


def check_changes_early(run: Run, index_files: list[str | None]) -> None:
    """As much of the comparison as can be made before anything is encoded, and before the defaults are resolved."""
    known = settings_from_flags(run) | {"max_train_steps": run.args.max_train_steps}
    if index_files and None not in index_files:
        known["dataset_name"] = index_files
    check_changes(run, {name: value for name, value in known.items() if value is not None})


def check_changes(run: Run, settings: Mapping[str, object]) -> list[Change]:
    """Compare with the checkpoint, or with the run in the output folder. Returns all the run's changes so far."""
    args = run.args
    previous = run.previous if has_taken_a_step(args.output_dir) else None
    before: Settings = dict(previous.added_flags) if previous else {}
    if recorded := run.checkpoint_info or previous:
        before |= recorded.settings | recorded.added_flags
    now = as_json({**settings, **added_flags(args)})
    changed = [name for name in before if name in now and before[name] != now[name]]
    changes = [Change(run.first_step, name, before[name], now[name]) for name in changed]

    # A change that was allowed once needs no flag again when the run is preempted before its next checkpoint.
    allowed = previous.changes if previous else []
    new = [change for change in changes if change not in allowed]
    described = "; ".join(f"{change.setting} was {change.was}, is {change.now}" for change in new)
    if fixed := [name for name in changed if resume_rule(args, name) == FIXED]:
        raise InputError(
            f"this is another run: {described}. A checkpoint fits no other {fixed[0]}: restore it, or {START_ANEW}"
        )
    if new and not args.resume_with_changes:
        raise InputError(
            f"this is another run: {described}. Restore that, resume with --resume_with_changes, or {START_ANEW}"
        )
    earlier = run.checkpoint_info.changes if run.checkpoint_info else []
    return earlier + changes


def library_versions() -> dict[str, str]:
    versions: dict[str, str] = {}
    for name in LIBRARIES.split():
        for distribution in importlib.metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def as_json(values: Mapping[str, object]) -> Settings:
    return json.loads(json.dumps(values, default=str))
