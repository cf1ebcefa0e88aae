"""Fine-tune all of Cosmos-Predict2.5's transformer.

    accelerate launch train_cosmos25_t2w.py --pretrained_model_name_or_path nvidia/Cosmos-Predict2.5-2B \\
        --dataset_name my_clips --height 480 --width 832 --num_frames 49 --max_train_steps 2000 --output_dir my_model

Copy this file and edit it. The method comes first, and you may stop reading after `main`.
docs/editing.md has worked edits.
"""

import json
import logging
import math
import os
import shutil
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import defaultdict, namedtuple
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from glob import escape
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

# Without the package, `PlainRun`, at the end of this file, takes the place of `Run`.
if HAS_PACKAGE := getattr(find_spec("cosmos25"), "origin", None):  # a mere folder of that name has no origin
    import cosmos25

    if __name__ == "__main__":
        cosmos25.start_script()  # before the libraries, since it names those that are too old
    from cosmos25 import InputError, Run
    from cosmos25.cli.parser import Parser

import datasets
import huggingface_hub as hub
import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import concatenate, parse_flag_from_env, recursively_apply, send_to_device
from diffusers import CosmosTransformer3DModel
from diffusers.optimization import SchedulerType, get_scheduler
from diffusers.training_utils import cast_training_params
from numpy.random import Generator, default_rng
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn import Module
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer
from torch.utils.data import BatchSampler, default_collate
from tqdm import tqdm

logger = logging.getLogger("cosmos25")
Args = Namespace
Row = dict[str, Any]  # a row of a cache's index: see docs/cache-format.md
Batch = Row  # what `load_sample` returns, stacked
Tensors = dict[str, Tensor]
Loss = Tensor | Tensors  # one value for each clip, or named terms of that shape
Metrics = dict[str, float]  # a line of metrics.jsonl
Method = namedtuple("Method", "weights load_sample make_trainable predict_velocity loss save_weights")

WEIGHTS = "transformer/"

# ---- 1. The method: flags, a sample, the model, one pass, the loss, the optimiser, the loop


def parse_args(argv: list[str] | None = None) -> Args:
    parser = make_parser(learning_rate=5e-5)
    add = parser.add_argument_group("averaged weights").add_argument
    add("--use_ema", action="store_true", help="Keep NVIDIA's power EMA, evaluate it, and save it in ema/.")
    add("--ema_rate", type=float, default=0.1, help="The average spans about this share of the run.")
    add("--ema_on_host", action="store_true", help="Keep the average in host memory.")

    args = Run.parse_flags(parser, argv, proportions, make_schedule)
    args.use_ema |= args.ema_on_host
    return args


def make_parser(learning_rate: float) -> ArgumentParser:
    parser = Parser(__doc__, allow_abbrev=False)
    add = parser.add_argument_group("model and data").add_argument
    add("--pretrained_model_name_or_path", default="miniature", help="The base model: a Hub id or a folder.")
    add("--revision", help="The model's Hub revision. For NVIDIA's the default is diffusers/base/post-trained.")
    add(
        "--dataset_name",
        nargs="+",
        default=[],
        help="Caches from preprocess.py, or raw data: folders or Hub ids.",
    )
    add("--eval_fraction", type=float, help="Hold out this share of the videos, by default 0.03. 0 holds out none.")

    add = parser.add_argument_group("the step").add_argument
    add("--seed", type=int, default=0, help="The order of the clips and all noise follow from this.")
    add("--max_train_steps", type=int, help="Take this many optimiser steps. It overrides --num_train_epochs.")
    add("--num_train_epochs", type=int, default=1, help="Go through the clips this many times.")
    add("--train_batch_size", type=int, default=1, help="Each GPU takes this many clips in a pass.")
    add("--gradient_accumulation_steps", type=int, default=1, help="A step adds up this many passes.")
    add("--flow_shift", type=float, default=5.0, help="Values above 1 favour high noise levels.")
    add("--high_sigma_prob", type=float, help="Draw this share of sigmas from 0.98 to 1: 0.05 for 14B, otherwise 0.")
    add("--cfg_dropout", type=float, default=0.2, help="Drop this share of the captions.")
    add(
        "--conditional_frame_probs",
        type=proportions,
        default="1,0,0",
        help="The odds of 0, 1 and 2 clean frames.",
    )
    add("--conditional_frame_timestep", type=float, help="The timestep of clean frames. Negative means sigma.")

    add = parser.add_argument_group("optimiser").add_argument
    add(
        "--learning_rate",
        type=float,
        default=learning_rate,
        help="The schedule multiplies this learning rate.",
    )
    add("--lr_scheduler", default="constant", help="Name one of Diffusers' or NVIDIA's: see docs/training.md.")
    add("--lr_warmup_steps", type=int, default=0, help="Raise the learning rate over this many steps.")
    add("--adam_beta1", type=float, default=0.9)
    add("--adam_beta2", type=float, default=0.999)
    add("--adam_epsilon", type=float, default=1e-8)
    add("--adam_weight_decay", type=float, default=1e-4)
    add("--max_grad_norm", type=float, default=1.0, help="Clip the gradient to this norm. 0 switches clipping off.")
    add("--use_8bit_adam", action="store_true", help="Keep AdamW's state in 8 bits.")
    add_plumbing_flags(parser)
    return parser


