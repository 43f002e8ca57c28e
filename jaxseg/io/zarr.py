"""Zarr 2 and 3 and OME-Zarr, through TensorStore."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from jaxseg.config import read_config
from jaxseg.errors import JaxsegError
from jaxseg.io.axes import Wanted
from jaxseg.io.image import Image
from jaxseg.lazy import Lazy, Pixels, boxes, dtype_of

_LETTERS = {"x": "X", "y": "Y", "z": "Z", "t": "T", "time": "T", "c": "C", "channel": "C"}
_UNITS = {"nanometer": "nm", "micrometer": "µm", "millimeter": "mm", "meter": "m"}


def chunk_shape(spatial_dims: int) -> tuple[int, ...]:
    return (256, 256) if spatial_dims == 2 else (32, 32, 32)


def read(path: Path, name: str, wanted: Wanted) -> Image:
    if _is_array(path):
        return _level(path, name, None, {})
    group, pyramid = _find_pyramid(path, name)
    finest, *coarser = (
        _level(group / one["path"], name, pyramid, one)
        for number, one in enumerate(pyramid["datasets"])
        if number == 0 or _is_array(group / one["path"])
    )
    return replace(finest, levels=tuple(coarser))


def _level(path: Path, name: str, pyramid: Any, dataset: dict[str, Any]) -> Image:
    version = 3 if (path / "zarr.json").exists() else 2
    array = tensorstore.open(_spec(path, version), read=True).result()
    names = _attributes(path).get("_ARRAY_DIMENSIONS", array.domain.labels)
    spacing, unit, geometry = {}, None, {}
    if pyramid:
        described = pyramid.get("axes", "tczyx"[-array.ndim :])
        described = [one if isinstance(one, dict) else {"name": one} for one in described]
        names = ["c" if one.get("type") == "channel" else one["name"] for one in described]
        scale, shift = _placement((dataset, pyramid), array.ndim)
        for one, size, start in zip(described, scale, shift, strict=True):
            if (axis := one["name"].upper()) in tuple("ZYX"):
                spacing[axis], geometry[axis] = size, (one, start)
                unit = _UNITS.get(one.get("unit"), unit)
    axes = "".join(_LETTERS.get(one.lower(), "?") for one in names)
    if len(axes) != array.ndim or not {"Y", "X"} <= set(axes):
        axes = "?" * array.ndim
    return Image(
        name,
        Lazy(array.shape, lambda box: array[box].read().result()),
        array.dtype.numpy_dtype,
        axes,
        "picture" if "Y" in axes else "array",
        spacing=spacing,
        unit=unit,
        chunked=True,
        header={
            "zarr": version,
            "ome": geometry,
            "pyramid": bool(pyramid and pyramid["datasets"][1:]),
        },
    )


def _is_array(path: Path) -> bool:
    if (path / "zarr.json").exists():
        return read_config(path / "zarr.json").get("node_type") == "array"
    return (path / ".zarray").exists()


def _attributes(path: Path) -> dict[str, Any]:
    if (path / "zarr.json").exists():
        return read_config(path / "zarr.json").get("attributes", {})
    return read_config(path / ".zattrs") if (path / ".zattrs").exists() else {}


def _find_pyramid(path: Path, name: str) -> tuple[Path, dict[str, Any]]:
    for group in (path, path / "0"):  # bioformats2raw puts the image one level down.
        attributes = _attributes(group)
        for pyramid in attributes.get("ome", attributes).get("multiscales", ()):
            levels = [Path(one["path"]) for one in pyramid["datasets"]]
            if any(level.is_absolute() or ".." in level.parts for level in levels):
                raise JaxsegError(f"{name} names pixels outside itself, which are not read.")
            return group, pyramid
    raise JaxsegError(
        f"{name} is neither a Zarr array nor an OME-Zarr image. If it is a group, give the path of "
        "an array inside it."
    )


def _placement(owners: tuple[Any, ...], rank: int) -> tuple[list[float], list[float]]:
    scale, shift = np.ones(rank), np.zeros(rank)
    for owner in owners:
        for one in owner.get("coordinateTransformations", ()):
            scale = scale * one.get("scale", 1)
            shift = shift * one.get("scale", 1) + one.get("translation", 0)
    return scale.tolist(), shift.tolist()


def _spec(path: Path, version: int) -> dict[str, Any]:
    return {
        "driver": "zarr3" if version == 3 else "zarr",
        "kvstore": {"driver": "file", "path": f"{path.resolve()}/"},
        "context": {"file_io_sync": False},  # A flush for each chunk would outlast the network.
    }


def open_array(
    path: Path, shape: Any, chunks: Any, dtype: Any, version: int = 3, names: Any = None
) -> Any:
    """Open a compressed array for writing, and make it if it is not there."""
    metadata: dict[str, Any] = {"compressor": {"id": "zstd", "level": 1}, "fill_value": 0}
    if version == 3:
        codecs = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1}}]
        metadata = {"codecs": codecs, **({"dimension_names": names} if names else {})}
    else:
        metadata |= {"dimension_separator": "/", "dtype": np.dtype(dtype).str}
    return tensorstore.open(
        {**_spec(path, version), "metadata": metadata},
        create=True,
        open=True,
        dtype=dtype,
        shape=shape,
        chunk_layout=tensorstore.ChunkLayout(chunk_shape=chunks),
    ).result()


def write(path: Path, pixels: Pixels, like: Image) -> None:
    *spatial, channels = pixels.shape
    version, chunks = like.header.get("zarr", 3), chunk_shape(len(spatial))
    is_ome = bool(like.spacing) or ".ome." in path.name
    count = max(math.ceil(math.log2(max(spatial[-2:]) / 256)), 0) + 1
    levels = count if is_ome and like.header.get("pyramid") else 1
    # OME-Zarr fixes the order. A plain array keeps its input's, with channels last.
    own = "".join(axis for axis in like.axes if axis in "ZYX")
    axes = "C" + like.spatial_axes if is_ome else own + "C"
    axes = axes if channels > 1 else axes.replace("C", "")
    order = [(like.spatial_axes + "C").index(axis) for axis in axes]

    def arranged(values: Any) -> tuple[Any, ...]:
        return tuple(values[i] for i in order)

    dtype = dtype_of(pixels)
    names = list(axes.lower())
    where = path / "0" if is_ome else path
    array = open_array(where, arranged(pixels.shape), arranged((*chunks, 1)), dtype, version, names)
    for box in boxes(spatial, [4 * size for size in chunks]):
        block = pixels[box] if channels > 1 else pixels[box][..., 0]
        _fill(array[arranged((*box, slice(None)))], block.transpose(order), arranged((*chunks, 1)))
    for level in range(1, levels):  # Every second pixel, so that labels stay labels.
        finer = array[tuple(slice(None, None, 2 if axis in "YX" else 1) for axis in axes)]
        array = open_array(
            path / str(level), finer.shape, arranged((*chunks, 1)), dtype, version, names
        )
        for box in boxes(finer.shape, arranged([4 * size for size in (*chunks, 1)])):
            _fill(array[box], finer[box].read().result(), arranged((*chunks, 1)))
    if is_ome:
        _write_group(path, _pyramid(axes, like, levels), version)


def _fill(target: Any, block: np.ndarray, chunk: tuple[int, ...]) -> None:
    """Every chunk's write ends before a failure is raised, or one could outlive the clean-up."""
    target = target.translate_to[0]
    writes = [target[box].write(block[box]) for box in boxes(block.shape, chunk)]
    for error in [write.exception() for write in writes]:
        if error is not None:
            raise error


