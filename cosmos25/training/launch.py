"""Make the accelerator, and refuse a launcher's config that would not take effect."""

import importlib.util
import logging
import os
from datetime import timedelta

import datasets
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import parse_flag_from_env

from cosmos25.cli import device as devices
from cosmos25.cli.log import start_log
from cosmos25.errors import InputError
from cosmos25.training.flags import Args
from cosmos25.training.run import Run

logger = logging.getLogger(__name__)

# The one FSDP layout that shard_model builds, under the names that the launcher exports.
FSDP_SETTINGS = {
    "FSDP_VERSION": "2",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
    "FSDP_OFFLOAD_PARAMS": "false",
    "FSDP_ACTIVATION_CHECKPOINTING": "false",
    "FSDP_AUTO_WRAP_POLICY": "transformer_based_wrap",
    "FSDP_TRANSFORMER_CLS_TO_WRAP": "cosmostransformerblock",
}


def make_accelerator(args: Args) -> Accelerator:
    """Join the launched processes, set up the log, and resolve the flags that follow from the launch."""
    datasets.disable_progress_bars()
    is_on_gpu = torch.cuda.is_available() and not parse_flag_from_env("ACCELERATE_USE_CPU")
    device = torch.device("cuda", int(os.getenv("LOCAL_RANK", "0"))) if is_on_gpu else torch.device("cpu")
    asked = args.mixed_precision
    launcher_precision = os.getenv("ACCELERATE_MIXED_PRECISION", "no")
    if not asked and launcher_precision != "no":  # The launcher also exports "no" when it was told nothing.
        asked = launcher_precision
    if args.dry_run and not is_on_gpu:  # It then counts for a GPU elsewhere.
        asked = asked or "bf16"
    args.mixed_precision = devices.choose_precision(device, asked)

    accelerator = Accelerator(
        mixed_precision=args.mixed_precision,
        kwargs_handlers=[
            InitProcessGroupKwargs(timeout=timedelta(hours=2)),  # Processes wait while one saves or uploads.
            DistributedDataParallelKwargs(gradient_as_bucket_view=True),
        ],
    )
    if int(os.getenv("WORLD_SIZE", "1")) != accelerator.num_processes:
        raise InputError("the launched processes are not connected. Without GPUs, set ACCELERATE_USE_CPU=true")
    start_log(accelerator.is_main_process)

    args.fsdp = parse_flag_from_env("ACCELERATE_USE_FSDP")
    args.data_parallel_size = max(1, accelerator.num_processes // args.context_parallel_size)
    args.global_batch_size = args.train_batch_size * args.gradient_accumulation_steps * args.data_parallel_size
    return accelerator


def check_launch(run: Run) -> None:
    args = run.args
    accelerator = run.accelerator
    if args.dry_run and accelerator.num_processes == 1:  # It may be planning a launch on another machine.
        if accelerator.device.type == "cpu" and devices.is_real_model(args.pretrained_model_name_or_path):
            logger.warning(f"The real run needs a GPU, and there is none here: {devices.why_no_gpu()}")
        return
    devices.check_device(accelerator.device, args.pretrained_model_name_or_path)
    logger.info(devices.describe_device(accelerator.device, args.mixed_precision))
    for engine in ("DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        if parse_flag_from_env(f"ACCELERATE_USE_{engine}"):
            raise InputError(f"the trainers cannot apply {engine.lower()}: launch with a file from accelerate_configs/")
    if os.getenv("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        raise InputError("take dynamo out of the launcher's config, and pass --compile on instead")
    if accelerator.gradient_accumulation_steps != 1:
        raise InputError(
            "take accumulation out of the launcher's config, and pass --gradient_accumulation_steps to the trainer"
        )
    # Asked for several CPU processes, the launcher exports these two and then starts one.
    if accelerator.num_processes == 1 and {"MASTER_ADDR", "KMP_BLOCKTIME"} <= os.environ.keys():
        raise InputError(
            "MULTI_CPU starts one process: launch accelerate_configs/ddp.yaml with ACCELERATE_USE_CPU=true instead"
        )
    if accelerator.num_processes % args.context_parallel_size:
        raise InputError(
            f"--context_parallel_size {args.context_parallel_size} does not divide the number of processes,"
            f" {accelerator.num_processes}: launch a multiple of it"
        )
    if args.fsdp:
        check_fsdp(args, accelerator.num_processes)


def check_fsdp(args: Args, num_processes: int) -> None:
    if num_processes == 1:
        raise InputError("FSDP2 needs at least two processes: use accelerate_configs/single_gpu.yaml for one")
    for name, supported in FSDP_SETTINGS.items():
        if (asked := os.getenv(name, supported)).lower() != supported:
            raise InputError(
                f"{name.lower()} is {asked}, and only {supported} can be applied: see accelerate_configs/fsdp2.yaml"
            )
    for flag in ("use_paged_adam", "float8_base"):
        if getattr(args, flag, False):
            raise InputError(f"--{flag} does not work under FSDP2, which saves that memory by sharding: drop the flag")
    if args.use_8bit_adam and not importlib.util.find_spec("torchao"):
        raise InputError("--use_8bit_adam under FSDP2 needs torchao: run `pip install torchao`")
