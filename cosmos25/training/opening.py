"""From the flags to the data and the settled flags. A dry run and a real one take this same path."""

import logging
import math
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from diffusers import CosmosTransformer3DModel

from cosmos25 import tuned
from cosmos25.convert.weights import empty_transformer
from cosmos25.errors import InputError
from cosmos25.evaluation.monitor import check_data
from cosmos25.model.clip_shape import FRAMES_PER_LATENT
from cosmos25.model.files import clean_frame_timestep, locate_model, read_json
from cosmos25.model.released_configs import SIZES, released_config, released_size
from cosmos25.ranks import on_all, on_each_machine, on_main
from cosmos25.trainer_types import Cache, Record, Settings
from cosmos25.training import actions, dry_run
from cosmos25.training.checkpoints.repository import check_login
from cosmos25.training.checkpoints.run_record import check_same_flags, read_checkpoint, recorded_settings
from cosmos25.training.clips.blends import check_blend
from cosmos25.training.clips.caches import Source, find_sources
from cosmos25.training.clips.selection import samples_in_epoch, select_clips
from cosmos25.training.trial_pass import check_projection_trains
from cosmos25.training.tuning import describe_workload, shard_count

logger = logging.getLogger(__name__)

NO_ROOM = "--context_frames {} leaves nothing to predict in clips of {} frames: lower it, or raise --num_frames"
TIMESTEP = "conditional_frame_timestep"
WITH_ACTIONS = {"conditional_frame_probs": [0.0, 1.0, 0.0], TIMESTEP: -1.0, "cfg_dropout": 0.0, "guidance_scale": 1.0}


def check_start(
    settings: Settings, checkpoint: Path | None, make_trainable: Callable[..., None], device: torch.device
) -> tuple[list[Source], CosmosTransformer3DModel | None]:
    """Check all that can be before anything large is encoded or downloaded, on a model without weights."""
    if settings.push_to_hub:
        on_main(check_login, settings)
    sources = on_each_machine(find_sources, settings) if settings.dataset_name or not settings.dry_run else []
    name = settings.pretrained_model_name_or_path
    is_all_here = all(source.is_local_cache for source in sources) and (name == "miniature" or Path(name).is_dir())
    indexes = [source.index_name() for source in sources] if checkpoint and not is_all_here else []
    unsettled = [name for name in (*WITH_ACTIONS, "max_train_steps", "high_sigma_prob") if not settings.was_typed(name)]
    on_main(check_same_flags, read_checkpoint(checkpoint), indexes, unsettled, settings)
    if len(sources) > 1 and (settings.resume_with_changes or not checkpoint):  # An earlier release allowed more.
        check_blend({source.name: source.manifest() for source in sources})
    if is_all_here and not settings.dry_run:
        return sources, None  # Nothing large is ahead, and the real model meets these checks within seconds.

    raw_text = bool(settings.flags.get("raw_text"))
    if sources and not sources[0].is_raw:
        raw_text = sources[0].manifest().get("text_features") == "raw"
    if settings.init_lora and checkpoint:  # The checkpoint holds all of the adapter, so the original may be gone.
        settings = settings.replace(init_lora=str(checkpoint))
    transformer = weightless_model(settings, make_trainable, raw_text)
    if any(source.is_raw for source in sources) and not settings.dry_run:
        check_fit(transformer, [], settings, device)
    return sources, transformer


def transformer_config(settings: Settings) -> Record:
    """A dry run needs no login for NVIDIA's models."""
    if settings.dry_run and (size := released_size(settings.pretrained_model_name_or_path)):
        return released_config(size)
    return read_json(locate_model(*settings.model, parts=()) / "transformer" / "config.json")


def weightless_model(
    settings: Settings, make_trainable: Callable[..., None], raw_text: bool
) -> CosmosTransformer3DModel:
    """The transformer as the trainer would train it, on the meta device."""
    transformer = empty_transformer(transformer_config(settings))
    if settings.is_lora and settings.mixed_precision != "no":
        transformer.bfloat16()
    transformer.register_to_config(use_crossattn_projection=raw_text)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*meta parameter")  # --init_lora's weights have nowhere to go
        make_trainable(transformer, settings.as_args())
    if settings.float8_base:
        tuned.store_base_in_float8(transformer)
    check_projection_trains(transformer, raw_text)
    return transformer


