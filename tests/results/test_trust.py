"""The verdict on ranking, for made-up models whose faults are known."""

import numpy as np
import pytest

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.evaluation.controls import Recorded, Trial, make_plans
from cosmos25.evaluation.intervals import are_significant, chance_of_difference, mean_of, share_of
from cosmos25.evaluation.trust import Trust, judge, obstacle_to_trials
from cosmos25.model.actions import Normalizer

FRAMES = 40
RAMP = np.linspace(0, 1, FRAMES)
MODELS = {  # the skill that each of own, idle and borrowed actions seem to have
    "true": lambda skill: (skill, 0, 0),
    "invents success": lambda skill: (0.7 + 0.3 * skill, 0.6, 0.7),
    "pays for nothing": lambda skill: (skill, 0.9, 0),
    "ignores actions": lambda skill: (skill, skill, skill),
    "keeps the start": lambda skill: (0, 0, 0),
}


def trials_of(model, count=40, skills=(0, 1), seed=0):
    """A start has a reward of its own, to which skill adds over time."""
    rng = np.random.default_rng(seed)
    trials = []
    for start, skill in zip(rng.uniform(0, 2, count), rng.uniform(*skills, count), strict=True):
        predicted = start + np.outer(MODELS[model](skill) + rng.normal(0, 0.05, 3), RAMP)
        trials.append(Trial(start + skill * RAMP, predicted))
    return trials


def trust_in(trials, measure="return"):
    return judge({measure: trials}, frame_skip=2)


@pytest.mark.parametrize("model", MODELS)
def test_only_a_true_model_gets_a_yes(model):
    answers = {trust_in(trials_of(model, seed=seed)).can_rank() for seed in range(10)}
    assert answers == {model == "true"}


def test_a_no_says_what_to_record():
    assert "Record episodes in which the robot does nothing." in trust_in(trials_of("pays for nothing")).verdict()[1]


@pytest.mark.parametrize("count", [8, 12, 20, 60])
def test_a_model_that_guesses_never_gets_a_yes(count):
    rng = np.random.default_rng(count)
    for _ in range(30):
        trials = [Trial(rng.random() * RAMP, np.outer(rng.random(3), RAMP)) for _ in range(count)]
        assert not trust_in(trials).can_rank()


def test_without_failures_the_data_cannot_tell_unless_the_model_invents_success():
    trust = trust_in(trials_of("true", skills=(0.8, 1)))
    assert trust.can_rank() is None and "failures" in trust.verdict().sentence
    assert trust_in(trials_of("ignores actions", skills=(0.8, 1))).can_rank() is False


@pytest.mark.parametrize(
    ("share", "invents", "answer"),
    [(0.5, False, True), (0.5, True, False), (1, False, None), (1, True, False), (0, False, None)],
)
def test_success_alone_is_judged_too(share, invents, answer):
    at_the_end = RAMP == 1
    outcomes = np.arange(30) < 30 * share
    trials = [Trial(each & at_the_end, np.outer([each or invents, invents, invents], at_the_end)) for each in outcomes]
    assert trust_in(trials, "success").can_rank() is answer


