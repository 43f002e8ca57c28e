"""Rematerialisation for any model: its traced equations are cut into recomputed segments.

Only what crosses a cut is kept for the backward pass, which computes each segment again. The level
"layers" cuts after every *costly* equation, such as a convolution, and "blocks" keeps just those
cuts that make the peak memory least. Working on the jaxpr serves a `UNet`, an
imported graph and a user's own module alike.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxseg._utils.private_jax import equations_key, run_equations
from jaxseg.ops.numerics import opaque_true
from jaxseg.sharding.devices import platform

# In the order of their cost in time, with what each does.
LEVELS = {
    "none": "every activation is kept",
    "layers": "norms and activations are recomputed",
    "blocks": "runs of layers are recomputed",
}
# The share of the convolutions' work that each does twice. A forward pass is a third of a step.
REPEATED = {"none": 0.0, "layers": 0.0, "blocks": 0.25}
_COSTLY = ("conv_general_dilated", "dot_general", "reduce_window_max", "reduce_window_sum")
# A layer's result is held twice in the backward pass: as it is, and after its norm and activation.
_COPIES = 2


def rematerialised(
    function: Callable[..., Any], level: str, varies_inputs: bool = False
) -> Callable[..., Any]:
    """`function(inputs, trained, rest)`, with a gradient that recomputes by `level`.

    The gradient is in `trained`, and in `inputs` only if it `varies_inputs`.
    """
    if level == "none":
        return function

    def wrapped(inputs: Any, trained: Any, rest: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(inputs, trained, rest)
        jaxpr = traced.jaxpr
        values = dict(zip(jaxpr.constvars, traced.consts, strict=True))
        values |= zip(jaxpr.invars, jax.tree.leaves((inputs, trained, rest)), strict=True)
        inputs_end = len(jax.tree.leaves(inputs))
        trained_end = len(jax.tree.leaves((inputs, trained)))
        varied = jaxpr.invars[0 if varies_inputs else inputs_end : trained_end]
        results = _Cutter(jaxpr, jaxpr.invars[:inputs_end], varied).run(level, values)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return wrapped


class _Cutter:
    """A jaxpr's equations: the `main` ones, which depend on `inputs`, and the `side` ones.

    The side ones prepare weights and draw random masks. Each segment repeats those that it needs,
    so their results are never kept. A cut at position `i` lies just before `main[i]`.

    Attributes:
        made_at: For each variable of the main equations, the position of the one that makes it.
        last_read_at: The position of the last one that reads it.
        lifetimes: Those two positions and the bytes of each such variable.
        costly_bytes: The bytes of each main equation's results if it is costly, and otherwise 0.
    """

    def __init__(self, jaxpr: Jaxpr, inputs: Sequence[Var], varied: Sequence[Var]) -> None:
        self.jaxpr = jaxpr
        self.recomputed: dict[Any, Callable[..., list[Any]]] = {}
        self.main: list[JaxprEqn] = []
        self.side: list[JaxprEqn] = []
        self.made_at: dict[Var, int] = dict.fromkeys(inputs, -1)
        self.has_gradient = set(filter(_is_float, varied))
        for eqn in jaxpr.eqns:
            if not self.has_gradient.isdisjoint(_variables(eqn.invars)):
                self.has_gradient.update(filter(_is_float, eqn.outvars))
            if eqn.effects or any(var in self.made_at for var in _variables(eqn.invars)):
                self.made_at |= dict.fromkeys(eqn.outvars, len(self.main))
                self.main.append(eqn)
            else:
                self.side.append(eqn)
        self.last_read_at = {
            var: i for i, eqn in enumerate(self.main) for var in _variables(eqn.invars)
        }
        self.last_read_at |= dict.fromkeys(_variables(jaxpr.outvars), len(self.main))
        self.lifetimes = [
            (at, self.last_read_at.get(var, at), _bytes(var)) for var, at in self.made_at.items()
        ]
        self.costly_bytes = np.array(
            [sum(map(_bytes, e.outvars)) * _is_costly(e) for e in self.main]
        )

    def run(self, level: str, values: dict[Var, Any]) -> list[Any]:
        """Evaluate the jaxpr segment by segment. `values` has its arguments and constants."""
        earliest, latest = self._bottlenecks()
        layers = sorted({0, *earliest, len(self.main)})
        cuts = layers if level == "layers" else self._block_cuts(sorted({*layers, *latest}))
        for start, stop in itertools.pairwise(cuts):
            self._run_segment(start, stop, values)
        return self._evaluate([], self.jaxpr.outvars, values)

    def _run_segment(self, start: int, stop: int, values: dict[Var, Any]) -> None:
        """Add to `values` what is needed later of the equations between two cuts."""
        eqns = self.main[start:stop]
        wanted = [var for e in eqns for var in e.outvars if self.last_read_at.get(var, -1) >= stop]
        closed, inputs = self._with_side_equations(eqns, wanted)
        varied = [var for var in inputs if var in self.has_gradient]
        fixed = [var for var in inputs if var not in self.has_gradient]

        def work(varied_arrays: list[Any], fixed_arrays: list[Any]) -> list[Any]:
            local = dict(zip([*varied, *fixed], [*varied_arrays, *fixed_arrays], strict=True))
            return self._evaluate(eqns, wanted, local)

        run = work
        if varied:
            # A network repeats its layers, and those that are alike are traced only once.
            key = len(varied), equations_key(closed, [*varied, *fixed], wanted)
            run = self.recomputed.setdefault(key, _recomputed(jax.jit(work)))
        results = run([values[var] for var in varied], [values[var] for var in fixed])
        values |= zip(wanted, results, strict=True)

    def _with_side_equations(
        self, eqns: list[JaxprEqn], wanted: list[Any]
    ) -> tuple[list[JaxprEqn], list[Var]]:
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
        eqns, inputs = self._with_side_equations(eqns, wanted)
        return run_equations(self.jaxpr, eqns, {var: values[var] for var in inputs}, wanted)

    def _bottlenecks(self) -> tuple[list[int], list[int]]:
        """After each costly equation, the first and the last place where fewest bytes are live."""
        change = np.zeros(len(self.main) + 2)
        for made_at, last, nbytes in self.lifetimes:
            change[made_at + 1] += nbytes
            change[last + 1] -= nbytes
        live = change.cumsum()
        earliest = []
        latest = []
        for start, stop in itertools.pairwise(
            [*np.flatnonzero(self.costly_bytes) + 1, len(self.main) + 1]
        ):
            # The slack is for a norm's statistics, which stay live but weigh nothing.
            narrow = live[start:stop] <= live[start:stop].min() + self.costly_bytes[start - 1] / 64
            earliest.append(int(start + np.flatnonzero(narrow)[0]))
            latest.append(int(start + np.flatnonzero(narrow)[-1]))
        return earliest, latest

    def _block_cuts(self, places: list[int]) -> list[int]:
        """The cuts, out of `places`, that make the peak memory least.

        The peak is what the earlier segments have kept, plus one segment's results. Dynamic
        programming tells whether a given peak can be met, and bisection finds the least.
        """
        count = len(places)
        # `kept[i, j]` is what a segment from place i to place j leaves for later ones.
        kept = np.zeros((count, count))
        for made_at, last, nbytes in self.lifetimes:
            first, final = np.searchsorted(places, [made_at, last], side="right")
            kept[:first, first:final] += nbytes
        made = _COPIES * np.concatenate([[0], self.costly_bytes.cumsum()])[places]

        def within(peak: float) -> list[int] | None:
            # `least[j]` is the least that is kept up to place j, with `previous[j]` the cut before.
            least = np.zeros(count)
            previous = np.zeros(count, int)
            for j in range(1, count):
                fits = least[:j] + made[j] - made[:j] <= peak
                totals = np.where(fits, least[:j] + kept[:j, j], np.inf)
                previous[j] = totals.argmin()
                least[j] = totals.min()
            path = [count - 1]
            while path[-1]:
                path.append(previous[path[-1]])
            return [places[i] for i in reversed(path)] if np.isfinite(least[-1]) else None

        low = 0.0
        high = float(made[-1])
        best = [places[0], places[-1]]
        for _ in range(12):
            middle = (low + high) / 2
            if cuts := within(middle):
                high = middle
                best = cuts
            else:
                low = middle
        return best


def _recomputed(work: Callable[[list[Any], list[Any]], list[Any]]) -> Callable[..., list[Any]]:
    """`jax.checkpoint(work)`, for the gradient of its first argument, in a form that XLA keeps.

    With `jax.checkpoint`, the GPU compiler puts off kernels' gradients to the end and holds their
    activations till then. The CPU compiler drops barriers, and then undoes the recomputation.
    """

    def gradient(varied: list[Any], fixed: list[Any], cotangents: list[Any]) -> list[Any]:
        return jax.vjp(lambda varied: work(varied, fixed), varied)[1](cotangents)[0]

    def forward(varied: list[Any], fixed: list[Any]) -> Any:
        results = work(varied, fixed)
        losses = [x for x in results if x.ndim == 0 and _is_float(x)]
        return results, (varied, fixed, losses)

    @jax.jit
    def backward(saved: Any, cotangents: list[Any]) -> Any:
        varied, fixed, losses = saved
        if platform() == "cpu":
            # XLA merges nothing across a branch whose condition it cannot know. No gradient needs
            # the loss, so the condition waits for it. XLA could otherwise put off the last layers'
            # forward pass, and hold their activations through the whole backward pass.
            smallest = min([*losses, *varied], key=lambda array: array.size or math.inf)
            differentiate = partial(gradient, varied, fixed, cotangents)
            return jax.lax.cond(opaque_true(smallest), differentiate, lambda: varied), None
        # The barriers tie the recomputation to the cotangents' arrival, and end it before the next
        # segment's. An integer's cotangent, of type float0, cannot pass through one.
        floats = [g if g.dtype != jax.dtypes.float0 else None for g in cotangents]
        varied, fixed, floats = jax.lax.optimization_barrier((varied, fixed, floats))
        tied = [g if f is None else f for f, g in zip(floats, cotangents, strict=True)]
        return jax.lax.optimization_barrier(gradient(varied, fixed, tied)), None

    function = jax.custom_vjp(work)
    function.defvjp(forward, backward)
    return function


def _is_float(var: Any) -> bool:
    return hasattr(var.aval, "dtype") and jax.dtypes.issubdtype(var.aval.dtype, np.inexact)


def _variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _bytes(var: Any) -> int:
    return var.aval.size * var.aval.dtype.itemsize if hasattr(var.aval, "dtype") else 0


def _is_costly(eqn: JaxprEqn) -> bool:
    inner = (e for jaxpr in jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    return eqn.primitive.name in _COSTLY or any(map(_is_costly, inner))
