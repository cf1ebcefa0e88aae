"""Training on a robot's actions, from a table of drawn clips whose motion the actions give."""

import json
import re
import shutil

import datasets
import numpy as np
import pytest
import torch
from robots import write_arm, write_robot
from runs import FSDP, FULL, LORA, SHAPE, assert_equivalent, assert_identical, column, finish, start, train, words
from safetensors.torch import load_file

import cosmos25
import preprocess
from cosmos25 import InputError
from cosmos25.evaluation.fidelity import psnr
from cosmos25.evaluation.split import hold_out

RUN = "--max_train_steps 2 --eval_fraction 0.2 --num_inference_steps 1 --rank 4"
NO_VIDEOS = "--validation_episodes 0"


def cache_robot(folder, **options):
    write_robot(folder, **options)
    cache = folder.with_name(f"{folder.name}_cache")
    preprocess.main(
        preprocess.parse_args(words(SHAPE, "--action_column action --dataset_name", folder, "--output_dir", cache))
    )
    return cache


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return cache_robot(tmp_path_factory.mktemp("robot") / "arm")


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    """A cache with states and rewards too."""
    data = write_arm(tmp_path_factory.mktemp("simulator") / "data")
    flags = "--action_column action --state_column observation.state --reward_column next.reward", SHAPE
    preprocess.main(
        preprocess.parse_args(words(*flags, "--dataset_name", data, "--output_dir", data.with_name("cache")))
    )
    return data.with_name("cache")


@pytest.fixture(scope="module")
def world(robot, tmp_path_factory):
    return train(LORA, robot, tmp_path_factory.mktemp("world") / "run", RUN, "--checkpointing_steps 1")


def test_the_defaults_are_those_for_actions_unless_typed(robot, world, tmp_path, caplog):
    names = "conditional_frame_probs", "conditional_frame_timestep", "cfg_dropout", "guidance_scale"
    flags = json.loads((world / "run.json").read_text())["flags"]
    assert [flags[name] for name in names] == [[0, 1, 0], -1, 0, 1]
    run = train(LORA, robot, tmp_path / "run", "--max_train_steps 1 --cfg_dropout=0.2")
    assert json.loads((run / "run.json").read_text())["flags"]["cfg_dropout"] == 0.2
    assert "The data has actions" in caplog.text and "--cfg_dropout 0.2" in caplog.text


def test_the_statistics_are_the_training_clips_and_travel_with_the_weights(robot, world):
    rows, _ = hold_out("", datasets.load_dataset(str(robot), split="train"), 0.2)
    raw = torch.cat([load_file(robot / file)["actions"] for file in rows["extra_file"]]).numpy()
    assert len(raw) < 5 * 16
    for folder in (world, world / "checkpoint-1"):
        spec = cosmos25.WorldModel.from_pretrained(str(folder)).action_spec
        assert spec.mean == pytest.approx(raw.mean(axis=0)) and spec.std == pytest.approx(raw.std(axis=0))
    assert np.isfinite(column(world, "loss")).all() and spec.std[2] == 0


def test_step_0_ignores_its_actions_and_both_mlps_then_train_whole(world):
    true, shuffled = column(world, "eval_loss"), column(world, "eval_loss_shuffled_actions")
    assert true[0] == shuffled[0] and true[-1] != shuffled[-1]
    first, last = (load_file(world / name / "extra_weights.safetensors") for name in ("checkpoint-1", "."))
    assert len(last) == 8 and not any(torch.equal(first[key], last[key]) for key in last)


