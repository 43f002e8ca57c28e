"""The steps from a raw image to a network's input. Those that move pixels are undone afterwards.

These classes only hold and check settings. `preprocess.py` carries them out.

Class names, field names and their meanings are a stored format: add to them, and never change one.
A list with one number for each axis or channel may hold a single number for all. When a 2-D model
meets a volume, a list of two is for the axes within a slice.
"""

import reprlib
from dataclasses import dataclass
from typing import Any, Literal

from jaxseg._utils.lengths import unit_named
from jaxseg.errors import JaxsegError
from jaxseg.recipe.validation import Record

_UNIT_RULE = "unit must be a length, such as nm, um or mm"

# Pillow's and torchvision's filters smooth as they shrink, and differ in how they round bytes.
# OpenCV's round once, at the end. fastai's, which resizes a batch, first averages a picture that is
# over twice too large. The rest are `torch.nn.functional.interpolate`'s.
Filter = Literal[
    "pillow-bicubic",
    "pillow-bilinear",
    "pillow-nearest",
    "torchvision-bicubic",
    "torchvision-bilinear",
    "opencv-nearest",
    "opencv-linear",
    "opencv-cubic",
    "opencv-area",
    "fastai-bilinear",
    "nearest",
    "nearest-exact",
    "linear",
    "cubic",
    "area",
]
Border = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
AXIS_CODES = ("LR", "PA", "IS")


def format_numbers(values: tuple[float, ...], between: str = ", ") -> str:
    """Numbers as a person would write them."""
    return between.join(f"{value:g}" for value in values)


@dataclass(frozen=True)
class Step(Record):
    """One thing that is done to an image."""

    def describe(self) -> str:
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        return {"step": self.title(), **super().to_json()}

    @classmethod
    def from_json(cls, data: Any) -> Any:
        if cls is not Step:
            return super().from_json(data)
        for step in STEPS:
            if step.title() == data.get("step"):
                return step.from_json({k: v for k, v in data.items() if k != "step"})
        raise JaxsegError(
            f"The recipe has an unknown step {reprlib.repr(data.get('step'))}. "
            "If a newer jaxseg wrote it, upgrade jaxseg."
        )


@dataclass(frozen=True)
class Channels(Step):
    """Pick, repeat or reorder channels. `(2, 1, 0)` turns RGB into BGR."""

    order: tuple[int, ...]

    def check(self) -> None:
        self.require(self.order and min(self.order) >= 0, "channels are counted from 0")

    def describe(self) -> str:
        return f"take channels {format_numbers(self.order)}"


@dataclass(frozen=True)
class UnitRange(Step):
    """Bring pixel values to 0..1.

    "type" divides unsigned integers by their type's largest value, and leaves other types and
    medical volumes alone. "bytes" divides by 255 if any value exceeds 1.
    """

    rule: Literal["type", "bytes"] = "type"

    def describe(self) -> str:
        if self.rule == "bytes":
            return "divide by 255 if any value exceeds 1"
        return "scale unsigned pictures to 0..1 by their type's range"


@dataclass(frozen=True, kw_only=True)
class Intensity(Step):
    """A step on the values of `channels` (default: all), measured together or `per_channel`."""

    channels: tuple[int, ...] | None = None
    per_channel: bool = True

    def check(self) -> None:
        self.require(min(self.channels or (0,)) >= 0, "channels are counted from 0")
        self.require(self.channels != (), "channels must not be empty")

    def _channel_prefix(self) -> str:
        return f"channel {format_numbers(self.channels)}: " if self.channels else ""

    def _measured_over(self) -> str:
        return "each channel's" if self.per_channel else "the image's"


@dataclass(frozen=True)
class Clip(Intensity):
    """Limit values to `low..high`, which may be percentiles of the image. None is no limit."""

    low: float | None
    high: float | None
    percentiles: bool = False

    def check(self) -> None:
        super().check()
        ends = [end for end in (self.low, self.high) if end is not None]
        self.require(ends and ends == sorted(ends), "low must not exceed high")
        self.require(not self.percentiles or 0 <= ends[0] <= ends[-1] <= 100, "use 0% to 100%")

    def describe(self) -> str:
        ends = "..".join("" if end is None else f"{end:g}" for end in (self.low, self.high))
        unit = f"{self._measured_over()} percentiles " if self.percentiles else ""
        return f"{self._channel_prefix()}clip to {unit}{ends}"


@dataclass(frozen=True)
class Rescale(Intensity):
    """Map `low..high`, which may be percentiles of the image, to the range `to`, unclipped."""

    low: float
    high: float
    to: tuple[float, float] = (0.0, 1.0)
    percentiles: bool = False

    def check(self) -> None:
        super().check()
        self.require(self.low != self.high, "the two ends of the range must differ")
        self.require(not self.percentiles or 0 <= self.low < self.high <= 100, "use 0% to 100%")

    def describe(self) -> str:
        unit = f"{self._measured_over()} percentiles " if self.percentiles else ""
        source = f"{unit}{self.low:g}..{self.high:g}"
        return f"{self._channel_prefix()}map {source} to {format_numbers(self.to, '..')}"


