"""Turn a request to stop into a flag, so that the run can finish its step and save."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

REQUEUE_STATUS = 75  # EX_TEMPFAIL: stopped on request, with a checkpoint to go on from
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGINT") if hasattr(signal, name)]


class StopRequests:
    def __init__(self) -> None:
        self.has_come = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as restore:
            for number in STOP_SIGNALS:
                is_under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not is_under_nohup:
                    restore.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    def _note(self, number: int, _: object) -> None:
        self.has_come = True
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)  # a second Ctrl-C interrupts at once
