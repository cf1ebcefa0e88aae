"""The miniature: a whole stock pipeline, small enough to ship, that draws moving shapes."""

from pathlib import Path

from cosmos25.model.files import MINIATURE_DIR, fingerprint

__all__ = ["MINIATURE_DIR", "is_miniature"]


def is_miniature(model_dir: Path) -> bool:
    """True for the miniature and its fine-tunes, wherever they lie: they share its VAE."""
    return fingerprint(model_dir, "vae") == fingerprint(MINIATURE_DIR, "vae")
