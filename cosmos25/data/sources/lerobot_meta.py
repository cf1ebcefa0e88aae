"""The files under a LeRobot dataset's meta/: its features, its episodes and its tasks."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from pydantic import TypeAdapter, ValidationError

from cosmos25.data.samples import WHOLE_VIDEO, Segment
from cosmos25.data.sources.captions import to_captions
from cosmos25.data.sources.file_tree import FileTree
from cosmos25.data.sources.splits import split_name
from cosmos25.data.sources.table_files import read_arrow
from cosmos25.storage.text_files import FormatError, parse_json, parse_json_lines

INFO = "meta/info.json"
EPISODES_V2 = "meta/episodes.jsonl"
EPISODES_V3 = "meta/episodes/"
TASKS_V2 = "meta/tasks.jsonl"
TASKS_V3 = "meta/tasks.parquet"
MALFORMED = "not as LeRobot v2.1 or v3.0 writes it"
VERDICTS = ("valid", "invalid")  # GR00T datasets list an annotator's verdict among an episode's tasks.


@dataclass(frozen=True)
class Feature:
    dtype: str | None = None
    shape: list[int | None] | int | None = None
    names: object = None
    info: dict[str, object] | None = None
    video_info: dict[str, object] | None = None

    @property
    def sizes(self) -> list[int]:
        shape = self.shape if isinstance(self.shape, list) else [self.shape]
        return [size for size in shape if size]

    @property
    def flat_names(self) -> list[str]:
        return _flattened(self.names)

    @property
    def is_depth(self) -> bool:
        """By its mark, which has moved from one LeRobot version to the next, or by pixels stated to be gray."""
        details = (self.video_info or {}) | (self.info or {})
        is_marked = details.get("is_depth_map") or details.get("video.is_depth_map")
        is_gray = 1 in self.sizes or str(details.get("video.pix_fmt")).startswith("gray1")
        return bool(is_marked or is_gray)


@dataclass(frozen=True)
class EpisodeRecord:
    place: str
    fields: dict[str, object]

    @cached_property
    def index(self) -> int:
        return int(self.number("episode_index"))

    @property
    def length(self) -> int | None:
        length = str(self.fields.get("length"))
        return int(length) if length.isdecimal() else None

    def number(self, key: str) -> float:
        try:
            number = float(str(self.fields.get(key)))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise FormatError(f"{self.place}: its {key} is empty")
        return number

    def shares_file(self, folder: str) -> bool:
        """In v3 many episodes share each file of `data`, and of `videos/CAMERA`."""
        return f"{folder}/file_index" in self.fields

    def segment(self, camera: str) -> Segment:
        folder = f"videos/{camera}"
        if not self.shares_file(folder):
            return WHOLE_VIDEO
        return Segment(self.number(f"{folder}/from_timestamp"), self.number(f"{folder}/to_timestamp"))


@dataclass(frozen=True)
class LeRobotInfo:
    codebase_version: str
    features: dict[str, Feature]
    fps: float | None = None
    chunks_size: int | None = None
    data_path: str | None = None
    video_path: str | None = None
    splits: dict[str, str] = field(default_factory=dict)
    discarded_episode_indices: set[int] | None = None

    @classmethod
    def load(cls, tree: FileTree) -> "LeRobotInfo":
        try:
            return TypeAdapter(cls).validate_python(parse_json(tree.read_text(INFO), INFO))
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise FormatError(f"{INFO}: {MALFORMED} ({key}: {first['msg']})") from error

    @cached_property
    def split_ranges(self) -> dict[str, range]:
        try:
            return {split_name(name): range(*map(int, text.split(":"))) for name, text in self.splits.items()}
        except (TypeError, ValueError) as error:
            raise FormatError(f"{INFO}: {MALFORMED} (splits: {error})") from error

    def split_of(self, episode_index: int) -> str:
        return next((name for name, indices in self.split_ranges.items() if episode_index in indices), "train")

    def is_discarded(self, episode: EpisodeRecord) -> bool:
        return episode.index in (self.discarded_episode_indices or ()) or episode.fields.get("discarded") is True

    def path_of(self, episode: EpisodeRecord, camera: str | None = None) -> str:
        """The path of a camera's video, or else of the table of frames."""
        folder = f"videos/{camera}" if camera else "data"
        template = self.video_path if camera else self.data_path
        fields = {"video_key": camera, "episode_index": episode.index}
        if episode.shares_file(folder):
            fields["chunk_index"] = int(episode.number(f"{folder}/chunk_index"))
            fields["file_index"] = int(episode.number(f"{folder}/file_index"))
        else:
            fields["episode_chunk"] = episode.index // (self.chunks_size or 1000)

        def fill(match: re.Match[str]) -> str:
            name, digits = match.groups("0")
            if name not in fields:
                raise FormatError(f"{INFO}: {MALFORMED} (the path {template} needs a {name})")
            return str(fields[name]).zfill(int(digits))

        if not template:
            raise FormatError(f"{INFO}: {MALFORMED} (it has no path for {folder})")
        # Not str.format: the template comes from the dataset, and may do no more than pad a number.
        return re.sub(r"\{(\w+)(?::0(\d)d)?\}", fill, template)


