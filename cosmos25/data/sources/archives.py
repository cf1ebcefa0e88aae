"""Unpack zip and tar archives, such as WebDataset's shards, into the `datasets` cache.

`datasets` has an extractor, but it knows no limit on the size, and takes what a killed run left for the whole.
"""

import errno
import lzma
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path, PureWindowsPath
from typing import IO

import chardet
from filelock import FileLock
from huggingface_hub.utils.sha import sha_fileobj

from cosmos25.data.keys import content_key, file_stamp
from cosmos25.data.samples import Skip
from cosmos25.data.sources.file_tree import (
    VIDEO_SUFFIXES,
    FileTree,
    is_archive,
    is_hidden_file,
    is_media,
    suffix_of,
    with_suffix,
)
from cosmos25.data.sources.splits import split_of_table
from cosmos25.data.sources.table_files import datasets_cache_error
from cosmos25.storage.file_warnings import collect_warnings, warn
from cosmos25.storage.outputs import atomic_write
from cosmos25.storage.text_files import FormatError, check_real_file

# An archive may unpack to so many times its own size. Videos hardly shrink at all.
MAX_UNPACKED_RATIO = 100
UNPACKED_BYTES_ALWAYS_ALLOWED = 2**30
WARNINGS_FILE = ".remarks"  # An archive's warnings are kept among its files, and repeated at every run.
DISK_BLOCK = 4096  # Even an empty file takes room.
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM)
# RuntimeError is how a password, or a method of compression that Python lacks, is reported.
READ_ERRORS = (
    *(OSError, EOFError, ValueError, RuntimeError),
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)
BAD_HEADER = (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError)  # type: ignore[attr-defined]
# A tar ends with two blocks of zeros, and is then filled up to a whole record.
MAX_TAR_PADDING = 2 * tarfile.BLOCKSIZE + tarfile.RECORDSIZE
ZIP_UNICODE_FLAG = 0x800
ZIP_ENCODINGS = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.DOS
# Such as a.7z, a.tar.zst, a.tar.gz.aa, a.zip.part1, a.z01, a.001 and a_part_aa, but not a.tar.md5.
OTHER_ARCHIVE = re.compile(
    r"\.(zip|tar|tgz|7z|rar)(\.(gz|bz2|xz|zstd?|lz4|lzma))?"
    r"[._-]?((part|split|chunk|seg|vol|\d)\.?[\w-]*|[a-z]{2}|aa[a-z]+)?$"
    r"|(\.z\d\d+|\.0\d\d|[._-]part[._-]?\d+|[._-]part[._-]?a[a-z])$",
    re.IGNORECASE,
)

Members = Generator[tuple[str, int, IO[bytes]], None, None]  # The name, size and content of each file.


class _CheckedMember(tarfile.TarInfo):
    """`tarfile` passes over a damaged header in silence, and the file behind it is lost."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> "_CheckedMember":
        try:
            return super().fromtarfile(tar)
        except BAD_HEADER as error:
            raise tarfile.ReadError(f"{error} at byte {tar.offset:,}") from error


def is_packed(name: str) -> bool:
    """Parts, and kinds of archive that cannot be unpacked, count too, so that they are named and do not vanish."""
    return is_archive(name) or bool(OTHER_ARCHIVE.search(name) and not is_media(name))


def add_archives(tree: FileTree, archives: Sequence[str], cap: int | None) -> tuple[list[str], list[Skip]]:
    """Show each archive as a folder of the tree. Return their files, and the damaged. A split stops at `cap` videos."""
    if cap is None:
        tree.fetch(filter(is_archive, archives))
    paths = {}
    damaged = []
    videos: Counter[str] = Counter()
    for archive in archives:
        split = split_of_table(archive) or "train"
        if cap is not None and videos[split] >= cap:
            continue
        try:
            content = FileTree(unpack(tree, archive))
        except FormatError as error:
            damaged.append(Skip.from_error(error, archive, split))
            continue
        paths.update({f"{archive}/{name}": content.path(name) for name in content.files})
        videos[split] += len(with_suffix(content.files, VIDEO_SUFFIXES))
    tree.add_files(paths)
    if damaged and not paths:
        raise FormatError(damaged[0].cause)
    return list(paths), damaged


def unpack(tree: FileTree, name: str) -> Path:
    """The folder with the archive's files. It is made once for the same bytes, and appears whole or not at all."""
    import datasets  # Seconds to import, and most datasets do not need it.

    if not is_archive(name):
        raise FormatError(
            f"{name} is a part of an archive, or an archive of a kind that is not read: join the parts (with `cat`, or"
            " `zip -s 0` for .z01), or unpack it yourself"
        )
    archive = tree.local(name)
    check_real_file(archive, name)
    try:
        folder = _folder_for(archive, Path(datasets.config.HF_DATASETS_CACHE, "cosmos25"))
        if not folder.is_dir():
            with FileLock(folder.with_suffix(".lock")):
                if not folder.is_dir():  # Another process may have unpacked it meanwhile.
                    _unpack_atomically(archive, name, folder)
        for text in (folder / WARNINGS_FILE).read_text().splitlines():
            warn(text, name)
    except READ_ERRORS as error:
        if getattr(error, "errno", None) in DISK_ERRORS:
            raise datasets_cache_error(name, error) from error
        raise FormatError(
            f"{name} is not a readable archive ({' '.join(str(error).split())}): get it again or, if it is one of"
            " several parts, join them"
        ) from error
    return folder


