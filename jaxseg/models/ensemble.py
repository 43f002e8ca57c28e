"""Several folds of one network."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from jaxseg._utils.digests import digest
from jaxseg.models.base import GraphModel, Model
from jaxseg.ops.pointwise import pointwise


class Ensemble(GraphModel):
    """The mean of its members' logits."""

    def __init__(self, members: Sequence[Model]) -> None:
        first = members[0]
        super().__init__(first.in_channels, first.classes, first.spatial_dims)
        self.recipe = first.recipe
        self.source = first.source
        self.members = nnx.List(members)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.in_precision(x, x.dtype)

    def in_precision(self, x: jax.Array, dtype: Any) -> jax.Array:
        total = self.members[0].in_precision(x, dtype)
        for member in self.members[1:]:
            total = pointwise([total, member.in_precision(x, dtype)], fn=jax.numpy.add)
        return pointwise([total], fn=lambda y: y / len(self.members))

    def digest(self) -> str:
        return digest([member.digest() for member in self.members])

    def architecture(self) -> str:
        return f"{len(self.members)} folds, each: {self.members[0].architecture()}"

    def fit_size(self, spatial: Sequence[int]) -> tuple[int, ...]:
        return self.members[0].fit_size(spatial)

    def why_padded(self, spatial: Sequence[int]) -> str:
        return self.members[0].why_padded(spatial)

    def fit_batch(self, batch: int, spatial: Sequence[int]) -> int:
        return self.members[0].fit_batch(batch, spatial)

    def check_input(self, shape: Sequence[int], dtype: Any = "float32") -> None:
        self.members[0].check_input(shape, dtype)
