"""The commands and programs in the README and the docs run on the miniature, with smaller shapes and step counts."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from frozen import documented_edit, edited
from PIL import Image
from robots import CAMERAS, arm_actions, arm_frames, write_arm, write_robot
from runs import ROOT, SHAPE, command, metrics, reset_accelerate
from safetensors.torch import load_file

from cosmos25.generation.guardrail import MiniatureChecker
from cosmos25.model import shapes
from cosmos25.model.files import MINIATURE_DIR

SMALLER = {
    r"nvidia/Cosmos-Predict2.5-2B": "miniature",
    r"(lora.py) (--dataset_name my_clips --output_dir)": r"\1 --buckets 9x32x32 --max_train_steps 20 \2",
    r"(preprocess.py|control.py) (--dataset_name)": r"\1 --pretrained_model_name_or_path miniature \2",
    r"--(height|width) \d+": r"--\1 32",
    r"--num_frames \d+": "--num_frames 9",
    r"--buckets( \d+x\d+x\d+)+": "--buckets 9x32x32 5x32x32",
    r"run.args --max_train_steps (4|6)000": r"run.args --max_train_steps \1",
    r"--(max_train|checkpointing|eval)_steps \d\d+": r"--\1_steps 2",
    r"--caption_model pipeline": "--default_caption Shapes.",  # the miniature's text encoder cannot see
    r"generate.py": "generate.py --num_inference_steps 1",
    r"compare.py(?!.*--num_inference_steps)": "compare.py --num_inference_steps 1",
    r"evaluate.py": "evaluate.py --num_inference_steps 1 --max_episode_steps 2",
    r"--validation_prompt": "--num_inference_steps 1 --validation_prompt",
}
RESULTS = {
    "preprocess": r"/index/train-\w+\.parquet$",
    "train_cosmos25_t2w_lora": r"/pytorch_lora_weights\.safetensors$",
    "train_cosmos25_t2w": r"/transformer/diffusion_pytorch_model\.safetensors$",
    "mine": r"/pytorch_lora_weights\.safetensors$",
    "control": r"/extra_weights\.safetensors$",
    "evaluate": r"/results\.json$",
    "generate": r"\.mp4$",
    "compare": r"/comparison\.html$",
    "export": r"/(diffusion_pytorch_model|pytorch_lora_weights|comfyui_lora)\.safetensors$|/model\.pt$",
}
SMALLER_PROGRAMS = {
    r'"nvidia/Cosmos-Predict2.5-2B", revision=.*': "MINIATURE_DIR, safety_checker=MiniatureChecker()",
    r'"nvidia/Cosmos-Predict2.5-2B", subfolder.*': 'MINIATURE_DIR / "transformer"',
    r"height=480, width=832, num_frames=49": "height=32, width=32, num_frames=5, num_inference_steps=2",
    r"n_envs=(\d)": r"n_envs=\1, num_inference_steps=1",
}
ALL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in ALL_PAGES if re.search("```(bash|python)", page.read_text())]
POLICIES = """
import numpy as np
scripted = idle = lambda observation: np.tile([1.0, 0, -2], (len(observation["agent_pos"]), 1))
"""
# What runs each line of the blocks marked sh, which need more than this process.
RUN_ELSEWHERE = {
    "make quickstart ": "test_miniature.py",
    "make quickstart-robot": "test_robot_path.py",
    "make test": "CI",
    "make install": "CI",
    "source .venv/bin/activate": "CI",
    "make check-gpu": "test_report.py",
    "pip install .": "test_the_installed_commands_run_outside_the_clone",
    "accelerate launch --config_file accelerate_configs/fsdp2.yaml": "test_distributed.py",
    "sbatch accelerate_configs/slurm.sbatch": "test_distributed.py",
    "lerobot-eval": "with_lerobot/test_evaluation.py",
}


def commands(page):
    """Blocks marked bash. Those marked sh install things, need several GPUs or take long."""
    for block in re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL):
        block = block.replace("\\\n", " ")
        for name, value in re.findall(r'^(\w+)="(.*?)"\n', block, re.DOTALL | re.MULTILINE):
            block = block.replace(f'{name}="{value}"', "").replace(f"${name}", " ".join(value.split()))
        for pattern, replacement in SMALLER.items():
            block = re.sub(pattern, replacement, block)
        yield from filter(None, map(str.strip, block.splitlines()))


def run(line, monkeypatch):
    script, *flags = shlex.split(re.sub(r"^(python|accelerate launch) ", "", line), comments=True)
    monkeypatch.setattr(sys, "argv", [script, *flags])
    reset_accelerate()
    runpy.run_path(script if Path(script).exists() else str(ROOT / script), run_name="__main__")
    reset_accelerate()
    return flags


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_commands(page, cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shapes.write_clips(tmp_path / "my_clips", 2, seed=0)
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    (tmp_path / "other_cache").symlink_to(cache)
    if "preprocess.py" not in " ".join(commands(page)):
        (tmp_path / "cache").symlink_to(cache)
    monkeypatch.setitem(CAMERAS, "observation.images.wrist", (40, 40))  # Stable-Baselines3's network needs 36.
    write_arm(tmp_path / "user" / "my_robot", units=[1, 1])
    write_robot(tmp_path / "square", episodes=1)
    (tmp_path / "recording.mp4").symlink_to("square/0.mp4")
    (tmp_path / "my_policies.py").write_text(POLICIES)
    for number, camera in enumerate(("high", "wrist")):
        Image.fromarray(arm_frames(0, number)[0]).save(f"{camera}.png")
    np.savetxt("plan.csv", arm_actions(0, 14), delimiter=",")
    if page.name == "editing.md":
        source = (ROOT / "train_cosmos25_t2w_lora.py").read_text()
        (tmp_path / "control.py").write_text(edited(source, documented_edit(page, "A control video")))
        shapes.write_clips(tmp_path / "clips", 2, seed=0)
        for video in list(tmp_path.glob("clips/*.mp4")):
            shutil.copy(video, video.with_suffix(".control.mp4"))
        shutil.copy(video, "depth.mp4")
    if page.name == "generate-and-export.md":
        Image.new("RGB", (40, 40), "red").save("junction.png")
        (tmp_path / "prompts.txt").write_text("A red ball moves up.\n")
        run("train_cosmos25_t2w_lora.py --dataset_name cache --output_dir my_lora --max_train_steps 2", monkeypatch)
        run("export.py --weights my_lora --format nvidia --output_dir native", monkeypatch)
        run("export.py --weights my_lora --format comfyui --output_dir native_lora", monkeypatch)
        (tmp_path / "model_ema_bf16.pt").symlink_to("native/model.pt")
        (tmp_path / "comfy_lora.safetensors").symlink_to(next(tmp_path.glob("native_lora/*.safetensors")))
    for line in commands(page):
        if line.startswith("cp "):
            shutil.copy(ROOT / line.split()[1], line.split()[2])
            continue
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        flags = run(line, monkeypatch)
        made = [path for path in tmp_path.rglob("*") if path.is_file() and before.get(path) != path.stat().st_mtime_ns]
        if "--dry_run" in flags:
            assert not made, line
        else:
            script = re.search(r"(\w+)\.py", line)[1]
            assert any(re.search(RESULTS[script], path.as_posix()) for path in made if is_result(path)), line

    program = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    for pattern, replacement in SMALLER_PROGRAMS.items():
        program = re.sub(pattern, replacement, program)
    exec(program, {"MINIATURE_DIR": MINIATURE_DIR, "MiniatureChecker": MiniatureChecker})


def test_no_other_command_is_left_untested():
    for page in ALL_PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            for line in block.replace("\\\n", " ").splitlines():
                assert line.startswith(tuple(RUN_ELSEWHERE)), line


@pytest.mark.slow
def test_the_installed_commands_run_outside_the_clone(tmp_path):
    """Only this project is installed, into a folder that comes before the clone."""
    site = tmp_path / "site"
    command([sys.executable], "-m pip install --no-deps --no-build-isolation --target", site, ROOT)
    write_arm(tmp_path / "robot", units=[1, 1])
    (tmp_path / "my_policies.py").write_text(POLICIES)
    options = {"cwd": tmp_path, "environment": {"PYTHONPATH": str(site)}}
    assert str(site) in command([sys.executable, "-c", "import cosmos25; print(cosmos25.__file__)"], **options)
    robot = "--action_column action --state_column observation.state --reward_column next.reward --max_train_steps 1"
    command(site / "bin/cosmos25-train-lora", "--dataset_name robot --output_dir world", robot, SHAPE, **options)
    command(
        site / "bin/cosmos25-evaluate", "--weights world --policy my_policies:idle --max_episode_steps 2", **options
    )
    assert (tmp_path / "outputs/evaluation/evaluation.html").exists()


def is_result(path):
    """Weights must open, and those of a checkpoint or a cache are not what a command was run for."""
    if path.suffix == ".safetensors":
        return load_file(path) and not any(part.startswith("checkpoint-") for part in path.parts)
    return True


def test_the_cache_page_reads_a_cache(cache, monkeypatch):
    monkeypatch.chdir(cache.parent)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "file-formats.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert names["latents"].shape == (16, 3, 4, 4) and len(names["text"]) == 512


@pytest.mark.slow
def test_a_loss_that_is_weighted_by_sigma_is_trained_and_evaluated(cache, tmp_path, monkeypatch):
    edit = 'return error.square().mean(dim=(1, 2, 3, 4)) * (1 + batch["sigma"])'
    source = (ROOT / "train_cosmos25_t2w_lora.py").read_text()
    (tmp_path / "mine.py").write_text(source.replace("return error.square().mean(dim=(1, 2, 3, 4))", edit))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cache").symlink_to(cache)
    flags = "--dataset_name cache --max_train_steps 1 --eval_fraction 0.3 --output_dir"
    run(f"train_cosmos25_t2w_lora.py {flags} plain", monkeypatch)
    run(f"{shlex.quote(str(tmp_path / 'mine.py'))} {flags} edited", monkeypatch)
    plain, edited = (metrics(tmp_path / name) for name in ("plain", "edited"))
    assert edited[0]["eval_loss_by_sigma/0.6"] == pytest.approx(1.6 * plain[0]["eval_loss_by_sigma/0.6"])
    assert plain[1]["loss"] < edited[1]["loss"] < 2 * plain[1]["loss"]


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"]:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
            assert (path := page.parent / target if target else page).exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
