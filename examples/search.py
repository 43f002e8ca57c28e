"""An architecture search in the manner of Auto-DeepLab, with every image split over the devices.

    python examples/search.py out --cpu-devices 4              # small, to try it
    python examples/search.py out --width 1024 --size 224      # too large for one 12 GB card

The supernet is plain PyTorch. It learns to find discs in noise: put your own loaders in `main`.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import optax
import torch
import torch.nn.functional as F
from torch import nn

import jaxseg

ARCHITECTURE = ("alphas", "betas")
CANDIDATES = ("skip", "average pool", "separable conv", "dilated conv")


class MixedOp(nn.Module):
    """Every candidate at once, weighted."""

    def __init__(self, width: int) -> None:
        super().__init__()

        def separable(dilation: int) -> nn.Module:
            return nn.Sequential(
                nn.ReLU(),
                nn.Conv2d(width, width, 3, 1, dilation, dilation, groups=width, bias=False),
                nn.Conv2d(width, width, 1, bias=False),
                nn.BatchNorm2d(width, affine=False),
            )

        self.ops = nn.ModuleList([nn.Identity(), nn.AvgPool2d(3, 1, 1), separable(1), separable(2)])

    def forward(self, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return sum(weights[i] * op(x) for i, op in enumerate(self.ops))


class Supernet(nn.Module):
    """`alphas` choose each layer's op, and `betas` whether it runs at full or half resolution."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width))
        self.fine, self.coarse = (
            nn.ModuleList(MixedOp(width) for _ in range(layers)) for _ in "fc"
        )
        self.head = nn.Conv2d(width, 2, 1)
        # Plain tensors, so that `parameters()` gives only the weights.
        self.alphas = (1e-3 * torch.randn(layers, len(CANDIDATES))).requires_grad_()
        self.betas = (1e-3 * torch.randn(layers, 2)).requires_grad_()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        alphas = self.alphas.softmax(-1)
        betas = self.betas.softmax(-1)
        x = self.stem(x)
        for i, (fine, coarse) in enumerate(zip(self.fine, self.coarse, strict=True)):
            small = coarse(F.avg_pool2d(x, 2), alphas[i])
            large = F.interpolate(small, x.shape[2:], mode="bilinear")
            x = betas[i, 0] * fine(x, alphas[i]) + betas[i, 1] * large
        return self.head(x)


def optimizers(steps: int) -> dict[Any, optax.GradientTransformation]:
    """Adam for the architecture, and SGD for the weights."""
    sgd = optax.sgd(optax.cosine_decay_schedule(0.025, steps, 0.04), momentum=0.9)
    return {ARCHITECTURE: optax.adam(3e-3), "*": optax.chain(optax.add_decayed_weights(3e-4), sgd)}


def discs(size: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Endless batches of one."""
    rng = np.random.default_rng(seed)
    while True:
        distance = np.hypot(*(np.indices((size, size)) - rng.uniform(0, size, (2, 1, 1))))
        labels = (distance < size / 3)[None]
        yield rng.normal(labels[..., None], 1, (1, size, size, 3)), labels


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="a folder for the supernet and the run")
    parser.add_argument("--width", type=int, default=8)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=50, help="0 only converts the supernet")
    parser.add_argument("--cpu-devices", type=int)
    args = parser.parse_args(argv)
    if args.cpu_devices:
        jaxseg.use_cpu_devices(args.cpu_devices)

    torch.manual_seed(0)
    model = jaxseg.from_torch(Supernet(args.width, args.layers), input_shape=(3, 16, 24))
    jaxseg.save(model, args.out / "supernet.jaxseg", overwrite=True)
    if not args.steps:
        return
    # Each optimiser has batches of its own. The loss that is reported is the first one's.
    batches = {"*": discs(args.size, 0), ARCHITECTURE: discs(args.size, 1)}
    jaxseg.fit(model, optimizers(args.steps), batches, steps=args.steps, every=25, run=args.out)

    alphas, betas = (np.asarray(model.tensors_by_name[name][...]) for name in ARCHITECTURE)
    for layer, (op, scale) in enumerate(zip(alphas.argmax(1), betas.argmax(1), strict=True)):
        print(f"Layer {layer}: {CANDIDATES[op]}, at {('full', 'half')[scale]} resolution")


if __name__ == "__main__":
    main()
