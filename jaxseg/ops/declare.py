"""Declaring an op. It runs on arrays, or becomes one equation of a `recording`."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial, wraps
from inspect import Parameter, signature
from typing import Any, TypeVar, overload

import jax
import numpy as np

from jaxseg.graph.fingerprint import fingerprint
from jaxseg.graph.locality import Locality
from jaxseg.ops.numerics import keeping_64_bits
from jaxseg.ops.recording import in_plain_form, is_recording, recorded
from jaxseg.sharding.annotate import eager_safe

F = TypeVar("F", bound=Callable[..., Any])


@overload
def op(function: F, /) -> F: ...
@overload
def op(
    *, locality: Locality | None = None, jit: bool = True, needs_whole_cotangent: bool = False
) -> Callable[[F], F]: ...
def op(
    function: Any = None,
    /,
    *,
    locality: Locality | None = None,
    jit: bool = True,
    needs_whole_cotangent: bool = False,
) -> Any:
    """Declare an op. Positional arguments hold arrays, and keyword-only ones are static.

    Args:
        locality: How it works on tiles. With none, it needs its inputs whole.
        jit: False for an op that is given a function, for each of which a jit would compile anew.
        needs_whole_cotangent: True if its gradient is not the sum of those of a cotangent's parts.
    """
    if function is None:
        return partial(op, locality=locality, jit=jit, needs_whole_cotangent=needs_whole_cotangent)
    run = jitted(function) if jit else function

    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        # A NumPy array has 64 bits by default, so only a JAX array's are taken to be meant.
        with keeping_64_bits([a for a in jax.tree.leaves(args) if not isinstance(a, np.ndarray)]):
            return run_or_record(*args, **options)

    def run_or_record(*args: Any, **options: Any) -> Any:
        if not is_recording.value:
            return run(*args, **options)
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args))
        if locality is None and not is_traced:
            # NumPy's arrays may then stay NumPy's, and so be known while tracing.
            with is_recording(False):
                return run(*args, **options)
        result = jax.ShapeDtypeStruct(*_result(run, locality, args, options))
        return recorded(call, args, options, result)

    vars(call).update(locality=locality, needs_whole_cotangent=needs_whole_cotangent)
    return call


def _result(
    run: Callable[..., Any], locality: Locality | None, args: Any, options: dict[str, Any]
) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type of an op's result. An op with a locality is traced once for all sizes.

    Its locality tells the spatial size, so tracing need only tell the channels and the type. Those
    are remembered under a key that leaves the size out.
    """
    leaves, structure = jax.tree.flatten(args)
    shapes = [tuple(leaf.shape) for leaf in leaves]
    map_count = len(jax.tree.leaves(args[:1]))
    form = dict(options)
    size = None
    if locality and {len(shape) for shape in shapes[:map_count]} in ({4}, {5}):
        extents = [shape[1:-1] for shape in shapes[:map_count]]
        form = dict(locality.form(options))
        size = locality.size(extents, options)
        # Of a map's extents, all that decides whether the op takes it is which are broadcast.
        shapes[:map_count] = [
            (s[0], *(min(n, 2) for n in s[1:-1]), s[-1]) for s in shapes[:map_count]
        ]
    dtypes = [leaf.dtype for leaf in leaves]
    has_64_bits = jax.enable_x64.value
    known = _known_results(run, structure, has_64_bits, *shapes, *dtypes, fingerprint(form))
    if not known:
        given = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), args)
        # Tracing the plain form for no mesh is quicker, and gives the same shape.
        with in_plain_form():
            result = jax.eval_shape(partial(run, **options), *given)
        if size not in (None, result.shape[1:-1]):  # It ignores one of its maps.
            return result.shape, result.dtype
        known.append(result)
    shape = known[0].shape
    return (shape if size is None else (shape[0], *size, shape[-1])), known[0].dtype


@lru_cache(maxsize=4096)
def _known_results(*key: Hashable) -> list[jax.ShapeDtypeStruct]:
    """A list that the caller fills with the result's shape and type. It is empty at first."""
    return []


def jitted(function: F) -> F:
    """With its keyword-only arguments static. Layers of one shape are then traced only once."""
    parameters = signature(function).parameters.values()
    return eager_safe(function, [p.name for p in parameters if p.kind is Parameter.KEYWORD_ONLY])
