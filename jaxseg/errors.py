"""How jaxseg speaks to its user: one error type, and notices."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("jaxseg")


class JaxsegError(ValueError):
    """A mistake that the user can mend. The message names the cause and the fix."""


def notice(message: str) -> None:
    """Tell the user about an assumption or a departure. It goes to stderr by default."""
    logger.warning("%s", message)


@contextmanager
def each_notice_once() -> Iterator[None]:
    """A folder of a thousand 16-bit files needs one notice, not a thousand."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        known = record.getMessage() in seen
        seen.add(record.getMessage())
        return not known

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
