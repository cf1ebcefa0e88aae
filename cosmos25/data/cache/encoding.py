"""Fill a cache with the latents and the text features that it lacks, one encoder in memory at a time."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby, islice
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from safetensors.torch import save

from cosmos25.data.cache import report, truth
from cosmos25.data.cache.checking import damage_of
from cosmos25.data.cache.folder import LOOKS, TRUNCATIONS, CacheFolder
from cosmos25.data.cache.plan import CacheOptions, FileNames
from cosmos25.data.clips.buckets import Bucket
from cosmos25.data.clips.clip import Clip, read_clips
from cosmos25.data.frames.shots import look_of
from cosmos25.errors import fail
from cosmos25.model import encoders
from cosmos25.ranks import join_processes, on_all, on_main, our_part, progress

VAE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
BATCH_PIXELS = 2**16
MAX_BATCH = 8
Item = TypeVar("Item")


class Filler:
    """Call its methods, but for `truncated`, in every process. A dry run may lack `model_dir`."""

    def __init__(
        self,
        cache: CacheFolder,
        names: FileNames,
        model_dir: Path | None,
        options: CacheOptions,
        threads: int,
    ) -> None:
        self.cache, self.names, self.model_dir = cache, names, model_dir
        self.options, self.threads = options, threads
        self.looks: dict[str, str] = cache.read_json(LOOKS)

    def missing(self, by_file: dict[str, Item], tensor: str) -> list[Item]:
        def is_sound(name: str) -> bool:
            return damage_of(self.cache.folder / name, tensor, whole=True) is None

        # One process looks, so that all agree even while another is already writing.
        lacking = on_main(lambda: self.cache.lacking(by_file, is_sound, remember=not self.options.dry_run))
        return [item for name, item in by_file.items() if name in lacking]

    def encode_clips(self, new_clips: list[Clip], clips: list[Clip]) -> dict[str, str]:
        """Return the cause of each clip that could not be decoded. A dry run only decodes."""
        options, cache = self.options, self.cache
        truths = {} if options.dry_run else self._missing_truths(clips)
        new_keys = {clip.pixels_key for clip in new_clips}
        by_bucket = defaultdict(list)
        for clip in [*new_clips, *(clip for key, clip in truths.items() if key not in new_keys)]:
            by_bucket[clip.bucket].append(clip)
        share = [clip for bucket in sorted(by_bucket) for clip in our_part(by_bucket[bucket])]

        def to_encode(decoded: Iterable[tuple[Clip, np.ndarray]]) -> Iterator[tuple[Clip, np.ndarray]]:
            for clip, pixels in decoded:
                self.looks[clip.pixels_key] = look_of(pixels)
                if clip.pixels_key in truths:
                    cache.write(truth.truth_file(self.names.latent_file(clip)), truth.lossless_video(pixels, clip.fps))
                if clip.pixels_key in new_keys:
                    yield clip, pixels

        def encode_share() -> dict[str, str]:
            failures: dict[str, str] = {}
            stop_early = options.strict and not options.dry_run
            decoded = to_encode(decode_clips(share, failures, self.threads, strict=stop_early))
            if self.model_dir and not options.dry_run:
                decoded = report.saving_thumbnails(decoded, report.choose_shown(clips), cache)
                write_latents(decoded, cache, self.names, self.model_dir, join_processes().device, options)
            else:
                for _ in decoded:
                    pass
            return failures

        failures = {key: cause for some in on_all(encode_share) for key, cause in some.items()}
        self.looks = {key: look for some in on_all(lambda: self.looks) for key, look in some.items()}
        return failures

    def encode_captions(self, captions: list[str]) -> None:
        if (model_dir := self.model_dir) and not self.options.dry_run:
            share, raw = our_part(captions), self.options.raw_text
            on_all(lambda: write_text(share, self.cache, self.names, model_dir, raw=raw))

    def truncated(self, captions: list[str]) -> set[str]:
        """The captions that are cut. Remembered, as counting tokens would be most of a run that encodes nothing."""
        if self.model_dir is None:
            return set()
        files = {caption: self.names.text_file(caption) for caption in captions}
        is_cut = self.cache.read_json(TRUNCATIONS)
        if unknown := [caption for caption in captions if files[caption] not in is_cut]:
            cut = encoders.truncated_prompts(self.model_dir, unknown)
            is_cut |= {files[caption]: caption in cut for caption in unknown}
            if not self.options.dry_run:
                self.cache.write(TRUNCATIONS, json.dumps(is_cut).encode())
        return {caption for caption in captions if is_cut[files[caption]]}

    def _missing_truths(self, clips: list[Clip]) -> dict[str, Clip]:
        wanted = {truth.truth_file(self.names.latent_file(clip)): clip for clip in truth.choose_truth(clips)}

        def is_sound(name: str) -> bool:
            return truth.read_truth(self.cache.folder, self.names.index_row(wanted[name])) is not None

        lacking = on_main(lambda: self.cache.lacking(wanted, is_sound, remember=True))
        return {clip.pixels_key: clip for name, clip in wanted.items() if name in lacking}


def decode_clips(
    clips: Sequence[Clip], failures: dict[str, str], threads: int, *, strict: bool
) -> Iterator[tuple[Clip, np.ndarray]]:
    """Decode ahead of the reader. The cause of each clip that fails goes into `failures`, by its pixels' key."""
    for clip, pixels in progress(read_clips(clips, threads), "Clips", len(clips), "clip"):
        if isinstance(pixels, np.ndarray):
            yield clip, pixels
        else:
            failures[clip.pixels_key] = str(pixels)
            if strict:
                return


