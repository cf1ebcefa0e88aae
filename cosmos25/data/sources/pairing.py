"""Find the files that are named after a video: its caption, and its values in a column."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence

from cosmos25.data.samples import DatasetOptions
from cosmos25.data.sources.arrays import ARRAY_SUFFIXES
from cosmos25.data.sources.file_tree import VIDEO_SUFFIXES, is_media, suffix_of, with_suffix, without_suffix
from cosmos25.data.sources.frame_folders import frame_folders, frame_steps
from cosmos25.data.sources.paths import ROLE, PathIndex, folders_of, in_one_folder, parts_of
from cosmos25.data.sources.tables import CAPTION_COLUMNS, fold

# The last two are listed only so that they are refused by name.
CAPTION_SUFFIXES = (".txt", ".caption", ".json", ".rtf", ".docx")
MEDIA_FOLDERS = {"videos", "images", "clips"}
CAPTION_FOLDERS = ("metas", "captions")
Pairs = dict[str, list[str]]


def pair_captions(files: Sequence[str], options: DatasetOptions) -> Pairs:
    """For each video, image or folder of frames, the caption files that could be its own; two are ambiguous."""
    media = list(filter(is_media, files))
    caption_files = with_suffix(files, CAPTION_SUFFIXES)
    pairs = _pair(media, caption_files, options)
    folders = {folder: images for folder, images in frame_folders(media).items() if not _are_stills(images, pairs)}
    if not folders:
        return pairs

    frames = set().union(*folders.values())
    videos = [name for name in media if name not in frames]
    pairs = _pair([*videos, *folders], caption_files, options)
    inside = defaultdict(list)
    for name in caption_files:
        folder, stem = posixpath.split(without_suffix(name))
        if stem == posixpath.basename(folder) or any(fold(stem) in names for names in CAPTION_COLUMNS):
            inside[folder].append(name)
    # Photographs are numbered too. A default caption makes stills of them, unless they have actions.
    are_photographs = options.default_caption is not None and not options.action_column
    for folder, images in folders.items():
        pairs[folder] = pairs[folder] or _best(folder, inside[folder], options)
        if not pairs[folder] and (are_photographs or frame_steps(images) != {1}):
            del pairs[folder]
            pairs.update({image: [] for image in images})
    return dict(sorted(pairs.items()))


def is_near(video: str, caption_file: str) -> bool:
    """Whether a caption file lies where such files usually do: beside its video, or in a folder of captions."""
    ours = folders_of(video)
    theirs = folders_of(caption_file)
    if len(ours) != len(theirs):
        return ours == theirs[:-1] and theirs[-1] in CAPTION_FOLDERS
    return ours == theirs or all(
        one == other or (one in MEDIA_FOLDERS and other in CAPTION_FOLDERS)
        for one, other in zip(ours, theirs, strict=True)
    )


def value_suffixes(column: str, options: DatasetOptions) -> set[str]:
    return ARRAY_SUFFIXES | VIDEO_SUFFIXES if column in options.aligned_column else ARRAY_SUFFIXES


def find_side_files(files: Sequence[str], column: str, options: DatasetOptions) -> dict[str, str]:
    """Files such as mask/clip.png or clip.mask.png, each with what its name says of its video's path."""
    singular = fold(column)
    labels = (singular, f"{singular}s")
    found = {}
    for name in with_suffix(files, value_suffixes(column, options) | {".txt"}):
        if singular not in fold(name):
            continue
        stem = without_suffix(name)
        video, label = posixpath.splitext(stem)
        if fold(label) in labels:
            found[name] = video
        elif any(fold(folder) in labels for folder in name.split("/")[:-1]):
            found[name] = stem
    if not found:
        return {}
    # labels/train.csv may be the dataset's table. But a mask whose video is gone is still no clip.
    media = [name for name in files if name not in found and is_media(name)]
    index = PathIndex([*media, *frame_folders(media)])
    return {name: video for name, video in found.items() if is_media(name) or index.find(video).names}


def _pair(videos: list[str], caption_files: list[str], options: DatasetOptions) -> Pairs:
    index = PathIndex(videos)
    candidates = defaultdict(list)
    for name in caption_files:
        stem = without_suffix(name)
        matches = index.find_nearest(stem) or index.find_nearest(ROLE.sub("", stem))
        for video in _videos_meant(name, matches):
            candidates[video].append(name)
    return {video: _best(video, candidates[video], options) for video in videos}


def _videos_meant(caption_file: str, videos: list[str]) -> list[str]:
    """Of videos/1.mp4 and depth/1.mp4 the first is meant. Between other folders there is no telling."""
    if near := [video for video in videos if is_near(video, caption_file)]:
        return near
    videos = [video for video in videos if MEDIA_FOLDERS.intersection(parts_of(video))] or videos
    return videos if in_one_folder(videos) else []


def _best(video: str, caption_files: list[str], options: DatasetOptions) -> list[str]:
    if len(caption_files) < 2:
        return caption_files

    def rank(name: str) -> tuple[float, ...]:
        stem = without_suffix(name)
        shared_folders = posixpath.commonprefix([folders_of(video)[::-1], folders_of(name)[::-1]])
        return (
            0 if is_near(video, name) else 1 / (1 + len(shared_folders)),
            is_media(stem) and not in_one_folder([name, video]),  # metas/a.mp4.txt is unusual.
            bool(options.caption_column) and suffix_of(name) != ".json",  # Only JSON has keys.
            CAPTION_SUFFIXES.index(suffix_of(name)),
            stem != video,
            stem != without_suffix(video),
            folders_of(name) != folders_of(video),
            name.count("/") > video.count("/"),
            "metas" not in parts_of(name),
        )

    best = min(map(rank, caption_files))
    return [name for name in caption_files if rank(name) == best]


def _are_stills(images: list[str], pairs: Pairs) -> bool:
    """Numbered images with captions of their own are."""
    has_near_caption = any(is_near(image, name) for image in images for name in pairs[image])
    captioned = sum(bool(pairs[image]) for image in images)
    return has_near_caption or 2 * captioned > len(images)
