"""What the families that are described by another project's config have in common."""

import pydoc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from jaxseg._utils.formatting import summarise_error
from jaxseg.errors import JaxsegError


@contextmanager
def malformed(path: Path, what: str) -> Iterator[None]:
    """Turn the error from a missing or mistyped entry into a message about `what` in `path`."""
    try:
        yield
    except JaxsegError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else summarise_error(error)
        raise JaxsegError(
            f"Cannot read {what} in {path}: {problem}. Check it against the original."
        ) from error


def network_class(name: str, package: str, trust: bool, where: str = "") -> Any:
    """Import the class that a config names.

    Args:
        name: Its dotted name.
        package: Unless the config is trusted, the class must be a module that this package defines.
        trust: Whether the user passed --trust.
        where: The config's entry that names it, for messages.
    """
    asks = f"The config asks for {name!r}" + (f" at {where}" if where else "")
    refusal = JaxsegError(
        f"{asks}, which is not a network class of {package}. Building it "
        "could run any code, so nothing was run. If you trust where it came from, pass --trust."
    )
    is_inside = name.startswith(f"{package}.") and "._" not in name
    if not (trust or is_inside):
        raise refusal
    try:
        target = pydoc.locate(name)
    except pydoc.ErrorDuringImport as error:
        raise JaxsegError(f"Cannot import {name!r}: {error}. Install what it needs.") from error
    if target is None:
        raise JaxsegError(
            f"{asks}, which is not installed. Install the version of its "
            "package that the model was trained with."
        )
    is_module = isinstance(target, type) and issubclass(target, torch.nn.Module)
    if not (trust or (is_module and target.__module__.startswith(f"{package}."))):
        raise refusal
    return target
