"""What stands for a jaxpr's variables while it is read.

A value is a `Map`, a plain array, or one of the *deferred* kinds below. A deferred value collects
several equations, and becomes one op when another op needs it as a `tensor`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.aten.context import current
from jaxseg.aten.positionwise import at_each_position
from jaxseg.aten.tensor import Factor, Map, Tensor, reshape
from jaxseg.jaxpr import known
from jaxseg.jaxpr.formula import Formula, Operand, Step
from jaxseg.jaxpr.layout import has_channels_in_space, take, with_channels_spread
from jaxseg.ops.pointwise import activate
from jaxseg.ops.random import bits_like

Shape = tuple[int, ...]
# A longer chain of arithmetic is cut into several ops.
_DEEPEST = 64


@dataclass(frozen=True, eq=False)
class Deferred:
    """`where` names the source line, in case that computing it has to gather."""

    shape: Shape
    dtype: Any
    where: str = field(default_factory=lambda: current.get().where, kw_only=True)

    @property
    def has_map(self) -> bool:
        return True

    @property
    def is_computed(self) -> bool:
        return "tensor" in vars(self)

    @cached_property
    def tensor(self) -> Tensor:
        with replace(current.get(), where=self.where).as_current():
            return self._compute()

    def _compute(self) -> Tensor:
        raise NotImplementedError


Value = Tensor | Deferred


def tensor(value: Value) -> Tensor:
    """The value as a `Map` or a plain array."""
    return value.tensor if isinstance(value, Deferred) else value


def has_map(value: Value) -> bool:
    """Whether a value is made from a feature map."""
    return value.has_map if isinstance(value, Deferred) else isinstance(value, Map)


@dataclass(frozen=True, eq=False)
class Broadcast(Deferred):
    """A scalar, or a value with as many axes as `shape`, that is repeated to fill it."""

    source: Value

    @property
    def has_map(self) -> bool:
        return has_map(self.source)

    def _compute(self) -> Tensor:
        x = tensor(self.source)
        if isinstance(x, np.ndarray) and math.prod(self.shape) <= known.LARGEST:
            return np.broadcast_to(x, self.shape)
        if not isinstance(x, Map):
            return jnp.broadcast_to(x, self.shape)
        return self.filled(reshape(x, x.shape or (1,) * len(self.shape)))

    def filled(self, x: Tensor) -> Tensor:
        """Repeat the one row of each axis of `x` that is too short."""
        for axis, extent in enumerate(self.shape):
            if x.shape[axis] != extent:
                x = take(x, axis, np.zeros(extent, int))
        return x


def broadcast(value: Value, shape: Sequence[int]) -> Value:
    source = compact(value)
    return source if source.shape == tuple(shape) else Broadcast(tuple(shape), source.dtype, source)


def compact(value: Value) -> Value:
    """The value before it was broadcast."""
    return value.source if isinstance(value, Broadcast) else value


@dataclass(frozen=True, eq=False)
class Reshape(Deferred):
    """A reshape that a further one may undo, such as one that merges channels into space."""

    source: Value

    @cached_property
    def regrouped(self) -> Tensor:
        """The result, with any such channels still among the array's channels."""
        return reshape(tensor(self.source), self.shape)

    def _compute(self) -> Tensor:
        x = self.regrouped
        is_shuffle = isinstance(x, Map) and has_channels_in_space(x.groups)
        return with_channels_spread(x) if isinstance(x, Map) and is_shuffle else x


@dataclass(frozen=True, eq=False)
class Selection(Deferred):
    """Some rows of a feature map. Slices, flips and joins of one map make one row table an axis.

    Attributes:
        rows: For some axes, the source of each row, or -1 for `fill`.
        fill: None if no row is -1.
    """

    source: Tensor
    rows: Mapping[int, np.ndarray]
    fill: float | None

    @staticmethod
    def of(value: Value) -> "Selection":
        if isinstance(value, Selection):
            return value
        if isinstance(value, Broadcast) and isinstance(value.source, Selection):
            selection = value.source
            for axis, (have, want) in enumerate(zip(selection.shape, value.shape, strict=False)):
                selection = selection if have == want else selection.at(axis, np.zeros(want, int))
            if selection.shape == value.shape:
                return selection
        return Selection(tuple(value.shape), value.dtype, tensor(value), {}, None)

    def rows_along(self, axis: int) -> np.ndarray:
        return self.rows.get(axis, np.arange(self.shape[axis]))

    def at(self, axis: int, rows: np.ndarray, fill: float | None = None) -> "Selection":
        """These rows of its own along an axis, with `fill` for -1."""
        if fill is not None and self.fill not in (None, fill):
            return Selection.of(self.tensor).at(axis, rows, fill)
        # An index of -1 reads the entry that is appended.
        composed = np.append(self.rows_along(axis), -1)[rows]
        return self.with_rows(axis, composed, self.fill if fill is None else fill)

    def with_rows(self, axis: int, rows: np.ndarray, fill: float | None) -> "Selection":
        """With other rows of the source along an axis."""
        shape = (*self.shape[:axis], len(rows), *self.shape[axis + 1 :])
        return Selection(shape, self.dtype, self.source, {**self.rows, axis: rows}, fill)

    def _compute(self) -> Tensor:
        x = self.source
        for axis in sorted(self.rows):
            x = take(x, axis, self.rows[axis], self.fill or 0)
        return x


