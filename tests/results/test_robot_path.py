"""From episodes to rollouts with the real scripts, as the manual and the quickstart go."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from results.runs import decoded, export, generate, train
from robots import arm_actions, arm_frames, write_arm, write_robot
from safetensors.torch import load_file

import quickstart_robot
from cosmos25.cli.commands import script_path
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.model import shapes
from cosmos25.model.actions import BRIDGE_SCALE, Normalizer
from cosmos25.model.files import EXTRA_FILE

PAGE = (script_path("export.py").parent / "docs" / "world-models.md").read_text()


def flags_in_page(script):
    commands = re.findall(
        rf"{script} (--.*)", PAGE.replace("\\\n", " ").replace("nvidia/Cosmos-Predict2.5-2B", "miniature")
    )
    return [shlex.split(command.replace("user/my_robot", "my_robot")) for command in commands]


@pytest.mark.slow
def test_the_manuals_commands_and_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_arm(tmp_path / "my_robot", units=[1, 1])
    for number, camera in enumerate(("high", "wrist")):
        Image.fromarray(arm_frames(0, number)[0]).save(f"{camera}.png")
    np.savetxt("plan.csv", arm_actions(0, 14), delimiter=",")
    small = ["--height", 32, "--width", 64, "--max_train_steps", 1]
    train("my_robot", "world", *flags_in_page("train_cosmos25_t2w_lora.py")[0], *small)
    for flags in flags_in_page("generate.py"):
        generate(tmp_path / "out", *flags)
    sizes = [decoded(path).shape[::2] for path in sorted(tmp_path.glob("out/*.mp4"))]
    assert sizes == [(25, 128), (25, 64), (15, 64), (15, 40), (15, 64)]
    programs = [each for each in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "PPO" not in each]
    exec("\n".join(programs).replace("user/", ""), names := {})
    assert names["rewards"].shape == (8,) and names["frames"]["wrist"].shape == (8, 24, 40, 3)


@pytest.mark.slow
def test_an_imported_checkpoint_trains_further_with_nvidias_scale(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_robot(tmp_path / "my_robot", size=7, episodes=2)
    Image.new("RGB", (32, 32)).save("first.png")
    np.savetxt("plan.csv", np.ones((14, 7)), delimiter=",")
    train("my_robot", "world", "--action_column", "action", "--height", 32, "--width", 32, "--num_frames", 13)

    # Without the files beside it, an export of ours stands for NVIDIA's checkpoint.
    (tmp_path / "download").mkdir()
    native = (export("world", "nvidia", tmp_path / "native") / "model.pt").rename(tmp_path / "download" / "model.pt")
    bridge = export(native, "diffusers", tmp_path / "bridge")
    flags = [
        "--pretrained_model_name_or_path",
        bridge,
        "--learning_rate",
        1e-9,
        "--max_train_steps",
        1,
        "--allow_other_units",
    ]
    further = train(tmp_path / "world" / "cache", tmp_path / "further", *flags)
    torch.testing.assert_close(load_file(further / EXTRA_FILE), load_file(tmp_path / "world" / EXTRA_FILE))
    assert TrainingInfo.read(further).actions.std == Normalizer.from_scale(BRIDGE_SCALE).std
    generate(
        tmp_path / "again", "--weights", further, "--image", "first.png", "--actions", "plan.csv", "--allow_other_units"
    )
    assert len(decoded(tmp_path / "again" / "0001-plan-seed0.mp4")) == 15


def test_the_quickstarts_puck_has_inertia_and_its_pictures_show_where_it_is():
    paths, actions = quickstart_robot.random_episodes(8, np.random.default_rng(0))
    assert np.abs(shapes.center_of(quickstart_robot.film(paths)) - paths).max() < 0.3
    assert quickstart_robot.slide(paths[:, :2], actions[:, 1:]) == pytest.approx(paths)
    assert quickstart_robot.slide(np.array([[[15.0, 16], [16, 16]]]), np.zeros((1, 1, 2)))[0, 2].tolist() == [16.99, 16]


@pytest.mark.slow
def test_the_quickstart_makes_a_simulator_of_the_miniature(tmp_path):
    command = [sys.executable, script_path("quickstart_robot.py"), "--output_dir", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    errors = re.findall(r"picture is (\S+) pixels off and the state (\S+), .* is (\S+)", result.stdout)
    (*with_history, still), (*without, _) = (map(float, each) for each in errors)
    assert max(with_history) < still / 2 < min(without)
    assert float(re.search(r"correlate at (\S+)", result.stdout)[1]) >= 0.9
    assert json.loads((tmp_path / "evaluation/results.json").read_text())["can_rank"] is True
    assert Image.open(tmp_path / "returns.png").width > 500
