"""Fine-tune all of Cosmos-Predict2.5's transformer.

    accelerate launch train_cosmos25_t2w.py --dataset_name my_clips --output_dir my_model

Copy this file and edit it. `main` tells the run from top to bottom, and docs/editing.md has worked edits.
"""

import math
from contextlib import nullcontext

import cosmos25

if __name__ == "__main__":
    cosmos25.start_script()  # before the libraries, since it names those that are too old

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from datasets import load_dataset
from diffusers import CosmosTransformer3DModel
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grads_with_norm_
from torch.optim import Optimizer

from cosmos25 import training
from cosmos25.cli import flag_types
from cosmos25.training import CONFIRM, FIXED, FREE, NEW_BEST, Args, Batch, Cache, Loss, MicroBatch, Row, TrainerParser


def parse_args(argv: list[str] | None = None) -> Args:
    parser = make_parser(learning_rate=5e-5)
    add = parser.add_group("averaged weights")
    add("--use_ema", action="store_true", on_resume=FIXED, help="Keep NVIDIA's power EMA, evaluate it, and save it.")
    add("--ema_rate", type=flag_types.ema_rate, default=0.1, on_resume=CONFIRM, help="It spans this share of the run.")
    add("--ema_on_host", action="store_true", on_resume=FREE, help="Keep the average in host memory.")

    args = parser.parse(argv)  # It adds the library's flags: data, evaluation, memory, checkpoints and the Hub.
    args.use_ema |= args.ema_on_host
    return args


def make_parser(learning_rate: float) -> TrainerParser:
    """`on_resume` says what a change to a flag takes. A flag of your own needs none."""
    parser = TrainerParser(__doc__)
    add = parser.add_group("noise and conditioning")
    add("--seed", type=flag_types.random_seed, default=0, on_resume=CONFIRM, help="The whole run follows from this.")
    add("--flow_shift", type=float, default=5.0, help="Values above 1 favour high noise levels.")
    parser.declare("--flow_shift", type=flag_types.positive_float, on_resume=CONFIRM)
    add(
        "--high_sigma_prob",
        type=flag_types.probability,
        on_resume=CONFIRM,
        help="Draw this share of sigmas from 0.98 to 1. The default is 0, or 0.05 for 14B.",
    )
    add(
        "--cfg_dropout",
        type=flag_types.probability,
        on_resume=CONFIRM,
        help="Drop this share of the captions. The default is 0.2, or 0 with actions.",
    )
    add(
        "--conditional_frame_probs",
        type=flag_types.proportions,
        on_resume=NEW_BEST,
        help="The odds of 0, 1 and 2 clean latent frames. The default is 1,0,0, or 0,1,0 with actions.",
    )
    add(
        "--conditional_frame_timestep",
        type=flag_types.timestep_or_sigma,
        on_resume=NEW_BEST,
        help="The timestep of clean frames. Negative means sigma. The default is the base model's.",
    )

    add = parser.add_group("optimizer")
    add(
        "--learning_rate",
        type=flag_types.non_negative_float,
        default=learning_rate,
        on_resume=CONFIRM,
        help="Of AdamW.",
    )
    add("--adam_beta1", type=flag_types.below_one, default=0.9, on_resume=CONFIRM)
    add("--adam_beta2", type=flag_types.below_one, default=0.999, on_resume=CONFIRM)
    add("--adam_epsilon", type=flag_types.positive_float, default=1e-8, on_resume=CONFIRM)
    add("--adam_weight_decay", type=flag_types.non_negative_float, default=1e-4, on_resume=CONFIRM)
    add("--max_grad_norm", type=flag_types.non_negative_float, default=1.0, on_resume=CONFIRM, help="0 never clips.")
    add("--use_8bit_adam", action="store_true", on_resume=FIXED, help="Keep AdamW's state in 8 bits.")
    return parser


def draw_sigma(rng: np.random.Generator, shift: float, high_sigma_prob: float) -> float:
    """A noise level from 0 (clean) to 1 (pure noise): a logit-normal draw, shifted towards 1."""
    unshifted = 1 / (1 + math.exp(-rng.standard_normal()))
    if rng.random() < high_sigma_prob:
        lowest = 0.98 / (shift - (shift - 1) * 0.98)  # the shift maps this to 0.98
        unshifted = rng.uniform(lowest, 1)
    return shift * unshifted / (1 + (shift - 1) * unshifted)


def load_sample(cache: Cache, row: Row, rng: np.random.Generator, args: Args) -> Batch:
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
        "extra": cache.read_extra(row),  # the clip's other columns by name, and a robot's normalized actions
    }


def unfreeze(transformer: CosmosTransformer3DModel, args: Args) -> None:
    """Train everything, but the text projection only when the cache holds the features from before it."""
    transformer.requires_grad_(True)
    transformer.crossattn_proj.requires_grad_(args.raw_text)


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


