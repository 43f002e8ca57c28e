"""Programs are kept on disk, planned, and announced when they take long."""

import time

import jax
import pytest

torch = pytest.importorskip("torch")

from jaxseg import errors
from jaxseg.converters.parallel.listed_function import ListedFunction
from jaxseg.engine import disk_cache, executable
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
    names = []
    export = executable._export
    monkeypatch.setattr(
        executable, "_export", lambda *args: names.append(args[-1]) or export(*args)
    )
    return names


def test_a_restart_neither_traces_nor_compiles(traces, monkeypatch):
    assert_same_run(step, *scaled(2))
    files = set(disk_cache.default_cache().iterdir())
    jax.clear_caches()
    with monkeypatch.context() as patch:
        patch.setattr(ListedFunction, "_run", None)
        patch.setattr(disk_cache.DiskCache, "put", lambda *_: traces.append("compiled"))
        assert_same_run(step, *scaled(2))
    assert traces == ["forward", "backward"]
    assert jax.config.jax_compilation_cache_dir is None
    assert_same_run(step, *scaled(3))
    assert len(traces) == 4 and set(disk_cache.default_cache().iterdir()) > files


def test_jaxs_own_switch_turns_the_cache_off():
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        assert_same_run(step, *scaled(2))
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert not any(disk_cache.default_cache().iterdir())


def test_a_long_wait_says_what_it_is_for(monkeypatch, caplog):
    export = executable._export
    monkeypatch.setattr(errors, "_PATIENCE", 0.05)
    monkeypatch.setattr(executable, "_export", lambda *args: time.sleep(0.1) or export(*args))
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
    assert len(traces) == 2 and plan.bytes_per_device == runs[0].bytes_per_device
