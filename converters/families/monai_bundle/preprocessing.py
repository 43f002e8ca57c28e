"""MONAI's pre-processing transforms as recipe steps.

Each function in `STEPS` takes the arguments of the transform that it is listed under, with MONAI's
defaults.
An argument that it does not take is refused by name.
"""

from collections.abc import Callable
from typing import Any

from jaxseg.recipe import (
    Channels,
    Clip,
    Crop,
    Normalize,
    Orient,
    Pad,
    Rescale,
    Resize,
    Respace,
    Step,
    Transpose,
)

BORDERS = {
    **{name: name for name in ("constant", "edge", "reflect", "wrap")},
    **{"replicate": "edge", "circular": "wrap"},
}
_LINEAR = dict.fromkeys(("linear", "bilinear", "trilinear"), "linear")


class Unsupported(Exception):
    """An argument's value has no counterpart in a recipe."""


def choose(argument: str, value: Any, options: dict[Any, Any]) -> Any:
    """What a recipe calls this value of an argument. Raises `Unsupported` if it is no option."""
    if isinstance(value, list | dict) or value not in options:
        raise Unsupported(f"{argument}={value!r}")
    return options[value]


def require_values(**arguments: tuple[Any, Any]) -> None:
    """Refuse any argument, given as (value, supported value), that has another value."""
    for name, (value, supported) in arguments.items():
        if value != supported:
            raise Unsupported(f"{name}={value!r}")


def as_tuple(value: Any) -> Any:
    """A list or a single value as a tuple. None stays None."""
    if value is None:
        return None
    return tuple(value) if isinstance(value, list) else (value,)


def sizes(value: Any) -> tuple[Any, ...]:
    """Sizes with 0 for an axis to keep. MONAI keeps one whose size is missing or not positive."""
    return tuple(max(size or 0, 0) for size in as_tuple(value))


def _orientation(
    axcodes: Any = None, as_closest_canonical: bool = False, labels: Any = None
) -> list[Step]:
    if labels is not None:
        require_values(labels=(["".join(pair) for pair in labels], ["LR", "PA", "IS"]))
    codes = "RAS" if as_closest_canonical else "".join(axcodes)
    return [Orient(codes + "S" if len(codes) == 2 else codes)]


def _spacing(
    pixdim: Any,
    diagonal: bool = False,
    mode: Any = "bilinear",
    padding_mode: str = "border",
    align_corners: Any = False,
    scale_extent: bool = False,
    recompute_affine: bool = False,
    min_pixdim: Any = None,
    max_pixdim: Any = None,
    ensure_same_shape: bool = True,
) -> list[Step]:
    require_values(scale_extent=(scale_extent, False), recompute_affine=(recompute_affine, False))
    kind = choose("mode", mode, {**_LINEAR, "nearest": "nearest"})
    border = choose("padding_mode", padding_mode, {"border": "edge", "zeros": "constant"})
    spacing = sizes(pixdim)
    low = _spacing_bound(min_pixdim, spacing)
    high = _spacing_bound(max_pixdim, spacing)
    if len(spacing) == 1 and (low or high):
        raise Unsupported("min_pixdim or max_pixdim with one pixdim for all axes")
    return [Respace(spacing, kind, kind, border, diagonal, low, high, bool(align_corners))]


def _spacing_bound(bound: Any, spacing: tuple[float, ...]) -> tuple[float, ...] | None:
    """A bound for every axis. In MONAI, one number bounds the first axis alone."""
    if bound is None:
        return None
    leading = as_tuple(bound)
    return (*leading, *spacing[len(leading) :])


def _scale_range(
    a_min: float, a_max: float, b_min: Any = None, b_max: Any = None, clip: bool = False
) -> list[Step]:
    to = (0, 1) if None in (b_min, b_max) else (b_min, b_max)
    return [Rescale(a_min, a_max, to), *_clip(clip, b_min, b_max)]


def _scale_percentiles(
    lower: float,
    upper: float,
    b_min: Any,
    b_max: Any,
    clip: bool = False,
    relative: bool = False,
    channel_wise: bool = False,
) -> list[Step]:
    if relative:
        span = b_max - b_min
        b_max = b_min + span * upper / 100
        b_min = b_min + span * lower / 100
    to = (0, 1) if None in (b_min, b_max) else (b_min, b_max)
    return [Rescale(lower, upper, to, True, per_channel=channel_wise), *_clip(clip, b_min, b_max)]


