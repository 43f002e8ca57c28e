"""What a model's code reaches without holding it: global names and class attributes.

Copying a module copies what its attributes lead to. But `forward` or a hook may also name a global
list, or the module itself as a global. This file finds those objects, by reading the bytecode, so
that `module_copy` can decide what to do with them.
"""

import dis
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from jaxseg.converters import torch_private

CACHED_FUNCTION = type(cache(len))
_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
# A container with more items than this is data, and is not searched for constants.
_MOST_ITEMS = 1000


@dataclass
class References:
    """What some functions and classes refer to, with the functions that those call in turn.

    Attributes:
        direct: What the user's own code reads through a global name, which a copy can redirect.
        indirect: What is read in a way that cannot be redirected: by a library, as an attribute
            of a module or a class, or from a global container.
        namespaces: The user's own classes, and the globals of the user's own functions.
    """

    direct: list[Any] = field(default_factory=list)
    indirect: list[Any] = field(default_factory=list)
    namespaces: list[Any] = field(default_factory=list)

    @staticmethod
    def of(code: Iterable[Any]) -> "References":
        """The references of these functions and classes, and of the user's code they call."""
        references = References()
        pending = list(dict.fromkeys(code))
        seen = set(pending)
        while pending:
            for function in references._add(pending.pop()):
                if function not in seen:
                    seen.add(function)
                    pending.append(function)
        return references

    def _add(self, code: Any) -> list[FunctionType]:
        """Note what one function or class refers to, and give the functions to follow from it."""
        is_users_code = not is_installed(code)
        if isinstance(code, type):
            values = _attributes(code)
            self.indirect += values
            self.namespaces += [code] if is_users_code else []
            return [value for value in values if type(value) is FunctionType]
        global_names, all_names = _names(code.__code__)
        values = [code.__globals__.get(name) for name in global_names]
        (self.direct if is_users_code else self.indirect).extend(values)
        if not is_users_code:
            return []
        self.namespaces.append(code.__globals__)
        members = [member for value in values for member in _members_used(value, all_names)]
        self.indirect += members
        return [v for v in (*values, *members) if type(v) is FunctionType and not is_installed(v)]

    @contextmanager
    def without_fake_tensors(self) -> Iterator[None]:
        """Undo what a model caches outside itself under export, which its next call would read."""
        containers = {
            id(value): value for value in (*self.direct, *self.indirect, *self.namespaces)
        }
        with ExitStack() as undo:
            for container in containers.values():
                kind = type(container)
                if issubclass(kind, dict):
                    undo.callback(_restore_dict, container, dict(dict.items(container)))
                elif issubclass(kind, list):
                    undo.callback(_restore_list, container)
                elif issubclass(kind, type) and not is_installed(container):
                    undo.callback(_restore_class, container, dict(vars(container)))
                elif kind is CACHED_FUNCTION:
                    undo.callback(container.cache_clear)
            yield


def is_installed(code: Any) -> bool:
    """Whether a function or a class is Python's or a package's, and not in the user's own files."""
    if isinstance(code, type):
        file = getattr(sys.modules.get(code.__module__), "__file__", "")
    else:
        file = code.__code__.co_filename
    return str(file).startswith(_INSTALLED)


def items_of(value: Any) -> list[Any]:
    """The keys and values in a small container. Anything else has none."""
    for base in (dict, list, tuple, set, frozenset):
        if issubclass(type(value), base) and base.__len__(value) <= _MOST_ITEMS:
            items = list(base.__iter__(value))
            return [*items, *dict.values(value)] if base is dict else items
    return []


def _members_used(value: Any, names: Iterable[str]) -> list[Any]:
    """What a function that uses these names may take from a module, a class or a container."""
    if issubclass(type(value), ModuleType | type):
        return [vars(value).get(name) for name in names]
    return items_of(value)


def _attributes(kind: type) -> list[Any]:
    """The attributes that a class itself defines, with its methods as plain functions."""
    # A copy is never constructed, so what its constructor names does not matter.
    members = [member for name, member in list(vars(kind).items()) if name != "__init__"]
    return [m.__func__ if type(m) in (staticmethod, classmethod) else m for m in members]


def _restore_dict(table: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in _keys_made_fake(dict(dict.items(table)), before):
        if key in before:
            table[key] = before[key]
        else:
            del table[key]


def _restore_class(kind: type, before: dict[str, Any]) -> None:
    for name in _keys_made_fake(dict(vars(kind)), before):
        if name in before:
            setattr(kind, name, before[name])
        else:
            delattr(kind, name)


def _restore_list(items: list[Any]) -> None:
    for index in reversed(_keys_made_fake(dict(enumerate(items)), {})):
        del items[index]


def _keys_made_fake(now: dict[Any, Any], before: dict[Any, Any]) -> list[Any]:
    """The keys whose values have changed, and now are or hold fake tensors.

    Only these are undone, so that whatever another thread has stored meanwhile stays.
    """
    changed = [key for key, value in now.items() if value is not before.get(key)]
    return [k for k in changed if any(map(torch_private.is_fake, [now[k], *items_of(now[k])]))]


@cache
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that a function or one inside it reads, and then all the names that they use."""
    reads = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    names = set(code.co_names)
    for constant in code.co_consts:
        if type(constant) is CodeType:
            inner_reads, inner_names = _names(constant)
            reads |= inner_reads
            names |= inner_names
    return frozenset(reads), frozenset(names)
