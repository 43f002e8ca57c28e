"""XLA's own convolution, which on a GPU is cuDNN's."""

from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxseg.ops.numerics import precision
from jaxseg.ops.window import Window
from jaxseg.sharding.annotate import constrain
from jaxseg.sharding.devices import platform


def pieces(parts: Sequence[jax.Array], kernel: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
    """Each part of an input, with the part of the kernel that reads it."""
    edges = np.cumsum([x.shape[-1] for x in parts[:-1]], dtype=int)
    return list(zip(parts, jnp.split(kernel, edges, axis=-2), strict=True))


def direct(
    parts: Sequence[jax.Array], kernel: jax.Array, window: Window, groups: int = 1
) -> jax.Array:
    """`kernel` is `(*window, inputs, outputs)`."""
    axes = "DHW"[-len(window.size) :]
    terms = []
    for x, piece in pieces(parts, kernel):
        # On a GPU, a matrix product would cost a change of layout on either side.
        if groups == 1 and window == Window.of(len(axes), 1) and platform() == "cpu":
            y = jnp.tensordot(x, piece.reshape(piece.shape[-2:]), 1, precision=precision())
        else:
            y = lax.conv_general_dilated(
                *(x, piece, window.stride, window.padding),
                rhs_dilation=window.dilation,
                dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
                feature_group_count=groups,
                precision=precision(),
            )
        terms.append(constrain(y))
    return reduce(jnp.add, terms)
