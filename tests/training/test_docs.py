"""The commands in the README and the docs run on the miniature, with smaller shapes and step counts."""

import re
import runpy
import shlex
import sys

import pytest
from PIL import Image
from robots import write_arm, write_robot
from runs import ROOT, metrics, reset_accelerate
from safetensors.torch import load_file

from cosmos25.model import shapes

SMALLER = {
    r"nvidia/Cosmos-Predict2.5-2B": "miniature",
    r"(lora.py) (--dataset_name my_clips --output_dir)": r"\1 --buckets 9x32x32 --max_train_steps 20 \2",
    r"preprocess.py (--dataset_name recording.mp4)": r"preprocess.py --pretrained_model_name_or_path miniature \1",
    r"--(height|width) \d+": r"--\1 32",
    r"--num_frames \d+": "--num_frames 9",
    r"--buckets( \d+x\d+x\d+)+": "--buckets 9x32x32 5x32x32",
    r"--max_train_steps (4|6)000": r"--max_train_steps \1",
    r"--(max_train|checkpointing|eval)_steps \d\d+": r"--\1_steps 2",
    r"--caption_model pipeline": "--default_caption Shapes.",  # the miniature's text encoder cannot see
    r"generate.py": "generate.py --num_inference_steps 1",
    r"compare.py(?!.*--num_inference_steps)": "compare.py --num_inference_steps 1",
    r"--validation_prompt": "--num_inference_steps 1 --validation_prompt",
}
RESULTS = {
    "preprocess": r"/index/train-\w+\.parquet$",
    "train_cosmos25_t2w_lora": r"/pytorch_lora_weights\.safetensors$",
    "train_cosmos25_t2w": r"/transformer/diffusion_pytorch_model\.safetensors$",
    "generate": r"\.mp4$",
    "compare": r"/comparison\.html$",
    "export": r"/(diffusion_pytorch_model|pytorch_lora_weights|comfyui_lora)\.safetensors$|/model\.pt$",
}
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```bash" in page.read_text()]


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
    runpy.run_path(str(ROOT / script), run_name="__main__")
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
    if page.name == "README.md":
        write_arm(tmp_path / "user" / "my_robot", units=[1, 1])
        write_robot(tmp_path / "square", episodes=1)
        (tmp_path / "recording.mp4").symlink_to("square/0.mp4")
    if page.name == "generate-and-export.md":
        Image.new("RGB", (40, 40), "red").save("junction.png")
        (tmp_path / "prompts.txt").write_text("A red ball moves up.\n")
        run("train_cosmos25_t2w_lora.py --dataset_name cache --output_dir my_lora --max_train_steps 2", monkeypatch)
        run("export.py --weights my_lora --format nvidia --output_dir native", monkeypatch)
        run("export.py --weights my_lora --format comfyui --output_dir native_lora", monkeypatch)
        (tmp_path / "model_ema_bf16.pt").symlink_to("native/model.pt")
        (tmp_path / "comfy_lora.safetensors").symlink_to(next(tmp_path.glob("native_lora/*.safetensors")))
    for line in commands(page):
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        flags = run(line, monkeypatch)
        made = [path for path in tmp_path.rglob("*") if path.is_file() and before.get(path) != path.stat().st_mtime_ns]
        if "--dry_run" in flags:
            assert not made, line
        else:
            script = re.search(r"(\w+)\.py", line)[1]
            assert any(re.search(RESULTS[script], path.as_posix()) for path in made if is_result(path)), line


def is_result(path):
    """Weights must open, and those of a checkpoint or a cache are not what a command was run for."""
    if path.suffix == ".safetensors":
        return load_file(path) and not any(part.startswith("checkpoint-") for part in path.parts)
    return True


def test_the_cache_page_reads_a_cache(cache, monkeypatch):
    monkeypatch.chdir(cache.parent)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "cache-format.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert names["latents"].shape == (16, 3, 4, 4) and len(names["text"]) == 512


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
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
            assert (path := page.parent / target if target else page).exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
