"""A dataset's files by name, matched as forgivingly as the systems that they were saved on."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

from cosmos25.data.cache_marks import is_cache
from cosmos25.storage.text_files import FormatError, read_text

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".flv", ".wmv"),
    *(".ogv", ".mxf", ".3gp", ".ivf", ".y4m", ".gif"),
}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif"}
# Not readable, but listed all the same, so that they are named as skipped and do not just vanish.
UNREADABLE_SUFFIXES = {".heic", ".heif", ".h264", ".h265", ".hevc", ".m3u8"}
MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES | UNREADABLE_SUFFIXES
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
SYSTEM_FILES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
RUN_FILES = ("run.json", "metrics.jsonl")
MAX_DEPTH = 64  # A path with more folders is no real one.


def fold_name(name: str) -> str:
    """Windows and macOS ignore case, and macOS splits an accented letter in two."""
    return unicodedata.normalize("NFC", name).casefold().replace("\xa0", " ")


def suffix_of(name: str) -> str:
    stem, dot, suffix = name.rpartition("/")[2].rpartition(".")  # Asked of every file, and splitext is slow.
    return (dot + suffix).strip().lower() if stem.strip(".") else ""


def without_suffix(name: str) -> str:
    return posixpath.splitext(name)[0]


def with_suffix(names: Iterable[str], suffixes: Container[str]) -> list[str]:
    return [name for name in names if suffix_of(name) in suffixes]


def is_media(name: str) -> bool:
    return suffix_of(name) in MEDIA_SUFFIXES


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def is_hidden_file(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in SYSTEM_FILES


class FileTree:
    """The files under a local folder. Names are relative to it, with forward slashes."""

    is_local = True  # Otherwise only the added files exist.
    metadata_only = False  # Footage that is not on disk is not to be downloaded.

    def __init__(self, root: Path, *, is_dataset: bool = True, commit: str | None = None) -> None:
        self.root = root
        self.commit = commit  # Of the repository on the Hub that it comes from.
        self.is_dataset = is_dataset  # Otherwise it is only the folder that a file was named in.
        self.sizes: dict[str, int] = {}  # of the files that can be fetched
        self._added: dict[str, Path] = {}
        self._added_children: dict[str, set[str]] = defaultdict(set)
        self._folded: dict[str, dict[str, list[str]]] = {}

    @cached_property
    def files(self) -> list[str]:
        return sorted(self._walk("", frozenset()))

    def path(self, name: str) -> Path:
        return self._added.get(name) or self.root / name

    def add_files(self, paths: Mapping[str, Path]) -> None:
        """Show files under these names that are not under the root: they lie elsewhere, or are yet to be fetched."""
        self.files = sorted({*self.files, *paths})
        self._added.update(paths)
        for name in paths:
            while name:
                name, child = posixpath.split(name)
                self._added_children[name].add(child)
        self._folded.clear()

    def fetch(self, names: Iterable[str]) -> None:
        """Make sure that these files are on disk, as local ones are."""

    def absent(self, names: Iterable[str]) -> dict[str, int]:
        """The size of each of these that `fetch` would have to download."""
        return {}

    def local(self, name: str) -> Path:
        self.fetch([name])
        return self.path(name)

    def read_text(self, name: str) -> str:
        return read_text(self.local(name), name)

    def find(self, written: str, folders: Iterable[str] = ("",)) -> str | None:
        """The file that a written path means, tried from each of the folders in turn."""
        cleaned = written.strip().strip('"').replace("\\", "/")
        spellings = dict.fromkeys([written, cleaned])
        names = [posixpath.normpath(posixpath.join(folder, spelling)) for folder in folders for spelling in spellings]
        exact = next(filter(self.exists, names), None)
        found = exact or next(filter(None, map(self._match_loosely, names)), None)
        if found and found.startswith(("/", "../")):
            return os.path.relpath(self.root / found, self.root)
        return found

    def outside_folders(self) -> list[str]:
        """Where else a table's relative paths may start from."""
        return [os.getcwd(), ".."] if self.is_local else []

    def exists(self, name: str) -> bool:
        folder, child = posixpath.split(name)
        if child in self._added_children.get(folder, ()):
            return True
        return self.is_local and os.path.lexists(os.path.join(self.root, name))

    def children(self, folder: str) -> list[str]:
        try:
            on_disk = os.listdir(self.root / folder) if self.is_local else []
        except (OSError, ValueError):
            on_disk = []
        return sorted({*self._added_children.get(folder, ()), *on_disk})

    def _match_loosely(self, name: str) -> str | None:
        folder, last = posixpath.split(name)
        if folder and last and not self.exists(folder):
            found = self._match_loosely(folder) if folder.count("/") < MAX_DEPTH else None
            if found is None:
                return None
            folder = found
        if folder not in self._folded:
            self._folded[folder] = defaultdict(list)
            for child in self.children(folder):
                self._folded[folder][fold_name(child)].append(child)
        matches = self._folded[folder].get(fold_name(last), [])
        return posixpath.join(folder, matches[0]) if len(matches) == 1 else None

    def _walk(self, folder: str, ancestors: frozenset[Path]) -> Iterator[str]:
        real = self.path(folder).resolve()
        # A cache may well lie inside the folder that it is made from. So may a run, whose videos are no data.
        if real in ancestors or is_cache(real):
            return
        if folder and all(os.path.isfile(real / name) for name in RUN_FILES):
            return
        try:
            entries = list(os.scandir(real))
        except OSError as error:
            if not self.is_dataset:
                return
            raise FormatError(f"the folder {self.path(folder)} cannot be read ({error.strerror})") from error
        for entry in entries:
            if is_hidden_file(entry.name) or entry.name == "lost+found":
                continue
            name = posixpath.join(folder, entry.name)
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if is_folder:
                yield from self._walk(name, ancestors | {real})
            else:
                yield name
