"""Files that hold several images: listing them, and choosing among them.

A reader lists a file's images as `Entry`s, and `--series` picks one by number or name. A slide's
overview, label and thumbnail are "associated" images, and all the others are "scans".
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxseg._utils.formatting import abbreviate, format_shape, printable
from jaxseg._utils.lazy_array import Box, Lazy
from jaxseg.errors import JaxsegError, notice
from jaxseg.io.image import Image

ALL = "all"
_LISTED = 40
_ASSOCIATED = re.compile(r"(?<![a-z])(macro|label|overview|thumbnail|preview)(?![a-z])|^map$")


@dataclass(frozen=True)
class Entry:
    """One of a file's images, before it is opened.

    Attributes:
        open: Reads its header.
        names: What `--series` may call it, beside its number.
        description: Its line in a listing.
        inner: The path within the file that leads to this image alone, if there is one.
        is_associated: It is a slide's overview, label or thumbnail, and so is never the default.
    """

    open: Callable[[], Image]
    names: tuple[str, ...] = ()
    description: str = ""
    inner: str = ""
    shape: tuple[int, ...] = ()
    is_associated: bool = False

    @classmethod
    def of(
        cls, open: Callable[[], Image], shape: Sequence[int], title: str = "", inner: str = ""
    ) -> "Entry":
        names = tuple(dict.fromkeys(filter(None, (inner, title))))
        return cls(open, names, ", ".join([*names, format_shape(shape)]), inner, tuple(shape))


def is_associated_name(title: str) -> bool:
    return bool(_ASSOCIATED.search(title.lower()))


def with_associated(entries: Sequence[Entry]) -> list[Entry]:
    """Mark a slide's overview and label. A "label" of a scan's shape is a stain, or a mask."""
    shapes = {entry.shape for entry in entries if not any(map(is_associated_name, entry.names))}

    def is_associated(entry: Entry) -> bool:
        title = next(filter(is_associated_name, entry.names), None)
        if title is None or not shapes:
            return False
        return entry.shape not in shapes or "label" not in title.lower()

    return [replace(entry, is_associated=is_associated(entry)) for entry in entries]


def scans(entries: Sequence[Entry]) -> dict[int, Entry]:
    """Return the entries that are not associated images, by their numbers in the listing."""
    if left_out := [entry.names[-1] for entry in entries if entry.is_associated]:
        notice(f"Leaving out a slide's {printable(abbreviate(left_out))}. --series can pick one.")
    return {number: entry for number, entry in enumerate(entries, 1) if not entry.is_associated}


def choose(entries: Sequence[Entry], name: str, series: str | None, what: str = "images") -> Entry:
    """Pick the entry that `series` names, or else the only scan. Otherwise raise, with a listing.

    `name` is what the error calls the file, and `what` its images.
    """
    numbered = dict(enumerate(entries, 1))
    if series in (None, ALL):
        matches = list(scans(entries).values())
    else:
        matches = [entry for number, entry in numbered.items() if series == str(number)]
        matches = matches or [entry for entry in entries if str(series).strip("/") in entry.names]
    if len(matches) == 1:
        return matches[0]
    lines = [f"  {number}: {printable(entry.description)}" for number, entry in numbered.items()]
    if len(lines) > _LISTED:
        lines[_LISTED:] = [f"  ...and {len(lines) - _LISTED} more."]
    problem = f", and --series {series!r} names {len(matches)} of them" if series else ""
    raise JaxsegError(
        f"{name} holds {len(entries)} {what}{problem}. Pick one by its number here, as in "
        "--series 1 (in Python, series=1), or take each with --series all:\n" + "\n".join(lines)
    )


def at_position(image: Image, position: dict[int, int]) -> Image:
    """One of the images that an array holds. `position` has an index for some of its axes."""
    if not position:
        return image
    stored = image.stored

    def read(box: Box) -> np.ndarray:
        spans = list(box)
        for axis, index in position.items():
            spans[axis] = slice(index, index + 1)
        return stored[tuple(spans)]

    shape = tuple(1 if axis in position else size for axis, size in enumerate(stored.shape))
    return replace(
        image,
        stored=Lazy(shape, read),
        axes="".join("-" if axis in position else letter for axis, letter in enumerate(image.axes)),
        levels=tuple(at_position(level, position) for level in image.levels),
    )


def in_natural_order(name: str) -> list[int | str]:
    """A key that sorts `2` before `10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]
