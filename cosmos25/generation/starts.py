"""Where an environment's episodes start: at the first frames of a dataset's."""

from collections.abc import Sequence
from dataclasses import dataclass

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import InputError
from cosmos25.generation.recordings import RawDataset, RawEpisode


@dataclass
class Starts:
    """Each environment of a vector has its own, and together they take all recordings in turn."""

    recordings: Sequence[RawEpisode]  # The held-out ones come first.
    num_held_out: int
    env_index: int = 0
    num_envs: int = 1
    num_passed: int = 0  # the recordings before the next one of the vector's first environment

    @classmethod
    def of_dataset(cls, name: str, info: TrainingInfo, max_samples: int | None) -> "Starts":
        dataset = RawDataset(name, info, with_extras=bool(info.trainer_flags))
        recordings = dataset.recordings(max_samples)
        held_out = [recording for recording in recordings if recording.id.is_held_out(info)]
        others = [recording for recording in recordings if not recording.id.is_held_out(info)]
        return cls(held_out + others, len(held_out))

    def choose(self, episode: str | int | None, seed: int | None) -> int:
        """The index of a recording. A seed chooses among the held-out ones, and with neither all are taken in turn."""
        if episode is not None:
            return self._find(episode)
        if not self.recordings:
            raise InputError("there is no episode to start from: pass `dataset_name=`, or an observation")
        if seed is None:
            index = (self.num_passed + self.env_index) % len(self.recordings)
        else:
            num_choices = self.num_held_out or len(self.recordings)
            index = seed % num_choices
            # A vector's episodes continue from different places, even where their seeds chose the same one.
            self.num_passed = (seed - self.env_index) % num_choices
        self.num_passed += self.num_envs
        return index

    def _find(self, episode: str | int) -> int:
        for index, recording in enumerate(self.recordings):
            if recording.is_named(episode):
                return index
        raise InputError(f"there is no episode {episode} to start from: pass `dataset_name=`, or an observation")
