"""Fill a cache with the latents and the text features that it lacks, one encoder in memory at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save

from cosmos25.data.cache.folder import CacheFolder
from cosmos25.data.cache.plan import CacheOptions, FileNames
from cosmos25.data.clips.buckets import Bucket
from cosmos25.data.clips.clip import Clip, read_clips
from cosmos25.data.workers import Team
from cosmos25.errors import fail
from cosmos25.model import encoders

VAE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
BATCH_PIXELS = 2**16
MAX_BATCH = 8


def decode_clips(
    clips: Sequence[Clip], failures: dict[str, str], team: Team, threads: int, *, strict: bool
) -> Iterator[tuple[Clip, np.ndarray]]:
    """Decode ahead of the reader. The cause of each clip that fails goes into `failures`, by its pixels' key."""
    for clip, pixels in team.progress(read_clips(clips, threads), "Clips", len(clips), "clip"):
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


def write_text(
    captions: Sequence[str], cache: CacheFolder, names: FileNames, model_dir: Path, team: Team, *, raw: bool
) -> None:
    try:
        with closing(encoders.encode_prompts(model_dir, captions, team.device, project=not raw)) as features:
            counted = team.progress(features, "Captions", len(captions), "caption")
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
