"""Losses and metrics against PyTorch's, MONAI's and fastai's."""

import jax
import numpy as np
import pytest

import jaxseg
from jaxseg import losses, metrics
from jaxseg.sharding import transfer
from tests.helpers import error, gathered, picture

LOGITS = picture((2, 9, 11, 3))
LABELS = np.random.default_rng(0).integers(3, size=(2, 9, 11))
HOLED = np.where(picture((2, 9, 11, 1), 1)[..., 0] > 1, 255, LABELS)
ALL = [losses.cross_entropy, losses.dice, losses.dice_cross_entropy]
ALL += [metrics.dice, metrics.iou, metrics.foreground_accuracy]


def tensor(array):
    return pytest.importorskip("torch").from_numpy(np.moveaxis(array, -1, 1).copy())


def test_cross_entropy_with_weights_and_an_ignore_label():
    torch = pytest.importorskip("torch")
    weights = torch.tensor([1.0, 2, 5])
    expected = torch.nn.CrossEntropyLoss(weights, ignore_index=255)(
        tensor(LOGITS), torch.tensor(HOLED)
    )
    assert (
        error(losses.cross_entropy(LOGITS, HOLED, weights=[1, 2, 5], ignore=255), expected) < 1e-6
    )


@pytest.mark.parametrize("outputs", [1, 3])
def test_binary_cross_entropy(outputs):
    torch = pytest.importorskip("torch")
    logits, truth = LOGITS[..., :outputs] * 30, np.float32(picture((2, 9, 11, outputs), 1) > 0)
    expected = torch.nn.BCEWithLogitsLoss()(tensor(logits), tensor(truth))
    labels = truth if outputs > 1 else truth[..., 0].astype(int)
    assert error(losses.binary_cross_entropy(logits, labels), expected) < 1e-6


@pytest.mark.slow
def test_dice_and_the_metrics():
    monai = pytest.importorskip("monai.losses")
    fastai = pytest.importorskip("fastai.metrics")
    sklearn = pytest.importorskip("sklearn.metrics")
    logits, labels = tensor(LOGITS), tensor(LABELS[..., None])
    dice = monai.DiceLoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    assert error(losses.dice(LOGITS, LABELS), dice(logits, labels)) < 1e-6
    accuracy = fastai.foreground_acc(logits, labels)
    assert error(metrics.foreground_accuracy(LOGITS, LABELS), accuracy) < 1e-6
    flat = LABELS.ravel(), LOGITS.argmax(-1).ravel()
    for ours, theirs in ((metrics.dice, sklearn.f1_score), (metrics.iou, sklearn.jaccard_score)):
        assert error(ours(LOGITS, LABELS), theirs(*flat, labels=[1, 2], average="macro")) < 1e-6


def test_padding_never_counts_and_an_unknown_label_is_nan():
    every = jax.jit(lambda *pair: [function(*pair) for function in ALL])
    sides = [(0, 0), (0, 3), (0, 2)]
    grown = np.pad(LOGITS, [*sides, (0, 0)], "wrap"), np.pad(LABELS, sides, constant_values=-1)
    np.testing.assert_allclose(every(*grown), every(LOGITS, LABELS), 1e-5)
    assert np.isnan(every(LOGITS, HOLED)).all()
    assert every(LOGITS, np.full_like(LABELS, -1))[:3] == [0, 0, 0]


def test_they_gather_nothing_at_uneven_sizes():
    mesh, shape = jaxseg.make_mesh(height=3, width=2), (1, 131, 97)

    def total(logits, labels):
        pair = transfer.trim(logits, (*shape, 3)), transfer.trim(labels, (*shape, 1))
        return sum(f(*pair) for f in ALL) + losses.binary_cross_entropy(pair[0][..., :1], pair[1])

    arrays = (
        transfer.padded_spec((*shape, 3), "float32", mesh),
        transfer.padded_spec((*shape, 1), "i4", mesh),
    )
    with jax.set_mesh(mesh):
        assert not gathered(jax.jit(jax.value_and_grad(total)).lower(*arrays).compile())


@pytest.mark.parametrize(
    ("logits", "labels", "weights", "message"),
    [
        (LOGITS[..., :1], LABELS, None, "Use binary_cross_entropy"),
        (LOGITS, LABELS[:, 1:], None, "need labels of shape"),
        (LOGITS, LABELS, [1, 2], "2 class weights for 3"),
    ],
)
def test_mistakes(logits, labels, weights, message):
    with pytest.raises(jaxseg.JaxsegError, match=message):
        losses.cross_entropy(logits, labels, weights=weights)


@pytest.mark.slow
def test_focal_and_tversky_are_monais():
    monai = pytest.importorskip("monai.losses")
    logits, labels = tensor(LOGITS), tensor(LABELS[..., None])
    options = {"include_background": False, "to_onehot_y": True, "softmax": True, "batch": True}
    tversky = monai.TverskyLoss(alpha=0.3, beta=0.7, **options)
    assert error(losses.tversky(LOGITS, LABELS), tversky(logits, labels)) < 1e-6
    # MONAI's mean is over the classes too.
    focal = 3 * monai.FocalLoss(to_onehot_y=True, use_softmax=True, gamma=1.5)(logits, labels)
    assert error(losses.focal(LOGITS, LABELS, gamma=1.5), focal) < 1e-6
    masks = np.float32(picture(LOGITS.shape, 1) > 0)
    assert error(losses.focal(LOGITS, masks), monai.FocalLoss()(logits, tensor(masks))) < 1e-6


def test_a_weight_of_two_is_a_pixel_twice():
    every = [*ALL[:3], losses.focal, losses.tversky, losses.l1, losses.mse]
    weights = np.broadcast_to(np.arange(11) % 3, LABELS.shape)

    @jax.jit
    def values(logits, labels, weights):
        pairs = [(logits, labels)] * 5 + [(logits[..., :1], labels - 1.5)] * 2
        return [f(*pair, weight_map=weights) for f, pair in zip(every, pairs, strict=True)]

    repeated = (array.repeat(weights[0, 0], axis=2) for array in (LOGITS, LABELS))
    found = values(LOGITS, LABELS, weights)
    np.testing.assert_allclose(found, values(*repeated, None), 1e-5)
    gaps = LOGITS[..., 0] - (LABELS - 1.5)
    expected = [np.average(size, weights=weights) for size in (abs(gaps), gaps**2)]
    np.testing.assert_allclose(found[-2:], expected, 1e-5)


def test_focal_has_a_gradient_where_it_is_certain():
    slope = jax.grad(lambda logits: losses.focal(logits, LABELS, gamma=0.5))(LOGITS * 1e3)
    assert np.isfinite(slope).all()
