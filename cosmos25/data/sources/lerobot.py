"""LeRobot datasets: v2 has a file for each episode and camera, v3 many episodes in a file. The task is the caption."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from cosmos25.data.samples import WHOLE_VIDEO, DatasetOptions, EmbeddedFile, ImageSequence, Segment, Skip, Tile
from cosmos25.data.sources.arrays import named, number_type, to_array, to_value
from cosmos25.data.sources.cameras import add_episode, cameras_named, choose_cameras
from cosmos25.data.sources.captions import to_captions
from cosmos25.data.sources.extras import is_action_name
from cosmos25.data.sources.file_tree import FileTree
from cosmos25.data.sources.rows import Reader, Row
from cosmos25.data.sources.splits import split_name
from cosmos25.data.sources.tables import read_arrow, unpack_cell
from cosmos25.storage.text_files import Cell, FormatError, parse_json, parse_json_lines, remark

INFO = "meta/info.json"
EPISODES_V2 = "meta/episodes.jsonl"
EPISODES_V3 = "meta/episodes/"
TASKS_V2, TASKS_V3 = "meta/tasks.jsonl", "meta/tasks.parquet"
# GR00T datasets list an annotator's verdict among an episode's tasks.
VERDICTS = ("valid", "invalid")
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError)
Episode = dict[str, Cell]


def read_lerobot(tree: FileTree, options: DatasetOptions) -> Reader:
    info = parse_json(tree.read_text(INFO), INFO)
    place = INFO
    try:
        reader = LeRobotReader(tree, options, info)
        for place, episode in reader.episodes:
            reader.add(episode, place)
    except MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise FormatError(f"{place}: not as LeRobot v2.1 or v3.0 writes it ({cause})") from error
    return reader


class LeRobotReader(Reader):
    def __init__(self, tree: FileTree, options: DatasetOptions, info: dict[str, Cell]) -> None:
        super().__init__(tree, options)
        self.info = info
        self.layout = f"LeRobot {info['codebase_version']}"
        self.kinds = {column: feature.get("dtype") for column, feature in info["features"].items()}
        cameras = [column for column, kind in self.kinds.items() if kind in ("video", "image")]
        found = {column: cameras_named(column, cameras) for column in options.aligned_column}
        self.aligned_cameras = {column: matches[0] for column, matches in found.items() if len(matches) == 1}
        self.cameras = self.choose_cameras(cameras)
        spans = info.get("splits", {}).items()
        self.splits = {split_name(name): range(*map(int, span.split(":"))) for name, span in spans}
        self.episodes = list(_episodes(tree))
        self.episode_keys = list(dict.fromkeys(key for _, episode in self.episodes for key in episode))
        self.frame_table = lru_cache(maxsize=1)(partial(_frame_table, tree))  # Episodes come in order.
        self.tasks = Tasks(tree)
        self.caption_column = "tasks" if options.caption_column in (None, "task") else str(options.caption_column)
        self.fps = float(info.get("fps") or 0) or None

        asked = [column for column in options.value_columns if column not in self.aligned_cameras]
        self.check_columns([*asked, *({self.caption_column} - {"tasks"})], cameras)
        self.frame_columns = [column for column in asked if column not in self.episode_keys]
        shown = [*self.cameras, *self.aligned_cameras.values()]
        self.needs_each_frame = self.frame_columns or "image" in map(self.kinds.get, shown)
        self.number_types = {
            column: number_type([episode.get(column) for _, episode in self.episodes])
            for column in asked
            if column in self.episode_keys
        }
        self.per_frame |= {column for column in self.frame_columns if self.kinds.get(column) != "string"}
        if not options.action_column:
            actions = [column for column in self.kinds if is_action_name(column) and not column.endswith("_is_pad")]
            self.note_unread_actions(["action"] if "action" in actions else actions)

    def choose_cameras(self, cameras: list[str]) -> list[str]:
        if not cameras:
            raise FormatError(f"{INFO} lists no camera: none of its features is a video or an image")
        free = [camera for camera in cameras if camera not in self.aligned_cameras.values()]
        in_colour = [camera for camera in free if not _is_depth(self.info["features"][camera])] or cameras
        # Beside videos, what is stored as images is mostly depth or masks.
        usual = [camera for camera in in_colour if self.kinds[camera] == "video"] or in_colour
        # A listed camera may never have been published, or not have been downloaded.
        folders = {folder for name in self.tree.files for folder in name.split("/")[:-1]}
        default = next((camera for camera in usual if camera in folders), usual[0])
        return choose_cameras(self, cameras, usual, default)

    def check_columns(self, asked: Sequence[str], cameras: list[str]) -> None:
        """Before any table is downloaded, provided that the dataset lists its columns."""
        listed = [column for column in self.kinds if column not in cameras]
        known = listed + [key for key in self.episode_keys if "/" not in key]
        has_tables = any(name.startswith("data/") for name in self.tree.files)
        if (listed or not has_tables) and (unknown := [column for column in asked if column not in known]):
            raise FormatError(
                f"the dataset has no column {unknown[0]!r}: choose among {', '.join(known)}."
                f" --aligned_column also reads the cameras {', '.join(cameras)}"
            )

    def add(self, episode: Episode, place: str) -> None:
        if episode["episode_index"] is None:
            self.skipped.append(Skip(place, "its episode_index is empty"))
            return
        index = episode["episode_index"] = int(episode["episode_index"])  # JSON's numbers are read as text.
        split = next((name for name, span in self.splits.items() if index in span), "train")
        add_episode(self, [self.camera_row(episode, camera, split, place) for camera in self.cameras])

    def camera_row(self, episode: Episode, camera: str, split: str, place: str) -> Row | Skip:
        tag = f"#episode_{episode['episode_index']:06}"
        row = Row(camera + tag, split=split, fps=self.fps)
        try:
            if self.kinds[camera] == "video":
                written = self.path_of(episode, camera)
                shares_file = f"videos/{camera}/file_index" in episode
                row.source = (self.tree.find(written) or written) + (tag if shares_file else "")
            row.tiles = (self.tile(episode, camera, camera),)
            row.media, row.segment, _ = row.tiles[0]
            row.aligned_videos = tuple(self.tile(episode, *names) for names in self.aligned_cameras.items())
            for column, numbers in self.number_types.items():
                row.values[column] = to_value(episode.get(column), numbers, column)
            frame_captions = self.caption(row, episode, place)
            if frame_captions or self.needs_each_frame:  # Only then, as the table of frames may be large.
                row.needs = (self.tree.path(self.path_of(episode)),)
                row.complete = partial(self.complete, episode, frame_captions)
        except FormatError as error:
            return Skip(row.source, f"{place}: {str(error).removeprefix(f'{place}: ')}", split)
        return row

    def tile(self, episode: Episode, name: str, camera: str) -> Tile:
        if self.kinds[camera] == "image":
            return Tile(ImageSequence((), self.fps), name=name)  # `complete` reads the images.
        written = self.path_of(episode, camera)
        if not (found := self.tree.find(written)):
            raise FormatError(f"the file is missing ({written})")
        return Tile(self.tree.path(found), _segment(episode, camera), name)

    def caption(self, row: Row, episode: Episode, place: str) -> str | None:
        """Take the episode's own captions. If they do not suffice, return the column of the frames that does."""
        column = self.caption_column
        if column != "tasks":
            row.captions = to_captions(episode.get(column), place)
            return None if column in self.episode_keys else column
        row.captions = self.tasks.captions(episode.get(column), place)
        if self.tasks.disagree_with(row.captions):
            if "data_path" in self.info and self.tree.exists(self.path_of(episode)):
                return "task_index"
            remark(row.source, "Episodes whose tasks are not in the table of tasks, and keep their own")
        return None

    def complete(self, episode: Episode, caption_column: str | None, row: Row) -> None:
        name = self.path_of(episode)
        frames = EpisodeFrames(self.frame_table(name), name, episode["episode_index"])
        if self.needs_each_frame:
            frames.check_complete(int(episode["length"]) if str(episode.get("length")).isdecimal() else None)
        if caption_column:
            row.captions = self.tasks.captions(frames.column(caption_column).to_pylist(), name)
        for column in self.frame_columns:
            value = frames.value(column)
            names = _flattened(self.info["features"].get(column, {}).get("names"))
            row.values[column] = value if isinstance(value, str) else named(value, names)
        for media, _, shown in row.videos:
            if isinstance(media, ImageSequence):
                media.frames = frames.images(self.aligned_cameras.get(shown, shown), self.tree)

    def path_of(self, episode: Episode, camera: str | None = None) -> str:
        """The path of a camera's video, or else of the table of frames."""
        index = episode["episode_index"]
        fields = {"video_key": camera, "episode_index": index}
        prefix = f"videos/{camera}" if camera else "data"
        if f"{prefix}/file_index" in episode:
            fields |= {key: int(_filled(episode, f"{prefix}/{key}")) for key in ("chunk_index", "file_index")}
        else:
            fields["episode_chunk"] = index // int(self.info.get("chunks_size", 1000))
        template = self.info["video_path" if camera else "data_path"]
        # Not str.format: the template comes from the dataset, and may do no more than pad a number.
        return re.sub(r"\{(\w+)(?::0(\d)d)?\}", lambda m: str(fields[m[1]]).zfill(int(m[2] or 0)), template)


