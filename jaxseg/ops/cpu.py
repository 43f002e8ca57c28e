"""Faster forms of convolution for the CPU, chosen by shape."""

from collections.abc import Callable, Sequence

import jax

from jaxseg.ops.window import Window
from jaxseg.sharding.devices import platform

# "auto", or for tests "never" (the accelerators' path) and "always" (however small the map).
forms = jax.make_user_context("auto")


def in_use() -> bool:
    """Whether convolutions are being traced for the CPU's own forms."""
    return forms.value != "never" and platform() == "cpu"


def choose(
    parts: Sequence[jax.Array], kernel: jax.Array, window: Window, groups: int
) -> Callable[..., jax.Array] | None:
    """The best form for one device's block, or None if that is XLA's own."""
    return None
