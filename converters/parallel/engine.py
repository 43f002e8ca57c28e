"""From a call of the wrapper to a compiled program: what is captured and compiled, and when."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np
import torch

from jaxseg.converters import nested, reference
from jaxseg.converters.capture import Subject
from jaxseg.converters.outputs import Head
from jaxseg.converters.parallel import settings
from jaxseg.converters.parallel.checked import Checked, checked
from jaxseg.converters.parallel.crossing import to_jax
from jaxseg.converters.parallel.program import KEY, GraphFunction, check_compiled, jax_inputs
from jaxseg.converters.parallel.step import ADVICE, ShardedCall
from jaxseg.converters.randomness import converting
from jaxseg.converters.signature import Signature
from jaxseg.converters.tensors import TensorTable
from jaxseg.errors import JaxsegError, notice
from jaxseg.graph import guards
from jaxseg.graph.structure import input_name, split_inputs
from jaxseg.runtime.budget import explaining_exhaustion
from jaxseg.runtime.function import Problem
from jaxseg.runtime.runtime import Runtime
from jaxseg.sharding.mesh import Layout
from jaxseg.tiling.choice import within_budget

_NARROW = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
# How many settings' captures, and how many compiled programs, are kept.
_MOST_KEPT = 32
# Training and validating, each frozen and unfrozen, take fewer captures than this.
_MANY_CAPTURES = 8


class Engine:
    """Runs a module. Whatever changes what its code would do leads to a new capture."""

    def __init__(
        self,
        module: torch.nn.Module,
        layout: Layout | None,
        memory: str | int | None,
        precision: str,
    ) -> None:
        self.module, self.layout = reference.unwrap(module), layout
        self.memory, self.precision = memory, precision
        self._captures: dict[settings.Settings, list[Checked]] = {}
        self._runtimes: dict[str, Runtime] = {}
        self._programs = lru_cache(_MOST_KEPT)(self._new_program)
        self._compiled_ops: set[str] = set()
        self._process: int | None = None

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._process = self._process or os.getpid()
        if self._process != os.getpid():
            raise JaxsegError(
                "SpatialParallel cannot run in a forked process, such as a DataLoader's worker. "
                "Call it in the main process, or give the dataset the unwrapped model."
            )
        signature = Signature.of(args, kwargs)
        given = nested.tensors((args, kwargs))
        inputs = [given[name] for name in signature.names]
        with jax.enable_x64(inputs[0].dtype == torch.float64), explaining_exhaustion(ADVICE):
            return self._run(signature, inputs)

    def _run(self, signature: Signature, inputs: Sequence[torch.Tensor]) -> Any:
        x, held = inputs[0], reference.held_tensors(self.module)
        named = held | {input_name(number): each for number, each in enumerate(inputs)}
        has_backward = torch.is_grad_enabled() and any(t.requires_grad for t in named.values())
        found = self._checked(signature, x, has_backward)
        is_autocast = torch.is_autocast_enabled(x.device.type)
        narrow = torch.get_autocast_dtype(x.device.type) if is_autocast else x.dtype
        narrow = x.dtype if x.dtype == torch.float64 else narrow
        runtime = self._runtime(_NARROW.get(narrow, self.precision))

        floats = torch.promote_types(x.dtype, torch.float32)
        tensors, maps = split_inputs(jax_inputs(inputs, runtime.platform))
        map_names = [name for name in map(input_name, range(len(inputs))) if name not in tensors]
        for name in found.kinds.keys() - found.constants.keys():
            tensors[name] = to_jax(held[name], floats, runtime.platform)
        tensors |= found.constants | {KEY: _random_key(found)}

        reached = frozenset().union(*found.reached.values())
        varied = {name: t for name, t in named.items() if name in reached and t.requires_grad}
        varied_maps = [name for name in map_names if name in varied]
        function, program = self._programs(
            found,
            runtime,
            tensors=tuple(sorted((name, _described(a)) for name, a in tensors.items())),
            maps=tuple(map(_described, maps)),
            trained=tuple(name for name in varied if name in tensors),
            varied_maps=tuple(map(map_names.index, varied_maps)),
            inputs=len(inputs),
        )
        channels_last = [input_name(n) for n, each in enumerate(inputs) if each.dim() == x.dim()]
        call = ShardedCall(
            found, program, runtime.platform, x, held, varied, varied_maps, channels_last
        )
        outputs = call(tensors, maps)
        for name, y in outputs.items():
            if y.is_floating_point():
                y = y.to(getattr(torch, function.types[name]) if is_autocast else x.dtype)
            outputs[name] = _in_class_of(x, y)
        return nested.filled(found.template, outputs)

    def _runtime(self, precision: str) -> Runtime:
        if precision not in self._runtimes:
            self._runtimes[precision] = Runtime(self.layout, self.memory, precision)
        return self._runtimes[precision]

    def _checked(self, signature: Signature, x: torch.Tensor, has_backward: bool) -> Checked:
        size, key = (len(x), *x.shape[2:]), settings.settings(self.module, signature, has_backward)
        known = self._captures.get(key, [])
        for found in known:
            if guards.hold(found.guards, size)[0]:
                return found
        if not known and len(self._captures) == _MANY_CAPTURES:
            name = settings.first_change(list(self._captures)[-1], key)
            notice(
                f"SpatialParallel captures and compiles the model again whenever {name} changes. "
                "Keep a number that changes often in a buffer, or pass it as a tensor."
            )
        with converting(), reference.default_modes():
            found = self._capture(signature, x, has_backward)
        # Running the module may have changed what its hooks hold, so the key is taken anew.
        self._captures[settings.settings(self.module, signature, has_backward)] = [*known, found]
        if len(self._captures) > _MOST_KEPT:
            del self._captures[next(iter(self._captures))]
        return found

    def _capture(self, signature: Signature, x: torch.Tensor, has_backward: bool) -> Checked:
        if any(map(torch.nn.parameter.is_lazy, self.module.parameters())):
            raise JaxsegError(
                "The model has lazy layers. Call it once on a crop, and then wrap it."
            )
        subject = Subject(
            self.module,
            TensorTable.of(self.module, state={}),
            channels=x.shape[1],
            dtype=torch.promote_types(x.dtype, torch.float32),
            head=Head(keeps_all=True),
            train=None,
            signature=signature,
            has_backward=has_backward,
        )
        found = checked(subject, (len(x), *x.shape[2:]))
        ops = {node.op for node in found.graph.nodes if "." in node.op}
        if not ops <= self._compiled_ops:
            check_compiled(subject, found, self._runtime("float32"))
            self._compiled_ops |= ops
        return found

    @staticmethod
    def _new_program(
        found: Checked,
        runtime: Runtime,
        tensors: Sequence[tuple[str, jax.ShapeDtypeStruct]],
        maps: Sequence[jax.ShapeDtypeStruct],
        trained: Sequence[str],
        varied_maps: Sequence[int],
        inputs: int,
    ) -> tuple[GraphFunction, Any]:
        dtype = None if runtime.dtype == np.float32 else runtime.dtype
        function = GraphFunction(found, dtype, inputs, has_backward=bool(trained or varied_maps))
        problem = Problem(function, dict(tensors), maps, trained, varied_maps)
        return function, within_budget(problem, runtime)


def _described(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _random_key(found: Checked) -> np.ndarray:
    """From PyTorch's generator, so that its seed decides. Other models leave that alone."""
    if not found.is_random:
        return np.zeros(2, np.uint32)
    return torch.randint(2**32, (2,), device="cpu").numpy().astype(np.uint32)


def _in_class_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """As fastai's and MONAI's tensors pass their class and their notes on."""
    if type(x) in (torch.Tensor, torch.nn.Parameter):
        return y
    y = y.as_subclass(type(x))
    vars(y).update({name: copy.copy(value) for name, value in vars(x).items()})
    return y
