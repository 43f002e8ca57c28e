"""Where the axes of a JAX array lie in the `Map` that stands for it.

`aten.tensor` describes a `Map`. It serves here as it does for PyTorch: transposes and reshapes only
change its record of the axes, so a model may be channels-first, or flatten space into tokens.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxseg.aten.lowerings import indexing
from jaxseg.aten.spatial_view import shuffled, with_rows
from jaxseg.aten.tensor import (
    Factor,
    FactorGroup,
    Map,
    Tensor,
    is_local,
    laid_out,
    local,
    move,
    plain,
    tidy,
)
from jaxseg.ops.row_tables import pick

# The numbers of axes of an image and of a volume, each with its batch and its channels.
MAP_RANKS = (4, 5)


def channels_last(data: jax.Array) -> Map:
    """An array of `(batch, *spatial, channels)`, with its own axes."""
    leading = (tidy([Factor(axis, extent)]) for axis, extent in enumerate(data.shape[:-1]))
    return Map(data, (*leading, local(data.shape[-1])))


def as_array(x: Tensor) -> Any:
    """The array that a tensor stands for. It is gathered only if axes must be merged."""
    if not isinstance(x, Map):
        return x
    if x.groups == channels_last(x.data).groups:
        return x.data
    return laid_out(x) if all(len(group) <= 1 for group in x.groups) else plain(x)


def _is_channels_first(x: Map) -> bool:
    """For a tensor with as many axes as its array. Any other guess is right too, but may gather."""
    for axis, group in enumerate(x.groups):
        if group and group[0].axis:
            return group[0].axis < axis
    return bool(x.groups[1]) and not x.groups[-1]


def spatial_axis(x: Tensor, axis: int) -> int | None:
    """The array's spatial axis that a tensor's axis is, if it is one.

    An axis of extent 1 has no factor to tell by, so it goes by its place.
    """
    if not isinstance(x, Map):
        return None
    group = x.groups[axis]
    if group:
        return group[0].axis or None if len(group) == 1 else None
    if x.ndim != x.data.ndim:
        return None
    array_axis = axis - _is_channels_first(x)
    return array_axis if 0 < array_axis < x.lead and x.data.shape[array_axis] == 1 else None


def take(x: Tensor, axis: int, rows: np.ndarray, fill: float = 0) -> Tensor:
    """Pick rows along any axis, with `fill` where a row is -1."""
    array_axis = spatial_axis(x, axis)
    if isinstance(x, Map) and array_axis and len(rows):
        return with_rows(x, axis, array_axis, pick(x.data, array_axis, rows, fill))
    return indexing.take(x, axis, rows, fill)


def has_channels_in_space(groups: Sequence[FactorGroup]) -> bool:
    """Whether an axis is a spatial one with some channels within each row, as after a repeat."""
    return any(len(group) == 2 and group[0].axis and is_local(group[1:]) for group in groups)


def with_channels_spread(x: Map) -> Tensor:
    """Carry out the pixel shuffle that such axes stand for."""
    if x.ndim != x.data.ndim or _is_channels_first(x):
        return shuffled(x)
    return move(shuffled(move(x, -1, 1)), 1, -1)
