"""Running an op with a window over a map that is split, by the route that was chosen for it."""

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

# `kernel(maps, window, *shared)` is the op on one device, which knows nothing of meshes.
Kernel = Callable[..., jax.Array]
Shared = Sequence[jax.Array | None]


def slide(
    kernel: Kernel,
    maps: Sequence[jax.Array],
    layer: Layer,
    shared: Shared = (),
    route: Route | None = None,
) -> jax.Array:
    """Run a kernel over maps. Every device gets all of `shared`."""
    counts = shard_counts(len(layer.shape))
    route = route or choose_route(layer, mesh_sizes(), likely_target())
    if route is Route.ANNOTATED:
        return constrain(kernel([constrain(x) for x in maps], layer.stencil, *shared))
    work = _mended if route is Route.EDGES_REDONE else _joined
    cut = splits(layer.shape, layer.stencil, counts)

    def on_device(shards: Sequence[jax.Array], *arrays: jax.Array | None) -> jax.Array:
        return work(kernel, shards, arrays, layer.stencil, cut, layer.fill)

    return on_shards(on_device, layer.stencil.output(layer.shape[1:-1]), maps, shared)


def _joined(
    kernel: Kernel,
    shards: Sequence[jax.Array],
    shared: Shared,
    stencil: Stencil,
    cut: Sequence[Split],
    fill: float,
) -> jax.Array:
    for split in cut:
        shards = [take_rows(x, split.axis + 1, split.reads(0, split.rows), fill) for x in shards]
        stencil = stencil.padded(split.axis, 0, 0)
    return kernel(shards, stencil, *shared)


def _mended(
    kernel: Kernel,
    shards: Sequence[jax.Array],
    shared: Shared,
    stencil: Stencil,
    cut: Sequence[Split],
    fill: float,
) -> jax.Array:
    for split in cut:
        # cuDNN copies its input unless both ends are padded alike, which a stride may allow.
        before, after = split.halo
        alike = 0 < before - after < stencil.stride[split.axis]
        stencil = stencil.padded(split.axis, before, before if alike else after)
    places = []
    patches = []
    for done, split in enumerate(cut):
        firsts = [
            first for first, n in zip((0, split.rows - split.edge), split.halo, strict=True) if n
        ]
        if not firsts:
            continue
        # The strips at both ends go through the kernel as one batch. A corner needs the halos of
        # two axes, so the strips of a later axis also get the halos of the earlier ones.
        wanted = [split.reads(first, split.edge) for first in firsts]
        strips = [
            jnp.concatenate([take_rows(x, split.axis + 1, w, fill) for w in wanted]) for x in shards
        ]
        edges = _joined(kernel, strips, shared, stencil.padded(split.axis, 0, 0), cut[:done], fill)
        places += [(first, split.axis + 1) for first in firsts]
        patches += jnp.split(edges, len(firsts))
    # The edges come first, so that the shards are free as soon as the main pass has read them.
    zero = reduce(jnp.add, map(zero_after, patches))
    y = kernel(shards, stencil, *jax.tree.map(lambda a: a + zero.astype(a.dtype), shared))
    for patch, place in zip(patches, places, strict=True):
        y = lax.dynamic_update_slice_in_dim(y, patch, *place)
    return y
