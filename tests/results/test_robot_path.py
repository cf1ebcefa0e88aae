"""From episodes to rollouts with the real scripts, as the manual and the quickstart go."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from results.runs import decoded, export, generate, train
from safetensors.torch import load_file

import quickstart_robot
from cosmos25.cli.commands import script_path
from cosmos25.convert.training_info import EXTRA_FILE, TrainingInfo
from cosmos25.model import shapes
from cosmos25.model.actions import BRIDGE_SCALE, ActionSpec

PAGE = (script_path("export.py").parent / "docs" / "world-models.md").read_text()


def flags_in_page(script):
    commands = re.findall(
        rf"{script} (--.*)", PAGE.replace("\\\n", " ").replace("nvidia/Cosmos-Predict2.5-2B", "miniature")
    )
    return [shlex.split(command.replace("user/my_robot", "my_robot")) for command in commands]


@pytest.mark.slow
def test_the_manuals_commands_and_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    videos, actions = quickstart_robot.draw_episodes(2, np.random.default_rng(0))
    quickstart_robot.write_dataset(tmp_path / "my_robot", videos, np.pad(actions, [(0, 0), (0, 0), (0, 5)]))
    Image.fromarray(videos[0, 0]).save("first.png")
    np.savetxt("plan.csv", np.ones((14, 7)), delimiter=",")
    small = ["--height", 32, "--width", 32, "--max_train_steps", 1]
    train("my_robot", "world", *flags_in_page("train_cosmos25_t2w_lora.py")[0], *small)
    for flags in flags_in_page("generate.py"):
        generate(tmp_path / "out", *flags)
    assert [decoded(path).shape[::2] for path in sorted(tmp_path.glob("out/*.mp4"))] == [(15, 32), (25, 64), (25, 32)]
    (code,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(
        code.replace("seed=0", "num_inference_steps=1").replace(
            "policy(frames))", "policy(frames), num_inference_steps=1)"
        ),
        names := {},
    )
    assert names["videos"].shape == (2, 13, 32, 32, 3) and names["new_frames"].shape == (2, 12, 32, 32, 3)

    # Without the files beside it, an export of ours stands for NVIDIA's checkpoint.
    (tmp_path / "download").mkdir()
    native = (export("world", "nvidia", tmp_path / "native") / "model.pt").rename(tmp_path / "download" / "model.pt")
    bridge = export(native, "diffusers", tmp_path / "bridge")
    flags = ["--pretrained_model_name_or_path", bridge, "--learning_rate", 1e-9, "--max_train_steps", 1]
    further = train(tmp_path / "world" / "cache", tmp_path / "further", *flags)
    torch.testing.assert_close(load_file(further / EXTRA_FILE), load_file(tmp_path / "world" / EXTRA_FILE))
    assert TrainingInfo.read(further).actions == ActionSpec.from_scale(BRIDGE_SCALE)
    generate(tmp_path / "again", "--weights", further, "--image", "first.png", "--actions", "plan.csv")
    assert len(decoded(tmp_path / "again" / "0001-plan-seed0.mp4")) == 15


def test_the_quickstarts_episodes_follow_their_actions_and_a_still_frame_fails_its_check():
    videos, actions = quickstart_robot.draw_episodes(8, np.random.default_rng(0))
    assert np.abs(np.diff(shapes.centre_of(videos), axis=1) - actions).max() < 0.3 < np.abs(actions).mean()
    assert quickstart_robot.check_rollouts(videos, videos)
    assert not quickstart_robot.check_rollouts(videos, videos[:, :1].repeat(videos.shape[1], axis=1))


@pytest.mark.slow
def test_the_quickstart_teaches_the_miniature_to_follow_actions(tmp_path):
    command = [sys.executable, script_path("quickstart_robot.py"), "--output_dir", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    error, still_error = map(float, re.search(r"after 24 actions: (\S+) .* is (\S+)", result.stdout).groups())
    assert error < still_error / 2 and Image.open(tmp_path / "world-model.png").width > 500
