"""What a step of `jaxseg train` will take, known from compiling it."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
import optax

from jaxseg.engine.plan import Plan, tally
from jaxseg.engine.remat import LEVELS, REPEATED
from jaxseg.inference.snapshot import gathers
from jaxseg.models.base import Model
from jaxseg.models.output_geometry import output_geometry
from jaxseg.sharding.hlo import collectives
from jaxseg.sharding.mesh import Layout
from jaxseg.training.network import PureModel
from jaxseg.training.param_groups import grouped
from jaxseg.training.scoring import losses
from jaxseg.training.step import StepOptions
from jaxseg.training.tiled_step import TiledStep
from jaxseg.training.trainer import ADVICE, Trainer


def plan_step(
    model: Model,
    shape: Sequence[int],
    layout: Layout,
    options: StepOptions,
    halos: str = "auto",
    must_fit: bool = False,
) -> Plan:
    """The plan of an AdamW step on every parameter. Its strategy is a level, or tiles."""
    model.check_input(shape)
    network = PureModel(model)
    options = replace(options, loss=losses.l1) if network.gives_images else options
    trainer = Trainer(network, grouped(network, optax.adamw(1e-3)), layout, options, halos)
    masks = 1 if model.recipe.decision == "argmax" else model.classes
    x = jax.ShapeDtypeStruct(shape, np.float32)
    batch = [x, jax.ShapeDtypeStruct((*shape[:-1], masks), np.int32)]
    if network.gives_images:
        size = (shape[0], *output_geometry(model, shape).size)
        batch[1:] = [jax.ShapeDtypeStruct((*size, n), np.float32) for n in (model.classes, 1)]
    if must_fit:
        trainer.require_fit([batch])
    program = trainer.program(*batch)
    if isinstance(program, TiledStep):
        reason = program.describe()
        held = program.tiled.host_bytes
        repeated = program.tiled.repeated
    else:
        reason = LEVELS[program.level]
        held = 0
        repeated = REPEATED[program.level]
    if not trainer.fits(program):
        reason += f", and still it does not fit. {ADVICE}"
    return Plan(
        input_shape=tuple(shape),
        output_shape=(*shape[:-1], model.classes),
        mesh=dict(program.executable.mesh.shape),
        strategy=program.level,
        reason=reason,
        bytes_per_device=program.bytes_per_device,
        budget=trainer.runtime.budget,
        host_bytes=held,
        collectives=tally(collectives(program.executable.measured)),
        gathers=tuple(gathers(model, shape)),
        halos=program.executable.halos,
        recomputed=repeated,
    )
