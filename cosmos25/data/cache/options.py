"""All that decides what a cache holds, and how it is made."""

import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cosmos25.data.clip import Bucket
from cosmos25.data.flags import RAW_DATA_DEFAULTS, check_clip_flags, typed_buckets, typed_sides
from cosmos25.data.samples import DatasetOptions
from cosmos25.errors import InputError
from cosmos25.migrations import DEFAULTS_VERSION
from cosmos25.model.clip_shape import check_clip_shape

MAX_DEFAULT_THREADS = 8


@dataclass(frozen=True, kw_only=True)
class CacheOptions(DatasetOptions):
    """The first fields are flags of preprocess.py, as typed."""

    output_dir: Path
    buckets: Sequence[Bucket] = ()  # Without any, they are chosen from the footage.
    typed_sides: Mapping[str, int] = field(default_factory=dict)
    pretrained_model_name_or_path: str = "miniature"
    revision: str | None = None
    fps: float | None = None
    max_windows: int | None = None
    window_stride: int | None = None
    split_scenes: bool = False
    drop_static: bool = False
    caption_prompt: str | None = None
    raw_text: bool = False
    vae_dtype: str | None = None
    vae_tiling: bool = False
    num_workers: int | None = None
    strict: bool = False
    prune: bool = False
    push_to_hub: bool = False
    allow_skipped: bool | None = None

    is_miniature: bool = False
    has_earlier_robot_clips: bool | None = None  # cropped, and without the last row's reward
    defaults_version: int = DEFAULTS_VERSION
    default_fps: float | None = None  # that of the stored cache, or of a blend
    earlier_buckets: Sequence[Bucket] = ()  # those that were chosen for the stored cache

    @classmethod
    def from_args(cls, args: Namespace, dataset_name: str, output_dir: Path) -> "CacheOptions":
        """It takes the flags that preprocess.py and the trainers share. `dataclasses.replace` sets the others."""
        names = [*RAW_DATA_DEFAULTS, "pretrained_model_name_or_path", "revision"]
        flags = {name: getattr(args, name) for name in names}
        return cls(
            dataset_name,
            output_dir=output_dir,
            buckets=typed_buckets(args),
            typed_sides=typed_sides(vars(args)),
            **flags,
        )

    def __post_init__(self) -> None:
        check_clip_flags(vars(self))
        for bucket in self.buckets:
            check_clip_shape(**bucket._asdict())
        lengths = [self.typed_sides.get("num_frames"), *(bucket.num_frames for bucket in self.buckets)]
        if self.action_column and 1 in lengths:
            raise InputError("an action leads from one frame to the next: pass --num_frames 5 or more")
        for kind in self.robot_columns:
            if kind in self.carried_columns:
                raise InputError(
                    f"the cache keeps the robot's {kind} under that name: drop it from --extra_column"
                    " and --aligned_column"
                )

    @property
    def spreads_windows(self) -> bool:
        """Over each video, and outside its black stretches. With actions, all are taken, and they form a chain."""
        return self.max_windows is None and not self.action_column

    @property
    def threads(self) -> int:
        if self.num_workers is not None:
            return self.num_workers
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        share = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return max(1, min(MAX_DEFAULT_THREADS, share))
