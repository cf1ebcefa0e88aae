"""evaluate.py with LeRobot's checkpoints."""

import json

import numpy as np
import pytest
import torch
from runs import words

import cosmos25
import evaluate
from cosmos25.ranking.play import play
from cosmos25.ranking.policies import find_policy


@pytest.mark.parametrize(("kind", "predicted_at"), [("act", 3), ("diffusion", 6)])
def test_only_what_a_policy_reads_is_predicted_and_its_actions_stay_the_same(
    world, recorded, checkpoints, kind, predicted_at, monkeypatch
):
    env = cosmos25.WorldEnv(world, recorded, num_inference_steps=1, max_episode_steps=12)
    policy = find_policy(str(checkpoints[kind]), 1, {})(torch.device("cpu"))
    step = cosmos25.WorldEnv.step
    monkeypatch.setattr(cosmos25.WorldEnv, "step", lambda env, action: taken.append(action) or step(env, action))
    env.model.transformer.register_forward_hook(lambda *_: passes.append(1))

    results = []
    for every in (policy.predict_every, 1):
        policy.predict_every = every
        taken, passes = [], []
        list(play(kind, policy, env, count=2, batch_size=2, seed=0))
        results.append((np.array(taken), len(passes)))
    (actions, num_passes), (fresh_actions, num_fresh_passes) = results
    assert np.array_equal(actions, fresh_actions) and (num_passes, num_fresh_passes) == (predicted_at, 12)
    assert len(np.unique(actions, axis=0)) == 24


def test_checkpoints_are_ranked_as_lerobot_itself_plays_them(world, recorded, checkpoints, tmp_path):
    from lerobot.policies.act.modeling_act import ACTPolicy
    from lerobot.policies.factory import make_pre_post_processors
    from lerobot.processor import PolicyProcessorPipeline
    from lerobot.scripts.lerobot_eval import eval_policy

    flags = "--episodes 2 --max_episode_steps 8 --num_inference_steps 1 --output_dir", tmp_path
    evaluate.main(evaluate.parse_args(words("--weights", world, "--policy", *checkpoints.values(), *flags)))
    returns = json.loads((tmp_path / "results.json").read_text())["returns"]
    assert list(returns) == [str(path) for path in checkpoints.values()]

    act = ACTPolicy.from_pretrained(checkpoints["act"])
    before, after = make_pre_post_processors(act.config, pretrained_path=checkpoints["act"])
    unchanged = {name: PolicyProcessorPipeline(steps=[]) for name in ("env_preprocessor", "env_postprocessor")}
    envs = cosmos25.make_env(world, recorded, n_envs=2, num_inference_steps=1, predict_every=4, max_episode_steps=8)
    theirs = eval_policy(envs, act, preprocessor=before, postprocessor=after, n_episodes=2, start_seed=0, **unchanged)
    assert returns[str(checkpoints["act"])] == pytest.approx([each["sum_reward"] for each in theirs["per_episode"]])
