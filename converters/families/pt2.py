"""Files from `torch.export.save`.

`torch.export.load` unpickles objects, evaluates text and loads compiled code if the archive asks it
to. Unless the file is trusted, it gets a copy in which only tensors and a plain graph are left.
"""

import ast
import io
import json
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from jaxseg._utils.config import parse_config
from jaxseg._utils.formatting import summarise_error
from jaxseg.converters import torch_private
from jaxseg.converters.loading.checkpoint import damaged, needs_trust
from jaxseg.converters.loading.source import Rebuilt, Source
from jaxseg.errors import JaxsegError, notice

# These patterns list what an untrusted archive may hold: entries, ops, containers and syntax.
_RAW = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|data/(weights/weight|constants/tensor)_\d+"
)
_SAMPLE = "data/sample_inputs/model.pt"
_JSON = re.compile(r"models/model\.json|data/(weights|constants)/model_\1_config\.json")
_TARGET = re.compile(
    r"torch\.ops\.aten\.(?!save\.|from_file\.)\w+\.\w+|torch\.sym_[a-z]+|math\.[a-z]+"
    r"|torch\.ops\.higher_order\.wrap_with_(set_grad_enabled|autocast)"
    r"|_operator\.(getitem|add|sub|mul|floordiv|truediv|mod|pow|neg|pos|eq|ne|lt|le|gt|ge|and_|or_)"
)
_CONTAINERS = (None, "builtins.tuple", "builtins.list", "builtins.dict", "collections.OrderedDict")
# Expressions of sizes are made of these names, in SymPy's spelling and in Python's.
_FUNCTIONS = re.compile(
    r"Symbol|Integer|Float|Rational|Add|Mul|Pow|Max|Min|Abs|And|Or|Not|(Une|E)quality|Eq|Ne"
    r"|(Strict)?(Less|Greater)Than|(Python)?Mod|(Floor|Ceil|Clean|IntTrue|FloatTrue)Div|ToFloat"
    r"|(Trunc|Floor|Ceil|Round)To(Int|Float)|FloatPow|PowByNatural|floor|ceiling|true|false"
    r"|L|math|max|min|abs|int|float|round|size|stride|storage_offset|trunc|ceil"
)
_SYNTAX = (
    *(ast.Expression, ast.Call, ast.keyword, ast.Subscript, ast.Load, ast.BinOp, ast.UnaryOp),
    *(ast.BoolOp, ast.Compare, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


def recognises(source: Source) -> bool:
    return source.format == "pt2" and source.options.model is None


def load(source: Source) -> Rebuilt:
    """Load the program. It is translated as it is, and not captured again."""
    from jaxseg.converters.capture.pt2 import import_program

    source.refuse_model_args()
    source.refuse_weights_key()
    program = read(source.path, trust=source.options.trust)
    names = program.graph_signature.user_inputs
    inputs = [node.meta.get("val") for node in program.graph.nodes if node.name in names]
    if len(names) != 1 or not isinstance(inputs[0], torch.Tensor):
        raise JaxsegError(f"{source.path} takes {len(names)} inputs. Export it with one image.")
    batch, *shape = map(torch_private.example_value, inputs[0].shape)
    notice("A .pt2 file has no train mode: in training, it will behave as it did when exported.")
    return Rebuilt(
        (_Batched(program.module(), batch),),
        stored=(dict(program.state_dict),),
        input_shape=tuple(shape),
        details={"class": "ExportedProgram"},
        build=lambda module, shape, head: import_program(program, head),
    )


def read(path: Path, *, trust: bool) -> torch.export.ExportedProgram:
    """Load the program. Unless trusted, it may do nothing but compute."""
    data = io.BytesIO(path.read_bytes()) if trust else _screened(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.export.load(data)
    except Exception as error:  # Its format changes between releases, and fails in many ways.
        raise JaxsegError(
            f"PyTorch {torch.__version__} cannot load {path}: {summarise_error(error)}. Export it "
            "again on the CPU with this version, or convert its weights with --model."
        ) from error


class _Batched(torch.nn.Module):
    """Runs one image through a program whose batch size may be fixed at more."""

    def __init__(self, program: torch.nn.Module, batch: int) -> None:
        super().__init__()
        self.program = program
        self.batch = batch

    def forward(self, x: torch.Tensor) -> Any:
        outputs = self.program(torch.cat([x] * self.batch))
        return torch_private.tree_map_only(torch.Tensor, lambda y: y[:1], outputs)


def _screened(path: Path) -> io.BytesIO:
    """A copy of the archive that is safe to load. Raises if it holds anything that might run."""
    copy = io.BytesIO()
    try:
        with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copy, "w") as screened:
            for entry in archive.namelist():
                name = entry.partition("/")[2]
                data = archive.read(entry)
                if _JSON.fullmatch(name):
                    data = json.dumps(_screen(parse_config(data.decode(), str(path)))).encode()
                elif name == _SAMPLE:
                    _check_sample(data)
                elif name.startswith("extra/"):
                    continue
                elif not _RAW.fullmatch(name):
                    raise _Unsafe(f"the entry {entry!r}")
                screened.writestr(f"model/{name}", data)
    except _Unsafe as error:
        raise needs_trust(path, f"more than tensors and a graph ({error})") from None
    except (zipfile.BadZipFile, UnicodeDecodeError):
        raise damaged(path) from None
    copy.seek(0)
    return copy


class _Unsafe(Exception):
    """A part of the archive that loading might run."""


def _check_sample(data: bytes) -> None:
    """Refuse example inputs that are more than tensors."""
    try:
        if data:
            torch.load(io.BytesIO(data), weights_only=True)
    except Exception:  # PyTorch would try again, with no restriction.
        raise _Unsafe("pickled example inputs") from None


def _screen(value: Any, key: str = "") -> Any:
    """The same JSON without its metadata. Raises unless all text is plain names and arithmetic."""
    if isinstance(value, list):
        return [_screen(item, key) for item in value]
    if isinstance(value, dict):
        if key == "metadata":
            return {name: value[name] for name in ("stack_trace",) if name in value}
        if value.get("use_pickle"):
            raise _Unsafe("a pickled object")
        return {_screen(name): _screen(item, name) for name, item in value.items()}
    if isinstance(value, str) and not _is_plain(value, key):
        raise _Unsafe(f"{key or 'the name'} {value[:60]!r}")
    return value


def _is_plain(text: str, key: str) -> bool:
    """Whether a string is harmless, given the JSON key that it is under."""
    try:
        match key:
            case "target" | "as_operator":
                return bool(_TARGET.fullmatch(text))
            case "expr_str" | "guards_code":
                return all(map(_is_arithmetic, ast.walk(ast.parse(text, mode="eval"))))
            case "in_spec" | "out_spec":
                return _is_container(json.loads(text)[1])
            case "as_string":  # Only ever quoted.
                return True
    except (SyntaxError, ValueError, LookupError, TypeError, RecursionError):
        return False
    # Names are pasted into generated code. The ranges of sizes have keys such as `2*s0 + 1`.
    return bool(re.fullmatch(r"[\w.+-]*|[s\d +*-]+", text))


def _is_arithmetic(node: ast.AST) -> bool:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return bool(_FUNCTIONS.fullmatch(name))
        case ast.Constant(value=value):
            return bool(re.fullmatch(r"[\w.+-]*", str(value))) and "__" not in str(value)
    return isinstance(node, _SYNTAX)


def _is_container(spec: dict[str, Any]) -> bool:
    """Whether a pytree's description has only the built-in containers, with plain keys."""
    keys = json.loads(spec["context"] or "null") or []
    return (
        spec["type"] in _CONTAINERS
        and all(isinstance(key, str | int) and _is_plain(str(key), "") for key in keys)
        and all(map(_is_container, spec["children_spec"]))
    )
