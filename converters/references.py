"""What a model's code reaches without holding it: global names and class attributes."""

import dis
import site
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from jaxseg.converters import torch_private

_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_CACHED_FUNCTION = type(cache(len))


def is_installed(code: Any) -> bool:
    """Whether a function or a class is Python's or a package's, and not in the user's own files."""
    if isinstance(code, type):
        file = getattr(sys.modules.get(code.__module__), "__file__", "")
    else:
        file = code.__code__.co_filename
    return str(file).startswith(_INSTALLED)


def named_by(code: Iterable[Any]) -> list[Any]:
    """The values of these classes' attributes, and of the global names in these functions.

    A function that is named is followed if it is a method, or lies in the same file as its caller.
    """
    values: dict[int, Any] = {}
    pending = list(dict.fromkeys(code))
    while pending:
        current = pending.pop()
        is_class = isinstance(current, type)
        for value in _attributes(current) if is_class else _globals(current):
            is_function = type(value) is FunctionType
            is_near = is_function and (is_class or value.__globals__ is current.__globals__)
            if is_near and id(value) not in values:
                pending.append(value)
            values[id(value)] = value
    return list(values.values())


def _attributes(kind: type) -> list[Any]:
    # A copy is never constructed, so what its constructor names does not matter.
    members = [member for name, member in list(vars(kind).items()) if name != "__init__"]
    return [m.__func__ if type(m) in (staticmethod, classmethod) else m for m in members]


def _globals(function: FunctionType) -> list[Any]:
    return [function.__globals__.get(name) for name in _global_names(function.__code__)]


def is_state(value: Any) -> bool:
    """Whether code could leave a tensor in this."""
    return issubclass(type(value), dict | list | _CACHED_FUNCTION)


def drop_fake_tensors(state: Iterable[Any]) -> None:
    """Remove what a model cached while it was exported, which its next real call would read."""
    for container in state:
        if isinstance(container, dict):
            for key, value in list(dict.items(container)):
                if _has_fake_tensor(value):
                    del container[key]
        elif isinstance(container, list):
            for index, value in reversed(list(enumerate(container))):
                if _has_fake_tensor(value):
                    del container[index]
        else:
            container.cache_clear()


def _has_fake_tensor(value: Any) -> bool:
    return any(map(torch_private.is_fake, torch_private.tree_leaves(value)))


@cache
def _global_names(code: CodeType) -> frozenset[str]:
    """The globals that a function reads, or that a function inside it does."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    inner = [_global_names(constant) for constant in code.co_consts if type(constant) is CodeType]
    return frozenset(names.union(*inner))
