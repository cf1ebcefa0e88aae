"""The part of a model card that says how the run went."""

import html
import re
import string

from cosmos25.evaluation.history import History
from cosmos25.evaluation.verdicts import Verdict

MARKDOWN = {ord(mark): f"&#{ord(mark)};" for mark in "[]*`\\\n"}  # A camera's name is the user's text.
EMA_NOTE = (
    'That loads the last step\'s own weights. Their moving average is at `subfolder="ema/transformer"`, and any'
    " held-out losses and videos below are the average's."
)


def verdicts_section(verdicts: list[Verdict]) -> str:
    return "\n\n".join(html.escape(verdict.sentence, quote=False).translate(MARKDOWN) for verdict in verdicts)


def held_out_section(history: History) -> str:
    lines, rows = history.table()
    if not lines:
        return ""
    cells = [["", *(f"step {line['step']}" for line in lines)], ["---"] * (len(lines) + 1)]
    cells += [[as_text(label), *(f"{value:.4f}" for value in values)] for label, values in rows]
    table = "\n".join(f"| {' | '.join(row)} |" for row in cells)
    method = f"Measured on {lines[-1]['eval_clips']} of the held-out clips, with fixed noise at fixed noise levels."
    weights = f"The weights here are those of step {history.last_step}."
    return f"## Held-out loss\n\n{method} {weights}\n\n{table}"


def as_text(label: str) -> str:
    """A user's text, with nothing left that Markdown or HTML would act on."""
    marks = re.escape(string.punctuation.replace(".", "").replace("=", "").replace("-", ""))
    return re.sub(f"[{marks}]", lambda mark: f"&#{ord(mark[0])};", " ".join(label.split()))
