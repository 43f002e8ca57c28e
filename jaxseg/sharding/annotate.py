"""Telling XLA how a channels-last array is split over the mesh that is set."""

from collections.abc import Sequence
from functools import partial

import jax
from jax.sharding import AxisType, PartitionSpec

from jaxseg.errors import JaxsegError
from jaxseg.sharding.mesh import AXES, spatial_axes


def axis_names(ndim: int) -> tuple[str | None, ...]:
    """The mesh axis of each array axis. Only images and volumes are split in space."""
    if ndim in (4, 5):
        return ("batch", *spatial_axes(ndim - 2), None)
    return ("batch", *(None,) * ndim)[:ndim]


def shard_counts(ndim: int) -> tuple[int, ...]:
    """Into how many shards each axis is split. All ones with no mesh, or inside `shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    sizes: dict[str | None, int] = {}
    for name, size, kind in zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True):
        if name in AXES and kind == AxisType.Explicit:
            raise JaxsegError(
                f"The mesh axis {name!r} is Explicit, which rejects sizes that do not divide it. "
                "Build the mesh with jaxseg.make_mesh."
            )
        if kind == AxisType.Auto:
            sizes[name] = size
    return tuple(sizes.get(name, 1) for name in axis_names(ndim))


def spec_for(counts: Sequence[int]) -> PartitionSpec:
    """The spec that splits each axis whose count is above one."""
    names = axis_names(len(counts))
    return PartitionSpec(*(name if k > 1 else None for name, k in zip(names, counts, strict=True)))


# The jit is for eager calls, where JAX refuses a constraint that does not divide the shape.
@partial(jax.jit, inline=True)
def constrain(x: jax.Array) -> jax.Array:
    """Keep `(batch, *spatial, channels)` split over the mesh, at any size."""
    counts = shard_counts(x.ndim)
    if all(count == 1 for count in counts):
        return x
    split = [count if extent > 1 else 1 for count, extent in zip(counts, x.shape, strict=True)]
    return jax.lax.with_sharding_constraint(x, spec_for(split))


@partial(jax.jit, inline=True)
def replicate(x: jax.Array) -> jax.Array:
    """Give every device all of `x`."""
    if all(count == 1 for count in shard_counts(5)):
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec())
