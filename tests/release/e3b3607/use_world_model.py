"""A program of release e3b3607's time. What it leaves in `frames` is in frames.npz."""

import numpy as np

from cosmos25 import WorldModel

model = WorldModel.from_pretrained("world", base_model="base", device="cpu")
picture = np.zeros((40, 48, 3), np.uint8)
picture[12:24, 16:28] = 230
rng = np.random.default_rng(0)
actions = rng.normal(model.action_spec.mean, model.action_spec.std, (2 * model.chunk_length + 3, 3))

frames = {"rollout": model.rollout(picture, actions, seed=1, num_inference_steps=3)}
frames["guided"] = model.rollout(picture, actions[:4], prompt="A ball.", guidance_scale=2.0, num_inference_steps=2)
episode = model.start([picture, picture[::-1]], seed=[2, 3], num_inference_steps=2)
for number in range(2):
    chunk = actions[number * model.chunk_length :][: model.chunk_length]
    frames[f"step_{number}"] = episode.step(np.stack([chunk, -chunk]))
frames["observation"] = episode.observation
