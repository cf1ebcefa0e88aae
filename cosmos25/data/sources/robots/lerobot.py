"""LeRobot datasets: v2 has a file for each episode and camera, v3 many episodes in a file. The task is the caption."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cosmos25.data.samples import WHOLE_VIDEO, DatasetOptions, ImageSequence, Listing, Media, Segment, Skip
from cosmos25.data.sources.captions import to_captions
from cosmos25.data.sources.drafts import Draft
from cosmos25.data.sources.file_tree import FileTree
from cosmos25.data.sources.robots.cameras import add_episode, choose_cameras
from cosmos25.data.sources.robots.frame_tables import FrameTables
from cosmos25.data.sources.robots.tasks import Tasks
from cosmos25.data.sources.splits import split_name
from cosmos25.data.sources.tables import read_arrow
from cosmos25.data.sources.values.actions import is_action_name, note_unread_actions
from cosmos25.data.sources.values.extras import number_type, to_value
from cosmos25.storage.text_files import FormatError, parse_json, parse_json_lines, read_text

INFO = "meta/info.json"
EPISODES_V2 = "meta/episodes.jsonl"
EPISODES_V3 = "meta/episodes/"
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError)
Episode = dict[str, Any]


def read_lerobot(tree: FileTree, options: DatasetOptions) -> Listing:
    info = parse_json(read_text(tree.local(INFO), INFO), INFO)
    place = INFO
    try:
        reader = _Reader(tree, info, options)
        for place, episode in reader.episodes:
            reader.add(episode, place)
    except MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise FormatError(f"{place}: not as LeRobot v2.1 or v3.0 writes it ({cause})") from error
    return reader.listing


class _Reader:
    def __init__(self, tree: FileTree, info: dict[str, Any], options: DatasetOptions) -> None:
        self.tree, self.info, self.options = tree, info, options
        self.listing = Listing(f"LeRobot {info['codebase_version']}")
        self.kinds = {column: feature.get("dtype") for column, feature in info["features"].items()}
        self.cameras = self.choose_cameras()
        spans = info.get("splits", {}).items()
        self.splits = {split_name(name): range(*map(int, span.split(":"))) for name, span in spans}
        self.episodes = list(_episodes(tree))
        self.episode_keys = list(dict.fromkeys(key for _, episode in self.episodes for key in episode))
        self.frame_tables = FrameTables(tree)
        self.tasks = Tasks(tree)
        self.caption_column = "tasks" if options.caption_column in (None, "task") else str(options.caption_column)
        self.fps = float(info.get("fps") or 0) or None

        asked = options.value_columns
        self.check_columns([*asked, *({self.caption_column} - {"tasks"})])
        self.frame_columns = [column for column in asked if column not in self.episode_keys]
        self.number_types = {
            column: number_type([episode.get(column) for _, episode in self.episodes])
            for column in asked
            if column in self.episode_keys
        }
        per_frame = set(self.frame_columns) & set(options.extra_column)
        self.listing.per_frame_extras = {column for column in per_frame if self.kinds.get(column) != "string"}
        if not options.action_column:
            actions = [column for column in self.kinds if is_action_name(column) and not column.endswith("_is_pad")]
            note_unread_actions(self.listing, ["action"] if "action" in actions else actions)

    def choose_cameras(self) -> list[str]:
        cameras = [column for column, kind in self.kinds.items() if kind in ("video", "image")]
        if not cameras:
            raise FormatError(f"{INFO} lists no camera: none of its features is a video or an image")
        in_colour = [camera for camera in cameras if not _is_depth(self.info["features"][camera])] or cameras
        # Beside videos, what is stored as images is mostly depth or masks.
        usual = [camera for camera in in_colour if self.kinds[camera] == "video"] or in_colour
        # A listed camera may never have been published, or not have been downloaded.
        folders = {folder for name in self.tree.files for folder in name.split("/")[:-1]}
        default = next((camera for camera in usual if camera in folders), usual[0])
        return choose_cameras(cameras, usual, default, self.options, self.listing)

    def check_columns(self, asked: Sequence[str]) -> None:
        """Before any table is downloaded, provided that the dataset lists its columns."""
        listed = [column for column, kind in self.kinds.items() if kind not in ("video", "image")]
        known = listed + [key for key in self.episode_keys if "/" not in key]
        has_tables = any(name.startswith("data/") for name in self.tree.files)
        if (listed or not has_tables) and (unknown := [column for column in asked if column not in known]):
            raise FormatError(f"the dataset has no column {unknown[0]!r}: choose among {', '.join(known)}")

    def add(self, episode: Episode, place: str) -> None:
        if episode["episode_index"] is None:
            self.listing.skipped.append(Skip(place, "its episode_index is empty"))
            return
        index = int(episode["episode_index"])
        split = next((name for name, span in self.splits.items() if index in span), "train")
        add_episode(self.listing, [self.draft(episode, camera, split, place) for camera in self.cameras], self.options)

    def draft(self, episode: Episode, camera: str, split: str, place: str) -> Draft | Skip:
        tag = f"#episode_{int(episode['episode_index']):06}"
        draft = Draft(camera + tag, ImageSequence(()), (), split, fps=self.fps)  # Images are read when it is completed.
        try:
            if self.kinds[camera] == "video":
                written, segment = self.path_of(episode, camera), _segment(episode, camera)
                name = self.tree.find(written)
                draft = replace(draft, source=(name or written) + ("" if segment == WHOLE_VIDEO else tag))
                if name is None:
                    raise FormatError("the file is missing")
                draft = replace(draft, media=self.tree.path(name), segment=segment)
            types = self.number_types.items()
            values = {column: to_value(episode.get(column), numbers, column) for column, numbers in types}
            return self.with_captions(replace(draft, values=values), episode, camera, place)
        except FormatError as error:
            return Skip(draft.source, f"{place}: {str(error).removeprefix(f'{place}: ')}", split)

    def with_captions(self, draft: Draft, episode: Episode, camera: str, place: str) -> Draft:
        """The table of frames may be large, so it is asked for only if the episode's own row does not suffice."""
        column = self.caption_column
        frame_captions = None if column in self.episode_keys or column == "tasks" else column
        read = self.tasks.captions if column == "tasks" else to_captions
        draft = replace(draft, captions=read(episode.get(column), place))
        if column == "tasks" and self.tasks.disagree_with(draft.captions):
            if "data_path" in self.info and self.tree.exists(self.path_of(episode, None)):
                frame_captions = "task_index"
            else:
                draft = replace(draft, remark="Episodes whose tasks are not in the table of tasks, and keep their own")
        if not (frame_captions or self.needs_each_frame):
            return draft
        table = self.path_of(episode, None)
        complete = partial(self.complete, episode, table, camera, frame_captions)
        return replace(draft, needs=(self.tree.path(table),), complete=complete)

    @property
    def needs_each_frame(self) -> bool:
        return bool(self.frame_columns) or any(self.kinds[camera] == "image" for camera in self.cameras)

    def complete(self, episode: Episode, table: str, camera: str, caption_column: str | None, draft: Draft) -> Draft:
        frames = self.frame_tables.episode(table, int(episode["episode_index"]))
        if self.needs_each_frame:
            frames.check_complete(int(episode["length"]) if str(episode.get("length")).isdecimal() else None)
        if caption_column:
            draft = replace(draft, captions=self.tasks.captions(frames.column(caption_column).to_pylist(), table))

        def filled(media: Media, camera: str) -> Media:
            is_video = self.kinds[camera] == "video"
            return media if is_video else ImageSequence(frames.images(camera, self.tree), self.fps)

        pairs = zip(draft.tiles, self.cameras, strict=False)
        tiles = tuple(tile._replace(media=filled(tile.media, name)) for tile, name in pairs)
        values = {**draft.values, **{column: frames.value(column) for column in self.frame_columns}}
        media = tiles[0].media if tiles else filled(draft.media, camera)
        return replace(draft, media=media, tiles=tiles, values=values)

    def path_of(self, episode: Episode, camera: str | None) -> str:
        """The path of a camera's video or, for None, of the table of frames."""
        index = int(episode["episode_index"])
        fields: dict[str, Any] = {"video_key": camera, "episode_index": index}
        prefix = f"videos/{camera}" if camera else "data"
        if f"{prefix}/file_index" in episode:
            fields |= {key: int(_filled(episode, f"{prefix}/{key}")) for key in ("chunk_index", "file_index")}
        else:
            fields["episode_chunk"] = index // int(self.info.get("chunks_size", 1000))
        template = self.info["video_path" if camera else "data_path"]
        # Not str.format: the template comes from the dataset, and may do no more than pad a number.
        return re.sub(r"\{(\w+)(?::0(\d)d)?\}", lambda m: str(fields[m[1]]).zfill(int(m[2] or 0)), template)


def _is_depth(feature: dict[str, Any]) -> bool:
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
        lines = parse_json_lines(read_text(tree.local(EPISODES_V2), EPISODES_V2), EPISODES_V2)
        yield from ((f"{EPISODES_V2}, line {number}", episode) for number, episode in lines)


def _segment(episode: Episode, camera: str) -> Segment:
    if f"videos/{camera}/file_index" not in episode:
        return WHOLE_VIDEO
    return Segment(*(_filled(episode, f"videos/{camera}/{end}_timestamp") for end in ("from", "to")))


def _filled(episode: Episode, column: str) -> float:
    if episode[column] is None or not math.isfinite(float(episode[column])):
        raise FormatError(f"its {column} is empty")
    return float(episode[column])
