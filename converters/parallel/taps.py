"""The model's own code that the backward pass is to run, and the steps that it belongs to."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch.utils.hooks import RemovableHandle

from jaxseg.converters.parallel.tape import TensorLayout
from jaxseg.errors import JaxsegError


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

    layout: TensorLayout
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
    """A checkpointed call. PyTorch repeats it if a gradient reaches it, which updates norms."""

    steps: range
    call: Callable[[], Any]


def register(
    table: OrderedDict[int, Callable[..., Any]], hook: Callable[..., Any]
) -> RemovableHandle:
    """Add a hook to a table, and return the handle that removes it."""
    handle = RemovableHandle(table)
    table[handle.id] = hook
    return handle


class RecordedBackward:
    """Stands for an activation's `grad_fn`, on which `register_backward_hook` puts its hook."""

    next_functions = ()

    def __init__(self, activation: torch.Tensor) -> None:
        self._activation = weakref.ref(activation)

    def name(self) -> str:
        return "SpatialParallelBackward"

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        def with_output_alone(gradient: torch.Tensor) -> None:
            if hook((_NoInputGradient(),) * 3, (gradient,)) is not None:
                _NoInputGradient.refuse()

        activation = self._activation()
        assert activation is not None
        return activation.register_hook(with_output_alone)


class _NoInputGradient:
    """What such a hook gets for the gradients of the inputs of PyTorch's last kernel."""

    @staticmethod
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise JaxsegError(
            "Under SpatialParallel, a hook from register_backward_hook can only read its output's "
            "gradient. Use register_full_backward_hook."
        )

    __getattr__ = __torch_function__ = __mul__ = __rmul__ = __getitem__ = __neg__ = refuse
