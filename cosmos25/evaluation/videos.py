"""Validation videos of prompts: the stock pipeline around the transformer that is being trained."""

import collections
import dataclasses
import itertools
import logging
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import xxhash
from diffusers import CosmosTransformer3DModel
from safetensors.torch import load_file, save

from cosmos25.data.cache.reader import Cache
from cosmos25.data.samples import ClipError
from cosmos25.evaluation.held_out import shape_of
from cosmos25.evaluation.history import Video
from cosmos25.evaluation.ranks import is_model_parallel
from cosmos25.evaluation.renderer import Renderer
from cosmos25.generation.extras import Extras
from cosmos25.generation.pipeline import DEFAULT_NEGATIVE_PROMPT, encode_texts, render
from cosmos25.generation.prompts import Request, make_request, read_entries
from cosmos25.generation.video_folder import write_side_by_side
from cosmos25.model.files import locate_model
from cosmos25.ranks import on_main
from cosmos25.storage.outputs import write_file
from cosmos25.storage.video_writer import write_mp4

logger = logging.getLogger(__name__)


class ValidationVideos:
    def __init__(self, renderer: Renderer, caches: Sequence[Cache]) -> None:
        self.renderer, self.args, self.manifest = renderer, renderer.args, caches[0].manifest
        sampling = {key: getattr(self.args, key) for key in ("num_inference_steps", "guidance_scale")}
        entries = read_entries(self.args.validation_prompt, self.args.validation_file)
        info = renderer.info
        entries = [entry | {"prompt": info.with_trigger_word(entry["prompt"])} for entry in entries]
        requests = (make_request(entry, info.shape | sampling | {"fps": info.fps}, info) for entry in entries)
        self.requests = [
            dataclasses.replace(request, extras=extras_of_a_clip(caches[0], request, number))
            for number, request in enumerate({request.digest: request for request in requests}.values())
        ]
        self.names = [request.digest for request in self.requests]
        self.texts = on_main(self._encode_prompts)

    def _encode_prompts(self) -> dict[str, torch.Tensor]:
        """A resumed run finds them stored, and loads no text encoder."""
        prompts = [request.prompt for request in self.requests]
        self.renderer.guardrail.check_prompts(prompts)
        files = {prompt: self._text_file(prompt) for prompt in [*prompts, *map(negative_prompt, self.requests)]}
        texts = {prompt: load_file(path)["text"] for prompt, path in files.items() if path.exists()}
        if missing := [prompt for prompt in files if prompt not in texts]:
            encoder_dir = locate_model(
                self.args.pretrained_model_name_or_path, self.args.revision, ["tokenizer", "text_encoder"]
            )
            project = self.manifest.text_features != "raw"
            texts.update(encode_texts(encoder_dir, missing, self.renderer.accelerator.device, project=project))
        return texts

    def begin(self, done: int) -> None:
        """On the main rank, once the folder may be written to."""
        for prompt, text in self.texts.items():
            if not self._text_file(prompt).exists():
                write_file(self._text_file(prompt), save({"text": text}))
        if done and len(self.at(0)) < len(self.requests):
            logger.warning("Some validation videos have no partner from step 0: generate.py --side_by_side has one")

    def is_made(self, step: int) -> bool:
        return len(self.at(step)) == len(self.requests)

    def make(self, step: int, transformer: CosmosTransformer3DModel) -> None:
        def make_one(number: int, counts: bool) -> None:
            request = self.requests[number]
            texts = self.texts[request.prompt], self.texts[negative_prompt(request)]
            frames = render(self.renderer.pipeline, request, *texts, self.args.conditional_frame_timestep)
            if counts and frames is None:
                logger.error(f"Step {step}: the safety checker blocked the video of {request.prompt!r}")
            elif counts and frames is not None:
                write_mp4(self._path(step, number), frames, request.fps)

        started = time.perf_counter()
        prompts = [request.prompt for request in self.requests]
        self.renderer.share_out(step, transformer, self._alike_requests(), make_one, prompts)
        if self.renderer.accelerator.is_main_process and (videos := self.at(step)):
            self._put_start_beside(step)
            seconds = time.perf_counter() - started
            logger.info(f"Step {step}: validation videos are in {videos[0].path.parent} ({seconds:.0f} s)")

    def at(self, step: int) -> list[Video]:
        """The videos of a step, each with that of step 0 on its left where there is one."""
        videos = []
        for number, request in enumerate(self.requests):
            if (path := self._path(step, number, "-compared")).exists():
                videos.append(Video(number, request.prompt, path, has_start_beside_it=True))
            elif (path := self._path(step, number)).exists():
                videos.append(Video(number, request.prompt, path))
        return videos

    def _put_start_beside(self, step: int) -> None:
        for number, request in enumerate(self.requests if step else ()):
            start, now = self._path(0, number), self._path(step, number)
            if start.exists() and now.exists():
                try:
                    write_side_by_side(self._path(step, number, "-compared"), start, now, request)
                except (OSError, ClipError) as error:
                    logger.warning(f"Cannot put {start} beside {now}: {error}")

    def _alike_requests(self) -> list[list[int]]:
        """Groups that take the same forward passes, so that ranks in lockstep can share each."""
        groups = collections.defaultdict(list)
        for number, request in enumerate(self.requests):
            passes = request.num_inference_steps, request.guidance_scale > 1
            groups[passes if is_model_parallel(self.args) else None].append(number)
        return list(groups.values())

    def _path(self, step: int, number: int, suffix: str = "") -> Path:
        # Named by content, so that an edited prompt is never shown beside the old one's video.
        return self.renderer.folder / f"step-{step}" / f"{self.names[number]}{suffix}.mp4"

    def _text_file(self, prompt: str) -> Path:
        key = [prompt, self.manifest.text_features, sorted(self.manifest.fingerprints.items())]
        return self.renderer.folder / "prompts" / f"{xxhash.xxh3_64_hexdigest(ascii(key).encode())}.safetensors"


def negative_prompt(request: Request) -> str:
    return DEFAULT_NEGATIVE_PROMPT if request.negative_prompt is None else request.negative_prompt


def extras_of_a_clip(cache: Cache, request: Request, number: int) -> Extras:
    """Each prompt gets those of another clip: a held-out one, and of its shape, where there is one."""
    rows = list(itertools.islice(cache.held_out or cache.rows, 100))
    rows = [row for row in rows if shape_of(row) == (request.num_frames, request.height, request.width)] or rows
    return Extras(cache.read_extra(rows[number % len(rows)]))
