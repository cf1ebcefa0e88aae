"""Fine-tune all of Cosmos-Predict2.5's transformer.

    accelerate launch train_cosmos25_t2w.py --pretrained_model_name_or_path nvidia/Cosmos-Predict2.5-2B \\
        --dataset_name my_clips --height 480 --width 832 --num_frames 49 --max_train_steps 2000 --output_dir my_model

Copy this file and edit it. The method comes first and ends with `main`. docs/editing.md has worked edits.
"""

import argparse
import contextlib
import functools
import glob
import hashlib
import importlib.util
import json
import logging
import math
import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

if getattr(importlib.util.find_spec("cosmos25"), "origin", None):
    import cosmos25

    if __name__ == "__main__":
        cosmos25.start_script()
    from cosmos25.training import seam as package
else:
    package = None  # type: ignore[assignment]  # `Alone`, at the end of this file, stands in for it.

import datasets
import huggingface_hub as hub
import numpy as np
import pyarrow.parquet
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list, concatenate, recursively_apply, send_to_device
from diffusers import CosmosTransformer3DModel
from diffusers.optimization import SchedulerType, get_scheduler
from diffusers.training_utils import cast_training_params
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.optim import Optimizer
from tqdm.contrib.logging import tqdm_logging_redirect

logger = logging.getLogger("cosmos25")
Args = argparse.Namespace
Batch = dict[str, Any]
Row = dict[str, Any]

# ---- The method: flags, a sample, the model, the loss, the optimiser, the loop


def parse_args(argv: list[str] | None = None) -> Args:
    parser = make_parser(learning_rate=5e-5)
    add = parser.add_argument_group("averaged weights").add_argument
    add("--use_ema", action="store_true", help="Keep NVIDIA's power EMA, evaluate it, and save it in ema/.")
    add("--ema_rate", type=float, default=0.1, help="The average spans about this share of the run.")
    add("--ema_on_host", action="store_true", help="Keep the average in host memory.")
    args = read_flags(parser, argv, for_package=["use_ema", "ema_on_host"])
    args.use_ema |= args.ema_on_host
    return args


