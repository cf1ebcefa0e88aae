"""Condition the stock transformer on a robot's actions, as NVIDIA's action-conditioned network does."""

import dataclasses
import inspect
import logging
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import CosmosTransformer3DModel
from numpy.typing import ArrayLike
from torch import Tensor, nn

from cosmos25.errors import InputError
from cosmos25.model.clip_shape import FRAMES_PER_LATENT

logger = logging.getLogger(__name__)
FAR = 3  # A value is far outside a range once it is this many times the range's width away.
OTHER_UNITS = 15  # A degree is 57 times as many as a radian, and a millimetre 1,000 times as many as a metre.
FEW_ROWS = 4
TARGETS, CHANGES = "targets", "changes"
TIME_EMBEDDER = "action_embedder_B_D"  # These two names are NVIDIA's.
MODULATION_EMBEDDER = "action_embedder_B_3D"
EMBEDDERS = (TIME_EMBEDDER, MODULATION_EMBEDDER)
BRIDGE_SCALE = (20.0, 20.0, 20.0, 20.0, 20.0, 20.0, 1.0)  # NVIDIA's factors on position, rotation and gripper
ARGUMENTS = list(inspect.signature(CosmosTransformer3DModel.forward).parameters)[1:]


def find_grippers(actions: np.ndarray, names: Sequence[str] | None) -> np.ndarray:
    """Which columns of raw actions hold an opening or a switch. It is a setting, even where the others are changes."""
    is_switch = np.array([len(np.unique(column)) <= 2 for column in actions.T])
    is_named = ["gripper" in name.lower() for name in names or [""]]
    return is_switch | is_named


