"""Push weights to the Hub, or convert them to or from NVIDIA's and ComfyUI's formats. A result is read back.

    python export.py --weights my_lora --format merged --output_dir my_model
    python export.py --weights my_lora/checkpoint-500 --push_to_hub --hub_model_id me/my_lora

merged     transformer/ for Diffusers, with any adapter folded in
nvidia     model.pt for NVIDIA's own code, with any adapter folded in
comfyui    a LoRA under ComfyUI's names, with its alphas
diffusers  what the trainers start from: a LoRA for --init_lora, or a whole pipeline

docs/generate-and-export.md has the details.
"""

import argparse
import logging
from pathlib import Path

import cosmos25

if __name__ == "__main__":
    cosmos25.start_script()  # before the libraries, since it names those that are too old

from tempfile import TemporaryDirectory

import torch

from cosmos25.cli.log import start_log
from cosmos25.cli.parser import Parser
from cosmos25.convert.export import FORMATS, export
from cosmos25.convert.flags import add_weights_flags, weights_from_flags
from cosmos25.convert.weights import Weights
from cosmos25.errors import InputError
from cosmos25.publishing.push import choose_destination, push_model, saved_step_to_push

logger = logging.getLogger("cosmos25")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add_weights_flags(parser, required=True)
    add = parser.add_argument_group("output").add_argument
    add("--format", choices=FORMATS, help="Choose one of the formats above. A push needs none.")
    add("--dtype", choices=DTYPES, help="By default tensors keep their type, and a merge is fp32, which loses nothing.")
    add("--output_dir", type=Path, help="Write into this folder. Nothing in it is overwritten.")

    add = parser.add_argument_group("the Hub").add_argument
    add("--push_to_hub", action="store_true", help="Upload the weights with their card. Run `hf auth login` first.")
    add("--hub_model_id", help="Push to this repository. The default is the run's own, or its folder's name.")
    add("--hub_public", action="store_true", help="Without this, the repository must be new or private.")
    return parser.parse(argv)


def check_flags(args: argparse.Namespace) -> None:
    if not args.push_to_hub and not (args.format and args.output_dir):
        raise InputError("pass --format and --output_dir to convert the weights, or --push_to_hub to publish them")
    if (args.hub_model_id or args.hub_public) and not args.push_to_hub:
        raise InputError("--hub_model_id and --hub_public need --push_to_hub")
    converts = args.output_dir or args.dtype or args.lora_scale or args.lora_alpha or len(args.weights) > 1
    if converts and not args.format:
        raise InputError("without --format, one of --weights is pushed as it is saved: add --format to convert it")


def main(args: argparse.Namespace) -> None:
    start_log()
    check_flags(args)
    weights = weights_from_flags(args)
    if not args.push_to_hub:
        convert(weights, args, args.output_dir)
        return

    saved = saved_step_to_push(weights)
    destination = choose_destination(saved, args.hub_model_id, args.hub_public, args.output_dir)
    if not args.format:
        push_model(saved, destination)
        return
    with TemporaryDirectory(prefix=".export-", dir=None if args.output_dir else Path.cwd()) as scratch:
        folder = args.output_dir or Path(scratch)
        written = convert(weights, args, folder)
        push_model(saved.exported_to(folder), destination, exported=[path.name for path in written])


def convert(weights: Weights, args: argparse.Namespace, folder: Path) -> list[Path]:
    written = export(weights, args.format, folder, DTYPES.get(args.dtype))
    logger.info(f"Saved {', '.join(map(str, written))}")
    return written


if __name__ == "__main__":
    main(parse_args())
