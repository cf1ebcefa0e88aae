"""Policies for the drawn arm, as a user would write them."""

import numpy as np

REST = np.float32([1, 0, -2])
seen = []


def rest(observation):
    seen.append(observation)
    return np.tile(REST, (len(observation["agent_pos"]), 1))


def rest_again(observation):
    return [REST for _ in observation["agent_pos"]]


def wander(observation):
    return REST + np.random.uniform(-0.2, 0.2, observation["agent_pos"].shape)


def single(observation):
    return REST


class DegreesAfterAPause:
    def reset(self):
        self.factors = iter([0, 57.3])

    def __call__(self, observation):
        return next(self.factors) * np.tile([1, 1, -2], (len(observation["agent_pos"]), 1))


degrees_after_a_pause = DegreesAfterAPause()