def draw_sigma(rng: Generator, shift: float, high_sigma_prob: float) -> float:
    """A noise level from 0 (clean) to 1 (pure noise): a logit-normal draw, shifted towards 1."""
    unshifted = 1 / (1 + math.exp(-rng.standard_normal()))
    if rng.random() < high_sigma_prob:
        lowest = 0.98 / (shift - (shift - 1) * 0.98)  # the shift maps this to 0.98
        unshifted = rng.uniform(lowest, 1)
    return shift * unshifted / (1 + (shift - 1) * unshifted)


def load_sample(cache: "Cache", row: Row, rng: Generator, args: Args) -> Batch:
    """A clip with all that is random about it drawn from `rng`, on the CPU so that every device sees the same."""
    latents = cache.read(row["latent_file"])["latents"].float()  # [channels, frames, height, width]
    text_files = row["text_files"]  # one for each of the clip's captions
    text_file = text_files[int(rng.random() * len(text_files))]
    text = cache.read(text_file)["text"]
    if rng.random() < args.cfg_dropout:
        text = cache.null_text.to(text).expand_as(text)

    frames = latents.shape[1]
    clean_frames = rng.choice(len(args.conditional_frame_probs), p=args.conditional_frame_probs)
    is_clean = torch.arange(frames) < min(clean_frames, frames - 1)  # one frame is always left to predict

    sigma = draw_sigma(rng, args.flow_shift, args.high_sigma_prob)
    sigma = row.get("sigma", sigma)  # only held-out rows have one: they are measured at fixed noise levels
    noise = rng.standard_normal(latents.shape, dtype=np.float32)
    return {
        "source": row["source"],
        "step": row.get("step", 0),
        "latents": latents,
        "text": text,
        "clean": is_clean.view(1, frames, 1, 1),
        "sigma": torch.tensor(sigma, dtype=torch.float32),
        "noise": torch.from_numpy(noise),
        "extra": cache.read_extra(row),  # the clip's other columns by name, and a robot's normalised actions
    }


def unfreeze(transformer: CosmosTransformer3DModel, args: Args) -> None:
    """Train everything, but the text projection only when the cache holds the features from before it."""
    transformer.requires_grad_(True)
    transformer.crossattn_proj.requires_grad_(transformer.config.use_crossattn_projection)


def add_modules(transformer: CosmosTransformer3DModel, args: Args) -> None:
    """Attach your own modules and hooks to the transformer here. They are trained, saved and resumed with it."""


def predict_velocity(model: Module, noisy: Tensor, timestep: Tensor, batch: Batch, args: Args) -> Tensor:
    """One pass of the network, which gets here what the stock pipeline gives it."""
    text = batch["text"]
    height, width = noisy.shape[-2:]
    inputs = {
        "hidden_states": noisy,
        "timestep": timestep,  # sigma itself, from 0 to 1
        "encoder_hidden_states": text.float() if args.mixed_precision == "no" else text,
        "condition_mask": batch["clean"].expand_as(noisy[:, :1]).float(),
        "padding_mask": noisy.new_zeros(1, 1, 8 * height, 8 * width),  # a latent is 8 pixels a side
    }
    if "actions" in batch.get("extra", ()):
        inputs["actions"] = batch["extra"]["actions"]
    return model(**inputs, return_dict=False)[0]


def flow_matching_loss(model: Module, batch: Batch, args: Args) -> Loss:
    """Noise each clip, except its clean frames, and score the velocity that the network predicts."""
    latents = batch["latents"]
    noise = batch["noise"]
    clean = batch["clean"]
    sigma = batch["sigma"].view(-1, 1, 1, 1, 1)

    noisy = (1 - sigma) * latents + sigma * noise
    noisy = torch.where(clean, latents, noisy)
    clean_timestep = args.conditional_frame_timestep
    if clean_timestep < 0:  # which stands for sigma
        clean_timestep = sigma
    timestep = torch.where(clean, clean_timestep, sigma)

    velocity = predict_velocity(model, noisy, timestep, batch, args)
    error = velocity.float() - (noise - latents)
    error = error.masked_fill(clean, 0)  # clean frames still count in the mean
    return error.square().mean(dim=(1, 2, 3, 4))


