"""Running passes tile by tile, one tile a device, with transfers overlapping the computing."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from jaxseg._utils.lazy_array import Box, Pixels, whole_box
from jaxseg.engine.runtime import Executable, Runtime
from jaxseg.engine.tiled.passes import Pass, host_bytes, still_needed
from jaxseg.engine.tiled.tile import TileComputation, Total
from jaxseg.engine.weights import Weights
from jaxseg.graph.graph import Graph
from jaxseg.ops.numerics import keeping_64_bits
from jaxseg.sharding import transfer
from jaxseg.sharding.halo import on_each_device

# A tile's number along each axis.
Index = tuple[int, ...]
# Is told how many tiles are done, and how many there are.
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Traced:
    """A network at one shape. `constants` makes the graph's constants from the weights."""

    graph: Graph
    weights: Weights
    constants: Callable[[Sequence[jax.Array]], list[jax.Array]]


class Sink(Protocol):
    """Takes a result box by box, on the grid of its `chunks`, and may have some of it already."""

    chunks: tuple[int, ...]

    def has(self, box: Box) -> bool: ...

    def __setitem__(self, box: Box, block: np.ndarray) -> None: ...


class CompiledPass:
    """A pass, as a program for a mesh whose devices all lie along `batch`."""

    def __init__(self, plan: Pass, traced: Traced, runtime: Runtime, mesh: Mesh) -> None:
        self.plan = plan
        self._traced = traced
        self._runtime = runtime
        self._mesh = mesh
        self._spans = [plan.spans(axis, count) for axis, count in enumerate(plan.counts)]
        self._inputs = [plan.graph.values[number] for number in (*plan.given, *plan.loaded)]
        self.loaded_shapes = [self._stacked_tiles(number) for number in plan.loaded]
        self.executable, self.in_flight = self.lowered(
            lambda index, whole, loaded: TileComputation(plan, index, whole).run(loaded),
            self.loaded_shapes,
        )

    def lowered(self, on_tile: Callable[..., Any], shapes: Any) -> tuple[Executable, int]:
        """The program `on_tile(index, whole, own)`, and the bytes that are in flight beside it.

        `whole` has the constants and the given values. `own` is a device's part of `shapes`.
        """
        plan = self.plan
        traced = self._traced
        mesh = self._mesh

        def on_device(shared: Any, placed: Any) -> Any:
            weights, given = shared
            index, own = placed
            whole = dict(enumerate(traced.constants(weights), start=1))
            return on_tile(index[0], whole | dict(zip(plan.given, given, strict=True)), own)

        values = plan.graph.values
        given = [transfer.whole(values[n].shape, values[n].dtype, mesh) for n in plan.given]
        index = transfer.padded((mesh.size, len(plan.counts)), np.int32, mesh)
        arguments = (traced.weights.shapes(mesh), given), (index, shapes)
        with jax.set_mesh(mesh):
            function = jax.jit(on_each_device(on_device), keep_unused=True)
        with keeping_64_bits(self._inputs):
            executable = self._runtime.lower(function, arguments, mesh)
        # The next tile arrives, or the last one leaves, while the program runs.
        ways = map(jax.tree.leaves, (shapes, executable.lowered.out_info))
        return executable, max(sum(a.size * a.dtype.itemsize for a in w) for w in ways) // mesh.size

    def _stacked_tiles(self, number: int) -> jax.ShapeDtypeStruct:
        value = self.plan.graph.values[number]
        mesh = self._mesh
        size = [spans[number].length for spans in self._spans]
        shape = (mesh.size * value.shape[0], *size, value.shape[-1])
        return transfer.padded(shape, value.dtype, mesh)

    def result_shapes(self) -> list[jax.ShapeDtypeStruct]:
        """For each target, all the devices' results together."""
        found = self.executable.lowered.out_info
        return [transfer.padded(result.shape, result.dtype, self._mesh) for result in found]

    @property
    def bytes_per_device(self) -> int:
        return self.executable.bytes_per_device + self.in_flight

    def fits(self, room: int) -> bool:
        return self.executable.fits(room - self.in_flight, is_likely=True)

    def tiles(self) -> list[Index]:
        return list(itertools.product(*map(range, self.plan.counts)))

    def box(self, number: int, index: Index) -> Box:
        """The part of a value that a tile owns. It may be empty."""
        edges = (self.plan.edges(number, axis, n) for axis, n in enumerate(self.plan.counts))
        return tuple(slice(int(e[t]), int(e[t + 1])) for e, t in zip(edges, index, strict=True))

    def overlap(self, number: int, index: Index) -> tuple[Box, Box]:
        """What a tile holds of a value inside the image, as a box of each. It may be empty."""
        of_source = []
        of_tile = []
        extents = self.plan.graph.values[number].shape[1:-1]
        for spans, t, extent in zip(self._spans, index, extents, strict=True):
            start = int(spans[number].start[t])
            low = max(start, 0)
            high = min(start + spans[number].length, extent)
            of_source.append(slice(low, high))
            of_tile.append(slice(low - start, high - start))
        return tuple(of_source), tuple(of_tile)

    def fill(
        self,
        held: dict[int, Any],
        totals: Mapping[int, Total],
        tiles: Sequence[Index],
        weights: Weights | None = None,
        on_tile: Callable[[], None] = lambda: None,
    ) -> None:
        """Compute the targets into the arrays that are `held` on the host, or through `totals`."""
        plan = self.plan
        shared = self.shared(weights or self._traced.weights, held)
        place = partial(self.loaded, held)
        for group, results in self.in_turn(self.executable, shared, tiles, place):
            for target, result in zip(plan.targets, results, strict=True):
                for index, data in by_tile(result, group):
                    if is_empty(box := self.box(plan.subject(target), index)):
                        continue
                    if target in totals:
                        totals[target].add(box, data)
                    else:
                        held[target][:, *box] = data[:, *(slice(c.stop - c.start) for c in box)]
            del results, result, data
            for _ in group:
                on_tile()
        held |= {target: totals[target].result() for target in plan.targets if target in totals}

    def shared(self, weights: Weights, held: Mapping[int, Pixels]) -> Any:
        """What every tile reads, on the devices."""
        values = self.plan.graph.values
        given = [np.asarray(held[n][whole_box(values[n].shape[:-1])]) for n in self.plan.given]
        placed = weights.on(self._mesh)
        with keeping_64_bits(self._inputs):
            return placed, transfer.replicated(given, self._mesh)

    def in_turn(
        self,
        executable: Executable,
        shared: Any,
        tiles: Sequence[Index],
        place: Callable[[Sequence[Index]], Any],
    ) -> Iterator[tuple[Sequence[Index], Any]]:
        """Give each group of tiles, one a device, with its results, while the next one runs.

        The caller must let go of the results before it asks for more.
        """
        size = self._mesh.size
        running = list[tuple[Sequence[Index], Any]]()
        for group in (tiles[first : first + size] for first in range(0, len(tiles), size)):
            indices = np.resize(np.array(group, np.int32), (size, len(group[0])))
            with keeping_64_bits(self._inputs):
                arguments = transfer.place(indices, self._mesh), place(group)
                jax.block_until_ready(running)
                running.append((group, executable.compiled(shared, arguments)))
            del arguments
            if len(running) > 1:
                yield running.pop(0)
        yield from running

    def loaded(self, held: Mapping[int, Pixels], group: Sequence[Index]) -> list[jax.Array]:
        """Put on each device its tile of the loaded values."""

        def fill(number: int, tile: np.ndarray, index: Index) -> None:
            of_source, of_tile = self.overlap(number, index)
            if not is_empty(of_source):
                tile[:, *of_tile] = held[number][:, *of_source]

        pairs = zip(self.plan.loaded, self.loaded_shapes, strict=True)
        return [self.stacked(blank, group, partial(fill, number)) for number, blank in pairs]

    def stacked(
        self,
        blank: jax.ShapeDtypeStruct,
        group: Sequence[Index],
        fill: Callable[[np.ndarray, Index], None],
    ) -> jax.Array:
        """An array of which each device has a tile: zeros, after `fill` has written into them."""
        stacked = transfer.aligned_zeros(blank.shape, blank.dtype)
        for tile, index in zip(np.split(stacked, self._mesh.size), group, strict=False):
            fill(tile, index)
        return transfer.place(stacked, self._mesh)


