"""Comparing training steps of a captured graph with the module's own, both in PyTorch.

Both take the same steps, with the same random numbers. After each, their buffers, outputs and
gradients must agree. If they do not, the model is stored as one that cannot be trained, with a
message that names the line at fault.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from jaxseg._utils.formatting import summarise_error
from jaxseg.aten.schema import StoredGraph
from jaxseg.converters import source_lines
from jaxseg.converters.capture.export import Subject
from jaxseg.converters.checks import failures, reference
from jaxseg.converters.checks.replay import TorchTensors, replay
from jaxseg.converters.isolation import randomness
from jaxseg.converters.isolation.randomness import seeded

# These are the sizes of the output's gradient in each step. Gradient clipping shows at one, and
# gradient noise at the other.
_SCALES = (1e-3, 1e3)
# Scaling the output's gradient by this changes how the others round, and nothing else that shows.
_NUDGE = 1 + 2**-20
# This step number is late in any schedule, and a multiple of every usual period.
_LATE = 720_720_000


@dataclass(frozen=True)
class StepResult:
    """What one training step leaves. A parameter or an input that got no gradient has None."""

    outputs: TorchTensors
    gradients: dict[str, torch.Tensor | None]
    tensors: TorchTensors


@dataclass(frozen=True)
class Verdict:
    """How a graph differs from its module, if it does, and what else the steps showed.

    Attributes:
        difference: What differs, and at which line. None if they agree.
        frozen: The parameters that have `requires_grad=False`.
        unreached: The parameters that got no gradient in any step.
        has_failed: Whether a step raised an error, so that there was nothing to compare.
        is_our_fault: Whether the error came from the graph or the comparison, and not the module.
        remedy: What the user can do about the difference.
    """

    difference: str | None = None
    frozen: tuple[str, ...] = ()
    unreached: tuple[str, ...] = ()
    has_failed: bool = False
    is_our_fault: bool = False
    remedy: str = "Rewrite that with plain tensor ops"


def compare(subject: Subject, graph: StoredGraph, size: Sequence[int]) -> Verdict:
    """Take the same steps in both. A step that fails is a difference too."""
    try:
        return _compare(subject, graph, size)
    except Exception as error:  # A graph that is wrong may fail in any op.
        failures.stop_if_out_of_memory(error)
        difference = f"jaxseg could not repeat its training step ({summarise_error(error)})"
        return Verdict(difference, has_failed=True, is_our_fault=True)


def _compare(subject: Subject, graph: StoredGraph, size: Sequence[int]) -> Verdict:
    """Compare in float32. If they differ, rounding may be the cause, so float64 decides."""
    x = subject.example(size)
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        # A model that takes a logarithm or a root needs positive values.
        try:
            is_finite = subject.head.of(subject.run(x)).isfinite().all()
        except Exception as error:  # The model's own code may raise anything.
            return Verdict(failure(error), has_failed=True)
        if not is_finite:
            x = reference.probes(subject.channels, size, 0.1, 1.0).to(x.dtype)
        verdict = _Comparison(subject, graph, x)()
        if verdict.difference and not verdict.has_failed:
            # Not every model runs in float64.
            with suppress(RuntimeError), _DrawingIn(subject.dtype):
                precise = _Comparison(subject, graph, x.double())()
                verdict = verdict if precise.has_failed else precise
    return verdict


class _DrawingIn(TorchFunctionMode):
    """Makes a module in float64 draw its random numbers in `dtype`, as its graph does."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.rand, torch.randn) and kwargs.get("dtype") == torch.float64:
            return func(*args, **{**kwargs, "dtype": self.dtype}).double()
        return func(*args, **kwargs)


