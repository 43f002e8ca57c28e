"""Telling whether two ops do the same, when their options hold functions that were made apart."""

from collections.abc import Hashable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import jax
import numpy as np

_DEEPEST = 12  # A function that calls itself holds itself.


def fingerprint(value: Any, depth: int = 0) -> Hashable:
    """Equal only for values that behave alike. A function is its code and what it closes over.

    What cannot be compared, such as an array that is being traced, equals nothing.
    """

    def each(*items: Any) -> Hashable:
        return type(value), *(fingerprint(item, depth + 1) for item in items)

    if isinstance(value, bool | int | float | complex | np.generic):
        return type(value).__name__, repr(value)  # Python takes 1 for 1.0, and 0.0 for -0.0.
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if depth > _DEEPEST or isinstance(value, jax.Array):
        return object()
    if isinstance(value, tuple | list):
        return each(*value)
    if isinstance(value, Mapping):
        return each(*value.keys(), *value.values())
    if isinstance(value, partial):
        return each(value.func, value.args, value.keywords)
    if isinstance(value, MethodType):
        return each(value.__func__, value.__self__)
    if isinstance(value, FunctionType) and "<locals>" in value.__qualname__:
        try:
            held = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # It names a variable that has no value yet.
            return object()
        return (
            id(value.__globals__),
            value.__code__,
            each(value.__defaults__, value.__kwdefaults__, *held),
        )
    if is_dataclass(value) and not isinstance(value, type):
        return each(*(getattr(value, field.name) for field in fields(value)))
    return value if isinstance(value, Hashable) else object()


class Alike:
    """A value that equals any other with its fingerprint, so that a cache takes them for one."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = fingerprint(value)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Alike) and self._key == other._key
