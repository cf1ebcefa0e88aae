"""What is said of a model follows from worked figures."""

import json

import numpy as np
import pandas as pd
import pytest

from cosmos25.convert.training_info import Camera, TrainingInfo
from cosmos25.evaluation import verdicts
from cosmos25.evaluation.comparison import Column, on_steps
from cosmos25.evaluation.history import History
from cosmos25.evaluation.scores import average, score_frames, score_outcomes
from cosmos25.model.actions import Normalizer
from cosmos25.training.model_card import verdicts_section


def on_actions(gap, error, clips):
    line = {"step": 9, "eval_loss": 1.0, "eval_clips": clips, "eval_action_gap": gap}
    line |= {} if error is None else {"eval_action_gap_standard_error": error}
    return verdicts.on_actions(History.parse(json.dumps(line).encode())).sentence


@pytest.mark.parametrize(
    ("gap", "error", "clips", "words"),
    [
        (0.032, 0.02, 17, "cannot tell yet"),
        (-0.017, 0.02, 17, "cannot tell yet"),
        (0.5, None, 1, "cannot tell yet"),
        (0.1, 0.02, 2, "cannot tell yet"),
        (0.1, 0.02, 8, "uses its actions: another clip's actions change the held-out loss by +10.0%, with a standard"),
        (0.004, 0.001, 8, "seems to ignore"),
        (0.0, 0.0, 8, "seems to ignore"),
    ],
)
def test_the_action_check(gap, error, clips, words):
    assert words in on_actions(gap, error, clips)


@pytest.mark.parametrize("clips", [2, 3, 5, 8, 30])
def test_noise_alone_is_seldom_taken_for_the_use_of_actions(clips):
    gaps = np.random.default_rng(clips).normal(0, 0.1, (1000, clips))
    said = [on_actions(each.mean(), each.std(ddof=1) / clips**0.5, clips) for each in gaps]
    assert sum("uses its actions" in sentence for sentence in said) < 20


def headline(*leads, ceiling=40.0):
    episodes = [
        pd.DataFrame({"psnr": 20 + np.array(lead), "psnr_floor": 20.0, "psnr_ceiling": ceiling}) for lead in leads
    ]
    return next(verdicts.on_predictions(average(episodes)))


@pytest.mark.parametrize(
    ("leads", "news", "words"),
    [
        ([[-9.0] * 8] * 2, verdicts.BAD, "no better than a still frame: over 8 frames ahead, it averages 11.0 dB"),
        ([[3.0] * 6 + [-1] * 2] * 4, verdicts.GOOD, "beats a still frame up to 6 frames ahead"),
        ([[-1.0] + [2] * 7], verdicts.GOOD, "from 2 to 8 frames ahead"),
        ([[-9.0] * 4 + [1] * 4] * 2, verdicts.UNSURE, "only from 5 to 8 frames ahead, and is worse on average"),
        ([[3.0] * 8, [-2.0] * 8], verdicts.UNSURE, "not clearly better"),
        ([[-5.0, -5, 1, -5, -5]], verdicts.BAD, "no better"),
    ],
)
def test_the_headline(leads, news, words):
    verdict = headline(*leads)
    assert verdict.news == news and words in verdict.sentence and "round trip" not in verdict.sentence


def test_a_still_frame_above_the_round_trip_is_explained():
    assert "At 8 of those frames, a still frame is closer" in headline([-5.0] * 8, ceiling=18.0).sentence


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
    said = verdicts.bad_news_first(verdicts.on_predictions(average([score_frames(predicted, truth, info, "")])))
    assert verdicts_section(said).startswith("On the camera &lt;b&gt;&#42;wrist, the model is no better")


def test_blur_shows_in_the_sharpness():
    truth = np.zeros((2, 16, 16, 3), np.uint8)
    truth[1, :, np.arange(16) % 4 < 2] = 200
    assert score_frames(truth // 2 + 50, truth, TrainingInfo(), "")["sharpness"].item() == pytest.approx(0.5)


def test_state_and_reward_are_held_against_the_last_state_and_the_mean():
    info = TrainingInfo(states=Normalizer(1, 1, (0.0,), (2.0,)), rewards=Normalizer(1, 1, (5.0,), (1.0,)))
    true = {"states": np.array([[0.0], [2], [4]]), "rewards": np.array([[5.0], [8]])}
    scores = score_outcomes(np.array([[2.0, 6], [3, 8]]), true, info).to_dict("list")
    expected = {"state_error": [0, 0.25], "state_error_floor": [1, 4], "reward_error": [1, 0]}
    assert scores == expected | {"reward_error_floor": [0, 9]}


def steps_column(steps, decibels, sharpness, episodes=8):
    psnr = np.random.default_rng(0).normal(25, 4, episodes) + np.random.default_rng(steps).normal(0, 0.05, episodes)
    scores = {str(n): pd.DataFrame({"psnr": [each + decibels], "sharpness": sharpness}) for n, each in enumerate(psnr)}
    return Column("", None, steps, scores, [steps])


def test_the_fewest_steps_must_be_as_close_and_as_sharp():
    columns = [steps_column(1, -2, 1), steps_column(2, 1, 0.8), steps_column(4, -0.2, 0.98), steps_column(36, 0, 1)]
    assert "as good as 36 are 4: within 0.5 dB, and 5% of the sharpness, in 11% of" in on_steps(columns).sentence
    assert "No fewer steps" in on_steps([*columns[:2], columns[-1]]).sentence
    assert "4 episodes or more" in on_steps([steps_column(1, 0, 1, 3), steps_column(36, 0, 1, 3)]).sentence


@pytest.mark.parametrize(("loss", "clips", "news"), [(0.5, 8, "GOOD"), (0.5, 1, "UNSURE"), (1.5, 8, "BAD")])
def test_a_lower_loss_is_good_news_only_on_enough_clips(loss, clips, news):
    lines = [{"step": step, "eval_loss": value, "eval_clips": clips} for step, value in enumerate([1.0, loss])]
    (verdict,) = verdicts.on_run(History.parse("\n".join(map(json.dumps, lines)).encode()), "base model", {}, False)
    assert verdict.news == getattr(verdicts, news)
