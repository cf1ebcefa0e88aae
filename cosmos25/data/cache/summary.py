"""Say what a run made, or would make."""

import json
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from cosmos25.data.cache.plan import ClipPlan
from cosmos25.data.clip import Bucket, Clip
from cosmos25.data.frames.shots import BLACK, FROZEN
from cosmos25.model.clip_shape import FRAMES_PER_LATENT, TEXT_TOKENS
from cosmos25.storage.outputs import size_text

LATENT_CHANNELS, VAE_SHRINK = 16, 8
RELEASED_TEXT_WIDTHS = {True: 100_352, False: 1024}  # raw, and projected
NAMES_SHOWN = 20
SMALL_SHARE = 0.25
PARTICULARS = re.compile(r"\S*(\d|/|\.\w|'\w*')\S*")  # numbers and names, in which skips of one cause differ


@dataclass
class Summary(ClipPlan):
    new_clips: list[Clip]
    new_videos: list[Clip]  # aligned ones
    new_captions: list[str]
    truncated: set[str]
    looks: dict[str, str]  # By a clip's pixels' key: black, frozen or neither.
    text_bytes: int  # Of one caption's features.
    free_bytes: int
    train_index: str | None = None  # The index's file for the train split, if it can be known yet.

    @property
    def empty(self) -> set[str]:
        """What an empty caption has become: nothing, or the trigger word alone."""
        return {"", self.manifest.get("trigger_word", "")}

    def bucket_counts(self) -> list[tuple[str, Bucket, int]]:
        counts = Counter((clip.sample.split, clip.bucket) for clip in self.clips)
        order = sorted(counts, key=lambda key: (key[0] != "train", key))
        return [(split, bucket, counts[split, bucket]) for split, bucket in order]

    def new_bytes(self) -> int:
        """The disk that this run takes, or would take, beyond what the cache held."""
        return bytes_needed(self.new_clips, self.new_caption_count(), self.text_bytes)

    def new_caption_count(self) -> int:
        return len(self.new_captions) + self.uncaptioned_count()

    def uncaptioned_count(self) -> int:
        """Only a dry run leaves captions for a model to write."""
        return sum(not clip.sample.captions for clip in self.clips)

    def repeated(self) -> Counter[str]:
        """Captions that several videos share, with the number of videos. Windows of one video do not count."""
        videos = {(clip.sample.source, clip.sample.segment, clip.sample.captions) for clip in self.clips}
        counts = Counter(caption for *_, captions in sorted(videos) for caption in captions)
        return Counter({caption: count for caption, count in counts.items() if count > 1 and caption not in self.empty})

    def sources_with(self, captions: set[str]) -> list[str]:
        samples = (clip.sample for clip in self.clips)
        return list(dict.fromkeys(sample.source for sample in samples if captions.intersection(sample.captions)))

    def disk_line(self) -> str:
        latents = sum({clip.pixels_key: latent_bytes(clip) for clip in self.clips}.values())
        text = (len(self.captions()) + self.uncaptioned_count()) * self.text_bytes
        extra = sum({clip.extra_file: clip.extra_bytes for clip in self.clips}.values())
        parts = [f"{size_text(latents)} of latents", f"{size_text(text)} of text"]
        parts += [f"{size_text(extra)} of extra data"] if extra else []
        line = f"Disk: {size_text(latents + text + extra)} ({', '.join(parts)})"
        if self.options.dry_run:
            line += f"; {size_text(self.new_bytes())} needed for what is new, {size_text(self.free_bytes)} free"
        return line

    def action_lines(self) -> list[str]:
        if not (actions := self.manifest.get("actions")) or "is_guessed" in self.manifest:
            return []
        rate, skip = self.manifest["fps"], actions["frame_skip"]
        return [
            f"Actions: {actions['size']} numbers each, {skip} between one frame and the next, at {rate:g} fps",
            f"Their names: {', '.join(actions['names'] or ['none, so they go by position'])}",
            *(
                f"Also {kind}: {self.manifest[kind]['columns']}"
                for kind in ("states", "rewards")
                if kind in self.manifest
            ),
        ]

    def dead_clips(self) -> Counter[str]:
        return Counter(look for clip in self.clips if (look := self.looks.get(clip.pixels_key)))

    def footage_advice(self) -> str:
        advice = ""
        if self.options.max_windows and seconds_covered(self.clips) <= self.footage_seconds / 2:
            advice += "; --max_windows 0 takes all that fits"
        has_windows = len({id(clip.views) for clip in self.clips}) < len(self.clips)
        if (advice or has_windows) and not self.options.split_scenes and "actions" not in self.manifest:
            advice += "; --split_scenes keeps each clip inside one shot"
        return advice

    def footage_lines(self) -> list[str]:
        lines = []
        if self.footage_seconds:
            used = min(seconds_covered(self.clips), self.footage_seconds)
            share = f"{used:,.1f} s of {self.footage_seconds:,.1f} s ({used / self.footage_seconds:.0%})"
            lines.append(f"Footage used: {share}{self.footage_advice()}")
        if dead := self.dead_clips():
            known = sum(clip.pixels_key in self.looks for clip in self.clips)
            lines.append(
                f"Of {known:,} clips looked at, {dead[BLACK]:,} are black and {dead[FROZEN]:,} are still;"
                " --drop_static leaves out black stretches, and frozen ones of a second or more"
            )
        return lines

    def alarm(self) -> str | None:
        """A sentence, if most of the dataset is skipped for one cause."""
        skips = {skip.source: skip for skip in self.skipped[self.replaced_skips :]}
        kept = {clip.sample.source for clip in self.clips}
        by_cause = defaultdict(list)
        for source in sorted(skips.keys() - kept):
            by_cause[PARTICULARS.sub("", skips[source].cause)].append(skips[source])
        alike, total = max(by_cause.values(), key=len, default=[]), len(kept | skips.keys())
        if 2 * len(alike) <= total:
            return None
        source, cause, _ = alike[0]
        return printable(f"Most of the data is skipped: {len(alike):,} of {total:,} videos, such as {source}: {cause}")

    def needs_attention(self) -> bool:
        return bool(self.skipped or self.dead_clips() or seconds_covered(self.clips) < self.footage_seconds / 2)

    def dropped_rows(self) -> list[tuple[str, str]]:
        return [(f"{source}, {start:.2f} to {end:.2f} s", cause) for source, start, end, cause in self.dropped]

    def __str__(self) -> str:
        lines = [
            *filter(None, [self.alarm()]),
            f"Layout: {self.layout}",
            *self.notes,
            *self.action_lines(),
            *self.footage_lines(),
            f"Clips: {len(self.clips):,}",
        ]
        lines += [f"  {split:<10} {bucket!s:>12} {count:>9,}" for split, bucket, count in self.bucket_counts()]
        lines += [f"Skipped: {len(self.skipped):,}", *(f"  {source}: {cause}" for source, cause, _ in self.skipped)]
        lines += _section("Stretches left out", [": ".join(row) for row in self.dropped_rows()]) if self.dropped else []
        repeated = [f"{count:,} videos: {_shortened(caption)}" for caption, count in self.repeated().most_common()]
        lines += _section("Videos with an empty caption", self.sources_with(self.empty))
        lines += _section("Repeated captions", repeated)
        lines += _section(f"Videos with a caption cut at {TEXT_TOKENS} tokens", self.sources_with(self.truncated))
        lines += [f"New clips of aligned videos: {len(self.new_videos):,}"] if self.new_videos else []
        verb = "Would encode" if self.options.dry_run else "Encoded"
        lines += [self.disk_line(), f"{verb} {len(self.new_clips):,} clips and {self.new_caption_count():,} captions"]
        return "\n".join(map(printable, lines))


