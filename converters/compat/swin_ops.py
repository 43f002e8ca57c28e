"""A Swin block's windows as three ops: recorded whole under export, and run in PyTorch otherwise.

Written out, their size arithmetic nests so deep_supervision_loss that export with open sizes never
ends.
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


class Windows:
    """The windows over `x`, which is `(batch, *spatial, channels)`. `partition` has the rules."""

    def __init__(
        self, x: torch.Tensor, window: Sequence[int], shift: Sequence[int], rule: str
    ) -> None:
        self._batch, *self._size, _ = x.shape
        self._layout = list(window), list(shift), rule

    def cut(self, x: torch.Tensor) -> torch.Tensor:
        """Padded and shifted, as `(windows, tokens, channels)`."""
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
        """Queries, keys and values are `(windows, tokens, heads, depth)`.

        `bias` is `(heads, tokens, tokens)`, of which a shrunk window takes the first rows and
        columns. `rate` is the dropout's, and `penalty` what the shift's mask takes off a score.
        """
        options = float(scale), penalty, float(rate), self._size, *self._layout
        return call_op("window_attention", qkv[2].shape, *qkv, bias, *options).flatten(2)

    def joined(self, x: torch.Tensor) -> torch.Tensor:
        """The reverse of `cut`."""
        shape = [self._batch, *self._size, x.shape[-1]]
        return call_op("from_windows", shape, x, self._size, *self._layout)


def call_op(name: str, shape: Sequence[Any], *args: Any) -> torch.Tensor:
    """One of the three ops, whose result has `shape`. `SpatialParallel` records this call."""
    op = f"jaxseg::{name}"
    if torch.compiler.is_exporting():
        return custom_ops.call_with_open_sizes(op, args[0], list(args), shape)
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if has_torch_function(tensors):
        return handle_torch_function(call_op, tensors, name, shape, *args)
    return IN_PYTORCH[op](*args)


def _to_windows(x: torch.Tensor, *layout: Any) -> torch.Tensor:
    cut = Partition.of(x.shape[1:-1], *layout)
    dims = x.dim() - 2
    x = F.pad(x, [0, 0, *[0, 1] * dims])  # So that row -1 is zeros.
    for axis in range(dims):
        x = x.index_select(axis + 1, torch.from_numpy(cut.rows(axis) % x.shape[axis + 1]))
    x = x.reshape(len(x), *np.ravel([cut.counts, cut.window], order="F"), x.shape[-1])
    x = x.permute(0, *range(1, 2 * dims, 2), *range(2, 2 * dims + 1, 2), -1)
    return x.reshape(-1, cut.tokens, x.shape[-1])


def _from_windows(x: torch.Tensor, size: Sequence[int], *layout: Any) -> torch.Tensor:
    cut = Partition.of(size, *layout)
    dims = len(size)
    x = x.reshape(-1, *cut.counts, *cut.window, x.shape[-1])
    x = x.permute(0, *(i for axis in range(1, dims + 1) for i in (axis, axis + dims)), -1)
    x = x.reshape(len(x), *np.multiply(cut.counts, cut.window), x.shape[-1])
    for axis in range(dims):
        x = x.index_select(axis + 1, torch.from_numpy(cut.slots(axis)))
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
    cut = Partition.of(*layout)
    scores = torch.einsum("wqhd,wkhd->whqk", q * scale, k) + bias[:, : cut.tokens, : cut.tokens]
    if any(cut.shift):
        places = np.indices(cut.counts).reshape(len(cut.counts), -1)
        code = torch.from_numpy(sum(cut.sides(a)[at] * 2**a for a, at in enumerate(places)))
        mask = -penalty * (code[:, None, :, None] != code[:, None, None, :])
        scores = (scores.unflatten(0, (-1, len(mask))) + mask).flatten(0, 1)
    weights = F.dropout(scores.softmax(-1).contiguous(), rate)
    return torch.einsum("whqk,wkhd->wqhd", weights, v)


IN_PYTORCH: dict[str, Callable[..., torch.Tensor]] = {
    "jaxseg::to_windows": _to_windows,
    "jaxseg::window_attention": _window_attention,
    "jaxseg::from_windows": _from_windows,
}
