"""A PyTorch tensor, held as a channels-last array that stays split over the mesh.

A `Map` never moves its spatial axes. Permutes and reshapes change only the record of which of the
array's axes make up each of PyTorch's. Anything else, such as a weight or a gathered map, is a
plain array in PyTorch's own order.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxseg.aten import promotion
from jaxseg.aten.context import current
from jaxseg.ops.pointwise import apply, gather, pointwise
from jaxseg.ops.shuffle import space_to_depth
from jaxseg.ops.stencil import Stencil

# The longest run of positions that a reshape may move into the channels.
_LONGEST_PATCH = 32


class Factor(NamedTuple):
    """Part of a PyTorch axis: the array's batch or a spatial axis, or (None) some channels."""

    axis: int | None
    size: int


Group = tuple[Factor, ...]
Tensor = Any  # A Map, or a plain array or placeholder.


def tidy(factors: Iterable[Factor]) -> Group:
    """Drop factors of size 1, which could sit anywhere, and join neighbouring channels."""
    group: list[Factor] = []
    for factor in factors:
        if group and factor.axis is None and group[-1].axis is None:
            group[-1] = Factor(None, group[-1].size * factor.size)
        elif factor.size != 1:
            group.append(factor)
    return tuple(group)


def local(size: int) -> Group:
    """A PyTorch axis that lies wholly in the channels."""
    return tidy([Factor(None, size)])


def is_local(group: Group) -> bool:
    return all(factor.axis is None for factor in group)


def channels_in(group: Group) -> int:
    return math.prod(factor.size for factor in group if factor.axis is None)


@dataclass(frozen=True)
class Map:
    """`groups` has the factors of each PyTorch axis. The channels hold theirs in that order."""

    data: Any
    groups: tuple[Group, ...]

    @staticmethod
    def of(data: Any) -> "Map":
        """`(batch, *spatial, channels)` as PyTorch's `(batch, channels, *spatial)`."""
        batch, *spatial = (tidy([Factor(i, n)]) for i, n in enumerate(data.shape[:-1]))
        return Map(data, (batch, local(data.shape[-1]), *spatial))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(factor.size for factor in group) for group in self.groups)

    @property
    def ndim(self) -> int:
        return len(self.groups)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def lead(self) -> int:
        """How many of the array's axes come before the channels."""
        return int(self.data.ndim) - 1

    @property
    def unfolded(self) -> tuple[int, ...]:
        """The channels' shape, with one axis for each of PyTorch's."""
        return tuple(channels_in(group) for group in self.groups)

    def factors(self) -> tuple[list[Factor], list[int]]:
        """All factors in order, and where each is once the channels are split into theirs."""
        factors = [factor for group in self.groups for factor in group]
        channel_axes = iter(range(self.lead, self.lead + len(factors)))
        return factors, [next(channel_axes) if f.axis is None else f.axis for f in factors]


def is_tensor(value: Any) -> bool:
    return hasattr(value, "shape")


def plain(x: Tensor) -> Any:
    """An array in PyTorch's order. For a map this is a gather, which the user is told of."""
    if not isinstance(x, Map):
        return x
    factors, places = x.factors()
    split = (*x.data.shape[:-1], *(f.size for f in factors if f.axis is None))
    order = [*places, *(axis for axis in range(len(split)) if axis not in places)]
    data = x.data
    shape = x.shape
    if math.prod(data.shape[1:-1]) > 1:
        data = gather(data, why=current.get().where)
    return apply(data, fn=lambda a: a.reshape(split).transpose(order).reshape(shape))


