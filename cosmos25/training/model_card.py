"""The model card: the verdicts first, then how to use the weights, and how the run went."""

import html
import json
import re
import string
from pathlib import Path

import huggingface_hub as hub

from cosmos25.evaluation.verdicts import Verdict
from cosmos25.generation.card_code import env_code, example_code
from cosmos25.model.files import EXTRA_FILE
from cosmos25.records.history import History, Video
from cosmos25.records.public import public_settings
from cosmos25.training.metrics_logger import verdicts_of
from cosmos25.training.run import Run, TrainState

NOTICE = "Licensed by NVIDIA Corporation under the NVIDIA Open Model License\n"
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
    'That loads the last step\'s own weights. Their moving average is at `subfolder="ema/transformer"`, and any'
    " held-out losses and videos below are the average's."
)
MARKDOWN_ESCAPES = {ord(mark): f"&#{ord(mark)};" for mark in "[]*`\\\n"}  # A camera's name is the user's text.


def model_card(run: Run, state: TrainState) -> str:
    videos = state.videos.get(state.step, [])
    sections = [
        verdicts_section(verdicts_of(run, state)),
        *usage_sections(run),
        held_out_section(state.history),
        *video_sections(videos, run.start_name),
    ]
    base_model = run.training_info.base_model
    header = hub.ModelCardData(
        base_model=None if base_model == "miniature" else base_model,
        tags=["cosmos", "lora"] if run.kind == "lora" else ["cosmos"],
        widget=[widget(video, run.args.output_dir) for video in videos] or None,
    )
    settings = public_settings(run.info.settings) | {"steps": state.step}
    return CARD.format(
        header=header, sections="\n\n".join(filter(None, sections)), settings=json.dumps(settings, indent=2)
    )


def widget(video: Video, output: Path) -> dict[str, object]:
    return {"text": video.prompt, "output": {"url": video.path.relative_to(output).as_posix()}}


def verdicts_section(verdicts: list[Verdict]) -> str:
    return "\n\n".join(html.escape(each.sentence, quote=False).translate(MARKDOWN_ESCAPES) for each in verdicts)


def usage_sections(run: Run) -> list[str]:
    args = run.args
    info = run.training_info
    weights = args.hub_model_id if args.push_to_hub else "."
    sections = [f"```python\n{example_code(info, weights, run.kind == 'lora').strip()}\n```"]
    if info.actions:
        sections += [ENVIRONMENT, f"```python\n{env_code(info, weights)}```"]
    if info.trainer_flags:
        sections.append("These weights need the edited trainer that made them, which is not part of this repository.")
    elif not info.actions and (args.output_dir / EXTRA_FILE).exists():
        sections.append(f"The stock pipeline does not load `{EXTRA_FILE}`, which holds weights that an edit added.")
    if info.trigger_word:
        sections.append(f"Begin each prompt with the trigger word: {as_text(info.trigger_word)}")
    sections.append(info.describe_inputs())
    if run.uses_ema:
        sections.append(EMA_NOTE)
    return sections


def held_out_section(history: History) -> str:
    lines, rows = history.table()
    if not lines:
        return ""
    cells = [["", *(f"step {line['step']}" for line in lines)], ["---"] * (len(lines) + 1)]
    cells += [[as_text(label), *(f"{value:.4f}" for value in values)] for label, values in rows]
    table = "\n".join(f"| {' | '.join(row)} |" for row in cells)
    method = f"Measured on {lines[-1]['eval_clips']} of the held-out clips, with fixed noise at fixed noise levels."
    return f"## Held-out loss\n\n{method} The weights here are those of step {history.last_step}.\n\n{table}"


def video_sections(videos: list[Video], start_name: str) -> list[str]:
    if not videos:
        return []
    sections = ["## Videos"]
    if any(video.has_start_beside_it for video in videos):
        sections.append(f"In each pair of a prompt the {start_name} is on the left, with the same seed.")
    if any(video.has_truth_beside_it for video in videos):
        sections.append("In each pair of a held-out video the truth is on the left, and the prediction on the right.")
    return [*sections, "<Gallery />"]


def as_text(label: str) -> str:
    """A user's text, with nothing left that Markdown or HTML would act on."""
    marks = re.escape(string.punctuation.replace(".", "").replace("=", "").replace("-", ""))
    return re.sub(f"[{marks}]", lambda mark: f"&#{ord(mark[0])};", " ".join(label.split()))
