"""Bringing a mask, a weight map or a target image onto its image's grid, by their headers.

Usually both have the same pixels, and nothing is done. But a mask may have been saved cropped,
flipped or at another spacing. `regridding` compares the two headers, and gives the resampling, or
refuses where that would be a guess. Here `file` is the one to resample, and `image` the one that it
belongs to. A "frame" is the affine matrix from pixel indices to physical space.
"""

import itertools
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import ndimage

from jaxseg._utils import lengths
from jaxseg._utils.formatting import format_shape
from jaxseg.errors import JaxsegError, notice
from jaxseg.io import Image

# What to believe where two files have one shape and their headers disagree. None is to stop.
Align = Literal["header", "pixel"] | None

# In pixels. Headers hold rounded numbers, so a position on a boundary may be on either side of it.
_SLACK = 1e-3


@dataclass(frozen=True)
class Regridding:
    """From a file's own grid to `shape` pixels that cover the image.

    Attributes:
        matrix: From a homogeneous index of the new grid to one of the file's. None if both agree.
    """

    shape: tuple[int, ...]
    matrix: np.ndarray | None = None

    def __call__(self, values: np.ndarray, outside: float, order: int = 0) -> np.ndarray:
        """Resample `(*spatial, channels)` by nearest neighbours, or with `order` 1 linearly.

        Pixels that the file does not cover get the value `outside`.
        """
        if self.matrix is None:
            return values
        matrix = self.matrix.copy()
        if order == 0:
            # Along parallel axes whole rows can lie halfway. They take the later pixel, as in ITK.
            is_parallel = (abs(matrix[:-1, :-1]) > _SLACK).sum(axis=1) == 1
            matrix[:-1, -1] += np.where(is_parallel, _SLACK, 0)
        dtype = np.float32 if order else np.int64 if outside else values.dtype
        channels = [
            ndimage.affine_transform(channel, matrix, 0, self.shape, dtype, order, "nearest")
            for channel in np.moveaxis(values, -1, 0)
        ]
        result = np.stack(channels, -1)
        result[~self.covered(values.shape[:-1])] = outside
        return result

    def covered(self, size: tuple[int, ...]) -> np.ndarray:
        """Which new pixels have their centre within a file of this size."""
        inside = np.ones(self.shape, bool)
        indices = np.ogrid[tuple(map(slice, self.shape))]
        for row, extent in zip(() if self.matrix is None else self.matrix, size, strict=False):
            terms = zip(row, indices, strict=False)
            position = sum((step * index for step, index in terms if step), row[-1])
            inside &= abs(position - (extent - 1) / 2) <= extent / 2 + _SLACK
        return inside


@dataclass(frozen=True)
class _Frames:
    """For a file and for its image, the matrix from a homogeneous index to a common space."""

    file: np.ndarray
    image: np.ndarray
    has_origins: bool = True  # If not, both are only presumed to start at one corner.

    @property
    def matrix(self) -> np.ndarray:
        """From the image's indices to the file's."""
        return _index_transform(self.image, self.file)

    @property
    def are_equal(self) -> bool:
        """Whether both frames agree, as when one header is a copy or neither was ever set."""
        return np.allclose(self.matrix, np.eye(len(self.matrix)), atol=_SLACK)


