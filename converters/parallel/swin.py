"""Swin blocks inside a recording. Their own code would gather, so their stand-ins run instead.

The stand-ins are capture's (see `compat.swin`). One is installed on a shallow copy of the block at
each call, so the user's module is never changed.
"""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn

from jaxseg.converters.compat import registry
from jaxseg.converters.compat.swin import STAND_INS
from jaxseg.converters.parallel import torch_private
from jaxseg.converters.parallel.activation import this_thread
from jaxseg.converters.torch_private import child_table

_intercepted: set[type] = set()
_lock = threading.Lock()


def intercept(module: nn.Module) -> None:
    """Patch the `forward` of each class in the module that has a stand-in.

    A thread that is not recording still gets the class's own.
    """
    for kind in set(map(type, module.modules())):
        for owner in kind.__mro__:
            key = owner.__module__.partition(".")[0], owner.__name__
            with _lock:
                if key in STAND_INS and owner not in _intercepted and "forward" in vars(owner):
                    _intercepted.add(owner)
                    owner.forward = _with_stand_in(owner.forward)  # type: ignore[attr-defined]


def _with_stand_in(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A `forward` that runs the block's stand-in during a recording, where it may."""

    @wraps(forward)
    def choose(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        recorder = this_thread.recorder
        if recorder is None or "_has_stand_in" in vars(block) or _has_custom_code(block):
            return forward(block, *args, **kwargs)
        with recorder.paused():
            stand_in = registry.for_block(block)
        if stand_in is None:
            return forward(block, *args, **kwargs)
        copy = _shallow_copy(block)
        vars(copy)["_has_stand_in"] = True
        stand_in.install(copy)
        return copy.forward(*args, **kwargs)

    return choose


def _has_custom_code(block: nn.Module) -> bool:
    """Whether a submodule has a hook or a `forward` of its own, which a stand-in might skip."""
    submodules = [submodule for submodule in block.modules() if submodule is not block]
    return any(
        torch_private.has_forward_hooks(submodule) or "forward" in vars(submodule)
        for submodule in submodules
    )


def _shallow_copy(module: nn.Module) -> nn.Module:
    """A module with the same tensors and layers, which a stand-in may change."""
    children = child_table(module)
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    torch_private.set_children(
        copy,
        {
            name: _shallow_copy(c) if c is not None and child_table(c) else c
            for name, c in children.items()
        },
    )
    return copy