def make_parser(learning_rate: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(usage="%(prog)s [@FILE] [flags]", description=__doc__, allow_abbrev=False)
    add = parser.add_argument_group("model and data").add_argument
    add("--pretrained_model_name_or_path", default="miniature", help="The base model: a Hub id or a folder.")
    add("--revision", help="The model's Hub revision. For NVIDIA's the default is diffusers/base/post-trained.")
    add("--dataset_name", nargs="+", default=[], help="Caches from preprocess.py, or raw data: folders or Hub ids.")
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
    add("--conditional_frame_probs", type=proportions, default="1,0,0", help="The odds of 0, 1 and 2 clean frames.")
    add("--conditional_frame_timestep", type=float, help="The timestep of clean frames. Negative means sigma.")
    add = parser.add_argument_group("optimiser").add_argument
    add("--learning_rate", type=float, default=learning_rate, help="The schedule multiplies this learning rate.")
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


def draw_sigma(rng: np.random.Generator, shift: float, high_sigma_prob: float) -> float:
    u = 1 / (1 + math.exp(-rng.standard_normal()))
    if rng.random() < high_sigma_prob:
        u = rng.uniform(0.98 / (shift - (shift - 1) * 0.98), 1)  # the range that the shift maps to [0.98, 1]
    return shift * u / (1 + (shift - 1) * u)


def load_sample(cache: "Cache", row: Row, rng: np.random.Generator, args: Args) -> Batch:
    """A clip with all that is random about it drawn from `rng`, on the CPU so that every device sees the same."""
    latents = cache.read(row["latent_file"])["latents"].float()
    text_file = row["text_files"][int(rng.random() * len(row["text_files"]))]
    text = cache.read(text_file)["text"]
    if rng.random() < args.cfg_dropout:
        text = cache.null_text.to(text.dtype).expand_as(text)
    frames = latents.shape[1]
    clean_frames = min(rng.choice(3, p=args.conditional_frame_probs), frames - 1)  # one is always left to predict
    sigma = draw_sigma(rng, args.flow_shift, args.high_sigma_prob)
    sigma = row.get("sigma", sigma)  # the held-out loss is measured at fixed noise levels
    return {
        "source": row["source"],
        "step": row.get("step", 0),
        "latents": latents,
        "text": text,
        "clean": (torch.arange(frames) < clean_frames).view(1, frames, 1, 1),
        "sigma": torch.tensor(sigma, dtype=torch.float32),
        "noise": torch.from_numpy(rng.standard_normal(latents.shape, dtype=np.float32)),
        "extra": cache.read_extra(row),  # --extra_column's values by name, and a robot's normalised actions
    }


def unfreeze(transformer: CosmosTransformer3DModel, args: Args) -> None:
    """Train everything, but the text projection only when the cache holds the features from before it."""
    transformer.requires_grad_(True)
    transformer.crossattn_proj.requires_grad_(transformer.config.use_crossattn_projection)


def flow_matching_loss(model: torch.nn.Module, batch: Batch, args: Args) -> Any:
    """Each clip's loss, or a dict of such terms. The network gets here what the stock pipeline gives it."""
    latents, noise, clean = batch["latents"], batch["noise"], batch["clean"]
    sigma = batch["sigma"].view(-1, 1, 1, 1, 1)
    noisy = torch.where(clean, latents, (1 - sigma) * latents + sigma * noise)
    timestep = torch.where(clean & (args.conditional_frame_timestep >= 0), args.conditional_frame_timestep, sigma)
    actions = {"actions": batch["extra"]["actions"]} if "actions" in batch.get("extra", ()) else {}
    velocity = model(
        hidden_states=noisy,
        timestep=timestep,  # sigma itself, in [0, 1]
        encoder_hidden_states=batch["text"].float() if args.mixed_precision == "no" else batch["text"],
        condition_mask=clean.expand_as(latents[:, :1]).float(),
        padding_mask=latents.new_zeros(1, 1, 8 * latents.shape[-2], 8 * latents.shape[-1]),
        return_dict=False,
        **actions,
    )[0]
    error = (velocity.float() - (noise - latents)).masked_fill(clean, 0)  # clean frames still count in the mean
    return error.square().mean(dim=(1, 2, 3, 4))


def make_optimizer(model: torch.nn.Module, checkpoint: Path | None, args: Args) -> Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    options["weight_decay"] = args.adam_weight_decay
    if args.use_8bit_adam:
        from bitsandbytes.optim import AdamW8bit

        optimizer = AdamW8bit(parameters, is_paged=args.use_paged_adam, **options)
    else:
        can_fuse = next(model.parameters()).device.type in ("cuda", "cpu")
        optimizer = torch.optim.AdamW(parameters, fused=can_fuse, **options)
    return prepare_optimizer(optimizer, model, checkpoint, args)


def make_schedule(args: Args, total_steps: int) -> Callable[[int], float]:
    """The factor on the learning rate, given the number of steps already taken."""
    name = "constant_with_warmup" if args.lr_scheduler == "constant" else args.lr_scheduler  # or it has no warm-up
    if name not in DIFFUSERS_SCHEDULES:
        return package.make_nvidia_schedule(args, total_steps)
    stand_in = torch.optim.SGD([torch.zeros(1)], args.learning_rate)
    steps = {"num_warmup_steps": args.lr_warmup_steps, "num_training_steps": total_steps}
    return get_scheduler(name, stand_in, **steps, **args.lr_scheduler_kwargs).lr_lambdas[0]


def accumulate_gradients(model: Any, batches: list[Batch], args: Args, accelerator: Accelerator) -> Any:
    """Add up the global batch's gradient, and return the losses of this rank's clips."""
    losses = []
    for batch in batches:
        torch.manual_seed(hash((args.seed, batch["first_index"])))  # for dropout layers
        defers_sync = hasattr(model, "no_sync") and batch is not batches[-1]  # DDP averages after the last pass
        with model.no_sync() if defers_sync else contextlib.nullcontext():
            with accelerator.autocast():
                loss = flow_matching_loss(model, send_to_device(batch, accelerator.device, non_blocking=True), args)
            total = (sum_terms(loss) * batch["weight"]).sum()
            accelerator.backward(total * args.data_parallel_size / args.global_batch_size)  # ranks are averaged
        with torch.no_grad():
            losses.append(recursively_apply(torch.mul, loss, batch["weight"]))
    return concatenate(losses)


def main(args: Args) -> None:
    accelerator = start_accelerator(args)
    is_main = accelerator.is_main_process
    checkpoint = package.on_main(find_checkpoint, args)
    package.check_run(args, accelerator, checkpoint, read_cache, unfreeze)
    if args.dry_run:
        return
    if args.push_to_hub:
        package.on_main(check_hub_access, args)
    model_dir, caches = open_data(args)  # From here on the flags are only read.
    package.check_same_run(checkpoint, model_dir, caches, args, make_schedule)
    run = package.Run(args, accelerator, caches, checkpoint, flow_matching_loss, load_sample, log_metrics)

    transformer = load_transformer((checkpoint or model_dir) / "transformer", torch.float32, caches, args)
    unfreeze(transformer, args)
    package.add_actions(transformer, caches)
    model = prepare_model(transformer, torch.float32, caches, args, accelerator)
    optimizer = make_optimizer(model, checkpoint, args)
    ema = package.PowerEMA(transformer, args.ema_rate, args.ema_on_host, checkpoint) if args.use_ema else None
    schedule = make_schedule(args, args.max_train_steps)
    package.try_largest_clip(model, optimizer, caches, args, accelerator, load_batch, accumulate_gradients)

    def save_weights(folder: Path) -> None:
        save_transformer(folder, transformer, accelerator)
        if ema:
            with ema.swapped_in():
                save_transformer(folder / "ema", transformer, accelerator)
        run.describe_weights(folder)

    def save(step: int) -> None:
        save_checkpoint(step, save_weights, optimizer, run, args, is_main)

    done = package.on_main(open_run, checkpoint, model_dir, caches, args)  # The first change to the run's files.
    load = run.prefetch(functools.partial(load_step, caches=caches, args=args, accelerator=accelerator))
    steps = range(done + 1, args.max_train_steps + 1)
    bar = tqdm_logging_redirect(steps, initial=done, total=args.max_train_steps, unit="step", disable=not is_main)
    with run.watching(transformer, done, save_on_error=save, average=ema), bar as progress:
        run.evaluate_if_due(done)
        run.make_videos_if_due(done)
        for step in progress:
            if run.should_stop:  # after a signal, or when the held-out loss has stopped falling
                break
            started = time.perf_counter()
            batches, clips = load(step)
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * schedule(step - 1)
            line = {"step": step, "lr": optimizer.param_groups[0]["lr"]}
            losses = accumulate_gradients(model, batches, args, accelerator)
            line |= measure_step(model, losses, run, args, accelerator)  # This also clips the gradient.
            if step == 1 and line["grad_norm"] == 0:
                fail("the first step has no gradient, so nothing can be learnt: check the loss and what is trained")
            if run.approves(line, batches, sum_terms(losses)):  # A step that is not finite is skipped.
                optimizer.step()
                if ema:
                    ema.update(step)
            optimizer.zero_grad(set_to_none=not hasattr(model, "no_sync"))  # DDP would allocate a second set
            line["step_seconds"] = time.perf_counter() - started
            done = step

            run.log_step(line, clips)
            progress.set_postfix(loss=f"{line['loss']:.4f}", refresh=False)
            run.evaluate_if_due(step)
            if step % args.checkpointing_steps == 0 or step == args.max_train_steps or run.wants_checkpoint:
                save(step)
            run.make_videos_if_due(step)

        run.exit_unless_finished()
        with written_aside(args.output_dir, is_main) as aside:
            save_weights(aside)
    accelerator.end_training()
    if is_main:
        publish(args, done, run)


# ---- Plumbing: starting up

CACHE_FORMAT = CHECKPOINT_FORMAT = 1
DIFFUSERS_SCHEDULES = [kind.value for kind in SchedulerType]
HUB_ERRORS = (OSError, RuntimeError, ValueError, hub.errors.HTTPError)
KEPT_ON_RESUME = "seed global_batch_size use_8bit_adam use_ema rank lora_alpha use_rslora conditional_frame_timestep"
CHECKED_ALONE = """seed max_train_steps num_train_epochs train_batch_size gradient_accumulation_steps flow_shift
    high_sigma_prob cfg_dropout learning_rate lr_warmup_steps adam_beta1 adam_beta2 adam_epsilon adam_weight_decay
    max_grad_norm checkpointing_steps checkpoints_total_limit rank lora_alpha lora_dropout"""
EXTRA_WEIGHTS = "extra_weights.safetensors"
WEIGHTS = "transformer/"
SNIPPET = """transformer = diffusers.CosmosTransformer3DModel.from_pretrained({repo}, subfolder="transformer")
pipe = diffusers.Cosmos2_5_PredictBasePipeline.from_pretrained({base}, transformer=transformer)"""
TAGS = ["cosmos"]
NOTICE = "Licensed by NVIDIA Corporation under the NVIDIA Open Model License\n"
CARD_DATA: Row = {"library_name": "diffusers", "pipeline_tag": "text-to-video", "license": "other"}
CARD_DATA["license_name"] = "nvidia-open-model-license"
CARD_DATA["license_link"] = "https://www.nvidia.com/en-us/agreements/enterprise-software/nvidia-open-model-license"
SOURCE = Path(__file__).read_bytes()
SCRIPT = f"trainer-{hashlib.sha256(SOURCE).hexdigest()[:8]}.py"  # the run's copy of this file


def add_plumbing_flags(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument_group("speed and memory").add_argument
    add("--mixed_precision", choices=["no", "bf16", "fp16"], help="The default is bf16 on a GPU that has it.")
    add("--forward", choices=["auto", "tuned", "stock"], default="auto", help="Tuned gives the same numbers faster.")
    add("--compile", choices=["auto", "on", "off"], default="auto", help="Auto compiles the tuned forward on a GPU.")
    plans = ["auto", "none", "selective", "full"]
    add("--gradient_checkpointing", choices=plans, nargs="?", default="auto", const="auto", help="Auto fits the GPU.")
    add = parser.add_argument_group("output").add_argument
    add("--output_dir", type=Path, default="outputs/run", help="The run's files go here.")
    add("--checkpointing_steps", type=int, default=500, help="Save a checkpoint every so many steps.")
    add("--checkpoints_total_limit", type=int, help="Keep this many checkpoints, and the best.")
    add("--resume_from_checkpoint", help="Name a checkpoint folder, or latest, which starts afresh if there is none.")
    add("--push_to_hub", action="store_true", help="Upload the result. Log in first, with `hf auth login`.")
    add("--hub_model_id", help="Push to this repository. The default is the output folder's name.")
    add("--hub_public", action="store_true", help="Without this, the repository must be new or private.")


def proportions(text: str) -> list[float]:
    shares = [float(share) for share in text.split(",")]
    if min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise argparse.ArgumentTypeError("shares are numbers from 0 up, and not all 0")
    return [share / sum(shares) for share in shares]


InputError = cosmos25.InputError if package else SystemExit


def fail(message: str) -> NoReturn:
    """Stop with one message and a non-zero status: a traceback would only bury the cause."""
    raise InputError(f"error: {message}")


@contextlib.contextmanager
def or_fail(message: str, *errors: type[Exception]) -> Iterator[None]:
    errors += (OSError, SafetensorError)
    try:
        yield
    except errors as error:
        fail(f"{package.outside_cause(error) or message} ({type(error).__name__}: {error})")


def refuse_alone(feature: str) -> NoReturn:
    fail(f"{feature} needs the cosmos25 package: run `pip install .` in a clone of its repository")


def read_flags(parser: argparse.ArgumentParser, argv: list[str] | None, for_package: list[str]) -> Args:
    args = package.parse_flags(parser, argv, for_package, proportions, make_schedule)
    name = args.pretrained_model_name_or_path.lower()
    if args.revision is None and name.startswith("nvidia/cosmos-predict2.5"):
        args.revision = "diffusers/base/post-trained"
    if args.conditional_frame_timestep is None:
        is_sigma = "pre-trained" in (args.revision or "") or "predict2.5-14b" in name
        args.conditional_frame_timestep = -1.0 if is_sigma else 0.0001
    return args


def start_accelerator(args: Args) -> Accelerator:
    """Also settles `mixed_precision`, `fsdp`, `data_parallel_size` and `global_batch_size`."""
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO if os.getenv("RANK", "0") == "0" else logging.ERROR)
    datasets.disable_progress_bars()
    launched = os.getenv("ACCELERATE_MIXED_PRECISION", "no")  # the launcher also says "no" when it was told nothing
    asked = args.mixed_precision or (None if launched == "no" else launched)
    if asked not in (None, "no", "bf16"):
        fail(f"Cosmos was trained in bf16, whose range {asked} lacks: pass --mixed_precision bf16 or no")
    args.mixed_precision = package.choose_precision(asked, args.dry_run)
    patience = InitProcessGroupKwargs(timeout=timedelta(hours=2))  # ranks wait while one saves or uploads
    ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    accelerator = Accelerator(mixed_precision=args.mixed_precision, kwargs_handlers=[patience, ddp])
    if int(os.getenv("WORLD_SIZE", "1")) != accelerator.num_processes:
        fail("the launched processes are not connected. Without GPUs, set ACCELERATE_USE_CPU=true")
    args.fsdp = os.getenv("ACCELERATE_USE_FSDP", "").lower() == "true"
    args.data_parallel_size = max(1, accelerator.num_processes // args.context_parallel_size)
    args.global_batch_size = args.train_batch_size * args.gradient_accumulation_steps * args.data_parallel_size
    package.check_launch(args, accelerator)
    return accelerator


# ---- Plumbing: the model


def locate_transformer(name: str, revision: str | None) -> Path:
    """The model's folder. Of a model on the Hub, only the transformer is fetched."""
    folder = package.locate_model(name, revision, ["transformer"]) or Path(name)
    if folder.is_dir():
        return folder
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


def load_transformer(folder: Path, dtype: torch.dtype, caches: list["Cache"], args: Args) -> CosmosTransformer3DModel:
    with or_fail(f"cannot load {folder}: download or export it again", ValueError, StopIteration):
        if args.fsdp:  # in their stored type the weights stay mapped from disk until each block is sharded
            dtype = next(stored_tensors(folder, "proj_out."))[1].dtype
        model, keys = CosmosTransformer3DModel.from_pretrained(folder, torch_dtype=dtype, output_loading_info=True)
    if unmatched := [*keys["missing_keys"], *keys["unexpected_keys"]]:
        fail(f"the weights in {folder} do not match its config: {len(unmatched)} keys, such as {unmatched[0]}")
    model.register_to_config(use_crossattn_projection=caches[0].manifest["text_features"] == "raw")
    torch.manual_seed(args.seed)  # so that layers which an edit adds start alike on every rank
    return model.train()


def prepare_model(model: Any, dtype: torch.dtype, caches: list["Cache"], args: Args, accelerator: Accelerator) -> Any:
    """Choose the forward, put the weights on their devices, and return what the loop calls."""
    if not args.fsdp:  # Small updates would round away in bf16. Sharding casts one block at a time.
        cast_training_params(model, torch.float32)
    if not package.tune(model, caches, args, accelerator.device):
        plan = args.gradient_checkpointing
        if plan == "full" or (plan == "auto" and accelerator.device.type == "cuda"):
            model.enable_gradient_checkpointing()
        if args.compile == "on":
            for block in model.transformer_blocks:
                block.compile()
    return package.shard_model(model, dtype, accelerator) if args.fsdp else accelerator.prepare(model)


def prepare_optimizer(optimizer: Any, model: Any, checkpoint: Path | None, args: Args) -> Any:
    """Fit any optimiser to the schedule and the ranks. Restore its state, and the weights that edits added."""
    transformer = getattr(model, "module", model)
    if hasattr(model, "no_sync"):  # DDP averages only what it knew of when it was made
        known = set(model._module_parameters)
        for parameter in (each for each in transformer.parameters() if each.requires_grad and each not in known):
            parameter.register_post_accumulate_grad_hook(average_over_ranks)
    kind = type(optimizer).__name__
    optimizer = package.adapt_optimizer(optimizer, transformer, checkpoint, args) or optimizer
    names = {parameter: name for name, parameter in transformer.named_parameters()}
    for group in optimizer.param_groups:
        group["initial_lr"] = float(group["lr"])
        group["as_made"] = {key: value for key, value in group.items() if key not in ("params", "lr")}
        group["layout"] = [kind, *(names.get(each) for each in group["params"])]
    if not checkpoint:
        return optimizer
    with or_fail(f"{checkpoint} is damaged: resume from an earlier one", RuntimeError):
        state = torch.load(checkpoint / "optimizer.pt", map_location="cpu", weights_only=True, mmap=True)
    if (file := checkpoint / "optimizer_groups.pt").exists():  # optimisers such as Prodigy keep state here too
        groups = torch.load(file, map_location=transformer.device, weights_only=True)
        if [group.get("layout") for group in groups] != [group["layout"] for group in optimizer.param_groups]:
            fail(f"{checkpoint} had another optimiser, or other groups of parameters: undo that edit, or start anew")
        for group, saved in zip(optimizer.param_groups, groups, strict=True):
            group.update(saved)
    if (file := checkpoint / EXTRA_WEIGHTS).exists():
        added: Row = load_file(file)
        set_model_state_dict(transformer, added, options=StateDictOptions(full_state_dict=True, strict=False))
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
    return optimizer


def average_over_ranks(parameter: Any) -> None:
    torch.distributed.all_reduce(parameter.grad.div_(torch.distributed.get_world_size()))


def sum_terms(loss: Any) -> Any:
    if not isinstance(loss, dict):
        return loss
    shapes = {name: list(term.shape) for name, term in loss.items()}
    if any(shape != [max(term.numel() for term in loss.values())] for shape in shapes.values()):
        fail(f"each term of the loss must have one value for each clip, and their shapes are {shapes}")
    return sum(loss.values())


def measure_step(model: Any, losses: Any, watch: Any, args: Args, accelerator: Accelerator) -> Row:
    """Clip the gradient. Returns the global batch's mean losses, and the largest norm and notes of any rank."""
    norm: Any = torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm or math.inf)
    terms = {f"loss/{name}": term for name, term in losses.items()} if isinstance(losses, dict) else {}
    sums = {name: term.sum() for name, term in ({"loss": sum_terms(losses)} | terms).items()}
    largest = {"grad_norm": norm.full_tensor() if args.fsdp else norm} | (watch or Alone()).notes()
    values = [torch.as_tensor(x).to(norm.device, torch.float32, non_blocking=True) for x in (sums | largest).values()]
    ranks = accelerator.gather(torch.stack(values)[None]).cpu()  # the step's one wait for the device
    means = ranks[:, : len(sums)].mean(dim=0).double() * args.data_parallel_size / args.global_batch_size
    maxima = ranks[:, len(sums) :].amax(dim=0)
    return dict(zip(sums | largest, [*means.tolist(), *maxima.tolist()], strict=True))


# ---- Plumbing: the data


@dataclass
class Cache:
    name: str
    folder: Path
    manifest: dict[str, Any]
    rows: datasets.Dataset
    held_out: datasets.Dataset | None
    null_text: torch.Tensor  # what stands in for every token of a dropped caption
    actions: Any = None  # how a robot's actions are normalised

    def read(self, file: str) -> dict[str, torch.Tensor]:
        if Path(file).anchor or ".." in Path(file).parts:
            fail(f"the cache {self.name} names a file outside its folder, {file!r}: run preprocess.py on its data")
        with or_fail(f"the cache {self.name} is damaged at {file}: run preprocess.py on it again"):
            return load_file(self.folder / file)

    def read_extra(self, row: Row) -> Row:
        extra: Row = self.read(row["extra_file"]) if row.get("extra_file") else {}
        if self.actions:
            extra["actions"] = self.actions.normalise(extra["actions"])
        return extra | json.loads(row.get("extra_text") or "{}")


def read_cache(name: str, folder: Path) -> Cache:
    with or_fail(f"the cache {name} is damaged: run preprocess.py on it again", ValueError, KeyError, TypeError):
        manifest = json.loads((folder / "manifest.json").read_bytes())
        if manifest["format_version"] != CACHE_FORMAT:
            fail(f"{name} has cache format {manifest['format_version']}, not {CACHE_FORMAT}: update this script")
        for file in manifest["index"].values():
            pyarrow.parquet.read_metadata(folder / file)
    index = {split: glob.escape(str(folder.absolute() / file)) for split, file in manifest["index"].items()}
    advice = f"cannot unpack {name}'s index into {datasets.config.HF_DATASETS_CACHE}: set HF_DATASETS_CACHE elsewhere"
    with or_fail(advice, datasets.exceptions.DatasetGenerationError):
        splits = datasets.load_dataset("parquet", data_files=index)
    return Cache(name, folder, manifest, splits["train"], splits.get("validation", splits.get("test")), torch.zeros(()))


def open_cache(name: str, folder: Path, model_dir: Path) -> Cache:
    cache = read_cache(name, folder)
    if not (projection := dict(stored_tensors(model_dir / "transformer", "crossattn_proj."))):
        fail(f"{model_dir} is not Cosmos-Predict2.5 in Diffusers' safetensors: it has no text projection")
    for part, made_with in cache.manifest["fingerprints"].items():
        if (ours := fingerprint(model_dir, part)) is None:
            logger.info(f"This model's {part} is not on disk, so the cache is not compared with it")
        elif made_with not in (None, ours):
            fail(f"the cache {name} was made for other weights (its {part} differs): preprocess with this model")
    if cache.manifest["text_features"] != "raw":  # A dropped caption is zeros before the projection, so GELU(bias).
        cache.null_text = torch.nn.functional.gelu(projection["crossattn_proj.0.bias"].float())
    return cache


def open_data(args: Args) -> tuple[Path, list[Cache]]:
    """The model's folder and the caches. Also settles the flags whose defaults depend on them."""
    folders = package.locate_caches(args) or [Path(args.dataset_name[0])]  # This encodes raw data.
    model_dir = locate_transformer(args.pretrained_model_name_or_path, args.revision)
    caches = [open_cache(name, folder, model_dir) for name, folder in zip(args.dataset_name, folders, strict=True)]
    epoch_size = package.select_clips(caches, args) or len(caches[0].rows)  # This holds clips out.
    vars(args).update(package.defaults_for(model_dir, caches, args))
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
        dataset, index = package.locate_in_blend(index, args.dataset_probs or [len(cache.rows) for cache in caches])
    rows = caches[dataset].rows
    epoch, place = divmod(index, len(rows))
    return caches[dataset], rows[int(shuffled(args.seed, dataset, len(rows), epoch)[place])]


def load_batch(clips: Sequence[tuple[int, Cache, Row]], args: Args) -> Batch:
    samples = [load_sample(cache, row, np.random.default_rng([args.seed, 2, i]), args) for i, cache, row in clips]
    return torch.utils.data.default_collate(samples) | {"first_index": clips[0][0], "weight": 1.0}


def load_step(step: int, caches: list[Cache], args: Args, accelerator: Accelerator) -> tuple[list[Batch], list[Any]]:
    """This rank's batches for a step (counted from 1), each of one shape, and the whole global batch's clips."""
    clips: list[Any] = []
    buckets: dict[tuple[int, ...], list[Any]] = {}
    for index in range((step - 1) * args.global_batch_size, step * args.global_batch_size):
        cache, row = pick_clip(index, caches, args)
        clips.append((index, cache, row | {"step": step, "index": index}))
        buckets.setdefault((row["num_frames"], row["height"], row["width"]), []).append(clips[-1])
    size = args.train_batch_size
    passes = [alike[at : at + size] for _, alike in sorted(buckets.items()) for at in range(0, len(alike), size)]
    data_rank = accelerator.process_index // args.context_parallel_size
    ours = passes[data_rank :: args.data_parallel_size]
    batches = [load_batch(part, args) for part in ours]
    if len(ours) * args.data_parallel_size < len(passes):  # all ranks must make as many passes: add an idle one
        batches.append(load_batch(ours[0][:1], args) | {"weight": 0.0})
    return batches, clips


# ---- Plumbing: checkpoints


def save_transformer(folder: Path, transformer: CosmosTransformer3DModel, accelerator: Accelerator) -> None:
    whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights: Row = get_model_state_dict(transformer, options=whole)  # every rank takes part, and the main one receives
    if not accelerator.is_main_process:
        return
    config = {key: value for key, value in transformer.config.items() if not key.startswith("_")}
    with torch.device("meta"):  # a plain model around the whole weights, with its projection switched back on
        plain = CosmosTransformer3DModel(**config | {"use_crossattn_projection": True})
    stock = {key: weights[key] for key in plain.state_dict()}
    plain.load_state_dict(stock, assign=True)
    plain.save_pretrained(folder / WEIGHTS)
    package.check_written(folder / WEIGHTS, stock)
    save_extra_weights(folder, {key: tensor for key, tensor in weights.items() if key not in stock})


def save_extra_weights(folder: Path, weights: Row) -> None:
    """What the stock format cannot hold, such as layers that an edit added."""
    if weights:
        save_file({key: tensor.contiguous().clone() for key, tensor in weights.items()}, folder / EXTRA_WEIGHTS)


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
            package.claim(folder / entry.name)
            discard(folder / entry.name)
            entry.replace(folder / entry.name)
    except (OSError, SafetensorError) as error:
        fail(f"cannot write to {folder} ({error}). Earlier checkpoints are intact: make room, then resume")
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def list_checkpoints(output_dir: Path) -> dict[int, Path]:
    found = {path.name.removeprefix("checkpoint-"): path for path in output_dir.glob("checkpoint-*")}
    return dict(sorted((int(step), path) for step, path in found.items() if step.isdecimal()))


def own_state(group: Row) -> Row:
    """What the optimiser has put into a group. The rest follows from the flags, which may change on resuming."""
    state = {key: value for key, value in group.items() if key not in ("params", "lr", "as_made")}
    return {key: x for key, x in state.items() if torch.is_tensor(x) or x != group.get("as_made", {}).get(key)}


def save_checkpoint(step: int, save: Callable, optimizer: Optimizer, watch: Any, args: Args, is_main: bool) -> None:
    watch = watch or Alone()
    with written_aside(args.output_dir, is_main) as aside:
        folder = aside / f"checkpoint-{step}"
        save(folder)
        state = optimizer.state_dict()["state"]
        if is_main:
            try:
                torch.save(state, folder / "optimizer.pt")
                torch.save(list(map(own_state, optimizer.param_groups)), folder / "optimizer_groups.pt")
            except RuntimeError as error:  # how torch reports a full disk
                raise OSError(error) from error
            contents = {"format_version": CHECKPOINT_FORMAT, "step": step, "settings": args.settings, "script": SCRIPT}
            shutil.copy(args.output_dir / "metrics.jsonl", folder)
            contents |= watch.describe_checkpoint(folder)
            (folder / "checkpoint.json").write_text(json.dumps(contents, indent=2))
    watch.after_checkpoint(step)
    if is_main and args.checkpoints_total_limit:
        earlier = [(saved, path) for saved, path in list_checkpoints(args.output_dir).items() if saved <= step]
        for saved, path in earlier[: -args.checkpoints_total_limit]:
            if not watch.spares(saved):
                discard(path)


def find_checkpoint(args: Args) -> Path | None:
    """What to resume from, if anything. Refuses an output folder that holds another run."""
    output, wanted = args.output_dir, args.resume_from_checkpoint
    checkpoints = list(list_checkpoints(output).values())
    metrics = output / "metrics.jsonl"
    has_run = checkpoints or (metrics.is_file() and b'"loss"' in metrics.read_bytes())
    if has_run and not wanted:
        fail(f"{output} already holds a run: pass another --output_dir, or --resume_from_checkpoint latest")
    checkpoints = checkpoints or package.branched_from(output) or []  # until the branch has a checkpoint of its own
    if wanted not in (None, "latest"):
        named = output / wanted if (output / wanted).is_dir() else Path(wanted)
        if not (named / "checkpoint.json").is_file():
            fail(f"no checkpoint at {wanted}: pass a checkpoint-N folder, or latest")
        if has_run and named.resolve() not in checkpoints and not named.absolute().parent.samefile(output):
            fail(f"{output} holds a run, and {wanted} is not of it: pass another --output_dir, or resume from latest")
        checkpoints = [named]
    package.check_output(args)
    return (package.newest_whole(checkpoints) or checkpoints[-1]) if wanted and checkpoints else None


def open_run(checkpoint: Path | None, model_dir: Path, caches: list[Cache], args: Args) -> int:
    """Set the output folder to the start of the run, or to the checkpoint. Returns the steps already done."""
    with or_fail(f"{checkpoint} is damaged: resume from an earlier one", ValueError):
        saved = json.loads((checkpoint / "checkpoint.json").read_bytes() if checkpoint else '{"step": 0}')
    if saved.get("format_version", CHECKPOINT_FORMAT) != CHECKPOINT_FORMAT:
        fail(f"{checkpoint} has format {saved['format_version']}, not {CHECKPOINT_FORMAT}: update this script")
    if saved["step"] > args.max_train_steps:
        fail(f"{checkpoint} is past the run's end, step {args.max_train_steps}: raise --max_train_steps")
    kept = {name: getattr(args, name) for name in KEPT_ON_RESUME.split() if name in args}
    kept |= {"trained": WEIGHTS, "clips": [len(cache.rows) for cache in caches]}
    record = package.begin_run(saved, kept, model_dir, caches, args, make_schedule)  # It refuses another run.
    args.settings = record["settings"]
    if saved.get("script", SCRIPT) != SCRIPT:
        logger.warning(f"This trainer's file has changed since the checkpoint: compare {saved['script']} and {SCRIPT}")
    with written_aside(args.output_dir, is_writer=True) as aside:
        (aside / "metrics.jsonl").write_bytes(package.metrics_of(checkpoint) if checkpoint else b"")
        (aside / "run.json").write_text(json.dumps(record | {"script": SCRIPT}, indent=2, default=str))
        (aside / SCRIPT).write_bytes(SOURCE)
    logger.info(f"Training steps {saved['step'] + 1} to {args.max_train_steps}, from {checkpoint or 'the start'}")
    return saved["step"]


def log_metrics(line: Row, args: Args) -> None:
    path = args.output_dir / "metrics.jsonl"
    with or_fail(f"cannot write {path}: make room, then resume"), path.open("a") as metrics:
        metrics.write(json.dumps({key: x if math.isfinite(x) else None for key, x in line.items()}) + "\n")


# ---- Plumbing: the Hub


def check_hub_access(args: Args) -> None:
    """Before step 1, not after the last. Also settles `hub_model_id`."""
    name = args.hub_model_id or args.output_dir.resolve().name
    advice = f"cannot push to {name}: check --hub_model_id, and run `hf auth login` with a write token"
    with or_fail(advice, *HUB_ERRORS):
        repo = hub.create_repo(name, private=not args.hub_public, exist_ok=True).repo_id
        hub.auth_check(repo, write=True)
        package.check_repository(repo, args)
    args.hub_model_id = repo


def publish(args: Args, steps: int, watch: Any) -> None:
    """Write the model card and NVIDIA's notice beside the weights, and push if asked."""
    base, output, repo_id = args.pretrained_model_name_or_path, args.output_dir, args.hub_model_id
    on_hub = base != "miniature" and not Path(base).exists()  # a local path is nobody else's business
    repo = repr(repo_id) if args.push_to_hub else "THIS_FOLDER"
    snippet = SNIPPET.format(base=f"{base!r}, revision={args.revision!r}" if on_hub else "BASE_MODEL", repo=repo)
    usage = f"```python\nimport diffusers\n\n{snippet}\n```"
    results, widgets = (watch and watch.for_model_card()) or (usage, [])
    data = hub.ModelCardData(base_model=base if on_hub else None, tags=TAGS, widget=widgets or None, **CARD_DATA)
    sections = [
        f"---\n{data.to_yaml()}\n---\n\n# A Cosmos-Predict2.5 fine-tune",
        "Built on NVIDIA Cosmos. NVIDIA's licence requires its guardrail, or one like it, when you generate.",
        results,
        "## Settings\n\nWeights and data go by their hashes.",
        f"```json\n{json.dumps(args.settings | {'steps': steps}, indent=2)}\n```\n",
    ]
    texts = ["Notice"] if args.push_to_hub and package.is_edited_on_hub(args) else ["README.md", "Notice"]
    package.write_unless_edited(output / "README.md", "\n\n".join(sections))
    package.write_unless_edited(output / "Notice", NOTICE)
    logger.info(f"Saved {output / WEIGHTS}")
    if not args.push_to_hub:
        return
    weights = [f"{WEIGHTS}*", EXTRA_WEIGHTS, "training_info.json", "caption_features.safetensors"]
    stale = [*weights, *(f"ema/{name}" for name in weights)]  # or an earlier push's shards and average would linger
    files = [*texts, *(stale if getattr(args, "use_ema", False) else weights)]
    files += [widget["output"]["url"] for widget in widgets]
    try:
        hub.upload_folder(repo_id=repo_id, folder_path=output, allow_patterns=files, delete_patterns=stale)
    except HUB_ERRORS as error:
        retry = ["hf", "upload", repo_id, str(output), "."]
        retry += [*(f"--include={file}" for file in files), *(f"--delete={file}" for file in stale)]
        fail(f"the upload failed ({error}). The files are safe on disk. Retry with:\n{shlex.join(retry)}")
    logger.info(f"Pushed to {repo_id} on the Hub")


# ---- Plumbing: without the package


class Alone:
    """Stands in for the package and for its `Run`. What is not written here does nothing, and has no answer."""

    should_stop = wants_checkpoint = False

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *_, **__: {}

    def parse_flags(self, parser: argparse.ArgumentParser, argv: Any, for_package: list[str], *_: Any) -> Args:
        off = Args(context_parallel_size=1, lr_scheduler_kwargs={}, dry_run=False, use_paged_adam=False)
        args, unknown = parser.parse_known_args(argv, off)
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
        for name in CHECKED_ALONE.split():
            least = 1 if name.endswith(("_size", "accumulation_steps", "checkpointing_steps")) else 0
            most = 1 if name.endswith(("_prob", "_dropout")) else 2**64 - 1 if name == "seed" else math.inf
            if getattr(args, name, None) is not None and not least <= getattr(args, name) <= most:
                fail(f"--{name} must be from {least} to {most}, not {getattr(args, name)}")
        return args

    def choose_precision(self, asked: str | None, *_: Any) -> str:
        return asked or ("bf16" if torch.cuda.is_available() and torch.cuda.is_bf16_supported(False) else "no")

    def Run(self, args: Args, accelerator: Accelerator, caches: list[Cache], *_: Any) -> "Alone":
        if args.fsdp or "actions" in caches[0].manifest:
            refuse_alone("FSDP2" if args.fsdp else "a cache with actions")
        logger.warning("Without the cosmos25 package: the stock forward, fewer checks, and no clip is held out")
        logger.info(f"Running on {accelerator.device} with --mixed_precision {args.mixed_precision}")
        logger.info(f"Clean frames get --conditional_frame_timestep {args.conditional_frame_timestep}")
        self.log_step = lambda line, clips: log_metrics(line, args) if accelerator.is_main_process else None
        self.watching = lambda *_, **__: contextlib.nullcontext()
        self.prefetch = lambda load: load
        return self

    def on_main(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return broadcast_object_list([function(*arguments) if os.getenv("RANK", "0") == "0" else None])[0]

    def check_output(self, args: Args) -> None:
        has_begun = list_checkpoints(args.output_dir) or any(args.output_dir.glob("trainer-????????.py"))
        names = [] if has_begun else [WEIGHTS, EXTRA_WEIGHTS, "README.md", "Notice", "run.json", "metrics.jsonl"]
        if taken := [name for name in names if (args.output_dir / name).exists()]:
            fail(f"{args.output_dir} already holds a {taken[0]}, which a run would overwrite: pass another folder")

    def begin_run(self, saved: Row, kept: Row, model_dir: Path, caches: list[Cache], args: Args, *_: Any) -> Row:
        was = saved.get("settings", {})
        if changed := [name for name, now in kept.items() if was.get(name, now) != now]:
            fail(f"the checkpoint is of another run: its {changed[0]} was {was[changed[0]]}")
        return {"flags": vars(args).copy(), "settings": kept}

    def metrics_of(self, checkpoint: Path) -> bytes:
        return (checkpoint / "metrics.jsonl").read_bytes()

    def approves(self, line: Row, batches: list[Batch], *_: Any) -> bool:
        problem = f"step {line['step']} is not finite: look at {batches[0]['source']}, or lower --learning_rate"
        return math.isfinite(line["loss"] + line["grad_norm"]) or fail(problem)

    def check_repository(self, repo: str, args: Args) -> None:
        if hub.file_exists(repo, "README.md") and not hub.file_exists(repo, "Notice"):
            fail(f"{repo} has a README.md that no trainer wrote, which a push would replace: pass --hub_model_id")

    def write_unless_edited(self, path: Path, text: str) -> None:
        ours = path.parent / ".made-by-cosmos25" / path.name  # a copy of what was last written
        if path.exists() and path.read_bytes() not in (text.encode(), ours.is_file() and ours.read_bytes()):
            return logger.warning(f"{path} may have been edited, so it is left as it is")
        with or_fail(f"cannot write {path}: make room, then resume"):
            ours.parent.mkdir(exist_ok=True)
            ours.write_bytes(text.encode())
            shutil.copyfile(ours, path)


package = package or Alone()  # type: ignore[assignment]

if __name__ == "__main__":
    main(parse_args())
