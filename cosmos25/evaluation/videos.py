"""Validation videos: the stock pipeline around the transformer that is being trained."""

import argparse
import collections
import logging
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from accelerate import Accelerator
from accelerate.utils import gather_object
from safetensors.torch import load_file, save_file

from cosmos25.data.samples import ClipError
from cosmos25.errors import fail
from cosmos25.evaluation.held_out import Cache, shape_of
from cosmos25.evaluation.ranks import in_lockstep, our_share, reshard
from cosmos25.generation.guardrail import Guardrail, load_safety_checker
from cosmos25.generation.pipeline import DEFAULT_NEGATIVE_PROMPT, build_pipeline, encode_texts, render
from cosmos25.generation.prompts import make_request, read_entries
from cosmos25.generation.side_by_side import write_side_by_side
from cosmos25.model.encoders import release_memory
from cosmos25.model.files import locate_model
from cosmos25.storage.video_writer import write_mp4

logger = logging.getLogger(__name__)


class Video(NamedTuple):
    number: int
    prompt: str
    path: Path
    has_start_beside_it: bool


class OtherRankFailed(Exception):
    pass


class RanksOutOfStep(Exception):
    """A forward pass failed while other ranks may be inside one of its collectives."""


class Denoiser(torch.nn.Module):
    """The transformer as the pipeline sees it. Autocast stays in here: it would round the sampler and the VAE too."""

    def __init__(self, transformer: Any, args: argparse.Namespace, accelerator: Accelerator) -> None:
        super().__init__()
        self.predict, self.config, self.accelerator = transformer.__call__, transformer.config, accelerator
        self.device = accelerator.device
        self.dtype = torch.bfloat16 if args.mixed_precision == "bf16" else torch.float32
        self.in_lockstep = in_lockstep(args)

    def forward(self, **inputs: Any) -> Any:
        if not self.roll_call(is_well=True):
            raise OtherRankFailed
        try:
            with self.accelerator.autocast():
                return self.predict(**inputs)
        except RuntimeError as error:
            if self.in_lockstep:
                raise RanksOutOfStep(error) from error
            raise

    def roll_call(self, *, is_well: bool) -> bool:
        """Whether every rank is still at work. One that has dropped out would leave the others waiting for ever."""
        if not self.in_lockstep:
            return is_well
        return not self.accelerator.reduce(torch.tensor(float(not is_well), device=self.device), "sum").item()


