"""LeRobot datasets: v2 has a file for each episode and camera, v3 many episodes in a file. The task is the caption."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np

from cosmos25.data.frames.decoding import holds_depth
from cosmos25.data.samples import DatasetOptions, ImageSequence, Sample, Skip, Value, View
from cosmos25.data.sources.arrays import number_type, to_value, with_names
from cosmos25.data.sources.cameras import cameras_named, choose_cameras, join_cameras
from cosmos25.data.sources.captions import to_captions
from cosmos25.data.sources.file_tree import FileTree
from cosmos25.data.sources.lerobot_frames import TASK, EpisodeFrames, FrameTables, NoRowsError
from cosmos25.data.sources.lerobot_meta import INFO, EpisodeRecord, Feature, LeRobotInfo, Tasks, read_episodes
from cosmos25.data.sources.reader import Reader, SampleOrSkip, warn_of_unread_actions
from cosmos25.data.sources.splits import episode_name, episode_of_path
from cosmos25.data.sources.values import is_action_name
from cosmos25.storage.file_warnings import warn
from cosmos25.storage.text_files import FormatError

SUCCESS_COLUMN = "next.success"


def with_default_success(tree: FileTree, options: DatasetOptions) -> DatasetOptions:
    if options.success_column or not options.action_column or not tree.exists(INFO):
        return options
    has_success = SUCCESS_COLUMN in LeRobotInfo.load(tree).features
    return replace(options, success_column=SUCCESS_COLUMN) if has_success else options


class LeRobotReader(Reader):
    has_cameras = True
    ignored_flags = ("dataset_config_name",)

    def fits(self) -> bool:
        return self.tree.exists(INFO)

    def read(self) -> Iterator[SampleOrSkip]:
        self._read_metadata()
        self.episodes: dict[int, EpisodeRecord] = {}
        by_name = defaultdict(list)
        splits = {}
        for record in self.records:
            try:
                index = record.index
            except FormatError:
                yield Skip(record.place, "its episode_index is empty")
                continue
            if self.info.is_discarded(record):
                warn("Episodes left out, because the dataset marks them as discarded", str(index))
                continue
            self.episodes[index] = record
            by_name[episode_name(index)].append(record)  # A resumed recording may list an episode twice.
            splits[episode_name(index)] = self.info.split_of(index)

        def read_episode(name: str) -> Iterator[SampleOrSkip]:
            for record in by_name[name]:
                entries = [self._camera_entry(record, camera, splits[name]) for camera in self.cameras]
                yield from join_cameras(entries, self.options)

        yield from self.read_each(splits, read_episode)

    def files_to_complete(self, samples: Sequence[Sample]) -> Iterator[str]:
        if self.needs_each_frame and not self.options.max_samples:  # whichever tables the episodes name
            yield from (name for name in self.tree.files if name.startswith("data/"))
        for sample in filter(self._needs_table, samples):
            with suppress(FormatError):  # `complete` names it.
                yield self.info.path_of(self._record_of(sample))

    def complete(self, sample: Sample) -> None:
        if not self._needs_table(sample):
            return
        try:
            frames = self._frames_of(self._record_of(sample), self.tables)
        except NoRowsError:
            if self.needs_each_frame or self.caption_column:
                raise
            if self.tasks.are_unclear(sample.captions):
                warn("Episodes without rows, which keep their tasks, even if not in the table of tasks", sample.source)
            return
        if self.needs_each_frame:
            frames.check_complete(sample.length)
        if not self.caption_column:
            if self.tasks.by_number and TASK in frames.table.column_names:
                self._caption_by_frame(sample, frames, TASK)
        elif self.caption_column not in self.episode_keys:
            self._caption_by_frame(sample, frames, self.caption_column)
        for column in self.frame_columns:
            value = frames.value(column)
            if isinstance(value, str):
                sample.values[column] = value
            else:
                sample.values[column] = with_names(value, self._feature(column).flat_names)
        for view in sample.videos:
            if isinstance(view.media, ImageSequence):
                camera = self.aligned_cameras.get(view.name, view.name)
                view.media.frames = frames.images(camera, self.tree)

    def placeholder(self, column: str) -> Value:
        feature = self._feature(column)
        return with_names(np.zeros((1, *feature.sizes)), feature.flat_names)

    def _read_metadata(self) -> None:
        options = self.options
        self.info = LeRobotInfo.load(self.tree)
        self.layout = f"LeRobot {self.info.codebase_version}"
        self.fps = self.info.fps or None
        self.records = read_episodes(self.tree)
        self.episode_keys = dict.fromkeys(key for record in self.records for key in record.fields)
        self.tasks = Tasks(self.tree)
        self.caption_column = None if options.caption_column in ("task", "tasks") else options.caption_column

        listed = [column for column, feature in self.info.features.items() if feature.dtype in ("video", "image")]
        matches = {column: cameras_named(column, listed) for column in options.aligned_column}
        self.aligned_cameras = {column: names[0] for column, names in matches.items() if len(names) == 1}
        self.cameras = self._choose_cameras(listed)
        shown = [*self.cameras, *self.aligned_cameras.values()]

        columns = [column for column in options.value_columns if column not in self.aligned_cameras]
        read_columns = [*columns, self.caption_column] if self.caption_column else columns
        self._check_columns(read_columns, listed)
        self.episode_dtypes = {
            column: number_type([record.fields.get(column) for record in self.records])
            for column in columns
            if column in self.episode_keys
        }
        self.frame_columns = [column for column in columns if column not in self.episode_keys]
        self.per_frame = {column for column in self.frame_columns if self._feature(column).dtype != "string"}
        self.needs_each_frame = bool(self.frame_columns) or not all(map(self._is_video, shown))
        self.tables = FrameTables(self.tree, [*read_columns, *shown])

        if not options.action_column:
            actions = [name for name in self.info.features if is_action_name(name) and not name.endswith("_is_pad")]
            warn_of_unread_actions(["action"] if "action" in actions else actions)

    def _choose_cameras(self, cameras: list[str]) -> list[str]:
        if not cameras:
            raise FormatError(f"{INFO} lists no camera: none of its features is a video or an image")
        free = [camera for camera in cameras if camera not in self.aligned_cameras.values()]
        usual = [camera for camera in free if not self._feature(camera).is_depth] or cameras
        # Beside videos, what is stored as images is mostly depth or masks.
        usual = list(filter(self._is_video, usual)) or usual
        if len(usual) > 1:
            usual = [camera for camera in usual if not self._shows_depth(camera)] or usual
        # A listed camera may never have been published, or not have been downloaded.
        folders = {folder for name in self.tree.files for folder in name.split("/")[:-1]}
        default = next((camera for camera in usual if camera in folders), usual[0])
        return choose_cameras(self.options, cameras, usual, default)

    def _shows_depth(self, camera: str) -> bool:
        """By its first picture. No video is downloaded for that, and in a dry run no table of images."""
        is_video = self._is_video(camera)
        may_read = self.tree.is_local or not (is_video or self.tree.metadata_only)
        if not may_read or not self.records:
            return False
        try:
            if is_video:
                return holds_depth(self._view(self.records[0], camera, camera).media)
            frames = self._frames_of(self.records[0], FrameTables(self.tree, [camera]))
            return holds_depth(frames.images(camera, self.tree)[0])
        except FormatError:  # What is wrong is named when the episode is listed.
            return False

    def _check_columns(self, asked: Sequence[str], cameras: list[str]) -> None:
        """Before any table is downloaded, provided that the dataset lists its columns."""
        listed = [column for column in self.info.features if column not in cameras]
        if not listed and any(name.startswith("data/") for name in self.tree.files):
            return
        known = listed + [key for key in self.episode_keys if "/" not in key]
        for column in asked:
            if column not in known:
                raise FormatError(
                    f"the dataset has no column {column!r}: choose among {', '.join(known)}."
                    f" --aligned_column also reads the cameras {', '.join(cameras)}"
                )

    def _camera_entry(self, record: EpisodeRecord, camera: str, split: str) -> SampleOrSkip:
        name = episode_name(record.index)
        source = f"{camera}#{name}"
        episode: str | None = name
        try:
            if self._is_video(camera):
                written = self.info.path_of(record, camera)
                source = self.tree.find(written) or written
                episode = episode_of_path(source)
                if record.shares_file(f"videos/{camera}"):
                    source += f"#{name}"
                    episode = episode or name
            return Sample(
                source=source,
                cameras=(self._view(record, camera, camera),),
                aligned_videos=tuple(self._view(record, *names) for names in self.aligned_cameras.items()),
                values={
                    column: to_value(record.fields.get(column), dtype, f"{record.place}: {column}")
                    for column, dtype in self.episode_dtypes.items()
                },
                captions=self._captions(record),
                split=split,
                episode=episode,
                episode_index=record.index,
                fps=self.fps,
                length=record.length,
                per_frame=self.per_frame,
            )
        except FormatError as error:
            return Skip.from_error(error, source, split)

    def _view(self, record: EpisodeRecord, name: str, camera: str) -> View:
        if not self._is_video(camera):
            return View(ImageSequence((), self.fps), name=name)  # `complete` reads the images.
        written = self.info.path_of(record, camera)
        found = self.tree.find(written)
        if not found:
            raise FormatError(f"{record.place}: the file is missing ({written})")
        return View(self.tree.path(found), record.segment(camera), name)

    def _captions(self, record: EpisodeRecord) -> tuple[str, ...]:
        if self.caption_column:
            return to_captions(record.fields.get(self.caption_column), record.place)
        return self.tasks.captions(record.fields.get("tasks"), record.place)

    def _needs_table(self, sample: Sample) -> bool:
        """A table of frames may be large, so it is read only where it is needed, or costs no download."""
        if self.needs_each_frame:
            return True
        if self.caption_column:
            return self.caption_column not in self.episode_keys
        is_free_to_check = self.tree.is_local and len(self.tasks.by_number) > 1
        return is_free_to_check or self.tasks.are_unclear(sample.captions)

    def _caption_by_frame(self, sample: Sample, frames: EpisodeFrames, column: str) -> None:
        cells = frames.column(column)
        if column == TASK and len(cells.unique()) == 1:  # the usual case, for which this is much faster
            cells = cells[:1]
        by_frame = [self.tasks.captions(cell, frames.name) for cell in cells.to_pylist()]
        sample.captions = tuple(dict.fromkeys(chain(*by_frame))) or sample.captions
        if len(set(by_frame)) > 1:
            if not all(by_frame):
                sample.captions += ("",)
            mask = [[caption in (own or [""]) for caption in sample.captions] for own in by_frame]
            sample.caption_mask = np.array(mask)

    def _frames_of(self, record: EpisodeRecord, tables: FrameTables) -> EpisodeFrames:
        stated = self.info.path_of(record) if self.info.data_path else "data/"
        return tables.frames_of(record.index, stated, may_be_elsewhere=record.shares_file("data"))

    def _record_of(self, sample: Sample) -> EpisodeRecord:
        assert sample.episode_index is not None
        return self.episodes[sample.episode_index]

    def _feature(self, column: str) -> Feature:
        return self.info.features.get(column, Feature())

    def _is_video(self, camera: str) -> bool:
        return self.info.features[camera].dtype == "video"
