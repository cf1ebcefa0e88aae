"""Time the denoising loop of the stock pipeline with the stock, the compiled and the tuned transformer.

    python benchmarks/generation.py [video] [rollout]

`video` has 2B's width, a LoRA and guidance: all blocks on a GPU, and two on a CPU. `rollout` has actions, a LoRA, no
guidance, and 28 blocks so narrow that the time is the host's. Weights are random, and decoding is left out.
"""

import argparse
import contextlib
import functools
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

import diffusers
import torch
from diffusers import CosmosTransformer3DModel

from benchmarks.step_bf16 import bf16_through_fp32, cpu_lacks_bf16
from cosmos25.checkup.measuring import seconds, sharing_weights, table
from cosmos25.checkup.steps import ROBOT_SHAPE, VIDEO_SHAPE, build_model
from cosmos25.cli.device import device_name
from cosmos25.generation.guardrail import MiniatureChecker
from cosmos25.model.actions import add_action_embedder, example_inputs
from cosmos25.model.clip_shape import TEXT_TOKENS, count_latent_frames, shape_name
from cosmos25.model.files import MINIATURE_DIR
from cosmos25.tuned import reusing_text, tune_for_inference

VARIANTS = ("stock", "stock compiled", "tuned", "tuned compiled")


class GenerationCase(NamedTuple):
    size: str
    blocks: int
    shape: tuple[int, int, int]
    steps: int
    guidance: float
    text_tokens: int
    action_size: int


def cases(on_gpu: bool) -> dict[str, GenerationCase]:
    video = GenerationCase("2B", 28, VIDEO_SHAPE, steps=36, guidance=7, text_tokens=TEXT_TOKENS, action_size=0)
    return {
        "video": video if on_gpu else video._replace(blocks=2, shape=ROBOT_SHAPE, steps=2),
        "rollout": GenerationCase("narrow", 28, (13, 32, 32), steps=36, guidance=1, text_tokens=16, action_size=7),
    }


def set_up(
    name: str, model: CosmosTransformer3DModel, extra_inputs: dict[str, torch.Tensor]
) -> CosmosTransformer3DModel:
    transformer = sharing_weights(model)
    if name.startswith("tuned"):
        assert tune_for_inference(transformer, compile="compiled" in name) is None
    elif "compiled" in name:
        for block in transformer.transformer_blocks:
            block.compile()
    transformer.register_forward_pre_hook(
        lambda _, args, given: (args, given | extra_inputs), with_kwargs=True, prepend=True
    )
    return transformer


def compare(case: GenerationCase, device: torch.device, rounds: int) -> None:
    frames, height, width = case.shape
    model = build_model(case.size, device, lora=True, blocks=case.blocks)
    if case.action_size:
        add_action_embedder(model, case.action_size)
    torch.nn.Module.to(model.eval(), torch.bfloat16)
    extra_inputs = example_inputs(model, 1, count_latent_frames(frames), device)
    transformers = {name: set_up(name, model, extra_inputs) for name in VARIANTS}
    # Of the miniature, only the scheduler and the VAE's config are used.
    parts = {"transformer": model, "text_encoder": None, "tokenizer": None, "safety_checker": MiniatureChecker()}
    pipeline = diffusers.Cosmos2_5_PredictBasePipeline.from_pretrained(MINIATURE_DIR, **parts).to(device)
    pipeline.set_progress_bar_config(disable=True)
    texts = torch.randn(2, 1, case.text_tokens, model.config.text_embed_dim, device=device, dtype=torch.bfloat16)
    options = {"num_frames": frames, "height": height, "width": width, "output_type": "latent"}
    options |= {"num_inference_steps": case.steps, "guidance_scale": case.guidance}

    def denoise(name: str) -> torch.Tensor:
        pipeline.transformer = transformers[name]
        generator = torch.Generator().manual_seed(0)
        with reusing_text(pipeline.transformer):
            output = pipeline(prompt_embeds=texts[0], negative_prompt_embeds=texts[1], generator=generator, **options)
        return output.frames

    latents = {name: denoise(name) for name in VARIANTS}
    times: dict[str, list[float]] = {name: [] for name in VARIANTS}
    for _ in range(rounds):
        for name in VARIANTS:
            times[name].append(seconds(functools.partial(denoise, name), device))
    rows = []
    for name, each in times.items():
        speed = statistics.median(times["stock"]) / statistics.median(each)
        distance = (latents[name] - latents["stock"]).norm() / latents["stock"].norm()
        time = f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})"
        rows.append([name, time, f"{speed:.2f}x", f"{distance:.1e}"])
    print(f"\n{shape_name(case.shape)}, {case.blocks} {case.size} blocks, {case.steps} steps, guidance {case.guidance}")
    print(table(["transformer", "seconds (range)", "speed", "latents' distance from stock"], rows), flush=True)


def main() -> None:
    diffusers.logging.set_verbosity_error()  # the miniature's checker is not of NVIDIA's class
    diffusers.logging.disable_progress_bar()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="The default is both.")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N", help="Timed runs of each.")
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    known = cases(device.type == "cuda")
    if unknown := set(args.cases) - known.keys():
        parser.error(f"no case named {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    print(f"Measured on {device_name(device)}, {torch.get_num_threads()} threads, torch {torch.__version__}, in bf16.")
    for name in args.cases or known:
        emulate = name == "video" and device.type == "cpu" and cpu_lacks_bf16()
        torch.compiler.reset()
        with bf16_through_fp32() if emulate else contextlib.nullcontext():
            compare(known[name], device, args.rounds)


if __name__ == "__main__":
    main()
