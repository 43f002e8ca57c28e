"""Winograd's F(4, 3) convolution (Lavin and Gray, 2016) for CPU devices, in 2-D and 3-D.

A patch of 6 rows gives 4 rows of output with 6 products in place of 12, along each axis. The patch
and the kernel are transformed by `_INPUT` and `_KERNEL`, multiplied position by position, and
transformed back by `_OUTPUT`. The feature map is taken in chunks of patches that stay in the CPU's
cache, so beside its result a conv needs only a few megabytes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxseg._utils.arithmetic import ceil_div
from jaxseg.ops.numerics import at_least_float32, zero_after
from jaxseg.ops.stencil import Stencil

Location = TypeVar("Location")

# The method evaluates polynomials at these points. They round several times less than the usual 0,
# ±1 and ±2.
_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])
_CHUNK_NUMBERS = 2**19  # About how many numbers the transformed patches of a chunk hold.


def _evaluation(terms: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at each point, and at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_OUTPUT = _evaluation(4).T
_KERNEL = _evaluation(3)
_INPUT = np.linalg.inv(_evaluation(6)).T


def _transform(matrix: np.ndarray, x: jax.Array, dims: int) -> jax.Array:
    """Apply a matrix along each of the `dims` axes that are flattened into the first of `x`."""
    plane = jnp.asarray(np.kron(matrix, matrix), x.dtype)
    if dims == 2:
        y = plane @ x.reshape(len(x), -1)
    else:
        y = jnp.asarray(matrix, x.dtype) @ x.reshape(matrix.shape[1], -1)
        y = y.reshape(len(matrix), plane.shape[1], -1)
        y = jnp.broadcast_to(plane, (len(matrix), *plane.shape)) @ y
    return y.reshape(-1, *x.shape[1:])


@dataclass(frozen=True)
class _Chunks:
    """An output of `extents` (batch, then space), cut into chunks of `lengths`."""

    extents: tuple[int, ...]
    lengths: tuple[int, ...]

    @staticmethod
    def of(extents: Sequence[int], channels: int) -> "_Chunks":
        """Choose chunks that fit the cache, filling the innermost axis first."""
        # Every chunk reads the whole kernel, so a wide one needs more patches to be worth it.
        least = min(max(channels / 2, 48), 256)
        room = max(_CHUNK_NUMBERS / (6 ** (len(extents) - 1) * channels), least)
        lengths: list[int] = []
        for axis, extent in reversed(list(enumerate(extents))):
            unit = 4 if axis else 1
            patches = ceil_div(extent, unit)
            patches = ceil_div(patches, max(1, round(patches / room)))
            lengths.insert(0, min(patches * unit, extent))
            room = max(room / patches, 1)
        return _Chunks(tuple(extents), tuple(lengths))

    @property
    def counts(self) -> list[int]:
        return [ceil_div(n, length) for n, length in zip(self.extents, self.lengths, strict=True)]

    @property
    def patches(self) -> list[int]:
        """Patches along each axis of a chunk."""
        return [self.lengths[0], *(ceil_div(length, 4) for length in self.lengths[1:])]

    def origin(self, number: ArrayLike) -> list[jax.Array]:
        """Return the first output position of the chunk with this number."""
        pairs = zip(jnp.unravel_index(number, self.counts), self.lengths, strict=True)
        return [index.astype(jnp.int32) * length for index, length in pairs]

    def indices(self, shape: Sequence[int], starts: Sequence[jax.Array], width: int) -> jax.Array:
        """Index a chunk's patches, each `width` wide, in a flattened feature map of `shape`.

        The result is `(position in the patch, patch)`, with -1 beyond the edges.
        """
        dims = len(starts) - 1
        flat = jnp.zeros((), jnp.int32)
        inside = jnp.ones((), bool)
        grid = np.indices([width] * dims + self.patches, np.int32, sparse=True)
        for axis, start in enumerate(starts):
            rows = start + (4 * grid[dims + axis] + grid[axis - 1] if axis else grid[dims])
            flat = flat * shape[axis] + rows
            inside = inside & (rows >= 0) & (rows < shape[axis])
        return jnp.where(inside, flat, -1).reshape(width**dims, -1)

    def inputs(
        self, shape: Sequence[int], origin: Sequence[jax.Array], stencil: Stencil
    ) -> jax.Array:
        """Return the `indices` that are read by the chunk whose output starts at `origin`."""
        batch, *rows = origin
        starts = [row - before for row, (before, _) in zip(rows, stencil.padding, strict=True)]
        return self.indices(shape, [batch, *starts], 6)

    def loop(
        self,
        locate: Callable[[ArrayLike], Location],
        step: Callable[[Location, jax.Array], jax.Array],
        start: jax.Array,
    ) -> jax.Array:
        """Update `result = step(locate(number), result)` for each chunk, beginning with `start`.

        Each turn locates the next one's chunk. Otherwise XLA would fuse that arithmetic into the
        reads, which then take up to twice as long.
        """

        def turn(
            number: jax.Array, carried: tuple[Location, jax.Array]
        ) -> tuple[Location, jax.Array]:
            return locate(number + 1), step(*carried)

        first = np.int32(0)
        count = np.int32(math.prod(self.counts))
        return lax.fori_loop(first, count, turn, (locate(first), start))[1]


def _read(parts: Sequence[jax.Array], indices: jax.Array) -> jax.Array:
    """Patches as `(position in the patch, patch, channel)`, with zeros beyond the edges."""
    taken = [jnp.take(x.reshape(-1, x.shape[-1]), indices, 0, mode="clip") for x in parts]
    return at_least_float32(jnp.where(indices[..., None] >= 0, jnp.concatenate(taken, -1), 0))


def convolve(
    parts: Sequence[jax.Array],
    kernel: jax.Array,
    stencil: Stencil,
    finish: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Return `finish(convolution)`. It is applied to each chunk while that is in the cache."""
    dims = len(stencil.size)
    dtype = parts[0].dtype
    extents = (len(parts[0]), *stencil.output(parts[0].shape[1:-1]))
    chunks = _Chunks.of(extents, max(kernel.shape[-2:]))
    # Otherwise XLA transforms every layer's kernel and allocates every result at the start.
    zero = zero_after(parts[-1])
    transformed_kernel = _transform(
        _KERNEL, at_least_float32(kernel + zero).reshape(-1, *kernel.shape[-2:]), dims
    )

    def locate(number: ArrayLike) -> tuple[list[jax.Array], jax.Array]:
        # The last chunk steps back to end at the edge.
        last = np.subtract(chunks.extents, chunks.lengths).tolist()
        origin = list(map(jnp.minimum, chunks.origin(number), last))
        return origin, chunks.inputs(parts[0].shape, origin, stencil)

    def step(located: tuple[list[jax.Array], jax.Array], result: jax.Array) -> jax.Array:
        origin, indices = located
        patches = _transform(_INPUT, _read(parts, indices), dims)
        y = _transform(_OUTPUT, patches @ transformed_kernel, dims)
        # Put each patch's 4 rows next to the patch's own axis, and merge the two.
        y = y.reshape(*[4] * dims, *chunks.patches, -1)
        interleaved = [i for axis in range(dims) for i in (dims + 1 + axis, axis)]
        y = y.transpose(dims, *interleaved, -1).reshape(
            -1, *(4 * n for n in chunks.patches[1:]), y.shape[-1]
        )
        y = finish(y[tuple(map(slice, chunks.lengths))].astype(dtype))
        return lax.dynamic_update_slice(
            result, y, [*origin, np.int32(0)], allow_negative_indices=False
        )

    # Filled with `zero` itself, it would be fused with the input's sources, and keep them alive.
    blank = jnp.full((*extents, kernel.shape[-1]), zero_after(transformed_kernel), dtype)
    return chunks.loop(locate, step, blank)


