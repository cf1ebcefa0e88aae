"""What limits a model of benchmarks/pusht.py, and can its sampler tell when a rollout is lost?

    python -m benchmarks.pusht_limits outputs/pusht/mixed-1200-cache-6000x32 outputs/pusht/mixed-1200

It predicts held-out episodes from their true actions: each chunk from the true frame, and all from the first.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor

from benchmarks.pusht_parts.policies import CORNERS, read_pose
from benchmarks.pusht_parts.world import LOOK_EVERY
from cosmos25 import WorldEnv, WorldModel
from cosmos25.generation.trajectory import Trajectory

EPISODES = 30
STEPS = 4


def corner_errors(pictures: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Of the block as a policy reads it, in the simulator's units. The block is 120 long."""
    ours, true = (np.array([read_pose(picture).to_world(CORNERS) for picture in each]) for each in (pictures, truth))
    return np.abs(ours - true).mean(axis=1)


@contextmanager
def watching_estimates(model: WorldModel) -> Iterator[list[Tensor]]:
    """What each sampling step takes the latents to be in the end."""
    estimates: list[Tensor] = []

    def note(module: torch.nn.Module, args: tuple, inputs: dict, output: tuple[Tensor]) -> None:
        noisy = inputs["hidden_states"]
        estimates.append(torch.where(inputs["condition_mask"] > 0, noisy, noisy - inputs["timestep"] * output[0]))

    with model.transformer.register_forward_hook(note, with_kwargs=True):
        yield estimates


def root_mean_square(values: Tensor) -> np.ndarray:
    return values.flatten(1).square().mean(dim=1).sqrt().numpy()


def roll_out(model: WorldModel, episodes: list[Trajectory], from_truth: bool) -> dict[str, np.ndarray]:
    """Each measure is [chunks, episodes]."""
    frames = np.stack([episode.frames for episode in episodes])
    actions = np.array([episode.actions for episode in episodes])
    states = np.array([episode.states for episode in episodes])
    rows = []
    for start in range(0, actions.shape[1], LOOK_EVERY):
        if from_truth or not start:
            rollout = model.start(frames[:, start], state=states[:, start], num_inference_steps=STEPS)
        with watching_estimates(model) as estimates:
            video = np.asarray(rollout.play(actions[:, start : start + LOOK_EVERY]))
        last = video[:, -1]
        truth = frames[:, start + LOOK_EVERY]
        change = np.mean(
            [root_mean_square(each) for each in torch.stack(estimates).diff(dim=0)[STEPS // 2 - 1 :]], axis=0
        )
        motion = root_mean_square(estimates[-1][:, :, 1] - estimates[-1][:, :, 0])
        rows.append(
            {
                "error": root_mean_square(torch.from_numpy(last.astype(np.float32) - truth)),
                "corners": corner_errors(last, truth),
                "reward": np.asarray(rollout.rewards).sum(axis=1),
                "the estimate's change": change,
                "that over the motion in latents": change / motion,
                "the motion in latents": motion,
                "the motion in pixels": root_mean_square(torch.from_numpy(last.astype(np.float32) - video[:, 0])),
            }
        )
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def main(args: argparse.Namespace) -> None:
    env = WorldEnv(args.weights, args.dataset_name)
    model = env.model
    episodes = [each.trajectory(model.info) for each in env.starts.recordings[: min(EPISODES, env.starts.count)]]
    returns = [np.sum(np.array(episode.rewards)) for episode in episodes]

    first_frames = np.stack([episode.frames[0] for episode in episodes])
    autoencoder = model.sampler.autoencoder
    pictures = first_frames
    for count in range(1, 9):
        pictures = autoencoder.decode(autoencoder.encode(pictures[:, None].repeat(1 + LOOK_EVERY, axis=1)))[:, -1]
        if count in (1, 4, 8):
            median = np.median(corner_errors(pictures, first_frames))
            print(f"After {count} round trips of the VAE, a still block's corners are off by {median:.1f}.")

    for from_truth in (True, False):
        measures = roll_out(model, episodes, from_truth)
        corners = np.median(measures.pop("corners"), axis=1)
        correlation = np.corrcoef(measures.pop("reward").sum(axis=0), returns)[0, 1]
        print("Each chunk from the true frame:" if from_truth else "All chunks from the first frame:")
        print(f"  The corners are off by {corners[[0, 3, 7, -1]].round(1)} after 1, 4, 8 and all chunks.")
        print(f"  Episodes' returns correlate with the true ones at {correlation:.2f}.")
        error = measures.pop("error").flatten()
        for name, signal in measures.items():
            values = signal if from_truth else signal.cumsum(axis=0)  # as the error adds up
            print(f"  Rank correlation of the picture's error with {name}: {spearmanr(values.flatten(), error)[0]:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights")
    parser.add_argument("dataset_name")
    main(parser.parse_args())
