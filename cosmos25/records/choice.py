"""The one rule for which of a run's steps its name stands for, in every script and in a push.

It is the latest step. If that is clearly worse than the base model on the held-out clips, it is the best step.
"""

from collections.abc import Collection

from cosmos25.records.history import History


def choose_step(history: History, saved_steps: Collection[int]) -> int:
    """`saved_steps` are those whose weights are at hand."""
    latest = max(saved_steps)
    if not history.is_clearly_worse(latest):
        return latest
    usable = [step for step in history.steps_best_first if step in saved_steps and not history.is_clearly_worse(step)]
    return usable[0] if usable else latest
