"""A listing as a problem for the engine.

The listing's steps become a stored graph, which the same interpreter runs as a converted model's.
"""

import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxseg._utils.digests import digest
from jaxseg._utils.formatting import format_shape
from jaxseg.aten.context import Context
from jaxseg.aten.interpreter import Interpreter
from jaxseg.aten.io_structure import input_name
from jaxseg.aten.lowerings import knows
from jaxseg.aten.schema import COTANGENT, WITH_GRADIENT, Node, Ref, StoredGraph
from jaxseg.converters.parallel.listing import Listing
from jaxseg.converters.parallel.tape import LEAF, Number, line_name, mapped
from jaxseg.engine.problem import Problem, spec_of
from jaxseg.engine.runtime import Runtime
from jaxseg.errors import JaxsegError, working
from jaxseg.ops.emit import optimised
from jaxseg.ops.pointwise import apply, cast

# Outputs of up to this many numbers, such as running statistics, leave the devices together.
_SMALL = 4096
# The names of the tensors that hold the variable numbers.
_NUMBERS = {float: "floats", int: "integers"}


class ListedFunction:
    """The function that every call with one listing runs.

    Args:
        listing: The first such listing.
        variable_numbers: The positions of the listing's numbers that it takes as inputs, because
            they
            have been seen to change. The others are compiled in.
        runtime: Where it runs.
        narrows: Whether float32 ops outside autocast run in the runtime's 16 bits.

    Attributes:
        bundles: For each type, the positions of the small outputs that it gives end to end.
        apart: The positions of the other outputs.
    """

    def __init__(
        self, listing: Listing, variable_numbers: Collection[int], runtime: Runtime, narrows: bool
    ) -> None:
        self.listing = listing
        self.variable_numbers = sorted(variable_numbers)
        self.runtime = runtime
        self._narrows = narrows
        arrays = [*listing.map_shapes, *listing.pack_arrays]
        has_doubles = any(op.dtype == "float64" for op, _ in listing.entries)
        has_doubles |= any(array.dtype == np.float64 for array in arrays)
        self._wide = np.dtype(np.float64 if has_doubles else np.float32)
        self.has_64_bits = has_doubles or any(array.dtype == np.int64 for array in arrays)
        self.has_64_bits |= has_long_numbers(listing.numbers)

        self.bundles: dict[str, list[int]] = {}
        self.apart: list[int] = []
        for position, (_, shape, dtype, has_gradient) in enumerate(listing.outputs):
            if has_gradient or len(shape) > 1 or math.prod(shape) > _SMALL:
                self.apart.append(position)
            else:
                self.bundles.setdefault(str(dtype), []).append(position)

        self.problem = self._problem()

    @contextmanager
    def running(self, has_new_programs: bool) -> Iterator[None]:
        """The context of any work with it. If that may compile, a long wait is explained."""
        batch, *size, _ = self.problem.maps[0].shape
        what = "a training step" if self.problem.has_backward else "a forward pass"
        wait = f"SpatialParallel is compiling {what} for a batch of {batch} at {format_shape(size)}"
        explaining = working(wait, logging.WARNING) if has_new_programs else nullcontext()
        with jax.enable_x64(self.has_64_bits), explaining:
            yield

    def number_arrays(self, numbers: Sequence[float]) -> dict[str, np.ndarray]:
        """The variable numbers, as the tensors that it takes them in."""
        values = [numbers[position] for position in self.variable_numbers]
        dtypes = {float: self._wide, int: np.int64 if self.has_64_bits else np.int32}
        return {
            name: np.array([value for value in values if type(value) is kind], dtypes[kind])
            for kind, name in _NUMBERS.items()
            if kind in map(type, values)
        }

    def _problem(self) -> Problem:
        listing = self.listing
        numbers = self.number_arrays(listing.numbers)
        tensors = {pack_name(i): array for i, array in enumerate(listing.pack_arrays)}
        packed = {pack_name(i): shapes for i, shapes in enumerate(listing.pack_shapes)}
        fixed = [value for i, value in enumerate(listing.numbers) if i not in self.variable_numbers]
        return Problem(
            name=(listing.structure, tuple(self.variable_numbers), self.has_64_bits),
            function=self._run,
            runtime=self.runtime,
            tensors={name: spec_of(array) for name, array in (tensors | numbers).items()},
            maps=listing.map_shapes or [spec_of(stand_in_image(listing.dims))],
            trained=list(map(pack_name, listing.trained_packs)),
            varied_maps=listing.varied_maps,
            packed=packed | {name: [()] * len(array) for name, array in numbers.items()},
            # The listing has the sizes of this call written into its steps.
            takes_any_size=False,
            digest=digest(
                repr((listing.key, fixed, self.variable_numbers, self._narrows, self.has_64_bits))
            ),
        )

    def _run(self, packs: Mapping[str, Sequence[Any]], *maps: Any) -> tuple[list[Any], Any]:
        """The outputs that are apart, and the bundles."""
        listing = self.listing
        graph, wanted = self._graph()
        tensors = {f"{name}.{i}": x for name, pack in packs.items() for i, x in enumerate(pack)}
        is_narrow = self._narrows and maps[0].dtype != np.float64
        context = Context(self.runtime.dtype if is_narrow else self._wide, _no_key)
        interpreter = Interpreter(graph, context, {None, *tensors}, bool(listing.trained))

        def outputs(*maps: Any) -> tuple[list[Any], Any]:
            results = interpreter(maps, tensors, wanted)[0]
            arrays = [
                cast(y.data, _in_jax(dtype, y.data.dtype), y.is_map)
                for y, (_, _, dtype, _) in zip(results, listing.outputs, strict=True)
            ]
            bundles = {
                name: apply(*(arrays[position] for position in positions), fn=_end_to_end)
                for name, positions in self.bundles.items()
            }
            return [arrays[position] for position in self.apart], bundles

        try:
            return optimised(outputs, *maps)
        except JaxsegError as error:
            if error.__cause__ is None:
                raise
            raise JaxsegError(
                f"SpatialParallel cannot split {context.where}, with the arguments that it has "
                f"there ({error.__cause__}). Write that line with other ops."
            ) from error.__cause__

    def _graph(self) -> tuple[StoredGraph, list[Ref]]:
        """The listing as a graph, and a reference to each output."""
        listing = self.listing
        variable_numbers = self._number_references()
        nodes: list[Node] = []
        references: list[Ref] = []
        first_number = 0
        for (op, inputs), line in zip(listing.entries, listing.lines, strict=True):
            if op is LEAF:
                references.append(_leaf_reference(*inputs))
                continue
            if not knows(op.name) and op.name not in (COTANGENT, WITH_GRADIENT):
                raise JaxsegError(
                    f"SpatialParallel cannot follow {op.name}, at {line_name(line)}. Write to a "
                    "clone, or to a slice."
                )
            operands = [references[position] for position in inputs]
            numbers = [variable_numbers.get(first_number + i, n) for i, n in enumerate(op.numbers)]
            first_number += len(numbers)
            args, kwargs = _filled([op.args, dict(op.kwargs)], operands, numbers)
            seed = operands[-1] if op.is_random else None
            references.append(Ref(len(nodes)))
            nodes.append(Node(op.name, args, kwargs, line_name(line), dtype=op.dtype, seed=seed))
        wanted = [references[position] for position, *_ in listing.outputs]
        return StoredGraph(tuple(nodes), wanted[0]), wanted

    def _number_references(self) -> dict[int, Ref]:
        references: dict[int, Ref] = {}
        for kind, name in _NUMBERS.items():
            positions = [i for i in self.variable_numbers if type(self.listing.numbers[i]) is kind]
            references |= {position: Ref(f"{name}.{i}") for i, position in enumerate(positions)}
        return references


