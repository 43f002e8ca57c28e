"""Calling any JAX function so that its feature maps stay split over the mesh."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.errors import TraceContextError
from jax.extend.core import ClosedJaxpr, Var

from jaxseg._utils.jaxprs import all_equations, type_of, walk
from jaxseg.errors import JaxsegError
from jaxseg.jaxpr.layout import MAP_RANKS, as_array, channels_last
from jaxseg.jaxpr.reader import Reader
from jaxseg.jaxpr.values import tensor
from jaxseg.ops.emit import optimised
from jaxseg.ops.recording import is_recording, op_primitive, record, run_equation
from jaxseg.sharding.annotate import mesh_of_one_device

F = TypeVar("F", bound=Callable[..., Any])


def spatial(fn: F) -> F:
    """Make a JAX function of channels-last arrays run split over the mesh, with the same answer.

    Its convolutions, pools, norms, resizes and pads are replaced by forms that exchange only halos.
    The result works inside `jit`, `grad` and `vmap`, and is the same on any mesh or with none.

    >>> import jax, numpy as np, jaxseg
    >>> def halve(x):
    ...     return jax.image.resize(x, (1, x.shape[1] // 2, x.shape[2] // 2, 3), "linear")
    >>> with jax.set_mesh(jaxseg.make_mesh()):
    ...     jax.jit(jaxseg.spatial(halve))(np.ones((1, 64, 48, 3), np.float32)).shape
    (1, 32, 24, 3)

    Args:
        fn: Any function or model. Its arguments and results may be any trees. NNX modules among
            them, and `fn` if it is one, keep what the call changes in them.
    """
    if not callable(fn):
        raise JaxsegError(f"jaxseg.spatial takes a function or a model, not {type(fn).__name__}.")

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return _Invocation(fn, args, kwargs).run()
        except TraceContextError as error:
            raise JaxsegError(
                "The function changes a module that it closes over, as batch norm and dropout do "
                "in train mode. Pass that module as an argument, or call jaxseg.spatial(module)."
            ) from error

    return cast(F, wraps(fn, updated=())(call))


def call_split(
    function: Callable[..., Any], inputs: Sequence[Any], dtype: Any = jnp.float32
) -> Any:
    """`function(*inputs)`, by way of its graph of ops.

    Args:
        function: Gives a tree of arrays. It may close over weights.
        inputs: Those with as many axes as the first are feature maps.
        dtype: The type that its float32 convolutions and products compute in.
    """
    return _Recording(function, inputs).run([x.ndim == inputs[0].ndim for x in inputs], dtype)


class _Recording:
    """A function's jaxpr, for some inputs."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self._inputs = inputs
        self._has_borrowed_mesh = False
        try:
            self.closed, self._structure = record(function, *inputs)
        except (RuntimeError, ValueError):
            # The engine records with no mesh, but a model's own annotations need one.
            if not (is_recording.value and jax.sharding.get_abstract_mesh().empty):
                raise
            self._has_borrowed_mesh = True
        if self._has_borrowed_mesh:
            with mesh_of_one_device():
                self.closed, self._structure = record(function, *inputs)

    def run(self, is_map: Sequence[bool], dtype: Any) -> Any:
        """The function's results. Only the inputs for which `is_map` holds are the graph's."""
        closed = self.closed
        positions = [position for position, flag in enumerate(is_map) if flag]
        keeps_checkpoints = not (is_recording.value or closed.effects)
        reader = Reader(dtype, keeps_checkpoints, self._has_borrowed_mesh)

        def read(*maps: jax.Array) -> list[Any]:
            arrays = dict(enumerate(self._inputs)) | dict(zip(positions, maps, strict=True))
            if _is_made_of_ops(closed) and not self._has_borrowed_mesh:
                return walk(closed, list(arrays.values()), run_equation)
            operands = [channels_last(x) if n in positions else x for n, x in arrays.items()]
            with reader.context.as_current():
                return [as_array(tensor(value)) for value in reader.read(closed, operands)]

        maps = [self._inputs[position] for position in positions]
        # A graph has no place for a side effect, such as a print.
        return self._structure.unflatten(read(*maps) if closed.effects else optimised(read, *maps))


def _is_made_of_ops(closed: ClosedJaxpr) -> bool:
    """Whether only ops read what depends on the inputs, as in a converted model."""
    reached = set(closed.jaxpr.invars)
    for equation in closed.jaxpr.eqns:
        if any(isinstance(atom, Var) and atom in reached for atom in equation.invars):
            if equation.primitive is not op_primitive:
                return False
            reached.update(equation.outvars)
    return len(reached) > len(closed.jaxpr.invars)


class _Invocation:
    """One call of a `spatial` function. Its arrays are traced, and all else is passed as it is."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> None:
        # A method is called on the copy of its module that is traced.
        owner = getattr(fn, "__self__", None)
        if _is_stateful(owner):
            args = (owner, *args)
            fn = cast(Any, fn).__func__
        elif _is_stateful(fn):
            args = (fn, *args)
            fn = type(fn).__call__
        self._fn = fn
        self._structure: Any
        self._leaves, self._structure = jax.tree.flatten((args, kwargs), is_leaf=_is_stateful)
        self._direct = {id(argument) for argument in (*args, *kwargs.values())}
        self._stateful = list(filter(_is_stateful, self._leaves))
        self._results: Any = None

    def run(self) -> Any:
        arrays = list(filter(_is_array, self._leaves))
        recording = _Recording(self._traced, arrays)
        is_map = self._which_are_maps(recording.closed, arrays)
        outputs, changes = recording.run(is_map, jnp.float32)
        nnx.update(self._stateful, changes)
        others, result_structure = self._results
        given = iter(outputs)
        return result_structure.unflatten(next(given) if x is None else x for x in others)

    def _traced(self, *arrays: jax.Array) -> tuple[list[Any], nnx.State]:
        """The arrays that the function gives, and what it sets in the modules."""
        modules = nnx.merge(*nnx.split(self._stateful), copy=True)
        before = {path: jax.tree.leaves(leaf) for path, leaf in _flat_state(modules)}
        copies = iter(modules)
        tracers = iter(arrays)
        leaves = [
            next(copies) if _is_stateful(leaf) else next(tracers) if _is_array(leaf) else leaf
            for leaf in self._leaves
        ]
        args, kwargs = self._structure.unflatten(leaves)
        results, structure = jax.tree.flatten(self._fn(*args, **kwargs))
        self._results = [None if _is_array(y) else y for y in results], structure
        changes = {
            path: leaf
            for path, leaf in _flat_state(modules)
            if list(map(id, jax.tree.leaves(leaf))) != list(map(id, before.get(path, [])))
        }
        return list(filter(_is_array, results)), nnx.from_flat_state(changes)

    def _which_are_maps(self, closed: ClosedJaxpr, arrays: Sequence[Any]) -> list[bool]:
        """Tell images from weights. A wrong guess costs memory, and never changes the answer."""
        equations = all_equations(closed.jaxpr.eqns)
        convs = (e for e in equations if e.primitive.name == "conv_general_dilated")
        kernels = {tuple(sorted(type_of(conv.invars[1]).shape)) for conv in convs}
        ranks = {len(shape) for shape in kernels}.intersection(MAP_RANKS) or MAP_RANKS
        could_be = [x.ndim in ranks and tuple(sorted(x.shape)) not in kernels for x in arrays]
        # Weights mostly come in a tree, and images on their own.
        is_direct = [
            flag and id(x) in self._direct for flag, x in zip(could_be, arrays, strict=True)
        ]
        return is_direct if any(is_direct) else could_be


def _flat_state(modules: list[Any]) -> Any:
    return nnx.to_flat_state(nnx.state(modules))


def _is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def _is_stateful(value: object) -> bool:
    return isinstance(value, nnx.Module | nnx.Rngs | nnx.RngStream | nnx.Variable)
