"""Seeded networks of Flax's own layers give plain JAX's outputs and gradients."""

import pytest

from tests.jaxpr.networks import run

SLOW = [pytest.mark.slow, pytest.mark.tiny]


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(1, marks=SLOW),
        *(pytest.param(seed, marks=[*SLOW, pytest.mark.exhaustive]) for seed in range(2, 22)),
    ],
)
def test_results_are_plain_jaxs(seed):
    run(seed)