@partial(jax.jit, static_argnames="stencil")  # So that layers of one shape are traced once.
def kernel_gradient(parts: Sequence[jax.Array], dy: jax.Array, stencil: Stencil) -> jax.Array:
    """Return the kernel's gradient from the output's, `dy`.

    It is summed in the transformed space.
    """
    dims = len(stencil.size)
    inputs = sum(x.shape[-1] for x in parts)
    outputs = dy.shape[-1]
    chunks = _Chunks.of(dy.shape[:-1], max(inputs, outputs))

    def locate(number: ArrayLike) -> tuple[jax.Array, jax.Array]:
        origin = chunks.origin(number)
        return chunks.inputs(parts[0].shape, origin, stencil), chunks.indices(dy.shape, origin, 4)

    def step(indices: tuple[jax.Array, jax.Array], total: jax.Array) -> jax.Array:
        x_patches = _transform(_INPUT, _read(parts, indices[0]), dims)
        dy_patches = _transform(_OUTPUT.T, _read([dy], indices[1]), dims)
        return total + jnp.einsum("pti,pto->pio", x_patches, dy_patches)

    total = chunks.loop(
        locate, step, jnp.full((6**dims, inputs, outputs), at_least_float32(zero_after(dy)))
    )
    return _transform(_KERNEL.T, total, dims).reshape(*stencil.size, inputs, outputs)
