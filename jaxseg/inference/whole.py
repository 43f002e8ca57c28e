"""The whole input in one program, split over the mesh."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxseg.engine.runtime import Runtime
from jaxseg.engine.weights import Weights
from jaxseg.sharding import transfer

Forward = Callable[[Sequence[jax.Array], jax.Array], jax.Array]


class WholeProgram:
    """`forward(weights, x)`, for one shape."""

    host_bytes = 0

    def __init__(
        self,
        forward: Forward,
        weights: Weights,
        x: jax.ShapeDtypeStruct,
        runtime: Runtime,
        halos: str,
    ) -> None:
        self._weights = weights
        self._mesh = runtime.mesh_for(x.shape)
        self.runtime = runtime

        def program(weights: Sequence[jax.Array], placed: jax.Array) -> jax.Array:
            y = forward(weights, transfer.trim(placed, x.shape))
            self.output = jax.ShapeDtypeStruct(y.shape, y.dtype)
            return transfer.pad(y)

        arguments = weights.shapes(self._mesh), transfer.padded(x.shape, x.dtype, self._mesh)
        jitted = jax.jit(program, keep_unused=True)
        self.executable = runtime.lower(jitted, arguments, self._mesh, halos)

    @property
    def bytes_per_device(self) -> int:
        return self.executable.bytes_per_device

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return transfer.fetch(self.on_devices(transfer.place(x, self._mesh)), self.output.shape)

    def on_devices(self, placed: jax.Array) -> jax.Array:
        """Start it. The input and the result are padded, as `transfer` has them."""
        return self.executable.compiled(self._weights.on(self._mesh), placed)
