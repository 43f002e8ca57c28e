"""Running the original PyTorch module, on the CPU, without changing it.

Its outputs are the reference that every check compares with. This file also makes the inputs for
those runs, which are called probes, and finds an input shape if the user gave none.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch

from jaxseg._utils.formatting import format_shape, summarise_error
from jaxseg.converters.capture.signature import Signature
from jaxseg.converters.checks import failures
from jaxseg.converters.isolation.module_copy import Copy
from jaxseg.converters.isolation.randomness import seeded
from jaxseg.errors import JaxsegError

# These sizes are tried in order. The first is neither square nor small, so that capture mistakes no
# size for another.
_SIZES: dict[int, list[tuple[int, ...]]] = {
    2: [(192, 256), (256, 256), (224, 224), (384, 384), (512, 512), (572, 572)],
    3: [(64, 96, 128), (96, 96, 96), (128, 128, 128), (64, 64, 64)],
}
_MOST_CHANNELS = 16
ONE_IMAGE = Signature()


def unwrap(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside any `...Parallel` wrapper, and inside `torch.compile`."""
    wrappers = ("DataParallel", "DistributedDataParallel", "SpatialParallel")
    if any(kind.__name__ in wrappers for kind in type(module).__mro__):
        return unwrap(module.module)  # type: ignore[arg-type]
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrap(inner)