def regridding(file: Image, image: Image, align: Align, may_be_finer: bool = False) -> Regridding:
    """Work out how a file lies on its image, or raise if the headers leave that in doubt.

    Args:
        file: A mask, a weight map or a target image.
        image: The image that it belongs to.
        align: The user's choice of `--align-by-header` or `--align-by-pixel`, if any.
        may_be_finer: The result may be a whole multiple of the image's size, for super-resolution.
    """
    sizes = (
        f"{file.name} is {format_shape(file.shape)}, "
        f"but {image.name} is {format_shape(image.shape)}"
    )
    if len(file.shape) != len(image.shape):
        raise JaxsegError(f"{sizes}.")
    is_multiple = may_be_finer and not np.mod(file.shape, image.shape).any()
    could_pair = file.shape == image.shape or is_multiple
    frames = _frames(file, image, could_pair)
    if could_pair:
        # A finer file often has its image's header, which then says nothing of its own pixels.
        if frames is None or (frames.are_equal and file.shape != image.shape and align is None):
            return Regridding(file.shape)
        if align == "pixel" or not (how := _disagreement(file, image, frames)):
            return Regridding(file.shape)
        if align is None:
            raise JaxsegError(
                f"{file.name} matches {image.name} in shape, but by their headers {how}. If the "
                "headers are right, pass --align-by-header to resample it. If the pixels match as "
                "they are stored, pass --align-by-pixel."
            )
    fix = "Save it at its image's size" + (", or a whole multiple of it" if may_be_finer else "")
    if frames is None:
        raise JaxsegError(
            f"{sizes}, and their headers do not say how one lies on the other. {fix}."
        )
    if systems := _differing_crs(file, image):
        raise JaxsegError(f"{file.name} and {image.name} {systems}. Reproject it, with gdalwarp.")
    if align != "header" and (doubt := _reason_for_doubt(file, image, frames, may_be_finer)):
        raise JaxsegError(
            f"{sizes}, and {doubt}. {fix}. If both do start at one corner, pass --align-by-header."
        )
    shape = _finer_shape(image, frames) if may_be_finer else image.shape
    result = Regridding(shape, frames.matrix @ _stretching(shape, image.shape))
    if not result.covered(file.shape).any():
        raise JaxsegError(
            f"By their headers, {file.name} lies wholly outside {image.name}. Check that they "
            "belong together, and correct the header that is wrong."
        )
    notice("Some files are on another grid than their images, and are resampled by their headers.")
    return result


def _disagreement(file: Image, image: Image, frames: _Frames) -> str | None:
    """How the headers contradict pairing pixel by pixel, as the end of a sentence."""
    if systems := _differing_crs(file, image):
        return f"they {systems}"
    ends = [(0, size - 1) for size in file.shape]
    corners = np.array([(*corner, 1) for corner in itertools.product(*ends)]).T
    placed = _index_transform(frames.file, frames.image) @ corners
    distance = abs(placed - _stretching(file.shape, image.shape) @ corners).max()
    return f"its pixels lie up to {distance:.3g} apart" if distance > 0.5 + _SLACK else None


def _reason_for_doubt(file: Image, image: Image, frames: _Frames, may_be_finer: bool) -> str | None:
    """Why headers may not be enough to resample by, as the end of a sentence."""
    steps = frames.matrix[:-1, :-1]
    if not frames.has_origins:
        # Files that cover one extent start at one corner. A pyramid's levels round their sizes.
        excess = abs(steps.diagonal() * image.shape - file.shape)
        if (excess >= np.maximum(steps.diagonal(), 1) - _SLACK).any():
            return "their headers give spacings but no position"
    if frames.are_equal and sorted(file.shape) == sorted(image.shape):
        return "they have one header, so the axes seem to be swapped"
    if frames.are_equal:
        return "they have one header, which may have been copied onto a crop or another scale"
    return None


def _finer_shape(image: Image, frames: _Frames) -> tuple[int, ...]:
    """The image's shape, enlarged along the axes where the file is a whole number times finer."""
    ratios = np.linalg.norm(frames.matrix[:-1, :-1], axis=0)
    zoom = np.where(abs(ratios - ratios.round()) < 0.01, ratios.round().clip(1), 1)
    return tuple(int(size) for size in zoom * image.shape)