def test_a_rollout_is_what_the_saved_world_model_predicts(robot, world):
    from cosmos25.data.cache.ground_truth import read_truth

    _, held_out = hold_out("", datasets.load_dataset(str(robot), split="train"), 0.2)
    assert len(held_out) == 2
    first, second = (read_truth(robot, row) for row in held_out)
    truth = np.concatenate([first, second[1:]])
    actions = torch.cat([load_file(robot / file)["actions"] for file in held_out["extra_file"]])
    predicted = cosmos25.WorldModel.from_pretrained(str(world)).rollout(truth[0], actions, num_inference_steps=1)
    scores = json.loads((world / "validation/step-2/rollouts.json").read_text())
    assert scores["psnr"] == pytest.approx(psnr(predicted, truth)[1:], abs=0.05)
    assert scores["psnr_floor"] == pytest.approx(psnr(truth[:1], truth)[1:])
    assert len(scores["ssim_ceiling"]) == 16
    page = (world / "report.html").read_text(encoding="utf-8")
    assert "frames ahead" in page and f"validation/step-2/episode-{held_out[0]['source'][0]}.mp4" in page


@pytest.mark.slow
def test_the_bad_news_comes_first_in_the_log_the_report_and_the_card(robot, tmp_path, caplog):
    run = train(LORA, robot, tmp_path / "run", RUN, "--learning_rate 1e-5")
    page, card = (re.sub("<[^>]*>", "", (run / name).read_text("utf-8")) for name in ("report.html", "README.md"))
    for text in (caplog.text[caplog.text.rindex("Step 2:") :].partition("\n")[2], page, card):
        assert text.index("can rank policies") < text.index("is not ahead of a still frame")
        assert text.index("is not ahead of a still frame") < text.index("The held-out loss at")
        assert "too few to rely on" in text and "The model uses its actions" not in text
    assert card.index("still frame") < card.index("```python")
    assert "Holding out 1 of the 5 videos" in caplog.text


def test_with_nothing_held_out_the_log_says_first_what_the_report_will_lack(robot, tmp_path, caplog):
    run = train(LORA, robot, tmp_path / "run", "--max_train_steps 1")
    warning = re.search("no comparison with a still frame.*--eval_fraction", caplog.text)
    assert warning.start() < caplog.text.index("Training steps")
    assert "nothing here shows that this world model is of use" in (run / "report.html").read_text("utf-8")


def test_a_resumed_run_is_the_unbroken_one(robot, world, tmp_path):
    flags = RUN, NO_VIDEOS, "--checkpointing_steps 1 --resume_from_checkpoint", world / "checkpoint-1"
    assert_identical(train(LORA, robot, tmp_path / "run", *flags), world)


@pytest.mark.slow
def test_a_full_fine_tune_averages_resumes_and_pushes_its_mlps_and_head(simulator, tmp_path, hub):
    flags = "--max_train_steps 3 --checkpointing_steps 2 --use_ema --context_frames 5"
    unbroken = train(FULL, simulator, tmp_path / "unbroken", flags)
    resume = "--push_to_hub --resume_from_checkpoint", unbroken / "checkpoint-2"
    assert_identical(train(FULL, simulator, tmp_path / "run", flags, *resume), unbroken)
    pushed = cosmos25.WorldModel.from_pretrained("tester/run", use_ema=True).transformer.state_dict()
    average, plain = (load_file(unbroken / name / "extra_weights.safetensors") for name in ("ema", "."))
    assert all(
        torch.equal(pushed[key].cpu(), average[key]) and not torch.equal(plain[key], average[key]) for key in plain
    )


@pytest.mark.slow
def test_an_adapter_resumes_with_its_head_and_passes_it_on(simulator, tmp_path):
    flags = RUN, NO_VIDEOS, "--checkpointing_steps 1 --context_frames 5 --use_8bit_adam"
    unbroken = train(LORA, simulator, tmp_path / "unbroken", *flags)
    resume = "--resume_from_checkpoint", unbroken / "checkpoint-1"
    assert_identical(train(LORA, simulator, tmp_path / "resumed", *flags, *resume), unbroken)
    further = train(LORA, simulator, tmp_path / "further", *flags, "--learning_rate 0 --init_lora", unbroken)
    ours, theirs = (load_file(run / "extra_weights.safetensors") for run in (further, unbroken))
    assert ours["outcome_head.servo"].any()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.slow
