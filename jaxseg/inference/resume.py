"""Where a streamed output collects on disk, so that a run that was killed can go on."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from jaxseg._utils.arithmetic import ceil_div
from jaxseg._utils.atomic import explaining_full_disk, locked
from jaxseg._utils.lazy_array import Box
from jaxseg.errors import notice
from jaxseg.recipe.postprocess import checked


class PartialOutput:
    """A compressed array in a folder, and a record of which of its chunks are done.

    It is the sink of `NetworkRunner.stream`, and is locked until it is closed. Work that was left
    under another `key` is thrown away. With no folder it keeps nothing, which suits the processes
    that do not write.
    """

    def __init__(
        self,
        folder: Path | None,
        key: str,
        shape: tuple[int, ...],
        chunks: tuple[int, ...],
        dtype: DTypeLike,
    ) -> None:
        self.folder = folder
        self.shape = shape
        self.chunks = chunks
        self.dtype = np.dtype(dtype)
        grid = [ceil_div(size, chunk) for size, chunk in zip(shape, chunks, strict=False)]
        self._done = np.zeros(grid, bool)
        with ExitStack() as opening:
            if folder is not None:
                opening.enter_context(locked(folder))
                with explaining_full_disk(folder):
                    self._open(folder, key)
            self._lock = opening.pop_all()

    def _open(self, folder: Path, key: str) -> None:
        from jaxseg.io.filetypes.zarr import open_array

        label = folder / "key"
        if not (label.exists() and label.read_text() == key):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            np.save(folder / "done.npy", self._done)
            label.write_text(key)
        chunks = (*self.chunks, self.shape[-1])
        self._array = open_array(folder / "array", self.shape, chunks, self.dtype)
        # What is written to a mapped file outlives the process, however it ends.
        self._done = np.lib.format.open_memmap(folder / "done.npy", "r+")
        if self._done.any():
            notice(f"Resuming: {self._done.mean():.0%} was done by an earlier run.")

    def has(self, box: Box) -> bool:
        sides = zip(box, self.chunks, strict=True)
        touched = (slice(cut.start // size, ceil_div(cut.stop, size)) for cut, size in sides)
        return bool(self._done[tuple(touched)].all())

    def __setitem__(self, box: Box, block: np.ndarray) -> None:
        checked(block)
        if self.folder is not None:
            with explaining_full_disk(self.folder):
                self._array[box] = block
        sides = zip(box, self.chunks, self.shape, strict=False)
        covered = (
            slice(ceil_div(cut.start, size), None if cut.stop == end else cut.stop // size)
            for cut, size, end in sides
        )
        self._done[tuple(covered)] = True

    def __getitem__(self, box: Box) -> np.ndarray:
        return self._array[box].read().result()

    def close(self, keep: bool) -> None:
        """Let another run have the folder. Unless the work is to be kept, remove it."""
        if self.folder is not None and not keep:
            shutil.rmtree(self.folder, ignore_errors=True)
        self._lock.close()
