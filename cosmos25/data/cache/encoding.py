"""Fill a cache with the latents and the text features that it lacks, one encoder in memory at a time."""

import hashlib
import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save

from cosmos25.data.cache import report, truth
from cosmos25.data.cache.checking import damage_of
from cosmos25.data.cache.folder import LOOKS, TRUNCATIONS, CacheFolder, IndexRow, tensor_file
from cosmos25.data.cache.plan import CacheOptions
from cosmos25.data.clip import Clip, read_clips
from cosmos25.data.frames.shots import look_of
from cosmos25.data.keys import RECIPE_VERSION, content_key
from cosmos25.data.threads import Item
from cosmos25.errors import InputError
from cosmos25.model import encoders
from cosmos25.ranks import join_processes, on_all, on_main, our_part, progress

VAE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
BATCH_PIXELS = 2**16
MAX_BATCH = 8


@lru_cache
def _text_file(encoder: str, caption: str) -> str:
    """Neighbouring clips mostly share their caption."""
    return tensor_file("text", content_key(encoder, caption))


class CacheEncoder:
    """Names files by their content, the settings and the weights, and writes those that are missing.

    Call its methods, but for `truncated`, in every process. A dry run may lack `model_dir`.
    """

    def __init__(
        self, cache: CacheFolder, options: CacheOptions, model_dir: Path | None, fingerprints: Mapping[str, str | None]
    ) -> None:
        self.cache, self.options, self.model_dir = cache, options, model_dir
        self.looks: dict[str, str] = cache.read_json(LOOKS)
        tokenizer_files = sorted(filter(Path.is_file, (model_dir / "tokenizer").iterdir())) if model_dir else []
        tokenizer = [hashlib.sha256(path.read_bytes()).hexdigest() for path in tokenizer_files]
        self._video = content_key(fingerprints.get("vae"), options.vae_dtype, options.vae_tiling)
        self._text = content_key(
            RECIPE_VERSION, tokenizer, fingerprints.get("text_encoder"), fingerprints.get("projection")
        )

    def latent_file(self, clip: Clip) -> str:
        return tensor_file("latents", content_key(self._video, clip.pixels_key))

    def text_file(self, caption: str) -> str:
        return _text_file(self._text, caption)

    def extra_file(self, clip: Clip) -> str:
        """The plan names it by its arrays alone, since the latents of aligned videos depend on the VAE."""
        latents = {name: self.latent_file(video) for name, video in clip.aligned.items()}
        return tensor_file("extra", content_key(clip.extra_file, latents)) if latents else str(clip.extra_file)

    def index_row(self, clip: Clip) -> IndexRow:
        return {
            "source": clip.sample.source,
            "caption": clip.sample.captions[0],
            "captions": list(clip.sample.captions),
            "start_seconds": clip.start_seconds,
            **clip.bucket._asdict(),
            "latent_file": self.latent_file(clip),
            "text_files": [self.text_file(caption) for caption in clip.sample.captions],
            **({"extra_file": self.extra_file(clip), "extra_text": clip.extra_text} if clip.extra_file else {}),
        }

    def index_rows(self, clips: Iterable[Clip]) -> dict[str, list[IndexRow]]:
        rows = defaultdict(list)
        for clip in clips:
            rows[clip.sample.split].append(self.index_row(clip))
        return rows

    def missing(self, items: Iterable[Item], file_of: Callable[[Item], str], tensor: str) -> list[Item]:
        by_file = {file_of(item): item for item in items}
        return self._lacking(by_file, lambda name: damage_of(self.cache.folder / name, tensor, whole=True) is None)

    def encode_clips(self, new_clips: list[Clip], clips: list[Clip]) -> dict[str, str]:
        """Return the cause of each clip that could not be decoded, by its pixels' key. A dry run only decodes."""
        options = self.options
        new = {clip.pixels_key: clip for clip in new_clips}
        truths = {} if options.dry_run else {clip.pixels_key: clip for clip in self._missing_truths(clips)}
        shown = {clip.pixels_key for clip in report.choose_shown(clips)}
        by_bucket = defaultdict(list)
        for clip in (new | truths).values():
            by_bucket[clip.bucket].append(clip)
        share = [clip for bucket in sorted(by_bucket) for clip in our_part(by_bucket[bucket])]
        failures = {}

        def to_encode() -> Iterator[tuple[Clip, np.ndarray]]:
            """All else that needs a clip's pixels is done on the way, so that it is decoded once."""
            for clip, pixels in progress(read_clips(share, options.threads), "Clips", len(share), "clip"):
                key = clip.pixels_key
                if not isinstance(pixels, np.ndarray):
                    failures[key] = str(pixels)
                    if options.strict and not options.dry_run:
                        return
                    continue
                self.looks[key] = look_of(pixels)
                if key in truths:
                    self.cache.write(truth.truth_file(self.latent_file(clip)), truth.lossless_video(pixels, clip.fps))
                if key in new and not options.dry_run:
                    if key in shown:
                        report.save_thumbnail(clip, pixels, self.cache)
                    yield clip, pixels

        on_all(self._write_latents, to_encode())
        for looks in on_all(lambda: self.looks):
            self.looks |= looks
        return dict(ChainMap(*on_all(lambda: failures)))

    def encode_captions(self, captions: list[str]) -> None:
        if self.model_dir and not self.options.dry_run:
            on_all(self._write_text, self.model_dir, our_part(captions))

    def truncated(self, captions: Iterable[str]) -> set[str]:
        """The captions that are cut. Remembered, as counting tokens would be most of a run that encodes nothing."""
        if self.model_dir is None:
            return set()
        files = {caption: self.text_file(caption) for caption in captions}
        is_cut = self.cache.read_json(TRUNCATIONS)
        if unknown := [caption for caption in files if files[caption] not in is_cut]:
            cut = encoders.truncated_prompts(self.model_dir, unknown)
            is_cut |= {files[caption]: caption in cut for caption in unknown}
            self.cache.remember(TRUNCATIONS, is_cut)
        return {caption for caption in files if is_cut[files[caption]]}

    def _lacking(self, by_file: dict[str, Item], is_sound: Callable[[str], bool]) -> list[Item]:
        # One process looks, so that all agree even while another is already writing.
        return [by_file[name] for name in on_main(self.cache.lacking, by_file, is_sound)] if by_file else []

    def _missing_truths(self, clips: list[Clip]) -> list[Clip]:
        wanted = {truth.truth_file(self.latent_file(clip)): clip for clip in truth.choose_truth(clips)}
        return self._lacking(
            wanted, lambda name: truth.read_truth(self.cache.folder, self.index_row(wanted[name])) is not None
        )

    def _write_latents(self, decoded: Iterable[tuple[Clip, np.ndarray]]) -> None:
        """`decoded` is mostly in order of bucket. The VAE is loaded only if there is something to encode."""
        vae = None
        try:
            for bucket, same_shape in groupby(decoded, key=lambda pair: pair[0].bucket):
                # 1 at any real size. Tiny clips go together, since for them the cost is in the calls.
                size = max(1, min(MAX_BATCH, BATCH_PIXELS // math.prod(bucket)))
                while batch := list(islice(same_shape, size)):
                    if vae is None:
                        assert self.model_dir
                        dtype = VAE_DTYPES[self.options.vae_dtype]
                        vae = encoders.load_vae(
                            self.model_dir, join_processes().device, dtype, tiling=self.options.vae_tiling
                        )
                    # A full batch: kernels are chosen by shape, and a clip's bits must not depend on its company.
                    pixels = np.stack([batch[position % len(batch)][1] for position in range(size)])
                    for (clip, _), latents in zip(batch, encoders.encode_clips(vae, pixels), strict=False):
                        self._write(self.latent_file(clip), "latents", latents, clip.sample.source)
        except torch.OutOfMemoryError:
            raise InputError(
                "the VAE ran out of memory: pass --vae_tiling, --vae_dtype bf16, or a smaller size to preprocess.py"
            ) from None
        if vae is not None:
            del vae
            encoders.release_memory()

    def _write_text(self, model_dir: Path, captions: Sequence[str]) -> None:
        try:
            features = encoders.encode_prompts(
                model_dir, captions, join_processes().device, project=not self.options.raw_text
            )
            with closing(features):
                for text, caption in zip(
                    progress(features, "Captions", len(captions), "caption"), captions, strict=True
                ):
                    self._write(self.text_file(caption), "text", text, f"the caption {caption[:60]!r}")
        except torch.OutOfMemoryError:
            raise InputError(
                "the text encoder ran out of memory: free the GPU, or run again with CUDA_VISIBLE_DEVICES= to use"
                " the CPU"
            ) from None

    def _write(self, name: str, key: str, tensor: torch.Tensor, origin: str) -> None:
        if not tensor.isfinite().all():
            raise InputError(
                f"encoding {origin} gave NaN or infinity: the model's weights are damaged, or overflow in this"
                " precision"
            )
        self.cache.write(name, save({key: tensor.contiguous()}))
