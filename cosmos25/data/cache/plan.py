"""What a cache holds, or would hold, and what was left out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from cosmos25.data.cache.file_names import FileNames
from cosmos25.data.cache.index import index_rows, index_table
from cosmos25.data.cache.inspection import Footage
from cosmos25.data.cache.manifest import Manifest
from cosmos25.data.cache.options import CacheOptions
from cosmos25.data.clip import Clip, read_clips
from cosmos25.data.samples import ClipError, Skip
from cosmos25.data.scenes import Dropped
from cosmos25.errors import InputError
from cosmos25.model.clip_shape import FRAMES_PER_LATENT, PIXELS_PER_LATENT, TEXT_TOKENS
from cosmos25.model.files import read_json

LATENT_CHANNELS = 16
RELEASED_RAW_TEXT_WIDTH = 100_352
RELEASED_TEXT_WIDTH = 1024
SKIPS_IN_AN_ERROR = 20


@dataclass
class CachePlan:
    options: CacheOptions
    layout: str
    notes: list[str]
    warnings: list[str]
    manifest: Manifest
    clips: list[Clip]
    skipped: list[Skip]
    replaced_skips: int  # So many of the first skips cost nothing, since --max_samples took others for them.
    dropped: list[Dropped]
    rate_note: str | None  # where the footage is slow
    footage: Footage
    footage_seconds: float  # of all that could be read

    # The builder fills in the rest as it compares the plan with the model and the cache's folder.
    names: FileNames = field(init=False)
    caption_bytes: int = 0  # of one caption's features
    new_clips: list[Clip] = field(default_factory=list)
    new_aligned: list[Clip] = field(default_factory=list)
    new_captions: list[str] = field(default_factory=list)
    truncated: set[str] = field(default_factory=set)  # the captions that the text encoder cuts short
    static_kinds: dict[str, str] = field(default_factory=dict)  # by a clip's pixels_key: black, frozen or neither
    is_built: bool = False

    def captions(self) -> list[str]:
        """Each once, in order."""
        return list(dict.fromkeys(caption for clip in self.clips for caption in clip.captions))

    def aligned_clips(self) -> list[Clip]:
        return [video for clip in self.clips for video in clip.aligned.values()]

    def read_clips(self, clips: Sequence[Clip]) -> Iterator[tuple[Clip, np.ndarray | ClipError]]:
        for clip, pixels in read_clips(clips, self.options.threads):
            self.footage.check_unchanged((view.media for view in clip.views), clip.source)
            yield clip, pixels

    def index_tables(self) -> dict[str, pa.Table]:
        """By split, as the cache's index has them."""
        return {split: index_table(rows) for split, rows in index_rows(self.clips, self.names).items()}

    def uncaptioned_count(self) -> int:
        """Only a preview leaves captions for a model to write."""
        return sum(not clip.captions for clip in self.clips)

    def new_caption_count(self) -> int:
        return len(self.new_captions) + self.uncaptioned_count()

    def new_bytes(self) -> int:
        """The disk that it takes beyond what the cache held."""
        clip_bytes = sum(latent_bytes(clip) + clip.extra_bytes for clip in self.new_clips)
        return clip_bytes + self.new_caption_count() * self.caption_bytes

    def skip_clips(self, errors: Mapping[str, ClipError]) -> None:
        """Take out the clips that could not be decoded. `errors` are by their pixels_key."""
        if not errors:
            return
        kept = []
        for clip in self.clips:
            if error := _error_of(clip, errors):
                self.skipped.append(Skip.from_error(error, clip.source, clip.sample.split))
            else:
                kept.append(clip)
        self.clips = kept
        self.new_clips = [clip for clip in self.new_clips if clip.pixels_key not in errors]
        captions = set(self.captions())
        self.new_captions = [caption for caption in self.new_captions if caption in captions]

    def check_usable(self) -> None:
        lines = [skip_line(skip) for skip in self.skipped[:SKIPS_IN_AN_ERROR]]
        if len(self.skipped) > len(lines):
            lines.append(f"and {len(self.skipped) - len(lines):,} more; preprocess.py --dry_run lists them all")
        lines += filter(None, [self.rate_note])
        if not any(clip.sample.split == "train" for clip in self.clips):
            raise InputError("\n".join([f"{self.options.dataset_name} has no usable clip to train on.", *lines]))
        if self.options.strict and self.skipped:
            raise InputError("\n".join(["--strict allows no clip to be skipped. Fix or remove:", *lines]))
        if (mostly_skipped := self.mostly_skipped()) and not self.options.allow_skipped:
            raise InputError("\n".join([f"{mostly_skipped}. Fix that, or accept it with --allow_skipped:", *lines]))

    def mostly_skipped(self) -> str | None:
        kept = {clip.sample.source for clip in self.clips} | {clip.source for clip in self.clips}
        lost = {skip.source for skip in self.skipped[self.replaced_skips :]} - kept
        num_kept = len({clip.sample.source for clip in self.clips})
        if len(lost) <= num_kept:
            return None
        return f"Most of the data is skipped: {len(lost):,} of {len(lost) + num_kept:,} videos"


def latent_bytes(clip: Clip) -> int:
    """Those of an aligned video are kept twice: on their own, and in the clip's file of extra data."""
    num_frames, height, width = clip.bucket
    latent_frames = (num_frames - 1) // FRAMES_PER_LATENT + 1
    values = LATENT_CHANNELS * latent_frames * height * width // PIXELS_PER_LATENT**2
    copies = 1 + 2 * len(clip.aligned)
    return 4 * values * copies


def caption_bytes(model_dir: Path | None, *, raw: bool) -> int:
    """Without a folder, those of NVIDIA's models."""
    if model_dir is None:
        return 2 * TEXT_TOKENS * (RELEASED_RAW_TEXT_WIDTH if raw else RELEASED_TEXT_WIDTH)
    transformer = read_json(model_dir / "transformer/config.json")
    encoder = read_json(model_dir / "text_encoder/config.json")
    width = transformer["crossattn_proj_in_channels" if raw else "encoder_hidden_states_channels"]
    dtype = encoder.get("dtype") or encoder.get("torch_dtype")
    return (4 if dtype == "float32" else 2) * TEXT_TOKENS * width


def skip_line(skip: Skip) -> str:
    return printable(f"{skip.source}: {skip.cause}")


def printable(text: str) -> str:
    """Spell out control characters, so that a name or a caption cannot steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _error_of(clip: Clip, errors: Mapping[str, ClipError]) -> ClipError | None:
    where = f"the clip from {clip.start_seconds:g} s: " if clip.start_seconds else ""
    if clip.pixels_key in errors:
        return ClipError.from_error(errors[clip.pixels_key], where)
    for name, video in clip.aligned.items():
        if video.pixels_key in errors:
            return ClipError.from_error(errors[video.pixels_key], f"{where}its {name}: ")
    return None
