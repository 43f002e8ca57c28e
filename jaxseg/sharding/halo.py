"""Work on each device's own shard, with the rows it lacks sent by its neighbours.

This is for the ops that `ops.route` does not leave to XLA's partitioner. Along an axis of
`n` rows split `k` ways, device `j` owns rows `j * s` to `(j + 1) * s`, where `s = ceil(n / k)`.
XLA uses the same layout, so entering and leaving a shard moves no data.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxseg.sharding.annotate import axis_names, constrain, shard_counts, spec_for


def on_shards(
    work: Callable[..., jax.Array],
    size: Sequence[int],
    maps: Sequence[jax.Array],
    shared: Any = (),
    per_example: Sequence[jax.Array] = (),
) -> jax.Array:
    """Call `work(shards, *shared, *per_example)` on each device, and join the results.

    `size` is the spatial size of the whole result, of which `work` gives this device's rows.
    Each device gets all of `shared`, and its own examples of `per_example`.
    """
    counts = shard_counts(maps[0].ndim)
    if len(maps[0]) == 1:  # As `constrain` does, leave a lone example on every device.
        counts = (1, *counts[1:])
    if all(count == 1 for count in counts):
        return work(maps, *shared, *per_example)
    spec = _naming_idle_axes(spec_for(counts))
    joined = jax.shard_map(
        lambda shards, whole, examples: work(shards, *whole, *examples),
        in_specs=(spec, PartitionSpec(), _naming_idle_axes(spec_for(counts[:1]))),
        out_specs=spec,
        check_vma=False,
    )(
        [constrain(pad_to_shards(constrain(x), counts)) for x in maps],
        shared,
        [pad_to_shards(x, counts[:1]) for x in per_example],
    )
    limits = (maps[0].shape[0], *size, joined.shape[-1])
    return constrain(lax.slice(joined, (0,) * joined.ndim, limits))


def _naming_idle_axes(spec: PartitionSpec) -> PartitionSpec:
    """The same split, with the mesh's axes of size 1 added to the batch's.

    The gradient of `shard_map` sums over each mesh axis that a spec leaves out. Over an axis of
    size 1 that changes nothing, but on CPU devices it still is an all-reduce of the whole shard.
    """
    mesh = jax.sharding.get_abstract_mesh()
    idle = [name for name in mesh.auto_axes if mesh.shape[name] == 1]
    batch, *others = spec
    return PartitionSpec(tuple(filter(None, [batch, *idle])), *others)


def pad_to_shards(x: jax.Array, counts: Sequence[int]) -> jax.Array:
    """Pad the leading axes with zeros until they divide by `counts`."""
    extra = [(0, -extent % count) for extent, count in zip(x.shape, counts, strict=False)]
    if not any(after for _, after in extra):
        return x
    return jnp.pad(x, extra + [(0, 0)] * (x.ndim - len(extra)))


def split_by_device(rows: np.ndarray, count: int, spare: float = -1) -> np.ndarray:
    """Share a table with one entry a row among `count` devices: `(count, rows a device, ...)`."""
    extra = [(0, -len(rows) % count)] + [(0, 0)] * (rows.ndim - 1)
    return np.pad(rows, extra, constant_values=spare).reshape(count, -1, *rows.shape[1:])


def for_this_device(table: np.ndarray, axis: int, ndim: int) -> Any:
    """This device's entry in a table with one for each shard of `axis`. Static if all agree."""
    if (table == table[0]).all():
        return table[0]
    return jnp.asarray(table)[lax.axis_index(axis_names(ndim)[axis])]


def along(vector: Any, axis: int, ndim: int) -> Any:
    """Shape a vector to broadcast along one axis."""
    return vector.reshape([-1 if i == axis else 1 for i in range(ndim)])


