"""Cut a sample into clips that lie inside its shots, and outside its static segments."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from cosmos25.data.buckets import VideoShape
from cosmos25.data.clip import Clip
from cosmos25.data.frames.shots import BLACK, DAMAGED, FLASH_SECONDS, Shots
from cosmos25.data.frames.video import SEGMENT_SLACK
from cosmos25.data.samples import ClipError, Media, Sample, Segment, View
from cosmos25.data.windows import Cutter


class Dropped(NamedTuple):
    source: str
    start: float
    end: float
    cause: str


@dataclass
class SceneCutter:
    cutter: Cutter
    shots: Mapping[Media, Shots]  # A file that is not among them is taken as it is.
    split_scenes: bool
    drop_static: bool
    avoids_black: bool = False
    dropped: list[Dropped] = field(default_factory=list)  # what has been left out so far

    def longest_shape(self, sample: Sample) -> VideoShape:
        """Of the pieces that clips could be taken from."""
        lead, *others = views = self.cutter.views_of(sample)
        if any(view.media not in self.shots for view in views):
            return self.cutter.shape_of(views)
        cuts, static = self._shots_of(lead, others, self.avoids_black)
        segments = _without(lead.segment, [*cuts, *((start, end) for start, end, _ in static)])
        shapes = [self.cutter.shape_of((lead._replace(segment=segment), *others)) for segment in segments]
        return max(shapes, default=VideoShape(0, 1, 1))

    def clips_of(self, sample: Sample) -> list[Clip]:
        """A ClipError says why nothing is left."""
        views = self.cutter.views_of(sample)
        if any(view.media not in self.shots for view in views):
            return self.cutter.clips_of(sample, views)
        dropped_so_far = len(self.dropped)
        try:
            return self._clips_in_shots(sample, views, self.avoids_black)
        except ClipError:
            if not self.avoids_black or self.is_mostly_black(views[0]):
                raise
        del self.dropped[dropped_so_far:]  # A short video keeps its black beginning, since it would give no clip.
        return self._clips_in_shots(sample, views, avoids_black=False)

    def is_mostly_black(self, view: View) -> bool:
        info = self.cutter.infos[view.media]
        black = [(start, end) for start, end, kind in self.shots[view.media].static if kind == BLACK]
        lit_seconds = sum(map(info.seconds_in, _without(view.segment, black)))
        return lit_seconds < info.seconds_in(view.segment) / 2

    def _clips_in_shots(self, sample: Sample, views: tuple[View, ...], avoids_black: bool) -> list[Clip]:
        lead, *others = views
        cuts, static = self._shots_of(lead, others, avoids_black)
        static_gaps = [(start, end) for start, end, _ in static]
        shots = _without(lead.segment, cuts)
        unusable = list(static)
        clips = []
        for number, shot in enumerate(shots, start=1):
            windows = []
            for segment in _without(shot, static_gaps):
                try:
                    windows += self.cutter.clips_of(sample, (lead._replace(segment=segment), *others))
                except ClipError:
                    if segment == lead.segment:
                        raise
                    unusable.append((*segment, "too short for a clip"))
            if len(shots) > 1:
                for clip in windows:
                    clip.source += f"#shot_{number}"
            clips += windows[: self.cutter.max_windows]

        dropped = self._dropped_from(sample, lead.segment, unusable)
        self.dropped += dropped
        if not clips:
            causes = sorted({each.cause for each in dropped})
            raise ClipError(f"each segment of it is {' or '.join(causes)}")
        return clips

    def _shots_of(self, lead: View, others: list[View], avoids_black: bool) -> Shots:
        """In the first camera's time: a cut in any camera, and what is static in all."""
        cuts, static = self.shots[lead.media]
        for view in others:
            shift = lead.segment.start - view.segment.start
            other = self.shots[view.media]
            cuts = cuts + [(start + shift, end + shift) for start, end in other.cuts]
            overlaps = [
                (max(start, other_start + shift), min(end, other_end + shift), kind)
                for (start, end, kind), (other_start, other_end, _) in product(static, other.static)
            ]
            static = [(start, end, kind) for start, end, kind in overlaps if start < end]
        if not self.split_scenes:
            cuts = []
        if not self.drop_static:
            damaged = [(start, end, kind) for start, end, kind in static if kind == DAMAGED]
            black = [(start, end, kind) for start, end, kind in static if kind == BLACK and end - start > FLASH_SECONDS]
            static = damaged + black if avoids_black else damaged
        return Shots(cuts, static)

    def _dropped_from(self, sample: Sample, whole: Segment, unusable: list[tuple[float, float, str]]) -> list[Dropped]:
        file_end = self.cutter.infos[sample.media].seconds_in()
        dropped = []
        for start, end, cause in unusable:
            start = max(start, whole.start)
            end = min(end, whole.end, file_end)
            if end - start > SEGMENT_SLACK:
                dropped.append(Dropped(sample.source, start, end, cause))
        return sorted(dropped)


def _without(segment: Segment, gaps: Iterable[tuple[float, float]]) -> list[Segment]:
    """The pieces of a segment that the gaps leave. A gap of no length still splits it."""
    pieces = []
    start = segment.start
    for gap_start, gap_end in sorted(map(tuple, gaps)):
        if gap_end > start + SEGMENT_SLACK and gap_start < segment.end - SEGMENT_SLACK:
            if gap_start > start + SEGMENT_SLACK:
                pieces.append(Segment(start, gap_start))
            start = gap_end
    if start < segment.end - SEGMENT_SLACK:
        pieces.append(Segment(start, segment.end))
    return pieces