def probe(shape: Sequence[int], low: float = -1.5, high: float = 2.0) -> torch.Tensor:
    """A batch of one input of shape `(channels, *spatial)`, with detail at every scale.

    Plain noise averages out before it reaches the deep levels, and would hide a fault there.
    """
    channels, *spatial = shape
    generator = np.random.default_rng(0)
    x = np.zeros(shape, np.float32)
    for cell in (1, 3, 7, 17, 41):
        coarse = generator.random([channels, *(n // cell + 1 for n in spatial)], np.float32)
        x += coarse[np.ix_(np.arange(channels), *(np.arange(n) // cell for n in spatial))]
    x = low + (high - low) * (x - x.min()) / max(np.ptp(x), 1e-6)
    return torch.from_numpy(x)[None]


def probes(channels: int, size: Sequence[int], *span: float) -> torch.Tensor:
    """A batch of `(batch, *spatial)` whose examples differ in pattern and in level."""
    first = probe((channels, *size[1:]), *span)
    return torch.cat([first.roll(5 * n, -1) * (1 + n / 4) for n in range(size[0])])


def is_close(actual: torch.Tensor, expected: torch.Tensor, least: float = 0) -> bool:
    """Whether two tensors agree within 1e-4 of the largest value, or of `least` if that is more."""
    if actual.shape != expected.shape:
        return False
    actual = actual.detach().as_subclass(torch.Tensor)
    expected = expected.detach().as_subclass(torch.Tensor)
    if not expected.numel() or not expected.is_floating_point():
        return bool((actual == expected).all())
    largest = float(expected.abs().max())
    if math.isfinite(largest):
        return float((actual - expected).abs().max()) <= 1e-4 * max(largest, least)
    limit = 1e-4 * max(float(expected.nan_to_num(0, 0, 0).abs().max()), least)
    return torch.allclose(actual.to(expected.dtype), expected, 0, limit, equal_nan=True)


def are_close(actual: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> bool:
    """Whether two sets of outputs have the same names, and each pair `is_close`."""
    return list(actual) == list(expected) and all(map(is_close, actual.values(), expected.values()))


def all_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A module's tensors as they are now, under all their names."""
    return {
        **dict(plain_tensors(module)),
        **dict(module.named_buffers(remove_duplicate=False)),
        **dict(module.named_parameters(remove_duplicate=False)),
    }


def plain_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that a module holds in attributes, lists and dicts without registering them."""

    def search(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(value, torch.Tensor) and value.is_leaf and value.layout == torch.strided:
            yield name, value
        elif isinstance(value, list | tuple | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from search(f"{name}.{key}", item)

    seen = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    for prefix, submodule in module.named_modules():
        # A tensor's own attribute names it better than a list that also holds it.
        for key, value in sorted(
            vars(submodule).items(), key=lambda item: not torch.is_tensor(item[1])
        ):
            for name, tensor in search(f"{prefix}.{key}".lstrip("."), value):
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield name, tensor


@contextmanager
def default_modes() -> Iterator[None]:
    """Set aside the caller's inference mode, autocast and default device."""
    is_on_cpu = torch.get_default_device().type == "cpu"
    device = nullcontext() if is_on_cpu else torch.device("cpu")
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), device:
        yield


def prepared(module: torch.nn.Module, train: bool, dtype: torch.dtype) -> Copy:
    """A copy of a module to run, in a mode, and with its floats as `dtype`."""
    copy = Copy(module)
    for tensor in all_tensors(copy.module).values():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
    # An exported program has one mode, and refuses to change it.
    with suppress(NotImplementedError):
        copy.module.train(train)
    return copy


def run(
    module: torch.nn.Module,
    x: torch.Tensor,
    gain: float = 1,
    train: bool = False,
    signature: Signature = ONE_IMAGE,
) -> Any:
    """The module's outputs in the type of `x`, with its parameters times `gain`."""
    copy = prepared(module, train, x.dtype)
    if gain != 1:
        for parameter in copy.module.parameters():
            parameter.data = parameter.data * gain
    with seeded() if train else nullcontext():
        return call(copy, x, signature)


def call(copy: Copy, x: torch.Tensor, signature: Signature = ONE_IMAGE) -> Any:
    """The outputs of a prepared copy, which keeps whatever the call changes in it."""
    # TorchScript's profiling costs more than the one run that it would speed up.
    with torch.no_grad(), torch.jit.optimized_execution(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Some models scale their input in place.
        return signature.call(copy.module, signature.inputs(x.clone()))


def gives_probabilities(output_with_gain: Callable[[float], torch.Tensor]) -> bool:
    """Whether an output is held to 0..1, by a sigmoid or anything else.

    An untrained network's logits may lie there by chance, but not once its parameters are negated.
    """

    def within(values: torch.Tensor) -> bool:
        return not ((values < -1e-6) | (values > 1 + 1e-6)).any()

    values = output_with_gain(1)
    others = map(output_with_gain, (-1, -2))
    return bool(values.isfinite().all()) and within(values) and all(map(within, others))


def first_run(
    module: torch.nn.Module, shape: Sequence[int] | None, signature: Signature = ONE_IMAGE
) -> tuple[tuple[int, ...], Any]:
    """An input shape that the module accepts, found by trial if not given, and its outputs."""
    if shape is not None:
        check_shape(shape)
    shapes = _likely_shapes(module) if shape is None else [tuple(map(int, shape))]
    errors = []
    for trial in shapes:
        try:
            return trial, run(module, probe(trial), signature=signature)
        except Exception as error:  # The model's own code may raise anything.
            failures.stop_if_out_of_memory(error)
            errors.append(error)
    raise JaxsegError(
        f"The model fails in PyTorch on an input of {format_shape(shapes[0])}"
        f"{' and others' if shape is None else ''} ({summarise_error(errors[0])}). Give the "
        "channels and size of an input that it accepts: --input-shape 3x512x512 (in Python, "
        "input_shape)."
    ) from errors[0]


def check_shape(shape: Sequence[Any]) -> None:
    """Refuse an input shape that is not `(channels, *spatial)` in 2-D or 3-D."""
    is_positive = (isinstance(n, int | np.integer) and n > 0 for n in shape)
    if len(shape) not in (3, 4) or not all(is_positive):
        raise JaxsegError(
            f"The input shape {shape} is not channels and then 2 or 3 sizes, with no batch axis. "
            "Write it as in --input-shape 3x512x512 (in Python, input_shape=(3, 512, 512))."
        )


def _likely_shapes(module: torch.nn.Module) -> list[tuple[int, ...]]:
    """Input shapes to try, with the channels and the rank guessed from the module's kernels."""
    weights = (t for name, t in module.named_parameters() if "weight" in name)
    kernels = [tensor.shape for tensor in weights if tensor.dim() in (4, 5)]
    # The first convolution to be registered is usually, but not always, the first to run.
    likely = kernels[:1] + [shape for shape in kernels if shape[1] <= _MOST_CHANNELS]
    ranks = [len(shape) - 2 for shape in kernels] or [2, 3]
    inputs = [(shape[1], len(shape) - 2) for shape in likely[:4]]
    inputs += [(channels, rank) for rank in ranks for channels in (3, 1)]
    return [(channels, *size) for channels, rank in dict.fromkeys(inputs) for size in _SIZES[rank]]
