"""Does noise on the clean frames reduce drift? Run `make quickstart-robot` first, for its cache.

    python benchmarks/context_noise.py outputs/quickstart-robot

It trains the quickstart's model with and without the noise, on three seeds, and rolls each out for 64 actions.
"""

import argparse
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

import quickstart_robot as puck  # noqa: E402
from cosmos25 import WorldModel  # noqa: E402
from cosmos25.cli.commands import as_words  # noqa: E402
from cosmos25.model import shapes  # noqa: E402

SEEDS = (0, 1, 2)
EPISODES = 64
HORIZONS = (8, 24, 64)
CLEAN = "    noisy = torch.where(clean, latents, noisy)\n"
# As in Ctrl-World: a strength from 0 to 0.2 for each clip, of which the network is not told.
NOISED = """    strength = 0.2 * torch.rand_like(sigma) * model.training
    noisy = torch.where(clean, (latents + strength * noise) / (1 + strength**2).sqrt(), noisy)
"""


def train(folder: Path, variant: str, seed: int) -> Path:
    output = folder / "context-noise" / f"{variant}-{seed}"
    output.parent.mkdir(exist_ok=True)
    source = (ROOT / "train_cosmos25_t2w.py").read_text()
    assert source.count(CLEAN) == 1
    script = output.with_suffix(".py")
    script.write_text(source.replace(CLEAN, NOISED) if variant == "noised" else source)
    flags = puck.TRAINING | {"dataset_name": folder / "cache", "output_dir": output, "seed": seed}
    flags |= {"context_frames": 5, "max_train_steps": 1200, "validation_episodes": 0}
    flags["resume_from_checkpoint"] = "latest"
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, script, *as_words(**flags)], check=True, capture_output=True, env=environment)
    return output


def main(folder: Path) -> None:
    jobs = list(itertools.product(("clean", "noised"), SEEDS))
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda job: train(folder, *job), jobs))
    paths, actions = puck.random_episodes(EPISODES, np.random.default_rng(1), puck.HISTORY + HORIZONS[-1])
    past, truth = np.split(paths, [puck.HISTORY + 1], axis=1)
    places = np.subtract(HORIZONS, 1)
    print(f"Pixels off after {HORIZONS} actions, over {len(paths)} episodes")
    print("still frame", puck.distance(past[:, -1:], truth).mean(axis=0)[places].round(2))
    for run in runs:
        episode = WorldModel.from_pretrained(run).start(**puck.beginning(past), seed=range(len(paths)))
        frames = np.asarray(episode.step(actions[:, puck.HISTORY :]))
        errors = puck.distance(shapes.center_of(frames), truth)
        print(run.name, errors.mean(axis=0)[places].round(2), f"mean of all {errors.mean():.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="The quickstart's output folder.")
    main(parser.parse_args().folder)
