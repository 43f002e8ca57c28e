"""Choosing how a convolution, pool or shuffle gets its halo. Nothing else makes this choice.

The rule is to annotate the arrays, and let XLA's partitioner insert the halos. The other routes are
for what XLA gathers or gets wrong, for the CPU's kernels, and for saving memory on request.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from typing import Literal

from jaxseg.ops.halo.target import Target
from jaxseg.ops.stencil import Split, Stencil, splits
from jaxseg.sharding.annotate import counts_on

# From this many numbers in a shard, a second copy of it costs more than a few more kernels. A
# CPU copies more slowly, so there it is half.
_LARGE = 2**24
# Shards thinner than this have halos that cost little, whatever the dilation.
_THIN = 16


class Route(Enum):
    """The ways in which an op can get its halo."""

    ANNOTATED = "XLA's partitioner inserts the halo"
    JOINED = "each device fetches its halo, and joins it to its shard"
    EDGES_REDONE = "each device runs on its bare shard, and then on its edges again with the halo"
    SHIFTED = "one slice of the kernel at a time, with the results shifted, so no halo is held"


@dataclass(frozen=True)
class Layer:
    """An op with a stencil, on an input of `shape`. It pads with `fill`.

    A "shuffle" trades positions for channels. A conv has `groups`, and `outputs` channels.
    """

    kind: Literal["conv", "pool", "shuffle"]
    shape: tuple[int, ...]
    stencil: Stencil
    fill: float = 0
    groups: int = 1
    outputs: int = 0


def choose_route(layer: Layer, mesh: Mapping[str, int], target: Target) -> Route:
    """Choose a layer's route. `mesh` has the size of each axis that XLA may split arrays over."""
    counts = counts_on(mesh, len(layer.shape))
    split_axes = splits(layer.shape, layer.stencil, counts)
    by_hand = target.cpu_kernels or (target.halos == "manual" and needs_halo(layer, counts))
    if not by_hand and _xla_is_right(layer, counts, math.prod(mesh.values())):
        return Route.ANNOTATED
    if layer.kind == "conv" and layer.groups == 1 and any(map(is_widely_dilated, split_axes)):
        return Route.SHIFTED
    numbers = math.prod(layer.shape) / math.prod(counts)
    is_large = numbers >= (_LARGE / 2 if target.cpu_kernels else _LARGE)
    return Route.EDGES_REDONE if is_large and _can_redo_edges(layer, split_axes) else Route.JOINED


def needs_halo(layer: Layer, counts: Sequence[int]) -> bool:
    """Whether the stencil spans several rows along an axis that is split."""
    return any(
        k > 1 and reach > 1 for k, reach in zip(counts[1:-1], layer.stencil.reach, strict=True)
    )


def _xla_is_right(layer: Layer, counts: Sequence[int], devices: int) -> bool:
    """Whether annotations alone give the right values and gradients, and gather nothing."""
    stencil = layer.stencil
    extents = layer.shape[1:-1]
    split_axes = splits(layer.shape, stencil, counts)
    if devices == 1:
        return True
    if layer.kind == "shuffle":  # Reshaping an axis that the mesh does not divide gathers it.
        return all(s.extent % (s.count * stencil.stride[s.axis]) == 0 for s in split_axes)
    # If several devices hold the same shard, as with one example on a mesh that splits the batch,
    # jax 0.10 sums the kernel's gradient over all of them, and it comes out too large. Only a dense
    # conv that is not split in space escapes that.
    shards = [count if extent > 1 else 1 for extent, count in zip(layer.shape, counts, strict=True)]
    is_affected = math.prod(shards[1:]) > 1 or layer.groups > 1
    if layer.kind == "conv" and is_affected and math.prod(shards) < devices:
        return False
    is_depthwise = layer.groups == layer.shape[-1] == layer.outputs
    if layer.groups > 1 and not is_depthwise:  # It gathers the whole input.
        return False
    # Padding as wide as the stencil makes the partitioner abort, in the gradient.
    sides = zip(stencil.padding, stencil.reach, strict=True)
    is_plainly_padded = all(0 <= side < reach for pair, reach in sides for side in pair)
    if not is_plainly_padded or any(map(is_widely_dilated, split_axes)):
        return False
    # It gathers a feature map whose halos cover an axis. On jax 0.10 it also gives wrong values
    # where an axis, split or not, is shorter than the stencil.
    axes = zip(extents, counts[1:-1], stencil.reach, stencil.stride, strict=True)
    return all(
        max(reach, stride) == 1 or extent >= 2 * max(reach, stride) * count
        for extent, count, reach, stride in axes
    )


def is_widely_dilated(split: Split) -> bool:
    """Whether dilation makes the halo a large part of the shard."""
    stencil = split.stencil
    axis = split.axis
    rows = split.extent // split.count
    is_spread = stencil.dilation[axis] > 1 and stencil.stride[axis] == 1
    return is_spread and rows >= _THIN and 4 * (stencil.reach[axis] - 1) > rows


def _can_redo_edges(layer: Layer, split_axes: Sequence[Split]) -> bool:
    """Whether a bare shard gives the right result, but for thin edges.

    Joining a halo to a shard copies the shard, whether XLA does it or we do. Redoing the edges
    does not.
    """
    # The rows that even out the last shard are zeros, which must be what the layer pads with.
    is_padded_right = layer.fill == 0 or not any(split.extent % split.count for split in split_axes)
    is_thin = all(split.lines_up and 4 * split.edge <= split.rows for split in split_axes)
    return is_padded_right and is_thin and any(split.edge for split in split_axes)


_halo_counts: ContextVar[Counter[str] | None] = ContextVar("jaxseg_halos", default=None)


@contextmanager
def counting_halos() -> Iterator[Counter[str]]:
    """Count the convolutions that are traced inside and need a halo, as "xla" and "manual"."""
    halo_counts = Counter(xla=0, manual=0)
    token = _halo_counts.set(halo_counts)
    try:
        yield halo_counts
    finally:
        _halo_counts.reset(token)


def count_halo(layer: Layer, mesh: Mapping[str, int], target: Target) -> None:
    """Tell `counting_halos` of a convolution."""
    halo_counts = _halo_counts.get()
    if halo_counts is not None and needs_halo(layer, counts_on(mesh, len(layer.shape))):
        halo_counts[
            "xla" if choose_route(layer, mesh, target) is Route.ANNOTATED else "manual"
        ] += 1
