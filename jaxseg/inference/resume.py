"""Where a streamed output collects on disk, so that a run that was killed can go on.

The output is written box by box into a Zarr array in a scratch folder, beside a flag for each chunk
that is complete. A rerun skips those. The real output is written from it at the end.
"""

import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from jaxseg._utils.arithmetic import ceil_div
from jaxseg._utils.atomic import explaining_full_disk, locked
from jaxseg._utils.lazy_array import Box
from jaxseg.errors import notice
from jaxseg.recipe.postprocess import require_finite


class PartialOutput:
    """A compressed array in a folder, and a record of which of its chunks are done.

    A streamed prediction assigns its boxes to it. The folder is locked until it is closed.

    Args:
        folder: Where to keep it. With None it keeps nothing, which suits the processes that do not
            write.
        key: A digest of the job. Work that was left under another key is thrown away.
        shape: `(*spatial, channels)`.
        chunks: The spatial size of a chunk.
        dtype: The type of the values.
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

        key_file = folder / "key"
        if not (key_file.exists() and key_file.read_text() == key):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            np.save(folder / "done.npy", self._done)
            key_file.write_text(key)
        chunks = (*self.chunks, self.shape[-1])
        self._array = open_array(folder / "array", self.shape, chunks, self.dtype)
        # What is written to a memory-mapped file outlives the process, however it ends.
        self._done = np.lib.format.open_memmap(folder / "done.npy", "r+")
        if self._done.any():
            notice(f"Resuming: {self._done.mean():.0%} was done by an earlier run.")

    def has(self, box: Box) -> bool:
        """Whether every chunk that a box touches is done."""
        sides = zip(box, self.chunks, strict=True)
        touched = (slice(span.start // size, ceil_div(span.stop, size)) for span, size in sides)
        return bool(self._done[tuple(touched)].all())

    def __setitem__(self, box: Box, values: np.ndarray) -> None:
        require_finite(values)
        if self.folder is not None:
            with explaining_full_disk(self.folder):
                self._array[box] = values
        # Only the chunks that the box covers wholly are done.
        sides = zip(box, self.chunks, self.shape, strict=False)
        covered = (
            slice(ceil_div(span.start, size), None if span.stop == end else span.stop // size)
            for span, size, end in sides
        )
        self._done[tuple(covered)] = True

    def __getitem__(self, box: Box) -> np.ndarray:
        return self._array[box].read().result()

    def close(self, keep: bool) -> None:
        """Let another run have the folder. Unless the work is to be kept, remove it."""
        if self.folder is not None and not keep:
            shutil.rmtree(self.folder, ignore_errors=True)
        self._lock.close()
