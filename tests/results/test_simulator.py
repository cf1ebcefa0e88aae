"""History, state and reward, the Gymnasium environment, and planning."""

import dataclasses
import itertools
import json
import shutil
from unittest import mock

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from results.runs import RECORDER, decoded, evaluations, export, gap, generate, train
from robots import JOINTS, arm_actions, arm_frames, write_arm
from safetensors.torch import load_file
from transformers import Qwen2_5_VLForConditionalGeneration

import cosmos25
from cosmos25 import InputError
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.generation.cameras import to_model_frame
from cosmos25.publishing.card_code import env_code, example_code
from cosmos25.storage.video_writer import write_mp4

ARM = ["--action_column", "action", "--height", 32, "--width", 64, "--num_frames", 9, "--rank", 2]
OUTCOMES = ["--state_column", "observation.state", "--reward_column", "next.reward"]
QUICK = {"num_inference_steps": 1, "sampler": "euler"}
VIEW = {"high": arm_frames(1, 0)[0], "wrist": arm_frames(1, 1)[0]}
ACTIONS = arm_actions(1)
STATE = np.float32([2, 0, -4])
CHUNK = 8  # actions: 4 new frames of 2 each


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return write_arm(tmp_path_factory.mktemp("arm") / "data")


@pytest.fixture(scope="module")
def unseen(arm):
    """Its episodes have the same numbers, and other actions."""
    return write_arm(arm.with_name("unseen"), units=[1.01] * 4)


@pytest.fixture(scope="module")
def world(arm):
    flags = "--tile_cameras", "--fps", 5, "--context_frames", 5, "--eval_fraction", 0.25, "--max_train_steps", 3
    return train(arm, arm.with_name("world"), *ARM, *OUTCOMES, *flags)


@pytest.fixture(scope="module")
def model(world):
    return cosmos25.WorldModel.from_pretrained(world, mixed_precision="no")


@pytest.fixture
def passes(model):
    """Each clip's clean latent frames, in each pass."""
    seen = []

    def note(module, args, inputs):
        seen.append(inputs["condition_mask"][:, 0, :, 0, 0].sum(dim=1).int().tolist())

    with model.transformer.register_forward_pre_hook(note, with_kwargs=True):
        yield seen


@pytest.fixture
def vae_calls(model, monkeypatch):
    """Each call's name, and the batch and the frames of its input."""
    calls = []

    def watch(name, method):
        def watched(tensor):
            calls.append((name, len(tensor), tensor.shape[2]))
            return method(tensor)

        monkeypatch.setattr(model.vae, name, watched)

    watch("encode", model.vae.encode)
    watch("decode", model.vae.decode)
    return calls


def test_the_cache_has_each_frames_state_and_the_sum_of_the_rewards_that_led_to_it(world):
    rows = pd.read_parquet(world / "cache/index")
    rows = rows[rows.source.str.contains("episode_000001")]
    assert rows.start_seconds.tolist() == pytest.approx([0, 0.8])  # The second window ends with the episode.
    last = load_file(world / "cache" / rows.extra_file.iloc[1])
    states = np.cumsum(ACTIONS, axis=0) - ACTIONS
    assert np.array_equal(last["states"], states[8::2]) and np.array_equal(last["actions"], ACTIONS[8:24].reshape(8, 6))
    assert last["rewards"].flatten().tolist() == [17, 21, 25, 29, 33, 37, 41, 22 + 24]  # with the last row's
    assert last["successes"].flatten().tolist() == [0] * 6 + [1] * 2


@pytest.mark.slow
def test_a_success_on_the_last_row_alone_is_not_lost(tmp_path):
    data = write_arm(tmp_path / "data", units=[1])
    table = pd.read_parquet(data / "data/episode_000000.parquet")
    table.assign(**{"next.success": np.arange(25) == 24}).to_parquet(data / "data/episode_000000.parquet")
    run = train(data, tmp_path / "run", *ARM, "--num_frames", 21, "--reward_column", "next.success")
    rewards = [load_file(run / "cache" / file)["rewards"] for file in pd.read_parquet(run / "cache/index").extra_file]
    assert [each.flatten().tolist() for each in rewards] == [[0] * 20, [0] * 19 + [1]]


