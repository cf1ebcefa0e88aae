"""A recorded episode, whether it comes from a raw dataset or from a cache."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.data.held_out import split_hash
from cosmos25.errors import InputError
from cosmos25.generation.extras import NO_EXTRAS, Extras
from cosmos25.records.dataset_record import was_held_out


@dataclass(frozen=True)
class EpisodeId:
    """All cameras and windows of an episode share one."""

    dataset: str
    split: str
    name: str  # such as episode_000007, or the video's path where the dataset numbers no episodes
    dataset_key: str | None = None  # These two are what weights record.
    key: str | None = None

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def number(self) -> str:
        """As --episode takes it: the dataset's own number, or else the name of the file."""
        number = self.stem.removeprefix("episode_")
        return str(int(number)) if number.isdecimal() else number

    @property
    def split_hash(self) -> float:
        """The lowest are held out first."""
        return split_hash(self.name)

    def is_held_out(self, info: TrainingInfo) -> bool | None:
        """None where that is unknown."""
        return was_held_out(info.datasets or (), self.dataset_key, self.key)

    def is_fair_test(self, info: TrainingInfo) -> bool:
        """It was held out or, of weights that cannot know, an episode of its name was."""
        is_held_out = self.is_held_out(info)
        if is_held_out is None and not info.knows_its_episodes:
            return self.split_hash in (info.held_out or ())
        return bool(is_held_out)

    def describe_split(self, info: TrainingInfo) -> str:
        is_held_out = self.is_held_out(info)
        if is_held_out is None:
            return f"It is unknown whether the model was trained on {self.name}"
        if is_held_out:
            return f"{self.name} was held out: the model was not trained on it"
        return f"{self.name} was not held out: the model was trained on it"


def is_named(source: str, episode_name: str, wanted: str | int) -> bool:
    """Whether a user means this video: by its episode's number, or by its file."""
    path = PurePosixPath(source)
    names = (source, path.name, path.stem, episode_name)
    pattern = rf"(episode_)?0*{int(wanted)}" if str(wanted).isdecimal() else re.escape(str(wanted))
    return any(re.fullmatch(pattern, name) for name in names)


@dataclass(frozen=True, eq=False)
class Trajectory:
    """An episode from its first frame on, at a model's size and rate. Numbers are raw, and in the model's order."""

    id: EpisodeId
    source: str  # the video, which tells an episode's cameras apart
    caption: str | None  # None if training gave it one that the weights do not record
    frames: np.ndarray  # uint8 [frames, height, width, 3]
    num_given: int  # A replay starts from this many frames, and predicts the rest.
    actions: np.ndarray | None = None  # [frames - 1, width]: row i leads from frame i to frame i + 1
    states: np.ndarray | None = None  # [frames, size]
    rewards: np.ndarray | None = None  # [frames - 1, 1]: what each row of the actions earned
    successes: np.ndarray | None = None  # [frames - 1, 1]
    extras: Extras = NO_EXTRAS
    is_exact: bool = True  # Otherwise its frames were decoded from a cache's latents.

    def __post_init__(self) -> None:
        if len(self.frames) <= self.num_given:
            raise InputError(f"{self.source} has only {len(self.frames)} frames, which the model needs to start")

    @property
    def start(self) -> int:
        """The number of the last given frame."""
        return self.num_given - 1

    @property
    def truth(self) -> np.ndarray:
        """The last given frame, and those that are to be predicted."""
        return self.frames[self.start :]

    @property
    def num_predicted(self) -> int:
        return len(self.frames) - self.num_given

    @property
    def start_state(self) -> np.ndarray | None:
        return None if self.states is None else self.states[self.start]
