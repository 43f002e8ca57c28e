"""Pre- and post-processing as data. Importing this package loads neither NumPy nor JAX.

`recipe.py` and `steps.py` describe what is to be done. `preprocess.py` carries the steps out on a
`Canvas`, which records each change of grid, and `postprocess.py` undoes those changes on the
network's output.
"""

from jaxseg.recipe.recipe import Recipe, Window
from jaxseg.recipe.steps import (
    Centre,
    Channels,
    Clip,
    Crop,
    Normalize,
    Orient,
    Pad,
    Resample,
    Rescale,
    Resize,
    Respace,
    Step,
    Transpose,
    UnitRange,
)

__all__ = [
    "Centre",
    "Channels",
    "Clip",
    "Crop",
    "Normalize",
    "Orient",
    "Pad",
    "Recipe",
    "Resample",
    "Rescale",
    "Resize",
    "Respace",
    "Step",
    "Transpose",
    "UnitRange",
    "Window",
]