def make_optimizer(model: Module, checkpoint: Path | None, args: Args) -> Optimizer:
    """Return any plain optimiser. `run.prepare` restores its state, so only an unusual one needs `checkpoint`."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    options = {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": args.adam_weight_decay,
    }
    if args.use_8bit_adam:
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(parameters, is_paged=args.use_paged_adam, **options)
    return torch.optim.AdamW(parameters, fused=True, **options)


def make_schedule(args: Args, total_steps: int) -> Callable[[int], float]:
    """The factor on the learning rate, given the number of steps already taken."""
    name = args.lr_scheduler
    if name not in DIFFUSERS_SCHEDULES:
        return Run.make_nvidia_schedule(args, total_steps)
    scheduler = get_scheduler(
        "constant_with_warmup" if name == "constant" else name,  # or the warm-up would be ignored
        torch.optim.SGD([torch.zeros(1)], args.learning_rate),  # Diffusers wants an optimiser, and we only the formula
        num_warmup_steps=args.lr_warmup_steps,
        num_training_steps=total_steps,
        **args.lr_scheduler_kwargs,
    )
    return scheduler.lr_lambdas[0]


def accumulate_gradients(model: Any, batches: list[Batch], args: Args, accelerator: Accelerator) -> Loss:
    """Add up the global batch's gradient, and return the losses of this process's clips."""
    losses = []
    for batch in batches:
        torch.manual_seed(hash((args.seed, batch["first_index"])))  # for dropout layers
        defers_sync = hasattr(model, "no_sync") and batch is not batches[-1]  # DDP averages after the last pass
        batch = send_to_device(batch, accelerator.device, non_blocking=True)
        with model.no_sync() if defers_sync else nullcontext():
            with accelerator.autocast():
                loss = flow_matching_loss(model, batch, args)
                if head := getattr(getattr(model, "module", model), "outcome_head", None):
                    loss = head.add_terms(loss, batch)  # those of --state_column and --reward_column
            loss = recursively_apply(torch.mul, loss, batch["weight"])  # 0 for a padding pass: see load_step
            total = sum_terms(loss).sum()
            # DDP will divide by the number of processes, so that is multiplied back in.
            accelerator.backward(total * args.data_parallel_size / args.global_batch_size)
        losses.append(recursively_apply(Tensor.detach, loss))
    return concatenate(losses)


def main(args: Args) -> None:
    accelerator = make_accelerator(args)
    method = Method(
        WEIGHTS,
        load_sample,
        unfreeze,
        predict_velocity,
        flow_matching_loss,
        save_transformer,
    )
    run = Run(args, accelerator, method, list_plumbing())
    run.open_data()  # This settles the flags that depend on the data. From here on they are only read.
    if args.dry_run:
        return

    transformer = run.load_transformer(torch.float32)  # the checkpoint's, if the run resumes
    unfreeze(transformer, args)
    run.add_robot_modules(transformer)  # With actions: their embedder, and a head for any state and reward.
    add_modules(transformer, args)
    run.place_model(transformer)  # This chooses the forward pass, and moves or shards the weights.
    optimizer = make_optimizer(transformer, run.checkpoint, args)
    model, optimizer = run.prepare(optimizer)  # This wraps the model for DDP, and restores the optimiser's state.
    parameters = [*model.parameters()]  # Listing them takes as long as a tenth of a small step.
    schedule = make_schedule(args, args.max_train_steps)

    with run.training() as steps:  # Steps count from 1, and end early on a signal or when early stopping says so.
        for step in steps:
            batches = run.load_step(step)
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * schedule(step - 1)

            losses = accumulate_gradients(model, batches, args, accelerator)
            grad_norm = clip_gradients(parameters, args)
            if step == 1 and grad_norm == 0:
                fail("the first step has no gradient, so nothing can be learnt: check the loss and what is trained")

            metrics = {
                "step": step,
                "lr": optimizer.param_groups[0]["lr"],
                **average_losses(losses, args, accelerator),
                "grad_norm": grad_norm,
            }
            if run.accepts(metrics, sum_terms(losses)):  # A step that is not finite is skipped.
                optimizer.step()
            optimizer.zero_grad(set_to_none=not hasattr(model, "no_sync"))  # DDP would allocate a second set
            run.end_step(metrics)  # This logs, and evaluates and saves a checkpoint when they are due.
    run.finish()  # The weights and the model card are now saved, and pushed if that was asked.


# ---- 2. Plumbing: starting up

CACHE_FORMAT = CHECKPOINT_FORMAT = 1
DIFFUSERS_SCHEDULES = [kind.value for kind in SchedulerType]
EXTRA_WEIGHTS = "extra_weights.safetensors"
SOURCE = Path(__file__).read_bytes()
SCRIPT = f"trainer-{sha256(SOURCE).hexdigest()[:8]}.py"  # the name of the run's copy of this file


def list_plumbing() -> dict:
    """What `Run` wraps of this file, besides the method. An edit to any of these functions takes effect."""
    names = """choose_checkpoints read_cache load_transformer make_schedule resume_optimizer load_batch load_step
        accumulate_gradients staging begin_run log_metrics save_training_state model_card"""
    return {name: globals()[name] for name in names.split()}


def add_plumbing_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("speed and memory").add_argument
    add(
        "--mixed_precision",
        choices=["no", "bf16", "fp16"],
        help="The default is bf16 on a GPU that has it.",
    )
    add(
        "--forward",
        choices=["auto", "tuned", "stock"],
        default="auto",
        help="Tuned gives the same numbers faster.",
    )
    add(
        "--compile",
        choices=["auto", "on", "off"],
        default="auto",
        help="Auto compiles the tuned forward on a GPU.",
    )
    add(
        "--gradient_checkpointing",
        choices=["auto", "none", "selective", "full"],
        nargs="?",
        default="auto",
        const="auto",
        help="Auto fits the GPU.",
    )
    add = parser.add_argument_group("output").add_argument
    add(
        "--output_dir",
        type=Path,
        default="outputs/run",
        help="The run's files go here.",
    )
    add("--checkpointing_steps", type=int, default=500, help="Save a checkpoint every so many steps.")
    add("--checkpoints_total_limit", type=int, help="Keep this many checkpoints, and the best.")
    add("--resume_from_checkpoint", help="Name a checkpoint, RUN/best, or latest, which starts afresh without one.")
    add("--push_to_hub", action="store_true", help="Upload the result. Log in first, with `hf auth login`.")
    add("--hub_model_id", help="Push to this repository. The default is the output folder's name.")
    add("--hub_public", action="store_true", help="Without this, the repository must be new or private.")


def proportions(text: str) -> list[float]:
    shares = list(map(float, text.split(",")))
    if min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise ArgumentTypeError("shares are numbers from 0 up, and not all 0")
    return [share / sum(shares) for share in shares]


def fail(message: str) -> NoReturn:
    """Stop with one message and a non-zero status: a traceback would only bury the cause."""
    raise InputError(message)


@contextmanager
def or_fail(message: str, *errors: type[Exception]) -> Iterator[None]:
    """Turn these errors, and those with which libraries refuse a file or a request, into one message."""
    errors += OSError, ValueError, RuntimeError, SafetensorError, hub.errors.HTTPError
    try:
        yield
    except errors as error:
        fail(f"{message} ({type(error).__name__}: {error})")


def make_accelerator(args: Args) -> Accelerator:
    logging.basicConfig(format="%(message)s")
    datasets.disable_progress_bars()
    precision = args.mixed_precision or os.getenv("ACCELERATE_MIXED_PRECISION", "no")
    if precision not in ("no", "bf16"):
        fail(f"Cosmos was trained in bf16, whose range {precision} lacks: pass --mixed_precision bf16 or no")
    on_gpu = torch.cuda.is_available() and not parse_flag_from_env("ACCELERATE_USE_CPU")
    if not args.mixed_precision and on_gpu and torch.cuda.is_bf16_supported(including_emulation=False):
        precision = "bf16"
    accelerator = Accelerator(
        mixed_precision=precision,
        kwargs_handlers=[
            InitProcessGroupKwargs(timeout=timedelta(hours=2)),  # processes wait while one saves or uploads
            DistributedDataParallelKwargs(gradient_as_bucket_view=True),
        ],
    )
    if int(os.getenv("WORLD_SIZE", 1)) != accelerator.num_processes:
        fail("the launched processes are not connected. Without GPUs, set ACCELERATE_USE_CPU=true")
    logger.setLevel("INFO" if accelerator.is_main_process else "ERROR")
    return accelerator


# ---- Plumbing: the model and the optimiser


def load_transformer(folder: Path, dtype: torch.dtype, caches: list["Cache"], args: Args) -> CosmosTransformer3DModel:
    with or_fail(f"cannot load {folder}: download or export it again"):
        model, report = CosmosTransformer3DModel.from_pretrained(
            folder,
            torch_dtype=dtype,
            output_loading_info=True,
        )
    if unmatched := report["missing_keys"] + report["unexpected_keys"]:
        fail(f"the weights in {folder} do not match its config: {len(unmatched)} keys, such as {unmatched[0]}")
    model.register_to_config(use_crossattn_projection=caches[0].manifest["text_features"] == "raw")
    torch.manual_seed(args.seed)  # so that layers which an edit adds start alike in every process
    return model.train()


def resume_optimizer(
    optimizer: Optimizer, kind: str, transformer: CosmosTransformer3DModel, checkpoint: Path | None
) -> None:
    """Note how each group of parameters begins, and restore the checkpoint's state."""
    names = {parameter: name for name, parameter in transformer.named_parameters()}
    groups = optimizer.param_groups
    for group in groups:
        group["initial_lr"] = float(group["lr"])
        group["as_made"] = group | {"params": None}  # so that a checkpoint can tell what has changed since
        group["layout"] = [kind, *map(names.get, group["params"])]
    if not checkpoint:
        return

    with or_fail(f"{checkpoint} is damaged: resume from an earlier one"):
        state = torch.load(checkpoint / "optimizer.pt", "cpu", mmap=True)
    if (file := checkpoint / "optimizer_groups.pt").exists():  # optimisers such as Prodigy keep state in the groups
        saved_groups = torch.load(file, transformer.device)
        if [saved.get("layout") for saved in saved_groups] != [group["layout"] for group in groups]:
            fail(f"{checkpoint} had another optimiser, or other groups of parameters: undo that edit, or start anew")
        for group, saved in zip(groups, saved_groups, strict=True):
            group.update(saved)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})  # the saved state, in today's groups


