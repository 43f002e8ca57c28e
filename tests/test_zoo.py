"""The zoo of real architectures. `python -m benchmarks.zoo` runs every size on every mesh."""

from importlib.util import find_spec

import jax
import pytest

pytest.importorskip("torch")
from benchmarks import report, zoo
from benchmarks.zoo_models import ZOO
from jaxseg.inference.runner import gathers

pytestmark = pytest.mark.slow


# CI has time for one in 2-D and one in 3-D.
IN_CI = ("resnet34", "MONAI UNet")


def documented(name):
    """The GiB on each of 4 cards and the ratio, in the docs' table."""
    lines = (report.DOCS / "models.md").read_text("utf-8").splitlines()
    (row,) = (line.split(" | ") for line in lines if line.startswith(f"| {name} |"))
    return float(row[4]), float(row[5])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[] if any(part in n for part in IN_CI) else pytest.mark.exhaustive)
        for n in ZOO
    ],
)
def test_a_model_is_exact_and_stays_sharded(name):
    entry = ZOO[name]
    module, model, _ = zoo.convert(entry)
    # `from_torch` has checked one size on all devices. This is the other, odd where it may be,
    # and by the route that GPUs take.
    assert zoo.accuracy(module, model, entry.sizes[-1], zoo.MESHES[-1:], ["xla"]).is_exact
    if entry.large:
        assert gathers(model, (1, *entry.large, model.in_channels)) == []
    if entry.large and find_spec("jax_cuda12_plugin"):
        nbytes, ratio, halo_only = zoo.memory(model, entry.large)
        assert halo_only and (nbytes / 2**30, ratio) == pytest.approx(documented(name), rel=0.1)
    jax.clear_caches()
