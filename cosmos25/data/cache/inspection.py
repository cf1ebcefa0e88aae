"""Hash and measure each file once, and find its shots once. What was found is remembered until the file changes."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cosmos25.data.cache.folder import INSPECTIONS, SHOTS, CacheFolder, file_stamp
from cosmos25.data.clips.windows import Inspected
from cosmos25.data.frames.shots import Shots, find_shots
from cosmos25.data.frames.video import Facts, open_media, probe
from cosmos25.data.keys import content_key
from cosmos25.data.samples import ClipError, EmbeddedFile, ImageSequence, Media
from cosmos25.data.threads import map_ahead
from cosmos25.ranks import is_main, on_all, on_main, our_part, progress

SECONDS_BETWEEN_SAVES = 60
Finding = Inspected | ClipError


def inspect_files(files: Sequence[Media], cache: CacheFolder, threads: int, *, remember: bool) -> dict[Media, Finding]:
    """For each file, what it holds or why it cannot be used."""
    stamps = dict(zip(files, on_main(lambda: [_stamp(media) for media in files]), strict=True))
    found = _remembered(_inspect, stamps, INSPECTIONS, "Inspecting", cache, threads, remember)
    return {
        media: each if isinstance(each, ClipError) else Inspected(each[0], Facts(*each[1]))
        for media, each in found.items()
    }


def scan_shots(
    files: Mapping[Media, Inspected], cache: CacheFolder, threads: int, *, remember: bool
) -> dict[Media, Shots | ClipError]:
    """For each video, its shots or why it cannot be used."""
    digests = {media: each.digest for media, each in files.items() if not each.facts.is_still}
    found = _remembered(find_shots, digests, SHOTS, "Finding shots", cache, threads, remember)
    return {
        media: each if isinstance(each, ClipError) else Shots(*(list(map(tuple, spans)) for spans in each))
        for media, each in found.items()
    }


def _remembered(
    work: Callable[[Media], Any],
    keys: Mapping[Media, str],
    record: str,
    label: str,
    cache: CacheFolder,
    threads: int,
    remember: bool,
) -> dict[Media, Any]:
    """What `work` gives or raises for each file. It is done only where the cache's `record` lacks the file's key."""
    found = on_main(lambda: cache.read_json(record))
    unknown = [media for media, key in keys.items() if key not in found]

    def attempt(media: Media) -> Any:
        try:
            return work(media)
        except ClipError as error:
            return ClipError(str(error))  # Without the traceback, which would keep the decoder alive.

    def record_bytes() -> bytes:
        return json.dumps({key: each for key, each in found.items() if not isinstance(each, ClipError)}).encode()

    def do_share() -> dict[str, Any]:
        mine = our_part(unknown)
        saved_at = time.monotonic()
        findings = progress(map_ahead(attempt, mine, threads), label, len(mine), "file")
        for finding, media in zip(findings, mine, strict=True):
            found[keys[media]] = finding
            if remember and is_main() and time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                cache.write(record, record_bytes())
                saved_at = time.monotonic()
        return {keys[media]: found[keys[media]] for media in mine}

    for share in on_all(do_share):
        found |= share
    if unknown:
        cache.write_when_locked(record, record_bytes())
    return {media: found[key] for media, key in keys.items()}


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
