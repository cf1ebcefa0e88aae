"""Cut samples into clips: by time or, where actions must line up with frames, by index."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress, product
from pathlib import Path

import numpy as np

from cosmos25.data.buckets import VideoShape, best_bucket
from cosmos25.data.clip import Bucket, Clip, frames_in_segment
from cosmos25.data.frames.decoding import TRAINED_FPS
from cosmos25.data.frames.video import SEGMENT_SLACK, VideoInfo, evenly_spaced, frame_times, probe, too_short
from cosmos25.data.keys import RECIPE_VERSION, content_key, file_stamp
from cosmos25.data.samples import WHOLE_VIDEO, ClipError, ImageSequence, Media, Sample, Segment, View

RATE_SPREAD = 0.1  # A robot's clock wanders from one episode to the next.


def media_of(samples: Iterable[Sample], fps: float | None) -> list[Media]:
    """Each file once. Images that state no rate are set to play at `fps`."""
    files = dict.fromkeys(view.media for sample in samples for view in sample.videos)
    for media in files:
        if isinstance(media, ImageSequence) and not media.fps:
            media.fps = float(fps or TRAINED_FPS)
    return list(files)


def native_fps(sample: Sample, info: VideoInfo) -> float:
    """The rate that the dataset states, or else the video's mean rate, which is 0 for a single frame."""
    if sample.fps:
        return sample.fps
    if not info.last_seconds:
        return 0.0
    mean = (info.frame_count - 1) / info.last_seconds
    return float(f"{mean:.4g}")


def choose_bucket(buckets: Sequence[Bucket], height: float, width: float, available: int, fps: float) -> Bucket:
    """The nearest aspect, then the longest length that the video fills, then the largest size not enlarged."""

    def distance(bucket: Bucket) -> float:
        return abs(math.log(bucket.width * height / (bucket.height * width)))

    def preference(bucket: Bucket) -> tuple[int, bool, int]:
        fits = bucket.height <= height and bucket.width <= width
        area = bucket.height * bucket.width
        return bucket.num_frames, fits, area if fits else -area

    nearest = min(map(distance, buckets))
    same_aspect = sorted(bucket for bucket in buckets if distance(bucket) < nearest + 1e-9)
    filled = [bucket for bucket in same_aspect if bucket.num_frames <= available]
    if not filled:
        raise ClipError(too_short(available, same_aspect[0].num_frames, fps))
    return max(filled, key=preference)


