"""`jaxseg train`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from jaxseg.cli import options
from jaxseg.cli.recipe_flags import Axes, recipe_flags
from jaxseg.errors import JaxsegError, each_notice_once
from jaxseg.recipe.overrides import Overrides

Option = typer.Option


@recipe_flags
def train(
    model: Annotated[
        Path | None, typer.Argument(help="A model folder or a checkpoint. Default: a new UNet.")
    ] = None,
    *,
    images: options.Images,
    masks: options.Masks,
    out: Annotated[Path, Option("--out", "-o", help="The run's folder. A rerun resumes it.")],
    steps: Annotated[int, Option(min=1, help="How many steps to take in all.")] = 1000,
    batch_size: Annotated[
        int | None, Option(min=1, help="Examples a step. Default: 2 images, or 1 volume.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**31 - 1, help="For all that is random.")] = 0,
    learning_rate: Annotated[float, Option(min=0, help="AdamW's peak rate.")] = 1e-3,
    rate: Annotated[
        list[str] | None, Option(help="A rate for named parameters, as encoder=1e-4. Repeatable.")
    ] = None,
    weight_decay: Annotated[float, Option(min=0, help="AdamW's decay of kernels.")] = 0.01,
    freeze: Annotated[
        list[str] | None, Option(help="Parameters to leave alone, by name. Repeatable.")
    ] = None,
    train_norms: Annotated[
        bool, Option("--train-norms", help="Train batch norm even where it is frozen.")
    ] = False,
    loss: Annotated[str, Option(help="dice+ce, dice or ce.")] = "dice+ce",
    class_weights: Annotated[str | None, Option(help="One for each class, such as 1,5.")] = None,
    ignore: options.Ignore = None,
    crop: Annotated[str | None, Option(help="Train on random crops, such as 512x512.")] = None,
    flip: Annotated[bool, Option(help="Mirror examples at random, along every axis.")] = True,
    validation: Annotated[float, Option(min=0, max=0.9, help="The share held out.")] = 0.2,
    every: Annotated[
        int | None, Option(min=1, help="Steps between validations and checkpoints.")
    ] = None,
    monitor: Annotated[
        str, Option(help="Keep the best by dice, iou, foreground_accuracy or loss.")
    ] = "dice",
    patience: Annotated[
        int | None, Option(min=1, help="Stop after this many validations with no improvement.")
    ] = None,
    classes: Annotated[int | None, Option(min=1, help="New UNet: its outputs.")] = None,
    spatial_dims: Annotated[int | None, Option(min=2, max=3, help="New UNet: 2 or 3.")] = None,
    widths: Annotated[str | None, Option(help="New UNet: such as 32,64,128.")] = None,
    norm: Annotated[str | None, Option(help="New UNet: batch, instance, group or none.")] = None,
    axes: Axes = None,
    devices: options.Devices = None,
    mesh: options.MeshSizes = None,
    memory: options.Memory = None,
    precision: options.Precision = "float32",
    accumulate: options.Accumulate = 1,
    shard_weights: options.ShardWeights = False,
    trust: options.Trust = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again; do not resume.")] = False,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    slurm: options.Slurm = False,
    overrides: Overrides,
) -> None:
    """Train a model on folders of images and masks."""
    if model and any((classes, spatial_dims, widths, norm)):
        raise JaxsegError(
            "--classes, --spatial-dims, --widths and --norm describe a new UNet. Leave out either "
            "them or the model."
        )
    if model and model.resolve() in (out.resolve(), out.resolve() / "model.jaxseg"):
        raise JaxsegError("The run would replace the model that it starts from. Choose another -o.")
    size = options.parse_shape(crop, "--crop") if crop else None
    levels = options.parse_shape(widths, "--widths") if widths else None
    weights = None
    if class_weights:
        weights = tuple(_amount(w, "--class-weights 1,5") for w in class_weights.split(","))
    named = (text.rpartition("=") for text in rate or ())
    rates = {name: _amount(name and value, "--rate encoder=1e-4") for name, _, value in named}

    with options.on_hosts(devices, mesh, coordinator, processes, process_id, slurm) as layout:
        import jax

        from jaxseg.store import RUN_MODEL
        from jaxseg.training.job import Data, Fresh, Job, Learning
        from jaxseg.training.labels import parse_label
        from jaxseg.training.loop import Schedule
        from jaxseg.training.run import Run
        from jaxseg.training.step import Options

        Run.check(out, overwrite)
        frozen = tuple(freeze or ())
        job = Job(
            Data(
                images, masks, axes, parse_label(ignore), validation, batch_size, size, flip, seed
            ),
            Learning(loss, weights, learning_rate, rates, weight_decay, frozen, train_norms),
            Schedule(steps, None, every, monitor, patience),
            Options(precision, memory, accumulate, shard_weights),
            out,
            overwrite,
        )
        fresh = Fresh(classes, spatial_dims, levels, norm, overrides)
        with each_notice_once():
            start = options.open_model(model, trust, overrides, layout) if model else fresh
            progress = job(start, layout).progress
        if jax.process_index() == 0:
            print(f"Wrote {out / RUN_MODEL}, from step {progress.best_step or progress.step}.")


def _amount(text: str, example: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise JaxsegError(f"Cannot read {example.split()[0]}. Write it as in {example}.")
