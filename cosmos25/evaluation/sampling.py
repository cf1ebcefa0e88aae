"""Sample from the transformer that is being trained, sharing the work among ranks, at no risk to the run."""

import logging
import re
from argparse import Namespace
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from accelerate import Accelerator
from diffusers import CosmosTransformer3DModel
from torch import Tensor

from cosmos25.convert.training_info import TrainingInfo
from cosmos25.errors import InputError
from cosmos25.evaluation.ranks import is_model_parallel, our_share, reshard
from cosmos25.evaluation.shared_videos import SHARED
from cosmos25.generation.autoencoder import Autoencoder
from cosmos25.generation.denoiser import Conditioning, Denoiser
from cosmos25.generation.edited_trainer import Trainer
from cosmos25.generation.guardrail import Guardrail, load_safety_checker
from cosmos25.generation.loading import HOST, PRECISIONS
from cosmos25.generation.offloading import on_device
from cosmos25.generation.sampler import Sampler
from cosmos25.generation.schedulers import Schedulers
from cosmos25.model.encoders import load_vae, release_memory
from cosmos25.model.files import locate_model
from cosmos25.ranks import gathered, on_each_machine
from cosmos25.storage.outputs import discard_folder

logger = logging.getLogger(__name__)
OUR_FILES = re.compile(r"[0-9a-f]{8}(-compared)?\.mp4|episode-\d+\.mp4|(rollouts|can_rank)\.json")
# Called with the sampler, the number of a job, and whether this rank's result counts.
SamplingJob = Callable[[Sampler, int, bool], None]


class OtherRankFailed(Exception):
    pass


class RanksOutOfStep(Exception):
    """A forward pass failed while other ranks may be inside one of its collectives."""


@dataclass
class ModelParallelDenoiser(Denoiser):
    """Its ranks make every pass together, so one that has dropped out would leave the others waiting for ever."""

    def __call__(self, noisy: Tensor, timestep: Tensor, conditioning: Conditioning) -> Tensor:
        if not all_ranks_are_well(is_well=True):
            raise OtherRankFailed
        try:
            return super().__call__(noisy, timestep, conditioning)
        except RuntimeError as error:
            raise RanksOutOfStep(error) from error


def all_ranks_are_well(*, is_well: bool) -> bool:
    return all(gathered([is_well]))


class ValidationSampler:
    """The VAE and the guardrail, which are in host memory between validations, and the folder for what is made."""

    def __init__(
        self, args: Namespace, accelerator: Accelerator, trainer: Trainer, info: TrainingInfo, is_asked_for: bool
    ) -> None:
        self.is_asked_for = is_asked_for
        self.args = args
        self.accelerator = accelerator
        self.trainer = trainer
        self.info = info
        self.is_model_parallel = is_model_parallel(args)
        self.folder = args.output_dir / "validation"
        parts = ["vae", "scheduler"]
        model_dir = on_each_machine(locate_model, args.pretrained_model_name_or_path, args.revision, parts)
        self.guardrail = Guardrail(load_safety_checker(model_dir, args.safety_checker), accelerator.device)
        self.autoencoder = Autoencoder(load_vae(model_dir, HOST, tiling=True), accelerator.device)
        self._schedulers = Schedulers(model_dir, info)

    def share_out(
        self,
        step: int,
        transformer: CosmosTransformer3DModel,
        groups: Iterable[Sequence[int]],
        run_job: SamplingJob,
        names: Sequence[str],
    ) -> None:
        """Run this rank's share of the jobs. Those of one group take as many forward passes.

        Every rank must call this. A failure stops the run only at step 0, and only if the user asked for videos.
        """
        sampler = self._sampler_of(transformer)
        problems = []
        for group in groups:
            for job, is_counted in our_share(group, self.args, self.accelerator):
                if problem := self._attempt(step, sampler, run_job, job, is_counted):
                    problems.append(f"the validation video of {names[job]!r} failed: {problem}")
                    reshard(transformer)
        release_memory()
        for problem in dict.fromkeys(gathered(problems)):
            if step == 0 and self.is_asked_for:
                raise InputError(
                    f"{problem}. Ask for smaller videos, or for none: no prompts, and --validation_episodes 0"
                )
            logger.warning(f"Step {step}: {problem}. Training continues")

    def steps(self) -> list[int]:
        """Those that have a folder."""
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def forget_after(self, done: int, episode_files: Collection[str]) -> None:
        """Delete what is from a future that resuming has undone. Files that a user put there stay."""
        undone = [step for step in self.steps() if step > done or done == 0]
        for step in undone:
            folder = self.folder / f"step-{step}"
            discard_folder(folder / SHARED)
            for path in folder.glob("*"):
                if OUR_FILES.fullmatch(path.name) or path.name in episode_files:
                    path.unlink()
            with suppress(OSError):
                folder.rmdir()

    def _sampler_of(self, transformer: CosmosTransformer3DModel) -> Sampler:
        denoiser_class = ModelParallelDenoiser if self.is_model_parallel else Denoiser
        dtype = PRECISIONS[self.args.mixed_precision]
        return Sampler(
            denoiser_class(transformer, self.accelerator.device, dtype, self.trainer),
            self.autoencoder,
            self._schedulers,
            self.args.conditional_frame_timestep,
            progress_label="validation" if self.accelerator.is_main_process else None,
        )

    def _attempt(self, step: int, sampler: Sampler, run_job: SamplingJob, job: int, is_counted: bool) -> str | None:
        """Returns what went wrong, if anything."""
        problem = None
        try:
            with on_device(self.autoencoder.vae, self.accelerator.device):
                run_job(sampler, job, is_counted)
        except OtherRankFailed:
            return "another process failed"
        except RanksOutOfStep as error:
            advice = "resume with smaller ones, or none"
            raise InputError(f"a validation video failed at step {step}, which is saved ({error}): {advice}") from error
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's checker runs here; nothing may cost the run
            problem = f"{type(error).__name__}: {error}"
        if self.is_model_parallel:
            all_ranks_are_well(is_well=not problem)
        return problem
