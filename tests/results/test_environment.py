"""The environment's defaults, and how it fits other tools."""

import gc
import pickle
import weakref
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from results.runs import gap, generate, train, write_picture
from robots import arm_actions, write_arm
from safetensors.torch import load_file

import cosmos25
from cosmos25 import InputError
from cosmos25.generation.extras import Extras

ARM = ["--action_column", "action", "--height", 32, "--width", 32, "--num_frames", 9, "--rank", 2]
OUTCOMES = ["--state_column", "observation.state", "--reward_column", "next.reward"]
QUICK = {"num_inference_steps": 1}
ACTIONS = arm_actions(1)


def with_cameras(folder, high, wrist):
    for old, new in {"observation.images.high": high, "observation.images.wrist": wrist}.items():
        (folder / "videos" / old).rename(folder / "videos" / new)
        info = folder / "meta/info.json"
        info.write_text(info.read_text().replace(old, new))
    return folder


def with_columns(folder, **columns):
    for file in folder.glob("data/*.parquet"):
        pd.read_parquet(file).assign(**columns).to_parquet(file)
    return folder


def cached(run, kind):
    return [load_file(run / "cache" / file)[kind] for file in pd.read_parquet(run / "cache/index").extra_file]


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    """With PushT's name for its camera, which is wider than the model's frames."""
    return with_cameras(write_arm(tmp_path_factory.mktemp("arm") / "data"), "observation.image", "observation.side")


@pytest.fixture(scope="module")
def world(arm):
    flags = "--camera", "observation.image", "--eval_fraction", 0.5, "--validation_episodes", 0
    return train(arm, arm.with_name("world"), *ARM, *OUTCOMES, *flags)


@pytest.fixture(scope="module")
def model(world):
    return cosmos25.WorldModel.from_pretrained(world, mixed_precision="no")


@pytest.fixture
def with_outcomes(model):
    """Has the head give this reward for every frame, and success from that frame of each chunk on."""
    hooks = []

    def set_outcomes(reward, first_success=99):
        def override(module, inputs, outcomes):
            outcomes[..., -2] = reward
            outcomes[..., -1] = torch.arange(1, outcomes.shape[1] + 1) - first_success + 0.5

        hooks.append(model.transformer.outcome_head.register_forward_hook(override))

    yield set_outcomes
    for hook in hooks:
        hook.remove()


def test_each_step_brings_a_whole_new_picture_and_its_own_frames_reward(model, arm):
    env = cosmos25.WorldEnv(model, arm, **QUICK)
    first, _ = env.reset(options={"episode": 1, "seed": 3})
    steps = [env.step(action) for action in ACTIONS[:3]]
    assert all(step[4]["is_fresh"] for step in steps) and first["pixels"].shape == (48, 64, 3)
    for edge in (0, -1):  # A crop would leave these as they were.
        assert gap(steps[0][0]["pixels"][:, edge], first["pixels"][:, edge]) > 0
    episode = model.start(first["pixels"], state=first["agent_pos"], seed=3, **QUICK)
    for action, step in zip(ACTIONS, steps, strict=False):
        episode.step(action[None])
        assert [step[1]] == pytest.approx(episode.rewards)


def test_a_time_limit_loses_no_reward_and_none_is_beyond_what_training_saw(model, arm, with_outcomes):
    with_outcomes(reward=1000)
    env = gym.wrappers.TimeLimit(cosmos25.WorldEnv(model, arm, **QUICK), 3)
    env.reset()
    assert [env.step(action)[1:4] for action in ACTIONS[:3]] == [(24, False, False)] * 2 + [(24, False, True)]


