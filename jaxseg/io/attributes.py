"""Axes and spacings in the attributes of HDF5 and N5 arrays, which have only conventions for them.

The conventions are those of Fiji, ilastik, CREMI, COSEM and the N5 viewer. Lists are in NumPy's
order here, with x last.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from jaxseg._utils import lengths
from jaxseg._utils.lazy_array import Pixels
from jaxseg.io.axes import ReadRequest, letters_of
from jaxseg.io.image import Image, microscopes_unit

_SPACINGS = ("resolution", "voxel_size", "spacing")


def image_of(
    name: str, stored: Pixels, dtype: np.dtype, attributes: Mapping[str, Any], wanted: ReadRequest
) -> Image:
    """Build an array's `Image`, with the axes, spacing and origin that its attributes give."""
    shape = stored.shape
    key, sizes, units = _spacing(attributes)
    axes = letters_of(_axis_names(attributes), len(shape))
    has_channels = wanted.channels > 1 and wanted.channels in (shape[0], shape[-1])
    if axes == "???" and len(sizes) == 3 and not has_channels:
        axes = "ZYX"
    # A list has a number for each of the array's axes, or else for each axis of space.
    size_axes = (wanted.axes or axes).upper()
    if len(size_axes) != len(sizes) or "?" in size_axes or key == "element_size_um":
        size_axes = _presumed_axes(shape, len(sizes), wanted)
    per_axis = zip(size_axes, sizes, units, strict=False)
    stated = {axis: (size, unit) for axis, size, unit in per_axis if axis in "ZYX"}
    spacing, unit = lengths.in_one_unit(stated)
    return Image(
        name,
        stored,
        dtype,
        axes,
        "array",
        spacing=spacing,
        origin=_origin(attributes, size_axes, stated, spacing),
        unit=unit,
        customary_unit=microscopes_unit(spacing, unit),
        chunked=True,
        header={"spacing_attribute": key} if key in _SPACINGS else {},
    )


def output_axes(like: Image) -> str:
    """Choose the order of an output's axes: a plain array's own, and otherwise with x last."""
    return like.stored_axes if like.kind == "array" else like.spatial_axes


def describing(like: Image, axes: str) -> dict[str, Any]:
    """The attributes that give an output with these axes its image's geometry."""
    space = [axis for axis in axes if axis in "ZYX"]
    attributes: dict[str, Any] = {"axes": list(axes.lower())}
    if not like.spacing:
        return attributes
    sizes = [like.spacing.get(axis, 1.0) for axis in space]
    attributes[like.header.get("spacing_attribute", "resolution")] = sizes
    if like.unit:
        attributes["units"] = [lengths.ascii_symbol(like.unit)] * len(space)
    if like.origin:
        pairs = zip(space, sizes, strict=True)
        attributes["offset"] = [like.origin.get(axis, size / 2) - size / 2 for axis, size in pairs]
    return attributes


def _presumed_axes(shape: tuple[int, ...], count: int, wanted: ReadRequest) -> str:
    """Guess which axes a list of `count` sizes is for, when the attributes do not name them."""
    if count <= 3:
        return "ZYX"[3 - count :]
    has_channels_last = count == len(shape) and shape[-1] == wanted.channels != shape[-4]
    return ("ZYXC" if has_channels_last else "ZYX").rjust(count, "C")


def _axis_names(attributes: Mapping[str, Any]) -> list[str]:
    """Read the names of the axes from ilastik's `axistags`, or else from any of the usual lists."""
    with suppress(LookupError, TypeError, ValueError):
        return [axis["key"] for axis in json.loads(attributes["axistags"])["axes"]]
    transform = _mapping(attributes.get("transform"))
    for names in (
        *map(attributes.get, ("axes", "axis_names", "DIMENSION_LABELS")),
        transform.get("axes"),
    ):
        if isinstance(names, list | str) and any(names):
            return [str(name).rstrip("^") for name in names]
    return []


def _spacing(attributes: Mapping[str, Any]) -> tuple[str, list[float], list[str | None]]:
    """Find the pixel sizes, preferring an attribute that has a unit.

    Returns:
        The attribute's name, its sizes, and a unit or None for each. All are empty if there is
        none.
    """
    transform = _mapping(attributes.get("transform"))
    viewer_resolution = attributes.get("pixelResolution")
    viewer_resolution = (
        viewer_resolution
        if isinstance(viewer_resolution, dict)
        else {"dimensions": viewer_resolution}
    )
    unit = attributes.get("units", attributes.get("unit"))
    conventions = [
        ("transform", transform.get("scale"), transform.get("units")),
        *((key, attributes.get(key), unit) for key in _SPACINGS),
        ("pixelResolution", viewer_resolution.get("dimensions"), viewer_resolution.get("unit")),
        ("element_size_um", attributes.get("element_size_um"), "µm"),
    ]
    options = [
        (key, sizes, _units(units, len(sizes)))
        for key, values, units in conventions
        if len(sizes := _numbers(values)) > 1
    ]
    return max(options, key=lambda option: any(option[2]), default=("", [], []))


def _units(stated: object, count: int) -> list[str | None]:
    """Give each of `count` sizes its unit, from one for all or from a list that ends with x's."""
    names = stated if isinstance(stated, list) else [stated]
    names = names * count if len(names) == 1 else [None] * count + names
    return list(map(lengths.unit_named, names[-count:]))


def _origin(
    attributes: Mapping[str, Any],
    axes: str,
    stated: Mapping[str, tuple[float, str | None]],
    spacing: Mapping[str, float],
) -> dict[str, float]:
    """Return the centre of the first pixel, in the unit of `spacing`.

    COSEM's `translate` gives that centre, whereas an `offset` gives the pixel's outer corner.
    """
    centre = _numbers(_mapping(attributes.get("transform")).get("translate"))
    position = centre or _numbers(attributes.get("offset"))
    starts = dict(zip(axes[::-1], position[::-1], strict=False))
    if not (starts or "resolution" in attributes):
        return {}
    half = 0 if centre else 0.5
    return {
        axis: (starts.get(axis, 0) / stated[axis][0] + half) * size
        for axis, size in spacing.items()
    }


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _numbers(values: object) -> list[float]:
    """Return a list of numbers as floats, and an empty list for anything else."""
    if isinstance(values, list) and all(isinstance(value, int | float) for value in values):
        return list(map(float, values))
    return []
