"""Checking a converted model's output against that of the original, in PyTorch.

The converted model runs as a user would run it, compiled and on the devices. It runs at another
size than it was captured at, where it allows one, so that a size which was baked in shows.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import jax
import numpy as np
import torch

from jaxseg._utils.formatting import format_shape, summarise_error
from jaxseg.aten import guards
from jaxseg.converters.capture import trial_sizes
from jaxseg.converters.capture.outputs import Head
from jaxseg.converters.capture.signature import Signature
from jaxseg.converters.checks import failures, reference
from jaxseg.converters.isolation.module_copy import Copy
from jaxseg.errors import JaxsegError, notice
from jaxseg.inference.runner import NetworkRunner
from jaxseg.models.base import Model
from jaxseg.models.imported import Imported

# These are a model's outputs by name, and a function that gives PyTorch's for an input.
OutputArrays = dict[str, np.ndarray]
Original = Callable[[torch.Tensor], OutputArrays]

TOLERANCE = 1e-4
# Where float32 itself cannot reach the tolerance, we may be this many times as far from the
# float64 answer as PyTorch is.
ROUNDING_FACTOR = 4


@dataclass(frozen=True)
class Check:
    """A comparison with PyTorch. `error` and `limit` are fractions of the largest output."""

    size: tuple[int, ...]
    devices: int
    error: float
    limit: float

    def __str__(self) -> str:
        return (
            f"at {format_shape(self.size)} on {self.devices} device(s): "
            f"error {self.error:.1e} of the largest output, limit {self.limit:.1e}"
        )


def verify(
    model: Model,
    module: torch.nn.Module,
    input_shape: Sequence[int],
    head: Head,
    devices: list[jax.Device],
    signature: Signature = reference.ONE_IMAGE,
) -> Check:
    """Compare a converted model with the module that it was made from.

    Args:
        model: The converted model, in eval mode.
        module: The PyTorch module.
        input_shape: The `(channels, *spatial)` that it was captured at.
        head: The module's output that the model keeps.
        devices: The devices to run the model on.
        signature: How the module is called.

    Returns:
        The comparison at the first size. Other code paths may be checked too.

    Raises:
        JaxsegError: They differ, or the module is not deterministic.
    """

    def outputs_of(copy: Copy, x: torch.Tensor) -> OutputArrays:
        outputs = head.kept(reference.call(copy, x, signature))
        # Beside its scores, a model's own choice of classes may fall either way at a tie.
        scores = {name: y for name, y in outputs.items() if y.is_floating_point()}
        return {name: _as_array(y, x.dim()).copy() for name, y in (scores or outputs).items()}

    def original(x: torch.Tensor) -> OutputArrays:
        return outputs_of(reference.prepared(module, False, x.dtype), x)

    def check_at(x: torch.Tensor, expected: OutputArrays) -> Check:
        inputs = [_as_array(tensor, x.dim()) for tensor in signature.inputs(x)]
        actual = NetworkRunner(model, devices).outputs(*inputs).named
        return compare(actual, expected, original, x, len(devices))

    channels, *traced = input_shape
    x, expected = _example(original, channels, _sizes(model, tuple(traced)))
    # A converted model remembers nothing between calls, so the module must not either.
    copy = reference.prepared(module, False, x.dtype)
    outputs_of(copy, x)
    if _error(outputs_of(copy, x), expected) > TOLERANCE:
        raise JaxsegError(
            "The PyTorch model gives different outputs for the same input in eval mode, so no "
            "conversion could agree with it. Turn off its dropout, its noise, or whatever it "
            "keeps from one call to the next."
        )
    check = check_at(x, expected)
    for size in _other_branches(model, x.shape[2:]):
        check_at(*_example(original, channels, [size]))
    if check.limit > 100 * TOLERANCE:
        notice(
            f"PyTorch's own float32 output is {check.limit / ROUNDING_FACTOR:.0e} from its float64 "
            "one, so the check is that loose. Compare a mask of your own too."
        )
    if not any(np.ptp(y, axis=tuple(range(y.ndim - 1))).any() for y in expected.values()):
        notice("The model's output is the same at every position, so the check proves little.")
    return check


def _other_branches(model: Model, checked: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """A size for each graph that has an op which was not compiled yet.

    Capture has run every graph in PyTorch, so only the lowerings are left to check.
    """
    if not isinstance(model, Imported):
        return
    mode = model.program.eval
    batch = model.fit_batch(1, checked)
    ops = [{node.op for node in graph.nodes if "." in node.op} for graph in mode.graphs]
    seen = set(ops[mode.graph_number((batch, *checked)) or 0])
    for path in mode.paths:
        if path.graph is not None and not ops[path.graph] <= seen:
            trials = trial_sizes.trials((batch, *model.traced_size), path.guards)
            trials = trials[guards.hold(path.guards, trials) & (trials[:, 0] == batch)]
            if len(trials) and trial_sizes.positions(trials[0]) <= trial_sizes.MOST_TO_RUN:
                seen |= ops[path.graph]
                yield tuple(trials[0, 1:].tolist())


def compare(
    actual: OutputArrays, expected: OutputArrays, original: Original, x: torch.Tensor, devices: int
) -> Check:
    """Raise unless `actual` is exact. `expected` is what `original` gave for `x`."""
    for name, y in expected.items():
        if actual[name].shape != y.shape:
            raise _differs(f"in shape: {actual[name].shape[1:]}, not {y.shape[1:]}")
    size = tuple(x.shape[2:])
    check = Check(size, devices, _error(actual, expected), TOLERANCE)
    if not check.error <= check.limit:
        with suppress(RuntimeError):  # Not every model runs in float64.
            precise = {name: y for name, y in original(x.double()).items() if name in expected}
            limit = max(TOLERANCE, ROUNDING_FACTOR * _error(expected, precise))
            check = Check(size, devices, _error(actual, precise), limit)
    if not check.error <= check.limit:
        raise _differs(str(check))
    return check


def _example(
    original: Original, channels: int, candidates: Iterable[tuple[int, ...]]
) -> tuple[torch.Tensor, OutputArrays]:
    """An input that both models accept, and PyTorch's output for it."""
    failure = ""
    for size in dict.fromkeys(candidates):
        try:
            # A model that takes a logarithm or a root needs positive values.
            for x in (reference.probe((channels, *size), *span) for span in ((), (0.1, 1.0))):
                expected = original(x)
                if all(np.isfinite(y).all() for y in expected.values()):
                    return x, expected
        except Exception as error:  # The model's own check of its input, of any type.
            failures.stop_if_out_of_memory(error)
            failure = summarise_error(error)
            continue
        failure = "its output has NaN or infinite values, as after training that diverged"
    raise JaxsegError(f"The model fails in PyTorch itself: {failure}. Try another checkpoint.")


