"""Decide which clips a cache will hold."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from cosmos25.data.cache.extras import with_extra_files
from cosmos25.data.cache.folder import CacheFolder
from cosmos25.data.cache.inspection import Inspector
from cosmos25.data.clip import Bucket, Clip
from cosmos25.data.flags import check_clip_flags
from cosmos25.data.frames.decoding import TRAINED_FPS
from cosmos25.data.frames.video import Facts
from cosmos25.data.samples import WHOLE_VIDEO, ClipError, DatasetOptions, ImageSequence, Listing, Media, Numbers, Skip
from cosmos25.data.windows import Cutter, Dropped, Inspected, ShotCutter, choose_frame_skip, media_of, own_rate
from cosmos25.errors import InputError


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
    push_to_hub: bool = False

    @property
    def threads(self) -> int:
        if self.num_workers is not None:
            return self.num_workers
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(1, min(8, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def options_from_flags(flags: Mapping[str, Any]) -> tuple[DatasetOptions, CacheOptions]:
    """From flags as typed, of preprocess.py or of a trainer. One that is absent or None takes its default."""
    check_clip_flags(flags)
    given = {flag: value for flag, value in flags.items() if value is not None} | {"revision": flags.get("revision")}
    given["max_windows"] = given.get("max_windows", 0 if given.get("action_column") else 1) or None

    def values_for(options: type) -> dict[str, Any]:
        return {each.name: given[each.name] for each in fields(options) if each.name in given}

    return DatasetOptions(**values_for(DatasetOptions)), CacheOptions(**values_for(CacheOptions))


@dataclass
class ClipPlan:
    options: CacheOptions
    layout: str
    notes: list[str]
    clips: list[Clip]
    skipped: list[Skip]
    dropped: list[Dropped]
    footage_seconds: float  # Of all that could be read.
    manifest: dict[str, Any]  # What it says of the clips: their rate, actions and extras.
    replaced_skips: int

    def captions(self) -> dict[str, None]:
        """Each once, in order."""
        return dict.fromkeys(caption for clip in self.clips for caption in clip.sample.captions)

    def aligned_clips(self) -> list[Clip]:
        return [video for clip in self.clips for video in clip.aligned.values()]

    def skip(self, failures: Mapping[str, str]) -> None:
        """Take out the clips that could not be decoded. `failures` has their causes, by their pixels' key."""
        clips, self.clips = self.clips, []
        for clip in clips:
            where = f"the clip from {clip.start_seconds:g} s: " if clip.start_seconds else ""
            videos = {where: clip} | {f"{where}its {name}: ": video for name, video in clip.aligned.items()}
            causes = [
                label + failures[video.pixels_key] for label, video in videos.items() if video.pixels_key in failures
            ]
            if causes:
                self.skipped.append(Skip(clip.sample.source, causes[0], clip.sample.split))
            else:
                self.clips.append(clip)


def plan_clips(listing: Listing, dataset: DatasetOptions, options: CacheOptions, cache: CacheFolder) -> ClipPlan:
    """It writes nothing, unless inspecting takes so long that its findings are worth keeping from a kill."""
    inspector = Inspector(cache, options.threads)
    if listing.is_here:
        files = inspector.inspect(media_of(listing.samples, options.fps))
    else:
        files = _stand_in_for_footage(listing, options)
    cutter = _cutter(files, listing, dataset, options)
    shots = inspector.shots(files) if listing.is_here and (options.split_scenes or options.drop_static) else {}
    shot_cutter = ShotCutter(cutter, shots, options.split_scenes, options.drop_static)

    clips, cut_short = [], []
    dropped: list[Dropped] = []
    skipped, seconds = listing.skipped, 0.0
    for sample in listing.samples:
        try:
            for tile in sample.videos:
                if cause := inspector.failures.get(tile.media):
                    raise ClipError(cause if tile.media == sample.media else f"its {tile.name}: {cause}")
            facts = files[sample.media].facts
            seconds += facts.seconds_in(sample.segment)
            windows = map(cutter.with_aligned_videos, shot_cutter.clips_of(sample, dropped))
            clips += list(with_extra_files(windows) if dataset.value_columns and listing.is_here else windows)
            if facts.seconds_in() + 2 * facts.last_duration < sample.segment.end < math.inf:
                cut_short.append(sample.source)
        except ClipError as error:
            skipped.append(Skip(sample.source, str(error), sample.split))
    listing.note_files(cut_short, "Stretches that are said to end past the end of their file")
    manifest = _describe(clips, cutter, listing, dataset)
    return ClipPlan(
        options, listing.layout, listing.notes, clips, skipped, dropped, seconds, manifest, listing.replaced_skips
    )


