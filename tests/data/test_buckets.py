from pathlib import Path

import pytest

from cosmos25 import InputError
from cosmos25.data.clip import Bucket
from cosmos25.data.frames.video import VideoInfo
from cosmos25.data.samples import ClipError, Sample, View
from cosmos25.data.windows import Cutter
from cosmos25.model.clip_shape import check_clip_shape

BUCKETS = [Bucket.parse(text) for text in ["93x480x832", "49x480x832", "49x832x480", "17x480x480", "17x960x960"]]


def cut(height, width, frames, buckets, **windows):
    """The clips of a video of this size, which need not exist."""
    sample = Sample("a.mp4", (View(Path("a.mp4")),))
    info = VideoInfo(height, width, (frames - 1) / 16, 1 / 16, is_still=frames == 1)
    return Cutter({sample.media: info}, buckets, 16, **windows).clips_of(sample, sample.cameras)


def bucket_of(height, width, frames):
    return str(cut(height, width, frames, BUCKETS)[0].bucket)


def window_starts(frames, **windows):
    return [clip.start_seconds * 16 for clip in cut(32, 32, frames, [Bucket(9, 32, 32)], **windows)]


def test_nearest_aspect_then_longest_length_then_no_enlarging():
    assert bucket_of(1080, 1920, 93) == "93x480x832"
    assert bucket_of(1080, 1920, 92) == "49x480x832"
    assert bucket_of(1920, 1080, 500) == "49x832x480"
    assert bucket_of(1000, 1100, 500) == "17x960x960"
    assert bucket_of(900, 900, 500) == bucket_of(64, 64, 17) == "17x480x480"
    assert bucket_of(1920, 1080, 1) == "1x832x480"
    with pytest.raises(ClipError, match="48.* 49"):
        bucket_of(1080, 1920, 48)


def test_windows():
    assert window_starts(27) == [0, 9, 18]
    assert window_starts(26) == [0, 9]
    assert window_starts(26, window_stride=4, max_windows=3) == [0, 4, 8]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((720, 1280, 50), "num_frames 50 .* 49 and 53"),
        ((1080, 1920, 93), "height 1080 .* 1072 and 1088"),
        ((32, 0, -3), "width 0 .* is 16; num_frames -3 .* is 1"),
    ],
)
def test_a_bad_shape_names_the_nearest_valid_values(shape, message):
    with pytest.raises(InputError, match=message):
        check_clip_shape(*shape)
