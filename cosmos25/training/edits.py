"""Find out, from what the model does, whether an edited trainer's weights need that trainer to predict."""

import copy
import logging
from collections.abc import Callable
from dataclasses import replace

import torch
from accelerate.utils import send_to_device
from diffusers import CosmosTransformer3DModel
from torch import Tensor, nn

from cosmos25.convert.weights import empty_transformer
from cosmos25.data.cache.reader import Batch
from cosmos25.evaluation.ranks import eval_mode
from cosmos25.model.clip_shape import FRAMES_PER_LATENT, PIXELS_PER_LATENT
from cosmos25.model.files import NEARLY_ZERO
from cosmos25.model.outcome_head import ROBOT_MODULES, add_robot_modules
from cosmos25.ranks import largest, sync_errors
from cosmos25.training.checkpoints.settings import as_json
from cosmos25.training.data.selection import largest_clip
from cosmos25.training.data.training_data import TrainingData
from cosmos25.training.flags import Args
from cosmos25.training.run import Run
from cosmos25.training.sharding import STOCK_CHILDREN, local_part
from cosmos25.tuned.probing import filled_with_nan, random_weights, restoring_modules, same_random_draws, without_tf32

logger = logging.getLogger(__name__)
TOLERANCE = 1e-5  # Two spellings of one computation differ by a tenth of this in fp32.
FRAMES, SIDE, TEXT_TOKENS = 2, 4, 4  # of the small input, in latents
LATENT_SPREAD = 2  # wide enough for a clamp to show
PROBES = [(1.0, False), (0.5, True), (0.01, True)]  # sigma, and whether the first frame is clean
Inputs = tuple[Tensor, Tensor, Batch]  # the noisy latents, their timesteps and the batch


class Caller(nn.Module):
    """Lets `functional_call` run a function like `predict_velocity` on other weights."""

    def __init__(self, transformer: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.transformer = transformer
        self.function = function

    def forward(self, inputs: list[Inputs], args: Args) -> Tensor:
        return torch.cat([self.function(self.transformer, *each, args) for each in inputs])


def record_edited_prediction(
    run: Run, data: TrainingData, transformer: CosmosTransformer3DModel, predict_velocity: Callable[..., Tensor]
) -> None:
    """Compare `predict_velocity` with the stock model on the same weights. Call it before the model is placed."""
    device = run.accelerator.device
    with sync_errors():
        inputs = [small_input(run, data, sigma, has_clean_frame) for sigma, has_clean_frame in PROBES]
    inputs = send_to_device(inputs, device)
    args = copy.copy(run.args)
    args.mixed_precision = "no"
    weights = random_weights(transformer, device)

    def predict(model: nn.Module, function: Callable[..., Tensor]) -> Tensor:
        names = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
        own_weights = {f"transformer.{name}": weights[name] for name in names}
        with restoring_modules(model), same_random_draws(device), without_tf32(), torch.no_grad():
            caller = Caller(model.eval(), function)
            return torch.func.functional_call(caller, own_weights, (inputs, args), tie_weights=False)

    try:
        ours = predict(transformer, predict_velocity)
        stock = predict(stock_twin(run, data, transformer), predict_stock)
        is_edited = not (ours - stock).norm() <= TOLERANCE * stock.norm()
    except Exception as error:  # noqa: BLE001  # A user's code may fail in any way, and the stock model's does not.
        logger.info(f"The edited model does not run on a small input ({type(error).__name__}: {error})")
        is_edited = True
    if is_edited:
        record_trainer_flags(run)
        logger.info("The prediction is edited, so generate.py and WorldModel will need this file as --trainer")


def small_input(run: Run, data: TrainingData, sigma: float, has_clean_frame: bool) -> Inputs:
    """A real batch, cut down to a corner of its clip."""
    cache, row = largest_clip(data.caches)
    frames = min(FRAMES, (row["num_frames"] - 1) // FRAMES_PER_LATENT + 1)
    channels = len(cache.read(row["latent_file"])["latents"])
    noisy = LATENT_SPREAD * torch.randn(1, channels, frames, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    clean = (torch.arange(frames) < min(has_clean_frame, frames - 1)).view(1, 1, frames, 1, 1)
    timestep = torch.where(clean, NEARLY_ZERO, sigma)

    batch = data.largest_batch(1, step=run.args.max_train_steps).batch
    extra = dict(batch.get("extra", {}))
    if "actions" in extra:
        extra["actions"] = extra["actions"][:, : (frames - 1) * FRAMES_PER_LATENT]
    text = cache.read(row["text_files"][0])["text"][None, :TEXT_TOKENS].float()
    return noisy, timestep, batch | {"text": text, "clean": clean, "sigma": torch.tensor([sigma]), "extra": extra}


def stock_twin(run: Run, data: TrainingData, transformer: CosmosTransformer3DModel) -> CosmosTransformer3DModel:
    """What generate.py would make of the saved weights without the trainer, on the meta device."""
    twin = empty_transformer(dict(transformer.config) | {"use_crossattn_projection": True})
    twin.register_to_config(use_crossattn_projection=transformer.config.use_crossattn_projection)
    with torch.device("meta"):
        if run.kind == "lora":
            twin.add_adapter(copy.deepcopy(transformer.peft_config["default"]))
        add_robot_modules(twin, **data.caches[0].normalizers)
    return twin


def predict_stock(model: nn.Module, noisy: Tensor, timestep: Tensor, batch: Batch, args: Args) -> Tensor:
    height, width = noisy.shape[-2:]
    inputs = {
        "hidden_states": noisy,
        "timestep": timestep,
        "encoder_hidden_states": batch["text"],
        "condition_mask": batch["clean"].expand_as(noisy[:, :1]).float(),
        "padding_mask": noisy.new_zeros(1, 1, PIXELS_PER_LATENT * height, PIXELS_PER_LATENT * width),
    }
    if "actions" in batch["extra"]:
        inputs["actions"] = batch["extra"]["actions"]
    return model(**inputs, return_dict=False)[0]


def record_modules_in_prediction(
    run: Run, data: TrainingData, transformer: CosmosTransformer3DModel, flow_matching_loss: Callable[..., object]
) -> None:
    """Record which added modules the network's output depends on in the loss, so that sampling can insist on them."""
    added: dict[str, list[Tensor]] = {}
    for name, parameter in transformer.named_parameters():
        child = name.partition(".")[0]
        if parameter.requires_grad and child not in (*STOCK_CHILDREN, *ROBOT_MODULES):
            added.setdefault(child, []).append(parameter)
    if not added:
        return
    device = run.accelerator.device
    with sync_errors():
        batch = send_to_device(data.largest_batch(1).batch, device)

    def output_has_nan() -> bool:
        outputs: list[Tensor] = []
        hook = transformer.register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))
        with hook, eval_mode(transformer, device), run.accelerator.autocast():
            flow_matching_loss(transformer, batch, run.args)
        return any(largest(any(output.isnan().any() for output in outputs)))

    in_prediction = []
    for child, parameters in added.items():
        with filled_with_nan([local_part(parameter) for parameter in parameters]):
            if output_has_nan():
                in_prediction.append(child)
    if not in_prediction:
        return
    if not run.training_info.trainer_flags:
        logger.warning(
            f"The loss applies {', '.join(in_prediction)} to the model's input, and sampling calls only"
            " predict_velocity. generate.py will refuse these weights until you move that into predict_velocity"
        )
    record_trainer_flags(run)
    run.training_info = replace(run.training_info, input_modules=in_prediction)


def record_trainer_flags(run: Run) -> None:
    run.training_info = replace(run.training_info, trainer_flags=as_json(vars(run.args)))
