"""Each op, forward and gradient, at sizes that do not divide the mesh."""

from unittest.mock import Mock

import jax
import numpy as np
import pytest

from jaxseg import JaxsegError, layers
from jaxseg.ops import attention, norm
from jaxseg.ops.conv import conv, conv_transpose
from jaxseg.ops.halo import exchange
from jaxseg.ops.stencil import Stencil
from tests.helpers import picture
from tests.ops.compare import check, torch

F = torch and torch.nn.functional
GRID, ROWS = {"height": 2, "width": 2}, {"height": 3}
IMAGE, VOLUME = (1, 37, 51, 4), (1, 13, 11, 15, 4)
CUBE = {"depth": 2, "height": 2, "width": 2}


def check_conv(
    shape, mesh, kernel, stride=1, padding=0, dilation=1, groups=1, mode=None, **options
):
    dims = len(shape) - 2
    stencil = Stencil.of(dims, kernel, stride, padding, dilation)

    def ours(x, weight, bias):
        if mode is None:
            return conv([x], weight, bias, stencil=stencil, groups=groups)
        x = layers.pad(x, stencil.padding, mode)
        return conv([x], weight, bias, stencil=stencil.unpadded(), groups=groups)

    def theirs(x, weight, bias):
        x = F.pad(x, [n for pair in stencil.padding[::-1] for n in pair], mode or "constant")
        return getattr(F, f"conv{dims}d")(x, weight, bias, stride, 0, dilation, groups)

    outputs = options.pop("outputs", 8)
    weights = [(outputs, shape[-1] // groups, *stencil.size), (outputs,)]
    halo_rows = max(4, max(stencil.reach) - 1)
    check(ours, theirs, shape, mesh, weights, halo_rows=halo_rows, **options)


def check_transposed(
    shape, mesh, kernel, stride, padding=0, extra=0, groups=1, dilation=1, **options
):
    dims = len(shape) - 2
    stencil = Stencil.of(dims, kernel, stride, padding, dilation)

    def theirs(x, weight, bias):
        function = getattr(F, f"conv_transpose{dims}d")
        return function(x, weight, bias, stride, padding, extra, groups, dilation)

    weights = [(shape[-1], 6 // groups, *stencil.size), (6,)]
    check(
        lambda *a: conv_transpose(*a, stencil, extra, groups),
        theirs,
        shape,
        mesh,
        weights,
        room=np.prod(np.add(stencil.reach, stencil.stride) - 1) / np.prod(stencil.size),
        **options,
    )


# Devices that hold the same block sum their gradients of it.
ALIKE = {"room": np.inf}
CONVS = {
    "dense": (IMAGE, GRID, {"kernel": 3, "padding": 1}),
    "strided": (IMAGE, {"height": 6}, {"kernel": 7, "stride": 2, "padding": 3}),
    "even": (IMAGE, ROWS, {"kernel": (4, 2), "padding": "same"}),
    "pointwise": ((3, 37, 51, 4), {"batch": 2, "width": 3}, {"kernel": 1}),
    "strided pointwise": (IMAGE, GRID, {"kernel": 1, "stride": 2}),
    "dilated": (IMAGE, GRID, {"kernel": 3, "padding": 12, "dilation": 12}),
    "dilated past the shard": (IMAGE, {"height": 8}, {"kernel": 3, "padding": 6, "dilation": 6}),
    "grouped": (IMAGE, GRID, {"kernel": 3, "padding": 1, "groups": 2}),
    "depthwise": (IMAGE, GRID, {"kernel": 3, "stride": 2, "padding": 1, "groups": 4, "outputs": 4}),
    "slightly dilated": (IMAGE, GRID, {"kernel": 3, "padding": 2, "dilation": 2}),
    "depthwise times two": (IMAGE, ROWS, {"kernel": 5, "stride": 2, "padding": 2, "groups": 4}),
    **{
        m: (IMAGE, GRID, {"kernel": 5, "padding": 2, "mode": m})
        for m in ("reflect", "replicate", "circular")
    },
    "3-D": (VOLUME, CUBE, {"kernel": 3, "padding": 1}),
    "3-D strided": (VOLUME, {"depth": 3}, {"kernel": 3, "stride": (2, 1, 2), "padding": 1}),
    # XLA's own partitioning gives wrong gradients for these on jax 0.10.
    "shorter than the kernel": ((1, 2, 16, 4), GRID, {"kernel": 3, "padding": 1}),
    "shorter than a large kernel": ((1, 6, 16, 4), GRID, {"kernel": 7, "padding": 3}),
    "one example on a mesh that splits the batch": (
        IMAGE,
        {"batch": 2, "height": 2},
        {"kernel": 3, **ALIKE},
    ),
    "a mesh axis that images lack": (
        IMAGE,
        {"depth": 2, "width": 2},
        {"kernel": 3, "padding": 1, **ALIKE},
    ),
    "depthwise, with a mesh axis that images lack": (
        (2, 9, 8, 4),
        {"batch": 2, "depth": 2},
        {"kernel": 3, "groups": 4, "outputs": 4, **ALIKE},
    ),
    "pointwise on one column": ((1, 37, 1, 4), GRID, {"kernel": 1}),
    # And for this it aborts.
    "padded by more than the kernel": (IMAGE, ROWS, {"kernel": 2, "stride": 2, "padding": 3}),
    "fewer rows than devices": (
        (1, 1, 3, 4),
        {"height": 4, "width": 2},
        {"kernel": 3, "padding": 1},
    ),
}


@pytest.mark.parametrize("route", ["xla", "cpu"])
@pytest.mark.parametrize("name", CONVS)
def test_conv(name, route):
    shape, mesh, options = CONVS[name]
    check_conv(shape, mesh, **options, route=route)


@pytest.mark.parametrize(
    ("shape", "mesh", "options"),
    [
        (IMAGE, GRID, (2, 2)),
        (IMAGE, ROWS, (3, 2, 1, 1)),
        (IMAGE, GRID, (4, 3, 2, 0, 2, 2)),
        (IMAGE, ROWS, (3, 1, 1)),
        ((1, 2, 5, 4), GRID, (3, 2, 1, 1)),
        ((1, 2, 5, 4), {"height": 4}, (4, 2, 1)),
        (VOLUME, CUBE, (3, 2, 1, 1)),
    ],
)
def test_transposed_conv(shape, mesh, options):
    check_transposed(shape, mesh, *options, route="xla")


def interpolate(mode, dims, **options):
    named = {("linear", 2): "bilinear", ("linear", 3): "trilinear", ("cubic", 2): "bicubic"}
    scale = options.pop("scale", None)
    # PyTorch's coordinates follow the tensor's type, so the reference is in float32 too.
    return lambda x: F.interpolate(
        x.float(), scale_factor=scale, mode=named.get((mode, dims), mode), **options
    ).double()


@pytest.mark.parametrize(
    ("shape", "mesh", "mode", "options"),
    [
        # On jax 0.10, XLA's gather has a wrong gradient at these sizes.
        ((1, 68, 120, 2), GRID, "nearest", {"size": (135, 241)}),
        (IMAGE, ROWS, "nearest-exact", {"scale": 0.7}),
        (IMAGE, GRID, "linear", {"scale": 2, "align_corners": True}),
        (IMAGE, {"width": 6}, "linear", {"size": (20, 99)}),
        ((1, 1, 2, 3), GRID, "linear", {"size": (37, 51)}),
        (IMAGE, GRID, "cubic", {"scale": 1.3}),
        (VOLUME, CUBE, "linear", {"scale": 2}),
        (VOLUME, {"width": 4}, "nearest", {"scale": 2}),
    ],
)
def test_resize(shape, mesh, mode, options):
    ours = lambda x: layers.resize(x, mode=mode, **options)  # noqa: E731
    check(ours, interpolate(mode, len(shape) - 2, **options), shape, mesh)


def batch_norm(x, weight, bias):
    return norm.normalise(x, norm.batch_moments(x), weight, bias, 1e-5)


OTHERS = {
    "max pool": (lambda x: layers.max_pool(x, 2), lambda x: F.max_pool2d(x, 2), IMAGE, GRID),
    "tiny max pool": (
        lambda x: layers.max_pool(x, 3, 2, 1),
        lambda x: F.max_pool2d(x, 3, 2, 1),
        (1, 3, 5, 2),
        {"height": 4},
    ),
    "3-D max pool": (
        lambda x: layers.max_pool(x, 2, ceil_mode=True),
        lambda x: F.max_pool3d(x, 2, ceil_mode=True),
        VOLUME,
        CUBE,
    ),
    "average pool": (
        lambda x: layers.avg_pool(x, 3, 2, 1, True, False),
        lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
        IMAGE,
        GRID,
    ),
    "wide average pool": (
        lambda x: layers.avg_pool(x, (9, 10), (4, 7), (2, 3), True, False),
        lambda x: F.avg_pool2d(x, (9, 10), (4, 7), (2, 3), True, False),
        IMAGE,
        GRID,
    ),
    "3-D average pool": (
        lambda x: layers.avg_pool(x, 2),
        lambda x: F.avg_pool3d(x, 2),
        VOLUME,
        CUBE,
    ),
    "adaptive pool": (
        lambda x: layers.adaptive_avg_pool(x, 3),
        lambda x: F.adaptive_avg_pool2d(x, 3),
        IMAGE,
        {"height": 2, "width": 3},
    ),
    "pixel shuffle": (
        lambda x: layers.pixel_shuffle(x, 2),
        lambda x: F.pixel_shuffle(x, 2),
        IMAGE,
        {"height": 4, "width": 2},
    ),
    "pixel shuffle that the mesh divides": (
        lambda x: layers.pixel_shuffle(x, 2),
        lambda x: F.pixel_shuffle(x, 2),
        (1, 36, 50, 4),
        GRID,
    ),
    "large crop": (lambda x: layers.centre(x, (5, 40)), lambda x: x[..., 16:21, 5:45], IMAGE, GRID),
    "batch norm": (
        batch_norm,
        lambda x, *p: F.batch_norm(x, None, None, *p, True),
        (3, 37, 51, 4),
        {"batch": 2, "height": 3},
        [(4,), (4,)],
    ),
    "instance norm": (
        lambda x, *p: norm.group_norm(x, 4, *p, 1e-5),
        lambda x, *p: F.instance_norm(x, None, None, *p),
        VOLUME,
        CUBE,
        [(4,), (4,)],
    ),
    "group norm": (
        lambda x, *p: norm.group_norm(x, 2, *p, 1e-5),
        lambda x, *p: F.group_norm(x, 2, *p),
        (2, 37, 51, 4),
        GRID,
        [(4,), (4,)],
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_ops(name):
    check(*OTHERS[name])


@pytest.mark.parametrize("name", ["max pool", "3-D max pool", "average pool"])
def test_pools_with_manual_halos(name):
    check(*OTHERS[name], route="cpu")


@pytest.mark.parametrize(
    ("shape", "mesh", "options"),
    [
        ((2, 37, 51, 4), {"height": 2, "width": 3}, {"kernel": 3, "padding": 1}),
        ((1, 47, 64, 4), GRID, {"kernel": 3, "stride": 2, "padding": 1, "groups": 4}),
        ((1, 48, 64, 4), GRID, {"kernel": (7, 2), "stride": 2, "padding": (3, 0)}),
        (VOLUME, CUBE, {"kernel": 3, "padding": 1}),
    ],
)
def test_large_blocks_are_not_copied_to_join_their_halos(shape, mesh, options, monkeypatch):
    monkeypatch.setattr("jaxseg.ops.halo.route._LARGE", 0)
    monkeypatch.setattr(
        exchange, "_with_edges_redone", spy := Mock(wraps=exchange._with_edges_redone)
    )
    jax.clear_caches()
    check_conv(shape, mesh, **options, route="manual" if len(shape) == 4 else "cpu")
    assert spy.called
    jax.clear_caches()


def test_max_pool_gives_a_tie_to_the_first():
    x = np.round(picture(IMAGE))
    check(
        lambda x: layers.max_pool(x, 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1), IMAGE, GRID, x=x
    )


def test_attention_in_chunks(monkeypatch):
    monkeypatch.setattr(attention, "_CHUNK", 2**17)

    def theirs(x):
        q = x.flatten(2).unflatten(1, (2, 2)).mT
        return F.scaled_dot_product_attention(q, q.cos(), q, scale=0.6).mT.reshape(x.shape)

    ours = lambda x: attention.attention(x, [jax.numpy.cos(x)], [x], heads=2, scale=0.6)  # noqa: E731
    check(ours, theirs, IMAGE, GRID)


def test_variance_holds_at_a_large_mean():
    x = picture((1, 700, 900, 2)) + 1000
    mean, variance = np.split(np.asarray(norm.moments(x)), 2, axis=-1)
    np.testing.assert_allclose(mean.ravel(), x.mean((0, 1, 2), np.float64), rtol=1e-6)
    np.testing.assert_allclose(variance.ravel(), x.var((0, 1, 2), np.float64), rtol=1e-5)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 26))]
)
def test_random_convs(seed):
    rng = np.random.default_rng(seed)
    dims = int(rng.choice([2, 2, 3]))

    def draw(low, high):
        return tuple(rng.integers(low, high + 1, dims).tolist())

    counts = rng.permutation([(2, 2, 2), (3, 2, 1), (5, 1, 1), (4, 2, 1)][seed % 4])
    mesh = dict(zip(("batch", "depth", "height", "width")[-dims:], counts.tolist(), strict=False))
    kernel, stride, dilation = draw(1, 4), draw(1, 3), draw(1, 1 + seed % 3 // 2)
    padding = tuple(int(rng.integers(0, k)) for k in kernel)
    least = [
        max(1, d * (k - 1) + 1 - 2 * p) for k, d, p in zip(kernel, dilation, padding, strict=True)
    ]
    shape = (int(rng.integers(1, 3)), *np.add(least, draw(0, 60 // dims)).tolist(), 4)
    groups, route = int(rng.choice([1, 1, 2])), str(rng.choice(["xla", "cpu"]))
    if seed % 2:
        check_conv(shape, mesh, kernel, stride, padding, dilation, groups, route=route)
    else:
        shape = (shape[0], *(n + 3 for n in shape[1:-1]), 4)
        check_transposed(shape, mesh, kernel, stride, padding, 0, groups, dilation, route=route)


def test_a_map_smaller_than_the_window_is_refused():
    with pytest.raises(JaxsegError, match="too small"):
        layers.max_pool(picture((1, 1, 8, 2)), 2)