def test_each_has_its_own_term_and_the_record_its_units(world):
    info = TrainingInfo.read(world)
    assert info.context_frames == (1, 5) and list(info.states.names) == JOINTS
    assert (info.rewards.low, info.rewards.high) == ((1,), (46,))
    assert json.loads((world / "run.json").read_text())["flags"]["conditional_frame_probs"] == [0, 0.25, 0.75]
    lines = [json.loads(line) for line in (world / "metrics.jsonl").read_text().splitlines()]
    for name in ("loss", "eval_loss"):
        line = next(line for line in lines if name in line)
        terms = [line[f"{name}/{term}"] for term in ("flow", "state", "reward", "success")]
        assert min(terms) > 0 and sum(terms) == pytest.approx(line[name], rel=1e-5)
    first = evaluations(world)[0]
    assert first["eval_loss_shuffled_actions"] == first["eval_loss"]


@pytest.mark.slow
def test_the_state_follows_from_the_last_state_and_the_actions_where_the_picture_cannot_show_it(arm, tmp_path):
    """The arm's pictures say nothing of its joints, and its state adds up the actions."""
    flags = "--max_train_steps", 100, "--train_batch_size", 2, "--learning_rate", 1e-3, "--lr_scheduler", "linear"
    run = train(arm, tmp_path / "run", *ARM, *OUTCOMES, "--width", 32, "--eval_fraction", 0, *flags)
    episode = cosmos25.WorldModel.from_pretrained(run).start(arm_frames(0, 0)[8], state=[8, 0, -16], **QUICK)
    actions = arm_actions(9, 8)
    episode.step(actions)
    moved = np.cumsum(actions, axis=0)
    assert np.abs(episode.states - [8, 0, -16] - moved).mean() < 0.2 * np.abs(moved).mean()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--context_frames", 4], "--context_frames"),
        (["--context_frames", 9], "--context_frames"),
        (["--context_frames", 5, "--conditional_frame_probs", "0,1,0"], "--conditional_frame_probs"),
        (["--reward_column", "action"], "reward"),
    ],
)
def test_bad_flags_are_named(arm, tmp_path, flags, message, capsys):
    with pytest.raises(InputError) as refusal:
        train(arm, tmp_path / "run", *ARM, *flags)
    assert message in f"{refusal.value}{capsys.readouterr().out}"


def test_a_state_needs_actions(arm, tmp_path):
    with pytest.raises(InputError, match="--action_column"):
        train(arm, tmp_path / "run", *ARM[2:], *OUTCOMES)


@pytest.mark.slow
def test_a_context_of_nine_frames_grows_from_one(arm, tmp_path):
    run = train(arm, tmp_path / "run", *ARM, "--num_frames", 13, "--context_frames", 9, "--max_train_steps", 1)
    model, seen = cosmos25.WorldModel.from_pretrained(run), []
    model.transformer.register_forward_pre_hook(
        lambda _, args, inputs: seen.append(int(inputs["condition_mask"][0, 0, :, 0, 0].sum())), with_kwargs=True
    )
    assert len(model.rollout(VIEW["high"], ACTIONS[:16], **QUICK)) == 17 and seen == [1, 2, 3, 3]


def test_history_is_carried_from_chunk_to_chunk(model, passes):
    def note(module, args, inputs):
        contexts.append(inputs["hidden_states"][:, :, :2])

    contexts = []
    with model.transformer.register_forward_pre_hook(note, with_kwargs=True):
        video = model.rollout(to_model_frame(VIEW, model.info), ACTIONS[: 2 * CHUNK], **QUICK)
        model.rollout(video[4], ACTIONS[CHUNK : 2 * CHUNK], history=video[:4], **QUICK)
    assert passes == [[1], [2], [2]] and len(video) == 9
    assert torch.equal(contexts[1], contexts[2])


