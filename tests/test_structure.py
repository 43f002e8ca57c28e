"""Rules on the source that the layers in pyproject.toml do not cover."""

import ast
from graphlib import TopologicalSorter

from tests.scratch import ROOT


def modules():
    """Each module's name as it is installed, and its syntax tree."""
    for folder, package in (("jaxseg", "jaxseg"), ("converters", "jaxseg.converters")):
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT / folder).with_suffix("").parts
            name = ".".join([package, *parts]).removesuffix(".__init__")
            yield name, ast.parse(path.read_text("utf-8"))


def test_no_imports_go_round_in_a_circle_even_inside_functions():
    trees = dict(modules())
    imports = {}
    for name, tree in trees.items():
        statements = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        named = [(f"{s.module}.{alias.name}", s.module) for s in statements for alias in s.names]
        imports[name] = {inner if inner in trees else outer for inner, outer in named}
    assert "jaxseg.engine.choose" in imports["jaxseg.engine.engine"]
    TopologicalSorter(imports).prepare()  # It raises an error that names the circle.
