"""Temporary changes that let one capture of a model serve every size."""

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from jaxseg.converters.reference import borrowed


def _fastai_block(block: Any, undo: ExitStack) -> None:
    """It resizes only where sizes differ. Resizing to the same size changes nothing."""

    def always_resize(_: nn.Module, inputs: Any, up: torch.Tensor) -> torch.Tensor:
        return F.interpolate(up, block.hook.stored.shape[-2:], mode="nearest")

    undo.enter_context(block.shuf.register_forward_hook(always_resize))
    undo.callback(setattr, block.hook, "stored", block.hook.stored)


def _fastai_resize(layer: Any, undo: ExitStack) -> None:
    layer.forward = lambda x: F.interpolate(x, x.orig.shape[-2:], mode=layer.mode)


def _fastai_cast(layer: Any, undo: ExitStack) -> None:
    """Export cannot follow the change to fastai's tensor subclass."""
    layer.forward = lambda x: x


def _monai_upcat(block: Any, undo: ExitStack) -> None:
    """It pads by one where sizes differ, which is the same as padding by the difference."""
    skips: list[torch.Tensor] = []

    def pad_to_skip(_: nn.Module, inputs: Any, up: torch.Tensor) -> torch.Tensor:
        skip = skips.pop()
        if skip is None or not block.is_pad:
            return up
        gaps = [skip.shape[axis] - up.shape[axis] for axis in range(-1, 1 - up.dim(), -1)]
        return F.pad(up, [side for gap in gaps for side in (0, gap)], "replicate")

    def note_skip(_: nn.Module, args: Any, kwargs: Any) -> None:
        skips.append(args[1] if len(args) > 1 else kwargs["x_e"])

    undo.enter_context(block.register_forward_pre_hook(note_skip, with_kwargs=True))
    undo.enter_context(block.upsample.register_forward_hook(pad_to_skip))


def _smp_model(model: Any, undo: ExitStack) -> None:
    """smp skips its own size check during export, so the graph would lack those guards."""
    check = model.register_forward_pre_hook(lambda _, args: model.check_input_shape(args[0]))
    undo.enter_context(check)


def _torchvision_normalize(layer: Any, undo: ExitStack) -> None:
    """It looks at the values of `std` for zeros, which export cannot follow."""
    mean, std = (torch.as_tensor(v).reshape(-1, 1, 1) for v in (layer.mean, layer.std))
    layer.forward = lambda x: (x - mean) / std


class OpenSizes(TorchFunctionMode):
    """Rewrites two common idioms that would fix the input's size, or fail to export."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        pool = re.fullmatch(r"(avg|max)_pool([23])d", getattr(func, "__name__", ""))
        if pool and _covers(args[0].shape[-int(pool[2]) :], *args[1:], **kwargs):
            return getattr(F, f"adaptive_{pool[0]}")(args[0], 1)
        # As in F.pad(x, [gap // 2, ...]), where gap is torch.tensor([a size]).
        listed = args[0] if func is torch.tensor and not kwargs and args else None
        if isinstance(listed, list) and len(listed) == 1 and isinstance(listed[0], torch.SymInt):
            return listed[0]
        return func(*args, **kwargs)


def _covers(
    size: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, *rest: Any, **options: Any
) -> bool:
    """Whether a pool's window is the whole map at every size, so that the pool is a global one."""
    is_plain = not padding and not rest and options.get("dilation", 1) == 1
    if not is_plain or options.get("divisor_override") or options.get("return_indices"):
        return False
    sizes = kernel_size if isinstance(kernel_size, list | tuple) else ()
    return len(sizes) == len(size) and all(
        map(statically_known_true, map(operator.eq, sizes, size))
    )


_PATCHES: dict[tuple[str, str], Callable[[Any, ExitStack], None]] = {
    ("fastai", "UnetBlock"): _fastai_block,
    ("fastai", "ResizeToOrig"): _fastai_resize,
    ("fastai", "ToTensorBase"): _fastai_cast,
    ("torchvision", "Normalize"): _torchvision_normalize,
    ("monai", "UpCat"): _monai_upcat,
    ("segmentation_models_pytorch", "SegmentationModel"): _smp_model,
}


@contextmanager
def exportable(module: nn.Module, train: bool, dtype: torch.dtype) -> Iterator[ExitStack]:
    """Patch a module, set its mode and put its floats on the CPU as `dtype`. Then undo it all."""
    with borrowed(module, train, dtype) as undo:
        for part in module.modules():
            # By the class that owns `forward`: a subclass that replaces it has its own logic.
            owner = next(kind for kind in type(part).__mro__ if "forward" in vars(kind))
            if patch := _PATCHES.get((owner.__module__.partition(".")[0], owner.__name__)):
                patch(part, undo)
        yield undo
