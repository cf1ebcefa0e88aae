"""Decode clips, and write their latents and their captions' features, with one encoder in memory at a time."""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, groupby, islice
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save

from cosmos25.data.cache.folder import CacheFolder
from cosmos25.data.cache.ground_truth import lossless_video, truth_file
from cosmos25.data.cache.options import CacheOptions
from cosmos25.data.cache.plan import CachePlan
from cosmos25.data.cache.report import choose_shown, save_thumbnail
from cosmos25.data.clip import Bucket, Clip
from cosmos25.data.frames.shots import static_kind
from cosmos25.data.samples import ClipError
from cosmos25.errors import InputError
from cosmos25.model import encoders
from cosmos25.ranks import progress

logger = logging.getLogger(__name__)
BYTES_A_PIXEL = {"fp32": 22_000, "bf16": 13_000}  # of one frame: what the allocator reserves for the Wan VAE
DRIVER_BYTES = 2**30
VAE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
BATCH_PIXELS = 2**16
MAX_BATCH_SIZE = 8
Decoded = tuple[Clip, np.ndarray]


def with_vae_that_fits(options: CacheOptions, buckets: Collection[Bucket], device: torch.device) -> CacheOptions:
    """Unless that is typed or stored: fp32, or else bf16 as in NVIDIA's own training, and then in tiles."""
    if options.vae_dtype or options.vae_tiling or device.type != "cuda":
        return replace(options, vae_dtype=options.vae_dtype or "fp32")
    pixels = max((bucket.height * bucket.width for bucket in buckets), default=0)
    room = torch.cuda.get_device_properties(device).total_memory - DRIVER_BYTES
    if pixels * BYTES_A_PIXEL["fp32"] < room:
        return replace(options, vae_dtype="fp32")
    is_tiled = pixels * BYTES_A_PIXEL["bf16"] >= room
    logger.info(f"To fit the GPU, the VAE works in bf16{', and in tiles' if is_tiled else ''}")
    return replace(options, vae_dtype="bf16", vae_tiling=is_tiled)


@dataclass
class DecodeLog:
    """What decoding has shown of each clip, by its pixels_key."""

    static_kinds: dict[str, str] = field(default_factory=dict)
    errors: dict[str, ClipError] = field(default_factory=dict)

    def decode(self, plan: CachePlan, clips: Sequence[Clip], *, stop_at_error: bool = False) -> Iterator[Decoded]:
        for clip, pixels in progress(plan.read_clips(clips), "Clips", len(clips), "clip"):
            if isinstance(pixels, ClipError):
                self.errors[clip.pixels_key] = pixels
                if stop_at_error:
                    return
            else:
                self.static_kinds[clip.pixels_key] = static_kind(pixels)
                yield clip, pixels


def check_clips(plan: CachePlan, clips: Sequence[Clip]) -> DecodeLog:
    log = DecodeLog()
    for _ in log.decode(plan, clips):
        pass
    return log


@dataclass
class Encoder:
    plan: CachePlan
    cache: CacheFolder
    model_dir: Path
    device: torch.device

    def write_clips(self, clips: Sequence[Clip], needs_truth: set[str]) -> DecodeLog:
        """All that needs a clip's pixels is written on the way, so that it is decoded once."""
        plan = self.plan
        needs_latents = {clip.pixels_key for clip in plan.new_clips + plan.new_aligned}
        needs_thumbnail = needs_latents & {clip.pixels_key for clip in choose_shown(plan.clips)}
        log = DecodeLog()

        def to_encode() -> Iterator[Decoded]:
            for clip, pixels in log.decode(plan, clips, stop_at_error=plan.options.strict):
                if clip.pixels_key in needs_truth:
                    name = truth_file(plan.names.latent_file(clip))
                    self.cache.write(name, lossless_video(pixels, clip.fps))
                if clip.pixels_key in needs_thumbnail:
                    save_thumbnail(clip, pixels, self.cache)
                if clip.pixels_key in needs_latents:
                    yield clip, pixels

        decoded = to_encode()
        first = next(decoded, None)
        if first:  # Only then is the VAE loaded.
            try:
                self._write_latents(chain([first], decoded))
            except torch.OutOfMemoryError:
                raise InputError(
                    "the VAE ran out of memory: pass --vae_tiling, --vae_dtype bf16, or a smaller size to preprocess.py"
                ) from None
            encoders.release_memory()
        return log

    def write_captions(self, captions: Sequence[str]) -> None:
        project = not self.plan.options.raw_text
        try:
            with closing(encoders.encode_prompts(self.model_dir, captions, self.device, project=project)) as features:
                with_bar = progress(features, "Captions", len(captions), "caption")
                for text, caption in zip(with_bar, captions, strict=True):
                    self._write(self.plan.names.text_file(caption), "text", text, f"the caption {caption[:60]!r}")
        except torch.OutOfMemoryError:
            raise InputError(
                "the text encoder ran out of memory: free the GPU, or run again with CUDA_VISIBLE_DEVICES= to use"
                " the CPU"
            ) from None

    def _write_latents(self, decoded: Iterable[Decoded]) -> None:
        """`decoded` is mostly in order of bucket."""
        options = self.plan.options
        dtype = VAE_DTYPES[str(options.vae_dtype)]
        vae = encoders.load_vae(self.model_dir, self.device, dtype, tiling=options.vae_tiling)
        for bucket, same_shape in groupby(decoded, key=lambda pair: pair[0].bucket):
            # 1 at any real size. Tiny clips go together, since for them the cost is in the calls.
            size = max(1, min(MAX_BATCH_SIZE, BATCH_PIXELS // math.prod(bucket)))
            while batch := list(islice(same_shape, size)):
                clips, pixels = zip(*batch, strict=True)
                # Always a full batch: kernels are chosen by shape, and a clip's bits must not depend on its company.
                padded = np.stack(list(islice(cycle(pixels), size)))
                for clip, latents in zip(clips, encoders.encode_clips(vae, padded), strict=False):
                    self._write(self.plan.names.latent_file(clip), "latents", latents, clip.source)

    def _write(self, name: str, key: str, tensor: torch.Tensor, origin: str) -> None:
        if not tensor.isfinite().all():
            raise InputError(
                f"encoding {origin} gave NaN or infinity: the model's weights are damaged, or overflow in this"
                " precision"
            )
        self.cache.write(name, save({key: tensor.contiguous()}))