def test_the_verdict_says_how_far_it_holds_and_survives_its_file(tmp_path):
    trials = trials_of("true")
    assert [trust_in(trials).can_rank(steps) for steps in (10, 80, 81)] == [True, True, None]
    assert "81 steps" in trust_in(trials).verdict(81).sentence
    for trial in trials:
        trial.predicted[:, FRAMES // 2 :] = 3
    trust = trust_in(trials)
    assert (trust.reach, trust.can_rank(40), trust.can_rank()) == (40, True, False)
    assert "up to 40 steps" in trust.verdict().sentence
    trust.write(tmp_path, 3)
    assert Trust.of_step(tmp_path, 3, TrainingInfo(actions=Normalizer.from_scale([1]))) == trust


def test_success_that_is_invented_shows_although_the_record_has_next_to_none():
    successes = [Trial((RAMP == 1) & (number < 2), np.ones((3, FRAMES), bool)) for number in range(40)]
    assert judge({"return": trials_of("true"), "success": successes}, frame_skip=1).can_rank() is False


@pytest.mark.parametrize(("pays_for_motion", "answer"), [(False, True), (True, False)])
def test_idle_episodes_do_not_excuse_a_model_that_pays_for_any_motion(pays_for_motion, answer):
    rng = np.random.default_rng(0)
    skills = np.r_[np.zeros(14), rng.uniform(0.5, 1, 26)]
    episodes = [
        Recorded(None, None, None, skill * rng.normal(size=(FRAMES, 2)), skill * RAMP, None) for skill in skills
    ]
    info = TrainingInfo(actions=Normalizer(2, 1, (0, 0), (1, 1), type="changes"))
    trials = []
    for skill, plans in zip(skills, make_plans(episodes, info).numpy(), strict=True):
        paid = 0.9 * plans.any(axis=(1, 2)) if pays_for_motion else [skill, 0, 0]
        trials.append(Trial(skill * RAMP, np.outer(paid + rng.normal(0, 0.01, 3), RAMP)))
    assert trust_in(trials).can_rank() is answer


def test_a_cost_for_each_step_until_success_leaves_the_verdict_to_success():
    trials = {"return": [], "success": []}
    for number in range(40):
        length = 15 + number // 2 if number % 2 else 60
        success = (np.arange(length) == length - 1) & bool(number % 2)
        trials["return"].append(Trial(-np.ones(length), -np.ones((3, length))))
        trials["success"].append(Trial(success, np.outer([True, False, False], success)))
    assert judge(trials, frame_skip=1).can_rank() is True


def test_neither_a_longer_horizon_nor_one_long_episode_speaks_for_another_length():
    trials = trials_of("true")
    rewards = np.r_[RAMP, np.ones(200)]
    assert trust_in([*trials, Trial(rewards, np.outer([1, 0, 0], rewards))]).reach == 2 * FRAMES
    for trial in trials:
        trial.predicted[:, : FRAMES // 4] = trial.recorded[0]
    assert [trust_in(trials).can_rank(steps) for steps in (20, 80)] == [False, True]


def test_a_gripper_is_known_by_its_name_too():
    info = TrainingInfo(actions=Normalizer(2, 1, (0, 0), (1, 1), names=("x", "gripper.pos"), type="changes"))
    episode = Recorded(None, None, None, np.float32([[1, 1], [2, 0.98], [3, 0]]), None, None)
    assert make_plans([episode], info)[0, 1, 0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("wins", "losses", "ties", "chance"), [(4, 0, 16, 2 / 16), (5, 0, 0, 2 / 32), (7, 1, 3, 18 / 256)]
)
def test_successes_are_compared_by_the_exact_sign_test(wins, losses, ties, chance):
    assert chance_of_difference(np.repeat([1.0, -1, 0], [wins, losses, ties])) == pytest.approx(chance)


def test_few_episodes_decide_nothing():
    info = TrainingInfo(rewards=Normalizer.from_scale([1]))
    assert obstacle_to_trials(info, 7).can_rank() is None and obstacle_to_trials(info, 8) is None


@pytest.mark.parametrize(
    ("kind", "state", "idle"),
    [("targets", [7, 8], [7, 1]), ("targets", None, [2, 1]), ("changes", None, [0, 1]), (None, [7, 8], [0, 1])],
)
def test_doing_nothing_suits_the_kind_of_action_and_leaves_a_gripper_alone(kind, state, idle):
    info = TrainingInfo(actions=Normalizer(2, 1, (0, 0), (1, 1), type=kind))
    actions = np.float32([[2, 1], [3, 0], [4, 1]])
    state = state and np.float32(state)
    good = Recorded(None, state, None, actions, np.float32([0, 1, 2]), None)
    bad = Recorded(None, state, None, actions[1:], np.float32([0, 0]), None)
    own, nothing, borrowed = make_plans([good, bad], info)[0].tolist()
    assert (own, nothing, borrowed) == (actions.tolist(), [idle] * 3, [[3, 0], [4, 1], [4, 1]])


def test_intervals_and_tests_give_textbook_values():
    """Student's sleep data, and Newcombe's (1998) 81 of 263."""
    gaps = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])
    assert mean_of(gaps) == pytest.approx((1.58, 0.7001, 2.4599), abs=1e-4)
    assert chance_of_difference(gaps) == pytest.approx(0.002833, abs=1e-6)
    assert share_of(np.arange(263) < 81)[1:] == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert are_significant([0.01, 0.04, 0.03, 0.005]).tolist() == [True, False, False, True]
