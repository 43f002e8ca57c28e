"""Any PyTorch module as an `Imported` model: its graphs, its guards and its tensors."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import jax
import torch

from jaxseg.converters import branches, reference, sizes, train_check, train_output
from jaxseg.converters.capture import Capture, Subject, first_capture
from jaxseg.converters.conditions import Kind
from jaxseg.converters.outputs import Head
from jaxseg.converters.signature import Signature
from jaxseg.converters.tensors import TensorTable, float_type
from jaxseg.display import by, few
from jaxseg.errors import JaxsegError, notice
from jaxseg.graph.program import VERSION, Program, StoredGraph, TrainingRecord
from jaxseg.models.imported import Imported

Json = dict[str, Any]


def import_module(
    module: torch.nn.Module,
    input_shape: Sequence[int],
    head: Head = Head(),  # noqa: B008  It is frozen.
    signature: Signature = reference.ONE_IMAGE,
) -> Imported:
    """Capture a module in both modes. `input_shape` is `(channels, *spatial)`."""
    channels, *spatial = input_shape
    tensors = TensorTable.of(module, module.state_dict())
    dtype = float_type(module.parameters())
    subject = Subject(module, tensors, channels, dtype, head, signature=signature)

    first = first_capture(subject, spatial)
    captures = branches.explore(subject, first)
    _tell_of_sizes(captures)
    training, record = _train_mode(subject, captures)
    if record.refusal:
        notice(f"The model predicts as in PyTorch, but cannot be trained. {record.refusal}")
    evaluating = branches.to_json(captures)
    return build(
        subject.tensors,
        traced=[first.size[0], *input_shape],
        inputs=[other.to_json() for other in signature.others],
        **head.channels(subject.run(subject.example(branches.step_size(first)))),
        separable=_is_separable(subject, captures),
        eval=evaluating,
        train=None if training == evaluating else training,
        training=asdict(record),
    )


def build(tensors: TensorTable, **fields: Any) -> Imported:
    """The model with these fields of graph.json."""
    data = {"version": VERSION, "tensors": tensors.to_json(), "aliases": tensors.aliases, **fields}
    # Through text, so that the model is the same now as after it is saved and loaded.
    model = Imported(Program(json.loads(json.dumps(data))))
    for key, array in tensors.arrays.items():
        model.tensors_by_name[key].set_value(jax.device_put(array))
    return model


def _tell_of_sizes(captures: Sequence[Capture]) -> None:
    first = captures[0]
    fixed = [c for c in first.conditions if c.kind == Kind.FIXED and c.number != "batch"]
    if fixed:
        where = f" at {fixed[0].line}" if fixed[0].line else ""
        notice(
            f"The model's code uses the input's size as a plain number{where}, so its graph is "
            f"fixed to inputs such as {by(first.size[1:])}."
        )
    elif (size := branches.uncaptured(captures)) and size[0] == first.size[0]:
        notice(
            f"The model's code depends on the input's size, and not every branch was captured (the "
            f"limit is {branches.MOST_GRAPHS}, or {branches.MOST_SECONDS} seconds of searching). "
            f"Some sizes, such as {by(size[1:])}, will be refused. --input-shape (in Python, "
            "input_shape) chooses one that is sure to work."
        )


def _is_separable(subject: Subject, captures: Sequence[Capture]) -> bool:
    """Whether each example of a batch is treated alone, and as it would be in another batch."""
    if not any("batch" in c.text and c.kind != Kind.ERROR for c in captures[0].conditions):
        return True
    spatial = branches.smallest_size(captures[0])[1:]
    x = subject.example((6, *spatial))
    try:
        whole, part = (subject.head.of(subject.run(y)) for y in (x, x[-2:]))
    except Exception:  # The model's own code may raise anything.
        return False
    return reference.is_close(part, whole[-2:])


def _train_mode(subject: Subject, evaluating: Sequence[Capture]) -> tuple[Json, TrainingRecord]:
    """The graphs to train with, and how their steps compare with the module's."""
    captures, activated, remark = evaluating, None, ""
    try:
        head, activated = train_output.find(
            subject, subject.example(branches.step_size(evaluating[0]))
        )
    except Exception as error:  # The model's own code may raise anything.
        return branches.to_json(captures), _refused(train_check.failure(error))
    subject = replace(subject, head=head, train=True)
    try:
        captures = branches.explore(subject, first_capture(subject, evaluating[0].size[1:]))
    except JaxsegError as error:  # The eval-mode graph may still do the same.
        remark = f" In train mode: {error}"

    mode = branches.to_json(captures)
    verdicts: list[train_check.Verdict] = []
    for data in mode["graphs"]:
        capture = next(c for c in captures if c.translation and c.translation.graph is data)
        verdict = _compare(subject, capture, is_first=not verdicts)
        if verdict.difference:
            if capture.unfollowed and not remark:
                remark = f" It lacks {few(dict.fromkeys(capture.unfollowed))}."
            return mode, _refused(verdict.difference, remark)
        verdicts.append(verdict)
    unreached = tuple(verdict.unreached for verdict in verdicts)
    return mode, TrainingRecord(None, verdicts[0].frozen, unreached, activated)


def _compare(subject: Subject, capture: Capture, is_first: bool) -> train_check.Verdict:
    assert capture.translation is not None
    size = branches.step_size(capture)
    if sizes.positions(size) > sizes.MOST_TO_RUN // 2 and not is_first:
        notice(f"Training at sizes such as {by(size[1:])} is too large to compare with PyTorch.")
        return train_check.Verdict()
    graph = StoredGraph.from_json(capture.translation.graph, subject.tensors.arrays)
    return train_check.compare(subject, graph, size)


def _refused(difference: str, remark: str = "") -> TrainingRecord:
    return TrainingRecord(
        f"Compared with PyTorch, {difference}.{remark} Rewrite that with plain tensor ops and "
        "convert the model again, or train it in PyTorch."
    )
