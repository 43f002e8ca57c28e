"""Where a streamed output collects on disk, so that a run that was killed can go on."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from jaxseg.errors import notice
from jaxseg.io.image import Box


class Scratch:
    """A compressed array in a folder, and a record of which of its chunks are done.

    It is the sink of `Predictor.stream`. Work that was left under another `key` is thrown away.
    With no folder it keeps nothing, which suits the processes that do not write.
    """

    def __init__(
        self,
        folder: Path | None,
        key: str,
        shape: tuple[int, ...],
        chunks: tuple[int, ...],
        dtype: Any,
    ) -> None:
        from jaxseg.io.zarr import open_array

        self.folder, self.shape, self.chunks = folder, shape, chunks
        grid = tuple(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=False))
        if folder is None:
            self._done: Any = np.zeros(grid, bool)
            return
        label = folder / "key"
        resumes = label.exists() and label.read_text() == key
        if not resumes:
            self.discard()
            folder.mkdir(parents=True)
        self._array = open_array(folder / "array", shape, (*chunks, shape[-1]), dtype)
        # What is written to a mapped file outlives the process, however it ends.
        self._done = np.lib.format.open_memmap(
            folder / "done.npy", "r+" if resumes else "w+", bool, grid
        )
        if not resumes:
            label.write_text(key)
        elif self._done.any():
            notice(f"Resuming: {self._done.mean():.0%} was done by an earlier run.")

    def has(self, box: Box) -> bool:
        sides = zip(box, self.chunks, strict=True)
        touched = (slice(cut.start // size, -(-cut.stop // size)) for cut, size in sides)
        return bool(self._done[tuple(touched)].all())

    def __setitem__(self, box: Box, block: Any) -> None:
        if self.folder is not None:
            self._array[box] = np.asarray(block)
        sides = zip(box, self.chunks, self.shape, strict=False)
        covered = (
            slice(-(-cut.start // size), None if cut.stop == end else cut.stop // size)
            for cut, size, end in sides
        )
        self._done[tuple(covered)] = True

    def __getitem__(self, box: Box) -> np.ndarray:
        return self._array[box].read().result()

    def discard(self) -> None:
        if self.folder is not None:
            shutil.rmtree(self.folder, ignore_errors=True)
