"""Find out, from what the model does, whether an edited trainer's weights need that trainer to predict."""

import copy
import inspect
import logging
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import torch
from accelerate.utils import send_to_device
from diffusers import CosmosTransformer3DModel
from diffusers.models.modeling_outputs import Transformer2DModelOutput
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
from cosmos25.tuned.model_edits import describe_edits, unsupported_reason
from cosmos25.tuned.probing import random_weights, restoring_modules, same_random_draws, without_tf32

logger = logging.getLogger(__name__)
TOLERANCE = 1e-5  # Two spellings of one computation differ by a tenth of this in fp32.
FRAMES, SIDE, TEXT_TOKENS = 2, 4, 4  # of the small input, in latents
SHAKE = 0.1
NETWORK_INPUTS = list(inspect.signature(CosmosTransformer3DModel.forward).parameters)[1:]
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
        batch = data.largest_batch(1, step=run.args.max_train_steps).batch
        small = [small_input(data, batch, sigma, has_clean_frame) for sigma, has_clean_frame in PROBES]
        whole = [whole_input(data, batch)]
    args = copy.copy(run.args)
    args.mixed_precision = "no"
    weights = random_weights(transformer, device)
    twin = stock_twin(run, data, transformer)

    def predict(model: nn.Module, function: Callable[..., Tensor], inputs: list[Inputs], echoes: bool) -> Tensor:
        names = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
        own_weights = {f"transformer.{name}": weights[name] for name in names}
        arguments = (send_to_device(inputs, device), args)
        with restoring_modules(model), same_random_draws(device), without_tf32(), torch.no_grad():
            if echoes:
                model.forward = echo
            caller = Caller(model.eval(), function)
            return torch.func.functional_call(caller, own_weights, arguments, tie_weights=False)

    def differs(inputs: list[Inputs], echoes: bool = False) -> bool:
        ours = predict(transformer, predict_velocity, inputs, echoes)
        stock = predict(twin, predict_stock, inputs, echoes)
        if echoes:
            return not torch.equal(ours, stock)
        return not (ours - stock).norm() <= TOLERANCE * stock.norm()

    try:
        is_edited = differs(small)
        # A window or a cut shows only on a whole clip. That pass is costly, so it is made only where there is cause.
        if not is_edited and (structure(transformer) != structure(twin) or differs(whole, echoes=True)):
            is_edited = differs(whole)
    except Exception as error:  # noqa: BLE001  # A user's code may fail in any way, and the stock model's does not.
        logger.info(f"The edited model does not run as the stock one does ({type(error).__name__}: {error})")
        is_edited = True
    if is_edited:
        record_trainer_flags(run)
        logger.info("The prediction is edited, so generate.py and WorldModel will need this file as --trainer")


def structure(transformer: CosmosTransformer3DModel) -> tuple[str | None, str | None]:
    """What is hooked or replaced in it."""
    return unsupported_reason(transformer), describe_edits(transformer)


def echo(*arguments: object, **options: object) -> Transformer2DModelOutput:
    """Stands in for the network at no cost. Its output changes with any input."""
    inputs = dict(zip(NETWORK_INPUTS, arguments, strict=False)) | options
    checksum = 0
    for name, value in sorted(inputs.items()):
        if isinstance(value, Tensor):
            checksum = zlib.crc32(value.float().numpy(force=True).tobytes(), checksum)
        elif name != "return_dict":
            checksum = zlib.crc32(repr(value).encode(), checksum)
    return Transformer2DModelOutput(cast(Tensor, inputs["hidden_states"]) + checksum / 2**32)


def whole_input(data: TrainingData, batch: Batch) -> Inputs:
    cache, row = largest_clip(data.caches)
    shape = cache.read(row["latent_file"])["latents"].shape
    return probe(batch, cache.read(row["text_files"][0])["text"], shape, sigma=0.5, has_clean_frame=True)


def small_input(data: TrainingData, batch: Batch, sigma: float, has_clean_frame: bool) -> Inputs:
    """A real batch, cut down to a corner of its clip."""
    cache, row = largest_clip(data.caches)
    channels, frames, _, _ = cache.read(row["latent_file"])["latents"].shape
    text = cache.read(row["text_files"][0])["text"][:TEXT_TOKENS]
    return probe(batch, text, (channels, min(FRAMES, frames), SIDE, SIDE), sigma, has_clean_frame)


def probe(batch: Batch, text: Tensor, shape: Sequence[int], sigma: float, has_clean_frame: bool) -> Inputs:
    frames = shape[1]
    noisy = LATENT_SPREAD * torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    clean = (torch.arange(frames) < min(has_clean_frame, frames - 1)).view(1, 1, frames, 1, 1)
    timestep = torch.where(clean, NEARLY_ZERO, sigma)

    extra = dict(batch.get("extra", {}))
    if "actions" in extra:
        extra["actions"] = extra["actions"][:, : (frames - 1) * FRAMES_PER_LATENT]
    changed = {"text": text[None].float(), "clean": clean, "sigma": torch.tensor([sigma]), "extra": extra}
    return noisy, timestep, batch | changed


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

    def network_outputs(shaken_modules: list[str]) -> Tensor:
        outputs: list[Tensor] = []
        hook = transformer.register_forward_hook(lambda module, inputs, output: outputs.append(output[0].flatten()))
        parameters = {child: [local_part(each) for each in added[child]] for child in shaken_modules}
        with (
            hook,
            shaken(parameters),
            same_random_draws(device),
            eval_mode(transformer, device),
            run.accelerator.autocast(),
        ):
            flow_matching_loss(transformer, batch, run.args)
        return torch.cat(outputs).float() if outputs else torch.zeros(0)

    # The others stay shaken, so that a gate which is still zero hides nothing.
    reference = network_outputs(list(added))
    in_prediction = []
    for child in added:
        outputs = network_outputs([other for other in added if other != child])
        has_effect = not (outputs - reference).norm() <= TOLERANCE * reference.norm()
        if any(largest(has_effect)):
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


@contextmanager
def shaken(parameters_by_module: dict[str, list[Tensor]]) -> Iterator[None]:
    """Each module gets the same noise every time. It is finite, since a user's loss may check its values."""
    originals = []
    try:
        for parameters in parameters_by_module.values():
            generator = torch.Generator().manual_seed(0)
            for parameter in parameters:
                originals.append((parameter, parameter.detach().clone()))
                noise = SHAKE * torch.rand(parameter.shape, generator=generator)
                parameter.detach().add_(noise.to(parameter))
        yield
    finally:
        for parameter, original in reversed(originals):
            parameter.detach().copy_(original)


def record_trainer_flags(run: Run) -> None:
    run.training_info = replace(run.training_info, trainer_flags=as_json(vars(run.args)))
