"""Every check that needs no weights, before anything large is downloaded or encoded. A dry run ends after it."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from diffusers import CosmosTransformer3DModel

from cosmos25 import tuned
from cosmos25.convert.weights import empty_transformer
from cosmos25.data.cache.reader import Cache
from cosmos25.data.flags import typed_buckets
from cosmos25.migrations import DEFAULTS_VERSION
from cosmos25.model.outcome_head import add_robot_modules
from cosmos25.publishing.repository import create_repository
from cosmos25.ranks import on_each_machine, on_main, sync_errors
from cosmos25.training import dry_run, publishing
from cosmos25.training.base_model import transformer_config
from cosmos25.training.checkpoints.disk_space import DiskNeed, check_disk_space
from cosmos25.training.checkpoints.settings import check_changes_early
from cosmos25.training.data.robot import blank_normalizers
from cosmos25.training.data.selection import select_clips
from cosmos25.training.data.sources import DatasetSource, as_one_blend, find_sources
from cosmos25.training.defaults import DEFAULT_STEPS, resolve_defaults, resolve_early_defaults, set_default
from cosmos25.training.launch import check_launch
from cosmos25.training.placement import check_projection_is_frozen, describe_workload, shard_count, uses_float8
from cosmos25.training.run import Run
from cosmos25.training.validator import check_validation_data, check_validation_flags, check_validation_steps

MakeTrainable = Callable[..., None]  # the trainer's `add_adapter` or `unfreeze`


@sync_errors()
def preflight(run: Run, make_trainable: MakeTrainable) -> list[DatasetSource]:
    """Returns where each dataset is. A dry run prints what the run would cost."""
    args = run.args
    resolve_early_defaults(run)
    check_launch(run)
    check_validation_flags(args)
    repository = on_main(publishing.check_push, run) if args.push_to_hub else None
    sources = [] if args.dry_run and not args.dataset_name else on_each_machine(find_sources, run)
    has_actions = any(args.action_column if source.is_raw else source.manifest(args).actions for source in sources)
    check_validation_steps(args, has_actions)

    model_name = args.pretrained_model_name_or_path
    is_model_here = model_name == "miniature" or Path(model_name).is_dir()
    is_all_here = is_model_here and all(source.is_local_cache for source in sources)
    has_raw_data = any(source.is_raw for source in sources)
    keeps_its_blend = run.checkpoint and not args.resume_with_changes
    if len(sources) > 1 and (not keeps_its_blend or (has_raw_data and run.defaults_version == DEFAULTS_VERSION)):
        sources = as_one_blend(args, sources)
    index_files = [source.train_index(args) for source in sources] if run.checkpoint and not is_all_here else []
    on_main(check_changes_early, run, index_files)

    if args.dry_run or not is_all_here:  # Otherwise the real model meets these checks within seconds.
        rehearse(with_own_flags(run), sources, make_trainable)
    if repository and not args.dry_run:  # now, so that a refusal costs no training
        on_main(create_repository, repository, args.hub_public)
        args.hub_model_id = repository.id
        run.replaces_run = repository.run_id
    return sources


def with_own_flags(run: Run) -> Run:
    """A run with its own copy of the flags, whose defaults may be resolved from a guess."""
    rehearsal = copy.copy(run)
    rehearsal.args = copy.copy(run.args)
    return rehearsal


def rehearse(run: Run, sources: Sequence[DatasetSource], make_trainable: MakeTrainable) -> None:
    """Set the run up with a model without weights, and with as much of the data as is known."""
    args = run.args
    caches: list[Cache] = []
    is_planning_too_slow = not args.dry_run and any(source.is_raw for source in sources)
    if sources and not is_planning_too_slow:
        with nullcontext() if args.dry_run else without_logging():  # The real run will say it all.
            sources = [source.with_plan(args) for source in sources]
            caches = select_clips(run, [source.preview() for source in sources])
            resolve_defaults(run, caches)
            if not any(cache.manifest.is_guessed for cache in caches):
                check_validation_data(run, caches)
    if not caches and not args.num_train_epochs:
        set_default(args, "max_train_steps", DEFAULT_STEPS)  # at least
    transformer = meta_model(run, make_trainable, caches)
    if args.dry_run:
        dry_run.print_cost(run, transformer, sources, caches)
    elif args.max_train_steps:
        on_main(check_disk_space, run, DiskNeed.count(run, transformer, any(cache.held_out for cache in caches)))

    # A dry run only reports that no plan fits, unless it is told the GPU's size.
    knows_the_gpu = args.gpu_memory_gib if args.dry_run else run.accelerator.device.type == "cuda"
    if knows_the_gpu and args.forward != "stock" and (caches or typed_buckets(args)):
        workload = describe_workload(run, caches, run.accelerator.device)
        tuned.choose_plan(transformer, shards=shard_count(args), **workload)


def meta_model(run: Run, make_trainable: MakeTrainable, caches: Sequence[Cache]) -> CosmosTransformer3DModel:
    """The transformer as the trainer would train it, on the meta device."""
    transformer = empty_transformer(transformer_config(run.args)).type(run.frozen_dtype)
    transformer.register_to_config(use_crossattn_projection=run.args.raw_text)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*meta parameter")  # --init_lora's weights have nowhere to go.
        make_trainable(transformer, run.args)
    if caches:
        add_robot_modules(transformer, **blank_normalizers(caches))
    if uses_float8(run):
        tuned.store_base_in_float8(transformer)
    check_projection_is_frozen(transformer)
    return transformer


@contextmanager
def without_logging() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
