"""Pre- and post-processing as data. Importing it loads neither NumPy nor JAX.

`preprocess` and `postprocess` carry a recipe out.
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
