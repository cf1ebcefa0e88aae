"""Which clip is which sample: epochs, buckets, blends and caps."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from runs import LORA, column, open_data, train

from cosmos25.training.data.blends import epoch_size, locate_in_blend


def sources(data, count):
    return [data.draw(index).row["source"] for index in range(count)]


def test_each_epoch_has_every_clip_once_in_a_new_order(bucket_cache):
    _, data = open_data(bucket_cache, "--eval_fraction 0")
    drawn = sources(data, 21)
    epochs = [drawn[:7], drawn[7:14], drawn[14:]]
    assert all(sorted(epoch) == sorted(data.caches[0].rows["source"]) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert sources(open_data(bucket_cache, "--seed 1")[1], 21) != drawn


def test_any_split_of_a_global_batch_gives_the_same_samples(bucket_cache):
    args, data = open_data(bucket_cache)
    rng, seen = random.Random(0), {}
    for _ in range(25):
        args.train_batch_size, args.data_parallel_size, accumulation = (rng.randint(1, 3) for _ in range(3))
        size = args.global_batch_size = args.train_batch_size * args.data_parallel_size * accumulation
        step = rng.randint(1, 3)
        loaded = []
        for rank in range(args.data_parallel_size):
            data.accelerator = SimpleNamespace(process_index=rank, device=torch.device("cpu"))
            loaded.append(data.load_step(step).micro_batches)
        assert len({len(batches) for batches in loaded}) == 1
        batches = [each.batch for batches in loaded for each in batches if each.weight]
        assert max(len(batch["source"]) for batch in batches) <= args.train_batch_size
        samples = [pair for batch in batches for pair in zip(batch["source"], batch["sigma"].tolist(), strict=True)]
        for index in set(wanted := range((step - 1) * size, step * size)) - seen.keys():
            alone = data.load_batch([data.draw(index)], step).batch
            seen[index] = alone["source"][0], alone["sigma"].item()
        assert sorted(samples) == sorted(seen[index] for index in wanted)


@pytest.mark.parametrize("seed", range(30))
def test_a_blend_keeps_its_shares_and_ends_where_a_count_says(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 12) for _ in range(rng.randint(1, 4))]
    shares = [rng.choice([0, 0.1, 1 / 3, rng.uniform(0.1, 1)]) for _ in sizes[1:]] + [0.5]
    rng.shuffle(shares)
    counts, ends = Counter(), {}
    for index in range(500):
        dataset, earlier = locate_in_blend(index, shares)
        assert earlier == counts[dataset]
        counts[dataset] += 1
        assert all(abs(counts[n] - (index + 1) * share / sum(shares)) <= 2 for n, share in enumerate(shares))
        if counts[dataset] == sizes[dataset]:
            ends[dataset] = index + 1
    assert epoch_size(sizes, shares, "first_exhausted") == min(ends.values())
    assert epoch_size(sizes, shares, "all_exhausted") == max(ends.values())
    assert epoch_size(sizes, None, "all_exhausted") == sum(sizes)


def test_a_cap_keeps_the_same_clips_in_every_epoch(cache, bucket_cache):
    args, data = open_data(cache, bucket_cache, "--max_train_samples 3 100 --num_train_epochs 1 --eval_fraction 0")
    assert args.max_train_steps == 10
    assert set(Counter(sources(data, 30)).values()) == {3}


@pytest.mark.slow
def test_a_blended_run_logs_each_real_share(cache, bucket_cache, tmp_path):
    flags = "--dataset_probs 3,1 --stopping_strategy first_exhausted --train_batch_size 4"
    run = train(LORA, [cache, bucket_cache], tmp_path / "run", flags)
    assert column(run, "share/cache_1") == [0.75] * 3
    assert column(run, "share/cache_2") == [0.25] * 3
