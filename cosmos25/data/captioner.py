"""A video-language model that describes clips."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import SafetensorError

from cosmos25.errors import InputError
from cosmos25.model import encoders
from cosmos25.model.files import locate_model
from cosmos25.storage.hub import failing_with

PIPELINE = "pipeline"
DEFAULT_PROMPT = (
    "Describe this video in one plain paragraph: the scene and what is in it, how things move, and how the camera"
    " moves. Use no lists or headings, and say only what can be seen."
)
FRAMES_A_SECOND, MOST_FRAMES = 2, 16
MAX_NEW_TOKENS = 320  # About 240 words, which leaves room in the text encoder's 512 tokens.
REPETITION_PENALTY = 1.1  # Small models that choose greedily otherwise go round in circles.
QWEN_VIDEO_TOKEN, QWEN_END_TOKEN = "<|video_pad|>", "<|im_end|>"
QWEN_TEMPLATE = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
    "<|vision_start|><|video_pad|><|vision_end|>{{ messages[0].content[-1].text }}<|im_end|>\n"
    "<|im_start|>assistant{{ '\\n' }}"
)


class Captioner:
    def __init__(self, name: str, pipeline_name: str, revision: str | None, device: torch.device) -> None:
        self.name, self.device = name, device
        pipeline = pipeline_around(name)
        if name in (PIPELINE, pipeline_name):
            pipeline = locate_model(pipeline_name, revision, ["tokenizer", "text_encoder"])
        with _loading(name), encoders.loading_in_every_process():
            self.processor = None if pipeline else load_processor(name)
            model, report = transformers.AutoModelForImageTextToText.from_pretrained(
                pipeline / "text_encoder" if pipeline else name, dtype="auto", output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"--caption_model {name} cannot see or write: {len(missing)} tensors of its vision tower or its head"
                f" are not in its files ({missing[0]}). Pass a whole model, such as nvidia/Cosmos-Reason1-7B"
            )
        self.settings: dict[str, object] = {"do_sample": False, "repetition_penalty": REPETITION_PENALTY}
        if pipeline:
            self.processor = _qwen_processor(name, pipeline, model.config.vision_config)
            self.settings["eos_token_id"] = self.processor.tokenizer.convert_tokens_to_ids(QWEN_END_TOKEN)
        with _naming_memory():
            self.model = model.to(device)

    @torch.no_grad()
    def describe(self, clip: np.ndarray, fps: float, prompt: str) -> str:
        processor: Any = self.processor
        count = min(MOST_FRAMES, max(2, round(FRAMES_A_SECOND * len(clip) / fps)))
        picked = np.linspace(0, len(clip) - 1, count).round().astype(int).tolist()
        about = {"total_num_frames": len(clip), "fps": fps, "duration": len(clip) / fps, "frames_indices": picked}
        chat = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": prompt}]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        start = processor.tokenizer.bos_token
        inputs = processor(
            text=[text],
            videos=[clip[picked]],
            video_metadata=[about],
            do_sample_frames=False,
            add_special_tokens=not (start and text.startswith(start)),
            return_tensors="pt",
        ).to(self.device, self.model.dtype)
        with _naming_memory():
            tokens = self.model.generate(**inputs, **self.settings, max_new_tokens=MAX_NEW_TOKENS)[0]
        answer = tokens if self.model.config.is_encoder_decoder else tokens[inputs["input_ids"].shape[1] :]
        return one_paragraph(processor.decode(answer, skip_special_tokens=True), was_cut=len(answer) >= MAX_NEW_TOKENS)


def one_paragraph(answer: str, *, was_cut: bool) -> str:
    """Without a reasoning model's thoughts, and without a last sentence that was cut off."""
    text = " ".join(re.sub(r"(?s)^.*</think>|</?answer>", "", answer).split())
    return text[: text.rfind(". ") + 1] if was_cut and ". " in text else text


def pipeline_around(name: str) -> Path | None:
    """The folder of a pipeline, if the name is that or its text encoder's."""
    path = Path(name)
    if path.name == "text_encoder" and (path.parent / "tokenizer").is_dir():
        return path.parent
    return path if (path / "text_encoder").is_dir() else None


def load_processor(name: str) -> "transformers.ProcessorMixin":
    with _loading(name):
        processor = transformers.AutoProcessor.from_pretrained(name)
    if getattr(processor, "video_processor", None) is None:
        raise InputError(f"--caption_model {name} does not take videos: pass a video-language model, or {PIPELINE}")
    return processor


def _qwen_processor(
    name: str, pipeline: Path, vision: "transformers.PreTrainedConfig"
) -> "transformers.ProcessorMixin":
    """Cosmos-Reason1 is a Qwen2.5-VL, but the pipeline uses only its text side and comes without a processor."""
    tokenizer = encoders.load_tokenizer(pipeline)
    if QWEN_VIDEO_TOKEN not in tokenizer.get_vocab():
        raise InputError(
            f"--caption_model {name} cannot see: its tokenizer has no token for video. Pass a video-language model"
        )
    patches = {
        "patch_size": vision.patch_size,
        "temporal_patch_size": vision.temporal_patch_size,
        "merge_size": vision.spatial_merge_size,
    }
    return transformers.Qwen2_5_VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**patches),
        tokenizer=tokenizer,
        video_processor=transformers.Qwen2VLVideoProcessor(**patches),
        chat_template=QWEN_TEMPLATE,
    )


@contextmanager
def _loading(name: str) -> Iterator[None]:
    with failing_with(f"cannot load --caption_model {name}: check the spelling; for a gated one run `hf auth login`."):
        try:
            yield
        except (ValueError, ImportError, SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"transformers cannot load --caption_model {name} as a video-language model: {cause}"
            ) from error


@contextmanager
def _naming_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError("the captioner ran out of memory: free the GPU, or pass a smaller --caption_model") from None
