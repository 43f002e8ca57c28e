"""The steps that change values and leave pixels where they are.

Each is first bound to an image's statistics, and then works on any block of it. So an image too
large for memory is measured in a first pass, and gets the values that it would get whole.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxseg.errors import JaxsegError, notice
from jaxseg.recipe.steps import Channels, Clip, Intensity, Normalize, Rescale, Step, UnitRange

Blocks = Callable[[], Iterable[np.ndarray]]

_CHUNK = 2**22  # Values measured at a time, to bound float64 temporaries.


@dataclass(frozen=True)
class Values:
    """What a step may need to know about an image. `blocks()` goes through all of it."""

    blocks: Blocks
    dtype: np.dtype
    channels: int
    medical: bool = False
    filled: np.ndarray | None = None  # Only for an image that is one block.


@dataclass(frozen=True)
class Change:
    """What a step does to a block. Clipping aside, it multiplies by `gain` and adds `offset`."""

    apply: Callable[[np.ndarray], np.ndarray]
    gain: Any = 1.0
    offset: Any = 0.0


def changes_values(step: Step) -> bool:
    return isinstance(step, Channels | UnitRange | Intensity)


def bind(step: Step, image: Values) -> Change:
    """Measure what the step needs, and give what carries it out on a block."""
    if isinstance(step, Channels):
        order = existing(step.order, image.channels)
        return Change(lambda block: block[..., order])
    if isinstance(step, UnitRange):
        top = _top(step, image)
        return Change(lambda b: b if top == 1 else np.divide(b, top, dtype=np.float32), 1 / top)
    assert isinstance(step, Intensity)
    chosen = existing(step.channels or range(image.channels), image.channels)
    groups = [[channel] for channel in chosen] if step.per_channel else [chosen]
    changes: dict[int, Change] = {}
    for group in groups:
        if isinstance(step, Normalize):
            changes |= _normalize(step, image, group, chosen)
        else:
            assert isinstance(step, Clip | Rescale)
            changes |= dict.fromkeys(group, _map_range(step, _values(image, group)))

    def change(block: np.ndarray) -> np.ndarray:
        result = block.astype(np.float32, order="C")
        for channel, one in changes.items():
            result[..., channel] = one.apply(result[..., channel])
        return result

    each = [changes.get(channel, Change(np.asarray)) for channel in range(image.channels)]
    return Change(change, np.array([c.gain for c in each]), np.array([c.offset for c in each]))


def existing(wanted: Iterable[int], count: int) -> list[int]:
    """Check that an image of `count` channels has these."""
    channels = list(wanted)
    if max(channels) >= count:
        raise JaxsegError(
            f"The recipe uses channel {max(channels)}, counting from 0, but the image has "
            f"{count} channel(s)."
        )
    return channels


def _top(step: UnitRange, image: Values) -> int:
    """The value that becomes 1."""
    if step.rule == "bytes":
        if image.dtype == np.uint8:
            return 255 if any(block.max() > 1 for block in image.blocks()) else 1
        largest = max(block.max() for block in image.blocks())
        if largest > 255 and image.dtype.kind != "f":
            notice(
                "Dividing values above 255 by 255, as this model's source does. If it was "
                "trained on 8-bit pictures, give the real range, as in --input-range 0,65535."
            )
        return 255 if largest > 1 else 1
    if image.medical or image.dtype.kind != "u":
        return 1
    top = int(np.iinfo(image.dtype).max)
    if top > 255:
        notice(
            f"Scaling {8 * image.dtype.itemsize}-bit pixels by their type's range, 0..{top}. "
            "Set another with --input-range."
        )
    return top


def _values(image: Values, group: list[int], over: str = "all") -> Blocks:
    """The values of some channels, flat, as float32."""

    def chunks() -> Iterator[np.ndarray]:
        for block in image.blocks():
            for channel in group:
                plane = block[..., channel]
                where = _where(plane, over, image)
                flat = plane.ravel() if where is None else plane[where]
                for start in range(0, flat.size, _CHUNK):
                    yield flat[start : start + _CHUNK].astype(np.float32, copy=False)

    return chunks


def _where(plane: np.ndarray, over: str, image: Values) -> np.ndarray | None:
    if over == "filled" and image.filled is None:
        raise JaxsegError("The recipe normalises within the foreground, but has not cropped to it.")
    return plane != 0 if over == "nonzero" else image.filled if over == "filled" else None


def _normalize(
    step: Normalize, image: Values, group: list[int], chosen: list[int]
) -> dict[int, Change]:
    for name, given in (("mean", step.mean), ("std", step.std)):
        if given and len(given) not in (1, len(chosen)):
            raise JaxsegError(
                f"The recipe's {name} has {len(given)} values, for {len(chosen)} channel(s). "
                f"Give 1 or {len(chosen)} with --{name}."
            )
    mean, std = (0, 1) if step.mean and step.std else moments(_values(image, group, step.over))
    means = np.broadcast_to(np.array(step.mean or mean, np.float32), len(chosen))
    stds = np.broadcast_to(np.array(step.std or std or 1, np.float32), len(chosen))

    def shift(i: int) -> Change:
        def change(plane: np.ndarray) -> np.ndarray:
            where = _where(plane, step.over, image)
            result = (plane - means[i]) / stds[i]
            return result if where is None else np.where(where, result, plane)

        return Change(change, 1 / float(stds[i]), -float(means[i]) / float(stds[i]))

    return {channel: shift(chosen.index(channel)) for channel in group}


def _map_range(step: Clip | Rescale, values: Blocks) -> Change:
    ends = [step.low, step.high]
    if step.percentiles:
        found = iter(percentiles(values, [end for end in ends if end is not None]))
        ends = [None if end is None else next(found) for end in ends]
    if isinstance(step, Clip):
        return Change(lambda plane: np.clip(plane, ends[0], ends[1]))
    low, high = np.asarray(ends, float).tolist()
    start, stop = step.to
    gain = (stop - start) / (high - low or 1)
    return Change(
        lambda plane: (plane - low) / (high - low or 1) * (stop - start) + start,
        gain,
        start - low * gain,
    )


def moments(values: Blocks) -> tuple[float, float]:
    """The mean and standard deviation, merged chunk by chunk without cancellation."""
    count = 0
    mean = 0.0
    squares = 0.0
    for chunk in values():
        shift = float(chunk.mean(dtype=np.float64)) - mean
        total = count + chunk.size
        squares += float(chunk.var(dtype=np.float64)) * chunk.size
        squares += shift**2 * count * chunk.size / total
        count = total
        mean = mean + shift * chunk.size / total
    return mean, (squares / max(count, 1)) ** 0.5


def percentiles(values: Blocks, wanted: Sequence[float]) -> list[float]:
    """NumPy's percentiles, exactly, in bounded memory.

    Float32 values sort as their bit patterns do, so one pass counts the high halves of those, and
    a second counts the low halves within the few buckets that matter.
    """
    if set(wanted) <= {0, 100}:
        ends = np.array([(chunk.min(), chunk.max()) for chunk in values()])
        return [float(ends.max() if percent else ends.min()) for percent in wanted]

    def keys() -> Iterator[np.ndarray]:
        for chunk in values():
            bits = chunk.view(np.uint32)
            yield np.where(bits >> 31, ~bits, bits | 2**31)

    below = np.cumsum(sum(np.bincount(key >> 16, minlength=2**16) for key in keys()))
    places = np.asarray(wanted) / 100 * (below[-1] - 1)
    ranks = np.concatenate([np.floor(places), np.ceil(places)]).astype(np.int64)
    buckets = np.searchsorted(below, ranks, "right").tolist()
    counts = {bucket: np.zeros(2**16, np.int64) for bucket in buckets}
    for key in keys():
        for bucket, count in counts.items():
            count += np.bincount(key[key >> 16 == bucket] & 0xFFFF, minlength=2**16)
    found = []
    for bucket, rank in zip(buckets, ranks, strict=True):
        within = below[bucket] - counts[bucket].sum() + counts[bucket].cumsum()
        found.append(bucket << 16 | int(np.searchsorted(within, rank, "right")))
    key = np.array(found, np.uint32)
    lower, upper = np.where(key >> 31, key ^ 2**31, ~key).view(np.float32).reshape(2, -1)
    return (lower + (upper.astype(float) - lower) * (places % 1)).tolist()
