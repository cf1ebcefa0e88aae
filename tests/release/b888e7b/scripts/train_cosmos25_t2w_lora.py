"""Train a LoRA adapter for Cosmos-Predict2.5.

    accelerate launch train_cosmos25_t2w_lora.py --pretrained_model_name_or_path nvidia/Cosmos-Predict2.5-2B \\
        --dataset_name my_clips --height 480 --width 832 --num_frames 49 --max_train_steps 2000 --output_dir my_lora

Copy this file and edit it: alone, it trains from a cache. All that starts with `extras.` is the cosmos25 package's.
"""

import argparse
import contextlib
import functools
import hashlib
import importlib.util
import json
import logging
import math
import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

if HAS_PACKAGE := bool(getattr(importlib.util.find_spec("cosmos25"), "origin", None)):
    from cosmos25.training import extras  # before the libraries, since it names those that are too old

import datasets
import huggingface_hub as hub
import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list, send_to_device
from diffusers import CosmosTransformer3DModel, loaders
from diffusers.optimization import SchedulerType, get_scheduler
from diffusers.training_utils import cast_training_params
from diffusers.utils import check_min_version
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.optim import Optimizer
from tqdm.contrib.logging import tqdm_logging_redirect

check_min_version("0.43.0")

logger = logging.getLogger("cosmos25")
Args = argparse.Namespace
Batch = dict[str, Any]
Row = dict[str, Any]

CACHE_FORMAT = CHECKPOINT_FORMAT = 1
DIFFUSERS_SCHEDULES = [kind.value for kind in SchedulerType]
HUB_ERRORS = (OSError, RuntimeError, ValueError, hub.errors.HTTPError)
KEPT_ON_RESUME = "seed global_batch_size use_8bit_adam use_ema rank lora_alpha use_rslora conditional_frame_timestep"
WEIGHTS = "pytorch_lora_weights.safetensors"
SNIPPET = "pipe = Cosmos2_5_PredictBasePipeline.from_pretrained({base})\npipe.load_lora_weights({repo})"
TAGS = ["cosmos", "lora"]
LORA_LAYERS = "to_q,to_k,to_v,to_out.0,ff.net.0.proj,ff.net.2"

# ---- Flags


def parse_args(argv: list[str] | None = None) -> Args:
    parser = make_parser(learning_rate=1e-4)
    add = parser.add_argument_group("LoRA").add_argument
    add("--rank", type=int, help="32, or that of --init_lora")
    add("--lora_alpha", type=float, help="by default the rank")
    add("--lora_layers", help=f"ends of layer names, by default {LORA_LAYERS}")
    add("--lora_dropout", type=float, default=0.0)
    add("--use_dora", action="store_true")
    add("--use_rslora", action="store_true")
    add("--init_lora", help="start from this adapter: a file, a folder or a Hub id")
    add("--float8_base", action="store_true", help="store the frozen base in float8; changes the numbers a little")
    args = read_flags(parser, argv, for_package=["init_lora", "float8_base"])
    if not args.init_lora:
        args.rank, args.lora_layers = args.rank or 32, args.lora_layers or LORA_LAYERS
        args.lora_alpha = args.lora_alpha or args.rank
    return args


