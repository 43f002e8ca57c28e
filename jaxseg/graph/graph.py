"""A model's ops at one input shape, as a list of values to inspect, rewrite or run in parts."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxseg.graph.locality import Call, Keywords, Local, Locality, Reduction
from jaxseg.graph.placeholder import Placeholder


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
    """One value. It is `op(*args, **options)`, where `args` holds other values' numbers.

    The input and constants have no op.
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
        """How its op works on tiles."""
        return getattr(self.op, "locality", None)

    @property
    def is_reduction(self) -> bool:
        return isinstance(self.locality, Reduction)

    @property
    def slides(self) -> bool:
        return isinstance(self.locality, Local) and self.locality.slides

    @property
    def maps(self) -> list[int]:
        """The inputs that an op with a locality reads by rows."""
        return list(jax.tree.leaves(self.args[:1]))

    @property
    def others(self) -> list[int]:
        """The inputs that it reads whole."""
        return list(jax.tree.leaves(self.args[1:]))

    def run(self, arrays: Mapping[int, jax.Array]) -> jax.Array:
        """Call the op on the arrays of the values that it names."""
        assert self.op is not None
        return self.op(*jax.tree.map(arrays.__getitem__, self.args), **self.options)

    def bound(self, arrays: Mapping[int, jax.Array]) -> Call:
        """The op as a function of its maps and options. `arrays` has its other inputs."""
        op = self.op
        structure = jax.tree.structure(self.args[0])
        assert op is not None
        others = jax.tree.map(arrays.__getitem__, self.args[1:])

        def call(maps: Sequence[jax.Array], options: Keywords) -> jax.Array:
            return op(jax.tree.unflatten(structure, maps), *others, **options)

        return call


@dataclass(frozen=True)
class Graph:
    """Value 0 is the input, then come the constants, then the ops in order.

    `inputs` may name more values without an op, such as labels, that are read as the input is.
    """

    values: tuple[Value, ...]
    outputs: Any
    inputs: tuple[int, ...] = (0,)

    @property
    def results(self) -> list[int]:
        """The values in `outputs`."""
        return jax.tree.leaves(self.outputs)

    @staticmethod
    def of(x: Placeholder, outputs: Any) -> tuple["Graph", list[Any]]:
        """The graph that leads from `x` to `outputs`, and the constants that it takes."""
        nodes = [node for node in history(outputs) if node is not x]
        leaves = jax.tree.leaves([outputs, [node.args for node in nodes]])
        constants = list({id(a): a for a in leaves if not isinstance(a, Placeholder)}.values())
        numbers = {id(value): i for i, value in enumerate([x, *constants, *nodes])}

        def numbered(tree: Any) -> Any:
            return jax.tree.map(lambda value: numbers[id(value)], tree)

        values = [Value(tuple(value.shape), value.dtype) for value in (x, *constants)]
        values += [Value(n.shape, n.dtype, n.op, numbered(n.args), n.options) for n in nodes]
        return Graph(tuple(values), numbered(outputs)), constants

    def run(self, x: Any, constants: Sequence[Any]) -> Any:
        """Compute the outputs."""
        arrays = dict(enumerate([x, *constants]))
        for number in range(len(arrays), len(self.values)):
            arrays[number] = self.values[number].run(arrays)
        return jax.tree.map(arrays.__getitem__, self.outputs)
