"""What the package knows of a trainer: its flags, its caches and its functions."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from inspect import get_annotations
from pathlib import Path
from typing import Any, Protocol, TypedDict

from datasets import Dataset
from torch import Tensor

from cosmos25.data.flags import RAW_DATA_DEFAULTS
from cosmos25.model.actions import Normalizer

ROBOT_KINDS = ("actions", "states", "rewards")
Batch = dict[str, Any]  # what the trainer's `load_sample` returns, to which an edit may add anything
Loss = Tensor | dict[str, Tensor]
Line = dict[str, float]  # of metrics.jsonl
Record = dict[str, Any]  # a JSON object, such as run.json or a cache's manifest


class Row(TypedDict, total=False):
    """A row of a cache's index, and the last three entries that a run adds. See docs/cache-format.md."""

    source: str
    caption: str
    start_seconds: float
    num_frames: int
    height: int
    width: int
    latent_file: str
    text_files: list[str]
    extra_file: str
    step: int
    index: int
    sigma: float


class Cache(Protocol):
    name: str
    folder: Path
    manifest: Record
    rows: Dataset
    held_out: Dataset | None
    null_text: Tensor
    actions: Normalizer | None
    specs: dict[str, Normalizer]  # by those of ROBOT_KINDS that it has
    blend: Callable[[int], tuple[int, int]] | None
    read: Callable[[str], dict[str, Tensor]]
    read_extra: Callable[[Row], Batch]


Clip = tuple[int, Cache, Row]  # a sample's index in the run, and where it comes from


class Method(Protocol):
    """What a trainer says that it is."""

    weights: str  # the file or the folder that `save_weights` writes
    load_sample: Callable[..., Batch]
    make_trainable: Callable[..., None]
    predict_velocity: Callable[..., Tensor]
    loss: Callable[..., Loss]
    save_weights: Callable[..., dict[str, Tensor]]


# The next four classes are the one table of what may change when a run resumes. A flag that an edit added counts as
# one of `LossFlags`. A default stands for a flag that a trainer lacks or has yet to settle; where there is none, None.


class FreeFlags:
    """These may always change: they give the same numbers by other means, or count through the data that they yield."""

    typed_words: list[str]
    shadowed_flags: dict[str, object]  # the package's flags whose names an edit took, with their defaults
    revision: str | None
    height: int | None
    width: int | None
    num_frames: int | None
    eval_fraction: float | None
    max_train_samples: list[int] | None
    stopping_strategy: str
    num_train_epochs: int = 1
    reset_action_embedder: bool
    context_frames: int | None
    train_batch_size: int = 1
    gradient_accumulation_steps: int = 1
    data_parallel_size: int = 1
    context_parallel_size: int
    fsdp: bool
    forward: str = "auto"
    compile: str = "auto"
    gradient_checkpointing: str = "auto"
    gpu_memory_gib: float | None
    use_paged_adam: bool
    ema_on_host: bool
    dry_run: bool
    profile: bool
    report_to: str
    max_nonfinite_steps: int
    eval_steps: int | None
    max_eval_samples: int | None
    early_stopping_patience: int | None
    validation_prompt: list[str] | None
    validation_file: str | None
    validation_episodes: int | None
    validation_steps: int | None
    num_inference_steps: int
    guidance_scale: float
    safety_checker: str | None
    output_dir: Path
    checkpointing_steps: int
    checkpointing_epochs: int | None
    checkpointing_minutes: float | None
    checkpoints_total_limit: int | None
    resume_from_checkpoint: str | None
    resume_with_changes: bool
    push_to_hub: bool
    hub_model_id: str | None
    hub_public: bool
    hub_push_checkpoints: bool


class TrainingFlags:
    """These need --resume_with_changes. The held-out loss still measures the same."""

    dataset_name: list[str]
    max_train_steps: int = 0  # only under a schedule that ends with the run
    seed: int = 0
    global_batch_size: int = 1
    flow_shift: float
    high_sigma_prob: float | None
    cfg_dropout: float
    learning_rate: float = 1.0
    lr_scheduler: str
    lr_scheduler_kwargs: Record
    lr_warmup_steps: int = 0
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    adam_weight_decay: float
    max_grad_norm: float
    lora_dropout: float = 0.0
    ema_rate: float


class LossFlags:
    """These need --resume_with_changes too, and earlier held-out losses are then no longer compared with later ones."""

    dataset_probs: list[float] | None
    conditional_frame_probs: list[float] | None
    conditional_frame_timestep: float
    mixed_precision: str
    float8_base: bool


class FixedFlags:
    """These can never change, since a checkpoint's tensors fit no others."""

    trained: str  # the method's `weights`
    pretrained_model_name_or_path: str
    init_lora: str | None
    rank: int | None
    lora_alpha: float | None
    lora_layers: str | None
    use_dora: bool
    use_rslora: bool
    use_8bit_adam: bool
    use_ema: bool = False


def names_in(*groups: type) -> set[str]:
    return {name for group in groups for name in get_annotations(group)}


class Settings(FreeFlags, TrainingFlags, LossFlags, FixedFlags):
    """A copy of a trainer's flags, for the package to read. `flags` has all of them, also those that an edit added."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        self.flags = flags
        ours = {"typed_words": [], "shadowed_flags": {}, **flags, **flags.get("shadowed_flags", {})}
        for name in FLAG_NAMES:
            setattr(self, name, getattr(self, name, None) if ours.get(name) is None else ours[name])

    def replace(self, **flags: object) -> "Settings":
        return Settings({**self.flags, **flags})

    def as_args(self) -> Namespace:
        return Namespace(**self.flags)

    def was_typed(self, name: str) -> bool:
        return any(word.partition("=")[0] == f"--{name}" for word in self.typed_words)

    @property
    def is_lora(self) -> bool:
        return self.trained == "pytorch_lora_weights.safetensors"

    @property
    def samples_seen(self) -> int:
        """0 while the run's length is not settled."""
        return self.max_train_steps * self.global_batch_size

    @property
    def added_flags(self) -> Record:
        """Those that an edit added. They may hold keys or paths, so they stay on this machine."""
        known = (FLAG_NAMES | RAW_DATA_DEFAULTS.keys()) - set(self.shadowed_flags)
        return {name: value for name, value in self.flags.items() if name not in known}

    @property
    def model(self) -> tuple[str, str | None]:
        return self.pretrained_model_name_or_path, self.revision


FLAG_NAMES = names_in(*Settings.__bases__)
