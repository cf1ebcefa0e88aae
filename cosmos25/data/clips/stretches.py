"""Keep a sample's clips inside its shots, and out of its black and frozen stretches."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from cosmos25.data.clips.clip import Clip, View
from cosmos25.data.clips.windows import Cutter
from cosmos25.data.frames.shots import DAMAGED, Shots
from cosmos25.data.frames.video import SEGMENT_SLACK
from cosmos25.data.samples import ClipError, Media, Sample, Segment


class Dropped(NamedTuple):
    source: str
    start: float
    end: float
    cause: str


@dataclass(frozen=True)
class ShotCutter:
    cutter: Cutter
    shots: Mapping[Media, Shots]
    split_scenes: bool
    drop_static: bool

    def clips_of(self, sample: Sample, dropped: list[Dropped]) -> list[Clip]:
        """What is left out goes into `dropped`. A ClipError says why nothing is left."""
        views = self.cutter.views_of(sample)
        if any(view.media not in self.shots for view in views):
            return self.cutter.clips_of(sample, views, sample.segment)
        cuts, dead = self._shots_of(views)
        file_end = self.cutter.files[sample.media].facts.seconds_in()
        left_out = []

        def drop(start: float, end: float, cause: str) -> None:
            start, end = max(start, sample.segment.start), min(end, sample.segment.end, file_end)
            if end - start > SEGMENT_SLACK:
                left_out.append(Dropped(sample.source, start, end, cause))

        for span in dead:
            drop(*span)
        clips = []
        shots = _without(sample.segment, cuts)
        for number, shot in enumerate(shots, start=1):
            named = replace(sample, source=f"{sample.source}#shot_{number}") if len(shots) > 1 else sample
            windows = []
            for stretch in _without(shot, ((start, end) for start, end, _ in dead)):
                try:
                    windows += self.cutter.clips_of(named, views, stretch)
                except ClipError:
                    if stretch == sample.segment:
                        raise
                    drop(*stretch, "too short for a clip")
            clips += windows[: self.cutter.max_windows]
        dropped += sorted(left_out)
        if not clips:
            raise ClipError(f"each stretch of it is {' or '.join(sorted({each.cause for each in left_out}))}")
        return clips

    def _shots_of(self, views: tuple[View, ...]) -> Shots:
        """In the first camera's time: a cut in any camera, and what is dead in all."""
        cuts, dead = self.shots[views[0].media]
        for view in views[1:]:
            shift = views[0].segment.start - view.segment.start
            other = self.shots[view.media]
            cuts = cuts + [(end + shift, start + shift) for end, start in other.cuts]
            overlaps = ((max(a, c + shift), min(b, d + shift), why) for a, b, why in dead for c, d, _ in other.dead)
            dead = [span for span in overlaps if span[0] < span[1]]
        dead = [span for span in dead if self.drop_static or span[2] == DAMAGED]
        return Shots(cuts if self.split_scenes else [], dead)


def _without(segment: Segment, gaps: Iterable[tuple[float, float]]) -> list[Segment]:
    """The pieces of a segment that the gaps leave. A gap of no length still parts it."""
    pieces, start = [], segment.start
    for gap_start, gap_end in sorted(gaps):
        if gap_end > start + SEGMENT_SLACK and gap_start < segment.end - SEGMENT_SLACK:
            if gap_start > start + SEGMENT_SLACK:
                pieces.append(Segment(start, gap_start))
            start = gap_end
    return [*pieces, Segment(start, segment.end)] if start < segment.end - SEGMENT_SLACK else pieces