def make_parser(learning_rate: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(usage="%(prog)s [@FILE] [flags]", description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument_group("model and data").add_argument
    add("--pretrained_model_name_or_path", default="miniature", help="a Hub id, a folder, or the built-in miniature")
    add("--revision", help="Hub revision; diffusers/base/post-trained for NVIDIA's repositories")
    add("--dataset_name", nargs="+", default=[], help="caches from preprocess.py, or raw data: folders or Hub ids")
    add("--eval_fraction", type=float, help="share of source videos held out (0.03); 0 switches held-out loss off")
    add = parser.add_argument_group("the step").add_argument
    add("--seed", type=int, default=0)
    add("--max_train_steps", type=int, help="optimiser steps; overrides --num_train_epochs")
    add("--num_train_epochs", type=int, default=1)
    add("--train_batch_size", type=int, default=1, help="clips a pass on each GPU")
    add("--gradient_accumulation_steps", type=int, default=1)
    add("--flow_shift", type=float, default=5.0, help="above 1 favours high noise")
    add("--high_sigma_prob", type=float, help="share of sigmas from 0.98 to 1; 0.05 for 14B, otherwise 0")
    add("--cfg_dropout", type=float, default=0.2, help="share of captions dropped")
    add("--conditional_frame_probs", type=proportions, default="1,0,0", help="shares with 0, 1, 2 clean latent frames")
    add("--conditional_frame_timestep", type=float, help="0.0001; negative means sigma, as for pre-trained revisions")
    add = parser.add_argument_group("optimiser").add_argument
    add("--learning_rate", type=float, default=learning_rate)
    add("--lr_scheduler", default="constant", help="one of Diffusers' or NVIDIA's: see docs/training.md")
    add("--lr_warmup_steps", type=int, default=0)
    add("--adam_beta1", type=float, default=0.9)
    add("--adam_beta2", type=float, default=0.999)
    add("--adam_epsilon", type=float, default=1e-8)
    add("--adam_weight_decay", type=float, default=1e-4)
    add("--max_grad_norm", type=float, default=1.0, help="0 switches clipping off")
    add("--use_8bit_adam", action="store_true")
    add = parser.add_argument_group("speed and memory").add_argument
    add("--mixed_precision", choices=["no", "bf16", "fp16"], help="bf16 on a GPU, otherwise no")
    add("--forward", choices=["auto", "tuned", "stock"], default="auto", help="tuned: the same numbers for less work")
    add("--compile", choices=["auto", "on", "off"], default="auto", help="auto: on for the tuned forward on a GPU")
    plans = ["auto", "none", "selective", "full"]
    add("--gradient_checkpointing", choices=plans, nargs="?", default="auto", const="auto", help="auto: what fits")
    add = parser.add_argument_group("output").add_argument
    add("--output_dir", type=Path, default="outputs/run")
    add("--checkpointing_steps", type=int, default=500)
    add("--checkpoints_total_limit", type=int, help="keep this many, and the best")
    add("--resume_from_checkpoint", help="a checkpoint folder, or latest, which starts afresh when there is none")
    add("--push_to_hub", action="store_true", help="log in first, with `hf auth login` or HF_TOKEN")
    add("--hub_model_id", help="by default the output folder's name")
    add("--hub_public", action="store_true", help="without this, the repository must be new or private")
    return parser


def proportions(text: str) -> list[float]:
    shares = [float(share) for share in text.split(",")]
    if min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise argparse.ArgumentTypeError("shares are numbers from 0 up, and not all 0")
    return [share / sum(shares) for share in shares]


def fail(message: str) -> NoReturn:
    """Stop with one message and a non-zero status: a traceback would only bury the cause."""
    raise SystemExit(f"error: {message}")


@contextlib.contextmanager
def or_fail(message: str, *errors: type[Exception]) -> Iterator[None]:
    errors += (OSError, SafetensorError)
    try:
        yield
    except errors as error:
        fail(f"{message} ({type(error).__name__}: {error})")


def refuse_alone(feature: str) -> NoReturn:
    fail(f"{feature} needs the cosmos25 package: run `pip install .` in a clone of its repository")


def read_flags(parser: argparse.ArgumentParser, argv: list[str] | None, for_package: list[str]) -> Args:
    if HAS_PACKAGE:  # it adds the flags for blends, evaluation and more, and checks all values
        args = extras.parse_flags(parser, argv, proportions, make_schedule)
    else:
        args, unknown = parser.parse_known_args(argv, Args(context_parallel_size=1, lr_scheduler_kwargs={}))
        if typed := unknown or [f"--{name}" for name in [*for_package, "eval_fraction"] if getattr(args, name)]:
            refuse_alone(f"{typed[0]}, unless it is misspelt,")
        if args.forward == "tuned" or args.gradient_checkpointing == "selective":
            refuse_alone("the tuned forward, with selective checkpointing,")
        if len(args.dataset_name) != 1 or not Path(args.dataset_name[0], "manifest.json").is_file():
            refuse_alone(f"anything but one cache folder in --dataset_name {args.dataset_name}")
        if args.lr_scheduler not in DIFFUSERS_SCHEDULES:
            refuse_alone(f"--lr_scheduler {args.lr_scheduler}, which is none of Diffusers',")
        if args.pretrained_model_name_or_path == "miniature":
            refuse_alone("the miniature, which --pretrained_model_name_or_path defaults to,")
        for name, value in vars(args).items():
            most = 1 if name.endswith(("_prob", "_dropout")) else math.inf
            if type(value) in (int, float) and not 0 <= value <= most and name != "conditional_frame_timestep":
                fail(f"--{name} must be from 0 to {most}, not {value}")
        logger.warning("Without the cosmos25 package: the stock forward, no held-out loss, and fewer checks")
    if args.revision is None and args.pretrained_model_name_or_path.lower().startswith("nvidia/cosmos-predict2.5"):
        args.revision = "diffusers/base/post-trained"
    if args.conditional_frame_timestep is None:
        args.conditional_frame_timestep = -1.0 if "pre-trained" in (args.revision or "") else 0.0001
    return args


def start_accelerator(args: Args) -> Accelerator:
    """Also adds `fsdp`, `data_parallel_size` and `global_batch_size` to `args`."""
    launched = os.getenv("ACCELERATE_MIXED_PRECISION", "no")  # the launcher also says "no" when it was told nothing
    if args.mixed_precision is None:
        args.mixed_precision = "bf16" if launched == "no" and torch.cuda.is_available() else launched
    if args.mixed_precision not in ("no", "bf16"):
        fail(f"Cosmos was trained in bf16, whose range {args.mixed_precision} lacks: pass --mixed_precision bf16 or no")
    patience = InitProcessGroupKwargs(timeout=timedelta(hours=2))  # ranks wait while one saves or uploads
    ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    accelerator = Accelerator(mixed_precision=args.mixed_precision, kwargs_handlers=[patience, ddp])
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO if accelerator.is_main_process else logging.ERROR)
    datasets.disable_progress_bars()
    args.fsdp = os.getenv("ACCELERATE_USE_FSDP", "").lower() == "true"
    if int(os.getenv("WORLD_SIZE", "1")) != accelerator.num_processes:
        fail("the launched processes are not connected. Without GPUs, set ACCELERATE_USE_CPU=true")
    if HAS_PACKAGE:
        extras.check_launch(args, accelerator)
    elif args.fsdp:
        refuse_alone("FSDP2")
    args.data_parallel_size = accelerator.num_processes // args.context_parallel_size
    args.global_batch_size = args.train_batch_size * args.gradient_accumulation_steps * args.data_parallel_size
    return accelerator


# ---- The model's files


def locate_transformer(name: str, revision: str | None) -> Path:
    """The model's folder. Of a model on the Hub, only the transformer is fetched."""
    if HAS_PACKAGE:
        return extras.locate_model(name, revision, ["transformer"])  # it also knows the miniature
    if Path(name).is_dir():
        return Path(name)
    with or_fail(f"no model {name}: check the spelling; if it is gated, accept its licence and log in", *HUB_ERRORS):
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns="transformer/*"))


