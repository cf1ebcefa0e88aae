"""Decide which clips a cache will hold, and name their files by content and settings."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache as memoised
from pathlib import Path
from typing import Any

from cosmos25.data.cache.extras import ACTIONS, with_extra_files
from cosmos25.data.cache.folder import CacheFolder, tensor_file
from cosmos25.data.cache.inspection import inspect_files, scan_shots
from cosmos25.data.clips.buckets import Bucket
from cosmos25.data.clips.clip import Clip
from cosmos25.data.clips.stretches import Dropped, ShotCutter
from cosmos25.data.clips.windows import Cutter, Inspected, cameras_of, choose_frame_skip, own_rate
from cosmos25.data.flags import check_clip_flags
from cosmos25.data.frames.decoding import TRAINED_FPS
from cosmos25.data.frames.shots import Shots
from cosmos25.data.keys import RECIPE_VERSION, content_key
from cosmos25.data.samples import ClipError, DatasetOptions, ImageSequence, Listing, Media, Sample, Skip
from cosmos25.errors import fail


@dataclass(frozen=True)
class CacheOptions:
    """What to make of the data. Each field is a flag of preprocess.py."""

    output_dir: Path
    pretrained_model_name_or_path: str
    revision: str | None
    buckets: Sequence[Bucket]
    fps: float | None = None  # 16, or with actions the dataset's own rate.
    max_windows: int | None = 1  # None takes all.
    window_stride: int | None = None
    raw_text: bool = False
    vae_dtype: str = "fp32"
    vae_tiling: bool = False
    num_workers: int | None = None
    strict: bool = False
    prune: bool = False
    dry_run: bool = False
    split_scenes: bool = False
    drop_static: bool = False
    caption_prompt: str | None = None


def options_from_flags(flags: Mapping[str, Any]) -> tuple[DatasetOptions, CacheOptions]:
    """From flags as typed, of preprocess.py or of a trainer. One that is absent or None takes its default."""
    check_clip_flags(flags)
    given = {flag: value for flag, value in flags.items() if value is not None} | {"revision": flags.get("revision")}
    given["max_windows"] = given.get("max_windows", 0 if given.get("action_column") else 1) or None

    def values_for(options: Any) -> dict[str, Any]:
        return {each.name: given[each.name] for each in fields(options) if each.name in given}

    return DatasetOptions(**values_for(DatasetOptions)), CacheOptions(**values_for(CacheOptions))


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


@dataclass
class Plan:
    clips: list[Clip] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)
    seconds: float = 0.0  # Of all the footage that could be read.
    description: dict[str, Any] = field(default_factory=dict)  # What the manifest says of the clips.

    def skip(self, failures: Mapping[str, str]) -> None:
        """Take out the clips that could not be decoded. `failures` has their causes, by their pixels' key."""
        for clip in (clip for clip in self.clips if clip.pixels_key in failures):
            where = f"the clip from {clip.start_seconds:g} s: " if clip.start_seconds else ""
            self.skipped.append(Skip(clip.sample.source, where + failures[clip.pixels_key], clip.sample.split))
        self.clips = [clip for clip in self.clips if clip.pixels_key not in failures]


def plan_clips(
    listing: Listing, options: CacheOptions, cache: CacheFolder, threads: int
) -> tuple[list[Clip], list[Skip]]:
    plan = make_plan(listing, DatasetOptions(""), options, cache, threads)
    return plan.clips, plan.skipped


