"""From weights to a `Sampler` that is ready to run."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, CosmosTransformer3DModel

from cosmos25 import tuned
from cosmos25.cli.device import check_device, choose_device, choose_precision
from cosmos25.convert.adapter import Tensors
from cosmos25.convert.weights import Base, Weights, empty_transformer, top_level_modules
from cosmos25.errors import InputError
from cosmos25.generation.added_modules import AddedModules, warn_of_unused
from cosmos25.generation.autoencoder import Autoencoder
from cosmos25.generation.denoiser import Denoiser
from cosmos25.generation.edited_trainer import apply_edits, check_trainer
from cosmos25.generation.guardrail import Guardrail, find_checker, load_safety_checker
from cosmos25.generation.sampler import Sampler
from cosmos25.generation.schedulers import Schedulers
from cosmos25.model.encoders import load_vae, speed_up_vae
from cosmos25.model.outcome_head import add_robot_modules

logger = logging.getLogger(__name__)
HOST = torch.device("cpu")
PRECISIONS = {"no": torch.float32, "bf16": torch.bfloat16}
OFFLOADS = ("none", "model", "blocks")
FORWARDS = ("auto", "tuned", "stock")
COMPILES = {"auto": None, "on": True, "off": False}


@dataclass(frozen=True)
class Runtime:
    """Where and how a model runs. The fields are generate.py's flags, and `WorldModel`'s options."""

    device: torch.device
    mixed_precision: str
    is_device_named: bool = True
    offload: str = "none"
    vae_tiling: bool = False
    fast_vae: bool = False
    forward: str = "auto"
    compile: str = "auto"
    trainer: Path | None = None
    safety_checker: str | None = None

    def __post_init__(self) -> None:
        for name, choices in {"offload": OFFLOADS, "forward": FORWARDS, "compile": tuple(COMPILES)}.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")

    @classmethod
    def on(cls, device: str | torch.device | None, mixed_precision: str | None) -> "Runtime":
        """What is not named is the best that the machine has."""
        if mixed_precision not in (None, *PRECISIONS):
            raise InputError(f"mixed_precision must be one of {tuple(PRECISIONS)}, not {mixed_precision!r}")
        if not isinstance(device, str | int | torch.device | None):
            raise InputError(f"device must be a name such as 'cuda', not {device!r}")
        chosen = choose_device(device)
        return cls(chosen, choose_precision(chosen, mixed_precision), is_device_named=device is not None)

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.mixed_precision]

    def check_can_run(self, *models: Weights) -> None:
        """Call it before anything large is downloaded."""
        for base_name in dict.fromkeys(weights.base.name for weights in models):
            check_device(self.device, base_name, asked_for_cpu=self.is_device_named)
            find_checker(base_name, self.safety_checker)
        for weights in models:
            check_trainer(weights.info, self.trainer)


def load_guardrail(base: Base, runtime: Runtime, keeps_video_part: bool = False) -> Guardrail:
    checker = base.load_once("checker", lambda: load_safety_checker(base.locate("vae"), runtime.safety_checker))
    return Guardrail(checker, runtime.device, keeps_video_part and runtime.offload == "none")


def load_sampler(weights: Weights, runtime: Runtime, progress_label: str | None = None) -> Sampler:
    """Of a base model, an adapter, a full fine-tune or a world model."""
    base = weights.base
    denoiser = _load_denoiser(weights, runtime)
    model_dir = base.locate("vae", "scheduler")
    vae = base.load_once("vae", lambda: _load_vae(model_dir, runtime))
    return Sampler(
        denoiser,
        Autoencoder(vae, runtime.device),
        Schedulers(model_dir, weights.info),
        base.timestep_of_clean_frames(),
        progress_label,
    )


def _load_vae(model_dir: Path, runtime: Runtime) -> AutoencoderKLWan:
    home = HOST if runtime.offload == "model" else runtime.device
    vae = load_vae(model_dir, home, tiling=runtime.vae_tiling or runtime.offload != "none")
    if runtime.fast_vae and runtime.dtype == torch.bfloat16:
        speed_up_vae(vae)
    return vae


def _load_denoiser(weights: Weights, runtime: Runtime) -> Denoiser:
    check_trainer(weights.info, runtime.trainer)
    if runtime.trainer and runtime.offload == "blocks":
        raise InputError("--offload blocks cannot know when an edit uses its modules: with --trainer, drop it")
    home = runtime.device if runtime.offload == "none" else HOST
    transformer = _load_transformer(weights, home, runtime.dtype)
    denoiser = Denoiser(transformer, runtime.device, runtime.dtype, is_offloaded=runtime.offload == "model")

    if runtime.trainer:
        denoiser.trainer = apply_edits(transformer, runtime.trainer, weights, runtime.dtype)
    if weights.added and runtime.trainer:
        denoiser.unchecked_modules = AddedModules(list(weights.added), weights.info.input_modules or ())
    elif weights.added:
        warn_of_unused(top_level_modules(weights.added))

    transformer.eval().requires_grad_(False)
    _choose_forward(transformer, runtime)
    transformer.to(home)
    if runtime.offload == "blocks":
        transformer.enable_group_offload(runtime.device, offload_type="block_level", num_blocks_per_group=1)
    return denoiser


def _load_transformer(weights: Weights, device: torch.device, dtype: torch.dtype) -> CosmosTransformer3DModel:
    """Frozen, with its adapter and a robot's modules."""

    def place(tensors: Tensors) -> Tensors:
        return {key: tensor.to(device, dtype) for key, tensor in tensors.items()}

    transformer = empty_transformer(weights.config)
    stock = weights.own or weights.base.load_once("transformer", lambda: place(weights.base.tensors()))
    transformer.load_state_dict(place(stock | weights.unfrozen), assign=True)
    if weights.adapter:
        # In order, because Diffusers takes a first key without "lora_A" for an older format.
        tensors = dict(sorted(weights.adapter.tensors.items()))
        transformer.load_lora_adapter(tensors, prefix=None, metadata=weights.adapter.config)
    add_robot_modules(transformer, **weights.info.specs)
    transformer.load_state_dict(weights.robot_modules, strict=False)
    return transformer.requires_grad_(False)


def _choose_forward(transformer: CosmosTransformer3DModel, runtime: Runtime) -> None:
    if runtime.forward != "stock":
        obstacle = tuned.tune_for_inference(transformer, compile=COMPILES[runtime.compile])
        if obstacle is None:
            return
        if runtime.forward == "tuned":
            raise InputError(f"the tuned forward cannot be used, because {obstacle}: pass --forward stock")
        logger.info(f"Using the stock forward, because {obstacle}")
    if runtime.compile == "on":
        for block in transformer.transformer_blocks:
            block.compile()
