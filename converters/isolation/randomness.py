"""Random numbers for the thread that converts a model, apart from those of every other thread.

PyTorch, NumPy and Python each have one generator for the whole process. Seeding or restoring it
would repeat the numbers of a loader in another thread, and that loader's draws would upset a
comparison. So this thread's draws are led to generators of its own, and those three are left alone.
"""

import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch

from jaxseg.converters import torch_private

# A captured graph would hold the numbers from these classes of generator as constants.
PYTHON_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


@dataclass(frozen=True)
class Generators:
    """What one thread draws from in place of the process's generators."""

    python: random.Random
    numpy: np.random.RandomState
    torch: torch.Generator


_current: ContextVar[Generators | None] = ContextVar("generators", default=None)
_is_converting: ContextVar[bool] = ContextVar("is_converting", default=False)
_one_conversion = threading.Lock()


@contextmanager
def converting() -> Iterator[None]:
    """Wait for any other thread's conversion to end, and make `seeded` ready.

    Export changes PyTorch's global state, so only one thread may do it at a time.
    """
    if _is_converting.get():
        yield
        return
    with _one_conversion, ExitStack() as undo:
        undo.callback(_is_converting.reset, _is_converting.set(True))
        undo.enter_context(mock.patch.object(torch.random, "default_generator", _TorchGenerator()))
        for namespace, name, library in _drawing_functions():
            undo.callback(namespace.__setitem__, name, namespace[name])
            namespace[name] = _redirected(namespace[name], library)
        yield


@contextmanager
def seeded(seed: int = 0, *, has_data: bool = True) -> Iterator[Generators]:
    """Draw the same random numbers each time, in this thread alone.

    Args:
        seed: Decides the numbers.
        has_data: False under export, where PyTorch's ops draw nothing.
    """
    generators = Generators(
        random.Random(seed), np.random.RandomState(seed), torch.Generator().manual_seed(seed)
    )
    with converting(), ExitStack() as undo:
        undo.callback(_current.reset, _current.set(generators))
        if has_data:
            undo.enter_context(torch_private.DrawingFrom(generators.torch))
        yield generators


def python_state(others: Iterable[Any]) -> list[bytes]:
    """A value that changes when this thread draws in Python or NumPy, or from one of `others`."""
    generators = _current.get()
    assert generators is not None
    states = [_state(generator) for generator in (generators.python, generators.numpy, *others)]
    return [pickle.dumps(state) for state in states]


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


class _TorchGenerator:
    """Stands where `manual_seed`, `fork_rng` and `checkpoint` look for the CPU's generator."""

    def __getattr__(self, name: str) -> Any:
        generators = _current.get()
        return getattr(generators.torch if generators else torch.default_generator, name)


def _drawing_functions() -> Iterator[tuple[dict[str, Any], str, str]]:
    """Each global name for a function such as `random.random`: its namespace, name and library.

    `from random import random` makes another name, so all modules are searched.
    """
    owners = {"python": random.random.__self__, "numpy": np.random.rand.__self__}  # type: ignore[attr-defined]
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType):
            continue
        namespace = object.__getattribute__(module, "__dict__")
        for name, value in list(namespace.items()):
            if type(value) in (MethodType, BuiltinMethodType):
                for library, owner in owners.items():
                    if value.__self__ is owner:
                        yield namespace, name, library
    # This one is a plain function, and no method of NumPy's generator.
    yield vars(np.random), "seed", "numpy"


def _redirected(function: Callable[..., Any], library: str) -> Callable[..., Any]:
    """A function that draws from this thread's generator under `seeded`, and as usual elsewhere."""

    @wraps(function)
    def draw(*args: Any, **kwargs: Any) -> Any:
        generators = _current.get()
        if generators is None:
            return function(*args, **kwargs)
        return getattr(getattr(generators, library), function.__name__)(*args, **kwargs)

    return draw
