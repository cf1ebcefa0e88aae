"""Decide which clips a cache will hold. Nothing here writes, or knows of other processes."""

import math
import statistics
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

import numpy as np

from cosmos25.data.buckets import candidate_buckets, choose_buckets, picture_kept
from cosmos25.data.cache.extras import add_extras
from cosmos25.data.cache.inspection import Footage
from cosmos25.data.cache.manifest import CameraSize, Columns, Manifest
from cosmos25.data.cache.options import CacheOptions
from cosmos25.data.cache.plan import CachePlan
from cosmos25.data.clip import Bucket, Clip
from cosmos25.data.frames.decoding import TRAINED_FPS
from cosmos25.data.frames.video import VideoInfo, evenly_spaced
from cosmos25.data.held_out import dataset_key
from cosmos25.data.keys import public_name
from cosmos25.data.rates import choose_fps, frame_skip, is_slower, rate_of
from cosmos25.data.samples import ClipError, ImageSequence, Listing, Media, Numbers, Sample, Skip, View
from cosmos25.data.scenes import SceneCutter
from cosmos25.data.windows import Cutter, native_fps
from cosmos25.errors import InputError
from cosmos25.migrations import DEFAULTS_VERSION, READING_FLAGS
from cosmos25.storage.file_warnings import warning_text

# A video gives at most this many times the usual video's clips, and no more than the others together, but a few.
MOST_TIMES_USUAL = 8
FEW_WINDOWS = 3
LITTLE_PICTURE = 0.7
USUAL_SHAPE = {"num_frames": 49, "height": 480, "width": 832}  # of footage that a dry run has not seen


def plan_clips(listing: Listing, footage: Footage, options: CacheOptions) -> CachePlan:
    options = replace(options, success_column=listing.success_column)
    is_stretched = bool(options.action_column) and not options.has_earlier_robot_clips  # A policy needs all it saw.
    notes: list[str] = []
    warnings = list(listing.notes)
    cutter = Cutter(
        infos=footage.infos,
        buckets=options.buckets,
        fps=TRAINED_FPS,
        max_windows=options.max_windows or None,
        window_stride=options.window_stride,
        resize=is_stretched or listing.action_scale is not None,  # as in NVIDIA's recipe for Bridge
        drops_last_reward=bool(options.has_earlier_robot_clips),
        spreads_windows=options.spreads_windows,
        has_automatic_buckets=not options.buckets,
    )
    errors = dict(footage.errors)
    rate_note = None
    if options.action_column:
        rate = _dataset_fps(listing.samples, footage.infos) or options.fps or TRAINED_FPS
        cutter.frame_skip = frame_skip(rate, options.fps, warnings)
        cutter.fps = rate / cutter.frame_skip
    else:
        rates = {
            sample.media: rate_of(sample.media, footage.infos[sample.media]) for sample in _readable(listing, errors)
        }
        cutter.fps = float(options.fps or options.default_fps or choose_fps(rates.values()))
        slower = {media: rate for media, rate in rates.items() if is_slower(rate, cutter.fps)}
        rate_note = _describe_rate(cutter.fps, options.fps, len(slower))
        if not options.fps:
            errors |= {media: ClipError(_too_slow(rate, cutter.fps)) for media, rate in slower.items()}

    scene_cutter = SceneCutter(cutter, footage.shots, options.split_scenes, options.drop_static)
    with_shots = [sample.cameras[0] for sample in listing.samples if sample.media in footage.shots]
    is_dark_footage = sum(map(scene_cutter.is_mostly_black, with_shots)) > len(listing.samples) / 2
    scene_cutter.avoids_black = options.spreads_windows and not is_dark_footage
    if not options.buckets:
        cutter.buckets = _choose_buckets(_readable(listing, errors), scene_cutter, options)

    clips = []
    skipped = list(listing.skipped)
    footage_seconds = 0.0
    cut_short = []
    for sample in listing.samples:
        try:
            _check_files(sample, errors)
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
    if options.spreads_windows:
        clips = _without_swamping(clips, notes)
    if rate_note:
        warnings.append(rate_note)
    _describe_shapes(clips, cutter, notes, warnings)
    if cut_short:
        warnings.append(warning_text("Segments that are said to end past the end of their file", cut_short))
    return CachePlan(
        options=options,
        layout=listing.layout,
        notes=notes,
        warnings=warnings,
        manifest=_manifest(clips, cutter, listing, options),
        clips=clips,
        skipped=skipped,
        replaced_skips=listing.replaced_skips,
        dropped=scene_cutter.dropped,
        rate_note=rate_note,
        footage=footage,
        footage_seconds=footage_seconds,
    )


