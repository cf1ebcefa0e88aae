"""From --dataset_name to cache folders: found on disk, fetched from the Hub, or built from raw data."""

import glob
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub as hub
import pyarrow.parquet
from datasets import Dataset, config, load_dataset
from huggingface_hub.errors import RemoteEntryNotFoundError

from cosmos25.data.cache.builder import CacheBuilder
from cosmos25.data.cache.caption_table import unapplied_corrections
from cosmos25.data.cache.checking import damaged_files
from cosmos25.data.cache.folder import REPORT
from cosmos25.data.cache.manifest import Manifest
from cosmos25.data.cache.options import CacheOptions
from cosmos25.data.cache.plan import CachePlan
from cosmos25.data.cache.reader import Cache
from cosmos25.data.cache.stored_settings import model_of_cache
from cosmos25.data.cache_marks import MANIFEST, is_cache, is_cache_manifest
from cosmos25.data.flags import RAW_DATA_DEFAULTS
from cosmos25.data.sources.hub_tree import is_raw_on_disk, list_file_of
from cosmos25.errors import InputError
from cosmos25.migrations import DEFAULTS_VERSION
from cosmos25.model.clip_shape import SHAPE_COLUMNS
from cosmos25.ranks import on_all, on_each_machine, sync_errors
from cosmos25.storage.hub import failing_with
from cosmos25.training.data.blends import check_blend
from cosmos25.training.flags import Args
from cosmos25.training.run import Run

logger = logging.getLogger(__name__)
MISSING = "no dataset {!r}, on disk or on the Hub: check the spelling; for a private one run `hf auth login`."


@dataclass(frozen=True)
class DatasetSource:
    """One of --dataset_name: raw data, a cache on this machine, or else a cache on the Hub."""

    name: str
    folder: Path  # where its cache is, or will be. Of a cache on the Hub, only the index is there at first.
    is_raw: bool = False
    is_local_cache: bool = False
    revision: str | None = None  # on the Hub: the commit, once that is known
    plan: CachePlan | None = None  # what raw data would become, in a dry run
    eval_splits: Sequence[str] = ()
    defaults_version: int = DEFAULTS_VERSION
    default_fps: float | None = None  # of the blend

    @property
    def index_files(self) -> dict[str, str]:
        """For `load_dataset`, which takes a path for a pattern."""
        index = Manifest.load(self.folder).index
        return {split: glob.escape(str(self.folder.absolute() / file)) for split, file in index.items()}

    def as_cache(self, splits: Mapping[str, Dataset]) -> Cache:
        manifest = self.plan.manifest if self.plan else Manifest.load(self.folder)
        split = next((name for name in self.eval_splits if name in splits), "train")
        held_out = None if split == "train" else splits[split]
        return Cache(self.name, self.folder, manifest, splits["train"], held_out, self.revision, split)

    def manifest(self, args: Args) -> Manifest:
        return self._plan(args, decode=False).manifest if self.is_raw else Manifest.load(self.folder)

    def train_index(self, args: Args) -> str | None:
        """It stands for the training clips and their captions. That of raw data may be unknown until it is encoded."""
        return self.manifest(args).index.get("train")

    def with_plan(self, args: Args) -> "DatasetSource":
        return replace(self, plan=self._plan(args, decode=True)) if self.is_raw else self

    def preview(self) -> Cache:
        """Its clips, without their files."""
        if not self.plan:
            return self.as_cache(load_dataset("parquet", data_files=self.index_files))
        tables = self.plan.index_tables()
        return self.as_cache({split: Dataset(table) for split, table in tables.items()})

    def encode(self, args: Args) -> "DatasetSource":
        summary = self._builder(args).build(samples_seen(args))
        logger.info("%s\nSee what the model will see in %s", summary.facts, self.folder / REPORT)
        for warning in summary.warnings:
            logger.warning(warning)
        return replace(self, revision=Manifest.load(self.folder).dataset_commit)

    def _plan(self, args: Args, decode: bool) -> CachePlan:
        plan = self._builder(args).preview(download=not args.dry_run, decode=decode)
        plan.check_usable()
        return plan

    def _builder(self, args: Args) -> CacheBuilder:
        options = replace(
            CacheOptions.from_args(args, self.name, self.folder),
            dataset_revision=self.revision,
            defaults_version=self.defaults_version,
            default_fps=self.default_fps,
        )
        return CacheBuilder(options)