@dataclass(frozen=True, eq=False)
class Draw(Deferred):
    """Random bits from a Threefry key, or from one such key for each example."""

    key: jax.Array

    @property
    def has_map(self) -> bool:
        return False

    def _compute(self) -> Tensor:
        def draw(key: jax.Array) -> jax.Array:
            return jax.random.bits(key, self.shape[self.key.ndim :], self.dtype)

        return jax.vmap(draw)(self.key) if self.key.ndim else draw(self.key)

    def beside(self, x: Map) -> Tensor:
        """The bits as a map like `x`, of which a tile can then draw its own part."""
        factors, _ = x.factors()
        order = [x.lead if factor.axis is None else factor.axis for factor in factors]
        has_batch_first = x.groups[0] in ((), (Factor(0, len(x.data)),)) and 0 not in order[1:]
        has_right_keys = self.key.shape in ((), (len(x.data),))
        if len(set(order)) < len(order) or not (has_batch_first and has_right_keys):
            return self.tensor
        # Axes of extent 1 have no factor, and may go anywhere.
        axes = tuple(dict.fromkeys([0, *order, *range(x.data.ndim)]))[1:]
        keys = jax.random.key_data(self.key)
        bits = bits_like(x.data, keys, dtype=self.dtype, axes=axes, has_key_each=keys.ndim > 1)
        return Map(bits, x.groups)


@dataclass(frozen=True, eq=False)
class Expression(Deferred):
    """An elementwise function of values that broadcast against each other."""

    function: Callable[..., jax.Array]
    operands: Sequence[Value]
    depth: int
    reads_map: bool

    @staticmethod
    def of(
        function: Callable[..., jax.Array], operands: Sequence[Value], dtype: Any
    ) -> "Expression":
        depth = max((x.depth for x in operands if isinstance(x, Expression)), default=0)
        if depth >= _DEEPEST:
            operands = list(map(tensor, operands))
            depth = 0
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        return Expression(shape, dtype, function, operands, depth + 1, any(map(has_map, operands)))

    @property
    def has_map(self) -> bool:
        return self.reads_map

    def formula(self, arguments: Sequence[Value]) -> Formula:
        """Itself, as a function of values among which are all its `leaves`."""
        positions = {id(argument): position for position, argument in enumerate(arguments)}
        steps: list[Step] = []

        def operand(value: Value) -> Operand:
            if id(value) in positions:
                return positions[id(value)]
            if not isinstance(value, Expression):
                return known.scalar(value)
            steps.append((value.function, tuple(map(operand, value.operands))))
            positions[id(value)] = len(arguments) + len(steps) - 1
            return positions[id(value)]

        return Formula(steps, operand(self))

    def leaves(self) -> list[Value]:
        """The values that it is computed from, but for known scalars."""
        leaves = []
        seen = set()
        pending: list[Value] = [self]
        while pending:
            value = pending.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Expression) and not value.is_computed:
                pending.extend(reversed(value.operands))
            elif known.scalar(value) is None:
                leaves.append(value)
        return leaves

    def _compute(self) -> Tensor:
        leaves = self.leaves()
        formula = self.formula(leaves)
        computed = [tensor(leaf) for leaf in leaves if not isinstance(leaf, Draw)]
        maps = [x for x in computed if isinstance(x, Map)]

        def operand(leaf: Value) -> Tensor:
            alike = [x for x in maps if x.shape == leaf.shape]
            return leaf.beside(alike[0]) if isinstance(leaf, Draw) and alike else tensor(leaf)

        operands = list(map(operand, leaves))
        if not maps:
            return jnp.broadcast_to(formula(*operands), self.shape)
        if len(operands) == 1 and maps[0].dtype == self.dtype:
            y: Tensor = Map(activate(maps[0].data, fn=formula), maps[0].groups)
        else:
            y = at_each_position(formula, operands)
        return reshape(y, self.shape)