def _index_transform(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the matrix from one frame's indices to another's. A lone slice counts as its plane."""
    shifted = source[:-1].copy()
    shifted[:, -1] -= target[:-1, -1]
    return np.vstack([np.linalg.pinv(target[:-1, :-1]) @ shifted, source[-1]])


def _stretching(old: tuple[int, ...], new: tuple[int, ...]) -> np.ndarray:
    """From the indices of one grid to those of another that covers the same extent."""
    steps = np.divide(new, old)
    return _matrix(steps, (steps - 1) / 2)


def _matrix(steps: np.ndarray, origin: np.ndarray) -> np.ndarray:
    matrix = np.diag([*steps, 1.0])
    matrix[:-1, -1] = origin
    return matrix


def _differing_crs(file: Image, image: Image) -> str | None:
    codes = [raster.place and raster.place.epsg for raster in (file, image)]
    if all(codes) and codes[0] != codes[1]:
        return f"are in different coordinate systems, EPSG:{codes[0]} and EPSG:{codes[1]}"
    return None


def _frames(file: Image, image: Image, could_pair: bool) -> _Frames | None:
    """Build both frames from the fullest kind of geometry that the files share, if any."""
    file_frame = _raster_frame(file)
    image_frame = _raster_frame(image)
    if file_frame is not None and image_frame is not None:
        return _Frames(file_frame, image_frame)
    if image.as_declared is not None:
        # The user has replaced the image's spacing. A file that was drawn on the image has the one
        # that its header declares, but one of the same shape may as well have the true one.
        frames = _frames(file, image.as_declared, could_pair)
        if frames is None or not could_pair:
            return frames
        steps = [np.linalg.norm(frame[:, :-1], axis=0) for frame in (frames.file, frames.image)]
        scales = steps[1] / steps[0] * np.divide(image.shape, file.shape)
        return _Frames(frames.file * [*scales, 1], frames.image) if frames.has_origins else None
    file_frame = _scanner_frame(file)
    image_frame = _scanner_frame(image)
    if file_frame is not None and image_frame is not None:
        # A header that was copied often has the same numbers, and a unit that nobody set.
        file_unit = _scanners_unit(file)
        image_unit = _scanners_unit(image)
        if (
            file_unit
            and image_unit
            and not np.allclose(file_frame[:, :-1], image_frame[:, :-1], rtol=0.01)
        ):
            file_frame[:-1] *= lengths.convert(1, file_unit, image_unit)
        return _Frames(file_frame, image_frame)
    file = file.in_unit(image.unit)
    if file.unit != image.unit or not {"X", "Y"} <= file.spacing.keys() & image.spacing.keys():
        return None
    return _frames_from_spacing(file, image)


def _scanners_unit(image: Image) -> str | None:
    """ITK writes NRRD in millimetres, and does not say so."""
    return image.unit or ("mm" if image.header.get("nrrd") else None)


def _raster_frame(image: Image) -> np.ndarray | None:
    """Return a raster's frame, if it is one. The bands of a stack count as slices.

    Its own matrix counts from a pixel's outer corner and has the column first, so both are changed.
    """
    if image.place is None or image.place.matrix is None:
        return None
    matrix = np.eye(len(image.shape) + 1)
    matrix[-3:, -3:] = (image.place.matrix @ _matrix(np.ones(2), np.full(2, 0.5)))[:, [1, 0, 2]]
    return matrix


def _scanner_frame(image: Image) -> np.ndarray | None:
    """Return a medical image's frame. Its columns follow the stored axes, whatever --axes says."""
    nifti = image.header.get("nifti")
    is_unplaced = nifti is not None and not (nifti["sform_code"] or nifti["qform_code"])
    columns = [image.axes.index(axis) for axis in image.spatial_axes]
    if image.affine is None or is_unplaced or max(columns) > 2:
        return None
    return image.affine[:, [*columns, 3]]


def _frames_from_spacing(file: Image, image: Image) -> _Frames:
    """Build frames from spacings and any origins. Without origins, both start at one corner."""
    shared = file.spacing.keys() & image.spacing.keys()
    axes = image.spatial_axes
    has_origins = bool(file.origin and image.origin)
    is_shifted = has_origins and any([*file.origin.values(), *image.origin.values()])

    def frame(source: Image) -> np.ndarray:
        steps = np.array([source.spacing[axis] if axis in shared else 1 for axis in axes])
        if not is_shifted:
            return _matrix(steps, steps / 2)
        starts = [source.origin.get(axis, 0) if axis in shared else 0 for axis in axes]
        return _matrix(steps, np.array(starts))

    # Where OME-Zarr gives no translation it means none, so such a crop is at the corner.
    return _Frames(frame(file), frame(image), has_origins)
