"""An image whose header has been read, and whose pixels are read when asked for."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import numpy as np

from jaxseg.display import by, printable
from jaxseg.errors import JaxsegError, notice
from jaxseg.io.axes import Wanted, resolve
from jaxseg.recipe.canvas import MAX_PIXELS

Box = tuple[slice, ...]

MAX_STREAMED_PIXELS = 2**40
MAX_CHANNELS = 4096


class Pixels(Protocol):
    """An array, or something that computes or reads a box of one. Boxes have explicit bounds."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, box: Box, /) -> Any: ...


@dataclass(frozen=True)
class Lazy:
    """`Pixels` from a function."""

    shape: tuple[int, ...]
    read: Callable[[Box], np.ndarray]

    def __getitem__(self, box: Box) -> np.ndarray:
        return self.read(box)


@dataclass(frozen=True)
class Image:
    """One image or volume. However it is stored, it reads as `(z, y, x, channels)`, or without z.

    Attributes:
        name: What messages call it.
        stored: The array as the file lays it out.
        axes: A letter for each stored axis: Z, Y, X or C, ? if the file does not say, and - for an
            axis of length 1 that is left out.
        kind: Medical values are never scaled by their type, and arrays have no colour model.
        affine: From an (x, y, z) index to RAS millimetres, as in NIfTI.
        spacing: The size of a pixel along X, Y and Z, where the file gives it, in `unit`.
        alpha: The last channel is opacity.
        colours: Turns stored values, such as palette indices or ink, into grey or RGB.
        chunked: A box costs only its own size to read.
        header: What the format's writer needs to give a mask the same geometry.
    """

    name: str
    stored: Pixels
    dtype: np.dtype
    axes: str
    kind: Literal["picture", "medical", "array"] = "picture"
    affine: np.ndarray | None = None
    spacing: dict[str, float] = field(default_factory=dict)
    unit: str | None = None
    alpha: bool = False
    colours: Callable[[np.ndarray], np.ndarray] | None = None
    chunked: bool = False
    header: dict[str, Any] = field(default_factory=dict)

    @property
    def spatial_axes(self) -> str:
        return "ZYX" if "Z" in self.axes else "YX"

    @property
    def shape(self) -> tuple[int, ...]:
        """The spatial sizes."""
        return tuple(self.stored.shape[self.axes.index(axis)] for axis in self.spatial_axes)

    @property
    def channels(self) -> int:
        """How many channels are stored."""
        return self.stored.shape[self.axes.index("C")] if "C" in self.axes else 1

    def settled(self, wanted: Wanted) -> "Image":
        """The image with every axis named, checked against the limits."""
        if self.dtype.kind not in "buif":
            raise JaxsegError(f"{self.name} holds {self.dtype} values, not real numbers.")
        if 0 in self.stored.shape:
            raise JaxsegError(f"{self.name} is empty: its shape is {self.stored.shape}.")
        axes = resolve(self.name, self.stored.shape, self.axes, wanted, self.kind == "array")
        image = replace(self, axes=axes, alpha=self.alpha and "C" in axes)
        image._check_size(image.shape, MAX_STREAMED_PIXELS if self.chunked else MAX_PIXELS)
        return image

    def read(self, box: Box | None = None, *, raw: bool = False) -> np.ndarray:
        """The pixels of a spatial box (default: all). `raw` keeps palette indices as they are."""
        if box is None:
            self._check_size(self.shape, MAX_PIXELS)
            self._check_memory()
        wanted = dict(zip(self.spatial_axes, box or (), strict=False))
        sizes = zip(self.axes, self.stored.shape, strict=True)
        with reading(self.name):
            cuts = tuple(wanted.get(axis, slice(0, size)) for axis, size in sizes)
            pixels = np.asarray(self.stored[cuts])
        if pixels.shape != tuple(cut.stop - cut.start for cut in cuts):
            raise damaged(self.name, "its pixels do not have the shape that its header gives")
        kept = self.axes.replace("-", "")
        pixels = pixels.squeeze(tuple(i for i, axis in enumerate(self.axes) if axis == "-"))
        if "C" not in kept:
            pixels, kept = pixels[..., None], kept + "C"
        pixels = pixels.transpose([kept.index(axis) for axis in self.spatial_axes + "C"])
        pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
        if pixels.dtype == bool:
            return pixels.astype(np.uint8) * np.uint8(1 if raw else 255)
        if pixels.dtype.kind == "f" and not np.isfinite([pixels.min(), pixels.max()]).all():
            raise JaxsegError(
                f"{self.name} has NaN or infinite pixels, which would spread through the mask. "
                "Replace them first, for example with numpy.nan_to_num."
            )
        return self.colours(pixels) if self.colours and not raw else pixels

    def as_stored(self, array: np.ndarray) -> np.ndarray:
        """`(*spatial, channels)` with its spatial axes in this image's own order."""
        order = [self.spatial_axes.index(axis) for axis in self.axes if axis in "ZYX"]
        return array.transpose(*order, len(order))

    def _check_size(self, shape: Sequence[int], limit: int) -> None:
        if math.prod(shape) > limit or self.channels > MAX_CHANNELS:
            hint = " A tiled TIFF or Zarr that is streamed may be larger." * (limit == MAX_PIXELS)
            raise JaxsegError(
                f"{self.name} has {by(shape)} pixels of {self.channels} channel(s). The limits "
                f"are {limit:,} pixels and {MAX_CHANNELS:,} channels.{hint}"
            )

    def _check_memory(self) -> None:
        import psutil

        needed = math.prod(self.stored.shape) * (self.dtype.itemsize + 4)  # As read, and as floats.
        if needed > psutil.virtual_memory().total:
            raise JaxsegError(
                f"{self.name} has {by(self.shape)} pixels, which need {needed / 2**30:.0f} GiB, "
                "more memory than this machine has. Store it as a tiled TIFF or Zarr, to stream it."
            )


