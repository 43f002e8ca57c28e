"""3D Slicer's segmentations, which keep segments that overlap in separate layers."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxseg.display import printable
from jaxseg.errors import JaxsegError, notice


@dataclass(frozen=True)
class Segment:
    """The voxels that have `value` in a layer. Before Slicer 4.11, any value but 0 counted."""

    name: str
    layer: int
    value: int | None

    def voxels(self, layers: np.ndarray) -> np.ndarray:
        layer = layers[..., self.layer]
        return layer != 0 if self.value is None else layer == self.value


def segments_in(header: Mapping[str, Any]) -> tuple[Segment, ...]:
    """Those that the fields of a NRRD list, in their order."""
    segments = []
    for number in itertools.count():
        prefix = f"Segment{number}_"
        if not any(key.startswith(prefix) for key in header):
            break
        value = header.get(prefix + "LabelValue")
        layer = int(header.get(prefix + "Layer", number if value is None else 0))
        name = header.get(prefix + "Name", f"segment {number + 1}")
        segments.append(Segment(name, layer, None if value is None else int(value)))
    return tuple(segments)


def label_values(segments: Sequence[Segment]) -> list[int]:
    """Each segment's own, if they differ. Layers each count from 1, so otherwise 1, 2, 3..."""
    values = [segment.value for segment in segments if segment.value]
    return values if len(set(values)) == len(segments) else list(range(1, len(segments) + 1))


def painted(
    layers: np.ndarray, segments: Sequence[Segment], values: Sequence[int], name: str
) -> np.ndarray:
    """One label for each voxel. A segment covers those before it, as when Slicer exports them."""
    order = np.zeros(layers.shape[:-1], np.min_scalar_type(len(segments)))
    sizes = []
    for number, segment in enumerate(segments, 1):
        voxels = segment.voxels(layers)
        order[voxels] = number
        sizes.append(np.count_nonzero(voxels))
    visible = np.bincount(order.ravel(), minlength=len(segments) + 1)[1:]
    advice = f"To learn each whole, pass --decision multilabel --classes {len(segments)}."
    for segment, size, left in zip(segments, sizes, visible, strict=True):
        if size and not left:
            raise JaxsegError(
                f"In {name}, later segments wholly cover {printable(segment.name)}. Move it down "
                f"the list in Slicer, since a voxel has only one class. {advice}"
            )
    if visible.sum() < sum(sizes):
        notice(f"Where Slicer's segments overlap, the later one is the voxel's class. {advice}")
    return np.array([0, *values], np.int32)[order][..., None]