def _readable(listing: Listing, errors: Mapping[Media, ClipError]) -> list[Sample]:
    return [sample for sample in listing.samples if not any(view.media in errors for view in sample.videos)]


def _too_slow(rate: float, fps: float) -> str:
    return f"it has {rate:g} frames a second, so at {fps:g} fps frames would repeat: --fps {rate:g} takes it"


def _describe_rate(fps: float, typed_fps: float | None, num_slower: int) -> str | None:
    if typed_fps and num_slower:
        return f"{num_slower:,} videos are slower than --fps {fps:g}, so their frames repeat, which a model will learn"
    if not typed_fps and fps < TRAINED_FPS:
        return (
            f"Some footage is slower than {TRAINED_FPS:g} fps, so clips are made at {fps:g} fps, and no frame repeats"
        )
    return None


def _choose_buckets(samples: list[Sample], scene_cutter: SceneCutter, options: CacheOptions) -> list[Bucket]:
    shapes = []
    for sample in samples:
        with suppress(ClipError):  # It is listed as skipped once it is cut.
            shapes.append(scene_cutter.longest_shape(sample))
    robot_cameras = len(samples[0].cameras) if options.action_column and samples else 0
    candidates = candidate_buckets(options.typed_sides, options.is_miniature, robot_cameras)
    most = 1 if options.action_column else math.inf  # A world model has one shape.
    return choose_buckets(shapes, candidates, options.earlier_buckets, most) or [min(candidates)]


def _without_swamping(clips: list[Clip], notes: list[str]) -> list[Clip]:
    """Those that a long video keeps are spread over it."""
    by_video = [list(windows) for _, windows in groupby(clips, key=lambda clip: (clip.sample, clip.source))]
    counts = [len(windows) for windows in by_video if windows[0].bucket.num_frames > 1]
    if len(counts) < 2:
        return clips
    most = min(MOST_TIMES_USUAL * statistics.median_high(counts), sum(counts) - max(counts))
    most = max(most, FEW_WINDOWS)
    if long := [windows[0].source for windows in by_video if len(windows) > most]:
        limit = f"Long videos that give only {most} clips each, so as not to swamp the rest (--max_windows 0 takes all)"
        notes.append(warning_text(limit, long))
    return [windows[index] for windows in by_video for index in evenly_spaced(len(windows), min(len(windows), most))]


def _describe_shapes(clips: list[Clip], cutter: Cutter, notes: list[str], warnings: list[str]) -> None:
    kept = {clip.source: 1.0 if clip.resize else picture_kept(clip.bucket, clip.aspect) for clip in clips}
    cropped = [source for source, share in kept.items() if share < LITTLE_PICTURE]
    if cropped:
        advice = "--buckets with their aspect, or no shape at all, keeps more"
        problem = f"Videos of which the crop keeps as little as {min(kept.values()):.0%} ({advice})"
        warnings.append(warning_text(problem, cropped))
    if kept and cutter.has_automatic_buckets:
        share = statistics.mean(kept.values())
        notes.append(f"The shapes are chosen from the footage, and keep {share:.0%} of its picture")


def use_placeholder_footage(listing: Listing, options: CacheOptions) -> Footage:
    """Give each sample a blank video of its stated length, or else just long enough for a clip."""
    num_frames, height, width = (options.buckets or [Bucket(**USUAL_SHAPE | dict(options.typed_sides))])[0]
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
        revision=options.revision,
        defaults_version=options.defaults_version,
        buckets=list(map(str, cutter.buckets)) if options.defaults_version == DEFAULTS_VERSION else [],
        has_automatic_buckets=cutter.has_automatic_buckets,
        fps=int(cutter.fps) if cutter.fps.is_integer() else cutter.fps,
        trigger_word=(options.trigger_word or "").strip() or None,
        extras=list(options.extra_column),
        dataset_commit=listing.commit,
        is_guessed=not listing.is_downloaded and not all(sample.length for sample in samples),
        framing="resize" if cutter.resize else None,
        text_features="raw" if options.raw_text else "projected",
    )
    if options.defaults_version == DEFAULTS_VERSION:
        reading = {name: getattr(options, name) for name in READING_FLAGS if getattr(options, name)}
        manifest = replace(
            manifest,
            dataset_key=dataset_key(options.dataset_name) if options.action_column else None,
            reading=reading | {"dataset_revision": listing.commit, "action_shift": listing.action_shift},
            default_caption=None if all(each.has_own_caption for each in samples) else options.default_caption,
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
        successes=columns("successes"),
        aligned={column: "video" if column in clips[0].aligned else "array" for column in per_frame},
        extra_names=dict(samples[0].extra_names) if per_frame else None,
        cameras=list(cameras.values()),
        tiled=len(samples[0].cameras) > 1,
    )
