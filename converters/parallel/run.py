"""One run of a program: sending its inputs, and fetching its outputs and its gradients."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
import torch

from jaxseg.converters.parallel import transfer
from jaxseg.converters.parallel.devices import Devices
from jaxseg.converters.parallel.listed_function import pack_name, stand_in_image
from jaxseg.converters.parallel.listing import Listing, Request
from jaxseg.converters.parallel.snapshots import Snapshots
from jaxseg.converters.parallel.tape import Tape
from jaxseg.engine.call import Call
from jaxseg.engine.memory import is_exhaustion
from jaxseg.engine.problem import Tensors
from jaxseg.engine.program import TILES
from jaxseg.errors import JaxsegError

T = TypeVar("T")


class Run:
    """The function that serves a request, with what it is given this time.

    Attributes:
        call: The engine's call of that function.
        residuals: What `forward` has left for `backward`. Without them, that runs it again.
    """

    def __init__(
        self, devices: Devices, tape: Tape, snapshots: Snapshots, request: Request
    ) -> None:
        self.request = request
        self.residuals: Any = None
        # The cotangent of each output that the loss does not use.
        self._zeros: list[np.ndarray] = []
        self._devices = devices
        self._tape = tape
        self._snapshots = snapshots
        with devices.in_use():
            self.listing = Listing(tape, snapshots, request)
            self.function = devices.function_for(self.listing, tape)
            self.call = self._new_call()

    def _new_call(self) -> Call:
        with self.function.running(has_new_programs=True):
            return self._devices.engine.call(self.function.problem)

    def forward(self, home: torch.device) -> dict[int, Any]:
        """The outputs by step. Small ones come as tensors, at `home`. Others stay put."""
        steps = list(self.request.outputs)
        with self._devices.in_use():
            apart, bundles = self._with_enough_memory(self._forward)
            outputs = dict(zip((steps[i] for i in self.function.apart), apart, strict=True))
            for name, positions in self.function.bundles.items():
                numbers = [steps[position] for position in positions]
                layouts = [self.request.outputs[number] for number in numbers]
                tensors = transfer.unpacked(bundles[name], layouts, home)
                outputs.update(zip(numbers, tensors, strict=True))
        return outputs

    def backward(self, cotangents: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """The gradients of the leaves, from those of some outputs. Both are by step."""
        if not self.function.problem.has_backward:
            return {}
        listing = self.listing
        leaves = self._tape.leaves
        with self._devices.in_use():
            pack_gradients, map_gradients = self._with_enough_memory(self._backward, cotangents)
            gradients = {}
            for position, array in zip(listing.varied_maps, map_gradients, strict=True):
                leaf = leaves[listing.maps[position]]
                gradient = transfer.to_torch(array, leaf.layout, leaf.device, is_map=True)
                gradients[listing.maps[position]] = gradient
            for position in listing.trained_packs:
                numbers = self._snapshots.members[listing.packs[position]]
                layouts = [leaves[number].layout for number in numbers]
                array = pack_gradients[pack_name(position)]
                tensors = transfer.unpacked(array, layouts, leaves[numbers[0]].device)
                gradients.update(zip(numbers, tensors, strict=True))
        return gradients

    def _with_enough_memory(self, work: Callable[..., T], *args: Any) -> T:
        """Whenever memory runs out, take the next way to save some, and do the work again."""
        while True:
            program = self.call.program
            try:
                with self.function.running(has_new_programs=not program.is_compiled):
                    return work(*args)
            except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
                if isinstance(error, JaxsegError) or not is_exhaustion(error):
                    raise
            self.residuals = None
            self._devices.use_less_memory(self.function, program)
            self.call = self._new_call()

    def _forward(self) -> tuple[list[Any], dict[str, Any]]:
        mesh = self.call.program.executables[0].mesh
        packs = [self._snapshots.packs[position] for position in self.listing.packs]
        tensors: Tensors = {
            pack_name(position): pack.on(mesh) for position, pack in enumerate(packs)
        }
        tensors |= self.function.number_arrays(self.listing.numbers)
        maps = [self._snapshots.maps[number] for number in self.listing.maps]
        maps = maps or [stand_in_image(self.listing.dims)]
        apart, bundles, residuals = self.call.forward(tensors, *maps)
        # A program runs in the background, and reports only now that its memory ran out.
        jax.block_until_ready((apart, bundles))
        self.residuals = residuals if self.function.problem.has_backward else None
        self._zeros = [np.broadcast_to(np.zeros((), y.dtype), y.shape) for y in apart]
        return apart, bundles

    def _backward(self, cotangents: Mapping[int, torch.Tensor]) -> tuple[Tensors, list[Any]]:
        if self.residuals is None:
            self._forward()
        steps = list(self.request.outputs)
        # In tiles, the host holds the cotangents.
        platform = "cpu" if self.call.program.level == TILES else self.function.runtime.platform
        arrays = []
        for position, zeros in zip(self.function.apart, self._zeros, strict=True):
            cotangent = cotangents.get(steps[position])
            if cotangent is None:
                arrays.append(zeros)
                continue
            is_map = zeros.ndim == self.listing.dims + 2
            if is_map:
                cotangent = cotangent.reshape(len(zeros), -1, *zeros.shape[1:-1])
            arrays.append(transfer.to_jax(cotangent, cotangent.dtype, platform, is_map))
        return jax.block_until_ready(self.call.backward(self.residuals, arrays))