@dataclass(frozen=True)
class Normalize(Intensity):
    """Subtract `mean` and divide by `std`. Where one is None, it is measured on the image.

    Only the pixels that `over` names are measured and changed. "filled" means those that are not
    zero in some channel, and the holes that they enclose, as the last "nonzero" `Crop` found them.
    """

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    over: Literal["all", "nonzero", "filled"] = "all"

    def check(self) -> None:
        super().check()
        self.require(() not in (self.mean, self.std), "mean and std must not be empty")
        self.require(min(self.std or (1,)) > 1e-30, "std must be above 0")

    def describe(self) -> str:
        mean = format_numbers(self.mean) if self.mean else f"{self._measured_over()} mean"
        std = format_numbers(self.std) if self.std else f"{self._measured_over()} std"
        over = {"all": "", "nonzero": ", where not zero", "filled": ", within the foreground"}
        return f"{self._channel_prefix()}subtract {mean} and divide by {std}{over[self.over]}"


@dataclass(frozen=True)
class Transpose(Step):
    """Reorder the spatial axes."""

    order: tuple[int, ...]

    def check(self) -> None:
        self.require(sorted(self.order) in ([0, 1], [0, 1, 2]), "name each axis once")

    def describe(self) -> str:
        return f"reorder axes to {format_numbers(self.order)}"


@dataclass(frozen=True)
class Orient(Step):
    """Swap and flip axes so that they point as `codes` says, such as "RAS"."""

    codes: str

    def check(self) -> None:
        used = [sum(code in pair for code in self.codes) for pair in AXIS_CODES]
        self.require(
            len(self.codes) == 3 and used == [1, 1, 1],
            "give one of L or R, one of P or A and one of I or S, such as RAS",
        )

    def describe(self) -> str:
        return f"orient to {self.codes}"


@dataclass(frozen=True)
class Crop(Step):
    """Crop to the box around the foreground, grown by `margin` and then to a `multiple`.

    The foreground is where any of `channels` is not zero, or is above `threshold`. A box that
    leaves the image is filled with zeros, except that `inside` keeps the margin within it.
    """

    foreground: Literal["nonzero", "above"] = "nonzero"
    threshold: float = 0.0
    channels: tuple[int, ...] | None = None
    margin: tuple[int, ...] = (0,)
    multiple: tuple[int, ...] = (1,)
    inside: bool = False

    def check(self) -> None:
        self.require(min(self.margin, default=-1) >= 0, "margin must not be negative")
        self.require(min(self.multiple, default=0) > 0, "multiple must be at least 1")
        self.require(min(self.channels or (0,)) >= 0, "channels are counted from 0")

    def describe(self) -> str:
        what = "not zero" if self.foreground == "nonzero" else f"above {self.threshold:g}"
        margin = f", with a margin of {format_numbers(self.margin)}" if any(self.margin) else ""
        return f"crop to what is {what}{margin}"


@dataclass(frozen=True)
class Pad(Step):
    """Pad to at least `size`, and then to a `multiple`."""

    size: tuple[int, ...] = (0,)
    multiple: tuple[int, ...] = (1,)
    centred: bool = True
    border: Border = "constant"
    value: float = 0.0

    def check(self) -> None:
        self.require(min(self.size, default=-1) >= 0, "size must not be negative")
        self.require(min(self.multiple, default=0) > 0, "multiple must be at least 1")

    def describe(self) -> str:
        if any(self.size):
            return f"pad to at least {format_numbers(self.size, 'x')}"
        return f"pad to a multiple of {format_numbers(self.multiple, 'x')}"


@dataclass(frozen=True)
class Centre(Step):
    """Take a box from the middle, and further boxes beside it until the image is covered.

    The image is padded to that grid of boxes, and a `Resize` that follows does each on its own. So
    with windows that lie side by side, the middle box gets what a centre crop would give.

    Attributes:
        fit: With "exact", the box has `size`. Otherwise it has that aspect, and is the largest
            that lies "inside" the image, or the smallest that lies "around" it.
        border: What fills the middle box where it leaves the image. A constant is 0.
    """

    size: tuple[int, ...]
    fit: Literal["exact", "inside", "around"] = "exact"
    border: Border = "constant"

    def check(self) -> None:
        self.require(min(self.size, default=0) > 0, "size must be at least 1")

    def describe(self) -> str:
        if self.fit == "around":
            return f"pad to the aspect of {format_numbers(self.size, 'x')} ({self.border})"
        aspect = "the aspect of " if self.fit == "inside" else ""
        return (
            f"cut into crops of {aspect}{format_numbers(self.size, 'x')}, one of them in the middle"
        )


