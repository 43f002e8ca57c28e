"""The hand-written U-Net and its public layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxseg
from jaxseg import JaxsegError, Predictor, layers
from jaxseg.models.base import named_weights
from jaxseg.ops.conv import conv
from jaxseg.ops.emit import emit
from jaxseg.ops.pointwise import activate, affine
from jaxseg.sharding.hlo import collectives
from tests.helpers import error, gathered, picture, small_unet

slow = pytest.mark.slow


def in_pytorch(model, x):
    """The paper's network, written out in PyTorch's functions over the model's weights."""
    torch = pytest.importorskip("torch")
    from tests.torch_helpers import from_torch, to_torch

    F, config, dims = torch.nn.functional, model.config, model.spatial_dims
    w = {name: torch.tensor(np.asarray(v[...])) for name, v in named_weights(model).items()}

    def block(x, name, stride=1):
        for i in "12":
            at, by = f"{name}.conv{i}.", f"{name}.norm{i}."
            x = getattr(F, f"conv{dims}d")(
                x, w[at + "weight"], w.get(at + "bias"), stride, int(config.padding == "same")
            )
            affine, stride = (w.get(by + "weight"), w.get(by + "bias")), 1
            if config.norm == "batch":
                x = F.batch_norm(x, w[by + "running_mean"], w[by + "running_var"], *affine)
            elif config.norm:
                x = F.group_norm(
                    x,
                    x.shape[1] if config.norm == "instance" else np.gcd(8, x.shape[1]).item(),
                    *affine,
                )
            x = getattr(F, config.activation)(x)
        return x

    def fitted(x, size):
        gaps = [want - have for want, have in zip(size, x.shape[2:], strict=True)][::-1]
        return F.pad(x, [n for gap in gaps for n in (int(gap / 2), gap - int(gap / 2))])

    skips = [block(to_torch(x), "encoder.0")]
    for i in range(1, len(model.encoder)):
        pooled = (
            getattr(F, f"max_pool{dims}d")(skips[-1], 2) if config.down == "pool" else skips[-1]
        )
        skips.append(block(pooled, f"encoder.{i}", 1 + (config.down == "conv")))
    x = skips.pop()
    for i, skip in enumerate(reversed(skips)):
        if config.up == "linear":
            x = F.interpolate(x, None, 2, "bilinear" if dims == 2 else "trilinear", True)
        else:
            x = getattr(F, f"conv_transpose{dims}d")(x, w[f"ups.{i}.weight"], w[f"ups.{i}.bias"], 2)
        size = (skip if config.padding == "same" else x).shape[2:]
        x = block(torch.cat([fitted(skip, size), fitted(x, size)], 1), f"decoder.{i}")
    return from_torch(getattr(F, f"conv{dims}d")(x, w["head.weight"], w["head.bias"]))


@pytest.mark.parametrize(
    ("size", "mesh", "options"),
    [
        ((135, 241), {"height": 2, "width": 2}, {"bias": True}),
        ((97, 83), {"height": 3}, {"padding": "valid", "norm": None, "activation": "gelu"}),
        pytest.param(
            (37, 51),
            {"height": 8},
            {"down": "conv", "up": "linear", "norm": "group", "activation": "mish"},
            marks=slow,
        ),
        ((19, 21, 23), {"depth": 3}, {"norm": "instance", "activation": "leaky_relu"}),
        pytest.param(
            (19, 21, 23), {"height": 4}, {"up": "linear", "activation": "elu"}, marks=slow
        ),
        pytest.param(
            (19, 21, 23), {"width": 3}, {"down": "conv", "activation": "silu"}, marks=slow
        ),
        pytest.param((19, 21, 23), {"depth": 2, "height": 2, "width": 2}, {}, marks=slow),
    ],
)
def test_it_matches_pytorch_and_exchanges_only_halos(size, mesh, options):
    model, x = small_unet(2, 3, len(size), **options), picture((1, *size, 2))
    expected = in_pytorch(model, x)
    for path in ("auto", "xla"):
        with jaxseg.halos(path):
            predictor = Predictor(model, jaxseg.make_mesh(**mesh))
            assert error(predictor.logits(x), expected) <= 1e-4
            assert not gathered(predictor.lower(x.shape).compile(), 8)


