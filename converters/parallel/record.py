"""What an activation stands for: a step of a segment at first, and then an ordinary tensor."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from jaxseg.converters.capture.functionalize import Cell
from jaxseg.converters.parallel import torch_private
from jaxseg.converters.parallel.tape import TensorLayout
from jaxseg.errors import JaxsegError

# The segment's type is a parameter, because `segment` imports this module.
SegmentT = TypeVar("SegmentT")


class ActivationRecord(Generic[SegmentT]):
    """The state of one activation, kept apart because a tensor's own attributes are the user's.

    Attributes:
        cell: Points to the step that gives its present value.
        owner_layout: The layout of the tensor whose memory it shares, or its own.
        tensor: Its value with its history, once that has been used outside the recording.
        version: What that tensor's version was then.
        gradients: After `retain_grad`, what each backward pass has brought.
        grad_fn: What stands for its node of the autograd graph, once that is asked for.
        has_lost_history: Whether `tensor` gets only a part of its gradient, as a view does that
            was read before its segment was cut.
    """

    def __init__(
        self, segment: SegmentT, cell: Cell, layout: TensorLayout, owner_layout: TensorLayout
    ) -> None:
        self._kept_alive: SegmentT | None = segment
        self._segment: Callable[[], SegmentT | None] = weakref.ref(segment)
        self.cell = cell
        self.layout = layout
        self.owner_layout = owner_layout
        self.tensor: torch.Tensor | None = None
        self.version = 0
        self.gradients: list[torch.Tensor] | None = None
        self.grad_fn: Any = None
        self.has_lost_history = False

    @property
    def segment(self) -> SegmentT | None:
        """Its segment. None once `tensor` is all that is left, as it is after a write to that."""
        if self.tensor is not None and torch_private.version(self.tensor) != self.version:
            self.become(self.tensor)
        return self._segment()

    def require_complete_gradient(self) -> None:
        """Refuse to give a gradient that would be incomplete."""
        if self.has_lost_history:
            raise JaxsegError(
                "SpatialParallel cannot give the gradient of this view, since an op has run whole "
                "in PyTorch after its first use. Call retain_grad() on it as soon as it is made."
            )

    def release(self) -> None:
        """No longer keep the segment alive."""
        self._kept_alive = None

    def become(self, tensor: torch.Tensor) -> None:
        """Leave the segment, and from now on stand for an ordinary tensor."""
        self.tensor = tensor
        self._kept_alive = None
        self._segment = lambda: None