@dataclass(frozen=True)
class Resize(Step):
    """Resize to `size` (0 keeps an axis), or to a `longest` or `shortest` side, or by `scale`.

    Scaled sizes are rounded down. `back` is the filter that brings the network's output back.

    Attributes:
        keep_aspect: Every axis is scaled alike, by the least change that gives one its `size`.
        multiple: What the sizes that come of `size` are rounded to.
        at_once: A coarser output goes back in one step, and not by way of the network's input size.
        fit: Every axis is scaled alike, until the image just fits "inside" `size` or "around" it.
            A size of 0 then sets no limit.
        round_down: The sizes that come of `longest` or `fit` are rounded down, not to the nearest.
    """

    scale: float = 1.0
    size: tuple[int, ...] | None = None
    longest: int | None = None
    filter: Filter = "pillow-bicubic"
    back: Filter = "linear"
    align_corners: bool = False
    shortest: int | None = None
    keep_aspect: bool = False
    multiple: int = 1
    at_once: bool = False
    fit: Literal["inside", "around"] | None = None
    round_down: bool = False

    OPTIONAL = ("shortest", "keep_aspect", "multiple", "at_once", "fit", "round_down")

    def check(self) -> None:
        self.require(self.scale > 0, "scale must be above 0")
        self.require(self.size is None or min(self.size, default=-1) >= 0, "size is negative")
        sides = [side for side in (self.longest, self.shortest) if side is not None]
        self.require(min([*sides, self.multiple]) > 0, "sides and multiple must be at least 1")
        targets = [self.scale != 1, self.size is not None, *sides]
        self.require(
            sum(map(bool, targets)) < 2, "give only one of scale, size, longest and shortest"
        )

    def describe(self) -> str:
        if self.shortest:
            target = f"the shortest side to {self.shortest}"
        elif self.longest:
            target = f"the longest side to {self.longest}"
        elif self.fit:
            target = f"to fit {self.fit} {format_numbers(self.size or (), 'x')}"
        elif self.size:
            target = f"to {format_numbers(self.size, 'x')}" if any(self.size) else "to its own size"
        else:
            target = f"by {self.scale:g}"
        if self.keep_aspect:
            target += " on one side, keeping the aspect"
        return f"resize {target} ({self.filter}; back with {self.back})"


@dataclass(frozen=True)
class Resample(Step):
    """Resample to `spacing` over the same extent, with splines of `order`, as nnU-Net does.

    If the spacing on one axis is `anisotropy` times another's, that axis is resampled apart from
    the rest, with `coarse_order`. None never does so. `unit` is as in `Respace`.
    """

    spacing: tuple[float, ...]
    order: Literal[0, 1, 2, 3, 4, 5] = 3
    coarse_order: Literal[0, 1, 2, 3, 4, 5] = 0
    anisotropy: float | None = 3.0
    back_order: Literal[0, 1, 2, 3, 4, 5] = 1
    back_coarse_order: Literal[0, 1, 2, 3, 4, 5] = 0
    back_anisotropy: float | None = 3.0
    unit: str | None = None

    OPTIONAL = ("unit",)

    def check(self) -> None:
        self.require(min(self.spacing, default=0) > 0, "spacing must be above 0")
        self.require(self.unit is None or unit_named(self.unit), _UNIT_RULE)

    def describe(self) -> str:
        return (
            f"resample to spacing {described_spacing(self)} "
            f"(order {self.order}; back with order {self.back_order})"
        )


@dataclass(frozen=True)
class Respace(Step):
    """Resample to `spacing` (0 keeps an axis) from the first voxel's centre, as MONAI does.

    An axis whose spacing is between `at_least` and `at_most` is left alone. `diagonal` turns the
    grid to lie along the world's axes. `align_corners` changes only how positions are rounded.
    `unit` is that of all three spacings, such as "um". Without one, they are in millimetres or
    whatever else a medical header uses, in ångströms for MRC, and in microns for a microscope.
    """

    spacing: tuple[float, ...]
    filter: Literal["nearest", "linear"] = "linear"
    back: Literal["nearest", "linear"] = "linear"
    border: Literal["constant", "edge"] = "edge"
    diagonal: bool = False
    at_least: tuple[float, ...] | None = None
    at_most: tuple[float, ...] | None = None
    align_corners: bool = False
    unit: str | None = None

    OPTIONAL = ("unit",)

    def check(self) -> None:
        self.require(min(self.spacing, default=-1) >= 0, "spacing must not be negative")
        self.require(self.unit is None or unit_named(self.unit), _UNIT_RULE)

    def describe(self) -> str:
        return (
            f"resample to spacing {described_spacing(self)} ({self.filter}; back with {self.back})"
        )


def described_spacing(step: Resample | Respace) -> str:
    return f"{format_numbers(step.spacing, ' x ')} {step.unit or ''}".strip()


STEPS: tuple[type[Step], ...] = (
    Channels,
    UnitRange,
    Clip,
    Rescale,
    Normalize,
    Transpose,
    Orient,
    Crop,
    Pad,
    Centre,
    Resize,
    Resample,
    Respace,
)