def _sizes(model: Model, traced: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Sizes that the model allows, best first: unlike the traced one on each axis, odd, small."""

    def fit(size: Sequence[int]) -> tuple[int, ...]:
        with suppress(JaxsegError):
            return tuple(model.fit_size(tuple(size)))
        return traced

    # Each axis shrinks by another amount, and `| 1` makes it odd.
    smaller = fit([(int(0.6 * n) + 2 * axis) | 1 for axis, n in enumerate(traced)])
    other = fit([n + 1 if n == was else n for n, was in zip(smaller, traced, strict=True)])
    yield smaller if other == traced else other
    # PyTorch may refuse sizes that the graph takes.
    yield fit([n + 32 for n in traced])
    yield traced


def _as_array(tensor: torch.Tensor, rank: int) -> np.ndarray:
    """Channels-last, if it has as many axes as the image."""
    array = tensor.as_subclass(torch.Tensor).numpy()
    return np.moveaxis(array, 1, -1) if array.ndim == rank else array


def _error(actual: OutputArrays, expected: OutputArrays) -> float:
    """The error of the worst output, as a fraction of that output's largest value."""
    pairs = [(actual[name], y.astype(np.float64)) for name, y in expected.items() if y.size]
    return float(np.max([np.abs(a - y).max() / (np.abs(y).max() or 1) for a, y in pairs]))


def _differs(how: str) -> JaxsegError:
    return JaxsegError(
        f"The converted model differs from PyTorch ({how}), so it is not used. "
        f"{failures.ask_for_report()}"
    )
