"""`jaxseg.fit`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
from flax import nnx

from jaxseg._utils.digests import array_digest, digest
from jaxseg.errors import JaxsegError, notice
from jaxseg.models.base import Model, as_model
from jaxseg.models.edits import first_edit
from jaxseg.sharding.mesh import Layout
from jaxseg.training.data.loader import BatchSource
from jaxseg.training.loop import Feed, Loop
from jaxseg.training.network import Patterns, TrainableModel
from jaxseg.training.param_groups import Optimizers, grouped
from jaxseg.training.runs.checkpoint import BATCHES, NETWORK
from jaxseg.training.runs.fingerprint import Fingerprint
from jaxseg.training.runs.reports import Callback
from jaxseg.training.runs.run_folder import Run
from jaxseg.training.schedule import Schedule
from jaxseg.training.scoring import losses
from jaxseg.training.scoring.accumulator import Scoring
from jaxseg.training.step import Loss, StepOptions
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
    data_range: float | None = None,
    run: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    mesh: Layout | None = None,
    memory: str | int | None = None,
    precision: str = "float32",
    accumulate: int = 1,
    shard_weights: bool = False,
    halos: str = "auto",
    callbacks: Callback | Sequence[Callback] = (),
) -> list[dict[str, Any]]:
    """Train a model in place, across devices. It ends with its best weights, or else its last.

    Ctrl-C and SIGTERM stop it after the step that is under way, and write a checkpoint to `run`.

    >>> import numpy as np, optax, jaxseg
    >>> from flax import nnx
    >>> model = jaxseg.UNet(1, 2, widths=(4,), rngs=nnx.Rngs(0))
    >>> x = np.random.default_rng(0).random((2, 16, 16, 1), np.float32)
    >>> history = jaxseg.fit(model, optax.adamw(1e-2), [(x, x[..., 0] > 0.5)], epochs=3)
    >>> [row["step"] for row in history]
    [1, 2, 3]

    Args:
        model: A `UNet`, a converted model, or any NNX module on channels-last arrays.
        optimizer: One of Optax's, or a dict of them by parameter name, such as
            `{"encoder": slow, "*": fast}`. A name covers all under it, and the first match wins.
        batches: Pairs of network input and labels. A third part is a weight map, which the loss
            gets as `weight_map`. NumPy and JAX arrays are channels-last, and PyTorch's tensors
            channels-first. A dict with `optimizer`'s keys gives each optimiser batches of its own,
            and they take turns within a step. Several inputs come as a tuple, and several labels as
            a tuple or a dict, whose largest mask is the one that is scored.
        steps: Stop after this many steps, going through the batches as often as that takes.
        epochs: Stop after this many passes. With neither, there is one.
        loss: A function of channels-last logits and labels, such as those in `jaxseg.losses`.
            If the model keeps all its outputs, a loss of your own gets them all, and those built in
            weight deep supervision as nnU-Net does.
        ignore: A label that does not count. The loss sees it as -1.
        freeze: Names of parameters to leave as they are.
        train_norms: Train batch norm's parameters even where they are frozen.
        validation: Batches to score in eval mode.
        every: Steps between validations and checkpoints. Default: a pass over the batches.
        monitor: What makes a model the best: "dice", "iou", "foreground_accuracy" or "loss".
            Where the labels are images, "psnr" takes the place of the first three.
        patience: Stop after this many validations with no improvement.
        data_range: The peak of PSNR. Default: the range of the labels' type, as in scikit-image, or
            that of their values if they are floats beyond -1 and 1.
        run: A folder for checkpoints, the model, metrics and a plot. The same call resumes it.
            One with other first weights, code or batches is refused.
        overwrite: Start `run` again, and do not resume it.
        mesh: A mesh, or a list of devices to split by batch and then by space. Default: the mesh
            that is set, or else all devices.
        memory: The most that each device may hold, such as "4GiB". Activations are recomputed as
            far as that takes, and then the step runs in tiles, with the same gradient. Default:
            what the devices have, less a margin for cuDNN.
        precision: "float32", "tf32", "bfloat16" or "float16". Weights keep their own type.
        accumulate: Cut each batch into this many parts, and add up their gradients.
        shard_weights: Split the weights and the optimiser's state over the devices.
        halos: Who exchanges them: "xla" for XLA's partitioner, or "manual". With "auto",
            accelerators use "xla" unless only "manual" fits, and CPU devices use "manual".
        callbacks: Functions that are given each step's row as it comes. One that returns True ends
            the run there, with a last validation and checkpoint.

    Returns:
        A row for each step, with "step", "loss" and, from an optimiser that is made with
        `optax.inject_hyperparams`, "learning_rate". A step that ended in a validation also has
        "validation_loss", and "dice", "iou", "foreground_accuracy" and each class's "dice_0",
        "dice_1"..., or else "psnr" and its "data_range". It has "only_class" if the model predicts
        no other.
    """
    network = TrainableModel(model)
    groups = grouped(network, optimizer, freeze, train_norms)
    source = partial(BatchSource, ignore=ignore, inputs=getattr(model, "input_count", 1))
    feeds: list[Feed]
    if not isinstance(batches, Mapping):
        feeds = [(source(batches), None)]
    elif isinstance(optimizer, Mapping) and set(batches) == set(optimizer):
        numbers = {group.key: number for number, group in enumerate(groups)}
        feeds = [(source(own), (numbers[key],)) for key, own in batches.items()]
    else:
        raise JaxsegError("A dict of batches needs a dict of optimisers with the same keys.")
    repeated = [validation, *(each.batches for each, _ in feeds if (epochs or 1) > 1)]
    if any(isinstance(iterable, Iterator) for iterable in repeated):
        raise JaxsegError(
            "An iterator can be read only once. For validation, or for several epochs, give a "
            "list or a loader."
        )
    epochs = 1 if steps is None and epochs is None else epochs
    schedule = Schedule(steps, epochs, every, monitor, patience)
    options = StepOptions(precision, memory, accumulate, shard_weights, loss)
    held_out = None if validation is None else source(validation)
    trainer = Trainer(network, groups, mesh, options, halos)
    folder = None
    if run is not None:
        settings = {
            NETWORK: as_model(model).digest(),
            "monitor": monitor,
            "ignore": ignore,
            "having validation": held_out is not None,
            "which optimiser each batch is for": [active for _, active in feeds],
            "--precision": precision,
            "--accumulate": accumulate,
        }
        folder = Run(run, settings | _data_settings(feeds, held_out), overwrite)
    loop = Loop(trainer, feeds, held_out, schedule, folder)
    loop.scoring = Scoring(data_range=data_range)
    if folder:
        sources = [each for each, _ in feeds] + ([held_out] if held_out else [])
        loop.fingerprint = Fingerprint(trainer, sources, (steps, epochs), folder.folder)
        if isinstance(model, Model) and (edit := first_edit(model)):
            notice(
                f"{folder.folder} will have checkpoints but no model folder, which cannot hold "
                f"this model: {edit}. The same call gives the model the run's weights, and "
                "jaxseg.save stores it, given an input_shape."
            )
    loop.callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, loop.callbacks)):
        raise JaxsegError(
            "A callback is a function of one step's row. To keep a framework's own callbacks, keep "
            "its training loop, and wrap the model in jaxseg.SpatialParallel."
        )
    return loop()


def _data_settings(feeds: list[Feed], held_out: BatchSource | None) -> dict[str, Any]:
    """Digests of all batches that are in lists. Of a loader, `Fingerprint` takes a sample."""

    def digests(source: BatchSource) -> list[str]:
        return [
            digest(list(map(array_digest, jax.tree.leaves(batch)))) for batch in source.one_pass()
        ]

    settings: dict[str, Any] = {}
    if all(isinstance(source.batches, list | tuple) for source, _ in feeds):
        settings[BATCHES] = [digests(source) for source, _ in feeds]
    if held_out and isinstance(held_out.batches, list | tuple):
        settings["the validation batches"] = digests(held_out)
    return settings
