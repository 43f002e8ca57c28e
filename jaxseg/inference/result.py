"""Running the network on a prepared image, and taking its output back to the image's grid."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from jaxseg._utils.lazy_array import Box, Lazy, Pixels, in_memory, mapped
from jaxseg.inference.runner import NetworkRunner
from jaxseg.inference.sliding_window import Progress, WindowGrid, blend, covering
from jaxseg.recipe import Recipe, postprocess
from jaxseg.recipe.canvas import Canvas, Move
from jaxseg.recipe.resample.regrid import Regrid
from jaxseg.recipe.units import Units
from jaxseg.recipe.zoom import zoomed_moves


@dataclass(frozen=True)
class Result:
    """What the devices gave, on the network's grid. The rest is host work, done when asked for.

    If `output` is in memory, so is everything that is made from it. If it is on disk, everything
    is lazy, and is computed box by box as it is written.

    Attributes:
        moves: The changes of grid that led from the image to the network.
        is_decided: `output` holds classes, and not logits.
        units: The image's range and type, for an output that is an image too.
    """

    recipe: Recipe
    moves: list[Move]
    output: Pixels
    is_decided: bool
    units: Units | None = None

    @staticmethod
    def of(
        recipe: Recipe, canvas: Canvas, grid: WindowGrid, output: Pixels, is_decided: bool
    ) -> "Result":
        moves = zoomed_moves(canvas.moves, grid.zoom)
        return Result(recipe, moves, output, is_decided, canvas.units)

    @cached_property
    def classes(self) -> Pixels:
        if self.is_decided:
            return self._restored(partial(postprocess.restore_and_clean, self.recipe))
        return self._restored(partial(postprocess.decide, self.recipe))

    def mask(self) -> Pixels:
        """The mask in its label values, or the network's image if the recipe decides nothing."""
        if self.recipe.decision == "none":
            assert self.units is not None
            return self._restored(partial(postprocess.output_image, self.units))
        return mapped(partial(postprocess.label_values, self.recipe), self.classes)

    def logits(self) -> Pixels:
        return self._restored(postprocess.logits)

    def probabilities(self) -> Pixels:
        return self._restored(partial(postprocess.probabilities, self.recipe))

    def _restored(self, restore: Callable[[np.ndarray, list[Move]], np.ndarray]) -> Pixels:
        """`restore(output, moves)`, for all of the image or for each box as it is asked for."""
        if isinstance(self.output, np.ndarray) or not all(m.works_by_box for m in self.moves):
            return restore(in_memory(self.output), self.moves)

        def read(box: Box) -> np.ndarray:
            moves = []
            for move in self.moves:
                box, part = move.part(box)
                moves.append(part)
            return restore(self.output[box], moves)

        shape = self.output.shape[:-1]
        for move in reversed(self.moves):
            assert isinstance(move.back, Regrid)
            shape = move.back.new_shape(shape)
        return Lazy.of(shape, read)


def grid_for(runner: NetworkRunner, recipe: Recipe, canvas: Canvas) -> WindowGrid:
    """The recipe's windows. An image, unlike a mask, keeps the size that the network gives it."""
    grid = WindowGrid.of(recipe, canvas.shape, canvas.slice_axis)
    if recipe.decision != "none":
        return grid
    size = grid.network_size
    zoom = np.divide(runner.output_size((1, *size, canvas.pixels.shape[-1])), size).tolist()
    if min(zoom) < 1:
        return grid
    if grid.slice_axis is not None:
        zoom.insert(grid.slice_axis, 1)
    zoomed_moves(canvas.moves, zoom)  # This raises now what would be raised after the work.
    return replace(grid, zoom=tuple(zoom))


def decision_for(recipe: Recipe, canvas: Canvas, keep_logits: bool) -> postprocess.Rule | None:
    """How the devices are to choose classes. None if the logits must be kept."""
    if keep_logits or recipe.decision == "none" or postprocess.interpolates(recipe, canvas.moves):
        return None
    return postprocess.Rule.of(recipe)


def infer(
    runner: NetworkRunner,
    recipe: Recipe,
    canvas: Canvas,
    keep_logits: bool = False,
    progress: Progress | None = None,
    decide: Callable[[], np.ndarray] | None = None,
) -> Result:
    """Run the network. The devices decide, unless logits are wanted or resampled.

    `decide` is what `runner.decide_later` gave for this image, if it is one of several.
    """
    grid = grid_for(runner, recipe, canvas)
    batch = in_memory(canvas.pixels)[None]
    rule = decision_for(recipe, canvas, keep_logits)
    if not grid.is_whole_image:
        output = blend(runner, batch[0], grid, progress=progress, rule=rule)
    elif grid.enlarges or runner.output_size(batch.shape, rule) == canvas.shape:
        output = (decide() if decide else runner.decide(batch, rule))[0]
    elif canvas.moves and (move_for := canvas.moves[-1].for_output):
        # The output is coarser than the input, and the recipe's last resize takes it straight back.
        output = postprocess.require_finite(runner.decide(batch, None)[0])
        moves = [*canvas.moves[:-1], move_for(output.shape[:-1])]
        return Result(recipe, moves, output, is_decided=False, units=canvas.units)
    else:
        # The output has another size, so the input is mirrored outward or the output resized.
        output = covering(runner, batch.shape)(batch)[0]
        rule = None
    return Result.of(
        recipe, canvas, grid, postprocess.require_finite(output), is_decided=rule is not None
    )
