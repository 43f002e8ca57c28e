"""One call of the sharded model, as a node of PyTorch's autograd graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import torch

from jaxseg.converters import nested, torch_private
from jaxseg.converters.parallel.checked import Checked
from jaxseg.converters.parallel.crossing import to_jax, to_torch
from jaxseg.errors import JaxsegError
from jaxseg.graph.results import Output
from jaxseg.runtime.budget import explaining_exhaustion
from jaxseg.runtime.function import WholeFunction
from jaxseg.tiling.function import TiledFunction

ADVICE = 'Give SpatialParallel a smaller budget, such as memory="8GiB", which recomputes more.'


@dataclass
class ShardedCall:
    """A compiled function, and what it is to be given this time.

    Attributes:
        held: The module's own tensors, by name.
        varied: The tensors that need a gradient, by name.
        varied_maps: The names of those that are split in space.
        channels_last: The names of those that are given channels-last.
    """

    checked: Checked
    program: WholeFunction | TiledFunction
    platform: str
    image: torch.Tensor
    held: Mapping[str, torch.Tensor]
    varied: Mapping[str, torch.Tensor]
    varied_maps: Sequence[str]
    channels_last: Sequence[str]

    def __call__(self, tensors: Mapping[str, Any], maps: Sequence[Any]) -> dict[str, torch.Tensor]:
        """The outputs, by name."""
        found = _Sharded.apply(self, (tensors, maps), *self.varied.values())
        return dict(zip(self.checked.graph.outputs, found, strict=True))


class _Sharded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: ShardedCall, given: Any, *varied: torch.Tensor) -> Any:
        tensors, maps = given
        if isinstance(call.program, TiledFunction):
            maps = [np.asarray(x) for x in maps]
        outputs, written, context.residuals = call.program.forward(tensors, *maps)
        for name, array in written.items():
            own = call.held[name]
            own.data.copy_(to_torch(array, tuple(own.shape), own.dtype, own.device, is_map=False))

        context.floats = torch.promote_types(call.image.dtype, torch.float32)
        slots = dict(nested.leaves(call.checked.template))
        results = {}
        for name in call.checked.graph.outputs:
            y = outputs[name]
            dtype = context.floats if slots[name].dtype.is_floating_point else slots[name].dtype
            results[name] = to_torch(y.data, y.shape, dtype, call.image.device, y.is_map)
        reached = call.checked.reached
        steady = (
            y for n, y in results.items() if call.varied.keys().isdisjoint(reached.get(n, ()))
        )
        context.mark_non_differentiable(*steady)
        context.set_materialize_grads(False)
        # Only their descriptions, so that neither the outputs nor the inputs are kept alive.
        context.outputs = {name: replace(y, data=_blank(y.data)) for name, y in outputs.items()}
        context.varied = {
            name: (tuple(x.shape), x.dtype, x.device) for name, x in call.varied.items()
        }
        context.call = replace(call, image=None, held={}, varied={})  # type: ignore[arg-type]
        return tuple(results.values())

    @staticmethod
    def backward(context: Any, *arriving: torch.Tensor | None) -> Any:
        call: ShardedCall = context.call
        if torch.is_grad_enabled():
            raise JaxsegError(
                "SpatialParallel has no double backward (create_graph=True). Compute that term "
                "with the unwrapped model, on a crop that fits."
            )
        if context.residuals is None:
            raise JaxsegError(
                "The backward pass has run already, and freed this call's activations. To run it "
                "twice, give the first retain_graph=True."
            )
        given = dict(zip(call.checked.graph.outputs, arriving, strict=True))
        with jax.enable_x64(context.floats == torch.float64), explaining_exhaustion(ADVICE):
            cotangents = {
                name: _cotangent(given[name], y, context.floats, call)
                for name, y in context.outputs.items()
            }
            gradients, of_maps = call.program.backward(context.residuals, cotangents)
            if not torch_private.is_graph_retained():
                context.residuals = None
            gradients = gradients | dict(zip(call.varied_maps, of_maps, strict=True))
            reached = [call.checked.reached[name] for name, g in given.items() if g is not None]
            found = [
                to_torch(gradients[name], shape, dtype, device, name in call.channels_last)
                if any(name in each for each in reached)
                else None
                for name, (shape, dtype, device) in context.varied.items()
            ]
        return None, None, *found


def _blank(array: Any) -> np.ndarray:
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def _cotangent(
    given: torch.Tensor | None, y: Output, floats: torch.dtype, call: ShardedCall
) -> Output:
    """`y` holds zeros, which serve for an output that the loss did not use."""
    if given is None:
        return y
    if y.is_map:
        given = given.reshape(y.shape[0], -1, *y.data.shape[1:-1])
    is_tiled = isinstance(call.program, TiledFunction)
    return replace(y, data=to_jax(given, floats, "cpu" if is_tiled else call.platform, y.is_map))
