"""What a lowering may need to know beyond its arguments."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax


@dataclass
class Context:
    """One run of a stored graph. Its floats are of type `dtype`, whatever PyTorch's were."""

    dtype: Any
    key: Callable[[], jax.Array]
    where: str = ""


current: ContextVar[Context] = ContextVar("jaxseg_context")