def _folder_for(archive: Path, cache: Path) -> Path:
    """It is named after the archive's hash, which is remembered until the file is touched."""
    stamp = content_key(str(archive.resolve()), *file_stamp(archive))
    record = cache / "hashes" / stamp
    if not record.exists():
        with archive.open("rb") as file, atomic_write(record) as draft:
            draft.write_text(sha_fileobj(file).hex())
    return cache / record.read_text()


def _unpack_atomically(archive: Path, name: str, folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    limit = max(UNPACKED_BYTES_ALWAYS_ALLOWED, MAX_UNPACKED_RATIO * archive.stat().st_size)
    read = _zip_members if suffix_of(name) == ".zip" else _tar_members
    total = 0
    try:
        with collect_warnings() as warnings, closing(read(archive, name)) as members:
            for member, size, content in members:
                total += max(size, DISK_BLOCK)
                if total > limit:
                    raise FormatError(f"{name} unpacks to more than the limit of {limit:,} bytes: unpack it yourself")
                target = partial.joinpath(*_parts_inside(member, name))
                target.parent.mkdir(parents=True, exist_ok=True)
                if target.exists() and not is_hidden_file(target.name):
                    warn("Archives with several files of one name, of which only the last is read", name)
                with content, target.open("wb") as file:
                    shutil.copyfileobj(content, file)
        (partial / WARNINGS_FILE).write_text("\n".join(warnings))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _zip_members(archive: Path, name: str) -> Members:
    with zipfile.ZipFile(archive) as zipped:
        entries = zipped.infolist()
        # A zip is read from its end. The four bytes are the mark of one that might have been split.
        if entries and min(entry.header_offset for entry in entries) > 4:
            warn("Zips that begin with other data, which is left out (keep zips apart, not joined)", name)
        # Without the flag, names are in the code page of the system that wrote them, which `zipfile` takes for cp437.
        unflagged = {
            entry: entry.filename.encode("cp437")
            for entry in entries
            if not entry.flag_bits & ZIP_UNICODE_FLAG and entry.filename == entry.orig_filename
        }
        sample = b"\n".join(raw for raw in unflagged.values() if not raw.isascii())
        encoding = chardet.detect(sample, encoding_era=ZIP_ENCODINGS)["encoding"] or "cp437"
        for entry in entries:
            member = unflagged[entry].decode(encoding, "surrogateescape") if entry in unflagged else entry.filename
            if not member.endswith(("/", "\\")):
                yield member, entry.file_size, zipped.open(entry)


def _tar_members(archive: Path, name: str) -> Members:
    """Only plain files come of them: a link becomes a copy."""
    # Tars that were joined continue after the zeros that end the first.
    with tarfile.open(archive, ignore_zeros=True, tarinfo=_CheckedMember) as tar:
        end = 0
        gaps = []
        for member in tar:
            gaps.append(member.offset - end)
            end = member.offset_data + member.size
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
        gaps.append(tar.offset - end)
    is_zeroed = max(gaps) >= MAX_TAR_PADDING or (end and _ends_in_zeros(archive, member))
    if is_zeroed or gaps[-1] < tarfile.BLOCKSIZE:
        warn("Archives that may have lost files, as their end is missing or zeroed (get them again)", name)


def _ends_in_zeros(archive: Path, member: tarfile.TarInfo) -> bool:
    """Only arrays do so by nature. A compressed tar has no such run of zeros, and a checksum instead."""
    if not member.size or suffix_of(member.name) in (".npy", ".safetensors"):
        return False
    with archive.open("rb") as file:
        file.seek(member.offset_data + member.size - 8)
        return file.read(8) == bytes(8)


def _parts_inside(member: str, name: str) -> tuple[str, ...]:
    path = PureWindowsPath(member)  # It takes both kinds of slash.
    if ".." in path.parts:
        raise FormatError(f"{name}: {member} would be unpacked outside the archive's folder")
    return path.parts[1:] if path.anchor else path.parts
