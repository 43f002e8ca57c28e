"""Stopping cleanly on Ctrl-C and SIGTERM.

Python's own handling fails here in two ways. It waits for native code, and XLA may compile for
minutes. And it raises wherever the main thread is, which may be a callback that swallows the error.
So the command line ends from a thread of its own (`exiting_on_signals`), and training stops at
points that it chooses (`deferred`).
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import NoReturn, TypeVar

from jaxseg._utils import atomic

T = TypeVar("T")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# One key press may arrive twice: from the terminal, and from a parent that passes it on.
_SAME_PRESS_SECONDS = 0.5


class Stopped(KeyboardInterrupt):
    """A signal asked the work to stop, and it has done so at a safe point."""


@dataclass
class _SignalState:
    """How this process treats signals just now, and the one that it has put off."""

    is_watched: bool = False  # True inside `exiting_on_signals`, whose thread receives them.
    is_deferred: bool = False  # True inside `deferred`.
    has_unsaved_work: Callable[[], bool] = field(default=lambda: False)
    received: int | None = None  # The number of the signal that was put off.
    received_at: float = 0

    def defer(self, number: int) -> bool:
        """Try to put off a signal. Return False if it must act now, as a second Ctrl-C must."""
        if self.is_watched and self.received is None and not self.has_unsaved_work():
            return False
        if self.is_deferred and self.received is None:
            self.received = number
            self.received_at = time.monotonic()
            if self.is_watched and number == signal.SIGINT:
                os.write(2, b"Stopping after this step. Ctrl-C again stops at once.\n")
        is_repeat = time.monotonic() - self.received_at > _SAME_PRESS_SECONDS
        return self.is_deferred and not (number == signal.SIGINT and is_repeat)


_signals = _SignalState()


def is_requested() -> bool:
    """Whether a signal has come inside `deferred`."""
    return _signals.received is not None


@contextmanager
def deferred(has_unsaved_work: Callable[[], bool]) -> Iterator[None]:
    """Put off signals until this context ends. The code inside should check `is_requested` often.

    A second Ctrl-C acts at once. On the command line, so does a signal that comes while
    `has_unsaved_work()` is false. A signal for which the program has its own handler is left alone.
    """

    def handler(number: int, frame: FrameType | None) -> None:
        if not _signals.defer(number):
            raise KeyboardInterrupt

    if threading.current_thread() is not threading.main_thread() or _signals.is_deferred:
        yield
        return
    try:
        with _handled_by(handler):
            _signals.is_deferred = True
            _signals.has_unsaved_work = has_unsaved_work
            yield
    finally:
        _signals.is_deferred = False
        _signals.has_unsaved_work = lambda: False
        received = _signals.received
        _signals.received = None
        error = sys.exception()
        # Any other error, such as a checkpoint that found no room, matters more than the signal.
        if received and (error is None or isinstance(error, KeyboardInterrupt)):
            if _signals.is_watched:
                _exit(received)
            if error is None or received != signal.SIGINT:
                signal.raise_signal(received)


def interruptibly(work: Callable[[], T]) -> T:
    """Run `work()` on another thread, so that this one can stop while native code runs."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    while not wait([future], timeout=0.1).done:
        if is_requested():
            raise Stopped
    return future.result()


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """End the process as soon as a signal comes, and leave no half-written output."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch() -> None:
        while message := reader.recv(1):
            if message[0] in _SIGNALS and not _signals.defer(message[0]):
                _exit(message[0])

    def handler(number: int, frame: FrameType | None) -> None:
        # An event loop, such as Orbax's, takes the wakeup socket for itself while it runs.
        if not is_requested():
            writer.send(bytes([number]))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    with ExitStack() as stack:
        stack.callback(reader.close)
        stack.callback(watcher.join)
        stack.callback(writer.close)
        # Python writes each signal's number there at once, whatever the main thread is doing.
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        stack.enter_context(_handled_by(handler))
        stack.callback(setattr, _signals, "is_watched", False)
        _signals.is_watched = True
        yield


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Take over the signals that still have Python's defaults."""
    with ExitStack() as stack:
        for number in _SIGNALS:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _exit(number: int) -> NoReturn:
    atomic.abandon()
    # On a terminal, a progress bar may have hidden the cursor and left its line unfinished.
    tidy = "\x1b[?25h\n" if os.isatty(2) else ""
    with suppress(OSError, ValueError, RuntimeError):
        sys.stdout.flush()
        os.write(2, f"{tidy}Stopped by {signal.Signals(number).name}.\n".encode())
    os._exit(128 + number)
