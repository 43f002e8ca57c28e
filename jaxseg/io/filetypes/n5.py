"""N5, through TensorStore. N5 lists x first, and it is read here with x last, as NumPy has it.

A store is a tree of folders, each with an `attributes.json`. An image is one dataset in it, or a
group whose datasets `s0`, `s1`... are the levels of a pyramid.
"""

import itertools
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from jaxseg._utils import lengths
from jaxseg._utils.config import read_config
from jaxseg._utils.lazy_array import Lazy, Pixels, dtype_of
from jaxseg.errors import JaxsegError
from jaxseg.io import attributes, chunks, containers
from jaxseg.io.axes import ReadRequest
from jaxseg.io.failures import missing_codec
from jaxseg.io.image import Image
from jaxseg.io.series import Entry

_ATTRIBUTES = "attributes.json"
_CODECS = ("raw", "gzip", "bzip2", "xz", "blosc", "zstd")
# The attributes whose lists start with x.
_X_FIRST = ("axes", "axis_names", "resolution", "voxel_size", "spacing", "units", "offset")


def entries(path: Path, name: str, wanted: ReadRequest) -> list[Entry]:
    if not path.is_dir():
        raise JaxsegError(
            f"{name} does not exist." if not path.exists() else f"{name} is not a folder."
        )
    images = list(containers.walk(path, lambda folder: bool(_levels(folder))))
    if not images:
        raise JaxsegError(f"{name} holds no N5 dataset.")
    return [
        Entry.of(
            partial(_read, folder, name, wanted),
            _attributes(_levels(folder)[0])["dimensions"][::-1],
            inner=containers.inner_path(folder, path),
        )
        for folder in images
    ]


def dataset_names(path: Path) -> list[str]:
    return [containers.inner_path(folder, path) for folder in containers.walk(path, _is_dataset)]


def source_files(path: Path) -> list[Path]:
    return [path, *(group / _ATTRIBUTES for group in _groups_above(path))]


def _attributes(folder: Path) -> dict[str, Any]:
    return read_config(folder / _ATTRIBUTES) if (folder / _ATTRIBUTES).is_file() else {}


def _is_dataset(folder: Path) -> bool:
    return {"dimensions", "dataType"} <= _attributes(folder).keys()


def _levels(folder: Path) -> list[Path]:
    """A dataset alone, or the datasets s0, s1... of a pyramid."""
    if _is_dataset(folder):
        return [folder]
    levels = list(itertools.takewhile(_is_dataset, (folder / f"s{n}" for n in itertools.count())))
    shapes = [_attributes(level)["dimensions"] for level in levels]
    # Datasets of one size are separate images, whatever they are called.
    return levels if all(fine != coarse for fine, coarse in itertools.pairwise(shapes)) else []


def _groups_above(folder: Path) -> list[Path]:
    """List the groups from the store's root down to a dataset, which inherits their attributes."""
    _, inner = containers.split_path(folder)
    return list(folder.parents)[: len(Path(inner).parts)][::-1]


def _read(folder: Path, name: str, wanted: ReadRequest) -> Image:
    finest, *coarser = _levels(folder)
    dataset_attributes = _attributes(finest)
    inherited: dict[str, Any] = {}
    for group in dict.fromkeys([*_groups_above(folder), folder]):
        inherited |= _attributes(group)
    stored, dtype = _pixels(finest, name)
    image = attributes.image_of(
        name, stored, dtype, _with_x_last(inherited | dataset_attributes), wanted
    )
    # A coarser level that was named by its path has, or inherits, the spacing of the finest.
    factors = dataset_attributes.get("downsamplingFactors")
    if factors and not {"transform", "resolution"} & dataset_attributes.keys():
        steps = dict(zip("XYZ", factors, strict=False))
        spacing = {axis: size * steps.get(axis, 1) for axis, size in image.spacing.items()}
        image = replace(image, spacing=spacing)
    if coarser and image.axes in ("??", "???"):
        image = replace(image, axes="ZYX"[-len(image.axes) :])
    levels = (image.reduced(_pixels(level, name)[0], None) for level in coarser)
    return replace(image, levels=tuple(levels))


def _with_x_last(x_first: dict[str, Any]) -> dict[str, Any]:
    """Reverse the attributes' lists, so that x is last.

    COSEM's `transform` has that order already.
    """

    def reversed_list(value: object) -> object:
        return value[::-1] if isinstance(value, list) else value

    changes = {key: reversed_list(x_first[key]) for key in _X_FIRST if key in x_first}
    viewer_resolution = x_first.get("pixelResolution")
    if isinstance(viewer_resolution, dict):
        viewer_resolution = viewer_resolution | {
            "dimensions": reversed_list(viewer_resolution.get("dimensions"))
        }
    return x_first | changes | {"pixelResolution": reversed_list(viewer_resolution)}


def _pixels(dataset: Path, name: str) -> tuple[Lazy, np.dtype]:
    dataset_attributes = _attributes(dataset)
    compression = dataset_attributes.get("compression") or {
        "type": dataset_attributes.get("compressionType", "raw")
    }
    if dataset_attributes.get("isLabelMultiset"):
        raise missing_codec(name, "label multisets", "Export plain labels from Paintera.")
    if compression["type"] not in _CODECS:
        raise missing_codec(name, compression["type"])
    # TensorStore is given only the layout, since it refuses other attributes that it finds odd.
    layout = {key: dataset_attributes[key] for key in ("dimensions", "blockSize", "dataType")}
    known = ("type", "level", "useZlib", "blockSize", "preset", "cname", "clevel", "shuffle")
    layout["compression"] = {key: compression[key] for key in known if key in compression}
    spec = chunks.tensorstore_spec(dataset, "n5") | {"metadata": layout}
    array = tensorstore.open(spec, read=True, open=True, assume_metadata=True).result().T
    return Lazy(array.shape, lambda box: array[box].read().result()), array.dtype.numpy_dtype


def write(path: Path, pixels: Pixels, like: Image) -> None:
    """The store is itself the dataset, unless the user has named one within it."""
    axes = "C" * (pixels.shape[-1] > 1) + attributes.output_axes(like)
    sizes = dict(zip(like.spatial_axes + "C", pixels.shape, strict=True))
    edge = chunks.chunk_shape(len(like.shape))[0]
    chunk = tuple(1 if axis == "C" else edge for axis in axes)
    geometry = attributes.describing(replace(like, header={}), axes)
    for key, neutral in (("resolution", 1.0), ("units", ""), ("offset", 0.0)):
        if key in geometry:
            geometry[key] = [neutral] * axes.count("C") + geometry[key]
    metadata = {key: value[::-1] for key, value in geometry.items()}
    if like.spacing and like.unit:  # For the N5 viewer.
        unit = lengths.ascii_symbol(like.unit)
        metadata["pixelResolution"] = {
            "dimensions": metadata["resolution"][: len(like.shape)],
            "unit": unit,
        }
    metadata |= {"blockSize": chunk[::-1], "compression": {"type": "gzip", "level": 1}}
    version = {"n5": "2.5.1"}
    inner = like.header.get("dataset", "")
    spec = chunks.tensorstore_spec(path / inner, "n5")
    array = tensorstore.open(
        spec | {"metadata": metadata if inner else metadata | version},
        create=True,
        dtype=dtype_of(pixels),
        shape=[sizes[axis] for axis in axes[::-1]],
    ).result()
    if inner:
        (path / _ATTRIBUTES).write_text(json.dumps(version))
    for box, values in chunks.output_chunks(pixels, like, axes):
        chunks.fill(array.T[box], values, chunk)
