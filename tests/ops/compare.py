"""One check for every op: sharded output and gradients against a reference, and no gathers."""

import contextlib
import math

import jax
import numpy as np

import jaxseg
from jaxseg.ops import record
from jaxseg.sharding import transfer
from tests.helpers import error, gathered, picture

try:
    import torch

    from tests.torch_helpers import from_torch, to_torch
except ImportError:
    torch = None


def run(fn, x, weights, cotangent, mesh):
    """The output, the gradients and the compiled program, with shards placed as users' are."""

    def step(x_placed, weights, placed):
        y, backward = jax.vjp(fn, transfer.trim(x_placed, x.shape), *weights)
        dx, *others = backward(transfer.trim(placed, y.shape))
        return transfer.pad(y), transfer.pad(dx), others

    with jax.set_mesh(mesh):
        arguments = transfer.place(x, mesh), weights, transfer.place(cotangent, mesh)
        compiled = jax.jit(step).lower(*arguments).compile()
        y, dx, others = compiled(*arguments)
    return [transfer.fetch(y, cotangent.shape), transfer.fetch(dx, x.shape), *others], compiled


def reference(ours, theirs, x, weights, cotangent):
    """PyTorch's values, in float64. Without PyTorch, those of one device."""
    if torch is None:
        with record.forms("never"):
            return run(ours, x, weights, cotangent, jaxseg.make_mesh(height=1))[0]
    inputs = [t.double().requires_grad_() for t in (to_torch(x), *map(torch.tensor, weights))]
    y = theirs(*inputs)
    dx, *others = torch.autograd.grad(y, inputs, to_torch(cotangent).double())
    return [from_torch(y), from_torch(dx), *others]


def check(ours, theirs, shape, mesh, weight_shapes=(), forms=None, x=None, limit=1e-5):
    """`ours` takes channels last, and `theirs` first. Both then take the weights."""
    rng = np.random.default_rng(0)
    x = picture(shape) if x is None else x
    weights = [rng.standard_normal(s).astype(np.float32) for s in weight_shapes]
    cotangent = picture(jax.eval_shape(ours, x, *weights).shape, 1)
    expected = reference(ours, theirs, x, weights, cotangent)
    with record.forms(forms) if forms else contextlib.nullcontext():
        actual, compiled = run(ours, x, weights, cotangent, jaxseg.make_mesh(**mesh))
    errors = [error(*pair) for pair in zip(actual, expected, strict=True)]
    assert max(errors) <= limit, errors
    # A tiny map may be gathered.
    assert gathered(compiled, math.inf if math.prod(shape[1:-1]) <= 1024 else 1) == []
