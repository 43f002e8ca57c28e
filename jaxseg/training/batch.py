"""A batch, or a part of one: `(inputs, labels)`, and perhaps a weight map.

Several inputs come as a tuple, and several labels as a tuple or a dict. Arrays are channels-last.
A map of labels or weights may lack its channel axis on the host, but has one on the devices.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxseg.sharding import transfer
from jaxseg.sharding.annotate import constrain

Part = Sequence[Any]
Size = tuple[int, ...]


class Ragged(tuple[Any, ...]):
    """A batch whose examples were padded at the end. `sizes` has the true size of each."""

    sizes: Sequence[Size]

    @staticmethod
    def of(arrays: Sequence[Any], sizes: Sequence[Size]) -> "Ragged":
        batch = Ragged(arrays)
        batch.sizes = sizes
        return batch


def true_sizes(batch: Part) -> Sequence[Size] | None:
    return batch.sizes if isinstance(batch, Ragged) else None


def image(part: Part) -> Any:
    """The first input."""
    return jax.tree.leaves(part[0])[0]


def masks(part: Part) -> list[Any]:
    """The labels that are maps."""
    rank = image(part).ndim
    return [labels for labels in jax.tree.leaves(part[1]) if labels.ndim in (rank - 1, rank)]


def mask(part: Part) -> Any:
    """The labels that are scored: the largest map."""
    return max(masks(part), key=lambda labels: math.prod(labels.shape[: image(part).ndim - 1]))


def has_one_target(part: Part) -> bool:
    return not isinstance(part[1], tuple | dict)


def flat(part: Part) -> Part:
    """For each array on the host, whether it is a map without a channel axis."""
    rank = image(part).ndim
    targets = jax.tree.map(lambda array: array.ndim == rank - 1, tuple(part[1:]))
    return jax.tree.map(lambda _: False, part[0]), *targets


def shapes(part: Part) -> Part:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), tuple(part))


def key(part: Part) -> Hashable:
    """Equal for parts that one program serves."""
    leaves, structure = jax.tree.flatten(shapes(part))
    return *leaves, structure


def blanks(part: Part) -> Part:
    """Arrays of these shapes, which take no memory."""
    return jax.tree.map(lambda a: np.broadcast_to(np.zeros((), a.dtype), a.shape), tuple(part))


def cut(batch: Part, count: int) -> list[Part]:
    size = len(image(batch)) // count
    return [
        jax.tree.map(lambda array: array[start : start + size], tuple(batch))  # noqa: B023
        for start in range(0, count * size, size)
    ]


def cropped(part: Part, size: Size) -> Part:
    """The start of each map, up to `size` on the image. A target image may be finer."""
    whole = image(part).shape[1:-1]

    def start(array: np.ndarray) -> np.ndarray:
        zooms = zip(size, array.shape[1:], whole, strict=False)
        return array[:, *(slice(n * have // full) for n, have, full in zooms)]

    return jax.tree.map(start, tuple(part))


def with_channels(part: Part) -> Part:
    return jax.tree.map(lambda a, is_flat: a[..., None] if is_flat else a, tuple(part), flat(part))


def padded(described: Part, mesh: Mesh) -> Part:
    """The shapes and shardings that `placed` gives."""
    arrays = with_channels(blanks(described))
    return jax.tree.map(lambda array: transfer.padded(array.shape, array.dtype, mesh), arrays)


def placed(part: Part, mesh: Mesh) -> Part:
    return jax.tree.map(lambda array: transfer.place(array, mesh), with_channels(part))


def trimmed(on_devices: Part, described: Part) -> Part:
    """Inside jit, without the padding of `placed`."""
    real = with_channels(blanks(described))
    return jax.tree.map(lambda array, like: transfer.trim(array, like.shape), on_devices, real)


def constrained(part: Part) -> Part:
    return jax.tree.map(constrain, part)


def split(part: Part) -> tuple[dict[str, Any], list[Any]]:
    """For tiles: the arrays that each gets whole, by name, and the maps."""
    rank = image(part).ndim
    arrays = jax.tree.leaves(with_channels(part))
    whole = {_name(number): array for number, array in enumerate(arrays) if array.ndim != rank}
    return whole, [array for array in arrays if array.ndim == rank]


def joined(described: Part, whole: Mapping[str, Any], maps: Sequence[Any]) -> Part:
    """The reverse of `split`."""
    leaves, structure = jax.tree.flatten(tuple(described))
    names = map(_name, range(len(leaves)))
    rest = iter(maps)
    return jax.tree.unflatten(structure, [whole[n] if n in whole else next(rest) for n in names])


def _name(number: int) -> str:
    return f"<array {number}>"