@dataclass
class Cutter:
    """Its methods raise a ClipError that says why a sample gives no clip."""

    infos: Mapping[Media, VideoInfo]
    buckets: Sequence[Bucket]
    fps: float
    max_windows: int | None = None  # of a segment
    window_stride: int | None = None
    frame_skip: int | None = None  # None takes frames by time.
    resize: bool = False
    spreads_windows: bool = False
    drops_last_reward: bool = False
    has_automatic_buckets: bool = False
    _times: dict[Media, np.ndarray] = field(default_factory=dict)

    def views_of(self, sample: Sample) -> tuple[View, ...]:
        """The sample's cameras, checked against their files and the actions."""
        has_rows = self.frame_skip or sample.per_frame or sample.caption_mask is not None
        counts_frames = bool(has_rows) or len(sample.cameras) > 1
        views = tuple(self._fit_to_file(camera, counts_frames) for camera in sample.cameras)
        if self.frame_skip:
            self._check_actions(sample, views, self.frame_skip)
        return views

    def clips_of(self, sample: Sample, views: tuple[View, ...]) -> list[Clip]:
        """The windows of the first view's segment."""
        infos = [self.infos[view.media] for view in views]
        digests = [info.digest for info in infos]
        bucket = self._bucket_of(views)
        resize = self.resize or len(views) > 1
        key_suffix = self._key_suffix(views, resize)
        clips = []
        for start, frames in self._windows(sample, views, bucket.num_frames):
            clip = Clip(
                sample=sample,
                source=sample.source,
                captions=sample.captions,
                views=views,
                bucket=bucket,
                fps=self.fps,
                start_seconds=start,
                frames=frames,
                aspect=infos[0].width / infos[0].height,
                resize=resize,
                pixels_key=content_key(
                    RECIPE_VERSION, digests[0], views[0].segment, start, bucket, self.fps, *key_suffix
                ),
                digests=digests,
                drops_last_reward=self.drops_last_reward,
            )
            if sample.caption_mask is not None:
                mask = sample.caption_mask.take(clip.frame_numbers(), axis=0, mode="clip")
                clip.captions = tuple(compress(sample.captions, map(any, mask.T)))
            clips.append(clip)
        return clips

    def add_aligned_videos(self, clip: Clip) -> None:
        """They follow the clip frame for frame, whatever rate their files state."""
        for video in clip.sample.aligned_videos:
            view = self._fit_to_file(video, counts_frames=True)
            times = clip.cut(view.times, view.name)
            digest = self.infos[view.media].digest
            clip.aligned[view.name] = replace(
                clip,
                views=(view._replace(times=times),),
                frames=range(len(times)),
                pixels_key=content_key(RECIPE_VERSION, digest, list(times), clip.bucket, clip.resize),
                aligned={},
            )

    def available_frames(self, views: tuple[View, ...]) -> int:
        """How many frames the first view's segment gives before any camera ends."""
        if self.frame_skip:
            return len(_shared_frames(views)[:: self.frame_skip])
        lead, *others = views
        info = self.infos[lead.media]
        end = lead.segment.end
        for view in others:
            last_frame = lead.times[0] + view.times[-1] - view.times[0]
            end = min(end, last_frame + info.last_duration)
        return info.frames_at(self.fps, lead.segment._replace(end=end))

    def shape_of(self, views: tuple[View, ...]) -> VideoShape:
        """Tiles are resized into any bucket, so they go to the one that suits a grid of them."""
        info = self.infos[views[0].media]
        columns = math.ceil(math.sqrt(len(views)))
        rows = math.ceil(len(views) / columns)
        num_frames = sys.maxsize if info.is_still else self.available_frames(views)
        return VideoShape(num_frames, info.height * rows, info.width * columns)

    def _bucket_of(self, views: tuple[View, ...]) -> Bucket:
        buckets = self.buckets
        if self.infos[views[0].media].is_still:
            buckets = [bucket._replace(num_frames=1) for bucket in buckets]
        shape = self.shape_of(views)
        if not self.has_automatic_buckets:
            return choose_bucket(buckets, shape.height, shape.width, shape.num_frames, self.fps)
        if bucket := best_bucket(buckets, shape):
            return bucket
        raise ClipError(too_short(shape.num_frames, min(buckets).num_frames, self.fps))

    def _windows(self, sample: Sample, views: tuple[View, ...], num_frames: int) -> list[tuple[float, range | None]]:
        """When each starts and, if they go by index, its frames."""
        # By default windows lie end to end. With actions, each starts on the last frame of the one before.
        overlap = 1 if self.frame_skip else 0
        stride = self.window_stride or max(1, num_frames - overlap)
        last_start = self.available_frames(views) - num_frames
        starts: Sequence[int] = range(0, last_start + 1, stride)[: self.max_windows]
        if self.spreads_windows and not self.window_stride:
            starts = evenly_spaced(last_start + 1, round(1 + last_start / num_frames))
        lead = views[0]
        if not self.frame_skip:
            return [(lead.segment.start + start / self.fps, None) for start in starts]

        shared = _shared_frames(views)
        firsts = [start * self.frame_skip for start in starts]
        has_outcomes = sample.robot.keys() & {"rewards", "successes"}
        if has_outcomes and not self.max_windows:  # An episode's end is where its success is.
            firsts.append(len(shared) - 1 - (num_frames - 1) * self.frame_skip)
        windows = [shared[first :: self.frame_skip][:num_frames] for first in dict.fromkeys(firsts)]
        return [(float(lead.times[frames[0]]), frames) for frames in windows]

    def _key_suffix(self, views: tuple[View, ...], resize: bool) -> list[tuple[str, object]]:
        """What else the pixels depend on. These words are in the keys of stored caches, so they must not change."""
        settings = {
            "tiles": [(self.infos[view.media].digest, view.segment) for view in views[1:]],
            "frame_skip": self.frame_skip,
            "stretch": resize,
            "reworked": any(self.infos[view.media].is_filtered for view in views),
        }
        return [(name, value) for name, value in settings.items() if value]

    def _fit_to_file(self, view: View, counts_frames: bool) -> View:
        info = self.infos[view.media]
        start, end = view.segment
        starts_too_late = start > SEGMENT_SLACK and info.seconds_in() - start < SEGMENT_SLACK
        if starts_too_late and not info.is_still:
            raise ClipError(f"it starts at {start:g} s, at or past the file's end ({info.seconds_in():g} s)")
        shares_file = view.name and view.segment != WHOLE_VIDEO  # as a robot's episodes may
        if not counts_frames and not shares_file:
            return view
        times = self._frame_times(view.media)
        segment = view.segment
        if shares_file:
            segment = Segment(_snap_to_frame(start, times, info), _snap_to_frame(end, times, info))
        inside = frames_in_segment(view._replace(segment=segment, times=times))
        if not inside:
            raise ClipError(f"it has no frame from {start:g} to {end:g} s")
        return view._replace(segment=segment, times=times[inside.start : inside.stop], file_times=times)

    def _frame_times(self, media: Media) -> np.ndarray:
        if media not in self._times:
            info = self.infos[media]
            if info.is_even:
                self._times[media] = np.linspace(0, info.last_seconds, info.frame_count)
            else:
                self._times[media] = np.array(frame_times(media))
        return self._times[media]

    def _check_actions(self, sample: Sample, views: tuple[View, ...], frame_skip: int) -> None:
        info = self.infos[sample.media]
        if info.is_still:
            raise ClipError("it is a still image, which no action can follow")
        rate = native_fps(sample, info)
        usual = self.fps * frame_skip
        if not math.isclose(rate, usual, rel_tol=RATE_SPREAD):
            raise ClipError(f"it has {rate:g} frames a second where most have {usual:g}, so its actions mean otherwise")
        for view, kind in product(views, sample.robot):
            frames = len(view.times)
            rows = len(sample.robot[kind].rows)
            if kind != "states" and rows not in (frames, frames - 1):
                raise ClipError(f"it has {frames} frames but {rows} {kind}, not {frames - 1} or {frames}")


