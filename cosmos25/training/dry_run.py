"""What a run would cost: memory, FLOPs, hours, downloads and disk, all counted on a model without weights."""

import logging
from collections.abc import Sequence

import torch
from diffusers import CosmosTransformer3DModel

from cosmos25 import tuned
from cosmos25.data.cache.reader import Cache
from cosmos25.data.cache.summary import advice_on_waste, summarize
from cosmos25.errors import InputError
from cosmos25.model.files import download_bytes
from cosmos25.ranks import on_main
from cosmos25.storage.outputs import free_bytes, size_text
from cosmos25.training.base_model import locate_configs
from cosmos25.training.checkpoints.disk_space import DiskNeed
from cosmos25.training.data.sources import DatasetSource, samples_seen
from cosmos25.training.data.training_data import check_files, check_fingerprints
from cosmos25.training.flags import Args
from cosmos25.training.placement import describe_workload
from cosmos25.training.run import Run

logger = logging.getLogger(__name__)


def print_cost(
    run: Run, transformer: CosmosTransformer3DModel, sources: Sequence[DatasetSource], caches: Sequence[Cache]
) -> None:
    """For each GPU of the launch, as if every clip had the largest shape. Files that are here are checked first."""
    args = run.args
    local_caches = [cache for source, cache in zip(sources, caches, strict=True) if source.is_local_cache]
    plans = [source.plan for source in sources if source.plan]
    if local_caches or not plans:  # A plan says itself if the model cannot be had.
        check_local_caches(args, local_caches)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    workload = describe_workload(run, caches, device)
    parts = model_parts(args, caches, encodes_data=bool(plans))
    download = download_bytes(args.pretrained_model_name_or_path, args.revision, parts)

    lines = [summarize(plan).text for plan in plans]
    lines += [advice_on_waste(plan, samples_seen(args)) or "" for plan in plans]
    lines.append(tuned.describe_cost(transformer, **workload))
    lines.append(f"Download, counted: {size_text(download)} of model weights.")
    if args.max_train_steps:
        pass_flops = tuned.step_flops(
            transformer, shape=workload["shape"], batch_size=args.train_batch_size, mode=workload["mode"]
        )
        step_flops = pass_flops * args.gradient_accumulation_steps / args.context_parallel_size
        need = DiskNeed.count(run, transformer, keeps_best=any(cache.held_out for cache in caches))
        lines.append(describe_disk(run, need, sum(plan.new_bytes() for plan in plans)))
        lines.append(tuned.describe_hours(step_flops, args.max_train_steps, bf16=workload["bf16"]))
    if not sources:
        lines.append("No data was checked, since there is no --dataset_name.")
    on_main(print, "\n".join(filter(None, lines)))


def check_local_caches(args: Args, caches: Sequence[Cache]) -> None:
    check_files(caches)
    try:
        model_dir = locate_configs(args)
    except InputError as error:  # A dry run is often made on a laptop that is not logged in.
        logger.warning(f"On this machine the real run would stop with this error: {error}")
    else:
        check_fingerprints(caches, model_dir)


def model_parts(args: Args, caches: Sequence[Cache], encodes_data: bool) -> list[str]:
    if encodes_data or args.validation_prompt or args.validation_file:
        return ["transformer", "vae", "text_encoder", "tokenizer"]
    if args.validation_episodes or args.num_validation_videos or any(cache.manifest.actions for cache in caches):
        return ["transformer", "vae"]
    return ["transformer"]


def describe_disk(run: Run, need: DiskNeed, cache_bytes: int) -> str:
    limit = run.args.checkpoints_total_limit
    total = cache_bytes + need.total(limit)
    free = free_bytes(run.args.output_dir)
    line = (
        f"Disk, counted: up to {size_text(total)}, with {size_text(free)} free. That is {size_text(cache_bytes)} of new"
        f" cache, {need.new_checkpoints(limit)} checkpoints of {size_text(need.checkpoint)} and"
        f" {size_text(need.weights)} of final weights."
    )
    if total > free:
        line += f" On this disk the run would be refused: {need.advice(free - cache_bytes)}."
    return line