@pytest.mark.parametrize(("every", "rewards"), [(1, [2, 2, 2]), (8, [0] * 7 + [6])])
def test_an_episode_ends_on_the_frame_of_its_learnt_success(model, arm, with_outcomes, every, rewards):
    assert model.info.success_column == "next.success"
    with_outcomes(reward=2, first_success=3)
    env = cosmos25.WorldEnv(model, arm, predict_every=every, **QUICK)
    env.reset()
    steps = [env.step(action) for action in ACTIONS[: len(rewards)]]
    assert [step[1] for step in steps] == rewards
    assert [step[2] for step in steps] == [step[4]["is_success"] for step in steps] == [False] * len(steps[1:]) + [True]


def test_without_a_success_column_only_a_threshold_tells_success(model, arm, with_outcomes, monkeypatch):
    monkeypatch.setattr(model, "info", replace(model.info, successes=None, success_column=None))
    with_outcomes(reward=2)
    for threshold, is_success in [(None, None), (2, True), (2.5, False)]:
        env = cosmos25.WorldEnv(model, arm, success_threshold=threshold, **QUICK)
        env.reset()
        assert env.step(ACTIONS[0])[4].get("is_success") is is_success


@pytest.mark.slow
def test_a_frame_of_two_steps_pays_its_whole_bonus_however_often_the_policy_looks(tmp_path):
    data = with_columns(write_arm(tmp_path / "data", units=[1]), **{"next.reward": [0.0] * 24 + [10]})
    model = cosmos25.WorldModel.from_pretrained(train(data, tmp_path / "run", *ARM, *OUTCOMES, "--fps", 5))
    model.transformer.outcome_head.register_forward_hook(lambda module, inputs, outcomes: 0 * outcomes + 99)
    for every in (1, 2, 4):
        env = cosmos25.WorldEnv(model, data, predict_every=every, **QUICK)
        env.reset()
        assert [env.step(action)[1:3] for action in ACTIONS[:every]][-1] == (10, True)
    with pytest.raises(InputError, match="pass 4.5"):
        cosmos25.WorldEnv(model, data, success_threshold=9)


@pytest.mark.slow
def test_success_is_learnt_beside_the_reward(tmp_path):
    data = with_columns(write_arm(tmp_path / "data"), **{"next.success": np.arange(25) >= 12})
    flags = "--max_train_steps", 120, "--train_batch_size", 4, "--learning_rate", 1e-3, "--eval_fraction", 0
    run = train(data, tmp_path / "run", *ARM, *OUTCOMES, *flags)
    env = cosmos25.WorldEnv(run, data, mixed_precision="no", **QUICK)
    env.reset(options={"episode": 1})
    first_success = next(number for number, action in enumerate(ACTIONS) if env.step(action)[2])
    assert first_success == pytest.approx(12, abs=4)


@pytest.mark.slow
def test_the_last_rows_reward_is_kept_beside_the_others(tmp_path):
    data = with_columns(write_arm(tmp_path / "data", units=[1]), **{"next.reward": [-0.01] * 24 + [10]})
    run = train(data, tmp_path / "run", *ARM, *OUTCOMES)
    assert torch.cat(cached(run, "rewards")).flatten().tolist() == pytest.approx([-0.01] * 23 + [9.99])


@pytest.mark.slow
def test_actions_that_copy_the_state_are_taken_a_row_later_in_training_and_in_replays(tmp_path):
    data = with_columns(write_arm(tmp_path / "data", units=[1]), action=lambda table: table["observation.state"])
    run = train(data, tmp_path / "run", *ARM, *OUTCOMES)
    assert torch.equal(cached(run, "actions")[0], cached(run, "states")[0][1:])
    env = cosmos25.WorldEnv(run, data)
    trajectory = env.starts.recordings[0].trajectory(env.model.info)
    assert np.array_equal(trajectory.actions, trajectory.states[1:]) and env.model.action_spec.type == "targets"
    kept = train(data, tmp_path / "kept", *ARM, *OUTCOMES, "--action_shift", 0)
    assert torch.equal(cached(kept, "actions")[0], cached(kept, "states")[0][:-1])


