"""compare.py makes what generate.py and validation make, and sets it side by side."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from results.runs import PROMPT, RECORDER, gap, generate, train
from robots import write_arm

import compare as compare_script
from cosmos25 import InputError
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.generation import pipeline
from cosmos25.generation.plans import is_held_out

ARM = ["--action_column", "action", "--state_column", "observation.state", "--reward_column", "next.reward"]
ARM += ["--height", 32, "--width", 64, "--num_frames", 9, "--rank", 2, "--tile_cameras", "--context_frames", 5]


def compare(folder, *flags):
    argv = ["--output_dir", folder, "--num_inference_steps", 2, "--mixed_precision", "no", *flags]
    compare_script.main(compare_script.parse_args([str(flag) for flag in argv]))
    return (folder / "comparison.html").read_text("utf-8")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    data = write_arm(tmp_path_factory.mktemp("arm") / "data", units=[1] * 6)
    return train(data, data.with_name("world"), *ARM, "--eval_fraction", 0.5, "--validation_episodes", 1)


def test_the_videos_are_generates_and_the_base_is_loaded_once(lora_run, tmp_path, recorder, monkeypatch):
    loads = []
    for name in ("base_tensors", "load_vae", "encode_prompts"):
        load = getattr(pipeline, name)
        monkeypatch.setattr(pipeline, name, lambda *a, load=load, **k: loads.append(load) or load(*a, **k))
    flags = "--prompt", PROMPT, "--seed", 3, *RECORDER
    page = compare(
        tmp_path / "out", "--weights", lora_run, lora_run / "checkpoint-1", "--lora_scale", 0.5, 1, "--base", *flags
    )
    assert len(loads) == len(set(loads)) == 3
    videos = list(recorder.videos)
    assert len(videos) == 5 and all((tmp_path / "out" / file).is_file() for file in re.findall('src="(.*?)"', page))
    for video, model in zip(
        videos[::3], [[], ["--weights", lora_run / "checkpoint-1", "--lora_scale", 0.5]], strict=True
    ):
        generate(tmp_path / "generated", *model, *flags)
        assert gap(video, recorder.videos[-1]) == 0
    assert all(gap(videos[0], other) for other in videos[1:])
    assert re.findall("<tr><th>(.*?)</th><td>", page.partition("Settings that differ")[2]) == ["step", "lora_scale"]


def test_without_prompts_runs_are_compared_by_their_curves(lora_run, full_run, tmp_path, caplog):
    page = compare(tmp_path, "--weights", lora_run, full_run)
    assert page.count("<polyline") == 2 and "<video" not in page and "<th>global_batch_size</th><td>1</td><td>3" in page
    assert caplog.text.count("The best held-out loss is") == caplog.text.count("standard error is") == 2
    assert "may measure different things" not in page


def test_users_text_stays_text_and_their_files_stay(lora_run, tmp_path):
    prompt = '</td><script>alert("x")</script> {{ 7 * 7 }}'
    page = compare(tmp_path / "out", "--weights", lora_run, "--prompt", prompt)
    assert page.count("<script>") == 1 and "&lt;script&gt;alert" in page and "{{ 7 * 7 }}" in page
    compare(tmp_path / "out", "--weights", lora_run)
    assert not (tmp_path / "out/videos").exists()
    (tmp_path / "videos").mkdir()
    with pytest.raises(InputError, match="videos"):
        compare(tmp_path, "--weights", lora_run)


def test_held_out_episodes_score_as_in_validation_from_the_dataset_or_the_cache(world, tmp_path):
    flags = "--weights", world, "--horizon", 20, "--sampler", "stock", "--episodes", "all"
    page = compare(tmp_path / "raw", *flags)
    compare(tmp_path / "cached", *flags, "--dataset_name", world / "cache")
    raw, cached = (pd.read_csv(tmp_path / name / "scores.csv", index_col=[1, 2]) for name in ("raw", "cached"))
    info, episodes = TrainingInfo.read(world), raw.index.unique("episode")
    assert len(episodes) == len(info.held_out) > 1 and all(is_held_out(episode, info) for episode in episodes)
    pd.testing.assert_frame_equal(raw, cached, atol=0.05)
    validated = json.loads((world / "validation/step-2/rollouts.json").read_text())
    for name in ("psnr", "psnr_camera_wrist_floor", "state_error", "reward_error", "reward_error_floor"):
        assert raw.loc[episodes[0], name].tolist() == pytest.approx(validated[name], abs=0.05)
    number = int(re.search(r"\d{6}", episodes[0])[0])
    assert f"Episode {number}: Reach." in page and (world / f"validation/step-2/episode-{number}.mp4").exists()
    at_eight = raw["psnr"][:, 8]
    assert f"<td>{at_eight.mean():.3g} ± {at_eight.std() / np.sqrt(len(at_eight)):.2g}</td>" in page


def test_few_steps_are_well_placed_and_the_base_is_where_training_began(world, tmp_path):
    flags = "--episodes", 1, "--horizon", 4, "--base", "--num_inference_steps", 1, 2
    page = compare(tmp_path, "--weights", world, *flags)
    scores = pd.read_csv(tmp_path / "scores.csv", index_col="model")
    assert abs(scores["psnr"][f"{world}, 1 step"].mean() - scores["psnr"][f"{world}, 2 steps"].mean()) > 0.05
    base = scores.loc["the base model, 1 step"]
    assert base["state_error"].tolist() == base["state_error_floor"].tolist() and "4 episodes or more" in page


@pytest.mark.slow
def test_a_replay_says_whether_its_episode_was_trained_on(world, tmp_path, caplog):
    held = [is_held_out(f"episode_{number:06}", TrainingInfo.read(world)) for number in range(6)]
    for number, words in [(held.index(True), "was held out"), (held.index(False), "was not held out")]:
        flags = "--dataset_name", world.with_name("data"), "--episode", number, "--num_inference_steps", 1
        generate(tmp_path, "--weights", world, *flags)
        assert f"episode_{number:06} {words}" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--episodes", "some"], "a count from 1 up, or all"),
        (["--prompt", "Reach."], "compared on held-out episodes"),
        (["--num_inference_steps", 0], "from 1 to"),
        (["--weights", "{lora}"], "one kind at a time"),
        (["--dataset_name", "{cache}"], "not made as these models' was"),
    ],
)
def test_bad_flags_are_named_before_anything_is_written(world, lora_run, yellow_cache, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        compare(tmp_path, "--weights", world, *(str(flag).format(lora=lora_run, cache=yellow_cache) for flag in flags))
    assert not list(tmp_path.iterdir())
