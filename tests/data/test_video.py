import os
import struct
import zlib

import numpy as np
import pytest
from data.media import PYAV, difference, encode, ffmpeg, gradient, numbered, numbers, reference, write_timed
from PIL import Image, ImageOps

from cosmos25.data.frames.video import ClipError, frame_times, probe, read_clip, read_last_frames
from cosmos25.data.samples import Segment

SMALL = {"height": 32, "width": 32}
X265 = ("-c:v", "libx265", "-x265-params", "log-level=none")
AV1 = ("-c:v", "libaom-av1", "-cpu-used", 8)


def tone_mapping():
    return (
        "zscale=t=linear:npl=203:agamma=0,format=gbrpf32le,zscale=p=bt709",
        f"tonemap=mobius:desat=0:peak={1000 / 203},zscale=t=bt709:agamma=0,format=gbrp",
    )


def nearest(rate, count, start=0):
    return [int(np.ceil((start + tick / 16) * rate - 0.5 - 1e-6)) for tick in range(count)]


@pytest.mark.parametrize("rate", [10, 16, 24, 30, 60])
def test_any_rate_keeps_its_speed(tmp_path, rate):
    path = encode(tmp_path / "a.mp4", numbered(2 * rate), rate=rate)
    assert numbers(read_clip(path, **SMALL, num_frames=29)) == nearest(rate, 29)


def test_variable_rate_does_not_drift(tmp_path):
    path = write_timed(tmp_path / "a.mkv", [5000 + t for t in (0, 10, 20, 70, 120, 130, 400, 440, 510, 600)])
    assert numbers(read_clip(path, **SMALL, num_frames=9)) == [0, 3, 4, 5, 5, 6, 6, 7, 8]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", ("-c:v", "libx264", "-bf", 3)),
        ("fragments.mp4", ("-c:v", "libx264", "-movflags", "frag_keyframe+empty_moov")),
        ("open_gop.mp4", X265),
        ("a.mkv", ("-c:v", "libx264")),
        ("a.webm", ("-c:v", "libvpx-vp9")),
        ("a.ts", ("-c:v", "libx264")),
        ("a.flv", ("-c:v", "libx264")),
        ("h264.avi", ("-c:v", "libx264", "-bf", 2)),
        ("mpeg4.avi", ("-c:v", "mpeg4", "-bf", 2, "-q:v", 2)),
        ("a.mpg", ("-c:v", "mpeg2video", "-bf", 2, "-q:v", 2)),
        ("a.wmv", ("-q:v", 2)),
        ("a.gif", ("-pix_fmt", "gray")),
    ],
)
def test_start_middle_and_end_of_each_container(tmp_path, name, codec):
    path = encode(tmp_path / name, numbered(100), "-pix_fmt", "yuv420p", "-g", 12, *codec, rate=25)
    assert probe(path).frames_at(25) == 100
    assert frame_times(path) == pytest.approx(np.arange(100) / 25, abs=1e-3)
    assert numbers(read_clip(path, **SMALL, num_frames=100, fps=25)) == list(range(100))
    for start in (0.125, 0.9375, 1.875, 3.4375):
        assert numbers(read_clip(path, **SMALL, num_frames=9, start_seconds=start)) == nearest(25, 9, start)
    assert numbers(read_last_frames(path, **SMALL, num_frames=5)) == [93, 94, 96, 97, 99]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_exactly_the_asked_length_is_enough(tmp_path, name):
    path = encode(tmp_path / name, numbered(93))
    assert numbers(read_clip(path, **SMALL, num_frames=93)) == list(range(93))
    assert numbers(read_last_frames(path, **SMALL, num_frames=93)) == list(range(93))
    for read in (read_clip, read_last_frames):
        with pytest.raises(ClipError, match="gives 93 of the 97 frames"):
            read(path, **SMALL, num_frames=97)


def test_a_cut_without_re_encoding_starts_where_players_start(tmp_path):
    ffmpeg("-ss", 1, "-i", encode(tmp_path / "whole.mp4", numbered(48)), "-c", "copy", tmp_path / "cut.mp4")
    assert probe(tmp_path / "cut.mp4").frames_at(16) == 32
    assert numbers(read_clip(tmp_path / "cut.mp4", **SMALL, num_frames=5)) == [16, 17, 18, 19, 20]
    assert numbers(read_clip(tmp_path / "cut.mp4", **SMALL, num_frames=1, start_seconds=0.5)) == [24]


