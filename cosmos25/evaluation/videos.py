"""Validation videos of prompts: what generate.py would make of the transformer that is being trained."""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xxhash
from diffusers import CosmosTransformer3DModel
from safetensors.torch import load_file, save

from cosmos25.data.cache.reader import Cache, Row
from cosmos25.errors import InputError
from cosmos25.evaluation.sampling import ValidationSampler
from cosmos25.evaluation.shared_videos import shared_path
from cosmos25.generation.extras import Extras
from cosmos25.generation.guardrail import BlockedError
from cosmos25.generation.prompt_files import Entry
from cosmos25.generation.prompts import Request, make_request, read_entries, trained_settings
from cosmos25.generation.sampler import Sampler
from cosmos25.generation.texts import TEXT_ENCODER_PARTS, encode_texts
from cosmos25.generation.video import prompts_to_encode, sample_clips
from cosmos25.generation.video_files import read_mp4
from cosmos25.generation.video_folder import beside, write_side_by_side
from cosmos25.model.clip_shape import SHAPE_COLUMNS
from cosmos25.model.files import locate_model
from cosmos25.ranks import on_main
from cosmos25.records.history import Video
from cosmos25.storage.outputs import write_file
from cosmos25.storage.video_writer import write_mp4

logger = logging.getLogger(__name__)
CLIPS_SEARCHED = 100  # for captions, and for one of a request's shape to take extras from
DROPPED_CAPTION = "(a dropped caption)"


