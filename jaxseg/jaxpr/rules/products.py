"""The rule for matrix products: linear layers, Gram matrices and attention.

In attention, every position meets every other. The queries stay split, and the keys and the values
are gathered. The scores are then a map with a channel for each key, on which any softmax, mask or
dropout is an op like another.
"""

import math
import string
from collections.abc import Sequence
from dataclasses import replace

from jaxseg._utils.jaxprs import type_of
from jaxseg.aten.lowerings.contraction import contract
from jaxseg.aten.tensor import Map, Tensor, is_float, plain
from jaxseg.jaxpr.rules.arithmetic import cast
from jaxseg.jaxpr.rules.table import Site, reads
from jaxseg.jaxpr.values import Value, tensor

# A sum over space by a matrix with up to this many columns is a statistic, and no new map.
_FEW = 1024
# The same, if the sum leaves another spatial axis as it is.
_FEW_ROWS = 16


@reads("dot_general")
def dot_general(site: Site, left: Value, right: Value) -> Tensor | None:
    operands = [tensor(left), tensor(right)]
    if not all(map(is_float, operands)):
        return None
    terms, result = _letters(site)
    context = replace(site.reader.context, op_dtype=site.product_dtype)
    for side, other in ((0, 1), (1, 0)):
        if _must_be_whole(site, operands, terms, result, side):
            is_attention = isinstance(operands[other], Map)
            where = context.where.replace("dot_general", "attention", is_attention)
            with replace(context, where=where).as_current():
                operands[side] = plain(operands[side])
    with context.as_current():
        return cast(contract(terms, operands, result), site.dtype)


def _letters(site: Site) -> tuple[list[str], str]:
    """The product as an einsum: the letters of both operands, and of the result."""
    summed, batch = site.params["dimension_numbers"]
    letters = iter(string.ascii_letters)
    left, right = ([next(letters) for _ in type_of(x).shape] for x in site.equation.invars)
    for own, other in (*zip(*summed, strict=True), *zip(*batch, strict=True)):
        right[other] = left[own]
    free = [letter for letter in (*left, *right) if not (letter in left and letter in right)]
    return ["".join(left), "".join(right)], "".join([*(left[axis] for axis in batch[0]), *free])


def _must_be_whole(
    site: Site, operands: Sequence[Tensor], terms: Sequence[str], result: str, side: int
) -> bool:
    """Whether one operand has to be gathered, so that the other and the result stay split."""
    own = _spatial_letters(operands[side], terms[side])
    theirs = _spatial_letters(operands[1 - side], terms[1 - side])
    if own - set(result) - theirs:  # Its positions are summed with weights, as values are.
        sizes = dict(zip(terms[1 - side], operands[1 - side].shape, strict=True))
        columns = math.prod(sizes[letter] for letter in sizes if letter not in terms[side])
        keeps_space = not own.isdisjoint(result)
        return bool(theirs) or columns > (_FEW_ROWS if keeps_space else _FEW)
    own -= set(terms[1 - side])
    theirs -= set(terms[side])
    if not own or not theirs:
        return False
    # Each position meets each other one. The keys are those that end up along the later axis.
    following = site.following
    is_transposed = following is not None and following.primitive.name == "transpose"
    if following and is_transposed and following.invars[0] is site.equation.outvars[0]:
        result = "".join(result[axis] for axis in following.params["permutation"])
    return max(map(result.index, own)) > max(map(result.index, theirs))


def _spatial_letters(x: Tensor, term: str) -> set[str]:
    groups = x.groups if isinstance(x, Map) else [()] * len(term)
    pairs = zip(term, groups, strict=True)
    return {letter for letter, group in pairs if any(factor.axis for factor in group)}
