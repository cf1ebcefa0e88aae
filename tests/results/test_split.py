import logging

import datasets
import pytest

from cosmos25.evaluation.split import hold_out


def rows(videos, windows=1):
    sources = [f"clips/{video}.mp4" for video in videos for _ in range(windows)]
    return datasets.Dataset.from_dict({"source": sources, "row": list(range(len(sources)))})


def test_three_percent_of_the_videos_are_held_out_with_all_their_windows():
    train, held = hold_out("data", rows(range(10_000), windows=3), None, None)
    assert not set(train["source"]) & set(held["source"])
    assert sorted([*train["row"], *held["row"]]) == list(range(30_000))
    assert 250 < len(set(held["source"])) < 350


def test_adding_or_reordering_clips_moves_none_across():
    before = set(hold_out("data", rows(range(500)), None, None)[1]["source"])
    after = set(hold_out("moved", rows(reversed(range(2000))), None, None)[1]["source"])
    assert after & set(rows(range(500))["source"]) == before


@pytest.mark.parametrize(("videos", "fraction"), [(1, None), (1, 0.5), (8, None), (33, None)])
def test_a_small_dataset_is_all_trained_on_and_says_so(videos, fraction, caplog):
    caplog.set_level(logging.INFO, "cosmos25")
    train, held = hold_out("data", rows(range(videos), windows=40), None, fraction)
    assert (len(train), held) == (videos * 40, None)
    assert "too small to spare any" in caplog.text


@pytest.mark.parametrize(("fraction", "sizes"), [(1e-9, [4, 1]), (1 - 1e-9, [1, 4])])
def test_a_typed_fraction_leaves_neither_side_empty(fraction, sizes):
    assert [len(side) for side in hold_out("data", rows(range(5)), None, fraction)] == sizes


def test_the_sources_own_split_wins_and_a_leak_in_it_is_named(caplog):
    everything, own = rows(range(500)), rows([498, 499, 500])
    assert hold_out("data", everything, own, 0.5) == (everything, own)
    assert "2 held-out clips of data come from videos that it also trains on" in caplog.text


def test_all_cameras_of_an_episode_fall_on_one_side_except_in_a_released_run():
    sources = [f"videos/{camera}/episode_{episode:06}.mp4" for episode in range(100) for camera in ("top", "wrist")]
    cameras = datasets.Dataset.from_dict({"source": sources})

    def episodes_on_both_sides(**options):
        sides = hold_out("robot", cameras, None, 0.2, **options)
        return set.intersection(*({source.rpartition("/")[2] for source in side["source"]} for side in sides))

    assert not episodes_on_both_sides() and episodes_on_both_sides(by_episode=False)
