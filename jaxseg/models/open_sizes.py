"""Tracing any Flax model to a `Saved` one, with sizes as open as its code allows.

JAX traces the model with a symbol for each extent. Where the code needs an extent to divide, the
symbol counts steps of that divisor. Each graph is compared with the model itself at other sizes,
and wherever one of its `size_tests` holds.
"""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxseg._utils.arithmetic import ceil_div
from jaxseg._utils.formatting import format_shape, summarise_error
from jaxseg.aten import guards
from jaxseg.errors import JaxsegError, notice
from jaxseg.jaxpr.named_layers import is_naming
from jaxseg.jaxpr.stored.write import CannotStore, Writer
from jaxseg.models.base import Outputs, as_model, named_weights
from jaxseg.models.functional import FunctionalModel, named_leaves
from jaxseg.models.saved import Extents, Saved, SavedProgram
from jaxseg.models.size_tests import size_tests, sizes_that_meet
from jaxseg.ops.recording import in_plain_form
from jaxseg.sharding.annotate import mesh_of_one_device
from jaxseg.sharding.transfer import fetch

# The steps that are tried, beside the divisors of the given extent.
_STEPS = [2**power for power in range(9)]
# If JAX cannot follow the code at the model's own step, it may at these multiples of it.
_COARSER = (1, 2, 4, 8, 16, 32)
# The comparison runs at the given size only if that has no more positions than this.
_CHECKED_POSITIONS = 2**18
_TOLERANCE = 1e-4


def with_open_sizes(model: nnx.Module, input_shape: Sequence[int]) -> Saved:
    """A model's graphs and weights. It must take `input_shape`, `(*spatial, channels)`."""
    shape = tuple(input_shape)
    is_shape = all(isinstance(n, int | np.integer) and n > 0 for n in shape)
    if len(shape) not in (3, 4) or not is_shape:
        raise JaxsegError(
            "input_shape is (*spatial, channels) with no batch axis, such as (64, 96, 3). It is "
            f"not {shape}."
        )
    with jax.enable_x64(False):
        return _Tracing(model, tuple(map(int, shape))).saved()


