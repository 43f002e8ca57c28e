"""Every feature of the engine holds for every caller, in any combination."""

import pytest

pytest.importorskip("torch")

from tests.engine.combinations import Draw, run

SLOW = [pytest.mark.slow, pytest.mark.tiny]


@pytest.mark.parametrize(
    "seed",
    [
        *(pytest.param(seed, marks=SLOW) for seed in range(4)),
        *(pytest.param(seed, marks=[*SLOW, pytest.mark.exhaustive]) for seed in range(4, 60)),
    ],
)
def test_results_are_pytorchs_and_the_plan_is_what_ran(seed):
    run(Draw.of(seed))