@sync_errors()
def prepare_caches(run: Run, sources: Sequence[DatasetSource]) -> list[DatasetSource]:
    """Encode raw data into the output folder, and fetch the caches that are on the Hub."""
    prepared = []
    for source in sources:
        if source.is_raw:
            source = source.encode(run.args)
        elif not source.is_local_cache:
            on_each_machine(fetch_cache, source.name, source.revision, "*")
        prepared.append(source)
    indexes = [Manifest.load(source.folder).index for source in prepared]
    if len(set(on_all(str, indexes))) > 1:
        raise InputError("the processes see different caches under one name: put the data on a disk that all share")
    return prepared


def find_sources(run: Run) -> list[DatasetSource]:
    """Nothing large is fetched, and nothing is encoded."""
    args = run.args
    if not args.dataset_name:
        raise InputError("--dataset_name is missing: pass a folder of clips, a cache, or a Hub id")
    check_datasets_cache()
    sources = [find_source(run, number, name) for number, name in enumerate(args.dataset_name)]
    sources = [replace(each, eval_splits=args.eval_split, defaults_version=run.defaults_version) for each in sources]
    if any(source.is_raw for source in sources):
        return sources

    typed = set(raw_data_flags(vars(args)))
    if not all(source.is_local_cache for source in sources):
        typed.discard("dataset_revision")
    reuses_own_cache = any(source.is_local_cache and Path(source.name) != source.folder for source in sources)
    if typed and not reuses_own_cache:
        raise InputError(f"--{min(typed)} is for raw data, and a cache is already encoded: pass it to preprocess.py")
    return sources


def as_one_blend(args: Args, sources: Sequence[DatasetSource]) -> list[DatasetSource]:
    """Raw footage takes the rate of the slowest dataset. What one record cannot describe is refused."""
    manifests = {source.name: source.manifest(args) for source in sources}
    if not args.fps and not args.action_column:
        fps = min(manifest.fps for manifest in manifests.values())
        adaptable = [each.name for each in sources if each.is_raw and each.defaults_version == DEFAULTS_VERSION]
        sources = [replace(each, default_fps=fps) if each.name in adaptable else each for each in sources]
        manifests |= {name: replace(manifests[name], fps=fps) for name in adaptable}
    check_blend(manifests)
    return list(sources)


def stored_model(args: Args) -> tuple[str, str | None] | None:
    """The name and revision of the model that the first cache among the datasets was made with."""
    for name in args.dataset_name:
        if os.path.exists(name.partition("@")[0]) or os.path.exists(name):
            folder = Path(name) if is_cache(Path(name)) else None
        else:
            found = fetch_cache(name, args.dataset_revision, "index/*")
            folder = found[0] if found else None
        if folder:
            return model_of_cache(folder, Manifest.load(folder))
    return None


def find_source(run: Run, number: int, name: str) -> DatasetSource:
    """A resumed run stays at the commit that it read, and needs no Hub while its own cache is whole."""
    args = run.args
    if os.path.exists(name) and is_cache(Path(name)):
        check_index(Path(name))
        if count := unapplied_corrections(Path(name)):
            problem = f"{name} has not taken {count} corrections in its captions.csv: run preprocess.py on it again"
            if not run.checkpoint:
                raise InputError(problem)
            logger.warning(f"The run resumes on the captions that it began with. {problem}")
        return DatasetSource(name, Path(name), is_local_cache=True)

    own_cache = args.output_dir / f"cache{number or ''}"
    repo = name.partition("@")[0]
    is_local = os.path.exists(name) or os.path.exists(repo)
    revision = args.dataset_revision
    if earlier := run.resumed_run:
        if revision == earlier.flags.get("dataset_revision"):
            revision = earlier.dataset_commits.get(name, revision)
        is_read_again = is_local and not keeps_own_cache(run)
        if not is_read_again and is_own_cache_current(run, number, own_cache):
            logger.info(f"Resuming on the run's own cache, without reading {name} again")
            return DatasetSource(name, own_cache, is_local_cache=True, revision=revision)

    was_listed_as_raw = earlier and repo.count("/") == 1 and list_file_of(repo, revision).exists()
    if not is_local and not was_listed_as_raw and (found := fetch_cache(name, revision, "index/*")):
        folder, commit = found
        return DatasetSource(name, folder, revision=commit)
    return DatasetSource(name, own_cache, is_raw=True, revision=revision)


