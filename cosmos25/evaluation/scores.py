"""Score predicted episodes against the truth, frame by frame, beside the guesses that need no model."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.generation.cameras import tile_of
from cosmos25.generation.fidelity import psnr, ssim

# A measure's name alone is the prediction's score. With these endings it is the trivial guess's, the VAE's round
# trip's, and the standard error of the prediction's lead over the trivial guess.
FLOOR, CEILING, MARGIN = "_floor", "_ceiling", "_standard_error"
MOVING, CAMERA = "psnr_moving", "psnr_camera_"
LEAST_CHANGE = 24  # of 255 levels, in a pixel that moves: more than a codec's noise
STILL = "a still frame"
MEASURES = {  # what each is measured on, and its trivial guess
    "psnr": ("the whole picture", STILL),
    MOVING: ("the parts that move", STILL),
    "state_error": ("the state", "holding the last state"),
    "reward_error": ("the reward", "guessing the mean reward"),
}
Scores = dict[str, list[float]]  # for each frame ahead


def measures_in(names: Collection[str]) -> list[str]:
    """Those that have a trivial guess to be judged against, the whole picture's first."""
    return [name for name in names if name + FLOOR in names and name != "ssim"]


def describe(measure: str) -> tuple[str, str]:
    return MEASURES.get(measure, (f"the camera {measure.removeprefix(CAMERA)}", STILL))


def score_frames(
    predicted: np.ndarray, truth: np.ndarray, info: TrainingInfo, source: str, round_trip: np.ndarray | None = None
) -> pd.DataFrame:
    """A row for each frame ahead. Every video begins with the last frame that the model was given."""
    moves = (np.abs(truth.astype(np.int16) - truth[0]) > LEAST_CHANGE).any(axis=(0, -1))
    regions = {"psnr": np.ones_like(moves), MOVING: moves}
    cameras = info.tiles or [camera for camera in info.cameras or () if camera.name in source]
    for camera in cameras if len(info.cameras or ()) > 1 else ():
        regions[CAMERA + camera.short_name] = region = np.zeros_like(moves)
        tile_of(region[..., None], camera, info)[:] = True

    where = moves if moves.any() else regions["psnr"]
    scores = {"sharpness": edge_strength(predicted, where) / edge_strength(truth, where)}
    for bound, video in {"": predicted, FLOOR: truth[:1], CEILING: round_trip}.items():
        if video is not None:
            scores["ssim" + bound] = ssim(video, truth)
            for name, region in regions.items():
                if region.any():
                    scores[name + bound] = psnr(video[:, None, region], truth[:, None, region])
    return pd.DataFrame(scores).iloc[1:]


def edge_strength(video: np.ndarray, region: np.ndarray) -> np.ndarray:
    """The root mean square of each frame's gradient, in levels. Blur lowers it, though it raises PSNR."""
    down, across = np.gradient(video.mean(axis=-1, dtype=np.float32), axis=(1, 2))
    return np.sqrt((down**2 + across**2)[:, region].mean(axis=1)).clip(min=0.1)


def score_outcomes(outcomes: np.ndarray, true: Mapping, info: TrainingInfo) -> pd.DataFrame:
    """Squared errors in training's standard deviations, from each new frame's state and then its reward.

    The true states begin with the given frame's. The trivial guesses are that state, and training's mean reward.
    """
    guesses = {}
    if info.states:
        guesses["state_error"] = info.states, true["states"][1:], outcomes[:, : info.states.size], true["states"][:1]
    if info.rewards:
        guesses["reward_error"] = info.rewards, true["rewards"], outcomes[:, -1:], info.rewards.mean
    scores = {}
    for name, (spec, truth, predicted, trivial) in guesses.items():
        for bound, guess in {"": predicted, FLOOR: trivial}.items():
            error = spec.normalize(guess) - spec.normalize(truth[: len(outcomes)])
            scores[name + bound] = error.square().mean(dim=1).numpy()
    return pd.DataFrame(scores, index=range(1, len(outcomes) + 1))


def average(episodes: list[pd.DataFrame]) -> Scores:
    """For each frame ahead, over the episodes that last so long. A ceiling counts only if all of them have one."""
    table = pd.concat(episodes)
    if table.get("psnr" + CEILING, table["psnr"]).isna().any():
        table = table.drop(columns=table.filter(like=CEILING))
    means = table.groupby(level=0).mean()
    for name in [name for name in table if name + FLOOR in table]:
        lead = table[name] - table[name + FLOOR]
        means[name + MARGIN] = lead.groupby(level=0).sem()
    means["episodes"] = table.groupby(level=0).size()
    return {str(name): column.dropna().tolist() for name, column in means.items()}
