"""Where maps wait between passes over the tiles: in the host's memory, or else on disk."""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from jaxseg._utils.atomic import explaining_full_disk
from jaxseg.engine.memory import host_memory


def memory_room() -> int:
    """A quarter of the memory. Examples are cached in another, and CPU devices take the rest."""
    return host_memory() // 4


def disk_room() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free // 2


class HostBuffers:
    """Gives arrays in memory while those that are alive leave room, and then in nameless files.

    Only a backward pass needs so much that it `may_spill`. A prediction's plan keeps within memory.
    """

    def __init__(self, may_spill: bool) -> None:
        self._room = memory_room() if may_spill else math.inf

    def zeros(self, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if nbytes > max(self._room, 0):
            return _on_disk(nbytes).view(dtype).reshape(shape)
        array = np.zeros(shape, dtype)
        self._room -= nbytes
        weakref.finalize(array, self._give_back, nbytes)
        return array

    def _give_back(self, nbytes: int) -> None:
        self._room += nbytes


def _on_disk(nbytes: int) -> np.ndarray:
    with explaining_full_disk(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
        # A write to a mapped file that finds the disk full kills the process, so claim room first.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, nbytes)
        return np.asarray(np.memmap(file, np.uint8, "w+", shape=nbytes))
