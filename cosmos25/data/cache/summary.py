"""Say what a run made, or would make."""

import math
from collections import Counter
from typing import NamedTuple

from cosmos25.data.cache.plan import CachePlan, latent_bytes, printable, skip_line
from cosmos25.data.clip import Bucket, Clip
from cosmos25.data.frames.shots import BLACK, FROZEN
from cosmos25.model.clip_shape import TEXT_TOKENS
from cosmos25.storage.outputs import free_bytes, size_text

NAMES_SHOWN = 20
CAPTION_CHARACTERS_SHOWN = 80
SMALL_SHARE = 0.25


class Summary(NamedTuple):
    facts: str
    warnings: list[str]

    @property
    def text(self) -> str:
        return "\n".join([self.facts, *(f"WARNING: {warning}" for warning in self.warnings)])


class PlanDescription:
    """What the summary and the report say of a plan."""

    def __init__(self, plan: CachePlan) -> None:
        self.plan = plan
        self.empty_captions = {"", plan.manifest.trigger_word or ""}
        self.seconds_used = _seconds_covered(plan.clips)
        kinds = (plan.static_kinds.get(clip.pixels_key) for clip in plan.clips)
        self.kind_counts = Counter(kind for kind in kinds if kind is not None)
        self.static_count = self.kind_counts[BLACK] + self.kind_counts[FROZEN]

    def summary(self) -> Summary:
        plan = self.plan
        lines = [f"Layout: {plan.layout}", *self.notes(), f"Clips: {len(plan.clips):,}"]
        lines += [f"  {split:<10} {bucket!s:>12} {count:>9,}" for split, bucket, count in self.bucket_counts()]
        if not plan.skipped:
            lines.append("Skipped: 0")
        lines += _section("Segments left out", [": ".join(row) for row in self.dropped_rows()])
        repeated = [f"{count:,} videos: {_shortened(text)}" for text, count in self.repeated_captions().most_common()]
        lines += _section("Repeated captions", repeated)
        if plan.new_aligned:
            lines.append(f"New clips of aligned videos: {len(plan.new_aligned):,}")
        lines.append(self.disk_line())
        verb = "Encoded" if plan.is_built else "Would encode"
        lines.append(f"{verb} {len(plan.new_clips):,} clips and {plan.new_caption_count():,} captions")

        sections = [
            *([warning] for warning in self.warnings()),
            _section("Videos with an empty caption", self.sources_with(self.empty_captions)),
            _section(f"Videos with a caption cut at {TEXT_TOKENS} tokens", self.sources_with(plan.truncated)),
            _section("Skipped", list(map(skip_line, plan.skipped)), most=len(plan.skipped)),
        ]
        return Summary(_paragraph(lines), list(map(_paragraph, filter(None, sections))))

    def warnings(self) -> list[str]:
        warnings = list(filter(None, [self.plan.mostly_skipped(), *self.plan.warnings]))
        if self.static_count:
            counts = self.kind_counts
            warnings.append(
                f"Of {counts.total():,} clips decoded, {counts[BLACK]:,} are black and {counts[FROZEN]:,} are still;"
                " --drop_static leaves out black segments, and frozen ones of a second or more"
            )
        return warnings + (self._footage_lines() if self._uses_little_footage() else [])

    def notes(self) -> list[str]:
        return [*self.plan.notes, *self._robot_lines(), *([] if self._uses_little_footage() else self._footage_lines())]

    def _uses_little_footage(self) -> bool:
        return self.seconds_used < self.plan.footage_seconds / 2

    def bucket_counts(self) -> list[tuple[str, Bucket, int]]:
        counts = Counter((clip.sample.split, clip.bucket) for clip in self.plan.clips)
        rows = [(split, bucket, count) for (split, bucket), count in sorted(counts.items())]
        return sorted(rows, key=lambda row: row[0] != "train")

    def dropped_rows(self) -> list[tuple[str, str]]:
        return [(f"{source}, {start:.2f} to {end:.2f} s", cause) for source, start, end, cause in self.plan.dropped]

    def repeated_captions(self) -> Counter[str]:
        """Captions that several videos share, with the number of videos. Windows of one video do not count."""
        videos = {(clip.source, clip.sample.segment, clip.captions) for clip in self.plan.clips}
        counts = Counter(caption for _, _, captions in sorted(videos) for caption in captions)
        return Counter({text: count for text, count in counts.items() if count > 1 and text not in self.empty_captions})

    def sources_with(self, captions: set[str]) -> list[str]:
        sources = (clip.source for clip in self.plan.clips if captions.intersection(clip.captions))
        return list(dict.fromkeys(sources))

    def disk_line(self) -> str:
        plan = self.plan
        sizes = {
            "latents": sum({clip.pixels_key: latent_bytes(clip) for clip in plan.clips}.values()),
            "text": (len(plan.captions()) + plan.uncaptioned_count()) * plan.caption_bytes,
            "extra data": sum({clip.extra_key: clip.extra_bytes for clip in plan.clips}.values()),
        }
        parts = ", ".join(f"{size_text(size)} of {what}" for what, size in sizes.items() if size)
        line = f"Disk: {size_text(sum(sizes.values()))} ({parts or 'nothing'})"
        if not plan.is_built:
            free = free_bytes(plan.options.output_dir)
            line += f"; {size_text(plan.new_bytes())} needed for what is new, {size_text(free)} free"
        return line

    def _robot_lines(self) -> list[str]:
        manifest = self.plan.manifest
        actions = manifest.actions
        if not actions or manifest.is_guessed:
            return []
        names = ", ".join(actions.names) if actions.names else "none, so they go by position"
        others = {kind: found for kind, found in manifest.robot_columns.items() if kind != "actions"}
        return [
            f"Actions: {actions.size} numbers each, {actions.frame_skip} between one frame and the next,"
            f" at {manifest.fps:g} fps",
            f"Their names: {names}",
            *(f"Also {kind}: {found.columns}" for kind, found in others.items()),
        ]

    def _footage_lines(self) -> list[str]:
        total = self.plan.footage_seconds
        if not total:
            return []
        used = min(self.seconds_used, total)
        share = f"Footage used: {used:,.1f} s of {total:,.1f} s ({used / total:.0%})"
        return ["; ".join([share, *self._footage_advice()])]

    def _footage_advice(self) -> list[str]:
        plan = self.plan
        advice = []
        if (plan.options.max_windows or plan.options.spreads_windows) and self.seconds_used <= plan.footage_seconds / 2:
            advice.append("--max_windows 0 takes all that fits")
        has_windows = len({clip.sample for clip in plan.clips}) < len(plan.clips)
        if (advice or has_windows) and not plan.options.split_scenes and not plan.manifest.actions:
            advice.append("--split_scenes keeps each clip inside one shot")
        return advice


