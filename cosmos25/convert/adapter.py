"""A LoRA as plain tensors: its strength layer by layer, and what it makes of a weight."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

import torch
from peft.utils.other import get_pattern_key
from torch import Tensor
from tqdm import tqdm

from cosmos25.errors import InputError

Tensors = dict[str, Tensor]
Shapes = dict[str, torch.Size]
DOWN = "lora_A.weight"
UP = "lora_B.weight"
MAGNITUDE = "lora_magnitude_vector"


class AdapterConfig(TypedDict, total=False):
    """The arguments of PEFT's LoraConfig that matter here. A file's others are carried along."""

    r: int
    lora_alpha: float
    rank_pattern: dict[str, int] | None
    alpha_pattern: dict[str, float] | None
    use_dora: bool
    use_rslora: bool
    init_lora_weights: bool | str
    target_modules: list[str]
    exclude_modules: list[str] | None
    layers_to_transform: list[int] | None
    layers_pattern: list[str] | None


def _principal_part(weight: Tensor, rank: int, strength: float) -> tuple[Tensor, Tensor]:
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    return left[:, :rank] * values[:rank], right[:rank]


def _orthonormal_part(weight: Tensor, rank: int, strength: float) -> tuple[Tensor, Tensor]:
    basis, coefficients = torch.linalg.qr(weight)
    return basis[:, :rank] * strength, coefficients[:rank]


# These initialisers move a part of each weight, up @ down, from the base into the adapter.
BASE_PARTS = {"pissa": _principal_part, "olora": _orthonormal_part}


def layer_of(key: str) -> str:
    """The layer that one of an adapter's tensors belongs to."""
    return key.partition(".lora_")[0]


