"""Programs are kept on disk, planned, and announced when they take long."""

import time

import jax
import pytest

torch = pytest.importorskip("torch")

from jaxseg import errors
from jaxseg._utils import private_jax
from jaxseg.engine import disk_cache
from jaxseg.engine.runtime import Runtime
from tests.converters.parallel.helpers import (
    X,
    assert_alike,
    assert_same_run,
    step,
    tiny_twins,
    twins,
)

pytestmark = pytest.mark.tiny


def scaled(gain):
    return tiny_twins(lambda net, x: net.conv(x).tanh() * gain)


@pytest.fixture
def traces(monkeypatch):
    """One item for each program that is traced to be kept."""
    found = []
    export = Runtime.export
    monkeypatch.setattr(Runtime, "export", lambda *args: found.append(1) or export(*args))
    return found


def test_a_restart_neither_traces_nor_compiles(traces):
    assert_same_run(step, *scaled(2))
    jax.clear_caches()
    with private_jax.noting_cache_hits() as hits:
        assert_same_run(step, *scaled(2))
    assert len(traces) == 2 and len(hits) >= 2
    assert jax.config.jax_compilation_cache_dir is None
    assert_same_run(step, *scaled(3))
    assert len(traces) == 4


def test_a_damaged_file_is_made_again(traces):
    step(scaled(2)[1])
    (path,) = (disk_cache.default_cache() / "spatial-parallel").glob("jaxseg-*")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert_same_run(step, *scaled(2))
    assert len(traces) == 4


def test_jaxs_own_switch_turns_the_cache_off():
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        assert_same_run(step, *scaled(2))
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert not any(disk_cache.default_cache().iterdir())


def test_a_long_wait_says_what_it_is_for(monkeypatch, caplog):
    lower = Runtime.lower
    monkeypatch.setattr(errors, "_PATIENCE", 0.01)
    monkeypatch.setattr(Runtime, "lower", lambda *args: time.sleep(0.1) or lower(*args))
    model = scaled(2)[1]
    step(model)
    assert "compiling a training step for a batch of 2 at 13x17" in caplog.text
    caplog.clear()
    step(model)
    assert not caplog.text


def test_a_plan_changes_nothing_and_its_program_is_the_calls(runs, traces):
    plain, wrapped = twins()
    generator = torch.get_rng_state()
    plan = wrapped.plan(X)
    assert (plan.input_shape, plan.output_shape) == ((2, 13, 17, 2), (2, 13, 17, 3))
    assert not runs and torch.equal(torch.get_rng_state(), generator)
    assert_alike(dict(wrapped.state_dict()), dict(plain.state_dict()), 0)
    step(wrapped)
    assert len(traces) == 2 and plan.bytes_per_device == runs[0].function.bytes_per_device