class _Tracing:
    """The search for the most open graph that gives the model's answer."""

    def __init__(self, model: nnx.Module, shape: tuple[int, ...]) -> None:
        self._model = model
        self._name = type(model).__name__
        self._network = FunctionalModel(model, "save", modes=[False, True])
        tensors = self._network.tensors_of(model).items()
        self._tensors = {name: _on_host(array) for name, array in tensors}
        self._size = shape[:-1]
        self._channels = shape[-1]

    def saved(self) -> Saved:
        try:
            self._jaxpr((1, *self._size), train=False)
        except Exception as error:
            raise JaxsegError(
                f"Cannot save this {self._name}: it fails on an input of shape "
                f"{(1, *self._size, self._channels)} ({summarise_error(error)}). Give an "
                "input_shape that it takes: channels-last, with no batch axis."
            ) from error
        cause = ""
        for extents in self._candidates():
            try:
                self._jaxpr(self._symbolic(extents), train=False)
            except Exception as error:
                cause = cause or summarise_error(error)
                continue
            extents = self._lowered(extents)
            saved = self._guarded(self._build(extents), extents)
            if difference := self._difference(saved):
                cause = cause or difference
                continue
            if not all(axis.step for axis in extents[1:]):
                why = f" ({cause})" if cause else ""
                notice(
                    f"{self._name} is saved as {saved.architecture()}: its code fixes a size{why}."
                )
            return saved
        raise JaxsegError(f"Cannot save this {self._name}, since {difference}.")

    def _candidates(self) -> Iterator[list[Extents]]:
        """What the batch and each spatial axis may be, from the most open choice to the least."""
        own = [self._own_extents(axis) for axis in range(len(self._size))]
        batches = [Extents(step=0, offset=1)]
        if self._takes((2, *self._size)):
            batches.insert(0, Extents(step=1, offset=0, least=1))
        if any(axis.step for axis in own):
            for batch, factor in itertools.product(batches, _COARSER):
                pairs = zip(own, self._size, strict=True)
                coarser = [_around(extent, axis.step * factor) for axis, extent in pairs]
                yield [batch, *(own if factor == 1 else coarser)]
        for batch in batches:
            yield [batch, *(Extents(0, extent) for extent in self._size)]

    def _own_extents(self, axis: int) -> Extents:
        """The extents that the model's own code takes along an axis, as far as trials tell."""
        given = self._size[axis]

        def takes(added: int) -> bool:
            return self._takes((1, *self._size[:axis], given + added, *self._size[axis + 1 :]))

        divisors = [step for step in range(1, _STEPS[-1]) if given % step == 0]
        for step in sorted({*_STEPS, *divisors}):
            if all(takes(step * count) for count in (1, 2, 3)):
                is_required = step == 1 or not (takes(1) or takes(step - 1))
                return replace(_around(given, step), is_required=is_required)
        return Extents(0, given)

    def _takes(self, size: Sequence[Any]) -> bool:
        try:
            self._jaxpr(size, train=False)
        except Exception:
            return False
        return True

    def _lowered(self, extents: list[Extents]) -> list[Extents]:
        """The same steps, from the smallest size at which JAX can follow the code."""
        for side in (2**power for power in range(max(self._size).bit_length())):
            lower = [
                replace(axis, least=min(axis.least, ceil_div(side, axis.step or 1)))
                for axis in extents
            ]
            if lower == extents or self._takes(self._symbolic(lower)):
                return lower
        return extents

    def _symbolic(self, extents: Sequence[Extents]) -> tuple[Any, ...]:
        axes = list(zip(guards.names(len(self._size)), extents, strict=True))
        sizes = [f"{a.step}*{name} + {a.offset}" if a.step else str(a.offset) for name, a in axes]
        constraints = [f"{name} >= {axis.least}" for name, axis in axes if axis.least > 1]
        return tuple(jax.export.symbolic_shape(", ".join(sizes), constraints=constraints))

    def _jaxpr(self, size: Sequence[Any], train: bool) -> tuple[Any, Outputs, list[str]]:
        """The jaxpr from an image and the tensors to the outputs and the tensors that change."""
        names = self._network.names
        details: list[Any] = []

        def call(x: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
            before = dict(zip(names, arrays, strict=True))
            outputs, after = self._network.call(before, [x], train, pads=False)
            written = [name for name in names if after[name] is not before[name]]
            details.extend([outputs, written])
            return [*outputs.named.values(), *(after[name] for name in written)]

        x = jax.ShapeDtypeStruct((*size, self._channels), np.float32)
        with _tracing_at(size):
            closed = jax.make_jaxpr(call)(x, *self._tensors.values())
        outputs, written = details
        return closed, outputs, written

    def _guarded(self, saved: Saved, extents: Sequence[Extents]) -> Saved:
        """The model, with a guard for each test of its size under which its graph may not hold."""
        unless = []
        seen = set[str]()
        for train in (False, True) if saved.can_train else (False,):
            trace = partial(self._jaxpr, self._symbolic(extents), train)
            tests = [test for test in size_tests(trace, answer=False) if test not in seen]
            further = size_tests(trace, answer=True) if tests else []
            seen.update(tests)
            for size, met in sizes_that_meet(tests, further, extents, _CHECKED_POSITIONS).items():
                if self._difference_at(saved, size, train) is None:
                    tests = [test for test in tests if test not in met]
            unless += tests
        saved.program = SavedProgram({**saved.program.data, "unless": unless})
        return saved

    def _build(self, extents: Sequence[Extents]) -> Saved:
        writer = Writer()
        size = self._symbolic(extents)
        try:
            evaluating, classes = self._mode(writer, size, train=False)
        except CannotStore as error:
            raise JaxsegError(
                f"Cannot save this {self._name}, since {error}. Write that line with other ops, or "
                "save nnx.state(model) with Orbax."
            ) from None
        try:
            training, _ = self._mode(writer, size, train=True)
        except Exception as error:
            training = {"refusal": f"that could not be traced ({summarise_error(error)})"}

        parameters = named_leaves(nnx.state(self._model, nnx.Param))
        kinds = {name: "parameter" if name in parameters else "buffer" for name in self._tensors}
        arrays = self._tensors | writer.constants
        held = {
            name: {
                "shape": array.shape,
                "dtype": array.dtype.name,
                "kind": kinds.get(name, "constant"),
            }
            for name, array in arrays.items()
        }
        data = {
            "version": SavedProgram.version,
            "traced": self._size,
            "channels": self._channels,
            "classes": classes,
            "extents": list(map(asdict, extents)),
            "unless": [],
            "tensors": held,
            "eval": evaluating,
            "train": training,
        }
        saved = Saved(SavedProgram(json.loads(json.dumps(data))))
        for name, variable in named_weights(saved).items():
            variable.set_value(arrays[name])
        original = as_model(self._model)
        saved.recipe = original.recipe
        # A record of PyTorch's state dict would not describe these tensors.
        origin = {key: text for key, text in original.source.items() if key in ("file", "family")}
        saved.source = {**origin, "class": self._name}
        return saved

    def _mode(self, writer: Writer, size: Sequence[Any], train: bool) -> tuple[dict[str, Any], int]:
        """One mode as JSON, and the channels of its main output."""
        closed, outputs, written = self._jaxpr(size, train)
        with _tracing_at(size):
            graph = writer.graph(closed)
        mode = {
            "graph": graph,
            "reads": self._network.names,
            "writes": written,
            "outputs": list(outputs.named),
            "head": next(name for name, y in outputs.named.items() if y is outputs.heads[0]),
            "structure": json.loads(outputs.structure),
        }
        return mode, int(outputs.heads[0].shape[-1])

    def _difference(self, saved: Saved) -> str | None:
        """Where the saved model's answer is not the model's, if it is not."""
        if not saved.takes((1, *self._size)):
            return "its code goes another way at that size than at others"
        sizes = list(filter(saved.takes, self._trial_sizes(saved.program.extents)))
        trials = [(size, False) for size in sizes]
        if saved.can_train:
            trials += [(size, True) for size in sizes[-1:]]
        return next(filter(None, (self._difference_at(saved, *trial) for trial in trials)), None)

    def _difference_at(self, saved: Saved, size: Sequence[int], train: bool) -> str | None:
        replica = FunctionalModel(saved, "save", modes=[train])
        x = np.random.default_rng(0).random((*size, self._channels), np.float32)
        try:
            expected = _results(self._network, self._tensors, x, train)
            actual = _results(replica, replica.tensors_of(saved), x, train)
        except Exception as error:
            return f"it fails at {format_shape(size[1:])} ({summarise_error(error)})"
        if all(_agree(actual[name], array) for name, array in expected.items()):
            return None
        return f"its graph gives another answer at {format_shape(size[1:])}"

    def _trial_sizes(self, extents: Sequence[Extents]) -> list[tuple[int, ...]]:
        """The given size unless it is large, and another that is odd in every way."""
        batch, *axes = extents
        shrink = max(1, math.prod(self._size) / _CHECKED_POSITIONS) ** (1 / len(axes))
        other = [2 if batch.step else 1]
        for position, (axis, given) in enumerate(zip(axes, self._size, strict=True)):
            count = max(axis.least, int(given / shrink) // (axis.step or 1))
            odd_count = count + 1 + count % 2 + 2 * position
            other.append(axis.step * odd_count + axis.offset)
        given_size = [(1, *self._size)] if shrink == 1 else []
        return list(dict.fromkeys([*given_size, tuple(other)]))


@contextmanager
def _tracing_at(size: Sequence[Any]) -> Iterator[None]:
    """At a size that is known, jaxseg's own layers can be written out as JAX's ops."""
    is_open = any(map(jax.export.is_symbolic_dim, size[1:]))
    with in_plain_form(), mesh_of_one_device(), is_naming(is_open):
        yield


def _around(extent: int, step: int) -> Extents:
    """An extent, and those that are whole steps above it. A count is at least 1, as in JAX."""
    if not step:
        return Extents(0, extent)
    offset = extent % step if extent >= step else extent - step
    return Extents(step, offset, (extent - offset) // step)


def _on_host(array: Any) -> np.ndarray:
    array = fetch(array) if isinstance(array, jax.Array) else np.asarray(array)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _results(network: FunctionalModel, tensors: Any, x: np.ndarray, train: bool) -> dict[Any, Any]:
    """The outputs and the tensors after a call, on one device."""

    def call(tensors: Any, x: jax.Array) -> dict[Any, Any]:
        outputs, after = network.call(tensors, [x], train, pads=False)
        results = {("output", name): y for name, y in outputs.named.items()}
        return results | {("tensor", name): array for name, array in after.items() if train}

    with (
        jax.set_mesh(None),
        jax.default_matmul_precision("highest"),
        in_plain_form(),
        mesh_of_one_device(),
    ):
        return jax.device_get(jax.jit(call)(tensors, x))


def _agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    tolerance = _TOLERANCE if expected.dtype.itemsize > 2 else 2**-5
    actual = actual.astype(np.float64)
    expected = expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, rtol=0, atol=tolerance * largest, equal_nan=True)
