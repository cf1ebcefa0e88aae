"""The trainer's own loss on held-out clips, with the same noise every time."""

import collections
import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np
import torch
import xxhash
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch.utils.data import default_collate

from cosmos25.errors import InputError
from cosmos25.evaluation.history import (
    DATASET_KEY,
    FEW_CLIPS,
    GAP_ERROR_KEY,
    GAP_KEY,
    SHUFFLED_KEY,
    SIGMA_KEY,
    TERM_KEY,
)
from cosmos25.evaluation.ranks import our_share
from cosmos25.model.outcome_head import HEAD
from cosmos25.ranks import gathered
from cosmos25.trainer_types import Batch, Cache, Line, Method, Row, Settings

logger = logging.getLogger(__name__)
SIGMAS = (0.3, 0.6, 0.8, 0.95)  # from fine detail to layout; training draws most often near the top
COST_SHARE = 0.04
FORWARDS_PER_TRAINING_CLIP = 2  # at the very least: a LoRA's backward pass, with nothing recomputed
MOST_CLIPS = 256


class HeldOutClip(NamedTuple):
    dataset: int
    row: Row

    @property
    def seed(self) -> int:
        return _clip_seed(self.row["source"], self.row["start_seconds"])


def shape_of(row: Row) -> tuple[int, int, int]:
    return row["num_frames"], row["height"], row["width"]


def usual_shape(cache: Cache) -> dict[str, int]:
    spread = range(0, len(cache.rows), len(cache.rows) // 200 + 1)
    ((shape, _),) = collections.Counter(shape_of(cache.rows[index]) for index in spread).most_common(1)
    return dict(zip(("num_frames", "height", "width"), shape, strict=True))


def eval_interval(settings: Settings) -> int:
    return settings.eval_steps or settings.checkpointing_steps


def clips_for_whole_run(settings: Settings) -> float:
    """How many held-out clips would make evaluation cost as much as training, counted in forward passes."""
    evaluations = math.ceil(settings.max_train_steps / eval_interval(settings)) + 1
    return (
        FORWARDS_PER_TRAINING_CLIP * settings.max_train_steps * settings.global_batch_size / evaluations / len(SIGMAS)
    )


def choose_clips(
    caches: Sequence[Cache], settings: Settings, used_so_far: int | None, measured: Sequence[int] = ()
) -> list[HeldOutClip]:
    """As many clips as asked for or affordable, from each dataset in turn. Those `measured` so far come first."""
    held_out = {number: cache.held_out for number, cache in enumerate(caches) if cache.held_out is not None}
    affordable = min(MOST_CLIPS, int(COST_SHARE * clips_for_whole_run(settings)))
    default = max(affordable, len(held_out), FEW_CLIPS)
    queues = [[(number, *each) for each in _spread_over_videos(rows)] for number, rows in held_out.items()]
    in_turn = list(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*queues))))
    places = {seed: place for place, seed in reversed(list(enumerate(measured)))}
    if [seed for *_, seed in in_turn[: len(measured)]] != list(measured):  # clips were added since
        in_turn.sort(key=lambda clip: places.get(clip[2], len(places)))
    chosen = itertools.islice(in_turn, settings.max_eval_samples or used_so_far or default)
    clips = [HeldOutClip(number, held_out[number][index]) for number, index, _ in chosen]
    if clips and used_so_far not in (None, len(clips)):
        raise InputError(
            f"this run's held-out loss is measured on {used_so_far} clips: drop --max_eval_samples to keep it so"
        )
    return clips


def _clip_seed(source: str, start_seconds: float) -> int:
    return xxhash.xxh3_64_intdigest(f"{source}@{start_seconds:.3f}".encode())


def _spread_over_videos(rows: datasets.Dataset) -> list[tuple[int, int]]:
    """Each row's position and seed, in a fixed, shuffled order in which every video has a window before any has two."""
    clips = rows.select_columns(["source", "start_seconds"]).to_pandas()
    clips["seed"] = list(map(_clip_seed, clips["source"], clips["start_seconds"]))
    clips["turn"] = clips.sort_values("seed", kind="stable").groupby("source").cumcount()
    return list(clips.sort_values(["turn", "seed"])["seed"].items())


def dataset_shares(caches: Sequence[Cache], settings: Settings) -> np.ndarray:
    weights = np.array(settings.dataset_probs or [len(cache.rows) for cache in caches])
    return weights / weights.sum()


def fingerprint(clips: list[HeldOutClip], caches: Sequence[Cache], settings: Settings) -> str:
    """Of all that the loss is measured on. A cache's files are named by what went into them."""
    files = [[clip.row.get(column) for column in ("latent_file", "text_files", "extra_file")] for clip in clips]
    return xxhash.xxh3_64_hexdigest(repr([files, dataset_shares(caches, settings).round(2).tolist()]).encode())


def dataset_labels(caches: Sequence[Cache]) -> list[str]:
    """Short names without local paths, since they end up in the model card."""
    names = [Path(cache.name).name or "data" for cache in caches]
    return [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names, start=1)]