def clip_gradients(parameters: list, args: Args) -> float:
    """Returns the gradient's norm before clipping."""
    norm = get_total_norm([each.grad for each in parameters if each.grad is not None])
    if args.fsdp:
        norm = norm.full_tensor()  # type: ignore[attr-defined]
    if 0 < args.max_grad_norm < norm:  # Most steps are spared a pass over the gradients.
        clip_grads_with_norm_(parameters, args.max_grad_norm, norm)
    return float(norm)


def sum_terms(loss: Loss) -> Tensor:
    if isinstance(loss, Tensor):
        return loss
    if any(term.ndim != 1 for term in loss.values()):
        fail(f"each term of the loss must have one value for each clip: check {list(loss)}")
    return sum(loss.values())  # type: ignore[return-value]


def average_losses(losses: Loss, args: Args, accelerator: Accelerator) -> Metrics:
    """The mean of the loss, and of each of its terms, over the global batch."""
    terms = {"loss": sum_terms(losses)}
    if isinstance(losses, dict):
        terms |= {f"loss/{name}": term for name, term in losses.items()}
    share = args.data_parallel_size / args.global_batch_size
    return {name: share * accelerator.reduce(term.sum(), "mean").item() for name, term in terms.items()}


# ---- Plumbing: the data


@dataclass
class Cache:
    name: str
    folder: Path
    manifest: dict
    rows: datasets.Dataset
    held_out: datasets.Dataset | None
    null_text: Tensor = torch.zeros(())  # what stands in for every token of a dropped caption
    actions: Any = None  # how a robot's actions are normalised
    blend: Callable | None = None  # from a sample's index to its cache, and its index there

    def read(self, file: str) -> Tensors:
        if Path(file).anchor or ".." in file:
            fail(f"the cache {self.name} names a file outside its folder, {file!r}: run preprocess.py on its data")
        with or_fail(f"the cache {self.name} is damaged at {file}: run preprocess.py on it again"):
            return load_file(self.folder / file)

    def read_extra(self, row: Row) -> Row:
        extra = json.loads(row.get("extra_text") or "{}")
        if row.get("extra_file"):
            extra |= self.read(row["extra_file"])
        if self.actions:
            extra["actions"] = self.actions.normalize(extra["actions"])
        return extra