def test_states_and_rewards_are_those_of_the_last_step(model):
    episode = model.start([VIEW] * 2, state=STATE, **QUICK)
    assert episode.states.shape == (2, 0, 3)
    episode.step([ACTIONS[:12], ACTIONS[12:24]])
    assert episode.states.shape == (2, 6, 3) and episode.rewards.shape == (2, 6)
    assert not np.array_equal(*episode.states)
    single = model.start(VIEW, state=STATE, **QUICK)
    single.step(ACTIONS[:CHUNK])
    single.step(ACTIONS[CHUNK:12])
    assert single.states == pytest.approx(episode.states[0, 4:], abs=0.05)
    with pytest.raises(InputError, match="state="):
        (stateless := model.start(VIEW, **QUICK)).step(ACTIONS[:2])
        _ = stateless.rewards
    with pytest.raises(InputError, match="state.*3"):
        model.start(VIEW, state=[1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["merged", "nvidia", "diffusers"])
def test_an_export_keeps_the_state_and_the_reward(world, model, tmp_path, kind):
    exported = cosmos25.WorldModel.from_pretrained(export(world, kind, tmp_path), mixed_precision="no")
    ours, theirs = (each.start(VIEW, state=STATE, **QUICK).score(ACTIONS[:4]) for each in (model, exported))
    assert theirs.states == pytest.approx(ours.states, abs=0.02) and theirs.rewards == pytest.approx(
        ours.rewards, abs=0.1
    )


def test_one_frame_goes_with_many_plans_and_scoring_decodes_no_last_chunk(model, vae_calls):
    plans = np.stack([ACTIONS[:12], ACTIONS[12:24], ACTIONS[:12]])
    episode = model.start(VIEW, state=STATE, **QUICK)
    episode.step(ACTIONS[:3])
    fork = episode.fork()
    videos = fork.step(plans)["high"]
    assert videos.shape == (3, 6, 48, 64, 3) and gap(videos[0], videos[2]) == 0 and gap(videos[0], videos[1]) > 0

    vae_calls.clear()
    scores = episode.score(plans)
    assert [name for name, *_ in vae_calls].count("decode") == 1
    assert np.array_equal(scores.rewards, fork.rewards) and np.array_equal(scores.states, fork.states)
    assert gap(episode.step(plans[1])["high"], videos[1]) <= 2  # Neither has moved the episode itself.


@pytest.mark.parametrize(("offload", "count"), [("none", 1), ("model", 4)])
def test_the_guardrail_stays_on_the_device_unless_the_model_is_offloaded(world, recorder, monkeypatch, offload, count):
    moves = []
    monkeypatch.setattr(recorder, "to", lambda self, device: moves.append(device), raising=False)
    model = cosmos25.WorldModel.from_pretrained(world, safety_checker=RECORDER[1], offload=offload)
    episode = model.start([VIEW] * 3, **QUICK)
    moves.clear()
    for _ in range(2):
        episode.step([ACTIONS[:2]] * 3)
    assert len(moves) == count and len(recorder.videos) == 6


def test_the_vae_takes_a_large_batch_in_parts(model, vae_calls, monkeypatch):
    whole = model.rollout([VIEW] * 3, [ACTIONS[:2]] * 3, seed=[0, 1, 2], **QUICK)
    monkeypatch.setattr("cosmos25.generation.autoencoder.PIXELS_AT_A_TIME", 2 * 13 * 32 * 64)
    parts = model.rollout([VIEW] * 3, [ACTIONS[:2]] * 3, seed=[0, 1, 2], **QUICK)
    assert [batch for _, batch, _ in vae_calls] == [3, 3, 2, 1, 2, 1] and gap(parts["high"], whole["high"]) <= 1


def test_generate_streams_a_long_plan_with_its_states(world, model, tmp_path, recorder, capsys, monkeypatch):
    monkeypatch.setattr("cosmos25.generation.rollout_files.FRAMES_AT_A_TIME", 4)
    video = np.stack(
        [to_model_frame({name: arm_frames(1, n)[at] for n, name in enumerate(VIEW)}, model.info) for at in range(7)]
    )
    write_mp4(tmp_path / "so far.mp4", video, fps=5)
    np.save(tmp_path / "plan.npy", ACTIONS[:20])
    flags = "--video", tmp_path / "so far.mp4", "--actions", tmp_path / "plan.npy", "--state", *STATE, *RECORDER
    generate(tmp_path, "--weights", world, *flags, "--sampler", "euler", "--num_inference_steps", 1)
    assert [len(each) for each in recorder.videos] == [5, 4, 2] and "10/10" in capsys.readouterr().err
    given = decoded(tmp_path / "so far.mp4")
    episode = model.start(given[-1], history=given[:-1], state=STATE, **QUICK)
    assert gap(np.concatenate(recorder.videos), episode.play(ACTIONS[:20])) == 0
    table = pd.read_csv(tmp_path / "0001-plan-seed0.csv")
    assert list(table) == ["frame", *JOINTS, "reward"] and table.frame.tolist() == list(range(1, 11))
    assert table[JOINTS].to_numpy() == pytest.approx(episode.states) and table.reward.to_numpy() == pytest.approx(
        episode.rewards
    )


def test_gymnasiums_own_check_passes(model, arm):
    env = cosmos25.WorldEnv(model, dataset_name=arm, num_inference_steps=1, predict_every=2)
    check_env(env)
    assert env.action_space.low == pytest.approx([0.8, -0.2, -2.2], abs=0.03)
    assert env.observation_space["pixels"]["wrist"].shape == (24, 40, 3) and env.metadata["render_fps"] == 10


def test_episodes_start_from_the_datasets_held_out_ones(model, arm):
    env = cosmos25.WorldEnv(model, dataset_name=arm)
    infos = [env.reset()[1] for _ in range(4)]
    assert {(info["source"], info["is_held_out"], info["num_starts"]) for info in infos} == {
        ("episode_000003", True, 1)
    }
    assert all(env.reset(seed=seed)[1]["is_held_out"] for seed in range(1000, 1003))
    observation, info = env.reset(options={"episode": 1})
    assert info["source"] == "episode_000001" and info["is_held_out"] is False and not observation["agent_pos"].any()
    assert all(gap(observation["pixels"][name], VIEW[name]) <= 4 for name in VIEW)
    assert (env.task_description, env._max_episode_steps) == ("Reach.", 25)
    with pytest.raises(InputError, match="episode 9"):
        env.reset(options={"episode": 9})


GIVEN = {"observation": {"pixels": VIEW, "agent_pos": STATE}, "seed": 5}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("every", "fresh"), [(8, [8, 16, 20]), (2, [2, 4, 6, 8, 10, 12, 14, 16, 18, 20]), (6, [6, 8, 12, 16, 18, 20])]
)
def test_no_reward_is_lost_or_counted_twice(model, every, fresh):
    env = cosmos25.WorldEnv(model, num_inference_steps=1, predict_every=every, max_episode_steps=20)
    before, _ = env.reset(options=GIVEN)
    steps = [env.step(action) for action in ACTIONS[:20]]
    assert [number for number, step in enumerate(steps, start=1) if step[4]["is_fresh"]] == fresh
    assert [step[3] for step in steps] == [False] * 19 + [True] and gap(
        steps[0][0]["pixels"]["high"], before["pixels"]["high"]
    ) == 0
    episode = model.start(VIEW, state=STATE, seed=5, **QUICK)
    for start, end in itertools.pairwise([0, *fresh]):
        videos = episode.step(ACTIONS[start:end])
        observation, reward, *_ = steps[end - 1]
        assert reward == pytest.approx(episode.rewards.sum(), rel=1e-5)
        assert gap(observation["pixels"]["wrist"], videos["wrist"][-1]) == 0
        assert observation["agent_pos"] == pytest.approx(episode.states[-1])
    assert not any(step[1] for step in steps if not step[4]["is_fresh"])


