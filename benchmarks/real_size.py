"""The 2B commands on a model of the real size with random weights, from a loopback Hub.

    python benchmarks/real_size.py --clips FOLDER --work_dir outputs/real_size

It needs Linux and 30 GB of disk. For each command it prints the time, the peak host memory and the weights fetched.
"""

import argparse
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from diffusers import AutoencoderKLWan, CosmosTransformer3DModel
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

from cosmos25.model.files import MINIATURE_DIR
from cosmos25.model.released_configs import released_config

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from loopback_hub import TOKEN, LoopbackHub  # noqa: E402

REPO, REVISION = "nvidia/Cosmos-Predict2.5-2B", "diffusers/base/post-trained"
# The weights are noise and hold nothing of NVIDIA's, so a checker that passes everything is in order here.
CHECKER = """class ForNoise:
    def check_text_safety(self, prompt): return True
    def check_video_safety(self, frames): return frames
"""
# A CPU without a bf16 unit needs minutes for one caption. This changes only how a product is computed.
THROUGH_FP32 = """import torch
def through_fp32(operation):
    def wide(x):
        return x.float() if torch.is_tensor(x) and x.dtype == torch.bfloat16 else x
    def wrapped(*inputs, **named):
        dtype = (inputs[0] if inputs else named["query"]).dtype
        return operation(*map(wide, inputs), **{name: wide(x) for name, x in named.items()}).to(dtype)
    return wrapped
for name in ("linear", "scaled_dot_product_attention"):
    setattr(torch.nn.functional, name, through_fp32(getattr(torch.nn.functional, name)))
"""


