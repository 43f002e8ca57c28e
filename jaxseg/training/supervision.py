"""Deep supervision, as nnU-Net does it."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxseg.ops.pointwise import apply
from jaxseg.ops.resize import resize


def deeply(
    loss: Callable[..., jax.Array], maps: Sequence[jax.Array], auxiliary: Sequence[jax.Array]
) -> jax.Array:
    """`loss(*maps)`, averaged with the losses of further heads against shrunken targets.

    `maps` are the main logits and their targets. Each head counts half as much as the one before.
    nnU-Net leaves out the coarsest, and so does this if two heads still remain.
    """
    if not auxiliary:
        return loss(*maps)
    logits, *targets = maps
    if len(auxiliary) > 1 and auxiliary[-1].shape != auxiliary[-2].shape:
        auxiliary = auxiliary[:-1]
    values = [
        loss(head, *(resize(t, head.shape[1:-1], mode="nearest-exact") for t in targets))
        for head in (logits, *auxiliary)
    ]
    weights = [0.5**number for number in range(len(values))]

    def mean(*values: jax.Array) -> jax.Array:
        return jnp.average(jnp.stack(values), weights=jnp.array(weights))

    return apply(*values, fn=mean)