def _pyramid(axes: str, like: Image, levels: int) -> dict[str, Any]:
    unit = {short: {"unit": long} for long, short in _UNITS.items()}.get(like.unit or "", {})
    plain = {axis: ({"name": axis.lower(), "type": "space", **unit}, 0.0) for axis in "ZYX"}
    known = {**plain, **like.header.get("ome", {}), "C": ({"name": "c", "type": "channel"}, 0.0)}

    def placement(step: int) -> list[dict[str, Any]]:
        scale = [like.spacing.get(axis, 1.0) * (step if axis in "YX" else 1) for axis in axes]
        return [
            {"type": "scale", "scale": scale},
            {"type": "translation", "translation": [known[axis][1] for axis in axes]},
        ]

    return {
        "axes": [{"type": "space", **known[axis][0]} for axis in axes],
        "datasets": [
            {"path": str(level), "coordinateTransformations": placement(2**level)}
            for level in range(levels)
        ],
    }


def _write_group(path: Path, pyramid: dict[str, Any], version: int) -> None:
    files: dict[str, Any] = {
        ".zgroup": {"zarr_format": 2},
        ".zattrs": {"multiscales": [{"version": "0.4", **pyramid}]},
    }
    if version == 3:
        attributes = {"ome": {"version": "0.5", "multiscales": [pyramid]}}
        files = {"zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": attributes}}
    for name, content in files.items():
        (path / name).write_text(json.dumps(content, indent=2))
