"""Encode prompts for sampling. No text encoder stays in memory."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from cosmos25.errors import InputError
from cosmos25.generation.guardrail import autograd_preserved
from cosmos25.model.encoders import encode_prompts, truncated_prompts

try:
    with autograd_preserved():
        from diffusers.pipelines.cosmos.pipeline_cosmos2_5_predict import DEFAULT_NEGATIVE_PROMPT
except (ImportError, RuntimeError) as error:  # such as a cosmos_guardrail whose OpenCV lacks libGL
    raise InputError(
        f"the pipeline, or the cosmos_guardrail that it imports, is not properly installed: {error.__cause__ or error}"
    ) from error

logger = logging.getLogger(__name__)
PROMPTS_AT_A_TIME = 16  # The real encoder makes 103 MB of each.
TEXT_ENCODER_PARTS = ("tokenizer", "text_encoder")


def encode_texts(model_dir: Path, prompts: Sequence[str], device: torch.device, *, project: bool) -> dict[str, Tensor]:
    """Each prompt's features, [1, 512, width]."""
    for prompt in truncated_prompts(model_dir, prompts) - {DEFAULT_NEGATIVE_PROMPT}:
        logger.warning(f"The model reads only the first 512 tokens of the prompt {prompt[:60]!r}...")
    texts = encode_prompts(model_dir, prompts, device, project=project)
    return {prompt: text[None] for text, prompt in zip(texts, prompts, strict=True)}
