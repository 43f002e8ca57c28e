"""Converted models with several inputs or outputs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

torch = pytest.importorskip("torch")

import torch.nn.functional as F

import jaxseg
from jaxseg import JaxsegError, Predictor
from tests.converters.parallel.helpers import Small
from tests.helpers import error, gathered, picture, run_cli
from tests.torch_helpers import calibrate, from_torch, to_torch

pytestmark = pytest.mark.tiny


def heads(net, y):
    coarse = net.side(F.avg_pool2d(y, 2))
    return {"aux": [coarse, y], "out": net.head(y), "kind": net.dense(y.mean((2, 3))), "no": None}


def assert_same_outputs(ours, theirs):
    assert ours["no"] is None and isinstance(ours["aux"], list)
    pairs = zip([ours["out"], *ours["aux"]], [theirs["out"], *theirs["aux"]], strict=True)
    assert max(error(a, from_torch(b)) for a, b in pairs) < 1e-5
    assert error(ours["kind"], theirs["kind"].detach().numpy()) < 1e-5


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    module, path = calibrate(Small(heads), (2, 16, 24)), tmp_path_factory.mktemp("all") / "model"
    jaxseg.save(jaxseg.from_torch(module, (2, 16, 24), output="all"), path)
    return module, path


def test_all_outputs_are_stored_sharded_and_tiled(converted):
    module, model = converted[0], jaxseg.load(converted[1])
    x = picture((1, 91, 107, 2))
    expected = module(to_torch(x))
    with jax.set_mesh(jaxseg.make_mesh(height=2, width=2)):
        assert_same_outputs(nnx.jit(lambda model, x: model(x))(model, x), expected)
    whole, tight = (Predictor(model, jax.devices()[:3], memory=m) for m in (None, "100KiB"))
    for predictor in (whole, tight):
        assert_same_outputs(predictor.logits(x), expected)
    assert not gathered(whole.lower(x.shape).compile())
    assert "overlapping tiles" in tight.plan(x.shape).reason
    assert whole.logits(x[0])["kind"].shape == (4,)
    assert set(jaxseg.to_torch(model)) == set(module.state_dict())


def test_the_recipe_names_the_output_that_makes_the_mask(converted):
    module, model = converted[0], jaxseg.load(converted[1])
    x = np.clip(picture((1, 20, 30, 2)), 0, 1)
    expected = module(to_torch(x))
    assert model.recipe.output == "out"
    for name, logits in (("out", expected["out"]), ("aux.1", expected["aux"][1])):
        model.recipe = dataclasses.replace(model.recipe, output=name)
        mask = Predictor(model, jax.devices()[:1]).segment(x[0])
        assert model.classes == logits.shape[1] and np.array_equal(mask, logits[0].argmax(0))
    with pytest.raises(JaxsegError, match="maps are"):
        model.recipe = dataclasses.replace(model.recipe, output="kind")


def test_mirror_images_are_averaged_from_the_output_that_makes_the_mask(converted):
    module, model = converted[0], jaxseg.load(converted[1])
    model.recipe = dataclasses.replace(model.recipe, flips=(1,))
    x = np.clip(picture((1, 20, 30, 2)), 0, 1)
    both = module(to_torch(x))["out"] + module(to_torch(x).flip(-1))["out"].flip(-1)
    assert np.array_equal(Predictor(model, jax.devices()[:1]).segment(x[0]), both[0].argmax(0))


def assert_trains_alike(module, model, inputs, labels, theirs, **options):
    """`theirs(outputs)` is the loss in PyTorch."""
    given = [to_torch(x) if x.ndim == 4 else torch.from_numpy(x) for x in inputs]
    start = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    loss = theirs(module.train()(*given))
    loss.backward()
    torch.optim.SGD(module.parameters(), 1.0).step()
    batches = [(inputs if len(inputs) > 1 else inputs[0], labels)]
    options = {"mesh": jax.devices()[:4], "validation": batches, "monitor": "loss", **options}
    (row,) = jaxseg.fit(model, optax.sgd(1.0), batches, **options)
    assert row["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for name, tensor in jaxseg.to_torch(model).items():
        torch.testing.assert_close(tensor, module.state_dict()[name], atol=1e-5, rtol=1e-4)
    assert not torch.equal(module.side.weight, start["side.weight"])


def test_a_users_loss_gets_every_output_and_every_label(converted):
    module, model = Small(heads), jaxseg.load(converted[1])
    module.load_state_dict(converted[0].state_dict())
    x, kind = picture((2, 18, 22, 2)), picture((2, 1, 1, 4), 1)[:, 0, 0]
    mask = (x[..., 0] > 0).astype(np.int32)

    def ours(y, labels):
        rest = jnp.square(y["kind"] - labels["kind"]).mean() + jnp.sin(y["aux"][0]).mean()
        return jaxseg.losses.cross_entropy(y["out"], labels["mask"]) + rest

    def theirs(y):
        rest = F.mse_loss(y["kind"], torch.from_numpy(kind)) + y["aux"][0].sin().mean()
        return F.cross_entropy(y["out"], torch.from_numpy(mask).long()) + rest

    assert_trains_alike(module, model, (x,), {"kind": kind, "mask": mask}, theirs, loss=ours)


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, "120KiB"])
def test_deep_supervision_is_weighted_as_in_nnunet(memory):
    supervision = pytest.importorskip("nnunetv2.training.loss.deep_supervision")

    def scales(net, y):
        maps = [net.head(y), *(net.side(F.avg_pool2d(y, n)) for n in (2, 4, 8))]
        return maps if net.training else maps[0]

    module = calibrate(Small(scales), (2, 16, 24))
    model, x = jaxseg.from_torch(module, (2, 16, 24), output="all"), picture((2, 67, 59, 2))
    labels = (x[..., 0] > 0).astype(np.int32)

    def theirs(outputs):
        whole = torch.from_numpy(labels)[:, None].float()
        targets = [F.interpolate(whole, y.shape[2:], mode="nearest-exact") for y in outputs]
        loss = supervision.DeepSupervisionWrapper(F.cross_entropy, np.array([4, 2, 1, 0]) / 7)
        return loss(outputs, [target[:, 0].long() for target in targets])

    options = {"loss": jaxseg.losses.cross_entropy, "memory": memory}
    assert_trains_alike(module, model, (x,), labels, theirs, **options)


@pytest.mark.parametrize(
    "memory", [None, pytest.param("150KiB", marks=[pytest.mark.slow, pytest.mark.exhaustive])]
)
def test_two_images_a_vector_and_a_fixed_argument(memory, tmp_path):
    def change(net, y, later, vector, *, power=1):
        return net.side((y - net.stem(later)).abs() ** power + net.dense(vector)[..., None, None])

    torch.manual_seed(0)
    module, shape = Small(lambda *a, **k: change(*a, **{"power": 2, **k})).eval(), (2, 16, 24)
    converted = jaxseg.from_torch(module, [shape, shape, (4,)], kwargs={"power": 2})
    jaxseg.save(converted, tmp_path / "model")
    model, size = jaxseg.load(tmp_path / "model"), (2, 67, 59, 2)
    inputs = picture(size), picture(size, 1), picture((2, 1, 1, 4))[:, 0, 0]
    expected = module(*map(to_torch, inputs[:2]), torch.from_numpy(inputs[2]), power=2)
    predictor = Predictor(model, jax.devices()[:3], memory=memory)
    assert error(predictor.logits(*inputs), from_torch(expected)) < 1e-5
    with pytest.raises(JaxsegError, match=r"takes \(2, 67, 59, 2\), \(2, 4\), but"):
        predictor.logits(inputs[0])

    labels = (inputs[0][..., 0] > 0).astype(np.int32)
    target, options = torch.from_numpy(labels).long(), {"loss": jaxseg.losses.cross_entropy}
    assert_trains_alike(
        module,
        model,
        inputs,
        labels,
        lambda y: F.cross_entropy(y, target),
        memory=memory,
        **options,
    )


def test_an_exported_program_keeps_all_its_outputs(converted, tmp_path):
    x = picture((2, 16, 24, 2))
    torch.export.save(torch.export.export(converted[0], (to_torch(x),)), tmp_path / "net.pt2")
    run_cli("convert", tmp_path / "net.pt2", "-o", tmp_path / "model", "--model-output", "all")
    assert_same_outputs(jaxseg.load(tmp_path / "model")(x), converted[0](to_torch(x)))
