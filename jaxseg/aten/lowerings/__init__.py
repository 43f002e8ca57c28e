"""The op table: each PyTorch op that a stored graph may name, lowered to `ops`.

A lowering is a function with the arguments of a PyTorch op, which computes it on the tensors of
`aten.tensor`. Importing the modules below fills the table.

To add one, write a function here under `@lowers`, and a row in tests/aten/test_lowerings.py.
"""

from jaxseg.aten.lowerings import (  # noqa: F401
    contraction,
    creation,
    indexing,
    layers,
    losses,
    maths,
    matmul,
    norms,
    reductions,
    shapes,
    swin,
)
from jaxseg.aten.lowerings.table import TABLE, find, knows

__all__ = ["TABLE", "find", "knows"]
