"""Who exchanges the halos: XLA's partitioner wherever it is right, and otherwise jaxseg."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxseg
from jaxseg.models.base import weight_name
from jaxseg.models.layers import UNDRAWN
from jaxseg.ops import cpu
from jaxseg.ops.conv import conv as convolve
from jaxseg.ops.halo.route import Layer, Route, choose_route
from jaxseg.ops.halo.target import Target
from jaxseg.ops.stencil import Stencil
from jaxseg.sharding import transfer
from jaxseg.sharding.hlo import collectives
from tests.helpers import error, gathered, picture, small_unet
from tests.training.helpers import worst

GPU, CPU = Target.of("gpu", "auto"), Target.of("cpu", "auto")
MANUAL = Target.of("gpu", "manual")
LARGE, SMALL = (1, 2160, 3840, 64), (1, 64, 96, 64)
COLLECTIVE = r"collective_|all_gather|all_reduce|all_to_all|reduce_scatter|manual_computation"


def conv(shape, size=3, stride=1, dilation=1, groups=1, outputs=64):
    stencil = Stencil.of(2, size, stride, dilation * (size // 2), dilation)
    return Layer("conv", shape, stencil, groups=groups, outputs=outputs)


@pytest.mark.parametrize(
    ("layer", "target", "route"),
    [
        (conv(LARGE), GPU, Route.ANNOTATED),
        (conv(LARGE), Target.of("cpu", "xla"), Route.ANNOTATED),
        (conv(LARGE, 1, stride=2), GPU, Route.ANNOTATED),
        (conv(LARGE, dilation=4), GPU, Route.ANNOTATED),
        (conv(LARGE, groups=64), GPU, Route.ANNOTATED),
        (Layer("pool", LARGE, Stencil.of(2, 3, 2, 1), -np.inf), GPU, Route.ANNOTATED),
        (conv(LARGE, 1), MANUAL, Route.ANNOTATED),
        (conv(LARGE), MANUAL, Route.EDGES_REDONE),
        (conv(LARGE), CPU, Route.EDGES_REDONE),
        (conv(SMALL), MANUAL, Route.JOINED),
        (conv(SMALL, groups=2), GPU, Route.JOINED),
        (conv(SMALL, groups=64, outputs=128), GPU, Route.JOINED),
        (conv((1, 2, 96, 64)), GPU, Route.JOINED),
        (conv(SMALL, dilation=12), GPU, Route.SHIFTED),
    ],
)
def test_the_route_follows_from_shape_window_mesh_and_target(layer, target, route):
    assert choose_route(layer, {"height": 2, "width": 2}, target) is route


def step_of(model, shape):
    """A user's own step: the output, and the gradients of the parameters."""
    structure, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, x):
        y = nnx.merge(structure, params, rest, copy=True)(transfer.trim(x, shape))
        return jnp.sin(y).mean(), transfer.pad(y)

    return jax.jit(jax.grad(loss, has_aux=True)), params


@pytest.mark.parametrize("size", [(2048, 4096), (192, 288, 288)], ids=["2-D", "3-D"])
def test_a_unet_is_lowered_with_annotations_alone(size):
    model, mesh = small_unet(1, 2, len(size), widths=(2, 2, 2)), jaxseg.make_mesh(height=2, width=2)
    shape = (1, *size, 1)
    step, params = step_of(model, shape)
    with jax.set_mesh(mesh), jaxseg.halos("xla"):
        text = step.lower(params, transfer.padded_spec(shape, np.float32, mesh)).as_text()
    assert "sharding_constraint" in text and not re.search(COLLECTIVE, text)


