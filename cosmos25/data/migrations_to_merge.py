"""Read the caches of earlier releases."""

import re
from collections.abc import Collection, Iterable, Mapping

EPISODE_IN_SOURCE = re.compile(r"episode_\d{6}(?!\d)")


def episode_id_from_source(source: str) -> str:
    """Up to 8cb0f3b an index had no `episode` column, and only a row's source named its episode."""
    episode = EPISODE_IN_SOURCE.search(source)
    return episode[0] if episode else source


def applied_corrections(corrections: Mapping[str, str], captions: Iterable[str], trigger_word: str) -> list[str]:
    """Before 8cb0f3b a manifest did not list the keys of its `corrections`, but the index's captions show them."""
    applied = {caption.removeprefix(trigger_word).strip() for caption in captions}
    return [key for key, caption in corrections.items() if caption in applied]


def may_predate_readers(state_files: Collection[str]) -> bool:
    """Before 8cb0f3b, the first release to write last-run.json, the same data may have been read as other clips.

    A run that resumes on such a cache takes it as it is. `state_files` are the names in its state folder.
    """
    return "last-run.json" not in state_files
