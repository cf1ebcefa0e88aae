"""evaluate.py, with policies that are functions. tests/with_lerobot has LeRobot's."""

import json
import logging
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from results import policies
from results.runs import decoded, train, warnings_in
from robots import write_arm

import cosmos25
import evaluate as evaluate_script
from cosmos25 import InputError
from cosmos25.evaluation.trust import Trust
from cosmos25.ranking.play import Played
from cosmos25.ranking.results import Results
from cosmos25.storage.video_writer import write_mp4

ARM = ["--action_column", "action", "--height", 32, "--width", 32, "--num_frames", 9, "--rank", 2]
OUTCOMES = ["--state_column", "observation.state", "--reward_column", "next.reward", "--success_column", "none"]
REST, AGAIN, WANDER = (f"results.policies:{name}" for name in ("rest", "rest_again", "wander"))


def evaluate(folder, *flags):
    argv = ["--output_dir", folder, "--mixed_precision", "no", "--num_inference_steps", 1, *flags]
    evaluate_script.main(evaluate_script.parse_args([str(flag) for flag in argv]))
    return json.loads((folder / "results.json").read_text()), (folder / "evaluation.html").read_text("utf-8")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    data = write_arm(tmp_path_factory.mktemp("arm") / "data", units=[1] * 6)
    flags = "--eval_fraction", 0.4, "--validation_episodes", 0, "--learning_rate", 1e-3
    return train(data, data.with_name("world"), *ARM, *OUTCOMES, *flags)


def test_policies_get_the_same_starts_and_noise_and_the_environments_returns(world, tmp_path):
    flags = "--episodes", 3, "--max_episode_steps", 4, "--batch_size", 2, "--success_threshold", 99
    results, page = evaluate(tmp_path, "--weights", world, "--policy", REST, WANDER, AGAIN, *flags)
    returns = results["returns"]
    assert list(returns) == [REST, WANDER, AGAIN] and returns[REST] == returns[AGAIN] != returns[WANDER]
    assert results["can_rank"] is None and results["successes"][REST] == [False] * 3

    env = cosmos25.WorldEnv(world, world.with_name("data"), num_inference_steps=1, mixed_precision="no")
    for seed, (start, expected) in enumerate(zip(results["starts"], returns[REST], strict=True)):
        _, info = env.reset(seed=seed)
        assert (info["source"], info["is_held_out"]) == (start, True)
        assert sum(env.step(policies.REST)[1] for _ in range(4)) == pytest.approx(expected, rel=1e-3)

    first, second, first_again = returns[REST]  # Two starts are two values, however often they are played.
    assert results["policies"][REST]["return"]["value"] == pytest.approx(((first + first_again) / 2 + second) / 2)
    assert not any(pair["can_be_told_apart"] for pair in results["pairs"]) and len(results["pairs"]) == 3
    assert page.index(results["verdict"]) < page.index(REST)
    videos = re.findall('src="(.*?)"', page)
    assert len(set(videos)) == 9 and len(decoded(tmp_path / videos[0])) == 5


def test_a_policy_that_looks_less_often_sees_the_same_and_its_video_has_every_frame(world, tmp_path):
    seen = []
    for every in (1, 3):
        policies.seen.clear()
        flags = "--episodes", 1, "--max_episode_steps", 10, "--predict_every", every
        evaluate(tmp_path, "--weights", world, "--policy", REST, *flags)
        seen.append(np.array([observation["pixels"]["high"] for observation in policies.seen]))
    assert np.array_equal(seen[0][::3], seen[1][::3]) and not np.array_equal(*seen)
    assert len(decoded(tmp_path / "videos/policy1-episode1.mp4")) == 11


