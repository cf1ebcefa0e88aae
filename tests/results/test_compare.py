"""compare.py makes what generate.py and validation make, and sets it side by side."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from diffusers import AutoencoderKLWan
from results.runs import PROMPT, RECORDER, decoded, evaluations, gap, generate, train, warnings_in, write_picture
from robots import arm_actions, write_arm
from transformers import Qwen2_5_VLForConditionalGeneration as TextEncoder

import compare as compare_script
import preprocess
from cosmos25 import InputError
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.convert.weights import Base
from cosmos25.data.held_out import split_hash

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


def held_out_numbers(run):
    return {number for number in range(6) if split_hash(f"episode_{number:06}") in TrainingInfo.read(run).held_out}


def test_the_videos_are_generates_and_the_base_is_loaded_once(lora_run, tmp_path, recorder, monkeypatch):
    loads = []
    for owner, name in [(Base, "tensors"), (AutoencoderKLWan, "from_pretrained"), (TextEncoder, "from_pretrained")]:
        load = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, load=load, **k: loads.append(load) or load(*a, **k))
    flags = "--prompt", PROMPT, "--seed", 3, "--sampler", "stock", *RECORDER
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


@pytest.mark.slow
def test_a_prompt_file_gives_what_it_gives_generate(lora_run, tmp_path):
    entry = {"caption": PROMPT, "total_frames": 17, "guidance_scale": 2, "seed": 4}
    (tmp_path / "long.json").write_text(json.dumps(entry))
    flags = "--weights", lora_run, "--prompt_file", tmp_path / "long.json", "--sampler", "stock"
    compare(tmp_path / "page", *flags)
    generate(tmp_path, *flags)
    (compared,) = map(decoded, tmp_path.glob("page/videos/*.mp4"))
    (generated,) = map(decoded, tmp_path.glob("*.mp4"))
    assert len(compared) == 17 and gap(compared, generated) == 0

    compare(tmp_path / "page", *flags, "--num_inference_steps", 1, 2)
    one_step, two_steps = map(decoded, sorted(tmp_path.glob("page/videos/*.mp4")))
    assert gap(two_steps, generated) == 0 < gap(one_step, generated)


@pytest.mark.slow
@pytest.mark.parametrize("guidance", [[], ["--guidance_scale", 3]], ids=["default", "typed"])
def test_distilled_weights_get_no_guidance_and_the_others_theirs(lora_run, full_run, tmp_path, recorder, guidance):
    distilled = shutil.copytree(full_run / "transformer", tmp_path / "distilled/transformer").parent
    replace(TrainingInfo.read(full_run), distilled=True).write(distilled)
    flags = "--prompt", PROMPT, "--num_inference_steps", 5, "--sampler", "stock", *RECORDER
    compare(tmp_path / "page", "--weights", distilled, lora_run, *flags, *guidance)
    generate(tmp_path, "--weights", distilled, *flags, "--guidance_scale", 1)
    generate(tmp_path, "--weights", lora_run, *flags, *guidance)
    assert np.array_equal(recorder.videos[:2], recorder.videos[2:])
    if guidance:
        with pytest.raises(InputError, match="--guidance_scale"):
            compare(tmp_path / "page", "--weights", distilled, *flags, *guidance)


def test_without_prompts_runs_are_compared_by_their_curves(lora_run, full_run, tmp_path, caplog):
    page = compare(tmp_path, "--weights", lora_run, full_run)
    assert page.count("<polyline") == 2 and "<video" not in page and "<th>global_batch_size</th><td>1</td><td>3" in page
    for run in (lora_run, full_run):
        best = min(line["eval_loss"] for line in evaluations(run)[1:])
        assert re.search(rf"{re.escape(str(run))}: .*{best:.4f}.*standard error", caplog.text)
    assert page.count('class="verdict') == 2


def test_users_text_stays_text_and_their_files_stay(lora_run, tmp_path):
    prompt = '</td><script>alert("x")</script> {{ 7 * 7 }}'
    page = compare(tmp_path / "out", "--weights", lora_run, "--prompt", prompt)
    assert page.count("<script>") == 1 and "&lt;script&gt;alert" in page and "{{ 7 * 7 }}" in page
    compare(tmp_path / "out", "--weights", lora_run)
    assert not (tmp_path / "out/videos").exists()
    (tmp_path / "videos").mkdir()
    with pytest.raises(InputError, match="videos"):
        compare(tmp_path, "--weights", lora_run)


@pytest.mark.slow
def test_held_out_episodes_score_as_in_validation_from_the_dataset_or_the_cache(world, tmp_path):
    flags = "--weights", world, "--horizon", 20, "--sampler", "stock", "--episodes", "all"
    page = compare(tmp_path / "raw", *flags)
    compare(tmp_path / "cached", *flags, "--dataset_name", world / "cache")
    raw, cached = (pd.read_csv(tmp_path / name / "scores.csv", index_col=[1, 2]) for name in ("raw", "cached"))
    episodes = raw.index.unique("episode")
    numbers = [int(re.search(r"\d{6}", episode)[0]) for episode in episodes]
    assert sorted(numbers) == sorted(held_out_numbers(world)) and len(numbers) > 1
    pd.testing.assert_frame_equal(raw, cached, atol=0.05)
    validated = json.loads((world / "validation/step-2/rollouts.json").read_text())
    assert {"psnr_ceiling", "psnr_camera_wrist_floor", "state_error", "reward_error_floor"} < set(raw)
    for name in raw.columns.drop("model"):
        assert raw.loc[episodes[0], name].tolist() == pytest.approx(validated[name], abs=0.05)
    number = numbers[0]
    assert f"Episode {number}: Reach." in page and (world / f"validation/step-2/episode-{number}.mp4").exists()
    at_eight = raw["psnr"][:, 8]
    assert f"<td>{at_eight.mean():.3g} ± {at_eight.std() / np.sqrt(len(at_eight)):.2g}</td>" in page


@pytest.mark.slow
def test_few_steps_are_well_placed_and_the_base_is_where_training_began(world, tmp_path):
    flags = "--episodes", 1, "--horizon", 4, "--base", "--num_inference_steps", 1, 2
    page = compare(tmp_path, "--weights", world, *flags)
    scores = pd.read_csv(tmp_path / "scores.csv", index_col="model")
    assert abs(scores["psnr"][f"{world}, 1 step"].mean() - scores["psnr"][f"{world}, 2 steps"].mean()) > 0.05
    base = scores.loc["the base model, 1 step"]
    assert base["state_error"].tolist() == base["state_error_floor"].tolist()
    assert len(re.findall('class="verdict doubt">[^<]*4 episodes', page)) == 2


@pytest.mark.slow
def test_generate_scores_a_replay_as_compare_does_and_says_whether_it_was_trained_on(world, tmp_path, caplog):
    data = world.with_name("data")
    held = held_out_numbers(world)
    trained = min({0, 1, 2, 3, 4, 5} - held)
    for number in (min(held), trained):
        generate(tmp_path, "--weights", world, "--dataset_name", data, "--episode", number, "--num_inference_steps", 1)
        assert any(f"episode_{number:06}" in message for message in warnings_in(caplog)) == (number == trained)
    listed = [json.loads(line) for line in (tmp_path / "videos.jsonl").read_text().splitlines()]
    assert [line["is_held_out"] for line in listed] == [True, False]

    # With a context of one frame, both start from the first.
    weights = shutil.copytree(world, tmp_path / "weights", ignore=shutil.ignore_patterns("checkpoint-*", "cache"))
    replace(TrainingInfo.read(world), context_frames=(1,)).write(weights)
    flags = "--weights", weights, "--dataset_name", data, "--num_inference_steps", 1, "--sampler", "euler"
    compare(tmp_path / "page", *flags, "--episodes", 1)
    scores = pd.read_csv(tmp_path / "page/scores.csv")
    generate(tmp_path / "again", *flags, "--episode", scores["episode"][0])
    listed = json.loads((tmp_path / "again/videos.jsonl").read_text())
    assert [listed["psnr"], listed["ssim"]] == pytest.approx([scores["psnr"].mean(), scores["ssim"].mean()])


@pytest.mark.slow
def test_a_cache_with_its_numbers_in_another_order_scores_the_same(world, tmp_path):
    swapped = write_arm(tmp_path / "data", order=(2, 0, 1), units=[1] * 6)
    shape = "--height", 32, "--width", 64, "--num_frames", 9, "--tile_cameras"
    flags = [*ARM[:6], *shape, "--dataset_name", swapped, "--output_dir", tmp_path / "cache"]
    preprocess.main(preprocess.parse_args([str(flag) for flag in flags]))
    for name, cache in {"same": world / "cache", "swapped": tmp_path / "cache"}.items():
        compare(tmp_path / name, "--weights", world, "--dataset_name", cache, "--episodes", 1, "--horizon", 4)
    pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / name / "scores.csv") for name in ("same", "swapped")))


def test_a_blocked_prediction_is_scored_and_never_shown(world, tmp_path, recorder, monkeypatch):
    monkeypatch.setattr(recorder, "check_video_safety", lambda self, frames: None)
    page = compare(tmp_path, "--weights", world, "--episodes", 1, "--horizon", 4, *RECORDER)
    assert "<video" not in page and not list(tmp_path.rglob("*.mp4"))
    assert len(pd.read_csv(tmp_path / "scores.csv")) == 4


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--episodes", "some"], "--episodes"),
        (["--episodes", 0], "--episodes"),
        (["--horizon", 0], "--horizon"),
        (["--prompt", "Reach."], "--prompt"),
        (["--seed", 1, 2], "--seed"),
        (["--num_inference_steps", 0], "--num_inference_steps"),
        (["--weights", "{lora}"], "--weights"),
        (["--dataset_name", "{cache}"], "cache.*--dataset_name"),
    ],
)
def test_bad_flags_are_named_before_anything_is_written(world, lora_run, yellow_cache, tmp_path, flags, named):
    with pytest.raises(InputError, match=named):
        compare(tmp_path, "--weights", world, *(str(flag).format(lora=lora_run, cache=yellow_cache) for flag in flags))
    assert not list(tmp_path.iterdir())


def test_an_interrupted_comparison_leaves_no_old_page(lora_run, tmp_path, recorder, monkeypatch):
    compare(tmp_path, "--weights", lora_run, "--prompt", PROMPT)

    def interrupt(self, frames):
        raise KeyboardInterrupt

    monkeypatch.setattr(recorder, "check_video_safety", interrupt)
    with pytest.raises(KeyboardInterrupt):
        compare(tmp_path, "--weights", lora_run, "--prompt", "Another.", *RECORDER)
    assert not (tmp_path / "comparison.html").exists()


@pytest.mark.slow
def test_names_stay_text_and_overwrite_nothing(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("truth", "=1+1"):
        shutil.copytree(world, name)
    page = compare(tmp_path / "page", "--weights", "truth", "=1+1", "--episodes", 1, "--horizon", 4)
    assert len(set(re.findall('src="(.*?)"', page))) == 3
    assert set(pd.read_csv("page/scores.csv")["model"]) == {"truth", " =1+1"}

    info = TrainingInfo.read(world)
    replace(info, states=replace(info.states, names=("reward", "frame", "=1+1"))).write(tmp_path / "truth")
    np.save("plan.npy", arm_actions(0, 4))
    write_picture(tmp_path / "start.png")
    start = ["--image", "high=start.png", "wrist=start.png", "--state", 0, 0, 0]
    generate(tmp_path / "replay", "--weights", "truth", "--actions", "plan.npy", *start)
    (table,) = map(pd.read_csv, tmp_path.glob("replay/*.csv"))
    assert list(table) == ["frame", "state.reward", "state.frame", " =1+1", "reward"]
