"""Which optimiser updates which parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import optax

from jaxseg._utils.formatting import abbreviate
from jaxseg.errors import JaxsegError, notice
from jaxseg.training.network import Patterns, TrainableModel

Optimizers: TypeAlias = optax.GradientTransformation | Mapping[Any, optax.GradientTransformation]


@dataclass(frozen=True)
class Group:
    """An optimiser, with the key that it was given under and the parameters that are its own."""

    key: Patterns
    optimizer: optax.GradientTransformationExtraArgs
    names: tuple[str, ...]


def grouped(
    network: TrainableModel,
    optimizers: Optimizers,
    freeze: Patterns = (),
    train_norms: bool = False,
) -> list[Group]:
    """Each parameter that is not frozen goes to the first key that matches it, if any does.

    One that was frozen in PyTorch stays so, unless a key other than "*" names it.
    """
    table = optimizers if isinstance(optimizers, Mapping) else {"*": optimizers}
    named = {name for key in table if key != "*" for name in network.select(key)}
    frozen = [*network.select(freeze), *(name for name in network.frozen if name not in named)]
    taken = {name for name in frozen if not (train_norms and network.in_batch_norm(name))}
    still = [name for name in network.frozen if name in taken and name not in named]
    if still:
        notice(
            f"{len(still)} parameter(s) had requires_grad=False in PyTorch, and stay frozen: "
            f"{abbreviate(still)}. To train them, name them in --rate (in Python, as keys of a "
            "dict of optimisers)."
        )
    groups = []
    matched = set[str]()
    for key, optimizer in table.items():
        if not isinstance(optimizer, optax.GradientTransformation):
            raise JaxsegError(
                f"The optimiser is {type(optimizer).__name__}. Give one of Optax's, such as "
                "optax.adam(1e-3), or a dict of them by parameter name."
            )
        selected = network.select(key)
        if key != "*" and matched.issuperset(selected):
            raise JaxsegError(
                f"Earlier optimisers take every parameter that {key!r} names. Put it before them."
            )
        names = tuple(name for name in selected if name not in taken)
        taken.update(names)
        matched.update(selected)
        groups.append(Group(key, optax.with_extra_args_support(optimizer), names))
    if not any(group.names for group in groups):
        raise JaxsegError("Every parameter is frozen, so there is nothing to train. Freeze fewer.")
    return groups
