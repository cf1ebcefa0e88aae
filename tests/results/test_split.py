import datasets
import pytest

from cosmos25.evaluation.split import hold_out, without_trained_footage


def rows(videos, windows=1):
    sources = [f"clips/{video}.mp4" for video in videos for _ in range(windows)]
    return datasets.Dataset.from_dict({"source": sources, "latent_file": sources, "row": list(range(len(sources)))})


def test_three_percent_of_the_videos_are_held_out_with_all_their_windows():
    train, held = hold_out("data", rows(range(10_000), windows=3), None)
    assert not set(train["source"]) & set(held["source"])
    assert sorted([*train["row"], *held["row"]]) == list(range(30_000))
    assert 250 < len(set(held["source"])) < 350


def test_adding_or_reordering_clips_moves_none_across():
    before = set(hold_out("data", rows(range(500)), None)[1]["source"])
    after = set(hold_out("moved", rows(reversed(range(2000))), None)[1]["source"])
    assert after & set(rows(range(500))["source"]) == before


@pytest.mark.parametrize(
    ("videos", "fraction", "count"),
    [(1, None, 0), (1, 0.5, 0), (4, None, 0), (5, None, 1), (12, None, 2), (64, None, 4)],
)
def test_a_few_videos_are_held_out_wherever_the_data_allows(videos, fraction, count):
    train, held = hold_out("data", rows(range(videos), windows=40), fraction)
    assert (len(train), len(held or ())) == (40 * (videos - count), 40 * count)


def test_the_take_that_is_most_of_the_data_is_never_held_out_by_default():
    for long in range(5):
        _, held = hold_out("data", rows([*range(5), *[long] * 4]), None)
        assert len(held) == 1


def test_a_released_run_keeps_its_empty_split():
    assert hold_out("data", rows(range(33)), None, rule="episode")[1] is None


@pytest.mark.parametrize(("fraction", "sizes"), [(1e-9, [4, 1]), (1 - 1e-9, [1, 4])])
def test_a_typed_fraction_leaves_neither_side_empty(fraction, sizes):
    assert [len(side) for side in hold_out("data", rows(range(5)), fraction)] == sizes


def test_what_is_trained_on_is_taken_out_of_a_datasets_own_split():
    trained = rows(range(500))
    assert list(without_trained_footage("data", rows([498, 499, 500]), trained, [trained])["source"]) == [
        "clips/500.mp4"
    ]


def test_all_cameras_of_an_episode_fall_on_one_side_except_in_a_released_run():
    sources = [f"videos/{camera}/episode_{episode:06}.mp4" for episode in range(100) for camera in ("top", "wrist")]
    cameras = datasets.Dataset.from_dict({"source": sources, "latent_file": sources})

    def episodes_on_both_sides(**options):
        sides = hold_out("robot", cameras, 0.2, **options)
        return set.intersection(*({source.rpartition("/")[2] for source in side["source"]} for side in sides))

    assert not episodes_on_both_sides() and episodes_on_both_sides(rule="video")
