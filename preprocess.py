"""Turn videos and captions into a cache that the trainers read. Run it again to bring the cache up to date.

    python preprocess.py --dataset_name my_clips --output_dir cache --dry_run
    accelerate launch preprocess.py --dataset_name my_clips --output_dir cache \\
        --pretrained_model_name_or_path nvidia/Cosmos-Predict2.5-2B --height 480 --width 832 --num_frames 93

docs/data.md describes the layouts and every choice.
"""

import argparse
import io
import logging
import sys
import uuid
from dataclasses import fields
from pathlib import Path

import cosmos25.cli.libraries  # noqa: F401

# isort: split
from cosmos25.cli.help_text import complete_help
from cosmos25.data.cache.buckets import Bucket
from cosmos25.data.cache.build import build_cache, check_usable
from cosmos25.data.cache.folder import REPORT
from cosmos25.data.cache.hub_push import create_cache_repo, push_cache
from cosmos25.data.cache.plan import CacheOptions
from cosmos25.data.flags import add_encoding_flags, add_reading_flags
from cosmos25.data.samples import DatasetOptions
from cosmos25.data.workers import join_processes
from cosmos25.errors import fail
from cosmos25.model.clip_shape import MINIATURE_SHAPE, TRAINED_SHAPE, check_clip_shape
from cosmos25.model.files import add_model_flags, locate_model
from cosmos25.model.miniature import is_miniature

MAX_FPS = 1000


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model_flags(parser)

    add = parser.add_argument_group("data").add_argument
    add("--dataset_name", required=True, help="a folder, a file or a Hub id; name@data_dir takes a subfolder")
    add_reading_flags(add)
    add("--max_samples", type=int, help="take only the first N videos of each split")

    add = parser.add_argument_group("clips").add_argument
    add("--height", type=int, help="a multiple of 16; 704, or 32 for the miniature")
    add("--width", type=int, help="a multiple of 16; 1280, or 32 for the miniature")
    add("--num_frames", type=int, help="4k+1; 93, or 9 for the miniature")
    add("--buckets", nargs="+", metavar="FxHxW", help="several shapes instead: 93x480x832 49x480x832 93x832x480")
    add("--fps", type=float, default=16, help="frames are picked at this rate; the model was trained at 16")
    add("--max_windows", type=int, default=1, help="clips to take from a video, from its start; 0 takes all")
    add("--window_stride", type=int, help="frames from one window's start to the next; by default its length")

    add = parser.add_argument_group("encoding").add_argument
    add_encoding_flags(add)
    add("--num_workers", type=int, help="threads that decode ahead of the VAE; by default the cores, up to 8")

    add = parser.add_argument_group("output").add_argument
    add("--output_dir", type=Path, help="the cache; required unless --dry_run")
    add("--dry_run", action="store_true", help="say what would be made; load no weights and write nothing")
    add("--strict", action="store_true", help="fail if any clip has to be skipped")
    add("--prune", action="store_true", help="delete cached files that no clip uses any more")
    add("--push_to_hub", action="store_true", help="upload the cache as a private dataset")
    add("--hub_dataset_id", help="where to; by default the name of --output_dir")
    add("--hub_public", action="store_true", help="without this, the repository must be new or private")
    return complete_help(parser).parse_args(argv)


def check_flags(args: argparse.Namespace) -> None:
    if args.output_dir is None and not args.dry_run:
        fail("pass --output_dir, the folder for the cache, or --dry_run")
    for flag, least in (("max_samples", 1), ("max_windows", 0), ("window_stride", 1), ("num_workers", 0)):
        if (value := getattr(args, flag)) is not None and value < least:
            fail(f"--{flag} must be at least {least}, not {value}")
    if not 0 < args.fps <= MAX_FPS:
        fail(f"--fps must be above 0 and at most {MAX_FPS}, not {args.fps:g}")
    if args.window_stride and args.max_windows == 1:
        fail("--window_stride needs several windows: pass --max_windows too (0 takes all)")
    if (args.hub_dataset_id or args.hub_public) and not args.push_to_hub:
        fail("--hub_dataset_id and --hub_public need --push_to_hub")


def choose_buckets(args: argparse.Namespace) -> list[Bucket]:
    given = {side: getattr(args, side) for side in Bucket._fields if getattr(args, side) is not None}
    if args.buckets:
        if given:
            fail(f"--buckets gives every shape in full: drop --{next(iter(given))}")
        return [Bucket.parse(text) for word in args.buckets for text in word.split(",") if text]
    if len(given) == len(Bucket._fields):
        return [Bucket(**given)]
    check_clip_shape(**TRAINED_SHAPE | given)  # Before anything is downloaded.
    model_dir = locate_model(args.pretrained_model_name_or_path, args.revision, [] if args.dry_run else ["vae"])
    return [Bucket(**(MINIATURE_SHAPE if is_miniature(model_dir) else TRAINED_SHAPE) | given)]


def main(args: argparse.Namespace) -> None:
    logging.basicConfig(format="%(message)s")
    check_flags(args)
    flags = vars(args).copy()
    flags.update(buckets=choose_buckets(args), max_windows=args.max_windows or None)
    flags["output_dir"] = args.output_dir or Path(uuid.uuid4().hex)  # A dry run then compares with an empty cache.
    dataset = DatasetOptions(**{field.name: flags[field.name] for field in fields(DatasetOptions)})
    options = CacheOptions(**{field.name: flags[field.name] for field in fields(CacheOptions)})
    processes = join_processes()
    repo_id = None
    if args.push_to_hub and processes.is_main_process and not args.dry_run:
        repo_id = create_cache_repo(args.hub_dataset_id or args.output_dir.resolve().name, private=not args.hub_public)

    summary = build_cache(dataset, options)
    processes.destroy_process_group()
    if not processes.is_main_process:
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names and captions may not fit the terminal's encoding.
    print(summary)
    if args.dry_run:
        check_usable(summary.clips, summary.skipped, strict=args.strict)
        return
    print(f"The cache is in {args.output_dir}. See what the model will see in {args.output_dir / REPORT}")
    if repo_id:
        push_cache(args.output_dir, repo_id)
        print(f"Pushed. Train from it with --dataset_name {repo_id}")


if __name__ == "__main__":
    main(parse_args())
