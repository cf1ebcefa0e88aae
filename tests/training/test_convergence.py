"""The convergence benchmark: its arithmetic, and that each idea is what it says."""

import math
from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from runs import reset_accelerate, words

import train_cosmos25_t2w_lora as trainer
from benchmarks import convergence, convergence_ideas
from benchmarks.convergence import Outcome


def test_tuning_walks_to_the_best_learning_rate():
    for start in (1 / 64, 1, 64):
        assert convergence.tune(lambda value: abs(math.log(value / 3.5)), start) == 4


def test_flops_are_read_off_a_power_law():
    curve = [Outcome(100, 1.0), Outcome(400, 0.5), Outcome(800, 0.25)]
    found = [convergence.flops_to_reach(target, curve) for target in (2, 0.5**0.5, 0.5, 0.125)]
    assert found == pytest.approx([25, 200, 400, 1600])
    assert convergence.flops_to_reach(0.5, [Outcome(100, 1.0), Outcome(200, 1.1)]) == math.inf


@pytest.mark.parametrize("gain", [0.8, 1, 1.5, 3])
def test_a_known_gain_is_found(gain):
    def runs(idea, learning_rate, steps, seed):
        worth, best = (1, 1e-3) if idea == "baseline" else (gain, 4e-3)
        return Outcome(steps * 10**9, (1 + seed + abs(math.log(learning_rate / best))) / (worth * steps) ** 0.3)

    _, learning_rate, _, flops, found = convergence.study(runs, "idea")
    assert (learning_rate, found) == ("0.004", f"{gain:.2f}× ({gain:.2f} to {gain:.2f})")
    assert ("extrapolated" in flops) == (gain < 1)


def test_stratified_sigmas_are_even_and_keep_the_distribution():
    rng = np.random.default_rng(0)
    quartiles = np.quantile([trainer.draw_sigma(rng, 5.0, 0.0) for _ in range(20_000)], [0.25, 0.5, 0.75])
    in_a_run = [convergence_ideas.stratified_sigma(0, index, 5.0) for index in range(400)]
    over_seeds = [convergence_ideas.stratified_sigma(seed, 7, 5.0) for seed in range(20_000)]
    for sigmas in (in_a_run, over_seeds):
        assert np.quantile(sigmas, [0.25, 0.5, 0.75]) == pytest.approx(quartiles, abs=0.01)
    assert all(len(set(eight)) == 4 for eight in np.searchsorted(quartiles, in_a_run).reshape(-1, 8))


def test_short_clips_grow_with_their_actions_and_held_out_ones_stay_whole():
    files = {"latents": torch.randn(16, 13, 4, 4), "text": torch.zeros(512, 32)}
    cache = SimpleNamespace(read=lambda _: files, read_extra=lambda _: {"actions": torch.zeros(48, 2)})
    args = Namespace(
        cfg_dropout=0, conditional_frame_probs=[0, 1, 0], flow_shift=5, high_sigma_prob=0, max_train_steps=10
    )
    load_sample = convergence_ideas.short_clips_first(trainer)["load_sample"]
    row = {"latent_file": "", "text_files": [""], "source": ""}
    for place, frames in [({"step": 1}, 4), ({"step": 5}, 9), ({"step": 10}, 13), ({"step": 1, "sigma": 0.3}, 13)]:
        sample = load_sample(cache, row | place, np.random.default_rng(0), args)
        assert torch.equal(sample["latents"], files["latents"][:, :frames])
        assert len(sample["extra"]["actions"]) == 4 * (frames - 1)


@pytest.mark.slow
def test_every_idea_changes_a_real_run_and_its_work_is_counted(cache):
    flags = words("--dataset_name", cache, "--max_train_steps 3 --rank 2 --learning_rate 1e-2")
    flags += words("--train_batch_size 1 --max_eval_samples 1")
    ideas = {name: idea for name, idea in convergence.IDEAS.items() if name != "muon" or hasattr(torch.optim, "Muon")}
    stock, pass_flops = dict(vars(trainer)), {}
    reset_accelerate()
    found = {name: convergence.train(idea, flags, pass_flops) for name, idea in ideas.items()}
    assert len({each["eval_loss"] for each in found.values()}) == len(ideas) and vars(trainer) == stock
    by_frames = {shape[2]: flops for shape, flops in pass_flops.items()}
    assert found["baseline"]["flops"] == found["lora_plus"]["flops"] == 3 * by_frames[3]
    assert found["short_clips_first"]["flops"] == by_frames[1] + by_frames[2] + by_frames[3] < 3 * by_frames[3]
    assert "muon" not in found or found["muon"]["flops"] > found["baseline"]["flops"]
