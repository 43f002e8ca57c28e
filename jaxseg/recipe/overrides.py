"""Changing parts of a model's recipe and keeping the rest, as flags such as `--scale` do.

Some overrides replace a field of the recipe. The others become a step, which replaces the steps of
its kind, or is inserted in the usual order if there are none.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from jaxseg.errors import JaxsegError
from jaxseg.recipe import steps
from jaxseg.recipe.recipe import Recipe, Window
from jaxseg.recipe.step import Step
from jaxseg.recipe.value_steps import (
    Activate,
    Binarize,
    Cast,
    Channels,
    Clip,
    Linear,
    Normalize,
    Rescale,
    UnitRange,
    is_input_type,
)

T = TypeVar("T")

# The kinds of step, in their usual order. A new step goes before the first of a later kind.
_KINDS: tuple[tuple[type[Step], ...], ...] = (
    (Channels,),
    (steps.Orient,),
    (steps.Resample, steps.Respace),
    (steps.Resize, steps.Centre),
    (Clip,),
    (UnitRange, Rescale, Linear),
    (Normalize,),
    (Activate, Binarize, Cast),
    (steps.Pad,),
)
# The overrides that simply replace the recipe's field of the same name.
_RECIPE_FIELDS = ("volume_axes", "flips", "average", "activated", "decision", "threshold", "labels")
# A cascade's stages differ in their resolution, and only the last makes the mask that is written.
_OF_LAST_STAGE = (
    *("scale", "resize", "resize_filter", "spacing", "spacing_unit"),
    *("decision", "threshold", "labels"),
)


@dataclass(frozen=True)
class Overrides:
    """What the user set. None keeps what the recipe has; a `mean` or `std` of () measures it."""

    scale: float | None = None
    resize: tuple[int, ...] | None = None
    resize_filter: steps.Filter | None = None
    spacing: tuple[float, ...] | None = None
    spacing_unit: str | None = None
    orientation: str | None = None
    volume_axes: str | None = None
    channel_order: tuple[int, ...] | None = None
    clip: Clip | None = None
    input_range: Rescale | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    window: tuple[int, ...] | None = None
    overlap: float | None = None
    flips: tuple[int, ...] | None = None
    average: str | None = None
    activated: bool | None = None
    decision: str | None = None
    threshold: float | None = None
    labels: tuple[int, ...] | tuple[tuple[int, ...], ...] | None = None

    @property
    def given(self) -> frozenset[str]:
        """The names of the fields that are set."""
        return frozenset(f.name for f in fields(self) if getattr(self, f.name) is not None)

    def apply(self, recipe: Recipe) -> Recipe:
        """The recipe with these changes."""
        changes: dict[str, Any] = {n: getattr(self, n) for n in _RECIPE_FIELDS if n in self.given}
        self._check_decision(recipe)
        all_steps = self._with_new_steps(recipe)
        return replace(
            recipe,
            steps=self._with_resize_filter(all_steps),
            window=self._window(recipe),
            **changes,
        )

    def for_previous_stage(self) -> "Overrides":
        """Those that also hold for a cascade's earlier stages."""
        return replace(self, **dict.fromkeys(_OF_LAST_STAGE))

    def _check_decision(self, recipe: Recipe) -> None:
        """A mask is decided on the network's own output, so no step may have to change it first."""
        if recipe.decision != "none" or self.decision in (None, "none"):
            return
        for step in recipe.after or ():
            is_one_threshold = isinstance(step, Binarize) and len(step.threshold) == 1
            if not (is_one_threshold or isinstance(step, Activate | Cast)):
                raise JaxsegError(
                    f"--decision {self.decision} would skip a step that follows this model's "
                    f"network: {step.describe()}. Leave it out, and threshold the output image."
                )

    @property
    def _resizes(self) -> bool:
        return self.scale is not None or self.resize is not None

    def _window(self, recipe: Recipe) -> Window | None:
        window = recipe.window
        is_cropped = any(isinstance(step, steps.Centre) for step in recipe.steps)
        if self._resizes and is_cropped and window and window == Window.side_by_side(window.size):
            window = None  # Those windows were the crops, which go with the recipe's own resize.
        if self.window is not None:
            window = replace(window, size=self.window) if window else Window(self.window)
        if self.overlap is None:
            return window
        if window is None:
            raise JaxsegError("This model has no windows to overlap. Add --window, as in 256x256.")
        return replace(window, overlap=(self.overlap,))

    def _with_new_steps(self, recipe: Recipe) -> tuple[Step, ...]:
        new_steps = self._new_steps(recipe)
        if not new_steps:
            return recipe.steps
        all_steps = tuple(step for step in recipe.steps if not is_input_type(step))
        for step in new_steps:
            all_steps = _with_step(all_steps, step)
        # After a new step, a cast to the input's type would round its results. --input-range says
        # what the pixels are in place of that type.
        casts = () if self.input_range else tuple(filter(is_input_type, recipe.steps))
        position = int(isinstance(all_steps[0], Channels))
        return (*all_steps[:position], *casts, *all_steps[position:])

    def _new_steps(self, recipe: Recipe) -> list[Step]:
        def existing(default: Step) -> Any:
            """Find the recipe's own step of this kind, whose other settings are kept."""
            return next((s for s in recipe.steps if isinstance(s, _kind(default))), default)

        new: list[Step] = [step for step in (self.clip, self.input_range) if step]
        if self.channel_order is not None:
            new.append(Channels(self.channel_order))
        if self.orientation is not None:
            new.append(steps.Orient(self.orientation))
        if self.spacing is not None:
            new.append(self._respace(existing(steps.Respace(self.spacing)), self.spacing))
        if self._resizes:
            resizes = (step for step in recipe.steps if isinstance(step, steps.Resize))
            new.append(self._resize(next(resizes, steps.Resize())))
        if self.mean is not None or self.std is not None:
            old = existing(Normalize((0.0,), (1.0,)))
            if old.channels and None in (self.mean, self.std):
                raise JaxsegError(
                    "This model normalises each channel in its own way. Give both --mean and --std."
                )
            mean = old.mean if self.mean is None else self.mean or None
            std = old.std if self.std is None else self.std or None
            new.append(replace(old, mean=mean, std=std, channels=None, reference=None))
        return new

    def _respace(self, step: steps.Resample | steps.Respace, spacing: tuple[float, ...]) -> Step:
        if self.spacing_unit and isinstance(step, steps.Respace):
            step = replace(step, at_least=None, at_most=None)  # They were in the old unit.
        return replace(step, spacing=spacing, unit=self.spacing_unit or step.unit)

    def _resize(self, step: steps.Resize) -> steps.Resize:
        return steps.Resize(
            scale=1.0 if self.scale is None else self.scale,
            size=self.resize,
            filter=step.filter,
            back=step.back,
            align_corners=step.align_corners,
            at_once=step.at_once,
        )

    def _with_resize_filter(self, all_steps: tuple[Step, ...]) -> tuple[Step, ...]:
        if self.resize_filter is None:
            return all_steps
        resizes = [step for step in all_steps if isinstance(step, steps.Resize)]
        if not self._resizes and all(step == steps.Resize() for step in resizes):
            raise JaxsegError("This model resizes nothing to filter. Add --scale or --resize.")
        return tuple(
            replace(step, filter=self.resize_filter) if isinstance(step, steps.Resize) else step
            for step in all_steps
        )


