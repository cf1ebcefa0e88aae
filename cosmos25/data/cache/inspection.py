"""Hash and measure each file once, and find its shots once. What was found is remembered until the file changes."""

import hashlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cosmos25.data.cache.folder import INSPECTIONS, SHOTS, CacheFolder, file_stamp
from cosmos25.data.frames.decoding import open_media
from cosmos25.data.frames.shots import Shots, find_shots
from cosmos25.data.frames.video import Facts, probe
from cosmos25.data.keys import content_key
from cosmos25.data.samples import ClipError, EmbeddedFile, ImageSequence, Media
from cosmos25.data.threads import map_ahead
from cosmos25.data.windows import Inspected
from cosmos25.ranks import is_main, on_all, on_main, our_part, progress

SECONDS_BETWEEN_SAVES = 60


class Inspector:
    """Call its methods in every process. A file that cannot be used is left out of their results."""

    def __init__(self, cache: CacheFolder, threads: int) -> None:
        self.cache, self.threads = cache, threads
        self.failures: dict[Media, str] = {}  # Why each such file is left out.

    def inspect(self, files: Sequence[Media]) -> dict[Media, Inspected]:
        stamps = dict(zip(files, on_main(lambda: [_stamp(media) for media in files]), strict=True))
        found = self._remembered(_inspect, stamps, INSPECTIONS, "Inspecting")
        return {media: Inspected(digest, Facts(*facts)) for media, (digest, facts) in found.items()}

    def shots(self, files: Mapping[Media, Inspected]) -> dict[Media, Shots]:
        digests = {media: each.digest for media, each in files.items() if not each.facts.is_still}
        found = self._remembered(find_shots, digests, SHOTS, "Finding shots")
        return {media: Shots(*(list(map(tuple, spans)) for spans in each)) for media, each in found.items()}

    def _remembered(
        self, work: Callable[[Media], tuple], keys: Mapping[Media, str], record: str, label: str
    ) -> dict[Media, Any]:
        """What `work` gives for each file, as JSON holds it. It is done only where `record` lacks the file's key."""
        found = on_main(self.cache.read_json, record)
        unknown = [media for media, key in keys.items() if key not in found]

        def attempt(media: Media) -> tuple | str:
            try:
                return work(media)
            except ClipError as error:
                return str(error)

        def do_share() -> dict[str, tuple | str]:
            mine = our_part(unknown)
            saved_at = time.monotonic()
            for media, finding in progress(map_ahead(attempt, mine, self.threads), label, len(mine), "file"):
                found[keys[media]] = finding
                if is_main() and time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                    self.cache.remember(record, successes())
                    saved_at = time.monotonic()
            return {keys[media]: found[keys[media]] for media in mine}

        def successes() -> dict[str, tuple]:
            return {key: finding for key, finding in found.items() if not isinstance(finding, str)}

        for share in on_all(do_share):
            found |= share
        if unknown:
            self.cache.remember_when_locked(record, successes())
        self.failures |= {media: found[key] for media, key in keys.items() if isinstance(found[key], str)}
        return {media: found[key] for media, key in keys.items() if media not in self.failures}


def _stamp(media: Media) -> str:
    if isinstance(media, ImageSequence):
        return content_key(media.fps, *map(_stamp, media.frames))
    if isinstance(media, EmbeddedFile):
        return hashlib.sha256(media.data).hexdigest()
    return content_key(os.fspath(media), *file_stamp(media))


def _inspect(media: Media) -> Inspected:
    facts = probe(media)  # First, as it refuses what is not worth hashing.
    return Inspected(_digest(media), facts)


def _digest(media: Media) -> str:
    if isinstance(media, ImageSequence):
        return content_key(media.fps, *map(_digest, media.frames))
    digest = hashlib.sha256()
    with open_media(media) as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
