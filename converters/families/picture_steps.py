"""Collecting a chain of transforms for pictures into a recipe whose mask covers the whole picture.

fastai and Albumentations often end with a centre crop, and so segment only the middle. In a recipe,
that becomes a grid of crops side by side. The middle one is the source's own.
"""

from dataclasses import dataclass, field

from jaxseg.converters.loading.source import Source
from jaxseg.errors import notice
from jaxseg.recipe import Centre, Normalize, Pad, Recipe, Rescale, Resize, Step, Window
from jaxseg.recipe.crop_pad import centre_box, padded_shape
from jaxseg.recipe.resample.steps import resized_shape
from jaxseg.recipe.steps import Filter


@dataclass
class PictureSteps:
    """Collects a recipe's steps. After a centre crop, each must treat all crops alike.

    Attributes:
        size: The size that every picture has after the steps so far, if they fix one.
        is_cropped: Whether the picture has become a grid of crops.
    """

    source: Source
    steps: list[Step] = field(default_factory=list)
    size: tuple[int, ...] | None = None
    is_cropped: bool = False

    def add(self, title: str, *steps: Step) -> None:
        """Add the steps of the transform that messages call `title`."""
        for step in steps:
            if self._changes_nothing(step):
                continue
            if self.is_cropped and (isinstance(step, Centre | Pad) or _takes_statistics(step)):
                self.source.omissions.add(f"{title}, after a crop.")
                return
            self.steps.append(step)
            self.size = self._size_after(step)
            self.is_cropped |= isinstance(step, Centre)

    def recipe(self) -> Recipe:
        """The recipe of the steps. After a crop, it runs on crops side by side."""
        recipe = Recipe(tuple(self.steps))
        if not self.is_cropped:
            return recipe
        assert self.size is not None
        loses_edges = any(isinstance(step, Centre) and step.fit != "around" for step in self.steps)
        if loses_edges and not self.source.options.gives_size:
            notice(
                "The source segments only a crop from the middle of a picture. That crop gets the "
                "source's own result, and further crops cover the rest. To run on the picture in "
                "one piece, pass --scale or --resize."
            )
        return Recipe(recipe.steps, window=Window.side_by_side(self.size))

    def _changes_nothing(self, step: Step) -> bool:
        """Whether a step is a crop or a padding to the size that the picture has already."""
        if self.size is None:
            return False
        is_framing = isinstance(step, Centre) or (self.is_cropped and isinstance(step, Pad))
        return is_framing and self._size_after(step) == self.size

    def _size_after(self, step: Step) -> tuple[int, ...] | None:
        """The size that every picture has after this step too, if there is one."""
        if self.size is None:
            is_fixed = (isinstance(step, Centre) and step.fit == "exact") or (
                isinstance(step, Resize) and step.fit is None and all(step.size or ())
            )
            return getattr(step, "size", None) if is_fixed else None
        if isinstance(step, Centre):
            return tuple(centre_box(step, self.size, None)[1])
        if isinstance(step, Pad):
            return tuple(padded_shape(step, self.size, None).tolist())
        if isinstance(step, Resize):
            return tuple(resized_shape(step, self.size, None))
        return self.size


def resize_filter(source: Source, known: Filter | None, title: str) -> Filter:
    """The filter of a resize. `known` is None if jaxseg lacks the source's, which `title` names."""
    if choice := source.options.overrides.resize_filter or known:
        return choice
    if not source.options.gives_size:
        source.omissions.add(
            f"{title}. Without it, pillow-bicubic is used. --resize-filter chooses another."
        )
    return "pillow-bicubic"


def _takes_statistics(step: Step) -> bool:
    """Whether a step takes statistics of the picture, which would differ from a crop's."""
    if isinstance(step, Normalize):
        return None in (step.mean, step.std)
    return isinstance(step, Rescale) and step.percentiles
