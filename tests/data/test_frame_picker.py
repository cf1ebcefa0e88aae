import itertools
import random
from fractions import Fraction

import pytest

from cosmos25.data.frames.decoding import Timed
from cosmos25.data.frames.video import FramePicker, count_ticks


def pick_frames(frames, fps, start_seconds=0.0):
    """The frame nearest to each of `start_seconds + k / fps`, until the video ends."""
    picker = FramePicker(frames)
    for tick in itertools.count():
        if (picked := picker.nearest(start_seconds + tick / fps, fps)) is None:
            return
        yield picked.frame


def picked(times, duration, fps, start=0):
    return list(pick_frames((Timed(float(t), float(duration), n) for n, t in enumerate(times)), fps, float(start)))


@pytest.mark.parametrize(
    ("rate", "expected"),
    [(16, [0, 1, 2, 3, 4, 5]), (30, [0, 2, 4, 6, 7, 9]), (24, [0, 1, 3, 4, 6, 7]), (8, [0, 0, 1, 1, 2, 2])],
)
def test_worked_rates(rate, expected):
    assert picked([n / rate for n in range(30)], 1 / rate, 16)[:6] == expected


@pytest.mark.parametrize(
    ("frames", "rate", "ticks"), [(93, 16, 93), (92, 16, 92), (174, 30, 93), (6, 1, 96), (1, 25, 1)]
)
def test_length_is_the_time_on_show(frames, rate, ticks):
    assert count_ticks((frames - 1) / rate, 1 / rate, 16) == ticks


def test_rounded_timestamps_change_no_length():
    for frames, duration in itertools.product(range(1, 200), (0.062, 0.063)):
        assert count_ticks(round((frames - 1) / 16, 3), duration, 16) == frames


def test_every_tick_takes_the_nearest_frame():
    rng = random.Random(0)
    for _ in range(300):
        gaps = [Fraction(rng.choice([1, 8, 17, 33, 40, 125, 700]), 1000) for _ in range(rng.randint(1, 25))]
        times = [0, *itertools.accumulate(gaps[:-1])]
        fps, start = rng.choice([5, 10, 16, 24, 60]), times[-1] * Fraction(rng.randint(0, 3), 4)
        found = picked(times, gaps[-1], fps, start)
        for tick, frame in enumerate(found):
            distances = [abs(time - start - Fraction(tick, fps)) for time in times]
            assert frame == distances.index(min(distances))
        last_tick = start + Fraction(len(found) - 1, fps)
        assert times[-1] - Fraction(1, fps) < last_tick < times[-1] + gaps[-1]
        assert len(found) == count_ticks(float(times[-1] - start), float(gaps[-1]), fps)


def test_a_frame_that_steps_back_in_time_is_passed_over():
    assert picked([0, 0.1, 0.1, 0.05, 0.2], 0.1, 10) == [0, 1, 4]


def test_reads_no_further_than_it_must():
    counter = itertools.count()
    assert list(itertools.islice(pick_frames((Timed(n / 32, 1 / 32, n) for n in counter), 16), 3)) == [0, 2, 4]
    assert next(counter) == 5
