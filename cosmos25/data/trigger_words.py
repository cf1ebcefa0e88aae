"""Put a trigger word into a caption or a prompt, once."""

import re

TRIGGER_MARK = re.compile(r"\[trigger\]", re.IGNORECASE)  # ai-toolkit's, where the word belongs


def with_trigger_word(text: str, trigger_word: str) -> str:
    """It takes the place of the mark, or else goes in front, unless the text has it."""
    word = " ".join(trigger_word.split())
    has_word = re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE)
    if TRIGGER_MARK.search(text):
        filled = TRIGGER_MARK.sub(lambda mark: "" if has_word else word, text, count=1)
        return re.sub(" +", " ", TRIGGER_MARK.sub("", filled)).strip(" ,")
    return text if has_word or not word else f"{word} {text}".strip()
