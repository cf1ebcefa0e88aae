"""The model card: the verdicts first, then how to use the weights, and how the run went."""

import html
import json
import re
import string
from hashlib import sha256

import huggingface_hub as hub

from cosmos25.convert.training_info import LORA_FILE
from cosmos25.evaluation.verdicts import Verdict
from cosmos25.model.files import EXTRA_FILE
from cosmos25.publishing.card_code import env_code, example_code
from cosmos25.publishing.saved_step import SavedStep
from cosmos25.records.history import History, Video
from cosmos25.records.public import public_settings

CARD_FILE, NOTICE_FILE = "README.md", "Notice"
CARD = """---
{header}
library_name: diffusers
pipeline_tag: text-to-video
license: other
license_name: nvidia-open-model-license
license_link: https://www.nvidia.com/en-us/agreements/enterprise-software/nvidia-open-model-license
---

# A Cosmos-Predict2.5 fine-tune

Built on NVIDIA Cosmos. NVIDIA's licence requires its guardrail, or one like it, when you generate.

{sections}

## Settings

Weights and data go by their hashes.

```json
{settings}
```
"""
ENVIRONMENT = """## As a Gymnasium environment

`make_env()` below gives a vector of environments that start from your dataset's episodes and take one action a step.
Saved as `env.py` in a folder or a Space, it is what LeRobot's EnvHub needs, with `--env.use_native_batch=true`."""
EMA_NOTE = (
    "That loads the moving average of the weights, which the losses and videos here are of. The step's own weights are"
    ' at `subfolder="transformer"`.'
)
MARKDOWN_ESCAPES = {ord(mark): f"&#{ord(mark)};" for mark in "[]*`\\\n"}  # A camera's name is the user's text.


def model_card(saved: SavedStep, weights: str) -> str:
    """`weights` is where the card's code finds them: a Hub id, or a folder."""
    videos = saved.videos()
    sections = [
        verdicts_section(saved.verdicts()),
        *usage_sections(saved, weights),
        held_out_section(saved.history, saved.step),
        *video_sections(list(videos.values()), saved.start_name),
    ]
    base_model = saved.info.base_model
    header = hub.ModelCardData(
        base_model=None if base_model == "miniature" else base_model,
        tags=["cosmos", "lora"] if (saved.folder / LORA_FILE).exists() else ["cosmos"],
        widget=[{"text": video.prompt, "output": {"url": name}} for name, video in videos.items()] or None,
    )
    settings = public_settings(saved.settings) | {"steps": saved.step}
    text = CARD.format(
        header=header, sections="\n\n".join(filter(None, sections)), settings=json.dumps(settings, indent=2)
    )
    return text + checksum_line(text.encode())


def checksum_line(text: bytes) -> str:
    return f"\n<!-- checksum {sha256(text).hexdigest()[:16]}: a push replaces this card only while it fits -->\n"


def is_as_written(card: bytes) -> bool:
    """Whether nobody has edited it."""
    text = card[: -len(checksum_line(b""))]
    return card == text + checksum_line(text).encode()


def verdicts_section(verdicts: list[Verdict]) -> str:
    return "\n\n".join(html.escape(each.sentence, quote=False).translate(MARKDOWN_ESCAPES) for each in verdicts)


def usage_sections(saved: SavedStep, weights: str) -> list[str]:
    info = saved.info.public()
    is_lora = (saved.folder / LORA_FILE).exists()
    has_ema = (saved.folder / "ema" / "transformer").is_dir()
    sections = []
    if is_lora or (saved.folder / "transformer").is_dir():
        subfolder = "ema/transformer" if has_ema else "transformer"
        sections.append(f"```python\n{example_code(info, weights, None if is_lora else subfolder).strip()}\n```")
    if info.actions:
        sections += [ENVIRONMENT, f"```python\n{env_code(info, weights)}```"]
    if info.trainer_flags:
        sections.append("These weights need the edited trainer that made them, which is not part of this repository.")
    elif not info.actions and (saved.folder / EXTRA_FILE).exists():
        sections.append(f"The stock pipeline does not load `{EXTRA_FILE}`, which holds weights that an edit added.")
    if info.trigger_word:
        sections.append(f"Begin each prompt with the trigger word: {as_text(info.trigger_word)}")
    sections.append(info.describe_inputs())
    if has_ema:
        sections.append(EMA_NOTE)
    return sections


def held_out_section(history: History, step: int) -> str:
    lines, rows = history.table(step)
    if not lines:
        return ""
    cells = [["", *(f"step {line['step']}" for line in lines)], ["---"] * (len(lines) + 1)]
    cells += [[as_text(label), *(f"{value:.4f}" for value in values)] for label, values in rows]
    table = "\n".join(f"| {' | '.join(row)} |" for row in cells)
    method = f"Measured on {lines[-1]['eval_clips']} clips, with fixed noise at fixed noise levels."
    return f"## {history.loss_name.capitalize()}\n\n{method} The weights here are those of step {step}.\n\n{table}"


def video_sections(videos: list[Video], start_name: str) -> list[str]:
    if not videos:
        return []
    sections = ["## Videos"]
    if any(video.has_start_beside_it for video in videos):
        sections.append(f"In each pair of a prompt the {start_name} is on the left, with the same seed.")
    return [*sections, "<Gallery />"]


def as_text(label: str) -> str:
    """A user's text, with nothing left that Markdown or HTML would act on."""
    marks = re.escape(string.punctuation.replace(".", "").replace("=", "").replace("-", ""))
    return re.sub(f"[{marks}]", lambda mark: f"&#{ord(mark[0])};", " ".join(label.split()))
