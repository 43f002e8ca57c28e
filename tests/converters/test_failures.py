"""A failure of jaxseg's is never laid at the model's door, and never narrows it in silence."""

import itertools
import time

import jax
import pytest

torch = pytest.importorskip("torch")
import torch.nn.functional as F

import jaxseg
from jaxseg import JaxsegError, Predictor
from jaxseg.converters.capture import conditions
from jaxseg.converters.capture import export as capture
from jaxseg.converters.capture.build_model import import_module
from jaxseg.converters.checks import failures, training
from tests.helpers import error, picture
from tests.torch_helpers import WithConv, run

SHAPE = (2, 20, 28)


def stepped(conv, x):
    return conv(x) * (1 if x.shape[2] < 70 else 2)


def break_export(monkeypatch, when, failure=None):
    """Make export fail where `when(call, size, any_size)`, as a fault in a library would."""
    export = capture._export

    def failing(*arguments):
        program = export(*arguments)
        if when(*arguments):
            raise failure or NotImplementedError("unsolved")
        return program

    monkeypatch.setattr(capture, "_export", failing)


def test_guards_that_sympy_cannot_solve_leave_the_size_open():
    def linked(conv, x):
        if x.shape[2] % 32:
            raise RuntimeError("The height must divide by 32.")
        skips = [F.max_pool2d(F.conv2d(x, conv.weight, None, (2, 1), 1), 3, (2, 1), 1)]
        for _ in range(3):
            skips.append(F.avg_pool2d(skips[-1], (2, 1)))
        y = skips.pop()
        while skips:
            y = F.conv_transpose2d(y, conv.weight[..., :2, :1], stride=(2, 1)) + skips.pop()
        return y

    module = WithConv(linked)
    model = import_module(module, (2, 128, 8))
    x = picture((1, 224, 5, 2))
    assert error(model(x), run(module, x)) <= 1e-5


def test_a_size_that_export_cannot_leave_open_is_put_down_to_export(monkeypatch, caplog, tmp_path):
    break_export(monkeypatch, lambda call, size, any_size: any_size)
    jaxseg.save(import_module(WithConv(lambda conv, x: conv(x)), SHAPE), tmp_path / "model")
    assert "Only inputs such as 20x28 were captured, because torch.export failed" in caplog.text
    assert "unsolved" in caplog.text and "model's code" not in caplog.text
    with pytest.raises(JaxsegError, match=r"torch\.export failed.*unsolved") as refusal:
        Predictor(jaxseg.load(tmp_path / "model"), jax.devices()[:1]).logits(picture((9, 9, 2)))
    assert "model's code" not in str(refusal.value)


def test_fewer_sizes_in_training_alone_are_told(monkeypatch, caplog):
    break_export(monkeypatch, lambda call, size, any_size: any_size and call.subject.train)
    import_module(WithConv(lambda conv, x: conv(x)), SHAPE)
    assert "For training: Only inputs such as 20x28" in caplog.text


def test_a_branch_that_capture_fails_on_is_told_with_the_error(monkeypatch, caplog):
    break_export(monkeypatch, lambda call, size, any_size: size[1] >= 70)
    import_module(WithConv(stepped), SHAPE)
    assert "because capture failed at" in caplog.text and "unsolved" in caplog.text


@pytest.mark.parametrize(("tested", "advice"), [((99, 0), "please report"), ((2, 0), "torch==2.0")])
def test_a_model_that_capture_fails_on_is_not_told_to_change(monkeypatch, tested, advice):
    monkeypatch.setattr(failures, "NEWEST_TESTED", tested)
    break_export(monkeypatch, lambda *_: True)
    with pytest.raises(JaxsegError, match=f"unsolved.*no fault of the model.*{advice}"):
        import_module(WithConv(stepped), SHAPE)


def test_a_step_that_jaxseg_cannot_repeat_is_no_fault_of_the_model(monkeypatch):
    monkeypatch.setattr(training, "replay", None)
    refusal = import_module(WithConv(lambda conv, x: conv(x)), SHAPE).program.training.refusal
    assert "no fault of the model" in refusal and "Rewrite" not in refusal


def test_a_lack_of_memory_stops_a_conversion_and_is_not_stored(monkeypatch):
    break_export(monkeypatch, lambda call, size, any_size: call.subject.train, MemoryError())
    with pytest.raises(JaxsegError, match="ran out of memory"):
        import_module(WithConv(stepped), SHAPE)


def test_a_size_that_memory_does_not_allow_is_not_taken_for_one_that_pytorch_rejects():
    def hungry(conv, x):
        # It takes any size, but asks for more than a machine has at all but one.
        if {(20, 28): True}.get(tuple(map(int, x.shape[2:]))) is None:
            torch.empty(2**60, dtype=torch.uint8)
        return conv(x)

    model = import_module(WithConv(hungry), SHAPE)
    with pytest.raises(JaxsegError, match="was not captured"):
        model.fit_size((9, 9))


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_the_callers_modes_change_nothing(mode):
    module = WithConv(lambda conv, x: conv(x))
    with mode():
        model = jaxseg.from_torch(module, SHAPE)
    assert model.program == import_module(module, SHAPE).program


def test_too_much_reasoning_about_sizes_is_counted_and_told(monkeypatch, caplog):
    monkeypatch.setattr(conditions, "MOST_EFFORT", 8)
    import_module(WithConv(lambda conv, x: F.max_pool2d(conv(x), 2) * (x.shape[2] > 3)), SHAPE)
    assert "grew too long to reason about" in caplog.text


def test_what_converts_does_not_depend_on_the_clock(monkeypatch):
    expected = import_module(WithConv(stepped), SHAPE).program
    hours = itertools.count(time.monotonic(), 3600)
    for clock in ("monotonic", "time", "perf_counter", "process_time"):
        monkeypatch.setattr(time, clock, lambda: next(hours))
    program = import_module(WithConv(stepped), SHAPE).program
    assert program == expected and len(program.eval.graphs) == 2
