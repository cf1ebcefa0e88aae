"""A LoRA as plain tensors: its strength layer by layer, and what it makes of a weight."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from peft.utils.other import get_pattern_key
from torch import Tensor
from tqdm import tqdm

from cosmos25.errors import InputError

Tensors = dict[str, Tensor]
Shapes = dict[str, torch.Size]
DOWN, UP, MAGNITUDE = "lora_A.weight", "lora_B.weight", "lora_magnitude_vector"


def _principal_part(weight: Tensor, rank: int, strength: float) -> tuple[Tensor, Tensor]:
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    return left[:, :rank] * values[:rank], right[:rank]


def _orthonormal_part(weight: Tensor, rank: int, strength: float) -> tuple[Tensor, Tensor]:
    basis, coefficients = torch.linalg.qr(weight)
    return basis[:, :rank] * strength, coefficients[:rank]


# These initialisers move a part of each weight, up @ down, from the base into the adapter.
BASE_PARTS = {"pissa": _principal_part, "olora": _orthonormal_part}


@dataclass
class Adapter:
    tensors: Tensors  # under Diffusers' names, without "transformer."
    config: dict[str, Any]  # PEFT's LoraConfig

    @classmethod
    def from_alphas(cls, tensors: Tensors, alphas: dict[str, float]) -> "Adapter":
        """An adapter whose file had no config. `alphas` has an entry for each layer."""
        ranks = {layer: len(tensors[f"{layer}.{DOWN}"]) for layer in alphas}
        rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
        config = _layer_settings(ranks, alphas, rank, alpha)
        config["use_dora"] = any(key.endswith(MAGNITUDE) for key in tensors)
        return cls(tensors, config)

    @property
    def layers(self) -> list[str]:
        return sorted({key.partition(".lora_")[0] for key in self.tensors})

    def rank(self, layer: str) -> int:
        return self._setting("r", "rank_pattern", layer)

    def strength(self, layer: str) -> float:
        """The factor on up @ down."""
        rank, alpha = self.rank(layer), self._setting("lora_alpha", "alpha_pattern", layer)
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def scaled(self, scale: float) -> "Adapter":
        """As Diffusers' `set_adapters` scales it."""
        alphas = {pattern: alpha * scale for pattern, alpha in (self.config.get("alpha_pattern") or {}).items()}
        return Adapter(
            self.tensors, self.config | {"lora_alpha": self.config["lora_alpha"] * scale, "alpha_pattern": alphas}
        )

    def renamed_from(self, old_names: dict[str, str]) -> "Adapter":
        """For a config that still names each layer as `old_names` does."""
        ranks = {layer: self.rank(old) for layer, old in old_names.items()}
        alphas = {layer: self._setting("lora_alpha", "alpha_pattern", old) for layer, old in old_names.items()}
        settings = _layer_settings(ranks, alphas, self.config["r"], self.config["lora_alpha"])
        settings |= dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
        return Adapter(self.tensors, self.config | settings)

    @property
    def changes_base(self) -> bool:
        return str(self.config.get("init_lora_weights")).lower() in BASE_PARTS

    def on_unchanged_base(self, base: Tensors) -> "Adapter":
        """A plain LoRA of twice the rank, whose second half subtracts what the initialiser took from the base."""
        taken_part = BASE_PARTS[self.config["init_lora_weights"].lower()]
        tensors = dict(self.tensors)
        for layer in tqdm(self.layers, "decomposing the base's weights", leave=False, disable=None):
            strength = self.strength(layer)
            up, down = taken_part(base[f"{layer}.weight"].float(), self.rank(layer), strength)
            tensors[f"{layer}.{UP}"] = torch.cat([tensors[f"{layer}.{UP}"].float() * strength, -up], dim=1)
            tensors[f"{layer}.{DOWN}"] = torch.cat([tensors[f"{layer}.{DOWN}"].float(), down])
        return Adapter.from_alphas(tensors, {layer: 2 * self.rank(layer) for layer in self.layers})

    def shapes_for(self, model_shapes: Shapes) -> Shapes:
        """The tensors that this adapter must have, to suit its config and this model."""
        shapes = {}
        for layer in self.layers:
            if len(shape := model_shapes.get(f"{layer}.weight", torch.Size())) == 2:
                shapes[f"{layer}.{DOWN}"] = torch.Size([self.rank(layer), shape[1]])
                shapes[f"{layer}.{UP}"] = torch.Size([shape[0], self.rank(layer)])
                if self.config.get("use_dora"):
                    shapes[f"{layer}.{MAGNITUDE}"] = shape[:1]
        return shapes

    def merged(self, key: str, weight: Tensor) -> Tensor:
        """The model's tensor `key` with the adapter folded in: fp32 if it changes."""
        layer = key.removesuffix(".weight")
        if f"{layer}.{DOWN}" not in self.tensors:
            return weight
        up, down = self.tensors[f"{layer}.{UP}"].float(), self.tensors[f"{layer}.{DOWN}"].float()
        weight = torch.addmm(weight.float(), up, down, alpha=self.strength(layer))
        if self.config.get("use_dora"):
            weight *= (self.tensors[f"{layer}.{MAGNITUDE}"].float() / weight.norm(dim=1))[:, None]
        return weight

    def _setting(self, name: str, exceptions: str, layer: str) -> Any:
        patterns = self.config.get(exceptions) or {}
        return patterns.get(get_pattern_key(patterns.keys(), layer), self.config[name])


def _layer_settings(ranks: dict[str, int], alphas: dict[str, float], rank: int, alpha: float) -> dict[str, object]:
    """The part of a config that lists the layers, and those whose rank or alpha is not the usual one."""
    return {
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(alphas),
        "rank_pattern": {f"^{layer}": value for layer, value in ranks.items() if value != rank},
        "alpha_pattern": {f"^{layer}": value for layer, value in alphas.items() if value != alpha},
    }


def add_adapters(adapters: list[Adapter]) -> Adapter:
    """The sum of LoRAs is one LoRA, with their ranks side by side and their strengths folded in."""
    if len(adapters) == 1:
        return adapters[0]
    if any(adapter.config.get("use_dora") for adapter in adapters):
        raise InputError(
            "a DoRA cannot be stacked with another adapter: run `export.py --format merged` on it, and stack on that"
        )
    tensors, ranks = {}, {}
    for layer in sorted({layer for adapter in adapters for layer in adapter.layers}):
        present = [adapter for adapter in adapters if f"{layer}.{UP}" in adapter.tensors]
        ups = [adapter.tensors[f"{layer}.{UP}"].float() * adapter.strength(layer) for adapter in present]
        tensors[f"{layer}.{UP}"] = torch.cat(ups, dim=1)
        tensors[f"{layer}.{DOWN}"] = torch.cat([adapter.tensors[f"{layer}.{DOWN}"].float() for adapter in present])
        ranks[layer] = float(len(tensors[f"{layer}.{DOWN}"]))
    return Adapter.from_alphas(tensors, ranks)
