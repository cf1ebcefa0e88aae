"""A LeRobot checkpoint, run with its own processors as lerobot-eval runs it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.envs.utils import preprocess_observation
from lerobot.policies import PreTrainedPolicy
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.processor import bind_relative_anchor, policy_output_to_transition, transition_to_policy_action
from peft import PeftConfig, PeftModel

from cosmos25.errors import InputError
from cosmos25.storage.hub import HUB_ERRORS

# These play a whole queue of actions before they look again. Any other kind gets every observation.
KINDS_WITH_A_QUEUE = ("act", "diffusion", "smolvla", "pi0", "pi05")


def read_config(name: str) -> PreTrainedConfig:
    inner = Path(name, "pretrained_model")  # as in a run's checkpoints/last
    path = str(inner) if inner.is_dir() else name
    try:
        config = PreTrainedConfig.from_pretrained(path)
    except (*HUB_ERRORS, OSError, ValueError) as error:
        raise InputError(
            f"--policy {name} is neither a LeRobot checkpoint, here or on the Hub, nor module:function ({error})"
        ) from error
    config.pretrained_path = path
    return config


class LeRobotPolicy:
    def __init__(self, config: PreTrainedConfig, device: torch.device, rename_map: Mapping[str, str]) -> None:
        config.device = str(device)
        self._config = config
        self._rename_map = rename_map
        self._policy = _load(config).to(device).eval()
        overrides = {"device_processor": {"device": str(device)}}
        self._preprocessor, self._postprocessor = make_pre_post_processors(
            config, pretrained_path=config.pretrained_path, preprocessor_overrides=overrides
        )
        bind_relative_anchor(self._policy, self._preprocessor)

        has_queue = config.type in KINDS_WITH_A_QUEUE and getattr(config, "temporal_ensemble_coeff", None) is None
        self.predict_every = config.n_action_steps if has_queue else 1
        self.n_obs_steps = config.n_obs_steps

    def reset(self) -> None:
        for part in (self._policy, self._preprocessor, self._postprocessor):
            part.reset()

    def __call__(self, observation: dict, tasks: Sequence[str]) -> np.ndarray:
        given = self._renamed(preprocess_observation(observation))
        batch = self._preprocessor(given | {"task": list(tasks)})
        try:
            with torch.inference_mode():
                output = self._policy.select_action(batch)
        except KeyError as error:
            raise InputError(
                f"the policy {self._config.pretrained_path} reads {error}, and the world model gives {list(given)}."
                " Pass --rename_map, or train the world model with that camera (--tile_cameras) or --state_column"
            ) from error
        action = transition_to_policy_action(policy_output_to_transition(output))
        return self._postprocessor(action).float().cpu().numpy()

    def _renamed(self, observation: dict) -> dict:
        """A single camera is the policy's single one, unless both have a name and these differ."""
        names = dict(self._rename_map)
        cameras = [key for key in observation if key.startswith("observation.image")]
        if len(self._config.image_features) == 1 and cameras in (["observation.image"], ["observation.images.image"]):
            names.setdefault(cameras[0], *self._config.image_features)
        return {names.get(key, key): value for key, value in observation.items()}


def _load(config: PreTrainedConfig) -> PreTrainedPolicy:
    kind = get_policy_class(config.type)
    path = str(config.pretrained_path)
    if not config.use_peft:
        return kind.from_pretrained(path, config=config)
    base = kind.from_pretrained(PeftConfig.from_pretrained(path).base_model_name_or_path, config=config)
    return PeftModel.from_pretrained(base, path)
