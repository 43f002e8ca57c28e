"""Copying each kind of object that a module may hold.

`copy.deepcopy` would not do. It calls methods that a class may have overridden or forbidden, it
refuses locks and computed tensors, and it shares functions, so a hook that is a closure would go on
writing to the original. Here a copy is built from each object's fields alone.
"""

import copy
import enum
import gc
import random
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from jaxseg.converters import torch_private
from jaxseg.converters.isolation.code_references import CACHED_FUNCTION, References, is_installed
from jaxseg.errors import JaxsegError

# These are resources, constants or training data. A copy refers to the same ones as its original.
_SHARED_TYPES = (type, ModuleType, enum.Enum, Dataset, DataLoader, np.memmap)
_SHARED_PACKAGES = ("asyncio", "concurrent", "logging", "multiprocessing", "threading", "typing")
_NUMPY_GENERATORS = (np.random.Generator, np.random.RandomState)
_WEAK_REFERENCES = (weakref.ref, weakref.WeakMethod)
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, object})
# A NumPy array of more bytes than this is data. The copy gets a read-only view of it.
_LARGEST_ARRAY = 2**26
# CPython's flags for a class that was made at run time, and for one that cannot be changed.
_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8


class Copier:
    """Deep-copies a module, with its closures and the globals that lead back to it.

    Each mutable object is made empty and filled later, so cycles and long chains are no trouble.

    Args:
        redirected: The ids of the objects whose global names must lead to their copies.
        constants: The ids of objects that are not to be copied.

    Attributes:
        pairs: Each original and its copy, by the original's id.
        mutable: The ids of the originals that hold state of their own.
        code: The functions and classes that were met.
    """

    def __init__(self, redirected: Collection[int] = (), constants: Collection[int] = ()) -> None:
        self.pairs: dict[int, tuple[Any, Any]] = {}
        self.mutable: set[int] = set()
        self.code: list[Any] = []
        self._redirected = redirected
        self._constants = constants
        self._pending_fills: deque[Callable[[], None]] = deque()
        self._pending_inserts: list[Callable[[], None]] = []
        self._classes: dict[type, type] = {}
        self._methods: dict[type, dict[str, FunctionType]] = {}
        self._values: dict[Any, torch.Tensor] = {}

    def run(self, module: torch.nn.Module) -> Any:
        """Copy a module, and fill in all that it holds."""
        result = self.copy(module)
        while self._pending_fills:
            self._pending_fills.popleft()()
        # A key's hash may depend on its fields, so dicts and sets come last, the innermost first.
        for insert in reversed(self._pending_inserts):
            insert()
        return result

    def copy(self, value: Any) -> Any:
        """The copy of a value, which may still be empty. Each object is copied once."""
        if type(value) in _PLAIN or id(value) in self._constants:
            return value
        if id(value) not in self.pairs:
            self.pairs[id(value)] = (value, self._new(value))
        return self.pairs[id(value)][1]

    def _new(self, value: Any) -> Any:
        """A value's copy, or the value itself if it is to be shared."""
        kind = type(value)
        package = str(kind.__module__).partition(".")[0]
        if issubclass(kind, _SHARED_TYPES) or package in _SHARED_PACKAGES:
            return value
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, tuple | frozenset):
            return self._immutable_collection(value)
        if kind in (MethodType, BuiltinMethodType, *_WEAK_REFERENCES, *weakref.ProxyTypes):
            return self._bound_or_weak(value)
        new = self._stateful(value)
        if new is not value:
            self.mutable.add(id(value))
        return new

    def _stateful(self, value: Any) -> Any:
        """A new object for one that may hold state. One that cannot be copied is shared."""
        kind: Any = type(value)
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if issubclass(kind, np.ndarray):
            return self._array(value)
        if kind is MappingProxyType:
            return MappingProxyType(self.copy(gc.get_referents(value)[0]))
        if kind is CACHED_FUNCTION and not _is_published(value):
            return lru_cache(**value.cache_parameters())(self.copy(value.__wrapped__))
        if kind is torch.Generator:
            return value.clone_state()
        if issubclass(kind, torch.jit.ScriptModule):
            return _script(value)
        if issubclass(kind, _NUMPY_GENERATORS):
            return copy.deepcopy(value)
        if kind is CellType:
            cell = CellType()
            self._pending_fills.append(partial(self._fill_cell, cell, value))
            return cell
        base = _builtin_base(kind)
        if issubclass(kind, partial):
            new = base.__new__(self._class(kind), value.func)
        elif base in (object, SimpleNamespace, _RANDOM_BASE, *_DICTS, list, deque, set, bytearray):
            new = base.__new__(self._class(kind))
        else:
            return _iterator(value) if hasattr(kind, "__next__") else value
        self._pending_fills.append(partial(self._fill, new, value, base))
        return new

    def _fill(self, new: Any, old: Any, base: Any) -> None:
        """Fill an empty copy, with the built-in base's methods and never a subclass's."""
        if base in _DICTS:
            items = [(self.copy(key), self.copy(item)) for key, item in list(base.items(old))]
            self._pending_inserts.append(partial(_insert, base, new, items))
        elif base is set:
            self._pending_inserts.append(
                partial(set.update, new, self._copy_items(set.__iter__(old)))
            )
        elif base in (list, bytearray):
            base.extend(new, self._copy_items(base.__iter__(old)))
        elif base is deque:
            deque.__init__(new, self._copy_items(deque.__iter__(old)), old.maxlen)
        elif isinstance(old, partial):
            state = (
                self.copy(old.func),
                self.copy(old.args),
                self._copy_attributes(old.keywords),
                None,
            )
            base.__setstate__(new, state)
        elif base is _RANDOM_BASE:
            base.setstate(new, base.getstate(old))
        self._fill_attributes(new, old)

    def _fill_attributes(self, new: Any, old: Any) -> None:
        kind: Any = type(old)
        if kind.__dictoffset__:
            attributes = self._copy_attributes(object.__getattribute__(old, "__dict__"))
            methods = self._redirected_methods(kind).items()
            bound = {name: MethodType(method, new) for name, method in methods}
            object.__getattribute__(new, "__dict__").update(bound | attributes)
        for slot in _slots(kind):
            with suppress(AttributeError):  # A slot may be empty.
                slot.__set__(new, self.copy(slot.__get__(old)))

    def _fill_cell(self, new: CellType, old: CellType) -> None:
        with suppress(ValueError):  # A variable may be unassigned.
            new.cell_contents = self.copy(old.cell_contents)

    def _copy_items(self, values: Iterator[Any]) -> list[Any]:
        # The list is made in one step, so another thread cannot change the container meanwhile.
        return [self.copy(value) for value in list(values)]

    def _copy_attributes(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self.copy(value) for name, value in list(dict.items(values))}

    def _immutable_collection(self, old: Any) -> Any:
        """A tuple or a frozenset, which is shared if all its items are."""
        base: Any = tuple if isinstance(old, tuple) else frozenset
        items = self._copy_items(base.__iter__(old))
        if all(new is item for new, item in zip(items, base.__iter__(old), strict=True)):
            return old
        kind: Any = type(old)
        if _builtin_base(kind) is not base:  # One of PyTorch's named results, as `max` gives.
            return kind(items)
        new = base.__new__(kind, items)
        self._pending_fills.append(partial(self._fill_attributes, new, old))
        return new

    def _bound_or_weak(self, old: Any) -> Any:
        """A bound method or a weak reference, which now leads to the copy of its object."""
        if type(old) is MethodType:
            return MethodType(self.copy(old.__func__), self.copy(old.__self__))
        if type(old) is BuiltinMethodType:
            owner = self.copy(old.__self__)
            return old if owner is old.__self__ else getattr(owner, old.__name__)
        if type(old) in _WEAK_REFERENCES:
            target = old()
            return old if target is None else type(old)(self.copy(target))
        try:
            return weakref.proxy(self.copy(old.__repr__.__self__))
        except ReferenceError:
            return old

    def _function(self, old: FunctionType) -> FunctionType:
        """A function, copied if it has state or if its globals must be redirected."""
        self.code.append(old)
        is_redirected = self._needs_redirecting(old)
        if not is_redirected and not _has_state(old):
            return old
        self.mutable.add(id(old))
        namespace = self._namespace(old.__globals__) if is_redirected else old.__globals__
        new = FunctionType(old.__code__, namespace, old.__name__, None, self.copy(old.__closure__))

        def fill() -> None:
            new.__defaults__ = self.copy(old.__defaults__)
            new.__kwdefaults__ = self.copy(old.__kwdefaults__)
            vars(new).update(self._copy_attributes(vars(old)))

        self._pending_fills.append(fill)
        return new

    def _needs_redirecting(self, function: FunctionType) -> bool:
        """Whether a function of the user's reads a global that must lead to a copy."""
        if not self._redirected or is_installed(function):
            return False
        return any(id(value) in self._redirected for value in References.of([function]).direct)

    def _namespace(self, old: dict[str, Any]) -> dict[str, Any]:
        """A function's globals, in which the names of the model's objects lead to their copies."""
        if id(old) not in self.pairs:
            new = dict(old)
            self.pairs[id(old)] = (old, new)

            def redirect() -> None:
                for name, value in list(new.items()):
                    is_code = type(value) is FunctionType and self._needs_redirecting(value)
                    if is_code or id(value) in self._redirected:
                        new[name] = self.copy(value)

            self._pending_fills.append(redirect)
        return self.pairs[id(old)][1]

    def _class(self, kind: type) -> type:
        """The class of a copy. It is a subclass only where a special method must be replaced."""
        if kind not in self._classes:
            self.code += kind.__mro__
            methods = self._redirected_methods(kind)
            special: dict[str, Any] = {n: m for n, m in methods.items() if n.startswith("__")}
            # A finaliser would close the files and delete the folders that the two share.
            if hasattr(kind, "__del__"):
                special["__del__"] = lambda _: None
            fields = {**special, "__module__": kind.__module__, "__slots__": ()}
            metaclass: Any = type(kind)
            self._classes[kind] = metaclass(kind.__name__, (kind,), fields) if special else kind
        return self._classes[kind]

    def _redirected_methods(self, kind: type) -> dict[str, FunctionType]:
        """Copies of the methods that would reach the original through a global name."""
        if kind not in self._methods:
            members = {n: m for owner in kind.__mro__[::-1] for n, m in vars(owner).items()}
            del members["__init__"]
            self._methods[kind] = {
                name: self.copy(member)
                for name, member in members.items()
                if type(member) is FunctionType and self._needs_redirecting(member)
            }
        return self._methods[kind]

    def _array(self, old: np.ndarray) -> np.ndarray:
        if old.nbytes > _LARGEST_ARRAY:
            view = np.ndarray.view(old)
            view.flags.writeable = False
            return view
        new = np.ndarray.copy(old, order="K")
        if old.dtype == object:
            for index, item in np.ndenumerate(old):
                new[index] = self.copy(item)
        return new

    def _tensor(self, old: torch.Tensor) -> torch.Tensor:
        """A tensor's copy on the CPU, in its subclass. Its attributes and hooks come later."""
        if torch.nn.parameter.is_lazy(old):
            raise JaxsegError(
                "The model has lazy layers, which have no weights yet. Call it once on a crop, or "
                "load its weights, first."
            )
        if old.is_meta or torch_private.is_fake(old):
            return old
        # Two tensors over the same values, as tied weights may be, stay so.
        key = identity(old) or id(old)
        if key not in self._values:
            self._values[key] = old.detach().to("cpu", copy=True)
        new = self._values[key].detach()
        if type(new) is not type(old):
            new = torch_private.as_class(new, type(old))
        if old.is_leaf:
            new.requires_grad_(old.requires_grad)
        else:
            new = self._connected(new, old)
        self._pending_fills.append(partial(self._fill_tensor, new, old))
        return new

    def _connected(self, new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
        """Give a tensor that was computed before the call a gradient to what it was computed from.

        It is not the true gradient, which no captured graph could follow either. It only lets the
        check of training see that the graph lacks one.
        """
        with torch.enable_grad():
            sums = [self.copy(leaf).sum() for leaf in torch_private.leaves_behind(old)]
            return new + sum((total - total.detach()).nan_to_num().to(new.dtype) for total in sums)

    def _fill_tensor(self, new: torch.Tensor, old: torch.Tensor) -> None:
        self._fill_attributes(new, old)
        if new.requires_grad:
            for hook in torch_private.gradient_hooks(old):
                new.register_hook(self.copy(hook))
            for hook in torch_private.accumulation_hooks(old):
                new.register_post_accumulate_grad_hook(self.copy(hook))


def _has_state(function: FunctionType) -> bool:
    """Whether a function has a closure, or mutable defaults or attributes.

    Any other is shared, so that `self.activation is F.relu` holds in the copy too.
    """
    if _is_published(function) and is_installed(function):
        return False
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    values = [*defaults, *vars(function).values()]
    return bool(function.__closure__) or any(type(value) not in _PLAIN for value in values)


def _is_published(function: Any) -> bool:
    """Whether a function can be imported by its name."""
    module = sys.modules.get(function.__module__)
    return getattr(module, getattr(function, "__name__", ""), None) is function


def identity(tensor: torch.Tensor) -> Any:
    """What two tensors have in common if they are the same values in memory. None if unknown."""
    if tensor.layout != torch.strided or not tensor.numel():
        return None
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


@cache
def _builtin_base(kind: Any) -> Any:
    """The class written in C that decides how an object lies in memory."""
    while kind.__flags__ & _HEAP_TYPE and not kind.__flags__ & _IMMUTABLE_TYPE:
        if type(vars(kind).get("__new__")) is BuiltinMethodType:
            break
        kind = kind.__base__
    return kind


_DICTS = (dict, OrderedDict, defaultdict)
_RANDOM_BASE = _builtin_base(random.Random)


@cache
def _slots(kind: type) -> list[Any]:
    owners = [owner for owner in kind.__mro__ if "__slots__" in vars(owner) or owner is defaultdict]
    members = [member for owner in owners for member in vars(owner).values()]
    return [member for member in members if type(member) is MemberDescriptorType]


def _insert(base: Any, table: Any, items: list[tuple[Any, Any]]) -> None:
    for key, item in items:
        base.__setitem__(table, key, item)


def _script(old: torch.jit.ScriptModule) -> torch.jit.ScriptModule:
    """Copy a TorchScript module, which keeps its state in C++, and copies it there."""
    with torch.no_grad():
        new = copy.deepcopy(old).to("cpu")
    for parameter, original in zip(new.parameters(), old.parameters(), strict=True):
        parameter.requires_grad_(original.requires_grad)
    return new


def _iterator(old: Any) -> Any:
    """Copy a counter or a cycle at its position. A file or a generator is shared instead."""
    try:
        return copy.copy(old)
    except TypeError:
        return old