def by_tile(result: jax.Array, group: Sequence[Index]) -> Iterator[tuple[Index, np.ndarray]]:
    """Each device's part of a result on the host, if the device had a tile."""
    for (rows, *_), data in transfer.shards(result):
        if (device := (rows.start or 0) // len(data)) < len(group):
            yield group[device], data


def is_empty(box: Sequence[slice]) -> bool:
    return any(cut.stop <= cut.start for cut in box)


class _BatchOfOne:
    """A source or a sink with no batch axis, seen with one."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __getitem__(self, box: Box) -> np.ndarray:
        return np.asarray(self.array[box[1:]])[None]

    def __setitem__(self, box: Box, block: np.ndarray) -> None:
        self.array[box[1:]] = block[0]


class TiledProgram:
    """All the passes of a plan. `executable` is that of the pass which needs most memory."""

    def __init__(self, passes: Sequence[CompiledPass]) -> None:
        self._passes = passes
        self.plans = [each.plan for each in passes]
        self._graph = self.plans[0].graph
        self.output = self._graph.values[self._graph.outputs]
        self.host_bytes = host_bytes(self.plans)
        largest = max(passes, key=lambda each: each.bytes_per_device)
        self.executable = largest.executable
        self.bytes_per_device = largest.bytes_per_device

    def __call__(self, x: np.ndarray) -> np.ndarray:
        result = np.empty(self.output.shape, self.output.dtype)
        self._run(x, result, self._passes[-1].tiles(), on_tile=lambda: None)
        return result

    def stream(self, source: Pixels, sink: Sink, progress: Progress | None) -> None:
        """Fill in what `sink` lacks. Neither it nor `source` has a batch axis."""
        last = self._passes[-1]
        boxes = {index: last.box(self._graph.outputs, index) for index in last.tiles()}
        left = [index for index, box in boxes.items() if not is_empty(box) and not sink.has(box)]
        total = sum(len(each.tiles()) for each in self._passes)
        done = itertools.count(len(boxes) - len(left) + 1)

        def report() -> None:
            if progress:
                progress(next(done), total)

        if left:
            self._run(_BatchOfOne(source), _BatchOfOne(sink), left, on_tile=report)

    def _run(
        self,
        x: np.ndarray | _BatchOfOne,
        result: np.ndarray | _BatchOfOne,
        last_tiles: Sequence[Index],
        on_tile: Callable[[], None],
    ) -> None:
        held = {0: x, self._graph.outputs: result}
        for i, each in enumerate(self._passes, start=1):
            tiles = last_tiles if i == len(self._passes) else each.tiles()
            self._run_pass(each, held, tiles, on_tile)
            needed = {self._graph.outputs, *still_needed(self.plans[i:])}
            held = {number: array for number, array in held.items() if number in needed}

    def _run_pass(
        self,
        each: CompiledPass,
        held: dict[int, Any],
        tiles: Sequence[Index],
        on_tile: Callable[[], None],
    ) -> None:
        """Add a pass's targets to the values that are `held` on the host."""
        values = self._graph.values
        totals = {}
        for target in each.plan.targets:
            if values[target].is_reduction:
                totals[target] = Total(values[target], values[each.plan.subject(target)])
            elif target not in held:
                held[target] = np.empty(values[target].shape, values[target].dtype)
        each.fill(held, totals, tiles, on_tile=on_tile)