@dataclasses.dataclass(frozen=True)
class Normalizer:
    """How raw actions, states or rewards become the network's numbers.

    A number whose `std` is 0 never moved in training, and is ignored.
    """

    size: int  # of one raw action
    frame_skip: int  # the raw actions between two of the model's frames, which lie end to end
    mean: tuple[float, ...]
    std: tuple[float, ...]
    names: tuple[str, ...] | None = None
    low: tuple[float, ...] | None = None  # the range that training saw
    high: tuple[float, ...] | None = None
    type: str | None = None  # of actions: TARGETS or CHANGES, where that is known

    def __post_init__(self) -> None:
        optional = [values for values in (self.names, self.low, self.high) if values]
        lengths = {len(self.mean), len(self.std), *map(len, optional)}
        if self.frame_skip < 1 or self.size < 1 or lengths != {self.size}:
            raise ValueError("actions need a mean and a std for each of their numbers, and a frame_skip from 1 up")
        if not all(map(math.isfinite, [*self.mean, *self.std])):
            raise ValueError("the actions' mean and std must be finite")

    @property
    def width(self) -> int:
        """The numbers that the network receives for each frame."""
        return self.size * self.frame_skip

    @classmethod
    def from_scale(cls, scale: Sequence[float], frame_skip: int = 1) -> "Normalizer":
        mean = (0.0,) * len(scale)
        std = tuple(1 / factor for factor in scale)
        return cls(len(scale), frame_skip, mean, std)

    @classmethod
    def from_statistics(
        cls, raw_actions: ArrayLike, frame_skip: int = 1, scale: Sequence[float] | None = None
    ) -> "Normalizer":
        """`raw_actions` is [..., size * frame_skip]. A fixed `scale` takes the place of their statistics."""
        if scale is not None:
            return cls.from_scale(scale, frame_skip)
        rows = torch.as_tensor(raw_actions).double()
        size = rows.shape[-1] // frame_skip
        std, mean = torch.std_mean(rows.reshape(-1, size), dim=0, correction=0)
        std[std <= 1e-6 * mean.abs()] = 0  # no more than fp32's rounding
        return cls(size, frame_skip, tuple(mean.tolist()), tuple(std.tolist()))

    def rows(self, raw: ArrayLike) -> Tensor:
        """[..., n, size] at the dataset's rate, from such rows or from those of `by_frame`."""
        actions = torch.as_tensor(raw).float()
        if actions.shape[-1] not in (self.size, self.width):
            raise InputError(f"each action has {actions.shape[-1]} numbers, and this model's have {self.size}")
        if not actions.isfinite().all():
            row = actions.isfinite().logical_not().nonzero()[0, -2]
            raise InputError(f"action {row + 1} is not finite")
        return actions.unflatten(-1, (-1, self.size)).flatten(-3, -2)

    def by_frame(self, raw: ArrayLike) -> Tensor:
        """[..., frames, width]: a row for each of the model's frames."""
        actions = self.rows(raw)
        num_frames = math.ceil(actions.shape[-2] / self.frame_skip)
        actions = hold_last(actions, num_frames * self.frame_skip)  # to fill an incomplete frame
        return actions.unflatten(-2, (num_frames, self.frame_skip)).flatten(-2)

    def from_table(self, rows: np.ndarray, names: Sequence[str] | None, place: str) -> np.ndarray:
        """As `by_frame`, for rows [n, size] whose numbers may have names, and then any order."""
        rows = by_name(rows, names, self.names, place)
        try:
            return self.by_frame(rows.astype(np.float32)).numpy()
        except InputError as error:
            raise InputError(f"{place}: {error}") from error

    def columns_in(self, names: Sequence[str] | None, frame_skip: int, place: str) -> np.ndarray:
        """Where a frame's numbers are in a cache's row, which may have another order, and fewer actions to hold."""
        order = by_name(np.arange(self.size), names, self.names, place)
        held = np.arange(self.frame_skip) * frame_skip // self.frame_skip
        return (self.size * held[:, None] + order).flatten()

    def normalize(self, raw: ArrayLike) -> Tensor:
        """[..., size] or [..., width] in raw units, to fp32 of the same shape."""
        actions = torch.as_tensor(raw).float().unflatten(-1, (-1, self.size))
        gain = constant([1 / std if std else 0.0 for std in self.std], actions)
        return ((actions - constant(self.mean, actions)) * gain).flatten(-2)

    def with_range(self, raw: Tensor) -> "Normalizer":
        """The range becomes that of these values."""
        low, high = raw.reshape(-1, self.size).aminmax(dim=0)
        return dataclasses.replace(self, low=tuple(low.tolist()), high=tuple(high.tolist()))

    @property
    def bounds(self) -> Tensor:
        """[2, size]: the range or, where it is not recorded, one standard deviation to each side."""
        if self.low:
            return torch.tensor([self.low, self.high])
        mean, std = torch.tensor([self.mean, self.std])
        return torch.stack([mean - std, mean + std])

    def check_units(self, raw: Tensor, place: str, reference: str = "training", *, is_whole: bool = False) -> None:
        """Refuse values of which half the numbers are far too large or too small.

        A few small changes are normal, so those count only in something whole, such as a plan or a dataset.
        """
        values = raw.reshape(-1, self.size)
        low, high = self.bounds
        ratios = values.abs().amax(dim=0) / self.bounds.abs().amax(dim=0) if len(values) else low * 0
        is_comparable = (high > low) & (ratios > 0)
        is_outside = ((values < low) | (values > high)).all(dim=0)
        may_be_small = is_outside | (is_whole and len(values) >= FEW_ROWS)
        for is_off, word in [(ratios > OTHER_UNITS, "large"), (may_be_small & (ratios < 1 / OTHER_UNITS), "small")]:
            off = ratios[is_off & is_comparable]
            if len(off) and 2 * len(off) >= is_comparable.sum():
                factor = max(off.median(), 1 / off.median())
                raise InputError(
                    f"the numbers in {place} are {factor:.0f} times too {word} for those in {reference}. Check the"
                    " units, such as degrees and radians, or accept them with --allow_other_units"
                    " (in Python, allow_other_units=True)"
                )

    def warn_if_far(self, raw: Tensor, place: str, reference: str = "training", far: float = FAR) -> bool:
        """Name a number that lies far outside the range."""
        low, high = self.bounds
        values = raw.reshape(-1, self.size)
        distance = (values - values.clamp(low, high)).abs()
        excess = distance - far * (high - low) - 1e-5 * high.abs()
        if not (excess > 0).any():
            return False
        row, number = divmod(int(excess.argmax()), self.size)
        name = repr(self.names[number]) if self.names else f"number {number + 1}"
        logger.warning(
            f"In {place}, {name} reaches {values[row, number]:.4g}, far outside its range in {reference},"
            f" {low[number]:.4g} to {high[number]:.4g}. Check the units, and the order of the numbers"
        )
        return True


