"""Build cosmos25/miniature_model from nothing: `python tools/build_miniature.py --work_dir outputs/miniature`.

The text encoder stays random, the VAE is trained here, and the transformer by train_cosmos25_t2w.py on drawn clips.
Each stage leaves its result in --work_dir, so an interrupted build resumes where it was.
"""

import argparse
import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKLWan, CosmosTransformer3DModel, UniPCMultistepScheduler
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.pipelines.cosmos.pipeline_cosmos2_5_predict import DEFAULT_NEGATIVE_PROMPT
from safetensors.torch import load_file, save_file
from tqdm import trange
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration, Qwen2Tokenizer

from cosmos25.cli.commands import script_path
from cosmos25.model import shapes
from cosmos25.model.files import MINIATURE_DIR

TEXT_WIDTH, TEXT_LAYERS, PROJECTED_WIDTH = 32, 2, 32
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BOILERPLATE = "system user You are a helpful assistant who will provide prompts to an image generator."
MODEL_INDEX = {
    "_class_name": "Cosmos2_5_PredictBasePipeline",
    "scheduler": ["diffusers", "UniPCMultistepScheduler"],
    "text_encoder": ["transformers", "Qwen2_5_VLForConditionalGeneration"],
    "tokenizer": ["transformers", "Qwen2Tokenizer"],
    "transformer": ["diffusers", "CosmosTransformer3DModel"],
    "vae": ["diffusers", "AutoencoderKLWan"],
}


def make_tokenizer() -> Qwen2Tokenizer:
    """Byte-level, so it takes any text, with one token for each word of the miniature's world."""
    text = [BOILERPLATE] + [
        shapes.caption(*scene) for scene in shapes.scenes(40, [*shapes.COLORS, *shapes.UNSEEN_COLORS])
    ]
    tokenizer = Qwen2Tokenizer().train_new_from_iterator(
        [*text, DEFAULT_NEGATIVE_PROMPT], vocab_size=1024, new_special_tokens=["<|im_start|>", "<|im_end|>"]
    )
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def make_text_encoder(tokenizer: Qwen2Tokenizer) -> Qwen2_5_VLForConditionalGeneration:
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": TEXT_WIDTH,
        "intermediate_size": 2 * TEXT_WIDTH,
        "num_hidden_layers": TEXT_LAYERS,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]},
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": TEXT_WIDTH}
    encoder = Qwen2_5_VLForConditionalGeneration(Qwen2_5_VLConfig(text_config=text, vision_config=vision))
    # The pad token's embedding is zero, so each padded position holds a mix of the words before it. Faint embeddings
    # for the words that every prompt has leave that mix to the colour, the shape and the motion.
    common = tokenizer.encode(f"{BOILERPLATE}<|im_start|>user\nA moves.<|im_end|>")
    encoder.get_input_embeddings().weight.data[sorted(set(common))] *= 0.005
    return encoder


def make_transformer() -> CosmosTransformer3DModel:
    transformer = CosmosTransformer3DModel(
        in_channels=17,
        num_attention_heads=4,
        attention_head_dim=32,
        num_layers=4,
        text_embed_dim=PROJECTED_WIDTH,
        adaln_lora_dim=16,
        rope_scale=(0.003, 0.003, 0.003),  # short wavelengths, for a clip of 3x2x2 tokens
        extra_pos_embed_type=None,
        use_crossattn_projection=True,
        crossattn_proj_in_channels=TEXT_WIDTH * TEXT_LAYERS,
        encoder_hidden_states_channels=PROJECTED_WIDTH,
    )
    torch.nn.init.normal_(transformer.crossattn_proj[0].weight, std=0.25)  # frozen, so it has to start lively
    return transformer


def save_untrained(folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folder / "tokenizer")
    make_text_encoder(tokenizer).save_pretrained(folder / "text_encoder")
    make_transformer().save_pretrained(folder / "transformer")
    AutoencoderKLWan(base_dim=8, num_res_blocks=1, is_residual=True).save_pretrained(folder / "vae")
    UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, use_karras_sigmas=True, sigma_max=200.0, sigma_min=0.01
    ).save_pretrained(folder / "scheduler")
    (folder / "model_index.json").write_text(json.dumps(MODEL_INDEX, indent=2) + "\n")


def random_colour(rng: np.random.Generator) -> list[float]:
    """Any bright colour: like the real one, this VAE has to carry things that the transformer never saw."""
    while True:
        rgb = rng.choice([35, 230], 3) + rng.uniform(-25, 25, 3) if rng.random() < 0.7 else rng.uniform(20, 250, 3)
        if rgb.max() > 150:
            return rgb.tolist()


def random_clips(count: int, layers: int, rng: np.random.Generator) -> torch.Tensor:
    """Clips of `layers` overlapping shapes, as [count, 3, frames, side, side] in [-1, 1]."""

    def draw() -> np.ndarray:
        look = random_colour(rng), rng.choice(shapes.SHAPES), rng.choice(list(shapes.MOTIONS))
        return shapes.draw_clip(*look, rng, varied=True)

    def cover(below: np.ndarray, above: np.ndarray) -> np.ndarray:
        return np.where((above != shapes.BACKGROUND).any(axis=-1, keepdims=True), above, below)

    clips = [functools.reduce(cover, [draw() for _ in range(layers)]) for _ in range(count)]
    return torch.from_numpy(np.stack(clips)).permute(0, 4, 1, 2, 3) / 127.5 - 1


