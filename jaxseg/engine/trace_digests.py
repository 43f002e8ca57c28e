"""Digests of what a JAX function computes, which are the same in any process and on any mesh.

They come from tracing, so nothing is compiled or run. Another version of a library may trace the
same code differently, so only digests with the same `versions` can be told apart.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import flax
import jax
import numpy as np
import optax
from jax.extend.core import Literal

from jaxseg._utils.digests import array_digest, content_digest, digest
from jaxseg.ops.halo.target import tracing_for


def trace_digests(function: Callable[..., Sequence[Any]], *arguments: Any) -> list[str]:
    """One digest for each of the function's results, for arguments of these shapes and types."""
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.default_matmul_precision("highest"),
        tracing_for("gpu", "xla"),
    ):
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    nested = jax.tree.unflatten(jax.tree.structure(results), _outputs(jaxpr))
    return [digest(jax.tree.leaves(result)) for result in nested]


@cache
def versions() -> str:
    """A digest of the code that turns a user's functions into a trace."""
    # In a checkout, the converters lie outside the package's own folder.
    specs = [find_spec(name) for name in ("jaxseg", "jaxseg.converters")]
    homes = [Path(home) for spec in specs if spec for home in spec.submodule_search_locations or ()]
    own = content_digest(sorted({path for home in homes for path in home.rglob("*.py")}))
    return digest([own, jax.__version__, flax.__version__, optax.__version__])


def _outputs(closed: Any) -> list[str]:
    """Each value's digest is made from its operands', so the order of equations does not count."""
    jaxpr = getattr(closed, "jaxpr", closed)
    variables = [*jaxpr.invars, *jaxpr.constvars]
    digests = {variable: str(number) for number, variable in enumerate(variables)}
    digests.update(zip(jaxpr.constvars, map(_plain, getattr(closed, "consts", ())), strict=False))

    def of(atom: Any) -> Any:
        return _plain(np.asarray(atom.val)) if isinstance(atom, Literal) else digests[atom]

    for equation in jaxpr.eqns:
        options = {key: _plain(value) for key, value in equation.params.items() if key != "name"}
        result = digest([equation.primitive.name, options, list(map(of, equation.invars))])
        digests.update({out: f"{result}.{i}" for i, out in enumerate(equation.outvars)})
    return list(map(of, jaxpr.outvars))


def _plain(value: Any) -> Any:
    """An equation's option or constant as JSON. Objects such as functions go by their type."""
    if hasattr(value, "eqns"):
        return _outputs(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, int | float | str | np.dtype | Enum | None):
        return str(value)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return array_digest(np.asarray(value)) if hasattr(value, "__array__") else type(value).__name__
