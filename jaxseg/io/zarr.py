"""Zarr 2 and 3 and OME-Zarr, through TensorStore."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from jaxseg.config import read_config
from jaxseg.errors import JaxsegError
from jaxseg.io.image import Image, Lazy, Pixels, boxes

_LETTERS = {"x": "X", "y": "Y", "z": "Z", "c": "C", "channel": "C"}
_UNITS = {"nanometer": "nm", "micrometer": "µm", "millimeter": "mm", "meter": "m"}


def chunk_shape(spatial_dims: int) -> tuple[int, ...]:
    return (256, 256) if spatial_dims == 2 else (32, 32, 32)


def read(path: Path, name: str) -> Image:
    pyramid = None
    if not _is_array(path):
        path, pyramid = _finest_level(path, name)
    version = 3 if (path / "zarr.json").exists() else 2
    array = tensorstore.open(_spec(path, version), read=True).result()
    names = _attributes(path).get("_ARRAY_DIMENSIONS", array.domain.labels)
    spacing, unit, geometry = {}, None, {}
    if pyramid:
        described = pyramid.get("axes", "tczyx"[-array.ndim :])
        described = [one if isinstance(one, dict) else {"name": one} for one in described]
        names = ["c" if one.get("type") == "channel" else one["name"] for one in described]
        scale, shift = _placement(pyramid, array.ndim)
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
        header={"zarr": version, "ome": geometry},
    )


def _is_array(path: Path) -> bool:
    if (path / "zarr.json").exists():
        return read_config(path / "zarr.json").get("node_type") == "array"
    return (path / ".zarray").exists()


def _attributes(path: Path) -> dict[str, Any]:
    if (path / "zarr.json").exists():
        return read_config(path / "zarr.json").get("attributes", {})
    return read_config(path / ".zattrs") if (path / ".zattrs").exists() else {}


def _finest_level(path: Path, name: str) -> tuple[Path, dict[str, Any]]:
    for group in (path, path / "0"):  # bioformats2raw puts the image one level down.
        attributes = _attributes(group)
        for pyramid in attributes.get("ome", attributes).get("multiscales", ()):
            level = Path(pyramid["datasets"][0]["path"])
            if level.is_absolute() or ".." in level.parts:
                raise JaxsegError(f"{name} names pixels outside itself, which are not read.")
            return group / level, pyramid
    raise JaxsegError(
        f"{name} is neither a Zarr array nor an OME-Zarr image. If it is a group, give the path of "
        "an array inside it."
    )


def _placement(pyramid: dict[str, Any], rank: int) -> tuple[list[float], list[float]]:
    scale, shift = np.ones(rank), np.zeros(rank)
    for owner in (pyramid["datasets"][0], pyramid):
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
    # OME-Zarr fixes the order. A plain array keeps its input's, with channels last.
    own = "".join(axis for axis in like.axes if axis in "ZYX")
    axes = "C" + like.spatial_axes if is_ome else own + "C"
    axes = axes if channels > 1 else axes.replace("C", "")
    order = [(like.spatial_axes + "C").index(axis) for axis in axes]

    def arranged(values: Any) -> tuple[Any, ...]:
        return tuple(values[i] for i in order)

    dtype = pixels[(slice(0, 1),) * len(spatial)].dtype
    names = list(axes.lower())
    where = path / "0" if is_ome else path
    array = open_array(where, arranged(pixels.shape), arranged((*chunks, 1)), dtype, version, names)
    for box in boxes(spatial, [4 * size for size in chunks]):
        block = pixels[box] if channels > 1 else pixels[box][..., 0]
        array[arranged((*box, slice(None)))] = block.transpose(order)
    if is_ome:
        _write_group(path, _pyramid(axes, like), version)


def _pyramid(axes: str, like: Image) -> dict[str, Any]:
    unit = {short: {"unit": long} for long, short in _UNITS.items()}.get(like.unit or "", {})
    plain = {axis: ({"name": axis.lower(), "type": "space", **unit}, 0.0) for axis in "ZYX"}
    known = {**plain, **like.header.get("ome", {}), "C": ({"name": "c", "type": "channel"}, 0.0)}
    placement = [
        {"type": "scale", "scale": [like.spacing.get(axis, 1.0) for axis in axes]},
        {"type": "translation", "translation": [known[axis][1] for axis in axes]},
    ]
    return {
        "axes": [{"type": "space", **known[axis][0]} for axis in axes],
        "datasets": [{"path": "0", "coordinateTransformations": placement}],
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
