"""The copies of a tape's leaves that its programs are given."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from jaxseg.converters.parallel import transfer
from jaxseg.converters.parallel.tape import Tape
from jaxseg.converters.parallel.transfer import Pack


class Snapshots:
    """Leaves as they were when a step read them, whatever an optimiser does to them afterwards.

    Attributes:
        maps: The channels-last array of each leaf that is sharded, by step.
        packs: All the other leaves. Trained weights, frozen ones and the rest change at different
            times, so they are packed apart.
        members: The steps of the leaves in each pack.
        places: For each of those steps, the number of its pack and its position there.
    """

    def __init__(self, tape: Tape, platform: str, earlier: Sequence[Pack]) -> None:
        """Start empty. A pack that equals one of the `earlier` ones will not be sent again."""
        self._tape = tape
        self._platform = platform
        self._earlier = earlier
        self.maps: dict[int, Any] = {}
        self.packs: list[Pack] = []
        self.members: list[list[int]] = []
        self.places: dict[int, tuple[int, int]] = {}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.packs, *self.maps.values()))

    @torch.no_grad()
    def take(self, numbers: Iterable[int]) -> None:
        """Copy the leaves among these steps, unless they have been."""
        tape = self._tape
        groups: dict[Any, dict[int, torch.Tensor]] = {}
        for number in sorted(tape.leaves.keys() & numbers):
            leaf = tape.leaves[number]
            tensor = leaf.tensor
            if tensor is None or number in self.maps or number in self.places:
                continue
            if leaf.is_split:
                self.maps[number] = self._map(tensor)
                continue
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            kind = leaf.layout.dtype, leaf.device, tape.steps[number].requires_grad, is_parameter
            groups.setdefault(kind, {})[number] = tensor
        for tensors in groups.values():
            self.places |= {number: (len(self.packs), i) for i, number in enumerate(tensors)}
            self.members.append(list(tensors))
            pack = Pack(list(tensors.values()), self._platform)
            self.packs.append(next(filter(pack.holds_the_same, self._earlier), pack))

    def forget_earlier(self) -> None:
        self._earlier = ()

    def _map(self, tensor: torch.Tensor) -> jax.Array | np.ndarray:
        """A copy of a sharded leaf. Labels have no axis of channels, and are given one."""
        assert self._tape.image_shape is not None
        if tensor.dim() < len(self._tape.image_shape):
            tensor = tensor.unsqueeze(1)
        dtype = transfer.narrowest_type(tensor)
        return transfer.to_jax(tensor, dtype, self._platform, is_map=True)
