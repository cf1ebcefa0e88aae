"""Layouts in which a file lists the videos: tables, FastVideo's merge.txt, and finetrainers' two lists."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property

from cosmos25.data.samples import Skip
from cosmos25.data.sources.captions import to_captions
from cosmos25.data.sources.file_tree import FileTree, suffix_of, with_suffix
from cosmos25.data.sources.listed_files import ListedFiles
from cosmos25.data.sources.reader import Folder, Reader, SampleOrSkip, in_subset_order, video_sample
from cosmos25.data.sources.splits import split_name, split_of_folder, split_of_table
from cosmos25.data.sources.table_files import TABLE_SUFFIXES
from cosmos25.data.sources.table_rows import media_at, no_column_message, open_table, read_rows
from cosmos25.data.sources.tables import Table, video_ranks
from cosmos25.storage.file_warnings import warn_if_any
from cosmos25.storage.text_files import FormatError

PROMPT_LISTS = ("prompt.txt", "prompts.txt")
VIDEO_LISTS = ("videos.txt", "video.txt")
IMAGE_LISTS = ("images.txt",)


class TableReader(Reader):
    """The base of the layouts that have tables."""

    layout = "table"

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self._open_tables: dict[str, Table] = {}

    def table(self, name: str) -> Table:
        if name not in self._open_tables:
            self._open_tables[name] = open_table(self.folder, name)
        return self._open_tables[name]

    def lists_videos(self, name: str) -> bool:
        return self.table(name).find(video_ranks(self.options.video_column), "--video_column") is not None

    def read_table(self, name: str, video_folder: str | None = None, split: str | None = None) -> list[SampleOrSkip]:
        entries = read_rows(self.folder, self.table(name), name, video_folder, split)
        del self._open_tables[name]
        return entries


class OneTableReader(TableReader):
    def fits(self) -> bool:
        return suffix_of(self.folder.named_file) in TABLE_SUFFIXES | {".txt"}

    def read(self) -> Iterator[SampleOrSkip]:
        yield from self.read_table(self.folder.named_file)


class SavedDatasetReader(TableReader):
    layout = "save_to_disk"

    @cached_property
    def shards(self) -> list[str]:
        return [name for name in self.folder.possible_lists if re.search(r"data-.*\.arrow$", name)]

    def fits(self) -> bool:
        return bool(_named(self.folder.possible_lists, ["state.json"]) and self.shards)

    def read(self) -> Iterator[SampleOrSkip]:
        self.folder.used.update(_named(self.tree.files, ["state.json", "dataset_info.json", "dataset_dict.json"]))
        has_splits = self.tree.exists("dataset_dict.json")

        def read_shard(name: str) -> list[SampleOrSkip]:
            return self.read_table(name, split=split_name(posixpath.dirname(name)) if has_splits else None)

        return self.read_each(_shard_groups(self.shards), read_shard)


class MergeListReader(TableReader):
    """FastVideo's lines of `video_dir,annotation.json`."""

    layout = "FastVideo"

    @cached_property
    def lists(self) -> list[str]:
        if named := self.folder.named_file:
            return [named] if named.lower().endswith("merge.txt") else []
        return _named(self.folder.possible_lists, ["merge.txt"])

    def fits(self) -> bool:
        return bool(self.lists)

    def read(self) -> Iterator[SampleOrSkip]:
        self.folder.used.update(self.lists)
        for name in self.lists:
            for number, line in enumerate(self.tree.read_text(name).split("\n"), start=1):
                if not line.strip():
                    continue
                if line.count(",") != 1:
                    raise FormatError(f"{name}, line {number}: video_dir,annotation.json is expected")
                video_dir, annotation = line.split(",")
                table = self._find(annotation, name)
                if table is None:
                    raise FormatError(f"{name}, line {number}: {annotation.strip()} is missing")
                yield from self.read_table(table, self._find(video_dir, name))

    def _find(self, written: str, merge_list: str) -> str | None:
        """The paths start from wherever FastVideo was run, so their last part is also looked for beside the list."""
        folders = [posixpath.dirname(merge_list), "", *self.tree.outside_folders()]
        last_part = posixpath.basename(written.replace("\\", "/").rstrip("/ "))
        return self.tree.find(written, folders) or self.tree.find(last_part, folders)


class MetadataReader(TableReader):
    """A table of a conventional name in each folder."""

    layout = "videofolder"

    @cached_property
    def tables(self) -> list[str]:
        names = _named(self.folder.possible_lists, ["videos2caption.json"])
        # NVIDIA's scripts write metas/ from a metadata.csv, which stays, and its trainer reads only metas/.
        if names:
            self.layout = "FastVideo"
        elif not any("metas" in name.split("/") for name in self.folder.near_captions):
            names = _named(self.folder.possible_lists, [f"metadata{suffix}" for suffix in TABLE_SUFFIXES])
        return list(_by_folder(names).values())

    def fits(self) -> bool:
        if not self.tables:
            return False
        # Beside caption files, metadata.json is just a common name for other things.
        return not self.folder.caption_files or all(map(self.lists_videos, self.tables))

    def read(self) -> Iterator[SampleOrSkip]:
        for name in self.tables:
            yield from self.read_table(name)


