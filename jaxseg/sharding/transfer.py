"""Moving arrays between the host and the mesh shard by shard, at sizes that need not divide it.

JAX refuses uneven shards at a jit boundary. So an array is padded as it is placed, `trim` cuts
the padding off inside the jit before the network sees it, and `pad` adds it back to the result.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxseg._utils import private_jax
from jaxseg.sharding.annotate import axis_names, constrain, shard_counts, spec_for
from jaxseg.sharding.halo import pad_to_shards


@dataclass(frozen=True)
class OnMesh:
    """A map on the devices, with its real shape. `np.asarray` fetches it."""

    data: jax.Array
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(fetch(self.data, self.shape), dtype)


def padded(shape: Sequence[int], dtype: Any, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """The shape and sharding that `place` gives a channels-last array."""
    counts = [mesh.shape.get(name, 1) for name in axis_names(len(shape))]
    grown = [extent + -extent % count for extent, count in zip(shape, counts, strict=True)]
    return jax.ShapeDtypeStruct(grown, dtype, sharding=NamedSharding(mesh, spec_for(counts)))


def whole(shape: Sequence[int], dtype: Any, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """The shape and sharding that `replicated` gives an array."""
    return jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=NamedSharding(mesh, PartitionSpec()))


def place(x: np.ndarray | jax.Array, mesh: Mesh) -> jax.Array:
    """Put a channels-last array on the mesh. Each host places only its own devices' shards."""
    target = padded(x.shape, x.dtype, mesh)
    shard_shape = target.sharding.shard_shape(target.shape)

    def shard(index: Any) -> Any:
        part = x[index]
        extra = [(0, want - have) for want, have in zip(shard_shape, part.shape, strict=True)]
        library = jnp if isinstance(part, jax.Array) else np
        return part if part.shape == shard_shape else library.pad(part, extra)

    return jax.make_array_from_callback(target.shape, target.sharding, shard)


def trim(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Inside jit, cut a placed array back to its real shape."""
    return constrain(jax.lax.slice(x, (0,) * x.ndim, tuple(shape)))


def pad(x: jax.Array) -> jax.Array:
    """Inside jit, pad a result so that it stays sharded on its way out."""
    return constrain(pad_to_shards(constrain(x), shard_counts(x.ndim)))


def fetch(x: jax.Array, shape: Sequence[int] | None = None) -> np.ndarray:
    """Bring an array to the host, on every host, without the padding beyond `shape`."""
    result = np.empty(x.shape if shape is None else shape, x.dtype)
    fetch_into(result, x)
    return result


def fetch_into(result: np.ndarray, x: jax.Array) -> None:
    """`fetch`, into an array that is there already."""
    for index, data in shards(x):
        target = result[index]
        target[...] = data[tuple(slice(extent) for extent in target.shape)]


def replicated(tree: Any, mesh: Mesh) -> Any:
    """Put a whole copy of each array on every device of the mesh."""
    sharding = NamedSharding(mesh, PartitionSpec())

    def put(leaf: Any) -> jax.Array:
        if sharding.is_fully_addressable or not getattr(leaf, "is_fully_addressable", True):
            return jax.device_put(leaf, sharding)
        # Every host has the values already, so nothing need cross the network.
        copies = [jax.device_put(leaf, device) for device in mesh.local_devices]
        return jax.make_array_from_single_device_arrays(copies[0].shape, sharding, copies)

    return jax.tree.map(put, tree)


def distinct_shards(x: jax.Array) -> list[jax.Shard]:
    """One of each among this host's."""
    return list({str(shard.index): shard for shard in x.addressable_shards}.values())


def shards(x: jax.Array) -> Iterator[tuple[Any, np.ndarray]]:
    """Each distinct shard and where it belongs. Other hosts' shards arrive one at a time."""
    if x.is_fully_addressable or x.is_fully_replicated:
        distinct = distinct_shards(x)
        for shard in distinct:
            shard.data.copy_to_host_async()
        yield from (((*shard.index, ...), np.asarray(shard.data)) for shard in distinct)
        return
    local = {shard.device: shard.data for shard in x.addressable_shards}
    blank = np.zeros(x.sharding.shard_shape(x.shape), x.dtype)
    holders = {str(i): (d, i) for d, i in x.sharding.devices_indices_map(x.shape).items()}
    for device, index in holders.values():
        data = np.asarray(local.get(device, blank))
        yield index, private_jax.broadcast_on_hosts(data, is_source=device in local)


def aligned_zeros(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Zeros on a 64-byte boundary, which a CPU device takes without copying them."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(nbytes + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:nbytes].view(dtype).reshape(shape)
