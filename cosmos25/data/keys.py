"""Name what a cache holds by everything that it depends on."""

import hashlib
import json
from pathlib import Path

# Raise it with any change to the pixels or the features that a file gives, so that older entries are made anew.
RECIPE_VERSION = 1


def content_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def public_name(model: str) -> str:
    """A Hub id, or of a folder only the last part: a cache may be pushed."""
    return Path(model).resolve().name if Path(model).is_dir() else model