Clip = tuple[int, Cache, Row]  # a sample's index in the run, and where it comes from


def read_cache(name: str, folder: Path) -> Cache:
    advice = f"cannot open {name}: run preprocess.py on it again or, if the disk is at fault, set HF_DATASETS_CACHE"
    with or_fail(advice, KeyError, TypeError, datasets.exceptions.DatasetsError):
        manifest = json.loads((folder / "manifest.json").read_bytes())
        if manifest["format_version"] != CACHE_FORMAT:
            fail(f"{name} has cache format {manifest['format_version']}, not {CACHE_FORMAT}: update this script")
        patterns = {split: escape(f"{folder.absolute()}/{file}") for split, file in manifest["index"].items()}
        splits = datasets.load_dataset("parquet", data_files=patterns)
    held_out = splits.get("validation", splits.get("test"))
    return Cache(name, folder, manifest, splits["train"], held_out)


@lru_cache
def shuffled(seed: int, dataset: int, size: int, epoch: int) -> np.ndarray:
    return default_rng([seed, 1, dataset, epoch]).permutation(size)


def pick_clip(index: int, caches: list[Cache], args: Args) -> tuple[Cache, Row]:
    """The clip that is sample `index` of the run. It follows from the seed and the index alone."""
    dataset = 0
    if blend := caches[0].blend:  # The package sets it when there are several caches.
        dataset, index = blend(index)
    cache = caches[dataset]
    epoch, place = divmod(index, len(cache.rows))
    order = shuffled(args.seed, dataset, len(cache.rows), epoch)
    return cache, cache.rows[int(order[place])]


def load_batch(clips: list[Clip], args: Args) -> Batch:
    samples = []
    for index, cache, row in clips:
        rng = default_rng([args.seed, 2, index])
        samples.append(load_sample(cache, row, rng, args))
    return default_collate(samples) | {"first_index": clips[0][0], "weight": 1.0}


def load_step(step: int, caches: list[Cache], args: Args, accelerator: Accelerator) -> tuple[list[Batch], list[Clip]]:
    """This process's batches for a step, each of one shape, and the clips of the whole global batch."""
    clips = []
    by_shape = defaultdict(list)
    for index in range((step - 1) * args.global_batch_size, step * args.global_batch_size):
        cache, row = pick_clip(index, caches, args)
        clip = index, cache, row | {"step": step, "index": index}
        clips.append(clip)
        by_shape[row["num_frames"], row["height"], row["width"]].append(clip)

    passes: list = []
    for shape in sorted(by_shape):
        passes += BatchSampler(by_shape[shape], args.train_batch_size, drop_last=False)  # type: ignore[arg-type]
    data_rank = accelerator.process_index // args.context_parallel_size
    our_passes = passes[data_rank :: args.data_parallel_size]
    batches = [load_batch(each, args) for each in our_passes]
    if len(batches) * args.data_parallel_size < len(passes):  # all processes must make as many passes
        idle = load_batch(our_passes[0][:1], args)
        batches.append(idle | {"weight": 0.0})
    return batches, clips


# ---- Plumbing: checkpoints


def save_transformer(folder: Path, transformer: CosmosTransformer3DModel, accelerator: Accelerator) -> Tensors:
    """Every process takes part, and the main one writes. Returns what went into the stock format."""
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    trained: Row = get_model_state_dict(transformer, options=options)
    if not accelerator.is_main_process:
        return {}
    config = {key: value for key, value in transformer.config.items() if not key.startswith("_")}
    config["use_crossattn_projection"] = True
    with torch.device("meta"):  # a stock model to put around the weights
        stock = CosmosTransformer3DModel(**config)
    weights = {key: trained.pop(key) for key in stock.state_dict()}
    stock.load_state_dict(weights, assign=True)
    stock.save_pretrained(folder / WEIGHTS)
    save_extra_weights(folder, trained)
    return weights


def save_extra_weights(folder: Path, weights: Tensors) -> None:
    """What the stock format cannot hold, such as layers that an edit added."""
    if weights:
        copies = {key: tensor.contiguous().clone() for key, tensor in weights.items()}
        save_file(copies, folder / EXTRA_WEIGHTS)


def save_training_state(folder: Path, step: int, state: dict, settings: Row, args: Args) -> None:
    """What makes saved weights a checkpoint. `state` is the optimiser's state dict."""
    torch.save(state["state"], folder / "optimizer.pt")
    torch.save(list(map(own_state, state["param_groups"])), folder / "optimizer_groups.pt")
    shutil.copy(args.output_dir / "metrics.jsonl", folder)
    contents = {
        "format_version": CHECKPOINT_FORMAT,
        "step": step,
        "settings": settings,
        "script": SCRIPT,
    }
    (folder / "checkpoint.json").write_text(json.dumps(contents, indent=2))


def own_state(group: Row) -> Row:
    """What the optimiser has written into a group since it was made. The rest follows from the flags."""
    as_made = group.get("as_made", {})
    return {
        key: group[key]
        for key in group.keys() - {"params", "lr", "as_made"}
        if torch.is_tensor(group[key]) or group[key] != as_made.get(key)
    }


