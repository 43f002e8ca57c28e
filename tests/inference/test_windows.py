import numpy as np
import pytest

import jaxseg
from jaxseg.inference import windows
from jaxseg.inference.windows import Tiling, blend
from jaxseg.recipe import Recipe, Window
from tests.helpers import error, picture, small_unet
from tests.inference.stand_in import Ramp

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("mode", ["constant", "gaussian"])
def test_windows_are_monais(mode):
    torch, inferers = pytest.importorskip("torch"), pytest.importorskip("monai.inferers")
    from tests.torch_helpers import from_torch, to_torch

    def network(x):
        return to_torch(Ramp().logits(from_torch(x)))

    for rank in (2, 3) * 8:
        shape, size = RNG.integers(3, 22, (2, rank)).tolist()
        overlap, x = float(RNG.choice([0, 0.25, 0.5, 0.6])), picture((1, *shape, 2))
        with torch.no_grad():
            expected = inferers.sliding_window_inference(
                to_torch(x), size, 4, network, overlap, mode, cval=0.5
            )
        recipe = Recipe(window=Window(size, (overlap,), "stride", mode, value=0.5))
        found = blend(Ramp(devices=3), x[0], Tiling.of(recipe, shape, None))
        assert error(found, from_torch(expected)[0]) < 1e-5


def test_windows_are_nnunets():
    upstream = pytest.importorskip("nnunetv2.inference.sliding_window_prediction")
    for rank in (2, 3) * 10:
        size = tuple(RNG.integers(4, 24, rank).tolist())
        shape = tuple((size + RNG.integers(0, 60, rank)).tolist())
        tiling = Tiling.of(Recipe(window=Window(size, blend="nnunet")), shape, None)
        assert list(map(list, tiling.starts)) == upstream.compute_steps_for_sliding_window(
            shape, size, 0.5
        )
        expected = upstream.compute_gaussian(size, value_scaling_factor=10, device="cpu")
        np.testing.assert_allclose(tiling.weights(), expected.float(), rtol=1e-3)


def test_slices_and_flips():
    x, run = picture((1, 6, 5, 7, 2))[0], Ramp().logits
    slices = np.moveaxis(x, 1, 0)
    flips = [(), (1,), (2,), (1, 2)]
    expected = np.mean([np.flip(run(np.flip(slices, axes)), axes) for axes in flips], 0)
    found = blend(Ramp(), x, Tiling.of(Recipe(flips=(0, 1)), x.shape[:-1], 1))
    assert error(found, np.moveaxis(expected, 0, 1)) < 1e-6


def test_a_box_is_that_part_of_the_whole():
    x = picture((1, 40, 9, 2))[0]
    tiling = Tiling.of(Recipe(window=Window((8, 12), border="reflect"), flips=(0,)), (40, 9), None)
    box = np.s_[13:29, 2:7]
    assert error(blend(Ramp(), x, tiling, box), blend(Ramp(), x, tiling)[box]) < 1e-6


@pytest.mark.parametrize(("room", "batch"), [(100, 4), (3, 2), (0, 1)])
def test_each_device_gets_a_window_until_one_does_not_fit(monkeypatch, room, batch):
    monkeypatch.setattr(windows, "_BATCH_PIXELS", 64)
    predictor = Ramp(devices=4, room=room)
    blend(
        predictor,
        picture((1, 17, 17, 1))[0],
        Tiling.of(Recipe(window=Window((8,))), (17, 17), None),
    )
    assert {shape[0] for shape in predictor.calls} == {batch}


def test_windows_are_spread_over_real_devices_and_a_lone_one_is_sharded():
    import jax

    model, x = small_unet(widths=(4, 4)), picture((1, 40, 40, 3))[0]
    one, four = (jaxseg.Predictor(model, jax.devices()[:count]) for count in (1, 4))
    tiling = Tiling.of(Recipe(window=Window((16, 16))), (40, 40), None)
    assert error(blend(four, x, tiling), blend(one, x, tiling)) < 1e-5
    assert four.plan((16, 16, 16, 3)).mesh.get("batch") == 4
    assert four.plan((1, 16, 16, 3)).mesh.get("batch", 1) == 1
