"""Turn videos and captions into a cache that the trainers read. Run it again to bring the cache up to date.

    python preprocess.py --dataset_name my_clips --output_dir cache --dry_run
    accelerate launch preprocess.py --dataset_name my_clips --output_dir cache

docs/data.md describes the layouts, and how clips are made from them.
"""

import argparse
import dataclasses
import io
import logging
import sys
import tempfile
import uuid
from pathlib import Path

import cosmos25

if __name__ == "__main__":
    cosmos25.start_script()  # before the libraries, since it names those that are too old

from accelerate import PartialState

from cosmos25.cli.device import check_device, device_name
from cosmos25.cli.flag_types import Range
from cosmos25.cli.log import start_log
from cosmos25.cli.parser import Parser
from cosmos25.data.cache.builder import CacheBuilder
from cosmos25.data.cache.folder import REPORT, CacheFolder
from cosmos25.data.cache.hub_push import check_cache_repo, create_cache_repo, push_cache
from cosmos25.data.cache.options import CacheOptions
from cosmos25.data.cache.stored_settings import model_of_cache
from cosmos25.data.cache.summary import Summary, summarize
from cosmos25.data.flags import (
    add_encoding_flags,
    add_reading_flags,
    add_shape_flags,
    add_window_flags,
    check_clip_flags,
    model_for_shape,
    typed_buckets,
)
from cosmos25.errors import InputError
from cosmos25.model.files import add_model_flags, describe_model
from cosmos25.ranks import join_processes, on_main
from cosmos25.records.public import UPLOADS

logger = logging.getLogger("cosmos25")
MAIN_FLAGS = """--dataset_name --output_dir --pretrained_model_name_or_path --dry_run --caption_model --default_caption
    --trigger_word --split_scenes --buckets --action_column"""


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__, MAIN_FLAGS)
    add_model_flags(parser)

    add = parser.add_argument_group("data").add_argument
    add("--dataset_name", required=True, help="Read this folder, file or Hub id. name@data_dir takes a subfolder.")
    add_reading_flags(add)

    add = parser.add_argument_group("clips").add_argument
    add_shape_flags(add)
    add_window_flags(add)

    add = parser.add_argument_group("encoding").add_argument
    add_encoding_flags(add)
    add(
        "--num_workers",
        type=Range(int, 0, 256),
        help="Decode N files ahead of the VAE. The default is one for each core, up to 8.",
    )

    add = parser.add_argument_group("output").add_argument
    add("--output_dir", type=Path, help="Write the cache here. Only --dry_run can do without it.")
    add(
        "--dry_run",
        action="store_true",
        help="Say what would be made, but fetch no weights or footage and write nothing.",
    )
    add("--strict", action="store_true", help="Fail if any clip has to be skipped.")
    add("--prune", action="store_true", help="Delete cached files that no clip uses any more.")
    add("--push_to_hub", action="store_true", help="Upload the cache as a private dataset.")
    add("--hub_dataset_id", help="Upload to this repository. The default is the name of --output_dir.")
    add("--hub_public", action="store_true", help="Allow a public repository, and make a new one public.")
    return parser.parse(argv)


def check_flags(args: argparse.Namespace) -> None:
    if args.output_dir is None and not args.dry_run:
        raise InputError("pass --output_dir, the folder for the cache, or --dry_run")
    check_clip_flags(vars(args))
    typed_buckets(args)
    if (args.hub_dataset_id or args.hub_public) and not args.push_to_hub:
        raise InputError("--hub_dataset_id and --hub_public need --push_to_hub")


def choose_model(args: argparse.Namespace) -> None:
    """One that is not named is that of the cache that is there."""
    manifest = CacheFolder(args.output_dir).last_manifest() if args.output_dir else None
    if not args.pretrained_model_name_or_path and manifest:
        args.pretrained_model_name_or_path, revision = model_of_cache(args.output_dir, manifest)
        args.revision = args.revision or revision
    args.pretrained_model_name_or_path = args.pretrained_model_name_or_path or model_for_shape(args)
    logger.info(describe_model(args.pretrained_model_name_or_path, args.revision))


def choose_repository(args: argparse.Namespace) -> str:
    # Many folders are called "cache", so a repository of that name may hold another.
    only_from = None if args.hub_dataset_id else args.output_dir
    repo_id = args.hub_dataset_id or args.output_dir.resolve().name
    repo_id = check_cache_repo(repo_id, private=not args.hub_public, only_from=only_from)
    print(f"The repository {repo_id} will get {UPLOADS['cache']}", file=sys.stderr)
    return repo_id


def cache_options(args: argparse.Namespace) -> CacheOptions:
    output_dir = args.output_dir or Path(tempfile.gettempdir(), uuid.uuid4().hex)  # A dry run then sees an empty cache.
    return dataclasses.replace(
        CacheOptions.from_args(args, args.dataset_name, output_dir),
        num_workers=args.num_workers,
        strict=args.strict,
        prune=args.prune,
        push_to_hub=args.push_to_hub,
    )


def print_summary(summary: Summary) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names and captions may not fit the terminal's encoding.
    print(summary.text)


def dry_run(args: argparse.Namespace, processes: PartialState) -> None:
    plan = CacheBuilder(cache_options(args)).preview(decode=True)
    processes.destroy_process_group()
    if processes.is_main_process:
        print_summary(summarize(plan))
        plan.check_usable()


def build(args: argparse.Namespace, processes: PartialState) -> None:
    check_device(processes.device, args.pretrained_model_name_or_path)
    options = cache_options(args)
    repo_id = on_main(choose_repository, args) if args.push_to_hub else None
    if processes.is_main_process:
        print(f"Encoding on {device_name(processes.device)}", file=sys.stderr)
    summary = CacheBuilder(options).build()
    processes.destroy_process_group()
    if not processes.is_main_process:
        return
    print_summary(summary)
    print(f"The cache is in {args.output_dir}. See what the model will see in {args.output_dir / REPORT}")
    if repo_id:
        push_cache(args.output_dir, create_cache_repo(repo_id, private=not args.hub_public))
        print(f"Pushed. Train from it with --dataset_name {repo_id}")


def main(args: argparse.Namespace) -> None:
    processes = join_processes()
    start_log(processes.is_main_process)
    check_flags(args)
    choose_model(args)
    if args.dry_run:
        dry_run(args, processes)
    else:
        build(args, processes)


if __name__ == "__main__":
    main(parse_args())
