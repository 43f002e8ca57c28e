"""`jaxseg.fit`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from flax import nnx

from jaxseg.errors import JaxsegError
from jaxseg.sharding.mesh import Layout
from jaxseg.training import losses
from jaxseg.training.batches import Source
from jaxseg.training.groups import Optimizers, grouped
from jaxseg.training.loop import Feed, Loop, Schedule
from jaxseg.training.network import Network, Patterns
from jaxseg.training.run import Run
from jaxseg.training.step import Loss, Options
from jaxseg.training.trainer import Trainer


def fit(
    model: nnx.Module,
    optimizer: Optimizers,
    batches: Iterable[Any] | Mapping[Any, Iterable[Any]],
    *,
    steps: int | None = None,
    epochs: int | None = None,
    loss: Loss = losses.dice_cross_entropy,
    ignore: int | None = None,
    freeze: Patterns = (),
    train_norms: bool = False,
    validation: Iterable[Any] | None = None,
    every: int | None = None,
    monitor: str = "dice",
    patience: int | None = None,
    run: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    mesh: Layout | None = None,
    memory: str | int | None = None,
    precision: str = "float32",
    accumulate: int = 1,
    shard_weights: bool = False,
) -> list[dict[str, Any]]:
    """Train a model in place, across devices. It ends with its best weights, or else its last.

        history = jaxseg.fit(model, optax.adamw(1e-3), loader, epochs=10, validation=held_out)

    Args:
        model: A `UNet`, a converted model, or any NNX module on channels-last arrays.
        optimizer: One of Optax's, or a dict of them by parameter name, such as
            `{"encoder": slow, "*": fast}`. A name covers all under it, and the first match wins.
        batches: Pairs of network input and labels. NumPy and JAX arrays are channels-last, and
            PyTorch's tensors channels-first. A dict with `optimizer`'s keys gives each optimiser
            batches of its own, and they take turns within a step.
        steps: Stop after this many steps, going through the batches as often as that takes.
        epochs: Stop after this many passes. With neither, there is one.
        loss: A function of channels-last logits and labels, such as those in `jaxseg.losses`.
        ignore: A label that does not count. The loss sees it as -1.
        freeze: Names of parameters to leave as they are.
        train_norms: Train batch norm's parameters even where they are frozen.
        validation: Batches to score in eval mode.
        every: Steps between validations and checkpoints. Default: a pass over the batches.
        monitor: What makes a model the best: "dice", "iou", "foreground_accuracy" or "loss".
        patience: Stop after this many validations with no improvement.
        run: A folder for checkpoints, the model, metrics and a plot. The same call resumes it.
        overwrite: Start `run` again, and do not resume it.
        mesh: A mesh, or a list of devices to split by batch and then by space. Default: the mesh
            that is set, or else all devices.
        memory: The most that each device may hold, such as "4GiB". Activations are recomputed as
            far as that takes. Default: what the devices have, less a margin for cuDNN.
        precision: "float32", "tf32", "bfloat16" or "float16". Weights keep their own type.
        accumulate: Cut each batch into this many parts, and add up their gradients.
        shard_weights: Split the weights and the optimiser's state over the devices.

    Returns:
        A row for each step, with "step" and "loss". A step that ended in a validation also has
        "validation_loss", "dice", "iou" and "foreground_accuracy".
    """
    network = Network(model)
    groups = grouped(network, optimizer, freeze, train_norms)
    feeds: list[Feed]
    if not isinstance(batches, Mapping):
        feeds = [(Source(batches, ignore), None)]
    elif isinstance(optimizer, Mapping) and set(batches) == set(optimizer):
        numbers = {group.key: number for number, group in enumerate(groups)}
        feeds = [(Source(own, ignore), (numbers[key],)) for key, own in batches.items()]
    else:
        raise JaxsegError("A dict of batches needs a dict of optimisers with the same keys.")
    repeated = [validation, *(source.batches for source, _ in feeds if (epochs or 1) > 1)]
    if any(isinstance(iterable, Iterator) for iterable in repeated):
        raise JaxsegError(
            "An iterator can be read only once. For validation, or for several epochs, give a "
            "list or a loader."
        )
    epochs = 1 if steps is None and epochs is None else epochs
    schedule = Schedule(steps, epochs, every, monitor, patience)
    options = Options(precision, memory, accumulate, shard_weights, loss)
    held_out = None if validation is None else Source(validation, ignore)
    folder = None if run is None else Run(run, {"monitor": monitor}, overwrite)
    return Loop(Trainer(network, groups, mesh, options), feeds, held_out, schedule, folder)()