@pytest.mark.parametrize("path", [pytest.param("xla", marks=pytest.mark.exhaustive), "auto"])
@slow
def test_gradients_in_a_users_jit_do_not_depend_on_the_mesh(path):
    """Five levels at this size end at 2x3, where XLA's own partitioning is wrong on jax 0.10."""
    model = small_unet(widths=(2, 3, 3, 3, 3), norm=None, bias=True, activation="silu")
    x = picture((1, 37, 51, 3))
    gradient = nnx.jit(nnx.grad(lambda model, x: jnp.sin(model(x)).sum()))
    with jaxseg.halos(path):
        expected = gradient(model, x)
        with jax.set_mesh(jaxseg.make_mesh(height=2, width=2)):
            actual = gradient(model, x)
    assert max(jax.tree.leaves(jax.tree.map(error, actual, expected))) <= 1e-4


def test_an_eager_call_works_under_a_mesh_at_any_size():
    model, x = small_unet(widths=(4, 4)), picture((1, 14, 11, 3))
    expected = Predictor(model, jax.devices()[:1]).logits(x)
    with jax.set_mesh(jaxseg.make_mesh(height=4)):
        assert error(model(x), expected) <= 1e-5


def test_its_graph_has_norms_and_activations_folded_into_the_convs():
    graph, _ = emit(small_unet(), jax.ShapeDtypeStruct((1, 32, 32, 3), "float32"))
    ops = [value.op for value in graph.values]
    assert ops.count(conv) == 13 and affine not in ops and activate not in ops


def test_a_model_of_public_layers_is_sharded():
    class Mine(nnx.Module):
        def __init__(self, rngs):
            self.down = layers.Conv(3, 4, 3, stride=2, padding=1, padding_mode="reflect", rngs=rngs)
            self.norm, self.drop = layers.BatchNorm(4), nnx.Dropout(0.5, rngs=rngs)
            self.up = layers.ConvTranspose(4, 2, 2, stride=2, rngs=rngs)

        def __call__(self, x):
            return self.up(self.drop(jax.nn.relu(self.norm(self.down(x)))))

    model, x = Mine(nnx.Rngs(0)), picture((1, 67, 75, 3))
    sharded = Predictor(model, jax.devices()[:4])
    assert error(sharded.logits(x), Predictor(model, jax.devices()[:1]).logits(x)) <= 1e-5
    assert {found.kind for found in collectives(sharded.lower(x.shape).compile())} == {
        "collective-permute"
    }
    assert not model.norm.use_running_average


@pytest.mark.parametrize(
    ("precision", "limit"), [("tf32", 1e-2), ("bfloat16", 1e-1), ("float16", 1e-2)]
)
def test_lower_precision_is_opt_in(precision, limit):
    model, x, one = (
        small_unet(widths=(4, 4), norm="instance"),
        picture((20, 24, 3)),
        jax.devices()[:1],
    )
    exact, quick = Predictor(model, one), Predictor(model, one, precision=precision)
    assert quick.logits(x).dtype == np.float32
    assert error(quick.logits(x), exact.logits(x)) <= limit
    assert "HIGHEST" in exact.lower(x.shape).as_text()
    assert exact.lower(x.shape).as_text() != quick.lower(x.shape).as_text()


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({}, np.zeros((1, 3, 16, 16), "f"), "Move the channels to the last axis"),
        ({}, np.zeros((1, 16, 16, 3), "B"), "takes floats"),
        ({}, np.zeros((1, 3, 16, 3), "f"), "at least 4"),
        ({"padding": "valid"}, np.zeros((1, 40, 40, 3), "f"), "at least 44"),
    ],
)
def test_a_wrong_input_names_its_fix(options, x, message):
    with pytest.raises(JaxsegError, match=message):
        small_unet(**options)(x)


def test_a_wrong_option_lists_the_choices():
    with pytest.raises(JaxsegError, match="'pool', 'conv'"):
        small_unet(down="stride")
