"""End a run with advice, not a traceback, when the Hub refuses or cannot be reached."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import EntryNotFoundError, HFValidationError, HTTPError

from cosmos25.errors import fail

# RuntimeError is how a failed LFS upload or Xet transfer is reported.
HUB_ERRORS = (OSError, HTTPError, HFValidationError, EntryNotFoundError, RuntimeError)


@contextmanager
def failing_with(advice: str) -> Iterator[None]:
    try:
        yield
    except HUB_ERRORS as error:
        fail(f"{advice} ({' '.join(str(error).split())})")