def make_plan(
    listing: Listing, dataset: DatasetOptions, options: CacheOptions, cache: CacheFolder, threads: int
) -> Plan:
    """It writes nothing, unless inspecting takes so long that its findings are worth keeping from a kill."""
    plan = Plan(skipped=list(listing.skipped))
    samples = _with_stated_rates(listing.samples, float(options.fps or TRAINED_FPS))
    media = list(dict.fromkeys(tile.media for sample in samples for tile in cameras_of(sample)))
    found = inspect_files(media, cache, threads, remember=not options.dry_run)
    files = {media: each for media, each in found.items() if isinstance(each, Inspected)}
    cutter = _cutter(samples, files, listing, dataset, options)
    needs_shots = options.split_scenes or options.drop_static
    scans = scan_shots(files if needs_shots else {}, cache, threads, remember=not options.dry_run)
    shots = {media: each for media, each in scans.items() if isinstance(each, Shots)}
    errors = {media: each for media, each in (*found.items(), *scans.items()) if isinstance(each, ClipError)}
    shot_cutter = ShotCutter(cutter, shots, options.split_scenes, options.drop_static)
    cut_short = []
    for sample in samples:
        try:
            for tile in cameras_of(sample):
                if error := errors.get(tile.media):
                    raise error if tile.media == sample.media else ClipError(f"another of its cameras: {error}")
            facts = files[sample.media].facts
            plan.seconds += facts.seconds_in(sample.segment)
            plan.clips += shot_cutter.clips_of(sample, plan.dropped)
            if facts.seconds_in() + 2 * facts.last_duration < sample.segment.end < math.inf:
                cut_short.append(sample.source)
        except ClipError as error:
            plan.skipped.append(Skip(sample.source, str(error), sample.split))
    listing.note_files(cut_short, "Stretches that are said to end past the end of their file")
    if dataset.value_columns:
        plan.clips, unusable = with_extra_files(plan.clips, listing.per_frame_extras)
        plan.skipped += unusable
    plan.description = _describe(plan.clips, cutter, listing, dataset)
    return plan


def _with_stated_rates(samples: list[Sample], fps: float) -> list[Sample]:
    """Images that state no rate of their own play at the dataset's, or else at the cache's."""

    @memoised
    def timed(media: Media, rate: float) -> Media:
        return replace(media, fps=rate) if isinstance(media, ImageSequence) and not media.fps else media

    def with_rate(sample: Sample) -> Sample:
        tiles = tuple(tile._replace(media=timed(tile.media, sample.fps or fps)) for tile in sample.tiles)
        return replace(sample, media=timed(sample.media, sample.fps or fps), tiles=tiles)

    def has_images(sample: Sample) -> bool:
        return any(isinstance(tile.media, ImageSequence) for tile in cameras_of(sample))

    return [with_rate(sample) if has_images(sample) else sample for sample in samples]


def _cutter(
    samples: list[Sample],
    files: dict[Media, Inspected],
    listing: Listing,
    dataset: DatasetOptions,
    options: CacheOptions,
) -> Cutter:
    fps, frame_skip = float(options.fps or TRAINED_FPS), None
    if dataset.action_column:
        if ACTIONS in dataset.extra_column:
            fail(f"the cache keeps --action_column under the name {ACTIONS}, so no --extra_column can have it too")
        if any(bucket.num_frames == 1 for bucket in options.buckets):
            fail("an action leads from one frame to the next: pass --num_frames 5 or more with --action_column")
        rates = [own_rate(sample, files[sample.media].facts) for sample in samples if sample.media in files]
        fps, frame_skip = choose_frame_skip([rate for rate in rates if rate] or [fps], options.fps, listing.notes)
    return Cutter(
        files,
        options.buckets,
        fps,
        options.max_windows,
        options.window_stride,
        frame_skip,
        stretch=listing.action_scale is not None,  # NVIDIA's recipe for Bridge resizes, and does not crop.
        counts_frames=bool(listing.per_frame_extras),
    )


def _describe(clips: list[Clip], cutter: Cutter, listing: Listing, dataset: DatasetOptions) -> dict[str, Any]:
    description: dict[str, Any] = {"fps": int(cutter.fps) if cutter.fps.is_integer() else cutter.fps}
    if trigger_word := (dataset.trigger_word or "").strip():
        description["trigger_word"] = trigger_word
    if dataset.extra_column:
        description["extras"] = list(dataset.extra_column)
    if clips and clips[0].sample.actions is not None:
        description["actions"] = {
            "columns": list(dataset.action_column),
            "size": clips[0].sample.actions.shape[1],
            "frame_skip": cutter.frame_skip,
            "scale": listing.action_scale and list(listing.action_scale),
        }
    if cutter.stretch:
        description["framing"] = "resize"
    return description