def summarize(plan: CachePlan) -> Summary:
    return PlanDescription(plan).summary()


def advice_on_waste(plan: CachePlan, samples_seen: int) -> str | None:
    """For a run that will take `samples_seen` clips in all; 0 if that is not known."""
    new_count = len(plan.new_clips)
    if not 0 < samples_seen < SMALL_SHARE * new_count:
        return None
    videos = len({clip.source for clip in plan.clips})
    enough = math.ceil(videos * samples_seen / len(plan.clips))
    return (
        f"The run will see only {samples_seen:,} of the {new_count:,} clips that are to be encoded."
        f" --max_samples {enough} --shuffle_seed 0 encodes about as many as it sees"
    )


def _seconds_covered(clips: list[Clip]) -> float:
    """Where windows overlap, the footage counts once."""
    total = 0.0
    previous = None
    for clip in clips:
        if previous and previous.views is clip.views:
            total += min(clip.seconds, clip.start_seconds - previous.start_seconds)
        elif clip.bucket.num_frames > 1:
            total += clip.seconds
        previous = clip if clip.bucket.num_frames > 1 else None
    return total


def _shortened(caption: str) -> str:
    if len(caption) <= CAPTION_CHARACTERS_SHOWN:
        return caption
    return caption[: CAPTION_CHARACTERS_SHOWN - 1] + "…"


def _section(title: str, entries: list[str], most: int = NAMES_SHOWN) -> list[str]:
    """Nothing, if there are no entries."""
    lines = [f"{title}: {len(entries):,}"] if entries else []
    lines += [f"  {entry}" for entry in entries[:most]]
    if len(entries) > most:
        lines.append(f"  and {len(entries) - most:,} more")
    return lines


def _paragraph(lines: list[str]) -> str:
    return "\n".join(map(printable, lines))
