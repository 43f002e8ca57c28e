"""The measurements of `benchmarks.gpu`. Each runs in a process of its own, and gives figures."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
import torch
import torch.nn.functional as F

import jaxseg
from benchmarks import references

Figures = dict[str, Any]
Size = tuple[int, ...]

TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_TIMED_RUNS = 7


def in_use(library: str) -> str:
    """The device that "jax" or "torch" really computes on."""
    if library == "jax":
        return jax.devices()[0].device_kind
    return torch.cuda.get_device_name() if TORCH_DEVICE == "cuda" else "cpu"


def _set_torch_precision(precision: str, tune: bool) -> Any:
    """Gives the context to run in. PyTorch's own default is tf32 for convolutions."""
    torch.backends.cudnn.allow_tf32 = precision != "float32"
    torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
    torch.backends.cudnn.benchmark = tune
    return torch.autocast(TORCH_DEVICE, torch.bfloat16, enabled=precision == "bfloat16")


def _channels_first(x: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(x).movedim(-1, 1).contiguous()


def _labels(x: np.ndarray) -> np.ndarray:
    return (x[..., 0] > 1).astype(np.int64)


def _error(actual: Any, expected: Any) -> float:
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def _torch_logits(x: np.ndarray) -> np.ndarray:
    module = references.in_torch(x.ndim - 2).to(TORCH_DEVICE)
    with torch.no_grad(), _set_torch_precision("float32", tune=False):
        logits = module(_channels_first(x).to(TORCH_DEVICE)).movedim(1, -1).cpu().numpy()
    torch.cuda.empty_cache()
    return logits


def _peak_bytes() -> int | None:
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def parity(size: Size, convert: bool = False, **options: Any) -> Figures:
    """A forward pass against PyTorch's in float32, with the memory that was planned and used."""
    x = references.example(size)
    if convert:
        example = (x.shape[-1], *(min(n, 64) for n in size))
        model = jaxseg.from_torch(references.in_torch(len(size)), example)
    else:
        model = references.in_jaxseg(len(size))
    predictor = jaxseg.Predictor(model, **options)
    plan = predictor.plan(x.shape)
    actual = predictor.logits(x)
    return {
        "strategy": plan.strategy,
        "planned": plan.bytes_per_device,
        "peak": _peak_bytes(),
        "error": _error(actual, _torch_logits(x)),
    }


def windows_parity(size: Size, window: Size) -> Figures:
    """Sliding windows that do not overlap, against PyTorch on each window."""
    x = references.example(size)
    model = references.in_jaxseg(len(size))
    model.recipe = jaxseg.recipe.Recipe(steps=(), window=jaxseg.recipe.Window(window, (0.0,)))
    expected = np.zeros(size, np.int64)
    for corner in itertools.product(*map(range, [0] * len(size), size, window)):
        inside = tuple(slice(start, start + n) for start, n in zip(corner, window, strict=True))
        expected[inside] = _torch_logits(x[(slice(None), *inside)])[0].argmax(-1)
    mask = jaxseg.Predictor(model).segment(x[0])
    return {"differing": float(np.mean(mask != expected))}


def training_parity(size: Size) -> Figures:
    """One SGD step against PyTorch's in float64, beside PyTorch's own float32 error."""
    x = references.example(size)
    model = references.in_jaxseg(len(size))
    jaxseg.fit(model, optax.sgd(1.0), [(x, _labels(x))], loss=jaxseg.losses.cross_entropy)
    _set_torch_precision("float32", tune=False)

    def gradient(dtype: torch.dtype) -> np.ndarray:
        module = references.in_torch(len(size)).to(TORCH_DEVICE, dtype).train()
        logits = module(_channels_first(x).to(TORCH_DEVICE, dtype))
        F.cross_entropy(logits, torch.from_numpy(_labels(x)).to(TORCH_DEVICE)).backward()
        return torch.cat([p.grad.flatten() for p in module.parameters()]).cpu().numpy()  # type: ignore[union-attr]

    after = jaxseg.to_torch(model)
    before = references.in_torch(len(size)).named_parameters()
    ours = torch.cat([(p.detach() - after[name]).flatten() for name, p in before]).numpy()
    expected = gradient(torch.float64)
    return {"error": _error(ours, expected), "own": _error(gradient(torch.float32), expected)}


def _timed(run: Callable[[], Any]) -> Figures:
    seconds = []
    for _ in range(1 + _TIMED_RUNS):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return {"first": seconds[0], "seconds": statistics.median(seconds[1:])}


def jaxseg_speed(size: Size, precision: str, train: bool = False) -> Figures:
    """From an array on the host to the logits, or the loss, on the host."""
    x = references.example(size)
    model = references.in_jaxseg(len(size))
    if not train:
        predictor = jaxseg.Predictor(model, precision=precision)
        return _timed(lambda: predictor.logits(x))
    asked_at = []
    labels = _labels(x).astype(np.int32)

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for _ in range(3 + _TIMED_RUNS):
            asked_at.append(time.perf_counter())
            yield x, labels

    loss = jaxseg.losses.cross_entropy
    jaxseg.fit(model, optax.adam(1e-3), batches(), loss=loss, precision=precision)
    gaps = np.diff(asked_at)
    return {"first": float(gaps[:2].sum()), "seconds": float(np.median(gaps[2:]))}


def torch_speed(
    size: Size, precision: str, train: bool = False, compile: bool = False, tune: bool = True
) -> Figures:
    """The same work in PyTorch. `tune` is `cudnn.benchmark`."""
    torch.compiler.reset()  # After a few compilations of one function, it would fall back to eager.
    torch.cuda.empty_cache()
    example = references.example(size)
    x = _channels_first(example)
    labels = torch.from_numpy(_labels(example))
    module = references.in_torch(len(size)).to(TORCH_DEVICE).train(train)
    optimizer = torch.optim.Adam(module.parameters(), 1e-3)
    network = torch.compile(module, dynamic=False) if compile else module
    autocast = _set_torch_precision(precision, tune)

    def forward() -> None:
        with torch.no_grad(), autocast:
            network(x.to(TORCH_DEVICE)).float().cpu()

    def step() -> None:
        optimizer.zero_grad()
        with autocast:
            loss = F.cross_entropy(network(x.to(TORCH_DEVICE)), labels.to(TORCH_DEVICE))
        loss.backward()
        optimizer.step()
        loss.item()

    return _timed(step if train else forward)
