"""Row maps: each output row along an axis is a weighted sum of a few input rows.

Resizing, padding, cropping, flipping and rolling are all row maps. XLA's own forms of them gather
the whole array, and on jax 0.10 give a wrong gradient on a 2-D mesh.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.errors import JaxsegError
from jaxseg.ops.record import op
from jaxseg.ops.window import checked
from jaxseg.sharding.annotate import shard_counts
from jaxseg.sharding.halo import along, deal, on_blocks, own, take_rows


@dataclass(frozen=True, eq=False)
class RowMap:
    """`index` is `(rows, taps)`. Without `weight` there is one tap, and -1 stands for `fill`."""

    index: np.ndarray
    weight: np.ndarray | None = None
    fill: float = 0

    def _key(self) -> tuple[Any, ...]:
        weight = None if self.weight is None else self.weight.tobytes()
        return self.index.shape, self.index.tobytes(), weight, self.fill

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowMap) and self._key() == other._key()


@op
def remap(x: jax.Array, *, axis: int, rows: RowMap) -> jax.Array:
    """Apply a row map along an array axis."""
    count = shard_counts(x.ndim)[axis]
    size = [len(rows.index) if i == axis else x.shape[i] for i in range(1, x.ndim - 1)]
    index = deal(rows.index, count)
    if rows.weight is None and not _repeats(rows.index[:, 0]):
        return on_blocks(lambda b: take_rows(b[0], axis, index[..., 0], rows.fill), size, [x])

    # Each row that a device needs is sent once, however many outputs read it.
    needed = [np.unique(mine[mine >= 0]) for mine in index]
    most = max(1, *map(len, needed))
    wanted = np.stack([np.pad(n, (0, most - len(n)), constant_values=-1) for n in needed])
    local = np.stack([np.searchsorted(n, mine) for n, mine in zip(needed, index, strict=True)])
    local = np.where(index < 0, -1, local)

    def work(blocks: Sequence[jax.Array]) -> jax.Array:
        block = take_rows(blocks[0], axis, wanted) if count > 1 else blocks[0]
        weight = None if rows.weight is None else own(deal(rows.weight, count, 0), axis, x.ndim)
        return mix(block, axis, own(local if count > 1 else index, axis, x.ndim), weight, rows.fill)

    return on_blocks(work, size, [x])


def mix(block: jax.Array, axis: int, index: Any, weight: Any, fill: float) -> jax.Array:
    """Apply a row map's tables to an array that is all on one device."""
    taps = [jnp.take(block, index[:, t], axis, mode="clip") for t in range(index.shape[1])]
    if weight is None:
        inside = along(index[:, 0] >= 0, axis, block.ndim)
        return jnp.where(inside, taps[0], jnp.asarray(fill, block.dtype))
    weight = jnp.asarray(weight, jnp.promote_types(block.dtype, jnp.float32))
    terms = [tap * along(weight[:, t], axis, block.ndim) for t, tap in enumerate(taps)]
    return sum(terms[1:], terms[0]).astype(block.dtype)


def _repeats(index: np.ndarray) -> bool:
    """Whether rows are read so often that sending the output's rows would waste the links."""
    return len(np.unique(index[index >= 0])) * 1.5 <= int(np.count_nonzero(index >= 0))


def pick(x: jax.Array, axis: int, index: Any, fill: float = 0) -> jax.Array:
    """The rows `index` along an array axis, with `fill` for -1."""
    index = np.asarray(index, np.int64)
    if np.array_equal(index, np.arange(x.shape[axis])):
        return x
    if not len(index):
        raise JaxsegError("The input is too small for this network: a map is cropped to nothing.")
    return remap(x, axis=axis, rows=RowMap(index[:, None], fill=fill))


_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(
    x: jax.Array, sides: Sequence[tuple[int, int]], mode: str = "constant", value: float = 0
) -> jax.Array:
    """Pad each spatial axis by `(before, after)`. Negative amounts crop.

    The modes are PyTorch's: "constant", "reflect", "replicate" and "circular".
    """
    if len(sides) != x.ndim - 2:
        raise JaxsegError(f"Give (before, after) for each of {x.ndim - 2} spatial axes: {sides}.")
    for axis, (before, after) in enumerate(sides, start=1):
        x = pick(x, axis, padded_rows(x.shape[axis], before, after, mode), value)
    return x


def padded_rows(extent: int, before: int, after: int, mode: str) -> np.ndarray:
    """The source of each row of a padded axis, or -1 where there is none."""
    if mode != "constant" and mode not in _PAD_MODES:
        raise JaxsegError(f"There is no padding {mode!r}. Use constant, {', '.join(_PAD_MODES)}.")
    if mode == "reflect" and max(before, after) >= extent:
        raise JaxsegError(
            f"The input is too small for this network: a map of {extent} rows cannot be "
            f"reflected by {max(before, after)}. Use a larger input."
        )
    options: Any = {"mode": _PAD_MODES[mode]} if mode in _PAD_MODES else {"constant_values": -1}
    rows = np.pad(np.arange(extent), (max(checked(before), 0), max(checked(after), 0)), **options)
    return rows[max(-before, 0) : max(len(rows) + min(after, 0), 0)]


def centre(x: jax.Array, size: Sequence[int]) -> jax.Array:
    """Pad with zeros or crop to a spatial size, evenly. An odd row is added or cut at the end."""
    gaps = [want - have for want, have in zip(size, x.shape[1:-1], strict=True)]
    return pad(x, [(int(gap / 2), gap - int(gap / 2)) for gap in gaps])
