"""Sample from the transformer that is being trained, sharing the work among ranks, at no risk to the run."""

import logging
import re
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import torch
from accelerate import Accelerator
from diffusers import CosmosTransformer3DModel

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import InputError
from cosmos25.evaluation.ranks import is_model_parallel, our_share, reshard
from cosmos25.generation.denoiser import Denoiser, Trainer
from cosmos25.generation.guardrail import Guardrail, load_safety_checker
from cosmos25.generation.pipeline import build_pipeline
from cosmos25.model.encoders import release_memory
from cosmos25.model.files import locate_model
from cosmos25.ranks import gathered, on_each_machine

logger = logging.getLogger(__name__)
OUR_FILES = re.compile(r"[0-9a-f]{8}(-compared)?\.mp4|episode-\d+\.mp4|rollouts\.json")


class OtherRankFailed(Exception):
    pass


class RanksOutOfStep(Exception):
    """A forward pass failed while other ranks may be inside one of its collectives."""


class SharedDenoiser(Denoiser):
    """One whose ranks may have to make every pass together."""

    def __init__(self, transformer: CosmosTransformer3DModel, renderer: "Renderer") -> None:
        dtype = torch.bfloat16 if renderer.args.mixed_precision == "bf16" else torch.float32
        super().__init__(transformer, renderer.accelerator.device, dtype, renderer.trainer)
        self.is_model_parallel = is_model_parallel(renderer.args)

    def forward(self, *args: torch.Tensor, **inputs: torch.Tensor) -> tuple[torch.Tensor]:
        if not self.are_all_well(is_well=True):
            raise OtherRankFailed
        try:
            return super().forward(*args, **inputs)
        except RuntimeError as error:
            if self.is_model_parallel:
                raise RanksOutOfStep(error) from error
            raise

    def are_all_well(self, *, is_well: bool) -> bool:
        """Whether every rank is still at work. One that has dropped out would leave the others waiting for ever."""
        return all(gathered([is_well])) if self.is_model_parallel else is_well


class Renderer:
    """The VAE and the guardrail, which rest in host memory between validations, and the folder for what is made."""

    def __init__(self, args: Namespace, accelerator: Accelerator, trainer: Trainer, info: TrainingInfo) -> None:
        self.args, self.accelerator = args, accelerator
        self.trainer, self.info = trainer, info
        self.folder = args.output_dir / "validation"
        model_dir = on_each_machine(
            locate_model, args.pretrained_model_name_or_path, args.revision, ["vae", "scheduler"]
        )
        self.guardrail = Guardrail(load_safety_checker(model_dir, args.safety_checker), accelerator.device)
        self.pipeline = build_pipeline(model_dir, None, self.guardrail, tiling=True)
        is_hidden = not accelerator.is_main_process or None
        self.pipeline.set_progress_bar_config(desc="validation", leave=False, disable=is_hidden)

    def share_out(
        self,
        step: int,
        transformer: CosmosTransformer3DModel,
        groups: Iterable[Sequence[int]],
        make: Callable[[int, bool], None],
        names: Sequence[str],
    ) -> None:
        """Call `make(job, whether this rank's result counts)`. The jobs of a group take as many forward passes.

        Every rank must call this. A failure stops the run only where there is no training to lose.
        """
        self.pipeline.transformer = SharedDenoiser(transformer, self)
        problems = []
        for alike in groups:
            for job, counts in our_share(alike, self.args, self.accelerator):
                if problem := self._attempt(step, make, job, counts):
                    problems.append(f"the validation video of {names[job]!r} failed: {problem}")
                    reshard(transformer)
        self.pipeline.transformer = None
        self.pipeline.vae.to("cpu")
        release_memory()
        for problem in dict.fromkeys(gathered(problems)):
            if step == 0:
                raise InputError(
                    f"{problem}. Ask for smaller videos, or for none: no prompts, and --validation_episodes 0"
                )
            logger.warning(f"Step {step}: {problem}. Training continues")

    def _attempt(self, step: int, make: Callable[[int, bool], None], job: int, counts: bool) -> str | None:
        """Returns what went wrong, if anything."""
        problem = None
        try:
            self.pipeline.vae.to(self.accelerator.device)
            make(job, counts)
        except OtherRankFailed:
            return "another process failed"
        except RanksOutOfStep as error:
            advice = "resume with smaller ones, or none"
            raise InputError(f"a validation video failed at step {step}, which is saved ({error}): {advice}") from error
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's checker runs here; nothing may cost the run
            problem = f"{type(error).__name__}: {error}"
        self.pipeline.transformer.are_all_well(is_well=not problem)
        return problem

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def forget_after(self, done: int, episode_files: Sequence[str]) -> None:
        """Delete what is from a future that resuming has undone. Files that a user put there stay."""
        for folder in (self.folder / f"step-{step}" for step in self.steps() if step > done or not done):
            for path in folder.glob("*"):
                if OUR_FILES.fullmatch(path.name) or path.name in episode_files:
                    path.unlink()
            with suppress(OSError):
                folder.rmdir()
