"""Convert fine-tuned weights, to or from NVIDIA's and ComfyUI's formats. Each result is read back and compared.

    python export.py --weights my_lora --format merged --output_dir my_model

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

import torch

from cosmos25.cli.parser import Parser
from cosmos25.convert.export import FORMATS, export
from cosmos25.convert.flags import add_weights_flags, weights_from_flags

logger = logging.getLogger("cosmos25")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add_weights_flags(parser, required=True)
    add = parser.add_argument_group("output").add_argument
    add("--format", choices=FORMATS, required=True, help="Choose one of the formats above.")
    add("--dtype", choices=DTYPES, help="By default tensors keep their type, and a merge is fp32, which loses nothing.")
    add("--output_dir", type=Path, required=True, help="Write into this folder. Nothing in it is overwritten.")
    return parser.parse(argv)


def main(args: argparse.Namespace) -> None:
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    weights = weights_from_flags(args)
    written = export(weights, args.format, args.output_dir, DTYPES.get(args.dtype))
    logger.info(f"Saved {', '.join(map(str, written))}")


if __name__ == "__main__":
    main(parse_args())