@pytest.mark.parametrize(
    "size", [(64, 96), pytest.param((16, 32, 32), marks=[pytest.mark.slow, pytest.mark.tiny])]
)
def test_xla_inserts_the_permutes_and_the_gradients_are_pytorchs(size):
    torch = pytest.importorskip("torch")
    from benchmarks.references import Reference, copy_weights
    from tests.torch_helpers import calibrate, from_torch, to_torch

    dims, shape = len(size), (1, *size, 1)
    module = calibrate(Reference(dims, 1, (4, 8)), (1, *size)).double()
    model = small_unet(1, 2, dims, widths=(4, 8), norm="batch" if dims == 2 else "instance")
    x, mesh = picture(shape).astype(np.float64), jaxseg.make_mesh(height=2, width=2)
    expected = module(to_torch(x))
    torch.sin(expected).mean().backward()
    with jax.enable_x64():
        copy_weights(module, model)
        step, params = step_of(model, shape)
        with jax.set_mesh(mesh), jaxseg.halos("xla"):
            arguments = transfer.replicated(params, mesh), transfer.place(x, mesh)
            lowered = step.lower(*arguments)
        compiled = lowered.compile()
        gradients, y = compiled(*arguments)
    assert not re.search(COLLECTIVE, lowered.as_text()) and not gathered(compiled)
    assert "collective-permute" in {found.kind for found in collectives(compiled)}
    assert error(y, from_torch(expected)) < 1e-9
    slopes = {name: parameter.grad.numpy() for name, parameter in module.named_parameters()}
    ours = {weight_name(p): np.asarray(v.get_value()) for p, v in nnx.to_flat_state(gradients)}
    assert ours.keys() == slopes.keys() and worst(ours, slopes) < 1e-9


@pytest.mark.parametrize("halos", ["auto", "manual"])
@pytest.mark.parametrize("devices", [1, 2])
def test_an_export_for_cuda_from_a_cpu_has_convolutions_and_not_the_cpus_kernels(halos, devices):
    layer = jaxseg.layers.Conv(4, 4, 3, padding=1, rngs=UNDRAWN)
    x, function = jax.ShapeDtypeStruct((1, 16, 16, 4), np.float32), jax.jit(lambda x: layer(x))
    mesh = jaxseg.make_mesh(height=devices)
    with jax.set_mesh(mesh), jaxseg.halos(halos), cpu.at_any_size(True):
        cuda, own = (
            jax.export.export(function, platforms=[p])(x).mlir_module() for p in ("cuda", "cpu")
        )
    assert "stablehlo.convolution" in cuda and "stablehlo.while" not in cuda
    assert ("collective_permute" in cuda) == (devices > 1 and halos == "manual")
    assert "stablehlo.convolution" not in own and "stablehlo.while" in own


def test_the_gradient_of_manual_halos_sums_no_activation_and_gathers_none():
    """The mesh has two axes of size 1, and a user's own jit traces for any platform."""
    model, shape = small_unet(1, widths=(4, 4)), (1, 95, 129, 1)
    step, params = step_of(model, shape)
    with jax.set_mesh(mesh := jaxseg.make_mesh(height=2, width=2)):
        arguments = transfer.replicated(params, mesh), transfer.padded_spec(shape, np.float32, mesh)
        assert not gathered(step.lower(*arguments).compile())


def test_a_sum_of_an_activation_is_seen():
    mesh, rows = jaxseg.make_mesh(height=2), jax.P(None, "height")
    with jax.set_mesh(mesh):
        summed = jax.shard_map(
            lambda x: jax.lax.psum(x, "height"), in_specs=rows, out_specs=jax.P()
        )
        assert gathered(
            jax.jit(summed).lower(transfer.padded_spec((1, 64, 64, 2), "float32", mesh)).compile()
        )


def test_a_predictor_takes_its_halos_from_the_block_around_it_unless_it_is_told():
    model, devices = small_unet(widths=(4,)), jax.devices()[:2]
    with jaxseg.halos("xla"):
        around, told = (jaxseg.Predictor(model, devices, halos=who) for who in ("auto", "manual"))
    assert around.plan((32, 32, 3)).halos == {"xla": 2, "manual": 0}
    assert told.plan((32, 32, 3)).halos == {"xla": 0, "manual": 2}


def test_many_parts_convolved_in_turn_are_their_concatenation():
    parts = jnp.split(picture((1, 13, 18, 8)), 4, axis=-1)
    weight = np.random.default_rng(0).standard_normal((3, 8, 3, 3), np.float32)

    def ours(parts):
        return convolve(parts, weight, None, stencil=Stencil.of(2, 3, 1, 1, 1))

    def plain(parts):
        joined, layout = jnp.concatenate(parts, axis=-1), ("NHWC", "OIHW", "NHWC")
        return jax.lax.conv_general_dilated(joined, weight, (1, 1), "SAME", None, None, layout)

    def with_gradient(function):
        y, backward = jax.vjp(function, parts)
        return y, *backward(jnp.sin(y))[0]

    with jax.set_mesh(jaxseg.make_mesh(height=2, width=2)), jaxseg.halos("xla"):
        found = jax.jit(lambda: with_gradient(ours))()
    for mine, theirs in zip(found, with_gradient(plain), strict=True):
        assert error(mine, theirs) < 1e-5
