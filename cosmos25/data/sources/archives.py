"""Unpack zip and tar archives, such as WebDataset's shards, into the `datasets` cache.

`datasets` has an extractor, but it knows no limit on the size, and takes what a killed run left for the whole.
"""

import errno
import hashlib
import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path, PureWindowsPath
from typing import IO

from filelock import FileLock

from cosmos25.data.samples import Skip
from cosmos25.data.sources.file_tree import VIDEO_SUFFIXES, FileTree, suffix_of, with_suffix
from cosmos25.data.sources.splits import split_of_table
from cosmos25.data.sources.tables import cache_error
from cosmos25.errors import fail
from cosmos25.storage.text_files import FormatError, check_real_file

# An archive may unpack to so many times its own size. Videos hardly shrink at all.
MAX_UNPACKED_RATIO = 100
UNPACKED_BYTES_ALWAYS_ALLOWED = 2**30
DISK_BLOCK = 4096  # Even an empty file takes room.
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM)
# RuntimeError is how a password, or a method of compression that Python lacks, is reported.
DAMAGED = (
    *(OSError, EOFError, ValueError, RuntimeError),
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


def add_archives(tree: FileTree, archives: Sequence[str], cap: int | None) -> tuple[list[str], list[Skip]]:
    """Show each archive as a folder of the tree. Return their files, and the damaged. A split stops at `cap` videos."""
    if cap is None:
        tree.fetch(archives)
    paths, damaged = {}, []
    videos: Counter[str] = Counter()
    for archive in archives:
        split = split_of_table(archive) or "train"
        if cap is not None and videos[split] >= cap:
            continue
        try:
            content = FileTree(unpack(tree.local(archive), archive))
        except FormatError as error:
            damaged.append(Skip(archive, str(error), split))
            continue
        paths.update({f"{archive}/{name}": content.path(name) for name in content.files})
        videos[split] += len(with_suffix(content.files, VIDEO_SUFFIXES))
    tree.add_files(paths)
    if len(damaged) == len(archives):
        raise FormatError(damaged[0].cause)
    return list(paths), damaged


def unpack(archive: Path, name: str) -> Path:
    """The folder with the archive's files. It is made once, and appears whole or not at all."""
    import datasets  # Seconds to import, and most datasets do not need it.

    check_real_file(archive, name)
    status = archive.stat()
    stamp = ascii([str(archive.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    folder = Path(datasets.config.HF_DATASETS_CACHE, "cosmos25", hashlib.sha256(stamp.encode()).hexdigest()[:32])
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                _unpack_whole(archive, name, folder)
    except DAMAGED as error:
        if getattr(error, "errno", None) in DISK_ERRORS:
            fail(str(cache_error(name, error)))
        raise FormatError(f"{name} is not a readable archive ({' '.join(str(error).split())})") from error
    return folder


def _unpack_whole(archive: Path, name: str, folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    limit = max(UNPACKED_BYTES_ALWAYS_ALLOWED, MAX_UNPACKED_RATIO * archive.stat().st_size)
    total = 0
    try:
        with closing(_members(archive, name)) as members:
            for member, size, content in members:
                total += max(size, DISK_BLOCK)
                if total > limit:
                    raise FormatError(f"{name} unpacks to more than the limit of {limit:,} bytes: unpack it yourself")
                target = partial.joinpath(*_parts_inside(member, name))
                target.parent.mkdir(parents=True, exist_ok=True)
                with content, target.open("wb") as file:
                    shutil.copyfileobj(content, file)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _members(archive: Path, name: str) -> Generator[tuple[str, int, IO[bytes]], None, None]:
    """The name, size and content of each file. Only plain files come of them: a link becomes a copy."""
    if suffix_of(name) == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.filename.endswith(("/", "\\")):
                    yield entry.filename, entry.file_size, zipped.open(entry)
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isdir():
                continue
            try:
                content = tar.extractfile(member)
            except KeyError:
                content = None
            if content is None:
                raise FormatError(f"{name}: {member.name} is neither a file nor a link to one in the archive")
            size = member.size
            if not member.isfile():  # A link's own size is 0.
                size = content.seek(0, os.SEEK_END)
                content.seek(0)
            yield member.name, size, content


def _parts_inside(member: str, name: str) -> tuple[str, ...]:
    path = PureWindowsPath(member)  # It takes both kinds of slash.
    if ".." in path.parts:
        raise FormatError(f"{name}: {member} would be unpacked outside the archive's folder")
    return path.parts[1:] if path.anchor else path.parts