class Tasks:
    """The table of tasks, which LeRobot's own loader goes by."""

    def __init__(self, tree: FileTree) -> None:
        self.by_number: dict[str, tuple[str, ...]] = {}
        name = next(filter(tree.exists, [TASKS_V3, TASKS_V2]), None)
        for place, row in _records(tree, name) if name else ():
            if "task_index" not in row:
                raise FormatError(f"{place}: {MALFORMED} (task_index is missing)")
            # In v3 the text is the index of a pandas table, which has no name.
            text = row.get("task", row.get("__index_level_0__"))
            self.by_number[str(row["task_index"])] = to_captions(text, place)
        self._texts = set().union(*self.by_number.values())

    def captions(self, tasks: object, place: str) -> tuple[str, ...]:
        """`tasks` holds texts, or the numbers of tasks."""
        texts: list[str] = []
        for task in to_captions(tasks, place):
            if not self.by_number or not task.isdecimal() or task in self._texts:
                texts.append(task)
            elif task in self.by_number:
                texts += self.by_number[task]
            else:
                raise FormatError(f"{place}: there is no task {task} in the table of tasks")
        return tuple(text for text in dict.fromkeys(texts) if text not in VERDICTS)

    def are_unclear(self, captions: tuple[str, ...]) -> bool:
        """Whether only the frames can tell: an episode has several tasks, or the table's have been reworded."""
        is_one_known_task = len(captions) == 1 and captions[0] in self._texts
        return bool(self._texts) and not is_one_known_task


def read_episodes(tree: FileTree) -> list[EpisodeRecord]:
    shards = [name for name in tree.files if name.startswith(EPISODES_V3) and name.endswith(".parquet")]
    if not shards and not tree.exists(EPISODES_V2):
        raise FormatError(f"{INFO} is there, but neither {EPISODES_V2} nor {EPISODES_V3}")
    tree.fetch(shards)
    return [EpisodeRecord(*record) for name in shards or [EPISODES_V2] for record in _records(tree, name)]


def _records(tree: FileTree, name: str) -> Iterator[tuple[str, dict[str, object]]]:
    """The place and the fields of each row of a Parquet or a JSON Lines file."""
    if name.endswith(".parquet"):
        table = read_arrow(tree.local(name), name, lambda column: not column.startswith("stats/"))
        for number, row in enumerate(table.to_pylist(), start=1):
            yield f"{name}, row {number}", row
        return
    for number, line in parse_json_lines(tree.read_text(name), name):
        if not isinstance(line, dict):
            raise FormatError(f"{name}, line {number}: {MALFORMED} (an object is expected)")
        yield f"{name}, line {number}", line


def _flattened(names: object) -> list[str]:
    """A feature's names may be a list, lists in a list, {"motors": [...]} or {name: position}."""
    if isinstance(names, dict):
        names = [inner if isinstance(inner, list | dict) else key for key, inner in names.items()]
    if isinstance(names, list):
        return [name for inner in names for name in _flattened(inner)]
    return [str(names or "")]
