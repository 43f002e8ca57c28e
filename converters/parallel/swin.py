"""Swin blocks inside a recording. Their own code would gather, so their stand-ins run instead."""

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
    """Lead the `forward` of each such class here. A thread that is not recording gets its own."""
    for kind in set(map(type, module.modules())):
        for owner in kind.__mro__:
            key = owner.__module__.partition(".")[0], owner.__name__
            with _lock:
                if key in STAND_INS and owner not in _intercepted and "forward" in vars(owner):
                    _intercepted.add(owner)
                    owner.forward = _with_stand_in(owner.forward)  # type: ignore[attr-defined]


def _with_stand_in(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def choose(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        recorder = this_thread.recorder
        if recorder is None or "_is_twin" in vars(block) or _is_watched(block):
            return forward(block, *args, **kwargs)
        with recorder.paused():
            stand_in = registry.for_block(block)
        if stand_in is None:
            return forward(block, *args, **kwargs)
        twin = _twin(block)
        vars(twin)["_is_twin"] = True
        stand_in.install(twin)
        return twin.forward(*args, **kwargs)

    return choose


def _is_watched(block: nn.Module) -> bool:
    """Whether a part has a hook or code of its own, which a stand-in might pass by."""
    parts = [part for part in block.modules() if part is not block]
    return any(torch_private.has_forward_hooks(part) or "forward" in vars(part) for part in parts)


def _twin(module: nn.Module) -> nn.Module:
    """A module with the same tensors and layers, which a stand-in may change."""
    children = child_table(module)
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    torch_private.set_children(
        twin,
        {name: _twin(c) if c is not None and child_table(c) else c for name, c in children.items()},
    )
    return twin
