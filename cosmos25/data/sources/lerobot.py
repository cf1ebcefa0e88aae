"""LeRobot datasets: v2 has a file for each episode and camera, v3 many episodes in a file. The task is the caption."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

import numpy as np

from cosmos25.data.frames.decoding import holds_depth
from cosmos25.data.samples import (
    WHOLE_VIDEO,
    ClipError,
    DatasetOptions,
    ImageSequence,
    Segment,
    Skip,
    Tile,
)
from cosmos25.data.sources.arrays import Value, named, number_type, to_value
from cosmos25.data.sources.cameras import add_episode, cameras_named, choose_cameras
from cosmos25.data.sources.captions import to_captions
from cosmos25.data.sources.extras import is_action_name
from cosmos25.data.sources.file_tree import FileTree
from cosmos25.data.sources.lerobot_frames import EPISODE, TASK, EpisodeFrames, FrameTables, NoRowsError
from cosmos25.data.sources.rows import Reader, Row
from cosmos25.data.sources.splits import split_name
from cosmos25.data.sources.tables import read_arrow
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
        episodes = {}
        for place, episode in reader.episodes:
            if reader.admits(episode, place):
                episodes[f"episode_{episode[EPISODE]:06} {place}"] = place, episode
        for name in reader.until_full({name: reader.split_of(each) for name, (_, each) in episodes.items()}):
            place, episode = episodes[name]
            add_episode(reader, [reader.camera_row(episode, camera, place) for camera in reader.cameras])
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
        spans = info.get("splits", {}).items()
        self.splits = {split_name(name): range(*map(int, span.split(":"))) for name, span in spans}
        self.episodes = list(_episodes(tree))
        self.episode_keys = list(dict.fromkeys(key for _, episode in self.episodes for key in episode))
        self.discarded = set(map(int, info.get("discarded_episode_indices") or ()))
        self.tasks = Tasks(tree)
        self.caption_column = "tasks" if options.caption_column in (None, "task") else str(options.caption_column)
        self.fps = float(info.get("fps") or 0) or None
        self.tables = FrameTables(tree, cameras)
        self.cameras = self.choose_cameras(cameras)

        asked = [column for column in options.value_columns if column not in self.aligned_cameras]
        self.check_columns([*asked, *({self.caption_column} - {"tasks"})], cameras)
        self.frame_columns = [column for column in asked if column not in self.episode_keys]
        shown = [*self.cameras, *self.aligned_cameras.values()]
        self.tables = FrameTables(tree, {*self.frame_columns, *shown, self.caption_column})
        self.needs_each_frame = self.frame_columns or "image" in map(self.kinds.get, shown)
        if self.needs_each_frame and not options.max_samples:  # Whichever tables the episodes name.
            self.also_needed = [name for name in tree.files if name.startswith("data/")]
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
        if len(usual) > 1:
            usual = [camera for camera in usual if not self.shows_depth(camera)] or usual
        # A listed camera may never have been published, or not have been downloaded.
        folders = {folder for name in self.tree.files for folder in name.split("/")[:-1]}
        default = next((camera for camera in usual if camera in folders), usual[0])
        return choose_cameras(self, cameras, usual, default)

    def shows_depth(self, camera: str) -> bool:
        """By its first picture. No video is downloaded for that, and in a dry run no table of images."""
        is_video = self.kinds[camera] == "video"
        if not self.tree.is_local and (is_video or self.tree.metadata_only):
            return False
        with suppress(FormatError, ClipError, IndexError, *MALFORMED):  # What is wrong is named when it is listed.
            _, episode = self.episodes[0]
            if is_video:
                return holds_depth(self.tile(episode, camera, camera).media)
            return holds_depth(self.frames_of(episode).images(camera, self.tree)[0])
        return False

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

    def admits(self, episode: Episode, place: str) -> bool:
        if episode[EPISODE] is None:
            self.skipped.append(Skip(place, "its episode_index is empty"))
            return False
        index = episode[EPISODE] = int(episode[EPISODE])  # JSON's numbers are read as text.
        if is_discarded := index in self.discarded or episode.get("discarded") is True:
            remark(str(index), "Episodes left out, because the dataset marks them as discarded")
        return not is_discarded

    def split_of(self, episode: Episode) -> str:
        return next((name for name, span in self.splits.items() if episode[EPISODE] in span), "train")

    def camera_row(self, episode: Episode, camera: str, place: str) -> Row | Skip:
        tag = f"#episode_{episode[EPISODE]:06}"
        length = int(episode["length"]) if str(episode.get("length")).isdecimal() else None
        row = Row(camera + tag, split=self.split_of(episode), fps=self.fps, length=length)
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
            if self.caption(row, episode, place) or self.needs_each_frame:  # Only then, as the table may be large.
                row.needs = (self.tree.path(self.path_of(episode)),) if "data_path" in self.info else ()
                row.complete = partial(self.complete, episode)
        except FormatError as error:
            return Skip(row.source, f"{place}: {str(error).removeprefix(f'{place}: ')}", row.split)
        return row

    def tile(self, episode: Episode, name: str, camera: str) -> Tile:
        if self.kinds[camera] == "image":
            return Tile(ImageSequence((), self.fps), name=name)  # `complete` reads the images.
        written = self.path_of(episode, camera)
        if not (found := self.tree.find(written)):
            raise FormatError(f"the file is missing ({written})")
        return Tile(self.tree.path(found), _segment(episode, camera), name)

    def caption(self, row: Row, episode: Episode, place: str) -> bool:
        """Take the episode's own captions. Returns whether those of its frames are needed too."""
        column = self.caption_column
        if column != "tasks":
            row.captions = to_captions(episode.get(column), place)
            return column not in self.episode_keys
        row.captions = self.tasks.captions(episode.get(column), place)
        is_free_to_check = self.tree.is_local and len(self.tasks.by_number) > 1
        return is_free_to_check or self.tasks.leave_open(row.captions)

    def caption_by_frame(self, row: Row, frames: EpisodeFrames, column: str) -> None:
        cells = frames.column(column)
        if column == TASK and len(cells.unique()) == 1:  # The usual case, for which this is much faster.
            cells = cells[:1]
        by_frame = [self.tasks.captions(cell, frames.name) for cell in cells.to_pylist()]
        row.captions = tuple(dict.fromkeys(chain(*by_frame))) or row.captions
        if len(set(by_frame)) > 1:
            row.captions += ("",) * (not all(by_frame) and "" not in row.captions)
            row.caption_mask = np.array([[each in (own or [""]) for each in row.captions] for own in by_frame])

    def frames_of(self, episode: Episode) -> EpisodeFrames:
        stated = self.path_of(episode) if "data_path" in self.info else "data/"
        return self.tables.frames_of(int(episode[EPISODE]), stated, may_be_elsewhere="data/file_index" in episode)

    def stand_in(self, column: str) -> Value:
        feature = self.info["features"].get(column, {})
        return named(np.zeros((1, *map(int, feature.get("shape", [1])))), _flattened(feature.get("names")))

    def complete(self, episode: Episode, row: Row) -> None:
        try:
            frames = self.frames_of(episode)
        except NoRowsError:
            if self.needs_each_frame or self.caption_column != "tasks":
                raise
            if self.tasks.leave_open(row.captions):
                remark(row.source, "Episodes without rows, which keep their tasks, even if not in the table of tasks")
            return
        if self.needs_each_frame:
            frames.check_complete(row.length)
        if self.caption_column == "tasks":
            if self.tasks.by_number and TASK in frames.table.column_names:
                self.caption_by_frame(row, frames, TASK)
        elif self.caption_column not in self.episode_keys:
            self.caption_by_frame(row, frames, self.caption_column)
        for column in self.frame_columns:
            value = frames.value(column)
            names = _flattened(self.info["features"].get(column, {}).get("names"))
            row.values[column] = value if isinstance(value, str) else named(value, names)
        for media, _, shown in row.videos:
            if isinstance(media, ImageSequence):
                media.frames = frames.images(self.aligned_cameras.get(shown, shown), self.tree)

    def path_of(self, episode: Episode, camera: str | None = None) -> str:
        """The path of a camera's video, or else of the table of frames."""
        index = int(episode[EPISODE])
        fields = {"video_key": camera, EPISODE: index}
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
        self.by_number = {number: to_captions(text, f"task {number}") for number, text in texts.items()}
        self._texts = {text for found in self.by_number.values() for text in found}

    def captions(self, tasks: Cell, place: str) -> tuple[str, ...]:
        """`tasks` holds texts, or the numbers of tasks."""
        texts: list[str] = []
        for task in to_captions(tasks, place):
            is_number = task.isdecimal() and task not in self._texts and bool(self.by_number)
            if is_number and task not in self.by_number:
                raise FormatError(f"{place}: there is no task {task} in the table of tasks")
            texts += self.by_number[task] if is_number else [task]
        return tuple(text for text in dict.fromkeys(texts) if text not in VERDICTS)

    def leave_open(self, captions: tuple[str, ...]) -> bool:
        """Whether only the frames can tell: an episode has several tasks, or the table's have been reworded."""
        return bool(self._texts) and not (len(captions) == 1 and captions[0] in self._texts)


def _flattened(names: Cell) -> list[str]:
    """A feature's names may be a list, lists in a list, {"motors": [...]} or {name: position}."""
    if isinstance(names, dict):
        names = [inner if isinstance(inner, list | dict) else key for key, inner in names.items()]
    return [name for inner in names for name in _flattened(inner)] if isinstance(names, list) else [str(names or "")]


def _is_depth(feature: dict[str, Cell]) -> bool:
    """By its mark, which has moved from one LeRobot version to the next, or by pixels that are stated to be grey."""
    details = (feature.get("video_info") or {}) | (feature.get("info") or {})
    is_grey = "1" in map(str, feature.get("shape") or ()) or str(details.get("video.pix_fmt")).startswith("gray1")
    return bool(is_grey or details.get("is_depth_map") or details.get("video.is_depth_map"))


def _episodes(tree: FileTree) -> Iterator[tuple[str, Episode]]:
    shards = [name for name in tree.files if name.startswith(EPISODES_V3) and name.endswith(".parquet")]
    tree.fetch(shards)
    for name in shards:
        table = read_arrow(tree.path(name), name, lambda column: not column.startswith("stats/"))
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
