"""How every script writes: it replaces only what it made, and a file appears whole or not at all.

An output folder has a mark in MARKS for each entry that a script made there. The mark of a text that people edit, such
as a model card, is a copy of that text, so an edited one is no longer ours.
"""

import errno
import logging
import math
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from cosmos25.errors import InputError

logger = logging.getLogger(__name__)
MARKS = ".made-by-cosmos25"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SCRATCH = ".saving"


def mark_path(path: Path) -> Path:
    return path.parent / MARKS / path.name


def new_text_path(path: Path) -> Path:
    """Where our text goes when the file has been edited: README.new.md for README.md."""
    return path.with_name(f"{path.stem}.new{path.suffix}")


def is_replaceable(path: Path) -> bool:
    if not os.path.lexists(path):
        return True
    mark = mark_path(path)
    if not mark.is_file():
        return False
    written = mark.read_bytes()
    return not written or (path.is_file() and written == path.read_bytes())


def check_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Call it before the first write, so that a refused command changes nothing."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(
            f"{folder} cannot be written to, as {nearest} is read-only or not a folder: pass another --output_dir"
        )
    for name in names:
        if not is_replaceable(folder / name):
            raise InputError(
                f"{folder} already holds a {name}, which this command would overwrite: pass another --output_dir"
            )


def mark_as_made(path: Path, written: bytes = b"") -> None:
    write_file(mark_path(path), written)


def claim(path: Path) -> None:
    """Call it before making or replacing an entry of an output folder."""
    check_replaceable(path.parent, [path.name])
    mark_as_made(path)


def write_unless_edited(path: Path, text: str) -> Path:
    """Write a card or a notice. If somebody else's text is there, it stays and ours goes beside it. Returns where."""
    if not is_replaceable(path) and path.read_bytes() != text.encode():
        beside = new_text_path(path)
        logger.warning(f"{path} may have been edited, so it is left as it is. The new text is in {beside}")
        return write_unless_edited(beside, text)
    write_file(path, text.encode())
    mark_as_made(path, text.encode())
    return path


@contextmanager
def failing_to_write(place: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"cannot write to {place}: {why_write_failed(error)}. What it already holds is intact: put that right and"
            " run this again"
        ) from error


def why_write_failed(error: BaseException) -> str:
    """torch and safetensors wrap the system's error in their own."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__context__
    in_text = re.search(r"os error (\d+)", str(error))
    code = int(in_text[1]) if in_text else getattr(cause, "errno", None)
    if code in NO_ROOM:
        return f"the disk is full, or over its limit ({os.strerror(code)})"
    return str(cause or error)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A hidden name to write a file under. It takes its real name if the block ends well."""
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_entries(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose entries move into `folder` once all of them are safely on disk."""
    scratch = folder / SCRATCH
    for leftover in scratch, *folder.glob(".discarded-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        scratch.mkdir(parents=True)
        yield scratch
        for path in filter(Path.is_file, scratch.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file)
        for entry in list(scratch.iterdir()):
            discard_folder(folder / entry.name)
            entry.replace(folder / entry.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def discard_folder(path: Path) -> None:
    """Rename, then delete, so that a kill never leaves half a folder under its real name."""
    if path.is_dir():
        hidden = path.with_name(f".discarded-{time.time_ns()}")
        shutil.rmtree(path.rename(hidden), ignore_errors=True)


def write_file(path: Path, data: bytes, *, durable: bool = False) -> None:
    """With `durable`, the data is on the disk before the name is, so it survives a power cut too."""
    with failing_to_write(path), atomic_write(path) as draft, draft.open("wb") as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def size_text(size: int) -> str:
    power = min(4, int(math.log10(max(size, 1))) // 3)
    return f"{size / 1000**power:.1f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}" if power else f"{size} B"


def free_bytes(folder: Path) -> int:
    """On the disk where the folder is, or would be."""
    return shutil.disk_usage(next(filter(Path.exists, (folder, *folder.absolute().parents)))).free
