"""The configs that a dataset's card declares: which files belong to each split."""

import posixpath
import re
from dataclasses import dataclass

import yaml
from fsspec.utils import glob_translate
from huggingface_hub import DatasetCard
from pydantic import TypeAdapter, ValidationError

from cosmos25.data.sources.file_tree import FileTree
from cosmos25.data.sources.splits import split_name
from cosmos25.storage.text_files import FormatError

CARD = "README.md"
Patterns = str | list[str]


@dataclass(frozen=True)
class SplitFiles:
    split: str
    path: Patterns


@dataclass(frozen=True)
class CardConfig:
    config_name: object = "default"  # YAML reads a name such as 2024 as a number.
    default: bool | None = None
    data_dir: str = ""
    data_files: list[SplitFiles] | dict[str, Patterns] | Patterns = "**"

    def patterns_by_split(self) -> dict[str | None, Patterns]:
        if isinstance(self.data_files, dict):
            return {split_name(split): patterns for split, patterns in self.data_files.items()}
        if isinstance(self.data_files, str):
            return {None: self.data_files}
        entries = [entry for entry in self.data_files if isinstance(entry, SplitFiles)]
        if entries:
            return {split_name(entry.split): entry.path for entry in entries}
        return {None: list(map(str, self.data_files))}


def files_by_split(tree: FileTree, asked: str | None) -> dict[str | None, list[str]]:
    """The chosen config's files, under None where it names no split. Without configs, all files."""
    configs = {str(config.config_name): config for config in _declared_configs(tree)}
    if not configs and asked in (None, "default"):
        return {None: tree.files}
    defaults = [name for name, config in configs.items() if config.default or name == "default"]
    if len(configs) == 1:
        defaults = list(configs)
    chosen = asked or next(iter(defaults), None)
    if chosen not in configs:
        problem = f"has no config {asked!r}" if asked else "has several configs and no default"
        raise FormatError(f"the dataset {problem}; --dataset_config_name takes: {', '.join(configs) or 'none'}")
    config = configs[chosen]
    by_split = config.patterns_by_split()
    return {split: _matching(tree.files, config.data_dir, patterns) for split, patterns in by_split.items()}


def _declared_configs(tree: FileTree) -> list[CardConfig]:
    text = tree.read_text(CARD) if tree.exists(CARD) else ""
    if "\nconfigs:" not in text:
        return []
    try:
        return TypeAdapter(list[CardConfig]).validate_python(DatasetCard(text).data.get("configs") or [])
    except ValidationError as error:
        raise FormatError(f"{CARD}: its `configs` are not a list of config_name and data_files") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise FormatError(f"{CARD}: its front matter is not valid YAML ({' '.join(str(error).split())})") from error


def _matching(files: list[str], folder: str, patterns: Patterns) -> list[str]:
    listed = [patterns] if isinstance(patterns, str) else patterns
    paths = [posixpath.normpath(posixpath.join(folder, pattern)) for pattern in listed]
    rule = re.compile("|".join(map(glob_translate, paths)))
    return list(filter(rule.match, files))
