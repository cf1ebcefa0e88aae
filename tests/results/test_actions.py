import copy
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import CosmosTransformer3DModel
from diffusers.loaders.single_file_utils import convert_cosmos_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file

from cosmos25 import InputError
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.convert.weights import empty_transformer
from cosmos25.model.actions import BRIDGE_SCALE, Normalizer, add_action_embedder, example_inputs
from cosmos25.model.files import INFO_FILE, MINIATURE_DIR
from cosmos25.model.released_configs import released_config

REFERENCE = Path(os.getenv("COSMOS25_SAMPLE_CLIPS", Path(__file__).parents[3] / "shared" / "clips")).parent / "golden"


@pytest.fixture
def model():
    return CosmosTransformer3DModel.from_pretrained(MINIATURE_DIR / "transformer")


def call(model, clean_frames=1, **extra):
    generator = torch.Generator().manual_seed(0)
    latents, text = torch.randn(2, 16, 3, 4, 4, generator=generator), torch.randn(2, 7, 64, generator=generator)
    mask = (torch.arange(3) < clean_frames).float().view(1, 1, 3, 1, 1).expand(2, 1, 3, 4, 4)
    masks = {"condition_mask": mask, "padding_mask": torch.zeros(1, 1, 32, 32)}
    return model(latents, torch.tensor([0.7, 0.2]), text, **masks, **extra).sample


def test_the_network_is_nvidias():
    if not (file := next(REFERENCE.glob("action*.safetensors"), None)):
        pytest.skip("needs the output of NVIDIA's own network: see CONTRIBUTING.md")
    stored = load_file(file)
    small = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "adaln_lora_dim": 8}
    small |= {"text_embed_dim": 24, "crossattn_proj_in_channels": 40, "encoder_hidden_states_channels": 24}
    model = CosmosTransformer3DModel(**released_config("2B") | small)
    add_action_embedder(model, 7)
    native = {key: tensor for key, tensor in stored.items() if key.startswith("net.") and "accum_" not in key}
    model.load_state_dict(convert_cosmos_transformer_checkpoint_to_diffusers(native))
    output = model(
        hidden_states=stored["input.latents"],
        timestep=stored["input.timestep"].view(2, 1, 4, 1, 1) / 1000,
        encoder_hidden_states=stored["input.text"],
        condition_mask=stored["input.condition_mask"],
        padding_mask=stored["input.padding_mask"][:1],
        actions=stored["input.action"],
    ).sample
    torch.testing.assert_close(output, stored["output"], rtol=0, atol=5e-5)


def test_step_0_is_the_base_and_both_embedders_learn(model):
    base = call(model)
    add_action_embedder(model.requires_grad_(False), 3)
    output = call(model, actions=torch.randn(2, 8, 3))
    torch.testing.assert_close(output, base, rtol=0, atol=1e-5)
    output.square().mean().backward()
    assert model.action_embedder_B_D.fc2.weight.grad.any() and model.action_embedder_B_3D.fc2.weight.grad.any()


def test_a_copy_has_its_own_embedders_and_clean_frames_get_no_action(model):
    add_action_embedder(model, 3)
    actions = torch.randn(2, 8, 3)
    base = call(model, actions=actions)
    other = copy.deepcopy(model)
    torch.nn.init.normal_(other.action_embedder_B_3D.fc2.weight, std=0.1)
    changed = torch.cat([actions[:, :4] + 1, actions[:, 4:]], dim=1)
    assert torch.equal(call(model, actions=changed), base)
    assert not torch.allclose(call(other, actions=changed), call(other, actions=actions), atol=1e-2)
    assert torch.equal(call(other, 2, actions=changed), call(other, 2, actions=actions))
    for wrong in ({}, {"actions": actions[:, :7]}):
        with pytest.raises(ValueError, match=r"actions=.*\[2, 8, 3\]"):
            call(model, **wrong)


def test_the_real_embedders_are_counted_on_the_meta_device():
    model = empty_transformer(released_config("2B") | {"num_layers": 1}).requires_grad_(False)
    assert example_inputs(model, 2, 4, "meta") == {}
    add_action_embedder(model, 7)
    assert model.num_parameters(only_trainable=True) == 2 * 29 * 8192 + 8193 * (2048 + 6144)
    assert example_inputs(model, 2, 4, "meta")["actions"].shape == (2, 12, 7)


def test_statistics_whiten_actions_and_ignore_a_number_that_never_moved():
    raw = (np.random.default_rng(0).normal(size=(50, 8, 2, 3)) * [1e-3, 40, 0] + [0, 500, 0.1]).reshape(50, 8, 6)
    spec = Normalizer.from_statistics(raw.astype(np.float32), 2, None)
    std, mean = torch.std_mean(spec.normalize(raw).view(-1, 3), dim=0, correction=0)
    torch.testing.assert_close(torch.stack([std, mean]), torch.tensor([[1.0, 1, 0], [0, 0, 0]]), rtol=0, atol=1e-4)
    assert spec.width == 6 and spec.normalize([0, 500, 900])[2] == 0
    assert Normalizer.from_statistics(raw, 1, BRIDGE_SCALE).normalize([0.5] * 7).tolist() == [10] * 6 + [0.5]


def test_training_info_reads_back_or_is_refused(tmp_path):
    assert TrainingInfo.read(tmp_path) == TrainingInfo()
    info = TrainingInfo("lab/base", conditional_frame_timestep=-1, caption="", actions=Normalizer.from_scale([2, 4]))
    info.write(tmp_path)
    assert TrainingInfo.read(tmp_path) == info
    for text in ("[]", "{", '{"height": "32"}', '{"step": 1.5}', '{"actions": {"size": 2}}', '{"actions": 3}'):
        (tmp_path / INFO_FILE).write_text(text)
        with pytest.raises(InputError, match=INFO_FILE):
            TrainingInfo.read(tmp_path)
