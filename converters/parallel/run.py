"""One run of a program: sending its inputs, and fetching its outputs and its gradients."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
import torch

from jaxseg.converters.parallel import transfer
from jaxseg.converters.parallel.devices import Devices
from jaxseg.converters.parallel.listing import Listing, Request
from jaxseg.converters.parallel.program import pack_name, stand_in_image
from jaxseg.converters.parallel.snapshots import Snapshots
from jaxseg.converters.parallel.tape import Tape
from jaxseg.engine.memory import is_exhaustion
from jaxseg.engine.tiled.program import TiledFunction
from jaxseg.errors import JaxsegError
from jaxseg.sharding.transfer import OnMesh

T = TypeVar("T")


class Run:
    """The program that serves a request, with what it is given this time.

    Attributes:
        residuals: What `forward` has left for `backward`. Without them, that runs it again.
    """

    def __init__(
        self, devices: Devices, tape: Tape, snapshots: Snapshots, request: Request
    ) -> None:
        self.request = request
        self.residuals: Any = None
        self._blanks: list[np.ndarray] = []
        self._devices = devices
        self._tape = tape
        self._snapshots = snapshots
        with devices.in_use():
            self.listing = Listing(tape, snapshots, request)
            self.program = devices.program_for(self.listing, tape)

    def forward(self, home: torch.device) -> dict[int, Any]:
        """The outputs by step. Small ones come as tensors, at `home`. Others stay put."""
        steps = list(self.request.outputs)
        with self._devices.in_use():
            apart, bundles = self._with_enough_memory(self._forward)
            outputs = dict(zip((steps[i] for i in self.program.apart), apart, strict=True))
            for name, positions in self.program.bundles.items():
                numbers = [steps[position] for position in positions]
                layouts = [self.request.outputs[number] for number in numbers]
                tensors = transfer.unpacked(bundles[name], layouts, home)
                outputs.update(zip(numbers, tensors, strict=True))
        return outputs

    def backward(self, cotangents: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """The gradients of the leaves, from those of some outputs. Both are by step."""
        if not self.program.problem.has_backward:
            return {}
        listing = self.listing
        leaves = self._tape.leaves
        with self._devices.in_use():
            of_packs, of_maps = self._with_enough_memory(self._backward, cotangents)
            gradients = {}
            for position, array in zip(listing.varied_maps, of_maps, strict=True):
                leaf = leaves[listing.maps[position]]
                gradient = transfer.to_torch(array, leaf.layout, leaf.device, is_map=True)
                gradients[listing.maps[position]] = gradient
            for position in listing.trained_packs:
                numbers = self._snapshots.members[listing.packs[position]]
                layouts = [leaves[number].layout for number in numbers]
                array = of_packs[pack_name(position)]
                tensors = transfer.unpacked(array, layouts, leaves[numbers[0]].device)
                gradients.update(zip(numbers, tensors, strict=True))
        return gradients

    def _with_enough_memory(self, work: Callable[..., T], *args: Any) -> T:
        """Whenever memory runs out, take the next way to save some, and do the work again."""
        while True:
            program = self.program
            try:
                with program.running(work.__name__):
                    return work(*args)
            except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
                if isinstance(error, JaxsegError) or not is_exhaustion(error):
                    raise
            self.residuals = None
            self.program = self._devices.smaller(program)

    def _forward(self) -> tuple[list[Any], dict[str, Any]]:
        program = self.program
        function = program.function
        packs = [self._snapshots.packs[position] for position in self.listing.packs]
        maps = [self._snapshots.maps[number] for number in self.listing.maps]
        maps = maps or [stand_in_image(self.listing.dims)]
        if isinstance(function, TiledFunction):
            arrays = [pack.array for pack in packs]
            maps = [np.asarray(x) for x in maps]
        else:
            arrays = [pack.on(function.mesh) for pack in packs]
        tensors = {pack_name(position): array for position, array in enumerate(arrays)}
        tensors |= program.number_arrays(self.listing.numbers)
        apart, bundles, residuals = function.forward(tensors, *maps)
        _wait_for([*apart, *bundles.values()])
        self.residuals = residuals if program.problem.has_backward else None
        self._blanks = [np.broadcast_to(np.zeros((), y.dtype), y.shape) for y in apart]
        return apart, bundles

    def _backward(self, cotangents: Mapping[int, torch.Tensor]) -> tuple[Any, list[Any]]:
        if self.residuals is None:
            self._forward()
        program = self.program
        steps = list(self.request.outputs)
        platform = (
            "cpu" if isinstance(program.function, TiledFunction) else program.runtime.platform
        )
        arriving = []
        for position, blank in zip(program.apart, self._blanks, strict=True):
            cotangent = cotangents.get(steps[position])
            if cotangent is None:
                arriving.append(blank)
                continue
            is_map = blank.ndim == self.listing.dims + 2
            if is_map:
                cotangent = cotangent.reshape(len(blank), -1, *blank.shape[1:-1])
            arriving.append(transfer.to_jax(cotangent, cotangent.dtype, platform, is_map))
        of_packs, of_maps = program.function.backward(self.residuals, arriving)
        _wait_for([*of_packs.values(), *of_maps])
        return of_packs, of_maps


def _wait_for(arrays: list[Any]) -> None:
    """A program runs in the background, and reports only now that its memory ran out."""
    jax.block_until_ready([array.data if isinstance(array, OnMesh) else array for array in arrays])
