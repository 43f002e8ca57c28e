"""The plan of a call, from recording it on a copy of the module and compiling what that gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from jaxseg.converters import nested
from jaxseg.converters.isolation.module_copy import Copy
from jaxseg.converters.parallel import torch_private
from jaxseg.converters.parallel.activation import Activation
from jaxseg.converters.parallel.backward import BackwardPass
from jaxseg.converters.parallel.calls import CallHandler
from jaxseg.converters.parallel.devices import Devices
from jaxseg.converters.parallel.listing import Request
from jaxseg.converters.parallel.run import Run
from jaxseg.converters.parallel.segment import Segment
from jaxseg.engine.plan import Plan
from jaxseg.errors import JaxsegError


class _Planning(CallHandler):
    """Notes each program that a call needs."""

    def __init__(self, devices: Devices) -> None:
        super().__init__(devices)
        self.runs: list[Run] = []

    def prepare(self, segment: Segment, request: Request) -> Run:
        run = super().prepare(segment, request)
        self.runs.append(run)
        return run


def plan_call(
    devices: Devices, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Plan:
    """Nothing runs, unless the model reads a value. Of several programs, this is the largest's."""
    handler = _Planning(devices)
    copy = Copy(module)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    _move_back(copy)
    with torch.random.fork_rng(gpus):
        recorder, result, _ = handler.record(copy.module, copy.module, args, kwargs)
        segment = recorder.segment
        outputs = [y for y in nested.tensors(result).values() if isinstance(y, Activation)]
        request = segment.seal([y for y in outputs if y.record.segment is segment])[0]
        trained = {n: y for n, y in request.outputs.items() if segment.has_gradient(n)}
        if trained and not request.has_backward:
            request = _with_models_backward(segment, trained)
        else:
            request = segment.with_checks(request)
        if request.outputs:
            with torch_private.plain_pytorch():
                handler.prepare(segment, request)
    if not handler.runs:
        raise JaxsegError(
            "This call has nothing to split. Give it (batch, channels, *spatial), in 2-D or 3-D."
        )
    run = max(handler.runs, key=lambda run: run.call.program.bytes_per_device)
    shapes = [y.shape for y in nested.tensors(result).values()]
    output = tuple(max(shapes, key=torch.Size.numel, default=torch.Size()))
    if len(output) == run.function.problem.maps[0].ndim:
        output = (output[0], *output[2:], output[1])
    with devices.in_use(), run.function.running(has_new_programs=False):
        return Plan.of(run.call, output)


def _move_back(copy: Copy) -> None:
    """A copy's tensors are on the CPU. A call's program is the same only where theirs were."""
    for tensor in copy.instances(torch.Tensor):
        tensor.data = tensor.data.to(copy.original_of(tensor).device)


def _with_models_backward(segment: Segment, outputs: Mapping[int, Any]) -> Request:
    """Hooks and Functions are a part of the backward program, so they are recorded too."""
    zeros = {
        number: torch.zeros((), dtype=layout.dtype, device=segment.home).expand(layout.shape)
        for number, layout in outputs.items()
    }
    backward = BackwardPass(segment, zeros)
    with torch.no_grad():
        backward.follow_models_code()
    return backward.request(probes={})