def pack_name(position: int) -> str:
    return f"pack {position}"


def stand_in_image(dims: int) -> np.ndarray:
    """An image for a function that reads none, since the engine takes its mesh from one."""
    return np.zeros((1,) * (dims + 2), np.float32)


def has_long_numbers(numbers: Sequence[float]) -> bool:
    """Whether any is an integer that 32 bits cannot hold."""
    return any(type(value) is int and abs(value) >= 2**31 for value in numbers)


def _leaf_reference(position: int, place: int | None = None) -> Ref:
    if place is not None:
        return Ref(f"{pack_name(position)}.{place}")
    return Ref(input_name(position) if position else None)


def _filled(arguments: Any, operands: Sequence[Ref], numbers: Sequence[Any]) -> Any:
    def value_of(argument: Any) -> Any:
        if isinstance(argument, Ref):
            return operands[argument.to]  # type: ignore[index]
        return numbers[argument.position] if isinstance(argument, Number) else argument

    return mapped(value_of, arguments)


def _in_jax(dtype: torch.dtype, computed: Any) -> Any:
    """The type that an output leaves in. Either integer type stands for int64."""
    return computed if dtype == torch.int64 else jnp.dtype(str(dtype).removeprefix("torch."))


def _end_to_end(*arrays: jax.Array) -> jax.Array:
    return jnp.concatenate([array.ravel() for array in arrays])


def _no_key() -> jax.Array:
    raise AssertionError("Each recorded op that draws has a seed of its own.")
