"""Robots' datasets that are trained on together, or one after the other."""

import json

import pytest
import torch
from robots import JOINTS, write_arm
from runs import LORA, SHAPE, assert_identical, column, open_data, train, words

from cosmos25 import InputError
from cosmos25.convert.training_info import TrainingInfo

RUN = words(SHAPE, "--action_column action --max_train_steps 2 --rank 2 --eval_fraction 0 --train_batch_size 2")
DEGREES = [57.3] * 4


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return write_arm(tmp_path_factory.mktemp("arm") / "data")


@pytest.fixture(scope="module")
def run(arm):
    return train(LORA, arm, arm.with_name("run"), RUN)


@pytest.mark.slow
def test_numbers_are_matched_by_name(arm, tmp_path, caplog):
    swapped = train(LORA, [arm, write_arm(tmp_path / "swapped", order=(2, 0, 1))], tmp_path / "run", RUN)
    assert column(swapped, "grad_norm") == column(train(LORA, [arm, arm], tmp_path / "plain", RUN), "grad_norm")
    spec = TrainingInfo.read(swapped).actions
    assert list(spec.names) == JOINTS and spec.mean == pytest.approx([1, 0, -2], abs=0.05)
    assert "far outside" not in caplog.text


@pytest.mark.slow
def test_further_training_keeps_the_weights_own_order(arm, run, tmp_path):
    flags = RUN, "--init_lora", run
    swapped = train(LORA, write_arm(tmp_path / "swapped", order=(2, 0, 1)), tmp_path / "run", *flags)
    assert_identical(swapped, train(LORA, arm, tmp_path / "plain", *flags))


def test_other_names_are_refused(arm, tmp_path):
    info = write_arm(tmp_path / "other") / "meta/info.json"
    info.write_text(info.read_text().replace("pan", "yaw"))
    with pytest.raises(InputError, match="other has the names .*'yaw'"):
        train(LORA, [arm, tmp_path / "other"], tmp_path / "run", RUN)


def test_other_rates_are_refused_before_encoding_with_the_flag_that_mends_it(arm, tmp_path):
    blend = [arm, write_arm(tmp_path / "fast", fps=30)]
    with pytest.raises(InputError, match="has 10 frames a second.*has 30 frames a second.*--fps 10"):
        train(LORA, blend, tmp_path / "run", RUN)
    assert not list(tmp_path.glob("run/*/latents"))
    with pytest.raises(InputError, match="--action_type"):
        train(LORA, blend, tmp_path / "run", RUN, "--fps 10")
    spec = TrainingInfo.read(train(LORA, blend, tmp_path / "run", RUN, "--fps 10 --action_type targets")).actions
    assert (spec.frame_skip, spec.type) == (3, "targets") and spec.mean == pytest.approx([1, 0, -2], abs=0.05)


def test_changes_are_known_from_the_states_and_a_blend_of_rates_keeps_their_sum(arm, tmp_path):
    blend = [arm, write_arm(tmp_path / "fast", fps=30)]
    _, data = open_data(blend, RUN, "--fps 10 --state_column observation.state --output_dir", tmp_path / "run")
    for cache in data.caches:
        clip = cache.read(cache.rows[0]["extra_file"])
        assert cache.normalizers["actions"].type == "changes"
        torch.testing.assert_close(clip["actions"].view(-1, 3, 3).sum(dim=1), clip["states"].diff(dim=0))


def test_a_grippers_opening_is_not_divided_with_the_changes(tmp_path):
    blend = [write_arm(tmp_path / "fast", fps=30), write_arm(tmp_path / "slow", order=(2, 0, 1))]
    for info in tmp_path.glob("*/meta/info.json"):
        info.write_text(info.read_text().replace("roll", "gripper"))
    _, data = open_data(blend, RUN, "--fps 10 --action_type changes --allow_other_units --output_dir", tmp_path / "run")
    slow = data.caches[1]
    actions = slow.read(slow.rows[0]["extra_file"])["actions"].view(-1, 3)
    assert actions.mean(dim=0).tolist() == pytest.approx([1 / 3, 0, -2], abs=0.15)


@pytest.mark.slow
def test_states_are_not_blended_with_commands_nor_one_layout_with_another(arm, run, tmp_path):
    states = train(LORA, arm, tmp_path / "states", RUN, "--action_column observation.state")
    with pytest.raises(InputError, match="commands and another's are states"):
        train(LORA, [run / "cache", states / "cache"], tmp_path / "run")
    one, other = (
        train(LORA, arm, tmp_path / cameras, RUN, "--tile_cameras --camera", cameras) / "cache"
        for cameras in ("high wrist", "wrist high")
    )
    for second in (other, run / "cache"):
        with pytest.raises(InputError, match="cameras lie differently"):
            train(LORA, [one, second], tmp_path / "run")


@pytest.mark.slow
def test_other_units_are_named_in_a_blend_and_in_one_episode(arm, tmp_path, caplog):
    blend = [write_arm(tmp_path / "degrees", units=DEGREES), arm]
    with pytest.raises(InputError, match="57 times too large.*--allow_other_units"):
        train(LORA, blend, tmp_path / "run", RUN)
    train(LORA, blend, tmp_path / "run", RUN, "--allow_other_units")
    assert f"degrees, 'roll' reaches -126, far outside its range in {arm}" in caplog.text
    train(LORA, write_arm(tmp_path / "mixed", units=[1, 1, 57.3, 1]), tmp_path / "other", RUN)
    assert "In episode_000002 of" in caplog.text and "its range in most episodes" in caplog.text


@pytest.mark.slow
def test_other_units_are_named_when_data_is_added_on_resuming(arm, run, tmp_path, caplog):
    flags = RUN, "--max_train_steps 3 --resume_with_changes --resume_from_checkpoint", run / "checkpoint-2"
    degrees = write_arm(tmp_path / "degrees", units=DEGREES)
    with pytest.raises(InputError, match="57 times too large"):
        train(LORA, degrees, tmp_path / "run", *flags)
    resumed = train(LORA, degrees, tmp_path / "run", *flags, "--allow_other_units")
    assert "'roll' reaches -126, far outside its range in the training of" in caplog.text
    before, after = (TrainingInfo.read(each).actions for each in (run, resumed))
    assert (after.mean, after.high[2]) == (before.mean, before.high[2]) and after.low[2] < -120


@pytest.mark.slow
def test_a_real_robots_episodes_raise_no_alarm(shared_clips, tmp_path, caplog):
    run = train(LORA, shared_clips / "robot", tmp_path / "run", RUN, "--fps 2")
    assert "far outside" not in caplog.text
    assert len(json.loads((run / "training_info.json").read_text())["actions"]["names"]) == 26
