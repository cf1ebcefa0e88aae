"""Ways to the same held-out loss with less work, each as an edit of the LoRA trainer: new functions for its own."""

import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Edit = Callable[[Any], dict[str, Callable[..., Any]]]
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
LORA_PLUS_RATIO = 16
STAGES = ((0.4, 1 / 3), (0.75, 2 / 3), (1.0, 1.0))  # until this share of the run, this share of the latent frames


def is_held_out(row: dict[str, Any]) -> bool:
    return "sigma" in row


def short_clips_first(trainer: Any) -> dict[str, Callable[..., Any]]:
    """The VAE is causal, so a prefix of the latents is a valid clip."""
    stock = trainer.load_sample

    def load_sample(cache: Any, row: Any, rng: np.random.Generator, args: Any) -> Any:
        sample = stock(cache, row, rng, args)
        if is_held_out(row):
            return sample
        share = next((share for end, share in STAGES if row["step"] <= end * args.max_train_steps), 1.0)
        frames = max(round(share * sample["latents"].shape[1]), int(sample["clean"].sum()) + 1)
        sample |= {name: sample[name][:, :frames] for name in ("latents", "noise", "clean")}
        if "actions" in sample["extra"]:
            sample["extra"]["actions"] = sample["extra"]["actions"][: 4 * (frames - 1)]
        return sample

    return {"load_sample": load_sample}


def stratified_sigma(seed: int, index: int, shift: float) -> float:
    """Consecutive samples spread evenly over the quantiles, and a random offset keeps each one's distribution."""
    quantile = (np.random.default_rng([seed, 3]).random() + index * GOLDEN_RATIO) % 1
    u = 1 / (1 + math.exp(-statistics.NormalDist().inv_cdf(quantile)))
    return shift * u / (1 + (shift - 1) * u)


def stratified_sigmas(trainer: Any) -> dict[str, Callable[..., Any]]:
    """After the low-discrepancy sampler of Kingma et al., Variational Diffusion Models (2021)."""
    stock = trainer.load_sample

    def load_sample(cache: Any, row: Any, rng: np.random.Generator, args: Any) -> Any:
        return stock(cache, {"sigma": stratified_sigma(args.seed, row["index"], args.flow_shift)} | row, rng, args)

    return {"load_sample": load_sample}


def lora_plus(trainer: Any) -> dict[str, Callable[..., Any]]:
    """Hayou et al., LoRA+ (2024): B learns 16 times as fast as A. Other weights lie midway, at the learning rate."""
    stock = trainer.make_optimizer

    def make_optimizer(model: Any, args: Any) -> Any:
        optimizer = stock(model, args)
        (whole,) = optimizer.param_groups
        optimizer.param_groups.clear()
        powers = {each: (".lora_B." in name) - (".lora_A." in name) for name, each in model.named_parameters()}
        for power in sorted({powers[each] for each in whole["params"]}):
            parameters = [each for each in whole["params"] if powers[each] == power]
            optimizer.add_param_group({"params": parameters, "lr": whole["lr"] * LORA_PLUS_RATIO ** (power / 2)})
        return optimizer

    return {"make_optimizer": make_optimizer}


def muon(trainer: Any) -> dict[str, Callable[..., Any]]:
    """Jordan et al., Muon (2024), on the adapter's matrices, with AdamW's size of update as in Liu et al. (2025).

    It needs torch 2.9.
    """
    stock = trainer.make_optimizer

    def make_optimizer(model: Any, args: Any) -> Any:
        adamw = stock(model, args)
        matrices = {each for name, each in model.named_parameters() if ".lora_" in name}
        groups = [{"params": [each for each in group["params"] if each in matrices]} for group in adamw.param_groups]
        inner = torch.optim.Muon(groups, weight_decay=args.adam_weight_decay, adjust_lr_fn="match_rms_adamw")

        def step_matrices(*_: Any) -> None:
            for ours, scheduled in zip(inner.param_groups, adamw.param_groups, strict=True):
                ours["lr"] = scheduled["lr"]
            inner.step()
            inner.zero_grad()  # AdamW passes over what has no gradient.

        adamw.register_step_pre_hook(step_matrices)
        return adamw

    return {"make_optimizer": make_optimizer}