@dataclass
class Adapter:
    tensors: Tensors  # under Diffusers' names, without "transformer."
    config: AdapterConfig
    is_alpha_guessed: bool = False

    @classmethod
    def from_alphas(cls, tensors: Tensors, alphas: Mapping[str, float]) -> "Adapter":
        """An adapter whose file had no config. `alphas` has an entry for each layer."""
        ranks = {layer: len(tensors[f"{layer}.{DOWN}"]) for layer in alphas}
        first = next(iter(alphas))
        config = _config_of_layers(ranks, alphas, ranks[first], alphas[first])
        config["use_dora"] = any(key.endswith(MAGNITUDE) for key in tensors)
        return cls(tensors, config)

    @property
    def layers(self) -> list[str]:
        return sorted({layer_of(key) for key in self.tensors})

    @property
    def is_dora(self) -> bool:
        return bool(self.config.get("use_dora"))

    @property
    def changes_base(self) -> bool:
        return self._initializer in BASE_PARTS

    @property
    def _initializer(self) -> str:
        return str(self.config.get("init_lora_weights")).lower()

    def rank(self, layer: str) -> int:
        patterns = self.config.get("rank_pattern") or {}
        return patterns.get(get_pattern_key(patterns.keys(), layer), self.config["r"])

    def alpha(self, layer: str) -> float:
        patterns = self.config.get("alpha_pattern") or {}
        return patterns.get(get_pattern_key(patterns.keys(), layer), self.config["lora_alpha"])

    def strength(self, layer: str) -> float:
        """The factor on up @ down."""
        if self.config.get("use_rslora"):
            return self.alpha(layer) / math.sqrt(self.rank(layer))
        return self.alpha(layer) / self.rank(layer)

    def up(self, layer: str) -> Tensor:
        return self.tensors[f"{layer}.{UP}"].float()

    def down(self, layer: str) -> Tensor:
        return self.tensors[f"{layer}.{DOWN}"].float()

    def scaled(self, scale: float) -> "Adapter":
        """As Diffusers' `set_adapters` scales it."""
        config = self.config.copy()
        patterns = config.get("alpha_pattern") or {}
        config["lora_alpha"] *= scale
        config["alpha_pattern"] = {pattern: alpha * scale for pattern, alpha in patterns.items()}
        return Adapter(self.tensors, config)

    def renamed_from(self, old_names: dict[str, str]) -> "Adapter":
        """For a config that still names each layer as `old_names` does."""
        ranks = {layer: self.rank(old) for layer, old in old_names.items()}
        alphas = {layer: self.alpha(old) for layer, old in old_names.items()}
        config = self.config | _config_of_layers(ranks, alphas, self.config["r"], self.config["lora_alpha"])
        config |= AdapterConfig(exclude_modules=None, layers_to_transform=None, layers_pattern=None)
        return Adapter(self.tensors, config)

    def on_unchanged_base(self, base: Tensors) -> "Adapter":
        """A plain LoRA of twice the rank, whose second half subtracts what the initialiser took from the base."""
        taken_part = BASE_PARTS[self._initializer]
        tensors = dict(self.tensors)
        for layer in tqdm(self.layers, "decomposing the base's weights", leave=False, disable=None):
            strength = self.strength(layer)
            up, down = taken_part(base[f"{layer}.weight"].float(), self.rank(layer), strength)
            tensors[f"{layer}.{UP}"] = torch.cat([self.up(layer) * strength, -up], dim=1)
            tensors[f"{layer}.{DOWN}"] = torch.cat([self.down(layer), down])
        return Adapter.from_alphas(tensors, {layer: 2 * self.rank(layer) for layer in self.layers})

    def shapes_for(self, model_shapes: Shapes) -> Shapes:
        """The tensors that this adapter must have, to suit its config and this model."""
        shapes = {}
        for layer in self.layers:
            weight_shape = model_shapes.get(f"{layer}.weight", torch.Size())
            if len(weight_shape) != 2:
                continue
            out_features, in_features = weight_shape
            shapes[f"{layer}.{DOWN}"] = torch.Size([self.rank(layer), in_features])
            shapes[f"{layer}.{UP}"] = torch.Size([out_features, self.rank(layer)])
            if self.is_dora:
                shapes[f"{layer}.{MAGNITUDE}"] = torch.Size([out_features])
        return shapes

    def merged(self, key: str, weight: Tensor) -> Tensor:
        """The model's tensor `key` with the adapter folded in: fp32 if it changes."""
        layer = key.removesuffix(".weight")
        if f"{layer}.{DOWN}" not in self.tensors:
            return weight
        weight = torch.addmm(weight.float(), self.up(layer), self.down(layer), alpha=self.strength(layer))
        if self.is_dora:
            magnitude = self.tensors[f"{layer}.{MAGNITUDE}"].float()
            weight *= (magnitude / weight.norm(dim=1))[:, None]
        return weight


def _config_of_layers(ranks: Mapping[str, int], alphas: Mapping[str, float], rank: int, alpha: float) -> AdapterConfig:
    """The part of a config that lists the layers, and those whose rank or alpha is not the usual one."""
    return AdapterConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=sorted(alphas),
        rank_pattern={f"^{layer}": value for layer, value in ranks.items() if value != rank},
        alpha_pattern={f"^{layer}": value for layer, value in alphas.items() if value != alpha},
    )


def add_adapters(adapters: list[Adapter]) -> Adapter:
    """The sum of LoRAs is one LoRA, with their ranks side by side and their strengths folded in."""
    if len(adapters) == 1:
        return adapters[0]
    if any(adapter.is_dora for adapter in adapters):
        raise InputError(
            "a DoRA cannot be stacked with another adapter: run `export.py --format merged` on it, and stack on that"
        )
    tensors = {}
    alphas = {}
    for layer in sorted({layer for adapter in adapters for layer in adapter.layers}):
        present = [adapter for adapter in adapters if f"{layer}.{UP}" in adapter.tensors]
        down = torch.cat([adapter.down(layer) for adapter in present])
        tensors[f"{layer}.{UP}"] = torch.cat([adapter.up(layer) * adapter.strength(layer) for adapter in present], 1)
        tensors[f"{layer}.{DOWN}"] = down
        alphas[layer] = float(len(down))  # the rank, for a strength of 1
    return Adapter.from_alphas(tensors, alphas)
