"""How jaxseg speaks to its user: one error type, and notices."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("jaxseg")
# Seconds of silence after which a command says what it is doing.
_PATIENCE = 2


class JaxsegError(ValueError):
    """A mistake that the user can correct. The message names the cause and the fix."""


def notice(message: str) -> None:
    """Tell the user about an assumption or a departure. It goes to stderr by default."""
    logger.warning("%s", message)


@contextmanager
def working(what: str, level: int = logging.INFO) -> Iterator[None]:
    """Log `what` is being done, if the code inside takes more than a moment.

    The command line shows every level. In Python, only `logging.WARNING` and above show by default.
    """
    if not logger.isEnabledFor(level):
        yield
        return
    timer = threading.Timer(_PATIENCE, logger.log, [level, "%s...", what])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class _Console(logging.Handler):
    """Prints each message once: a folder of a thousand 16-bit files needs one notice."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._seen:
            self._seen.add(message)
            print(message, file=sys.stderr, flush=True)


@contextmanager
def plain_notices() -> Iterator[None]:
    """Show notices and libraries' warnings as plain lines, whatever a library does to logging."""
    console = _Console()
    propagated = logger.propagate
    show = warnings.showwarning
    logger.addHandler(console)
    logger.propagate = False
    level = logger.level
    logger.setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: notice(str(message))
    try:
        yield
    finally:
        logger.removeHandler(console)
        logger.setLevel(level)
        logger.propagate = propagated
        warnings.showwarning = show
