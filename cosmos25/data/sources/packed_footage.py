"""For a dry run on the Hub: videos inside archives or tables that are not downloaded."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain

from cosmos25.data.sources.card_configs import files_by_split
from cosmos25.data.sources.file_tree import is_archive, is_media, with_suffix
from cosmos25.data.sources.lerobot_meta import INFO
from cosmos25.data.sources.reader import Reader, SampleOrSkip, video_sample
from cosmos25.data.sources.splits import split_of_table
from cosmos25.data.sources.table_files import ARROW_SUFFIXES


class PackedFootageReader(Reader):
    layout = "archives or tables that hold the videos, each counted as one video"
    has_cameras = True  # The layout inside may have them.

    @cached_property
    def packed(self) -> list[str]:
        files = [self.folder.named_file]
        if not self.folder.named_file:
            files = list(chain(*files_by_split(self.tree, self.options.dataset_config_name).values()))
        tables = [name for name in with_suffix(files, ARROW_SUFFIXES) if not name.endswith("metadata.parquet")]
        return [*filter(is_archive, files), *tables]

    def fits(self) -> bool:
        tree = self.tree
        if not tree.metadata_only:
            return False
        is_lerobot = any(name.endswith(INFO) for name in tree.files)
        if is_lerobot or not tree.absent(self.packed):
            return False
        # A few loose files may only illustrate the card.
        loose_bytes = sum(tree.sizes[name] for name in tree.files if is_media(name))
        packed_bytes = sum(tree.sizes[name] for name in self.packed)
        return is_archive(self.folder.named_file) or packed_bytes >= loose_bytes

    def read(self) -> Iterator[SampleOrSkip]:
        for name in self.packed:
            sample = video_sample(name, self.tree.path(name), split_of_table(name) or "train")
            sample.captions = (name,)
            yield sample
