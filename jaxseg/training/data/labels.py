"""From the values or colours in mask files to classes.

A mask may hold 0 and 255, or class numbers, or colours. `masks.py` reads each pixel as one integer,
its "code". `Labels` knows the code of each class: from the recipe if it says, and otherwise by
inference from the codes that the masks hold.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxseg._utils.formatting import abbreviate, printable
from jaxseg.errors import JaxsegError, notice
from jaxseg.recipe import Recipe
from jaxseg.training.data.masks import COLOUR, NO_DATA
from jaxseg.training.data.pairing import refuse
from jaxseg.training.scoring.targets import IGNORED_LABEL

# More values than this in a picture are most likely the blurred edges of a few.
_MOST_GUESSED = 128
_FIX = (
    "Give each class's value with --label-values, background first, or leave a value out with "
    "--ignore. Masks must not be saved as JPEG, or resized with smoothing."
)


def code(label: int | Sequence[int]) -> int:
    """Return the code of a value or an RGB colour. A grey colour's is its grey value."""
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


def _format_code(value: int) -> str:
    return "#" + bytes(_colour(value)).hex() if value >= COLOUR else str(value)


@dataclass(frozen=True)
class Labels:
    """Which code in the masks stands for which class.

    Attributes:
        values: The code of each class, in order.
        ignore: A code that does not count in losses and scores.
        unlabelled: Further codes that do not count. Masks that have any have no background.
        is_guessed: Nothing but their order says which code is which of the model's classes.
    """

    values: tuple[int, ...]
    ignore: int | None
    unlabelled: tuple[int, ...] = ()
    is_guessed: bool = False

    @classmethod
    def of(
        cls,
        codes_by_file: Mapping[Path, set[int]],
        recipe: Recipe,
        count: int | None,
        ignore: int | None,
        already_reduced: bool = False,
    ) -> "Labels":
        """Decide the classes' codes, and raise if any mask holds another.

        Args:
            codes_by_file: The codes that each mask holds.
            recipe: Its `labels` or `reduce_labels` decide, if they are set.
            count: The model's number of classes, or None to take it from the masks.
            ignore: The code that `--ignore` names.
            already_reduced: The masks hold the classes themselves, despite `reduce_labels`.
        """
        codes_by_file = {path: present - {NO_DATA} for path, present in codes_by_file.items()}
        file_counts = Counter(
            value for values in codes_by_file.values() for value in values - {ignore}
        )
        unlabelled = unlabelled_values(recipe, already_reduced)
        is_guessed = False
        if recipe.labels:
            values = tuple(map(code, recipe.labels))
        elif unlabelled:
            values = _consecutive(file_counts, count, already_reduced)
        elif count is None:
            values = _discovered(file_counts, codes_by_file)
        else:
            values = _assumed(file_counts, count)
            is_guessed = values != tuple(range(count))
        labels = cls(values, ignore, unlabelled, is_guessed)
        known = abbreviate(map(_format_code, values), 20)
        problems = [
            f"{printable(path)} holds the unknown label "
            f"{abbreviate(map(_format_code, unknown), 5)}."
            for path, present in codes_by_file.items()
            if (unknown := sorted(present - set(labels._class_table(present))))
        ]
        refuse(problems, f"The model's labels are {known}. {_FIX}")
        return labels

    def classes(self, codes: np.ndarray) -> np.ndarray:
        """The class of each pixel."""
        present = np.unique(codes)
        table = self._class_table(set(present.tolist()))
        classes = np.array([table[value] for value in present.tolist()], np.int16)
        return classes[np.searchsorted(present, codes)]

    def recorded(self, recipe: Recipe) -> Recipe:
        """The recipe of a model that writes masks like those it has learnt from."""
        if recipe.labels or self.unlabelled or self.values == tuple(range(len(self.values))):
            return recipe
        is_colour = max(self.values) >= COLOUR
        return replace(
            recipe, labels=tuple(map(_colour, self.values)) if is_colour else self.values
        )

    def names(self) -> list[str]:
        return [_format_code(value) for value in self.values]

    def _class_table(self, present: set[int]) -> dict[int, int]:
        """Return the class of each known code, for a mask in which the codes `present` occur."""
        table = dict.fromkeys((NO_DATA, *self.unlabelled), IGNORED_LABEL)
        table |= {value: number for number, value in enumerate(self.values)}
        # Two classes are written as 0 and 1, or as 0 and 255, whichever a tool prefers.
        is_binary = self.values in ((0, 1), (0, 255)) and not self.unlabelled
        if is_binary and not present - {self.ignore} >= {1, 255}:
            table |= {1: 1, 255: 1}
        return table if self.ignore is None else table | {self.ignore: IGNORED_LABEL}


def unlabelled_values(recipe: Recipe, already_reduced: bool) -> tuple[int, ...]:
    """Return the codes that do not count, if the recipe reduces labels as Hugging Face does.

    Its processors turn 0 into 255, and take 1 from the rest.
    """
    if not recipe.reduce_labels or recipe.decision != "argmax":
        return ()
    return (255,) if already_reduced else (0, 255)


def _consecutive(
    file_counts: Counter[int], count: int | None, already_reduced: bool
) -> tuple[int, ...]:
    """The values of a recipe that reduces labels."""
    first = 0 if already_reduced else 1
    if not already_reduced:
        notice(
            "This model's masks hold each class plus 1, and 0 and 255 do not count "
            "(reduce_labels). If these hold the classes themselves, pass --already-reduced."
        )
    highest = max((value for value in file_counts if value < 255), default=first)
    return tuple(range(first, first + count if count else highest + 1))


def _assumed(file_counts: Counter[int], count: int) -> tuple[int, ...]:
    """Guess the codes of `count` classes.

    They are the class numbers, unless the masks hold 0 and 255, or exactly `count` other values.
    """
    if count == 2 and file_counts[255] > file_counts[1]:
        values = (0, 255)
    elif len(file_counts) == count and not any(0 < value < count for value in file_counts):
        values = tuple(sorted(file_counts, key=_colour))  # type: ignore[assignment]
    else:
        return tuple(range(count))
    notice(
        f"Taking the mask values {', '.join(map(_format_code, values))} as the classes, in order."
    )
    return values


def _discovered(
    file_counts: Counter[int], codes_by_file: Mapping[Path, set[int]]
) -> tuple[int, ...]:
    """Take every code that the masks hold as a class, for a new model."""
    values = tuple(sorted(file_counts, key=_colour))
    if len(values) < 2:
        raise JaxsegError("The masks hold only one value, so there is nothing to learn.")
    if len(values) > _MOST_GUESSED:
        worst = max(codes_by_file, key=lambda path: len(codes_by_file[path]))
        raise JaxsegError(
            f"The masks hold {len(values)} values, {len(codes_by_file[worst])} of them in "
            f"{printable(worst)}. If that many classes are meant, give --classes. {_FIX}"
        )
    if values == (0, 1, 255) and not any({1, 255} <= present for present in codes_by_file.values()):
        values = (0, 255)
    notice(f"The masks hold {len(values)} classes: {', '.join(map(_format_code, values))}.")
    for value in values:
        if file_counts[value] == 1 and len(codes_by_file) > 2:
            where = next(path for path in codes_by_file if value in codes_by_file[path])
            notice(
                f"Only {printable(where)} holds {_format_code(value)}. Check that it is a class."
            )
    return values
