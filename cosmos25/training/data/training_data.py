"""The run's samples, step by step. The i-th follows from the seed and i alone, so nothing is replayed to resume."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import recursively_apply
from torch.utils.data import default_collate

from cosmos25.data.cache.checking import damaged_files
from cosmos25.data.cache.reader import Batch, Cache, Row
from cosmos25.errors import InputError
from cosmos25.evaluation.held_out import shape_of
from cosmos25.model.files import fingerprint, read_projection
from cosmos25.ranks import largest, on_main, sync_errors
from cosmos25.training.base_model import BaseModel
from cosmos25.training.data.blends import locate_in_blend
from cosmos25.training.data.robot import with_normalizers
from cosmos25.training.data.selection import largest_clip, select_clips
from cosmos25.training.run import Run, TrainState

logger = logging.getLogger(__name__)
SHUFFLE_STREAM, SAMPLE_STREAM = 1, 2  # of the run's seed
MOST_NAMED_FILES = 5


@dataclass(frozen=True)
class Draw:
    """The clip that is sample `index` of the run."""

    index: int
    cache: Cache
    row: Row


@dataclass(frozen=True)
class MicroBatch:
    """The clips of one forward pass, all of one shape. The library's values are beside the batch, which is yours."""

    batch: Batch
    seed: int  # for dropout layers
    sources: list[str]
    weight: float = 1.0  # 0 for a pass that is made only because all ranks must make as many


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    micro_batches: list[MicroBatch]  # this rank's
    draws: list[Draw]  # those of the whole global batch
    started: float = 0.0
    data_wait_seconds: float = 0.0


class TrainingData:
    @sync_errors()
    def __init__(self, run: Run, base: BaseModel, caches: Sequence[Cache], load_sample: Callable[..., Batch]) -> None:
        self.args = run.args
        self.accelerator = run.accelerator
        self.load_sample = load_sample
        caches = select_clips(run, caches)
        check_fingerprints(caches, base.folder)
        check_files(caches)
        if not caches[0].manifest.has_raw_text:  # A dropped caption is zeros before the projection.
            _, bias = read_projection(base.folder)
            caches = [replace(cache, null_text=F.gelu(bias.float())) for cache in caches]
        self.caches = with_normalizers(run, caches)
        self.shares = self.args.dataset_probs or [len(cache.rows) for cache in caches]

    def steps(self, state: TrainState) -> Iterator[Step]:
        """Those that are left. Each is loaded while the one before it runs.

        A thread does that, and not a DataLoader's worker: a process would pass every clip through shared memory, of
        which Docker allows 64 MB, and a scheduler's signal would kill it before the run could save.
        """
        with ThreadPoolExecutor(1) as thread:
            upcoming = thread.submit(self.load_step, state.step + 1)
            while state.step < self.args.max_train_steps and not state.stops_early:
                step = wait_for(upcoming)
                upcoming = thread.submit(self.load_step, step.number + 1)
                yield step

    def load_step(self, number: int) -> Step:
        args = self.args
        indexes = range((number - 1) * args.global_batch_size, number * args.global_batch_size)
        draws = [self.draw(index) for index in indexes]
        by_shape = defaultdict(list)
        for draw in draws:
            by_shape[shape_of(draw.row)].append(draw)
        passes = []
        for _, alike in sorted(by_shape.items()):
            for first in range(0, len(alike), args.train_batch_size):
                passes.append(alike[first : first + args.train_batch_size])

        data_rank = self.accelerator.process_index // args.context_parallel_size
        our_passes = passes[data_rank :: args.data_parallel_size]
        micro_batches = [self.load_batch(each, number) for each in our_passes]
        if len(our_passes) * args.data_parallel_size < len(passes):
            padding = self.load_batch(our_passes[0][:1], number)
            micro_batches.append(replace(padding, weight=0.0))
        return Step(number, micro_batches, draws)

    def draw(self, index: int) -> Draw:
        dataset, position = locate_in_blend(index, self.shares)
        cache = self.caches[dataset]
        epoch, place = divmod(position, len(cache.rows))
        order = shuffled(self.args.seed, dataset, len(cache.rows), epoch)
        return Draw(index, cache, cache.rows[int(order[place])])

    def load_batch(self, draws: Sequence[Draw], step: int) -> MicroBatch:
        seed = self.args.seed
        samples = []
        for draw in draws:
            rng = np.random.default_rng([seed, SAMPLE_STREAM, draw.index])
            row = draw.row | {"step": step, "index": draw.index}
            samples.append(self.load_sample(draw.cache, row, rng, self.args))
        batch = default_collate(samples)
        if self.accelerator.device.type == "cuda":
            with torch.cuda.device(self.accelerator.device):  # A new thread would open a context on GPU 0.
                batch = recursively_apply(torch.Tensor.pin_memory, batch)
        return MicroBatch(batch, hash((seed, draws[0].index)), [draw.row["source"] for draw in draws])

    def largest_batch(self, size: int, step: int = 1) -> MicroBatch:
        cache, row = largest_clip(self.caches)
        return self.load_batch([Draw(index, cache, row) for index in range(size)], step)


def wait_for(upcoming: Future[Step]) -> Step:
    """If any rank cannot load its batches, all raise its error here, where they can still save together."""
    started = time.perf_counter()
    if torch.cuda.is_initialized():  # so that a step's peak is its own
        torch.cuda.reset_peak_memory_stats()
    error = upcoming.exception()
    any_has_failed, longest_wait = largest(error is not None, time.perf_counter() - started)
    if any_has_failed:
        with sync_errors():
            if error and not isinstance(error, InputError) and torch.distributed.is_initialized():
                logger.error("A batch could not be loaded", exc_info=error)
                raise InputError(f"a batch could not be loaded: {error!r}") from error
            upcoming.result()
    return replace(upcoming.result(), started=started, data_wait_seconds=longest_wait)


@lru_cache
def shuffled(seed: int, dataset: int, size: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, SHUFFLE_STREAM, dataset, epoch]).permutation(size)


def check_fingerprints(caches: Sequence[Cache], model_dir: Path) -> None:
    for cache in caches:
        for part, made_with in cache.manifest.fingerprints.items():
            ours = fingerprint(model_dir, part)
            if ours is None:
                logger.info(f"This model's {part} is not on disk, so the cache is not compared with it")
            elif made_with not in (None, ours):
                raise InputError(
                    f"the cache {cache.name} was made for other weights (its {part} differs): preprocess it again"
                )


def check_files(caches: Sequence[Cache]) -> None:
    for cache in caches:
        for rows in filter(None, (cache.rows, cache.held_out)):
            if damaged := on_main(damaged_files, cache.folder, rows):
                named = "; ".join(damaged[:MOST_NAMED_FILES])
                if len(damaged) > MOST_NAMED_FILES:
                    named += f" and {len(damaged) - MOST_NAMED_FILES} more"
                raise InputError(f"the cache {cache.name} is damaged ({named}): run preprocess.py on it again")
