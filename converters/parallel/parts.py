"""A wrapped module's submodules and methods, as they are reached through the wrapper.

`wrapper.encoder(x)` and `wrapper.predict(x)` must be split over the devices, as `wrapper(x)` is. So
the wrapper hands out a proxy for a submodule, and a wrapped function for a method.
"""

import copy
import inspect
import operator
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from torch import nn

from jaxseg.converters.parallel.calls import CallHandler


def through(handler: CallHandler, value: Any) -> Any:
    """An attribute of a module, in a form whose calls are split."""
    if isinstance(value, ModuleProxy):
        return value
    if isinstance(value, nn.Module):
        return ModuleProxy(handler, value)
    if not inspect.ismethod(value) or not isinstance(module := value.__self__, nn.Module):
        return value
    if value.__name__ != "forward" and hasattr(nn.Module, value.__name__):
        return value

    @wraps(value)
    def method(*args: Any, **kwargs: Any) -> Any:
        return handler.call(module, value, args, kwargs)

    return method


def unwrapped(value: Any) -> Any:
    """The module that a `ModuleProxy` stands for, and anything else as it is."""
    return object.__getattribute__(value, "_module") if type(value) is ModuleProxy else value


class ModuleProxy:
    """Stands for a module in every way, even to `isinstance`, except that its calls are split."""

    __slots__ = ("__weakref__", "_call", "_handler", "_module")

    def __init__(self, handler: CallHandler, module: nn.Module, call: Any = None) -> None:
        """If `call` is given, calling the proxy calls that and not the module."""
        object.__setattr__(self, "_call", call)
        object.__setattr__(self, "_handler", handler)
        object.__setattr__(self, "_module", module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (call := object.__getattribute__(self, "_call")) is not None:
            return call(*args, **kwargs)
        return _handler_of(self).call(unwrapped(self), unwrapped(self), args, kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__call__", "__deepcopy__", "__reduce_ex__"):
            return object.__getattribute__(self, name)
        return through(_handler_of(self), getattr(unwrapped(self), name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(unwrapped(self), name, unwrapped(value))

    def __delattr__(self, name: str) -> None:
        delattr(unwrapped(self), name)

    def __getitem__(self, key: Any) -> Any:
        return through(_handler_of(self), unwrapped(self)[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        unwrapped(self)[key] = unwrapped(value)

    def __delitem__(self, key: Any) -> None:
        del unwrapped(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return (through(_handler_of(self), item) for item in unwrapped(self))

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

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleProxy":
        return ModuleProxy(_handler_of(self), copy.deepcopy(unwrapped(self), memo))

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Pickle the module alone, so that it loads without jaxseg."""
        return operator.getitem, ([unwrapped(self)], 0)


def _handler_of(proxy: ModuleProxy) -> CallHandler:
    return object.__getattribute__(proxy, "_handler")
