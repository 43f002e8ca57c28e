"""`--augment full`, weight maps and target images, from files to batches."""

import nibabel
import numpy as np
import pytest
from scipy.ndimage import binary_erosion, gaussian_filter

import jaxseg
from jaxseg.inference.prepare import Intake
from jaxseg.recipe import Normalize, Recipe
from jaxseg.training.data import augment
from jaxseg.training.data.dataset import Batches, Sampling
from jaxseg.training.data.image_pairs import ImagePairs
from jaxseg.training.data.mask_pairs import MaskPairs
from jaxseg.training.data.pairing import find_pairs, with_weight_maps


def smooth(shape):
    field = gaussian_filter(np.random.default_rng(0).standard_normal(shape), 3)
    return np.float32(field / field.std())


def paired(folder, **arrays):
    for name, array in arrays.items():
        (folder / name).mkdir()
        nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), folder / name / "a.nii")
    return find_pairs(folder / "images", folder / "masks")


def drawn(files, steps, crop):
    (examples,) = files.examples.values()
    sampling = Sampling(1, 3, flips=(0, 1), crop=crop, augment=True)
    batches = Batches(files, examples, sampling, lambda size: size).training(steps)
    return [(batch.inputs, *batch.targets) for batch in batches]


@pytest.mark.parametrize(("shape", "crop"), [((40, 31), None), ((20, 25, 22), (12, 16, 16))])
def test_labels_and_weights_follow_the_image_and_a_batch_follows_from_its_number(
    tmp_path, shape, crop
):
    x = smooth(shape)
    pairs = paired(tmp_path, images=x, masks=np.uint8(x > 0), weights=x + 10)
    files = MaskPairs(
        with_weight_maps(pairs, tmp_path / "weights"), Intake(Recipe(), x.ndim, 1), 2, None
    )
    batches = drawn(files, 16, crop)
    for image, labels, weights in batches:
        inside = binary_erosion(labels[0, ..., 0] >= 0)  # Weights fade out over the last pixel.
        ours, classes, moved = (array[0, ..., 0][inside] for array in (image, labels, weights))
        assert np.corrcoef(ours, moved)[0, 1] > 0.95 and np.mean(classes == (moved > 10)) > 0.9
        assert image.dtype == np.float32 and set(np.unique(labels)) <= {-1, 0, 1}
    unchanged = [np.isin(image, x).all() for image, _, _ in batches]
    assert sum(unchanged) < 4 and any((labels < 0).any() for _, labels, _ in batches)
    np.testing.assert_equal(drawn(files, 9, crop), batches[:9])


def test_a_turn_is_rigid_in_physical_space():
    rng, spacing = np.random.default_rng(0), np.array([5, 1, 0.5])
    warps = [w for _ in range(20) if (w := augment.random_warp(rng, spacing)) is not None]
    for warp in warps:
        stretches = np.linalg.svd(spacing[:, None] * warp / spacing)[1]
        assert np.ptp(stretches) < 1e-9 and 0.8 <= stretches[0] <= 1.25
    assert any(abs(warp[0, 1]) > 0.01 for warp in warps)


def test_a_finer_target_stays_on_its_image_in_the_images_units(tmp_path):
    fine = smooth((60, 44)) * 50 + 300
    coarse = fine.reshape(30, 2, 22, 2).mean((1, 3))
    intake = Intake(Recipe(steps=(Normalize(),), decision="none"), 2, 1)
    files = ImagePairs(paired(tmp_path, images=coarse, masks=fine), intake, None)
    assert (files.outputs, files.zoom) == (1, (2, 2))
    for x, target, weights in drawn(files, 12, (16, 16)):
        assert target.shape == weights.shape == (1, 32, 32, 1)
        gaps = abs(target.reshape(16, 2, 16, 2).mean((1, 3)) - x[0, ..., 0])
        assert gaps[weights[0, ::2, ::2, 0] == 1].mean() < 0.05


def test_bad_weights_and_targets_are_named(tmp_path):
    x = smooth((8, 8))
    pairs = paired(tmp_path, images=x, masks=np.uint8(x > 0), weights=x)
    intake = Intake(Recipe(), 2, 1)
    with pytest.raises(jaxseg.JaxsegError, match=r"a\.nii holds -.* cannot be negative"):
        MaskPairs(with_weight_maps(pairs, tmp_path / "weights"), intake, 2, None)
    (tmp_path / "weights" / "a.nii").rename(tmp_path / "weights" / "b.nii")
    with pytest.raises(jaxseg.JaxsegError, match=r"a\.nii has 0 weight maps"):
        with_weight_maps(pairs, tmp_path / "weights")
    nibabel.save(nibabel.Nifti1Image(smooth((12, 8)), np.eye(4)), pairs[0].mask)
    with pytest.raises(jaxseg.JaxsegError, match="or a whole multiple"):
        ImagePairs(pairs, intake, None)
