"""The zoo of real architectures. `python -m benchmarks.zoo` runs every size on every mesh."""

from importlib.util import find_spec

import jax
import pytest

pytest.importorskip("torch")
from benchmarks import zoo
from benchmarks.zoo_models import ZOO
from jaxseg.inference.plan import gathers

pytestmark = pytest.mark.slow


# CI has time for one of each kind.
IN_CI = ("resnet34", "V3Plus", "BasicUNet", "attention", "ASPP", " UNETR")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[] if any(part in n for part in IN_CI) else pytest.mark.exhaustive)
        for n in ZOO
    ],
)
def test_a_model_is_exact_and_stays_sharded(name):
    entry = ZOO[name]
    module, model = zoo.convert(entry)
    # `from_torch` has checked one size on all devices. This is the other, odd where it may be.
    assert zoo.accuracy(module, model, entry.sizes[-1], zoo.MESHES[-1:]).is_exact
    if entry.large:
        assert gathers(model, (1, *entry.large, model.in_channels)) == []
    if entry.large and find_spec("jax_cuda12_plugin"):
        nbytes, ratio, halo_only = zoo.memory(model, entry.large)
        assert halo_only and (ratio <= 0.32 or not entry.convolutional)
        assert nbytes < 8 * 2**30 or "attention" not in name
    jax.clear_caches()
