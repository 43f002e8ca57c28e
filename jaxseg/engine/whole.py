"""A function of maps as two programs, forward and backward, each split over the mesh.

`tiling.function` has the same two methods, in tiles.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.engine import disk_cache
from jaxseg.engine.remat import rematerialised
from jaxseg.engine.runtime import Executable, Runtime
from jaxseg.ops.numerics import always, keeping_64_bits
from jaxseg.sharding import transfer
from jaxseg.sharding.annotate import replicate
from jaxseg.sharding.devices import platform

Named = dict[str, Any]
# `function(tensors, *maps) -> (outputs, extras)`, built from `ops`. Both results are trees of
# arrays, and only `outputs` has a gradient.
Function = Callable[..., tuple[Any, Any]]


@dataclass(frozen=True)
class Problem:
    """A function, and what it is given. Only the shapes and types of those arrays are read.

    Attributes:
        tensors: Whatever is not a map, by name. Every device gets all of them.
        maps: `(batch, *spatial, channels)`, each with as many axes as the first.
        trained: The tensors whose gradients are wanted.
        varied_maps: The positions of the maps whose gradients are wanted.
        packed: For each tensor that is many arrays laid end to end, their shapes. The function is
            given a list of them. Hundreds of arguments would take long to send and to fetch.
        digest: Of all else that decides the function, if its programs may be kept on disk.
    """

    function: Function
    tensors: Mapping[str, Any]
    maps: Sequence[Any]
    trained: Collection[str] = ()
    varied_maps: Collection[int] = ()
    packed: Mapping[str, Sequence[tuple[int, ...]]] = field(default_factory=dict)
    digest: str | None = None

    def unpacked(self, tensors: Mapping[str, Any]) -> Named:
        """The tensors as the function takes them."""
        lists = {name: _unpacked(tensors[name], shapes) for name, shapes in self.packed.items()}
        return {**tensors, **lists}

    @property
    def has_backward(self) -> bool:
        return bool(self.trained or self.varied_maps)


@dataclass(frozen=True)
class Residuals:
    """What a forward call leaves on the devices for the backward one."""

    tensors: Named
    maps: list[jax.Array]
    activations: list[jax.Array]


class WholeFunction:
    """Outputs and gradients stay on the devices. Those that are maps come as `transfer.OnMesh`."""

    def __init__(self, problem: Problem, runtime: Runtime, level: str, halos: str) -> None:
        self._problem = problem
        self.level = level
        self.mesh = runtime.mesh_for(problem.maps[0].shape)
        path = self._path(runtime, halos)
        stored = disk_cache.load(path) if path else None
        exported: list[jax.export.Exported] = list(stored.programs) if stored else []
        tallies: list[dict[str, int]] = stored.notes["halos"] if stored else []
        self.programs: list[Executable] = []

        def add_program(function: Callable[..., Any], *arguments: Any) -> Executable:
            """One that is to be kept is compiled from its export, as it will be in a later run."""
            jitted = jax.jit(function, keep_unused=True)
            number = len(self.programs)
            if path and not stored:
                program, tally = runtime.export(jitted, arguments, self.mesh, halos)
                exported.append(program)
                tallies.append(tally)
            if path:
                jitted = jax.jit(exported[number].call, keep_unused=True)
            self.programs.append(runtime.lower(jitted, arguments, self.mesh, halos))
            if path:
                self.programs[number].halos = tallies[number]
            return self.programs[number]

        tensors = {name: self._blank(x, is_map=False) for name, x in problem.tensors.items()}
        maps = [self._blank(x, is_map=True) for x in problem.maps]
        forward = add_program(self._forward, tensors, maps)
        if stored:
            self._outputs = _with_shapes(forward.lowered.out_info[0], stored.notes["shapes"])
        if problem.has_backward:
            # XLA has chosen how to split the activations that are no maps.
            shardings = forward.measured.output_shardings[2]
            activations = [
                jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type, sharding=sharding)
                for a, sharding in zip(forward.lowered.out_info[2], shardings, strict=True)
            ]
            cotangents = [self._blank(y, self._is_map(y)) for y in self._floats(self._outputs)]
            with keeping_64_bits(activations):
                add_program(self._backward, tensors, maps, activations, cotangents)
        if path and not stored:
            shapes = [y.shape for y in jax.tree.leaves(self._outputs)]
            disk_cache.store(path, disk_cache.Entry(exported, {"halos": tallies, "shapes": shapes}))

    def _path(self, runtime: Runtime, halos: str) -> Path | None:
        """Where its programs are kept, if they are."""
        if self._problem.digest is None:
            return None
        devices = self.mesh.shape, runtime.devices[0].device_kind
        numerics = runtime.precision, runtime.tf32
        return disk_cache.path_for((self._problem.digest, self.level, halos, devices, numerics))

    @property
    def executable(self) -> Executable:
        return max(self.programs, key=lambda program: program.bytes_per_device)

    @property
    def bytes_per_device(self) -> int:
        return self.executable.bytes_per_device

    def fits(self, budget: float) -> bool:
        return all(program.fits(budget) for program in reversed(self.programs))

    def forward(self, tensors: Mapping[str, Any], *maps: Any) -> tuple[Any, Any, Residuals]:
        """The outputs and extras, and what `backward` needs."""
        placed = [transfer.place(x, self.mesh) for x in maps]
        given = transfer.replicated(dict(tensors), self.mesh), placed
        outputs, extras, activations = self.programs[0].compiled(*given)
        outputs = jax.tree.map(self._result, outputs, self._outputs)
        return outputs, extras, Residuals(*given, activations)

    def backward(self, saved: Residuals, cotangents: Any) -> tuple[Named, list[Any]]:
        """The gradients of the trained tensors and of the varied maps."""
        pairs = zip(jax.tree.leaves(cotangents), jax.tree.leaves(self._outputs), strict=True)
        placed = [
            (transfer.place if self._is_map(y) else transfer.replicated)(cotangent, self.mesh)
            for cotangent, y in pairs
            if _is_float(y)
        ]
        backward = self.programs[1].compiled
        with keeping_64_bits(saved.activations):
            gradients, of_maps = backward(saved.tensors, saved.maps, saved.activations, placed)
        maps = [self._problem.maps[number] for number in self._problem.varied_maps]
        return gradients, list(map(self._result, of_maps, maps))

    def _forward(self, tensors: Named, placed: list[jax.Array]) -> tuple[Any, Any, list[jax.Array]]:
        problem = self._problem
        tensors = problem.unpacked(tensors)
        maps = [transfer.trim(x, real.shape) for x, real in zip(placed, problem.maps, strict=True)]
        trained = {name: tensors[name] for name in problem.trained}
        rest = {name: array for name, array in tensors.items() if name not in trained}
        run = rematerialised(
            lambda maps, trained, rest: problem.function(rest | trained, *maps),
            self.level,
            varies_inputs=bool(problem.varied_maps),
        )

        def varying(trained: Named, varied: list[jax.Array]) -> tuple[list[jax.Array], Any]:
            chosen = dict(zip(problem.varied_maps, varied, strict=True))
            results = run([chosen.get(n, x) for n, x in enumerate(maps)], trained, rest)
            return self._floats(results[0]), results

        varied = [maps[number] for number in problem.varied_maps]
        activations = []
        if problem.has_backward:
            _, pull_back, (outputs, extras) = jax.vjp(varying, trained, varied, has_aux=True)
            activations = self._keep(pull_back, jax.tree.leaves((tensors, placed)))
        else:
            outputs, extras = varying(trained, varied)[1]
        self._outputs = jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype), outputs)
        return jax.tree.map(self._leaving, outputs), jax.tree.map(replicate, extras), activations

    def _keep(self, pull_back: Any, arguments: list[jax.Array]) -> list[jax.Array]:
        """The activations that `pull_back` holds. Notes how `_backward` is to put it together.

        An uneven array that leaves a jit is copied whole to every device, so maps leave padded.
        """
        leaves, self._structure = jax.tree.flatten(pull_back)
        numbers = {id(array): number for number, array in enumerate(arguments)}
        activations: list[jax.Array] = []
        self._real_shapes: list[tuple[int, ...] | None] = []
        for leaf in leaves:
            if id(leaf) not in numbers:
                numbers[id(leaf)] = len(numbers)
                array = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
                is_map = self._is_map(array) and len(array) == self._problem.maps[0].shape[0]
                activations.append(transfer.pad(array) if is_map else array)
                self._real_shapes.append(array.shape if is_map else None)
        self._sources = [numbers[id(leaf)] for leaf in leaves]
        return activations

    def _backward(
        self,
        tensors: Named,
        placed: list[jax.Array],
        activations: list[jax.Array],
        cotangents: list[jax.Array],
    ) -> tuple[Named, list[jax.Array]]:
        arguments = jax.tree.leaves((self._problem.unpacked(tensors), placed))
        pairs = zip(activations, self._real_shapes, strict=True)
        held = [*arguments, *(transfer.trim(a, shape) if shape else a for a, shape in pairs)]
        pull_back = jax.tree.unflatten(self._structure, [held[n] for n in self._sources])
        arriving = [
            transfer.trim(cotangent, y.shape) if self._is_map(y) else cotangent
            for cotangent, y in zip(cotangents, self._floats(self._outputs), strict=True)
        ]
        gradients, of_maps = pull_back(arriving)
        gradients = jax.tree.map(replicate, gradients)
        for name in filter(self._problem.packed.__contains__, self._problem.trained):
            gradients[name] = replicate(jnp.concatenate([g.ravel() for g in gradients[name]]))
        return gradients, list(map(transfer.pad, of_maps))

    def _is_map(self, array: Any) -> bool:
        return len(array.shape) == len(self._problem.maps[0].shape)

    def _blank(self, like: Any, is_map: bool) -> jax.ShapeDtypeStruct:
        return (transfer.padded if is_map else transfer.whole)(like.shape, like.dtype, self.mesh)

    def _leaving(self, y: jax.Array) -> jax.Array:
        return transfer.pad(y) if self._is_map(y) else replicate(y)

    def _result(self, array: jax.Array, real: Any) -> Any:
        return transfer.OnMesh(array, tuple(real.shape)) if self._is_map(real) else array

    @staticmethod
    def _floats(tree: Any) -> list[Any]:
        return [leaf for leaf in jax.tree.leaves(tree) if _is_float(leaf)]


def _unpacked(flat: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    sizes = [math.prod(shape) for shape in shapes]
    if platform() != "cpu" or not flat.size:
        return list(map(jax.lax.reshape, jax.lax.split(flat, sizes), shapes))
    # XLA compiles alike kernels once, and those of alike layers would differ in these offsets. So
    # it must not see them as constants.
    offsets = list(np.cumsum([0, *sizes[:-1]], dtype=np.uint32))
    is_true = always(flat[:1].astype(jnp.float32))
    hidden = jax.lax.cond(is_true, lambda: offsets, lambda: [np.uint32(0)] * len(sizes))
    return [
        jax.lax.dynamic_slice_in_dim(flat, offset, size).reshape(shape)
        for offset, size, shape in zip(hidden, sizes, shapes, strict=True)
    ]


def _with_shapes(tree: Any, shapes: Sequence[Sequence[int]]) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(shapes, leaves, strict=True)
    blanks = [jax.ShapeDtypeStruct(tuple(shape), y.dtype) for shape, y in pairs]
    return jax.tree.unflatten(structure, blanks)


def _is_float(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, np.inexact)
