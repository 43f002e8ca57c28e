"""Meshes, moving arrays, and the exchange of rows."""

import jax
import numpy as np
import pytest

import jaxseg
from jaxseg import JaxsegError
from jaxseg.sharding import transfer
from jaxseg.sharding.annotate import constrain, eager_safe, replicate
from jaxseg.sharding.gpus import described_gpus
from jaxseg.sharding.halo import on_shards, split_by_device, take_rows
from jaxseg.sharding.hlo import collectives
from jaxseg.sharding.mesh import format_mesh, mesh_for
from tests.helpers import gathered, picture
from tests.marks import needs_gpu_compiler


@pytest.mark.parametrize(
    ("count", "shape", "expected"),
    [
        (2, (1, 2160, 3840, 3), "width=2"),
        (4, (1, 512, 512, 3), "height=2,width=2"),
        (6, (4, 900, 100, 3), "batch=2,height=3"),
        (4, (8, 64, 64, 3), "batch=4"),
        (4, (1, 200, 300, 300, 1), "height=2,width=2"),
    ],
)
def test_the_default_mesh_splits_the_batch_and_then_has_the_least_halo(count, shape, expected):
    assert format_mesh(mesh_for(jax.devices()[:count], shape).shape) == expected


@needs_gpu_compiler
@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 2160, 3840, 3), "width=4"),
        ((1, 200, 300, 300, 1), "height=4"),
        ((2, 512, 512, 3), "batch=2,height=2"),
        ((1, 32, 32, 32, 1), "depth=2,height=2"),
    ],
)
def test_gpus_split_one_axis_unless_the_blocks_would_be_thin(shape, expected):
    assert format_mesh(mesh_for(described_gpus("a100", 4), shape).shape) == expected


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"height": 9}, r"use_cpu_devices\(9\)"),
        ({"rows": 2}, "no axis 'rows'"),
        ({"width": 0}, "1 or more"),
    ],
)
def test_an_impossible_mesh_names_its_fix(sizes, message):
    with pytest.raises(JaxsegError, match=message):
        jaxseg.make_mesh(**sizes)


def test_explicit_axes_are_refused():
    with (
        jax.set_mesh(jax.make_mesh((2,), ("height",))),
        pytest.raises(JaxsegError, match="make_mesh"),
    ):
        constrain(picture((1, 4, 4, 1)))


def test_cpu_devices_cannot_be_changed_late():
    jax.devices()
    with pytest.raises(JaxsegError, match="before any other use"):
        jaxseg.use_cpu_devices(3)


def test_each_device_is_given_only_its_shard():
    x = picture((1, 9, 7, 2))
    placed = transfer.place(x, jaxseg.make_mesh(height=4, width=2))
    assert {shard.data.shape for shard in placed.addressable_shards} == {(1, 3, 4, 2)}
    np.testing.assert_array_equal(transfer.fetch(placed, x.shape), x)


def test_a_gather_is_seen():
    mesh = jaxseg.make_mesh(height=4)
    with jax.set_mesh(mesh):
        compiled = (
            jax.jit(replicate).lower(transfer.padded_spec((1, 8, 6, 2), "float32", mesh)).compile()
        )
    assert [(c.kind, c.nbytes) for c in collectives(compiled)] == [("all-gather", 8 * 6 * 2 * 4)]


@pytest.mark.parametrize("seed", range(8))
def test_any_rows_can_be_taken(seed):
    rng = np.random.default_rng(seed)
    count, extent, length = (int(n) for n in rng.integers([2, 1, 1], [9, 30, 30]))
    rows = np.arange(length) + rng.integers(-9, 9) if seed % 2 else rng.integers(-1, extent, length)
    rows = np.where((rows < 0) | (rows >= extent), -1, rows)
    x = picture((1, extent, 2, 1))

    def taken(x):
        return on_shards(
            lambda b: take_rows(b[0], 1, split_by_device(rows, count), 7), (length, 2), [x]
        )

    with jax.set_mesh(jaxseg.make_mesh(height=count)):
        actual = eager_safe(taken)(x)
    np.testing.assert_array_equal(actual, np.where(rows[:, None, None] < 0, 7, x[:, rows]))


@pytest.mark.parametrize(("rows", "is_a_halo"), [(2, True), (32, False)])
def test_sending_a_whole_shard_is_no_halo(rows, is_a_halo):
    def to_neighbour(shard):
        sent = jax.lax.ppermute(shard[:, -rows:], "height", [(0, 1)])
        return shard.at[:, :rows].add(sent)

    mesh, spec = jaxseg.make_mesh(height=2), jax.P(None, "height")
    function = jax.jit(jax.shard_map(to_neighbour, mesh=mesh, in_specs=spec, out_specs=spec))
    compiled = function.lower(transfer.padded_spec((1, 64, 200, 8), "float32", mesh)).compile()
    assert (not gathered(compiled)) == is_a_halo
