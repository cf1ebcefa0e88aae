"""Refuse a launcher's config that would not take effect."""

import argparse
import importlib.util
import os

from accelerate import Accelerator

from cosmos25.errors import fail

# The one FSDP layout that shard_model builds, under the names that the launcher exports.
FSDP_SETTINGS = {
    "FSDP_VERSION": "2",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
    "FSDP_OFFLOAD_PARAMS": "false",
    "FSDP_ACTIVATION_CHECKPOINTING": "false",
    "FSDP_AUTO_WRAP_POLICY": "transformer_based_wrap",
    "FSDP_TRANSFORMER_CLS_TO_WRAP": "cosmostransformerblock",
}


def check_launch(args: argparse.Namespace, accelerator: Accelerator) -> None:
    for engine in ("DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        if os.getenv(f"ACCELERATE_USE_{engine}", "").lower() == "true":
            fail(f"the trainers cannot apply {engine.lower()}: launch with a file from accelerate_configs/")
    if os.getenv("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        fail("take dynamo out of the launcher's config, and pass --compile on instead")
    if accelerator.gradient_accumulation_steps != 1:
        fail("take accumulation out of the launcher's config, and pass --gradient_accumulation_steps to the trainer")
    # Asked for several CPU processes, the launcher exports these two and then starts one.
    if accelerator.num_processes == 1 and {"MASTER_ADDR", "KMP_BLOCKTIME"} <= os.environ.keys():
        fail("MULTI_CPU starts one process: launch accelerate_configs/ddp.yaml with ACCELERATE_USE_CPU=true instead")
    if accelerator.num_processes % args.context_parallel_size:
        fail(
            f"--context_parallel_size {args.context_parallel_size} does not divide the number of processes,"
            f" {accelerator.num_processes}: launch a multiple of it"
        )
    if args.fsdp:
        check_fsdp(args, accelerator.num_processes)


def check_fsdp(args: argparse.Namespace, num_processes: int) -> None:
    if num_processes == 1:
        fail("FSDP2 needs at least two processes: use accelerate_configs/single_gpu.yaml for one")
    for name, supported in FSDP_SETTINGS.items():
        if (asked := os.getenv(name, supported)).lower() != supported:
            fail(f"{name.lower()} is {asked}, and only {supported} can be applied: see accelerate_configs/fsdp2.yaml")
    for flag in ("use_paged_adam", "float8_base"):
        if getattr(args, flag, False):
            fail(f"--{flag} does not work under FSDP2, which saves that memory by sharding: drop the flag")
    if args.use_8bit_adam and not importlib.util.find_spec("torchao"):
        fail("--use_8bit_adam under FSDP2 needs torchao: run `pip install torchao`")
