"""--dry_run: count a GPU run's memory and FLOPs from the model's config alone."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from diffusers import CosmosTransformer3DModel

from cosmos25 import tuned
from cosmos25.convert.weights import empty_transformer
from cosmos25.errors import fail
from cosmos25.model.clip_shape import SHAPE_COLUMNS, check_clip_shape
from cosmos25.model.files import locate_model
from cosmos25.model.released_configs import SIZES, released_config
from cosmos25.training.tuning import describe_workload


def print_cost(args: argparse.Namespace, make_trainable: Callable[[Any, argparse.Namespace], None]) -> None:
    shape = {flag: getattr(args, flag) for flag in SHAPE_COLUMNS}
    if None in shape.values():
        fail("--dry_run counts for one shape: add --height, --width and --num_frames")
    check_clip_shape(**shape)
    name = args.pretrained_model_name_or_path
    if (size := name.removeprefix("nvidia/Cosmos-Predict2.5-")) != name and size in SIZES:
        config = released_config(size)
    else:
        config = CosmosTransformer3DModel.load_config(locate_model(name, args.revision, parts=()) / "transformer")
    transformer = empty_transformer(config)
    is_bf16_base = "rank" in args and args.mixed_precision != "no"
    torch.nn.Module.to(transformer, torch.bfloat16 if is_bf16_base else torch.float32)
    transformer.register_to_config(use_crossattn_projection=False)
    make_trainable(transformer, args)
    if getattr(args, "float8_base", False):
        tuned.store_base_in_float8(transformer)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(tuned.describe_cost(transformer, **describe_workload(tuple(shape.values()), args, device)))
