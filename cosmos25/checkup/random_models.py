"""The released models' configurations with random weights, set up as the trainers set them up."""

import copy

import torch
from diffusers import CosmosTransformer3DModel
from peft import LoraConfig

from cosmos25.model.released_configs import released_config

ROBOT_SHAPE = (13, 256, 320)
SHAPES = [(49, 480, 832), (93, 432, 768), (93, 704, 1280)]
# 2B's operations with next to no arithmetic, so that a step's time is the host's.
NARROW = {"num_attention_heads": 2, "attention_head_dim": 16, "text_embed_dim": 16, "adaln_lora_dim": 8}
LORA_LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2"]


def build_model(
    size: str, device: torch.device, *, lora: bool, bf16: bool = True, blocks: int | None = None
) -> CosmosTransformer3DModel:
    """Text is taken as already projected. Only a model on the meta device carries the unused projection."""
    config = released_config("2B") | NARROW if size == "narrow" else released_config(size)
    config |= {"num_layers": blocks or config["num_layers"], "use_crossattn_projection": device.type == "meta"}
    rank = 4 if size == "narrow" else 32
    torch.manual_seed(0)
    with device:
        model = CosmosTransformer3DModel(**config)
        if model.config.use_crossattn_projection:
            model.crossattn_proj.requires_grad_(False)
            model.register_to_config(use_crossattn_projection=False)
        if lora:
            model.requires_grad_(False)
            model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=LORA_LAYERS))
    for name, parameter in model.named_parameters():
        if lora and bf16 and not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()
        if "lora_B" in name:  # at its initial zero, lora_A would get no gradient to compare
            torch.nn.init.normal_(parameter, std=0.01)
    return model.train()


def shape_name(shape: tuple[int, int, int]) -> str:
    return "x".join(map(str, shape))


def sharing_weights(model: CosmosTransformer3DModel) -> CosmosTransformer3DModel:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
