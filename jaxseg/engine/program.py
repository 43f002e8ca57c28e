"""What every way of running a problem has in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxseg.engine.executable import Executable
from jaxseg.engine.problem import Array, Tensors
from jaxseg.engine.remat import LEVELS, REPEATED
from jaxseg.engine.workload import Workload

# The level of a program that runs in tiles, beyond those of `remat.LEVELS`.
TILES = "tiles"


class Program:
    """One or more executables that together run a problem.

    Attributes:
        level: How much a backward pass recomputes: a key of `remat.LEVELS`, or `TILES`.
        executables: Those whose memory has been, or is to be, measured.
        reason: Why it was chosen, for the plan.
        host_bytes: The most that waits on the host between passes over tiles.
        is_compiled: Whether running it will compile nothing more.
    """

    def __init__(self, workload: Workload, level: str, executables: Sequence[Executable]) -> None:
        self.workload = workload
        self.level = level
        self.executables = executables
        self.reason = LEVELS.get(level, "")
        self.host_bytes = 0
        self.is_compiled = True

    @property
    def executable(self) -> Executable:
        """The one that needs most memory."""
        return max(self.executables, key=lambda executable: executable.bytes_per_device)

    @property
    def bytes_per_device(self) -> int:
        return self.executable.bytes_per_device

    @property
    def strategy(self) -> str:
        """How it runs, in the plan's one word."""
        return self.level if self.workload.problem.has_backward else "whole"

    @property
    def repeated(self) -> float:
        """The share of the convolutions' work that it does more than once."""
        return REPEATED[self.level]

    def fits(self, budget: float, is_likely: bool = False) -> bool:
        """A backward program comes last and is the larger, so that is asked first."""
        return all(each.fits(budget, is_likely) for each in reversed(self.executables))

    def forward(self, tensors: Mapping[str, Array], *maps: Any) -> tuple[Any, Any, Any]:
        """Run the function.

        Returns:
            Its outputs, its extras, and what `backward` needs. `transfer.to_host` fetches those of
            the first two that are still on the devices.
        """
        raise NotImplementedError

    def backward(self, saved: Any, cotangents: Any) -> tuple[Tensors, list[Any]]:
        """Compute the gradients.

        Args:
            saved: The third result of `forward`.
            cotangents: The gradient of the loss with respect to each output, in the same tree.

        Returns:
            The gradients of the trained tensors by name, and those of the varied maps.
        """
        raise NotImplementedError
