"""Ops of jaxseg's own that mark places in an exported graph. They never run on real tensors."""

import json
from collections.abc import Sequence
from typing import Any

import torch

from jaxseg.converters.torch_private import SYMBOLIC, tree_map

_LIBRARY = torch.library.Library("jaxseg", "FRAGMENT")


def _define(signature: str, shaped_like: Any) -> Any:
    name = _LIBRARY.define(signature)
    _LIBRARY.impl(name, shaped_like, "CompositeImplicitAutograd")
    return getattr(torch.ops.jaxseg, name).default


def _needing_gradient(y: torch.Tensor) -> torch.Tensor:
    return y.detach().requires_grad_(y.is_floating_point()).clone()


def _needs_gradient(xs: Sequence[torch.Tensor]) -> bool:
    return (
        torch.is_grad_enabled() and xs[0].is_floating_point() and any(x.requires_grad for x in xs)
    )


# The gradient that will arrive at `y`.
cotangent = _define("cotangent(Tensor y) -> Tensor", lambda y: torch.empty_like(y))
# `y`, whose gradient goes to `inputs` as `gradients`, which were computed from `cotangent`.
with_gradient = _define(
    "with_gradient(Tensor y, Tensor cotangent, Tensor[] inputs, Tensor[] gradients) -> Tensor",
    lambda y, *_: _needing_gradient(y),
)
# An input of the model, as `number` counts them. Export itself is given only the image `x`, so that
# every size is in terms of that one's.
model_input = _define(
    "model_input(Tensor x, int number, SymInt[] shape, ScalarType dtype) -> Tensor",
    lambda x, number, shape, dtype: x.new_empty(shape, dtype=dtype),
)
# An op, given as JSON, in which export would fix the symbolic `numbers` or be lost in them.
open_call = _define(
    "open_call(Tensor[] xs, str call, Scalar[] numbers, SymInt[] shape) -> Tensor",
    lambda xs, call, numbers, shape: (
        xs[0].new_empty(shape).requires_grad_(_needs_gradient(xs)).clone()
    ),
)


def call_with_open_sizes(
    op: str, x: torch.Tensor, args: list[Any], shape: Sequence[Any], **kwargs: Any
) -> torch.Tensor:
    """Record `op(*args, **kwargs)`, whose result has `shape` and the type of `x`."""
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
    return open_call(xs, call, numbers, list(shape))


def opened(xs: Any, call: str, numbers: Sequence[Any], shape: Any) -> dict[str, Any]:
    """The `op`, `args` and `kwargs` of a recorded `open_call`."""

    def decode(entry: dict[str, Any]) -> Any:
        if "x" in entry:
            return xs[entry["x"]]
        return numbers[entry["number"]] if "number" in entry else entry

    return dict(json.loads(call, object_hook=decode))
