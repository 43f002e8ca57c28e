"""From the values or colours in mask files to classes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxseg.display import by, printable
from jaxseg.errors import JaxsegError, notice
from jaxseg.io import Image, open_image
from jaxseg.io.axes import Wanted
from jaxseg.recipe import Recipe
from jaxseg.training.pairs import refuse
from jaxseg.training.targets import UNCOUNTED

# A colour is held as one number above every grey value, so that the two kinds are treated alike.
_COLOUR = 2**32
# More values than this in a picture are most likely the blurred edges of a few.
_MOST_GUESSED = 128
_FIX = (
    "Give each class's value with --label-values, background first, or leave a value out with "
    "--ignore. Masks must not be saved as JPEG, or resized with smoothing."
)


def code(label: Any) -> int:
    """A recipe's label as a number. A grey colour is its grey value."""
    if isinstance(label, int):
        return label
    red, green, blue = label[:3]
    return red if red == green == blue else _COLOUR + (red << 16 | green << 8 | blue)


def parse_label(text: str | None) -> int | None:
    """Read `255` or `#e0e0c0`."""
    try:
        if text is None or not text.startswith("#"):
            return None if text is None else int(text)
        return code(bytes.fromhex(text[1:]))
    except ValueError:
        raise JaxsegError(f"Cannot read --ignore {text!r}. Write 255 or '#e0e0c0'.") from None


def _colour(value: int) -> tuple[int, ...]:
    return tuple((value - _COLOUR).to_bytes(3)) if value >= _COLOUR else (value,) * 3


def _shown(value: int) -> str:
    return "#" + bytes(_colour(value)).hex() if value >= _COLOUR else str(value)


def read_codes(path: Path, image: Image, recipe: Recipe, outputs: int, axes: str | None) -> Any:
    """A mask as `(*spatial, 1)` numbers, or one for each output if the model is multilabel."""
    channels = outputs if recipe.decision == "multilabel" else 1
    axes = axes if axes is None or channels > 1 else axes.upper().replace("C", "")
    axes = axes if len(image.shape) == 3 or channels > 1 else None
    mask = open_image(path, Wanted(len(image.shape), channels, axes, slices=True))
    if mask.shape != image.shape:
        raise JaxsegError(
            f"{mask.name} is {by(mask.shape)}, but {image.name} is {by(image.shape)}."
        )
    _check_orientation(mask, image)
    # A palette's indices are the classes, unless the recipe knows classes by their colours.
    values = mask.read(raw=not (recipe.labels and isinstance(recipe.labels[0], tuple)))
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise JaxsegError(f"{mask.name} holds fractions, so it is not a mask of classes.")
    if values.shape[-1] == channels:
        return values.astype(np.int64) if values.dtype.kind == "f" else values
    if channels == 1 and mask.alpha and values.shape[-1] == 2:
        return values[..., :1]
    if channels > 1 or values.shape[-1] not in (3, 4) or values.dtype != np.uint8:
        raise JaxsegError(f"{mask.name} has {values.shape[-1]} channels, and not {channels}.")
    red, green, blue = (values[..., i : i + 1].astype(np.int64) for i in range(3))
    return np.where((red == green) & (red == blue), red, _COLOUR + (red << 16 | green << 8 | blue))


def _check_orientation(mask: Image, image: Image) -> None:
    if mask.affine is None or image.affine is None:
        return
    ours, theirs = (
        a[:3, :3] / np.linalg.norm(a[:3, :3], axis=0) for a in (mask.affine, image.affine)
    )
    if abs(ours - theirs).max() > 0.1:
        raise JaxsegError(
            f"{mask.name} is oriented differently from {image.name}. Resample it to the image's "
            "grid, or give it the image's header if the voxels do match."
        )


@dataclass(frozen=True)
class Labels:
    """The value of each class, and one that does not count."""

    values: tuple[int, ...]
    ignore: int | None

    @classmethod
    def of(
        cls, found: Mapping[Path, set[int]], recipe: Recipe, count: int | None, ignore: int | None
    ) -> "Labels":
        """Check the values `found` in each mask against `count` classes, or else count them."""
        files = Counter(value for values in found.values() for value in values - {ignore})
        if recipe.labels:
            values = tuple(map(code, recipe.labels))
        elif count is None:
            values = _discovered(files, found)
        else:
            values = _assumed(files, count)
        labels = cls(values, ignore)
        known = ", ".join(map(_shown, values[:20])) + "..." * (len(values) > 20)
        problems = [
            f"{printable(path)} holds the unknown label {', '.join(map(_shown, odd[:5]))}"
            + ("..." if len(odd) > 5 else ".")
            for path, held in found.items()
            if (odd := sorted(held - set(labels._table(held))))
        ]
        refuse(problems, f"The model's labels are {known}. {_FIX}")
        return labels

    def classes(self, codes: np.ndarray) -> np.ndarray:
        """The class of each pixel."""
        held = np.unique(codes)
        table = self._table(set(held.tolist()))
        classes = np.array([table[value] for value in held.tolist()], np.int16)
        return classes[np.searchsorted(held, codes)]

    def recorded(self, recipe: Recipe) -> Recipe:
        """The recipe of a model that writes masks like those it has learnt from."""
        if recipe.labels or self.values == tuple(range(len(self.values))):
            return recipe
        is_colour = max(self.values) >= _COLOUR
        return replace(
            recipe, labels=tuple(map(_colour, self.values)) if is_colour else self.values
        )

    def names(self) -> list[str]:
        return [_shown(value) for value in self.values]

    def _table(self, held: set[int]) -> dict[int, int]:
        table = {value: number for number, value in enumerate(self.values)}
        # Two classes are written as 0 and 1, or as 0 and 255, whichever a tool prefers.
        if self.values in ((0, 1), (0, 255)) and not held - {self.ignore} >= {1, 255}:
            table |= {1: 1, 255: 1}
        return table if self.ignore is None else table | {self.ignore: UNCOUNTED}


def _assumed(files: Counter[int], count: int) -> tuple[int, ...]:
    """Masks hold class numbers, unless they hold just as many values of another kind."""
    if count == 2 and files[255] > files[1]:
        values = (0, 255)
    elif len(files) == count and not any(0 < value < count for value in files):
        values = tuple(sorted(files, key=_colour))  # type: ignore[assignment]
    else:
        return tuple(range(count))
    notice(f"Taking the mask values {', '.join(map(_shown, values))} as the classes, in order.")
    return values


def _discovered(files: Counter[int], found: Mapping[Path, set[int]]) -> tuple[int, ...]:
    values = tuple(sorted(files, key=_colour))
    if len(values) < 2:
        raise JaxsegError("The masks hold only one value, so there is nothing to learn.")
    if len(values) > _MOST_GUESSED:
        worst = max(found, key=lambda path: len(found[path]))
        raise JaxsegError(
            f"The masks hold {len(values)} values, {len(found[worst])} of them in "
            f"{printable(worst)}. If that many classes are meant, give --classes. {_FIX}"
        )
    if values == (0, 1, 255) and not any({1, 255} <= held for held in found.values()):
        values = (0, 255)
    notice(f"The masks hold {len(values)} classes: {', '.join(map(_shown, values))}.")
    for value in values:
        if files[value] == 1 and len(found) > 2:
            where = next(path for path in found if value in found[path])
            notice(f"Only {printable(where)} holds {_shown(value)}. Check that it is a class.")
    return values
