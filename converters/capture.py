"""Capturing a module with `torch.export`, and finding the sizes at which the capture holds."""

import ast
import contextlib
import io
import logging
import math
import re
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.fx.experimental._config as symbolic_config
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from jaxseg.converters import outputs, reference
from jaxseg.converters.messages import gist
from jaxseg.converters.patches import OpenSizes, exportable
from jaxseg.errors import JaxsegError
from jaxseg.graph import guards

# The wrapper's name for the module, which export puts before every tensor's.
PREFIX = "network."
# Seconds after which a capture with open sizes gives way to one at a fixed size.
_PATIENCE = 300
_SIZE = re.compile(r"L\[[^\]]*\](?:\[[^\]]*\])*\.size\(\)\[(\d)\]")


class _OneOutput(torch.nn.Module):
    def __init__(self, network: torch.nn.Module, output: str | None) -> None:
        super().__init__()
        self.network, self.output = network, output

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with OpenSizes():
            return outputs.select(self.network(x), self.output)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Export logs, warns and prints partial graphs. Its errors say all that a user needs."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def export(
    module: torch.nn.Module,
    x: torch.Tensor,
    output: str | None,
    train: bool = False,
    any_size: bool = True,
) -> ExportedProgram:
    """Export undecomposed, with the batch and the spatial sizes left open where they can be."""
    open_axes = dict.fromkeys([0, *range(2, x.dim() if any_size else 2)], Dim.AUTO)
    # Without this setting, every size that might be 1 gets a guard.
    oblivious = symbolic_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    deadline = time.monotonic() + (_PATIENCE if any_size else math.inf)

    def check_time(*_: Any) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError("reasoning about sizes took too long")

    with exportable(module, train, x.dtype) as undo, oblivious, quietly(), torch.enable_grad():
        for part in module.modules():
            undo.enter_context(part.register_forward_pre_hook(check_time))
        wrapped = _OneOutput(module, output)
        return torch.export.export(wrapped, (x,), dynamic_shapes=(open_axes,), strict=False)


def first_export(
    module: torch.nn.Module, shape: Sequence[int], output: str | None, dtype: torch.dtype
) -> ExportedProgram:
    """The most general capture that works, in eval mode."""
    # Shifted windows nest size arithmetic so deeply that export with open sizes never ends.
    is_swin = any("Swin" in type(part).__name__ for part in module.modules())
    errors = []
    for any_size in (False,) if is_swin else (True, False):
        for batch in (2, 1):  # At batch 1, export cannot tell the batch from a broadcast.
            try:
                return export(
                    module, torch.zeros(batch, *shape, dtype=dtype), output, False, any_size
                )
            except TimeoutError:
                break
            except Exception as error:  # The model's own code may raise anything.
                errors.append(error)
    raise JaxsegError(
        f"torch.export cannot capture this model ({gist(errors[0])}). The usual cause is "
        "code that branches on a tensor's values, or calls .item() or NumPy. Write it with "
        "tensor ops such as torch.where."
    ) from errors[0]


def is_fixed(program: ExportedProgram) -> bool:
    """Whether export has fixed a spatial size, which it does without a word."""
    sizes = example_of(program).shape[2:]
    return any(isinstance(size, int) or size.node.expr.is_number for size in sizes)


def example_of(program: ExportedProgram) -> Any:
    """The fake tensor that stands for the input."""
    (name,) = program.graph_signature.user_inputs
    return next(node.meta["val"] for node in program.graph.nodes if node.name == name)


def traced_shape(program: ExportedProgram) -> tuple[int, ...]:
    return tuple(n if isinstance(n, int) else int(n.node.hint) for n in example_of(program).shape)


def guards_of(program: ExportedProgram) -> list[str]:
    """Every condition on the input's sizes. Export keeps them beside the graph, not in it."""
    shape = example_of(program).shape
    batch, *spatial = guards.names(len(shape) - 2)
    axes = [batch, str(shape[1]), *spatial]
    found = [_SIZE.sub(lambda m: axes[int(m[1])], code) for code in program._guards_code]
    named: dict[Any, str] = {}
    for name, size in zip(axes, shape, strict=True):
        expression: Any = size if isinstance(size, int) else size.node.expr
        if isinstance(size, int) or expression.is_number:
            found += [] if name.isdecimal() else [f"{name} == {expression}"]
            continue
        # A derived size is `step * symbol + offset`.
        (symbol,) = expression.free_symbols
        offset = expression.subs(symbol, 0)
        step = expression.subs(symbol, 1) - offset
        root = name if expression == symbol else f"({name} - {offset}) // {step}"
        found += [f"({name} - {offset}) % {step} == 0"] * (step != 1)
        found += [f"{root} == {named[symbol]}"] if symbol in named else []
        named.setdefault(symbol, root)
        if (bounds := program.range_constraints.get(expression)) is not None:
            found += [f"{name} >= {bounds.lower}"] * bool(bounds.lower > 2)
            found += [f"{name} <= {bounds.upper}"] * bool(bounds.upper < 2**40)
    return list(dict.fromkeys(part for text in found for part in _conjuncts(text)))


