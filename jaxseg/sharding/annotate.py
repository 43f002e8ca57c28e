"""Telling XLA how a channels-last array is split over the mesh that `jax.set_mesh` has set.

An array's rank decides its mesh axes: `(batch, height, width, channels)` is split as `P("batch",
"height", "width", None)`. Ops call `constrain` on their results, and XLA's partitioner does the
rest. With no mesh set, all of this does nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, TypeVar, cast

import jax
from jax.sharding import AxisType, PartitionSpec

from jaxseg.errors import JaxsegError
from jaxseg.sharding.mesh import AXES, spatial_axes

F = TypeVar("F", bound=Callable[..., Any])


def axis_names(ndim: int) -> tuple[str | None, ...]:
    """The mesh axis of each array axis. Only images and volumes are split in space."""
    if ndim in (4, 5):
        return ("batch", *spatial_axes(ndim - 2), None)
    return ("batch", *(None,) * ndim)[:ndim]


def shard_counts(ndim: int) -> tuple[int, ...]:
    """Into how many shards each axis is split. All ones with no mesh, or inside `shard_map`."""
    return counts_on(mesh_sizes(), ndim)


def counts_on(mesh: Mapping[str, int], ndim: int) -> tuple[int, ...]:
    """Like `shard_counts`, for a mesh with the given size of each axis."""
    return tuple(mesh.get(name, 1) if name else 1 for name in axis_names(ndim))


def mesh_sizes() -> dict[str, int]:
    """The size of each axis of the current mesh over which XLA may split arrays."""
    mesh = jax.sharding.get_abstract_mesh()
    sizes = {}
    for name, size, kind in zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True):
        if name in AXES and kind == AxisType.Explicit:
            raise JaxsegError(
                f"The mesh axis {name!r} is Explicit, which rejects sizes that do not divide it. "
                "Build the mesh with jaxseg.make_mesh."
            )
        if kind == AxisType.Auto:
            sizes[name] = size
    return sizes


def mesh_of_one_device() -> AbstractContextManager[object]:
    """Unless a mesh is set, trace for one that splits nothing. A model's annotations need one."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = jax.sharding.AbstractMesh((1,) * len(AXES), AXES, (AxisType.Auto,) * len(AXES))
    return jax.sharding.use_abstract_mesh(mesh)


def spec_for(counts: Sequence[int]) -> PartitionSpec:
    """The spec that splits each axis whose count is above one."""
    names = axis_names(len(counts))
    return PartitionSpec(*(name if k > 1 else None for name, k in zip(names, counts, strict=True)))


def eager_safe(function: F, static: Sequence[str] = ()) -> F:
    """Wrap a function that returns an array, so that it can be called outside jit at any size.

    JAX accepts uneven shards only inside jit, so the function is jitted, with the arguments named
    in `static` held static. Called eagerly, it leaves whole each axis of its result that the mesh
    does not divide. Within another jit, it is inlined and its result is left alone.
    """

    @wraps(function)
    def evenly_split(*args: Any, **options: Any) -> jax.Array:
        # Left to choose, XLA may split by a factor of the axis, which jax 0.12 cannot return.
        y = function(*args, **options)
        return _annotated(y, lambda extent, count: extent % count == 0)

    when_traced = jax.jit(function, static_argnames=static, inline=True)
    when_eager = jax.jit(evenly_split, static_argnames=static, inline=True)

    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args))
        return (when_traced if traced else when_eager)(*args, **options)

    return cast(F, call)


def _annotated(x: jax.Array, should_split: Callable[[int, int], bool]) -> jax.Array:
    """Annotate `x` as split along each axis for which `should_split(extent, shards)` holds."""
    counts = shard_counts(x.ndim)
    if all(count == 1 for count in counts):
        return x
    chosen = [k if should_split(n, k) else 1 for n, k in zip(x.shape, counts, strict=True)]
    return jax.lax.with_sharding_constraint(x, spec_for(chosen))


@eager_safe
def constrain(x: jax.Array) -> jax.Array:
    """Keep `(batch, *spatial, channels)` split over the mesh, at any size."""
    return _annotated(x, lambda extent, count: extent > 1)


def constrain_to(x: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Annotate with a spec, less any axis that the mesh lacks or that has only one row to split."""
    sizes = mesh_sizes()

    def present(names: Any, extent: int) -> Any:
        if names is PartitionSpec.UNCONSTRAINED:
            return names
        listed = names if isinstance(names, tuple) else (names,)
        return tuple(name for name in listed if sizes.get(name, 1) > 1 < extent) or None

    if max(sizes.values(), default=1) == 1:
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*map(present, spec, x.shape)))


def replicate(x: jax.Array) -> jax.Array:
    """Give every device all of `x`."""
    return _annotated(x, lambda extent, count: False)
