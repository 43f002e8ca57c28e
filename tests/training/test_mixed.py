"""Padding that evens out a batch's sizes reaches no window and no statistic."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

torch = pytest.importorskip("torch")

import torch.nn.functional as F

import jaxseg
from benchmarks.references import Reference, copy_weights
from jaxseg.engine.plan import Plan
from jaxseg.models.layers import UNDRAWN
from jaxseg.training.batch import Batch
from tests.converters.parallel.helpers import Small
from tests.helpers import error, picture, small_unet
from tests.torch_helpers import to_torch
from tests.training.helpers import batch, gradients, tensors, trainer, worst

pytestmark = pytest.mark.tiny


def padded(examples, size):
    """With values that would show anywhere, and labels that do not count."""

    def grown(array, fill):
        gaps = [(0, want - have) for want, have in zip(size, array.shape[1:], strict=False)]
        return np.pad(array, [(0, 0), *gaps, (0, 0)], constant_values=fill)

    labels = [(x[..., :1] > 0).astype(np.int32) for x in examples]
    xs = np.concatenate([grown(x, 50) for x in examples])
    sizes = tuple(x.shape[1:-1] for x in examples)
    return Batch(xs, np.concatenate([grown(y, -1) for y in labels]), sizes=sizes)


def loss_of(logits, x):
    return F.cross_entropy(logits, to_torch(x)[:, 0].gt(0).long(), reduction="sum")


def unet(dims):
    module = Reference(dims, 2, (2, 4)).double()
    norm = "batch" if dims == 2 else "instance"
    model = jaxseg.UNet(2, 2, dims, widths=(2, 4), norm=norm, rngs=UNDRAWN)
    copy_weights(module, model)
    return module, model


def converted():
    def tail(net, y):
        length = y.square().sum(1, keepdim=True).sqrt()
        return net.head(y / length * y.mean((2, 3), keepdim=True))

    module = Small(tail).double()
    return module, jaxseg.from_torch(module, (2, 16, 24))


@pytest.mark.parametrize(
    ("build", "sizes"),
    [
        (lambda: unet(2), [(24, 30), (17, 22), (20, 29)]),
        pytest.param(lambda: unet(3), [(8, 14, 12), (7, 10, 11)], marks=pytest.mark.slow),
        pytest.param(converted, [(24, 30), (17, 22), (20, 29)], marks=pytest.mark.slow),
    ],
)
def test_at_batch_1_a_step_is_pytorchs_on_the_unpadded_image(build, sizes):
    torch.manual_seed(0)
    with jax.enable_x64():
        module, model = build()
        trained = trainer(model, jax.devices()[:2], loss=jaxseg.losses.cross_entropy)
        trained.start()
        optimizer = torch.optim.SGD(module.train().parameters(), 0.05)
        for size in sizes[1:]:
            x = np.float64(picture((1, *size, 2)))
            optimizer.zero_grad()
            (loss := loss_of(module(to_torch(x)), x) / np.prod(size)).backward()
            slopes = {n: p.grad.numpy() for n, p in module.named_parameters() if p.grad is not None}
            optimizer.step()
            result = trained.train(padded([x], sizes[0]))
            assert float(result.loss) == pytest.approx(loss.item(), rel=1e-8)
            assert worst(gradients(trained), slopes) <= 1e-8
        for name, buffer in module.named_buffers():
            np.testing.assert_allclose(trained.tensors()[name], buffer, 1e-8)
        (found,) = trained.validate(padded([x], sizes[0]))
        expected = loss_of(module.eval()(to_torch(x)), x).item() / np.prod(size)
        assert found["loss"] == pytest.approx(expected, rel=1e-8)
        for call in (trained.step_call, trained.validation_call):
            assert "other sizes share" in Plan.of(call(padded([x], sizes[0]))).reason


def test_batch_norm_counts_each_examples_own_pixels():
    torch.manual_seed(0)
    nn, sizes = torch.nn, [(11, 14), (16, 9)]
    layers = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Conv2d(3, 2, 3, 2, 1)
    module = nn.Sequential(*layers).double()
    examples = [np.float64(picture((1, *size, 2), seed)) for seed, size in enumerate(sizes)]
    with jax.enable_x64():
        model = jaxseg.from_torch(module, (2, 16, 24))
        trained = trainer(model, jax.devices()[:2], loss=jaxseg.losses.cross_entropy)
        trained.start()
        trained.train(padded(examples, (16, 14)))

    # Side by side in one row, the pixels of both are one batch to the norm.
    maps = [module[0](to_torch(x)) for x in examples]
    row = module[1].train()(torch.cat([y.flatten(2) for y in maps], 2)[..., None])
    normed = [y.view(1, 3, *s) for y, s in zip(row.split([154, 144], 2), sizes, strict=True)]
    logits = [F.interpolate(module[2](y), y.shape[2:], mode="bilinear") for y in normed]
    (sum(map(loss_of, logits, examples)) / 298).backward()
    assert (
        worst(gradients(trained), {n: p.grad.numpy() for n, p in module.named_parameters()}) < 1e-8
    )
    np.testing.assert_allclose(trained.tensors()["1.running_var"], module[1].running_var, 1e-8)


def with_dropout(rate):
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Dropout(rate), nn.Conv2d(3, 2, 1)
    return nn.Sequential(*layers)


def test_dropout_lets_no_padding_into_the_norms():
    module, sizes = with_dropout(0.5), [(11, 14), (16, 9)]
    examples = [picture((1, *size, 2), seed) for seed, size in enumerate(sizes)]
    trained = trainer(jaxseg.from_torch(module, (2, 16, 24)), jax.devices()[:2])
    trained.start()
    trained.train(padded(examples, (16, 14)))
    pixels = torch.cat([module[0](to_torch(x)).flatten(2) for x in examples], 2)
    module[1].train()(pixels[..., None])
    for name in ("running_mean", "running_var"):
        assert error(trained.tensors()[f"1.{name}"], getattr(module[1], name)) <= 1e-5


class Averaging(torch.nn.Conv2d):
    def forward(self, x):
        return super().forward(x) / x.shape[2]


@pytest.mark.parametrize("cause", ["code that reads its size", "tiles"])
def test_padding_that_cannot_be_masked_is_refused(cause):
    if cause == "tiles":
        trained = trainer(small_unet(2, widths=(8,)), jax.devices()[:1], memory="300KiB")
    else:
        trained = trainer(jaxseg.from_torch(Averaging(2, 2, 1), (2, 16, 24)), jax.devices()[:1])
    examples = [picture((1, *size, 2)) for size in [(90, 110), (80, 100)]]
    with pytest.raises(jaxseg.JaxsegError, match=r"90x110, 80x100.*--batch-size 1"):
        trained.step_call(padded(examples, (90, 110)))


def test_validation_on_mixed_sizes_leaves_room_for_the_optimiser():
    def bytes_with(optimizer):
        trained = trainer(model, jax.devices()[:1], optimizer)
        batch = padded([picture((1, 11, 14, 2))], (16, 16))
        return Plan.of(trained.validation_call(batch)).bytes_per_device

    model = small_unet(2, widths=(4,))
    parameters = sum(array.nbytes for array in jax.tree.leaves(nnx.state(model, nnx.Param)))
    assert bytes_with(optax.adam(1e-3)) - bytes_with(optax.sgd(1e-3)) >= 2 * parameters


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.small = torch.nn.Conv2d(2, 2, 1)
        self.large = torch.nn.Conv2d(2, 2, 1)

    def forward(self, x):
        return self.small(x) if x.shape[2] <= 36 else self.large(x)


@pytest.mark.slow
def test_each_branch_that_a_mixed_batch_takes_is_trained():
    torch.manual_seed(0)
    module = Branching()
    model = jaxseg.from_torch(module, (2, 32, 32))
    trained = trainer(model, jax.devices()[:1], loss=jaxseg.losses.cross_entropy)
    trained.start()
    optimizer = torch.optim.SGD(module.parameters(), 0.05)
    for sizes in ([(30, 34), (32, 30)], [(44, 40), (42, 46)]):
        examples = [picture((1, *size, 2)) for size in sizes]
        trained.train(padded(examples, (48, 48)))
        optimizer.zero_grad()
        total = sum(loss_of(module(to_torch(x)), x) for x in examples)
        (total / np.prod(sizes, axis=1).sum()).backward()
        optimizer.step()
    for name, parameter in module.named_parameters():
        assert error(trained.tensors()[name], parameter.detach()) <= 1e-5


class Rectified(torch.nn.Conv2d):
    """No two traces of it have one form, since each has a new rule for its weight's gradient."""

    def forward(self, x):
        return F.conv2d(x, F.relu(self.weight), self.bias)


