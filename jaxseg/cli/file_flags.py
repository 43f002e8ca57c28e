"""The flags that say how to read and pair files, shared by `predict`, `train` and `evaluate`.

Each is a type that carries its Typer option, for a command to use as a parameter's annotation.
"""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from jaxseg.errors import JaxsegError

if TYPE_CHECKING:
    from jaxseg.io.axes import Reading
    from jaxseg.training.data.grids import Align

Series = Annotated[
    str | None,
    typer.Option(help="Of several images in one file, the one with this number or name, or all."),
]
MaskSeries = Annotated[
    str | None, typer.Option(help="The same for masks, such as an HDF5 file's dataset of labels.")
]
Level = Annotated[
    int | None, typer.Option(min=0, help="Take this level of a pyramid as the image. 0 is finest.")
]
Nodata = Annotated[
    str | None,
    typer.Option(help="The value of pixels without data, such as -9999 or nan, or none."),
]
InputSpacing = Annotated[
    str | None,
    typer.Option(
        help="The size of the image's pixels, such as 0.25um, or z,y,x. Default: its own."
    ),
]
ImageSuffix = Annotated[
    str | None, typer.Option(help="What images' names end in, such as _rgb. Others are left out.")
]
MaskSuffix = Annotated[
    str | None, typer.Option(help="What masks' names end in, such as _truth. Others are left out.")
]
SkipUnlabelled = Annotated[
    bool, typer.Option("--skip-unlabelled", help="Leave out images that have no mask.")
]
AlignByHeader = Annotated[
    bool | None,
    typer.Option(
        "--align-by-header/--align-by-pixel",
        help="Where a mask has its image's shape but another header: resample it, or pair pixels.",
        show_default=False,
    ),
]
AlreadyReduced = Annotated[
    bool,
    typer.Option(
        "--already-reduced",
        help="For a model that reduces labels: these masks hold the classes, and not class + 1.",
    ),
]
DataRange = Annotated[
    float | None,
    typer.Option(min=0, help="The peak of PSNR, such as 4095. Default: that of the targets' type."),
]


def parse_align(by_header: bool | None) -> "Align":
    if by_header is None:
        return None
    return "header" if by_header else "pixel"


def parse_reading(
    series: str | None, level: int | None, nodata: str | None, spacing: str | None
) -> "Reading":
    from jaxseg.io.axes import Reading, parse_spacing

    return Reading(series, level, _nodata(nodata), *parse_spacing(spacing, "--input-spacing"))


def _nodata(text: str | None) -> float | Literal["none"] | None:
    if text is None:
        return None
    if text.lower() == "none":
        return "none"
    try:
        return float(text)
    except ValueError:
        raise JaxsegError(f"Cannot read --nodata {text!r}. Write -9999, nan or none.") from None