class Tasks:
    """The table of tasks, which LeRobot's own loader goes by."""

    def __init__(self, tree: FileTree) -> None:
        rows = []
        if tree.exists(TASKS_V3):
            rows = read_arrow(tree.local(TASKS_V3), TASKS_V3).to_pylist()
        elif tree.exists(TASKS_V2):
            rows = [row for _, row in parse_json_lines(tree.read_text(TASKS_V2), TASKS_V2)]
        # In v3 the text is the index of a pandas table, which has no name.
        texts = {str(row["task_index"]): row.get("task", row.get("__index_level_0__")) for row in rows}
        self._by_number = {number: to_captions(text, f"task {number}") for number, text in texts.items()}
        self._texts = {text for found in self._by_number.values() for text in found}

    def captions(self, tasks: Cell, place: str) -> tuple[str, ...]:
        """`tasks` holds texts, or the numbers of tasks."""
        texts: list[str] = []
        for task in to_captions(tasks, place):
            is_number = task.isdecimal() and task not in self._texts and bool(self._by_number)
            if is_number and task not in self._by_number:
                raise FormatError(f"{place}: there is no task {task} in the table of tasks")
            texts += self._by_number[task] if is_number else [task]
        return tuple(text for text in dict.fromkeys(texts) if text not in VERDICTS)

    def disagree_with(self, captions: tuple[str, ...]) -> bool:
        """People reword the table of tasks, and leave the episodes' copies as they were."""
        return bool(self._texts) and not (captions and self._texts.issuperset(captions))


