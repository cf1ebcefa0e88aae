"""Reading many clips of one file, and the kinds of video that need more than decoding."""

from contextlib import closing

import av
import numpy as np
import pytest
from data.media import difference, encode, ffmpeg, gradient, numbered, numbers
from PIL import Image

from cosmos25.data.frames import decoding
from cosmos25.data.frames.video import ClipError, ClipReader, frame_times, probe, read_clip
from cosmos25.data.samples import ImageSequence, Segment

SMALL = {"height": 32, "width": 32}


def ticks_from(first, count=9):
    return [(first + tick) / 16 for tick in range(count)]


@pytest.mark.parametrize(("stride", "keyframes", "most"), [(9, 999, 400), (2, 999, 400), (60, 999, 420), (90, 8, 90)])
def test_a_file_is_decoded_once_for_all_its_windows(tmp_path, monkeypatch, stride, keyframes, most):
    path = encode(tmp_path / "a.mp4", numbered(400), "-pix_fmt", "yuv420p", "-g", keyframes, "-sc_threshold", 0)
    checked = []
    monkeypatch.setattr(decoding, "check_frame_size", lambda *size: checked.append(size))  # once for each frame
    with closing(ClipReader(path, 32, 32)) as reader:
        for first in range(0, 390, stride):
            assert numbers(reader.read(ticks_from(first), 16)) == list(range(first, first + 9))
    assert 45 <= len(checked) <= most + 1


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.avi"])
def test_any_order_of_windows_gives_what_each_gives_alone(tmp_path, name):
    path = encode(tmp_path / name, numbered(300), "-c:v", "libx264", "-pix_fmt", "yuv420p", "-g", 40, rate=30)
    random = np.random.default_rng(0)
    with closing(ClipReader(path, 32, 32)) as reader:
        for first in [*random.integers(0, 150, 12).tolist(), 0, 3, 0]:
            segment = Segment(first / 16, 10)
            alone = read_clip(path, **SMALL, num_frames=9, start_seconds=first / 16, segment=segment)
            assert np.array_equal(reader.read(ticks_from(first), 16, segment), alone)


def test_damage_costs_only_the_windows_that_touch_it(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (45, 64, 64, 3), np.uint8)
    path = encode(tmp_path / "a.mp4", noise, "-pix_fmt", "yuv420p", "-preset", "ultrafast", "-g", 9)
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 600] = bytes(600)
    path.write_bytes(data)
    with closing(ClipReader(path, 64, 64)) as reader:
        reader.read(ticks_from(9), 16)
        assert np.array_equal(
            reader.read(ticks_from(36), 16), read_clip(path, height=64, width=64, num_frames=9, start_seconds=36 / 16)
        )
        with pytest.raises(ClipError, match="damaged"):
            reader.read(ticks_from(18), 16)


def test_recordings_joined_end_to_end_lose_no_frame(tmp_path):
    parts = [encode(tmp_path / f"{n}.ts", numbered(48, n), "-c:v", "libx264", "-pix_fmt", "yuv420p") for n in (0, 48)]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert frame_times(path) == pytest.approx(np.arange(96) / 16)
    for first in (0, 44, 80):
        assert numbers(read_clip(path, **SMALL, num_frames=9, start_seconds=first / 16)) == list(
            range(first, first + 9)
        )


