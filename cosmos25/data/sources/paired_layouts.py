"""Layouts in which a caption file shares its video's name: beside it, in metas/, or anywhere else in the dataset."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence

from cosmos25.data.samples import DatasetOptions, ImageSequence
from cosmos25.data.sources.captions import NoCaption, load_caption_file
from cosmos25.data.sources.file_tree import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_media, suffix_of, with_suffix
from cosmos25.data.sources.matching import (
    ROLE,
    PathEnds,
    folders_of,
    frame_folders,
    frame_steps,
    parts_of,
    shared_folders,
)
from cosmos25.data.sources.rows import Reader, Row
from cosmos25.data.sources.splits import split_of_folder
from cosmos25.data.sources.stretches import Captioned, captioned_stretches, set_stretch
from cosmos25.data.sources.tables import CAPTION_COLUMNS, fold
from cosmos25.storage.text_files import FormatError

# The last two are listed only so that they are refused by name.
CAPTION_SUFFIXES = (".txt", ".caption", ".json", ".rtf", ".docx")
MEDIA_FOLDERS = ("videos", "images", "clips")
CAPTION_FOLDERS = ("metas", "captions")
Pairs = dict[str, list[str]]


def pair_files(files: Sequence[str], options: DatasetOptions) -> Pairs:
    """For each video, image or folder of frames, the caption files that could be its own; two are ambiguous."""
    media = list(filter(is_media, files))
    caption_files = with_suffix(files, CAPTION_SUFFIXES)
    pairs = _pair(media, caption_files, options)
    # Numbered images with captions of their own are stills.
    folders = {folder: frames for folder, frames in frame_folders(media).items() if not _are_stills(frames, pairs)}
    if not folders:
        return pairs
    frames = {frame for folder in folders.values() for frame in folder}
    pairs = _pair([name for name in media if name not in frames] + list(folders), caption_files, options)
    inside = defaultdict(list)
    for name in caption_files:
        folder, stem = posixpath.split(posixpath.splitext(name)[0])
        if stem == posixpath.basename(folder) or any(fold(stem) in names for names in CAPTION_COLUMNS):
            inside[folder].append(name)
    for folder, images in folders.items():
        pairs[folder] = pairs[folder] or _best(folder, inside[folder], options)
        # Photographs are numbered too. A default caption makes stills of them, unless they have actions.
        are_photographs = options.default_caption is not None and not options.action_column
        if not pairs[folder] and (are_photographs or frame_steps(images) != {1}):
            del pairs[folder]
            pairs.update({image: [] for image in images})
    return dict(sorted(pairs.items()))


def is_near(video: str, caption_file: str) -> bool:
    """Whether a caption file lies where such files usually do: beside its video, or in a folder of captions."""
    ours, theirs = folders_of(video), folders_of(caption_file)
    if ours == theirs or (ours == theirs[:-1] and theirs[-1] in CAPTION_FOLDERS):
        return True
    swapped = [(one, other) for one, other in zip(ours, theirs, strict=False) if one != other]
    is_usual = all(one in MEDIA_FOLDERS and other in CAPTION_FOLDERS for one, other in swapped)
    return len(ours) == len(theirs) and is_usual


def add_pairs(reader: Reader, files: Sequence[str], pairs: Pairs) -> None:
    tree = reader.tree
    folders = frame_folders(files)
    used = {caption_file for found in pairs.values() for caption_file in found}
    splits = {name: split_of_folder(name) or "train" for name in pairs}
    # Files of values are matched among all the videos, so with those every video is listed.
    lists_all = bool(reader.options.value_columns)
    wanted = splits if lists_all else reader.until_full(splits)
    tree.fetch(used if lists_all else (file for name in reader.likely_taken(splits) for file in pairs[name]))
    tree.used.update(used)
    video_stems = set(map(_stem, with_suffix(pairs, VIDEO_SUFFIXES)))
    previews = []
    for name in wanted:
        if (name in folders or suffix_of(name) in IMAGE_SUFFIXES) and _stem(name) in video_stems:
            previews.append(name)
            continue
        media = ImageSequence(tuple(map(tree.path, folders[name]))) if name in folders else tree.path(name)
        row = Row(name, split=splits[name])
        with reader.skipping(row):
            captioned = _captions(reader, row, pairs[name])
            for captions, stretch in captioned:
                reader.rows.append(Row(name, media, captions, row.split))
                set_stretch(reader.rows[-1], stretch, is_only_one=len(captioned) == 1)

    reader.note_files(previews, "Images left out as previews of the videos that they are named after")
    far = [found[0] for name, found in pairs.items() if found and name not in folders and not is_near(name, found[0])]
    if reader.layout != "Cosmos-Curate":
        reader.note_files(far, "Captions taken from files of the same name in other folders")
    orphans = [name for name in files if suffix_of(name) == ".txt" and name not in used]
    reader.note_files(orphans, "Text files without a video")
    tree.used.update(orphans)
    uneven = [folder for folder, frames in folders.items() if folder in pairs and len(frame_steps(frames)) > 1]
    reader.note_files(uneven, "Folders of frames whose numbers have gaps")
    stills = [folder for folder, frames in folders.items() if pairs.get(frames[0]) == []]
    reader.note_files(stills, "Numbered images taken as stills (FOLDER.txt beside a folder makes it one clip)")


def _pair(videos: list[str], caption_files: list[str], options: DatasetOptions) -> Pairs:
    index = PathEnds(videos)
    candidates = defaultdict(list)
    for name in caption_files:
        stem = posixpath.splitext(name)[0]
        owners = index.find_nearest(stem) or index.find_nearest(ROLE.sub("", stem))
        for owner in [owner for owner in owners if is_near(owner, name)] or _in_one_folder(owners):
            candidates[owner].append(name)
    return {video: _best(video, candidates[video], options) for video in videos}


def _in_one_folder(videos: list[str]) -> list[str]:
    """Of videos/1.mp4 and depth/1.mp4 the first is meant. Between other folders there is no telling."""
    videos = [name for name in videos if set(parts_of(name)) & set(MEDIA_FOLDERS)] or videos
    return videos if len(set(map(posixpath.dirname, videos))) == 1 else []


def _best(video: str, caption_files: list[str], options: DatasetOptions) -> list[str]:
    if len(caption_files) < 2:
        return caption_files

    def rank(name: str) -> tuple[float, ...]:
        stem = posixpath.splitext(name)[0]
        return (
            0 if is_near(video, name) else 1 / (1 + shared_folders(video, name)),
            is_media(stem) and posixpath.dirname(name) != posixpath.dirname(video),  # metas/a.mp4.txt is unusual.
            bool(options.caption_column) and suffix_of(name) != ".json",  # Only JSON has keys.
            CAPTION_SUFFIXES.index(suffix_of(name)),
            stem != video,
            stem != posixpath.splitext(video)[0],
            folders_of(name) != folders_of(video),
            name.count("/") > video.count("/"),
            "metas" not in parts_of(name),
        )

    best = min(map(rank, caption_files))
    return [name for name in caption_files if rank(name) == best]


def _are_stills(images: list[str], pairs: Pairs) -> bool:
    has_near_caption = any(is_near(image, name) for image in images for name in pairs[image])
    return has_near_caption or 2 * sum(bool(pairs[image]) for image in images) > len(images)


def _captions(reader: Reader, row: Row, found: list[str]) -> list[Captioned]:
    options = reader.options
    if len(found) > 1:
        raise FormatError(f"{' and '.join(found)} could each be its caption; remove one")
    if found:
        (file,) = found
        try:
            cell = load_caption_file(reader.tree.local(file), file)
            return captioned_stretches(reader, row, cell, file, options.caption_column)
        except NoCaption:
            if options.needs_captions or options.caption_column:
                raise
            reader.tree.used.discard(file)  # It is about something else, and so is named as left out.
    elif options.needs_captions:
        expected = posixpath.splitext(posixpath.basename(row.source))[0] + ".txt"
        raise FormatError(f"it has no caption: add {expected}, or pass --default_caption or --caption_model")
    return [((), None)]


def _stem(name: str) -> tuple[str, ...]:
    return parts_of(posixpath.splitext(name)[0] if is_media(name) else name)
