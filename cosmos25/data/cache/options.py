"""All that decides what a cache holds, and how it is made."""

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cosmos25.data.clip import Bucket
from cosmos25.data.flags import RAW_DATA_DEFAULTS, check_clip_flags
from cosmos25.data.samples import DatasetOptions
from cosmos25.errors import InputError
from cosmos25.model.clip_shape import check_clip_shape

MAX_DEFAULT_THREADS = 8


@dataclass(frozen=True, kw_only=True)
class CacheOptions(DatasetOptions):
    """Each field is a flag of preprocess.py, as typed."""

    output_dir: Path
    buckets: Sequence[Bucket]
    pretrained_model_name_or_path: str = "miniature"
    revision: str | None = None
    fps: float | None = None
    max_windows: int | None = None
    window_stride: int | None = None
    split_scenes: bool = False
    drop_static: bool = False
    caption_prompt: str | None = None
    raw_text: bool = False
    vae_dtype: str = "fp32"
    vae_tiling: bool = False
    num_workers: int | None = None
    strict: bool = False
    prune: bool = False
    push_to_hub: bool = False

    @classmethod
    def from_args(
        cls, args: Namespace, dataset_name: str, output_dir: Path, buckets: Sequence[Bucket]
    ) -> "CacheOptions":
        """It takes the flags that preprocess.py and the trainers share. `dataclasses.replace` sets the others."""
        names = [*RAW_DATA_DEFAULTS, "pretrained_model_name_or_path", "revision"]
        flags = {name: getattr(args, name) for name in names}
        return cls(dataset_name, output_dir=output_dir, buckets=buckets, **flags)

    def __post_init__(self) -> None:
        check_clip_flags(vars(self))
        if not self.buckets:
            raise InputError("--buckets names no shape: pass FRAMESxHEIGHTxWIDTH, such as 93x480x832")
        for bucket in self.buckets:
            check_clip_shape(**bucket._asdict())
            if self.action_column and bucket.num_frames == 1:
                raise InputError("an action leads from one frame to the next: pass --num_frames 5 or more")
        for kind in self.robot_columns:
            if kind in self.carried_columns:
                raise InputError(
                    f"the cache keeps the robot's {kind} under that name: drop it from --extra_column"
                    " and --aligned_column"
                )

    @property
    def window_limit(self) -> int | None:
        """Of a video or a shot. None takes all."""
        if self.max_windows is None:
            return None if self.action_column else 1
        return self.max_windows or None

    @property
    def threads(self) -> int:
        if self.num_workers is not None:
            return self.num_workers
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        share = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return max(1, min(MAX_DEFAULT_THREADS, share))
