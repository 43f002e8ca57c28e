"""Pictures for notebooks. Each function draws on `ax`, or on a new figure, and gives the axes."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxseg._utils.arithmetic import ceil_div
from jaxseg.engine.memory import GIB, format_bytes
from jaxseg.errors import JaxsegError
from jaxseg.io.overlay import overlay

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["mask", "memory"]

Name = TypeVar("Name", bound=Hashable)


def mask(
    image: ArrayLike,
    labels: ArrayLike | None = None,
    mesh: Mesh | None = None,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a picture, its labels over it, and the part that each device of a mesh holds.

    Args:
        image: `(height, width)` or `(height, width, channels)`. Of a volume, give one slice.
        labels: `(height, width)` class numbers or label values. 0 is background.
        mesh: Its `height` and `width` axes are drawn as borders.
    """
    image = np.atleast_3d(image)
    labels = np.zeros(image.shape[:2], int) if labels is None else np.asarray(labels)
    if image.ndim != 3 or labels.shape != image.shape[:2]:
        raise JaxsegError(
            f"Cannot draw labels of shape {labels.shape} on an image of shape {image.shape}. Give "
            "one picture or slice, channels last, and one label for each pixel."
        )
    ax = _axes(ax, (8, 8 * min(0.75, image.shape[0] / image.shape[1])))
    ax.imshow(overlay(image, labels.astype(np.int32)))
    ax.set_axis_off()
    if mesh is not None:
        _draw_shards(ax, labels.shape, mesh)
    return ax


def memory(bytes_per_device: Mapping[Name, int], *, ax: "Axes | None" = None) -> "Axes":
    """Draw a bar for each name, from figures such as `predictor.plan(shape).bytes_per_device`."""
    ax = _axes(ax, (6, 0.8 + 0.35 * len(bytes_per_device)))
    sizes = list(bytes_per_device.values())
    bars = ax.barh([str(name) for name in bytes_per_device], [size / GIB for size in sizes])
    ax.bar_label(bars, [format_bytes(size) for size in sizes], padding=3)
    ax.invert_yaxis()
    ax.margins(x=0.15)
    ax.set_xlabel("GiB per device")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _axes(ax: "Axes | None", size: tuple[float, float]) -> "Axes":
    from matplotlib import pyplot

    return pyplot.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def _draw_shards(ax: "Axes", size: tuple[int, ...], mesh: Mesh) -> None:
    # XLA rounds shards up, so the last ones are short, or empty.
    tops, lefts = (
        np.arange(0, extent, ceil_div(extent, mesh.shape.get(name, 1))) - 0.5
        for name, extent in zip(("height", "width"), size, strict=True)
    )
    for draw, borders in ((ax.axhline, tops), (ax.axvline, lefts)):
        for border in borders[1:]:
            draw(border, color="white", linestyle="--", linewidth=1.2)
    box = {"facecolor": "black", "alpha": 0.6, "linewidth": 0}
    for row, column in np.ndindex(len(tops), len(lefts)):
        ax.annotate(
            f"shard {row * mesh.shape.get('width', 1) + column}",
            (lefts[column], tops[row]),
            xytext=(6, -6),
            textcoords="offset points",
            va="top",
            color="white",
            fontsize=8,
            bbox=box,
        )