def _kind(step: Step) -> tuple[type[Step], ...]:
    return next((kind for kind in _KINDS if isinstance(step, kind)), ())


def _with_step(all_steps: tuple[Step, ...], step: Step) -> tuple[Step, ...]:
    """Replace the steps of the same kind with this one, or insert it where it belongs."""
    kind = _kind(step)
    later = sum(_KINDS[_KINDS.index(kind) + 1 :], ())
    same_kind = [i for i, old in enumerate(all_steps) if isinstance(old, kind)]
    later_kinds = [i for i, old in enumerate(all_steps) if isinstance(old, later)]
    position = same_kind[0] if same_kind else min([*later_kinds, _start_of_layout(all_steps)])
    rest = [old for old in all_steps[position:] if not isinstance(old, kind)]
    for old in reversed(rest):
        if isinstance(old, steps.Transpose):
            step = _ahead_of(old, step)
    return (*all_steps[:position], step, *rest)


def _start_of_layout(all_steps: tuple[Step, ...]) -> int:
    """Where the last steps begin that only lay the finished image out for the network."""
    start = len(all_steps)
    while start and isinstance(all_steps[start - 1], steps.Transpose | steps.Pad):
        start -= 1
    return start


def _ahead_of(transpose: steps.Transpose, step: Step) -> Step:
    """Reorder a step's size or spacing, which a user gives in the network's order of axes."""

    def reordered(numbers: tuple[T, ...]) -> tuple[T, ...]:
        if len(numbers) != len(transpose.order):
            return numbers
        return tuple(numbers[transpose.order.index(axis)] for axis in range(len(numbers)))

    if isinstance(step, steps.Resize) and step.size:
        return replace(step, size=reordered(step.size))
    if isinstance(step, steps.Resample | steps.Respace):
        return replace(step, spacing=reordered(step.spacing))
    return step
