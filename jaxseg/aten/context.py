"""What a lowering may need to know beyond its arguments."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp


@dataclass
class Context:
    """One run of a stored graph.

    Attributes:
        default_dtype: The float type of convolutions and matrix products, whatever PyTorch's was.
        key: Gives a fresh random key.
        where: The op that is being lowered, and its source line.
        is_coordinates: Whether that op depends on neither the image nor a parameter.
        op_dtype: The float type that the graph gives that op, if it gives one.
    """

    default_dtype: Any
    key: Callable[[], jax.Array]
    where: str = ""
    is_coordinates: bool = False
    op_dtype: Any = None

    @property
    def dtype(self) -> Any:
        """The float type that this op multiplies in."""
        return self.default_dtype if self.op_dtype is None else self.op_dtype

    @property
    def wide(self) -> Any:
        """The float type of coordinates, sizes and sums, which never narrows."""
        return jnp.promote_types(self.dtype, jnp.float32)

    @contextmanager
    def as_current(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)


current: ContextVar[Context] = ContextVar("jaxseg_context")
