"""The flags that override a recipe, shared by `convert`, `predict`, `train` and `evaluate`.

`_FLAGS` lists them. The decorator `recipe_flags` adds them all to a command, which receives them as
one `Overrides`. Each parser takes a flag's text and its name, and raises ValueError if it is bad.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, get_args

import typer

from jaxseg._utils import lengths
from jaxseg.cli.options import parse_shape
from jaxseg.errors import JaxsegError
from jaxseg.recipe import Clip, Rescale
from jaxseg.recipe.overrides import Overrides
from jaxseg.recipe.steps import Filter

Axes = Annotated[
    str | None,
    typer.Option(help="What each axis of an ambiguous file is, such as ZYX, CYX or YXC."),
]

_IMAGENET_STATISTICS = {"--mean": (0.485, 0.456, 0.406), "--std": (0.229, 0.224, 0.225)}


def _numbers(text: str, kind: type = float) -> tuple[Any, ...]:
    values = tuple(kind(part) for part in text.strip("[]() ").replace(",", " ").split())
    if not values or not all(map(math.isfinite, values)):
        raise ValueError
    return values


def _number(text: str, flag: str) -> float:
    (value,) = _numbers(text)
    return value


def _statistic(text: str, flag: str) -> tuple[float, ...]:
    named = {"image": (), "imagenet": _IMAGENET_STATISTICS[flag]}
    return named[text.lower()] if text.lower() in named else _numbers(text)


def _range(step: type[Clip] | type[Rescale]) -> Callable[[str, str], Clip | Rescale]:
    """Make the parser of a range, such as `-100,300` or `1%,99%`, that builds this step."""

    def parse(text: str, flag: str) -> Clip | Rescale:
        low, high = _numbers(text.replace("%", ""))
        if text.count("%") == 1:
            raise ValueError
        return step(low, high, percentiles="%" in text)

    return parse


def _channel_order(text: str, flag: str) -> tuple[int, ...]:
    return tuple(map("rgba".index, text.lower())) if text.isalpha() else _numbers(text, int)


def _flips(text: str, flag: str) -> tuple[int, ...]:
    return () if text.lower() == "none" else _numbers(text, int)


def _labels(text: str, flag: str) -> tuple[Any, ...]:
    if "#" not in text:
        return _numbers(text, int)
    return tuple(tuple(bytes.fromhex(part.strip().lstrip("#"))) for part in text.split(","))


def _choice(*options: str) -> Callable[[str, str], str]:
    return lambda text, flag: options[options.index(text.lower())]


# For each field of `Overrides`: its flag, its parser, examples, and its help.
_FLAGS: dict[str, tuple[str, Callable[[str, str], Any], str, str]] = {
    "scale": ("--scale", _number, "0.5", "Resize by this factor for the network."),
    "resize": ("--resize", parse_shape, "512x512", "Resize to this size for the network."),
    "resize_filter": (
        "--resize-filter",
        _choice(*get_args(Filter)),
        "|".join(get_args(Filter)),
        "How to resize. Pillow's and torchvision's filters smooth as they shrink.",
    ),
    "spacing": (
        "--spacing",
        lambda text, _: lengths.parse(text),
        "1.5,1.5,2|0.5um",
        "Resample to this voxel spacing.",
    ),
    "orientation": (
        "--orientation",
        lambda text, _: text.upper(),
        "RAS",
        "Turn volumes to this orientation.",
    ),
    "volume_axes": (
        "--volume-axes",
        _choice("xyz", "zyx"),
        "xyz|zyx",
        "Read volumes as nibabel does (the default), or as SimpleITK does.",
    ),
    "channel_order": (
        "--channel-order",
        _channel_order,
        "bgr|2,1,0",
        "The image's channels that the network takes.",
    ),
    "clip": ("--clip", _range(Clip), "-100,300|1%,99%", "Clip values to a range or percentiles."),
    "input_range": (
        "--input-range",
        _range(Rescale),
        "0,4095|0%,100%",
        "The pixel values that become 0 and 1. With 0,1 they stay as they are.",
    ),
    "mean": (
        "--mean",
        _statistic,
        "0.5,0.5,0.5|imagenet|image",
        "Subtract this, after the input range. `image` measures each image.",
    ),
    "std": ("--std", _statistic, "0.2,0.2,0.2|imagenet|image", "Then divide by this."),
    "window": ("--window", parse_shape, "96x96x96", "Use sliding windows of this size."),
    "overlap": ("--overlap", _number, "0.5", "The fraction that windows share."),
    "flips": ("--flips", _flips, "0,1|none", "Average over mirror images along these axes."),
    "average": (
        "--average",
        _choice("logits", "probabilities"),
        "logits|probabilities",
        "What is averaged over flips and windows.",
    ),
    "activated": (
        "--outputs",
        lambda text, _: bool(("logits", "probabilities").index(text.lower())),
        "logits|probabilities",
        "What the network gives: probabilities if it ends in a sigmoid or softmax.",
    ),
    "decision": (
        "--decision",
        _choice("argmax", "regions", "multilabel", "none"),
        "argmax|regions|multilabel|none",
        "One class a pixel, outputs painted in order, a mask for each output, or an image.",
    ),
    "threshold": ("--threshold", _number, "0.5", "The probability that foreground must exceed."),
    "labels": (
        "--label-values",
        _labels,
        "0,255|'#000000,#ff0000'",
        "What the mask holds for each class, background first.",
    ),
}


def parse_overrides(texts: dict[str, str | None]) -> Overrides:
    """Read the text of each flag that was given."""
    values: dict[str, Any] = {}
    for name, text in texts.items():
        flag, parse, example, _ = _FLAGS[name]
        try:
            values[name] = None if text is None else parse(text.strip(), flag)
        except (ValueError, OverflowError):
            examples = " or ".join(f"{flag} {value}" for value in example.split("|"))
            raise JaxsegError(f"Cannot read {flag} {text!r}. Write it as in {examples}.") from None
    if values.get("spacing"):
        values["spacing"], values["spacing_unit"] = values["spacing"]
    return Overrides(**values)


def recipe_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command every recipe flag, in place of its keyword parameter `overrides`."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        overrides = parse_overrides({name: arguments.pop(f"recipe_{name}") for name in _FLAGS})
        command(**arguments, overrides=overrides)

    # Typer reads a command's flags from its signature, so the wrapper is given one with them all.
    command_parameters = inspect.signature(command).parameters
    parameters = [
        parameter for name, parameter in command_parameters.items() if name != "overrides"
    ]
    for name, (flag, _, example, text) in _FLAGS.items():
        option = typer.Option(flag, metavar=example, help=f"Recipe: {text[0].lower()}{text[1:]}")
        parameters.append(
            inspect.Parameter(
                f"recipe_{name}",
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[str | None, option],
            )
        )
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