def from_array(array: Any, wanted: Wanted, name: str = "The image") -> Image:
    """An array in memory, as if it came from a file."""
    pixels = np.asarray(array)
    return Image(name, pixels, pixels.dtype, "?" * pixels.ndim, "array").settled(wanted)


def fit_channels(image: Image, pixels: np.ndarray, wanted: int, at_least: bool = False) -> Any:
    """Give a model the channels that it takes, where the picture means the same either way."""
    have = pixels.shape[-1]
    if have == wanted or (at_least and have > wanted):
        return pixels
    if image.kind != "medical":
        top = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else None
        opaque = have == 4 and top is not None and pixels[..., 3].min() == top
        if image.alpha or opaque:
            if not opaque and np.ptp(pixels[..., -1]):
                notice("Ignoring transparency: the model sees the colours under it.")
            pixels = pixels[..., :-1]
        if pixels.shape[-1] == 3 and wanted == 1 and (pixels == pixels[..., :1]).all():
            pixels = pixels[..., :1]
    if pixels.shape[-1] == 1 and wanted == 3 and image.kind != "medical":
        notice("The model takes three channels, so a grey image is repeated in each.")
        return pixels.repeat(3, -1)
    if pixels.shape[-1] == wanted:
        return pixels
    if have > wanted:
        fix = f"Pick some with --channel-order {','.join(map(str, range(wanted)))}"
    else:
        fix = "Give an image that has them all"
    raise JaxsegError(
        f"{image.name} has {have} channel(s), but the model takes {wanted}. {fix}, or name the "
        "file's axes with --axes if they were misread."
    )


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn whatever a library raises on a bad file into a short message."""
    try:
        yield
    except (JaxsegError, MemoryError):
        raise
    except PermissionError:
        raise JaxsegError(f"There is no permission to read {name}.") from None
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        raise damaged(name, lines[-1] if lines else type(error).__name__) from error


def damaged(name: str, why: str) -> JaxsegError:
    return JaxsegError(
        f"Cannot read {name}: it is truncated or damaged, or is not what its name says "
        f"({printable(why[:160].rstrip('. '))}). Copy or export it again."
    )


def boxes(shape: Sequence[int], tile: Sequence[int]) -> Iterator[Box]:
    """The tiles that cover a shape, in C order."""
    pairs = zip(shape, tile, strict=True)
    return itertools.product(
        *[[slice(at, min(at + step, n)) for at in range(0, n, step)] for n, step in pairs]
    )


def upright(pixels: np.ndarray, orientation: int, y: int = 0) -> np.ndarray:
    """Apply an EXIF or TIFF orientation to rows on axis `y` and columns on the next."""
    if orientation > 4:
        pixels = pixels.swapaxes(y, y + 1)
    flips = {2: (y + 1,), 3: (y, y + 1), 4: (y,), 6: (y + 1,), 7: (y, y + 1), 8: (y,)}
    return np.flip(pixels, flips.get(orientation, ()))


def turned(image: Image, orientation: Any) -> Image:
    """The image as a viewer would show it."""
    if orientation not in range(2, 9):
        return image
    notice("Applying the EXIF rotation: the model sees the picture upright, and so is the mask.")
    stored, y = image.stored, image.axes.index("Y")
    whole = tuple(slice(0, size) for size in stored.shape)
    shape = upright(np.broadcast_to(0, stored.shape), orientation, y).shape
    pixels = Lazy(shape, lambda box: upright(stored[whole], orientation, y)[box])
    return replace(image, stored=pixels, chunked=False, spacing={}, header={})