class HeldOutLoss:
    def __init__(
        self,
        clips: list[HeldOutClip],
        caches: Sequence[Cache],
        settings: Settings,
        accelerator: Accelerator,
        method: Method,
    ) -> None:
        self.clips, self.caches, self.accelerator = clips, caches, accelerator
        self.method = method
        self.args = settings.replace(cfg_dropout=0.0).as_args()
        self.settings = settings
        self.batches: list[list[tuple[int, int]]] = []  # of (clip, noise level), no larger than training's
        for shape in sorted({shape_of(clip.row) for clip in clips}):
            alike = [number for number, clip in enumerate(clips) if shape_of(clip.row) == shape]
            pairs, size = list(itertools.product(alike, range(len(SIGMAS)))), settings.train_batch_size
            self.batches += [pairs[at : at + size] for at in range(0, len(pairs), size)]
        passes = 2 if "actions" in caches[0].manifest else 1  # with true and with shuffled actions
        cost = (
            f", at most {passes * len(clips) / whole:.1%} of the run's work"
            if (whole := clips_for_whole_run(settings))
            else ""
        )
        logger.info(f"Held-out loss every {eval_interval(settings)} steps, on {len(clips)} of the clips{cost}")

    def measure(self, transformer: torch.nn.Module, step: int) -> tuple[Line, list[float]]:
        """The line for metrics.jsonl, and each clip's own loss."""
        ours: list[tuple[str, tuple[int, int], float]] = []
        for pairs, counts in our_share(self.batches, self.settings, self.accelerator):
            samples = [self._sample(*pair, step) for pair in pairs]
            found = self._losses(transformer, samples, hash(pairs[0]))
            if "actions" in self.caches[0].manifest:
                shuffled = [self._with_other_actions(*each) for each in zip(samples, pairs, strict=True)]
                found[SHUFFLED_KEY] = self._losses(transformer, shuffled, hash(pairs[0]), samples)["eval_loss"]
            for key, values in found.items() if counts else ():
                ours += ((key, pair, value) for pair, value in zip(pairs, values.tolist(), strict=True))
        losses: dict[str, np.ndarray] = collections.defaultdict(lambda: np.full((len(self.clips), len(SIGMAS)), np.nan))
        for key, pair, value in gathered(ours):
            losses[key][pair] = value
        return {"step": step} | self._summarise(losses), losses["eval_loss"].mean(axis=1).tolist()

    def _losses(
        self, transformer: torch.nn.Module, samples: list[Batch], seed: int, true: list[Batch] | None = None
    ) -> dict[str, torch.Tensor]:
        """The state and the reward are always those of the `true` actions, so that only the picture is checked."""
        batch, true_batch = send_to_device(
            [default_collate(samples), default_collate(true or samples)], self.accelerator.device
        )
        torch.manual_seed(seed)  # for an edited loss that draws numbers of its own
        with self.accelerator.autocast():
            loss = self.method.loss(transformer, batch, self.args)
            if head := getattr(transformer, HEAD, None):
                loss = head.add_terms(loss, true_batch)
        if not isinstance(loss, dict):
            return {"eval_loss": loss}
        return {"eval_loss": torch.stack(list(loss.values())).sum(dim=0)} | {
            f"{TERM_KEY}{name}": term for name, term in loss.items()
        }

    def _sample(self, number: int, level: int, step: int) -> Batch:
        clip = self.clips[number]
        row: Row = {**clip.row, "sigma": SIGMAS[level], "step": step, "index": number}
        rng = np.random.default_rng([clip.seed, level])
        sample = self.method.load_sample(self.caches[clip.dataset], row, rng, self.args)
        # Even if an edit took no notice of the row's. It keeps its shape, which may have a value for each frame.
        return sample | {"sigma": torch.full(np.shape(sample.get("sigma", 0)), SIGMAS[level])}

    def _with_other_actions(self, sample: Batch, pair: tuple[int, int]) -> Batch:
        """Those of a training clip: real motion, but not this clip's. They are repeated or cut to its length."""
        clip = self.clips[pair[0]]
        cache = self.caches[clip.dataset]
        other = cache.read_extra(cache.rows[int(np.random.default_rng([clip.seed, *pair]).integers(len(cache.rows)))])
        frames = torch.arange(len(sample["extra"]["actions"])) % len(other["actions"])
        return sample | {"extra": sample["extra"] | {"actions": other["actions"][frames]}}

    def _summarise(self, losses: dict[str, np.ndarray]) -> Line:
        """Each dataset weighs in as it does in training, however many of its clips were measured."""
        origins = np.array([clip.dataset for clip in self.clips])
        present = np.unique(origins).tolist()
        shares = dataset_shares(self.caches, self.settings)[present]

        def by_sigma(values: np.ndarray) -> np.ndarray:
            by_dataset = [values[origins == number].mean(axis=0) for number in present]
            return np.average(by_dataset, axis=0, weights=shares if shares.any() else None)

        total = losses["eval_loss"]
        line: Line = {key: float(by_sigma(values).mean()) for key, values in losses.items()}
        line["eval_clips"] = len(self.clips)
        if SHUFFLED_KEY in losses and total.mean() > 0:  # Each clip is paired with itself, under the same noise.
            gaps = (losses[SHUFFLED_KEY] - total).mean(axis=1) / total.mean()
            line[GAP_KEY] = float(gaps.mean())
            if len(gaps) > 1:
                line[GAP_ERROR_KEY] = float(gaps.std(ddof=1) / math.sqrt(len(gaps)))
        line |= {f"{SIGMA_KEY}{sigma}": float(value) for sigma, value in zip(SIGMAS, by_sigma(total), strict=True)}
        if len(self.caches) > 1:
            labels = dataset_labels(self.caches)
            line |= {f"{DATASET_KEY}{labels[number]}": float(total[origins == number].mean()) for number in present}
        return line
