"""A wrapped module's parts and methods, as they are reached through the wrapper."""

import copy
import inspect
import operator
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from torch import nn

from jaxseg.converters.parallel.calls import CallHandler


def through(engine: CallHandler, value: Any) -> Any:
    """An attribute of a module, in a form whose calls are split."""
    if isinstance(value, Part):
        return value
    if isinstance(value, nn.Module):
        return Part(engine, value)
    if not inspect.ismethod(value) or not isinstance(module := value.__self__, nn.Module):
        return value
    if value.__name__ != "forward" and hasattr(nn.Module, value.__name__):
        return value

    @wraps(value)
    def method(*args: Any, **kwargs: Any) -> Any:
        return engine.call(module, value, args, kwargs)

    return method


def unwrapped(value: Any) -> Any:
    """The module that a `Part` stands for, and anything else as it is."""
    return object.__getattribute__(value, "_module") if type(value) is Part else value


class Part:
    """Stands for a module in every way, even to `isinstance`, except that its calls are split."""

    __slots__ = ("__weakref__", "_call", "_engine", "_module")

    def __init__(self, engine: CallHandler, module: nn.Module, call: Any = None) -> None:
        """`call` takes the place of calling the module."""
        object.__setattr__(self, "_call", call)
        object.__setattr__(self, "_engine", engine)
        object.__setattr__(self, "_module", module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (call := object.__getattribute__(self, "_call")) is not None:
            return call(*args, **kwargs)
        return _engine_of(self).call(unwrapped(self), unwrapped(self), args, kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__call__", "__deepcopy__", "__reduce_ex__"):
            return object.__getattribute__(self, name)
        return through(_engine_of(self), getattr(unwrapped(self), name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(unwrapped(self), name, unwrapped(value))

    def __delattr__(self, name: str) -> None:
        delattr(unwrapped(self), name)

    def __getitem__(self, key: Any) -> Any:
        return through(_engine_of(self), unwrapped(self)[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        unwrapped(self)[key] = unwrapped(value)

    def __delitem__(self, key: Any) -> None:
        del unwrapped(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return (through(_engine_of(self), item) for item in unwrapped(self))

    def __contains__(self, item: Any) -> bool:
        return unwrapped(item) in unwrapped(self)

    def __len__(self) -> int:
        return len(unwrapped(self))

    def __bool__(self) -> bool:
        return bool(unwrapped(self))

    def __eq__(self, other: object) -> bool:
        return unwrapped(self) is unwrapped(other)

    def __hash__(self) -> int:
        return hash(unwrapped(self))

    def __repr__(self) -> str:
        return repr(unwrapped(self))

    def __dir__(self) -> list[str]:
        return dir(unwrapped(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Part":
        return Part(_engine_of(self), copy.deepcopy(unwrapped(self), memo))

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A pickle holds the module alone, and so loads without jaxseg."""
        return operator.getitem, ([unwrapped(self)], 0)


def _engine_of(part: Part) -> CallHandler:
    return object.__getattribute__(part, "_engine")