def _conjuncts(text: str) -> list[str]:
    text = re.sub(r"\b(math\.|torch\.(_?sym_)?)", "", text)
    tree = ast.parse(text, mode="eval").body
    if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And):
        return [part for value in tree.values for part in _conjuncts(ast.unparse(value))]
    return [ast.unparse(tree)]


def widen(
    program: ExportedProgram, module: torch.nn.Module, output: str | None
) -> tuple[list[str], bool]:
    """The guards that matter, and whether PyTorch rejects every size tried outside them.

    Export also guards on choices that change no value, such as a memory layout at batch 1. Such a
    guard is dropped only if, at a size that breaks it, the graph still equals the module.
    """
    kept = guards_of(program)
    batch, channels, *traced = traced_shape(program)
    small = guards.fit(
        kept, [min(n, 64 if len(traced) == 2 else 32) for n in traced], (batch, *traced)
    )
    base = small or tuple(traced)
    complete = True
    for count, size in [(1, base), (3, base), *((batch, size) for size in _around(base))]:
        broken = guards.failing(kept, count, size)
        if not broken or (count == batch and not complete):
            continue
        x = torch.cat([reference.probe((channels, *size)) * (1 + i) for i in range(count)])
        x = x.to(example_of(program).dtype)
        try:
            expected = outputs.select(reference.run(module, x), output)
        except Exception:  # The model's own code may raise anything.
            continue
        if _agrees(program, x, expected):
            kept = [guard for guard in kept if guard not in broken]
        elif count == batch:
            complete = False
    return kept, complete


def _around(base: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Sizes that change the parity of each level, on all axes and on each. Then tiny ones."""
    for step in (1, 2, 4, 8, 16, 32):
        yield tuple(n + step for n in base)
    for axis in range(len(base)):
        for step in (1, -1, 32):
            yield tuple(max(n + step * (i == axis), 1) for i, n in enumerate(base))
    for extent in (32, 16, 8, 4, 2, 1):
        yield (extent,) * len(base)
        yield (extent, *base[1:])
        yield (*base[:-1], extent)


def inputs_of(program: ExportedProgram) -> dict[str, Any]:
    """The real tensor behind each placeholder, by the placeholder's name. The input has None."""
    held = {**program.state_dict, **program.constants}
    return {
        spec.arg.name: None if spec.kind == InputKind.USER_INPUT else held[spec.target]
        for spec in program.graph_signature.input_specs
    }


def takes_any_batch(program: ExportedProgram, output: int) -> bool:
    """Whether a graph treats each example alone, though export fixed its batch, as by default."""
    batch, *shape = traced_shape(program)
    x = torch.cat([reference.probe(shape) * (1 + i) for i in range(batch)])
    x = x.to(example_of(program).dtype)
    expected = _run(program, x, output)
    others = ([0], [*range(batch), 0])
    return all(_agrees(program, x[rows], expected[rows], output) for rows in others)


def _run(program: ExportedProgram, x: torch.Tensor, output: int) -> torch.Tensor:
    def copied(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to("cpu", x.dtype if tensor.is_floating_point() else None, copy=True)

    with torch.no_grad():
        arguments = [copied(x if t is None else t) for t in inputs_of(program).values()]
        results = program.graph_module(*arguments)
    # Updated buffers come before the model's own outputs.
    return results[output - len(program.graph_signature.user_outputs)]


def _agrees(
    program: ExportedProgram, x: torch.Tensor, expected: torch.Tensor, output: int = 0
) -> bool:
    try:
        actual = _run(program, x, output)
    except Exception:  # Outside its guards, a graph may fail in any op.
        return False
    limit = 1e-5 * expected.abs().max()
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= limit)
