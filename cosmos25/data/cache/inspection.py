"""Hash and measure each file once. What was found is remembered until the file changes."""

import hashlib
import json
import os
import time
from collections.abc import Sequence

from cosmos25.data.cache.folder import INSPECTIONS, CacheFolder, file_stamp
from cosmos25.data.clips.windows import Inspected
from cosmos25.data.frames.video import Facts, open_media, probe
from cosmos25.data.keys import content_key
from cosmos25.data.samples import ClipError, EmbeddedFile, ImageSequence, Media
from cosmos25.data.workers import Team, map_ahead

SECONDS_BETWEEN_SAVES = 60


Finding = Inspected | ClipError


def inspect_files(
    files: Sequence[Media], cache: CacheFolder, team: Team, threads: int, *, remember: bool
) -> dict[Media, Finding]:
    """For each file, what it holds or why it cannot be used."""
    stamps, record = team.on_main(lambda: ([_stamp(media) for media in files], cache.read_json(INSPECTIONS)))
    found: dict[str, Finding] = {stamp: Inspected(digest, Facts(*facts)) for stamp, (digest, facts) in record.items()}
    unknown = [(stamp, media) for stamp, media in zip(stamps, files, strict=True) if stamp not in found]

    def record_bytes() -> bytes:
        return json.dumps({stamp: each for stamp, each in found.items() if isinstance(each, Inspected)}).encode()

    def inspect_share() -> dict[str, Finding]:
        mine = team.share(unknown)
        findings = team.progress(map_ahead(_inspect, (m for _, m in mine), threads), "Inspecting", len(mine), "file")
        saved_at = time.monotonic()
        for finding, (stamp, _) in zip(findings, mine, strict=True):
            found[stamp] = finding
            if remember and team.is_main and time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                cache.write(INSPECTIONS, record_bytes())
                saved_at = time.monotonic()
        return {stamp: found[stamp] for stamp, _ in mine}

    for share in team.together(inspect_share):
        found |= share
    if unknown:
        cache.write_when_locked(INSPECTIONS, record_bytes())
    return {media: found[stamp] for stamp, media in zip(stamps, files, strict=True)}


def _stamp(media: Media) -> str:
    if isinstance(media, ImageSequence):
        return content_key(media.fps, *map(_stamp, media.frames))
    if isinstance(media, EmbeddedFile):
        return hashlib.sha256(media.data).hexdigest()
    return content_key(os.fspath(media), *file_stamp(media))


def _inspect(media: Media) -> Finding:
    try:
        facts = probe(media)
        return Inspected(_digest(media), facts)
    except ClipError as error:
        return ClipError(str(error))  # Without the traceback, which would keep the decoder alive.


def _digest(media: Media) -> str:
    if isinstance(media, ImageSequence):
        return content_key(media.fps, *map(_digest, media.frames))
    digest = hashlib.sha256()
    with open_media(media) as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