def test_the_users_functions_see_each_new_frame_once(model):
    seen = []

    def reward(observation):
        seen.append(observation["pixels"]["high"].shape + observation["agent_pos"].shape)
        return 1

    env = cosmos25.WorldEnv(model, predict_every=4, reward_fn=reward, success_fn=lambda _: len(seen) > 4)
    env.reset(options=GIVEN)
    steps = [env.step(action) for action in ACTIONS[:12]]
    assert seen == [(48, 64, 3, 3)] * 5  # The episode ends on the frame of its success.
    assert [step[1] for step in steps] == [0, 0, 0, 2] * 2 + [0, 0, 0, 1]
    assert [step[2] for step in steps] == [step[4]["is_success"] for step in steps] == [False] * 11 + [True]


def test_a_vector_is_one_batch_of_single_environments(model, unseen, passes):
    options = {"num_inference_steps": 1, "max_episode_steps": 10, "predict_every": CHUNK}
    envs = cosmos25.make_env(model, dataset_name=unseen, n_envs=3, **options)
    assert isinstance(envs, gym.vector.VectorEnv) and len(set(envs.reset()[1]["source"])) == 3
    envs.reset(seed=[7, 8, 9])
    actions = np.stack([ACTIONS[:12], ACTIONS[12:24], ACTIONS[6:18]], axis=1)
    steps = [envs.step(each) for each in actions]
    assert passes == [[1, 1, 1], [2, 2, 2]] and steps[9][3].all() and steps[10][4]["is_fresh"].all()
    assert steps[7][0] in envs.observation_space and not (steps[11][3].any() or steps[11][4]["is_fresh"].any())
    single = cosmos25.WorldEnv(model, dataset_name=unseen, **options)
    single.reset(seed=8)
    observation, reward, *_ = [single.step(each) for each in actions[:10, 1]][-1]
    assert gap(observation["pixels"]["high"], steps[9][0]["pixels"]["high"][1]) <= 2
    assert reward == pytest.approx(steps[9][1][1], abs=0.1)


