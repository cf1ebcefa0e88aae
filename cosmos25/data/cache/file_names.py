"""Name each file of a cache by its content, the settings and the weights."""

import hashlib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from cosmos25.data.cache.options import CacheOptions
from cosmos25.data.clip import Clip
from cosmos25.data.keys import RECIPE_VERSION, content_key


class FileNames:
    def __init__(self, options: CacheOptions, model_dir: Path | None, fingerprints: Mapping[str, str | None]) -> None:
        """A preview may lack `model_dir`."""
        files = sorted(filter(Path.is_file, (model_dir / "tokenizer").iterdir())) if model_dir else []
        tokenizer = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]
        self._video_key = content_key(fingerprints["vae"], options.vae_dtype, options.vae_tiling)
        self._text_key = content_key(
            RECIPE_VERSION, tokenizer, fingerprints["text_encoder"], fingerprints["projection"]
        )

    def latent_file(self, clip: Clip) -> str:
        return _tensor_file("latents", content_key(self._video_key, clip.pixels_key))

    def text_file(self, caption: str) -> str:
        return _text_file(self._text_key, caption)

    def extra_file(self, clip: Clip) -> str:
        """It holds the clip's arrays, and the latents of its aligned videos."""
        name = _tensor_file("extra", str(clip.extra_key))
        if not clip.aligned:
            return name
        latents = {column: self.latent_file(video) for column, video in clip.aligned.items()}
        return _tensor_file("extra", content_key(name, latents))


@lru_cache
def _text_file(text_key: str, caption: str) -> str:
    """Neighboring clips mostly share their caption."""
    return _tensor_file("text", content_key(text_key, caption))


def _tensor_file(folder: str, key: str) -> str:
    # 256 subfolders: the Hub allows 10,000 files in one.
    return f"{folder}/{key[:2]}/{key}.safetensors"