def check_fit(
    transformer: CosmosTransformer3DModel, caches: list[Cache], settings: Settings, device: torch.device
) -> None:
    """Refuse clips that no plan fits on the GPU. A dry run only reports that, unless it is told the GPU's size."""
    if settings.forward != "stock" and (settings.gpu_memory_gib if settings.dry_run else device.type == "cuda"):
        workload = describe_workload(caches, settings, device)
        tuned.choose_plan(transformer, shards=shard_count(settings), **workload)


def open_data(
    sources: list[Source],
    transformer: CosmosTransformer3DModel | None,
    settings: Settings,
    read_cache: Callable[[str, Path], Cache],
    device: torch.device,
) -> tuple[list[Cache], Settings]:
    """The caches' indexes, narrowed to the run's clips, and the settled flags. A dry run then prints its cost."""
    caches = [source.open_index(read_cache) for source in sources]
    if len(set(on_all(str, [cache.manifest.get("index") for cache in caches]))) > 1:
        raise InputError("the processes see different caches under one name: put the data on a disk that all share")
    if caches:
        select_clips(caches, settings)
        settings = settings.replace(**settled_flags(caches, settings))
        if not any("is_guessed" in cache.manifest for cache in caches):  # by a dry run, without the footage
            check_data(caches, settings)
    if transformer:
        actions.add_embedder(transformer, caches)
        if settings.dry_run:
            dry_run.print_cost(transformer, sources, caches, settings)
        check_fit(transformer, caches, settings, device)
    return caches, settings


def settled_flags(caches: list[Cache], settings: Settings) -> Record:
    """Values for the flags that were not typed and depend on the model, on the data or on the run that is resumed."""
    config = transformer_config(settings)
    settled: Record = {}
    if "actions" in caches[0].manifest:
        settled = {name: value for name, value in WITH_ACTIONS.items() if not settings.was_typed(name)}
        typed = ", ".join(f"--{name}" for name in [*WITH_ACTIONS, "context_frames"] if settings.was_typed(name))
        logger.info(
            "The data has actions, so the defaults are one clean frame, whose timestep is sigma, no caption dropout"
            " and no guidance" + (f". What you typed wins: {typed}" if typed else "")
        )
    if context := settings.context_frames:
        if context >= (shortest := min(min(cache.rows.unique("num_frames")) for cache in caches)):
            raise InputError(NO_ROOM.format(context, shortest))
        # The whole context is three times as likely as each shorter one, from which an episode may have to begin.
        odds = [0, *[1] * (context // FRAMES_PER_LATENT), 3, 0][: max(3, context // FRAMES_PER_LATENT + 2)]
        settled["conditional_frame_probs"] = [odd / sum(odds) for odd in odds]
    samples = samples_in_epoch(caches, settings)
    if settings.flags.get("max_train_steps") is None:
        settled["max_train_steps"] = math.ceil(settings.num_train_epochs * samples / settings.global_batch_size)
    if settings.checkpointing_epochs and not settings.was_typed("checkpointing_steps"):
        settled["checkpointing_steps"] = math.ceil(settings.checkpointing_epochs * samples / settings.global_batch_size)
        logger.info(f"A checkpoint is saved every {settled['checkpointing_steps']:,} steps")
    if settings.high_sigma_prob is None:
        settled["high_sigma_prob"] = 0.05 if config["num_attention_heads"] == SIZES["14B"][0] else 0.0

    if settings.was_typed(TIMESTEP):
        return settled
    if TIMESTEP in (recorded := recorded_settings(settings)):
        settled[TIMESTEP] = recorded[TIMESTEP]
    elif TIMESTEP not in settled and settings.conditional_frame_timestep == 0.0001:  # The name did not tell.
        settled[TIMESTEP], reason = clean_frame_timestep(*settings.model, config)
        if reason:
            logger.info(reason)
    return settled
