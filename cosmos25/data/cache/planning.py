"""Decide which clips a cache will hold. Nothing here writes, or knows of other processes."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cosmos25.data.cache.extras import add_extras
from cosmos25.data.cache.inspection import Footage
from cosmos25.data.cache.manifest import CameraSize, Columns, Manifest
from cosmos25.data.cache.options import CacheOptions
from cosmos25.data.cache.plan import CachePlan
from cosmos25.data.clip import Clip
from cosmos25.data.frames.decoding import TRAINED_FPS
from cosmos25.data.frames.video import VideoInfo
from cosmos25.data.keys import public_name
from cosmos25.data.samples import ClipError, ImageSequence, Listing, Media, Numbers, Sample, Skip, View
from cosmos25.data.scenes import SceneCutter
from cosmos25.data.windows import Cutter, native_fps
from cosmos25.errors import InputError
from cosmos25.storage.file_warnings import warning_text

SAME_RATE = 0.01  # 29.97 and 30 frames a second are one rate.


def plan_clips(listing: Listing, footage: Footage, options: CacheOptions) -> CachePlan:
    notes = list(listing.notes)
    cutter = Cutter(
        infos=footage.infos,
        buckets=options.buckets,
        fps=float(options.fps or TRAINED_FPS),
        max_windows=options.window_limit,
        window_stride=options.window_stride,
        resize=listing.action_scale is not None,  # NVIDIA's recipe for Bridge resizes, and does not crop.
    )
    if options.action_column:
        rate = _dataset_fps(listing.samples, footage.infos) or cutter.fps
        cutter.frame_skip = _frame_skip(rate, options.fps, notes)
        cutter.fps = rate / cutter.frame_skip
    scene_cutter = SceneCutter(cutter, footage.shots, options.split_scenes, options.drop_static)

    clips = []
    skipped = list(listing.skipped)
    footage_seconds = 0.0
    cut_short = []
    for sample in listing.samples:
        try:
            _check_files(sample, footage.errors)
            info = footage.infos[sample.media]
            footage_seconds += info.seconds_in(sample.segment)
            windows = scene_cutter.clips_of(sample)
            for clip in windows:
                cutter.add_aligned_videos(clip)
            if options.value_columns and listing.is_downloaded:
                add_extras(windows)
        except ClipError as error:
            skipped.append(Skip.from_error(error, sample.source, sample.split))
            continue
        clips += windows
        if info.seconds_in() + 2 * info.last_duration < sample.segment.end < math.inf:
            cut_short.append(sample.source)
    if cut_short:
        notes.append(warning_text("Segments that are said to end past the end of their file", cut_short))
    return CachePlan(
        options=options,
        layout=listing.layout,
        notes=notes,
        manifest=_manifest(clips, cutter, listing, options),
        clips=clips,
        skipped=skipped,
        replaced_skips=listing.replaced_skips,
        dropped=scene_cutter.dropped,
        footage=footage,
        footage_seconds=footage_seconds,
    )


def use_placeholder_footage(listing: Listing, options: CacheOptions) -> Footage:
    """Give each sample a blank video of its stated length, or else just long enough for a clip."""
    num_frames, height, width = options.buckets[0]
    has_lengths = all(sample.length for sample in listing.samples)
    counted = "by the stated lengths" if has_lengths else "as one for each video"
    listing.notes.append(f"Clips are counted {counted}, and all as new. No footage is checked")
    footage = Footage()
    for sample in listing.samples:
        count = sample.length or num_frames
        stated_rate = sample.fps if sample.length else None
        rate = stated_rate or options.fps or TRAINED_FPS
        sample.fps = rate
        sample.cameras = (View(ImageSequence((), rate)),)
        sample.aligned_videos = ()
        sample.robot = {
            kind: Numbers(np.broadcast_to(rows[0], (count, rows.shape[1])), names)
            for kind, (rows, names) in sample.robot.items()
        }
        footage.infos[sample.media] = VideoInfo(
            height, width, (count - 1) / rate, 1 / rate, frame_count=count, digest=sample.source
        )
    return footage


def _dataset_fps(samples: list[Sample], infos: Mapping[Media, VideoInfo]) -> float | None:
    rates = [native_fps(sample, infos[sample.media]) for sample in samples if sample.media in infos]
    rates = [rate for rate in rates if rate]
    return statistics.median_low(rates) if rates else None


def _frame_skip(rate: float, asked: float | None, notes: list[str]) -> int:
    """For clips with actions: how many of the dataset's frames each step advances."""
    if not asked:
        return 1
    if asked > rate * (1 + SAME_RATE):
        raise InputError(
            f"--fps {asked:g} is above the dataset's own {rate:g}, and actions cannot be split: drop it, or lower it"
        )
    skip = round(rate / asked)
    if not math.isclose(asked, rate / skip, rel_tol=SAME_RATE):
        notes.append(
            f"--fps {asked:g} is rounded to {rate / skip:g}: with actions, only whole frames of the dataset's"
            f" {rate:g} a second can be skipped"
        )
    return skip


def _check_files(sample: Sample, errors: Mapping[Media, ClipError]) -> None:
    for view in sample.videos:
        if view.media in errors:
            prefix = "" if view.media == sample.media else f"its {view.name}: "
            raise ClipError.from_error(errors[view.media], prefix)


def _manifest(clips: list[Clip], cutter: Cutter, listing: Listing, options: CacheOptions) -> Manifest:
    """All but what the weights and the captioner add."""
    samples = list(dict.fromkeys(clip.sample for clip in clips))
    manifest = Manifest(
        model=public_name(options.pretrained_model_name_or_path),
        fps=int(cutter.fps) if cutter.fps.is_integer() else cutter.fps,
        trigger_word=(options.trigger_word or "").strip() or None,
        extras=list(options.extra_column),
        dataset_commit=listing.commit,
        is_guessed=not listing.is_downloaded and not all(sample.length for sample in samples),
        framing="resize" if cutter.resize else None,
        text_features="raw" if options.raw_text else "projected",
    )
    if not samples:
        return manifest
    if len({frozenset(clip.aligned) for clip in clips}) > 1:
        raise InputError("an --aligned_column has videos for some clips and arrays for others: give all one kind")

    def columns(kind: str, frame_skip: int = 1, scale: tuple[float, ...] | None = None) -> Columns | None:
        if kind not in options.robot_columns:
            return None
        names = next(filter(None, (sample.robot[kind].names for sample in samples)), None)
        return Columns(
            columns=list(options.robot_columns[kind]),
            size=samples[0].robot[kind].rows.shape[1],
            names=list(names) if names else None,
            frame_skip=frame_skip,
            scale=list(scale) if scale else None,
        )

    per_frame = [column for column in options.carried_columns if column in samples[0].per_frame]
    cameras = {}
    for view in (view for sample in samples for view in sample.cameras if view.name):
        info = cutter.infos[view.media]
        cameras[view.name] = CameraSize(view.name, round(info.height), round(info.width))
    return replace(
        manifest,
        actions=columns("actions", cutter.frame_skip or 1, listing.action_scale),
        states=columns("states"),
        rewards=columns("rewards"),
        aligned={column: "video" if column in clips[0].aligned else "array" for column in per_frame},
        extra_names=dict(samples[0].extra_names) if per_frame else None,
        cameras=list(cameras.values()),
        tiled=len(samples[0].cameras) > 1,
    )
