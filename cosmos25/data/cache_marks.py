"""The one test for "is this a cache". A raw dataset may well have a manifest.json of its own."""

import json
from pathlib import Path

MANIFEST = "manifest.json"
STATE_FOLDER = ".cosmos25"


def is_cache_manifest(content: bytes) -> bool:
    try:
        manifest = json.loads(content)
    except (ValueError, RecursionError):
        return False
    return isinstance(manifest, dict) and {"format_version", "fingerprints"} <= manifest.keys()


def is_cache(folder: Path) -> bool:
    """True too for a cache that is unfinished or has a damaged manifest: its state folder tells it."""
    try:
        if (folder / STATE_FOLDER).is_dir():
            return True
        return is_cache_manifest((folder / MANIFEST).read_bytes())
    except OSError:
        return False
