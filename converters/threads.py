"""Replacing a library's function for one thread, while the others go on using the library's."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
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
