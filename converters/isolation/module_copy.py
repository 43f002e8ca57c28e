"""A copy of a module and of all that it holds, so that conversion never runs the caller's own.

`Copier` copies the objects. This decides what becomes of those that global names lead to as well.
"""

from types import FunctionType
from typing import Any

import torch

from jaxseg.converters import torch_private
from jaxseg.converters.isolation.code_references import References, items_of
from jaxseg.converters.isolation.copier import Copier

_ALWAYS_COPIED = (torch.nn.Module, torch.Tensor)


class Copy:
    """A copied module, with its tensors on the CPU, and the pairs of originals and copies.

    Keep this object while the module is in use: it owns what the module refers to only weakly.

    Attributes:
        module: The copy.
        references: What the module's code reaches through global names and class attributes.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        with torch.inference_mode(False), torch_private.ignoring_subclasses():
            copier = Copier()
            self.module: torch.nn.Module = copier.run(module)
            self.references = References.of(copier.code)
            # What the model's code reaches by other ways is known only now, so it may take a
            # second copy to keep those ways right.
            redirected, constants = _redirected_and_constants(copier, self.references)
            if constants or not redirected.isdisjoint(map(id, self.references.direct)):
                copier = Copier(redirected, constants)
                self.module = copier.run(module)
        self._pairs = copier.pairs
        self._originals = {id(new): old for old, new in copier.pairs.values()}

    def copy_of(self, original: Any) -> Any:
        """What stands for an object in the copy. A shared object stands for itself."""
        return self._pairs.get(id(original), (None, original))[1]

    def original_of(self, value: Any) -> Any:
        """The reverse of `copy_of`."""
        return self._originals.get(id(value), value)

    def instances(self, kinds: type | tuple[type, ...]) -> list[Any]:
        """The copied objects of these classes."""
        return [new for _, new in self._pairs.values() if issubclass(type(new), kinds)]


def _redirected_and_constants(copier: Copier, references: References) -> tuple[set[int], set[int]]:
    """The ids of what global names must be redirected to, and of what must not be copied.

    An object that code reaches in a way that cannot be redirected, as a sentinel or the key of a
    global table, has to stay itself. Otherwise the copy could take another branch than the model.
    """
    settings = (v for v in references.indirect if not issubclass(type(v), _ALWAYS_COPIED))
    constants = set(map(id, settings))
    # A hook often records into a global container, and a script may list its layers in one.
    hooks = References.of(code for code in copier.code if type(code) is FunctionType)
    records = [value for value in hooks.direct if issubclass(type(value), dict | list | set)]
    tables = [
        value
        for value in references.direct
        if any(id(item) in copier.mutable for item in items_of(value) if id(item) not in constants)
    ]
    redirected = copier.mutable.union(map(id, [*records, *tables]))
    return redirected - constants, redirected & constants