def save_random(make: Callable[[], Any], folder: Path) -> None:
    with torch.device("meta"):
        model = make()
    pool = (torch.randn(2**24 + 1) * 0.02).bfloat16()  # drawing billions of values would take minutes
    weights: dict[str, torch.Tensor] = {}
    for name, like in model.state_dict().items():
        values = pool.roll(len(weights) * 7919).repeat(like.numel() // len(pool) + 1)[: like.numel()]
        is_gain = "norm" in name and like.squeeze().ndim == 1
        weights[name] = (values + is_gain).view(like.shape)
    model.load_state_dict(weights, assign=True)
    model.save_pretrained(folder, max_shard_size="2GB")


def save_pipeline(folder: Path) -> None:
    """NVIDIA's layout. The text encoder has the real width and depth, but thin MLPs and the miniature's vocabulary."""
    weights = shutil.ignore_patterns("transformer", "vae", "text_encoder")
    shutil.copytree(MINIATURE_DIR, draft := folder.with_name("draft"), ignore=weights, dirs_exist_ok=True)
    small = Qwen2_5_VLConfig.from_pretrained(MINIATURE_DIR / "text_encoder")
    text = {"hidden_size": 3584, "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
    text |= {"intermediate_size": 64, "vocab_size": small.text_config.vocab_size}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    tokens = {"bos_token_id": None, "eos_token_id": small.text_config.eos_token_id}
    config = Qwen2_5_VLConfig(
        text_config={**text, **tokens, "rope_parameters": rope}, vision_config=small.vision_config.to_dict()
    )
    save_random(lambda: Qwen2_5_VLForConditionalGeneration(config), draft / "text_encoder")
    save_random(lambda: CosmosTransformer3DModel(**released_config("2B")), draft / "transformer")
    save_random(AutoencoderKLWan, draft / "vae")
    draft.rename(folder)


def commands(robot: Path | None) -> dict[str, str]:
    """The README's first three commands, and the other scripts. Of a repeated flag, the last counts."""
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    train, generate, export = blocks[0].replace("\\\n", "").splitlines()
    shape = "--height 32 --width 48 --num_frames 5"
    videos = "--num_inference_steps 1 --safety_checker for_noise:ForNoise"
    train += f" {shape} --max_train_steps 1"
    resume = "--resume_from_checkpoint latest --max_train_steps 2"
    preprocess = f"python preprocess.py --pretrained_model_name_or_path {REPO} --dataset_name my_clips"
    found = {
        "LoRA from raw clips": train,
        "resume, validation, push": f"{train} {resume} --validation_prompt robot {videos} --push_to_hub",
        "generate": f"{generate} {shape} {videos}",
        "export merged": export,
        **{f"export {kind}": f"{export} --format {kind} --output_dir {kind}" for kind in ("nvidia", "comfyui")},
        "preprocess": f"{preprocess} --output_dir cache {shape}",
        "LoRA from a cache": f"{train} --dataset_name cache --output_dir from_cache",
    }
    if robot:
        data = f"--dataset_name {shlex.quote(str(robot.resolve()))} --action_column action --max_windows 1"
        data += " --state_column observation.state --context_frames 5 --num_frames 9 --tile_cameras"
        found["LoRA with actions"] = f"{train} {data} --output_dir world"
    return found


def own_memory(process: psutil.Process) -> int:
    """Resident bytes of a process and its children, without mapped files, which the system can drop."""
    try:
        return sum((usage := p.memory_info()).rss - usage.shared for p in [process, *process.children(recursive=True)])
    except psutil.NoSuchProcess:
        return 0


def run(command: str, environment: dict[str, str], args: argparse.Namespace) -> tuple[float, int]:
    """Seconds and peak bytes."""
    started, peak, cap = time.perf_counter(), 0, int(args.memory_gib * 2**30)
    words = [str(ROOT / word) if word.endswith(".py") else word for word in shlex.split(command)]
    with psutil.Popen(words, cwd=args.work_dir / "user", env=os.environ | environment) as process:
        while process.poll() is None:
            peak = max(peak, own_memory(process))
            if peak > cap or time.perf_counter() - started > 60 * args.minutes:
                for each in [*process.children(recursive=True), process]:
                    each.kill()
                sys.exit(f"error: over --memory_gib or --minutes: {command}")
            time.sleep(0.05)
    if process.returncode:
        sys.exit(f"error: failed: {command}")
    return time.perf_counter() - started, peak


def main(args: argparse.Namespace) -> None:
    args.work_dir = args.work_dir.resolve()
    if not (model := args.work_dir / "model").exists():
        save_pipeline(model)
    hub, user = LoopbackHub(args.work_dir / "pushed"), args.work_dir / "user"
    hub.serve(REPO, model, revision=REVISION)
    if not args.skip:
        shutil.rmtree(user, ignore_errors=True)
        user.mkdir()
        (user / "my_clips").symlink_to(args.clips.resolve())
    (user / "for_noise.py").write_text(CHECKER)
    environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(user / "home"), "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}
    if not torch.cuda.is_available():
        (user / "sitecustomize.py").write_text(THROUGH_FP32)
        environment["PYTHONPATH"] = str(user)
        environment["CUDA_VISIBLE_DEVICES"] = ""  # A real model takes the CPU only when asked to.
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    table = ["| command | seconds | peak GiB | weights fetched |", "|---|---|---|---|"]
    for name, command in list(commands(args.robot).items())[args.skip :]:
        shutil.rmtree(user / "home", ignore_errors=True)  # so that each command has to fetch all that it needs
        hub.downloads.clear()
        seconds, peak = run(command, environment, args)
        parts = sorted({file.split("/")[0] for file in hub.downloads if file.endswith(".safetensors")})
        table.append(f"| {name} | {seconds:.0f} | {peak / 2**30:.1f} | {', '.join(parts) or 'none'} |")
        print(table[-1], flush=True)
    print("\n".join(table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clips", type=Path, required=True, help="a few captioned clips")
    parser.add_argument("--robot", type=Path, help="a small LeRobot dataset, for one step on its actions")
    parser.add_argument("--work_dir", type=Path, default="outputs/real_size")
    parser.add_argument("--skip", type=int, default=0, help="resume after so many commands of an earlier run")
    parser.add_argument("--memory_gib", type=float, default=16, help="a command that takes more is stopped")
    parser.add_argument("--minutes", type=float, default=20, help="a command that takes longer is stopped")
    main(parser.parse_args())