class EpisodeFrames:
    """One episode's rows, in order, of a table under data/. That has a row for each frame, in v3 of many episodes."""

    def __init__(self, table: pa.Table, name: str, episode: int) -> None:
        self.name, self.episode = name, episode
        rows = np.arange(len(table))
        if "episode_index" in table.column_names:
            rows = np.flatnonzero(table["episode_index"].to_numpy() == episode)
        if not len(rows):
            raise FormatError(f"{name} has no rows for episode {episode}")
        if "frame_index" in table.column_names:
            rows = rows[np.argsort(table["frame_index"].to_numpy()[rows], kind="stable")]
        # A slice copies nothing, and the table may hold images.
        self.table = table.slice(rows[0], len(rows)) if (np.diff(rows) == 1).all() else table.take(rows)

    def check_complete(self, length: int | None) -> None:
        """After a lost row, every later one would go with the wrong frame."""
        if length not in (None, len(self.table)):
            rows = f"{len(self.table)} rows for episode {self.episode}"
            raise FormatError(f"{self.name} has {rows}, which has {length} frames")
        if "frame_index" in self.table.column_names and (np.diff(self.table["frame_index"].to_numpy()) != 1).any():
            raise FormatError(f"{self.name}: the frame_index of episode {self.episode} skips or repeats a frame")

    def images(self, camera: str, tree: FileTree) -> tuple[Path | EmbeddedFile, ...]:
        images: list[Path | EmbeddedFile] = []
        for number, cell in enumerate(map(unpack_cell, self.column(camera))):
            if isinstance(cell, EmbeddedFile):
                images.append(cell)
            elif cell and (name := tree.find(cell)):
                images.append(tree.path(name))
            else:
                raise FormatError(f"{self.name}: the image of {camera} at frame {number} is missing")
        return tuple(images)

    def column(self, column: str) -> pa.ChunkedArray:
        if column not in self.table.column_names:
            raise FormatError(f"{self.name} has no column {column!r} among {', '.join(self.table.column_names)}")
        return self.table[column]

    def value(self, column: str) -> np.ndarray | str:
        """An array with a row for each frame or, for text, the distinct lines."""
        cells = self.column(column)
        if cells.null_count:
            raise FormatError(f"{self.name}: {column} is empty in {cells.null_count} of the episode's frames")
        if cells.type in (pa.string(), pa.large_string()):
            return "\n".join(cells.unique().to_pylist())
        rows = list(cells.to_numpy())
        # Stacking is many times faster than going through Python's numbers, but takes only flat rows of one length.
        can_stack = len(set(map(np.shape, rows))) == 1 and np.asarray(rows[0]).dtype != object
        return to_array(np.stack(rows) if can_stack else cells.to_pylist(), f"{self.name}, column {column}")