def test_another_robot_is_not_blended_and_needs_new_mlps(robot, cache, world, tmp_path):
    other = cache_robot(tmp_path / "other", size=4, episodes=1)
    for second in (other, cache):
        with pytest.raises(InputError, match="different actions cannot be blended"):
            train(LORA, [robot, second], tmp_path / "run")
    flags = "--max_train_steps 1 --learning_rate 0 --init_lora", world
    with pytest.raises(InputError, match="takes 1 x 3 numbers.*--reset_action_embedder"):
        train(LORA, other, tmp_path / "run", *flags)
    fresh = train(LORA, other, tmp_path / "run", *flags, "--reset_action_embedder")
    assert not load_file(fresh / "extra_weights.safetensors")["action_embedder_B_D.fc2.weight"].any()
    same = train(LORA, robot, tmp_path / "same", *flags)
    torch.testing.assert_close(*(load_file(run / "extra_weights.safetensors") for run in (same, world)), rtol=0, atol=0)
    assert (
        json.loads((same / "training_info.json").read_text())["actions"]
        == json.loads((world / "training_info.json").read_text())["actions"]
    )


@pytest.mark.slow
def test_rollouts_that_nobody_asked_for_cannot_stop_a_run(robot, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("cosmos25.generation.guardrail.MiniatureChecker.check_text_safety", lambda *_: False)
    with pytest.raises(InputError, match="refuses the prompt"):
        train(LORA, robot, tmp_path / "run", RUN, "--validation_episodes 1")
    assert column(train(LORA, robot, tmp_path / "run", RUN), "loss") and "are not rolled out" in caplog.text


def test_prompts_are_refused_for_a_model_with_actions(robot, tmp_path):
    with pytest.raises(InputError, match="use --validation_episodes"):
        train(LORA, robot, tmp_path / "run", "--validation_prompt ball")


@pytest.mark.slow
@pytest.mark.parametrize("has_truth", [True, False])
def test_an_image_to_world_run_is_compared_with_the_true_future(cache, tmp_path, has_truth):
    copy = shutil.copytree(cache, tmp_path / "cache", ignore=None if has_truth else shutil.ignore_patterns("truth"))
    run = train(LORA, copy, tmp_path / "run", RUN, "--conditional_frame_probs 0,1,0 --validation_episodes 1")
    scores = json.loads((run / "validation/step-2/rollouts.json").read_text())
    assert len(scores["psnr"]) == 8 and ("psnr_ceiling" in scores) == has_truth
    assert scores["psnr_floor"][0] > scores["psnr_floor"][-1]


@pytest.mark.slow
def test_the_real_robot_trains_from_its_raw_episodes(shared_clips, tmp_path):
    flags = "--action_column action --max_windows 2 --max_train_steps 1 --eval_fraction 0.2 --num_inference_steps 1"
    run = train(LORA, shared_clips / "robot", tmp_path / "run", SHAPE, flags)
    info = json.loads((run / "training_info.json").read_text())
    assert (info["fps"], info["actions"]["size"]) == (30, 26) and list(run.glob("validation/step-1/episode-?.mp4"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "environment", "split"),
    [
        (LORA, None, ""),
        (FULL, FSDP, ""),
        (LORA, FSDP, "--context_parallel_size 2 --train_batch_size 2 --gradient_checkpointing selective"),
    ],
    ids=["ddp", "fsdp2", "context"],
)
def test_two_ranks_give_the_run_of_one(simulator, tmp_path, name, environment, split):
    flags = "--max_train_steps 2 --eval_fraction 0.2 --num_inference_steps 1 --adam_epsilon 1e-4 --context_frames 5"
    finish(start(name, simulator, one := tmp_path / "one", flags, "--train_batch_size 2"))
    finish(start(name, simulator, two := tmp_path / "two", flags, split, ranks=2, environment=environment))
    assert_equivalent(two, one)
    ours, theirs = (json.loads((run / "validation/step-2/rollouts.json").read_text()) for run in (two, one))
    assert ours["psnr"] == pytest.approx(theirs["psnr"], abs=0.05)