def test_interlaced_video_equals_ffmpegs_deinterlacing(tmp_path):
    fields = np.zeros((48, 64, 64, 3), np.uint8)
    for number, field in enumerate(fields):
        field[:, number : number + 12] = (250, 120, 30)
    weave = ("-vf", "tinterlace=interleave_top,setfield=tff", "-flags", "+ilme+ildct", "-g", 8, "-sc_threshold", 0)
    path = encode(tmp_path / "a.mp4", fields, *weave, "-crf", 5, "-pix_fmt", "yuv420p", rate=32)
    expected, combed = (
        np.frombuffer(ffmpeg("-i", path, "-vf", graph, "-f", "rawvideo", "-"), np.uint8).reshape(24, 64, 64, 3)
        for graph in ("bwdif=send_frame,format=rgb24", "format=rgb24")
    )
    clip = read_clip(path, height=64, width=64, num_frames=24)
    assert difference(clip, expected) < 0.3 < difference(clip, combed) / 3
    assert np.array_equal(read_clip(path, height=64, width=64, num_frames=5, start_seconds=0.5), clip[8:13])
    assert probe(path).is_filtered


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("vp9.webm", ("-c:v", "libvpx-vp9", "-pix_fmt", "yuva420p")),
        ("vp8.webm", ("-c:v", "libvpx", "-pix_fmt", "yuva420p", "-auto-alt-ref", 0)),
        ("animation.mov", ("-c:v", "qtrle")),
        ("prores.mov", ("-c:v", "prores_ks", "-pix_fmt", "yuva444p10le")),
    ],
)
def test_transparent_video_is_laid_on_white(tmp_path, name, codec):
    picture = np.zeros((64, 64, 4), np.uint8)
    picture[:32], picture[32:48, :, 3] = (200, 0, 0, 255), 128
    Image.fromarray(picture).save(tmp_path / "a.png")
    ffmpeg("-loop", 1, "-framerate", 16, "-i", tmp_path / "a.png", "-frames:v", 12, *codec, tmp_path / name)
    expected = read_clip(tmp_path / "a.png", **SMALL, num_frames=1)
    assert expected[0, [4, 20, 30], 0].tolist() == [[200, 0, 0], [127] * 3, [255] * 3]
    for start in (0, 0.25):
        assert difference(read_clip(tmp_path / name, **SMALL, num_frames=5, start_seconds=start), expected) < 3


@pytest.mark.parametrize("width", [34, 854])
def test_transparent_video_keeps_its_colours_at_any_width(tmp_path, width):
    """At these widths, the fast path to RGBA corrupts the heap or the picture in a PyAV below 18.1.1."""
    Image.new("RGBA", (width, 32), (200, 40, 0, 128)).save(tmp_path / "a.png")
    convert = ("-vf", "scale=out_color_matrix=bt709", "-colorspace", "bt709", "-pix_fmt", "yuva420p", "-c:v", "ffv1")
    ffmpeg("-loop", 1, "-framerate", 16, "-i", tmp_path / "a.png", "-frames:v", 9, *convert, tmp_path / "a.mkv")
    assert difference(read_clip(tmp_path / "a.mkv", height=32, width=width, num_frames=9), [227, 147, 127]) < 1


@pytest.mark.parametrize("size", [SMALL, {"height": 48, "width": 64}], ids=["scaled", "own size"])
@pytest.mark.parametrize(
    ("matrix", "number", "transfer"), [("ycgco", 8, "bt709"), ("2020_cl", 10, "2020_10"), ("ictcp", 14, "smpte2084")]
)
def test_rare_matrices_give_the_colours_of_a_common_one(tmp_path, matrix, number, transfer, size):
    def through(matrix, number):
        convert = f"zscale=tin={transfer}:pin=2020:t={transfer}:p=2020:m={matrix}:r=tv:agamma=0,format=yuv444p10le"
        picture = gradient() // 2 + 20
        path = encode(tmp_path / f"{number}.mkv", picture, "-vf", f"format=gbrp,{convert}", "-c:v", "ffv1")
        with av.open(path) as container:
            assert next(container.decode(video=0)).colorspace == number
        return read_clip(path, **size, num_frames=1)

    expected = through("2020_ncl", 9)
    if number == 10:  # For this matrix zscale takes its input to light by a display's curve, and back by a camera's.
        light = (expected / 255) ** 2.4
        expected = 255 * np.where(light < 0.018, 4.5 * light, 1.099 * light**0.45 - 0.099)
    assert difference(through(matrix, number), expected) < 1.5


def test_a_sequence_of_images_is_a_video(tmp_path):
    files = tuple(tmp_path / f"{number}.png" for number in range(20))
    for file, pixels in zip(files, numbered(20), strict=True):
        Image.fromarray(pixels).save(file)
    assert probe(ImageSequence(files, 32)).frames_at(16) == 10
    assert numbers(read_clip(ImageSequence(files, 32), **SMALL, num_frames=5, start_seconds=0.25)) == [
        8,
        10,
        12,
        14,
        16,
    ]
    assert numbers(read_clip(ImageSequence(files), **SMALL, num_frames=20, fps=5)) == list(range(20))
    files[3].write_bytes(b"")
    with pytest.raises(ClipError, match="frame 3.png: the file is empty"):
        read_clip(ImageSequence(files), **SMALL, num_frames=5)


def test_resizing_crops_nothing(tmp_path):
    path = encode(tmp_path / "a.mkv", gradient(1, 48, 96), "-c:v", "ffv1")
    assert difference(read_clip(path, **SMALL, num_frames=1, resize=True), gradient(1, 32, 32)) < 2
