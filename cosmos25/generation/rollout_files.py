"""Save what a world model predicts: the video, and beside it the numbers, each camera or the truth."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.generation.cameras import Picture, to_cameras
from cosmos25.generation.episode import Episode
from cosmos25.generation.guardrail import Guardrail
from cosmos25.generation.replay import Replay
from cosmos25.generation.video_files import read_mp4
from cosmos25.generation.video_folder import beside, save_video, slug_of
from cosmos25.generation.world_model import WorldModel
from cosmos25.model.clip_shape import DEFAULT_FPS
from cosmos25.storage.outputs import write_file
from cosmos25.storage.spreadsheets import spreadsheet

FRAMES_AT_A_TIME = 96  # The guardrail judges each piece of a plan as one video.


def save_plan(path: Path, model: WorldModel, episode: Episode, actions: np.ndarray, has_state: bool) -> None:
    """Play a row of `actions` for each frame. The video is written piece by piece, so its length costs no memory."""
    info = model.info
    chunk_frames = model.chunk_length // model.action_spec.frame_skip
    piece_length = chunk_frames * math.ceil(FRAMES_AT_A_TIME / chunk_frames)
    has_outcomes = has_state if info.states else bool(info.rewards)
    tables = []

    def frames() -> Iterator[np.ndarray]:
        with tqdm(total=len(actions), unit="frame", disable=len(actions) <= piece_length) as progress:
            for start in range(0, len(actions), piece_length):
                piece = actions[start : start + piece_length]
                yield from np.asarray(episode.step(piece) if start else episode.play(piece))
                if has_outcomes:
                    tables.append(_outcomes_table(episode.states, episode.rewards, info))
                progress.update(len(piece))

    save_video(path, frames(), info.fps or DEFAULT_FPS)
    if has_outcomes:
        _save_table(path, pd.concat(tables))


def save_each_camera(path: Path, first: Mapping[str, Picture], info: TrainingInfo) -> None:
    """Cut the saved video at `path` into one for each camera of the frame that it began with."""
    for name in first:
        pictures = (to_cameras(frame[None], first, info)[name][0] for frame in read_mp4(path))
        save_video(beside(path, slug_of(name)), pictures, info.fps or DEFAULT_FPS)


def save_replay(path: Path, replay: Replay, guardrail: Guardrail, info: TrainingInfo) -> None:
    """Its video, and another with the truth on the left."""
    video = guardrail.check_video(replay.video)
    fps = info.fps or DEFAULT_FPS
    save_video(path, video, fps)
    save_video(beside(path, "compared"), map(np.hstack, zip(replay.trajectory.truth, video, strict=True)), fps)
    if info.states or info.rewards:
        _save_table(path, _outcomes_table(replay.prediction.states, replay.prediction.rewards, info))


def _outcomes_table(states: np.ndarray | None, rewards: np.ndarray | None, info: TrainingInfo) -> pd.DataFrame:
    """A row for each new frame, and a column for each number that the model predicts."""
    table = pd.DataFrame()
    if info.states:
        names = info.states.names or [f"state_{number}" for number in range(info.states.size)]
        table = pd.DataFrame(states, columns=_distinct(names))
    if info.rewards:
        table["reward"] = rewards
    return table


def _distinct(state_names: Sequence[str]) -> list[str]:
    """A state that is named like another column gets a prefix."""
    taken = ["frame", "reward"]
    for name in state_names:
        while name in taken:
            name = f"state.{name}"
        taken.append(name)
    return taken[2:]


def _save_table(video_path: Path, table: pd.DataFrame) -> None:
    table.insert(0, "frame", range(1, len(table) + 1))
    write_file(video_path.with_suffix(".csv"), spreadsheet(table).encode())
