"""A segment's place in PyTorch's autograd graph.

One node takes all the leaves that need a gradient, and gives a token. Each value that leaves the
segment hangs from that token by a node of its own, whenever it is first used. In a backward pass,
those nodes only hand their gradients in. Autograd runs the first node after all of them, so one
program gets every gradient at once, and a hook sees its activation's whole gradient.

    leaves ──▶ _FromLeaves ──▶ token ──▶ _ToValue ──▶ an output
                                    └──▶ _ToValue ──▶ another
"""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from jaxseg.converters.parallel import torch_private
from jaxseg.errors import JaxsegError

SECOND_BACKWARD = (
    "Trying to backward through the graph a second time, after SpatialParallel has freed its "
    "activations. Give the first backward pass retain_graph=True."
)


class Differentiable(Protocol):
    def backward(self, cotangents: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """The gradients of the leaves, from those of other steps. Both are by step."""


class Junction:
    """Joins a segment to autograd's graph, with the one node that takes its leaves.

    Attributes:
        anchor: Asking autograd for this tensor's gradient makes it run the node.
    """

    def __init__(
        self, segment: Differentiable, leaves: Mapping[int, torch.Tensor], device: torch.device
    ) -> None:
        self._inbox = _Inbox(weakref.ref(segment), list(leaves))
        self.anchor = torch.zeros((), device=device, requires_grad=True)
        self._token = _FromLeaves.apply(self._inbox, self.anchor, *leaves.values())
        self._links: weakref.WeakSet[_Link] = weakref.WeakSet()

    def attach(self, tensor: torch.Tensor, number: int, keeps_alive: bool) -> torch.Tensor:
        """Give a tensor the history of a step's value.

        If it `keeps_alive`, the segment stays until a backward pass has come this way, as saved
        tensors do.
        """
        link = _Link(self._inbox, number, self._inbox.segment() if keeps_alive else None)
        self._links.add(link)
        return _ToValue.apply(link, self._token, [tensor])

    @property
    def awaits_backward(self) -> bool:
        """Whether some value of the segment still expects a backward pass."""
        return any(link.kept_alive is not None for link in self._links)


@dataclass
class _Inbox:
    """Collects the gradients that the `_ToValue` nodes hand in.

    Attributes:
        segment: The segment, held weakly.
        leaves: The steps of its leaves, in the order in which `_FromLeaves` took them.
        passes: For each backward pass under way, the segment and the gradients so far, by step.
    """

    segment: "weakref.ref[Differentiable]"
    leaves: list[int]
    passes: dict[int, tuple[Differentiable, dict[int, torch.Tensor]]] = field(default_factory=dict)


@dataclass(eq=False)
class _Link:
    """Leads from one step's value back to its segment.

    Attributes:
        kept_alive: The segment, for as long as this link must keep it alive.
        is_spent: Whether a backward pass has come this way without `retain_graph`.
    """

    inbox: _Inbox
    number: int
    kept_alive: Differentiable | None
    is_spent: bool = False

    def hand_in(self, cotangent: torch.Tensor) -> None:
        """Add a gradient to what this backward pass has for the step."""
        segment = self.inbox.segment()
        if segment is None or self.is_spent:
            raise RuntimeError(SECOND_BACKWARD)
        passes = self.inbox.passes
        cotangents = passes.setdefault(torch_private.backward_pass_id(), (segment, {}))[1]
        earlier = cotangents.get(self.number)
        cotangents[self.number] = cotangent if earlier is None else earlier + cotangent


class _ToValue(torch.autograd.Function):
    """The node of one value. The tensor comes in a list, so that autograd sees no input in it."""

    @staticmethod
    def forward(ctx: Any, link: _Link, token: torch.Tensor, boxed: list[torch.Tensor]) -> Any:
        ctx.link = link
        ctx.device = token.device
        ctx.set_materialize_grads(False)
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise JaxsegError(
                "SpatialParallel has no double backward (create_graph=True). Compute that term "
                "with the unwrapped model, on a crop that fits."
            )
        if cotangent is not None:
            ctx.link.hand_in(cotangent)
        if not torch_private.is_graph_retained():
            ctx.link.kept_alive = None
            ctx.link.is_spent = True
        return None, torch.zeros((), device=ctx.device), None


class _FromLeaves(torch.autograd.Function):
    """The node of the leaves. Its backward pass runs the segment's."""

    @staticmethod
    def forward(ctx: Any, inbox: _Inbox, anchor: torch.Tensor, *leaves: torch.Tensor) -> Any:
        ctx.inbox = inbox
        return torch.zeros_like(anchor)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        inbox: _Inbox = ctx.inbox
        gradients = {}
        if handed_in := inbox.passes.pop(torch_private.backward_pass_id(), None):
            segment, cotangents = handed_in
            gradients = segment.backward(cotangents)
        if len(gradients) < len(inbox.leaves):
            for number, (node, _) in zip(inbox.leaves, ctx.next_functions[1:], strict=True):
                if number not in gradients and hasattr(node, "variable"):
                    torch_private.spare_hooks_from_none(node.variable)
        return None, None, *map(gradients.get, inbox.leaves)


OWN_FUNCTIONS = (_ToValue, _FromLeaves)
