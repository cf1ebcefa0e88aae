"""Make videos with the stock pipeline, from prompts that were encoded beforehand."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKLWan, CosmosTransformer3DModel
from PIL import Image

from cosmos25 import tuned
from cosmos25.convert.adapter import Tensors
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.convert.weights import Weights, base_tensors, empty_transformer, modules_of
from cosmos25.errors import InputError
from cosmos25.generation.denoiser import Denoiser, Trainer, import_trainer
from cosmos25.generation.extras import Extras, collate_extras
from cosmos25.generation.guardrail import Guardrail, autograd_preserved
from cosmos25.generation.prompts import Request
from cosmos25.model.distilled import DistilledScheduler
from cosmos25.model.encoders import encode_prompts, load_vae, release_memory, truncated_prompts
from cosmos25.model.outcome_head import add_robot_modules

try:
    with autograd_preserved():
        from diffusers import Cosmos2_5_PredictBasePipeline, UniPCMultistepScheduler
        from diffusers.pipelines.cosmos.pipeline_cosmos2_5_predict import DEFAULT_NEGATIVE_PROMPT
except RuntimeError as error:  # how Diffusers reports a cosmos_guardrail whose OpenCV lacks libGL, say
    raise InputError(
        f"the pipeline, or the cosmos_guardrail that it imports, is not properly installed: {error.__cause__}"
    ) from error

logger = logging.getLogger(__name__)
OFFLOADS = ("none", "model", "blocks")
FORWARDS = ("auto", "tuned", "stock")
COMPILES = {"auto": None, "on": True, "off": False}


def encode_texts(
    model_dir: Path, prompts: Sequence[str], device: torch.device, *, project: bool
) -> list[tuple[str, torch.Tensor]]:
    """Each prompt with its features [1, 512, width]. The encoder is freed afterwards."""
    for prompt in truncated_prompts(model_dir, prompts) - {DEFAULT_NEGATIVE_PROMPT}:
        logger.warning(f"The model reads only the first 512 tokens of the prompt {prompt[:60]!r}...")

    def encode(device: torch.device) -> list[tuple[str, torch.Tensor]]:
        texts = encode_prompts(model_dir, prompts, device, project=project)
        return [(prompt, text[None]) for text, prompt in zip(texts, prompts, strict=True)]

    # The 7B encoder takes 13 GiB: more than a GPU needs for the 2B transformer.
    with suppress(torch.OutOfMemoryError):
        return encode(device)
    logger.warning("The text encoder does not fit on the GPU, so it runs on the CPU")
    release_memory()
    return encode(torch.device("cpu"))


def load_pipeline(
    weights: Weights, guardrail: Guardrail, device: torch.device, dtype: torch.dtype, **options: Any
) -> Any:
    """The pipeline of a base model, an adapter or a full fine-tune, ready to run. `load_models` has the options."""
    if weights.embedders:
        raise InputError(
            "these weights predict from actions: pass --actions to generate.py, or use cosmos25.WorldModel"
        )
    return load_models(weights, guardrail, device, dtype, **options)


def load_models(
    weights: Weights,
    guardrail: Guardrail,
    device: torch.device,
    dtype: torch.dtype,
    *,
    offload: str,
    tiling: bool,
    forward: str = "stock",
    compile: str = "auto",
    trainer: str | Path | None = None,
) -> Any:
    """As `load_pipeline`, also for a world model, which only the pipeline's parts can run.

    With `trainer`, the pipeline's transformer is a `Denoiser`.
    """
    check_trainer(weights.info, trainer)
    if trainer and offload == "blocks":
        raise InputError("--offload blocks cannot know when an edit uses its modules: with --trainer, drop it")
    transformer = empty_transformer(weights.config)
    home = device if offload == "none" else "cpu"

    def placed(tensors: Tensors) -> Tensors:
        return {key: tensor.to(home, dtype) for key, tensor in tensors.items()}

    stock = weights.own or weights.base.once("transformer", lambda: placed(base_tensors(weights.base)))
    transformer.load_state_dict(placed(stock | weights.unfrozen), assign=True)
    if weights.added and not trainer:
        logger.warning(
            f"The run also trained {modules_of(weights.added)}, which the stock model lacks, so it is not used."
            f" If it takes part in the prediction, attach it in a trainer's add_modules, and pass --trainer"
        )
    if adapter := weights.adapter:
        # In order, because Diffusers takes a first key without "lora_A" for an older format.
        tensors = dict(sorted(adapter.tensors.items()))
        transformer.load_lora_adapter(tensors, prefix=None, metadata=adapter.config)
    add_robot_modules(transformer, **weights.info.specs)
    transformer.load_state_dict(weights.embedders, strict=False)
    edited = _apply_edits(transformer.requires_grad_(False), Path(trainer), weights, dtype) if trainer else None
    _choose_forward(transformer.eval().requires_grad_(False), forward, compile)
    denoiser = Denoiser(transformer.to(home), device, dtype, edited) if edited else transformer
    model_dir = weights.base.locate("vae", "scheduler")
    build = partial(build_pipeline, model_dir, None, guardrail, tiling=tiling or offload != "none")
    pipeline = copy.copy(weights.base.once("pipeline", build))
    pipeline.transformer = denoiser
    if weights.info.distilled:
        pipeline.scheduler = DistilledScheduler()
    if offload == "model":
        pipeline.enable_model_cpu_offload(device=device)
    else:
        pipeline.vae.to(device)
    if offload == "blocks":
        transformer.enable_group_offload(device, offload_type="block_level", num_blocks_per_group=1)
    return pipeline


def check_trainer(info: TrainingInfo, trainer: str | Path | None) -> None:
    if info.trainer_flags and not trainer:
        raise InputError(
            "these weights predict through an edited add_modules or predict_velocity: pass --trainer with that file,"
            " or `trainer=` in Python. A run keeps a copy as trainer-HASH.py: read it before you run it"
        )


def _apply_edits(transformer: CosmosTransformer3DModel, path: Path, weights: Weights, dtype: torch.dtype) -> Trainer:
    trainer, add_modules = import_trainer(path, weights.info)
    trainer.args.mixed_precision = "no" if dtype == torch.float32 else "bf16"
    add_modules(transformer, trainer.args)
    saved = weights.own | weights.added | weights.unfrozen  # again, since an edit may have replaced a stock layer
    shapes = {key: tensor.shape for key, tensor in transformer.state_dict().items()}
    wrong = [key for key, tensor in weights.added.items() if shapes.get(key) != tensor.shape]
    wrong += [key for key, each in transformer.named_parameters() if each.requires_grad and key not in saved]
    if wrong:
        raise InputError(f"{path} and these weights differ in {wrong[0]}: --trainer takes the trainer that made them")
    transformer.load_state_dict(saved, strict=False)
    return trainer


def _choose_forward(transformer: CosmosTransformer3DModel, forward: str, compile: str) -> None:
    if forward not in FORWARDS or compile not in COMPILES:
        raise InputError(f"forward must be one of {FORWARDS}, and compile one of {tuple(COMPILES)}")
    reason = None if forward == "stock" else tuned.tune_for_inference(transformer, compile=COMPILES[compile])
    if reason and forward == "tuned":
        raise InputError(f"the tuned forward cannot be used, because {reason}: pass --forward stock")
    if reason:
        logger.info(f"Using the stock forward, because {reason}")
    if (reason or forward == "stock") and compile == "on":
        for block in transformer.transformer_blocks:
            block.compile()


def build_pipeline(
    model_dir: Path, transformer: CosmosTransformer3DModel, guardrail: Guardrail, *, tiling: bool
) -> Any:
    """The stock pipeline without its text encoder. The VAE is on the host."""
    vae = load_vae(model_dir, torch.device("cpu"), tiling=tiling)
    if not tiling:
        _tile_when_out_of_memory(vae)
    return Cosmos2_5_PredictBasePipeline(
        text_encoder=None,
        tokenizer=None,
        transformer=transformer,
        vae=vae,
        scheduler=UniPCMultistepScheduler.from_pretrained(model_dir / "scheduler"),
        safety_checker=guardrail,
    )


def _tile_when_out_of_memory(vae: AutoencoderKLWan) -> None:
    """Decoding 704x1280 whole takes over 16 GiB, and comes last: failing then would waste all the denoising."""
    decode = vae.decode

    def decode_or_tile(*args: Any, **kwargs: Any) -> Any:
        with suppress(torch.OutOfMemoryError):
            return decode(*args, **kwargs)
        logger.warning("The VAE ran out of GPU memory, so from now on it works in tiles, as with --vae_tiling")
        vae.enable_tiling()
        return decode(*args, **kwargs)

    vae.decode = decode_or_tile


def render(
    pipeline: Any, request: Request, text: torch.Tensor, negative_text: torch.Tensor, conditional_frame_timestep: float
) -> np.ndarray | None:
    """uint8 [frames, height, width, 3], or None if the guardrail blocks the video."""
    frames = draw(pipeline, request, text, negative_text, conditional_frame_timestep)
    return pipeline.safety_checker.check_video(frames)


def draw(
    pipeline: Any, request: Request, text: torch.Tensor, negative_text: torch.Tensor, conditional_frame_timestep: float
) -> np.ndarray:
    """As `render`, for a caller that passes the frames through the guardrail itself."""
    start = [] if request.first_frames is None else [Image.fromarray(frame) for frame in request.first_frames]
    device, dtype = pipeline._execution_device, pipeline.transformer.dtype
    frames = request.first_frame_number + np.arange(request.num_frames)
    extras = request.extras or Extras()
    pipeline.transformer.extra = collate_extras([extras.window(frames, 0, pipeline.vae)], extras.kinds, device)
    text, negative_text = map(getattr(pipeline.transformer, "project", lambda text: text), (text, negative_text))
    with tuned.reusing_text(pipeline.transformer):
        (videos,) = pipeline(
            image=start[0] if len(start) == 1 else None,
            video=start if len(start) > 1 else None,
            prompt_embeds=text.to(device, dtype),
            negative_prompt_embeds=negative_text.to(device, dtype),
            height=request.height,
            width=request.width,
            num_frames=request.num_frames,
            num_inference_steps=request.num_inference_steps,
            guidance_scale=request.guidance_scale,
            conditional_frame_timestep=conditional_frame_timestep,
            generator=torch.Generator().manual_seed(request.seed),  # on the CPU: the same noise on every device
            output_type="np",
            return_dict=False,
        )
    if not np.isfinite(videos).all():
        raise FloatingPointError("the model's output is not finite")
    return (videos[0] * 255).round().astype(np.uint8)


@contextmanager
def failing_to_sample() -> Iterator[None]:
    """For a script: turn the ways in which sampling fails into one line each."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError("out of GPU memory: try --offload model, then --offload blocks, or a smaller video") from None
    except FloatingPointError as error:
        raise InputError(f"{error}: try an earlier checkpoint, or a lower --lora_scale") from error
    except OSError as error:
        raise InputError(str(error)) from error
