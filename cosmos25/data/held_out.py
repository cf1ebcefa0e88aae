"""The order in which episodes are held out."""

import xxhash


def split_hash(episode_id: str) -> float:
    """A number in [0, 1), as if drawn at random, and the same on every machine. The lowest are held out first."""
    bits = xxhash.xxh3_64_intdigest(episode_id.encode(errors="backslashreplace"))
    return (bits >> 11) / 2**53