class AnyTableReader(TableReader):
    @cached_property
    def tables(self) -> list[str]:
        return with_suffix(self.folder.possible_lists, TABLE_SUFFIXES)

    @cached_property
    def column_flag(self) -> str | None:
        """A flag that needs a table, since only tables and JSON files have columns to choose from."""
        if self.options.video_column:
            return f"--video_column {self.options.video_column}"
        if self.options.caption_column and not with_suffix(self.folder.caption_files, [".json"]):
            return f"--caption_column {self.options.caption_column}"
        return None

    def fits(self) -> bool:
        if self.column_flag:
            return True
        if self.folder.near_captions or not self.tables:
            return False
        if self.options.needs_captions and not self.folder.caption_files:  # Nothing else could have them.
            return True
        return any(map(self.lists_videos, in_subset_order(self.tables, self.options)))

    def read(self) -> Iterator[SampleOrSkip]:
        if not self.tables:
            raise FormatError(f"{self.options.dataset_name} holds no table for {self.column_flag} to choose from")
        used: list[str] = []
        others: list[str] = []

        def read_if_it_lists_videos(name: str) -> list[SampleOrSkip]:
            if not self.lists_videos(name):
                others.append(name)
                return []
            used.append(name)
            return self.read_table(name)

        groups = _shard_groups(self.tables)
        entries = list(self.read_each(groups, read_if_it_lists_videos))
        if not used:
            raise FormatError(no_column_message(self.table(others[0]), "video", self.options.video_column))
        # Shards and splits belong together. Other tables could as well be drafts of each other.
        kinds = {(split_of_table(name), groups[name]) for name in used}
        if len(kinds) > len(set(map(split_of_table, used))):
            raise FormatError(f"several tables list videos ({', '.join(used[:10])}): pass one as --dataset_name")
        warn_if_any("Tables left out for having no video column", others)
        self.folder.used.update(others)
        yield from entries


class LineListReader(Reader):
    """The n-th line of the prompts captions the n-th line of the videos."""

    layout = "finetrainers"
    ignored_flags = ("video_column", "caption_column")

    @cached_property
    def files(self) -> Sequence[str]:
        return self.tree.children("") if self.folder.named_file else self.folder.possible_lists

    def fits(self) -> bool:
        if named := self.folder.named_file:
            return named.lower() in PROMPT_LISTS + VIDEO_LISTS + IMAGE_LISTS
        return bool(_named(self.files, VIDEO_LISTS + IMAGE_LISTS) and _named(self.files, PROMPT_LISTS))

    def read(self) -> Iterator[SampleOrSkip]:
        prompt_lists = _by_folder(_named(self.files, PROMPT_LISTS))
        video_lists = _by_folder(_named(self.files, VIDEO_LISTS) or _named(self.files, IMAGE_LISTS))
        if not video_lists:
            raise FormatError(f"{self.folder.named_file} has no {VIDEO_LISTS[0]} beside it")
        for folder, name in video_lists.items():
            if folder not in prompt_lists:
                raise FormatError(f"{name} has no {' or '.join(PROMPT_LISTS)} beside it")
            yield from self._read_lists(name, prompt_lists[folder])

    def _read_lists(self, video_list: str, prompt_list: str) -> Iterator[SampleOrSkip]:
        self.folder.used.update([video_list, prompt_list])
        videos, prompts = _pair_lines(self.tree, video_list, prompt_list)
        files = ListedFiles(self.folder, video_list, list(videos.values()))
        for row, (number, video) in enumerate(videos.items()):
            split = split_of_folder(video_list) or files.split(row)
            try:
                source = files.name(row, f"{video_list}, line {number}")
                sample = video_sample(source, media_at(self.tree, source), split)
                sample.captions = to_captions(prompts[row], f"{prompt_list}, line {number}")
                yield sample
            except FormatError as error:
                yield Skip.from_error(error, video.strip(), split)


def _pair_lines(tree: FileTree, video_list: str, prompt_list: str) -> tuple[dict[int, str], list[str]]:
    """The videos by the numbers of their lines, and a prompt for each."""
    video_lines = tree.read_text(video_list).rstrip().split("\n")
    prompt_lines = tree.read_text(prompt_list).rstrip().split("\n")
    videos = {number: line for number, line in enumerate(video_lines, start=1) if line.strip()}
    prompts = {number: line for number, line in enumerate(prompt_lines, start=1) if line.strip()}
    if len(videos) == len(prompts):
        return videos, list(prompts.values())
    # Otherwise a blank line is an empty caption, provided that the two files agree line by line.
    if len(video_lines) == len(prompt_lines) and prompts.keys() <= videos.keys():
        return videos, [prompts.get(number, "") for number in videos]
    raise FormatError(
        f"{video_list} lists {len(videos)} videos and {prompt_list} {len(prompts)} captions, so from line"
        f" {min(len(videos), len(prompts)) + 1} or before they do not pair up: give each video one line in both"
    )


def _shard_groups(tables: Iterable[str]) -> dict[str, str]:
    """Tables that differ only in a number are shards. They may hold the videos, so --max_samples limits them."""
    return {name: re.sub(r"\d+", "", name) for name in tables}


def _named(files: Iterable[str], names: Collection[str]) -> list[str]:
    return [name for name in files if name.rpartition("/")[2].lower() in names]


def _by_folder(names: list[str]) -> dict[str, str]:
    by_folder: dict[str, str] = {}
    for name in names:
        first = by_folder.setdefault(posixpath.dirname(name), name)
        if first != name:
            raise FormatError(f"{first} and {name} could each be meant: remove one, or pass a table as --dataset_name")
    return by_folder
