"""Predict a robot's state, reward and success for each frame, from the latents, the last state and the actions."""

import math

import torch
import torch.nn.functional as F
from diffusers import CosmosTransformer3DModel
from torch import Tensor, nn

from cosmos25.model.actions import EMBEDDERS, Normalizer, add_action_embedder, constant
from cosmos25.model.clip_shape import FRAMES_PER_LATENT, LATENT_CHANNELS

HEAD = "outcome_head"  # its name in the transformer
ROBOT_MODULES = (*EMBEDDERS, HEAD)
WIDTH = 256
CHANNELS = 32  # of the picture's features
GRID = 4  # The features are pooled to this many cells a side.
LOSS_WEIGHT = 0.1  # of each term, so that neither outweighs the picture's in clipping or in choosing the best step
SERVO_SPEED = 20  # Its gains must reach 1 within a short run, at a LoRA's learning rate.
NOISE = 0.1  # Predicted latents and states are inexact, so the true ones are noised in training.


class OutcomeHead(nn.Module):
    """An outcome is a frame's state and then its reward in the dataset's units, and then the logit of success.

    Without rewards, that one is 0, and without successes the logit is -1.
    """

    def __init__(
        self, actions: Normalizer, states: Normalizer | None, rewards: Normalizer | None, successes: Normalizer | None
    ) -> None:
        super().__init__()
        self.actions = actions
        self.states = states
        self.rewards = rewards
        state_size = states.size if states else 0
        # Saved weights have these names, and checkpoints this order.
        self.see = nn.Conv2d(LATENT_CHANNELS, CHANNELS, kernel_size=3, padding=1)
        self.from_pictures = nn.Linear(3 * CHANNELS * GRID**2, FRAMES_PER_LATENT * WIDTH)
        self.from_numbers = nn.Linear(state_size + 2 * actions.width + 1, WIDTH)
        self.mlp = nn.Sequential(nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, state_size + 1))
        for parameter in self.mlp[-1].parameters():  # It starts at the last state and the mean reward.
            nn.init.zeros_(parameter)
        self.servo = nn.Parameter(torch.zeros(2, state_size)) if state_size == actions.size else None
        self.success = None
        if successes:
            rate = min(max(successes.mean[0], 1e-4), 1 - 1e-4)
            self.success_weight = math.sqrt((1 - rate) / rate)  # An episode may have one frame of success.
            self.success = nn.Linear(WIDTH, 1)
            nn.init.zeros_(self.success.weight)
            nn.init.constant_(self.success.bias, min(-math.log(self.success_weight), -1))

    @property
    def device(self) -> torch.device:
        return self.see.weight.device

    def forward(self, latents: Tensor, num_given: Tensor, actions: Tensor, state: Tensor) -> Tensor:
        """[batch, frames - 1, size + 2]. `num_given` counts each clip's clean frames, and `state` is at the last."""
        is_new = _is_new(num_given, actions.shape[1])
        actions = actions * is_new  # Those that led to clean frames are not known in a rollout.
        hidden = self._embed_pictures(latents, num_given) + self._embed_numbers(state, actions, is_new)

        mean_reward = state.new_full((len(state), 1), self.rewards.mean[0] if self.rewards else 0)
        start = torch.cat([state, mean_reward], dim=-1)
        features = self.mlp[:-1](hidden)
        outcomes = start[:, None] + self.mlp[-1](features).float() * self._std(state)
        if self.servo is not None:
            outcomes = outcomes + F.pad(self._servo_motion(self.servo, state, actions, is_new), (0, 1))
        if self.success is None:
            return F.pad(outcomes, (0, 1), value=-1)
        return torch.cat([outcomes, self.success(features).float()], dim=-1)

    def in_trained_range(self, outcomes: Tensor) -> Tensor:
        """No reward lies outside the range that training saw."""
        if not (self.rewards and self.rewards.low and self.rewards.high):
            return outcomes
        states, rewards, logits = outcomes.tensor_split([-2, -1], dim=-1)
        return torch.cat([states, rewards.clamp(self.rewards.low[0], self.rewards.high[0]), logits], dim=-1)

    def add_terms(self, loss: Tensor | dict[str, Tensor], batch: dict) -> dict[str, Tensor]:
        """The trainer's loss with the squared errors of the state and the reward, in standard deviations."""
        latents = batch["latents"]
        extra = batch["extra"]
        batch_size, num_actions = extra["actions"].shape[:2]
        states = extra["states"] if self.states else latents.new_zeros(batch_size, num_actions + 1, 0)
        rewards = extra["rewards"] if self.rewards else latents.new_zeros(batch_size, num_actions, 1)
        num_clean_latents = batch["clean"].flatten(1).sum(dim=1)
        num_given = (FRAMES_PER_LATENT * (num_clean_latents - 1) + 1).clamp(min=1)

        std = self._std(latents)
        noise = (NOISE if self.training else 0.0) * batch["noise"]
        state = states[torch.arange(batch_size, device=states.device), num_given - 1]
        state = state + std[:-1] * noise.flatten(1)[:, : state.shape[1]]
        predicted = self(latents + noise, num_given, extra["actions"], state)

        is_new = _is_new(num_given, num_actions)
        error = predicted[..., :-1] - torch.cat([states[:, 1:], rewards], dim=-1)
        error = is_new * error / std.where(std > 0, torch.inf)
        error = LOSS_WEIGHT * error.square().sum(dim=1) / is_new.sum(dim=1)
        terms = dict(loss) if isinstance(loss, dict) else {"flow": loss}
        if self.states:
            terms["state"] = error[:, :-1].mean(dim=1)
        if self.rewards:
            terms["reward"] = error[:, -1]
        if self.success is not None:
            weights = is_new * (1 + (self.success_weight - 1) * extra["successes"])
            errors = F.binary_cross_entropy_with_logits(predicted[..., -1:], extra["successes"], reduction="none")
            terms["success"] = LOSS_WEIGHT * (weights * errors).sum(dim=(1, 2)) / is_new.sum(dim=(1, 2))
        return terms

    def _embed_pictures(self, latents: Tensor, num_given: Tensor) -> Tensor:
        """For each frame, from its own latents, those before, and the last clean ones."""
        batch_size, _, num_latent_frames = latents.shape[:3]
        pictures = latents.to(self.see.weight).transpose(1, 2).flatten(0, 1)
        features = F.adaptive_avg_pool2d(F.gelu(self.see(pictures)), GRID)
        features = features.view(batch_size, num_latent_frames, -1)
        last_clean = features.take_along_dim((num_given // FRAMES_PER_LATENT).view(-1, 1, 1), dim=1)
        joined = torch.cat([features[:, 1:], features[:, :-1], last_clean.expand_as(features[:, 1:])], dim=-1)
        return self.from_pictures(joined).view(batch_size, -1, WIDTH)

    def _embed_numbers(self, state: Tensor, actions: Tensor, is_new: Tensor) -> Tensor:
        """For each frame, from the first state, its own action, and the sum and the count of the actions so far."""
        normalized_state = self.states.normalize(state) if self.states else state
        each_state = normalized_state[:, None].expand(-1, actions.shape[1], -1)
        so_far = torch.cat([actions, is_new], dim=-1).cumsum(dim=1) / FRAMES_PER_LATENT
        numbers = torch.cat([each_state, actions, so_far], dim=-1)
        return self.from_numbers(numbers.to(self.see.weight))

    def _servo_motion(self, servo: Tensor, state: Tensor, actions: Tensor, is_new: Tensor) -> Tensor:
        """Where each number of the state has its own action, that is nearly always its target or its next move.

        Learning which takes a few episodes, where the MLP needs hundreds.
        """
        raw = actions.unflatten(-1, (-1, self.actions.size)) * constant(self.actions.std, state)
        raw = raw + constant(self.actions.mean, state)
        to_target = raw[:, :, -1] - state[:, None]
        moved = (raw.sum(dim=2) * is_new).cumsum(dim=1)
        gains = SERVO_SPEED * servo.float()
        return gains[0] * to_target + gains[1] * moved

    def _std(self, like: Tensor) -> Tensor:
        """Of each number of an outcome. One that never moved has 0, and so stays where it is."""
        of_states = self.states.std if self.states else ()
        of_reward = self.rewards.std if self.rewards else (0,)
        return constant([*of_states, *of_reward], like)


def _is_new(num_given: Tensor, count: int) -> Tensor:
    """[batch, count, 1]: whether each frame after the first is one to predict."""
    frame_numbers = torch.arange(1, count + 1, device=num_given.device)
    return (frame_numbers >= num_given[:, None])[..., None]


def add_robot_modules(
    transformer: CosmosTransformer3DModel,
    actions: Normalizer | None = None,
    states: Normalizer | None = None,
    rewards: Normalizer | None = None,
    successes: Normalizer | None = None,
) -> None:
    if not actions:
        return
    add_action_embedder(transformer, actions.width)
    if states or rewards or successes:
        device = transformer.time_embed.norm.weight.device
        transformer.add_module(HEAD, OutcomeHead(actions, states, rewards, successes).to(device))
