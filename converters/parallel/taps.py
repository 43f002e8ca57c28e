"""The model's own code that the backward pass is to run, and the steps that it belongs to."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from jaxseg.converters.parallel.tape import Layout


@dataclass(eq=False)
class Tap:
    """What happens to the gradient that arrives at one step, in this order.

    Attributes:
        hooks: Each may give another gradient in its place.
        observers: Each is shown the result.
        backward: For the result of an `autograd.Function`, gives the gradient of each of the
            step's further inputs.
        is_spent: Whether a backward pass has run this, and has freed it.
    """

    layout: Layout
    device: torch.device
    hooks: OrderedDict[int, Callable[..., Any]] = field(default_factory=OrderedDict)
    observers: OrderedDict[int, Callable[..., Any]] = field(default_factory=OrderedDict)
    backward: Callable[[torch.Tensor], list[torch.Tensor | None]] | None = None
    is_spent: bool = False

    @property
    def has_code(self) -> bool:
        return bool(self.hooks or self.backward or self.is_spent)


@dataclass(frozen=True)
class Repeat:
    """A checkpoint. PyTorch calls it again if a gradient reaches its steps, which updates norms."""

    steps: range
    call: Callable[[], Any]


def register(
    table: OrderedDict[int, Callable[..., Any]], hook: Callable[..., Any]
) -> RemovableHandle:
    handle = RemovableHandle(table)
    table[handle.id] = hook
    return handle
