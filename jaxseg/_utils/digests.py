"""Digests of what decides a run's result, so that only the same run can resume it.

Training checkpoints store them. What they are made from must not change between releases.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np


def digest(value: object) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def array_digest(array: np.ndarray) -> str:
    content = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest([array.shape, array.dtype.name, content.hexdigest()])


def content_digest(paths: Iterable[Path]) -> str:
    """Of the bytes in some files and folders, wherever they lie and whenever they were written."""
    contents = []
    for path in files_in(paths):
        with path.open("rb") as file:
            contents.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(contents)


def tree_digest(path: Path) -> str:
    """Of a file's bytes, or of a folder's files with their names, such as a Zarr store's chunks."""
    files = files_in([path]) if path.is_dir() else [path]
    names = [file.relative_to(path).as_posix() for file in files]
    return digest([names, content_digest(files)])


def stamp_digest(paths: Iterable[Path]) -> str:
    """Of the places, sizes and times of files that are too large to read for this alone."""
    return digest(
        [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files_in(paths)]
    )


def files_in(paths: Iterable[Path]) -> list[Path]:
    """The files themselves, and those under the folders, but for what a file manager leaves."""
    found = (file for path in paths for file in (path, *sorted(path.rglob("*"))))
    litter = (".DS_Store", "._", "Thumbs.db", "desktop.ini")
    return [file for file in found if file.is_file() and not file.name.startswith(litter)]
