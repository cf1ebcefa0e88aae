"""Cut a sample into clips that lie inside its shots, and outside its static segments."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from cosmos25.data.clip import Clip
from cosmos25.data.frames.shots import DAMAGED, Shots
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
    dropped: list[Dropped] = field(default_factory=list)  # what has been left out so far

    def clips_of(self, sample: Sample) -> list[Clip]:
        """A ClipError says why nothing is left."""
        views = self.cutter.views_of(sample)
        if any(view.media not in self.shots for view in views):
            return self.cutter.clips_of(sample, views)
        lead, *others = views
        cuts, static = self._shots_of(lead, others)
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

    def _shots_of(self, lead: View, others: list[View]) -> Shots:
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
            static = [(start, end, kind) for start, end, kind in static if kind == DAMAGED]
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
