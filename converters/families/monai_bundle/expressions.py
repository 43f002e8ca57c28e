"""The `$` expressions of a MONAI bundle that are only data, such as `$@patch_size[0] // 2`.

They are parsed and evaluated here, node by node, and never handed to Python's `eval`. Only the
operators and functions in the tables below are known, and the size of each result is bounded.
"""

import ast
import enum
import operator
import posixpath
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

from jaxseg.converters import require

_REFERENCE = re.compile(r"@(\w*(?:(?:::|#)\w*)*)")
_LONGEST_TEXT = 2000
_LARGEST = 2**63
_MOST_ITEMS = 10_000

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (len, int, float, str, bool, abs, min, max, sum, sorted, list)},
    "round": lambda value, digits=None: round(float(value), digits),
    "tuple": list,
    "range": lambda *bounds: list(range(*bounds)[: _MOST_ITEMS + 1]),
    "os.path.join": posixpath.join,
    "copy.deepcopy": lambda value: value,
}


class NotData(Exception):
    """The expression's value could only be had by running it."""


def evaluate(text: str, follow: Callable[[str], Any]) -> Any:
    """The value of `$...`, with tuples as lists. `follow` gives the value of an `@` reference."""
    tree, references = _parse(text)
    try:
        return _Evaluator(lambda name: follow(references[name])).value(tree)
    except (TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise NotData from error


def dotted_name(node: ast.AST) -> str:
    """Such as "torch.where". Empty if the node is anything else."""
    if isinstance(node, ast.Attribute) and (owner := dotted_name(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def lambda_body(text: str) -> str:
    """The body of a `$lambda` of one argument, in standard spacing, with the argument called x."""
    tree, _ = _parse(text)
    if not isinstance(tree, ast.Lambda) or len(tree.args.args) != 1:
        raise NotData
    for node in ast.walk(tree.body):
        if isinstance(node, ast.Name) and node.id == tree.args.args[0].arg:
            node.id = "x"
    return ast.unparse(tree.body)


def _parse(text: str) -> tuple[ast.expr, dict[str, str]]:
    """Parse an expression, with a Python name in place of each `@` reference.

    Returns the tree, and the reference that each of those names stands for.
    """
    references: dict[str, str] = {}

    def named(match: re.Match[str]) -> str:
        name = f"_reference_{len(references)}"
        references[name] = match[1]
        return name

    if len(text) > _LONGEST_TEXT:
        raise NotData
    try:
        return ast.parse(_REFERENCE.sub(named, text[1:]).strip(), mode="eval").body, references
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise NotData from error


class _Evaluator:
    """Evaluates a syntax tree. `follow` gives the value of a name, which is a reference."""

    def __init__(self, follow: Callable[[str], Any]) -> None:
        self._follow = follow

    def value(self, node: ast.AST | None) -> Any:
        """Evaluate a node, and refuse a result that is too large."""
        result = None if node is None else self._unchecked(node)
        if _count(result) > _MOST_ITEMS or (isinstance(result, int) and abs(result) > _LARGEST):
            raise NotData
        return result

    def _unchecked(self, node: ast.AST) -> Any:
        """Evaluate one node. Any syntax that is not listed here is not data."""
        value = self.value
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return self._follow(node.id)
            case ast.Attribute():
                return _monai_constant(dotted_name(node))
            case ast.List() | ast.Tuple():
                return [value(item) for item in node.elts]
            case ast.Dict() if None not in node.keys:
                return dict(zip(map(value, node.keys), map(value, node.values), strict=True))
            case ast.JoinedStr():
                return "".join(str(value(part)) for part in node.values)
            case ast.FormattedValue(conversion=-1, format_spec=None):
                return value(node.value)
            case ast.Subscript():
                return value(node.value)[value(node.slice)]
            case ast.Slice():
                return slice(value(node.lower), value(node.upper), value(node.step))
            case ast.IfExp():
                return value(node.body if value(node.test) else node.orelse)
            case ast.BoolOp():
                for operand in node.values:
                    result = value(operand)
                    if bool(result) == isinstance(node.op, ast.Or):  # This operand decides.
                        break
                return result
            case ast.UnaryOp():
                return _OPERATORS[type(node.op)](value(node.operand))
            case ast.BinOp():
                return _arithmetic(node.op, value(node.left), value(node.right))
            case ast.Compare():
                sides = [value(side) for side in (node.left, *node.comparators)]
                tests = [_OPERATORS[type(op)] for op in node.ops]
                return all(test(*sides[i : i + 2]) for i, test in enumerate(tests))
            case ast.Call(func=ast.Attribute(attr="to") as method):  # As in @network.to(@device).
                return value(method.value)
            case ast.Call(keywords=[]):
                function = _FUNCTIONS[dotted_name(node.func)]
                arguments = [value(argument) for argument in node.args]
                try:
                    return function(*arguments)
                except ValueError as error:
                    raise NotData from error
        raise NotData


def _arithmetic(op: ast.operator, left: Any, right: Any) -> Any:
    """Apply a binary operator. A result that would be huge is refused before it is made."""
    sequences = [side for side in (left, right) if isinstance(side, str | bytes | list)]
    if sequences and isinstance(op, ast.Mult):
        times = right if sequences[0] is left else left
        if len(sequences[0]) * times > _MOST_ITEMS:
            raise NotData
    elif sequences and not isinstance(op, ast.Add):
        raise NotData
    if isinstance(op, ast.Pow) and abs(right) > 64:
        raise NotData
    return _OPERATORS[type(op)](left, right)


def _count(value: Any) -> int:
    """How many items a value holds at all depths, counted no further than the limit."""
    total = 0
    pending = [value]
    while pending and total <= _MOST_ITEMS:
        item = pending.pop()
        if isinstance(item, str | bytes | list | dict):
            total += len(item)
        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list):
            pending += item
    return total


def _monai_constant(name: str) -> Any:
    """A member of one of MONAI's enumerations, such as monai.utils.CommonKeys.IMAGE."""
    *package, kind, member = ["", *name.split(".")]
    if not kind or package[1:2] not in ([], ["monai"]) or not member.isupper():
        raise NotData
    require("monai", "Converting a MONAI bundle", "monai")
    enumeration: Any = vars(import_module("monai.utils.enums")).get(kind)
    if not isinstance(enumeration, enum.EnumMeta):
        raise NotData
    return enumeration.__members__[member].value
