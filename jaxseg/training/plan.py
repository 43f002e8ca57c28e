"""What a step of `jaxseg train` will take, known from compiling it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import optax

from jaxseg.engine.call import Call
from jaxseg.engine.choose import DoesNotFit
from jaxseg.engine.plan import Plan
from jaxseg.engine.problem import Spec
from jaxseg.models.base import Model
from jaxseg.models.output_geometry import output_geometry
from jaxseg.sharding.mesh import Layout
from jaxseg.training.batch import Batch
from jaxseg.training.network import TrainableModel
from jaxseg.training.param_groups import grouped
from jaxseg.training.scoring import losses
from jaxseg.training.step import StepOptions
from jaxseg.training.step_programs import ADVICE
from jaxseg.training.trainer import Trainer


def plan_step(
    model: Model,
    shape: Sequence[int],
    layout: Layout,
    options: StepOptions,
    halos: str = "auto",
    must_fit: bool = False,
) -> Plan:
    """The plan of an AdamW step on every parameter.

    Args:
        model: The model to train.
        shape: That of a batch of images, `(batch, *spatial, channels)`.
        layout: A mesh, or the devices to choose one over.
        options: How the step computes.
        halos: Who exchanges them.
        must_fit: Whether to refuse a step that fits in no way. Otherwise the smallest is described.
    """
    model.check_input(shape)
    network = TrainableModel(model)
    options = replace(options, loss=losses.l1) if network.gives_images else options
    trainer = Trainer(network, grouped(network, optax.adamw(1e-3)), layout, options, halos)
    output_shape = (*shape[:-1], model.classes)
    try:
        plan = Plan.of(trainer.step_call(_batch_specs(model, shape)), output_shape)
    except DoesNotFit as refusal:
        if must_fit or refusal.smallest is None:
            raise
        plan = Plan.of(Call(refusal.smallest.workload, refusal.smallest), output_shape)
        plan = replace(plan, reason=f"{plan.reason}, and still it does not fit. {ADVICE}")
    # The engine sees only one part of a batch that is accumulated.
    return replace(plan, input_shape=tuple(shape))


def _batch_specs(model: Model, shape: Sequence[int]) -> Batch:
    image = Spec(tuple(shape), np.float32)
    others = model.other_inputs(shape[:-1])
    inputs = (image, *others) if others else image
    if model.recipe.decision == "none":
        size = (shape[0], *output_geometry(model, shape).size)
        return Batch(inputs, Spec((*size, model.classes), np.float32), Spec((*size, 1), np.float32))
    masks = 1 if model.recipe.decision == "argmax" else model.classes
    return Batch(inputs, Spec((*shape[:-1], masks), np.int32))
