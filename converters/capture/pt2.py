"""Building an `Imported` model from a `.pt2` file, which holds a program exported already.

The model's code is not at hand, so there is one mode and one code path. Its guards are the
constraints on sizes that were saved with the program.
"""

from dataclasses import asdict
from typing import Any

import torch
from torch.export import ExportedProgram

from jaxseg._utils.formatting import format_shape
from jaxseg.aten import guards
from jaxseg.aten.schema import StoredGraph, TrainingRecord
from jaxseg.converters import nested, torch_private
from jaxseg.converters.capture import conditions
from jaxseg.converters.capture.build_model import build
from jaxseg.converters.capture.conditions import Condition, ConditionRecorder, Kind
from jaxseg.converters.capture.outputs import Head
from jaxseg.converters.capture.tensor_table import TensorTable
from jaxseg.converters.capture.to_json import Translation, translate
from jaxseg.converters.checks import reference
from jaxseg.converters.checks.replay import replay
from jaxseg.converters.isolation.threads import quietly
from jaxseg.errors import notice
from jaxseg.models.imported import Imported


def import_program(program: ExportedProgram, head: Head) -> Imported:
    """Take a loaded `.pt2` file, for the sizes that it was exported for."""
    parameters = dict(program.named_parameters())
    tensors = TensorTable(program.state_dict, parameters)
    examples: dict[Any, Any] = {node.name: node.meta.get("val") for node in program.graph.nodes}
    (x,) = (examples[name] for name in program.graph_signature.user_inputs)
    results = [examples.get(name) for name in program.graph_signature.user_outputs]
    outputs = program.call_spec.out_spec.unflatten(results)
    fields = head.fields(outputs)
    order = list(map(id, results))
    positions = {name: order.index(id(y)) for name, y in nested.tensors(fields).items()}
    batch, channels, *spatial = (int(torch_private.example_value(n)) for n in x.shape)

    recorder = ConditionRecorder()
    saved = _saved_guards(program, x, recorder)
    with quietly():
        with recorder.recording():
            translation = translate(program, tensors.name_of, nested.emptied(fields), positions)
        added = conditions.classify(recorder, (batch, *spatial), lambda size: False)
    if f"batch == {batch}" in saved and _takes_any_batch(translation, tensors, x):
        saved.remove(f"batch == {batch}")
    if any(isinstance(size, int) for size in x.shape[2:]):
        notice(f"The model's graph is fixed to inputs of {format_shape(spatial)}.")
    # The program itself refuses the sizes that it was not exported for.
    all_conditions = [*(Condition(text, kind=Kind.ERROR) for text in saved), *added]
    return build(
        tensors,
        traced=[batch, channels, *spatial],
        **head.channels(outputs),
        separable=True,
        eval={"graphs": [translation.graph], "paths": [conditions.to_path(all_conditions, 0)]},
        train=None,
        training=asdict(TrainingRecord()),
    )


def _saved_guards(
    program: ExportedProgram, x: torch.Tensor, recorder: ConditionRecorder
) -> list[str]:
    """Every condition on the input's sizes. It also tells the recorder the symbols' names."""
    batch, *spatial = guards.names(x.dim() - 2)
    texts = torch_private.saved_guards(program, [batch, str(x.shape[1]), *spatial])
    for name, size in zip((batch, *spatial), (x.shape[0], *x.shape[2:]), strict=True):
        formula = torch_private.expression(size)
        if isinstance(formula, int) or formula.is_number:
            texts.append(f"{name} == {formula}")
            continue
        # A derived size is `step * symbol + offset`.
        (symbol,) = formula.free_symbols
        offset = formula.subs(symbol, 0)
        step = formula.subs(symbol, 1) - offset
        root = name if formula == symbol else f"(({name} - {offset}) // {step})"
        if step != 1:
            texts.append(f"({name} - {offset}) % {step} == 0")
        if recorder.names.setdefault(symbol, root) != root:
            texts.append(f"{root} == {recorder.names[symbol]}")
        # By default, export gives every size a lower bound of 2, which the graph does not need.
        bounds = program.range_constraints.get(formula)
        if bounds is not None and bounds.lower > 2:
            texts.append(f"{name} >= {bounds.lower}")
        if bounds is not None and bounds.upper < 2**40:
            texts.append(f"{name} <= {bounds.upper}")
    return list(dict.fromkeys(part for text in texts for part in conditions.conjuncts(text)))


def _takes_any_batch(translation: Translation, tensors: TensorTable, example: torch.Tensor) -> bool:
    """Whether a graph treats each example alone, though export fixed its batch, as by default."""
    batch, channels, *spatial = (int(torch_private.example_value(n)) for n in example.shape)
    graph = StoredGraph.from_json(translation.graph, tensors.arrays)
    x = reference.probes(channels, (batch, *spatial))
    # The graph runs on a smaller batch and on a larger one, made of the same examples.
    other_batches = ([0], [*range(batch), 0])

    def outputs_for(rows: list[int]) -> dict[str, torch.Tensor]:
        return replay(graph, [x[rows]], tensors.in_torch(x.dtype))[0]

    try:
        with torch.no_grad():
            whole = outputs_for(list(range(batch)))
            actual = [outputs_for(rows) for rows in other_batches]
        expected = [{name: y[rows] for name, y in whole.items()} for rows in other_batches]
    except Exception:  # Outside its guards, a graph may fail in any op.
        return False
    return all(map(reference.are_close, actual, expected))