def discard(path: Path) -> None:
    """Rename, then delete, so that a kill never leaves half a folder under its real name."""
    if path.is_dir():
        hidden = path.parent / f".discarded-{time.time_ns()}"
        shutil.rmtree(path.rename(hidden), ignore_errors=True)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A scratch folder whose entries move into `folder` once all of them are safely on disk."""
    scratch = folder / ".saving"
    for leftover in scratch, *folder.glob(".discarded-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        scratch.mkdir(parents=True)
        yield scratch
        for path in filter(Path.is_file, scratch.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file)
        for entry in list(scratch.iterdir()):
            discard(folder / entry.name)
            entry.replace(folder / entry.name)
    except (OSError, SafetensorError, RuntimeError) as error:  # torch reports a full disk as the last
        fail(f"cannot write to {folder} ({error}). Earlier checkpoints are intact: make room, then resume")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def list_checkpoints(output_dir: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = {}
    for path in output_dir.glob("checkpoint-*"):
        step = path.name.removeprefix("checkpoint-")
        if step.isdecimal():
            found[int(step)] = path
    return dict(sorted(found.items()))


def choose_checkpoints(checkpoints: list[Path], args: Args) -> list[Path]:
    """Those to resume from, given the run's own, oldest first. Refuses an output folder that holds another run."""
    output = args.output_dir
    wanted = args.resume_from_checkpoint
    metrics = output / "metrics.jsonl"
    has_run = list_checkpoints(output) or (metrics.is_file() and b'"loss"' in metrics.read_bytes())
    if not wanted:
        if has_run:
            fail(f"{output} already holds a run: pass another --output_dir, or --resume_from_checkpoint latest")
        return []
    if wanted == "latest":
        return checkpoints
    named = output / wanted if (output / wanted).is_dir() else Path(wanted)
    if not (named / "checkpoint.json").is_file():
        fail(f"no checkpoint at {wanted}: pass a checkpoint-N folder, or latest")
    if has_run and named.resolve() not in checkpoints and not named.absolute().parent.samefile(output):
        fail(f"{output} holds a run, and {wanted} is not of it: pass another --output_dir, or resume from latest")
    return [named]


def begin_run(scratch: Path, saved: Row, record: Row, metrics: bytes, args: Args) -> None:
    """Write the files that a run begins with. `saved` and `metrics` are those of its checkpoint, if it has one."""
    if saved.get("script", SCRIPT) != SCRIPT:
        logger.warning(f"This trainer's file has changed since the checkpoint: compare {saved['script']} and {SCRIPT}")
    (scratch / "metrics.jsonl").write_bytes(metrics)
    (scratch / "run.json").write_text(json.dumps(record | {"script": SCRIPT}, indent=2, default=str))
    (scratch / SCRIPT).write_bytes(SOURCE)
    logger.info(f"Training steps {saved['step'] + 1} to {args.max_train_steps}")


def log_metrics(line: Metrics, args: Args) -> None:
    as_json = {key: value if math.isfinite(value) else None for key, value in line.items()}
    with (
        or_fail("cannot write the metrics: make room, then resume"),
        open(args.output_dir / "metrics.jsonl", "a") as file,
    ):
        file.write(json.dumps(as_json) + "\n")


# ---- Plumbing: the model card

NOTICE = "Licensed by NVIDIA Corporation under the NVIDIA Open Model License\n"
TAGS = ["cosmos"]
CARD = """---
{header}
library_name: diffusers
pipeline_tag: text-to-video
license: other
license_name: nvidia-open-model-license
license_link: https://www.nvidia.com/en-us/agreements/enterprise-software/nvidia-open-model-license
---

# A Cosmos-Predict2.5 fine-tune

Built on NVIDIA Cosmos. NVIDIA's licence requires its guardrail, or one like it, when you generate.

{results}

## Settings

Weights and data go by their hashes.

```json
{settings}
```
"""


def model_card(results: str, settings: Row, base_model: str | None, widget: list | None = None) -> dict:
    """The card and NVIDIA's notice, by their files' names."""
    card = CARD.format(
        header=hub.ModelCardData(base_model=base_model, tags=TAGS, widget=widget),
        results=results,
        settings=json.dumps(settings, indent=2),
    )
    return {"README.md": card, "Notice": NOTICE}


# ---- 3. The plain run, which stands in for the package

SNIPPET = """```python
import diffusers

transformer = diffusers.CosmosTransformer3DModel.from_pretrained({repo!r}, subfolder="transformer")
pipe = diffusers.Cosmos2_5_PredictBasePipeline.from_pretrained({base!r}, revision={revision!r}, transformer=transformer)
```"""
FOR_PACKAGE = "eval_fraction init_lora float8_base use_ema ema_on_host"
KEPT_ON_RESUME = """seed global_batch_size use_8bit_adam use_ema rank lora_alpha use_rslora use_dora
    conditional_frame_timestep"""
NOT_NEGATIVE = """seed max_train_steps num_train_epochs flow_shift learning_rate lr_warmup_steps adam_beta1 adam_beta2
    adam_epsilon adam_weight_decay max_grad_norm checkpoints_total_limit rank lora_alpha"""
RANGES = {
    NOT_NEGATIVE: (0, math.inf),
    "train_batch_size gradient_accumulation_steps checkpointing_steps": (1, math.inf),
    "high_sigma_prob cfg_dropout lora_dropout": (0, 1),
}


def refuse_alone(feature: str) -> NoReturn:
    fail(f"{feature} needs the cosmos25 package: run `pip install .` in a clone of its repository")


