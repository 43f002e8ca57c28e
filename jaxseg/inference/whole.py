"""The whole input in one program, split over the mesh."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxseg.inference.network import Network
from jaxseg.sharding import transfer
from jaxseg.sharding.collectives import bytes_per_device

Forward = Callable[[Sequence[jax.Array], jax.Array], jax.Array]


class Whole:
    """Compiles `forward(weights, x)` for one shape and mesh, and runs it."""

    host_bytes = 0

    def __init__(
        self, network: Network, forward: Forward, x: jax.ShapeDtypeStruct, mesh: Mesh
    ) -> None:
        self.network, self.mesh = network, mesh

        def program(weights: Sequence[jax.Array], placed: jax.Array) -> jax.Array:
            y = forward(weights, transfer.trim(placed, x.shape))
            self.output = jax.ShapeDtypeStruct(y.shape, y.dtype)
            return transfer.pad(y)

        with network.tracing(mesh):
            arguments = network.weight_shapes(mesh), transfer.padded(x.shape, x.dtype, mesh)
            self.lowered = jax.jit(program, keep_unused=True).lower(*arguments)

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self.network.compile(self.lowered, self.mesh)

    @cached_property
    def bytes_per_device(self) -> int:
        return bytes_per_device(self.compiled)

    def __call__(self, x: np.ndarray) -> Any:
        y = self.compiled(self.network.weights(self.mesh), transfer.place(x, self.mesh))
        return transfer.fetch(y, self.output.shape)
