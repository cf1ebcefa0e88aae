"""What is said of a model follows from worked figures."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from cosmos25.convert.training_info import Camera, TrainingInfo
from cosmos25.evaluation import verdicts
from cosmos25.evaluation.comparison import Column
from cosmos25.evaluation.comparison_verdicts import on_steps
from cosmos25.evaluation.fidelity import psnr, ssim
from cosmos25.evaluation.scores import average, score_frames, score_replay
from cosmos25.generation.prediction import Prediction
from cosmos25.generation.replay import Replay
from cosmos25.generation.trajectory import EpisodeId, Trajectory
from cosmos25.model.actions import Normalizer
from cosmos25.publishing.model_card import verdicts_section
from cosmos25.records.history import History

BAD, UNSURE, GOOD = verdicts.Level


def on_actions(gap, error, clips):
    line = {"step": 9, "eval_loss": 1.0, "eval_clips": clips, "eval_action_gap": gap}
    line |= {} if error is None else {"eval_action_gap_standard_error": error}
    return verdicts.on_actions(History.parse(json.dumps(line).encode()), 9)


def numbers_in(verdict):
    return [float(number) for number in re.findall(r"[-+]?\d+(?:\.\d+)?", verdict.sentence)]


@pytest.mark.parametrize(
    ("gap", "error", "clips", "level"),
    [
        (0.032, 0.02, 17, UNSURE),
        (-0.017, 0.02, 17, UNSURE),
        (0.5, None, 1, UNSURE),
        (0.1, 0.02, 2, UNSURE),
        (0.1, 0.02, 8, GOOD),
        (0.004, 0.001, 8, BAD),
        (0.0, 0.0, 8, BAD),
    ],
)
def test_the_action_check(gap, error, clips, level):
    verdict = on_actions(gap, error, clips)
    assert verdict.level == level
    assert numbers_in(verdict) == pytest.approx([100 * gap] if error is None else [100 * gap, 100 * error, clips])


@pytest.mark.parametrize("clips", [2, 3, 5, 8, 30])
def test_noise_alone_is_seldom_taken_for_the_use_of_actions(clips):
    gaps = np.random.default_rng(clips).normal(0, 0.1, (1000, clips))
    levels = [on_actions(each.mean(), each.std(ddof=1) / clips**0.5, clips).level for each in gaps]
    assert levels.count(GOOD) < 20


def headline(*leads, ceiling=40.0):
    episodes = [
        pd.DataFrame({"psnr": 20 + np.array(lead), "psnr_floor": 20.0, "psnr_ceiling": ceiling}) for lead in leads
    ]
    return verdicts.on_predictions(average(episodes))[0]


@pytest.mark.parametrize(
    ("leads", "level"),
    [
        ([[-9.0] * 8] * 8, BAD),
        ([[3.0] * 6 + [-1] * 2] * 8, GOOD),
        ([[3.0] * 8] * 7, UNSURE),
        ([[-9.0] * 8] * 7, UNSURE),
        ([[3.0] * 8] * 5 + [[-2.0] * 8] * 3, UNSURE),
        ([[1.0] * 8] * 7 + [[-9.0] * 8], UNSURE),
        ([[-5.0, -5, 1, -5, -5]] * 8, BAD),
    ],
)
def test_the_headline_is_one_verdict_on_the_whole_horizon_from_enough_episodes(leads, level):
    verdict = headline(*leads)
    errors = 10 ** (-np.array(leads) / 10)
    mean = 20 - 10 * np.log10(errors.mean())
    assert verdict.level == level and "VAE" not in verdict.sentence
    wins = (errors.mean(axis=1) < 1).sum()
    assert numbers_in(verdict) == pytest.approx([len(leads[0]), mean, 20, wins, len(leads)], abs=0.05)


def test_an_idle_episode_does_not_lift_the_still_frame():
    moving = pd.DataFrame({"psnr": [26.0] * 8, "psnr_floor": 20.0})
    verdict = verdicts.on_predictions(average([moving] * 7 + [moving.assign(psnr_floor=100.0)]))[0]
    assert verdict.level == GOOD and numbers_in(verdict)[1:3] == [26, 20.6]


def test_a_tenth_of_the_error_is_clearly_better_however_much_episodes_differ():
    floors = [0.01] * 7 + [6.7]
    table = {"psnr": [20.0] * 8, "psnr_floor": 20.0}
    episodes = [pd.DataFrame(table | {"state_error": each / 100, "state_error_floor": each}) for each in floors]
    verdict = verdicts.on_predictions(average(episodes))[1]
    assert verdict.level == GOOD and numbers_in(verdict)[1:3] == [0.09, 0.92]


def test_the_vaes_limit_is_judged_on_the_whole_horizon_and_a_blind_vae_gets_no_advice_on_size():
    assert "larger frames" in headline([-5.0] * 8, ceiling=18.0).sentence
    assert "VAE" not in headline([-5.0] * 32, ceiling=[19.0] + [30.0] * 31).sentence
    blind = headline([-15.0] * 8, ceiling=5.0).sentence
    assert "cannot show" in blind and "larger frames" not in blind


def test_psnr_and_ssim_are_scikit_images():
    """The figures are from scikit-image 0.26, with gaussian_weights=True and use_sample_covariance=False."""
    y, x, color = np.indices((24, 32, 3))
    truth = ((7 * x + 3 * y * y + 40 * color) % 256).astype(np.uint8)
    frames = np.stack([np.roll(truth, 1, axis=1), truth // 2, truth // 32 * 32, truth])
    assert psnr(frames, truth) == pytest.approx([15.2242754, 10.7202511, 23.0052937, 100], abs=1e-6)
    assert ssim(frames, truth) == pytest.approx([0.8396262, 0.6399508, 0.9831528, 1], abs=1e-6)


def test_each_camera_and_the_parts_that_move_are_scored_apart():
    info = TrainingInfo(cameras=(Camera("images.high", 16, 16), Camera("images.<b>*wrist", 16, 16, column=1)))
    truth = np.zeros((5, 16, 32, 3), np.uint8)
    truth[1:, :4, :4] = 255
    predicted = truth.copy()
    predicted[1:, :, 16:] = 51  # a fifth of the range, all over the second camera
    scores = score_frames(predicted, truth, info, "episode_000003").mean()
    assert scores["psnr_moving"] == scores["psnr_camera_high"] == 100 and scores["psnr_moving_floor"] == 0
    assert scores["psnr_camera_<b>*wrist"] == pytest.approx(10 * np.log10(25))
    assert scores["psnr"] == pytest.approx(10 * np.log10(50))
    assert scores["psnr_camera_high_floor"] == pytest.approx(10 * np.log10(16))
    said = verdicts.worst_first(verdicts.on_predictions(average([score_frames(predicted, truth, info, "")] * 8)))
    assert said[0].level == BAD and "<b>*wrist" in said[0].sentence
    assert "&lt;b&gt;&#42;wrist" in verdicts_section(said) and "<b>" not in verdicts_section(said)


def test_blur_shows_in_the_sharpness():
    truth = np.zeros((2, 16, 16, 3), np.uint8)
    truth[1, :, np.arange(16) % 4 < 2] = 200
    assert score_frames(truth // 2 + 50, truth, TrainingInfo(), "")["sharpness"].item() == pytest.approx(0.5)


def test_state_and_reward_are_held_against_the_last_state_and_the_mean():
    info = TrainingInfo(states=Normalizer(1, 1, (0.0,), (2.0,)), rewards=Normalizer(1, 1, (5.0,), (1.0,)))
    frames = np.zeros((3, 16, 16, 3), np.uint8)
    true = {"states": np.array([[0.0], [2], [4]]), "rewards": np.array([[5.0], [8]])}
    trajectory = Trajectory(EpisodeId("data", "train", "0.mp4"), "0.mp4", "", frames, num_given=1, **true)
    prediction = Prediction(
        frames[1:], states=np.array([[2.0], [3]]), rewards=np.array([6.0, 8]), successes=np.zeros(2)
    )
    scores = score_replay(Replay(trajectory, prediction, 0), info).filter(like="error").to_dict("list")
    expected = {"state_error": [0, 0.25], "state_error_floor": [1, 4], "reward_error": [1, 0]}
    assert scores == expected | {"reward_error_floor": [0, 9]}


def steps_column(steps, decibels, sharpness, episodes=8):
    psnr = np.random.default_rng(0).normal(25, 4, episodes) + np.random.default_rng(steps).normal(0, 0.05, episodes)
    scores = {str(n): pd.DataFrame({"psnr": [each + decibels], "sharpness": sharpness}) for n, each in enumerate(psnr)}
    return Column("", None, steps, scores, [steps])


def test_the_fewest_steps_must_be_as_close_and_as_sharp():
    columns = [steps_column(1, -2, 1), steps_column(2, 1, 0.8), steps_column(4, -0.2, 0.98), steps_column(36, 0, 1)]
    assert on_steps(columns).level == GOOD and numbers_in(on_steps(columns)) == [36, 4, 0.5, 5, 11]
    assert on_steps([*columns[:2], columns[-1]]).level == UNSURE
    assert on_steps([steps_column(1, 0, 1, 4), steps_column(36, 0, 1, 4)]).level == GOOD
    assert on_steps([steps_column(1, 0, 1, 3), steps_column(36, 0, 1, 3)]).level == UNSURE


@pytest.mark.parametrize(("loss", "clips", "level"), [(0.5, 8, GOOD), (0.5, 1, UNSURE), (1.5, 8, BAD)])
def test_a_lower_loss_is_good_only_on_enough_clips(loss, clips, level):
    lines = [{"step": step, "eval_loss": value, "eval_clips": clips} for step, value in enumerate([1.0, loss])]
    (verdict,) = verdicts.on_run(History.parse("\n".join(map(json.dumps, lines)).encode()), 1, "base model", {}, None)
    assert verdict.level == level
