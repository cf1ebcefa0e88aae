"""Which clips must stay on one side of the held-out split, and in what order they are held out."""

import re

import xxhash

EPISODE = re.compile(r"episode_\d{6}(?!\d)")


def episode_id(source: str) -> str:
    """All cameras and windows of a robot's episode are one group. So are the windows of a video, or of a shot."""
    episode = EPISODE.search(source)
    return episode[0] if episode else source


def split_hash(group: str) -> float:
    """A number in [0, 1), as if drawn at random, and the same on every machine. The lowest are held out first."""
    return (xxhash.xxh3_64_intdigest(group.encode()) >> 11) / 2**53
