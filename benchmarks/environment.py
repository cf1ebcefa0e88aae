"""One step of the environment for 8 episodes at 13x256x320, with the VAE, beside the stock model at its 36 steps.

    python benchmarks/environment.py

A GPU runs the whole 2B model and VAE, on random weights. A CPU runs two of its blocks, and a VAE that is narrower in
the same proportion. The FLOPs are always those of the whole: each call that was made is counted again at full size.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import torch
from diffusers import AutoencoderKLWan, CosmosTransformer3DModel
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from cosmos25 import WorldModel, make_env, tuned
from cosmos25.checkup.machine import DEVICE, ON_GPU
from cosmos25.checkup.measuring import seconds, table
from cosmos25.checkup.runs import TRAINER, run
from cosmos25.checkup.steps import ROBOT_SHAPE, build_model
from cosmos25.generation.guardrail import MiniatureChecker
from cosmos25.model.files import MINIATURE_DIR
from cosmos25.model.released_configs import released_config
from cosmos25.storage.video_writer import write_mp4
from cosmos25.tuned.cost_model import Workload, fake_copy
from cosmos25.tuned.op_counter import OpCounter

EPISODES = 8
JOINTS = 7
STEPS = 4
FRAMES, HEIGHT, WIDTH = ROBOT_SHAPE
OPTIONS: dict = {"mixed_precision": "bf16", "safety_checker": "__main__:Unchecked"}


class Unchecked(MiniatureChecker):
    """Random weights make only noise."""


def train_world(folder: Path, context_frames: int) -> Path:
    base = folder / "base"
    robot = folder / "robot"
    shutil.copytree(MINIATURE_DIR, base, ignore=shutil.ignore_patterns("transformer", "vae"))
    text_width = CosmosTransformer3DModel.load_config(MINIATURE_DIR / "transformer")["crossattn_proj_in_channels"]
    config = released_config("2B") | {"num_layers": 28 if ON_GPU else 2, "crossattn_proj_in_channels": text_width}
    CosmosTransformer3DModel(**config).save_pretrained(base / "transformer")
    AutoencoderKLWan(base_dim=96 if ON_GPU else 24).save_pretrained(base / "vae")
    rng = np.random.default_rng(0)
    write_mp4(robot / "0.mp4", rng.integers(0, 256, (*ROBOT_SHAPE, 3), np.uint8))
    np.save(robot / "0.action.npy", rng.normal(size=(FRAMES, JOINTS)))
    np.save(robot / "0.reward.npy", rng.normal(size=FRAMES))
    flags = {"action_column": "action", "reward_column": "reward", "default_caption": "A robot.", "max_train_steps": 1}
    flags |= {"num_frames": FRAMES, "height": HEIGHT, "width": WIDTH, "context_frames": context_frames}
    run(TRAINER, pretrained_model_name_or_path=base, dataset_name=robot, output_dir=folder / "world", **flags)
    return folder / "world"


def count_passes(passes: int, is_tuned: bool) -> int:
    """Of the whole 2B model with a LoRA. Only the first pass computes the text's keys and values, if it is tuned."""
    workload = Workload(ROBOT_SHAPE, EPISODES)
    flops = []
    model = build_model("2B", torch.device("meta"))
    with FakeTensorMode(), torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        transformer = fake_copy(model, workload, len(model.transformer_blocks))
        if is_tuned:
            tuned.apply_tuned_forward(transformer)
        inputs = workload.random_inputs(transformer, torch.device("cpu"))
        with tuned.reusing_text(transformer):
            for _ in range(2):
                with OpCounter() as counter:
                    transformer(**inputs)
                flops.append(counter.flops)
    return flops[0] + flops[1] * (passes - 1)


def count_vae(method: str, calls: mock.Mock) -> int:
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        for call in calls.call_args_list:
            getattr(AutoencoderKLWan(), method)(torch.empty(call.args[0].shape))
    return counter.get_total_flops()


def measure(model: WorldModel, work: Callable[[], object]) -> list[str]:
    """TFLOP for each episode in the transformer, the encoder, the decoder and all three, and then the seconds."""
    with (
        mock.patch.object(model.vae, "encode", wraps=model.vae.encode) as encode,
        mock.patch.object(model.vae, "decode", wraps=model.vae.decode) as decode,
        mock.patch.object(model.transformer, "forward", wraps=model.transformer.forward) as forward,
    ):
        time = seconds(work, DEVICE)
    assert all(len(call.kwargs["hidden_states"]) == EPISODES for call in forward.call_args_list)
    is_tuned = bool(getattr(model.transformer, "tuning", None))
    flops = [count_passes(forward.call_count, is_tuned), count_vae("encode", encode), count_vae("decode", decode)]
    return [*(f"{each / EPISODES / 1e12:.1f}" for each in [*flops, sum(flops)]), f"{time:.1f}"]


def main(args: argparse.Namespace, folder: Path) -> None:
    world = train_world(folder, args.context_frames)
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (EPISODES, args.context_frames, HEIGHT, WIDTH, 3), np.uint8)
    actions = rng.normal(size=(EPISODES, FRAMES - args.context_frames, JOINTS))
    env = make_env(world, n_envs=EPISODES, num_inference_steps=STEPS, predict_every=actions.shape[1], **OPTIONS)
    model = env.envs[0].model

    def step() -> None:
        env.reset(options={"each": [{"observation": {"pixels": each[-1]}, "history": each[:-1]} for each in frames]})
        for action in actions.swapaxes(0, 1):
            env.step(action)

    def score() -> None:
        model.start(frames[0, -1], history=frames[0, :-1], num_inference_steps=STEPS, sampler="euler").score(actions)

    if ON_GPU:
        step()  # which compiles
    rows = [[f"the environment, {STEPS} steps", *measure(model, step)]]
    rows.append(["8 plans from one start, without frames", *measure(model, score)])
    if not args.skip_stock:
        stock = WorldModel.from_pretrained(world, forward="stock", **OPTIONS)
        figures = measure(stock, lambda: stock.rollout(frames[:, -1], actions, history=frames[:, :-1]))
        rows.append(["stock, 36 steps", *figures])
    header = ["a chunk", "transformer", "encoder", "decoder", "TFLOP an episode", f"seconds for {EPISODES}"]
    print(table(header, rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context_frames", type=int, choices=[1, 5, 9], default=1)
    parser.add_argument("--skip_stock", action="store_true", help="Leave out the slow baseline.")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