@pytest.mark.slow
def test_the_page_the_report_and_the_card_lead_with_one_verdict(tmp_path, caplog):
    """An untrained model earns the same whatever is done."""
    data = write_arm(tmp_path / "data", units=[1] * 12)
    for number, file in enumerate(sorted(data.glob("data/*.parquet"))):
        pd.read_parquet(file).assign(**{"next.reward": number % 2 * np.arange(25.0)}).to_parquet(file)
    flags = "--eval_fraction", 0.85, "--max_train_steps", 1, "--learning_rate", 1e-6, "--validation_episodes", 1
    run = train(data, tmp_path / "run", *ARM, *OUTCOMES, *flags, "--max_eval_samples", 1)
    flags = "--policy", REST, "--episodes", 1, "--predict_every", 8, "--num_inference_steps", 4
    results, page = evaluate(tmp_path / "page", "--weights", run, *flags)
    assert results["can_rank"] is False and "Record" in results["verdict"]
    for text in (page, (run / "report.html").read_text("utf-8")):
        assert re.search('class="verdict.*?>(.*?)<', text)[1].replace("&#39;", "'") == results["verdict"]
    assert (run / "README.md").read_text("utf-8").split("when you generate.\n\n")[1].startswith(results["verdict"])
    in_training = json.loads((run / "validation/step-1/can_rank.json").read_text())["horizons"]
    assert [each["steps"] for each in in_training] == [each["steps"] for each in results["checks"]] == [6, 12, 24]
    assert results["max_episode_steps"] == 24  # Any more, and no model could get a "yes".


def test_a_policy_that_succeeds_comes_first_although_that_cuts_its_return(tmp_path):
    results = Results(tmp_path, {"weights": "world"}, Trust(), 60, 10, has_rewards=True, tells_success=True)
    for name, total_reward, is_success in [("lingers", 22, False), ("idle", 3, False), ("succeeds", 14, True)]:
        results.add(name, [Played(f"start {number}", total_reward, is_success) for number in range(10)])
    assert "<b>100%</b>" in results.write().read_text("utf-8")
    assert [(*pair[:3], pair.difference.value, pair.can_be_told_apart) for pair in results.pairs()] == [
        ("succeeds", "lingers", "success", 1, True),
        ("succeeds", "idle", "success", 1, True),
        ("lingers", "idle", "return", 19, True),
    ]


def test_a_policy_in_other_units_is_refused_although_its_first_action_hides_them(world, tmp_path):
    with pytest.raises(InputError, match="degrees_after_a_pause are .* too large"):
        evaluate(
            tmp_path, "--weights", world, "--policy", "results.policies:degrees_after_a_pause", "--max_episode_steps", 2
        )


def test_names_stay_text_and_the_users_files_stay(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(policies.__file__, "<b>.py")
    _, page = evaluate(tmp_path / "out", "--weights", world, "--policy", "<b>.py:rest", "--max_episode_steps", 1)
    assert "&lt;b&gt;.py:rest" in page and "<b>.py" not in page
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(InputError, match="results.json"):
        evaluate(tmp_path, "--weights", world, "--policy", REST)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--policy", "results.policies:missing"], "missing.*module:function"),
        (["--policy", "results.policies:REST"], "must be a function"),
        (["--policy", "results.policies:single"], r"single.*\(2, 3\)"),
        (["--policy", "no/checkpoint"], "LeRobot"),
        (["--policy", REST, "--episodes", 0], "--episodes"),
        (["--policy", REST, "--rename_map", "a=b"], "--rename_map"),
        (["--policy", REST, "--dataset_name", "{cache}"], "cache.*--dataset_name"),
        (["--policy", REST, "--weights", "{lora}"], "--action_column"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(world, lora_run, tmp_path, flags, named):
    with pytest.raises(InputError, match=named):
        evaluate(
            tmp_path, "--weights", world, *(str(flag).format(lora=lora_run, cache=world / "cache") for flag in flags)
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_vae_that_cannot_show_the_footage_is_named_before_the_first_step(yellow_cache, tmp_path, caplog):
    caplog.set_level(logging.INFO, "cosmos25")
    train(yellow_cache, tmp_path / "shapes", "--max_train_steps", 1, "--eval_fraction", 0)
    assert "VAE" not in str(warnings_in(caplog))
    write_mp4(tmp_path / "white/0.mp4", np.full((9, 32, 32, 3), 255, np.uint8))
    flags = *ARM[2:], "--default_caption", "White.", "--max_train_steps", 1
    train(tmp_path / "white", tmp_path / "run", *flags)
    assert caplog.text.index("cannot show this footage") < caplog.text.rindex("Step 0")
