"""Hash and measure each file once, and find its shots once. What was found is remembered until the file changes."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from cosmos25.data.cache.folder import SHOTS, VIDEO_INFOS, CacheFolder
from cosmos25.data.frames.decoding import open_media
from cosmos25.data.frames.shots import Shots, find_shots
from cosmos25.data.frames.video import VideoInfo, probe
from cosmos25.data.keys import content_key, file_stamp
from cosmos25.data.samples import ClipError, EmbeddedFile, ImageSequence, Media
from cosmos25.data.threads import map_ahead
from cosmos25.errors import InputError
from cosmos25.ranks import on_all, on_main, our_part, progress

SECONDS_BETWEEN_SAVES = 60
Examine = Callable[[Media], tuple]


@dataclass
class Footage:
    """What is known of a dataset's files."""

    infos: dict[Media, VideoInfo] = field(default_factory=dict)
    shots: dict[Media, Shots] = field(default_factory=dict)
    errors: dict[Media, ClipError] = field(default_factory=dict)  # of those that cannot be used
    stamps: dict[Media, str] = field(default_factory=dict)  # from before each was hashed

    def check_unchanged(self, files: Iterable[Media], name: str) -> None:
        """Call it after reading them, or what was read would be stored for good under another file's hash."""
        on_disk = (media for media in files if media in self.stamps and not _is_embedded(media))
        if any(_stamp(media) != self.stamps[media] for media in on_disk):
            raise InputError(f"{name} has changed during preprocessing: run this again, which keeps what is encoded")


@dataclass
class Inspector:
    """Call `inspect` in every process. They share the work."""

    cache: CacheFolder
    threads: int
    saves_progress: bool  # of a long inspection, though the cache is not locked yet
    errors: dict[Media, ClipError] = field(default_factory=dict)

    def inspect(self, files: Sequence[Media], *, with_shots: bool) -> Footage:
        footage = Footage(errors=self.errors)
        stamps = on_main(lambda: [_stamp(media) for media in files])
        keys = dict(zip(files, stamps, strict=True))
        footage.stamps = keys
        measured = self._find(_measure, keys, VIDEO_INFOS, "Inspecting")
        for media, (digest, fields) in measured.items():
            footage.infos[media] = VideoInfo(*fields)._replace(digest=digest)
        if with_shots:
            keys = {media: info.digest for media, info in footage.infos.items() if not info.is_still}
            found = self._find(partial(_shots_of, footage), keys, SHOTS, "Finding shots")
            footage.shots = {media: Shots(*shots) for media, shots in found.items()}
        return footage

    def _find(self, work: Examine, keys: Mapping[Media, str], record: str, label: str) -> dict[Media, Sequence]:
        """What `work` gives for each file, as JSON holds it. It is done only where the record lacks the file's key."""
        known = on_main(self.cache.read_record, record)
        unknown = [media for media, key in keys.items() if key not in known]
        ours = {media: keys[media] for media in our_part(unknown)}
        results = on_all(self._work_through, work, ours, record, label)
        new = {key: result for share in results for key, result in share.items()}
        self.cache.update_record(record, _successes(new))
        found = {}
        for media, key in keys.items():
            result = new.get(key) or known[key]
            if isinstance(result, ClipError):
                self.errors[media] = result
            else:
                found[media] = result
        return found

    def _work_through(
        self, work: Examine, keys: Mapping[Media, str], record: str, label: str
    ) -> dict[str, tuple | ClipError]:
        def attempt(media: Media) -> tuple | ClipError:
            try:
                return work(media)
            except ClipError as error:
                return ClipError.from_error(error)

        results = {}
        saved_at = time.monotonic()
        attempts = map_ahead(attempt, keys, self.threads)
        for media, result in progress(attempts, label, len(keys), "file"):
            results[keys[media]] = result
            if self.saves_progress and time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                self.cache.update_record(record, _successes(results))
                self.cache.save_records()
                saved_at = time.monotonic()
        return results


def _shots_of(footage: Footage, media: Media) -> Shots:
    shots = find_shots(media)
    footage.check_unchanged([media], str(media) if isinstance(media, Path) else "a folder of frames")
    return shots


def _is_embedded(media: Media) -> bool:
    first = media.frames[0] if isinstance(media, ImageSequence) and media.frames else media
    return isinstance(first, EmbeddedFile)


def _successes(results: Mapping[str, tuple | ClipError]) -> dict[str, tuple]:
    return {key: result for key, result in results.items() if not isinstance(result, ClipError)}


def _stamp(media: Media) -> str:
    if isinstance(media, ImageSequence):
        return content_key(media.fps, *map(_stamp, media.frames))
    if isinstance(media, EmbeddedFile):
        return hashlib.sha256(media.data).hexdigest()
    return content_key(os.fspath(media), *file_stamp(media))


def _measure(media: Media) -> tuple[str, tuple]:
    """The file's digest, and the other fields of its VideoInfo."""
    info = probe(media)  # First, as it refuses what is not worth hashing.
    return _digest(media), info[:-1]


def _digest(media: Media) -> str:
    if isinstance(media, ImageSequence):
        return content_key(media.fps, *map(_digest, media.frames))
    digest = hashlib.sha256()
    with open_media(media) as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
