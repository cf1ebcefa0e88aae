"""The copies of validation videos that may be published: predictions alone, with no frame or caption of the data."""

import json
from pathlib import Path

from cosmos25.records.history import Video
from cosmos25.storage.outputs import write_file

SHARED = "shared"  # a folder beside a step's videos
LIST_FILE = "videos.json"


def shared_path(video: Path) -> Path:
    return video.parent / SHARED / video.name


def list_shared_videos(step_folder: Path, videos: list[Video]) -> None:
    """Only what is listed is published, so the video of a prompt that was taken back is not."""
    entries = [video._asdict() | {"path": video.path.name} for video in videos]
    if entries or (step_folder / SHARED).exists():
        write_file(step_folder / SHARED / LIST_FILE, json.dumps(entries).encode())


def read_shared_videos(step_folder: Path) -> list[Video]:
    folder = step_folder / SHARED
    if not (folder / LIST_FILE).exists():
        return []
    entries = json.loads((folder / LIST_FILE).read_bytes())
    videos = [Video(**entry | {"path": folder / Path(entry["path"]).name}) for entry in entries]
    return [video for video in videos if video.path.exists()]
