"""What `jaxseg train` does: from folders and flags to a model, an optimiser and a loop."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optax
from flax import nnx

from jaxseg.display import by
from jaxseg.errors import JaxsegError, notice
from jaxseg.inference.pipeline import Intake
from jaxseg.io.axes import Wanted
from jaxseg.models.base import Model
from jaxseg.models.unet import UNet
from jaxseg.recipe import Normalize, Recipe
from jaxseg.recipe.overrides import Overrides
from jaxseg.sharding.hosts import everyones
from jaxseg.sharding.mesh import Layout
from jaxseg.store import checksum
from jaxseg.training import losses
from jaxseg.training.batches import Source
from jaxseg.training.dataset import Batches, Sampling
from jaxseg.training.folders import Folders
from jaxseg.training.groups import grouped
from jaxseg.training.loop import Loop, Schedule
from jaxseg.training.network import Network
from jaxseg.training.pairs import Pair, find_pairs
from jaxseg.training.run import Run
from jaxseg.training.step import Loss, Options
from jaxseg.training.trainer import Trainer

_WIDTHS = {2: (32, 64, 128, 256, 512), 3: (32, 64, 128, 256)}
_WARM_UP = 0.1


@dataclass(frozen=True)
class Data:
    """Where the examples are, and how they are drawn. None means a default that suits them."""

    images: Path
    masks: Path
    axes: str | None
    ignore: int | None
    validation: float
    batch_size: int | None
    crop: tuple[int, ...] | None
    flip: bool
    seed: int


@dataclass(frozen=True)
class Fresh:
    """A new `UNet`. None means a default that suits the data."""

    classes: int | None
    spatial_dims: int | None
    widths: tuple[int, ...] | None
    norm: str | None
    overrides: Overrides


@dataclass(frozen=True)
class Learning:
    """What is minimised, and how. `rates` are the learning rates of named parameters."""

    loss: str
    class_weights: tuple[float, ...] | None
    learning_rate: float
    rates: dict[str, float]
    weight_decay: float
    freeze: tuple[str, ...]
    train_norms: bool

    def optimizers(self, steps: int) -> dict[str, optax.GradientTransformation]:
        """AdamW in one cycle: a short rise, then a cosine fall. Only kernels decay."""

        def adamw(peak: float) -> optax.GradientTransformation:
            rise = int(_WARM_UP * steps)
            rate = optax.warmup_cosine_decay_schedule(peak / 25, peak, rise, steps, peak / 100)
            return optax.adamw(rate, weight_decay=self.weight_decay, mask=_kernels)

        return {key: adamw(peak) for key, peak in (self.rates | {"*": self.learning_rate}).items()}

    def criterion(self, model: Model) -> Loss:
        is_softmax = model.classes > 1 and model.recipe.decision == "argmax"
        entropy = losses.cross_entropy if is_softmax else losses.binary_cross_entropy
        known = {"dice+ce": losses.dice_cross_entropy, "dice": losses.dice, "ce": entropy}
        if self.loss not in known:
            raise JaxsegError(f"There is no loss {self.loss!r}. Use {', '.join(known)}.")
        return partial(known[self.loss], weights=self.class_weights)


def _kernels(parameters: dict[str, Any]) -> dict[str, bool]:
    return {name: array.ndim > 1 for name, array in parameters.items()}


@dataclass(frozen=True)
class Job:
    """A run of `jaxseg train`."""

    data: Data
    learning: Learning
    schedule: Schedule
    options: Options
    out: Path
    overwrite: bool

    def __call__(self, start: Model | Fresh, layout: Layout) -> Loop:
        """Check the data, train, and give the finished loop."""
        data, learning, steps = self.data, self.learning, self.schedule.steps or 1
        model, folders = _fresh(start, data) if isinstance(start, Fresh) else _given(start, data)
        model.recipe = folders.labels.recorded(model.recipe)
        sampling = _sampling(data, model)
        training, held_out = (
            [example for pair in pairs for example in folders.examples[pair]]
            for pairs in _split(list(folders.examples), data)
        )
        batches = Batches(folders, training, sampling, model.fit_size)
        validation = None
        if held_out:
            validation = Source(Batches(folders, held_out, sampling, model.fit_size).validation())
        notice(
            f"Training on {len(training)} examples, {sampling.batch_size} a step, at "
            f"{' or '.join(map(by, batches.sizes))}. Validating on {len(held_out)}."
        )
        network = Network(model)
        groups = grouped(network, learning.optimizers(steps), learning.freeze, learning.train_norms)
        options = replace(self.options, loss=learning.criterion(model))
        epoch = math.ceil(len(training) / sampling.batch_size)
        every = self.schedule.every or min(max(epoch, steps // 20), 1000)
        loop = Loop(
            Trainer(network, groups, layout, options),
            [(Source(batches.training(steps)), None)],
            validation,
            replace(self.schedule, every=every),
            Run(self.out, self._settings(network, folders, sampling), self.overwrite),
        )
        loop()
        return loop

    def _settings(self, network: Network, folders: Folders, sampling: Sampling) -> dict[str, Any]:
        """What must stay the same for a run to resume, and be the same on every host."""
        files = [
            (p.image.name, found[0].shape, len(found)) for p, found in folders.examples.items()
        ]
        settings = {
            "the model that it began from": _digest(list(map(checksum, network.read().values()))),
            "the recipe": network.model.recipe.to_json(),
            "the images": _digest(files),
            **{f"--{k.replace('_', '-')}": v for k, v in asdict(self.learning).items()},
            **{f"--{k.replace('_', '-')}": v for k, v in asdict(sampling).items()},
            "--validation": self.data.validation,
            "--ignore": self.data.ignore,
            "--monitor": self.schedule.monitor,
        }
        if len(set(everyones(_digest([settings, self.schedule, self.options.precision])))) > 1:
            raise JaxsegError(
                "The hosts differ in their files or flags. Give all of them the same."
            )
        return settings


def _digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode()) >> 1


def _given(model: Model, data: Data) -> tuple[Model, Folders]:
    pairs = find_pairs(data.images, data.masks, model.recipe.channel_files)
    return model, Folders(pairs, Intake.of(model, data.axes), model.classes, data.ignore)


def _fresh(fresh: Fresh, data: Data) -> tuple[Model, Folders]:
    if fresh.overrides.decision == "multilabel" and not fresh.classes:
        raise JaxsegError("A multilabel model needs --classes, the number of masks in each file.")
    intake, pairs = _intake(fresh, data)
    folders = Folders(pairs, intake, fresh.classes, data.ignore)
    outputs = fresh.classes or len(folders.labels.values) - (intake.recipe.decision == "regions")
    dims = intake.spatial_dims
    shapes = [examples[0].shape for examples in folders.examples.values()]
    window = intake.recipe.window.size if intake.recipe.window else ()
    least = min([int(np.median(np.min(shapes, 1))), *filter(None, data.crop or window)])
    # The deepest level keeps at least two rows.
    widths = fresh.widths or _WIDTHS[dims][: max(least.bit_length() - 1, 1)]
    norm = fresh.norm or ("batch" if dims == 2 else "instance")
    design: dict[str, Any] = {"widths": widths, "norm": None if norm == "none" else norm}
    model = UNet(intake.in_channels, outputs, dims, rngs=nnx.Rngs(data.seed), **design)
    model.recipe = intake.recipe
    model.recipe.check_model(model.in_channels, outputs, dims)
    notice(f"A new {dims}-D {model.architecture()}.")
    return model, folders


def _intake(fresh: Fresh, data: Data) -> tuple[Intake, list[Pair]]:
    """Read a new model's axes, channels and recipe from the files."""
    names = [path.name for path in data.images.glob("*") if not path.name.startswith(".")]
    ends = {name.partition(".")[0][-5:] for name in names}
    # nnU-Net's layout, unless these are frames that have a mask each.
    is_split = {"_0000", "_0001"} <= ends and len(names) > len(list(data.masks.glob("[!.]*")))
    pairs = find_pairs(data.images, data.masks, is_split)
    wanted = Wanted(fresh.spatial_dims or 2, len(pairs[0].image.files), data.axes, slices=True)
    images = [pair.image.open(wanted) for pair in pairs[:16]]
    channels = max(image.read().shape[-1] - image.alpha for image in images)
    recipe = Recipe(channel_files=is_split)
    if images[0].kind == "medical":
        recipe = replace(recipe, steps=(*recipe.steps, Normalize()))
    order = fresh.overrides.channel_order
    dims = fresh.spatial_dims or (3 if len(images[0].shape) == 3 and images[0].shape[0] > 1 else 2)
    return Intake(
        fresh.overrides.apply(recipe), dims, len(order or ()) or channels, data.axes
    ), pairs


def _sampling(data: Data, model: Model) -> Sampling:
    """A model that predicts in windows is trained on crops of their size."""
    dims, window = model.spatial_dims, model.recipe.window
    crop = data.crop or (window and tuple(size or 2**31 for size in window.size))
    if crop and len(crop) not in (1, dims):
        raise JaxsegError(f"The model is {dims}-D, but --crop has {len(crop)} sizes.")
    crop = crop * (dims // len(crop)) if crop else None
    flips = tuple(range(dims)) if data.flip else ()
    return Sampling(data.batch_size or (2 if dims == 2 else 1), data.seed, flips, crop)


def _split(pairs: Sequence[Pair], data: Data) -> tuple[list[Pair], list[Pair]]:
    """By file, so that a volume's slices stay on one side."""
    count = min(math.ceil(round(data.validation * len(pairs), 6)), len(pairs) - 1)
    held = set(np.random.default_rng(data.seed).permutation(len(pairs))[:count].tolist())
    return [p for i, p in enumerate(pairs) if i not in held], [pairs[i] for i in sorted(held)]
