"""`jax.image.resize`, as a row table for each axis.

JAX multiplies each axis by a dense matrix, which gathers, and is as large as the extent squared.
The call's arguments are not in its equation, so they are found by tracing each choice of them.
"""

import itertools
import math
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxseg._utils.jaxprs import all_equations, type_of
from jaxseg.aten.spatial_view import with_rows
from jaxseg.aten.tensor import Map
from jaxseg.jaxpr import known
from jaxseg.jaxpr.layout import MAP_RANKS, channels_last, spatial_axis
from jaxseg.jaxpr.rules.arithmetic import cast
from jaxseg.jaxpr.rules.table import Site
from jaxseg.jaxpr.values import Value, tensor
from jaxseg.ops.row_tables import RowTable, apply_row_table, keeps_row_tables

# How many rows to either side each method reads.
_RADII = {"nearest": 0, "linear": 1, "cubic": 2, "lanczos3": 3, "lanczos5": 5}


def resize_arguments(equation: JaxprEqn) -> tuple[str, bool] | None:
    """The `method` and `antialias` of a call of `jax.image.resize`. None for any other equation."""
    if equation.params.get("name") != "_resize" or len(equation.invars) != 1:
        return None
    image = type_of(equation.invars[0])
    given = jax.ShapeDtypeStruct(image.shape, image.dtype, weak_type=image.weak_type)
    shape = type_of(equation.outvars[0]).shape
    steps = _steps([equation])
    for method, antialias in itertools.product(_RADII, (True, False)):
        candidate = partial(jax.image.resize, shape=shape, method=method, antialias=antialias)
        # At an open size, one method may need to know more of it than another.
        with suppress(jax.errors.InconclusiveDimensionOperation):
            if _steps(jax.make_jaxpr(candidate)(given).eqns) == steps:
                return method, antialias
    return None


def _steps(equations: list[JaxprEqn]) -> list[Any]:
    """The name and the literal numbers of each equation."""
    return [
        (each.primitive.name, [str(atom.val) for atom in each.invars if not isinstance(atom, Var)])
        for each in all_equations(equations)
    ]


def resize(site: Site, value: Value, method: str, antialias: bool) -> Value | None:
    x = tensor(value)
    changed = [axis for axis, extent in enumerate(site.shape) if extent != x.shape[axis]]
    if not isinstance(x, Map) and x.ndim in MAP_RANKS:
        x = channels_last(x)  # type: ignore[arg-type]
    if not all(spatial_axis(x, axis) for axis in changed) or site.dtype.kind == "c":
        return None
    # Shrink first, and grow the outermost axis last, to keep the intermediate results small. Sizes
    # that share a program must resize their axes in one order.
    changed.reverse()
    if not keeps_row_tables():
        changed.sort(key=lambda axis: site.shape[axis] / x.shape[axis])
    x = cast(x, site.dtype)
    for axis in changed:
        sizes = x.shape[axis], site.shape[axis]
        array_axis = spatial_axis(x, axis)
        if not isinstance(x, Map) or array_axis is None:
            return None
        if method == "nearest":
            table = RowTable(_nearest(*sizes)[:, None])
        else:
            table = _weighted(*sizes, method, antialias, jax.enable_x64.value)
        x = with_rows(x, axis, array_axis, apply_row_table(x.data, axis=array_axis, rows=table))
    return x


@lru_cache(maxsize=256)
def _nearest(inputs: int, outputs: int) -> np.ndarray:
    if outputs % inputs == 0 and inputs * outputs < 2**23:
        return np.arange(outputs) // (outputs // inputs)
    # Where a row's centre lies on a border, XLA's rounding decides.
    rows = np.arange(inputs, dtype=np.int32)
    return known.compute_now(jax.image.resize, rows, (outputs,), "nearest").astype(np.int64)


@lru_cache(maxsize=256)
def _weighted(inputs: int, outputs: int, method: str, antialias: bool, is_wide: bool) -> RowTable:
    step = 1 / (outputs / inputs)
    rows = np.arange(outputs, dtype=np.float64 if is_wide else np.float32)
    if math.log2(step).is_integer():
        centres = _centres(rows, step)
    else:  # In a large image, how float32 is rounded here shows in the result.
        centres = known.compute_now(jax.jit(_centres, static_argnums=1), rows, step)
    stretch = max(step, 1) if antialias else 1
    radius = _RADII[method] * stretch
    centres = centres.astype(np.float64)[:, None]
    index = np.floor(centres - radius).astype(np.int64) + 1 + np.arange(math.ceil(2 * radius))
    weight = _kernel(method, np.abs(centres - index) / stretch) * ((index >= 0) & (index < inputs))
    return RowTable(index.clip(0, inputs - 1), weight / weight.sum(axis=1, keepdims=True))


def _centres(rows: Any, step: float) -> Any:
    """Where the centre of each output row lies among the input's rows."""
    return (rows + 0.5) * step - 0.5


def _kernel(method: str, distance: np.ndarray) -> np.ndarray:
    radius = _RADII[method]
    if method == "linear":
        weight = 1 - distance
    elif method == "cubic":  # Keys' kernel, with a = -0.5.
        near = np.polyval([1.5, -2.5, 0, 1], distance)
        weight = np.where(distance < 1, near, np.polyval([-0.5, 2.5, -4, 2], distance))
    else:
        weight = np.where(distance > 1e-3, np.sinc(distance) * np.sinc(distance / radius), 1)
    return np.where(distance < radius, weight, 0)
