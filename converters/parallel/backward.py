"""A segment's backward pass, with the model's own part in it.

Hooks and the `backward` methods of Functions run now, as in PyTorch, but on activations. Each is
given a `GRADIENT` step, which stands for a gradient that is not computed yet. What it computes from
that joins the tape, as a `Rule`, and the program is chosen afterwards.

Code that reads a gradient's values, as `print(grad.norm())` does, needs them at once. A "probe"
gets them: a leaf of zeros is added to the step, and the gradient of that leaf is the step's.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from jaxseg.converters.capture.functionalize import Cell
from jaxseg.converters.parallel import torch_private
from jaxseg.converters.parallel.activation import Activation
from jaxseg.converters.parallel.autograd import SECOND_BACKWARD
from jaxseg.converters.parallel.listing import Request, Rule
from jaxseg.converters.parallel.recorder import Recorder
from jaxseg.converters.parallel.run import Run
from jaxseg.converters.parallel.segment import Segment
from jaxseg.converters.parallel.tape import GRADIENT, LEAF, Leaf, TapeStep, TensorLayout
from jaxseg.converters.parallel.taps import Tap


class BackwardPass:
    """One backward pass, from the gradients of some of a segment's steps to those of its leaves."""

    def __init__(self, segment: Segment, cotangents: Mapping[int, torch.Tensor]) -> None:
        self._segment = segment
        self._tape = segment.tape
        self._cotangents = cotangents
        self._rules: dict[int, Rule] = {}
        # For each `GRADIENT` step that is not computed yet, this has the step whose gradient it is.
        self._pending_gradients: dict[int, int] = {}
        self._reached: set[int] = set()

    def gradients(self) -> dict[int, torch.Tensor]:
        """Run the pass, and return the gradient of each leaf that it reaches, by step."""
        segment = self._segment
        try:
            self.follow_models_code()
            with torch_private.plain_pytorch():
                # The model's code may have kept something that it computed from a gradient.
                alive = [segment.number_of(activation.record) for activation in segment.alive()]
                has_new_steps = len(self._tape.steps) > self._forward_length
                needed = self._tape.upstream(alive) if has_new_steps else set()
                gradients = self._run(needed.intersection(self._pending_gradients))
                with segment.handler.devices.in_use():
                    segment.snapshots.take(needed)
        finally:
            self._finish()
        return {number: gradients[number] for number in gradients if number in self._reached}

    @property
    def _forward_length(self) -> int:
        assert self._segment.forward_length is not None
        return self._segment.forward_length

    def follow_models_code(self) -> None:
        """Find the steps that gradients reach, and run the code that waits at each."""
        segment = self._segment
        if not segment.taps and not segment.repeats:
            self._reached = self._tape.upstream(self._cotangents, by_gradient=True)
            return
        segment.backward_pass = self
        recorder = Recorder(segment)
        self._reached = set(self._cotangents)
        with recorder.recording():
            for number in reversed(range(self._forward_length)):
                if number in self._reached:
                    sources = self._visit(number, recorder)
                    self._reached.update(filter(segment.has_gradient, sources))
            for repeat in reversed(segment.repeats):
                if not self._reached.isdisjoint(repeat.steps):
                    repeat.call()
        segment.apply_writes()

    def _visit(self, number: int, recorder: Recorder) -> Iterable[int]:
        """Run a step's code, and give the steps that its gradient goes on to."""
        step = self._tape.steps[number]
        tap = self._segment.taps.get(number)
        if tap is None:
            return step.inputs
        if tap.is_spent:
            raise RuntimeError(SECOND_BACKWARD)
        reference = self._tape.add(GRADIENT, (), False)
        gradient_step = len(self._tape.steps) - 1
        self._pending_gradients[gradient_step] = number
        gradient: torch.Tensor = Activation.of(
            self._segment, Cell(reference), tap.layout, tap.device
        )
        for hook in list(tap.hooks.values()):
            changed = hook(gradient)
            gradient = gradient if changed is None else changed
        for observer in list(tap.observers.values()):
            observer(gradient.clone())
        pairs = [(number, gradient)]
        if tap.backward is not None:
            results = zip(step.inputs[1:], tap.backward(gradient), strict=True)
            pairs = [(source, result) for source, result in results if result is not None]
        with torch_private.without_torch_function():
            gradients = [(source, recorder.dispatcher.step_of(result)) for source, result in pairs]
        if gradients != [(number, gradient_step)]:
            # A rule may read another step's gradient, which a program does not have at hand.
            self._find(self._tape.upstream(result for _, result in gradients) - {gradient_step})
            self._rules[number] = Rule(gradient_step, gradients)
        if not torch_private.is_graph_retained() and tap.has_code:
            self._segment.taps[number] = Tap(tap.layout, tap.device, is_spent=True)
        return step.inputs if tap.backward is None else [source for source, _ in gradients]

    def find_gradients(self, numbers: Iterable[int]) -> None:
        """Compute the gradients that these steps depend on, since their values are to be read."""
        self._find(self._tape.upstream(numbers))

    def _find(self, steps: set[int]) -> None:
        """Compute the pending gradients among these steps."""
        if wanted := steps.intersection(self._pending_gradients):
            with torch_private.plain_pytorch():
                self._run(wanted)

    def request(self, probes: Mapping[int, int]) -> Request:
        """What the backward program must compute, with the rules so far and these probes."""
        outputs = {n: TensorLayout.of(self._cotangents[n]) for n in sorted(self._cotangents)}
        return Request(outputs, has_backward=True, rules=dict(self._rules), probes=probes)

    def _run(self, wanted: Iterable[int]) -> dict[int, torch.Tensor]:
        """Run a program, and return the leaves' gradients.

        Each of the `wanted` steps, which are pending gradients, becomes a leaf that holds its
        value.
        """
        segment = self._segment
        probes = {
            pending: self._probe(self._pending_gradients[pending]) for pending in sorted(wanted)
        }
        request = self.request(
            {self._pending_gradients[pending]: leaf for pending, leaf in probes.items()}
        )
        gradients = self._by_forward_run(request)
        if gradients is None:
            segment.run = None  # Its residuals would take the room of the new ones.
            gradients = segment.handler.prepare(segment, request).backward(self._cotangents)
        for pending, probe in probes.items():
            leaf = self._tape.leaves[probe]
            gradient = gradients.pop(probe)
            self._tape.steps[pending] = TapeStep(LEAF, (), False)
            self._tape.leaves[pending] = replace(leaf, tensor=gradient)
            segment.keep_result(pending, gradient)
            del self._pending_gradients[pending]
        return gradients

    def _by_forward_run(self, request: Request) -> dict[int, torch.Tensor] | None:
        """The gradients from the forward run's residuals, or None if those do not serve."""
        run: Run | None = self._segment.run
        if run is None or request.rules or request.probes:
            return None
        if not request.outputs.keys() <= run.request.outputs.keys():
            return None
        gradients = run.backward(self._cotangents)
        unused = run.request.outputs.keys() - request.outputs.keys()
        if not any(map(self._segment.has_gradient, unused)):
            return gradients
        # An unused output was given zeros, which turn an infinite derivative of its own into NaN.
        norm = torch.nn.utils.get_total_norm([g.to(self._segment.home) for g in gradients.values()])
        return gradients if norm.isfinite() else None

    def _probe(self, number: int) -> int:
        """Add a leaf of zeros to get the gradient of the step `number`. Returns its step."""
        tape = self._tape
        tap = self._segment.taps[number]
        zeros = torch.zeros((), dtype=tap.layout.dtype, device=tap.device).expand(tap.layout.shape)
        is_split = zeros.dim() == len(tape.image_shape or ())
        tape.leaves[len(tape.steps)] = Leaf(zeros, tap.layout, tap.device, is_split)
        return tape.add(LEAF, (), True).to  # type: ignore[return-value]

    def _finish(self) -> None:
        segment = self._segment
        segment.backward_pass = None
        segment.forget_tensors()
        if not torch_private.is_graph_retained():
            segment.has_had_backward = True
            segment.run = None
            segment.repeats = []
