"""The flags for reading and encoding raw data that preprocess.py and the trainers share."""

import argparse
from collections.abc import Callable, Mapping

from cosmos25.cli.flag_types import Range, non_negative_int, positive_int
from cosmos25.data.clip import Bucket
from cosmos25.errors import InputError
from cosmos25.model.clip_shape import MINIATURE_SHAPE, check_clip_shape
from cosmos25.model.files import DEFAULT_MODEL

AddArgument = Callable[..., argparse.Action]
LARGEST_MINIATURE_SIDE = 128
frame_rate = Range(float, 0.001, 1000)


def add_reading_flags(add: AddArgument) -> None:
    add("--dataset_config_name", help="Read this config of the dataset's card.")
    add("--dataset_revision", help="Read this Hub revision of the dataset.")
    add("--split", default="train", help="Train on this split. Validation and test splits are kept as such.")
    add("--video_column", help="Take the videos from this column. A usual name, such as file_name, needs no flag.")
    add("--caption_column", help="Take the captions from this column. A usual name, such as text, needs no flag.")
    add("--camera", nargs="+", default=[], help="Read these cameras, or all. The default is the first in colour.")
    add("--tile_cameras", action="store_true", help="Put the cameras of --camera, by default all, into one frame.")
    add("--action_column", nargs="+", default=[], help="Read a robot's actions from these columns, joined.")
    add("--state_column", nargs="+", default=[], help="Also predict the robot's state, from these columns, joined.")
    add("--reward_column", help="Also predict this reward, such as next.reward.")
    add("--success_column", help="Also predict this flag of success. The default is LeRobot's next.success, or none.")
    add(
        "--action_shift",
        type=int,
        choices=[0, 1],
        help="Take each frame's action from so many rows later. The default is 1 only if actions copy the state.",
    )
    add("--extra_column", nargs="+", default=[], help="Carry these columns, such as a mask, into each batch.")
    add("--aligned_column", nargs="+", default=[], help="Cut these arrays or videos, such as depth, to each clip.")
    add("--default_caption", help="Give this caption to videos whose own is missing or empty.")
    add("--caption_model", help="Caption each clip that has none with this model. `pipeline` is the model's own.")
    add("--trigger_word", help="Put this word before every caption.")
    add("--max_samples", type=positive_int, help="Read only the first N videos or episodes of each split.")
    add("--allow_skipped", action="store_true", default=None, help="Go on although most videos are skipped.")
    add("--shuffle_seed", type=int, help="Let --max_samples take a random subset, which follows from this seed.")


def add_shape_flags(add: AddArgument) -> None:
    add("--height", type=int, help="A multiple of 16. By default, a few shapes are chosen from the footage.")
    add("--width", type=int, help="A multiple of 16.")
    add("--num_frames", type=int, help="One more than a multiple of 4.")
    add("--buckets", nargs="+", metavar="FxHxW", help="Give several shapes in full, such as 93x480x832 93x832x480.")


def add_window_flags(add: AddArgument) -> None:
    add(
        "--fps",
        type=frame_rate,
        help="Pick frames at this rate. The default is 16 or slower footage's, and with actions the dataset's own.",
    )
    add(
        "--max_windows",
        type=non_negative_int,
        help="Take the first N clips of a video or shot, or all for 0. By default they are spread over it.",
    )
    add("--window_stride", type=positive_int, help="Start a clip every N frames.")


def typed_sides(flags: Mapping[str, object]) -> dict[str, int]:
    return {side: size for side in Bucket._fields if isinstance(size := flags.get(side), int)}


def typed_buckets(args: argparse.Namespace) -> list[Bucket]:
    """Empty unless the flags give every side."""
    sides = typed_sides(vars(args))
    if not args.buckets:
        check_clip_shape(**MINIATURE_SHAPE | sides)
        return [Bucket(**sides)] if len(sides) == len(Bucket._fields) else []
    if sides:
        raise InputError(f"--buckets gives every shape in full: drop --{next(iter(sides))}")
    buckets = [Bucket.parse(text) for text in ",".join(args.buckets).split(",") if text]
    if not buckets:
        raise InputError("--buckets names no shape: pass FRAMESxHEIGHTxWIDTH, such as 93x480x832")
    return buckets


def model_for_shape(args: argparse.Namespace) -> str:
    """Where nothing names a model. Only a tiny shape means the miniature."""
    sides = [side for bucket in typed_buckets(args) for side in (bucket.height, bucket.width)]
    sides += filter(None, [args.height, args.width])
    return "miniature" if sides and max(sides) <= LARGEST_MINIATURE_SIDE else DEFAULT_MODEL


def add_encoding_flags(add: AddArgument) -> None:
    add("--split_scenes", action="store_true", help="Cut videos into shots, and keep every clip inside one.")
    add("--drop_static", action="store_true", help="Leave out black and frozen segments.")
    add("--caption_prompt", help="Ask --caption_model this, in place of a paragraph on scene, motion and camera.")
    add("--raw_text", action="store_true", help="Store text before the projection, to train it too (100x the disk).")
    add("--vae_tiling", action="store_true", help="Encode in tiles, as a GPU that is too small does by itself.")
    add("--vae_dtype", choices=["fp32", "bf16"], help="The default is fp32, or bf16 if the GPU is too small for that.")


def check_clip_flags(flags: Mapping[str, object]) -> None:
    """Refuse a flag that lacks another one."""
    if flags["caption_prompt"] and not flags["caption_model"]:
        raise InputError("--caption_prompt is a request to a model: pass --caption_model too")
    if flags["shuffle_seed"] is not None and not flags["max_samples"]:
        raise InputError("--shuffle_seed chooses a subset: pass its size as --max_samples")
    has_actions = bool(flags["action_column"])
    if (flags["state_column"] or flags["reward_column"] or flags["success_column"]) and not has_actions:
        raise InputError("a state, a reward and success are predicted from actions: pass --action_column too")
    if flags["window_stride"] and flags["max_windows"] == 1:
        raise InputError("--window_stride needs several windows: pass another --max_windows (0 takes all)")


def _raw_data_defaults() -> dict[str, object]:
    parser = argparse.ArgumentParser()
    add_reading_flags(parser.add_argument)
    add_encoding_flags(parser.add_argument)
    add_window_flags(parser.add_argument)
    return vars(parser.parse_args([]))


RAW_DATA_DEFAULTS = _raw_data_defaults()
