"""From the values or colours in mask files to classes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxseg._utils.formatting import abbreviate, printable
from jaxseg.errors import JaxsegError, notice
from jaxseg.recipe import Recipe
from jaxseg.training.data.masks import COLOUR, NO_DATA
from jaxseg.training.data.pairing import refuse
from jaxseg.training.scoring.targets import UNCOUNTED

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
    return red if red == green == blue else COLOUR + (red << 16 | green << 8 | blue)


def parse_label(text: str | None) -> int | None:
    """Read `255` or `#e0e0c0`."""
    try:
        if text is None or not text.startswith("#"):
            return None if text is None else int(text)
        return code(bytes.fromhex(text[1:]))
    except ValueError:
        raise JaxsegError(f"Cannot read --ignore {text!r}. Write 255 or '#e0e0c0'.") from None


def _colour(value: int) -> tuple[int, ...]:
    return tuple((value - COLOUR).to_bytes(3)) if value >= COLOUR else (value,) * 3


def _shown(value: int) -> str:
    return "#" + bytes(_colour(value)).hex() if value >= COLOUR else str(value)


@dataclass(frozen=True)
class Labels:
    """The value of each class, and one that does not count.

    Attributes:
        unlabelled: Further values that do not count. Masks that have any have no background.
        is_guessed: Nothing but their order says which value is which of the model's classes.
    """

    values: tuple[int, ...]
    ignore: int | None
    unlabelled: tuple[int, ...] = ()
    is_guessed: bool = False

    @classmethod
    def of(
        cls,
        found: Mapping[Path, set[int]],
        recipe: Recipe,
        count: int | None,
        ignore: int | None,
        already_reduced: bool = False,
    ) -> "Labels":
        """Check the values `found` in each mask against `count` classes, or else count them."""
        found = {path: held - {NO_DATA} for path, held in found.items()}
        files = Counter(value for values in found.values() for value in values - {ignore})
        unlabelled = unlabelled_values(recipe, already_reduced)
        is_guessed = False
        if recipe.labels:
            values = tuple(map(code, recipe.labels))
        elif unlabelled:
            values = _consecutive(files, count, already_reduced)
        elif count is None:
            values = _discovered(files, found)
        else:
            values = _assumed(files, count)
            is_guessed = values != tuple(range(count))
        labels = cls(values, ignore, unlabelled, is_guessed)
        known = abbreviate(map(_shown, values), 20)
        problems = [
            f"{printable(path)} holds the unknown label {abbreviate(map(_shown, odd), 5)}."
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
        if recipe.labels or self.unlabelled or self.values == tuple(range(len(self.values))):
            return recipe
        is_colour = max(self.values) >= COLOUR
        return replace(
            recipe, labels=tuple(map(_colour, self.values)) if is_colour else self.values
        )

    def names(self) -> list[str]:
        return [_shown(value) for value in self.values]

    def _table(self, held: set[int]) -> dict[int, int]:
        table = dict.fromkeys((NO_DATA, *self.unlabelled), UNCOUNTED)
        table |= {value: number for number, value in enumerate(self.values)}
        # Two classes are written as 0 and 1, or as 0 and 255, whichever a tool prefers.
        is_binary = self.values in ((0, 1), (0, 255)) and not self.unlabelled
        if is_binary and not held - {self.ignore} >= {1, 255}:
            table |= {1: 1, 255: 1}
        return table if self.ignore is None else table | {self.ignore: UNCOUNTED}


def unlabelled_values(recipe: Recipe, already_reduced: bool) -> tuple[int, ...]:
    """Hugging Face's processors reduce labels by making 0 into 255, and taking 1 from the rest."""
    if not recipe.reduce_labels or recipe.decision != "argmax":
        return ()
    return (255,) if already_reduced else (0, 255)


def _consecutive(files: Counter[int], count: int | None, already_reduced: bool) -> tuple[int, ...]:
    """The values of a recipe that reduces labels."""
    first = 0 if already_reduced else 1
    if not already_reduced:
        notice(
            "This model's masks hold each class plus 1, and 0 and 255 do not count "
            "(reduce_labels). If these hold the classes themselves, pass --already-reduced."
        )
    highest = max((value for value in files if value < 255), default=first)
    return tuple(range(first, first + count if count else highest + 1))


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
