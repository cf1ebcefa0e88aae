"""Choose among an episode's cameras, and make a sample of each or one of all."""

from collections.abc import Sequence

from cosmos25.data.samples import DatasetOptions, Sample, Skip
from cosmos25.data.sources.reader import SampleOrSkip
from cosmos25.storage.file_warnings import warn
from cosmos25.storage.text_files import FormatError


def choose_cameras(options: DatasetOptions, cameras: Sequence[str], usual: Sequence[str], default: str) -> list[str]:
    """`usual` are those that `all` stands for: a depth map is taken only by name."""
    if options.camera:
        asked = options.camera
    elif options.video_column:
        asked = [options.video_column]
    elif options.tile_cameras:
        asked = ["all"]
    else:
        if len(cameras) > 1:
            warn(f"Using the camera {default}; --camera chooses among {', '.join(cameras)} or all")
        return [default]
    chosen: list[str] = []
    for name in asked:
        matches = cameras_named(name, cameras)
        if len(matches) != 1 and name != "all":
            raise FormatError(f"--camera {name} names no single camera: choose among {', '.join(cameras)}")
        chosen += matches or usual
    if options.tile_cameras and len(set(chosen)) == 1:
        warn(f"--tile_cameras has only the camera {chosen[0]}, which fills the frame")
    return list(dict.fromkeys(chosen))


def cameras_named(name: str, cameras: Sequence[str]) -> list[str]:
    if name in cameras:
        return [name]
    return [camera for camera in cameras if camera.endswith(f".{name}")]


def join_cameras(entries: Sequence[SampleOrSkip], options: DatasetOptions) -> Sequence[SampleOrSkip]:
    """From an entry for each camera of an episode."""
    if not options.tile_cameras:
        return entries
    samples = [entry for entry in entries if isinstance(entry, Sample)]
    if len(samples) < len(entries):  # Without one of its cameras, the whole frame is lost.
        return [entry for entry in entries if isinstance(entry, Skip)]
    samples[0].cameras = tuple(sample.cameras[0] for sample in samples)
    return samples[:1]
