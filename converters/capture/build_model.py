"""Any PyTorch module as an `Imported` model: its graphs, its guards and its tensors."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import jax
import torch

from jaxseg._utils.formatting import abbreviate, format_shape
from jaxseg.aten.schema import VERSION, StoredGraph, StoredModel, TrainingRecord
from jaxseg.converters.capture import branches, train_output, trial_sizes
from jaxseg.converters.capture.export import Capture, Subject, first_capture
from jaxseg.converters.capture.guards import Kind
from jaxseg.converters.capture.outputs import Head
from jaxseg.converters.capture.signature import Signature
from jaxseg.converters.capture.tensor_table import TensorTable, float_type
from jaxseg.converters.checks import failures, reference
from jaxseg.converters.checks import training as train_check
from jaxseg.converters.isolation.randomness import converting
from jaxseg.errors import JaxsegError, notice
from jaxseg.models.imported import Imported

Json = dict[str, Any]


@converting()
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
    narrowing = _narrowing(captures)
    _tell_of_sizes(narrowing)
    training, record = _train_mode(subject, captures, narrowing)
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
    model = Imported(StoredModel(json.loads(json.dumps(data))))
    for key, array in tensors.arrays.items():
        model.tensors_by_name[key].set_value(jax.device_put(array))
    return model


def _narrowing(captures: Sequence[Capture]) -> str | None:
    """Which sizes will be refused though PyTorch may take them, and why."""
    traced = format_shape(captures[0].size[1:])
    limit = branches.limit(captures)
    fixed = branches.fixed_number(captures)
    if fixed and limit:
        return f"Only inputs such as {traced} were captured, because {limit}."
    if fixed:
        where = f" at {fixed.line}" if fixed.line else ""
        return (
            f"The model's code uses the input's size as a plain number{where}, so its graph is "
            f"fixed to inputs such as {traced}."
        )
    size = branches.uncaptured(captures)
    if size is None or size[0] != captures[0].size[0]:
        return None
    return f"Some sizes, such as {format_shape(size[1:])}, were not captured, because {limit}."


def _tell_of_sizes(narrowing: str | None, prefix: str = "") -> None:
    if narrowing:
        notice(
            f"{prefix}{narrowing} Other sizes will be refused. --input-shape (in Python, "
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
    except Exception as error:  # The model's own code may raise anything.
        failures.stop_if_out_of_memory(error)
        return False
    return reference.is_close(part, whole[-2:])


def _train_mode(
    subject: Subject, evaluating: Sequence[Capture], told: str | None
) -> tuple[Json, TrainingRecord]:
    """The graphs to train with, and how their steps compare with the module's.

    `told` is what the user has heard of eval mode's sizes, which is not said again.
    """
    try:
        x = subject.example(branches.step_size(evaluating[0]))
        head, activated = train_output.find(subject, x)
    except Exception as error:  # The model's own code may raise anything.
        return branches.to_json(evaluating), TrainingRecord(_failing(train_check.failure(error)))
    subject = replace(subject, head=head, train=True)
    captures = evaluating
    not_captured = None
    try:
        captures = branches.explore(subject, first_capture(subject, evaluating[0].size[1:]))
    except JaxsegError as error:  # The eval-mode graph may still do the same.
        failures.stop_if_out_of_memory(error)
        not_captured = f"Its train mode differs from its eval mode, and was not captured. {error}"

    mode = branches.to_json(captures)
    verdicts: list[train_check.Verdict] = []
    for data in mode["graphs"]:
        capture = next(c for c in captures if c.translation and c.translation.graph is data)
        verdict = _compare(subject, capture, is_first=not verdicts)
        if verdict.difference:
            is_explained = not_captured and not verdict.has_failed
            return mode, TrainingRecord(
                not_captured if is_explained else _refusal(verdict, capture)
            )
        verdicts.append(verdict)
    if (narrowing := _narrowing(captures)) != told:
        _tell_of_sizes(narrowing, prefix="For training: ")
    unreached = tuple(verdict.unreached for verdict in verdicts)
    return mode, TrainingRecord(None, verdicts[0].frozen, unreached, activated)


def _compare(subject: Subject, capture: Capture, is_first: bool) -> train_check.Verdict:
    assert capture.translation is not None
    size = branches.step_size(capture)
    if trial_sizes.positions(size) > trial_sizes.MOST_TO_RUN // 2 and not is_first:
        notice(
            f"Training at sizes such as {format_shape(size[1:])} is too large to compare with "
            "PyTorch."
        )
        return train_check.Verdict()
    graph = StoredGraph.from_json(capture.translation.graph, subject.tensors.arrays)
    return train_check.compare(subject, graph, size)


def _refusal(verdict: train_check.Verdict, capture: Capture) -> str:
    if verdict.is_our_fault:
        return f"{verdict.difference}. {failures.ours()}"
    if verdict.has_failed:
        return _failing(str(verdict.difference))
    lacks = (
        f" It lacks {abbreviate(dict.fromkeys(capture.unfollowed))}." if capture.unfollowed else ""
    )
    return (
        f"Compared with PyTorch, {verdict.difference}.{lacks} Rewrite that with plain tensor ops "
        "and convert the model again, or train it in PyTorch."
    )


def _failing(failure: str) -> str:
    return f"In PyTorch, on the CPU, {failure}. Fix that, and convert the model again."
