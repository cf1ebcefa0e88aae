"""Try again when the Hub is busy. When it refuses or cannot be reached, end with the cause, not a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import set_client_factory
from huggingface_hub.errors import (
    EntryNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    HTTPError,
    OfflineModeIsEnabled,
)
from huggingface_hub.utils import http_backoff
from huggingface_hub.utils._http import default_client_factory

from cosmos25.errors import InputError

# RuntimeError is how a failed LFS upload or Xet transfer is reported.
HUB_ERRORS = (OSError, HTTPError, HFValidationError, EntryNotFoundError, RuntimeError)
BUSY = (429, 500, 502, 503, 504)
FIRST_WAIT_SECONDS = 1.0  # It doubles with each try, unless the Hub says how long to wait.


@contextmanager
def failing_with(advice: str) -> Iterator[None]:
    """`advice` is for a wrong name or a missing login. Any other cause is named in its place."""
    try:
        yield
    except HUB_ERRORS as error:
        raise InputError(f"{outside_cause(error) or advice} ({' '.join(str(error).split())})") from error


def outside_cause(error: BaseException | None) -> str | None:
    """What went wrong, unless the request itself was at fault. The client wraps one error in another."""
    if error is None:
        return None
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        if status == 429:
            return "the Hub is limiting the rate of requests (HTTP 429): wait a while, then run this again."
        return f"the Hub itself is failing (HTTP {status}): run this again later." if status >= 500 else None
    if isinstance(error, OfflineModeIsEnabled):
        return "the Hub is needed, but HF_HUB_OFFLINE is set: unset it, or pass a folder."
    if isinstance(error, HTTPError):
        return "the Hub cannot be reached: check the network, any proxy and HF_ENDPOINT, then run this again."
    if isinstance(error, OSError) and error.strerror:
        return f"a transfer with the Hub failed on this machine: {error.strerror}. Downloads go to HF_HOME."
    return outside_cause(error.__cause__)


def retry_when_busy() -> None:
    """Replace the Hub client of the whole process, which only a script may do."""
    set_client_factory(_retrying_client)


def _retrying_client() -> Any:
    """The usual client, with all but commits sent through its own backoff, which by itself it gives only to some."""
    client: Any = default_client_factory()
    request_once = client.request

    def request(method: Any, url: Any, *, extensions: dict[str, Any] | None = None, **options: Any) -> Any:
        is_commit = method == "POST" and "/commit/" in str(url)  # It may have gone through in spite of the error.
        if is_commit or (extensions and "backing_off" in extensions):  # `http_backoff` calls this client in turn.
            return request_once(method, url, extensions=extensions, **options)
        return http_backoff(
            method,
            url,
            base_wait_time=FIRST_WAIT_SECONDS,
            retry_on_status_codes=BUSY,
            retry_on_exceptions=(),
            extensions={**(extensions or {}), "backing_off": True},
            **options,
        )

    client.request = request
    return client
