"""The trainer's own loss on held-out clips, with the same noise every time."""

import copy
import itertools
import math
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np
import torch
import xxhash
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.data import default_collate

from cosmos25.data.cache.reader import Batch, Cache, Row
from cosmos25.errors import InputError
from cosmos25.evaluation.loss_terms import Loss, loss_terms
from cosmos25.evaluation.ranks import our_share
from cosmos25.model.clip_shape import Shape
from cosmos25.ranks import gathered
from cosmos25.records.history import DATASET_KEY, FEW_CLIPS, GAP_ERROR_KEY, GAP_KEY, SHUFFLED_KEY, SIGMA_KEY, Metrics

SIGMAS = (0.3, 0.6, 0.8, 0.95)  # from fine detail to layout; training draws most often near the top
COST_SHARE = 0.04
FORWARDS_PER_TRAINING_CLIP = 2  # at the very least: a LoRA's backward pass, with nothing recomputed
MOST_CLIPS = 256
CLIPS_FOR_USUAL_SHAPE = 200


class HeldOutClip(NamedTuple):
    dataset: int
    row: Row

    @property
    def seed(self) -> int:
        return clip_seed(self.row["source"], self.row["start_seconds"])


class Candidate(NamedTuple):
    """A held-out clip whose row has not been read."""

    dataset: int
    position: int
    seed: int


class Measurement(NamedTuple):
    clip: int
    level: int  # of SIGMAS


def shape_of(row: Row) -> Shape:
    return row["num_frames"], row["height"], row["width"]


def usual_shape(cache: Cache) -> Shape:
    spread = range(0, len(cache.rows), len(cache.rows) // CLIPS_FOR_USUAL_SHAPE + 1)
    counts = Counter(shape_of(cache.rows[position]) for position in spread)
    of_videos = [shape for shape in counts if shape[0] > 1]  # Stills decide only where there is nothing else.
    return max(of_videos or counts, key=counts.__getitem__)


def clips_for_whole_run(args: Namespace) -> float:
    """How many held-out clips would make evaluation cost as much as training, counted in forward passes."""
    evaluations = math.ceil(args.max_train_steps / args.eval_steps) + 1
    training_passes = FORWARDS_PER_TRAINING_CLIP * args.max_train_steps * args.global_batch_size
    return training_passes / evaluations / len(SIGMAS)


def choose_clips(
    caches: Sequence[Cache], args: Namespace, count_so_far: int | None = None, seeds_so_far: Sequence[int] = ()
) -> list[HeldOutClip]:
    """As many clips as asked for or affordable, from each dataset in turn. Those measured so far come first."""
    held_out = {number: cache.held_out for number, cache in enumerate(caches) if cache.held_out is not None}
    queues = [spread_over_videos(number, rows) for number, rows in held_out.items()]
    in_turn = [each for turn in itertools.zip_longest(*queues) for each in turn if each]
    if [each.seed for each in in_turn[: len(seeds_so_far)]] != list(seeds_so_far):  # Clips were added since.
        places = {seed: place for place, seed in reversed(list(enumerate(seeds_so_far)))}
        in_turn.sort(key=lambda each: places.get(each.seed, len(places)))

    affordable = min(MOST_CLIPS, int(COST_SHARE * clips_for_whole_run(args)))
    count = args.max_eval_samples or count_so_far or max(affordable, len(held_out), FEW_CLIPS)
    clips = [HeldOutClip(each.dataset, held_out[each.dataset][each.position]) for each in in_turn[:count]]
    if clips and count_so_far not in (None, len(clips)) and not args.resume_with_changes:
        raise InputError(f"this run's held-out loss is measured on {count_so_far} clips: drop --max_eval_samples")
    return clips


def clip_seed(source: str, start_seconds: float) -> int:
    return xxhash.xxh3_64_intdigest(f"{source}@{start_seconds:.3f}".encode())


def spread_over_videos(dataset: int, rows: datasets.Dataset) -> list[Candidate]:
    """In a fixed, shuffled order in which every video has a window before any has two."""
    clips = rows.select_columns(["source", "start_seconds"]).to_pandas()
    clips["seed"] = list(map(clip_seed, clips["source"], clips["start_seconds"]))
    clips["turn"] = clips.sort_values("seed", kind="stable").groupby("source").cumcount()
    seeds = clips.sort_values(["turn", "seed"])["seed"]
    return [Candidate(dataset, position, seed) for position, seed in seeds.items()]


def dataset_labels(caches: Sequence[Cache]) -> list[str]:
    """Short names without local paths, since they end up in the model card."""
    names = [Path(cache.name).name or "data" for cache in caches]
    return [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names, start=1)]


