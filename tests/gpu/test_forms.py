"""The forms that ops take for a GPU have plain JAX's values and derivatives, and move few bytes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseg
from benchmarks import traffic
from jaxseg.ops.conv import conv, conv_transpose
from jaxseg.ops.pointwise import activate
from jaxseg.ops.pool import max_pool
from jaxseg.ops.stencil import Stencil
from tests.helpers import error, gathered, on_route, picture
from tests.marks import needs_gpu_compiler

SLOW = [pytest.mark.slow, pytest.mark.tiny]
EXHAUSTIVE = [*SLOW, pytest.mark.exhaustive]
LAYOUT = "NHWC", "OIHW", "NHWC"


def our_conv(size):
    stencil = Stencil.of(2, size, 1, size // 2)
    return lambda weight, *parts: conv(parts, weight, None, stencil=stencil)


def plain_conv(weight, *parts):
    x = jnp.concatenate(parts, axis=-1)
    return jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=LAYOUT)


def plain_upsampling(weight, x):
    y = jnp.einsum("nhwi,ioab->nhawbo", x, weight)
    return y.reshape(len(x), 2 * x.shape[1], 2 * x.shape[2], -1)


def plain_pool(x, size=(2, 2)):
    """`argmax` gives the first of equals, as PyTorch does."""
    rows, columns = x.shape[1] // size[0], x.shape[2] // size[1]
    cells = x[:, : rows * size[0], : columns * size[1]]
    cells = cells.reshape(len(x), rows, size[0], columns, size[1], -1).swapaxes(2, 3)
    cells = cells.reshape(len(x), rows, columns, -1, x.shape[-1])
    return jnp.take_along_axis(cells, cells.argmax(3, keepdims=True), 3)[:, :, :, 0]


# Each has our function, plain JAX's, the weight's shape if there is one, and each map's channels.
FORMS = {
    "evened": (our_conv(3), plain_conv, (5, 4, 3, 3), [4]),
    "joined": (our_conv(3), plain_conv, (5, 7, 3, 3), [4, 3]),
    "three parts": (our_conv(3), plain_conv, (5, 9, 3, 3), [4, 3, 2]),
    "narrow": (our_conv(1), plain_conv, (3, 8, 1, 1), [8]),
    "overlaid": (
        lambda weight, x: conv_transpose(x, weight, None, Stencil.of(2, 2, 2)),
        plain_upsampling,
        (4, 3, 2, 2),
        [4],
    ),
    "pool": (lambda x: max_pool(x, 2), plain_pool, None, [3]),
    "oblong pool": (lambda x: max_pool(x, (1, 3)), lambda x: plain_pool(x, (1, 3)), None, [3]),
    "rectifier": (lambda x: activate(x, fn=jax.nn.relu), jax.nn.relu, None, [3]),
}
# Each has a mesh, and the batch and size of the maps.
MESHES = {
    "uneven": ({"height": 4}, (1, 27, 10)),
    "even": ({"height": 2}, (2, 16, 10)),
    "uneven batch": ({"batch": 2, "height": 2, "width": 2}, (3, 15, 13)),
    "lone example": ({"batch": 2, "height": 2}, (1, 15, 13)),
    "one device": ({"height": 1}, (2, 15, 13)),
}


def arguments(form, shape, dtype=np.float32):
    *_, weight_shape, channels = FORMS[form]
    arrays = [picture((*shape, count), seed) for seed, count in enumerate(channels)]
    if weight_shape:
        arrays.insert(0, np.random.default_rng(0).standard_normal(weight_shape) / 8)
    return [array.astype(dtype) for array in arrays]


def gradients(function, numbers=None):
    def loss(*arrays):
        y = function(*arrays)
        return jnp.sin(y.astype(np.float32)).sum(), y

    return lambda *arrays: jax.grad(loss, numbers or range(len(arrays)), has_aux=True)(*arrays)


def forward_mode(function):
    return lambda *arrays: jax.jvp(function, arrays, tuple(map(jnp.cos, arrays)))


def second_derivatives(function):
    def penalty(*arrays):
        return sum(jnp.square(each).sum() for each in gradients(function)(*arrays)[0])

    return lambda *arrays: jax.grad(penalty, range(len(arrays)))(*arrays)


def mapped(function):
    return lambda *arrays: jax.vmap(gradients(function))(*(jnp.stack([a, -a]) for a in arrays))


def recomputed(function):
    return gradients(jax.checkpoint(function))


def largest_error(form, mesh, transform=gradients, halos="xla", dtype=np.float32):
    ours, plain, *_ = FORMS[form]
    sizes, shape = MESHES[mesh]
    given = arguments(form, shape, dtype)
    with jax.set_mesh(jaxseg.make_mesh(**sizes)), on_route(halos):
        actual = jax.jit(transform(ours))(*given)
    assert {array.dtype for array in jax.tree.leaves(actual)} == {np.dtype(dtype)}
    expected = jax.jit(transform(plain))(*(array.astype(np.float32) for array in given))
    return max(jax.tree.leaves(jax.tree.map(error, actual, expected)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "mesh", [pytest.param(name, marks=() if name == "uneven" else EXHAUSTIVE) for name in MESHES]
)
def test_values_and_gradients(form, mesh):
    assert largest_error(form, mesh) < 1e-5


@pytest.mark.parametrize("form", [pytest.param(name, marks=EXHAUSTIVE) for name in FORMS])
def test_with_manual_halos(form):
    assert largest_error(form, "uneven batch", halos="manual") < 1e-5


@pytest.mark.parametrize(
    "form", [pytest.param(name, marks=() if name == "pool" else EXHAUSTIVE) for name in FORMS]
)
def test_in_bfloat16(form):
    """The limit is a few roundings to 8 bits."""
    assert largest_error(form, "uneven", dtype=jnp.bfloat16) < 2**-5


@pytest.mark.parametrize("form", [pytest.param(name, marks=EXHAUSTIVE) for name in FORMS])
@pytest.mark.parametrize("transform", [forward_mode, second_derivatives, mapped, recomputed])
def test_other_transformations(form, transform):
    assert largest_error(form, "uneven", transform) < 1e-5


@pytest.mark.parametrize(
    "numbers", [(0, 2), pytest.param((0,), marks=SLOW), pytest.param((1, 2), marks=SLOW)]
)
def test_a_joined_layer_of_which_only_some_arguments_vary(numbers):
    assert largest_error("joined", "uneven", lambda function: gradients(function, numbers)) < 1e-5


@pytest.mark.parametrize(
    ("dims", "dtype"),
    [
        (3, "float32"),
        pytest.param(2, "float16", marks=SLOW),
        pytest.param(2, "float64", marks=SLOW),
    ],
)
def test_the_pool_breaks_ties_and_spreads_nan_as_pytorch_does(dims, dtype):
    torch = pytest.importorskip("torch")
    values = [-np.inf, 0, 1, np.inf, np.nan]
    shape = (2, *(9, 14, 6)[-dims:], 3)
    x = np.random.default_rng(0).choice(values, shape, p=[0.5, 0.2, 0.15, 0.05, 0.1]).astype(dtype)
    tensor = torch.from_numpy(x).double().movedim(-1, 1).contiguous().requires_grad_()
    expected = getattr(torch, f"max_pool{dims}d")(tensor, 2)
    expected.sum().backward()

    def pooled(x):
        y, backward = jax.vjp(lambda x: max_pool(x, 2), x)
        return y, *backward(jnp.ones_like(y))

    mesh = jaxseg.make_mesh(height=2)
    with jax.enable_x64(dtype == "float64"), jax.set_mesh(mesh), on_route("xla"):
        y, gradient = jax.jit(pooled)(x)
    np.testing.assert_array_equal(y, expected.detach().movedim(1, -1))
    np.testing.assert_array_equal(gradient, tensor.grad.movedim(1, -1))


SLICE_OF_A_JOIN = """\
%body (a: s16[8,4], b: s16[24,4]) -> s16[8,4] {
  %a = s16[8,4]{1,0} parameter(0)
  %b = s16[24,4]{1,0} parameter(1)
  %joined = s16[32,4]{1,0} concatenate(%a, %b), dimensions={0}
  ROOT %cut = s16[8,4]{1,0} slice(%joined), slice={[0:8], [0:4]}
}
ENTRY %main (x: s16[8,4], y: s16[24,4]) -> s16[8,4] {
  %x = s16[8,4]{1,0} parameter(0)
  %y = s16[24,4]{1,0} parameter(1)
  ROOT %result = s16[8,4]{1,0} fusion(%x, %y), kind=kLoop, calls=%body
}
"""


def test_a_slice_of_a_join_counts_as_read_from_either_part():
    """It writes 64 bytes. They may all come from the first part, or all from the second."""
    assert traffic.traffic(SLICE_OF_A_JOIN) == {"others": 3 * 64}


@needs_gpu_compiler
@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_3d_step_moves_what_the_docs_say_with_xlas_halos():
    step = traffic.compiled_step("xla")
    totals = traffic.traffic(step.compiled.as_text())
    moved = sum(totals[kind] for kind in traffic.KINDS) / 2**30
    assert 31 < moved <= (32 if jax.__version_info__ >= (0, 12) else 32.2)
    assert step.halos == {"xla": 14, "manual": 0}
    assert not gathered(step.compiled)
