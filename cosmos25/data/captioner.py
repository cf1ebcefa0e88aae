"""A video-language model that describes clips."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors import SafetensorError

from cosmos25.data.frames.video import evenly_spaced
from cosmos25.errors import InputError
from cosmos25.model import encoders
from cosmos25.storage.hub import failing_with

FRAMES_PER_SECOND = 2
MAX_FRAMES = 16
MAX_NEW_TOKENS = 320  # About 240 words, which leaves room in the text encoder's 512 tokens.
REPETITION_PENALTY = 1.1  # Small models that choose greedily otherwise go round in circles.
QWEN_VIDEO_TOKEN = "<|video_pad|>"
QWEN_END_TOKEN = "<|im_end|>"
QWEN_TEMPLATE = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
    "<|vision_start|><|video_pad|><|vision_end|>{{ messages[0].content[-1].text }}<|im_end|>\n"
    "<|im_start|>assistant{{ '\\n' }}"
)


class Captioner:
    def __init__(self, name: str, pipeline: Path | None, device: torch.device) -> None:
        """With the folder of a `pipeline`, the model is its text encoder."""
        self.device = device
        self.settings: dict[str, object] = {"do_sample": False, "repetition_penalty": REPETITION_PENALTY}
        if pipeline:
            model = _load_model(name, pipeline / "text_encoder")
            self.processor = _qwen_processor(name, pipeline, model.config.vision_config)
            self.settings["eos_token_id"] = self.processor.tokenizer.convert_tokens_to_ids(QWEN_END_TOKEN)
        else:
            self.processor = load_processor(name)
            model = _load_model(name, name)
        with _catch_out_of_memory():
            self.model = model.to(device)

    @torch.no_grad()
    def describe(self, clip: np.ndarray, fps: float, prompt: str) -> str:
        seconds = len(clip) / fps
        count = np.clip(round(FRAMES_PER_SECOND * seconds), 2, MAX_FRAMES)
        indices = evenly_spaced(len(clip), count)
        metadata = {"total_num_frames": len(clip), "fps": fps, "duration": seconds, "frames_indices": indices}
        content = [{"type": "video"}, {"type": "text", "text": prompt}]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        bos_token = self.processor.tokenizer.bos_token
        has_bos_token = bos_token and text.startswith(bos_token)
        inputs = self.processor(
            text=[text],
            videos=[clip[indices]],
            video_metadata=[metadata],
            do_sample_frames=False,
            add_special_tokens=not has_bos_token,
            return_tensors="pt",
        ).to(self.device, self.model.dtype)
        with _catch_out_of_memory():
            tokens = self.model.generate(**inputs, **self.settings, max_new_tokens=MAX_NEW_TOKENS)[0]
        if not self.model.config.is_encoder_decoder:
            tokens = tokens[inputs["input_ids"].shape[1] :]
        answer = self.processor.decode(tokens, skip_special_tokens=True)
        return one_paragraph(answer, was_cut=len(tokens) >= MAX_NEW_TOKENS)


def one_paragraph(answer: str, *, was_cut: bool) -> str:
    """Without a reasoning model's thoughts, and without a last sentence that was cut off."""
    words = re.sub(r"(?s)^.*</think>|</?answer>", "", answer).split()
    text = " ".join(words)
    if was_cut and ". " in text:
        return text[: text.rfind(". ") + 1]
    return text


def load_processor(name: str) -> "transformers.ProcessorMixin":
    with _catch_load_errors(name):
        processor = transformers.AutoProcessor.from_pretrained(name)
    if getattr(processor, "video_processor", None) is None:
        raise InputError(f"--caption_model {name} does not take videos: pass a video-language model, or pipeline")
    return processor


def _load_model(name: str, location: str | Path) -> "transformers.PreTrainedModel":
    with _catch_load_errors(name), encoders.loading_in_every_process():
        model, report = transformers.AutoModelForImageTextToText.from_pretrained(
            location, dtype="auto", output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"--caption_model {name} is incomplete: {len(missing)} tensors of its vision tower or its head"
            f" are not in its files ({missing[0]}). Pass a whole model, such as nvidia/Cosmos-Reason1-7B"
        )
    return model


def _qwen_processor(
    name: str, pipeline: Path, vision: "transformers.PreTrainedConfig"
) -> "transformers.ProcessorMixin":
    """Cosmos-Reason1 is a Qwen2.5-VL, but the pipeline uses only its text side and comes without a processor."""
    tokenizer = encoders.load_tokenizer(pipeline)
    if QWEN_VIDEO_TOKEN not in tokenizer.get_vocab():
        raise InputError(f"--caption_model {name} has no token for video: pass a video-language model")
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
def _catch_load_errors(name: str) -> Iterator[None]:
    with failing_with(f"cannot load --caption_model {name}: check the spelling; for a gated one run `hf auth login`."):
        try:
            yield
        except (ValueError, ImportError, SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"transformers cannot load --caption_model {name} as a video-language model: {cause}"
            ) from error


@contextmanager
def _catch_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError("the captioner ran out of memory: free the GPU, or pass a smaller --caption_model") from None
