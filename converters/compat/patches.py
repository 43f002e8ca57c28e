"""Changes to a copy of a model that let one capture serve every size.

Each patch takes a layer of another library, and rewrites what export could not follow, or what
would fix the size, as code that computes the same. A patch that changes a library, and not the
copy, puts its undoing on the stack that it is given.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from jaxseg.converters.capture.custom_ops import record_opaque_call
from jaxseg.converters.checks import reference
from jaxseg.converters.compat import registry
from jaxseg.converters.isolation.module_copy import Copy
from jaxseg.converters.isolation.threads import replaced_here


def _fastai_block(block: Any, undo: ExitStack) -> None:
    """Always resize. The block does so only where sizes differ, but else it changes nothing."""

    def always_resize(_: nn.Module, inputs: Any, up: torch.Tensor) -> torch.Tensor:
        return F.interpolate(up, block.hook.stored.shape[-2:], mode="nearest")

    block.shuf.register_forward_hook(always_resize)


def _fastai_resize(layer: Any, undo: ExitStack) -> None:
    """Always resize to the input's size, for the same reason."""
    layer.forward = lambda x: F.interpolate(x, x.orig.shape[-2:], mode=layer.mode)


def _fastai_cast(layer: Any, undo: ExitStack) -> None:
    """Skip the cast to fastai's tensor subclass, which export cannot follow."""
    layer.forward = lambda x: x


def _monai_upcat(block: Any, undo: ExitStack) -> None:
    """Pad by the difference in size, which is the same as the block's one where sizes differ."""
    skips: list[torch.Tensor] = []

    def pad_to_skip(_: nn.Module, inputs: Any, up: torch.Tensor) -> torch.Tensor:
        skip = skips.pop()
        if skip is None or not block.is_pad:
            return up
        gaps = [skip.shape[axis] - up.shape[axis] for axis in range(-1, 1 - up.dim(), -1)]
        return F.pad(up, [side for gap in gaps for side in (0, gap)], "replicate")

    def note_skip(_: nn.Module, args: Any, kwargs: Any) -> None:
        skips.append(args[1] if len(args) > 1 else kwargs["x_e"])

    block.register_forward_pre_hook(note_skip, with_kwargs=True)
    block.upsample.register_forward_hook(pad_to_skip)


def _monai_swin(model: Any, undo: ExitStack) -> None:
    """Check the input's size in plain Python. The model does it in NumPy, which fixes the size."""
    original_check = model._check_input_size

    def check(size: Any) -> None:
        if any(extent % model.patch_size**5 for extent in size):
            original_check([1] * len(size))  # So that the error comes from the model's own line.

    model._check_input_size = check


def _timm_positions(model: Any, undo: ExitStack) -> None:
    """Always resize the position embeddings. timm skips that only where it changes nothing."""
    if not model.dynamic_img_size or len(set(model.patch_embed.grid_size)) > 1:
        return

    def resized(table: Any, new_size: Any, old_size: Any, num_prefix_tokens: int) -> torch.Tensor:
        tokens = table[:, :num_prefix_tokens]
        cells = table[:, num_prefix_tokens:]
        grid = cells.unflatten(1, old_size).movedim(-1, 1)
        grid = F.interpolate(grid, new_size, mode="bicubic", antialias=True)
        return torch.cat([tokens, grid.movedim(1, -1).flatten(1, 2)], 1)

    library = sys.modules["timm.models.vision_transformer"]
    undo.enter_context(replaced_here(library, "resample_abs_pos_embed", resized))


def _smp_model(model: Any, undo: ExitStack) -> None:
    """Run smp's size check, which it skips during export, so that the graph has those guards."""
    model.register_forward_pre_hook(lambda _, args: model.check_input_shape(args[0]))


def _same_padding(layer: Any, undo: ExitStack) -> None:
    """Compute TensorFlow's padding without the branch that transformers takes on each axis."""

    def padded(x: torch.Tensor, conv: Any) -> torch.Tensor:
        shape = list(x.shape)
        amounts = []
        for axis in (-1, -2):
            stride = conv.stride[axis]
            dilation = conv.dilation[axis]
            last = (shape[axis] - 1) // stride * stride
            total = last + conv.kernel_size[axis] - shape[axis]
            amounts += [total // 2 * dilation, (total - total // 2) * dilation]
            shape[axis] += total * dilation
        return record_opaque_call("constant_pad_nd.default", x, [x, amounts, 0], shape)

    library = sys.modules[type(layer).__module__]
    undo.enter_context(replaced_here(library, "apply_tf_padding", padded))


def _torchvision_normalize(layer: Any, undo: ExitStack) -> None:
    """Skip the search for zeros in `std`, which export cannot follow."""
    mean = torch.as_tensor(layer.mean).reshape(-1, 1, 1)
    std = torch.as_tensor(layer.std).reshape(-1, 1, 1)
    layer.forward = lambda x: (x - mean) / std


def _cumulative_batch_norm(layer: Any, undo: ExitStack) -> None:
    """Keep the count of batches a tensor. With `momentum=None`, PyTorch reads it in Python."""
    if layer.momentum is not None or not (layer.training and layer.track_running_stats):
        return

    def forward(x: torch.Tensor) -> torch.Tensor:
        mean = torch.zeros_like(layer.running_mean)
        variance = torch.ones_like(layer.running_var)
        y = F.batch_norm(x, mean, variance, layer.weight, layer.bias, True, 1.0, layer.eps)
        weight = 1 / layer.num_batches_tracked.add_(1).to(mean.dtype)
        layer.running_mean.lerp_(mean, weight)
        layer.running_var.lerp_(variance, weight)
        return y

    layer.forward = forward


# The keys are those of `registry.kind`: the package and the class that own `forward`.
_PATCHES: dict[tuple[str, str], Callable[[Any, ExitStack], None]] = {
    ("fastai", "UnetBlock"): _fastai_block,
    ("fastai", "ResizeToOrig"): _fastai_resize,
    ("fastai", "ToTensorBase"): _fastai_cast,
    ("torchvision", "Normalize"): _torchvision_normalize,
    ("torch", "_BatchNorm"): _cumulative_batch_norm,
    ("monai", "UpCat"): _monai_upcat,
    ("monai", "SwinUNETR"): _monai_swin,
    ("timm", "VisionTransformer"): _timm_positions,
    ("transformers", "MobileNetV2ConvLayer"): _same_padding,
    ("segmentation_models_pytorch", "SegmentationModel"): _smp_model,
}


@contextmanager
def exportable(module: nn.Module, train: bool, dtype: torch.dtype) -> Iterator[Copy]:
    """A patched copy of a module, in a mode, and with its floats as `dtype`."""
    copy = reference.prepared(module, train, dtype)
    with ExitStack() as undo:
        undo.enter_context(copy.references.without_fake_tensors())
        for submodule in copy.module.modules():
            if patch := _PATCHES.get(registry.kind(submodule)):
                patch(submodule, undo)
        for block, stand_in in registry.find(module).items():
            stand_in.install(copy.copy_of(block))
        if masking := sys.modules.get("transformers.masking_utils"):
            # Under export it would build a mask of all pairs of tokens, which hides none of them.
            name = "is_torchdynamo_exporting"
            undo.enter_context(mock.patch.object(masking, name, lambda: False, create=True))
        yield copy
