"""The two frozen encoders, computing what `Cosmos2_5_PredictBasePipeline` computes."""

import gc
import json
import logging
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import cpu_offload
from accelerate.utils import patch_environment
from diffusers import AutoencoderKLWan
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, Qwen2_5_VLForConditionalGeneration
from transformers.utils import logging as transformers_logging

from cosmos25.model.clip_shape import TEXT_TOKENS
from cosmos25.model.files import read_projection

logger = logging.getLogger(__name__)
SYSTEM_PROMPT = "You are a helpful assistant who will provide prompts to an image generator."
PROMPTS_TOKENIZED_AT_A_TIME = 256
WORKING_BYTES = 2**30  # for the text projection, and a prompt's states in all layers


def load_tokenizer(model_dir: Path) -> PreTrainedTokenizerBase:
    tokenizer = AutoTokenizer.from_pretrained(model_dir / "tokenizer")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    # Saved as part of a processor, the template may lie in a file that only processors read.
    template_file = model_dir / "tokenizer" / "chat_template.json"
    if tokenizer.chat_template is None and template_file.exists():
        tokenizer.chat_template = json.loads(template_file.read_bytes())["chat_template"]
    return tokenizer


def _token_ids(
    tokenizer: PreTrainedTokenizerBase, prompts: Sequence[str], max_length: int, padding: str | bool
) -> list[list[int]]:
    system = {"role": "system", "content": [{"type": "text", "text": SYSTEM_PROMPT}]}
    chats = [[system, {"role": "user", "content": [{"type": "text", "text": prompt}]}] for prompt in prompts]
    return tokenizer.apply_chat_template(
        chats,
        tokenize=True,
        return_dict=False,
        add_generation_prompt=False,
        add_vision_id=False,
        max_length=max_length,
        truncation=True,
        padding=padding,
    )


def truncated_prompts(model_dir: Path, prompts: Sequence[str]) -> set[str]:
    """The prompts that, inside their chat template, run past the 512 tokens that the model reads."""
    tokenizer = load_tokenizer(model_dir)
    room = TEXT_TOKENS - len(_token_ids(tokenizer, [""], TEXT_TOKENS, padding=False)[0])
    # A token is at least a byte, so most prompts need no counting.
    long = [prompt for prompt in prompts if len(prompt.encode()) >= room]
    truncated: set[str] = set()
    for start in range(0, len(long), PROMPTS_TOKENIZED_AT_A_TIME):
        batch = long[start : start + PROMPTS_TOKENIZED_AT_A_TIME]
        token_ids = _token_ids(tokenizer, batch, TEXT_TOKENS + 1, padding=False)
        truncated.update(prompt for prompt, ids in zip(batch, token_ids, strict=True) if len(ids) > TEXT_TOKENS)
    return truncated


def encode_prompts(
    model_dir: Path, prompts: Sequence[str], device: torch.device, *, project: bool = True
) -> Generator[Tensor, None, None]:
    """Yield a CPU tensor [512, width] for each prompt. The encoder is freed when the iterator ends or is closed."""
    if not prompts:
        return
    projection = read_projection(model_dir) if project else []
    tokenizer = load_tokenizer(model_dir)
    encoder = _load_language_model(model_dir)
    dtype = encoder.dtype
    _place(encoder, device)
    projection = [tensor.to(device, dtype) for tensor in projection]
    try:
        for prompt in prompts:
            token_ids = torch.tensor(_token_ids(tokenizer, [prompt], TEXT_TOKENS, "max_length"), device=device)
            yield _text_features(encoder, token_ids, projection)
    finally:
        del encoder, projection
        release_memory()


def _place(encoder: PreTrainedModel, device: torch.device) -> None:
    """The real one takes 13 GiB. Where that is too much, each layer visits the device for its own pass."""
    size = sum(parameter.nbytes for parameter in encoder.parameters())
    if size + WORKING_BYTES < free_memory(device):
        encoder.to(device)
    else:
        logger.info("The text encoder does not fit on the GPU, so its layers are streamed through it")
        cpu_offload(encoder, device)


def free_memory(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    release_memory()
    return torch.cuda.mem_get_info(device)[0]


@torch.no_grad()
def _text_features(encoder: PreTrainedModel, token_ids: Tensor, projection: Sequence[Tensor]) -> Tensor:
    # No attention mask: the model was trained on all 512 positions, padding included.
    states = encoder(input_ids=token_ids, output_hidden_states=True, use_cache=False).hidden_states[1:]
    features = torch.cat([_standardize(state) for state in states], dim=-1)
    if projection:
        features = F.gelu(F.linear(features, *projection))
    return features[0].cpu()


def _standardize(state: Tensor) -> Tensor:
    return (state - state.mean(-1, keepdim=True)) / (state.std(-1, keepdim=True) + 1e-8)


def _load_language_model(model_dir: Path) -> PreTrainedModel:
    """The decoder stack alone: the vision tower and the output head never reach the device."""
    with loading_in_every_process():
        whole = Qwen2_5_VLForConditionalGeneration.from_pretrained(model_dir / "text_encoder", dtype="auto")
    return whole.model.language_model


@contextmanager
def loading_in_every_process() -> Iterator[None]:
    """Load a model whole, and without a progress bar.

    Launched for FSDP, transformers before 5.23 leaves zeros on every rank but 0, expecting FSDP to fill them in.
    """
    was_enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        with patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
            yield
    finally:
        if was_enabled:
            transformers_logging.enable_progress_bar()


def load_vae(
    model_dir: Path, device: torch.device, dtype: torch.dtype = torch.float32, *, tiling: bool = False
) -> AutoencoderKLWan:
    vae = AutoencoderKLWan.from_pretrained(model_dir / "vae", torch_dtype=dtype).to(device)
    if tiling:
        vae.enable_tiling()
    return vae


def speed_up_vae(vae: AutoencoderKLWan) -> None:
    """Cast it to bf16, as NVIDIA's inference does, with the channels last, as a GPU's convolutions take them."""
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    for parameter in vae.parameters():
        layout = layouts.get(parameter.ndim, torch.preserve_format)
        parameter.data = parameter.data.to(torch.bfloat16, memory_format=layout)


@torch.no_grad()
def encode_clips(vae: AutoencoderKLWan, clips: np.ndarray) -> Tensor:
    """Turn uint8 clips [B, T, H, W, 3] into normalised fp32 latents [B, 16, (T+3)/4, H/8, W/8] on the CPU."""
    # Bytes cross the bus; the floats, four times the size, are made on the device.
    pixels = torch.from_numpy(clips).to(vae.device).permute(0, 4, 1, 2, 3).contiguous()
    pixels = pixels.float().div_(255).mul_(2).sub_(1).to(vae.dtype)
    latents = vae.encode(pixels).latent_dist.mode().float().cpu()
    mean, inverse_std = latent_statistics(vae, latents.device)
    return (latents - mean) * inverse_std


def latent_statistics(vae: AutoencoderKLWan, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each channel's mean, and 1 over its standard deviation, which is the form that the stock pipeline rounds."""
    mean = torch.tensor(vae.config.latents_mean).view(1, -1, 1, 1, 1)
    std = torch.tensor(vae.config.latents_std).view(1, -1, 1, 1, 1)
    return mean.to(device), (1.0 / std).to(device)


def release_memory() -> None:
    """Hand the memory of a model that has just been dropped back to the device."""
    gc.collect()
    torch.cuda.empty_cache()  # It does nothing where CUDA has not started.
