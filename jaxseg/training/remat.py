"""Rematerialisation for any model: its traced equations are cut into checkpointed segments.

Only what crosses a cut is kept for the backward pass. Working on the jaxpr serves a `UNet`, an
imported graph and a user's own module alike.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

# In the order of their cost in time, with what each does.
LEVELS = {
    "none": "every activation is kept",
    "layers": "norms and activations are recomputed",
    "blocks": "runs of layers are recomputed",
    "nested": "runs of layers are recomputed, and their norms and activations again",
}
_COSTLY = ("conv_general_dilated", "dot_general", "reduce_window_max", "reduce_window_sum")
# A layer's result is held twice in the backward pass: as it is, and after its norm and activation.
_COPIES = 2


def rematerialised(function: Callable[..., Any], level: str) -> Callable[..., Any]:
    """`function(x, *weights)`, with a gradient that recomputes what `level` says."""
    if level == "none":
        return function

    def wrapped(x: jax.Array, *weights: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(x, *weights)
        jaxpr = traced.jaxpr
        values = dict(zip(jaxpr.constvars, traced.consts, strict=True))
        values |= zip(jaxpr.invars, jax.tree.leaves((x, weights)), strict=True)
        results = _Cutter(jaxpr).run(level, values)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return wrapped


class _Cutter:
    """A jaxpr's equations: the `main` ones, which depend on its first input, and the rest.

    The rest prepare weights and draw random masks. Each segment repeats those that it needs, so
    their results are never kept.
    """

    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr = jaxpr
        self.main: list[JaxprEqn] = []
        self.side: list[JaxprEqn] = []
        self.born: dict[Var, int] = {jaxpr.invars[0]: -1}
        for eqn in jaxpr.eqns:
            if eqn.effects or any(var in self.born for var in _variables(eqn.invars)):
                self.born |= dict.fromkeys(eqn.outvars, len(self.main))
                self.main.append(eqn)
            else:
                self.side.append(eqn)
        self.last = {var: i for i, eqn in enumerate(self.main) for var in _variables(eqn.invars)}
        self.last |= dict.fromkeys(_variables(jaxpr.outvars), len(self.main))
        self.held = [(at, self.last.get(var, at), _bytes(var)) for var, at in self.born.items()]
        self.made = np.array([sum(map(_bytes, e.outvars)) * _is_costly(e) for e in self.main])

    def run(self, level: str, values: dict[Var, Any]) -> list[Any]:
        early, late = self._narrows()
        layers = sorted({0, *early, len(self.main)})
        cuts = layers if level == "layers" else self._blocks(sorted({*layers, *late}))
        for start, stop in itertools.pairwise(cuts):
            inner = [cut for cut in layers if start < cut < stop] if level == "nested" else []
            self._segment([start, *inner, stop], values)
        return self._evaluate([], self.jaxpr.outvars, values)

    def _segment(self, cuts: Sequence[int], values: dict[Var, Any]) -> None:
        """Add to `values` what is needed later of the equations between the outer two cuts."""
        eqns = self.main[cuts[0] : cuts[-1]]
        wanted = [var for e in eqns for var in e.outvars if self.last.get(var, -1) >= cuts[-1]]
        inputs = self._closed(eqns, wanted)[1]

        def work(*arrays: Any) -> list[Any]:
            local = dict(zip(inputs, arrays, strict=True))
            if len(cuts) == 2:
                return self._evaluate(eqns, wanted, local)
            for pair in itertools.pairwise(cuts):
                self._segment(pair, local)
            return [local[var] for var in wanted]

        values |= zip(wanted, jax.checkpoint(work)(*(values[var] for var in inputs)), strict=True)

    def _closed(self, eqns: list[JaxprEqn], wanted: list[Any]) -> tuple[list[JaxprEqn], list[Var]]:
        """The equations, after the side ones that they need, and the variables that they read."""
        needed = dict.fromkeys(_variables([*wanted, *(var for e in eqns for var in e.invars)]))
        side = []
        for eqn in reversed(self.side):
            if any(var in needed for var in eqn.outvars):
                side.append(eqn)
                needed |= dict.fromkeys(_variables(eqn.invars))
        eqns = [*reversed(side), *eqns]
        made = {var for eqn in eqns for var in eqn.outvars}
        return eqns, [var for var in needed if var not in made]

    def _evaluate(self, eqns: list[JaxprEqn], wanted: list[Any], values: dict[Var, Any]) -> Any:
        eqns, inputs = self._closed(eqns, wanted)
        part = type(self.jaxpr)(
            [], inputs, wanted, eqns, debug_info=self.jaxpr.debug_info.with_unknown_names()
        )
        return jax.core.eval_jaxpr(part, [], *(values[var] for var in inputs))

    def _narrows(self) -> tuple[list[int], list[int]]:
        """After each costly equation, the first and the last place where fewest bytes are live."""
        change = np.zeros(len(self.main) + 2)
        for born, last, nbytes in self.held:
            change[born + 1] += nbytes
            change[last + 1] -= nbytes
        live, early, late = change.cumsum(), [], []
        for start, stop in itertools.pairwise([*np.flatnonzero(self.made) + 1, len(self.main) + 1]):
            # The slack is for a norm's statistics, which stay live but weigh nothing.
            narrow = live[start:stop] <= live[start:stop].min() + self.made[start - 1] / 64
            early.append(int(start + np.flatnonzero(narrow)[0]))
            late.append(int(start + np.flatnonzero(narrow)[-1]))
        return early, late

    def _blocks(self, places: list[int]) -> list[int]:
        """The cuts that make the peak least: what is kept so far, plus one segment's results."""
        count = len(places)
        kept = np.zeros((count, count))  # What a segment from i to j leaves for later ones.
        for born, last, nbytes in self.held:
            first, final = np.searchsorted(places, [born, last], side="right")
            kept[:first, first:final] += nbytes
        made = _COPIES * np.concatenate([[0], self.made.cumsum()])[places]

        def within(peak: float) -> list[int] | None:
            least, previous = np.zeros(count), np.zeros(count, int)
            for j in range(1, count):
                fits = least[:j] + made[j] - made[:j] <= peak
                totals = np.where(fits, least[:j] + kept[:j, j], np.inf)
                previous[j], least[j] = totals.argmin(), totals.min()
            path = [count - 1]
            while path[-1]:
                path.append(previous[path[-1]])
            return [places[i] for i in reversed(path)] if np.isfinite(least[-1]) else None

        low, high, best = 0.0, float(made[-1]), [places[0], places[-1]]
        for _ in range(12):
            middle = (low + high) / 2
            found = within(middle)
            low, high, best = (low, middle, found) if found else (middle, high, best)
        return best


def _variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _bytes(var: Any) -> int:
    return var.aval.size * var.aval.dtype.itemsize if hasattr(var.aval, "dtype") else 0


def _is_costly(eqn: JaxprEqn) -> bool:
    inner = (e for jaxpr in jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    return eqn.primitive.name in _COSTLY or any(map(_is_costly, inner))
