"""A call of one of PyTorch's ATen ops, in the form that a stored graph's node has.

Both capture and `SpatialParallel` use this, so that they name ops and order arguments alike.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxseg.converters import torch_private

# These arguments say where and how a tensor is stored, which changes no value.
STORAGE = ("device", "layout", "pin_memory", "memory_format", "non_blocking", "copy", "generator")
# This is the position of each norm's running mean. The variance and the training flag follow it.
RUNNING = {"batch_norm": 3, "instance_norm": 3}


def graph_name(op: Any) -> str:
    """The name of an op's form that writes nothing in place, such as "add.Tensor" for `add_`."""
    base, _, overload = op.__name__.partition(".")
    if re.fullmatch(r"__i\w+__", base):
        base = "__" + base[3:]
    elif not base.endswith("__"):
        base = base.removesuffix("_")
    return f"{base}.{overload}"


def arguments(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any], Any]:
    """An op's positional and keyword-only arguments by name, and the one that it overwrites.

    Defaults are filled in, and what says only how to store the result is left out.
    """
    positional = {}
    keywords = {}
    written = None
    for position, argument in enumerate(torch_private.schema(op).arguments):
        default = None if argument.name == "dtype" else argument.default_value
        value = args[position] if position < len(args) else kwargs.get(argument.name, default)
        if argument.alias_info and argument.alias_info.is_write and written is None:
            written = value
        if argument.name in STORAGE or argument.is_out:
            continue
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            positional[argument.name] = value
    return positional, keywords, written