def keeps_own_cache(run: Run) -> bool:
    return bool(run.resumed_run and run.resumed_run.keeps_own_cache and not run.args.resume_with_changes)


def is_own_cache_current(run: Run, number: int, folder: Path) -> bool:
    """Whether it is as the run left it, and was made of the same dataset with the same flags."""
    assert run.resumed_run
    flags: dict = run.resumed_run.flags
    settings: dict = run.resumed_run.settings
    earlier_names = [os.path.abspath(name) for name in flags.get("dataset_name", [])]
    if earlier_names[number : number + 1] != [os.path.abspath(run.args.dataset_name[number])]:
        return False
    if encoding_flags(flags) != encoding_flags(vars(run.args)):
        return False
    try:
        index = Manifest.load(folder).index
        if index.get("train") not in settings.get("dataset_name", []) or unapplied_corrections(folder):
            return False
        tables = (pyarrow.parquet.ParquetFile(folder / file).read() for file in index.values())
        return not any(damaged_files(folder, table) for table in tables)
    except (OSError, ValueError):
        return False


def fetch_cache(name: str, revision: str | None, files: str) -> tuple[Path, str] | None:
    """The folder and the commit of these files of a cache on the Hub, OWNER/REPO[@SUBFOLDER]. None for raw data."""
    repo, _, subfolder = name.partition("@")
    if repo.count("/") != 1 or ".." in Path(subfolder).parts:
        raise InputError(MISSING.format(name))
    if is_raw_on_disk(repo, revision):
        return None
    prefix = f"{subfolder.strip('/')}/".lstrip("/")
    with failing_with(MISSING.format(name)), suppress(RemoteEntryNotFoundError):  # Raw data needs no manifest.
        manifest = Path(hub.hf_hub_download(repo, prefix + MANIFEST, repo_type="dataset", revision=revision))
        if is_cache_manifest(manifest.read_bytes()):
            patterns = [glob.escape(prefix) + pattern for pattern in (MANIFEST, files)]
            snapshot = Path(
                hub.snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=patterns)
            )
            check_index(snapshot / prefix)
            return snapshot / prefix, snapshot.name
    return None


def check_index(folder: Path) -> None:
    index = Manifest.load(folder).index
    if "train" not in index:
        raise InputError(f"the cache {folder} names no training clips: run preprocess.py on it again")
    for file in index.values():
        if Path(file).anchor or ".." in Path(file).parts:
            raise InputError(f"the cache {folder} names an index outside it, {file!r}: run preprocess.py on its data")
        try:
            pyarrow.parquet.ParquetFile(folder / file).scan_contents()
        except (OSError, ValueError) as error:
            raise InputError(f"the cache {folder} is damaged: run preprocess.py on it again ({error})") from error


def check_datasets_cache() -> None:
    """`load_dataset` keeps a copy of each index there."""
    folder = Path(config.HF_DATASETS_CACHE)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{folder} cannot be written to: set HF_DATASETS_CACHE to a folder that can")


def samples_seen(args: Args) -> int:
    """0 while the run's length is not known."""
    return (args.max_train_steps or 0) * args.global_batch_size


def raw_data_flags(flags: Mapping[str, object]) -> dict[str, object]:
    """Those that are not at their defaults."""
    defaults = RAW_DATA_DEFAULTS | {"buckets": None}
    return {name: flags[name] for name, default in defaults.items() if flags.get(name, default) != default}


def encoding_flags(flags: Mapping[str, object]) -> dict[str, object]:
    return {side: flags.get(side) for side in SHAPE_COLUMNS} | raw_data_flags(flags)
