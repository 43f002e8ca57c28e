"""Inputs of many sizes share a few programs, and each gets the answer of its own size."""

from functools import partial

import jax
import numpy as np
import pytest
from PIL import Image

import jaxseg
from jaxseg import Predictor
from jaxseg.engine import sharing
from jaxseg.engine.cache import GRAPH, TABLES, Cache
from jaxseg.engine.executable import Executable
from jaxseg.graph.fingerprint import fingerprint
from tests.helpers import error, gathered, picture, run_cli, small_unet


@pytest.fixture
def compiled(monkeypatch):
    """The programs that are compiled."""
    found, compile = [], Executable._compile

    def counting(self, autotune):
        found.append(self)
        return compile(self, autotune)

    monkeypatch.setattr(Executable, "_compile", counting)
    return found


def sizes_near(size, count, seed=0):
    spread = np.random.default_rng(seed).uniform(0.85, 1.15, (count, len(size)))
    return [tuple(row) for row in (spread * size).round().astype(int).tolist()]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=[pytest.mark.slow, pytest.mark.tiny]) for n in range(1, 6))]
)
def test_random_unets_give_each_size_what_its_own_program_does(seed, compiled):
    rng, dims = np.random.default_rng(seed), 3 if seed % 5 == 4 else 2
    model = small_unet(
        2,
        3,
        dims,
        seed=seed,
        widths=(4, 8),
        norm=["instance", "batch", "group", None][seed % 4],
        down=["pool", "conv"][seed // 2 % 2],
        up=["linear", "transposed"][seed % 2],
        padding="valid" if seed % 3 == 2 else "same",
    )
    mesh = jaxseg.make_mesh(**[{"height": 2}, {"height": 2, "width": 2}, {"width": 3}][seed % 3])
    predictor = Predictor(model, mesh, halos=["xla", "manual"][seed // 3 % 2])
    sizes = sizes_near((110, 90) if dims == 2 else (20, 34, 30), 10, seed)
    inputs = [picture((1, *size, 2), rng.integers(99)) + 3 for size in sizes]
    found = [predictor.logits(x) for x in inputs]
    # A resize fetches a few more rows than it needs at any one size.
    assert len(compiled) <= 2 + dims and not gathered(compiled[-1].compiled, halo_rows=12)
    for x, y in list(zip(inputs, found, strict=True))[-2:]:
        assert error(y, Predictor(model, jax.devices()[:1], halos="xla").logits(x)) <= 1e-5


def imported_cases(torch):
    """For each, what follows a conv, and whether its sizes can share a program."""
    F = torch.nn.functional

    def skip(y):
        up = F.interpolate(F.max_pool2d(y, 2), scale_factor=2, mode="bilinear", align_corners=True)
        tall, wide = y.shape[2] - up.shape[2], y.shape[3] - up.shape[3]
        return y + F.pad(up, [wide // 2, wide - wide // 2, tall // 2, tall - tall // 2])

    def pyramid(y):
        pooled = F.interpolate(F.adaptive_avg_pool2d(y, 3), y.shape[2:], mode="bilinear")
        coarse = F.interpolate(F.avg_pool2d(y, 3, 2, 1, True, False), y.shape[2:])
        return F.group_norm(pooled + coarse, 2) * y.amax((2, 3), True) + y.flip(3)

    return {
        "a skip": (skip, True),
        "a pyramid": (pyramid, True),
        "a number from the size": (lambda y: y / y.shape[2], False),
        "a constant from the size": (lambda y: y + torch.arange(y.shape[2]).float().mean(), False),
        "coordinates": (lambda y: y + torch.linspace(0, 1, y.shape[3]), False),
        "a gather": (lambda y: y.cumsum(2), False),
    }


@pytest.mark.parametrize(
    "name",
    [
        "a skip",
        "a number from the size",
        *(
            pytest.param(name, marks=[pytest.mark.slow, pytest.mark.tiny])
            for name in ("a pyramid", "a constant from the size", "coordinates", "a gather")
        ),
    ],
)
def test_an_imported_model_gives_pytorchs_answer_at_each_size(name, compiled):
    torch = pytest.importorskip("torch")
    from tests.torch_helpers import run

    after, shares = imported_cases(torch)[name]

    class Network(torch.nn.Conv2d):
        def forward(self, x):
            return after(super().forward(x))

    module = Network(3, 4, 3, padding=1).eval()
    predictor = Predictor(jaxseg.from_torch(module, (3, 41, 47)), jax.devices()[:1])
    compiled.clear()
    for size in [(45, 52), (42, 49), (43, 48), (40, 50), (47, 53)]:
        x = picture((1, *size, 3))
        assert error(predictor.logits(x), run(module, x)) <= 1e-5
    assert len(compiled) == (2 if shares else 5)


def test_a_size_that_keeps_coming_gets_its_own_program(compiled, monkeypatch):
    monkeypatch.setattr(sharing, "_COMPILING_ON_CPU", 2e6)
    predictor = Predictor(small_unet(widths=(4,)), jax.devices()[:1])
    for size in [(40, 40), (41, 43), (41, 43)]:
        predictor.logits(picture((1, *size, 3)))
    assert len(compiled) == 2
    for _ in range(20):
        predictor.logits(picture((1, 41, 43, 3)))
    assert len(compiled) == 3


def test_sizes_do_not_share_where_padding_costs_more_than_compiling(compiled, monkeypatch):
    monkeypatch.setattr(sharing, "_COMPILING_ON_CPU", 1e3)
    predictor = Predictor(small_unet(widths=(4,)), jax.devices()[:1])
    for size in [(40, 40), (41, 43), (42, 41)]:
        predictor.logits(picture((1, *size, 3)))
    assert len(compiled) == 3


def test_a_padded_program_that_is_over_the_budget_is_not_run():
    model, devices = small_unet(widths=(4,)), jax.devices()[:1]
    memory = Predictor(model, devices).plan((64, 64, 3)).bytes_per_device
    predictor = Predictor(model, devices, memory=memory)
    for size in [(64, 64), (63, 62)]:
        assert predictor.logits(picture((1, *size, 3))).shape == (1, *size, 2)
        plan = predictor.plan((*size, 3))
        assert plan.bytes_per_device <= memory and "share" not in plan.reason


@pytest.mark.parametrize("sizes", [sizes_near((40, 50), 10), [(40, 50)] * 4], ids=["many", "one"])
def test_a_folder_of_small_images_compiles_once_and_each_takes_a_device(sizes, compiled, tmp_path):
    model, rng = small_unet(widths=(4, 4), norm="instance"), np.random.default_rng(0)
    jaxseg.save(model, tmp_path / "model.jaxseg")
    (tmp_path / "in").mkdir()
    images = [rng.integers(0, 256, (*size, 3), np.uint8) for size in [*sizes, (1, 1)]]
    for i, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / "in" / f"{-i % len(images):02}.png")
    words = ("predict", tmp_path / "model.jaxseg", tmp_path / "in", "-o", tmp_path / "out")
    result = run_cli(*words, "--devices", 3)
    assert result.code == 1 and "too small" in result.err
    assert result.out.count("Wrote") == len(sizes)
    assert [program.mesh.shape["batch"] for program in compiled] == [3]
    alone = Predictor(model, jax.devices()[:1])
    for i, image in enumerate(images[:4]):
        mask = Image.open(tmp_path / "out" / f"{-i % len(images):02}.png")
        np.testing.assert_array_equal(mask, alone.segment(image))


def test_functions_are_told_apart_by_what_they_close_over():
    def scaling(factor):
        return lambda x: x * factor

    assert fingerprint(scaling(2)) == fingerprint(scaling(2))
    assert fingerprint(partial(max, [1.5])) == fingerprint(partial(max, [1.5]))
    factors = [0, 0.0, -0.0, False, np.zeros(1), np.zeros(1, int), np.zeros((1, 1)), [0], {0}, {0}]
    assert len({fingerprint(scaling(factor)) for factor in factors}) == len(factors)
    assert fingerprint(scaling(2)) != fingerprint(lambda x: x + 2)


def test_the_cache_forgets_what_was_used_longest_ago():
    cache, made = Cache(), []
    for key in [key for other in range(1, 500) for key in (0, other)]:
        cache.get(key, partial(made.append, key))
    assert made == list(range(500)) and 32 < len(list(cache.of_type(object))) < 128


def test_the_graphs_and_tables_of_many_sizes_push_out_no_program():
    cache = Cache()
    program = cache.get("step", object)
    for size in range(10_000):
        cache.get(size, object, GRAPH)
        cache.get(size, object, TABLES)
    assert cache.peek("step") is program
    assert cache.peek(0, GRAPH) is None and cache.peek(0, TABLES) is None
