"""What release e3b3607 wrote still opens, its runs and edits still give their losses, and its programs still run.

Never edit or remake the files in e3b3607/: users have their like on disk.
"""

import ast
import importlib
import inspect
import json
import re
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import av
import datasets
import numpy as np
import pytest
import torch
from frozen import CACHE_FLAGS, FULL, LORA, WORLD_FLAGS, WORLD_RUNS, documented_edit, edited
from runs import ROOT, assert_identical, column, reset_accelerate, weights, words
from safetensors.torch import load_file

from cosmos25.model.miniature import MINIATURE_DIR

FROZEN = Path(__file__).with_name("e3b3607")
LOSSES = json.loads((FROZEN / "losses.json").read_text())
BY_BOTH = pytest.mark.parametrize("version", ["today", "released"])
BY_ALL = pytest.mark.parametrize("version", ["today", "released", "released main"])


def load_script(name, version, edit=None):
    """With "released main", the release's `main` and `parse_args` run on the functions of today's trainer."""
    if version == "today" and not edit:
        return importlib.import_module(name)
    folder, page = (
        (ROOT, ROOT / "docs/editing.md") if version == "today" else (FROZEN / "scripts", FROZEN / "editing.md")
    )
    source = edited((folder / f"{name}.py").read_text(), documented_edit(page, edit) if edit else [])
    if version == "released main":
        source = program_on_todays_functions(name, source)
    Path("mine.py").write_text(source)
    exec(compile(source, "mine.py", "exec"), names := {"__name__": "mine", "__file__": str(Path("mine.py").absolute())})
    return SimpleNamespace(**names)


def program_on_todays_functions(name, source):
    nodes = ast.parse(source).body
    own = [node for node in nodes if getattr(node, "name", "") in ("main", "parse_args")]
    offered = [node.name for node in nodes if hasattr(node, "name") and node not in own]
    libraries = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = ", ".join([*offered, "package", "Args", *["LORA_LAYERS"] * (name == LORA)])
    return "\n".join([*map(ast.unparse, libraries), f"from {name} import {imported}", *map(ast.unparse, own)])


def run_script(name, version, *flags, edit=None):
    script = load_script(name, version, edit)
    reset_accelerate()
    try:
        script.main(script.parse_args(words(*flags)))
    finally:
        reset_accelerate()


def train(run, version, *flags):
    trainer, own_flags, edit = WORLD_RUNS[run]
    run_script(trainer, version, WORLD_FLAGS, own_flags, *flags, edit=edit)


def assert_has_the_frozen_losses(output, run):
    for key, frozen in LOSSES[run].items():
        torch.testing.assert_close(column(Path(output), key), frozen, rtol=1e-4, atol=0)


@BY_BOTH
@pytest.mark.parametrize("run", WORLD_RUNS)
@pytest.mark.slow
def test_a_new_run_gives_the_frozen_losses(run, version):
    train(run, version, "--output_dir again --validation_episodes 0 --max_eval_samples 1")  # as that release measured
    assert_has_the_frozen_losses("again", run)


@BY_ALL
def test_the_frozen_checkpoint_resumes_to_the_frozen_weights(version):
    train("world", version, "--output_dir resumed --resume_from_checkpoint world/checkpoint-2")
    assert_has_the_frozen_losses("resumed", "world")
    torch.testing.assert_close(weights(Path("resumed")), weights(FROZEN / "world"), rtol=0, atol=1e-4)


@BY_BOTH
def test_the_frozen_run_resumes_in_its_own_folder(version):
    train("world", version, "--output_dir world --resume_from_checkpoint latest --max_train_steps 5")
    assert column(Path("world"), "loss")[:4] == LOSSES["world"]["loss"]
    assert json.loads(Path("world/training_info.json").read_text())["step"] == 5
    assert len(list(Path("world/validation/step-5").glob("episode-?.mp4"))) == 1


@pytest.mark.parametrize("name", [LORA, FULL])
@pytest.mark.slow
def test_a_program_on_the_trainers_released_functions_does_all_that_they_did(name, hub, repeatable):
    """The miniature by its name, a blend, one of NVIDIA's schedules, a starting adapter, resuming and a push."""
    shutil.copytree("cache", "other")
    start = "--use_ema"
    if name == LORA:
        run_script(LORA, "today", "--dataset_name cache --rank 2 --max_train_steps 1 --eval_fraction 0 --output_dir a")
        start = "--init_lora a"
    flags = WORLD_FLAGS, start, "--pretrained_model_name_or_path miniature --validation_episodes 0 --max_train_steps 3"
    flags += ("--dataset_name cache other --dataset_probs 1,2 --lr_scheduler lambda_linear",)
    run_script(name, "released", *flags, "--output_dir theirs")
    run_script(name, "released main", *flags, "--output_dir ours")
    run_script(name, "released main", *flags, "--output_dir ours --resume_from_checkpoint checkpoint-2 --push_to_hub")
    assert_identical(Path("ours"), Path("theirs"))
    torch.testing.assert_close(weights(hub.repos["model", "tester/ours"].folder), weights(Path("theirs")))


