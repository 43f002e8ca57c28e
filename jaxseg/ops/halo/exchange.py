"""Running a convolution, pool or shuffle over a split feature map, by the route chosen for it.

The op is given as a function for one device. `slide` either leaves the halos to XLA's partitioner,
or runs the function on each shard and exchanges them itself. `route.py` makes the choice.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax

from jaxseg.ops.halo.route import Layer, Route, choose_route
from jaxseg.ops.halo.target import likely_target
from jaxseg.ops.numerics import zero_after
from jaxseg.ops.stencil import Split, Stencil, splits
from jaxseg.sharding.annotate import constrain, mesh_sizes, shard_counts
from jaxseg.sharding.halo import on_shards, take_rows

# `kernel(maps, stencil, *shared)` is the op on one device, which knows nothing of meshes.
Kernel = Callable[..., jax.Array]
Shared = Sequence[jax.Array | None]


def slide(
    kernel: Kernel,
    maps: Sequence[jax.Array],
    layer: Layer,
    shared: Shared = (),
    route: Route | None = None,
) -> jax.Array:
    """Run `kernel` over feature maps that are split over the mesh.

    Args:
        kernel: The op on one device.
        maps: Its inputs, which have one spatial size.
        layer: The op's shape and stencil.
        shared: Arrays that every device gets whole, such as weights.
        route: How the halo is exchanged. By default it is chosen here.
    """
    counts = shard_counts(len(layer.shape))
    route = route or choose_route(layer, mesh_sizes(), likely_target())
    if route is Route.ANNOTATED:
        return constrain(kernel([constrain(x) for x in maps], layer.stencil, *shared))
    work = _with_edges_redone if route is Route.EDGES_REDONE else _with_halo_joined
    split_axes = splits(layer.shape, layer.stencil, counts)

    def on_device(shards: Sequence[jax.Array], *arrays: jax.Array | None) -> jax.Array:
        return work(kernel, shards, arrays, layer.stencil, split_axes, layer.fill)

    return on_shards(on_device, layer.stencil.output(layer.shape[1:-1]), maps, shared)


def _with_halo_joined(
    kernel: Kernel,
    shards: Sequence[jax.Array],
    shared: Shared,
    stencil: Stencil,
    split_axes: Sequence[Split],
    fill: float,
) -> jax.Array:
    """Join the halo to each shard, which copies it, and run the kernel with no more padding."""
    for split in split_axes:
        shards = [take_rows(x, split.axis + 1, split.reads(0, split.rows), fill) for x in shards]
        stencil = stencil.padded(split.axis, 0, 0)
    return kernel(shards, stencil, *shared)


def _with_edges_redone(
    kernel: Kernel,
    shards: Sequence[jax.Array],
    shared: Shared,
    stencil: Stencil,
    split_axes: Sequence[Split],
    fill: float,
) -> jax.Array:
    """Run the kernel on the bare shards, and overwrite the edges, which needed the halo.

    The edges are computed from thin strips, so no whole shard is copied.
    """
    for split in split_axes:
        # cuDNN copies its input unless both ends are padded alike, which a stride may allow.
        before, after = split.halo
        can_pad_evenly = 0 < before - after < stencil.stride[split.axis]
        stencil = stencil.padded(split.axis, before, before if can_pad_evenly else after)
    positions = []
    edge_results = []
    for earlier, split in enumerate(split_axes):
        ends = zip((0, split.rows - split.edge), split.halo, strict=True)
        edge_starts = [first for first, halo_rows in ends if halo_rows]
        if not edge_starts:
            continue
        # The strips at both ends go through the kernel as one batch. A corner needs the halos of
        # two axes, so the strips of a later axis also get the halos of the earlier ones.
        wanted = [split.reads(first, split.edge) for first in edge_starts]
        strips = [
            jnp.concatenate([take_rows(x, split.axis + 1, w, fill) for w in wanted]) for x in shards
        ]
        edges = _with_halo_joined(
            kernel, strips, shared, stencil.padded(split.axis, 0, 0), split_axes[:earlier], fill
        )
        positions += [(first, split.axis + 1) for first in edge_starts]
        edge_results += jnp.split(edges, len(edge_starts))
    # The edges come first, so that the shards are free as soon as the main pass has read them.
    zero = reduce(jnp.add, map(zero_after, edge_results))
    y = kernel(shards, stencil, *jax.tree.map(lambda a: a + zero.astype(a.dtype), shared))
    for patch, place in zip(edge_results, positions, strict=True):
        y = lax.dynamic_update_slice_in_dim(y, patch, *place)
    return y
