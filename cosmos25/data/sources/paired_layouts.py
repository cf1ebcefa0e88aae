"""Layouts in which a caption file shares its video's name: beside it, in metas/, or anywhere else in the dataset."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from cosmos25.data.samples import ImageSequence, Sample, Skip
from cosmos25.data.sources.captions import NoCaption, load_caption_file
from cosmos25.data.sources.file_tree import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    is_media,
    suffix_of,
    with_suffix,
    without_suffix,
)
from cosmos25.data.sources.frame_folders import frame_folders, frame_steps
from cosmos25.data.sources.pairing import CAPTION_FOLDERS, CAPTION_SUFFIXES, Pairs, pair_captions
from cosmos25.data.sources.paths import parts_of
from cosmos25.data.sources.reader import Reader, SampleOrSkip, video_sample
from cosmos25.data.sources.spans import mark_shared_videos, with_captions
from cosmos25.data.sources.splits import split_of_folder
from cosmos25.storage.file_warnings import warn, warn_if_any
from cosmos25.storage.text_files import FormatError

CURATE_METADATA = re.compile(r"((?:.*/)?)metas/v0/[^/]+\.json")


class CaptionFileReader(Reader):
    layout = "videos with caption files"

    def fits(self) -> bool:
        return any(map(is_media, self.folder.main_files))

    def read(self) -> Iterator[SampleOrSkip]:
        folder = self.folder
        yield from self.read_pairs(folder.main_files, folder.pairs)
        videos = filter(is_media, folder.pairs)
        far = [name for video in videos for name in folder.pairs[video] if name not in folder.near_captions]
        warn_if_any("Captions taken from files of the same name in other folders", far)

    def read_pairs(self, files: Sequence[str], pairs: Pairs) -> Iterator[SampleOrSkip]:
        caption_files = set().union(*pairs.values())
        orphans = [name for name in with_suffix(files, [".txt"]) if name not in caption_files]
        self.folder.used.update(filter(is_media, files), caption_files, orphans)
        frames = frame_folders(files)
        video_stems = set(map(_stem, with_suffix(pairs, VIDEO_SUFFIXES)))
        splits = {name: split_of_folder(name) or "train" for name in pairs}

        def read_video(name: str) -> list[SampleOrSkip]:
            is_picture = name in frames or suffix_of(name) in IMAGE_SUFFIXES
            if is_picture and _stem(name) in video_stems:
                warn("Images left out as previews of the videos that they are named after", name)
                return []
            paths = tuple(map(self.tree.path, frames.get(name, ())))
            media = ImageSequence(paths) if paths else self.tree.path(name)
            try:
                return self._with_captions(video_sample(name, media, splits[name]), pairs[name])
            except FormatError as error:
                return [Skip.from_error(error, name, splits[name])]

        if self.options.value_columns:  # Their files are matched among all the videos, so every one is listed.
            self.tree.fetch(caption_files)
            for name in pairs:
                yield from read_video(name)
        else:
            self.tree.fetch(file for name in self.likely_read(splits) for file in pairs[name])
            yield from self.read_each(splits, read_video)

        warn_if_any("Text files without a video", orphans)
        for name, images in frames.items():
            if name in pairs and len(frame_steps(images)) > 1:
                warn("Folders of frames whose numbers have gaps", name)
            if pairs.get(images[0]) == []:
                warn("Numbered images taken as stills (FOLDER.txt beside a folder makes it one clip)", name)

    def _with_captions(self, sample: Sample, caption_files: list[str]) -> list[SampleOrSkip]:
        options = self.options
        if len(caption_files) > 1:
            raise FormatError(f"{' and '.join(caption_files)} could each be its caption; remove one")
        if not caption_files:
            if options.needs_captions:
                stem = without_suffix(posixpath.basename(sample.source))
                raise FormatError(f"it has no caption: add {stem}.txt, or pass --default_caption or --caption_model")
            return [sample]
        (name,) = caption_files
        content = load_caption_file(self.tree.local(name), name)
        try:
            entries = with_captions(sample, content, name, options, options.caption_column)
        except NoCaption:
            if options.needs_captions or options.caption_column:
                raise
            self.folder.used.discard(name)  # It is about something else, and so is named as left out.
            return [sample]
        if len(entries) > 1:
            mark_shared_videos(entries)
        return entries


class OneVideoReader(CaptionFileReader):
    layout = "one video"
    ignored_flags = ("video_column",)

    def fits(self) -> bool:
        return is_media(self.folder.named_file)

    def read(self) -> Iterator[SampleOrSkip]:
        video = self.folder.named_file
        nearby = [f"{folder}/{child}" for folder in CAPTION_FOLDERS for child in self.tree.children(folder)]
        nearby += self.tree.children("")
        pairs = pair_captions([video, *with_suffix(nearby, CAPTION_SUFFIXES)], self.options)
        return self.read_pairs([video], pairs)


class CurateReader(CaptionFileReader):
    """Beside clips/, Cosmos-Curate writes the clips that it rejected, previews, and copies in other layouts."""

    layout = "Cosmos-Curate"
    ignored_flags = ("video_column",)
    warns_of_unused_files = False

    @cached_property
    def files(self) -> list[str]:
        roots = {found[1] for found in map(CURATE_METADATA.fullmatch, self.folder.files) if found}
        folders = tuple(root + folder for root in roots for folder in ("clips/", "metas/v0/"))
        return [name for name in self.folder.main_files if name.startswith(folders)]

    def fits(self) -> bool:
        return any(map(is_media, self.files))

    def read(self) -> Iterator[SampleOrSkip]:
        yield from self.read_pairs(self.files, pair_captions(self.files, self.options))
        others = set(filter(is_media, self.folder.main_files)) - set(self.files)
        folders = {posixpath.dirname(name) or name for name in others}
        warn_if_any("Videos and images left out for not being in clips/", sorted(folders))


def _stem(name: str) -> tuple[str, ...]:
    return parts_of(without_suffix(name) if is_media(name) else name)
