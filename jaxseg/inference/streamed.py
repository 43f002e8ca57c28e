"""Running passes tile by tile, one tile a device, with transfers overlapping the computing."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxseg.graph.regions import REDUCERS
from jaxseg.inference.network import Network
from jaxseg.inference.stages import Stage, host_bytes, still_needed
from jaxseg.inference.tile import Tile, Total
from jaxseg.sharding import transfer
from jaxseg.sharding.collectives import bytes_per_device
from jaxseg.sharding.halo import one_each

Index = tuple[int, ...]
Region = tuple[slice, ...]
Constants = Callable[[Sequence[jax.Array]], list[jax.Array]]


class Pass:
    """A stage, compiled for a mesh whose devices all lie along `batch`."""

    def __init__(self, network: Network, constants: Constants, stage: Stage, mesh: Mesh) -> None:
        self.network, self.stage, self.mesh = network, stage, mesh
        self.spans = [stage.spans(axis, count) for axis, count in enumerate(stage.counts)]
        steps = stage.graph.steps

        def on_device(shared: Any, mine: Any) -> list[jax.Array]:
            (weights, given), (index, loaded) = shared, mine
            whole = dict(enumerate(constants(weights), start=1))
            whole |= dict(zip(stage.given, given, strict=True))
            return Tile(stage, index[0], whole).compute(loaded)

        everywhere = NamedSharding(mesh, PartitionSpec())
        given = [
            jax.ShapeDtypeStruct(steps[v].shape, steps[v].dtype, sharding=everywhere)
            for v in stage.given
        ]
        index = transfer.padded((mesh.size, len(stage.counts)), np.int32, mesh)
        self.blocks = [
            transfer.padded(self._block_shape(v), steps[v].dtype, mesh) for v in stage.loaded
        ]
        with network.tracing(mesh):
            program = jax.jit(one_each(on_device), keep_unused=True)
            self.lowered = program.lower((network.weight_shapes(mesh), given), (index, self.blocks))

    def _block_shape(self, value: int) -> tuple[int, ...]:
        batch, *_, channels = self.stage.graph.steps[value].shape
        return (self.mesh.size * batch, *(spans[value].length for spans in self.spans), channels)

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self.network.compile(self.lowered, self.mesh)

    @cached_property
    def bytes_per_device(self) -> int:
        """The program's own, and the tile that is arriving or leaving while it runs."""
        sides = (self.blocks, jax.tree.leaves(self.lowered.out_info))
        in_flight = max(sum(a.size * a.dtype.itemsize for a in side) for side in sides)
        return bytes_per_device(self.compiled) + in_flight // self.mesh.size

    def tiles(self) -> list[Index]:
        return list(itertools.product(*map(range, self.stage.counts)))

    def region(self, value: int, index: Index) -> Region:
        """The part of a value that a tile owns. It may be empty."""
        edges = (self.stage.edges(value, a, count) for a, count in enumerate(self.stage.counts))
        return tuple(slice(int(e[t]), int(e[t + 1])) for e, t in zip(edges, index, strict=True))

    def run(
        self, held: Mapping[int, Any], tiles: Sequence[Index]
    ) -> Iterator[tuple[int, Region, Any]]:
        """Give `(target, region, result)` for each tile. `held[value][:, *region]` is read."""
        whole = [np.asarray(held[value][:, *self._all_of(value)]) for value in self.stage.given]
        shared = self.network.weights(self.mesh), transfer.everywhere(whole, self.mesh)
        size = self.mesh.size
        running: tuple[Any, Any] = ((), [])
        for group in (tiles[first : first + size] for first in range(0, len(tiles), size)):
            arguments = self._place(held, group)
            jax.block_until_ready(running[1])
            finished, running = running, (group, self.compiled(shared, arguments))
            del arguments
            yield from self._collect(*finished)
            del finished
        yield from self._collect(*running)

    def _all_of(self, value: int) -> Region:
        return tuple(slice(0, extent) for extent in self.stage.graph.steps[value].shape[1:-1])

    def _place(self, held: Mapping[int, Any], group: Sequence[Index]) -> Any:
        blocks = []
        for value, block in zip(self.stage.loaded, self.blocks, strict=True):
            stacked = transfer.aligned_zeros(block.shape, block.dtype)
            for part, index in zip(np.split(stacked, self.mesh.size), group, strict=False):
                inside, within = [], []
                for spans, t, axis in zip(self.spans, index, self._all_of(value), strict=True):
                    start = int(spans[value].start[t])
                    low, high = max(start, 0), min(start + spans[value].length, axis.stop)
                    inside.append(slice(low, high))
                    within.append(slice(low - start, high - start))
                if not is_empty(inside):
                    part[:, *within] = held[value][:, *inside]
            blocks.append(transfer.place(stacked, self.mesh))
        indices = np.resize(np.array(group, np.int32), (self.mesh.size, len(group[0])))
        return transfer.place(indices, self.mesh), blocks

    def _collect(self, group: Sequence[Index], results: Any) -> Iterator[tuple[int, Region, Any]]:
        for target, result in zip(self.stage.targets, results, strict=False):
            for (rows, *_), data in transfer.shards(result):
                if (device := (rows.start or 0) // len(data)) < len(group):
                    yield target, self.region(self.stage.subject(target), group[device]), data


def is_empty(region: Sequence[slice]) -> bool:
    return any(part.stop <= part.start for part in region)


class _Batch:
    """A source or a sink with no batch axis, seen as a batch of one."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __getitem__(self, place: Region) -> np.ndarray:
        return np.asarray(self.array[place[1:]])[None]

    def __setitem__(self, place: Region, block: np.ndarray) -> None:
        self.array[place[1:]] = block[0]


class Streamed:
    """All the passes of a plan."""

    def __init__(self, passes: Sequence[Pass]) -> None:
        self.passes, self.stages = passes, [each.stage for each in passes]
        self.graph = self.stages[0].graph
        self.output = self.graph.steps[self.graph.outputs]
        self.host_bytes = host_bytes(self.stages)
        largest = max(passes, key=lambda each: each.bytes_per_device)
        self.lowered, self.compiled = largest.lowered, largest.compiled
        self.bytes_per_device = largest.bytes_per_device

    def __call__(self, x: np.ndarray) -> np.ndarray:
        result = np.empty(self.output.shape, self.output.dtype)
        self._run(x, result, self.passes[-1].tiles(), lambda: None)
        return result

    def stream(self, source: Any, sink: Any, progress: Callable[[int, int], None] | None) -> None:
        """See `Predictor.stream`."""
        last = self.passes[-1]
        regions = {index: last.region(self.graph.outputs, index) for index in last.tiles()}
        left = [i for i, region in regions.items() if not is_empty(region) and not sink.has(region)]
        total = sum(len(each.tiles()) for each in self.passes)
        done = itertools.count(len(regions) - len(left) + 1)
        if left:
            self._run(
                _Batch(source), _Batch(sink), left, lambda: progress and progress(next(done), total)
            )

    def _run(
        self, x: Any, result: Any, last_tiles: Sequence[Index], tick: Callable[[], Any]
    ) -> None:
        steps = self.graph.steps
        held = {0: x, self.graph.outputs: result}
        for number, each in enumerate(self.passes):
            stage = each.stage
            totals = {
                v: Total(steps[v], steps[stage.subject(v)])
                for v in stage.targets
                if steps[v].op in REDUCERS
            }
            fresh = set(stage.targets) - totals.keys() - held.keys()
            held |= {value: np.empty(steps[value].shape, steps[value].dtype) for value in fresh}
            tiles = last_tiles if each is self.passes[-1] else each.tiles()
            for target, region, data in each.run(held, tiles):
                if is_empty(region):
                    pass
                elif target in totals:
                    totals[target].add(region, data)
                else:
                    held[target][:, *region] = data[:, *(slice(r.stop - r.start) for r in region)]
                if target == stage.targets[-1]:
                    tick()
            held |= {value: total.result() for value, total in totals.items()}
            needed = {self.graph.outputs, *still_needed(self.stages[number + 1 :])}
            held = {value: array for value, array in held.items() if value in needed}