def make_optimizer(model: Module, args: Args) -> Optimizer:
    """Return any plain optimizer. Its state is saved and resumed."""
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


def accumulate_gradients(
    model: Module, micro_batches: list[MicroBatch], args: Args, accelerator: Accelerator
) -> list[dict[str, Tensor]]:
    """Add up the global batch's gradient, and return the losses of this process's clips."""
    losses = []
    for micro_batch in micro_batches:
        torch.manual_seed(micro_batch.seed)  # for dropout layers
        batch = send_to_device(micro_batch.batch, accelerator.device, non_blocking=True)
        defers_sync = isinstance(model, DistributedDataParallel) and micro_batch is not micro_batches[-1]
        with accelerator.no_sync(model) if defers_sync else nullcontext():
            with accelerator.autocast():
                loss = flow_matching_loss(model, batch, args)
                terms = training.loss_terms(model, loss, batch)  # with those of --state_column and --reward_column
            terms = {name: micro_batch.weight * term for name, term in terms.items()}
            # DDP will divide by the number of processes, so that is multiplied back in.
            accelerator.backward(terms["loss"].sum() * args.data_parallel_size / args.global_batch_size)
        losses.append({name: term.detach() for name, term in terms.items()})
    return losses


def main(args: Args) -> None:
    accelerator = training.make_accelerator(args)
    run = training.open_run(args, accelerator, kind="full", script=__file__)  # finds the checkpoint to resume from
    sources = training.preflight(run, unfreeze)  # every check that needs no weights, and the Hub's repository
    if args.dry_run:
        return

    # The data. Raw videos are encoded once, into a cache of latents and text features.
    base = training.download_base_model(run)
    caches = []
    for source in training.prepare_caches(run, sources):
        splits = load_dataset("parquet", data_files=source.index_files)
        caches.append(source.as_cache(splits))
    data = training.TrainingData(run, base, caches, load_sample)  # holds clips out, and blends datasets
    training.resolve_defaults(run, data.caches)  # the flags that are still None
    training.describe_run(run, base, data)  # builds the run's records, and refuses a resume with other settings
    validator = training.Validator(run, data, flow_matching_loss, predict_velocity)

    # The model.
    transformer = CosmosTransformer3DModel.from_pretrained(
        run.checkpoint or base.folder, subfolder="transformer", torch_dtype=base.load_dtype
    )
    torch.manual_seed(args.seed)  # so that new layers start alike in every process
    unfreeze(transformer, args)
    training.adapt_to_data(transformer, data)  # the text projection, and a robot's modules
    add_modules(transformer, args)
    training.record_edited_prediction(run, data, transformer, predict_velocity)  # whether sampling needs this file
    training.place_model(run, data, transformer)  # the tuned forward, and the GPU or FSDP2's shards
    optimizer = make_optimizer(transformer, args)
    model, optimizer = training.prepare(run, transformer, optimizer)  # DDP, offloading, and each group's initial_lr
    schedule = training.make_schedule(args)
    parameters = list(model.parameters())

    # The state of the checkpoint, or of step 0, and the last checks.
    checkpointer = training.Checkpointer(run, data, transformer, optimizer)
    state = checkpointer.resume()
    validator.resume(state)
    training.try_largest_batch(run, data, model, optimizer, accumulate_gradients)
    training.record_modules_in_prediction(run, data, transformer, flow_matching_loss)  # by trying each one

    with (
        training.start_run(run),  # locks the output folder, and writes run.json and run.args
        training.MetricsLogger(run, data, state) as logger,
        checkpointer.saving_on_exit(state),  # a checkpoint on a signal or an error, and the weights at the end
    ):
        validator.start(transformer, state, logger)
        for step in data.steps(state):
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * schedule(state.step)

            losses = accumulate_gradients(model, step.micro_batches, args, accelerator)
            grad_norm = training.gradient_norm(parameters)
            metrics = training.gather_metrics(run, losses, grad_norm)
            if 0 < args.max_grad_norm < metrics["grad_norm"]:
                clip_grads_with_norm_(parameters, args.max_grad_norm, grad_norm)

            is_finite = training.check_finite(state, step, metrics, losses)
            with state.taking_step():  # adds 1 to state.step
                if is_finite:
                    optimizer.step()
                    if state.ema:
                        state.ema.update(step.number)
                # DDP would allocate a second set of gradients.
                optimizer.zero_grad(set_to_none=not isinstance(model, DistributedDataParallel))
                logger.log_step(step, metrics, learning_rate=optimizer.param_groups[0]["lr"])
            logger.show_step()  # the progress bar, the trackers and report.html
            training.stop_if_diverged(run, state)

            validator.evaluate(transformer, state, logger)  # the held-out loss
            checkpointer.save_if_due(state)
            validator.make_videos(transformer, state, logger)

    training.publish(run, state)  # the model card, and the push


if __name__ == "__main__":
    main(parse_args())
