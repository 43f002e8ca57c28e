"""A later run takes a whole program from the cache, but only if nothing that decides it changed."""

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxseg import Predictor
from jaxseg.inference.snapshot import Snapshot
from tests.helpers import error, picture, small_unet

X = picture((1, 13, 17, 3))


@pytest.fixture
def cache(tmp_path):
    least = jax.config.jax_persistent_cache_min_compile_time_secs
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # As the CLI has it.
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    compilation_cache.reset_cache()
    yield tmp_path
    jax.config.update("jax_persistent_cache_min_compile_time_secs", least)
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()


def logits(devices=2, precision="float32", **design):
    model = small_unet(widths=(4,), **design)
    return Predictor(model, jax.devices()[:devices], precision=precision).logits(X)


def test_a_kept_program_is_not_traced_and_takes_other_weights(cache, monkeypatch):
    logits()
    with monkeypatch.context() as patch:
        patch.setattr(Snapshot, "trace", None)
        kept = logits(seed=1)
    (file,) = cache.glob("jaxseg-*")
    file.write_bytes(file.read_bytes()[:100])
    assert np.array_equal(kept, logits(seed=1)) and error(kept, logits()) > 0.01


def test_another_network_mesh_or_precision_has_a_program_of_its_own(cache):
    for options in ({}, {"activation": "gelu"}, {"devices": 1}, {"precision": "bfloat16"}):
        logits(**options)
    assert len(list(cache.glob("jaxseg-*"))) == 4


def test_a_program_that_only_jaxs_own_cache_has_runs_every_time(cache):
    """So it is after an upgrade, or under another host name."""
    expected = logits()
    (file,) = cache.glob("jaxseg-*")
    file.unlink()
    assert list(cache.glob("jit_program-*"))
    assert all(np.array_equal(logits(), expected) for _ in range(2))
    assert not file.exists()
