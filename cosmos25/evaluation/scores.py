"""Score predicted episodes against the truth, frame by frame, beside the guesses that need no model."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.evaluation.fidelity import psnr, ssim
from cosmos25.generation.autoencoder import Autoencoder
from cosmos25.generation.cameras import tile_of
from cosmos25.generation.replay import Replay
from cosmos25.generation.trajectory import Trajectory
from cosmos25.model.actions import Normalizer

# A measure's name alone is the prediction's score. These are the endings of the others.
FLOOR = "_floor"  # the trivial guess's
CEILING = "_ceiling"  # that of the VAE's round trip
LEADS = "_lead_by_episode"  # the prediction's over the trivial guess, on the whole horizon
MOVING = "psnr_moving"
CAMERA = "psnr_camera_"  # with the camera's name after it
ERRORS = ("state_error", "reward_error")  # the measures on which lower is better
LEAST_CHANGE = 24  # of 255 levels, in a pixel that moves: more than a codec's noise
STILL = "a still frame"
MEASURES = {  # what each is measured on, and its trivial guess
    "psnr": ("the whole picture", STILL),
    MOVING: ("the parts that move", STILL),
    "state_error": ("the state", "holding the last state"),
    "reward_error": ("the reward", "guessing the mean reward"),
}
Scores = dict[str, list[float]]  # for each frame ahead, but for the LEADS


def measures_in(names: Collection[str]) -> list[str]:
    """Those that have a trivial guess to be judged against, the whole picture's first."""
    return [name for name in names if name + FLOOR in names and name != "ssim"]


def describe(measure: str) -> tuple[str, str]:
    """What it is measured on, and its trivial guess."""
    return MEASURES.get(measure, (f"the camera {measure.removeprefix(CAMERA)}", STILL))


def vae_ceiling(trajectory: Trajectory, autoencoder: Autoencoder, num_frames: int) -> np.ndarray | None:
    """The best that a replay's video could be. Frames that were themselves decoded have none."""
    if not trajectory.is_exact:
        return None
    return autoencoder.round_trip(trajectory.frames, num_frames)[trajectory.start :]


def score_replay(replay: Replay, info: TrainingInfo, ceiling: np.ndarray | None = None) -> pd.DataFrame:
    """A row for each frame ahead, from 1 on, and a column for each score."""
    trajectory = replay.trajectory
    scores = score_frames(replay.video, trajectory.truth, info, trajectory.source, ceiling)
    if info.states and trajectory.states is not None:
        true_states = trajectory.states[trajectory.num_given :]
        scores["state_error"] = _squared_error(replay.prediction.states, true_states, info.states)
        scores["state_error" + FLOOR] = _squared_error(trajectory.states[trajectory.start], true_states, info.states)
    if info.rewards and trajectory.rewards is not None:
        true_rewards = trajectory.rewards[trajectory.start :]
        scores["reward_error"] = _squared_error(replay.prediction.rewards[:, None], true_rewards, info.rewards)
        scores["reward_error" + FLOOR] = _squared_error(info.rewards.mean, true_rewards, info.rewards)
    return scores


def _squared_error(guess: ArrayLike, truth: np.ndarray, spec: Normalizer) -> np.ndarray:
    """For each frame, in training's standard deviations."""
    error = spec.normalize(guess) - spec.normalize(truth)
    return error.square().mean(dim=1).numpy()


def score_frames(
    predicted: np.ndarray, truth: np.ndarray, info: TrainingInfo, source: str, ceiling: np.ndarray | None = None
) -> pd.DataFrame:
    """A row for each frame ahead. Every video begins with the last frame that the model was given."""
    change = np.abs(truth.astype(np.int16) - truth[0])
    moving = (change > LEAST_CHANGE).any(axis=(0, -1))
    everywhere = np.ones_like(moving)
    regions = {"psnr": everywhere, MOVING: moving} | _camera_regions(moving.shape, info, source)
    videos = {"": predicted, FLOOR: truth[:1]}
    if ceiling is not None:
        videos[CEILING] = ceiling

    edges = moving if moving.any() else everywhere
    scores = {"sharpness": _edge_strength(predicted, edges) / _edge_strength(truth, edges)}
    for ending, video in videos.items():
        scores["ssim" + ending] = ssim(video, truth)
        for name, region in regions.items():
            if region.any():
                scores[name + ending] = psnr(video[:, None, region], truth[:, None, region])
    return pd.DataFrame(scores).iloc[1:]


def _camera_regions(size: tuple[int, ...], info: TrainingInfo, source: str) -> dict[str, np.ndarray]:
    """A mask for each camera that this video shows, if the model knows several."""
    cameras = info.cameras or ()
    if len(cameras) < 2:
        return {}
    regions = {}
    for camera in info.tiles or [camera for camera in cameras if camera.name in source]:
        region = np.zeros(size, bool)
        tile_of(region[..., None], camera, info)[:] = True
        regions[CAMERA + camera.short_name] = region
    return regions


def _edge_strength(video: np.ndarray, region: np.ndarray) -> np.ndarray:
    """The root mean square of each frame's gradient, in levels. Blur lowers it, though it raises PSNR."""
    gray = video.mean(axis=-1, dtype=np.float32)
    down, across = np.gradient(gray, axis=(1, 2))
    squared = down**2 + across**2
    return np.sqrt(squared[:, region].mean(axis=1)).clip(min=0.1)


def average(episodes: Sequence[pd.DataFrame]) -> Scores:
    """For each frame ahead, over the episodes that last so long. A ceiling counts only if all of them have one."""
    table = pd.concat(episodes)
    if not all("psnr" + CEILING in episode for episode in episodes):
        table = table.drop(columns=table.filter(like=CEILING))
    means = table.groupby(level=0).apply(lambda frame: frame.apply(pooled))
    means["episodes"] = table.groupby(level=0).size()
    scores = {str(name): column.dropna().tolist() for name, column in means.items()}
    for name in measures_in(list(table)):
        leads = [pooled(each[name]) - pooled(each[name + FLOOR]) for each in episodes if name in each]
        scores[name + LEADS] = [-lead if name in ERRORS else lead for lead in leads]
    return scores


def pooled(scores: pd.Series) -> float:
    """Their mean. Decibels are averaged as errors, or one frame in which nothing moves would outweigh the rest."""
    if str(scores.name).startswith("psnr"):
        return float(-10 * np.log10((10 ** (-scores / 10)).mean()))
    return float(scores.mean())
