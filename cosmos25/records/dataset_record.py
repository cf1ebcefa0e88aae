"""How weights' training read a dataset, and which of its episodes it saw."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from pydantic import JsonValue


@dataclass(frozen=True)
class DatasetRecord:
    """A dataset and its episodes go by hashes, so this may be published once it is without its captions."""

    key: str | None = None  # of its name
    reading: dict[str, JsonValue] = field(default_factory=dict)  # the flags that chose its columns, split and revision
    held_out: list[str] = field(default_factory=list)  # episodes that these weights and their ancestors never saw
    trained: list[str] = field(default_factory=list)
    # For episodes that have no caption of their own.
    has_added_captions: bool = False
    default_caption: str | None = None
    captions: dict[str, str] = field(default_factory=dict)  # that a model wrote

    @cached_property
    def is_held_out(self) -> dict[str, bool]:
        return dict.fromkeys(self.held_out, True) | dict.fromkeys(self.trained, False)

    def caption_of(self, episode: str | None) -> str | None:
        """None if training gave it one that is not on record here."""
        return self.captions.get(episode or "", self.default_caption) if self.has_added_captions else ""

    def public(self) -> "DatasetRecord":
        return replace(self, default_caption=None, captions={})


def was_held_out(records: Sequence[DatasetRecord], dataset: str | None, episode: str | None) -> bool | None:
    """None if it is unknown. Under another name, a dataset is known by its episodes."""
    knowing = [record for record in records if episode in record.is_held_out]
    own = [record for record in knowing if record.key == dataset] or knowing
    return all(record.is_held_out[episode or ""] for record in own) if own else None


def merged(records: Iterable[DatasetRecord]) -> tuple[DatasetRecord, ...]:
    """One for each name. The first says how the dataset is read."""
    by_key: dict[str | None, DatasetRecord] = {}
    for record in records:
        first = by_key.setdefault(record.key, record)
        trained = {*first.trained, *record.trained}
        held_out = {*first.held_out, *record.held_out} - trained
        by_key[record.key] = replace(first, held_out=sorted(held_out), trained=sorted(trained))
    return tuple(by_key.values())