@pytest.mark.parametrize(("factor", "word"), [(57.3, "large"), (1 / 57.3, "small")])
def test_a_plan_in_other_units_is_refused_unless_it_is_accepted(world, model, tmp_path, factor, word):
    np.save(tmp_path / "plan.npy", factor * ACTIONS[:8])
    picture = write_picture(tmp_path / "start.png")
    flags = "--weights", world, "--actions", tmp_path / "plan.npy", "--image", tmp_path / "start.png"
    with pytest.raises(InputError, match=f"too {word}.*--allow_other_units"):
        generate(tmp_path, *flags)
    with pytest.raises(InputError, match=f"too {word}"):
        model.rollout(picture, factor * ACTIONS[:8], **QUICK)
    generate(tmp_path, *flags, "--allow_other_units")
    assert len(list(tmp_path.glob("*.mp4"))) == 1


def test_an_environment_checks_the_units_of_its_first_actions_and_takes_a_later_extreme_one(model, arm):
    env = cosmos25.WorldEnv(model, arm, **QUICK)
    env.reset()
    with pytest.raises(InputError, match="too large"):
        env.step(57.3 * ACTIONS[0])
    env.step(ACTIONS[0])
    assert env.step(ACTIONS[1] / 100)[4]["is_fresh"]


@pytest.mark.slow
def test_cameras_keep_the_keys_that_a_policy_was_trained_on(tmp_path):
    names = "observation.images.left.wrist", "observation.images.right.wrist"
    data = with_cameras(write_arm(tmp_path / "data", units=[1]), *names)
    run = train(data, tmp_path / "run", *ARM, "--width", 64, "--tile_cameras")
    env = cosmos25.WorldEnv(run, data, **QUICK)
    observation, _ = env.reset(options={"lerobot_new_rollout": True})
    assert list(observation["pixels"]) == list(env.step(ACTIONS[0])[0]["pixels"]) == ["left.wrist", "right.wrist"]


def test_an_aligned_video_limits_each_episode_to_its_own_length(model, arm):
    env = cosmos25.WorldEnv(model, arm, **QUICK)
    env.reset(options={"extra": Extras({"force": np.zeros((3, 1))}, {"force": "array"})})
    assert [env.step(action)[3] for action in ACTIONS[:2]] == [False, True]


def test_gymnasium_makes_it_by_its_id(model, world, arm):
    env = gym.make("cosmos25:Cosmos25-v0", weights=str(world), dataset_name=arm, **QUICK)
    env.reset(seed=0)
    assert env.step(ACTIONS[0])[0] in env.observation_space
    envs = gym.make_vec("Cosmos25-v0", num_envs=2, weights=model, dataset_name=arm, **QUICK)
    assert envs.reset()[0]["pixels"].shape == (2, 48, 64, 3) and envs.envs[0].model is envs.envs[1].model


def test_a_pickled_environment_plays_the_same_and_a_closed_one_frees_its_model(world, arm):
    envs = cosmos25.make_env(world, arm, n_envs=2, mixed_precision="no", **QUICK)
    again = pickle.loads(pickle.dumps(envs))
    pictures = []
    for each in (envs, again):
        each.reset(seed=4)
        pictures.append(each.step(ACTIONS[:2])[0]["pixels"])
    assert gap(*pictures) == 0

    transformer = weakref.ref(envs.envs[0].model.transformer)
    envs.close()
    gc.collect()
    assert transformer() is None


def test_stable_baselines_learns_in_one_batch(model, arm):
    from stable_baselines3 import PPO

    batches = []
    envs = cosmos25.make_sb3_env(model, arm, n_envs=2, max_episode_steps=3, **QUICK)
    agent = PPO("MultiInputPolicy", envs, n_steps=4, batch_size=8, n_epochs=1, device="cpu", seed=0)
    with model.transformer.register_forward_hook(lambda module, inputs, output: batches.append(len(output[0]))):
        agent.learn(8)
    assert batches == [2] * 4
