"""Building an `Imported` model from any PyTorch module: its graphs, its guards and its tensors.

This is capture's entry point. It captures every code path in eval mode and again in train mode,
compares training steps with PyTorch's, and tells the user of any sizes that were left out.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import jax
import torch

from jaxseg._utils.formatting import abbreviate, format_shape
from jaxseg.aten.schema import VERSION, StoredGraph, StoredModel, TrainingRecord
from jaxseg.converters.capture import branches, train_output, trial_sizes
from jaxseg.converters.capture.conditions import Kind
from jaxseg.converters.capture.export import Capture, Subject, first_capture
from jaxseg.converters.capture.functionalize import Json
from jaxseg.converters.capture.outputs import Head
from jaxseg.converters.capture.signature import Signature
from jaxseg.converters.capture.tensor_table import TensorTable, float_type
from jaxseg.converters.checks import failures, reference, training
from jaxseg.converters.isolation.randomness import converting
from jaxseg.errors import JaxsegError, notice
from jaxseg.models.imported import Imported


@converting()
def import_module(
    module: torch.nn.Module,
    input_shape: Sequence[int],
    head: Head = Head(),  # noqa: B008  It is frozen.
    signature: Signature = reference.ONE_IMAGE,
) -> Imported:
    """Capture a module in both modes.

    Args:
        module: The module, which is left as it was.
        input_shape: `(channels, *spatial)` of an input that it accepts.
        head: Which of its outputs to keep.
        signature: How it is called.
    """
    channels, *spatial = input_shape
    tensors = TensorTable.of(module, module.state_dict())
    dtype = float_type(module.parameters())
    subject = Subject(module, tensors, channels, dtype, head, signature=signature)

    first = first_capture(subject, spatial)
    captures = branches.explore(subject, first)
    limitation = _size_limitation(captures)
    _report_limitation(limitation)
    train_json, record = _train_mode(subject, captures, limitation)
    if record.refusal:
        notice(f"The model predicts as in PyTorch, but cannot be trained. {record.refusal}")
    eval_json = branches.to_json(captures)
    example_outputs = subject.run(subject.example(branches.step_size(first)))
    return build(
        subject.tensors,
        traced=[first.size[0], *input_shape],
        inputs=[other.to_json() for other in signature.others],
        **head.channels(example_outputs),
        separable=_is_separable(subject, captures),
        eval=eval_json,
        train=None if train_json == eval_json else train_json,
        training=asdict(record),
    )


def build(tensors: TensorTable, **fields: Any) -> Imported:
    """The model with these fields of graph.json."""
    data = {"version": VERSION, "tensors": tensors.to_json(), "aliases": tensors.aliases, **fields}
    # The data goes through text, so that the model is the same now as once it is saved and loaded.
    model = Imported(StoredModel(json.loads(json.dumps(data))))
    for key, array in tensors.arrays.items():
        model.tensors_by_name[key].set_value(jax.device_put(array))
    return model


def _size_limitation(captures: Sequence[Capture]) -> str | None:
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


def _report_limitation(limitation: str | None, prefix: str = "") -> None:
    if limitation:
        notice(
            f"{prefix}{limitation} Other sizes will be refused. --input-shape (in Python, "
            "input_shape) chooses one that is sure to work."
        )


def _is_separable(subject: Subject, captures: Sequence[Capture]) -> bool:
    """Whether each example of a batch is treated alone, and as it would be in another batch."""
    if not any("batch" in c.text and c.kind != Kind.ERROR for c in captures[0].conditions):
        return True
    spatial = branches.smallest_size(captures[0])[1:]
    x = subject.example((6, *spatial))
    try:
        whole = subject.head.of(subject.run(x))
        part = subject.head.of(subject.run(x[-2:]))
    except Exception as error:  # The model's own code may raise anything.
        failures.stop_if_out_of_memory(error)
        return False
    return reference.is_close(part, whole[-2:])


def _train_mode(
    subject: Subject, eval_captures: Sequence[Capture], reported: str | None
) -> tuple[Json, TrainingRecord]:
    """The graphs to train with, and how their steps compare with the module's.

    `reported` is the limitation of eval mode's sizes, which the user is not told of twice.
    """
    try:
        x = subject.example(branches.step_size(eval_captures[0]))
        head, activated = train_output.find(subject, x)
    except Exception as error:  # The model's own code may raise anything.
        return branches.to_json(eval_captures), TrainingRecord(
            _fails_in_pytorch(training.failure(error))
        )
    subject = replace(subject, head=head, train=True)
    captures = eval_captures
    not_captured = None
    try:
        captures = branches.explore(subject, first_capture(subject, eval_captures[0].size[1:]))
    except JaxsegError as error:  # The eval-mode graph may still do the same.
        failures.stop_if_out_of_memory(error)
        not_captured = f"Its train mode differs from its eval mode, and was not captured. {error}"

    mode = branches.to_json(captures)
    verdicts: list[training.Verdict] = []
    for data in mode["graphs"]:
        capture = next(c for c in captures if c.translation and c.translation.graph is data)
        verdict = _compare(subject, capture, is_first=not verdicts)
        if verdict.difference:
            is_explained = not_captured and not verdict.has_failed
            return mode, TrainingRecord(
                not_captured if is_explained else _refusal(verdict, capture)
            )
        verdicts.append(verdict)
    if (limitation := _size_limitation(captures)) != reported:
        _report_limitation(limitation, prefix="For training: ")
    unreached = tuple(verdict.unreached for verdict in verdicts)
    return mode, TrainingRecord(None, verdicts[0].frozen, unreached, activated)


def _compare(subject: Subject, capture: Capture, is_first: bool) -> training.Verdict:
    """Compare training steps on a capture's graph. Only the first is compared however large."""
    assert capture.translation is not None
    size = branches.step_size(capture)
    if trial_sizes.positions(size) > trial_sizes.MOST_TO_RUN // 2 and not is_first:
        notice(
            f"Training at sizes such as {format_shape(size[1:])} is too large to compare with "
            "PyTorch."
        )
        return training.Verdict()
    graph = StoredGraph.from_json(capture.translation.graph, subject.tensors.arrays)
    return training.compare(subject, graph, size)


def _refusal(verdict: training.Verdict, capture: Capture) -> str:
    """The message that says why the model cannot be trained."""
    if verdict.is_our_fault:
        return f"{verdict.difference}. {failures.ask_for_report()}"
    if verdict.has_failed:
        return _fails_in_pytorch(str(verdict.difference))
    message = f"Compared with PyTorch, {verdict.difference}."
    if capture.unfollowed:
        message += f" The converted model lacks {abbreviate(dict.fromkeys(capture.unfollowed))}."
    return f"{message} {verdict.remedy}, and convert the model again."


def _fails_in_pytorch(failure: str) -> str:
    return f"In PyTorch, on the CPU, {failure}. Fix that, and convert the model again."
