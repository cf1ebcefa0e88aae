"""What an edited `predict_velocity` finds in `batch["extra"]` when a video is sampled."""

from collections import UserDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.data import default_collate

from cosmos25.errors import InputError
from cosmos25.generation.autoencoder import Autoencoder


@dataclass(frozen=True, eq=False)
class Extras:
    """Those of a whole video. An aligned one has a row, or a framed picture, for each of the model's frames."""

    values: Mapping[str, object] = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)  # as in `TrainingInfo.extras`

    @property
    def aligned(self) -> dict[str, np.ndarray]:
        names = [name for name in self.values if self.kinds.get(name, "whole") != "whole"]
        return {name: np.asarray(self.values[name]) for name in names}

    def check_length(self, num_frames: int) -> None:
        for name, rows in self.aligned.items():
            if len(rows) < num_frames:
                raise InputError(f"{name} lasts {len(rows)} frames, and the video {num_frames}: make that shorter")

    def of_clip(self, frame_numbers: np.ndarray, autoencoder: Autoencoder) -> dict[str, object]:
        """As a cache would hold them for a clip of these frames. Beyond either end, the nearest row is repeated."""
        values = dict(self.values)
        for name, all_rows in self.aligned.items():
            rows = all_rows.take(frame_numbers, axis=0, mode="clip")
            values[name] = autoencoder.encode(rows[None])[0] if self.kinds[name] == "video" else rows
        return values


NO_EXTRAS = Extras()


class BatchExtras(UserDict[str, object]):
    """None stands for an extra that training had and that was not given. A loss alone may have used it."""

    def __getitem__(self, name: str) -> object:
        value = super().__getitem__(name)
        if value is None:
            raise InputError(
                f"predict_velocity reads {name!r}: pass --extra {name}=FILE or --dataset_name, or in Python `extra=`"
            )
        return value


def collate_extras(
    clips: Sequence[dict[str, object]], kinds: Mapping[str, str], device: torch.device
) -> dict[str, object]:
    given = send_to_device(default_collate(list(clips)), device)
    return dict.fromkeys(kinds) | given