def write_latents(
    decoded: Iterable[tuple[Clip, np.ndarray]],
    cache: CacheFolder,
    names: FileNames,
    model_dir: Path,
    device: torch.device,
    options: CacheOptions,
) -> None:
    """`decoded` is mostly in order of bucket. The VAE is loaded only if there is something to encode."""
    vae = None
    try:
        for bucket, same_shape in groupby(decoded, key=lambda pair: pair[0].bucket):
            size = _batch_size(bucket)
            while batch := list(islice(same_shape, size)):
                if vae is None:
                    vae = encoders.load_vae(model_dir, device, VAE_DTYPES[options.vae_dtype], tiling=options.vae_tiling)
                # Always a full batch: kernels are chosen by shape, and a clip's bits must not depend on its company.
                pixels = np.stack([batch[position % len(batch)][1] for position in range(size)])
                for (clip, _), latents in zip(batch, encoders.encode_clips(vae, pixels), strict=False):
                    _write(cache, names.latent_file(clip), "latents", latents, clip.sample.source)
    except torch.OutOfMemoryError:
        fail("the VAE ran out of memory: pass --vae_tiling, --vae_dtype bf16, or a smaller size to preprocess.py")
    if vae is not None:
        del vae
        encoders.release_memory()


def write_text(captions: Sequence[str], cache: CacheFolder, names: FileNames, model_dir: Path, *, raw: bool) -> None:
    try:
        with closing(
            encoders.encode_prompts(model_dir, captions, join_processes().device, project=not raw)
        ) as features:
            counted = progress(features, "Captions", len(captions), "caption")
            for text, caption in zip(counted, captions, strict=True):
                _write(cache, names.text_file(caption), "text", text, f"the caption {caption[:60]!r}")
    except torch.OutOfMemoryError:
        fail("the text encoder ran out of memory: free the GPU, or run again with CUDA_VISIBLE_DEVICES= to use the CPU")


def _batch_size(bucket: Bucket) -> int:
    """1 at any real size. Tiny clips go together, since for them the cost is in the calls."""
    return max(1, min(MAX_BATCH, BATCH_PIXELS // (bucket.num_frames * bucket.height * bucket.width)))


def _write(cache: CacheFolder, name: str, key: str, tensor: torch.Tensor, origin: str) -> None:
    if not tensor.isfinite().all():
        fail(f"encoding {origin} gave NaN or infinity: the model's weights are damaged, or overflow in this precision")
    cache.write(name, save({key: tensor.contiguous()}))
