"""What the training tests share. Nothing here needs PyTorch."""

import jax
import numpy as np
import optax
from flax import nnx
from PIL import Image

from jaxseg import layers
from jaxseg.models.layers import UNDRAWN
from jaxseg.training.batch import Batch
from jaxseg.training.network import TrainableModel
from jaxseg.training.param_groups import grouped
from jaxseg.training.step import StepOptions
from jaxseg.training.step_programs import StepBuilder
from jaxseg.training.trainer import Trainer
from tests.helpers import picture, randomise


class Own(nnx.Module):
    """A user's own module, which compiles in a moment."""

    def __init__(self, dropout=0.0, classes=2):
        self.stem = layers.Conv(1, 4, 3, padding="same", bias=False, rngs=UNDRAWN)
        self.norm = layers.BatchNorm(4)
        self.drop = nnx.Dropout(dropout, rngs=nnx.Rngs(dropout=1))
        self.head = layers.Conv(4, classes, 1, rngs=UNDRAWN)
        randomise(self)

    def __call__(self, x):
        return self.head(self.drop(jax.nn.relu(self.norm(self.stem(x)))))


def batch(shape=(2, 9, 11, 1), seed=0):
    """An input, and labels that follow from it."""
    x = picture(shape, seed)
    return x, (x[..., :1] > 0).astype(np.int32)


def tensors(model):
    return TrainableModel(model).read()


def trainer(model, layout, optimizer=None, **options):
    """By default SGD, whose state is then the last gradient."""
    network = TrainableModel(model)
    groups = grouped(network, optimizer or optax.sgd(0.05, momentum=0.0))
    return Trainer(network, groups, layout, StepOptions(**options))


class _InTiles(StepBuilder):
    def whole(self, workload, level, halos):
        step = self.tiler(workload)(workload.problem.runtime.budget)
        assert step, "no tiles fit"
        return step


def tiled(trained):
    """The trainer, made to step in tiles even where recomputing would do."""
    step_problem = trained.step_problem

    def in_tiles(batch, active):
        problem_of, builder = step_problem(batch, active)
        return problem_of, _InTiles(**vars(builder))

    trained.step_problem = in_tiles
    return trained


def program(trained, *arrays):
    """The step that a trainer takes on these arrays, or on arrays of these shapes."""
    return trained.step_call(Batch(*arrays)).program


def gradients(trained):
    return trained.layout.fetch(trained.state).optimizer[0][0].trace


def worst(actual, expected):
    """The largest difference among named arrays, as a share of the largest expected value."""
    gaps = [np.abs(actual[name] - np.float64(array)).max() for name, array in expected.items()]
    return np.max(gaps) / max(np.abs(array).max() for array in expected.values())


def write_pairs(folder, sizes=((12, 16),) * 5, values=(0, 255), suffix=""):
    """Grey pictures whose bright parts are the foreground. Gives the flags that name them."""
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for i, size in enumerate(sizes):
        pixels = (picture((1, *size, 1), i)[0, ..., 0] * 40 + 128).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / "images" / f"{i}.png")
        mask = np.array(values, np.uint8)[pixels.astype(int) * len(values) // 256]
        Image.fromarray(mask).save(folder / "masks" / f"{i}{suffix}.png")
    return "--images", folder / "images", "--masks", folder / "masks"