def test_episodes_at_different_places_share_a_pass(model, passes):
    envs = cosmos25.make_env(model, n_envs=2, num_inference_steps=1, predict_every=2)
    envs.reset(options=GIVEN)
    first = [envs.step(np.stack([action] * 2))[0] for action in ACTIONS[:10]]
    envs.reset(options=GIVEN | {"reset_mask": np.array([False, True])})
    again = [envs.step(np.stack([action] * 2))[0] for action in ACTIONS[:2]]
    assert passes[-1] == [2, 1] and gap(again[1]["pixels"]["high"][1], first[1]["pixels"]["high"][1]) <= 2


def test_bad_calls_of_an_environment_are_named(model):
    env = cosmos25.WorldEnv(model)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(ACTIONS[0])
    with pytest.raises(InputError, match="dataset_name"):
        env.reset()
    with pytest.raises(InputError, match="agent_pos"):
        env.reset(options={"observation": {"pixels": VIEW}})
    env.reset(options=GIVEN)
    with pytest.raises(InputError, match=r"action.*\(3,\)"):
        env.step(ACTIONS[:2])


def test_the_cards_programs_run(world, arm, monkeypatch):
    info = TrainingInfo.read(world)
    monkeypatch.setitem(cosmos25.WorldModel.start.__kwdefaults__, "num_inference_steps", 1)
    exec(example_code(info, str(world), None), names := {})
    assert names["episode"].rewards.shape == (4,)
    code = env_code(info, str(world))
    assert code in (world / "README.md").read_text().replace("'.'", repr(str(world)))
    exec(code.replace("'user/my_robot'", repr(str(arm))), names := {})
    assert names["make_env"](n_envs=2, use_async_envs=False).reset()[0]["agent_pos"].shape == (2, 3)


def test_a_vector_without_a_dataset_starts_again_from_each_given_observation(model):
    envs = cosmos25.make_env(model, n_envs=2, num_inference_steps=1, max_episode_steps=1)
    each = [{"observation": {"pixels": VIEW, "agent_pos": state}} for state in (STATE, -STATE)]
    envs.reset(options={"each": each})
    envs.reset(options={"each": [each[1]] * 2, "reset_mask": np.array([False, True])})
    assert np.logical_or(*envs.step(ACTIONS[:2])[2:4]).all()
    assert np.array_equal(envs.step(ACTIONS[:2])[0]["agent_pos"], [STATE, -STATE])
    with pytest.raises(InputError, match="each.*1.*2"):
        envs.reset(options={"each": each[:1]})


def test_a_vector_takes_the_starts_in_turn_and_does_not_call_unknown_ones_held_out(model, unseen):
    envs = cosmos25.make_env(model, dataset_name=unseen, n_envs=2)
    infos = [envs.reset(seed=0)[1], envs.reset()[1]]
    assert len({source for info in infos for source in info["source"]}) == 4
    assert list(infos[0]["is_held_out"]) == [None, None] and list(infos[0]["num_starts"]) == [4, 4]


def test_each_episode_of_a_vector_keeps_its_own_sampling(model, passes):
    envs = cosmos25.make_env(model, n_envs=3, num_inference_steps=1, max_episode_steps=1)
    envs.reset(options=GIVEN | {"each": [{}, {"num_inference_steps": 2}, {}]})
    envs.step(ACTIONS[:3])
    assert passes == [[1, 1], [1], [1]]