def conform(x: Tensor, groups: Sequence[Group], lead: int) -> Map:
    """A tensor as a map with these groups, and `lead` axes before its channels."""
    if isinstance(x, Map) and x.groups == tuple(groups) and x.lead == lead:
        return x
    factors = [factor for group in groups for factor in group]
    extents = {factor.axis: factor.size for factor in factors}
    places = [lead if factor.axis is None else factor.axis for factor in factors]
    order = sorted(range(len(factors)), key=places.__getitem__)
    shape = (*(extents.get(axis, 1) for axis in range(lead)), channels_in(tuple(factors)))
    sizes = [factor.size for factor in factors]
    data = apply(plain(x), fn=lambda a: a.reshape(sizes).transpose(order).reshape(shape))
    return Map(data, tuple(groups))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Regroup the factors. It gathers to cut the batch, or a spatial axis into long runs."""
    known = math.prod(n for n in shape if n != -1)
    shape = [math.prod(x.shape) // known if n == -1 else n for n in shape]
    if math.prod(shape) != math.prod(x.shape):
        raise ValueError(f"cannot reshape {x.shape} to {tuple(shape)}")
    if isinstance(x, Map) and (groups := _regroup(x.groups, shape)) is not None:
        return Map(x.data, groups)
    if isinstance(x, Map) and (patches := _in_patches(x, shape)):
        return reshape(patches, shape)
    return x if tuple(shape) == x.shape else apply(plain(x), fn=lambda a: a.reshape(shape))


def _in_patches(x: Map, shape: Sequence[int]) -> Tensor | None:
    """Where `shape` cuts spatial axes into short runs, `x` with those runs in its channels.

    It has one axis for each factor.
    """
    # Each axis of `shape` is a step of so many elements.
    steps = [math.prod(shape[axis:]) for axis in range(len(shape))]
    factors, _ = x.factors()
    runs = {}
    for number, factor in enumerate(factors):
        step = math.prod(later.size for later in factors[number + 1 :])
        cuts = [cut // step for cut in steps if step < cut < step * factor.size and not cut % step]
        if factor.axis and cuts and max(cuts) <= _LONGEST_PATCH and not factor.size % max(cuts):
            runs[factor.axis] = max(cuts)
    if not runs:
        return None
    window = [runs.get(axis, 1) for axis in range(1, x.lead)]
    data = space_to_depth(x.data, stencil=Stencil.of(len(window), window, window))
    coarse = [Factor(f.axis, f.size // runs[f.axis]) if f.axis in runs else f for f in factors]
    patches = Map(data, (*((f,) for f in coarse), *(local(runs[axis]) for axis in sorted(runs))))
    order = []
    for number, factor in enumerate(factors):
        order.append(number)
        if factor.axis in runs:
            order.append(len(factors) + sorted(runs).index(factor.axis))
    return permute(patches, order)


def _regroup(groups: Sequence[Group], shape: Sequence[int]) -> tuple[Group, ...] | None:
    pending = list(tidy(factor for group in groups for factor in group))
    result = []
    for wanted in shape:
        group = []
        while wanted > 1:
            factor = pending.pop(0)
            if factor.axis is None and factor.size > wanted and factor.size % wanted == 0:
                pending.insert(0, Factor(None, factor.size // wanted))
                factor = Factor(None, wanted)
            if wanted % factor.size:
                return None
            group.append(factor)
            wanted //= factor.size
        result.append(tuple(group))
    return tuple(result)


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    """Reorder PyTorch's axes. Data moves only within the channels, and only if their order does."""
    order = [axis % x.ndim for axis in order]
    if order == list(range(x.ndim)):
        return x
    if not isinstance(x, Map):
        return apply(x, fn=lambda a: a.transpose(order))
    data = x.data
    sizes = x.unfolded
    lead = x.lead
    moved = [axis for axis in order if sizes[axis] > 1]
    if moved != sorted(moved):
        axes = (*range(lead), *(lead + axis for axis in order))
        data = pointwise([data], fn=lambda a: _fold(_unfold(a, sizes).transpose(axes), lead))
    return Map(data, tuple(x.groups[axis] for axis in order))


def move(x: Tensor, source: int, target: int) -> Tensor:
    """Move one of PyTorch's axes."""
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(target % x.ndim, source % x.ndim)
    return permute(x, order)


def _unfold(data: Any, sizes: Sequence[int]) -> Any:
    return data.reshape(*data.shape[:-1], *sizes)


def _fold(data: Any, lead: int) -> Any:
    return data.reshape(*data.shape[:lead], -1)


