"""NumPy's `.npy`, which names no axes and has no spacing."""

from pathlib import Path

import numpy as np

from jaxseg._utils.lazy_array import Lazy
from jaxseg.io.axes import ReadRequest
from jaxseg.io.image import Image


def read(path: Path, name: str, wanted: ReadRequest) -> Image:
    # Memory-mapping reads only the header, and refuses a short file and pickled objects.
    array = np.lib.format.open_memmap(path, "r")
    stored = Lazy(array.shape, lambda box: np.array(array[box]))
    return Image(name, stored, array.dtype, "?" * array.ndim, "array")


def write(path: Path, pixels: np.ndarray, like: Image) -> None:
    """Spatial axes go in the input's own order. A mask has no channel axis; floats always do."""
    array = like.as_stored(pixels)
    is_mask = array.shape[-1] == 1 and array.dtype.kind != "f"
    np.save(path, np.ascontiguousarray(array[..., 0] if is_mask else array))
