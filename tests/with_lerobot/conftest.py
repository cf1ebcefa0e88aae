"""Tests that run LeRobot's own code. A folder named `lerobot` would hide that package, as `tests` is on the path."""

from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("lerobot") else ["*.py"]


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    from with_lerobot.recording import record

    return record(tmp_path_factory.mktemp("lerobot") / "recorded")


@pytest.fixture(scope="session")
def world(recorded):
    from runs import LORA, train
    from with_lerobot.recording import DATA, RUN

    return train(LORA, recorded, recorded.with_name("world"), DATA, RUN, "--state_column observation.state")


@pytest.fixture(scope="session")
def checkpoints(recorded):
    """Small policies with random weights, saved as LeRobot's trainer saves them. Each acts four steps at a time."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot.policies.factory import make_policy, make_policy_config, make_pre_post_processors
    from lerobot.utils.feature_utils import dataset_to_policy_features
    from with_lerobot.recording import REPO_ID

    meta = LeRobotDataset(REPO_ID, root=recorded).meta
    features = dataset_to_policy_features(meta.features)
    inputs = {name: features[name] for name in ("observation.state", "observation.images.top")}
    shared = {"n_action_steps": 4, "pretrained_backbone_weights": None, "device": "cpu", "input_features": inputs}
    sizes = {
        "act": {"chunk_size": 4, "dim_model": 32, "dim_feedforward": 32, "n_heads": 2, "n_encoder_layers": 1},
        "diffusion": {"horizon": 8, "down_dims": (16, 32), "num_inference_steps": 2, "crop_shape": None},
    }
    for kind, options in sizes.items():
        config = make_policy_config(kind, **shared, **options)
        for part in (make_policy(config, ds_meta=meta), *make_pre_post_processors(config, dataset_stats=meta.stats)):
            part.save_pretrained(recorded.with_name(kind))
    return {kind: recorded.with_name(kind) for kind in sizes}
