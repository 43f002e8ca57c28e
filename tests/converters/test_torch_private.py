"""Each fails if PyTorch moves a private detail that capture relies on."""

import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

torch = pytest.importorskip("torch")
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimConstraints
from torch.utils.checkpoint import checkpoint

from jaxseg.converters import torch_private
from tests.torch_helpers import WithConv


def exported(function):
    open_height = ({2: torch.export.Dim.AUTO},)
    with torch_private.sizes_may_be_one():
        x = torch.ones(1, 2, 8, 9)
        return torch.export.export(
            WithConv(function), (x,), dynamic_shapes=open_height, strict=False
        )


def test_a_size_is_watched_in_the_models_code_and_inside_an_op():
    seen = {}

    def listen(asked, value, is_new, frame):
        (height,) = asked.free_symbols
        call = torch_private.call_in_progress(frame)
        seen[torch_private.as_python(asked, {height: "height"})] = call and call.op

    with torch_private.watching_sizes(listen):
        exported(lambda conv, x: x + torch.ones(8, 9) if x.shape[2] > 5 else x)
    assert seen["height > 5"] is None
    assert torch.ops.aten.add.Tensor in seen.values()


def test_export_keeps_no_results_of_ops():
    FakeTensorMode.cache_clear()
    with torch_private.without_op_cache():
        exported(lambda conv, x: conv(x) + 1)
    assert FakeTensorMode.cache_info().misses == 0
    exported(lambda conv, x: conv(x) + 1)
    assert FakeTensorMode.cache_info().misses > 0


def test_export_solves_nothing(monkeypatch):
    def fail(_):
        raise NotImplementedError

    monkeypatch.setattr(DimConstraints, "solve", fail)
    with torch_private.without_solving_for_sizes():
        exported(lambda conv, x: conv(x))
    with pytest.raises(NotImplementedError):
        exported(lambda conv, x: conv(x))


def test_another_threads_modules_are_not_traced():
    def callers(conv, x):
        return [frame.name for frame in traceback.extract_stack()]

    other = WithConv(callers)
    stacks = []

    def meanwhile(conv, x):
        with ThreadPoolExecutor() as pool:
            stacks.append(pool.submit(other, None).result())
        return conv(x)

    exported(meanwhile)
    with torch_private.tracing_this_thread_alone():
        exported(meanwhile)
    assert ["call_module" in stack for stack in stacks] == [True, False]


def test_a_composite_op_decomposes():
    (node,) = (n for n in exported(lambda conv, x: x.fliplr()).graph.nodes if "fliplr" in n.name)
    assert torch_private.is_aten(node.target)
    assert torch_private.schema(node.target).name == "aten::fliplr"
    assert torch.ops.aten.flip.default in [
        n.target for n in torch_private.decomposed(node).graph.nodes
    ]


def test_a_checkpoint_becomes_a_plain_call():
    repeats = []

    @contextmanager
    def around(repeat):
        repeats.append(repeat)
        yield

    with torch_private.plain_checkpoints(around):
        y = checkpoint(torch.add, torch.ones(()), 2, use_reentrant=False)
    assert y == repeats[0]() == 3


def test_the_leaves_behind_a_result_are_found():
    module = torch.nn.Linear(1, 1)
    leaves = torch_private.leaves_behind(module(torch.ones(1)))
    assert set(map(id, leaves)) == set(map(id, module.parameters()))


def test_hooks_and_buffers_are_found():
    norm = torch.nn.BatchNorm2d(1)
    norm.register_full_backward_hook(sys.exit)
    norm.weight.register_hook(abs)
    assert torch_private.backward_hooks(norm) == {"input": [sys.exit], "output": [], "legacy": []}
    assert torch_private.gradient_hooks(norm.weight) == [abs]
    assert torch_private.buffer_table(norm)["running_mean"] is norm.running_mean


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_what_is_read_of_a_torchscript_module():
    relu = torch.nn.ReLU()
    script = torch.jit.script(torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), relu, relu))
    conv, relu, _ = (child for _, child in torch_private.child_table(script).items())
    assert dict(torch_private.parameter_table(conv).items()).keys() == {"weight", "bias"}
    assert torch_private.script_attribute(relu, "training") is True
    assert not torch_private.script_has_hooks(script)
    graph = torch_private.script_methods(relu)["forward"].graph.copy()
    assert graph.findNode("aten::relu") is None
    torch_private.inline_calls(graph)
    assert torch_private.script_schema(graph.findNode("aten::relu")).name == "aten::relu"
