"""Decide which clips a cache will hold, and name their files by content and settings."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from cosmos25.data.cache.buckets import Bucket, choose_bucket, window_starts
from cosmos25.data.cache.folder import RECIPE_VERSION, CacheFolder, content_key, tensor_file
from cosmos25.data.cache.inspection import Inspected, inspect_files
from cosmos25.data.flags import check_clip_flags
from cosmos25.data.frames.video import read_clip
from cosmos25.data.samples import ClipError, DatasetOptions, Listing, Sample, Skip
from cosmos25.data.workers import Team


@dataclass(frozen=True)
class CacheOptions:
    """What to make of the data. Each field is a flag of preprocess.py."""

    output_dir: Path
    pretrained_model_name_or_path: str
    revision: str | None
    buckets: Sequence[Bucket]
    fps: float = 16
    max_windows: int | None = 1
    window_stride: int | None = None
    raw_text: bool = False
    vae_dtype: str = "fp32"
    vae_tiling: bool = False
    num_workers: int | None = None
    strict: bool = False
    prune: bool = False
    dry_run: bool = False


def options_from_flags(flags: Mapping[str, Any]) -> tuple[DatasetOptions, CacheOptions]:
    """From flags as typed, of preprocess.py or of a trainer. One that is absent or None takes its default."""
    check_clip_flags(flags)
    given = {flag: value for flag, value in flags.items() if value is not None} | {"revision": flags.get("revision")}
    given["max_windows"] = given.get("max_windows", 1) or None

    def values_for(options: Any) -> dict[str, Any]:
        return {field.name: given[field.name] for field in fields(options) if field.name in given}

    return DatasetOptions(**values_for(DatasetOptions)), CacheOptions(**values_for(CacheOptions))


@dataclass(frozen=True)
class Clip:
    sample: Sample
    bucket: Bucket
    fps: float
    start_seconds: float
    pixels_key: str
    extra_file: str | None = None
    extra_text: str = "{}"
    extra_bytes: int = 0

    def read(self) -> np.ndarray:
        return read_clip(
            self.sample.media,
            **self.bucket._asdict(),
            fps=self.fps,
            start_seconds=self.start_seconds,
            segment=self.sample.segment,
        )


class FileNames:
    """Where a clip's latents and a caption's features belong, given the weights."""

    def __init__(self, fingerprints: dict[str, str | None], model_dir: Path | None, options: CacheOptions) -> None:
        tokenizer_files = sorted(filter(Path.is_file, (model_dir / "tokenizer").iterdir())) if model_dir else []
        tokenizer = [hashlib.sha256(path.read_bytes()).hexdigest() for path in tokenizer_files]
        self._video = content_key(fingerprints.get("vae"), options.vae_dtype, options.vae_tiling)
        self._text = content_key(
            RECIPE_VERSION, tokenizer, fingerprints.get("text_encoder"), fingerprints.get("projection")
        )

    def latent_file(self, clip: Clip) -> str:
        return tensor_file("latents", content_key(self._video, clip.pixels_key))

    def text_file(self, caption: str) -> str:
        return tensor_file("text", content_key(self._text, caption))

    def index_row(self, clip: Clip) -> dict[str, Any]:
        return {
            "source": clip.sample.source,
            "caption": clip.sample.captions[0],
            "captions": list(clip.sample.captions),
            "start_seconds": clip.start_seconds,
            **clip.bucket._asdict(),
            "latent_file": self.latent_file(clip),
            "text_files": [self.text_file(caption) for caption in clip.sample.captions],
            **({"extra_file": clip.extra_file, "extra_text": clip.extra_text} if clip.extra_file else {}),
        }


def plan_clips(
    listing: Listing, options: CacheOptions, cache: CacheFolder, team: Team, threads: int
) -> tuple[list[Clip], list[Skip]]:
    files = list(dict.fromkeys(sample.media for sample in listing.samples))
    inspected = inspect_files(files, cache, team, threads, remember=not options.dry_run)
    clips, skipped = [], list(listing.skipped)
    for sample in listing.samples:
        try:
            clips += _clips_of(sample, inspected[sample.media], options)
        except ClipError as error:
            skipped.append(Skip(sample.source, str(error)))
    return clips, skipped


def _clips_of(sample: Sample, found: Inspected | ClipError, options: CacheOptions) -> list[Clip]:
    if isinstance(found, ClipError):
        raise found
    fps = float(options.fps)
    bucket = choose_bucket(found.facts, sample.segment, options.buckets, fps)
    available = found.facts.frames_at(fps, sample.segment)
    clips = []
    for first_frame in window_starts(available, bucket.num_frames, options.window_stride, options.max_windows):
        start_seconds = sample.segment.start + first_frame / fps
        key = content_key(RECIPE_VERSION, found.digest, sample.segment, start_seconds, bucket, fps)
        clips.append(Clip(sample, bucket, fps, start_seconds, key))
    return clips