@pytest.mark.parametrize("name", [LORA, FULL])
def test_the_trainers_functions_take_the_released_arguments(name):
    released, today = vars(load_script(name, "released")), load_script(name, "today")
    functions = {key: each for key, each in released.items() if getattr(each, "__module__", "") == "mine"}
    assert len(functions) > 45
    for key, function in functions.items():
        was, now = (list(inspect.signature(each).parameters.values()) for each in (function, getattr(today, key)))
        assert [each.name for each in now[: len(was)]] == [each.name for each in was], key
        assert all(each.default is not each.empty for each in now[len(was) :]), key


def test_a_program_that_uses_the_world_model_gets_the_frozen_frames():
    frames, frozen = runpy.run_path("use_world_model.py")["frames"], np.load("frames.npz")
    assert frames.keys() == set(frozen)
    for name, found in frames.items():
        assert found.shape == frozen[name].shape and np.abs(found.astype(int) - frozen[name]).max() <= 1, name


def test_the_frozen_cache_opens_with_its_actions_and_masks():
    rows = datasets.load_dataset("cache", split="train")
    assert len(rows) == 8
    for row in rows:
        extra = load_file(f"cache/{row['extra_file']}")
        assert extra["actions"].shape == (8, 3)
        assert extra["mask"][0].sum() == 8 * (int(row["source"][0]) + 1)


@BY_BOTH
def test_preprocessing_again_encodes_nothing_and_keeps_the_index(version, capsys):
    run_script("preprocess", version, CACHE_FLAGS)
    assert "Encoded 0 clips and 0 captions" in capsys.readouterr().out
    ours, frozen = (json.loads((folder / "cache/manifest.json").read_text()) for folder in (Path(), FROZEN))
    assert frozen.pop("actions").items() <= ours["actions"].items() and frozen.items() <= ours.items()


@BY_BOTH
def test_preprocessing_pushes(version, hub):
    run_script("preprocess", version, CACHE_FLAGS, "--push_to_hub")
    assert "manifest.json" in hub.repos["dataset", "tester/cache"].files()


@BY_BOTH
def test_the_frozen_world_model_replays_an_episode_and_follows_a_plan(version):
    flags = "--weights world --pretrained_model_name_or_path base --num_inference_steps 2 --output_dir"
    run_script("generate", version, flags, "replay --dataset_name episodes --episode 1")
    Path("plan.csv").write_text("100,0,700\n0,-100,700\n")
    run_script("generate", version, flags, "plan --video episodes/0.mp4 --actions plan.csv")
    for pattern, expected in {"replay/*-compared.mp4": [(32, 64)] * 17, "plan/*.mp4": [(32, 32)] * 3}.items():
        (path,) = Path().glob(pattern)
        with av.open(path) as video:
            assert [(frame.height, frame.width) for frame in video.decode(video=0)] == expected


@BY_BOTH
def test_the_base_model_generates_a_long_video(version):
    run_script("generate", version, "--prompt Red. --num_inference_steps 1 --total_frames 13 --output_dir videos")
    with av.open(next(Path("videos").glob("*.mp4"))) as video:
        assert len(list(video.decode(video=0))) == 13


@BY_BOTH
def test_the_frozen_world_model_exports_with_its_action_weights(version):
    flags = "--weights world --pretrained_model_name_or_path base --format merged --output_dir merged"
    run_script("export", version, flags)
    extra = "extra_weights.safetensors"
    torch.testing.assert_close(load_file(f"merged/{extra}"), load_file(f"world/{extra}"), rtol=0, atol=0)


@pytest.mark.slow
def test_the_released_quickstarts_run(capsys):
    run_script("quickstart", "released", "--max_train_steps 2 --output_dir plain")
    assert "after: yellow in" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="does not follow its actions yet"):
        run_script("quickstart_robot", "released", "--max_train_steps 2 --output_dir robot")
    assert Path("robot/world-model.png").exists()


def test_a_released_trainer_alone_still_knows_the_format_of_todays_checkpoint():
    Path("alone.py").write_text(
        edited((FROZEN / f"scripts/{LORA}.py").read_text(), [('find_spec("cosmos25")', 'find_spec("absent")')])
    )
    flags = "--dataset_name", FROZEN.with_name("b888e7b") / "cache", "--pretrained_model_name_or_path", MINIATURE_DIR
    run_script(LORA, "today", *flags, "--max_train_steps 1 --output_dir run")
    alone = runpy.run_path("alone.py")
    resume = "--max_train_steps 2 --output_dir run --resume_from_checkpoint latest"
    alone["main"](alone["parse_args"](words(*flags, resume)))
    reset_accelerate()
    assert column(Path("run"), "step") == [1, 2]


def test_every_released_module_imports():
    for name in (FROZEN / "modules.txt").read_text().split():
        assert importlib.import_module(name).__doc__


def test_every_name_that_the_released_trainers_take_from_the_package_is_there():
    for name in (LORA, FULL):
        script = load_script(name, "released")
        used = set(re.findall(r"\bpackage\.(\w+)", (FROZEN / f"scripts/{name}.py").read_text()))
        assert len(used) > 25 and all(callable(getattr(script.package, each)) for each in used)


def test_the_released_pick_clip_blends_any_list_of_caches():
    trainer = importlib.import_module(LORA)
    caches = [trainer.read_cache(name, Path("cache")) for name in "AB"]
    assert "".join(trainer.pick_clip(index, caches, trainer.parse_args([]))[0].name for index in range(4)) == "ABAB"
