"""Which blocks of a model have a stand-in that has been seen to give the block's own answer."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from jaxseg.converters import nested
from jaxseg.converters.checks import failures, reference
from jaxseg.converters.compat.swin import STAND_INS, StandIn
from jaxseg.converters.isolation.randomness import seeded

# For each block that was compared: whether its stand-in agreed.
_verdicts: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def kind(part: nn.Module) -> tuple[str, str]:
    """The package and the class that own `forward`. A subclass that replaces it differs."""
    owner = next(each for each in type(part).__mro__ if "forward" in vars(each))
    return owner.__module__.partition(".")[0], owner.__name__


def find(module: nn.Module) -> dict[nn.Module, StandIn]:
    """The stand-ins that may be used."""
    return {part: stand_in for part in module.modules() if (stand_in := for_block(part))}


def for_block(block: nn.Module) -> StandIn | None:
    """A block's own stand-in, if it has one that may be used."""
    stand_in = STAND_INS.get(kind(block))
    if stand_in is not None and block not in _verdicts:
        _verdicts[block] = _agrees(block, stand_in)
    return stand_in if _verdicts.get(block) else None


def has_other_windows(module: nn.Module) -> bool:
    """Whether a Swin's window attention is left as it is, which export needs a fixed size for."""
    replaced = {part for block in find(module) for part in block.modules()}
    names = {type(part).__name__ for part in module.modules() if part not in replaced}
    is_swin = any("Swin" in type(part).__name__ for part in module.modules())
    return is_swin and any(
        "Attention" in name and ("Window" in name or "Swin" in name) for name in names
    )


def _maps(channels: int, window: Sequence[int]) -> list[torch.Tensor]:
    """Along each axis, sizes below a window, of one window, and of one and a part."""
    sizes = [
        [
            max(side + (-1, 0, side // 2 + 1)[(axis + turn) % 3], 1)
            for axis, side in enumerate(window)
        ]
        for turn in range(3)
    ]
    return [torch.randn(1, *size, channels) for size in sizes]


def _agrees(block: nn.Module, stand_in: StandIn) -> bool:
    def result(arguments: tuple[Any, ...], is_replaced: bool) -> torch.Tensor:
        # Each call has a new copy, because some blocks change their own window.
        copy = reference.prepared(block, False, torch.float32)
        if is_replaced:
            stand_in.install(copy.module)
        return next(iter(nested.tensors(copy.module(*arguments)).values()))

    try:
        with torch.no_grad(), seeded():
            trials = stand_in.trials(block, _maps)
            return all(reference.is_close(result(t, True), result(t, False)) for t in trials)
    except Exception as error:  # Another version of the library may fail in any way.
        failures.stop_if_out_of_memory(error)
        return False
