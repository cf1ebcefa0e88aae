"""A trainer's flags as the package sees them: typed, and read-only."""

import argparse
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags that the package acts on. A default stands for a flag that a trainer lacks, or has yet to settle."""

    flags: Mapping[str, Any]  # all of them, also those that an edit added
    typed_words: Sequence[str] = ()
    shadowed_flags: Sequence[str] = ()  # flags of the package whose names an edited trainer uses for its own

    pretrained_model_name_or_path: str = "miniature"
    revision: str | None = None
    dataset_name: Sequence[str] = ()
    height: int | None = None
    width: int | None = None
    num_frames: int | None = None
    dataset_probs: Sequence[float] | None = None
    max_train_samples: Sequence[int] | None = None
    stopping_strategy: str = "all_exhausted"
    eval_fraction: float | None = None

    seed: int = 0
    max_train_steps: int = 0
    num_train_epochs: int = 1
    train_batch_size: int = 1
    gradient_accumulation_steps: int = 1
    global_batch_size: int = 1
    flow_shift: float = 5.0
    high_sigma_prob: float | None = None
    cfg_dropout: float = 0.0
    conditional_frame_probs: Sequence[float] = (1, 0, 0)
    conditional_frame_timestep: float = 0.0001
    reset_action_embedder: bool = False

    learning_rate: float = 1.0
    lr_scheduler: str = "constant"
    lr_scheduler_kwargs: Any = None
    lr_warmup_steps: int = 0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    adam_weight_decay: float = 0.0
    max_grad_norm: float = 0.0
    use_8bit_adam: bool = False
    use_paged_adam: bool = False

    rank: int | None = None
    lora_alpha: float | None = None
    lora_layers: str | None = None
    lora_dropout: float = 0.0
    use_dora: bool = False
    use_rslora: bool = False
    init_lora: str | None = None
    float8_base: bool = False
    use_ema: bool = False
    ema_rate: float = 0.1
    ema_on_host: bool = False

    mixed_precision: str | None = None
    forward: str = "auto"
    compile: str = "auto"
    gradient_checkpointing: str = "auto"
    gpu_memory_gib: float | None = None
    fsdp: bool = False
    data_parallel_size: int = 1
    context_parallel_size: int = 1

    eval_steps: int | None = None
    max_eval_samples: int | None = None
    early_stopping_patience: int | None = None
    validation_prompt: list[str] | None = None
    validation_file: str | None = None
    validation_episodes: int | None = None
    validation_steps: int | None = None
    num_inference_steps: int = 36
    guidance_scale: float = 7.0
    safety_checker: str | None = None
    report_to: str = "none"
    max_nonfinite_steps: int = 5
    profile: bool = False
    dry_run: bool = False

    output_dir: Path = Path()
    checkpointing_steps: int = 500
    checkpointing_epochs: int | None = None
    checkpointing_minutes: float | None = None
    checkpoints_total_limit: int | None = None
    resume_from_checkpoint: str | None = None
    resume_with_changes: bool = False
    push_to_hub: bool = False
    hub_model_id: str | None = None
    hub_public: bool = False
    hub_push_checkpoints: bool = False

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Settings":
        flags = {name: value for name, value in vars(args).items() if name != "settings"}
        ours = FLAG_NAMES - set(flags.get("shadowed_flags", ()))
        values = {name: value for name, value in flags.items() if name in ours and value is not None}
        return cls(MappingProxyType(flags), **values)

    def was_typed(self, name: str) -> bool:
        return any(word.partition("=")[0] == f"--{name}" for word in self.typed_words)

    @property
    def is_lora(self) -> bool:
        return "lora_layers" in self.flags

    @property
    def weights_name(self) -> str:
        return "pytorch_lora_weights.safetensors" if self.is_lora else "transformer/"

    @property
    def model(self) -> tuple[str, str | None]:
        return self.pretrained_model_name_or_path, self.revision


FLAG_NAMES = {field.name for field in dataclasses.fields(Settings)} - {"flags"}