def align(tensors: Sequence[Tensor], free: int | None = None) -> list[Map] | None:
    """The tensors as maps of one rank whose groups agree, or None if none of them is a map.

    The axis `free` may differ in size. A map that is laid out unlike the largest is gathered.
    """
    rank = max(x.ndim for x in tensors)
    tensors = [reshape(x, (1,) * (rank - x.ndim) + tuple(x.shape)) for x in tensors]
    maps = [x for x in tensors if isinstance(x, Map)]
    if not maps:
        return None
    maps.sort(key=lambda x: -math.prod(x.data.shape[1:-1]))
    lead = maps[0].lead
    pattern = list(maps[0].groups)
    for x in maps[1:]:
        for axis, group in enumerate(x.groups):
            taken = {factor.axis for known in pattern for factor in known} - {None}
            if not pattern[axis] and x.lead == lead and not taken & {f.axis for f in group}:
                pattern[axis] = group

    def groups_for(x: Tensor) -> list[Group]:
        groups = []
        for axis, (size, known) in enumerate(zip(x.shape, pattern, strict=True)):
            if is_local(known) or size == 1:
                groups.append(local(size))
            elif size == math.prod(factor.size for factor in known):
                groups.append(known)
            else:
                raise ValueError(f"sizes differ along axis {axis}: {[t.shape for t in tensors]}")
        return groups

    if free is not None and not is_local(pattern[free]):
        return None
    return [conform(x, groups_for(x), lead) for x in tensors]


def locally(fn: Callable[..., Any], maps: Sequence[Map], groups: Sequence[Group]) -> Map:
    """Call `fn` at each position of aligned maps, with one trailing axis for each of PyTorch's."""
    sizes = [x.unfolded for x in maps]
    lead = maps[0].lead

    def unfolded(*arrays: Any) -> Any:
        return _fold(fn(*map(_unfold, arrays, sizes)), lead)

    return Map(pointwise([x.data for x in maps], fn=unfolded), tuple(groups))


def elementwise(fn: Callable[..., Any], *operands: Any, dtype: Any = None) -> Tensor:
    """`fn` on broadcast tensors and plain numbers, in the types that `promotion` gives.

    `dtype` is the result's type, where it does not follow from the operands'.
    """
    places = [i for i, operand in enumerate(operands) if is_tensor(operand)]
    numbers = [None if i in places else operand for i, operand in enumerate(operands)]
    types = promotion.of([operands[i].dtype for i in places], numbers, dtype)

    def call(*arrays: Any) -> Any:
        args = list(numbers)
        with types.enabled():
            for place, array in zip(places, arrays, strict=True):
                args[place] = types.operand(array)
            return types.result(fn(*args))

    tensors = [operands[i] for i in places]
    maps = align(tensors) if tensors else None
    if maps is None:
        return apply(*tensors, fn=call)
    np.broadcast_shapes(*(x.shape for x in maps))
    groups = [next(filter(None, axis), ()) for axis in zip(*(x.groups for x in maps), strict=True)]
    whole = tuple(channels_in(group) for group in groups)
    if all(x.unfolded == whole or x.data.shape[-1] == 1 for x in maps):
        return Map(pointwise([x.data for x in maps], fn=call), tuple(groups))
    return locally(call, maps, groups)


def along(fn: Callable[..., Any], tensors: Sequence[Tensor], axis: int, size: int) -> Tensor:
    """`fn(*arrays, axis=...)`, which leaves one axis with `size`. It gathers unless local."""
    maps = align(tensors, free=axis)
    if maps is None:
        return apply(*map(plain, tensors), fn=lambda *arrays: fn(*arrays, axis=axis))
    first = maps[0]
    groups = (*first.groups[:axis], local(size), *first.groups[axis + 1 :])
    if not size:
        return jnp.zeros(Map(None, groups).shape, first.dtype)
    if all(x.unfolded[axis] == x.data.shape[-1] for x in maps):
        return Map(pointwise([x.data for x in maps], fn=lambda *a: fn(*a, axis=-1)), groups)
    place = first.lead + axis
    return locally(lambda *arrays: fn(*arrays, axis=place), maps, groups)


def cast(x: Tensor, dtype: Any) -> Tensor:
    """`x` in another type."""
    return x if x.dtype == dtype else elementwise(lambda a: a, x, dtype=dtype)


def for_sums(x: Tensor) -> Tensor:
    """`x` in a type that its sums and powers fit: at least float32, or int64."""
    if not is_float(x):
        return cast(x, np.dtype(np.int64))
    return cast(x, current.get().wide) if x.dtype.itemsize == 2 else x


def for_products(x: Tensor) -> Tensor:
    """`x` in the type of convolutions and matrix products, which may have 16 bits."""
    return cast(x, current.get().dtype) if is_float(x) else x


def is_float(x: Tensor) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))
