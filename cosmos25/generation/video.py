"""A video from a prompt, frame by frame, so that no more than a chunk of it is ever in memory."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from cosmos25.convert.weights import Base
from cosmos25.generation.guardrail import Guardrail
from cosmos25.generation.loading import Runtime
from cosmos25.generation.prompts import Request
from cosmos25.generation.rollout_state import PromptFeatures, RolloutState
from cosmos25.generation.sampler import Sampler
from cosmos25.generation.texts import DEFAULT_NEGATIVE_PROMPT, PROMPTS_AT_A_TIME, TEXT_ENCODER_PARTS, encode_texts
from cosmos25.generation.video_files import read_whole_video

logger = logging.getLogger(__name__)


def negative_prompt_of(request: Request) -> str:
    return DEFAULT_NEGATIVE_PROMPT if request.negative_prompt is None else request.negative_prompt


def prompts_to_encode(requests: Sequence[Request]) -> list[str]:
    prompts = [request.prompt for request in requests]
    prompts += [negative_prompt_of(request) for request in requests if request.options.is_guided]
    return list(dict.fromkeys(prompts))


def in_blocks(requests: Sequence[Request]) -> Iterator[list[Request]]:
    """Each block has few enough prompts for their features to be held at once."""
    prompts = list(dict.fromkeys(request.prompt for request in requests))
    for first in range(0, len(prompts), PROMPTS_AT_A_TIME):
        some = prompts[first : first + PROMPTS_AT_A_TIME]
        yield [request for request in requests if request.prompt in some]


def encode_requests(requests: Sequence[Request], base: Base, runtime: Runtime) -> dict[str, Tensor]:
    """The features are not projected, so that they serve every model on this base."""
    encoder_dir = base.locate(*TEXT_ENCODER_PARTS)
    return encode_texts(encoder_dir, prompts_to_encode(requests), runtime.device, project=False)


def sample_video(
    sampler: Sampler,
    request: Request,
    texts: Mapping[str, Tensor],
    guardrail: Guardrail,
    *,
    keep_original: bool = False,
) -> Iterator[np.ndarray]:
    """`texts` has the features of `prompts_to_encode`. Raises BlockedError at a clip that the guardrail blocks."""
    original = request.video_path if keep_original else None
    if original:
        yield from read_whole_video(original, request.height, request.width, request.fps)
    for clip, part in sample_clips(sampler, request, texts, with_first_frames=not original):
        yield from guardrail.check_video(clip)[part]


def sample_clips(
    sampler: Sampler, request: Request, texts: Mapping[str, Tensor], *, with_first_frames: bool = True
) -> Iterator[tuple[np.ndarray, slice]]:
    """Each clip, which has not been through the guardrail, and the part of it that continues the video."""
    options = request.options
    positive = sampler.denoiser.project(texts[request.prompt])
    negative = sampler.denoiser.project(texts[negative_prompt_of(request)]) if options.is_guided else None
    text = PromptFeatures(positive, negative)
    rollout = RolloutState.start(request.first_frames, options.contexts, text, request.seed, request.extras)

    num_repeated = 0 if with_first_frames else rollout.length
    for chunk in sampler.chunks([rollout], options, request.length - rollout.length):
        num_new = chunk.prediction.frames.shape[1]
        yield chunk.clips[0], slice(num_repeated, len(rollout.frames) + num_new)
        (rollout,) = chunk.rollouts
        num_repeated = len(rollout.frames)
        if request.length > request.num_frames:
            logger.info(f"Made {rollout.length} of {request.length} frames")
