"""The configs that a dataset's README.md declares, as on the Hub."""

import posixpath
import re

import yaml
from fsspec.utils import glob_translate
from huggingface_hub import DatasetCard

from cosmos25.data.sources.file_tree import FileTree
from cosmos25.data.sources.splits import split_name
from cosmos25.storage.text_files import Cell, FormatError

CARD = "README.md"


def config_files(tree: FileTree, asked: str | None) -> dict[str | None, list[str]] | None:
    """The chosen config's files by split (None where it names no split), or None if the card declares no config."""
    try:
        configs = {str(config.get("config_name", "default")): config for config in _declared_configs(tree)}
        if not configs and asked in (None, "default"):
            return None
        defaults = [name for name, config in configs.items() if config.get("default") or name == "default"]
        chosen = asked or next(iter(defaults or (configs if len(configs) == 1 else ())), None)
        if chosen not in configs:
            problem = f"has no config {asked!r}" if asked else "has several configs and no default"
            raise FormatError(f"the dataset {problem}; --dataset_config_name takes: {', '.join(configs) or 'none'}")
        folder = configs[chosen].get("data_dir", "")
        patterns = _patterns_by_split(configs[chosen].get("data_files", "**"))
        return {split: _matching(tree.files, folder, found) for split, found in patterns.items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise FormatError(f"{CARD}: its `configs` are not a list of config_name and data_files") from error


def _declared_configs(tree: FileTree) -> list[dict[str, Cell]]:
    text = tree.read_text(CARD) if tree.exists(CARD) else ""
    try:
        return DatasetCard(text).data.get("configs") or [] if "\nconfigs:" in text else []
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise FormatError(f"{CARD}: its front matter is not valid YAML ({' '.join(str(error).split())})") from error


def _patterns_by_split(data_files: Cell) -> dict[str | None, Cell]:
    if isinstance(data_files, dict):
        return {split_name(split): patterns for split, patterns in data_files.items()}
    if isinstance(data_files, list) and all(isinstance(entry, dict) for entry in data_files):
        return {split_name(entry["split"]): entry["path"] for entry in data_files}
    return {None: data_files}


def _matching(files: list[str], folder: str, patterns: str | list[str]) -> list[str]:
    listed = [patterns] if isinstance(patterns, str) else patterns
    rules = [glob_translate(posixpath.normpath(posixpath.join(folder, pattern))) for pattern in listed]
    return list(filter(re.compile("|".join(rules)).match, files))