def test_the_header_is_not_believed(tmp_path):
    path = encode(tmp_path / "a.mp4", numbered(200), "-c:v", "mjpeg", "-movflags", "faststart")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert 80 < probe(path).frames_at(16) < 110
    with pytest.raises(ClipError):
        read_clip(path, **SMALL, num_frames=121)


def test_a_segment_takes_no_frame_of_its_neighbours(tmp_path):
    path, segment = encode(tmp_path / "a.mp4", numbered(30), rate=5), Segment(2.0, 3.0)
    assert probe(path).frames_at(16, segment) == 16
    found = numbers(read_clip(path, **SMALL, num_frames=16, start_seconds=2, segment=segment))
    assert (found[0], found[-1]) == (10, 14)


@pytest.mark.parametrize(
    ("name", "pixel_format", "codec"),
    [
        ("h264.mp4", "yuv444p10le", ("-c:v", "libx264")),
        ("hevc.mp4", "yuv444p12le", X265),
        ("vp8.webm", "yuv420p", ("-c:v", "libvpx")),
        ("vp9.webm", "yuv420p12le", ("-c:v", "libvpx-vp9")),
        ("av1.mkv", "yuv420p10le", AV1),
        ("mpeg4.avi", "yuv420p", ("-c:v", "mpeg4", "-q:v", 2)),
        ("prores.mov", "yuv444p10le", ("-c:v", "prores_ks")),
        ("mjpeg.avi", "yuvj420p", ("-c:v", "mjpeg")),
        ("grey.mkv", "gray", ("-c:v", "ffv1")),
    ],
)
def test_codecs_depths_and_odd_sizes_equal_ffmpeg(tmp_path, name, pixel_format, codec):
    path = encode(tmp_path / name, gradient(2, 67, 101), "-pix_fmt", pixel_format, *codec)
    assert difference(read_clip(path, **SMALL, num_frames=1), reference(path, 32, 32)) < 1


@pytest.mark.parametrize("colour_range", ["tv", "pc"])
@pytest.mark.parametrize(("matrix", "tag"), [("bt601", "smpte170m"), ("bt709", "bt709"), ("bt2020", "bt2020nc")])
def test_range_and_matrix_give_back_the_original_colours(tmp_path, matrix, tag, colour_range):
    convert = ("-vf", f"scale=out_color_matrix={matrix}:out_range={colour_range}", "-pix_fmt", "yuv444p")
    tags = ("-colorspace", tag, "-color_range", colour_range, "-c:v", "libvpx-vp9", "-lossless", 1)
    path = encode(tmp_path / "a.webm", gradient(), *convert, *tags)
    assert difference(read_clip(path, height=48, width=64, num_frames=1), gradient()) < 1


