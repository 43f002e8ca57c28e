"""Zarr 2 and 3, through TensorStore, or through zarr-python for the codecs that it lacks.

This module finds, reads and writes the arrays. `ome_zarr.py` interprets OME-Zarr's metadata, which
makes several arrays the levels of one pyramid.
"""

import itertools
import json
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorstore
from numpy.typing import DTypeLike

from jaxseg._utils.config import read_config
from jaxseg._utils.lazy_array import Lazy, Pixels, boxes, dtype_of
from jaxseg.errors import JaxsegError
from jaxseg.io import chunks, containers, series
from jaxseg.io.axes import ReadRequest, letters_of
from jaxseg.io.failures import missing_codec
from jaxseg.io.filetypes import ome_zarr
from jaxseg.io.image import Image

_DRIVERS = {2: "zarr", 3: "zarr3"}
_LAYOUTS = ("bytes", "sharding_indexed", "transpose")
# Codecs that only turn bytes into numbers. Others, such as pickle, could run a file's code.
_SAFE_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "pcodec", "zfpy", "zlib", "zstd"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
    *_LAYOUTS,
}


def entries(path: Path, name: str, wanted: ReadRequest) -> list[series.Entry]:
    """An array, an OME-Zarr image, or all those in a group, such as a plate's wells."""
    titles = ome_zarr.bioformats_titles(path)
    images = []
    for folder in containers.walk(
        path, lambda candidate: _is_array(candidate) or bool(_pyramids(candidate))
    ):
        inner = containers.inner_path(folder, path)
        if _is_array(folder):
            shape = _metadata(folder)["shape"]
            images.append(series.Entry.of(partial(_array, folder, name), shape, inner=inner))
        pyramids = _pyramids(folder)
        for pyramid in pyramids:
            levels = ome_zarr.level_paths(pyramid, name)
            shape = _metadata(folder / levels[0])["shape"]
            title = titles.get(inner) or str(pyramid.get("name") or "").strip("/")
            entry = series.Entry.of(partial(_pyramid, folder, pyramid, name), shape, title, inner)
            images.append(entry if len(pyramids) == 1 else replace(entry, inner=""))
    if not images:
        raise JaxsegError(f"{name} holds neither a Zarr array nor an OME-Zarr image.")
    return series.with_associated(images) if "bioformats2raw.layout" in _ome(path) else images


def _pyramid(group: Path, pyramid: dict[str, Any], name: str) -> Image:
    paths = [group / level for level in ome_zarr.level_paths(pyramid, name)]
    finest, *coarser = (
        ome_zarr.described(_array(path, name), pyramid, number)
        for number, path in enumerate(paths)
        if number == 0 or _is_array(path)
    )
    levels = (replace(level, customary_unit=finest.customary_unit) for level in coarser)
    return replace(finest, levels=tuple(levels))


def _array(path: Path, name: str) -> Image:
    metadata = _metadata(path)
    version = 3 if (path / "zarr.json").exists() else 2
    try:
        array = tensorstore.open(_spec(path, version), read=True).result()
        stored = Lazy(array.shape, lambda box: array[box].read().result())
        dtype = array.dtype.numpy_dtype
    except ValueError:
        stored, dtype = _through_zarr_python(path, name, metadata)
    names = _attributes(path).get("_ARRAY_DIMENSIONS", metadata.get("dimension_names") or ())
    axes = letters_of(names, len(stored.shape))
    kind: Literal["picture", "array"] = "picture" if "Y" in axes else "array"
    return Image(name, stored, dtype, axes, kind, chunked=True, header={"zarr": version})