def coarse_colours(clips: torch.Tensor) -> torch.Tensor:
    """12 channels on the latent grid: the mean colour of each quarter of a latent's pixels, 0 for the background."""
    padded = torch.cat([clips[:, :, :1]] * 3 + [clips], dim=2)  # the first frame has a latent to itself
    quarters = torch.nn.functional.avg_pool3d(padded, 4).transpose(1, 2)
    return torch.nn.functional.pixel_unshuffle(quarters, 2).transpose(1, 2) + 0.8


def train_vae(source: Path, destination: Path, steps: int) -> None:
    """Left to itself, so narrow a VAE drops whole colours for good. So it first learns to code coarse colours."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    vae = AutoencoderKLWan.from_pretrained(source).train()
    for name, parameter in vae.named_parameters():
        if name.endswith(("conv2.weight", "proj.weight", "bias")):  # residual branches start closed
            torch.nn.init.zeros_(parameter)
    torch.nn.init.constant_(vae.decoder.conv_out.bias, -0.8)  # the background
    torch.nn.init.normal_(vae.decoder.conv_in.bias, std=0.3)  # the norms after it need something to compare with
    for layer in (vae.quant_conv, vae.post_quant_conv):
        torch.nn.init.dirac_(layer.weight)
    optimizer = torch.optim.AdamW(vae.parameters(), lr=2e-3, betas=(0.9, 0.95), weight_decay=0, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, 30, steps)
    for step in (progress := trange(steps, desc="VAE", mininterval=10)):
        clips = torch.cat([random_clips(2, 1, rng), random_clips(2, 4, rng)])
        latents, coarse = vae.encode(clips).latent_dist.mode(), coarse_colours(clips)
        guidance = max(0.0, 1 - 4 * step / steps)
        guided = torch.lerp(latents, torch.cat([coarse, 0 * coarse[:, :4]], dim=1), guidance)
        # Noise teaches the decoder to forgive the transformer's errors.
        error = vae.decode(guided + 0.04 * torch.randn_like(guided)).sample - clips
        loss = error.square().mean() + 0.1 * error.abs().mean()
        loss = loss + (guidance + 0.05) * (latents[:, :12] - coarse).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=loss.item(), refresh=False)
    with torch.no_grad():
        channels = vae.encode(random_clips(256, 1, rng)).latent_dist.mode().transpose(0, 1).flatten(1)
    vae.register_to_config(latents_mean=channels.mean(1).tolist(), latents_std=channels.std(1).tolist())
    vae.save_pretrained(destination)


def write_training_clips(folder: Path, count: int) -> None:
    shapes.write_clips(folder, count, seed=0)
    # The pipeline guides away from its negative prompt, so that prompt has to mean "any clip".
    rng = np.random.default_rng(0)
    for number in rng.choice(count, count // 8, replace=False):
        (folder / f"{number:05}.txt").write_text(DEFAULT_NEGATIVE_PROMPT)


def run_script(script: str, model: Path, data: Path, output: Path, flags: str = "") -> None:
    paths = ["--pretrained_model_name_or_path", model, "--dataset_name", data, "--output_dir", output]
    subprocess.run([sys.executable, script_path(script), *map(str, paths), *flags.split()], check=True)


def thin_text(cache: Path, destination: Path) -> None:
    """A copy with every 32nd text token. Nearly all are padding and alike, yet they cost most of a step."""
    shutil.copytree(cache, destination, dirs_exist_ok=True)
    for path in cache.glob("text/*/*.safetensors"):
        save_file({"text": load_file(path)["text"][::32].clone()}, destination / path.relative_to(cache))


def train_transformer(model: Path, cache: Path, run: Path, steps: int, flags: str) -> Path:
    """Returns a copy of the pipeline with the trained transformer."""
    flags += f""" --max_train_steps {steps} --adam_beta2 0.95 --lr_scheduler cosine --lr_warmup_steps {steps // 30}
        --cfg_dropout 0.02 --conditional_frame_probs 0.9,0.05,0.05 --eval_fraction 0 --resume_from_checkpoint latest"""
    run_script("train_cosmos25_t2w.py", model, cache, run, flags)
    shutil.copytree(model, run / "model", dirs_exist_ok=True)
    shutil.copytree(run / "transformer", run / "model" / "transformer", dirs_exist_ok=True)
    return run / "model"


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, default=MINIATURE_DIR)
    parser.add_argument("--vae_steps", type=int, default=1600)
    parser.add_argument("--transformer_steps", type=int, default=3600)
    parser.add_argument("--num_clips", type=int, default=1024)
    return parser.parse_args(argv)


def main(args: argparse.Namespace) -> None:
    model, vae, clips, cache, thin = (args.work_dir / name for name in ("model", "vae", "clips", "cache", "thin"))
    if not model.exists():
        save_untrained(model)
    if not vae.exists():
        train_vae(model / "vae", vae, args.vae_steps)
    shutil.copytree(vae, model / "vae", dirs_exist_ok=True)
    if not clips.exists():
        write_training_clips(clips, args.num_clips)
    run_script("preprocess.py", model, clips, cache, "--height 32 --width 32 --num_frames 9")
    thin_text(cache, thin)
    steps = args.transformer_steps
    model = train_transformer(
        model, thin, args.work_dir / "first", steps, "--train_batch_size 32 --learning_rate 1.2e-3"
    )
    flags = "--train_batch_size 16 --learning_rate 2e-4"
    model = train_transformer(model, cache, args.work_dir / "second", max(1, steps // 15), flags)
    shutil.copytree(model, args.output_dir, dirs_exist_ok=True)
    for path in args.output_dir.glob("*/config.json"):  # Diffusers notes the folder that a model was loaded from
        config = {key: value for key, value in json.loads(path.read_text()).items() if key != "_name_or_path"}
        path.write_text(json.dumps(config, indent=2) + "\n")


if __name__ == "__main__":
    main(parse_args())