def fingerprint_projection(projection: Module) -> str:
    """The hash by which a cache knows the text projection that it was made with: of four slices of each tensor."""
    hashes = []
    for key, tensor in sorted(projection.named_parameters("crossattn_proj")):
        slices = [quarter[:1024] for quarter in tensor.flatten().chunk(4)]
        bits = torch.cat(slices).bfloat16().view(torch.int16)
        hashes.append((key, sha256(bits.numpy().data).hexdigest()))
    return sha256(json.dumps([hashes, None, None]).encode()).hexdigest()[:32]


class PlainRun:
    """Trains from one cache with the stock forward, resumes, saves and pushes. `Run` has the same members."""

    @staticmethod
    def parse_flags(parser: ArgumentParser, argv: list[str] | None, *_: Callable) -> Args:
        parser.set_defaults(
            context_parallel_size=1,
            lr_scheduler_kwargs={},
            fsdp=parse_flag_from_env("ACCELERATE_USE_FSDP"),
            dry_run=False,
            use_paged_adam=False,
        )
        args, unknown = parser.parse_known_args(argv)
        flags = vars(args)
        unknown += [f"--{name}" for name in FOR_PACKAGE.split() if flags.get(name)]
        if unknown:
            refuse_alone(f"{unknown[0]} (unless it is misspelt)")
        for names, (least, most) in RANGES.items():
            for name in names.split():
                if flags.get(name) is not None and not least <= flags[name] <= most:
                    fail(f"--{name} must be from {least} to {most}, not {flags[name]}")
        if args.forward == "tuned" or args.gradient_checkpointing == "selective" or args.fsdp:
            refuse_alone("the tuned forward, selective checkpointing or FSDP2")
        if args.pretrained_model_name_or_path == "miniature":
            refuse_alone("the miniature (the default of --pretrained_model_name_or_path)")
        make_schedule(args, 1000)  # so that a wrong name does not wait for the model
        return args

    @staticmethod
    def read_adapter(source: Path | str, args: Args) -> NoReturn:
        refuse_alone("--init_lora")

    @staticmethod
    def make_nvidia_schedule(args: Args, total_steps: int) -> NoReturn:
        refuse_alone(f"--lr_scheduler {args.lr_scheduler} (none of Diffusers')")

    def __init__(self, args: Args, accelerator: Accelerator, method: Method, plumbing: dict) -> None:
        self.args = args
        self.accelerator = accelerator
        self.save_weights = method.save_weights
        output = args.output_dir
        checkpoints = [*list_checkpoints(output).values()]
        chosen = choose_checkpoints(checkpoints, args)
        self.checkpoint = chosen[-1] if chosen else None
        if not checkpoints and not any(output.glob("trainer-????????.py")):  # No run has begun here.
            for name in f"{WEIGHTS} {EXTRA_WEIGHTS} README.md Notice run.json metrics.jsonl".split():
                if (output / name).exists():
                    fail(f"{output} already holds a {name}, which a run would overwrite: pass another folder")

    def open_data(self) -> None:
        args = self.args
        name = " ".join(args.dataset_name)
        if not Path(name, "manifest.json").is_file():
            refuse_alone(f"anything but one cache folder in --dataset_name {name}")
        self.cache = cache = read_cache(name, Path(name))
        if "actions" in cache.manifest:
            refuse_alone("a cache with actions")

        if args.push_to_hub:  # now, so that a refusal costs no training
            with or_fail("cannot push: check --hub_model_id, and run `hf auth login` with a write token"):
                repo = args.hub_model_id or args.output_dir.resolve().name
                repo = args.hub_model_id = hub.create_repo(repo, private=not args.hub_public, exist_ok=True).repo_id
                hub.auth_check(repo, write=True)
            if hub.file_exists(repo, "README.md") and not hub.file_exists(repo, "Notice"):
                fail(f"{repo} has a README.md that no trainer wrote, which a push would replace: pass --hub_model_id")

        model = args.pretrained_model_name_or_path
        if model.lower().startswith("nvidia/cosmos-predict2.5"):
            args.revision = args.revision or "diffusers/base/post-trained"
        self.hub_base = None if Path(model).is_dir() else model
        with or_fail(f"no model {model}: check the spelling; if it is gated, accept its licence and log in"):
            if self.hub_base:
                model = hub.snapshot_download(model, revision=args.revision, allow_patterns="transformer/*")
            self.folder = Path(model, "transformer")
            is_14b = CosmosTransformer3DModel.load_config(self.folder)["num_attention_heads"] == 40

        args.mixed_precision = self.accelerator.mixed_precision
        args.data_parallel_size = self.accelerator.num_processes
        args.global_batch_size = args.train_batch_size * args.gradient_accumulation_steps * args.data_parallel_size
        defaults = {
            "max_train_steps": math.ceil(args.num_train_epochs * len(cache.rows) / args.global_batch_size),
            "high_sigma_prob": 0.05 if is_14b else 0.0,
            "conditional_frame_timestep": -1.0 if is_14b or "pre-trained" in str(args.revision) else 0.0001,
        }
        flags = vars(args)
        flags |= {name: defaults[name] for name in defaults if flags[name] is None}
        kept = {name: flags[name] for name in KEPT_ON_RESUME.split() if name in flags}
        self.settings = kept | {"trained": WEIGHTS, "clips": [len(cache.rows)]}
        logger.warning(
            "Without the cosmos25 package: the stock forward, fewer checks, and no clip is held out."
            f" Running on {self.accelerator.device} with --mixed_precision {args.mixed_precision} and {self.settings}"
        )

    def load_transformer(self, dtype: torch.dtype) -> CosmosTransformer3DModel:
        if self.checkpoint and WEIGHTS == "transformer/":  # A full fine-tune's checkpoint holds the whole model.
            self.folder = self.checkpoint / WEIGHTS
        self.transformer = load_transformer(self.folder, dtype, [self.cache], self.args)
        if made_with := self.cache.manifest["fingerprints"]["projection"]:
            projection = self.transformer.crossattn_proj
            if fingerprint_projection(projection) != made_with:
                fail(f"the cache {self.cache.name} was made for other weights: preprocess with this model")
            # A dropped caption is zeros before the projection, so GELU(bias) after it.
            self.cache.null_text = torch.nn.functional.gelu(projection[0].bias.data.float())
        return self.transformer

    def add_robot_modules(self, transformer: CosmosTransformer3DModel) -> None:
        """A cache with actions has been refused, so there are none."""

    def place_model(self, transformer: CosmosTransformer3DModel) -> None:
        cast_training_params(transformer)  # Small updates would round away in bf16.
        plan = self.args.gradient_checkpointing
        if plan == "full" or (plan == "auto" and self.accelerator.device.type == "cuda"):
            transformer.enable_gradient_checkpointing()
        if self.args.compile == "on":
            for block in transformer.transformer_blocks:
                block.compile()
        transformer.to(self.accelerator.device)

    def prepare(self, optimizer: Optimizer) -> tuple[Module, Optimizer]:
        model = self.accelerator.prepare(self.transformer)
        resume_optimizer(optimizer, type(optimizer).__name__, self.transformer, self.checkpoint)
        if self.checkpoint and (file := self.checkpoint / EXTRA_WEIGHTS).exists():
            self.transformer.load_state_dict(load_file(file), strict=False)
        self.optimizer = optimizer
        return model, optimizer

    @contextmanager
    def training(self) -> Iterator[tqdm]:
        args = self.args
        saved: Row = {"step": 0}
        metrics = b""
        if checkpoint := self.checkpoint:
            with or_fail(f"{checkpoint} is damaged: resume from an earlier one"):
                saved = json.loads((checkpoint / "checkpoint.json").read_bytes())
                metrics = (checkpoint / "metrics.jsonl").read_bytes()
            if saved["format_version"] != CHECKPOINT_FORMAT or saved["step"] > args.max_train_steps:
                fail(f"{checkpoint} is of a later format, or past the run's end: check --max_train_steps")
            for name, was in saved["settings"].items():
                if self.settings.get(name, was) != was:
                    fail(f"the checkpoint is of another run: its {name} was {was}")
        self.step = saved["step"]
        if is_main := self.accelerator.is_main_process:
            with staging(args.output_dir) as scratch:
                begin_run(scratch, saved, {"flags": vars(args), "settings": self.settings}, metrics, args)
        yield tqdm(range(self.step + 1, args.max_train_steps + 1), disable=not is_main)

    def load_step(self, step: int) -> list[Batch]:
        self.started = time.perf_counter()
        self.batches, _ = load_step(step, [self.cache], self.args, self.accelerator)
        return self.batches

    def accepts(self, metrics: Metrics, losses: Tensor) -> bool:
        if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            fail(f"step {metrics['step']} is not finite: look at {self.batches[0]['source']}, or lower --learning_rate")
        return True

    def end_step(self, metrics: Row) -> None:
        if not self.accelerator.is_main_process:
            return
        args = self.args
        self.step = step = metrics["step"]
        log_metrics(metrics | {"step_seconds": time.perf_counter() - self.started}, args)
        if step % args.checkpointing_steps and step < args.max_train_steps:
            return
        with staging(args.output_dir) as scratch:
            folder = scratch / f"checkpoint-{step}"
            self.save_weights(folder, self.transformer, self.accelerator)
            save_training_state(folder, step, self.optimizer.state_dict(), self.settings, args)
        if limit := args.checkpoints_total_limit:
            earlier = [path for number, path in list_checkpoints(args.output_dir).items() if number <= step]
            for path in earlier[:-limit]:
                discard(path)

    def finish(self) -> None:
        self.accelerator.end_training()
        if not self.accelerator.is_main_process:
            return
        args = self.args
        output = args.output_dir
        with staging(output) as scratch:
            self.save_weights(scratch, self.transformer, self.accelerator)
        usage = SNIPPET.format(
            base=self.hub_base or "path/to/the_base_model",
            revision=args.revision,
            repo=args.hub_model_id or ".",
        )
        for name, text in model_card(usage, self.settings | {"steps": self.step}, self.hub_base).items():
            path = output / name
            last_written = output / ".made-by-cosmos25" / name
            if path.exists() and not (last_written.exists() and last_written.read_bytes() == path.read_bytes()):
                logger.warning(f"{path} may have been edited, so it is left as it is")
                continue
            last_written.parent.mkdir(exist_ok=True)
            last_written.write_bytes(text.encode())
            shutil.copyfile(last_written, path)
        logger.info(f"Saved {output / WEIGHTS}")
        if args.push_to_hub:
            files = f"README.md Notice {WEIGHTS}* {EXTRA_WEIGHTS}"
            with or_fail("the upload failed. The files are safe on disk: resume the run to push them"):
                hub.upload_folder(
                    repo_id=args.hub_model_id,
                    folder_path=output,
                    allow_patterns=files.split(),
                    delete_patterns=f"{files} ema/* training_info.json caption_features.safetensors".split(),  # stale
                )


if not HAS_PACKAGE:
    Run, InputError = PlainRun, SystemExit  # type: ignore[assignment, misc]

if __name__ == "__main__":
    main(parse_args())
