"""What an episode is known by, and the order in which episodes are held out."""

import numpy as np
import xxhash

from cosmos25.data.keys import content_key, public_name
from cosmos25.data.samples import Sample

KEY_LENGTH = 12


def split_hash(episode_id: str) -> float:
    """A number in [0, 1), as if drawn at random, and the same on every machine. The lowest are held out first."""
    bits = xxhash.xxh3_64_intdigest(episode_id.encode(errors="backslashreplace"))
    return (bits >> 11) / 2**53


def dataset_key(name: str) -> str:
    """It stays the same when a folder is moved."""
    return content_key(public_name(name))[:KEY_LENGTH]


def episode_key(sample: Sample) -> str | None:
    """Of a robot's episode: its split, its number, and its actions and states, which tell its dataset from another."""
    if not sample.robot:
        return None
    digest = xxhash.xxh3_64(ascii([sample.split, sample.episode_id]).encode())
    for kind in ("actions", "states"):
        if kind in sample.robot:
            digest.update(np.sort(sample.robot[kind].rows, axis=1).tobytes())  # in any order of the columns
    return digest.hexdigest()[:KEY_LENGTH]