def advice_on_waste(plan: ClipPlan, new_count: int, samples_seen: int) -> str | None:
    if not 0 < samples_seen < SMALL_SHARE * new_count:
        return None
    videos = math.ceil(len({clip.sample.source for clip in plan.clips}) * samples_seen / len(plan.clips))
    return (
        f"The run will see only {samples_seen:,} of the {new_count:,} clips that are to be encoded."
        f" --max_samples {videos} --shuffle_seed 0 encodes about as many as it sees"
    )


def seconds_covered(clips: list[Clip]) -> float:
    """Where windows overlap, the footage counts once."""
    total = 0.0
    for before, clip in zip([None, *clips], clips, strict=False):
        step = clip.start_seconds - before.start_seconds if before and before.views is clip.views else math.inf
        total += min(clip.seconds, step) if clip.bucket.num_frames > 1 else 0
    return total


def latent_bytes(clip: Clip) -> int:
    """Those of an aligned video are kept twice: on their own, and in the clip's file of extra data."""
    num_frames, height, width = clip.bucket
    frames = (num_frames - 1) // FRAMES_PER_LATENT + 1
    return 4 * LATENT_CHANNELS * frames * height * width // VAE_SHRINK**2 * (1 + 2 * len(clip.aligned))


def caption_bytes(model_dir: Path | None, *, raw: bool) -> int:
    """Without a folder, those of NVIDIA's models."""
    if model_dir is None:
        return TEXT_TOKENS * RELEASED_TEXT_WIDTHS[raw] * 2
    transformer, encoder = (
        json.loads((model_dir / part / "config.json").read_bytes()) for part in ("transformer", "text_encoder")
    )
    width = transformer["crossattn_proj_in_channels" if raw else "encoder_hidden_states_channels"]
    dtype = encoder.get("dtype") or encoder.get("torch_dtype") or "bfloat16"
    return TEXT_TOKENS * width * (4 if dtype == "float32" else 2)


def bytes_needed(clips: list[Clip], caption_count: int, text_bytes: int) -> int:
    return sum(latent_bytes(clip) + clip.extra_bytes for clip in clips) + caption_count * text_bytes


def printable(text: str) -> str:
    """Spell out control characters, so that a name or a caption cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _shortened(caption: str) -> str:
    return caption if len(caption) <= 80 else caption[:79] + "…"


def _section(title: str, entries: list[str]) -> list[str]:
    more = [f"  and {len(entries) - NAMES_SHOWN:,} more"] if len(entries) > NAMES_SHOWN else []
    return [f"{title}: {len(entries):,}", *(f"  {entry}" for entry in entries[:NAMES_SHOWN]), *more]
