"""PyTorch ops of jaxseg's own, which mark places in an exported graph.

Export records each as one node, and `capture/to_json.py` turns that into the stored graph's form.
They never run on real tensors, so their implementations only make a result of the right shape.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jaxseg.converters.torch_private import SYMBOLIC, tree_map

_LIBRARY = torch.library.Library("jaxseg", "FRAGMENT")


def _define(signature: str, shaped_like: Callable[..., torch.Tensor]) -> Any:
    """Register an op, with a function that gives a tensor of its result's shape and type."""
    name = _LIBRARY.define(signature)
    # Export keeps such an op as one node, since jaxseg never asks it to decompose any.
    _LIBRARY.impl(name, shaped_like, "CompositeImplicitAutograd")
    return getattr(torch.ops.jaxseg, name).default


def _differentiable_copy(y: torch.Tensor) -> torch.Tensor:
    """It is cloned because autograd forbids writing in place to a leaf."""
    return y.detach().requires_grad_(y.is_floating_point()).clone()


def _needs_gradient(xs: Sequence[torch.Tensor]) -> bool:
    return (
        torch.is_grad_enabled() and xs[0].is_floating_point() and any(x.requires_grad for x in xs)
    )


# These two put a model's own backward code in the graph, beside its forward code:
#
#     y = forward(x)
#     dy = cotangent(y)  # It stands for the gradient that will arrive at `y`.
#     dx = backward(dy)
#     y = with_gradient(y, dy, [x], [dx])  # It equals `y`, and hands `dx` back to `x`.
cotangent = _define("cotangent(Tensor y) -> Tensor", lambda y: torch.empty_like(y))
with_gradient = _define(
    "with_gradient(Tensor y, Tensor cotangent, Tensor[] inputs, Tensor[] gradients) -> Tensor",
    lambda y, *_: _differentiable_copy(y),
)
# This is the model's input at position `number`. Export itself is given only the image `x`, so that
# every size is in terms of the image's.
model_input = _define(
    "model_input(Tensor x, int number, SymInt[] shape, ScalarType dtype) -> Tensor",
    lambda x, number, shape, dtype: x.new_empty(shape, dtype=dtype),
)
# This stands for any op, given as JSON. It hides the op from export, which would fix the symbolic
# `numbers` to plain ones, or take too long to reason about them.
opaque_call = _define(
    "opaque_call(Tensor[] xs, str call, Scalar[] numbers, SymInt[] shape) -> Tensor",
    lambda xs, call, numbers, shape: (
        xs[0].new_empty(shape).requires_grad_(_needs_gradient(xs)).clone()
    ),
)


def record_opaque_call(
    op: str, x: torch.Tensor, args: list[Any], shape: Sequence[Any], **kwargs: Any
) -> torch.Tensor:
    """Record `op(*args, **kwargs)` without export looking inside, so its sizes stay symbolic.

    Args:
        op: The op's name in the stored graph.
        x: A tensor with the result's dtype and device. It need not be among `args`.
        args: The op's arguments, which may hold tensors and symbolic numbers.
        shape: The result's shape.
        **kwargs: Its keyword arguments, which must be plain JSON.
    """
    numbers: list[Any] = []
    xs = [x]

    def encode(value: Any) -> Any:
        if value is x:
            return {"x": 0}
        if isinstance(value, torch.Tensor):
            xs.append(value)
            return {"x": len(xs) - 1}
        if isinstance(value, SYMBOLIC):
            numbers.append(value)
            return {"number": len(numbers) - 1}
        return value

    call = json.dumps({"op": op, "args": tree_map(encode, args), "kwargs": kwargs})
    return opaque_call(xs, call, numbers, list(shape))


def decode_opaque_call(xs: Any, call: str, numbers: Sequence[Any], shape: Any) -> dict[str, Any]:
    """The `op`, `args` and `kwargs` of a recorded `opaque_call`, given that node's arguments."""

    def decode(entry: dict[str, Any]) -> Any:
        if "x" in entry:
            return xs[entry["x"]]
        return numbers[entry["number"]] if "number" in entry else entry

    return dict(json.loads(call, object_hook=decode))
