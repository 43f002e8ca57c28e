"""Recognising a running average of the weights, such as an EMA, and giving it the model's names.

Each library stores its average in its own way: under a prefix such as "ema.", with a suffix, with
the dots dropped from its names, or as a bare list. `weight_sets` uses this to offer it as a set.
"""

import torch

from jaxseg.converters.loading import key_matching
from jaxseg.converters.loading.state_dicts import TorchWeights, names_average


def kernel_names(tensors: TorchWeights) -> list[str]:
    """The names of the kernels and matrices."""
    return [n for n, tensor in tensors.items() if tensor.dim() > 1 and "weight" in n.split(".")[-1]]


def suffix_as_prefix(tensors: TorchWeights) -> TorchWeights:
    """Averages that are called `name_ema` become `ema.name`, if every kernel has one.

    Where only a few have, as in a vector quantiser, they are buffers of the network itself.
    """
    averages = {f"{name}_ema" for name in tensors} & tensors.keys()
    kernels = [name for name in kernel_names(tensors) if name not in averages]
    if not kernels or any(f"{name}_ema" not in averages for name in kernels):
        return tensors
    return {
        f"ema.{name.removesuffix('_ema')}" if name in averages else name: tensor
        for name, tensor in tensors.items()
    }


def prefix_of_average(location: str, name: str) -> str | None:
    """A tensor's name up to the part that calls it an average. None if nothing calls it so."""
    parts = name.split(".")[:-1]
    for count, part in enumerate(parts, 1):
        if names_average(part):
            return ".".join(parts[:count]) + "."
    return "" if names_average(location) else None


def match_by_name(average: TorchWeights, plain: TorchWeights) -> TorchWeights:
    """Match an average to the plain weights by name. Empty if that fails.

    Some averages drop the dots from names, since a buffer's name can have none.
    """
    prefixes = key_matching.count_prefixes(average, plain)
    prefix = max(prefixes, key=prefixes.__getitem__, default="")
    names = {name.replace(".", dot): name for dot in ("", "_", ".") for name in plain}
    tensors = key_matching.without_prefix(average, prefix)
    if any(tensor.dim() and name not in names for name, tensor in tensors.items()):
        return {}
    return {names[name]: tensor for name, tensor in tensors.items() if name in names}


def match_by_position(
    average: TorchWeights, module: torch.nn.Module, plain: TorchWeights
) -> TorchWeights:
    """Match an average that is a bare list to the plain weights, by shape. Empty if that fails.

    The list has one tensor for each parameter, or for each that is trained, or for every
    tensor.
    """
    tensors = [tensor for name, tensor in average.items() if name.split(".")[-1].isdecimal()]
    parameters = {key_matching.uncompiled(name): value for name, value in module.named_parameters()}
    trained = [name for name, value in parameters.items() if value.requires_grad]
    shapes = {name: tensor.shape for name, tensor in plain.items()}
    for names in (list(parameters), trained, list(plain)):
        if [shapes.get(name) for name in names] == [tensor.shape for tensor in tensors]:
            return dict(zip(names, tensors, strict=True))
    return {}
