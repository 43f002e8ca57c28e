"""What a network is called on, in place of an array, to record its graph."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

_clock = itertools.count()
# Whether the graph that is being recorded will be differentiated.
recording_gradients = jax.make_user_context(False)


@dataclass(frozen=True, eq=False)
class Placeholder:
    """An array that is not computed yet: `op(*args, **options)`, or the input if it has no op."""

    shape: tuple[int, ...]
    dtype: np.dtype
    op: Callable[..., Any] | None = None
    args: tuple[Any, ...] = field(default=(), repr=False)
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    serial: int = field(default_factory=lambda: next(_clock), repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)
