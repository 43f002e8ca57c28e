"""Running the original PyTorch module, on the CPU, without changing it."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from jaxseg.converters import outputs
from jaxseg.converters.messages import gist
from jaxseg.display import by
from jaxseg.errors import JaxsegError

# Not square and not small where the model allows, so that capture mistakes no size for another.
_SIZES: dict[int, list[tuple[int, ...]]] = {
    2: [(192, 256), (256, 256), (224, 224), (384, 384), (512, 512), (572, 572)],
    3: [(64, 96, 128), (96, 96, 96), (128, 128, 128), (64, 64, 64)],
}
_MOST_CHANNELS = 16


def unwrap(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside `DataParallel`, `DistributedDataParallel` and `torch.compile`."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrap(inner)


def probe(shape: Sequence[int], low: float = -1.5, high: float = 2.0) -> torch.Tensor:
    """One input of shape `(channels, *spatial)`, with detail at every scale.

    Plain noise averages out before it reaches the deep levels, and would hide a fault there.
    """
    channels, *spatial = shape
    generator = np.random.default_rng(0)
    x = np.zeros(shape, np.float32)
    for cell in (1, 3, 7, 17, 41):
        coarse = generator.random([channels, *(n // cell + 1 for n in spatial)], np.float32)
        x += coarse[np.ix_(np.arange(channels), *(np.arange(n) // cell for n in spatial))]
    return torch.from_numpy(low + (high - low) * (x - x.min()) / max(np.ptp(x), 1e-6))[None]


@contextmanager
def borrowed(module: torch.nn.Module, train: bool, dtype: torch.dtype) -> Iterator[ExitStack]:
    """Set a module's mode, and give it copies of its tensors, on the CPU with floats as `dtype`.

    All is undone after, with whatever is added to the stack. A copy of the module would not do,
    because hooks that are closures go on using the original.
    """
    with ExitStack() as undo:
        for part in module.modules():
            # A forward pass may leave tensors in attributes, as spectral norm's does.
            for table in (vars(part), part._buffers):
                undo.callback(table.update, dict(table))
                undo.callback(table.clear)
        for tensor in (*module.parameters(), *module.buffers()):
            undo.callback(setattr, tensor, "data", tensor.data)
            kind = dtype if tensor.is_floating_point() else None
            tensor.data = tensor.data.to("cpu", kind, copy=True)
        # An exported program has one mode, and refuses to change it.
        with suppress(NotImplementedError):
            module.train(train)
        yield undo


def run(module: torch.nn.Module, x: torch.Tensor, gain: float = 1) -> Any:
    """The module's outputs in eval mode, in the type of `x`, with its parameters times `gain`."""
    with ExitStack() as stack, torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if isinstance(module, torch.jit.ScriptModule):
            module = copy.deepcopy(module).to("cpu", x.dtype).eval()
            # Profiling costs more than the one run that it would speed up.
            stack.enter_context(torch.jit.optimized_execution(False))
        else:
            stack.enter_context(borrowed(module, False, x.dtype))
        for parameter in module.parameters():
            parameter.data.mul_(gain)
        return module(x.clone())  # Some models scale their input in place.


def gives_probabilities(
    module: torch.nn.Module, shape: Sequence[int], output: str, values: torch.Tensor
) -> bool:
    """Whether an output that had these `values` is held to 0..1, by a sigmoid or anything else.

    An untrained network's logits may lie there by chance, but not once its parameters are negated.
    """

    def within(values: torch.Tensor) -> bool:
        return not ((values < -1e-6) | (values > 1 + 1e-6)).any()

    others = (outputs.select(run(module, probe(shape), gain), output) for gain in (-1, -2))
    return bool(values.isfinite().all()) and within(values) and all(map(within, others))


def first_run(module: torch.nn.Module, shape: Sequence[int] | None) -> tuple[tuple[int, ...], Any]:
    """An input shape that the module accepts, found by trial if not given, and its outputs."""
    if shape is not None and not _is_shape(shape):
        raise JaxsegError(
            f"The input shape {shape} is not channels and then 2 or 3 sizes, with no batch axis. "
            "Write it as in --input-shape 3x512x512 (in Python, input_shape=(3, 512, 512))."
        )
    shapes = _likely_shapes(module) if shape is None else [tuple(map(int, shape))]
    errors = []
    for trial in shapes:
        try:
            return trial, run(module, probe(trial))
        except Exception as error:  # The model's own code may raise anything.
            errors.append(error)
    raise JaxsegError(
        f"The model fails in PyTorch on an input of {by(shapes[0])}"
        f"{' and others' * (shape is None)} ({gist(errors[0])}). Give the channels and size of an "
        "input that it accepts: --input-shape 3x512x512 (in Python, input_shape)."
    ) from errors[0]


def _is_shape(shape: Sequence[Any]) -> bool:
    return len(shape) in (3, 4) and all(isinstance(n, int | np.integer) and n > 0 for n in shape)


def _likely_shapes(module: torch.nn.Module) -> list[tuple[int, ...]]:
    weights = (t for name, t in module.named_parameters() if "weight" in name)
    kernels = [tensor.shape for tensor in weights if tensor.dim() in (4, 5)]
    # The first convolution to be registered is usually, but not always, the first to run.
    likely = kernels[:1] + [shape for shape in kernels if shape[1] <= _MOST_CHANNELS]
    ranks = [len(shape) - 2 for shape in kernels] or [2, 3]
    inputs = [(shape[1], len(shape) - 2) for shape in likely[:4]]
    inputs += [(channels, rank) for rank in ranks for channels in (3, 1)]
    return [(channels, *size) for channels, rank in dict.fromkeys(inputs) for size in _SIZES[rank]]
