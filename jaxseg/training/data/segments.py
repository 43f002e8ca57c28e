"""From the segments of a 3D Slicer mask to labels, or to a mask for each.

A `.seg.nrrd` lists named segments. Those that overlap are kept in separate "layers", which are read
as channels. A model with one class for each voxel gets them painted in order, and a multilabel
model gets one for each output.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxseg._utils.formatting import printable
from jaxseg.errors import JaxsegError, notice
from jaxseg.io import Image
from jaxseg.io.filetypes.nrrd import Segment
from jaxseg.recipe import Recipe


def numbers(mask: Image, recipe: Recipe) -> list[int]:
    """Each segment's label, or its output counted from 1. Empty if the mask is plain labels."""
    segments = mask.header.get("segments", ())
    is_multilabel = recipe.decision == "multilabel"
    if not segments or (mask.channels == 1 and not is_multilabel):
        return []
    names = recipe.names or ()
    if all(segment.name in names[1:] for segment in segments):
        classes = [names.index(segment.name) for segment in segments]
        has_values = recipe.labels and isinstance(recipe.labels[0], int) and not is_multilabel
        return np.take(recipe.labels or (), classes).tolist() if has_values else classes
    values = [segment.value for segment in segments if segment.value]
    if len(set(values)) == len(segments) and not is_multilabel:
        return values
    return list(range(1, len(segments) + 1))  # Each layer counts its own values from 1.


def codes(mask: Image, layers: np.ndarray, recipe: Recipe, channels: int) -> np.ndarray:
    """The mask as `(*spatial, channels)` numbers."""
    segments = mask.header["segments"]
    values = numbers(mask, recipe)
    if not all(0 <= segment.layer < mask.channels for segment in segments):
        raise JaxsegError(f"{mask.name} lists segments in layers that it lacks. Export it again.")
    if recipe.decision != "multilabel":
        return _painted(layers, segments, values, mask.name)
    is_named = all(segment.name in (recipe.names or ()) for segment in segments)
    if max(values) > channels or (len(segments) < channels and not is_named):
        raise JaxsegError(
            f"{mask.name} has {len(segments)} segments, but the model has {channels} outputs. "
            "Give it a segment for each, even if that is empty."
        )
    masks = np.zeros((*mask.shape, channels), np.uint8)
    for segment, output in zip(segments, values, strict=True):
        masks[..., output - 1] |= segment.voxels(layers)
    return masks


def check_agreement(files: Mapping[Path, Mapping[str, int]]) -> None:
    """Refuse masks in which segments of one name would be different classes."""
    earliest: dict[str, Path] = {}
    for path, numbered in files.items():
        for name, number in numbered.items():
            first = earliest.setdefault(name, path)
            if files[first][name] != number:
                raise JaxsegError(
                    f"The segment {name!r} is {files[first][name]} in {printable(first)}, but "
                    f"{number} in {printable(path)}. List the same segments in the same order in "
                    "every mask, even those that are empty."
                )


def _painted(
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
    for segment, size, visible_size in zip(segments, sizes, visible, strict=True):
        if size and not visible_size:
            raise JaxsegError(
                f"In {name}, later segments wholly cover {printable(segment.name)}. Move it down "
                f"the list in Slicer, since a voxel has only one class. {advice}"
            )
    if visible.sum() < sum(sizes):
        notice(f"Where Slicer's segments overlap, the later one is the voxel's class. {advice}")
    return np.array([0, *values], np.int32)[order][..., None]
