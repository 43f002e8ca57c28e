"""Paths that lead into a file or a store, such as `cells.h5/raw`, and the arrays within a store.

A store is a Zarr or N5 folder, whose subfolders are groups and arrays.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

from jaxseg.io.series import in_natural_order

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
_DEEPEST = 12  # Levels of groups. A link could lead round in a circle.


def split_path(path: Path) -> tuple[Path, str]:
    """Split `cells.h5/raw` into the HDF5 file or N5 store, and the path inside it.

    Any other path is returned whole, with an empty string.
    """
    for parent in path.parents:
        end = parent.suffix.lower()
        is_file = end in HDF5_SUFFIXES and not parent.is_dir()
        # A plain folder that happens to have such a name holds files with suffixes of their own.
        is_group = path.suffix.lower() not in (".n5", ".zarr") if path.is_dir() else not path.suffix
        is_store = end == ".n5" and is_group
        if is_file or is_store:
            return parent, path.relative_to(parent).as_posix()
    return path, ""


def walk(group: Path, is_image: Callable[[Path], bool], depth: int = _DEEPEST) -> Iterator[Path]:
    """The folders of a store that are images, without looking inside those."""
    if is_image(group):
        yield group
    elif depth:
        children = [path for path in group.iterdir() if path.is_dir() and path.name[0] != "."]
        for child in sorted(children, key=lambda path: in_natural_order(path.name)):
            yield from walk(child, is_image, depth - 1)


def inner_path(folder: Path, store: Path) -> str:
    """Return a folder's path within its store, which is empty for the store itself."""
    return "" if folder == store else folder.relative_to(store).as_posix()