def stored_tensors(folder: Path, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors mapped from a folder's safetensors files: only what is looked at is read."""
    for path in sorted(folder.glob("[!.]*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                yield from ((key, file.get_tensor(key)) for key in file.offset_keys() if key.startswith(prefix))
        except SafetensorError as error:
            fail(f"{path} is damaged ({error}): download or export it again")


def fingerprint(model_dir: Path, part: str) -> str | None:
    """A hash of a subfolder's weights, or of the "projection". None when they are not on disk.

    It reads four slices of each tensor, as bf16: quick for 7B weights, and blind to sharding and storage type.
    """
    folder, prefix = ("transformer", "crossattn_proj.") if part == "projection" else (part, "")
    hashes = {}
    for key, tensor in stored_tensors(model_dir / folder, prefix):
        sample = torch.cat([piece[:1024] for piece in tensor.flatten().chunk(4)]).bfloat16().view(torch.int16)
        hashes[key] = hashlib.sha256(sample.numpy().tobytes()).hexdigest()
    if not hashes:
        return None
    config = json.loads((model_dir / folder / "config.json").read_text())
    described = [sorted(hashes.items()), config.get("latents_mean"), config.get("latents_std")]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32]


# ---- The data


@dataclass
class Cache:
    name: str
    folder: Path
    manifest: dict[str, Any]
    rows: datasets.Dataset
    held_out: datasets.Dataset | None
    null_text: torch.Tensor  # what stands in for every token of a dropped caption


def open_cache(name: str, folder: Path, model_dir: Path) -> Cache:
    with or_fail(f"the cache {name} is damaged: run preprocess.py on it again", ValueError, KeyError, TypeError):
        manifest = json.loads((folder / "manifest.json").read_bytes())
        if manifest["format_version"] != CACHE_FORMAT:
            fail(f"{name} has cache format {manifest['format_version']}, not {CACHE_FORMAT}: update this script")
        splits = {split: datasets.Dataset.from_parquet(str(folder / path)) for split, path in manifest["index"].items()}
        rows, held_out = splits["train"], splits.get("validation", splits.get("test"))
    if not (projection := dict(stored_tensors(model_dir / "transformer", "crossattn_proj."))):
        fail(f"{model_dir} is not Cosmos-Predict2.5 in Diffusers' safetensors: it has no text projection")
    for part, made_with in manifest["fingerprints"].items():
        if (ours := fingerprint(model_dir, part)) is None:
            logger.info(f"This model's {part} is not on disk, so the cache is not compared with it")
        elif made_with not in (None, ours):
            fail(f"the cache {name} was made for other weights (its {part} differs): preprocess with this model")
    # A dropped caption is zeros before the projection, so after it GELU(bias).
    bias = projection["crossattn_proj.0.bias"].float()
    null_text = torch.zeros(()) if manifest["text_features"] == "raw" else torch.nn.functional.gelu(bias)
    return Cache(name, folder, manifest, rows, held_out, null_text)


def open_data(args: Args) -> tuple[Path, list[Cache]]:
    """The model's folder and the caches. Also settles the flags whose defaults depend on them."""
    folders = extras.locate_caches(args) if HAS_PACKAGE else [Path(args.dataset_name[0])]  # this encodes raw data
    model_dir = locate_transformer(args.pretrained_model_name_or_path, args.revision)
    caches = [open_cache(name, folder, model_dir) for name, folder in zip(args.dataset_name, folders, strict=True)]
    epoch_size = extras.select_clips(caches, args) if HAS_PACKAGE else len(caches[0].rows)  # this holds clips out
    if args.max_train_steps is None:
        args.max_train_steps = math.ceil(args.num_train_epochs * epoch_size / args.global_batch_size)
    if args.high_sigma_prob is None:
        is_14b = CosmosTransformer3DModel.load_config(model_dir / "transformer")["num_attention_heads"] == 40
        args.high_sigma_prob = 0.05 if is_14b else 0.0
    return model_dir, caches


@functools.lru_cache(maxsize=64)
def shuffled(seed: int, dataset: int, size: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 1, dataset, epoch]).permutation(size)


def pick_clip(index: int, caches: list[Cache], args: Args) -> tuple[Cache, Row]:
    """The clip that is sample `index` of the run. It follows from the seed and the index alone."""
    dataset = 0
    if len(caches) > 1:
        dataset, index = extras.locate_in_blend(index, args.dataset_probs or [len(cache.rows) for cache in caches])
    rows = caches[dataset].rows
    epoch, place = divmod(index, len(rows))
    return caches[dataset], rows[int(shuffled(args.seed, dataset, len(rows), epoch)[place])]


def draw_sigma(rng: np.random.Generator, shift: float, high_sigma_prob: float) -> float:
    u = 1 / (1 + math.exp(-rng.standard_normal()))
    if rng.random() < high_sigma_prob:
        u = rng.uniform(0.98 / (shift - (shift - 1) * 0.98), 1)  # the range that the shift maps to [0.98, 1]
    return shift * u / (1 + (shift - 1) * u)


def load_sample(cache: Cache, row: Row, rng: np.random.Generator, args: Args) -> Batch:
    """A clip with all that is random about it drawn from `rng`, on the CPU so that every device sees the same."""
    with or_fail(f"the cache {cache.name} is damaged at {row['source']}: run preprocess.py on it again"):
        latents = load_file(cache.folder / row["latent_file"])["latents"].float()
        text = load_file(cache.folder / row["text_files"][int(rng.random() * len(row["text_files"]))])["text"]
    if rng.random() < args.cfg_dropout:
        text = cache.null_text.to(text.dtype).expand_as(text)
    frames = latents.shape[1]
    clean_frames = min(rng.choice(3, p=args.conditional_frame_probs), frames - 1)  # one is always left to predict
    return {
        "source": row["source"],
        "latents": latents,
        "text": text,
        "clean": (torch.arange(frames) < clean_frames).view(1, frames, 1, 1),
        "sigma": torch.tensor(draw_sigma(rng, args.flow_shift, args.high_sigma_prob), dtype=torch.float32),
        "noise": torch.from_numpy(rng.standard_normal(latents.shape, dtype=np.float32)),
    }


def load_batch(clips: Sequence[tuple[int, Cache, Row]], args: Args) -> Batch:
    samples = [load_sample(cache, row, np.random.default_rng([args.seed, 2, i]), args) for i, cache, row in clips]
    return torch.utils.data.default_collate(samples) | {"first_index": clips[0][0], "weight": 1.0}


def load_step(step: int, caches: list[Cache], args: Args, accelerator: Accelerator) -> tuple[list[Batch], list[Any]]:
    """This rank's batches for a step (counted from 1), each of one shape, and the whole global batch's clips."""
    indices = range((step - 1) * args.global_batch_size, step * args.global_batch_size)
    clips, size = [(index, *pick_clip(index, caches, args)) for index in indices], args.train_batch_size
    buckets: dict[tuple[int, ...], list[Any]] = {}
    for index, cache, row in clips:
        buckets.setdefault((row["num_frames"], row["height"], row["width"]), []).append((index, cache, row))
    passes = [alike[at : at + size] for _, alike in sorted(buckets.items()) for at in range(0, len(alike), size)]
    data_rank = accelerator.process_index // args.context_parallel_size
    ours = passes[data_rank :: args.data_parallel_size]
    batches = [load_batch(part, args) for part in ours]
    if len(ours) * args.data_parallel_size < len(passes):  # all ranks must make as many passes: add an idle one
        batches.append(load_batch(ours[0][:1], args) | {"weight": 0.0})
    return batches, clips


# ---- The transformer


def load_transformer(folder: Path, dtype: torch.dtype, caches: list[Cache], args: Args) -> CosmosTransformer3DModel:
    with or_fail(f"cannot load {folder}: download or export it again", ValueError, StopIteration):
        if args.fsdp:  # in their stored type the weights stay mapped from disk until each block is sharded
            dtype = next(stored_tensors(folder, "proj_out."))[1].dtype
        model, keys = CosmosTransformer3DModel.from_pretrained(folder, torch_dtype=dtype, output_loading_info=True)
    if unmatched := [*keys["missing_keys"], *keys["unexpected_keys"]]:
        fail(f"the weights in {folder} do not match its config: {len(unmatched)} keys, such as {unmatched[0]}")
    model.register_to_config(use_crossattn_projection=caches[0].manifest["text_features"] == "raw")
    return model.train()


def add_adapter(transformer: CosmosTransformer3DModel, args: Args, checkpoint: Path | None = None) -> None:
    """Freeze the base and attach fp32 LoRA layers: new ones, those of --init_lora, or a checkpoint's."""
    if args.init_lora:
        weights, config = extras.read_adapter(checkpoint or args.init_lora, args)
    else:
        targets = args.lora_layers.replace(",", " ").split()
        variant = {"use_dora": args.use_dora, "use_rslora": args.use_rslora, "lora_dropout": args.lora_dropout}
        config = LoraConfig(r=args.rank, lora_alpha=args.lora_alpha, target_modules=targets, **variant)
        layers = [f".{name}" for name, module in transformer.named_modules() if isinstance(module, torch.nn.Linear)]
        for target in targets or [""]:  # PEFT objects only when all targets miss
            if not any(layer.endswith(f".{target}") for layer in layers):
                fail(f"--lora_layers {target!r} matches no linear layer; their names end like {LORA_LAYERS}")
        saved = stored_tensors(checkpoint) if checkpoint else ()
        weights = {key.removeprefix("transformer."): tensor for key, tensor in saved}
    torch.manual_seed(args.seed)
    with or_fail("the adapter's layers are not this model's linear layers", ValueError):
        transformer.requires_grad_(False).add_adapter(config)
    for name, parameter in transformer.named_parameters():
        if "lora_magnitude_vector" in name:  # PEFT takes these norms in bf16, which moves step 0 off the base
            parameter.data = transformer.get_submodule(name.split(".lora_")[0]).weight.float().norm(dim=1)
    cast_training_params(transformer, torch.float32)
    if checkpoint or args.init_lora:
        shapes = [{(k, v.shape) for k, v in each.items()} for each in (weights, get_peft_model_state_dict(transformer))]
        if unmatched := shapes[0] ^ shapes[1]:
            fail(f"the adapter does not fit this model: {len(unmatched)} tensors differ, such as {min(unmatched)}")
        set_peft_model_state_dict(transformer, weights)


def prepare_model(model: Any, dtype: torch.dtype, caches: list[Cache], args: Args, accelerator: Accelerator) -> Any:
    """Choose the forward, put the weights on their devices, and return what the loop calls."""
    if not (HAS_PACKAGE and extras.tune(model, caches, args, accelerator.device)):
        plan = args.gradient_checkpointing
        if plan == "full" or (plan == "auto" and accelerator.device.type == "cuda"):
            model.enable_gradient_checkpointing()
        if args.compile == "on":
            for block in model.transformer_blocks:
                block.compile()
    return extras.shard_model(model, dtype, accelerator) if args.fsdp else accelerator.prepare(model)


# ---- The step


def flow_matching_loss(model: torch.nn.Module, batch: Batch, args: Args) -> torch.Tensor:
    """The loss of each clip in the batch. The network gets here what the stock pipeline gives it."""
    latents, noise, clean = batch["latents"], batch["noise"], batch["clean"]
    sigma = batch["sigma"].view(-1, 1, 1, 1, 1)
    noisy = torch.where(clean, latents, (1 - sigma) * latents + sigma * noise)
    timestep = torch.where(clean & (args.conditional_frame_timestep >= 0), args.conditional_frame_timestep, sigma)
    velocity = model(
        hidden_states=noisy,
        timestep=timestep,  # sigma itself, in [0, 1]
        encoder_hidden_states=batch["text"].float() if args.mixed_precision == "no" else batch["text"],
        condition_mask=clean.expand_as(latents[:, :1]).float(),
        padding_mask=latents.new_zeros(1, 1, 8 * latents.shape[-2], 8 * latents.shape[-1]),
        return_dict=False,
    )[0]
    error = (velocity.float() - (noise - latents)).masked_fill(clean, 0)  # clean frames still count in the mean
    return error.square().mean(dim=(1, 2, 3, 4))


def accumulate_gradients(model: Any, batches: list[Batch], args: Args, accelerator: Accelerator) -> torch.Tensor:
    """Add up the global batch's gradient, and return the losses of this rank's clips."""
    losses = []
    for batch in batches:
        torch.manual_seed(hash((args.seed, batch["first_index"])))  # for dropout layers
        defers_sync = hasattr(model, "no_sync") and batch is not batches[-1]  # DDP averages after the last pass
        with model.no_sync() if defers_sync else contextlib.nullcontext():
            with accelerator.autocast():
                loss = flow_matching_loss(model, send_to_device(batch, accelerator.device, non_blocking=True), args)
            loss = loss * batch["weight"]
            accelerator.backward(loss.sum() * args.data_parallel_size / args.global_batch_size)  # ranks are averaged
        losses.append(loss.detach())
    return torch.cat(losses)


def measure_step(model: Any, losses: torch.Tensor, watch: Any, args: Args, accelerator: Accelerator) -> Row:
    """Clip the gradient. Returns its norm, the global batch's loss, and the ranks' maximum of `watch`'s notes."""
    notes = watch.notes() if watch else {}
    norm: Any = torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm or math.inf)
    norm = norm.full_tensor() if args.fsdp else norm
    extra = torch.tensor(list(notes.values())).to(norm.device, non_blocking=True)
    # The step's one wait for the device, and its one collective for metrics.
    ranks = accelerator.gather(torch.cat([torch.stack([losses.sum(), norm]), extra])[None]).cpu()
    loss = ranks[:, 0].mean().item() * args.data_parallel_size / args.global_batch_size
    grad_norm, *noted = ranks[:, 1:].amax(dim=0).tolist()
    return {"loss": loss, "grad_norm": grad_norm, **dict(zip(notes, noted, strict=True))}


