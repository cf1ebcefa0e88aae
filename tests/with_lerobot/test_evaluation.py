"""LeRobot's evaluation loop, with its ACT policy, in our environment; and training on what it records."""

import json
import re
import shlex

import numpy as np
import pytest
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.factory import make_policy, make_pre_post_processors
from lerobot.processor import PolicyProcessorPipeline
from lerobot.scripts.lerobot_eval import eval_policy
from lerobot.sim.integrations import envhub
from runs import LORA, ROOT, column, command, train, words
from with_lerobot.recording import CAMERAS, DATA, FPS, REPO_ID, RUN, TASK

import cosmos25
import preprocess
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.publishing.card_code import env_code


@pytest.fixture(scope="module")
def act(recorded):
    """The arguments of `eval_policy` for a small ACT with random weights, which acts four steps at a time."""
    meta = LeRobotDataset(REPO_ID, root=recorded).meta
    sizes = {"dim_model": 32, "dim_feedforward": 32, "n_heads": 2, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    config = ACTConfig(chunk_size=4, n_action_steps=4, pretrained_backbone_weights=None, device="cpu", **sizes)
    policy = make_policy(config, ds_meta=meta)
    before, after = make_pre_post_processors(config, dataset_stats=meta.stats)
    unchanged = {name: PolicyProcessorPipeline(steps=[]) for name in ("env_preprocessor", "env_postprocessor")}
    return {"policy": policy, "preprocessor": before, "postprocessor": after, **unchanged}


def test_act_is_evaluated_in_the_cards_env_py(world, recorded, act, tmp_path):
    (tmp_path / "env.py").write_text(env_code(TrainingInfo.read(world), str(world)))
    options = {"dataset_name": recorded, "num_inference_steps": 1, "max_episode_steps": 10}
    ((envs,),) = map(dict.values, envhub.make_envs(str(tmp_path), 2, False, trust_remote_code=True, **options).values())
    videos = {"max_episodes_rendered": 1, "videos_dir": tmp_path / "videos"}
    first, again = (eval_policy(envs, n_episodes=4, start_seed=1000, **act, **videos) for _ in range(2))
    returns = [episode["sum_reward"] for episode in first["per_episode"]]
    assert returns == [episode["sum_reward"] for episode in again["per_episode"]] and len(set(returns)) == 4
    assert returns == pytest.approx([10 * 1.15] * 4, rel=0.3)  # It has hardly learnt, so a step earns about the mean.
    assert (tmp_path / "videos/eval_episode_0.mp4").stat().st_size


def test_its_episodes_are_recorded_as_a_dataset_that_blends_with_the_first(world, recorded, act, tmp_path):
    envs = cosmos25.make_env(world, recorded, n_envs=2, num_inference_steps=1, max_episode_steps=17)
    features = {name: PolicyFeature(FeatureType.VISUAL, (*size, 3)) for name, size in CAMERAS.items()}
    features |= {"agent_pos": PolicyFeature(FeatureType.STATE, (3,)), "action": PolicyFeature(FeatureType.ACTION, (3,))}
    result = eval_policy(envs, n_episodes=2, recording_dir=tmp_path / "dreamt", env_features=features, **act)
    dreamt = LeRobotDataset("user/dreamt", root=tmp_path / "dreamt/env_1")
    assert (len(dreamt), dreamt.fps, dreamt[0]["task"]) == (17, FPS, TASK)
    rewards = [float(dreamt[row]["next.reward"]) for row in range(17)]
    assert sum(rewards) == pytest.approx(result["per_episode"][1]["sum_reward"], rel=1e-4)

    flags = "--state_column agent_pos --dataset_name", tmp_path / "dreamt/env_1", "--output_dir", tmp_path / "cache"
    preprocess.main(preprocess.parse_args(words(DATA, *flags)))
    run = train(LORA, [world / "cache", tmp_path / "cache"], tmp_path / "run", RUN, "--dataset_probs 1,1")
    assert np.isfinite(column(run, "loss/state")).all() and len(column(run, "loss/state")) == 2
    assert TrainingInfo.read(run).cameras == TrainingInfo.read(world).cameras


@pytest.mark.parametrize("kind", ["act", "diffusion"])
def test_lerobots_own_command_evaluates_a_policy(world, recorded, checkpoints, tmp_path, kind):
    (tmp_path / "env.py").write_text(env_code(TrainingInfo.read(world), str(world)))
    options = {"dataset_name": str(recorded), "num_inference_steps": 1, "max_episode_steps": 6}
    (documented,) = re.findall("```sh\n(lerobot-eval .*?)```", (ROOT / "docs/world-models.md").read_text(), re.S)
    typed = shlex.split(documented.replace("\\\n", " "))
    typed[1] = f"--policy.path={checkpoints[kind]}"
    typed += [f"--env.hub_path={tmp_path}", f"--output_dir={tmp_path / 'out'}"]
    typed += [f"--env.make_env_kwargs={json.dumps(options)}", "--eval.batch_size=2", "--eval.n_episodes=2"]
    command(typed, cwd=tmp_path)
    results = json.loads((tmp_path / "out/eval_info.json").read_text())["overall"]
    assert results["n_episodes"] == 2 and results["avg_sum_reward"] == pytest.approx(6 * 1.15, rel=0.3)