class _Comparison:
    """One comparison, on the input `x`, of a graph with a fresh copy of the module."""

    def __init__(self, subject: Subject, graph: StoredGraph, x: torch.Tensor) -> None:
        self.subject = subject
        self.graph = graph
        self.x = x
        self.copy = reference.prepared(subject.module, subject.train, x.dtype)
        self.module = self.copy.module
        self.module_generators = self.copy.instances(randomness.PYTHON_GENERATORS)
        self.written = {node.writes for node in graph.nodes}
        kinds = subject.tensors.kinds
        self.parameters = [name for name in kinds if kinds[name] == "parameter"]

    def __call__(self) -> Verdict:
        tensors = self.subject.tensors.in_torch(self.x.dtype)
        unreached = set(self.parameters)
        before = self._attributes()
        for step, scale in enumerate(self._steps(before)):
            with seeded(step):
                generators = self._generators()
                try:
                    expected = self._module_step(scale)
                except Exception as error:  # The model's own code may raise anything.
                    return Verdict(failure(error), has_failed=True)
                if self._generators() != generators:
                    return self._python_randomness()
            actual = self._graph_step(tensors, scale, step)
            nudged = partial(self._graph_step, tensors, scale * _NUDGE, step)
            module_tensors = self._module_tensors()
            frozen = tuple(
                name for name in self.parameters if not module_tensors[name].requires_grad
            )
            if difference := self._difference(actual, expected, frozen, nudged):
                remark = self._python_state_remark(before) if step else ""
                return Verdict(difference + remark, frozen)
            tensors = actual.tensors
            # The module gives a frozen parameter no gradient, so the graph decides for those.
            deciding = {name: actual if name in frozen else expected for name in unreached}
            unreached = {
                name for name, result in deciding.items() if result.gradients[name] is None
            }
        return Verdict(None, frozen, tuple(name for name in self.parameters if name in unreached))

    def _steps(self, before: Mapping[Any, Any]) -> Iterator[float]:
        """The scale of each step.

        If the module counts its steps in Python, its counters are then moved far ahead for two more
        steps, in case it changes its behaviour late in training.
        """
        yield from _SCALES
        counters = [key for key in self._changed(before) if _is_number(before.get(key))]
        for prefix, name in counters:
            submodule = self.module.get_submodule(prefix)
            start = before[prefix, name]
            stride = (getattr(submodule, name) - start) / len(_SCALES)
            setattr(submodule, name, type(start)(start + stride * (_LATE - 1)))
        yield from _SCALES if counters else ()

    def _module_tensors(self) -> TorchTensors:
        return reference.all_tensors(self.module)

    def _fingerprint_of(self, name: str) -> Any:
        """The fingerprint of one of the module's tensors.

        This runs at every line of the model, so it searches only if the tensor is in a list.
        """
        with suppress(AttributeError):
            return _fingerprint(attrgetter(name)(self.module))
        return _fingerprint(self._module_tensors().get(name))

    def _module_step(self, scale: float) -> StepResult:
        """Take one step with the module, backpropagating a gradient of this scale."""
        for name, tensor in self._module_tensors().items():
            if not tensor.is_leaf:  # A buffer that was updated with autograd on.
                prefix, _, key = name.rpartition(".")
                setattr(self.module.get_submodule(prefix), key, tensor.detach())
            elif tensor.requires_grad:
                tensor.grad = None
        inputs = self._inputs()
        outputs = self.subject.head.kept(self.subject.signature.call(self.module, inputs))
        _backward(outputs, scale)
        module_tensors = self._module_tensors()
        gradients = {name: module_tensors[name].grad for name in self.parameters}
        kinds = self.subject.tensors.kinds
        tensors = {
            name: module_tensors[name].detach().clone() for name in module_tensors if name in kinds
        }
        return StepResult(_detached(outputs), gradients, tensors)

    def _graph_step(self, tensors: TorchTensors, scale: float, seed: int) -> StepResult:
        """Take the same step with the graph, starting from these tensors."""
        leaves = {
            name: tensors[name].detach().requires_grad_()
            for name in self._float_parameters(tensors)
        }
        with seeded(seed):
            outputs, updated = replay(self.graph, self._inputs(), tensors | leaves)
            _backward(outputs, scale)
        gradients = {
            name: leaves[name].grad if name in leaves else None for name in self.parameters
        }
        return StepResult(_detached(outputs), gradients, _detached(updated))

    def _inputs(self) -> list[torch.Tensor]:
        """Fresh copies, which the model may write to."""
        return self.subject.signature.inputs(self.x.clone())

    def _float_parameters(self, tensors: TorchTensors) -> list[str]:
        return [name for name in self.parameters if tensors[name].is_floating_point()]

    def _difference(
        self,
        actual: StepResult,
        expected: StepResult,
        frozen: Sequence[str],
        nudged: Callable[[], StepResult],
    ) -> str | None:
        """The first way in which two steps differ, if any.

        `nudged` takes the graph's step again with other rounding, to show how large that is.
        """
        for name, tensor in expected.tensors.items():
            # One that has changed its shape is a cache. If it matters, the next step differs.
            is_cache = actual.tensors[name].shape != tensor.shape
            if not is_cache and not reference.is_close(actual.tensors[name], tensor):
                line = self._line_that_changes(partial(self._fingerprint_of, name))
                return f"{name} is updated differently, at {line or self._last_use([name])[1]}"
        for name, ref in self.graph.outputs.items():
            if not reference.is_close(actual.outputs[name], expected.outputs[name]):
                return f"{f'the output {name}'.strip()} differs, at {self._last_use([ref.to])[1]}"
        present = [g.nan_to_num(0, 0, 0) for g in expected.gradients.values() if g is not None]
        # A gradient that is zero in theory, such as a bias's before a norm, is rounding alone.
        least = 1e-3 * max((float(g.abs().max()) for g in present if g.numel()), default=0)

        def agrees(name: str) -> bool:
            pair = [g for g in (actual.gradients[name], expected.gradients[name]) if g is not None]
            if len(pair) == 1:
                pair.append(torch.zeros_like(pair[0]))
            return not pair or reference.is_close(pair[0], pair[1], least)

        wrong = [n for n in self.parameters if n not in frozen and not agrees(n)]
        if wrong and self.x.dtype != torch.float64:
            # This often spares the steps in float64, in which 3-D convolutions take minutes.
            steps = (actual, nudged(), expected)
            wrong = [n for n in wrong if not _is_rounding(*(s.gradients[n] for s in steps))]
        if not wrong:
            return None
        name, line = self._last_use(wrong)
        return f"the gradient of {name} differs, at or after {line}"

    def _last_use(self, names: Sequence[Any]) -> tuple[Any, str]:
        """The one of these values that is read last, and where.

        The backward pass meets that one first, so it is the nearest to the fault.
        """
        line = source_lines.of_function(type(self.module).forward)
        for number, node in reversed(list(enumerate(self.graph.nodes))):
            for name in names:
                if name in (number, *node.reads) and node.at:
                    return name, node.at
        return names[-1], line

    def _attributes(self) -> dict[tuple[str, str], Any]:
        """Fingerprints of the module's numbers and tensors that the graph never writes."""
        return {
            (prefix, name): _fingerprint(value)
            for prefix, submodule in self.module.named_modules()
            for name, value in {
                **vars(submodule),
                **dict(submodule.named_buffers(recurse=False)),
            }.items()
            if isinstance(value, int | float | torch.Tensor)
            and f"{prefix}.{name}".lstrip(".") not in self.written
        }

    def _changed(self, before: Mapping[Any, Any]) -> list[tuple[str, str]]:
        return [key for key, now in self._attributes().items() if now != before.get(key)]

    def _python_state_remark(self, before: Mapping[Any, Any]) -> str:
        """A remark on what the module remembers from one step to the next, outside its buffers."""
        changed = sorted(self._changed(before), key=lambda key: not _is_number(before.get(key)))
        if not changed:
            return ""
        prefix, name = changed[0]
        submodule = self.module.get_submodule(prefix)
        line = self._line_that_changes(lambda: _fingerprint(getattr(submodule, name)))
        path = f"{prefix}.{name}".lstrip(".")
        return (
            f". The model changes {path} at {line or 'each step'}, "
            "which a graph can follow only in a buffer that has its shape from the start"
        )

    def _generators(self) -> list[bytes]:
        return randomness.python_state(self.module_generators)

    def _python_randomness(self) -> Verdict:
        line = self._line_that_changes(self._generators)
        difference = f"the output depends on Python's or NumPy's random numbers, at {line}"
        return Verdict(difference, remedy="Use torch.rand there")

    def _line_that_changes(self, snapshot: Callable[[], Any]) -> str:
        """Take another step, and give the model's first line at which `snapshot()` changes."""
        with seeded(), source_lines.changing(snapshot) as lines, suppress(Exception):
            self._module_step(1.0)
        return next(iter(lines), "")


