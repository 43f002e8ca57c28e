"""The steps that change values, and leave pixels where they are.

These classes only hold and check settings. `intensity.py` carries them out. As in `steps.py`, their
names and fields are a stored format.

Spatial axes are counted from the last here: -1 is x, -2 is y and -3 is z. When a 2-D model meets a
volume, -3 is the axis along which it goes.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from jaxseg.recipe.step import Step, format_numbers

Axis = Literal[-3, -2, -1]
DataType = Literal[
    "bool",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int16",
    "int32",
    "int64",
    "float32",
    "float64",
]
_APART = {-3: "slice by slice in a volume", -2: "row by row", -1: "column by column"}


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
class OnChannels(Step):
    """A step on the values of `channels` (default: all)."""

    channels: tuple[int, ...] | None = None

    def check(self) -> None:
        self.require(min(self.channels or (0,)) >= 0, "channels are counted from 0")
        self.require(self.channels != (), "channels must not be empty")

    def _described(self, action: str) -> str:
        return f"channel {format_numbers(self.channels)}: {action}" if self.channels else action


@dataclass(frozen=True, kw_only=True)
class Intensity(OnChannels):
    """A step that may need statistics, of its channels together or `per_channel`.

    Attributes:
        apart: The spatial axes along which each position has statistics of its own. An axis that
            the image lacks is ignored.
        reference: The channels that are measured in place of the step's own. They are the input
            image's, from before any step changed their values, padded them or transposed them.
    """

    per_channel: bool = True
    apart: tuple[Axis, ...] = ()
    reference: tuple[int, ...] | None = None

    OPTIONAL: ClassVar[tuple[str, ...]] = ("apart", "reference", "eps", "interpolate")

    def check(self) -> None:
        super().check()
        self.require(len(set(self.apart)) == len(self.apart), "name each axis once")
        self.require(min(self.reference or (0,)) >= 0, "channels are counted from 0")
        self.require(self.reference != (), "reference must not be empty")

    def _described(self, action: str) -> str:
        if self.reference:
            action += f", as measured on the input's channel {format_numbers(self.reference)}"
        if self.apart:
            action += f", {' and '.join(_APART[axis] for axis in self.apart)}"
        return super()._described(action)

    def _measured_over(self) -> str:
        return "each channel's" if self.per_channel else "the image's"


@dataclass(frozen=True)
class Clip(Intensity):
    """Limit values to `low..high`, which may be percentiles of the image. None is no limit.

    A percentile lies between two of the image's values, or without `interpolate` is one of them,
    as by NumPy's method "inverted_cdf".
    """

    low: float | None
    high: float | None
    percentiles: bool = False
    interpolate: bool = True

    def check(self) -> None:
        super().check()
        ends = [end for end in (self.low, self.high) if end is not None]
        self.require(ends and ends == sorted(ends), "low must not exceed high")
        self.require(not self.percentiles or 0 <= ends[0] <= ends[-1] <= 100, "use 0% to 100%")

    def describe(self) -> str:
        ends = "..".join("" if end is None else f"{end:g}" for end in (self.low, self.high))
        unit = f"{self._measured_over()} percentiles " if self.percentiles else ""
        return self._described(f"clip to {unit}{ends}")


@dataclass(frozen=True)
class Rescale(Intensity):
    """Map `low..high`, which may be percentiles of the image, to the range `to`, unclipped.

    `eps` is added to the distance from `low` to `high`.
    """

    low: float
    high: float
    to: tuple[float, float] = (0.0, 1.0)
    percentiles: bool = False
    eps: float = 0.0

    def check(self) -> None:
        super().check()
        self.require(self.eps >= 0, "eps must not be negative")
        self.require(self.low != self.high, "the two ends of the range must differ")
        self.require(not self.percentiles or 0 <= self.low < self.high <= 100, "use 0% to 100%")

    def describe(self) -> str:
        unit = f"{self._measured_over()} percentiles " if self.percentiles else ""
        source = f"{unit}{self.low:g}..{self.high:g}"
        return self._described(f"map {source} to {format_numbers(self.to, '..')}")


@dataclass(frozen=True)
class Normalize(Intensity):
    """Subtract `mean` and divide by `std`. Where one is None, it is measured on the image.

    Only the pixels that `over` names are measured and changed. "filled" means those that are not
    zero in some channel, and the holes that they enclose, as the last "nonzero" `Crop` found them.
    `eps` is added to a std that is measured.
    """

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    over: Literal["all", "nonzero", "filled"] = "all"
    eps: float = 0.0

    def check(self) -> None:
        super().check()
        self.require(self.eps >= 0, "eps must not be negative")
        self.require(self.over == "all" or not self.reference, "a reference is measured all over")
        self.require(() not in (self.mean, self.std), "mean and std must not be empty")
        self.require(min(self.std or (1,)) > 1e-30, "std must be above 0")

    def describe(self) -> str:
        mean = format_numbers(self.mean) if self.mean else f"{self._measured_over()} mean"
        std = format_numbers(self.std) if self.std else f"{self._measured_over()} std"
        over = {"all": "", "nonzero": ", where not zero", "filled": ", within the foreground"}
        return self._described(f"subtract {mean} and divide by {std}{over[self.over]}")


@dataclass(frozen=True)
class Match(Intensity):
    """Give the values the mean and std of their `reference`. `eps` is added to both stds."""

    eps: float = 0.0

    def check(self) -> None:
        super().check()
        self.require(self.reference, "name the channels of its reference")
        self.require(self.eps >= 0, "eps must not be negative")

    def describe(self) -> str:
        return self._described(f"match {self._measured_over()} mean and std")


@dataclass(frozen=True, kw_only=True)
class Listed(OnChannels):
    """A step with a number for each channel, or else for each position along `axis`."""

    axis: Axis | None = None

    def _described(self, action: str) -> str:
        along = "" if self.axis is None else f", along {'zyx'[self.axis]}"
        return super()._described(action) + along


@dataclass(frozen=True)
class Linear(Listed):
    """Multiply by `gain`, and add `offset`."""

    gain: tuple[float, ...]
    offset: tuple[float, ...]

    def check(self) -> None:
        super().check()
        self.require(len(self.gain) == len(self.offset) > 0, "give an offset for each gain")

    def describe(self) -> str:
        gain = format_numbers(self.gain)
        return self._described(f"multiply by {gain} and add {format_numbers(self.offset)}")


@dataclass(frozen=True)
class Binarize(Listed):
    """Give 1 where a value exceeds `threshold`, and 0 elsewhere."""

    threshold: tuple[float, ...]

    def check(self) -> None:
        super().check()
        self.require(self.threshold, "threshold must not be empty")

    def describe(self) -> str:
        return self._described(f"mark what is above {format_numbers(self.threshold)}")


@dataclass(frozen=True)
class Activate(OnChannels):
    """Apply a sigmoid to each channel, or a softmax across them."""

    function: Literal["sigmoid", "softmax"]

    def describe(self) -> str:
        return self._described(f"apply a {self.function}")


@dataclass(frozen=True)
class Cast(OnChannels):
    """Cast as NumPy does, which rounds towards zero. "bool" gives bytes that are 0 or 1.

    A value beyond an integer type's range wraps around. A `checked` cast to integers refuses any
    value that it would change.
    """

    dtype: DataType
    checked: bool = False

    def describe(self) -> str:
        return self._described(f"cast to {self.dtype}")


def is_input_type(step: Step) -> bool:
    """Whether a step only brings the image to the type that the model is declared to take."""
    return isinstance(step, Cast) and step.checked


def measures_values(step: Step) -> bool:
    """Whether a step needs a statistic, such as a mean or a percentile."""
    if isinstance(step, Normalize):
        return not (step.mean and step.std)
    if isinstance(step, Clip | Rescale):
        return step.percentiles
    return isinstance(step, Match) or step == UnitRange("bytes")


def measures_own_values(step: Step) -> bool:
    """Whether a step needs a statistic of the values that it changes."""
    has_reference = isinstance(step, Intensity) and step.reference is not None
    return isinstance(step, Match) or (measures_values(step) and not has_reference)


def changes_values(step: Step) -> bool:
    """Whether a step is one of this file's. The others change the grid."""
    return isinstance(step, Channels | UnitRange | OnChannels)
