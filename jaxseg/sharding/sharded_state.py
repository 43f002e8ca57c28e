"""Weights and optimiser state on the devices: whole on each, or sharded over all of them.

A sharded array is split along its longest axis. It is stored padded, as in `transfer`,
so any size suits any number of devices, and every mesh over those devices stores it alike.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxseg.sharding.transfer import fetch

# Smaller arrays save less than their exchange costs.
_WORTH_SPLITTING = 1024


@dataclass(frozen=True)
class ShardedState:
    """How a tree of arrays is held on the devices.

    Attributes:
        shapes: The same tree, with the arrays' real shapes and types.
        split: Whether the large arrays are sharded. If not, every device has all of each.
    """

    shapes: Any
    mesh: Mesh
    split: bool

    def stored(self) -> Any:
        """The shapes and shardings between programs."""
        return jax.tree.map(self._stored, self.shapes)

    def shardings(self) -> Any:
        return jax.tree.map(lambda stored: stored.sharding, self.stored())

    def bytes_per_device(self) -> int:
        return sum(
            math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
            for array in jax.tree.leaves(self.stored())
        )

    def place(self, tree: Any) -> Any:
        """Put a tree from the host on the devices. A program may overwrite the copies."""

        def put(array: Any, stored: jax.ShapeDtypeStruct) -> jax.Array:
            whole = np.asarray(array, stored.dtype)
            whole = whole if whole.shape == stored.shape else np.pad(whole, _gaps(whole, stored))
            return jax.make_array_from_callback(
                stored.shape, stored.sharding, lambda index: np.array(whole[index])
            )

        return jax.tree.map(put, tree, self.stored())

    def fetch(self, tree: Any) -> Any:
        """Bring a tree to the host, on every host, without the padding."""
        return jax.tree.map(lambda array, real: fetch(array, real.shape), tree, self.shapes)

    def trim(self, tree: Any) -> Any:
        """Inside jit, the arrays at their real shapes."""

        def cut(array: jax.Array, real: Any) -> jax.Array:
            return self.constrain(jax.lax.slice(array, (0,) * array.ndim, real.shape))

        return jax.tree.map(cut, tree, self.shapes) if self.split else tree

    def pad(self, tree: Any) -> Any:
        """Inside jit, the arrays as they are stored."""

        def grown(array: jax.Array, stored: jax.ShapeDtypeStruct) -> jax.Array:
            gaps = _gaps(array, stored)
            return jnp.pad(self.constrain(array), gaps) if array.shape != stored.shape else array

        return jax.tree.map(grown, tree, self.stored())

    def constrain(self, array: jax.Array) -> jax.Array:
        """Inside jit, hold an array as one of its shape is stored."""
        if not self.split:
            return array
        return jax.lax.with_sharding_constraint(array, self._stored(array).sharding)

    def _stored(self, real: Any) -> jax.ShapeDtypeStruct:
        shape = list(real.shape)
        spec = PartitionSpec()
        if self.split and real.size >= _WORTH_SPLITTING and max(shape) >= self.mesh.size > 1:
            axis = int(np.argmax(shape))
            shape[axis] += -shape[axis] % self.mesh.size
            spec = PartitionSpec(*[None] * axis, self.mesh.axis_names)
        return jax.ShapeDtypeStruct(shape, real.dtype, sharding=NamedSharding(self.mesh, spec))


def _gaps(array: Any, stored: jax.ShapeDtypeStruct) -> list[tuple[int, int]]:
    return [(0, want - have) for want, have in zip(stored.shape, array.shape, strict=True)]
