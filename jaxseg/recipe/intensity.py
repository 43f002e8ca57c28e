"""Carrying out the steps that change values and leave pixels where they are.

`bind` first measures what a step needs of the whole image, such as its mean. The `Change` that it
returns then works on any chunk of pixels. So an image too large for memory is measured in a first
pass, and gets the values that it would get whole.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from jaxseg._utils.lazy_array import Box, Pixels, measured
from jaxseg._utils.workers import THIS_PROCESS, Workers
from jaxseg.errors import JaxsegError, notice
from jaxseg.recipe.statistics import Values, moments, percentiles
from jaxseg.recipe.step import Step
from jaxseg.recipe.value_steps import (
    Activate,
    Binarize,
    Cast,
    Channels,
    Clip,
    Intensity,
    Linear,
    Match,
    Normalize,
    OnChannels,
    Rescale,
    UnitRange,
)

T = TypeVar("T")

_CHUNK = 2**22  # Values measured at a time, to bound float64 temporaries.


@dataclass(frozen=True)
class ImageValues:
    """What a step may need to know about an image.

    Attributes:
        dtype: The type that says what range the values have.
        medical: As in `Canvas`.
        gaps: As in `Canvas`. Those pixels are not measured.
        filled: The foreground, if the step is a `Normalize(over="filled")`.
        workers: Who measures lazy pixels.
        slice_axis: As in `Canvas`.
        unprocessed: The input image before any step changed its values, for a step's `reference`.
    """

    pixels: Pixels
    dtype: np.dtype
    medical: bool = False
    gaps: Pixels | None = None
    filled: Pixels | None = None
    workers: Workers = THIS_PROCESS
    slice_axis: int | None = None
    unprocessed: "ImageValues | None" = None

    @property
    def channels(self) -> int:
        return self.pixels.shape[-1]

    @property
    def arrays(self) -> list[Pixels]:
        """The arrays of which a `Change` takes a chunk each."""
        return [self.pixels] if self.filled is None else [self.pixels, self.filled]


@dataclass(frozen=True)
class Change:
    """What a step does to a chunk. Clipping aside, it multiplies by `gain` and adds `offset`."""

    apply: Callable[..., np.ndarray]
    gain: float | np.ndarray = 1.0
    offset: float | np.ndarray = 0.0


def bind(step: Step, image: ImageValues) -> Change:
    """Measure what the step needs of the image, and return what carries it out on a chunk."""
    if isinstance(step, Channels):
        order = existing(step.order, image.channels)
        return Change(lambda chunk: chunk[..., order])
    if isinstance(step, UnitRange):
        full_scale = _full_scale(step, image)

        def divide(chunk: np.ndarray) -> np.ndarray:
            return chunk if full_scale == 1 else np.divide(chunk, full_scale, dtype=np.float32)

        return Change(divide, 1 / full_scale)
    assert isinstance(step, OnChannels)
    if isinstance(step, Cast) and step.channels is None:
        return Change(partial(_cast, step))
    chosen = existing(step.channels or range(image.channels), image.channels)
    if isinstance(step, Activate):
        return Change(partial(_activate, step, chosen))
    changes: dict[int, Change] = {}
    if isinstance(step, Intensity):
        for group in [[channel] for channel in chosen] if step.per_channel else [chosen]:
            changes |= _bind_group(step, image, group, chosen)
    elif isinstance(step, Cast):
        changes = dict.fromkeys(chosen, Change(partial(_cast, step)))
    else:
        assert isinstance(step, Linear | Binarize)
        changes = dict(zip(chosen, _listed(step, len(chosen)), strict=True))

    def change(chunk: np.ndarray, *filled: np.ndarray) -> np.ndarray:
        result = chunk.astype(np.float32, order="C")
        for channel, channel_change in changes.items():
            result[..., channel] = channel_change.apply(result[..., channel], *filled)
        return result

    by_channel = [changes.get(channel, Change(np.asarray)) for channel in range(image.channels)]
    gains = np.array([channel_change.gain for channel_change in by_channel])
    offsets = np.array([channel_change.offset for channel_change in by_channel])
    return Change(change, gains, offsets)


def existing(wanted: Iterable[int], count: int) -> list[int]:
    """Return the wanted channels as a list, or raise if an image with `count` lacks one."""
    channels = list(wanted)
    if max(channels) >= count:
        raise JaxsegError(
            f"The recipe uses channel {max(channels)}, counting from 0, but the image has "
            f"{count} channel(s)."
        )
    return channels


def _full_scale(step: UnitRange, image: ImageValues) -> int:
    """The value that becomes 1."""
    if step.rule == "bytes":
        maxima = _flat_values(image, list(range(image.channels)))(np.max)
        if image.dtype == np.uint8:
            return 255 if any(value > 1 for value in maxima) else 1
        largest = max(maxima)
        if largest > 255 and image.dtype.kind != "f":
            notice(
                "Dividing values above 255 by 255, as this model's source does. If it was "
                "trained on 8-bit pictures, give the real range, as in --input-range 0,65535."
            )
        return 255 if largest > 1 else 1
    if image.medical or image.dtype.kind != "u":
        return 1
    full_scale = int(np.iinfo(image.dtype).max)
    if full_scale > 255:
        notice(
            f"Scaling {8 * image.dtype.itemsize}-bit pixels by their type's range, "
            f"0..{full_scale}. Set another with --input-range."
        )
    return full_scale


def _flat_values(image: ImageValues, group: list[int], over: str = "all") -> Values:
    """The values of some channels, where the image has data. If there are none, one zero."""
    # Only these go to the workers.
    arrays = image.arrays
    gaps = image.gaps

    def chunks_in(box: Box) -> Iterator[np.ndarray]:
        chunk, *filled = (array[box] for array in arrays)
        has_data = None if gaps is None else gaps[box][..., 0] == 0
        for channel in group:
            plane = chunk[..., channel]
            where = _measured_pixels(over, plane, *filled)
            if has_data is not None:
                where = has_data if where is None else where & has_data
            flat = plane.ravel() if where is None else plane[where]
            for start in range(0, flat.size, _CHUNK):
                yield flat[start : start + _CHUNK].astype(np.float32, copy=False)

    def values(measure: Callable[[np.ndarray], Any]) -> Iterator[Any]:
        is_empty = True
        by_box = measured(lambda box: list(map(measure, chunks_in(box))), arrays[0], image.workers)
        for results in by_box:
            is_empty &= not results
            yield from results
        if is_empty:
            yield measure(np.zeros(1, np.float32))

    return values


def _measured_pixels(
    over: str, plane: np.ndarray, filled: np.ndarray | None = None
) -> np.ndarray | None:
    """Mark the pixels that `Normalize.over` names. None stands for all of them."""
    if over == "nonzero":
        return plane != 0
    return None if filled is None else filled[..., 0] != 0


def _bind_group(
    step: Intensity, image: ImageValues, group: list[int], chosen: list[int]
) -> dict[int, Change]:
    """Bind a step for a `group` of channels that are measured together.

    `chosen` is all the channels that the step changes, in the order of its lists.
    """
    own = _flat_values(image, group, step.over if isinstance(step, Normalize) else "all")
    values = own
    if step.reference:
        assert image.unprocessed is not None
        channels = existing(step.reference, image.unprocessed.channels)
        if step.per_channel:
            channels = [_for_each(channels, len(chosen), "reference")[chosen.index(group[0])]]
        values = _flat_values(image.unprocessed, channels)
    if isinstance(step, Normalize):
        return _normalize(step, values, group, chosen)
    if isinstance(step, Match):
        return dict.fromkeys(group, _match(step, own, values))
    assert isinstance(step, Clip | Rescale)
    return dict.fromkeys(group, _map_range(step, values))


def _for_each(items: Sequence[T], count: int, name: str) -> list[T]:
    """Give one of a step's items for each of `count` channels. A single item serves them all."""
    if len(items) not in (1, count):
        raise JaxsegError(f"The recipe's {name} has {len(items)} values, for {count} channel(s).")
    return list(items) * (count // len(items))


def _normalize(
    step: Normalize, values: Values, group: list[int], chosen: list[int]
) -> dict[int, Change]:
    for name, stated in (("mean", step.mean), ("std", step.std)):
        if stated and len(stated) not in (1, len(chosen)):
            raise JaxsegError(
                f"The recipe's {name} has {len(stated)} values, for {len(chosen)} channel(s). "
                f"Give 1 or {len(chosen)} with --{name}."
            )
    mean, std = (0, 1) if step.mean and step.std else moments(values)
    means = np.broadcast_to(np.array(step.mean or mean, np.float32), len(chosen))
    stds = np.broadcast_to(np.array(step.std or std + step.eps or 1, np.float32), len(chosen))

    def for_channel(i: int) -> Change:
        def change(plane: np.ndarray, *filled: np.ndarray) -> np.ndarray:
            where = _measured_pixels(step.over, plane, *filled)
            result = (plane - means[i]) / stds[i]
            return result if where is None else np.where(where, result, plane)

        return Change(change, 1 / float(stds[i]), -float(means[i]) / float(stds[i]))

    return {channel: for_channel(chosen.index(channel)) for channel in group}


def _map_range(step: Clip | Rescale, values: Values) -> Change:
    """Bind a `Clip` or a `Rescale`, measuring its percentiles if it has any."""
    ends = [step.low, step.high]
    if step.percentiles:
        interpolate = isinstance(step, Rescale) or step.interpolate
        measured = iter(percentiles(values, [end for end in ends if end is not None], interpolate))
        ends = [None if end is None else next(measured) for end in ends]
    if isinstance(step, Clip):
        return Change(lambda plane: np.clip(plane, ends[0], ends[1]))
    low, high = np.asarray(ends, float).tolist()
    start, stop = step.to
    span = high - low + step.eps or 1
    gain = (stop - start) / span
    return Change(
        lambda plane: (plane - low) / span * (stop - start) + start, gain, start - low * gain
    )


def _match(step: Match, own: Values, reference: Values) -> Change:
    mean, std = moments(own)
    new_mean, new_std = moments(reference)
    gain = (new_std + step.eps) / (std + step.eps or 1)
    return Change(lambda plane: (plane - mean) * gain + new_mean, gain, new_mean - mean * gain)


def _listed(step: Linear | Binarize, count: int) -> list[Change]:
    """The change for each of `count` channels."""

    def linear(gain: float, offset: float) -> Change:
        return Change(lambda plane: plane * gain + offset, gain, offset)

    def binarize(threshold: float) -> Change:
        return Change(lambda plane: plane > threshold)

    if isinstance(step, Binarize):
        return _for_each(list(map(binarize, step.threshold)), count, "threshold")
    return _for_each(list(map(linear, step.gain, step.offset)), count, "gain")


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _activate(step: Activate, channels: list[int], chunk: np.ndarray) -> np.ndarray:
    function = sigmoid if step.function == "sigmoid" else softmax
    result = chunk.astype(np.float32, order="C")
    result[..., channels] = function(result[..., channels])
    return result


def _cast(step: Cast, chunk: np.ndarray) -> np.ndarray:
    dtype = np.dtype(step.dtype)
    if dtype.kind == "b":
        return (chunk != 0).view(np.uint8)
    if dtype.kind == "f" or np.can_cast(chunk.dtype, dtype):
        return chunk.astype(dtype, copy=False)
    # What becomes of a float beyond a narrow type's range depends on the processor.
    numbers = np.nan_to_num(chunk)
    result = numbers.astype(np.int64).astype(dtype)
    if step.checked and (result != numbers).any():
        limits = np.iinfo(dtype)
        raise JaxsegError(
            f"The model takes {dtype} pixels, and the image has fractions or values beyond that "
            f"type's range. Scale the image to {limits.min}..{limits.max} and round it first."
        )
    return result
