"""A network's ops at one input shape, as a list of values to inspect, rewrite or run in parts.

Each value has a number, which is its place in the list. `relu(conv(x, weight))` has four: the input
`x`, the constant `weight`, the convolution of values 0 and 1, and the activation of value 2.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxseg.graph.locality import BoundOp, Keywords, Local, Locality, Reduction
from jaxseg.graph.placeholder import Placeholder

# The arrays of some values, by their numbers.
Arrays = dict[int, Any]


def history(outputs: Any) -> list[Placeholder]:
    """The placeholders that `outputs` depend on, in the order in which they were made."""
    seen: set[Placeholder] = set()
    pending = jax.tree.leaves(outputs)
    while pending:
        node = pending.pop()
        if isinstance(node, Placeholder) and node not in seen:
            seen.add(node)
            pending.extend(jax.tree.leaves(node.args))
    return sorted(seen, key=lambda node: node.serial)


@dataclass(frozen=True)
class Value:
    """The result of `op(*args, **options)`, where `args` holds other values' numbers.

    Inputs and constants have no op.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    op: Callable[..., Any] | None = None
    args: Any = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> list[int]:
        return list(jax.tree.leaves(self.args))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)

    @property
    def locality(self) -> Locality | None:
        """How its op works on tiles and on padded maps. None if the op needs its inputs whole."""
        return getattr(self.op, "locality", None)

    @property
    def is_reduction(self) -> bool:
        return isinstance(self.locality, Reduction)

    @property
    def slides(self) -> bool:
        """Whether its op slides a stencil over its input, as a convolution or a pool does."""
        return isinstance(self.locality, Local) and self.locality.slides

    @property
    def maps(self) -> list[int]:
        """The inputs that an op with a locality reads by rows: those in its first argument."""
        return list(jax.tree.leaves(self.args[:1]))

    @property
    def others(self) -> list[int]:
        """The inputs that such an op reads whole, such as weights."""
        return list(jax.tree.leaves(self.args[1:]))

    def run(self, arrays: Mapping[int, jax.Array]) -> jax.Array:
        """Call the op on the arrays of the values that it names."""
        assert self.op is not None
        return self.op(*jax.tree.map(arrays.__getitem__, self.args), **self.options)

    def bound(self, arrays: Mapping[int, jax.Array]) -> BoundOp:
        """The op as a function of its maps and options. `arrays` has its other inputs."""
        op = self.op
        assert op is not None
        structure = jax.tree.structure(self.args[0])
        others = jax.tree.map(arrays.__getitem__, self.args[1:])

        def call(maps: Sequence[jax.Array], options: Keywords) -> jax.Array:
            return op(jax.tree.unflatten(structure, maps), *others, **options)

        return call


@dataclass(frozen=True)
class Graph:
    """The inputs come first in `values`, then the constants, and then the ops in order.

    Attributes:
        outputs: A tree of the numbers of the values that the network gives.
        inputs: The numbers of the maps that it takes. The first is the image.
        constants: The numbers of the arrays that depend on no input, such as weights.
    """

    values: tuple[Value, ...]
    outputs: Any
    inputs: range
    constants: range

    @property
    def results(self) -> list[int]:
        """The numbers in `outputs`."""
        return jax.tree.leaves(self.outputs)

    @staticmethod
    def of(inputs: Sequence[Placeholder], outputs: Any) -> tuple["Graph", list[Any]]:
        """The graph that leads from some placeholders to others, and its constants' arrays."""
        nodes = [node for node in history(outputs) if node.op]
        leaves = jax.tree.leaves([outputs, [node.args for node in nodes]])
        constants = list({id(a): a for a in leaves if not isinstance(a, Placeholder)}.values())
        sources = [*inputs, *constants]
        numbers = {id(value): number for number, value in enumerate([*sources, *nodes])}

        def numbered(tree: Any) -> Any:
            return jax.tree.map(lambda value: numbers[id(value)], tree)

        values = [Value(tuple(source.shape), source.dtype) for source in sources]
        values += [Value(n.shape, n.dtype, n.op, numbered(n.args), n.options) for n in nodes]
        graph = Graph(
            tuple(values),
            numbered(outputs),
            inputs=range(len(inputs)),
            constants=range(len(inputs), len(sources)),
        )
        return graph, constants

    def run(
        self,
        inputs: Sequence[Any],
        constants: Iterable[Any],
        apply: Callable[[int, Arrays], jax.Array] | None = None,
    ) -> Any:
        """Compute the outputs. `evaluate` describes `apply`."""
        arrays = dict(enumerate([*inputs, *constants]))
        arrays = self.evaluate(arrays, range(len(arrays), len(self.values)), apply)
        return jax.tree.map(arrays.__getitem__, self.outputs)

    def evaluate(
        self,
        arrays: Mapping[int, Any],
        numbers: Iterable[int],
        apply: Callable[[int, Arrays], jax.Array] | None = None,
    ) -> Arrays:
        """Compute some of the values. Every walk that runs a graph is this one.

        Args:
            arrays: The values that are known already.
            numbers: The values to compute, in order.
            apply: Computes one value from its number and the arrays so far. Default: its own op.

        Returns:
            The known arrays, together with the new ones.
        """
        arrays = dict(arrays)
        for number in numbers:
            arrays[number] = apply(number, arrays) if apply else self.values[number].run(arrays)
        return arrays
