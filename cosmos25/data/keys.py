"""Name what a cache holds by everything that it depends on."""

import hashlib
import json
import os
from pathlib import Path

# Raise it with any change to the pixels or the features that a file gives, so that older entries are made anew.
RECIPE_VERSION = 1


def content_key(*parts: object) -> str:
    text = json.dumps(parts, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def file_stamp(path: Path | str) -> list[int]:
    """What changes with a file, or nothing if it is not there."""
    try:
        status = os.stat(path)
    except OSError:
        return []
    # The change time, because `cp -p` and `rsync -t` can replace a file and keep its size and modification time.
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def public_name(model: str) -> str:
    """A Hub id, or of a folder only the last part: a cache may be pushed."""
    folder = Path(model)
    return folder.resolve().name if folder.is_dir() else model


def camera_key(name: str) -> str:
    """LeRobot puts its prefix back in front of this. Of any other name, it is the last part."""
    key = name.removeprefix("observation.images.")
    return key if key != name else name.rpartition(".")[2]
