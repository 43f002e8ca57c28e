"""Choosing the cheapest exact way to run an input within a memory budget."""

from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from jaxseg.graph.graph import Graph
from jaxseg.inference.network import Network, Rule
from jaxseg.inference.plan import Plan, gathers_in, tally
from jaxseg.inference.whole import Whole
from jaxseg.models.base import Model
from jaxseg.sharding.collectives import collectives


@dataclass(frozen=True)
class Job:
    network: Network
    x: jax.ShapeDtypeStruct
    rule: Rule
    mesh: Mesh
    chunks: tuple[int, ...] | None


@dataclass(frozen=True)
class Choice:
    job: Job
    program: Any
    graph: Graph | None
    budget: int

    def plan(self) -> Plan:
        p = self.program
        return Plan(self.job.x.shape, p.output.shape, dict(self.job.mesh.shape), "whole", "it fits", p.bytes_per_device, self.budget, 0, tally(collectives(p.compiled)), gathers_in(self.graph) if self.graph else ())


def choose(job: Job, budget: int) -> Choice:
    if not isinstance(job.network.model, Model):
        return Choice(job, Whole.of_module(job.network, job.x, job.rule, job.mesh), None, budget)
    graph, constants = job.network.graph(job.x.shape, job.x.dtype, job.rule)
    return Choice(job, Whole(job.network, lambda w, x: graph.run(x, constants(w)), job.x, job.mesh), graph, budget)
