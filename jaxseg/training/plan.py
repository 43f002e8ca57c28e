"""What a step of `jaxseg train` will take, known from compiling it."""

from collections.abc import Sequence

import jax
import numpy as np
import optax

from jaxseg.inference.plan import Plan, gathers, tally
from jaxseg.models.base import Model
from jaxseg.sharding.collectives import collectives
from jaxseg.sharding.mesh import Layout
from jaxseg.training.groups import grouped
from jaxseg.training.network import Network
from jaxseg.training.remat import LEVELS
from jaxseg.training.step import Options
from jaxseg.training.trainer import ADVICE, Trainer


def plan_step(
    model: Model, shape: Sequence[int], layout: Layout, options: Options, must_fit: bool = False
) -> Plan:
    """The plan of an AdamW step on every parameter. Its strategy is the rematerialisation."""
    model.check_input(shape)
    network = Network(model)
    trainer = Trainer(network, grouped(network, optax.adamw(1e-3)), layout, options)
    masks = 1 if model.recipe.decision == "argmax" else model.classes
    x = jax.ShapeDtypeStruct(shape, np.float32)
    program = trainer.program(x, jax.ShapeDtypeStruct((*shape[:-1], masks), np.int32))
    reason = LEVELS[program.level]
    if program.bytes_per_device > trainer.budget:
        if must_fit:
            raise trainer.refusal(program, shape)
        reason += f", and still it does not fit. {ADVICE}"
    return Plan(
        input_shape=tuple(shape),
        output_shape=(*shape[:-1], model.classes),
        mesh=dict(program.mesh.shape),
        strategy=program.level,
        reason=reason,
        bytes_per_device=program.bytes_per_device,
        budget=trainer.budget,
        host_bytes=0,
        collectives=tally(collectives(program.compiled)),
        gathers=tuple(gathers(model, shape)),
    )
