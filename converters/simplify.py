"""Bringing an exported program within what the op table covers."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from jaxseg.converters.capture import quietly
from jaxseg.converters.translate import missing_ops
from jaxseg.errors import JaxsegError

_ROUNDS = 3


def simplified(program: ExportedProgram, output: int = 0) -> ExportedProgram:
    """The program without writes through views or unknown ops. It may have gained guards."""
    if _writes_through_a_view(program.graph_module):
        program = _decomposed(program, [])
    missing = first = missing_ops(program, output)
    for _ in range(_ROUNDS):
        if missing:  # PyTorch can write many rare ops in terms of common ones.
            program = _decomposed(program, list(missing.values()))
            missing = missing_ops(program, output)
    if missing:
        stuck = {line.rpartition(" at ")[2] for line in missing}
        lines = [line for line in first if line.rpartition(" at ")[2] in stuck] or first
        raise JaxsegError(
            "The model uses ops that jaxseg cannot convert:"
            + "".join(f"\n  {line}" for line in lines)
            + "\nWrite those lines with other ops, or move them out of the model."
        )
    return program


def _decomposed(program: ExportedProgram, ops: Sequence[Any]) -> ExportedProgram:
    """The program with no writes in place, and with `ops` replaced where PyTorch knows how."""
    known = {**torch._decomp.decomposition_table, **torch.export.default_decompositions()}
    try:
        with quietly():
            return program.run_decompositions({op: known[op] for op in ops if op in known})
    except Exception as error:  # Tracing again can fail in any op.
        if ops:
            return program
        raise JaxsegError(
            "The model writes to a tensor through a view, in a way that cannot be converted. "
            "Build a new tensor instead, such as with torch.cat or torch.where."
        ) from error


def _written(node: fx.Node) -> fx.Node | None:
    """The argument that an op overwrites."""
    for position, argument in enumerate(
        getattr(getattr(node.target, "_schema", None), "arguments", ())
    ):
        if argument.alias_info and argument.alias_info.is_write:
            value = node.args[position] if position < len(node.args) else node.kwargs[argument.name]
            return value if isinstance(value, fx.Node) else None
    return None


def _writes_through_a_view(module: fx.GraphModule) -> bool:
    """Whether a tensor is overwritten while another that shares its memory is still to be read."""
    order = {node: position for position, node in enumerate(module.graph.nodes)}
    sharing: dict[fx.Node, list[fx.Node]] = {}
    for node in module.graph.nodes:
        returns = getattr(getattr(node.target, "_schema", None), "returns", ())
        is_view = node.target is operator.getitem or any(r.alias_info for r in returns)
        target = _written(node)
        base = target or (node.args[0] if is_view else None)
        family = sharing.setdefault(base, [base]) if isinstance(base, fx.Node) else []
        if target is not None:
            readers = (user for other in family for user in other.users)
            if any(
                order[user] > order[node] and "sym_size" not in str(user.target) for user in readers
            ):
                return True
            if family[0].op == "placeholder" and any(_written(n) is None for n in family[1:]):
                return True
        family.append(node)
        sharing[node] = family
    subgraphs = (part for part in module.children() if isinstance(part, fx.GraphModule))
    return any(map(_writes_through_a_view, subgraphs))
