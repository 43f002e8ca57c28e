"""Ops whose gradient is a user's rule that must see the whole cotangent at once, as a clip must.

Tiles overlap, so the cotangent at one position usually arrives in parts, from several tiles.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxseg.graph.locality import FINITE_FILL, BoundOp, Keywords, Local, Tile
from jaxseg.ops.declare import op
from jaxseg.sharding.annotate import constrain


class _OnOwnedRows(Local):
    """A pass ends with the op, so the host adds up the parts. A tile counts only its own rows."""

    def on_tile(
        self, call: BoundOp, maps: Sequence[jax.Array], options: Keywords, tile: Tile
    ) -> jax.Array:
        return call([tile.masked(x, FINITE_FILL) for x in maps], options)


@op(locality=_OnOwnedRows(), jit=False, needs_whole_cotangent=True)
def pointwise_in_one_piece(
    maps: Sequence[jax.Array], *shared: Any, fn: Callable[..., jax.Array]
) -> jax.Array:
    """As `pointwise`, for maps of one size. `shared` gets no gradient."""
    return constrain(fn(*maps, *shared))


@op(jit=False, needs_whole_cotangent=True)
def apply_in_one_piece(*arrays: Any, fn: Callable[..., jax.Array]) -> jax.Array:
    """`fn(*arrays)`, where `fn` is made of ops, and so keeps its maps split."""
    return fn(*arrays)
