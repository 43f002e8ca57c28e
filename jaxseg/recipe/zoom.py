"""The way back to the image for an output that has more pixels than the input: super-resolution."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxseg._utils.lazy_array import Box
from jaxseg.errors import JaxsegError
from jaxseg.recipe.canvas import Move
from jaxseg.recipe.resample.regrid import Reframe, Turn

# For each axis, how many of the output's pixels there are to one of the input's.
Zoom = Sequence[float] | np.ndarray


def zoomed(numbers: Sequence[int] | np.ndarray, zoom: Zoom) -> tuple[int, ...]:
    """Sizes or positions on the output's grid."""
    exact = np.multiply(numbers, zoom)
    if abs(exact - exact.round()).max() > 1e-6:
        raise JaxsegError(
            f"The network enlarges by {max(zoom):g}, so a window, a crop or a padding would end "
            "within one of its pixels. Run it on the whole image, with --whole."
        )
    return tuple(exact.round().astype(int).tolist())


def zoomed_box(box: Box, zoom: Zoom) -> Box:
    starts = zoomed([cut.start for cut in box], zoom)
    stops = zoomed([c.stop for c in box], zoom)
    return tuple(map(slice, starts, stops))


def zoomed_moves(moves: Sequence[Move], zoom: Zoom) -> list[Move]:
    """The same changes of grid, between grids that are all finer by the last one's `zoom`."""
    if set(zoom) == {1}:
        return list(moves)
    found = []
    for move in reversed(moves):
        back: Turn | Reframe
        if isinstance(move.back, Turn):
            back = replace(move.back, old=zoomed(move.back.old, zoom))
            zoom = [zoom[axis] for axis in back.order]
        elif isinstance(move.back, Reframe):
            old, start, size = (
                zoomed(n, zoom) for n in (move.back.old, move.back.start, move.back.size)
            )
            back = Reframe(old, np.array(start), size)
        else:
            raise JaxsegError(
                "The network enlarges its input, and the recipe resamples it too. Leave out "
                "--scale, --resize and --spacing, or resample the image beforehand."
            )
        found.append(Move(back.inverse(), back))
    return found[::-1]
