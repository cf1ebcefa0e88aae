"""One pass of the transformer as the sampler makes it, through a trainer's own `predict_velocity` if there is one."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from diffusers import CosmosTransformer3DModel
from torch import Tensor

from cosmos25.errors import InputError
from cosmos25.generation.added_modules import AddedModules
from cosmos25.generation.edited_trainer import Trainer
from cosmos25.generation.extras import BatchExtras
from cosmos25.generation.offloading import on_device
from cosmos25.model.clip_shape import PIXELS_PER_LATENT
from cosmos25.model.outcome_head import HEAD, OutcomeHead


@dataclass(frozen=True, eq=False)
class Conditioning:
    """What stays the same through the steps of a batch of clips."""

    text: Tensor  # [batch, 512, width]
    clean: Tensor  # bool [batch, 1, latent frames, 1, 1]
    actions: Tensor | None  # normalised, [batch, frames - 1, width]
    extra: Mapping[str, object]


@dataclass
class Denoiser:
    transformer: CosmosTransformer3DModel
    device: torch.device
    dtype: torch.dtype
    trainer: Trainer | None = None
    is_offloaded: bool = False  # The whole transformer is in host memory between chunks.
    unchecked_modules: AddedModules | None = None

    @property
    def outcome_head(self) -> OutcomeHead | None:
        return getattr(self.transformer, HEAD, None)

    def on_device(self) -> AbstractContextManager[None]:
        """Make all passes inside this."""
        return on_device(self.transformer, self.device) if self.is_offloaded else nullcontext()

    @torch.no_grad()
    def project(self, text: Tensor) -> Tensor:
        """The text encoder's features as training's batches held them, in host memory."""
        was_trained_on_raw_text = self.trainer and vars(self.trainer.args).get("raw_text")
        if was_trained_on_raw_text or not self._is_raw(text):
            return text
        projection = self.transformer.crossattn_proj
        with on_device(projection, self.device):
            return projection(text.to(projection[0].weight)).cpu()

    def __call__(self, noisy: Tensor, timestep: Tensor, conditioning: Conditioning) -> Tensor:
        """The velocity, in fp32. `timestep` has a value for each clip, or the shape of `conditioning.clean`."""
        noisy = noisy.to(self.dtype)
        with self._accepting(conditioning.text):
            if self.trainer:
                return self._predict_as_trainer(self.trainer, noisy, timestep, conditioning).float()
            return self._predict_as_stock(noisy, timestep, conditioning).float()

    def check_added_modules(self, noisy: Tensor, timestep: Tensor, conditioning: Conditioning) -> None:
        """Once, on the inputs of the first pass. Call it outside `tuned.reusing_text`, as it changes weights."""
        if self.unchecked_modules:
            self.unchecked_modules.check_use(self.transformer, lambda: self(noisy, timestep, conditioning))
            self.unchecked_modules = None

    def _predict_as_stock(self, noisy: Tensor, timestep: Tensor, conditioning: Conditioning) -> Tensor:
        height, width = noisy.shape[-2:]
        inputs = {
            "hidden_states": noisy,
            "timestep": timestep,
            "encoder_hidden_states": conditioning.text,
            "condition_mask": conditioning.clean.expand_as(noisy[:, :1]).to(self.dtype),
            "padding_mask": noisy.new_zeros(1, 1, PIXELS_PER_LATENT * height, PIXELS_PER_LATENT * width),
        }
        if conditioning.actions is not None:
            inputs["actions"] = conditioning.actions
        return self.transformer(**inputs, return_dict=False)[0]

    def _predict_as_trainer(
        self, trainer: Trainer, noisy: Tensor, timestep: Tensor, conditioning: Conditioning
    ) -> Tensor:
        clean = conditioning.clean
        timestep = timestep.reshape(len(clean), 1, -1, 1, 1).expand_as(clean)
        extra = BatchExtras(conditioning.extra)
        if conditioning.actions is not None:
            extra["actions"] = conditioning.actions
        batch = {"text": conditioning.text, "clean": clean, "sigma": timestep[:, 0, -1, 0, 0], "extra": extra}
        try:
            # Only here, since autocast would round the scheduler and the VAE too.
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype != torch.float32):
                return trainer.predict_velocity(self.transformer, noisy.float(), timestep, batch, trainer.args)
        except KeyError as error:
            raise InputError(
                f"predict_velocity reads {error}, and sampling has only {list(batch)}, with {list(extra)}"
            ) from error

    def _is_raw(self, text: Tensor) -> bool:
        return text.shape[-1] == self.transformer.config.crossattn_proj_in_channels

    @contextmanager
    def _accepting(self, text: Tensor) -> Iterator[None]:
        """Let the transformer take raw or projected text. Outside, it takes what it did before."""
        before = self.transformer.config.use_crossattn_projection
        self.transformer.register_to_config(use_crossattn_projection=self._is_raw(text))
        try:
            yield
        finally:
            self.transformer.register_to_config(use_crossattn_projection=before)