def constant(values: Sequence[float], like: Tensor) -> Tensor:
    """`new_tensor` would wait for the GPU."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def hold_last(actions: Tensor, length: int) -> Tensor:
    """[..., n, size] with its last row repeated, up to so many rows."""
    rows = torch.arange(length).clamp(max=actions.shape[-2] - 1)
    return actions[..., rows, :]


def by_name(rows: np.ndarray, names: Sequence[str] | None, expected: Sequence[str] | None, place: str) -> np.ndarray:
    """With its last axis in the expected order. It stays as it is if either side has no names."""
    if not names or not expected:
        return rows
    if sorted(names) != sorted(expected):
        raise InputError(
            f"{place} has the names {list(names)}, where {list(expected)} are expected: rename them, or"
            " remove the names to go by position"
        )
    return rows[..., [names.index(name) for name in expected]]


class ActionEmbedder(nn.Module):
    """`fc2` starts at zero, so training starts from the base model. With `fc1` at zero too, it would never learn."""

    def __init__(self, in_features: int, hidden_features: int, out_features: int, device: torch.device) -> None:
        super().__init__()
        self.fc1 = nn.Linear(in_features, hidden_features, device=device, dtype=torch.float32)
        self.fc2 = nn.Linear(hidden_features, out_features, device=device, dtype=torch.float32)
        nn.init.zeros_(self.fc2.weight)
        nn.init.zeros_(self.fc2.bias)

    def forward(self, actions: Tensor) -> Tensor:
        hidden = self.fc1(actions.to(self.fc1.weight.dtype))
        return self.fc2(F.gelu(hidden, approximate="tanh"))


class ActionHooks:
    """Carries one call's actions from the transformer's arguments to its time embedding.

    The hooks are methods and not closures, so that a copy of the model gets hooks of its own.
    """

    call: tuple[nn.Module, Tensor, Tensor | None]  # the transformer, its actions, and its condition mask

    def take_actions(self, transformer: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        inputs = dict(zip(ARGUMENTS, args, strict=False)) | kwargs
        actions = inputs.pop("actions", None)
        batch, _, frames = inputs["hidden_states"].shape[:3]
        expected = [batch, (frames - 1) * FRAMES_PER_LATENT, action_width(transformer)]
        if actions is None or list(actions.shape) != expected:
            given = "none" if actions is None else list(actions.shape)
            raise ValueError(f"this model needs `actions=` of shape {expected}, and was given {given}")
        self.call = transformer, actions, inputs.get("condition_mask")
        # Only with a timestep for each frame does the model embed the frames one by one.
        timestep = inputs["timestep"]
        inputs["timestep"] = timestep.reshape(len(timestep), 1, -1, 1, 1).expand(batch, 1, frames, 1, 1)
        return (), inputs

    def add_before_norm(self, norm: nn.Module, args: tuple[Tensor]) -> Tensor:
        return self._add(TIME_EMBEDDER, args[0])

    def add_to_modulation(self, t_embedder: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        return self._add(MODULATION_EMBEDDER, output)

    def forget_actions(self, *_: object) -> None:
        vars(self).pop("call", None)

    def _add(self, embedder: str, time: Tensor) -> Tensor:
        transformer, actions, condition_mask = self.call
        by_latent_frame = actions.to(time.device).unflatten(1, (-1, FRAMES_PER_LATENT)).flatten(2)
        rows = transformer.get_submodule(embedder)(by_latent_frame)
        rows = F.pad(rows, (0, 0, 1, 0))  # no action leads to the first frame
        if condition_mask is not None:
            rows = rows * (1 - condition_mask[:, 0, :, 0, :1].to(rows))
        return time + rows.reshape(time.shape).to(time.dtype)


def add_action_embedder(transformer: CosmosTransformer3DModel, action_width: int) -> None:
    """From now on the transformer needs `actions=`: [batch, frames - 1, action_width], normalised."""
    width = transformer.config.num_attention_heads * transformer.config.attention_head_dim
    device = transformer.time_embed.norm.weight.device
    for name, out_features in zip(EMBEDDERS, (width, 3 * width), strict=True):
        transformer.add_module(name, ActionEmbedder(FRAMES_PER_LATENT * action_width, 4 * width, out_features, device))
    hooks = ActionHooks()
    transformer.register_forward_pre_hook(hooks.take_actions, with_kwargs=True)
    transformer.register_forward_hook(hooks.forget_actions, always_call=True)
    transformer.time_embed.norm.register_forward_pre_hook(hooks.add_before_norm)
    transformer.time_embed.t_embedder.register_forward_hook(hooks.add_to_modulation)


def action_width(transformer: CosmosTransformer3DModel) -> int:
    """The numbers that a model takes for each frame: 0 for one without actions."""
    embedder = getattr(transformer, TIME_EMBEDDER, None)
    return 0 if embedder is None else embedder.fc1.in_features // FRAMES_PER_LATENT


def example_inputs(
    transformer: CosmosTransformer3DModel, batch: int, latent_frames: int, device: torch.device | str
) -> dict[str, Tensor]:
    """What a model needs beyond the stock arguments, to be counted or checked without data."""
    width = action_width(transformer)
    if not width:
        return {}
    return {"actions": torch.zeros(batch, (latent_frames - 1) * FRAMES_PER_LATENT, width, device=device)}
