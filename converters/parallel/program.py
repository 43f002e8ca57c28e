"""A checked graph as a function for the runtime to compile."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import torch

from jaxseg.converters import verify
from jaxseg.converters.capture import Subject
from jaxseg.converters.parallel.checked import Checked
from jaxseg.converters.parallel.crossing import to_jax
from jaxseg.converters.randomness import seeded
from jaxseg.converters.replay import replay
from jaxseg.graph.context import Context
from jaxseg.graph.interpret import Interpreter
from jaxseg.graph.results import Output
from jaxseg.graph.rewrites import optimised
from jaxseg.graph.structure import joined_inputs, split_inputs
from jaxseg.ops.pointwise import cast
from jaxseg.runtime.function import Problem, WholeFunction
from jaxseg.runtime.runtime import Runtime

# Among a function's tensors, the data of the random key.
KEY = "<key>"


@dataclass
class GraphFunction:
    """`(tensors, *maps) -> (outputs, the tensors written)`, with floats as wide as the image's.

    Attributes:
        dtype: That of the convolutions, if not the image's.
        inputs: How many the module takes.
        types: What each output's type was before it was widened. Known once it is traced.
    """

    checked: Checked
    dtype: Any
    inputs: int
    has_backward: bool
    types: dict[str, str] = field(default_factory=dict)

    def __call__(self, tensors: Mapping[str, Any], *maps: Any) -> tuple[dict[str, Output], Any]:
        x, *others = joined_inputs(tensors, maps, self.inputs)
        graph, kinds, draws = self.checked.graph, self.checked.kinds, itertools.count()

        def key() -> jax.Array:
            return jax.random.fold_in(jax.random.wrap_key_data(tensors[KEY]), next(draws))

        varying = {None, *(name for name in kinds if kinds[name] == "parameter")}
        run = Interpreter(graph, Context(self.dtype or x.dtype, key), varying, self.has_backward)
        own, wanted = {name: tensors[name] for name in kinds}, list(graph.outputs.values())
        found, written = optimised(lambda x: run([x, *others], own, wanted), x)
        outputs = dict(zip(graph.outputs, found, strict=True))
        self.types = {name: y.data.dtype.name for name, y in outputs.items()}
        for name, y in outputs.items():
            if jax.dtypes.issubdtype(y.data.dtype, np.inexact):
                outputs[name] = replace(y, data=cast(y.data, x.dtype, y.is_map))
        return outputs, {n: cast(value, own[n].dtype, is_map=False) for n, value in written.items()}


def check_compiled(subject: Subject, checked: Checked, runtime: Runtime) -> None:
    """Compare the graph on the devices with the same graph in PyTorch, without its dropout.

    The two draw different random numbers, so outputs that stay random are left out.
    """
    nodes = [
        replace(node, args=[*node.args[:2], False]) if "dropout." in node.op else node
        for node in checked.graph.nodes
    ]
    checked = replace(checked, graph=replace(checked.graph, nodes=tuple(nodes)))

    def in_pytorch(x: torch.Tensor, seed: int = 0) -> dict[str, np.ndarray]:
        inputs, tensors = subject.signature.inputs(x), subject.tensors.in_torch(x.dtype)
        with torch.no_grad(), seeded(seed):
            outputs = replay(checked.graph, inputs, tensors)[0]
        return {name: y.numpy() for name, y in outputs.items() if y.is_floating_point()}

    x = subject.example(checked.size)
    expected = in_pytorch(x)
    again = in_pytorch(x, seed=1) if checked.graph.is_random() else expected
    steady = [name for name, y in expected.items() if np.array_equal(y, again[name])]
    if not steady:
        return
    inputs = subject.signature.inputs(x)
    tensors, maps = split_inputs(jax_inputs(inputs, "cpu"))
    tensors |= {name: subject.tensors.arrays[name] for name in checked.kinds}
    tensors[KEY] = np.zeros(2, np.uint32)
    problem = Problem(GraphFunction(checked, None, len(inputs), False), tensors, maps)
    program = WholeFunction(problem, runtime, "none", runtime.halo_choices[0])
    found = program.forward(tensors, *maps)[0]
    verify.compare(
        actual={name: _in_pytorchs_layout(found[name]) for name in steady},
        expected={name: expected[name] for name in steady},
        original=in_pytorch,
        x=x,
        devices=len(runtime.devices),
    )


def jax_inputs(inputs: Sequence[torch.Tensor], platform: str) -> list[Any]:
    """Those with as many axes as the image become channels-last."""
    floats = torch.promote_types(inputs[0].dtype, torch.float32)
    return [to_jax(x, floats, platform, is_map=x.dim() == inputs[0].dim()) for x in inputs]


def _in_pytorchs_layout(y: Output) -> np.ndarray:
    array = np.asarray(y.data)
    return np.moveaxis(array, -1, 1).reshape(y.shape) if y.is_map else array
