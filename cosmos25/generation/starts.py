"""Where an environment's episodes start: at the first frames of a dataset's."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import InputError
from cosmos25.generation.recordings import RawDataset, RawEpisode

logger = logging.getLogger(__name__)


@dataclass
class Starts:
    """Each environment of a vector has its own, and together they take the first `count` recordings in turn."""

    recordings: Sequence[RawEpisode] = ()
    count: int = 0  # The others are taken only by name.
    env_index: int = 0
    num_envs: int = 1
    num_passed: int = 0  # the recordings before the next one of the vector's first environment

    @classmethod
    def of_dataset(cls, name: str, info: TrainingInfo, max_samples: int | None) -> "Starts":
        recordings = RawDataset(name, info, with_extras=bool(info.trainer_flags)).recordings(max_samples)
        held_out = [each for each in recordings if each.id.is_fair_test(info)]
        trained = [each for each in recordings if each.id.is_held_out(info) is False]
        chosen = held_out or trained or [each for each in recordings if each.can_start(info)]
        if not chosen:
            recordings[0].trajectory(info)  # It raises the cause.
        if all(each.id.is_held_out(info) for each in chosen):
            logger.info(f"There are {len(chosen)} different starts: the held-out episodes of {name}")
        else:
            doubt = "The model was trained on them" if not held_out and trained else "Whether it saw them is unknown"
            logger.warning(f"There are {len(chosen)} different starts in {name}. {doubt}")
        others = set(recordings) - set(chosen)
        return cls(chosen + [each for each in recordings if each in others], len(chosen))

    def choose(self, episode: str | int | None, seed: int | None) -> int:
        """The index of a recording: the named one, the seed's, or else the next."""
        if episode is not None:
            return self._find(episode)
        if not self.recordings:
            raise InputError("there is no episode to start from: pass `dataset_name=`, or an observation")
        if seed is not None:
            self.num_passed = seed - self.env_index
        index = (self.num_passed + self.env_index) % self.count
        self.num_passed += self.num_envs
        return index

    def _find(self, episode: str | int) -> int:
        for index, recording in enumerate(self.recordings):
            if recording.is_named(episode):
                return index
        raise InputError(f"there is no episode {episode} to start from: pass `dataset_name=`, or an observation")
