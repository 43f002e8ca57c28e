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
from jaxseg.converters.parallel.program import Program
from jaxseg.converters.parallel.run import Run
from jaxseg.converters.parallel.segment import Segment
from jaxseg.engine.plan import Plan, gathers_in, tally
from jaxseg.engine.remat import LEVELS, REPEATED
from jaxseg.engine.tiled.program import TiledFunction, recorded
from jaxseg.errors import JaxsegError
from jaxseg.sharding.hlo import collectives


class _Planning(CallHandler):
    """Notes each program that a call needs."""

    def __init__(self, devices: Devices) -> None:
        super().__init__(devices)
        self.programs: list[Program] = []

    def prepare(self, segment: Segment, request: Request) -> Run:
        run = super().prepare(segment, request)
        self.programs.append(run.program)
        return run


def plan_call(
    devices: Devices, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Plan:
    """Nothing runs, unless the model reads a value. Of several programs, this is the largest's."""
    engine = _Planning(devices)
    copy = Copy(module)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    _move_back(copy)
    with torch.random.fork_rng(gpus):
        recorder, result, _ = engine.record(copy.module, copy.module, args, kwargs)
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
                engine.prepare(segment, request)
    if not engine.programs:
        raise JaxsegError(
            "This call has nothing to split. Give it (batch, channels, *spatial), in 2-D or 3-D."
        )
    program = max(engine.programs, key=lambda program: program.function.bytes_per_device)
    with devices.in_use(), program.running("planning"):
        return _described(program, [y.shape for y in nested.tensors(result).values()])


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


def _described(program: Program, shapes: Sequence[torch.Size]) -> Plan:
    function = program.function
    problem = program.problem
    if isinstance(function, TiledFunction):
        strategy = "tiles"
        reason = function.describe()
        host_bytes = function.host_bytes
        repeated = function.repeated
        executables = [function.executable]
    else:
        strategy = function.level if problem.has_backward else "whole"
        reason = LEVELS[function.level] if problem.has_backward else "it fits"
        host_bytes = 0
        repeated = REPEATED[function.level]
        executables = function.programs
    output = max(shapes, key=torch.Size.numel, default=torch.Size())
    is_image = len(output) == len(problem.maps[0].shape)
    return Plan(
        input_shape=tuple(problem.maps[0].shape),
        output_shape=(output[0], *output[2:], output[1]) if is_image else tuple(output),
        mesh=dict(function.executable.mesh.shape),
        strategy=strategy,
        reason=reason,
        bytes_per_device=function.bytes_per_device,
        budget=program.runtime.budget,
        host_bytes=host_bytes,
        collectives=tally([each for way in executables for each in collectives(way.measured)]),
        gathers=gathers_in(recorded(problem, program.runtime)[0].graph),
        halos=executables[0].halos,
        recomputed=repeated if problem.has_backward else None,
    )
