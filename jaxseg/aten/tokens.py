"""A flattened map with a few more tokens beside it, such as a ViT's class token."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp

from jaxseg.aten.tensor import Map, Tensor, plain
from jaxseg.ops.pointwise import apply


@dataclass(frozen=True)
class Tokens:
    """`parts` joined along `axis`, but kept apart so that the one which is a map stays split."""

    parts: tuple[Tensor, ...]
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.parts[0].shape
        return (*shape[: self.axis], self.spans[-1].stop, *shape[self.axis + 1 :])

    @property
    def ndim(self) -> int:
        return int(self.parts[0].ndim)

    @property
    def spans(self) -> list[range]:
        """Where each part lies along the axis."""
        ends = itertools.accumulate((x.shape[self.axis] for x in self.parts), initial=0)
        return [range(start, stop) for start, stop in itertools.pairwise(ends)]

    @cached_property
    def value(self) -> Tensor:
        """The whole tensor, which takes a gather."""
        axis = self.axis
        return apply(*map(plain, self.parts), fn=lambda *arrays: jnp.concatenate(arrays, axis))

    def each(self, change: Callable[[Tensor], Tensor], axis: int) -> "Tokens":
        """With every part changed, and joined along `axis`."""
        return Tokens(tuple(map(change, self.parts)), axis % self.ndim)


def is_spatial(x: Any) -> bool:
    """Whether it is a map of more than one position."""
    return isinstance(x, Map) and any(factor.axis for group in x.groups for factor in group)


def can_ride(parts: Sequence[Any], axis: int) -> bool:
    """Whether one part is a map, flattened along the axis, and the rest are not split in space."""
    maps = [x for x in parts if is_spatial(x)]
    if len(maps) != 1 or len(parts) == 1:
        return False
    group = maps[0].groups[axis]
    return len(group) > 1 and all(factor.axis for factor in group)
