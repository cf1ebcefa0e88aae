"""Train a text-to-world LoRA for Cosmos-Predict2.5 with the public libraries alone, from a cache of preprocess.py.

    python examples/minimal_lora.py --dataset_name cache --output_dir my_lora

It gives the losses of train_cosmos25_t2w_lora.py with --eval_fraction 0, and has none of its checks, checkpoints or
speed. `pipeline.load_lora_weights("my_lora")` loads the result.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from datasets import load_dataset
from diffusers import CosmosTransformer3DModel
from diffusers.loaders import CosmosLoraLoaderMixin
from diffusers.training_utils import cast_training_params
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load_file

SEED = 0
RANK = 32
LORA_LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2"]
LEARNING_RATE = 1e-4
FLOW_SHIFT = 5.0
CAPTION_DROPOUT = 0.2


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pretrained_model_name_or_path", default="nvidia/Cosmos-Predict2.5-2B")
    parser.add_argument("--revision", default="diffusers/base/post-trained")
    parser.add_argument("--dataset_name", type=Path, required=True, help="A cache that was made with this model.")
    parser.add_argument("--max_train_steps", type=int, default=2000)
    parser.add_argument("--output_dir", type=Path, required=True, help="A folder that does not exist yet.")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    cache = args.dataset_name
    manifest = json.loads((cache / "manifest.json").read_bytes())
    if manifest["text_features"] != "projected" or "actions" in manifest:
        raise SystemExit("A cache with --raw_text or with actions needs train_cosmos25_t2w_lora.py")
    clips = load_dataset(str(cache), split="train")
    args.output_dir.mkdir(parents=True)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    transformer = CosmosTransformer3DModel.from_pretrained(
        args.pretrained_model_name_or_path, subfolder="transformer", revision=args.revision, torch_dtype=dtype
    )
    # The cache holds the text after its projection. A dropped caption is zeros before it, so GELU(bias) after it.
    transformer.register_to_config(use_crossattn_projection=False)
    null_text = F.gelu(transformer.crossattn_proj[0].bias.detach().float())

    torch.manual_seed(SEED)
    transformer.requires_grad_(False)
    lora_config = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=LORA_LAYERS)
    transformer.add_adapter(lora_config)
    cast_training_params(transformer)  # to fp32
    transformer.enable_gradient_checkpointing()
    transformer.to(device).train()
    parameters = [parameter for parameter in transformer.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=LEARNING_RATE, weight_decay=1e-4)

    for step in range(args.max_train_steps):
        # The random numbers are the real trainer's, in its order.
        epoch, place = divmod(step, len(clips))
        order = np.random.default_rng([SEED, 1, 0, epoch]).permutation(len(clips))
        clip = clips[int(order[place])]
        rng = np.random.default_rng([SEED, 2, step])

        latents = load_file(cache / clip["latent_file"])["latents"][None].to(device)
        text_file = clip["text_files"][int(rng.random() * len(clip["text_files"]))]
        text = load_file(cache / text_file)["text"][None]
        if rng.random() < CAPTION_DROPOUT:
            text = null_text.expand_as(text)
        rng.random()  # The trainer draws the number of clean frames here.
        unshifted = 1 / (1 + math.exp(-rng.standard_normal()))
        sigma = FLOW_SHIFT * unshifted / (1 + (FLOW_SHIFT - 1) * unshifted)
        rng.random()  # And here, whether sigma comes from the top of its range.
        noise = torch.from_numpy(rng.standard_normal(latents.shape, dtype=np.float32)).to(device)

        height, width = latents.shape[-2:]
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            velocity = transformer(
                hidden_states=(1 - sigma) * latents + sigma * noise,
                timestep=torch.tensor([sigma], device=device),
                encoder_hidden_states=text.to(device, dtype),
                condition_mask=torch.zeros_like(latents[:, :1]),
                padding_mask=latents.new_zeros(1, 1, 8 * height, 8 * width),
            ).sample
        loss = F.mse_loss(velocity.float(), noise - latents)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.6f}")

    CosmosLoraLoaderMixin.save_lora_weights(
        args.output_dir,
        get_peft_model_state_dict(transformer),
        transformer_lora_adapter_metadata=lora_config.to_dict(),
    )


if __name__ == "__main__":
    main(parse_args())
