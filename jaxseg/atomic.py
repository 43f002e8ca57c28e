"""Outputs appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxseg.errors import JaxsegError

# What marks a folder as one that jaxseg writes. Any other folder holds somebody's files.
_OUR_SUFFIXES = (".jaxseg", ".zarr")
_OUR_FILES = ("manifest.json", "zarr.json", ".zarray", ".zgroup")


def check_writable(path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Refuse a path that `atomic` would refuse. Call it before long work, to fail early."""
    path = Path(path)
    if not os.path.lexists(path):
        return
    if not overwrite:
        raise JaxsegError(
            f"{path} already exists. Choose another name, or replace it with --overwrite "
            "(in Python, overwrite=True)."
        )
    if path.is_dir() and any(path.iterdir()):
        marked = any((path / name).exists() for name in _OUR_FILES)
        if not marked and path.suffix.lower() not in _OUR_SUFFIXES:
            raise JaxsegError(
                f"{path} is a folder with other files in it, so it will not be replaced. "
                "Choose another name, or remove it yourself."
            )


@contextmanager
def atomic(path: str | os.PathLike[str], *, overwrite: bool = False) -> Iterator[Path]:
    """Give a temporary path at which to make a file or a folder, and move it to `path` after.

    The temporary path is absolute, does not exist yet, and has the same name as `path`, so
    libraries that choose a format by suffix work. Parent folders are made as needed.

        with atomic("mask.png") as temporary:
            image.save(temporary)
    """
    check_writable(path, overwrite=overwrite)
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".jaxseg-partial-", dir=target.parent))
    try:
        yield scratch / target.name
        check_writable(path, overwrite=overwrite)
        move(scratch / target.name, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def move(finished: Path, target: Path) -> None:
    """Rename over whatever is at `target`, which ends up beside `finished` if it is a folder."""
    if not target.exists() or not (target.is_dir() or finished.is_dir()):
        finished.replace(target)
        return
    old = target.replace(finished.with_name(finished.name + ".old"))
    try:
        finished.replace(target)
    except BaseException:
        old.replace(target)
        raise
