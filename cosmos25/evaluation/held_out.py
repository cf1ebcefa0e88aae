"""The trainer's own loss on held-out clips, with the same noise every time."""

import argparse
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import datasets
import numpy as np
import torch
import xxhash
from accelerate import Accelerator
from accelerate.utils import gather_object, send_to_device

from cosmos25.errors import fail
from cosmos25.evaluation.history import DATASET_KEY, SIGMA_KEY, Line
from cosmos25.evaluation.ranks import our_share

logger = logging.getLogger(__name__)
SIGMAS = (0.3, 0.6, 0.8, 0.95)  # from fine detail to layout; training draws most often near the top
COST_SHARE = 0.04
FORWARDS_PER_TRAINING_CLIP = 2  # at the very least: a LoRA's backward pass, with nothing recomputed
MOST_CLIPS = 256
FEWEST_CLIPS_ON_REQUEST = 8


class Cache(Protocol):
    name: str
    manifest: dict[str, Any]
    rows: datasets.Dataset
    held_out: datasets.Dataset | None


class Clip(NamedTuple):
    dataset: int
    row: dict[str, Any]


def shape_of(row: dict[str, Any]) -> tuple[int, int, int]:
    return row["num_frames"], row["height"], row["width"]


def eval_interval(args: argparse.Namespace) -> int:
    return args.eval_steps or args.checkpointing_steps


def clips_for_whole_run(args: argparse.Namespace) -> float:
    """How many held-out clips would make evaluation cost as much as training, counted in forward passes."""
    evaluations = math.ceil(args.max_train_steps / eval_interval(args)) + 1
    return FORWARDS_PER_TRAINING_CLIP * args.max_train_steps * args.global_batch_size / evaluations / len(SIGMAS)


def choose_clips(caches: Sequence[Cache], args: argparse.Namespace, used_so_far: int | None) -> list[Clip]:
    """As many clips as asked for or affordable, from each dataset in turn."""
    held_out = {number: cache.held_out for number, cache in enumerate(caches) if cache.held_out is not None}
    affordable = min(MOST_CLIPS, int(COST_SHARE * clips_for_whole_run(args)))
    default = max(affordable, len(held_out), FEWEST_CLIPS_ON_REQUEST if args.eval_steps else 1)
    queues = [[(number, index) for index in _spread_over_videos(rows)] for number, rows in held_out.items()]
    in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*queues)))
    chosen = itertools.islice(in_turn, args.max_eval_samples or used_so_far or default)
    clips = [Clip(number, held_out[number][index]) for number, index in chosen]
    if clips and used_so_far not in (None, len(clips)):
        fail(f"this run's held-out loss is measured on {used_so_far} clips: drop --max_eval_samples to keep it so")
    return clips


def _clip_seed(source: str, start_seconds: float) -> int:
    return xxhash.xxh3_64_intdigest(f"{source}@{start_seconds:.3f}".encode())


def _spread_over_videos(rows: datasets.Dataset) -> list[int]:
    """The rows in a fixed, shuffled order in which every video has a window before any has two."""
    clips = rows.select_columns(["source", "start_seconds"]).to_pandas()
    clips["seed"] = list(map(_clip_seed, clips["source"], clips["start_seconds"]))
    clips["turn"] = clips.sort_values("seed", kind="stable").groupby("source").cumcount()
    return clips.sort_values(["turn", "seed"]).index.tolist()


def dataset_labels(caches: Sequence[Cache]) -> list[str]:
    """Short names without local paths, since they end up in the model card."""
    names = [Path(cache.name).name or "data" for cache in caches]
    return [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names, start=1)]


class HeldOutLoss:
    def __init__(
        self,
        clips: list[Clip],
        caches: Sequence[Cache],
        args: argparse.Namespace,
        accelerator: Accelerator,
        loss: Callable[..., torch.Tensor],
        load_sample: Callable[..., dict[str, Any]],
    ) -> None:
        self.clips, self.caches, self.accelerator = clips, caches, accelerator
        self.loss, self.load_sample = loss, load_sample
        self.args = argparse.Namespace(**vars(args) | {"cfg_dropout": 0.0})
        self.batches: list[list[tuple[int, int]]] = []  # of (clip, noise level), no larger than training's
        for shape in sorted({shape_of(clip.row) for clip in clips}):
            alike = [number for number, clip in enumerate(clips) if shape_of(clip.row) == shape]
            pairs, size = list(itertools.product(alike, range(len(SIGMAS)))), args.train_batch_size
            self.batches += [pairs[at : at + size] for at in range(0, len(pairs), size)]
        cost = f", at most {len(clips) / whole:.1%} of the run's work" if (whole := clips_for_whole_run(args)) else ""
        logger.info(f"Held-out loss every {eval_interval(args)} steps, on {len(clips)} of the clips{cost}")

    def measure(self, transformer: torch.nn.Module) -> Line:
        ours: list[tuple[tuple[int, int], float]] = []
        for pairs, counts in our_share(self.batches, self.args, self.accelerator):
            batch = torch.utils.data.default_collate([self._sample(*pair) for pair in pairs])
            torch.manual_seed(hash(pairs[0]))  # for an edited loss that draws numbers of its own
            with self.accelerator.autocast():
                values = self.loss(transformer, send_to_device(batch, self.accelerator.device), self.args)
            if counts:
                ours += zip(pairs, values.tolist(), strict=True)
        losses = np.full((len(self.clips), len(SIGMAS)), np.nan)
        for pair, value in gather_object(ours):
            losses[pair] = value
        return self._summarise(losses)

    def _sample(self, clip: int, level: int) -> dict[str, Any]:
        dataset, row = self.clips[clip]
        rng = np.random.default_rng([_clip_seed(row["source"], row["start_seconds"]), level])
        return self.load_sample(self.caches[dataset], row, rng, self.args) | {"sigma": torch.tensor(SIGMAS[level])}

    def _summarise(self, losses: np.ndarray) -> Line:
        """Each dataset weighs in as it does in training, however many of its clips were measured."""
        origins = np.array([clip.dataset for clip in self.clips])
        present = np.unique(origins).tolist()
        by_dataset = np.stack([losses[origins == number].mean(axis=0) for number in present])
        shares = np.array(self.args.dataset_probs or [len(cache.rows) for cache in self.caches])[present]
        by_sigma = np.average(by_dataset, axis=0, weights=shares if shares.any() else None)
        line = {"eval_loss": float(by_sigma.mean()), "eval_clips": len(self.clips)}
        line |= {f"{SIGMA_KEY}{sigma}": float(value) for sigma, value in zip(SIGMAS, by_sigma, strict=True)}
        if len(self.caches) > 1:
            labels = dataset_labels(self.caches)
            for number, values in zip(present, by_dataset, strict=True):
                line[f"{DATASET_KEY}{labels[number]}"] = float(values.mean())
        return line
