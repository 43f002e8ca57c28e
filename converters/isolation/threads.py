"""Replacing a library's function for one thread, while the others go on using the library's."""

import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stderr
from functools import wraps
from typing import Any
from unittest import mock


def here_or_elsewhere(
    replacement: Callable[..., Any], original: Callable[..., Any]
) -> Callable[..., Any]:
    """A function that is `replacement` in the calling thread, and `original` in any other."""
    thread = threading.get_ident()

    @wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        function = replacement if threading.get_ident() == thread else original
        return function(*args, **kwargs)

    return either


def replaced_here(
    owner: Any, name: str, replacement: Callable[..., Any]
) -> AbstractContextManager[Any]:
    """Replace a function of a module, or a static method of a class, for the calling thread."""
    either = here_or_elsewhere(replacement, getattr(owner, name))
    is_method = isinstance(owner, type)
    return mock.patch.object(owner, name, staticmethod(either) if is_method else either)


class _SilentHere:
    """A stream that drops what the thread that made it writes."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.write = here_or_elsewhere(len, lambda text: stream.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def quietly() -> Iterator[None]:
    """Silence this thread. Export logs, warns and prints graphs, and its errors say enough."""
    is_enabled = here_or_elsewhere(lambda *_: False, logging.Logger.isEnabledFor)
    with (
        mock.patch.object(logging.Logger, "isEnabledFor", is_enabled),
        redirect_stderr(_SilentHere(sys.stderr)),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield
