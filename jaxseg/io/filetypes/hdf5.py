"""HDF5, through h5py. A dataset is named as if the file were a folder: `file.h5/volumes/raw`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from jaxseg._utils.formatting import printable
from jaxseg._utils.lazy_array import Box, Lazy, Pixels, dtype_of
from jaxseg.errors import JaxsegError
from jaxseg.io import attributes
from jaxseg.io.axes import ReadRequest
from jaxseg.io.chunks import chunk_shape, output_chunks
from jaxseg.io.containers import split_path
from jaxseg.io.failures import missing_codec
from jaxseg.io.image import Image
from jaxseg.io.series import Entry, in_natural_order

_HDF4 = b"\x0e\x03\x13\x01"


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    with path.open("rb") as head:
        if head.read(4) == _HDF4:
            raise JaxsegError(f"{printable(path)} is HDF4. Convert it to HDF5, with h4toh5.")
    try:
        file = h5py.File(path, "r")
    except BlockingIOError:
        raise JaxsegError(
            f"Another program has {printable(path)} open for writing. Close it there first."
        ) from None
    with file:
        yield file


def entries(path: Path, name: str, wanted: ReadRequest) -> list[Entry]:
    container, inner = split_path(path)
    with _opened(container) as file:
        node = file.get(inner or "/")
        if node is None:
            listing = "".join(f"\n  {printable(key)}" for key in list(_arrays(file))[:40])
            raise JaxsegError(f"{printable(container)} has no {inner!r}. Its arrays are:{listing}")
        shapes = {"": node.shape} if isinstance(node, h5py.Dataset) else _arrays(node)
    if not shapes:
        raise JaxsegError(f"{name} holds no array of numbers with two or more axes.")
    return [
        Entry.of(
            partial(_read, container, f"{inner}/{key}".strip("/"), name, wanted),
            shape or (),
            inner=key,
        )
        for key, shape in shapes.items()
    ]


def _arrays(group: h5py.Group) -> dict[str, tuple[int, ...]]:
    """The shape of each dataset under a group that could be an image, by its path."""
    keys: list[str] = []
    group.visit_links(keys.append)
    nodes = ((key, group.get(key)) for key in sorted(keys, key=in_natural_order))
    return {
        key: node.shape
        for key, node in nodes
        if isinstance(node, h5py.Dataset) and node.ndim >= 2 and node.dtype.kind in "buif"
    }


def _read(container: Path, inner: str, name: str, wanted: ReadRequest) -> Image:
    def read_box(box: Box) -> np.ndarray:
        with _opened(container) as file:
            try:
                return file[inner][box]
            except OSError:
                _check_filters(file[inner], name)
                raise

    with _opened(container) as file:
        dataset = file[inner]
        if dataset.ndim < 2:
            raise JaxsegError(f"{name} has the shape {dataset.shape}, which is not an image's.")
        if _missing_filters(dataset):
            with suppress(ImportError):
                import hdf5plugin  # noqa: F401 (Importing it registers its filters.)
        # HDF5 would fill in for a part that is missing, and say nothing.
        if absent := [part for part in _parts(dataset) if not part.is_file()]:
            raise JaxsegError(
                f"{name} keeps its values in {printable(absent[0])}, which is missing. Put it back."
            )
        merged_attributes: dict[str, Any] = {}
        for node in (file, dataset.parent, dataset):
            merged_attributes |= _attributes(node)
        stored = Lazy(dataset.shape, read_box)
        return attributes.image_of(name, stored, dataset.dtype, merged_attributes, wanted)


def _missing_filters(dataset: h5py.Dataset) -> list[str]:
    """Name the dataset's compression filters that are not installed."""
    options = dataset.id.get_create_plist()
    filters = map(options.get_filter, range(options.get_nfilters()))
    return [
        title.decode(errors="replace").partition(";")[0] or f"number {code}"
        for code, _, _, title in filters
        if not h5py.h5z.filter_avail(code)
    ]


def _check_filters(dataset: h5py.Dataset, name: str) -> None:
    if missing := _missing_filters(dataset):
        remedy = "Most come with pip install 'jaxseg[codecs]'. Or save it again with gzip."
        raise missing_codec(name, missing[0], remedy)


def _attributes(node: h5py.HLObject) -> dict[str, Any]:
    """Read a node's attributes as plain lists, numbers and text."""

    def plain(value: object) -> object:
        if isinstance(value, np.ndarray | np.generic):
            # Through text, so that the float32 nearest to 0.1 is 0.1.
            is_single = value.dtype == np.float32
            value = (value.astype(str).astype(float) if is_single else value).tolist()
        if isinstance(value, list):
            return list(map(plain, value))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    values = {}
    for key in node.attrs:
        with suppress(OSError, TypeError):  # NumPy has no type for some.
            values[key] = plain(node.attrs[key])
    return values


def _parts(dataset: h5py.Dataset) -> list[Path]:
    """The files that hold a dataset's values. A virtual one may be made of many."""
    main_file = Path(dataset.file.filename)
    sources = dataset.virtual_sources() if dataset.is_virtual else ()
    parts = [main_file, *(Path(part[0]) for part in dataset.external or ())]
    for name in {source.file_name for source in sources if "%" not in source.file_name} - {"."}:
        # HDF5 looks in each of these places.
        candidates = (main_file.parent / name, Path(name), main_file.parent / Path(name).name)
        parts.append(next(filter(os.path.isfile, candidates), candidates[0]))
    return parts


def source_files(path: Path) -> list[Path]:
    """The file, and any others that the datasets at `path` are linked to."""
    container, inner = split_path(path)
    with _opened(container) as file:
        node = file.get(inner or "/")
        datasets = map(node.get, _arrays(node)) if isinstance(node, h5py.Group) else [node]
        parts = {part for dataset in datasets if dataset is not None for part in _parts(dataset)}
    return [container, *sorted(parts - {container})]


def dataset_names(path: Path) -> list[str]:
    """List the paths of all the datasets in a file."""
    with _opened(path) as file:
        keys: list[str] = []
        file.visit_links(keys.append)
        return [key for key in keys if not isinstance(file.get(key), h5py.Group)]


def write(path: Path, pixels: Pixels, like: Image) -> None:
    axes = attributes.output_axes(like) + "C" * (pixels.shape[-1] > 1)
    sizes = dict(zip(like.spatial_axes + "C", pixels.shape, strict=True))
    edges = dict(zip(like.spatial_axes, chunk_shape(len(like.shape)), strict=True))
    geometry = attributes.describing(like, axes)
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset(
            like.header.get("dataset", "mask"),
            [sizes[axis] for axis in axes],
            dtype_of(pixels),
            chunks=tuple(min(sizes[axis], edges.get(axis, 1)) for axis in axes),
            compression="gzip",
            compression_opts=1,
        )
        for box, values in output_chunks(pixels, like, axes):
            dataset[box] = values
        for dimension, label in zip(dataset.dims, geometry.pop("axes"), strict=True):
            dimension.label = label
        if like.spacing and like.unit:  # For Fiji and ilastik.
            microns = like.in_unit("µm").spacing
            geometry["element_size_um"] = [microns.get(axis, 1.0) for axis in like.spatial_axes]
        dataset.attrs.update(geometry)