def take_rows(shard: jax.Array, axis: int, wanted: np.ndarray, fill: float = 0) -> jax.Array:
    """Inside `on_shards`, give device `j` the rows `wanted[j]` of the whole array.

    A row of -1 is made of `fill`. Only rows that a device lacks are sent.
    """
    owned = shard.shape[axis]
    valid = wanted >= 0
    pieces = []
    places = np.zeros_like(wanted)
    offset = 0
    for message in _messages(wanted, owned):
        if message is None:
            mine = wanted[wanted // owned == np.arange(len(wanted))[:, None]] % owned
            first, length = (mine.min(), int(np.ptp(mine)) + 1) if mine.size else (np.int64(0), 1)
            starts = dict.fromkeys(range(len(wanted)), int(first))
            routes = [(j, j) for j in starts]
            pieces.append(_rows(shard, axis, first, length))
        else:
            starts = message.starts(owned)
            length = message.length
            routes = list(message.spans)
            table = np.array([starts.get(j, max(starts.values())) for j in range(len(wanted))])
            piece = _rows(shard, axis, for_this_device(table, axis, shard.ndim), length)
            pieces.append(lax.ppermute(piece, axis_names(shard.ndim)[axis], routes))
        for sender, receiver in routes:
            sent = valid[receiver] & (wanted[receiver] // owned == sender)
            places[receiver, sent] = wanted[receiver, sent] % owned - starts[sender] + offset
        offset += length
    rows = _select(jnp.concatenate(pieces, axis), axis, places, valid)
    if valid.all():
        return rows
    inside = along(for_this_device(valid, axis, shard.ndim), axis, shard.ndim)
    return jnp.where(inside, rows, jnp.asarray(fill, shard.dtype))


@dataclass
class _Message:
    """One `ppermute`: for each (sender, receiver), the span of the sender's rows to send."""

    from_above: bool
    spans: dict[tuple[int, int], tuple[int, int]] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return max(stop - start for start, stop in self.spans.values())

    def starts(self, owned: int) -> dict[int, int]:
        """Where each sender's slice begins, so that a halo lies next to the receiver's shard."""
        length = self.length
        return {
            sender: max(0, min(stop - length if self.from_above else start, owned - length))
            for (sender, _), (start, stop) in self.spans.items()
        }

    def has_room_for(self, other: "_Message") -> bool:
        clash = any(a == c or b == d for a, b in self.spans for c, d in other.spans)
        return self.from_above == other.from_above and not clash


def _messages(wanted: np.ndarray, owned: int) -> list[_Message | None]:
    """The exchanges, in the order of their rows. None stands for the device's own shard."""
    by_distance: dict[int, _Message] = {}
    for receiver, rows in enumerate(wanted):
        for sender in set((rows[rows >= 0] // owned).tolist()) - {receiver}:
            sent = rows[rows // owned == sender] % owned
            message = by_distance.setdefault(sender - receiver, _Message(sender < receiver))
            message.spans[sender, receiver] = (int(sent.min()), int(sent.max()) + 1)
    # A flip has a different distance for each device. Unmerged, it would take a gather's memory.
    merged: list[_Message] = []
    for _, message in sorted(by_distance.items()):
        host = next((m for m in merged if m.has_room_for(message)), None)
        if host is None:
            merged.append(message)
        else:
            host.spans.update(message.spans)
    return [*(m for m in merged if m.from_above), None, *(m for m in merged if not m.from_above)]


def _select(pool: jax.Array, axis: int, places: np.ndarray, valid: np.ndarray) -> jax.Array:
    """Rows of `pool`, by a slice where they are consecutive, as its gradient is not a scatter."""
    length = places.shape[1]
    shifts = [np.unique((p - np.arange(length))[v]) for p, v in zip(places, valid, strict=True)]
    if any(len(shift) > 1 for shift in shifts):
        return jnp.take(pool, for_this_device(places, axis, pool.ndim), axis, mode="clip")
    usual = next((shift[0] for shift in shifts if len(shift)), 0)
    starts = np.array([shift[0] if len(shift) else usual for shift in shifts])
    before = max(0, -int(starts.min()))
    after = max(0, int(starts.max()) + length - pool.shape[axis])
    if before or after:
        pool = jnp.pad(pool, [(before, after) if i == axis else (0, 0) for i in range(pool.ndim)])
    return _rows(pool, axis, for_this_device(starts + before, axis, pool.ndim), length)


def _rows(x: jax.Array, axis: int, start: Any, length: int) -> jax.Array:
    if isinstance(start, np.integer):
        return lax.slice_in_dim(x, int(start), int(start) + length, axis=axis)
    return lax.dynamic_slice_in_dim(x, start, length, axis, allow_negative_indices=False)


def on_each_device(work: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`work(shared, mine)` on each device alone, with its part of the first axis of `mine`."""
    by_device = PartitionSpec("batch")
    specs = (PartitionSpec(), by_device)
    return jax.shard_map(work, in_specs=specs, out_specs=by_device, check_vma=False)
