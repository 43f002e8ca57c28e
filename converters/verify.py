"""Checking a converted model against the original, in PyTorch."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from jaxseg.converters import outputs, reference
from jaxseg.converters.messages import gist
from jaxseg.display import by
from jaxseg.errors import JaxsegError, notice
from jaxseg.inference.predictor import Predictor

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
            f"at {by(self.size)} on {self.devices} device(s): "
            f"error {self.error:.1e} of the largest output, limit {self.limit:.1e}"
        )


def verify(
    model: Any, module: torch.nn.Module, input_shape: Sequence[int], output: str, devices: list
) -> Check:
    """Compare `model` with the `module` it was made from at `input_shape`. Raise if they differ."""

    def original(x: torch.Tensor) -> np.ndarray:
        return _channels_last(outputs.select(reference.run(module, x), output))

    x, expected = _example(model, original, input_shape)
    size = tuple(x.shape[2:])
    actual = Predictor(model, devices).logits(_channels_last(x))
    if actual.shape != expected.shape:
        raise _differs(f"in shape: {actual.shape[1:]}, not {expected.shape[1:]}")
    check = Check(size, len(devices), _error(actual, expected), TOLERANCE)
    if not check.error <= check.limit:
        if _error(original(x), expected) > TOLERANCE:
            raise JaxsegError(
                "The PyTorch model gives different outputs for the same input in eval mode, so a "
                "conversion cannot be checked. Turn off its dropout or noise."
            )
        with suppress(RuntimeError):  # Not every model runs in float64.
            precise = original(x.double())
            limit = max(TOLERANCE, ROUNDING_FACTOR * _error(expected, precise))
            check = Check(size, len(devices), _error(actual, precise), limit)
    if not check.error <= check.limit:
        raise _differs(str(check))
    if check.limit > 100 * TOLERANCE:
        notice(
            f"PyTorch's own float32 output is {check.limit / ROUNDING_FACTOR:.0e} from its float64 "
            "one, so the check is that loose. Compare a mask of your own too."
        )
    if not np.ptp(expected, axis=tuple(range(expected.ndim - 1))).any():
        notice("The model's output is the same at every position, so the check proves little.")
    return check


def _example(
    model: Any, original: Any, input_shape: Sequence[int]
) -> tuple[torch.Tensor, np.ndarray]:
    """An input that both models accept, and PyTorch's output for it."""
    channels, *traced = input_shape
    failure = ""
    for size in dict.fromkeys(_sizes(model, tuple(traced))):
        try:
            # A model that takes a logarithm or a root needs positive values.
            for x in (reference.probe((channels, *size), *span) for span in ((), (0.1, 1.0))):
                if np.isfinite(expected := original(x)).all():
                    return x, expected
        except Exception as error:  # The model's own check of its input, of any type.
            failure = gist(error)
            continue
        failure = "its output has NaN or infinite values, as after training that diverged"
    raise JaxsegError(f"The model fails in PyTorch itself: {failure}. Try another checkpoint.")


def _sizes(model: Any, traced: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Sizes that the model allows, best first: unlike the traced one on each axis, odd, small."""

    def fit(size: Sequence[int]) -> tuple[int, ...]:
        with suppress(JaxsegError):
            return tuple(model.fit_size(tuple(size)))
        return traced

    smaller = fit([int(0.6 * n) + 2 * axis | 1 for axis, n in enumerate(traced)])
    other = fit([n + 1 if n == was else n for n, was in zip(smaller, traced, strict=True)])
    yield smaller if other == traced else other
    # PyTorch may refuse sizes that the graph takes.
    yield fit([n + 32 for n in traced])
    yield traced


def _channels_last(tensor: torch.Tensor) -> np.ndarray:
    return np.moveaxis(tensor.as_subclass(torch.Tensor).numpy(), 1, -1)


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    expected = expected.astype(np.float64)
    return float(np.abs(actual - expected).max() / (np.abs(expected).max() or 1))


def _differs(how: str) -> JaxsegError:
    return JaxsegError(
        f"The converted model differs from PyTorch ({how}), so it was not kept. If the model's "
        "code depends on the input's size or values, simplify that part. Otherwise this is a "
        "fault in jaxseg: please report it, with the model's code."
    )
