"""Predict a robot's state and reward for each frame, from the video's latents, the last state and the actions."""

import torch
import torch.nn.functional as F
from diffusers import CosmosTransformer3DModel
from torch import Tensor, nn

from cosmos25.model.actions import EMBEDDERS, Normalizer, add_action_embedder
from cosmos25.model.clip_shape import FRAMES_PER_LATENT

HEAD = "outcome_head"  # its name in the transformer
ROBOT_MODULES = (*EMBEDDERS, HEAD)
WIDTH = 256
CHANNELS, GRID = 32, 4  # of the picture's features
WEIGHT = 0.1  # of each term, so that neither outweighs the picture's in clipping or in choosing the best step
SERVO_SPEED = 20  # Its gains must reach 1 within a short run, at a LoRA's learning rate.
NOISE = 0.1  # Predicted latents and states are inexact, so the true ones are noised in training.


class OutcomeHead(nn.Module):
    """An outcome is a frame's state and then its reward, in the dataset's units. Without rewards, that is 0."""

    def __init__(self, actions: Normalizer, states: Normalizer | None, rewards: Normalizer | None) -> None:
        super().__init__()
        self.actions, self.states, self.rewards = actions, states, rewards
        size = states.size if states else 0
        self.see = nn.Conv2d(16, CHANNELS, kernel_size=3, padding=1)
        self.from_pictures = nn.Linear(3 * CHANNELS * GRID**2, FRAMES_PER_LATENT * WIDTH)
        self.from_numbers = nn.Linear(size + 2 * actions.width + 1, WIDTH)
        self.mlp = nn.Sequential(nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, size + 1))
        for parameter in self.mlp[-1].parameters():  # It starts at the last state and the mean reward.
            nn.init.zeros_(parameter)
        self.servo = nn.Parameter(torch.zeros(2, size)) if size == actions.size else None

    def forward(self, latents: Tensor, given: Tensor, actions: Tensor, state: Tensor) -> Tensor:
        """[batch, frames - 1, size + 1]. `given` counts each clip's clean frames, and `state` is at the last one."""
        weight = self.see.weight
        seen = F.adaptive_avg_pool2d(F.gelu(self.see(latents.to(weight).transpose(1, 2).flatten(0, 1))), GRID)
        seen = seen.view(len(latents), latents.shape[2], -1)
        last_clean = seen.take_along_dim((given // FRAMES_PER_LATENT).view(-1, 1, 1), dim=1)
        pictures = torch.cat([seen[:, 1:], seen[:, :-1], last_clean.expand_as(seen[:, 1:])], dim=-1)

        is_new = new_frames(given, actions.shape[1])
        actions = actions * is_new  # Those that led to clean frames are not known in a rollout.
        start = self.states.normalize(state) if self.states else state
        so_far = torch.cat([actions, is_new], dim=-1).cumsum(dim=1) / FRAMES_PER_LATENT
        numbers = torch.cat([start[:, None].expand(-1, actions.shape[1], -1), actions, so_far], dim=-1)

        hidden = self.from_pictures(pictures).view(len(latents), -1, WIDTH) + self.from_numbers(numbers.to(weight))
        mean_reward = state.new_full((len(state), 1), self.rewards.mean[0] if self.rewards else 0)
        outcomes = torch.cat([state, mean_reward], dim=-1)[:, None] + self.mlp(hidden).float() * self.spread(state)
        if self.servo is None:
            return outcomes

        # Where each number of the state has its own action, that is nearly always its target or its next move.
        # Learning which takes a few episodes, where the MLP needs hundreds.
        raw = actions.unflatten(-1, (-1, self.actions.size)) * state.new_tensor(self.actions.std)
        raw = raw + state.new_tensor(self.actions.mean)
        to_target = raw[:, :, -1] - state[:, None]
        moved = (raw.sum(dim=2) * is_new).cumsum(dim=1)
        gains = SERVO_SPEED * self.servo.float()
        return outcomes + F.pad(gains[0] * to_target + gains[1] * moved, (0, 1))

    def spread(self, like: Tensor) -> Tensor:
        """The standard deviation of each number of an outcome. One that never moved stays where it is."""
        return like.new_tensor(
            [*(self.states.std if self.states else ()), *(self.rewards.std if self.rewards else [0])]
        )

    def add_terms(self, loss: Tensor | dict[str, Tensor], batch: dict) -> dict[str, Tensor]:
        """The trainer's loss with the squared errors of the state and the reward, in standard deviations."""
        extra, latents = batch["extra"], batch["latents"]
        noise = NOISE * self.training * batch["noise"]
        given = (FRAMES_PER_LATENT * batch["clean"].flatten(1).sum(dim=1) - 3).clamp(min=1)
        frames = extra["actions"].shape[1]
        states = extra["states"] if self.states else latents.new_zeros(len(latents), frames + 1, 0)
        rewards = extra["rewards"] if self.rewards else latents.new_zeros(len(latents), frames, 1)
        spread = self.spread(latents)
        state = states[torch.arange(len(states)), given - 1]
        state = state + spread[:-1] * noise.flatten(1)[:, : state.shape[1]]

        error = self(latents + noise, given, extra["actions"], state) - torch.cat([states[:, 1:], rewards], dim=-1)
        is_new = new_frames(given, frames)
        error = WEIGHT * (is_new * error / spread.where(spread > 0, torch.inf)).square().sum(dim=1) / is_new.sum(dim=1)
        terms = dict(loss) if isinstance(loss, dict) else {"flow": loss}
        if self.states:
            terms["state"] = error[:, :-1].mean(dim=1)
        if self.rewards:
            terms["reward"] = error[:, -1]
        return terms


def new_frames(given: Tensor, count: int) -> Tensor:
    """[batch, count, 1]: whether each frame after the first is one to predict."""
    return (torch.arange(1, count + 1, device=given.device) >= given[:, None])[..., None]


def add_robot_modules(
    transformer: CosmosTransformer3DModel,
    actions: Normalizer | None = None,
    states: Normalizer | None = None,
    rewards: Normalizer | None = None,
) -> None:
    if actions:
        add_action_embedder(transformer, actions.width)
    if actions and (states or rewards):
        transformer.add_module(
            HEAD, OutcomeHead(actions, states, rewards).to(transformer.time_embed.norm.weight.device)
        )
