"""A graph's tensors as arrays that can leave it."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxseg.graph.image import Spatial, in_order
from jaxseg.graph.tensor import Map, Tensor, plain, reshape
from jaxseg.ops.pointwise import apply


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Output:
    """A tensor that has `shape` in PyTorch.

    If it `is_map`, `data` is `(batch, *spatial, channels)`, where the channels stand for all the
    axes between the batch and space, if any. Otherwise `data` has PyTorch's layout.
    """

    data: Any
    shape: tuple[int, ...] = field(metadata={"static": True})
    is_map: bool = field(metadata={"static": True})

    @staticmethod
    def of(y: Tensor, dims: int) -> "Output":
        shape = tuple(y.shape)
        if y.ndim == dims + 2:
            return Output(in_order(y, dims).data, shape, is_map=True)
        if isinstance(y, Map) and y.ndim > dims:
            merged = reshape(y, (shape[0], -1, *shape[-dims:]))
            if Spatial.in_place(merged, dims):
                return Output(in_order(merged, dims).data, shape, is_map=True)
        return Output(plain(y), shape, is_map=False)

    @property
    def array(self) -> Any:
        """Channels-last if it has as many axes as the image, and otherwise as in PyTorch."""
        if not self.is_map or self.data.ndim == len(self.shape):
            return self.data
        return apply(self.data, fn=lambda a: jnp.moveaxis(a, -1, 1).reshape(self.shape))
