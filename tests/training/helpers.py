"""What the training tests share. Nothing here needs PyTorch."""

import jax
import numpy as np
import optax
from flax import nnx
from PIL import Image

from jaxseg import layers
from jaxseg.training.network import PureModel
from jaxseg.training.param_groups import grouped
from jaxseg.training.step import StepOptions
from jaxseg.training.trainer import Trainer
from tests.helpers import picture, randomise


class Own(nnx.Module):
    """A user's own module, which compiles in a moment."""

    def __init__(self, dropout=0.0, classes=2):
        self.stem = layers.Conv(1, 4, 3, padding="same", bias=False, rngs=None)
        self.norm = layers.BatchNorm(4)
        self.drop = nnx.Dropout(dropout, rngs=nnx.Rngs(dropout=1))
        self.head = layers.Conv(4, classes, 1, rngs=None)
        randomise(self)

    def __call__(self, x):
        return self.head(self.drop(jax.nn.relu(self.norm(self.stem(x)))))


def batch(shape=(2, 9, 11, 1), seed=0):
    """An input, and labels that follow from it."""
    x = picture(shape, seed)
    return x, (x[..., :1] > 0).astype(np.int32)


def tensors(model):
    return PureModel(model).read()


def trainer(model, layout, optimizer=None, **options):
    """By default SGD, whose state is then the last gradient."""
    network = PureModel(model)
    groups = grouped(network, optimizer or optax.sgd(0.05, momentum=0.0))
    return Trainer(network, groups, layout, StepOptions(**options))


def tiled(trained):
    """The trainer, made to step in tiles even where recomputing would do."""

    def search(data, active):
        step = trained._tiler.step(trained.part_shapes(data), trained._numbers(active))
        assert step, "no tiles fit"
        return step

    trained._search = search
    return trained


def gradients(trained):
    return trained.spread.fetch(trained.state)["optimizer"][0][0].trace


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