def _clip(clip: bool, low: Any, high: Any) -> list[Step]:
    return [Clip(low, high)] if clip and (low, high) != (None, None) else []


def _scale(
    minv: Any = 0.0, maxv: Any = 1.0, factor: Any = None, channel_wise: bool = False
) -> list[Step]:
    if minv is None and maxv is None:
        return [Rescale(0, 1, (0, 1 + (factor or 0)))]
    return _scale_percentiles(0, 100, minv, maxv, channel_wise=channel_wise)


def _normalize(
    subtrahend: Any = None, divisor: Any = None, nonzero: bool = False, channel_wise: bool = False
) -> list[Step]:
    std = None if divisor is None else tuple(value or 1 for value in as_tuple(divisor))
    if not channel_wise and max(len(as_tuple(subtrahend) or ()), len(std or ())) > 1:
        raise Unsupported("a list of values without channel_wise")
    over: Any = "nonzero" if nonzero else "all"
    return [Normalize(as_tuple(subtrahend), std, over, per_channel=channel_wise)]


def _clip_percentiles(lower: Any, upper: Any, channel_wise: bool = False) -> list[Step]:
    return [Clip(lower, upper, percentiles=True, per_channel=channel_wise)]


def _threshold(threshold: float, above: bool = True, cval: float = 0.0) -> list[Step]:
    require_values(cval=(cval, threshold))
    return [Clip(threshold, None) if above else Clip(None, threshold)]


def _crop(
    channel_indices: Any = None,
    margin: Any = 0,
    allow_smaller: bool = False,
    k_divisible: Any = 1,
    mode: str = "constant",
) -> list[Step]:
    multiple = tuple(size or 1 for size in sizes(k_divisible))
    may_pad = max(multiple) > 1 or (any(as_tuple(margin)) and not allow_smaller)
    if may_pad:
        require_values(mode=(mode, "constant"))
    return [Crop("above", 0, as_tuple(channel_indices), as_tuple(margin), multiple, allow_smaller)]


def _pad(
    spatial_size: Any = 0,
    k: Any = 1,
    method: str = "symmetric",
    mode: str = "constant",
    value: float = 0,
    constant_values: float = 0,
) -> list[Step]:
    centred = choose("method", method, {"symmetric": True, "end": False})
    multiple = tuple(size or 1 for size in sizes(k))
    border = choose("mode", mode, BORDERS)
    return [Pad(sizes(spatial_size), multiple, centred, border, value or constant_values)]


def _resize(
    spatial_size: Any,
    size_mode: str = "all",
    mode: str = "area",
    align_corners: Any = None,
    anti_aliasing: bool = False,
) -> list[Step]:
    require_values(anti_aliasing=(anti_aliasing, False))
    same = {name: name for name in ("nearest", "nearest-exact", "area")}
    kind = choose("mode", mode, {**_LINEAR, **same, "bicubic": "cubic"})
    is_longest = choose("size_mode", size_mode, {"all": False, "longest": True})
    size = None if is_longest else sizes(spatial_size)
    longest = spatial_size if is_longest else None
    return [Resize(1, size, longest, kind, kind, bool(align_corners))]


def _transpose(indices: Any) -> list[Step]:
    require_values(indices=(indices, [0, *indices[1:]]))
    return [Transpose(tuple(axis - 1 for axis in indices[1:]))]


def _repeat(repeats: int) -> list[Step]:
    choose("repeats", repeats, dict.fromkeys(range(1, 17)))
    return [Channels((0,) * repeats)]


STEPS: dict[str, Callable[..., list[Step]]] = {
    "Orientation": _orientation,
    "Spacing": _spacing,
    "ScaleIntensityRange": _scale_range,
    "ScaleIntensityRangePercentiles": _scale_percentiles,
    "ScaleIntensity": _scale,
    "NormalizeIntensity": _normalize,
    "ClipIntensityPercentiles": _clip_percentiles,
    "ThresholdIntensity": _threshold,
    "ShiftIntensity": lambda offset: [Rescale(0, 1, (offset, offset + 1))],
    "CropForeground": _crop,
    "SpatialPad": _pad,
    "DivisiblePad": _pad,
    "Resize": _resize,
    "Transpose": _transpose,
    "RepeatChannel": _repeat,
}
