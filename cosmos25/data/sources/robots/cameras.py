"""Choose among an episode's cameras."""

from collections.abc import Sequence

from cosmos25.data.samples import DatasetOptions, Listing
from cosmos25.storage.text_files import FormatError


def choose_cameras(
    cameras: Sequence[str], usual: Sequence[str], default: str, options: DatasetOptions, listing: Listing
) -> list[str]:
    """`usual` are those that `all` stands for: a depth map is taken only by name."""
    asked = options.camera or ([options.video_column] if options.video_column else [])
    if not asked:
        if len(cameras) > 1:
            listing.notes.append(f"Using the camera {default}; --camera chooses among {', '.join(cameras)} or all")
        return [default]
    chosen: list[str] = []
    for name in asked:
        matches = [name] if name in cameras else [camera for camera in cameras if camera.endswith(f".{name}")]
        if len(matches) != 1 and name != "all":
            raise FormatError(f"--camera {name} names no single camera: choose among {', '.join(cameras)}")
        chosen += matches or usual
    return list(dict.fromkeys(chosen))
