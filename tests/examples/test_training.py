"""The architecture search example, at small size."""

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

import jaxseg
from examples import search
from jaxseg.sharding.gpus import described_gpus
from tests.marks import needs_gpu_compiler
from tests.training.helpers import program, tensors, trainer

pytestmark = pytest.mark.slow


@pytest.mark.tiny
@pytest.mark.exhaustive
def test_the_search_trains_the_plain_tensors(tmp_path, capsys):
    with jax.set_mesh(jaxseg.make_mesh(height=2, width=2)):
        search.main([str(tmp_path), "--layers", "1", "--width", "4", "--steps", "4"])
    before, after = (
        tensors(jaxseg.load(tmp_path / n)) for n in ("supernet.jaxseg", "model.jaxseg")
    )
    assert all((before[name] != after[name]).all() for name in ("alphas", "betas", "head.weight"))
    assert "Layer 0: " in capsys.readouterr().out


@needs_gpu_compiler
@pytest.mark.exhaustive
def test_a_search_takes_what_the_docs_say_on_one_card_and_on_four():
    model = jaxseg.from_torch(search.Supernet(1024, 8), (3, 16, 24))
    x, labels = np.zeros((1, 224, 224, 3), np.float32), np.zeros((1, 224, 224, 1), np.int32)

    def needed(count):
        trained = trainer(model, described_gpus("t4", count), search.optimizers(9), memory="1TB")
        return program(trained, x, labels).bytes_per_device

    one, four = needed(1), needed(4)
    assert (one / 1e9, four / 1e9) == pytest.approx((19.9, 4.9), rel=0.1)
