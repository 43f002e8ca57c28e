"""From a raw image to its mask: `prepare` on the host, `infer` on the devices, then `Result`."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxseg.display import by
from jaxseg.errors import JaxsegError, notice
from jaxseg.inference.windows import Progress, Tiling, blend, covering
from jaxseg.io import Image, find_cases, from_array
from jaxseg.io.axes import Wanted
from jaxseg.io.image import Box, fit_channels
from jaxseg.models.base import Model
from jaxseg.recipe import Channels, Recipe, UnitRange, after
from jaxseg.recipe.before import before
from jaxseg.recipe.canvas import Canvas, Move
from jaxseg.recipe.framing import turn

if TYPE_CHECKING:
    from jaxseg.inference.predictor import Predictor

_MILLIMETRES = {"m": 1e3, "µm": 1e-3}


@dataclass(frozen=True)
class Intake:
    """What a model needs from an image. `axes` is the user's word on ambiguous files."""

    recipe: Recipe
    spatial_dims: int
    in_channels: int
    axes: str | None = None

    @classmethod
    def of(cls, model: Any, axes: str | None = None) -> "Intake":
        model.recipe.check_model(model.in_channels, model.classes, model.spatial_dims)
        return cls(model.recipe, model.spatial_dims, model.in_channels, axes)

    @property
    def wanted(self) -> Wanted:
        """What to open files with."""
        channels = max(self._order) + 1 if self._order else self.in_channels
        return Wanted(self.spatial_dims, channels, self.axes, self.recipe.slice_axis is not None)

    @property
    def _order(self) -> tuple[int, ...]:
        return next((step.order for step in self.recipe.steps if isinstance(step, Channels)), ())

    def pixels(self, image: Image, box: Box | None = None) -> np.ndarray:
        """An image's pixels, with the channels that the recipe starts from."""
        pixels = image.read(box)
        is_deep_colour = pixels.dtype == np.uint16 and pixels.shape[-1] > 2
        if is_deep_colour and image.kind == "picture" and UnitRange("bytes") in self.recipe.steps:
            notice("Keeping the top 8 bits of 16-bit colour, as this model's source does.")
            pixels = (pixels >> 8).astype(np.uint8)
        return fit_channels(image, pixels, self.wanted.channels, at_least=bool(self._order))

    def is_reversed(self, image: Image) -> bool:
        """Whether the source reads such an image with x first."""
        if image.kind == "medical":
            return self.recipe.volume_axes == "xyz"
        return image.kind == "picture" and self.recipe.picture_axes == "xy"

    def slice_axis(self, image: Image) -> int | None:
        """The image's z, if a 2-D model has to go through it."""
        if len(image.shape) < self.spatial_dims:
            raise JaxsegError(
                f"{image.name} is 2-D ({by(image.shape)}), but the model takes volumes. If its "
                "channels are really slices, pass --axes ZYX."
            )
        if len(image.shape) == self.spatial_dims:
            return None
        if self.recipe.slice_axis is None and image.shape[0] > 1:
            notice("The model is 2-D, so it goes through the volume slice by slice, along z.")
        return 0


def prepare(intake: Intake, image: Image) -> Canvas:
    """Read an image and carry out the recipe's steps.

    The canvas's `pixels` are the network's input, `(*spatial, channels)`. It is a volume with a
    `slice_axis` if a 2-D model has met one. Its `onto` brings a mask to the same grid.
    """
    slice_axis, rank = intake.slice_axis(image), len(image.shape)
    pixels = intake.pixels(image)
    canvas = Canvas(pixels, slice_axis=slice_axis, medical=image.kind == "medical")
    canvas.alpha = image.alpha and pixels.shape[-1] == image.channels
    if image.affine is not None:
        canvas.directions = image.affine[:rank, :rank][:, ::-1]
    if image.spacing:
        unit = _MILLIMETRES.get(image.unit or "", 1) if intake.recipe.millimetres else 1
        spacing = np.array([image.spacing.get(axis, 1.0) for axis in image.spatial_axes])
        canvas.spacing = spacing * unit if canvas.medical else spacing
    if intake.is_reversed(image):
        turn(canvas, range(rank)[::-1])
    before(intake.recipe, canvas)
    return canvas


@dataclass(frozen=True)
class Result:
    """What the devices gave, on the network's grid. The rest is host work, done when asked for."""

    recipe: Recipe
    moves: list[Move]
    output: np.ndarray
    is_decided: bool

    @cached_property
    def classes(self) -> np.ndarray:
        if self.is_decided:
            return after.restore_classes(after.checked(self.output), self.moves)
        return after.decide(self.recipe, self.output, self.moves)

    def mask(self) -> np.ndarray:
        return after.label_values(self.recipe, self.classes)

    def logits(self) -> np.ndarray:
        return after.logits(self.output, self.moves)

    def probabilities(self) -> np.ndarray:
        return after.probabilities(self.recipe, self.output, self.moves)


def infer(
    predictor: "Predictor",
    recipe: Recipe,
    canvas: Canvas,
    keep_logits: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Run the network. The devices decide, unless logits are wanted, blended or resampled."""
    tiling, batch = Tiling.of(recipe, canvas.shape, canvas.slice_axis), canvas.pixels[None]
    if not tiling.is_one_pass:
        output = blend(predictor, canvas.pixels, tiling, progress=progress)
        return Result(recipe, canvas.moves, output, False)
    if not (keep_logits or after.interpolates(recipe, canvas.moves)):
        classes = predictor.decide(batch, after.Rule.of(recipe))[0]
        if classes.shape[:-1] == canvas.shape:  # Rarely not, and asking first would compile twice.
            return Result(recipe, canvas.moves, classes, True)
    return Result(recipe, canvas.moves, covering(predictor, batch.shape)(batch)[0], False)


def segment(predictor: "Predictor", image: Any) -> np.ndarray:
    """The mask of one raw image or volume: an array, a Pillow image, or a file's path."""
    model: Any = predictor.model
    if hasattr(image, "getexif"):
        image = _from_pillow(image)
    is_file = isinstance(image, str | os.PathLike)
    if isinstance(model, Model):
        intake = Intake.of(model)
    elif is_file:
        raise JaxsegError(f"{type(model).__name__} does not say what it takes. Give it an array.")
    else:  # A module of the user's own takes the array as it is: (*spatial, channels), or 2-D.
        shape = np.shape(image) if np.ndim(image) > 2 else (*np.shape(image), 1)
        intake = Intake(getattr(model, "recipe", Recipe()), len(shape) - 1, shape[-1])
    if is_file:
        case, *others = find_cases([Path(image)], intake.recipe.channel_files)
        if others:
            raise JaxsegError(f"{image} holds several images. Give one of them.")
        opened = case.open(intake.wanted)
    else:
        opened = from_array(image, intake.wanted)
        if len(opened.shape) == 2:
            opened = replace(opened, kind="picture")
    mask = opened.as_stored(infer(predictor, intake.recipe, prepare(intake, opened)).mask())
    return np.ascontiguousarray(mask[..., 0] if mask.shape[-1] == 1 else mask)


def _from_pillow(picture: Any) -> np.ndarray:
    from PIL.ImageOps import exif_transpose

    is_plain = picture.mode in ("1", "L", "RGB", "RGBA", "F") or picture.mode.startswith("I")
    picture = exif_transpose(picture)
    return np.asarray(picture if is_plain else picture.convert("RGB"))