def make_optimizer(model: torch.nn.Module, checkpoint: Path | None, args: Args) -> Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    options["weight_decay"] = args.adam_weight_decay
    if args.fsdp:
        optimizer = extras.make_sharded_adamw(parameters, args.use_8bit_adam, **options)
    elif args.use_8bit_adam:
        from bitsandbytes.optim import AdamW8bit

        optimizer = AdamW8bit(parameters, is_paged=HAS_PACKAGE and args.use_paged_adam, **options)
    else:
        optimizer = torch.optim.AdamW(parameters, fused=parameters[0].device.type in ("cuda", "cpu"), **options)
    if checkpoint:
        with or_fail(f"{checkpoint} is damaged: resume from an earlier one", RuntimeError):
            state = torch.load(checkpoint / "optimizer.pt", map_location="cpu", weights_only=True, mmap=True)
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
    return optimizer


def make_schedule(args: Args, total_steps: int) -> Callable[[int], float]:
    """The factor on the learning rate, given the number of steps already taken."""
    name = "constant_with_warmup" if args.lr_scheduler == "constant" else args.lr_scheduler  # or it has no warm-up
    if name not in DIFFUSERS_SCHEDULES:
        return extras.make_nvidia_schedule(args, total_steps)
    stand_in = torch.optim.SGD([torch.zeros(1)], args.learning_rate)
    steps = {"num_warmup_steps": args.lr_warmup_steps, "num_training_steps": total_steps}
    return get_scheduler(name, stand_in, **steps, **args.lr_scheduler_kwargs).lr_lambdas[0]


