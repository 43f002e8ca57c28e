"""A Swin block's attention windows as three ops: cut, attend, and join.

Under export each is recorded as one node, which `aten.lowerings.swin` lowers. Written out, their
size arithmetic nests so deeply that an export with symbolic sizes never ends. Outside export they
run in PyTorch, by the functions at the end of this file.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import handle_torch_function, has_torch_function

from jaxseg.aten.swin_partition import SHRUNK, Partition
from jaxseg.converters.capture import custom_ops


class AttentionWindows:
    """The attention windows over `x`, which is `(batch, *spatial, channels)`.

    `rule` is one of those in `aten.swin_partition`.
    """

    def __init__(
        self, x: torch.Tensor, window: Sequence[int], shift: Sequence[int], rule: str
    ) -> None:
        self._batch, *self._size, _ = x.shape
        self._layout = list(window), list(shift), rule

    def cut(self, x: torch.Tensor) -> torch.Tensor:
        """Pad and shift `x`, and cut it into `(windows, tokens, channels)`."""
        window, _, rule = self._layout
        pairs = list(zip(self._size, window, strict=True))
        count = self._batch * math.prod((n + side - 1) // side for n, side in pairs)
        tokens = math.prod(torch.sym_min(n, side) if rule == SHRUNK else side for n, side in pairs)
        return call_op("to_windows", [count, tokens, x.shape[-1]], x, *self._layout)

    def attend(
        self,
        qkv: Sequence[torch.Tensor],
        bias: torch.Tensor,
        scale: float,
        rate: float,
        penalty: float = 100.0,
    ) -> torch.Tensor:
        """Attend within each attention window. `qkv` are `(windows, tokens, heads, depth)`.

        `bias` is `(heads, tokens, tokens)`, of which a shrunk attention window takes the first rows
        and columns. `rate` is the dropout's, and `penalty` what the shift's mask takes off a score.
        """
        options = float(scale), penalty, float(rate), self._size, *self._layout
        return call_op("window_attention", qkv[2].shape, *qkv, bias, *options).flatten(2)

    def joined(self, x: torch.Tensor) -> torch.Tensor:
        """The reverse of `cut`."""
        shape = [self._batch, *self._size, x.shape[-1]]
        return call_op("from_windows", shape, x, self._size, *self._layout)


def call_op(name: str, shape: Sequence[Any], *args: Any) -> torch.Tensor:
    """Call one of the three ops, whose result has `shape`. `SpatialParallel` records this call."""
    op = f"jaxseg::{name}"
    if torch.compiler.is_exporting():
        return custom_ops.record_opaque_call(op, args[0], list(args), shape)
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if has_torch_function(tensors):
        return handle_torch_function(call_op, tensors, name, shape, *args)
    return IN_PYTORCH[op](*args)


def _to_windows(x: torch.Tensor, *layout: Any) -> torch.Tensor:
    partition = Partition.of(x.shape[1:-1], *layout)
    dims = x.dim() - 2
    x = F.pad(x, [0, 0, *[0, 1] * dims])  # So that row -1 is zeros.
    for axis in range(dims):
        x = x.index_select(axis + 1, torch.from_numpy(partition.rows(axis) % x.shape[axis + 1]))
    # Each spatial axis splits in two, (count, side), and then the counts go before the sides.
    x = x.reshape(len(x), *np.ravel([partition.counts, partition.window], order="F"), x.shape[-1])
    x = x.permute(0, *range(1, 2 * dims, 2), *range(2, 2 * dims + 1, 2), -1)
    return x.reshape(-1, partition.tokens, x.shape[-1])


def _from_windows(x: torch.Tensor, size: Sequence[int], *layout: Any) -> torch.Tensor:
    partition = Partition.of(size, *layout)
    dims = len(size)
    x = x.reshape(-1, *partition.counts, *partition.window, x.shape[-1])
    x = x.permute(0, *(i for axis in range(1, dims + 1) for i in (axis, axis + dims)), -1)
    x = x.reshape(len(x), *np.multiply(partition.counts, partition.window), x.shape[-1])
    for axis in range(dims):
        x = x.index_select(axis + 1, torch.from_numpy(partition.slots(axis)))
    return x


def _window_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor,
    scale: float,
    penalty: float,
    rate: float,
    *layout: Any,
) -> torch.Tensor:
    """Attention within each attention window. `AttentionWindows.attend` has the arguments."""
    partition = Partition.of(*layout)
    scores = (
        torch.einsum("wqhd,wkhd->whqk", q * scale, k)
        + bias[:, : partition.tokens, : partition.tokens]
    )
    if any(partition.shift):
        # Tokens attend to each other only within a region: the same side of the seam on every axis.
        window_indices = np.indices(partition.counts).reshape(len(partition.counts), -1)
        region = torch.from_numpy(
            sum(partition.sides(a)[at] * 2**a for a, at in enumerate(window_indices))
        )
        mask = -penalty * (region[:, None, :, None] != region[:, None, None, :])
        scores = (scores.unflatten(0, (-1, len(mask))) + mask).flatten(0, 1)
    weights = F.dropout(scores.softmax(-1).contiguous(), rate)
    return torch.einsum("whqk,wkhd->wqhd", weights, v)


IN_PYTORCH: dict[str, Callable[..., torch.Tensor]] = {
    "jaxseg::to_windows": _to_windows,
    "jaxseg::window_attention": _window_attention,
    "jaxseg::from_windows": _from_windows,
}
