"""LeRobot datasets: v2 has a file for each episode and camera, v3 many episodes in a file. The task is the caption."""

import re
from collections.abc import Iterator
from typing import Any

from cosmos25.data.samples import WHOLE_VIDEO, DatasetOptions, Listing, Sample, Segment, Skip
from cosmos25.data.sources.captions import to_captions
from cosmos25.data.sources.file_tree import FileTree
from cosmos25.data.sources.splits import split_name
from cosmos25.data.sources.tables import read_arrow
from cosmos25.storage.text_files import FormatError, parse_json, parse_json_lines, read_text

INFO = "meta/info.json"
EPISODES_V2 = "meta/episodes.jsonl"
EPISODES_V3 = "meta/episodes/"
# GR00T datasets list an annotator's verdict among an episode's tasks.
VERDICTS = ("valid", "invalid")
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError)


def read_lerobot(tree: FileTree, options: DatasetOptions) -> Listing:
    info = parse_json(read_text(tree.local(INFO), INFO), INFO)
    place = INFO
    try:
        listing = Listing(f"LeRobot {info['codebase_version']}")
        cameras = _choose_cameras(info, tree, options, listing)
        splits = {split_name(name): range(*map(int, span.split(":"))) for name, span in info.get("splits", {}).items()}
        for place, episode in _episodes(tree):
            index = int(episode["episode_index"])
            split = next((name for name, span in splits.items() if index in span), "train")
            for camera in cameras:
                written, segment = _locate(info, episode, camera)
                name = tree.find(written)
                episode_tag = "" if segment == WHOLE_VIDEO else f"#episode_{index:06}"
                if name is None:
                    listing.skipped.append(Skip(written + episode_tag, f"{place}: the file is missing", split))
                    continue
                captions = tuple(task for task in to_captions(episode["tasks"], place) if task not in VERDICTS)
                listing.samples.append(Sample(name + episode_tag, tree.path(name), captions, split, segment))
    except MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise FormatError(f"{place}: not as LeRobot v2.1 or v3.0 writes it ({cause})") from error
    return listing


def _choose_cameras(info: dict[str, Any], tree: FileTree, options: DatasetOptions, listing: Listing) -> list[str]:
    cameras = [key for key, feature in info["features"].items() if feature.get("dtype") == "video"]
    if not cameras:
        raise FormatError(
            f"{INFO} lists no camera that is stored as video. For frames stored as images, first run"
            " `lerobot-edit-dataset --operation.type convert_image_to_video`"
        )
    in_colour = [camera for camera in cameras if not _is_depth(info["features"][camera])] or cameras
    asked = options.camera or ([options.video_column] if options.video_column else [])
    if not asked:
        # A listed camera may never have been published, or not have been downloaded.
        folders = {folder for name in tree.files for folder in name.split("/")[:-1]}
        first = next((camera for camera in in_colour if camera in folders), in_colour[0])
        if len(cameras) > 1:
            listing.notes.append(f"Using the camera {first}; --camera chooses among {', '.join(cameras)} or all")
        return [first]
    chosen: list[str] = []
    for name in asked:
        matches = [name] if name in cameras else [camera for camera in cameras if camera.endswith(f".{name}")]
        if len(matches) != 1 and name != "all":
            raise FormatError(f"--camera {name} names no single camera of {INFO}: choose among {', '.join(cameras)}")
        chosen += matches or in_colour
    return list(dict.fromkeys(chosen))


def _is_depth(feature: dict[str, Any]) -> bool:
    """The mark has moved from one LeRobot version to the next."""
    details = (feature.get("video_info") or {}) | (feature.get("info") or {})
    return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))


def _episodes(tree: FileTree) -> Iterator[tuple[str, dict[str, Any]]]:
    shards = [name for name in tree.files if name.startswith(EPISODES_V3) and name.endswith(".parquet")]
    tree.fetch(shards)
    for name in shards:
        table = read_arrow(tree.path(name), name)
        table = table.drop_columns([column for column in table.column_names if column.startswith("stats/")])
        yield from ((f"{name}, row {row}", episode) for row, episode in enumerate(table.to_pylist(), start=1))
    if not shards:
        if not tree.exists(EPISODES_V2):
            raise FormatError(f"{INFO} is there, but neither {EPISODES_V2} nor {EPISODES_V3}")
        lines = parse_json_lines(read_text(tree.local(EPISODES_V2), EPISODES_V2), EPISODES_V2)
        yield from ((f"{EPISODES_V2}, line {number}", episode) for number, episode in lines)


def _locate(info: dict[str, Any], episode: dict[str, Any], camera: str) -> tuple[str, Segment]:
    index = int(episode["episode_index"])
    fields: dict[str, Any] = {"video_key": camera, "episode_index": index}
    segment = WHOLE_VIDEO
    if f"videos/{camera}/file_index" in episode:
        fields |= {key: int(episode[f"videos/{camera}/{key}"]) for key in ("chunk_index", "file_index")}
        segment = Segment(*(float(episode[f"videos/{camera}/{end}_timestamp"]) for end in ("from", "to")))
    else:
        fields["episode_chunk"] = index // int(info.get("chunks_size", 1000))
    # Not str.format: the template comes from the dataset, and may do no more than pad a number.
    path = re.sub(r"\{(\w+)(?::0(\d)d)?\}", lambda m: str(fields[m[1]]).zfill(int(m[2] or 0)), info["video_path"])
    return path, segment