def test_a_refused_action_moves_no_episode(model):
    envs = cosmos25.make_env(model, n_envs=2, num_inference_steps=1, max_episode_steps=2)
    envs.reset(options=GIVEN)
    with pytest.raises(InputError, match="nan"):
        envs.step(np.stack([ACTIONS[0], np.full(3, np.nan)]))
    assert [envs.step(ACTIONS[:2])[3].tolist() for _ in range(2)] == [[False, False], [True, True]]


def test_an_episode_that_ended_or_failed_needs_a_reset_and_leaves_nothing_behind(model):
    rewards = iter([None, 1])
    env = cosmos25.WorldEnv(model, num_inference_steps=1, max_episode_steps=1, reward_fn=lambda _: next(rewards))
    env.reset(options=GIVEN)
    with pytest.raises(TypeError):
        env.step(ACTIONS[0])
    with pytest.raises(gym.error.ResetNeeded):
        env.step(ACTIONS[0])
    env.reset()
    assert env.step(ACTIONS[0])[1:4] == (0.5, False, True)  # one of a frame's two actions
    with pytest.raises(gym.error.ResetNeeded):
        env.step(ACTIONS[0])


@pytest.mark.parametrize(
    "option", [{"predict_evry": 1}, {"predict_every": 0}, {"max_episode_steps": 1.5}, {"n_envs": 0}]
)
def test_an_option_that_cannot_apply_is_refused(model, option):
    with pytest.raises(InputError, match=next(iter(option))):
        cosmos25.make_env(model, **option)


def test_prompts_are_encoded_in_blocks(model, unseen, tmp_path, monkeypatch):
    data = shutil.copytree(unseen, tmp_path / "data")
    episodes = [{"episode_index": number, "length": 25, "tasks": [f"Task {number}."]} for number in range(4)]
    (data / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, episodes)))
    monkeypatch.setattr("cosmos25.generation.environment.PROMPTS_AT_A_TIME", 2)
    monkeypatch.setattr(model, "info", dataclasses.replace(model.info, caption=None))
    load = mock.Mock(wraps=Qwen2_5_VLForConditionalGeneration.from_pretrained)
    monkeypatch.setattr(Qwen2_5_VLForConditionalGeneration, "from_pretrained", load)
    env = cosmos25.WorldEnv(model, dataset_name=data)
    loads = []
    for _ in range(4):
        _, info = env.reset()
        assert env.task == f"Task {info['source'][-1]}."
        loads.append(load.call_count)
    assert loads == [1, 1, 2, 2]


def test_refused_plans_leave_an_episode_single_and_taken_ones_make_a_whole_batch(model):
    episode = model.start(VIEW, state=STATE, **QUICK)
    with pytest.raises(InputError, match="action.*2.*3"):
        episode.step(np.zeros((2, 4, 2)))
    assert episode.step(ACTIONS[:0])["high"].shape == (0, 48, 64, 3)
    episode.step([ACTIONS[:1]] * 2)
    episode.observation = [VIEW] * 2
    assert episode.observation["high"].shape == (2, 48, 64, 3)


def test_a_start_is_encoded_once_and_a_preview_decodes_only_its_own_frames(model, vae_calls):
    episode = model.start(VIEW, state=STATE, **QUICK)
    for _ in range(2):
        episode.score(np.stack([ACTIONS[:CHUNK]] * 3))
    assert vae_calls == [("encode", 1, 1)]
    for actions in (ACTIONS[:2], ACTIONS[2:CHUNK], ACTIONS[:CHUNK]):
        episode.step(actions)
    assert vae_calls[1:] == [("decode", 1, 2), ("decode", 1, 2), ("encode", 1, 5), ("decode", 1, 3)]


@pytest.mark.slow
def test_only_the_environment_runs_the_vae_in_bf16(world):
    exact = cosmos25.WorldModel.from_pretrained(world, mixed_precision="bf16")
    fast = cosmos25.WorldEnv(world, mixed_precision="bf16").model
    assert (exact.vae.dtype, fast.vae.dtype) == (torch.float32, torch.bfloat16)
    assert fast.vae.decoder.conv_in.weight.is_contiguous(memory_format=torch.channels_last_3d)
    ours, theirs = (each.rollout(VIEW, ACTIONS[:CHUNK], state=STATE, **QUICK)["high"] for each in (fast, exact))
    assert 0 < np.abs(ours.astype(float) - theirs).mean() < 2
