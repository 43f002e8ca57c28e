"""A network's weights, with a whole copy on each device."""

from collections.abc import Sequence

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxseg.sharding.transfer import replicated


class Weights:
    """They go to the devices only when a program runs, so described GPUs can be planned for."""

    def __init__(self, arrays: Sequence[jax.Array]) -> None:
        self._arrays = list(arrays)
        self._placed: dict[Mesh, list[jax.Array]] = {}
        self.nbytes = sum(array.size * array.dtype.itemsize for array in arrays)

    def shapes(self, mesh: Mesh | None = None) -> list[jax.ShapeDtypeStruct]:
        sharding = None if mesh is None else NamedSharding(mesh, PartitionSpec())
        return [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in self._arrays]

    def on(self, mesh: Mesh) -> list[jax.Array]:
        """A new mesh over the same devices shares their buffers."""
        if mesh not in self._placed:
            self._placed[mesh] = replicated(next(iter(self._placed.values()), self._arrays), mesh)
        return self._placed[mesh]
