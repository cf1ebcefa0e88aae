"""Save the last finished step as soon as a signal asks the run to stop.

Python runs a signal's handler only between two lines, and a step may spend a minute inside one call. So a thread
listens, and saves while the unfinished step still runs: that step does not touch the weights before its update.
"""

import logging
import os
import select
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import cast

import torch
import torch.distributed as dist

from cosmos25.ranks import TIMEOUT
from cosmos25.training.run import TrainState

logger = logging.getLogger(__name__)
REQUEUE_STATUS = 75  # EX_TEMPFAIL: stopped on request, with a checkpoint to resume from
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGINT") if hasattr(signal, name)]
POLL_SECONDS = 0.1  # how often the ranks ask each other for a signal
RETRY_SECONDS = 0.005
PATIENCE_SECONDS = 5  # with a main thread that is stuck in a call, perhaps waiting for a rank that has left


class StopRequested(BaseException):
    """Ends the unfinished step. Like KeyboardInterrupt, it passes through `except Exception`."""


class StopSignals:
    """A context manager for every rank. After a signal to any, it ends the process with REQUEUE_STATUS.

    `save(group)` runs in the thread, with the state's lock held, and returns whether the step is safe. The group is
    the thread's own, and None without other ranks or once they cannot be reached.
    """

    def __init__(self, state: TrainState, save: Callable[[dist.ProcessGroup | None], bool]) -> None:
        self.state = state
        self.save = save
        self.group: dist.ProcessGroup | None = None
        if dist.is_initialized():
            self.group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=TIMEOUT))
        self.receiver, self.sender = socket.socketpair()
        self.thread = threading.Thread(target=self._listen, daemon=True)
        self.on_exit = ExitStack()
        self.is_signaled = False
        self.is_stopping = False  # The thread has the lock, and saves.
        self.is_interrupting = False
        self.exit_status = 1
        self.loop_has_ended = threading.Event()

    def __enter__(self) -> None:
        self.sender.setblocking(False)
        self.on_exit.enter_context(self.receiver)
        self.on_exit.enter_context(self.sender)
        earlier_fd = signal.set_wakeup_fd(self.sender.fileno())
        self.on_exit.callback(signal.set_wakeup_fd, earlier_fd)
        for number in STOP_SIGNALS:
            is_under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                earlier_handler = signal.signal(number, self._handle)
                self.on_exit.callback(signal.signal, number, earlier_handler)
        self.thread.start()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.loop_has_ended.set()
        with self.on_exit:
            self.sender.send(b"\0")
            self.thread.join(PATIENCE_SECONDS)  # It may be waiting for a rank that hangs.
            if self.is_stopping:
                self.thread.join()
                raise SystemExit(self.exit_status) from None

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)  # A second Ctrl-C interrupts at once.
        if self.is_interrupting and not self.loop_has_ended.is_set():
            self.is_interrupting = False
            raise StopRequested

    def _listen(self) -> None:
        if not self._wait_for_signal():
            return
        try:
            self.is_stopping = True
            if self.save(self.group):
                self.exit_status = REQUEUE_STATUS
            self._largest(0)  # The first rank to exit makes the launcher end the others.
        finally:
            self._interrupt_main_thread()
            self.state.lock.release()
            if not self.loop_has_ended.wait(PATIENCE_SECONDS):
                os._exit(self.exit_status)

    def _wait_for_signal(self) -> bool:
        """True once all ranks hold their lock at the same step, and False if the loop ends first."""
        timeout = POLL_SECONDS
        while True:
            if select.select([self.receiver], [], [], timeout)[0]:
                self.is_signaled |= any(number in STOP_SIGNALS for number in self.receiver.recv(256))
            if self.loop_has_ended.is_set() and not self.group:
                return False
            is_signaled, has_ended = self._largest(self.is_signaled, self.loop_has_ended.is_set())
            if has_ended:  # A rank that goes on may yet be signaled, and then acts alone.
                self.group = None
            elif is_signaled:
                if self._lock_together():
                    return True
                timeout = RETRY_SECONDS

    def _lock_together(self) -> bool:
        """No rank may wait while it holds its lock: another may need it to finish the update that they share."""
        has_lock = self.state.lock.acquire(timeout=RETRY_SECONDS)
        step = self.state.step
        any_is_busy, highest, negated_lowest = self._largest(not has_lock, step, -step)
        is_agreed = not any_is_busy and highest == -negated_lowest
        if has_lock and not is_agreed:
            self.state.lock.release()
        return is_agreed

    def _largest(self, *values: int) -> list[int]:
        """Over the ranks that can be reached."""
        maxima = torch.tensor(values, dtype=torch.int64)
        if self.group:
            try:
                dist.all_reduce(maxima, dist.ReduceOp.MAX, group=self.group)
                return maxima.tolist()
            except RuntimeError:
                self.group = None
        return list(values)

    def _interrupt_main_thread(self) -> None:
        """Only after the save: an interrupted library may never release a lock that the save needs, as tqdm does."""
        self.is_interrupting = True
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