class ValidationVideos:
    def __init__(self, validation: ValidationSampler, caches: Sequence[Cache], typed_flags: Collection[str]) -> None:
        self._validation = validation
        cache = caches[0]
        self._manifest = cache.manifest
        of_prompts = self._read_requests(typed_flags)
        of_captions, caption_texts = self._caption_requests(cache)
        self._num_prompts = len(of_prompts)
        self._requests = [
            replace(request, extras=_extras_of_a_clip(cache, request, number))
            for number, request in enumerate(of_prompts + of_captions)
        ]
        self._digests = [request.digest for request in self._requests]
        on_main(validation.guardrail.check_prompts, [request.prompt for request in self._requests])
        self._encoded = on_main(self._encode_prompts, of_prompts)
        self._texts = caption_texts | self._encoded

    def begin(self, done: int) -> None:
        """On the main rank, once the folder may be written to."""
        for prompt, text in self._encoded.items():
            if not self._text_file(prompt).exists():
                write_file(self._text_file(prompt), save({"text": text}))
        if done and not self.is_made(0):
            logger.warning("Some validation videos have no partner from step 0: generate.py --side_by_side has one")

    def is_made(self, step: int) -> bool:
        return len(self.at(step)) == len(self._requests)

    def make(self, step: int, transformer: CosmosTransformer3DModel) -> None:
        def make_one(sampler: Sampler, number: int, is_counted: bool) -> None:
            request = self._requests[number]
            # The guardrail comes after the last pass, since a rank that it stopped would leave the others waiting.
            frames = np.concatenate([clip[part] for clip, part in sample_clips(sampler, request, self._texts)])
            if is_counted:
                self._save(step, number, frames)

        started = time.perf_counter()
        prompts = [request.prompt for request in self._requests]
        self._validation.share_out(step, transformer, self._groups(), make_one, prompts)
        if self._validation.accelerator.is_main_process and self.at(step):
            if step:
                self._put_start_beside(step)
            self._share(step)
            seconds = time.perf_counter() - started
            logger.info(f"Step {step}: validation videos are in {self._path(step, 0).parent} ({seconds:.0f} s)")

    def at(self, step: int) -> list[Video]:
        """The videos of a step, each with that of step 0 on its left where there is one."""
        videos = []
        for number, request in enumerate(self._requests):
            path = self._path(step, number)
            compared = beside(path, "compared")
            if compared.exists():
                videos.append(Video(number, request.prompt, compared, has_start_beside_it=True))
            elif path.exists():
                videos.append(Video(number, request.prompt, path))
        return videos

    def shared_at(self, step: int) -> list[Video]:
        videos = []
        for video in self.at(step):
            label = video.prompt if int(video.number) < self._num_prompts else "A caption of the dataset"
            videos.append(video._replace(prompt=label, path=shared_path(video.path)))
        return [video for video in videos if video.path.exists()]

    def _share(self, step: int) -> None:
        """Without the frames that each was given."""
        for video in self.at(step):
            request = self._requests[int(video.number)]
            predicted = itertools.islice(read_mp4(video.path), len(request.first_frames), None)
            write_mp4(shared_path(video.path), predicted, request.fps)

    def _read_requests(self, typed_flags: Collection[str]) -> list[Request]:
        """A typed flag wins over the file."""
        args = self._validation.args
        typed = Entry()
        if "--num_inference_steps" in typed_flags:
            typed["num_inference_steps"] = args.num_inference_steps
        if "--guidance_scale" in typed_flags:
            typed["guidance_scale"] = args.guidance_scale
        requests = {}
        for entry in read_entries(args.validation_prompt, args.validation_file):
            entry["prompt"] = self._validation.info.with_trigger_word(entry["prompt"])
            request = self._request(entry | typed)
            requests[request.digest] = request
        return list(requests.values())

    def _caption_requests(self, cache: Cache) -> tuple[list[Request], dict[str, torch.Tensor]]:
        """With their features from the cache. Guidance is away from a dropped caption, so no text encoder is needed."""
        rows = itertools.chain(*(itertools.islice(each or (), CLIPS_SEARCHED) for each in (cache.held_out, cache.rows)))
        by_caption: dict[str, Row] = {}
        for row in sorted(rows, key=lambda row: row["num_frames"] == 1):
            by_caption.setdefault(row["captions"][0], row)
        requests = []
        texts = {}
        for caption, row in itertools.islice(by_caption.items(), self._validation.args.num_validation_videos):
            texts[caption] = cache.read(row["text_files"][0])["text"][None]
            texts[DROPPED_CAPTION] = cache.null_text.to(texts[caption]).expand_as(texts[caption])
            shape = Entry(num_frames=row["num_frames"], height=row["height"], width=row["width"])
            requests.append(self._request(Entry(prompt=caption, negative_prompt=DROPPED_CAPTION) | shape))
        return requests, texts

    def _request(self, entry: Entry) -> Request:
        args = self._validation.args
        info = self._validation.info
        defaults = trained_settings(info)
        defaults |= Entry(num_inference_steps=args.num_inference_steps, guidance_scale=args.guidance_scale)
        return make_request(entry, defaults, info, args.sampler)

    def _encode_prompts(self, requests: Sequence[Request]) -> dict[str, torch.Tensor]:
        """A resumed run finds them stored, and loads no text encoder."""
        args = self._validation.args
        files = {prompt: self._text_file(prompt) for prompt in prompts_to_encode(requests)}
        texts = {prompt: load_file(path)["text"] for prompt, path in files.items() if path.exists()}
        if missing := [prompt for prompt in files if prompt not in texts]:
            encoder_dir = locate_model(args.pretrained_model_name_or_path, args.revision, TEXT_ENCODER_PARTS)
            device = self._validation.accelerator.device
            texts |= encode_texts(encoder_dir, missing, device, project=not self._manifest.has_raw_text)
        return texts

    def _save(self, step: int, number: int, frames: np.ndarray) -> None:
        request = self._requests[number]
        try:
            shown = self._validation.guardrail.check_video(frames)
        except BlockedError:
            logger.error(f"Step {step}: the safety checker blocked the video of {request.prompt!r}")
            return
        write_mp4(self._path(step, number), shown, request.fps)

    def _put_start_beside(self, step: int) -> None:
        for number, request in enumerate(self._requests):
            start = self._path(0, number)
            now = self._path(step, number)
            if start.exists() and now.exists():
                try:
                    write_side_by_side(beside(now, "compared"), start, now, request.fps)
                except InputError as error:
                    logger.warning(f"Step {step}: {error}")

    def _groups(self) -> list[list[int]]:
        """Of requests that take as many forward passes, where ranks must make each pass together."""
        if not self._validation.is_model_parallel:
            return [list(range(len(self._requests)))]
        groups = defaultdict(list)
        for number, request in enumerate(self._requests):
            groups[request.options.num_inference_steps, request.options.is_guided, request.num_chunks].append(number)
        return list(groups.values())

    def _path(self, step: int, number: int) -> Path:
        # Named by content, so that an edited prompt is never shown beside the old one's video.
        return self._validation.folder / f"step-{step}" / f"{self._digests[number]}.mp4"

    def _text_file(self, prompt: str) -> Path:
        key = [prompt, self._manifest.text_features, sorted(self._manifest.fingerprints.items())]
        name = xxhash.xxh3_64_hexdigest(ascii(key).encode())
        return self._validation.folder / "prompts" / f"{name}.safetensors"


def _extras_of_a_clip(cache: Cache, request: Request, number: int) -> Extras:
    """Each prompt gets those of another clip: a held-out one, and of its shape, where there is one."""
    rows = list(itertools.islice(cache.held_out or cache.rows, CLIPS_SEARCHED))
    of_its_shape = [row for row in rows if all(row[side] == request.settings[side] for side in SHAPE_COLUMNS)]
    rows = of_its_shape or rows
    return Extras(cache.read_extra(rows[number % len(rows)]))