class HeldOutLoss:
    def __init__(
        self,
        clips: list[HeldOutClip],
        caches: Sequence[Cache],
        args: Namespace,
        accelerator: Accelerator,
        load_sample: Callable[..., Batch],
        flow_matching_loss: Callable[..., Loss],
    ) -> None:
        self.clips = clips
        self.caches = caches
        self.accelerator = accelerator
        self.load_sample = load_sample
        self.flow_matching_loss = flow_matching_loss
        self.args = copy.copy(args)
        self.args.cfg_dropout = 0.0
        self.has_actions = caches[0].manifest.actions is not None
        sizes = np.array(args.dataset_probs or [len(cache.rows) for cache in caches])
        self.dataset_shares = sizes / sizes.sum()

        self.batches: list[list[Measurement]] = []  # no larger than training's
        for shape in sorted({shape_of(clip.row) for clip in clips}):
            alike = [number for number, clip in enumerate(clips) if shape_of(clip.row) == shape]
            measurements = [Measurement(number, level) for number in alike for level in range(len(SIGMAS))]
            for first in range(0, len(measurements), args.train_batch_size):
                self.batches.append(measurements[first : first + args.train_batch_size])

    @property
    def cost(self) -> float:
        """As a share of training's work, at most."""
        passes = 2 if self.has_actions else 1  # with true and with shuffled actions
        return passes * len(self.clips) / clips_for_whole_run(self.args)

    @property
    def seeds(self) -> list[int]:
        return [clip.seed for clip in self.clips]

    @property
    def fingerprint(self) -> str:
        """Of all that the loss is measured on. A cache's files are named by what went into them."""
        columns = ("latent_file", "text_files", "extra_file")
        files = [[clip.row.get(column) for column in columns] for clip in self.clips]
        return xxhash.xxh3_64_hexdigest(repr([files, self.dataset_shares.round(2).tolist()]).encode())

    def measure(self, transformer: nn.Module, step: int) -> tuple[Metrics, list[float]]:
        """The line for metrics.jsonl, and each clip's own loss."""
        ours: list[tuple[str, Measurement, float]] = []
        for measurements, counts in our_share(self.batches, self.args, self.accelerator):
            terms = self._measure_batch(transformer, measurements, step)
            if counts:
                for key, values in terms.items():
                    ours += zip(itertools.repeat(key), measurements, values.tolist())
        losses: dict[str, np.ndarray] = defaultdict(lambda: np.full((len(self.clips), len(SIGMAS)), np.nan))
        for key, measurement, value in gathered(ours):
            losses[key][measurement] = value
        return {"step": step} | self._summarize(losses), losses["eval_loss"].mean(axis=1).tolist()

    def _measure_batch(self, transformer: nn.Module, measurements: list[Measurement], step: int) -> dict[str, Tensor]:
        samples = [self._sample(measurement, step) for measurement in measurements]
        batch = send_to_device(default_collate(samples), self.accelerator.device)

        def terms_of(inputs: Batch) -> dict[str, Tensor]:
            torch.manual_seed(hash(measurements[0]))  # for an edited loss that draws numbers of its own
            with self.accelerator.autocast():
                loss = self.flow_matching_loss(transformer, inputs, self.args)
                return loss_terms(transformer, loss, batch)

        terms = {f"eval_{name}": term for name, term in terms_of(batch).items()}
        if self.has_actions:  # The state and the reward keep the true actions, so that only the picture is checked.
            others = torch.stack([self._other_actions(*each) for each in zip(samples, measurements, strict=True)])
            extra = batch["extra"] | {"actions": others.to(self.accelerator.device)}
            terms[SHUFFLED_KEY] = terms_of(batch | {"extra": extra})["loss"]
        return terms

    def _sample(self, measurement: Measurement, step: int) -> Batch:
        clip = self.clips[measurement.clip]
        sigma = SIGMAS[measurement.level]
        row: Row = {**clip.row, "sigma": sigma, "step": step, "index": measurement.clip}
        rng = np.random.default_rng([clip.seed, measurement.level])
        sample = self.load_sample(self.caches[clip.dataset], row, rng, self.args)
        # Even if an edit took no notice of the row's. It keeps its shape, which may have a value for each frame.
        return sample | {"sigma": torch.full(np.shape(sample.get("sigma", 0)), sigma)}

    def _other_actions(self, sample: Batch, measurement: Measurement) -> Tensor:
        """Those of a training clip: real motion, but not this clip's. They are repeated or cut to its length."""
        clip = self.clips[measurement.clip]
        cache = self.caches[clip.dataset]
        position = np.random.default_rng([clip.seed, *measurement]).integers(len(cache.rows))
        actions = cache.read_extra(cache.rows[int(position)])["actions"]
        return actions[torch.arange(len(sample["extra"]["actions"])) % len(actions)]

    def _summarize(self, losses: dict[str, np.ndarray]) -> Metrics:
        """Each dataset weighs in as it does in training, however many of its clips were measured."""
        origins = np.array([clip.dataset for clip in self.clips])
        present = np.unique(origins).tolist()
        shares = self.dataset_shares[present]

        def by_sigma(values: np.ndarray) -> np.ndarray:
            by_dataset = [values[origins == number].mean(axis=0) for number in present]
            return np.average(by_dataset, axis=0, weights=shares if shares.any() else None)

        total = losses["eval_loss"]
        line: Metrics = {key: float(by_sigma(values).mean()) for key, values in losses.items()}
        line["eval_clips"] = len(self.clips)
        if SHUFFLED_KEY in losses and total.mean() > 0:  # Each clip is paired with itself, under the same noise.
            gaps = (losses[SHUFFLED_KEY] - total).mean(axis=1) / total.mean()
            line[GAP_KEY] = float(gaps.mean())
            if len(gaps) > 1:
                line[GAP_ERROR_KEY] = float(gaps.std(ddof=1) / math.sqrt(len(gaps)))
        for sigma, value in zip(SIGMAS, by_sigma(total), strict=True):
            line[f"{SIGMA_KEY}{sigma}"] = float(value)
        if len(self.caches) > 1:
            labels = dataset_labels(self.caches)
            for number in present:
                line[f"{DATASET_KEY}{labels[number]}"] = float(total[origins == number].mean())
        return line
