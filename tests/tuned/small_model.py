"""A small stock model with inputs, and comparing one training step of two models."""

import copy

import torch
import torch.nn.functional as F
from diffusers import CosmosTransformer3DModel
from peft import LoraConfig
from torch.utils._pytree import tree_map_only

from cosmos25.model.actions import add_action_embedder
from cosmos25.tuned import BlockPlan, RecomputePlan, apply_tuned_forward

LORA_LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2"]
PLANS = {
    "none": RecomputePlan.uniform(3, "none"),
    "selective": RecomputePlan.uniform(3, "selective"),
    "full": RecomputePlan.uniform(3, "full"),
    "offloaded": RecomputePlan.uniform(3, "selective", offload=True, chunk_mlp=True),
    "mixed": RecomputePlan(
        (BlockPlan("full", offload=True), BlockPlan("selective"), BlockPlan("none", chunk_mlp=True))
    ),
}
CUDA_ATTENTION = {
    "flash": lambda *heads: torch.ops.aten._scaled_dot_product_flash_attention(*heads),
    "efficient": lambda *heads: torch.ops.aten._scaled_dot_product_efficient_attention(*heads, None, True),
    "cudnn": lambda *heads: torch.ops.aten._scaled_dot_product_cudnn_attention(*heads, None, True),
}


def make_model(lora, device="cpu", base_dtype=torch.float32, config=None, **lora_options):
    torch.manual_seed(0)
    defaults = {
        "in_channels": 17,
        "num_attention_heads": 4,
        "attention_head_dim": 16,
        "num_layers": 3,
        "text_embed_dim": 24,
        "adaln_lora_dim": 8,
        "rope_scale": (1.0, 3.0, 3.0),
        "extra_pos_embed_type": None,
    }
    model = CosmosTransformer3DModel(**defaults | (config or {}))
    if lora:
        model.requires_grad_(False)
        model.add_adapter(LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": LORA_LAYERS} | lora_options))
    for name, parameter in model.named_parameters():
        # Zeros in lora_B and ones in the norms would hide mistakes.
        if "lora_B" in name or parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(base_dtype)
    return model.to(device)


def tuned_copy(model, **options):
    model = copy.deepcopy(model)
    apply_tuned_forward(model, **options)
    return model


def make_inputs(device="cpu", batch=2, size=(3, 6, 10), clean_frames=1, text_width=24, seed=1):
    generator = torch.Generator().manual_seed(seed)
    timestep = torch.rand(batch, 1, 1, 1, 1, generator=generator).repeat(1, 1, size[0], 1, 1)
    condition_mask = torch.zeros(batch, 1, *size)
    condition_mask[:1, :, :clean_frames], timestep[:1, :, :clean_frames] = 1, 1e-4
    inputs = {
        "hidden_states": torch.randn(batch, 16, *size, generator=generator),
        "timestep": timestep,
        "encoder_hidden_states": torch.randn(batch, 7, text_width, generator=generator),
        "condition_mask": condition_mask,
        "padding_mask": torch.zeros(1, 1, size[1] * 8, size[2] * 8),
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def step(model, inputs, bf16=False):
    """The output and every gradient, by name."""
    model.zero_grad()
    with torch.autocast(inputs["hidden_states"].device.type, torch.bfloat16, enabled=bf16):
        output = model(**inputs).sample
    F.mse_loss(output.float(), inputs["hidden_states"].flip(1)).backward()
    trained = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {"output": output.detach(), **trained}


def relative_errors(found, expected):
    assert found.keys() == expected.keys()
    return {name: ((found[name].float() - value).norm() / value.norm()).item() for name, value in expected.items()}


def assert_same_step(found, expected):
    wrong = {name: error for name, error in relative_errors(found, expected).items() if not error < 1e-4}
    assert not wrong


def bend(tree):
    """Changes every tensor by its position, so that any other shape or order gives another result."""

    def one(tensor):
        ramps = [torch.linspace(0.9, 1.1, size, device=tensor.device) for size in tensor.shape]
        return tensor * sum(torch.meshgrid(*ramps, indexing="ij")) / len(ramps)

    return tree_map_only(torch.Tensor, one, tree)


def action_model(lora=True, **options):
    add_action_embedder(model := make_model(lora, **options), 2)
    for embedder in (model.action_embedder_B_D, model.action_embedder_B_3D):
        torch.nn.init.normal_(embedder.fc2.weight, std=0.1)
    return model
