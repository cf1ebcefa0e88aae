"""The part of a model card that says how the run went."""

import re
import string

from cosmos25.evaluation.history import History

EMA_NOTE = (
    'That loads the last step\'s own weights. Their moving average is at `subfolder="ema/transformer"`, and any'
    " held-out losses and videos below are the average's."
)


def held_out_section(history: History, start_name: str) -> str:
    lines, rows = history.table()
    if not lines:
        return ""
    cells = [["", *(f"step {line['step']}" for line in lines)], ["---"] * (len(lines) + 1)]
    cells += [[as_text(label), *(f"{value:.4f}" for value in values)] for label, values in rows]
    table = "\n".join(f"| {' | '.join(row)} |" for row in cells)
    method = f"Measured on {lines[-1]['eval_clips']} of the held-out clips, with fixed noise at fixed noise levels."
    weights = f"The weights here are those of step {history.last_step}."
    listening = history.listening()
    sentences = [history.verdict(start_name), listening.sentence if listening else "", method, weights]
    return f"## Held-out loss\n\n{' '.join(filter(None, sentences))}\n\n{table}"


def as_text(label: str) -> str:
    """A user's text, with nothing left that Markdown or HTML would act on."""
    marks = re.escape(string.punctuation.replace(".", "").replace("=", "").replace("-", ""))
    return re.sub(f"[{marks}]", lambda mark: f"&#{ord(mark[0])};", " ".join(label.split()))
