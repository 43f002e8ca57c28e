"""Rules for equations that call something: a function, a loop's body, or one of jaxseg's ops."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxseg._utils.jaxprs import body_of, type_of
from jaxseg.aten.tensor import Map
from jaxseg.graph.graph import Checkpoint
from jaxseg.jaxpr import known
from jaxseg.jaxpr.layout import MAP_RANKS, as_array, channels_last
from jaxseg.jaxpr.rules.resize import resize, resize_arguments
from jaxseg.jaxpr.rules.shapes import stacked
from jaxseg.jaxpr.rules.table import Site, reads
from jaxseg.jaxpr.values import Broadcast, Deferred, Value, compact, has_map, tensor
from jaxseg.ops.pointwise import annotate
from jaxseg.ops.recording import current_checkpoint, op_primitive, run_equation

# A longer loop is not written out, and gathers.
_LONGEST_LOOP = 256


@reads(op_primitive.name, "shard_map", reads_any=True)
def split_already(site: Site, *operands: Value) -> list[Value] | None:
    """One of jaxseg's ops, or a user's own work on shards, is given its arrays as they are."""
    if site.name == "shard_map" and site.reader.has_borrowed_mesh:
        return None
    results = run_equation(site.equation, [as_array(tensor(x)) for x in operands])
    call = site.params.get("call")
    gives_maps = any(map(has_map, operands)) or bool(call and call.op.locality)
    return [channels_last(y) if gives_maps and y.ndim in MAP_RANKS else y for y in results]


@reads("sharding_constraint", reads_any=True)
def sharding_constraint(site: Site, value: Value) -> Value:
    """A user's annotation holds for a channels-last map. The engine places everything else."""
    spec = getattr(site.params["sharding"], "spec", None)
    x = tensor(value) if has_map(value) else value
    if spec is None or not isinstance(x, Map) or x.groups != channels_last(x.data).groups:
        return x
    return Map(annotate(x.data, spec), x.groups)


@reads("reshard", "optimization_barrier", reads_any=True)
def hint(site: Site, *operands: Value) -> list[Value]:
    """These change no value. The one sets an explicit sharding, which jaxseg's meshes lack."""
    return list(operands)


@reads("jit", "closed_call", reads_any=True)
def call(site: Site, *operands: Value) -> Value | list[Value] | None:
    if arguments := resize_arguments(site.equation):
        resized = resize(site, operands[0], *arguments)
        if resized is not None:
            return resized
    # Work on weights alone stays one call. What makes a large array may be a mask or a grid.
    largest = max((math.prod(x.shape) for x in operands), default=0)
    grows = any(math.prod(type_of(var).shape) > largest for var in site.equation.outvars)
    is_plain = not any(isinstance(x, Deferred | Map) for x in operands)
    is_known = all(map(known.is_known, operands))
    if is_plain and not (grows or is_known or site.reader.has_borrowed_mesh):
        return None
    return site.reader.read(body_of(site.equation), operands)


@reads("remat2", "checkpoint")
def checkpoint(site: Site, *operands: Value) -> list[Value]:
    if not site.reader.keeps_checkpoints or current_checkpoint.value:
        return site.reader.read(site.params["jaxpr"], operands)
    # A value that stayed deferred would be computed on the other side of the boundary.
    computed = list(map(_computed, operands))
    with current_checkpoint(Checkpoint(site.params["policy"], bool(site.params["prevent_cse"]))):
        return list(map(_computed, site.reader.read(site.params["jaxpr"], computed)))


def _computed(value: Value) -> Value:
    return tensor(value) if has_map(value) and not isinstance(value, Broadcast) else value


@reads("cond")
def cond(site: Site, index: Value, *operands: Value) -> list[Value] | None:
    branch = known.scalar(compact(index))
    if branch is None:
        return None
    return site.reader.read(site.params["branches"][int(branch)], operands)


@reads("scan")
def scan(site: Site, *operands: Value) -> list[Any] | None:
    """A loop over layers or over steps is written out."""
    body = site.params["jaxpr"]
    length = site.params["length"]
    fixed_count, carried = loop_counts(site.equation)
    first_cut = fixed_count + carried
    if not 0 < length <= _LONGEST_LOOP or any(map(has_map, operands[first_cut:])):
        return None

    fixed = operands[:fixed_count]
    carry = list(operands[fixed_count:first_cut])
    sequences: list[Any] = list(map(tensor, operands[first_cut:]))
    given = {}
    for step in reversed(range(length)) if site.params["reverse"] else range(length):
        items = [x[step, ...] for x in sequences]
        results = site.reader.read(body, [*fixed, *carry, *items])
        carry = results[:carried]
        given[step] = results[carried:]
    columns = zip(*(given[step] for step in range(length)), strict=True)
    return [*carry, *map(_stacked, columns)]


def loop_counts(scan: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are the same at each step, and how many are carried.

    The others have one more axis outside the body than inside, along which they are cut.
    """
    body = scan.params["jaxpr"].jaxpr

    def count_uncut(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(type_of(a).ndim == type_of(b).ndim for a, b in zip(outer, inner, strict=True))

    carried = count_uncut(scan.outvars, body.outvars)
    return count_uncut(scan.invars, body.invars) - carried, carried


def _stacked(parts: Any) -> Value | None:
    if any(map(has_map, parts)):
        return stacked(parts, 0)
    return jnp.stack([as_array(tensor(part)) for part in parts])