# ---- Checkpoints


def save_adapter(folder: Path, transformer: CosmosTransformer3DModel, accelerator: Accelerator) -> None:
    whole = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=True)
    trained = get_model_state_dict(transformer, options=whole)  # every rank takes part, and the main one receives
    if accelerator.is_main_process:
        weights = get_peft_model_state_dict(transformer, state_dict=trained)
        # Alpha survives only in this metadata, and a saved dropout would stay on at inference.
        config = transformer.peft_config["default"].to_dict() | {"lora_dropout": 0.0}
        config = {key: sorted(value) if isinstance(value, set) else value for key, value in config.items()}
        loaders.CosmosLoraLoaderMixin.save_lora_weights(folder, weights, transformer_lora_adapter_metadata=config)
        if HAS_PACKAGE:
            extras.check_written(folder, {f"transformer.{key}": tensor for key, tensor in weights.items()})


def discard(path: Path) -> None:
    """Rename, then delete, so that a kill never leaves half a folder under its real name."""
    if path.is_dir():
        shutil.rmtree(path.rename(path.with_name(f".discarded-{time.time_ns()}")), ignore_errors=True)


@contextlib.contextmanager
def written_aside(folder: Path, is_writer: bool) -> Iterator[Path]:
    """A scratch folder whose entries move into `folder` once all are safely on disk."""
    aside = folder / ".saving"
    if not is_writer:
        yield aside
        return
    for leftover in [aside, *folder.glob(".discarded-*")]:
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        aside.mkdir(parents=True)
        yield aside
        for path in filter(Path.is_file, aside.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        for entry in list(aside.iterdir()):
            discard(folder / entry.name)
            entry.replace(folder / entry.name)
    except (OSError, SafetensorError) as error:
        fail(f"cannot write to {folder} ({error}). Earlier checkpoints are intact: make room, then resume")
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def list_checkpoints(output_dir: Path) -> dict[int, Path]:
    found = {path.name.removeprefix("checkpoint-"): path for path in output_dir.glob("checkpoint-*")}
    return dict(sorted((int(step), path) for step, path in found.items() if step.isdecimal()))


def save_checkpoint(step: int, save: Callable, optimizer: Optimizer, watch: Any, args: Args, is_main: bool) -> None:
    with written_aside(args.output_dir, is_main) as aside:
        save(folder := aside / f"checkpoint-{step}")
        state = optimizer.state_dict()["state"]
        if is_main:
            try:
                torch.save(state, folder / "optimizer.pt")
            except RuntimeError as error:  # how torch reports a full disk
                raise OSError(error) from error
            shutil.copy(args.output_dir / "metrics.jsonl", folder)
            contents = {"format_version": CHECKPOINT_FORMAT, "step": step, "settings": args.settings}
            contents |= {"files": extras.checksums(folder)} if HAS_PACKAGE else {}
            (folder / "checkpoint.json").write_text(json.dumps(contents, indent=2))
    if is_main and args.checkpoints_total_limit:
        earlier = [(saved, path) for saved, path in list_checkpoints(args.output_dir).items() if saved <= step]
        for saved, path in earlier[: -args.checkpoints_total_limit]:
            if not (watch and watch.spares(saved)):
                discard(path)
    if watch:
        watch.after_checkpoint(step)


def find_checkpoint(args: Args) -> Path | None:
    """What to resume from, if anything. Refuses an output folder that a new run would overwrite."""
    output, wanted = args.output_dir, args.resume_from_checkpoint
    checkpoints, metrics = list(list_checkpoints(output).values()), output / "metrics.jsonl"
    results = ["transformer", "pytorch_lora_weights.safetensors", "README.md"]
    if not wanted and (checkpoints or (metrics.exists() and b'"loss"' in metrics.read_bytes())):
        fail(f"{output} already holds a run: pass another --output_dir, or --resume_from_checkpoint latest")
    if not checkpoints and (taken := [name for name in results if (output / name).exists()]):
        fail(f"{output} already holds a {taken[0]}, which this run would overwrite: pass another --output_dir")
    if wanted not in (None, "latest"):
        checkpoints = [output / wanted if (output / wanted).is_dir() else Path(wanted)]
        if not (checkpoints[0] / "checkpoint.json").is_file():
            fail(f"no checkpoint at {wanted}: pass a checkpoint-N folder, or latest")
    if HAS_PACKAGE and checkpoints:
        return extras.newest_whole(checkpoints)
    return checkpoints[-1] if checkpoints else None


def open_run(checkpoint: Path | None, model_dir: Path, caches: list[Cache], args: Args) -> int:
    """Set the output folder to the start of the run, or to the checkpoint. Returns the steps already done."""
    with or_fail(f"{checkpoint} is damaged: resume from an earlier one", ValueError):
        saved = json.loads((checkpoint / "checkpoint.json").read_bytes() if checkpoint else '{"step": 0}')
    if saved.get("format_version", CHECKPOINT_FORMAT) != CHECKPOINT_FORMAT:
        fail(f"{checkpoint} has format {saved['format_version']}, not {CHECKPOINT_FORMAT}: update this script")
    if saved["step"] > args.max_train_steps:
        fail(f"{checkpoint} is past the run's end, step {args.max_train_steps}: raise --max_train_steps")
    was = saved.get("settings", {})
    args.settings = {name: getattr(args, name) for name in KEPT_ON_RESUME.split() if name in args}
    args.settings |= {"trained": WEIGHTS, "clips": [len(cache.rows) for cache in caches]}
    with written_aside(args.output_dir, is_writer=True) as aside:
        if HAS_PACKAGE:
            extras.record_run(aside, saved, model_dir, caches, args, make_schedule)  # it compares every setting
        elif changed := [name for name, now in args.settings.items() if was.get(name, now) != now]:
            fail(f"{checkpoint} is of another run: its {changed[0]} was {was[changed[0]]}")
        (aside / "metrics.jsonl").write_bytes((checkpoint / "metrics.jsonl").read_bytes() if checkpoint else b"")
    logger.info(f"Training steps {saved['step'] + 1} to {args.max_train_steps}, from {checkpoint or 'the start'}")
    return saved["step"]


def log_metrics(line: Row, args: Args) -> None:
    path = args.output_dir / "metrics.jsonl"
    with or_fail(f"cannot write {path}: make room, then resume"), path.open("a") as metrics:
        metrics.write(json.dumps({key: x if math.isfinite(x) else None for key, x in line.items()}) + "\n")


# ---- The loop


def main(args: Args) -> None:
    if HAS_PACKAGE and args.dry_run:
        return extras.print_cost(args, add_adapter)
    accelerator = start_accelerator(args)
    is_main = accelerator.is_main_process
    if is_main and args.push_to_hub:
        check_hub_access(args)
    _lock = extras.lock_output(args.output_dir) if HAS_PACKAGE and is_main else None  # held until main ends
    checkpoint = broadcast_object_list([find_checkpoint(args) if is_main else None])[0]
    model_dir, caches = open_data(args)
    done = broadcast_object_list([open_run(checkpoint, model_dir, caches, args) if is_main else None])[0]
    schedule = make_schedule(args, args.max_train_steps)
    watch = None  # prefetching, held-out loss, validation videos, trackers, report.html, signals
    if HAS_PACKAGE:
        watch = extras.Watch(args, accelerator, caches, flow_matching_loss, load_sample, log_metrics)

    dtype = torch.bfloat16 if args.mixed_precision == "bf16" else torch.float32
    transformer = load_transformer(model_dir / "transformer", dtype, caches, args)
    add_adapter(transformer, args, checkpoint)
    model = prepare_model(transformer, dtype, caches, args, accelerator)
    optimizer = make_optimizer(model, checkpoint, args)
    save = functools.partial(save_adapter, transformer=transformer, accelerator=accelerator)

    load: Callable[[int], Any] = functools.partial(load_step, caches=caches, args=args, accelerator=accelerator)
    steps: Iterable[int] = range(done + 1, args.max_train_steps + 1)
    if watch:
        extras.try_largest_clip(model, optimizer, caches, args, accelerator, load_batch, accumulate_gradients)
        steps, load = watch.start(transformer, done, load)
    bar = tqdm_logging_redirect(steps, initial=done, total=args.max_train_steps, unit="step", disable=not is_main)
    with watch or contextlib.nullcontext(), bar as progress:
        for step in progress:
            started, done = time.perf_counter(), step
            batches, clips = load(step)
            lr = optimizer.param_groups[0]["lr"] = args.learning_rate * schedule(step - 1)
            losses = accumulate_gradients(model, batches, args, accelerator)
            line = {"step": step, "lr": lr} | measure_step(model, losses, watch, args, accelerator)
            if math.isfinite(line["loss"] + line["grad_norm"]):
                optimizer.step()
            elif not watch:  # with it, the step is skipped, and only several in a row end the run
                fail(f"step {step} is not finite: look at {[row['source'] for *_, row in clips]}, or lower the rate")
            optimizer.zero_grad(set_to_none=not hasattr(model, "no_sync"))  # DDP would allocate a second set
            line["step_seconds"] = time.perf_counter() - started

            progress.set_postfix(loss=f"{line['loss']:.4f}", refresh=False)
            if watch:
                watch.finish_step(line, clips, batches, losses)  # logs the line, and evaluates when that is due
            elif is_main:
                log_metrics(line, args)
            if step == 1 and line["grad_norm"] == 0:
                fail("the first step has no gradient, so nothing can be learnt: check the loss and what is trained")
            if step % args.checkpointing_steps == 0 or step == args.max_train_steps or (watch and watch.wants_save):
                save_checkpoint(step, save, optimizer, watch, args, is_main)

        with written_aside(args.output_dir, is_main) as aside:
            save(aside)
    accelerator.end_training()
    if is_main:
        publish(args, done, watch)


# ---- Publishing


def check_hub_access(args: Args) -> None:
    """Before step 1, not after the last."""
    name = args.hub_model_id or args.output_dir.resolve().name
    advice = f"cannot push to {name}: check --hub_model_id, and run `hf auth login` with a write token"
    with or_fail(advice, *HUB_ERRORS):
        repo = hub.create_repo(name, private=not args.hub_public, exist_ok=True).repo_id
        hub.auth_check(repo, write=True)
        if HAS_PACKAGE:
            extras.check_repository(repo, WEIGHTS, args)
    args.hub_model_id = repo


def publish(args: Args, steps: int, watch: Any) -> None:
    """Write the model card and NVIDIA's notice beside the weights, and push if asked."""
    results, widgets = watch.monitor.for_model_card() if watch else ("", [])
    base, output, repo_id = args.pretrained_model_name_or_path, args.output_dir, args.hub_model_id
    on_hub = base != "miniature" and not Path(base).exists()  # a local path is nobody else's business
    repo = repr(repo_id) if args.push_to_hub else "THIS_FOLDER"
    snippet = SNIPPET.format(base=f"{base!r}, revision={args.revision!r}" if on_hub else "BASE_MODEL", repo=repo)
    kind: Row = {"library_name": "diffusers", "pipeline_tag": "text-to-video", "tags": TAGS}
    link = "https://www.nvidia.com/en-us/agreements/enterprise-software/nvidia-open-model-license"
    licence: Row = {"license": "other", "license_name": "nvidia-open-model-license", "license_link": link}
    data = hub.ModelCardData(base_model=base if on_hub else None, widget=widgets or None, **licence, **kind)
    sections = [
        f"---\n{data.to_yaml()}\n---\n\n# A Cosmos-Predict2.5 fine-tune",
        "Built on NVIDIA Cosmos. NVIDIA's licence requires its guardrail, or one like it, when you generate.",
        f"```python\nfrom diffusers import Cosmos2_5_PredictBasePipeline, CosmosTransformer3DModel\n\n{snippet}\n```",
        results,
        "## Settings\n\nWeights and data go by their hashes.",
        f"```json\n{json.dumps(args.settings | {'steps': steps}, indent=2)}\n```\n",
    ]
    (output / "README.md").write_text("\n\n".join(filter(None, sections)), encoding="utf-8")
    (output / "Notice").write_text("Licensed by NVIDIA Corporation under the NVIDIA Open Model License\n")
    logger.info(f"Saved {output / WEIGHTS}")
    if args.push_to_hub:
        stale = [f"{WEIGHTS}*", f"ema/{WEIGHTS}*"]  # or an earlier push's shards and average would linger
        files = ["README.md", "Notice", *stale, *(each["output"]["url"] for each in widgets)]
        try:
            hub.upload_folder(repo_id=repo_id, folder_path=output, allow_patterns=files, delete_patterns=stale)
        except HUB_ERRORS as error:
            retry = ["hf", "upload", repo_id, str(output), "."]
            retry += [*(f"--include={file}" for file in files), *(f"--delete={file}" for file in stale)]
            fail(f"the upload failed ({error}). The files are safe on disk. Retry with:\n{shlex.join(retry)}")
        logger.info(f"Pushed to {repo_id} on the Hub")


if __name__ == "__main__":
    main(parse_args())
