"""Choose among an episode's cameras, and make a sample of each or one of all."""

from collections.abc import Sequence

from cosmos25.data.samples import Skip
from cosmos25.data.sources.rows import Reader, Row
from cosmos25.storage.text_files import FormatError


def choose_cameras(reader: Reader, cameras: Sequence[str], usual: Sequence[str], default: str) -> list[str]:
    """`usual` are those that `all` stands for: a depth map is taken only by name."""
    options = reader.options
    asked = options.camera or ([options.video_column] if options.video_column else [])
    if not asked and not options.tile_cameras:
        if len(cameras) > 1:
            reader.notes.append(f"Using the camera {default}; --camera chooses among {', '.join(cameras)} or all")
        return [default]
    chosen: list[str] = []
    for name in asked or ["all"]:
        matches = cameras_named(name, cameras)
        if len(matches) != 1 and name != "all":
            raise FormatError(f"--camera {name} names no single camera: choose among {', '.join(cameras)}")
        chosen += matches or usual
    if options.tile_cameras and len(set(chosen)) == 1:
        reader.notes.append(f"--tile_cameras has only the camera {chosen[0]}, which fills the frame")
    return list(dict.fromkeys(chosen))


def cameras_named(name: str, cameras: Sequence[str]) -> list[str]:
    return [name] if name in cameras else [camera for camera in cameras if camera.endswith(f".{name}")]


def add_episode(reader: Reader, cameras: Sequence[Row | Skip]) -> None:
    rows = [camera for camera in cameras if isinstance(camera, Row)]
    reader.skipped += [camera for camera in cameras if isinstance(camera, Skip)]
    if not reader.options.tile_cameras or len(cameras) == 1:
        reader.rows += rows
    elif len(rows) == len(cameras):  # Without one of its cameras, the whole frame is lost.
        rows[0].tiles = tuple(row.tiles[0] for row in rows)
        reader.rows.append(rows[0])
