"""A made-up scan, brief training on it, and the measures by which masks must agree."""

import nibabel
import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from tests.io.files import AFFINE


def scan(shape=(52, 46, 14), seed=0):
    """Two channels `(x, y, z, 2)`, zero outside a body with a hole in it, and three classes."""
    rng = np.random.default_rng(seed)
    field = gaussian_filter(rng.standard_normal(shape), [size / 11 for size in shape])
    labels = np.digitize(field / field.std(), (0, 0.8))
    grid = np.meshgrid(*(np.linspace(-1.1, 1.2, size) for size in shape), indexing="ij")
    body = sum(axis**4 for axis in grid) < 1
    body[tuple(slice(size // 2, size // 2 + 2) for size in shape)] = False
    noise = rng.standard_normal((2, *shape))
    channels = np.stack([labels * 90 + 60 + 12 * noise[0], 3 - labels % 2 + 0.2 * noise[1]], -1)
    return (channels * body[..., None]).astype(np.float32), (labels * body).astype(np.uint8)


def save(path, array, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, affine), path)


def train(network, x, target, size, steps=60, seed=0):
    """On random crops of channels-first tensors. A float target is one mask for each output."""
    rng = np.random.default_rng(seed)
    optimiser = torch.optim.Adam(network.parameters(), 2e-2)
    loss = (
        torch.nn.BCEWithLogitsLoss() if target.is_floating_point() else torch.nn.CrossEntropyLoss()
    )
    size = (1,) * (x.ndim - 1 - len(size)) + tuple(size)
    padding = [
        n
        for have, want in zip(x.shape[:0:-1], size[::-1], strict=True)
        for n in (0, max(want - have, 0))
    ]
    x, target = (torch.nn.functional.pad(tensor, padding) for tensor in (x, target))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Tensors this small only make threads wait for each other.
    network.train()
    for _ in range(steps):
        starts = rng.integers(0, np.subtract(x.shape[1:], size) + 1, (2, len(size)))
        crops = [
            (..., *(at if n == 1 else slice(at, at + n) for at, n in zip(s, size, strict=True)))
            for s in starts
        ]
        optimiser.zero_grad()
        loss(
            network(torch.stack([x[c] for c in crops])), torch.stack([target[c] for c in crops])
        ).backward()
        optimiser.step()
    torch.set_num_threads(threads)
    return network.eval()


def assert_agree(ours, theirs, classes=3):
    """99.9% of voxels, and a Dice of 0.999 for each class of a mask that is not trivial."""
    assert ours.shape == theirs.shape
    values, counts = np.unique(theirs, return_counts=True)
    assert len(values) == classes
    assert counts.min() > 0.01 * theirs.size
    dice = [
        2 * ((ours == v) & (theirs == v)).sum() / ((ours == v).sum() + (theirs == v).sum())
        for v in values[1:]
    ]
    print(f"{(ours != theirs).sum()} of {theirs.size} voxels differ; lowest Dice {min(dice):.5f}")
    assert (ours == theirs).mean() >= 0.999
    assert min(dice) >= 0.999


def assert_files_agree(ours, theirs, source, classes=3):
    ours, theirs = nibabel.load(ours), nibabel.load(theirs)
    assert_agree(np.asarray(ours.dataobj), np.asarray(theirs.dataobj), classes)
    np.testing.assert_array_equal(ours.affine, nibabel.load(source).affine)
    np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-5)
