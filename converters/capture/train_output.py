"""Finding which of a module's outputs in train mode is its segmentation, and in what form.

Many models return one tensor in eval mode, and in train mode a list for deep supervision, or logits
in place of probabilities. The right output is the one that gives the eval output, perhaps after a
resize and an activation function.
"""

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

# Eval mode may apply one of these to train mode's output.
_FINAL_ACTIVATIONS = (
    *(torch.clone, torch.sigmoid, torch.exp),
    *(lambda y: y.softmax(1), lambda y: y.log_softmax(1)),
)
_MODE_DEPENDENT = (nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd)


def find(subject: Subject, x: torch.Tensor) -> tuple[Head, bool | None]:
    """Find the train-mode output that corresponds to `subject.head`.

    Args:
        subject: The module in eval mode.
        x: An input to run it on.

    Returns:
        The head in train mode, and whether it gives probabilities. That is None if the two modes
        agree on it, so that the recipe decides for both.
    """
    expected = subject.head.of(subject.run(x))
    # With norms and dropout as in eval mode, the right head matches the eval output exactly.
    copy = reference.prepared(subject.module, True, x.dtype)
    for submodule in copy.module.modules():
        if isinstance(submodule, _MODE_DEPENDENT):
            submodule.eval()
    with seeded():
        train_outputs = reference.call(copy, x, subject.signature)
    heads = outputs.heads(train_outputs, x.shape)
    if not heads:
        raise JaxsegError(
            f"it returns {outputs.describe(outputs.tensors(train_outputs))}, and no segmentation"
        )
    # If none matches, the first is taken: one with the right classes, and then the right name.
    heads.sort(key=lambda head: head.name != subject.head.name)
    heads.sort(key=lambda head: head.of(train_outputs).shape[1] != expected.shape[1])
    head = next((head for head in heads if _matches(head.of(train_outputs), expected)), heads[0])
    if subject.head.keeps_all:
        head = replace(head, keeps_all=True, auxiliary=_auxiliary(head, heads, train_outputs))
    if reference.is_close(head.of(train_outputs), expected):
        return head, None
    in_training = _gives_probabilities(replace(subject, head=head, train=True), x)
    return head, None if in_training == _gives_probabilities(subject, x) else in_training


def _gives_probabilities(subject: Subject, x: torch.Tensor) -> bool:
    return reference.gives_probabilities(lambda gain: subject.head.of(subject.run(x, gain)))


def _auxiliary(main: Head, heads: Sequence[Head], train_outputs: Any) -> tuple[Head, ...]:
    """The other outputs that score as many classes, for deep supervision, the finest first."""
    y = main.of(train_outputs)
    maps = {head: head.of(train_outputs) for head in heads if head != main}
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
    """Whether some resize and final activation turn `y` into `expected`."""
    if y.shape[:2] != expected.shape[:2] or not y.is_floating_point():
        return False
    linear = "bilinear" if y.dim() == 4 else "trilinear"
    resizes: list[dict[str, Any]] = [{}, {"mode": linear}, {"mode": linear, "align_corners": True}]
    resized = (F.interpolate(y, expected.shape[2:], **options) for options in resizes)
    return any(
        reference.is_close(activation(candidate), expected)
        for candidate in resized
        for activation in _FINAL_ACTIVATIONS
    )
