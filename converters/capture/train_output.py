"""Which of a module's outputs in train mode is its segmentation, and in what form."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from jaxseg.converters.capture import outputs
from jaxseg.converters.capture.export import Subject
from jaxseg.converters.capture.outputs import Head
from jaxseg.converters.checks import reference
from jaxseg.converters.isolation.randomness import seeded
from jaxseg.errors import JaxsegError

# What eval mode may do to train mode's output, or undo.
_FINISHES = (
    *(torch.clone, torch.sigmoid, torch.exp),
    *(lambda y: y.softmax(1), lambda y: y.log_softmax(1)),
)
_MODAL = (nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd)


def find(subject: Subject, x: torch.Tensor) -> tuple[Head, bool | None]:
    """The head that `subject`'s head is in train mode, and whether it gives probabilities.

    That is None if the two modes agree on it, so that the recipe decides for both.
    """
    expected = subject.head.of(subject.run(x))
    # With norms and dropout as in eval mode, the right head matches the eval output exactly.
    copy = reference.prepared(subject.module, True, x.dtype)
    for part in copy.module.modules():
        if isinstance(part, _MODAL):
            part.eval()
    with seeded():
        found = reference.call(copy, x, subject.signature)
    heads = outputs.heads(found, x.shape)
    if not heads:
        raise JaxsegError(f"it returns {outputs.describe(outputs.tensors(found))}, and no map")
    heads.sort(key=lambda head: head.name != subject.head.name)
    heads.sort(key=lambda head: head.of(found).shape[1] != expected.shape[1])
    head = next((head for head in heads if _matches(head.of(found), expected)), heads[0])
    if subject.head.keeps_all:
        head = replace(head, keeps_all=True, auxiliary=_auxiliary(head, heads, found))
    if reference.is_close(head.of(found), expected):
        return head, None
    in_training = _gives_probabilities(replace(subject, head=head, train=True), x)
    return head, None if in_training == _gives_probabilities(subject, x) else in_training


def _gives_probabilities(subject: Subject, x: torch.Tensor) -> bool:
    return reference.gives_probabilities(lambda gain: subject.head.of(subject.run(x, gain)))


def _auxiliary(main: Head, heads: Sequence[Head], found: Any) -> tuple[Head, ...]:
    """The other maps of scores for as many classes, the finest first."""
    y = main.of(found)
    maps = {head: head.of(found) for head in heads if head != main}
    alike = [
        head
        for head, other in maps.items()
        if other.is_floating_point()
        and other.shape[:2] == y.shape[:2]
        and other.shape[2:].numel() > 1
        and not _matches(other, y)
        and not _matches(y, other)
    ]
    return tuple(sorted(alike, key=lambda head: -maps[head].shape[2:].numel()))


def _matches(y: torch.Tensor, expected: torch.Tensor) -> bool:
    if y.shape[:2] != expected.shape[:2] or not y.is_floating_point():
        return False
    linear = "bilinear" if y.dim() == 4 else "trilinear"
    resizes: list[dict[str, Any]] = [{}, {"mode": linear}, {"mode": linear, "align_corners": True}]
    resized = (F.interpolate(y, expected.shape[2:], **options) for options in resizes)
    return any(reference.is_close(f(each), expected) for each in resized for f in _FINISHES)