class ValidationVideos:
    def __init__(self, args: argparse.Namespace, accelerator: Accelerator, caches: Sequence[Cache], done: int) -> None:
        self.args, self.accelerator, self.folder = args, accelerator, args.output_dir / "validation"
        defaults = _usual_shape(caches[0]) | {key: vars(args)[key] for key in ("num_inference_steps", "guidance_scale")}
        entries = read_entries(args.validation_prompt, args.validation_file)
        self.requests = list({each.digest: each for each in (make_request(e, defaults) for e in entries)}.values())
        self.names = [request.digest for request in self.requests]
        prompts = [request.prompt for request in self.requests]
        model = args.pretrained_model_name_or_path, args.revision
        model_dir = locate_model(*model, ["vae", "scheduler"])
        guardrail = Guardrail(load_safety_checker(model_dir, args.safety_checker), accelerator.device)
        files = {prompt: self._text_file(prompt, caches[0]) for prompt in [*prompts, DEFAULT_NEGATIVE_PROMPT]}
        if accelerator.is_main_process:
            guardrail.check_prompts(prompts)
            for step in self.steps():
                if step > done or not done:  # from a future that resuming has undone
                    shutil.rmtree(self.folder / f"step-{step}")
            if missing := [prompt for prompt, path in files.items() if not path.exists()]:
                encoder_dir = locate_model(*model, ["tokenizer", "text_encoder"])
                project = caches[0].manifest["text_features"] != "raw"
                (self.folder / "prompts").mkdir(parents=True, exist_ok=True)
                for prompt, text in encode_texts(encoder_dir, missing, accelerator.device, project=project):
                    save_file({"text": text}, draft := files[prompt].with_suffix(".part"))
                    draft.replace(files[prompt])
            if done and not all(self._path(0, number).exists() for number in range(len(prompts))):
                logger.warning("Some validation videos have no partner from step 0: generate.py --side_by_side has one")
        accelerator.wait_for_everyone()
        self.texts = {prompt: load_file(path)["text"] for prompt, path in files.items()}
        self.pipeline = build_pipeline(model_dir, None, guardrail, tiling=True)
        self.pipeline.set_progress_bar_config(
            desc="validation", leave=False, disable=not accelerator.is_main_process or None
        )

    def make(self, step: int, transformer: Any) -> None:
        """Every rank must call this. A failure stops the run only where there is no training to lose."""
        started = time.perf_counter()
        self.pipeline.transformer = Denoiser(transformer, self.args, self.accelerator)
        problems = []
        for alike in self._alike_requests():
            for number, counts in our_share(alike, self.args, self.accelerator):
                if problem := self._make_one(step, number, counts):
                    problems.append(f"the validation video of {self.requests[number].prompt!r} failed: {problem}")
                    reshard(transformer)
        self.pipeline.transformer = None
        self.pipeline.vae.to("cpu")
        release_memory()
        for problem in dict.fromkeys(gather_object(problems)):
            if step == 0:
                fail(f"{problem}. Ask for smaller videos in --validation_file, or train without validation prompts")
            logger.warning(f"Step {step}: {problem}. Training goes on")
        if self.accelerator.is_main_process:
            self._put_start_beside(step)
            if videos := self.at(step):
                seconds = time.perf_counter() - started
                logger.info(f"Step {step}: validation videos are in {videos[0].path.parent} ({seconds:.0f} s)")

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def at(self, step: int) -> list[Video]:
        """The videos of a step, each with that of step 0 on its left where there is one."""
        videos = []
        for number, request in enumerate(self.requests):
            if (path := self._path(step, number, "-compared")).exists():
                videos.append(Video(number, request.prompt, path, True))
            elif (path := self._path(step, number)).exists():
                videos.append(Video(number, request.prompt, path, False))
        return videos

    def _make_one(self, step: int, number: int, counts: bool) -> str | None:
        """Returns what went wrong, if anything."""
        request, frames, problem = self.requests[number], None, None
        texts = self.texts[request.prompt], self.texts[DEFAULT_NEGATIVE_PROMPT]
        try:
            self.pipeline.vae.to(self.accelerator.device)
            frames = render(self.pipeline, request, *texts, self.args.conditional_frame_timestep)
            if counts and frames is None:
                logger.error(f"Step {step}: the safety checker blocked the video of {request.prompt!r}")
            elif counts and frames is not None:
                write_mp4(self._path(step, number), frames)
        except OtherRankFailed:
            return "another process failed"
        except RanksOutOfStep as error:
            fail(
                f"a validation video failed at step {step}, which is saved ({error}): resume with smaller ones, or none"
            )
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's checker runs here; nothing may cost the run
            problem = f"{type(error).__name__}: {error}"
        self.pipeline.transformer.roll_call(is_well=not problem)
        return problem

    def _put_start_beside(self, step: int) -> None:
        for video in self.at(step) if step else ():
            if (start := self._path(0, video.number)).exists():
                compared = self._path(step, video.number, "-compared")
                try:
                    write_side_by_side(compared, start, video.path, self.requests[video.number])
                except (OSError, ClipError) as error:
                    logger.warning(f"Cannot put {start} beside {video.path}: {error}")
                    compared.unlink(missing_ok=True)

    def _alike_requests(self) -> list[list[int]]:
        """Groups that take the same forward passes, so that ranks in lockstep can share each."""
        groups = collections.defaultdict(list)
        for number, request in enumerate(self.requests):
            passes = request.num_inference_steps, request.guidance_scale > 1
            groups[passes if in_lockstep(self.args) else None].append(number)
        return list(groups.values())

    def _path(self, step: int, number: int, suffix: str = "") -> Path:
        # Named by content, so that an edited prompt is never shown beside the old one's video.
        return self.folder / f"step-{step}" / f"{self.names[number]}{suffix}.mp4"

    def _text_file(self, prompt: str, cache: Cache) -> Path:
        key = [prompt, cache.manifest["text_features"], sorted(cache.manifest["fingerprints"].items())]
        return self.folder / "prompts" / f"{xxhash.xxh3_64_hexdigest(ascii(key).encode())}.safetensors"


def _usual_shape(cache: Cache) -> dict[str, int]:
    spread = range(0, len(cache.rows), len(cache.rows) // 200 + 1)
    ((shape, _),) = collections.Counter(shape_of(cache.rows[index]) for index in spread).most_common(1)
    return dict(zip(("num_frames", "height", "width"), shape, strict=True))
