"""Keeping only the largest connected components of a mask: a recipe's clean-up after the decision.

NumPy and SciPy are imported where they are used, so that reading a recipe stays quick.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from jaxseg.errors import JaxsegError
from jaxseg.recipe.steps import format_numbers
from jaxseg.recipe.validation import Record

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class Largest(Record):
    """Turn all but the `count` largest components of some `classes` into background.

    Attributes:
        classes: Default: all but 0. In a mask with a channel for each output, these are channels.
        together: The classes count as one shape, and not each on its own.
        connectivity: Along how many axes neighbours may differ. Default: all, so corners touch.
        ties: Also keep components as large as the last one kept, as nnU-Net does.
        grid: Whether it is done before the mask is brought back to the image's grid, or after.
    """

    classes: tuple[int, ...] | None = None
    together: bool = False
    connectivity: Literal[1, 2, 3] | None = None
    count: int = 1
    ties: bool = False
    grid: Literal["network", "image"] = "image"

    def check(self) -> None:
        self.require(self.count > 0, "count must be at least 1")
        self.require(min(self.classes or (0,)) >= 0, "classes are counted from 0")

    def describe(self) -> str:
        what = "component" if self.count == 1 else f"{self.count} components"
        classes = (
            "all classes" if self.classes is None else f"classes {format_numbers(self.classes)}"
        )
        return f"keep the largest {what} of {classes}, {'together' if self.together else 'each'}"

    def __call__(self, mask: "np.ndarray") -> "np.ndarray":
        """Return a cleaned copy of a mask of classes, `(*spatial, channels)`."""
        import numpy as np

        mask = np.array(mask)
        channels = mask.shape[-1]
        present = range(channels) if channels > 1 else np.unique(mask).tolist()
        chosen = [n for n in present if n] if self.classes is None else list(self.classes)
        if channels > 1 and max(chosen, default=0) >= channels:
            raise JaxsegError(f"The recipe cleans output {max(chosen)}, but there are {channels}.")
        groups = [chosen] if self.together else [[number] for number in chosen]
        for group in groups:
            inside = mask[..., group].any(-1) if channels > 1 else np.isin(mask[..., 0], group)
            dropped = self._smaller_parts(np.asarray(inside))
            for channel in group if channels > 1 else [0]:
                mask[..., channel][dropped] = 0
        return mask

    def _smaller_parts(self, inside: "np.ndarray") -> "np.ndarray":
        """Mark the pixels of a boolean mask that lie outside its largest components."""
        import numpy as np
        from scipy import ndimage

        touching = ndimage.generate_binary_structure(inside.ndim, self.connectivity or inside.ndim)
        component_ids, _ = ndimage.label(inside, touching)
        sizes = np.bincount(component_ids.ravel())
        sizes[0] = 0
        largest = np.argsort(sizes)[::-1][: self.count]
        is_kept = sizes >= sizes[largest[-1]] if self.ties else np.isin(range(len(sizes)), largest)
        return inside & ~is_kept[component_ids]