def whole_clip(
    sample: Sample,
    height: int,
    width: int,
    fps: float,
    frame_skip: int | None,
    resize: bool,
    max_frames: int | None,
) -> Clip:
    """A sample as training saw it, from its first frame on. Without a `frame_skip`, frames go by time."""
    infos = {
        media: _probe_once(media, *(file_stamp(media) if isinstance(media, Path) else ()))
        for media in media_of([sample], fps)
    }
    if frame_skip:
        fps = native_fps(sample, infos[sample.media]) / frame_skip
    cutter = Cutter(infos, [], fps, max_windows=1, frame_skip=frame_skip, resize=resize)
    views = cutter.views_of(sample)
    length = max(2, cutter.available_frames(views))  # One frame is too short, unless it is a still.
    cutter.buckets = [Bucket(min(length, max_frames or length), height, width)]
    (clip,) = cutter.clips_of(sample, views)
    cutter.add_aligned_videos(clip)
    return clip


@lru_cache(maxsize=64)
def _probe_once(media: Media, *stamp: int) -> VideoInfo:
    """Many episodes may share a long file."""
    return probe(media)


def _snap_to_frame(seconds: float, times: np.ndarray, info: VideoInfo) -> float:
    """The stated ends of episodes in one file drift from their frames. As LeRobot does, take the nearest."""
    reach = info.last_duration / 2
    index = np.searchsorted(times, seconds - reach)
    if index < len(times) and SEGMENT_SLACK / 2 < abs(times[index] - seconds) <= reach:
        return float(times[index])
    return seconds


def _shared_frames(views: tuple[View, ...]) -> range:
    """Those of the first view's segment that every camera has."""
    inside = frames_in_segment(views[0])
    shortest = min(len(view.times) for view in views)
    return range(inside.start, min(inside.stop, shortest))