def _stand_in_for_footage(listing: Listing, options: CacheOptions) -> dict[Media, Inspected]:
    """Give each sample a blank video of its stated length, or else just long enough for a clip."""
    frames, height, width = options.buckets[0]
    counted = "by the stated lengths" if all(each.length for each in listing.samples) else "as one for each video"
    listing.notes.append(f"Clips are counted {counted}, and all as new. No footage is checked")
    files: dict[Media, Inspected] = {}
    for sample in listing.samples:
        count = sample.length or frames
        rate = sample.fps = (sample.length and sample.fps) or options.fps or TRAINED_FPS
        sample.media, sample.segment, sample.tiles, sample.aligned_videos = ImageSequence((), rate), WHOLE_VIDEO, (), ()
        sample.robot = {
            kind: Numbers(np.broadcast_to(rows[0], (count, rows.shape[1])), names)
            for kind, (rows, names) in sample.robot.items()
        }
        facts = Facts(height, width, (count - 1) / rate, 1 / rate, frame_count=count)
        files[sample.media] = Inspected(sample.source, facts)
    return files


def _cutter(files: dict[Media, Inspected], listing: Listing, dataset: DatasetOptions, options: CacheOptions) -> Cutter:
    fps, frame_skip = float(options.fps or TRAINED_FPS), None
    if dataset.action_column:
        for kind in dataset.robot_columns.keys() & {*dataset.extra_column, *dataset.aligned_column}:
            raise InputError(
                f"the cache keeps --{kind[:-1]}_column under the name {kind}, so no other column can have it too"
            )
        if any(bucket.num_frames == 1 for bucket in options.buckets):
            raise InputError(
                "an action leads from one frame to the next: pass --num_frames 5 or more with --action_column"
            )
        rates = [own_rate(sample, files[sample.media].facts) for sample in listing.samples if sample.media in files]
        fps, frame_skip = choose_frame_skip([rate for rate in rates if rate] or [fps], options.fps, listing.notes)
    return Cutter(
        files,
        options.buckets,
        fps,
        options.max_windows,
        options.window_stride,
        frame_skip,
        stretch=listing.action_scale is not None,  # NVIDIA's recipe for Bridge resizes, and does not crop.
    )


def _describe(clips: list[Clip], cutter: Cutter, listing: Listing, dataset: DatasetOptions) -> dict[str, object]:
    description: dict[str, object] = {"fps": int(cutter.fps) if cutter.fps.is_integer() else cutter.fps}
    if trigger_word := (dataset.trigger_word or "").strip():
        description["trigger_word"] = trigger_word
    if dataset.extra_column:
        description["extras"] = list(dataset.extra_column)
    samples = [clip.sample for clip in clips]
    for kind, columns in dataset.robot_columns.items() if samples else ():
        description[kind] = {
            "columns": list(columns),
            "size": samples[0].robot[kind].rows.shape[1],
            "names": next((list(names) for sample in samples if (names := sample.robot[kind].names)), None),
            "frame_skip": cutter.frame_skip if kind == "actions" else 1,
            "scale": list(listing.action_scale) if listing.action_scale and kind == "actions" else None,
        }
    if len({frozenset(clip.aligned) for clip in clips}) > 1:
        raise InputError(
            "an --aligned_column holds videos for some clips and arrays for others: give all clips one kind"
        )
    carried = [*dataset.extra_column, *dataset.aligned_column]
    if clips and (per_frame := [name for name in carried if name in samples[0].per_frame]):
        description["aligned"] = dict.fromkeys(per_frame, "array") | dict.fromkeys(clips[0].aligned, "video")
        description["extra_names"] = samples[0].extra_names
    if cameras := {tile.name: cutter.files[tile.media].facts for sample in samples for tile in sample.tiles}:
        description["cameras"] = [
            {"name": name, "height": round(facts.height), "width": round(facts.width)}
            for name, facts in cameras.items()
        ]
        description["tiled"] = len(samples[0].tiles) > 1
    if listing.commit:
        description["dataset_commit"] = listing.commit
    if not listing.is_here and not all(sample.length for sample in samples):
        description["is_guessed"] = True
    if cutter.stretch:
        description["framing"] = "resize"
    return description
