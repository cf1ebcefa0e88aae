"""The flags for reading and encoding raw data that preprocess.py and the trainers share."""

import argparse
from collections.abc import Callable

AddArgument = Callable[..., argparse.Action]


def add_reading_flags(add: AddArgument) -> None:
    add("--dataset_config_name", help="one of the configs in the dataset's card")
    add("--dataset_revision", help="the dataset's Hub revision")
    add("--split", default="train", help="the split to train on; validation and test are kept as such")
    add("--video_column", help="by default found by its name: file_name, video, path, ...")
    add("--caption_column", help="by default found by its name: caption, text, prompt, ...")
    add("--camera", nargs="+", default=[], help="LeRobot cameras, or all; by default the first that is no depth map")
    add("--default_caption", help="for videos whose caption is missing or empty")
    add("--trigger_word", help="put before every caption")


def add_encoding_flags(add: AddArgument) -> None:
    add("--raw_text", action="store_true", help="store text before the projection, to train it too (100x the disk)")
    add("--vae_tiling", action="store_true", help="encode in tiles, for small cards")
    add("--vae_dtype", choices=["fp32", "bf16"], default="fp32", help="the precision that the VAE computes in")


def defaults_of(add_flags: Callable[[AddArgument], None]) -> dict[str, object]:
    parser = argparse.ArgumentParser()
    add_flags(parser.add_argument)
    return vars(parser.parse_args([]))


READING_DEFAULTS = defaults_of(add_reading_flags)
RAW_DATA_DEFAULTS = READING_DEFAULTS | defaults_of(add_encoding_flags)
