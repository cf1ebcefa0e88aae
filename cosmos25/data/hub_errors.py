"""End a run with advice, not a traceback, when the Hub refuses or cannot be reached."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import EntryNotFoundError, HFValidationError, HTTPError

from cosmos25.errors import fail


@contextmanager
def failing_with(advice: str) -> Iterator[None]:
    try:
        yield
    # RuntimeError is how a failed LFS upload or Xet transfer is reported.
    except (OSError, HTTPError, HFValidationError, EntryNotFoundError, RuntimeError) as error:
        fail(f"{advice} ({' '.join(str(error).split())})")
