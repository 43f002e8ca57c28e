"""How jaxseg speaks to its user: one error type, and notices."""

import logging

logger = logging.getLogger("jaxseg")


class JaxsegError(ValueError):
    """A mistake that the user can mend. The message names the cause and the fix."""


def notice(message: str) -> None:
    """Tell the user about an assumption or a departure. It goes to stderr by default."""
    logger.warning("%s", message)
