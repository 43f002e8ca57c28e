"""Tensors between PyTorch and JAX: by DLPack where both see the device, or else by the host.

Each side gets a copy of its own, since PyTorch writes in place and JAX assumes that nobody does.
"""

from typing import Any

import jax
import numpy as np
import torch

from jaxseg.errors import JaxsegError
from jaxseg.sharding import transfer


def to_jax(tensor: torch.Tensor, floats: torch.dtype, platform: str, is_map: bool = False) -> Any:
    """With `floats` or int32 for numbers. A map becomes channels-last."""
    tensor = tensor.detach().as_subclass(torch.Tensor)
    dtype = floats if tensor.is_floating_point() else torch.int32
    dtype = torch.bool if tensor.dtype == torch.bool else dtype
    if tensor.dtype == torch.int64 and tensor.numel() and tensor.abs().max() >= 2**31:
        raise JaxsegError("A tensor holds integers beyond 32 bits, and jaxseg stores int32.")
    source = tensor.movedim(1, -1) if is_map else tensor
    device = tensor.device if tensor.is_cuda and platform == "gpu" else "cpu"
    own = torch.empty(source.shape, dtype=dtype, device=device).copy_(source)
    return jax.dlpack.from_dlpack(own) if own.is_cuda else own.numpy()


def to_torch(
    array: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, is_map: bool
) -> torch.Tensor:
    """A contiguous tensor of `shape`. If the array `is_map`, it is channels-last."""
    result = torch.empty(shape, dtype=dtype, device=device)
    target = result.view(shape[0], -1, *array.shape[1:-1]).movedim(1, -1) if is_map else result
    if isinstance(array, transfer.OnMesh) and array.data.is_fully_addressable:
        for shard in transfer.distinct_shards(array.data):
            block = target[shard.index]
            block.copy_(_seen_by_torch(shard.data)[tuple(map(slice, block.shape))])
    elif isinstance(array, jax.Array) and array.is_fully_replicated:
        target.copy_(_seen_by_torch(array.addressable_data(0)))
    else:
        target.copy_(torch.from_numpy(np.require(array, requirements="W")))
    return result


def _seen_by_torch(array: jax.Array) -> torch.Tensor:
    (device,) = array.devices()
    if device.platform == "cpu" or (device.platform == "gpu" and torch.cuda.is_available()):
        return torch.from_dlpack(array)
    return torch.from_numpy(np.array(array))
