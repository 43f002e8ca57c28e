"""Making the graph of a padded program, which several sizes will share.

An *outline* is a network's graph at one size, and its *form* is that graph without the sizes (see
`padded`). Given outlines at the sizes seen so far, the *samples*, this makes one at a larger size.

Most networks are simply traced again at the padded size. But `SpatialParallel` has only the
recording of a call, and some code takes another path at a round size, such as skipping its padding.
Then the sizes are carried through the graph: a convolution's follows from its input's, and a row
table's is extrapolated.

A poor guess costs only time. A true size is served only if all its maps fit in the padded ones.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxseg.engine.padded import Outline, common_size, outline_of
from jaxseg.graph.graph import Value
from jaxseg.graph.locality import Size
from jaxseg.ops.row_tables import RowTable, apply_row_table


def padded_outline(samples: Sequence[Outline], size: Size) -> Outline | None:
    """An outline of the samples' form for an image of `size`, if there is one."""
    first = samples[0]
    problem = first.traced.problem
    outline = outline_of(problem.resized(size)) if problem.takes_any_size else None
    if outline is None or outline.form != first.form:
        outline = _Enlarging(samples, size).outline()
    return outline if outline.form == first.form else None


class _Enlarging:
    """Gives each value of the first sample its padded shape, in the graph's order."""

    def __init__(self, samples: Sequence[Outline], size: Size) -> None:
        self._samples = samples
        self._size = size
        self._values: list[Value] = []
        # The padded extent of the first map that had these true extents along this array axis.
        self._padded_extents: dict[tuple[int, tuple[int, ...]], int] = {}

    def outline(self) -> Outline:
        first = self._samples[0]
        traced = first.traced
        # Only the shapes are used. The graph's inputs are its first values, in the same order.
        maps = traced.problem.resized(self._size).maps
        for number, value in enumerate(first.values):
            if number in traced.graph.inputs:
                value = replace(value, shape=maps[number].shape)
            elif number in first.paddable_ops:
                value = self._op(number, value)
            self._values.append(value)
            if number not in first.paddable_values:
                continue
            for axis in range(1, len(value.shape) - 1):
                true_extents = self._true_extents(number, axis)
                self._padded_extents.setdefault((axis, true_extents), value.shape[axis])
        return Outline(replace(traced, graph=replace(traced.graph, values=tuple(self._values))))

    def _true_extents(self, number: int, axis: int) -> tuple[int, ...]:
        return tuple(sample.values[number].shape[axis] for sample in self._samples)

    def _op(self, number: int, value: Value) -> Value:
        """An op's value, with the shape that it has on its padded inputs."""
        assert value.locality is not None
        input_size = common_size([self._values[n].shape[1:-1] for n in value.maps])
        options = value.options
        if value.op is apply_row_table:
            extent = input_size[options["axis"] - 1]  # The option counts the batch axis too.
            table = _extrapolated(options["rows"], self._rows(number, value, extent), extent)
            options = {**options, "rows": table}
        shape = (value.shape[0], *value.locality.size([input_size], options), value.shape[-1])
        return replace(value, shape=shape, options=options)

    def _rows(self, number: int, value: Value, padded_extent: int) -> int:
        """How many rows a row table should give, when its input has `padded_extent` of them."""
        axis = value.options["axis"]
        inputs = self._true_extents(value.maps[0], axis)
        outputs = self._true_extents(number, axis)
        # A global pool gives one row at any size, and what cannot hold padding keeps its size.
        if outputs[0] == 1 or number not in self._samples[0].paddable_values:
            return outputs[0]
        # A map that is as large as an earlier one is likely to be joined to it, as to a skip.
        if (axis, outputs) in self._padded_extents:
            return self._padded_extents[axis, outputs]
        # One row that is spread over a map, as after a global pool, grows with the image.
        if inputs[0] == 1:
            spatial_axis = axis - 1
            scaled = max(outputs) * self._size[spatial_axis]
            return math.ceil(scaled / self._samples[0].size[spatial_axis])
        # A resize multiplies the rows by a factor. A pad or a crop adds a constant.
        pairs = list(zip(inputs, outputs, strict=True))
        if _is_resize(value.options["rows"]):
            return max(math.ceil(padded_extent * after / before) for before, after in pairs)
        return max(padded_extent + after - before for before, after in pairs)


def _is_resize(table: RowTable) -> bool:
    """Whether it scales its input. Pads, crops and flips mostly step by one row.

    Doubling by the nearest row steps by one only every other time, and so counts as a resize.
    """
    steps = np.abs(np.diff(table.index[:, 0]))
    return table.weight is not None or 2 * int((steps == 1).sum()) <= len(steps) + 1


def _extrapolated(table: RowTable, rows: int, extent: int) -> RowTable:
    """A table of so many `rows` that reads about where this one would, in an input of `extent`.

    It is never applied, since each true size brings its own table as an argument. It only decides
    which rows each device fetches, and a size that reads others is not served.
    """
    output_rows = np.arange(rows)
    if table.leading is not None:
        # It only crops or pads at the end. An index of -1 stands for a row of padding.
        return replace(table, index=np.where(output_rows < extent, output_rows, -1)[:, None])
    (reading,) = np.nonzero(table.index[:, 0] >= 0)
    sources = table.index[reading].mean(axis=1)
    line = np.polyfit(reading, sources, 1) if len(reading) > 1 else [0]
    index = np.polyval(line, output_rows).round().astype(np.int64).clip(0, extent - 1)[:, None]
    return replace(table, index=index, weight=None if table.weight is None else np.ones((rows, 1)))