@pytest.mark.parametrize("mirror", [(), ("-display_hflip",)])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_and_mirroring_equal_ffmpeg(tmp_path, degrees, mirror):
    path = tmp_path / "phone.mp4"
    ffmpeg("-display_rotation", degrees, *mirror, "-i", encode(tmp_path / "a.mp4", gradient()), "-c", "copy", path)
    assert probe(path)[:2] == ((64, 48) if degrees % 180 else (48, 64))
    assert difference(read_clip(path, height=32, width=16, num_frames=1), reference(path, 32, 16)) < 2


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_anamorphic_pixels_are_made_square(tmp_path, name):
    path = encode(tmp_path / name, gradient(1, 48, 96), "-vf", "scale=48:48,setsar=2", "-pix_fmt", "yuv444p")
    assert difference(read_clip(path, height=48, width=48, num_frames=1), gradient(1, 48, 96)[:, :, 24:72]) < 2


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_hdr_is_tone_mapped(tmp_path, transfer):
    to_hdr = f"zscale=tin=bt709:pin=bt709:t={transfer}:p=bt2020:m=bt2020nc:r=tv:npl=203:agamma=0,format=yuv444p10le"
    tags = ("-color_trc", transfer, "-color_primaries", "bt2020", "-colorspace", "bt2020nc")
    picture = np.concatenate([gradient(1, 24), gradient(1, 24) // 2], axis=1)
    path = encode(tmp_path / "a.mkv", picture, "-vf", f"format=gbrp,{to_hdr}", *tags, "-c:v", "ffv1")
    clip = read_clip(path, height=48, width=64, num_frames=1)
    assert difference(clip, reference(path, 48, 64, *tone_mapping())) < 2
    # Below the knee, the picture that the HDR file was made from comes back. Without tone mapping it is far off.
    ours, unmapped = (difference(found[:, 24:], picture[:, 24:]) for found in (clip, reference(path, 48, 64)))
    assert ours < 3 < unmapped / 2


def assert_hdr_is_read_or_refused(path, expected):
    if PYAV < 17:
        with pytest.raises(ClipError, match="HDR only frame by frame.*PyAV 17 or newer"):
            read_clip(path, **SMALL, num_frames=len(expected))
    else:
        assert np.array_equal(read_clip(path, **SMALL, num_frames=len(expected)), expected)


@pytest.mark.parametrize("curves", [("bt709", "smpte2084"), ("arib-std-b67", "bt709")])
def test_hdr_for_a_part_of_a_video(tmp_path, curves):
    codec = ("-c:v", "libx264", "-pix_fmt", "yuv420p")
    parts = [encode(tmp_path / f"{c}.ts", gradient(16), "-vf", f"setparams=color_trc={c}", *codec) for c in curves]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert_hdr_is_read_or_refused(path, np.concatenate([read_clip(part, **SMALL, num_frames=16) for part in parts]))


def test_prores_that_is_hdr_only_by_its_frames(tmp_path):
    plain = encode(tmp_path / "plain.mov", gradient(2), "-c:v", "prores_ks")
    tag = ("-c", "copy", "-bsf:v", "prores_metadata=color_trc=smpte2084")
    ffmpeg("-i", plain, *tag, tmp_path / "frames.mov")
    ffmpeg("-i", plain, *tag, "-color_trc", "smpte2084", tmp_path / "both.mkv")
    expected = read_clip(tmp_path / "both.mkv", **SMALL, num_frames=2)
    assert difference(expected, read_clip(plain, **SMALL, num_frames=2)) > 10
    assert_hdr_is_read_or_refused(tmp_path / "frames.mov", expected)


def test_hlg_that_poses_as_sdr_is_tone_mapped(tmp_path):
    """Broadcasts name the true curve in a message of its own. The frames are large enough to be decoded in threads."""
    clips = []
    for name, tags in {"posing": "transfer=14:atc-sei=18", "open": "transfer=18"}.items():
        codec = ("-c:v", "libx265", "-x265-params", f"log-level=none:{tags}", "-pix_fmt", "yuv420p10le")
        clips.append(read_clip(encode(tmp_path / f"{name}.mp4", gradient(5, 240, 320), *codec), **SMALL, num_frames=5))
    assert difference(*clips) < 1 and difference(clips[0], gradient(5, 32, 43)[:, :, 5:37]) > 10


def test_the_matrix_may_change_within_a_video(tmp_path):
    path = tmp_path / "joined.ts"
    for matrix, tag in {"bt709": "bt709", "bt601": "bt470bg"}.items():
        convert = ("-vf", f"scale=out_color_matrix={matrix}", "-colorspace", tag, "-pix_fmt", "yuv444p")
        part = encode(tmp_path / f"{tag}.ts", gradient(16), *convert, "-c:v", "libx264", "-qp", 0)
        with path.open("ab") as file:
            file.write(part.read_bytes())
    assert difference(read_clip(path, height=48, width=64, num_frames=32), gradient(32)) < 1


def test_untagged_grey_is_in_full_range(tmp_path):
    path = encode(tmp_path / "a.nut", np.full((1, 48, 64, 3), 30, np.uint8), "-c:v", "rawvideo", "-pix_fmt", "gray")
    assert (read_clip(path, **SMALL, num_frames=1) == 30).all()


def test_shrinking_is_antialiased(tmp_path):
    stripes = np.zeros((1, 330, 330, 3), np.uint8)
    stripes[:, :, ::2] = 255
    Image.fromarray(stripes[0]).save(tmp_path / "a.png")
    for path in (encode(tmp_path / "a.mkv", stripes, "-c:v", "ffv1"), tmp_path / "a.png"):
        assert np.abs(read_clip(path, **SMALL, num_frames=1)[:, :, 2:-2] - 127.5).max() < 3


@pytest.mark.parametrize(
    "name",
    [
        *("formats/av1_video.mkv", "formats/bt601_full_range.mp4", "formats/bt601_limited_range.mp4"),
        *("formats/nasa_13013_hdr.mp4", "formats/nasa_13013_rotated.mp4", "formats/test_non_zero_start.mp4"),
        *("formats/testsrc2_444_10bit_hevc.mp4", "real/telescope.mp4", "real/freeway.mp4"),
    ],
)
def test_public_samples_equal_ffmpeg(shared_clips, name):
    path, is_hdr = shared_clips / name, "hdr" in name
    clip = read_clip(path, height=96, width=128, num_frames=3, fps=1 / probe(path).last_duration)
    # H.264 and HEVC site chroma to the left, which ffmpeg's scaler heeds only when told, and PyAV from version 17.
    chroma = "left" if name.endswith(".mp4") and PYAV >= 17 else "unknown"
    expected = reference(path, 96, 128, *(tone_mapping() if is_hdr else ()), frames=3, chroma=chroma)
    assert difference(clip, expected) < 1


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "bmp", "tiff", "avif"])
def test_a_still_is_a_one_frame_clip(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(gradient()[0]).save(path, quality=95) if suffix != "tiff" else Image.fromarray(gradient()[0]).save(
        path
    )
    expected = np.asarray(ImageOps.fit(Image.fromarray(gradient()[0]), (24, 24)))
    for read in (read_clip, read_last_frames):
        assert difference(read(path, height=24, width=24, num_frames=1)[0], expected) < 2
        with pytest.raises(ClipError, match="still image"):
            read(path, **SMALL, num_frames=5)


def test_stills_honour_orientation_depth_and_transparency(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn a quarter clockwise to show.
    Image.fromarray(gradient()[0]).save(tmp_path / "a.jpg", exif=exif, quality=95)
    assert (
        difference(read_clip(tmp_path / "a.jpg", height=64, width=48, num_frames=1)[0], np.rot90(gradient()[0], -1)) < 2
    )
    Image.fromarray(np.full((32, 32), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert (read_clip(tmp_path / "deep.png", **SMALL, num_frames=1) == 100).all()
    Image.new("RGBA", (32, 32), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    assert (read_clip(tmp_path / "clear.png", **SMALL, num_frames=1) == 255).all()


def test_an_animation_is_not_taken_for_a_still(tmp_path):
    first, second = map(Image.fromarray, numbered(2))
    first.save(tmp_path / "a.webp", save_all=True, append_images=[second])
    with pytest.raises(ClipError, match="animated WEBP"):
        probe(tmp_path / "a.webp")


def png_header(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)) + chunk(b"IDAT")
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"not a video" * 99, "not a video"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x89PNG\r\n\x1a\nrubbish", "damaged"),
        (png_header(64, 64), "damaged"),
        (png_header(20_000, 16), "past the limit"),
        (png_header(60_000, 60_000), "past the limit"),
        (b"YUV4MPEG2 W20000 H16 F16:1 C420\nFRAME\n", "past the limit"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(ClipError, match=cause):
        read_clip(tmp_path / "a.mp4", **SMALL, num_frames=1)


def test_what_is_no_video_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    ffmpeg("-f", "lavfi", "-i", "sine=d=0.1", tmp_path / "sound.mp4")
    for name, cause in {"pipe.mp4": "not a regular file", "gone.mp4": "missing", "sound.mp4": "no video"}.items():
        with pytest.raises(ClipError, match=cause):
            probe(tmp_path / name)


@pytest.mark.parametrize("side", [64, 320])  # The larger is decoded in threads.
def test_damage_in_the_middle_is_not_concealed(tmp_path, side):
    noise = np.random.default_rng(0).integers(0, 255, (17, side, side, 3), np.uint8)
    path = encode(tmp_path / "a.mp4", noise, "-pix_fmt", "yuv420p", "-preset", "ultrafast")
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 600] = bytes(600)
    path.write_bytes(data)
    with pytest.raises(ClipError, match="damaged"):
        read_clip(path, **SMALL, num_frames=17)


@pytest.mark.parametrize(
    ("name", "playlist"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile real.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_is_not_followed(tmp_path, name, playlist):
    encode(tmp_path / "real.ts", numbered(16))
    (tmp_path / name).write_text(playlist)
    with pytest.raises(ClipError, match="not a video"):
        read_clip(tmp_path / name, **SMALL, num_frames=1)


def test_a_name_is_only_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode(tmp_path / "a.mp4", numbered(1))
    path = encode(tmp_path / "b.mp4", numbered(1, first=7)).rename("concat:a.mp4")
    assert numbers(read_clip(path, **SMALL, num_frames=1)) == [7]


def test_decoding_takes_ffmpegs_log_out_of_python(tmp_path):
    """Older torchvision puts it there, where a decoder's thread can wait for ever on the interpreter's lock."""
    import av

    from cosmos25.storage.video_writer import write_mp4

    write_mp4(tmp_path / "a.mp4", np.zeros((1, 16, 16, 3), np.uint8))
    av.logging.set_level(av.logging.ERROR)
    read_clip(tmp_path / "a.mp4", height=16, width=16, num_frames=1)
    assert av.logging.get_level() is None