def _backward(outputs: TorchTensors, scale: float) -> None:
    """Backpropagate a fixed random gradient of this scale from the outputs."""
    generator = torch.Generator().manual_seed(0)
    differentiable = [y for y in outputs.values() if y.requires_grad]
    gradients = [
        torch.randn(y.shape, generator=generator).to(y.dtype) * scale for y in differentiable
    ]
    torch.autograd.backward(differentiable, gradients)


def _is_rounding(
    actual: torch.Tensor | None, nudged: torch.Tensor | None, expected: torch.Tensor | None
) -> bool:
    """Whether a gradient is about as near to the expected one as to itself, rounded otherwise."""
    if actual is None or nudged is None or expected is None:
        return False
    return bool((actual - expected).abs().max() <= 4 * (actual - nudged).abs().max())


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _detached(tensors: TorchTensors) -> TorchTensors:
    return {name: tensor.detach() for name, tensor in tensors.items()}


def _fingerprint(value: Any) -> Any:
    """A cheap summary of a value, which changes when the value does."""
    if isinstance(value, torch.Tensor):
        return value.shape, float(value.detach().double().nan_to_num().abs().sum())
    return value


def failure(error: Exception) -> str:
    """A step that the module itself could not take, as a difference."""
    failures.stop_if_out_of_memory(error)
    return f"a training step fails at {source_lines.of_error(error)} ({summarise_error(error)})"