def _frame_table(tree: FileTree, name: str) -> pa.Table:
    if not tree.exists(name):
        raise FormatError(f"{name} is missing")
    return read_arrow(tree.path(name), name)


def _flattened(names: Cell) -> list[str]:
    """A feature's names may be a list, lists in a list, {"motors": [...]} or {name: position}."""
    if isinstance(names, dict):
        names = [inner if isinstance(inner, list | dict) else key for key, inner in names.items()]
    return [name for inner in names for name in _flattened(inner)] if isinstance(names, list) else [str(names or "")]


def _is_depth(feature: dict[str, Cell]) -> bool:
    """The mark has moved from one LeRobot version to the next."""
    details = (feature.get("video_info") or {}) | (feature.get("info") or {})
    return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))


def _episodes(tree: FileTree) -> Iterator[tuple[str, Episode]]:
    shards = [name for name in tree.files if name.startswith(EPISODES_V3) and name.endswith(".parquet")]
    tree.fetch(shards)
    for name in shards:
        table = read_arrow(tree.path(name), name)
        table = table.drop_columns([column for column in table.column_names if column.startswith("stats/")])
        yield from ((f"{name}, row {row}", episode) for row, episode in enumerate(table.to_pylist(), start=1))
    if not shards:
        if not tree.exists(EPISODES_V2):
            raise FormatError(f"{INFO} is there, but neither {EPISODES_V2} nor {EPISODES_V3}")
        lines = parse_json_lines(tree.read_text(EPISODES_V2), EPISODES_V2)
        yield from ((f"{EPISODES_V2}, line {number}", episode) for number, episode in lines)


def _segment(episode: Episode, camera: str) -> Segment:
    if f"videos/{camera}/file_index" not in episode:
        return WHOLE_VIDEO
    return Segment(*(_filled(episode, f"videos/{camera}/{end}_timestamp") for end in ("from", "to")))


def _filled(episode: Episode, column: str) -> float:
    if episode[column] is None or not math.isfinite(float(episode[column])):
        raise FormatError(f"its {column} is empty")
    return float(episode[column])
