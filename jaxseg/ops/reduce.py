"""Reductions over space. They work on the axes in place, because flattening them gathers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.ops.numerics import widened
from jaxseg.ops.record import op
from jaxseg.ops.rows import RowMap
from jaxseg.sharding.annotate import axis_names, constrain, shard_counts
from jaxseg.sharding.halo import deal, on_blocks, own


@op
def reduce_space(x: jax.Array, *, axes: tuple[int, ...], how: str) -> jax.Array:
    """The "sum", "mean", "max" or "min" over some spatial axes, which stay with extent 1."""
    if how in ("max", "min"):
        return constrain(getattr(jnp, how)(x, axes, keepdims=True))
    total = getattr(jnp, how)(widened(x), axes, keepdims=True)
    return constrain(total.astype(x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32))


@op
def moments(x: jax.Array) -> jax.Array:
    """Each example's mean and variance over space, side by side along the channels.

    It takes two passes: E[x²] - E[x]² is tens of percent off when the mean is large.
    """
    axes = tuple(range(1, x.ndim - 1))
    mean = jnp.mean(widened(x), axes, keepdims=True)
    # The variance is flat in the mean, so its gradient need not pass through it.
    variance = jnp.mean(jnp.square(x - jax.lax.stop_gradient(mean)), axes, keepdims=True)
    return constrain(jnp.concatenate([mean, variance], axis=-1))


@op
def project(x: jax.Array, *, tables: tuple[RowMap, ...]) -> jax.Array:
    """Apply to each spatial axis a row map with few rows and many taps, as a matrix."""
    counts = shard_counts(x.ndim)
    # Left to itself, XLA gathers the map when its size does not divide the mesh.
    axes = [name for name, count in zip(axis_names(x.ndim), counts, strict=True) if count > 1]

    def work(blocks: Sequence[jax.Array]) -> jax.Array:
        mine = [
            own(deal(dense(table, x.shape[axis]).T, counts[axis], 0), axis, x.ndim).T
            for axis, table in enumerate(tables, start=1)
        ]
        y = jax.lax.psum(contract(blocks[0], mine), tuple(a for a in axes if a != "batch"))
        for axis, table in enumerate(tables, start=1):
            rows = own(deal(np.arange(len(table.index)), counts[axis]), axis, x.ndim)
            y = jnp.take(y, rows, axis, mode="clip")
        return y.astype(x.dtype)

    return on_blocks(work, [len(table.index) for table in tables], [x])


def dense(rows: RowMap, extent: int) -> np.ndarray:
    """A row map as a matrix of shape `(rows, extent)`."""
    assert rows.weight is not None
    matrix = np.zeros((len(rows.index), extent))
    np.add.at(matrix, (np.arange(len(matrix))[:, None], rows.index), rows.weight)
    return matrix


def contract(x: jax.Array, matrices: Sequence[Any]) -> jax.Array:
    """Multiply each spatial axis by its matrix, in at least float32."""
    x = widened(x)
    # Last axis first, so that a split along the first is summed when least is left.
    for axis, matrix in reversed(list(enumerate(matrices, start=1))):
        x = jnp.tensordot(x, jnp.asarray(matrix, x.dtype), (axis, 1), precision="highest")
        x = jnp.moveaxis(x, -1, axis)
    return x
