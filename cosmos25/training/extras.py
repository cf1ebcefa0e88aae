"""All that the two trainers take from this package, under one name."""

import cosmos25.cli.libraries  # noqa: F401

# isort: split
from cosmos25.model.files import locate_model
from cosmos25.training.checkpoints.integrity import check_written, checksums, lock_output, newest_whole
from cosmos25.training.checkpoints.repository import check_repository
from cosmos25.training.checkpoints.run_record import record_run
from cosmos25.training.checkpoints.starting_adapter import read_adapter
from cosmos25.training.clips.blend import locate_in_blend
from cosmos25.training.clips.caches import locate_caches
from cosmos25.training.clips.selection import select_clips
from cosmos25.training.dry_run import print_cost
from cosmos25.training.ema import PowerEMA
from cosmos25.training.flags import parse_flags
from cosmos25.training.parallel.launch import check_launch
from cosmos25.training.parallel.sharded_optimizer import make_sharded_adamw
from cosmos25.training.parallel.sharding import shard_model
from cosmos25.training.schedules import make_nvidia_schedule
from cosmos25.training.trial_pass import try_largest_clip
from cosmos25.training.tuning import tune
from cosmos25.training.watch import Watch

__all__ = [
    "PowerEMA",
    "Watch",
    "check_launch",
    "check_repository",
    "check_written",
    "checksums",
    "locate_caches",
    "locate_in_blend",
    "locate_model",
    "lock_output",
    "make_nvidia_schedule",
    "make_sharded_adamw",
    "newest_whole",
    "parse_flags",
    "print_cost",
    "read_adapter",
    "record_run",
    "select_clips",
    "shard_model",
    "try_largest_clip",
    "tune",
]