def _through_zarr_python(path: Path, name: str, metadata: dict[str, Any]) -> tuple[Lazy, np.dtype]:
    """Open an array that TensorStore cannot, if all its codecs are known to be safe."""
    codecs = list(_codecs(metadata))
    for codec in codecs:
        is_safe = codec.removeprefix("numcodecs.") in _SAFE_CODECS
        if not (is_safe or codec.startswith("imagecodecs_")):
            raise missing_codec(name, codec)
    try:
        import zarr
    except ImportError:
        remedy = "Install more with pip install 'jaxseg[codecs]'."
        unusual = [codec for codec in codecs if codec not in _LAYOUTS]
        raise missing_codec(name, " with ".join(unusual) or "none", remedy) from None
    if any(codec.startswith("imagecodecs_") for codec in codecs):
        from imagecodecs.numcodecs import register_codecs

        register_codecs(verbose=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr")
            array: Any = zarr.open_array(zarr.storage.LocalStore(path, read_only=True), mode="r")
    except (ImportError, KeyError, ValueError) as error:
        if unknown := [codec for codec in codecs if codec.rpartition(".")[2] in str(error)]:
            raise missing_codec(name, unknown[0]) from error
        raise
    return Lazy(array.shape, array.__getitem__), array.dtype


def _codecs(settings: dict[str, Any]) -> Iterator[str]:
    """Name every codec that an array's metadata calls for, those nested in Zarr's sharding too."""
    lists = (settings.get(key) or () for key in ("filters", "codecs", "index_codecs"))
    for codec in [*itertools.chain(*lists), *filter(None, [settings.get("compressor")])]:
        codec = codec if isinstance(codec, dict) else {"name": codec}
        inner = codec.get("configuration") or {}
        yield from (
            str(source[key]) for source in (codec, inner) for key in ("id", "name") if key in source
        )
        yield from _codecs(inner)


def _metadata(path: Path) -> dict[str, Any]:
    return read_config(path / ("zarr.json" if (path / "zarr.json").exists() else ".zarray"))


def _is_array(path: Path) -> bool:
    if (path / "zarr.json").exists():
        return _metadata(path).get("node_type") == "array"
    return (path / ".zarray").exists()


def _attributes(path: Path) -> dict[str, Any]:
    if (path / "zarr.json").exists():
        return _metadata(path).get("attributes", {})
    return read_config(path / ".zattrs") if (path / ".zattrs").exists() else {}


def _ome(path: Path) -> dict[str, Any]:
    attributes = _attributes(path)
    return attributes.get("ome", attributes)


def _pyramids(path: Path) -> list[dict[str, Any]]:
    return [] if _is_array(path) else list(_ome(path).get("multiscales", ()))


def _spec(path: Path, version: int) -> dict[str, Any]:
    return chunks.tensorstore_spec(path, _DRIVERS[version])


def open_array(
    path: Path,
    shape: Sequence[int],
    chunk: Sequence[int],
    dtype: DTypeLike,
    version: int = 3,
    names: Sequence[str] | None = None,
) -> tensorstore.TensorStore:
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
        dtype=np.dtype(dtype),
        shape=shape,
        chunk_layout=tensorstore.ChunkLayout(chunk_shape=chunk),
    ).result()


def write(path: Path, pixels: Pixels, like: Image) -> None:
    *spatial, channels = pixels.shape
    version = like.header.get("zarr", 3)
    is_ome = bool(like.spacing) or ".ome." in path.name
    count = max(math.ceil(math.log2(max(spatial[-2:]) / 256)), 0) + 1
    levels = count if is_ome and like.header.get("pyramid") else 1
    # OME-Zarr fixes the order. A plain array keeps its input's, with channels last.
    axes = "C" + like.spatial_axes if is_ome else like.stored_axes + "C"
    axes = axes if channels > 1 else axes.replace("C", "")
    sizes = dict(zip(like.spatial_axes + "C", pixels.shape, strict=True))
    edge = chunks.chunk_shape(len(spatial))[0]
    chunk = tuple(1 if axis == "C" else edge for axis in axes)
    layout = (chunk, dtype_of(pixels), version, list(axes.lower()))
    array = open_array(path / "0" if is_ome else path, [sizes[axis] for axis in axes], *layout)
    for box, values in chunks.output_chunks(pixels, like, axes):
        chunks.fill(array[box], values, chunk)
    for level in range(1, levels):  # Every second pixel, so that labels stay labels.
        finer = array[tuple(slice(None, None, 2 if axis in "YX" else 1) for axis in axes)]
        array = open_array(path / str(level), finer.shape, *layout)
        for box in boxes(finer.shape, [4 * size for size in chunk]):
            chunks.fill(array[box], finer[box].read().result(), chunk)
    if is_ome:
        _write_group(path, ome_zarr.multiscale(axes, like, levels), version)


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