def test_an_example_that_no_padded_program_serves_is_cropped():
    torch.manual_seed(0)
    module = Rectified(2, 2, 1)
    model = jaxseg.from_torch(module, (2, 16, 24))
    trained = trainer(model, jax.devices()[:1], loss=jaxseg.losses.cross_entropy)
    trained.start()
    x = picture((1, 11, 14, 2))
    expected = loss_of(module(to_torch(x)), x).item() / 154
    assert float(trained.train(padded([x], (16, 16))).loss) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_run_on_several_sizes_resumes_bit_for_bit(tmp_path):
    def weights(*stops):
        for steps in stops:
            model = small_unet(1, widths=(4,))
            jaxseg.fit(model, optax.sgd(0.1), batches, steps=steps, run=tmp_path / str(stops))
        return tensors(model)

    batches = [batch((1, *size, 1)) for size in [(32, 32), (34, 30)]]
    np.testing.assert_equal(weights(1, 2), weights(2))


@pytest.mark.slow
def test_the_steps_before_a_validation_that_is_refused_are_kept(tmp_path):
    torch.manual_seed(0)
    module = Averaging(2, 2, 1)
    model = jaxseg.from_torch(module, (2, 16, 24))
    x, labels = batch((1, 9, 11, 2))
    mixed = padded([picture((1, *size, 2)) for size in [(9, 11), (8, 10)]], (9, 11))
    options = {"loss": jaxseg.losses.cross_entropy, "validation": [mixed], "run": tmp_path}
    with pytest.raises(jaxseg.JaxsegError, match="--batch-size 1"):
        jaxseg.fit(model, optax.sgd(10.0), [(x, labels)], **options)
    (loss_of(module(to_torch(x)), x) / 99).backward()
    stepped = (module.weight - 10 * module.weight.grad).detach()
    assert error(tensors(model)["weight"], stepped) <= 1e-5 < error(module.weight.detach(), stepped)
    assert list((tmp_path / "checkpoints").glob("step-*"))
