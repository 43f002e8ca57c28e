"""Conversion never changes the caller's module, nor disturbs another thread."""

import gc
import io
import itertools
import logging
import random
import sys
import tempfile
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from random import uniform
from types import CellType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch import nn
from torch.utils.checkpoint import checkpoint

import jaxseg
from jaxseg import JaxsegError
from jaxseg.converters.capture.build_model import import_module
from jaxseg.converters.capture.export import Subject, capture_at
from jaxseg.converters.capture.outputs import Head
from jaxseg.converters.capture.tensor_table import TensorTable
from jaxseg.converters.isolation.randomness import seeded
from tests.helpers import error, picture
from tests.torch_helpers import WithConv, run, to_torch

SHAPE = (2, 12, 16)
X = picture((1, 9, 11, 2))


def fingerprint(value, seen):
    """Everything under a value: which objects they are, and what each holds."""
    if isinstance(value, int | float | str | bytes | type | ModuleType | None):
        return value
    if id(value) in seen:
        return id(value)
    seen[id(value)] = value
    own = []
    inner = []
    if isinstance(value, torch.Tensor):
        own = [value.data_ptr(), value._version, value.dtype, value.requires_grad]
        own += [value.detach().double().numpy().tobytes()]
        inner = [value.grad if value.is_leaf else None, value._backward_hooks]
    elif isinstance(value, np.ndarray):
        own = [value.tobytes()]
    elif isinstance(value, torch.Generator):
        own = [value.get_state().numpy().tobytes()]
    elif isinstance(value, np.random.Generator):
        own = [repr(value.bit_generator.state)]
    elif isinstance(value, random.Random):
        own = [value.getstate()]
    elif isinstance(value, itertools.count):
        own = [repr(value)]
    elif isinstance(value, dict):
        inner = [*dict.keys(value), *dict.values(value)]
    elif isinstance(value, list | tuple | deque | set):
        inner = list(value)
    elif isinstance(value, FunctionType):
        inner = [*(value.__closure__ or ()), *(value.__defaults__ or ())]
    elif isinstance(value, CellType):
        inner = [value.cell_contents]
    elif isinstance(value, MethodType):
        inner = [value.__self__]
    elif isinstance(value, partial):
        inner = list(value.args)
    inner += [getattr(value, name) for name in getattr(type(value), "__slots__", ())]
    inner += [getattr(value, "__dict__", None)]
    return id(value), type(value), own, [fingerprint(each, seen) for each in inner]


@contextmanager
def unchanged(*values):
    alive = {}
    before = fingerprint(values, alive)
    yield
    gc.collect()
    assert fingerprint(values, {}) == before


class ReadOnly(OrderedDict):
    """As diffusers' configs are, and it cannot be copied or pickled either."""

    def __init__(self, **values):
        for key, value in values.items():
            OrderedDict.__setitem__(self, key, value)

    def refuse(self, *_, **__):
        raise TypeError("read-only")

    __setitem__ = update = pop = __deepcopy__ = __copy__ = __reduce_ex__ = refuse


@dataclass(slots=True)
class MetricAccumulator:
    calls: int = 0


class Holder(nn.Module):
    """Each habit adds something to hold, and gives what `forward` then does with it."""

    def __init__(self, habits):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv2d(2, 2, 3, padding=1)
        self.norm = nn.BatchNorm2d(2)
        self.steps = [habit(self) for habit in habits]

    def forward(self, x):
        y = self.norm(self.first(x))
        for step in self.steps:
            y = step(self, y)
        return y


def noting(note):
    def step(net, y):
        note(net, y)
        return y

    return step


def read_only_config(net):
    net.config = ReadOnly(gain=2.0, nested={"shift": [0.5]})
    return lambda net, y: y * net.config["gain"] + net.config["nested"]["shift"][0]


def nested_records(net):
    net.records = SimpleNamespace(by_name=defaultdict(list), last=deque(maxlen=2), seen=set())

    def note(net, y):
        net.records.by_name["y"].append(y)
        net.records.last.append(y)
        net.records.seen.add(len(net.records.seen))

    return noting(note)


def counters(net):
    net.tally = MetricAccumulator()
    net.counter = itertools.count()
    net.histogram = np.zeros(2)

    def note(net, y):
        net.tally.calls = next(net.counter) + 1
        net.histogram += 1

    return noting(note)


def own_generators(net):
    net.generators = (random.Random(0), np.random.default_rng(0), torch.Generator())

    def note(net, y):
        net.generators[0].random()
        net.generators[1].random()
        net.generators[2].manual_seed(7)

    return noting(note)


def skip_through_a_closure(net):
    kept = {}
    net.first.register_forward_hook(lambda _, __, y: kept.update(skip=y))
    return lambda net, y: y + kept["skip"]


def skip_through_a_weak_reference(net):
    parent = weakref.proxy(net)
    net.first.register_forward_hook(lambda _, __, y: setattr(parent, "skip", y))
    return lambda net, y: y - net.skip / 2


def hook_that_is_a_partial(net):
    net.features = []
    net.norm.register_forward_hook(partial(lambda add, *call: add(call[-1]), net.features.append))
    return lambda net, y: y


def gradients_and_half_precision(net):
    net.first.weight.grad = torch.ones_like(net.first.weight)
    net.first.bias.register_hook(lambda gradient: 2 * gradient)
    net.register_buffer("scale", torch.tensor(0.5, dtype=torch.float16))
    net.norm.bias.requires_grad_(False)
    return lambda net, y: y * net.scale


def weight_norm_and_a_lock(net):
    net.lock = threading.Lock()
    net.last = nn.utils.spectral_norm(nn.Conv2d(2, 2, 1))
    net.last(torch.ones(1, 2, 1, 1))
    return lambda net, y: net.last(y)


def tensor_in_an_object(net):
    net.statistics = SimpleNamespace(calls=torch.zeros(()))
    return noting(lambda net, y: net.statistics.calls.add_(1))


def layers_behind_wrappers(net):
    net.extra = nn.BatchNorm2d(2)
    net.by_name = MappingProxyType({"extra": net.extra})
    net.grid = np.array([net.extra], object)
    net.cached = lru_cache(lambda: net.extra)
    net.weak = weakref.WeakMethod(net.extra.forward)
    return lambda net, y: net.weak()(net.cached()(net.grid[0](net.by_name["extra"](y))))


HABITS = [
    *(read_only_config, nested_records, counters, own_generators, skip_through_a_closure),
    *(skip_through_a_weak_reference, hook_that_is_a_partial, gradients_and_half_precision),
    *(weight_norm_and_a_lock, tensor_in_an_object, layers_behind_wrappers),
]


@contextmanager
def interrupted_after(calls):
    """Raise KeyboardInterrupt, as Ctrl-C would, at a call of a function of this file."""
    left = itertools.count(calls, -1)

    def trace(frame, event, _):
        is_models = frame.f_code.co_filename == __file__ and frame.f_code.co_name == "forward"
        if is_models and next(left) == 0:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(None)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 9))]
)
def test_a_module_and_all_it_holds_are_as_before(seed):
    draw = random.Random(seed)
    # The first three seeds have every habit, one for each way in which a conversion can end.
    habits = draw.sample(HABITS, len(HABITS) if seed < 3 else draw.randint(1, 5))
    ending = ("succeeds", "fails", "is interrupted")[seed % 3]
    if ending == "fails":
        habits.append(lambda net: lambda net, y: y if y.sum() > 0 else -y)
    module = Holder(habits).train(draw.random() < 0.5)
    module.norm.train(draw.random() < 0.5)
    generators = (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state())
    with unchanged(module):
        if ending == "succeeds":
            model = jaxseg.from_torch(module, SHAPE)
        elif ending == "fails":
            with pytest.raises(JaxsegError, match="branches on a tensor's values"):
                jaxseg.from_torch(module, SHAPE)
        else:
            for calls in (draw.randrange(2), 2, 3, draw.randrange(4, 9)):
                with interrupted_after(calls):
                    jaxseg.from_torch(module, SHAPE)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == generators[:2]
    assert torch.equal(torch.get_rng_state(), generators[2])
    if ending == "succeeds":
        assert error(model(X), run(module.eval(), X)) <= 1e-5


SCRIPT = """
import torch

store = {}

def recalled():
    return store["skip"]

class Net(torch.nn.Conv2d):
    def forward(self, x):
        return super().forward(self.inner(x)) + recalled() + net.offset

net = Net(2, 2, 1)
net.inner = torch.nn.Conv2d(2, 2, 1)
net.store = store
net.inner.register_forward_hook(lambda _, __, y: store.update(skip=y))
net.inner.register_forward_hook(lambda _, __, y: setattr(net, "offset", y * int(y.shape[2] * 0.5)))
"""


def test_code_that_reaches_the_model_by_a_global_name_reaches_the_copy():
    names = {"__name__": "script"}
    exec(compile(SCRIPT, "script.py", "exec"), names)
    module = names["net"]
    run(module, picture((1, 12, 16, 2), 1))
    with unchanged(module):
        model = import_module(module, SHAPE)
    assert "int" not in names
    assert error(model(X), run(module, X)) <= 1e-5


FEATURES = []


def test_a_hook_that_records_into_a_global_records_nothing():
    module = WithConv(lambda conv, x: conv(x))
    module.conv.register_forward_hook(lambda _, __, y: FEATURES.append(y.detach()))
    run(module, X)
    with unchanged(FEATURES):
        jaxseg.from_torch(module, SHAPE)


def shifted(y, shifts=(1,)):
    return y + shifts[0]


STYLES = ModuleType("styles")
STYLES.fast = SimpleNamespace(name="fast")
GAINS = {nn.functional.relu: 2, shifted: 3}


class Comparing(nn.Conv2d):
    usual = SimpleNamespace()

    def __init__(self):
        super().__init__(2, 2, 1)
        self.functions = [nn.functional.relu, nn.functional.max_pool2d, shifted]
        self.styles = [STYLES.fast, self.usual]

    def forward(self, x):
        relu, pool, shift = self.functions
        same = [relu is nn.functional.relu, pool is nn.functional.max_pool2d, shift is shifted]
        same += [self.styles[0] is STYLES.fast, self.styles[1] is Comparing.usual]
        return super().forward(x) * GAINS[relu] * GAINS[shift] + all(same)


def test_what_code_compares_by_identity_is_the_same_in_the_copy():
    module = Comparing()
    assert error(jaxseg.from_torch(module, SHAPE)(X), run(module, X)) <= 1e-5


_LAST_RAMP = None


class Rebinding(nn.Conv2d):
    ramp = None

    def forward(self, x):
        global _LAST_RAMP
        Rebinding.ramp = torch.linspace(0, 1, x.shape[3])
        _LAST_RAMP = (x.shape[3], Rebinding.ramp)
        return super().forward(x) + Rebinding.ramp


def test_export_leaves_no_fake_tensor_under_a_name_that_the_model_rebinds():
    module = Rebinding(2, 2, 1)
    run(module, X)
    subject = Subject(module, TensorTable.of(module, {}), 2, torch.float32, Head())
    with unchanged(Rebinding.ramp):
        assert capture_at(subject, (2, 12, 16)).translation
    assert _LAST_RAMP[1] is Rebinding.ramp and torch.equal(Rebinding.ramp, torch.linspace(0, 1, 11))


_RAMPS = {}


@lru_cache
def offsets(channels):
    return torch.arange(channels)[:, None, None]


class Caching(nn.Conv2d):
    ones = {}  # noqa: RUF012

    def forward(self, x):
        ramp = _RAMPS.setdefault("only", torch.arange(2.0)[:, None, None])
        return super().forward(x) * self.ones.setdefault(0, torch.ones(())) + ramp + offsets(2)


def test_export_leaves_no_fake_tensor_in_a_cache_outside_the_module():
    module = Caching(2, 2, 1)
    model = import_module(module, SHAPE)
    assert type(module(to_torch(X))) is torch.Tensor
    assert error(model(X), run(module, X)) <= 1e-5


def test_a_copy_that_is_freed_closes_nothing():
    class Closing(nn.Conv2d):
        def __del__(self):
            self.log.close()

    module = Closing(2, 2, 1)
    module.log = io.StringIO()
    module.folder = tempfile.TemporaryDirectory()
    import_module(module, SHAPE)
    gc.collect()
    assert not module.log.closed and Path(module.folder.name).exists()
    module.folder.cleanup()


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda context, y: 2 * y)
    backward = staticmethod(lambda context, gradient: 3 * gradient)


@contextmanager
def repeating(function):
    """Call a function in another thread until the block ends. Gives the list of its results."""
    results = []
    done = threading.Event()

    def work():
        try:
            while not done.wait(0.002):
                results.append(function())
        except Exception as failure:
            results.append(failure)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield results
    finally:
        done.set()
        thread.join()
    assert len(results) > 10 and not isinstance(results[-1], Exception), results[-1]


def dropping(conv, x):
    return checkpoint(nn.functional.dropout, conv(x), 0.5, conv.training, use_reentrant=False)


def test_another_threads_random_numbers_are_neither_repeated_nor_a_cause_for_refusal():
    def draw():
        return random.random(), uniform(0, 1), np.random.rand(), torch.rand(()).item()

    def seed_all():
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(5)

    module = WithConv(dropping)
    seed_all()
    with repeating(draw) as drawn:
        model = jaxseg.from_torch(module, SHAPE)
    assert model.program.training.refusal is None
    seed_all()
    assert drawn == [draw() for _ in drawn]


def test_another_thread_can_use_the_model_meanwhile():
    def custom(conv, x):
        return checkpoint(Doubled.apply, conv(conv(x)), use_reentrant=False)

    module = WithConv(custom)
    module.again = module.conv
    x = to_torch(X)

    def step():
        y = module(x)
        return y.detach(), *torch.autograd.grad(y.square().sum(), module.conv.weight)

    expected = step()
    with repeating(step) as results:
        model = jaxseg.from_torch(module, SHAPE)
    assert model.program.training.refusal is None
    assert error(model(X), run(module, X)) <= 1e-5
    for result in results:
        torch.testing.assert_close(result, expected)


def test_another_threads_logs_and_messages_arrive(caplog, capsys):
    def speak():
        logging.getLogger("worker").error("logged")
        print("printed", file=sys.stderr)

    with repeating(speak) as calls:
        import_module(WithConv(dropping), SHAPE)
    assert caplog.messages.count("logged") == capsys.readouterr().err.count("printed") == len(calls)


def test_two_threads_can_convert_at_once():
    modules = [WithConv(dropping), WithConv(lambda conv, x: conv(x) + x)]
    models = {}

    def convert(module):
        models[module] = jaxseg.from_torch(module, SHAPE)

    threads = [threading.Thread(target=convert, args=[module]) for module in modules]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for module in modules:
        assert error(models[module](X), run(module.eval(), X)) <= 1e-5


@pytest.mark.parametrize(
    "draw",
    [
        lambda net: uniform(0, 1),
        lambda net: np.random.rand(),
        lambda net: net.generator.random(),
    ],
)
def test_a_rare_branch_on_any_generator_of_pythons_is_seen(draw):
    module = WithConv(lambda conv, x: x if conv.training and draw(conv) < 1e-6 else conv(x))
    module.conv.generator = np.random.default_rng(0)
    assert "random numbers" in import_module(module, SHAPE).program.training.refusal


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.rand(3),
        lambda: torch.randn_like(torch.empty(3)),
        lambda: torch.randint(9, (3,)),
        lambda: torch.randperm(9),
        lambda: torch.bernoulli(torch.full((20,), 0.5)),
        lambda: torch.normal(0.0, 1.0, (3,)),
        lambda: nn.functional.rrelu(-torch.ones(3), training=True),
        lambda: nn.functional.dropout2d(torch.ones(1, 20, 1, 1)),
        lambda: torch.native_dropout(torch.ones(20), 0.5, True)[0],
    ],
)
def test_a_threads_own_numbers_are_those_of_pytorchs_seed(draw):
    torch.manual_seed(3)
    expected = draw()
    state = torch.get_rng_state()
    with seeded(3):
        assert torch.equal(draw(), expected)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("source", ["generator", "state"])
def test_a_model_that_answers_differently_each_time_is_refused(source):
    def drifting(conv, x):
        conv.tally.calls += 1
        return conv(x) + (conv.generator.random() if source == "generator" else conv.tally.calls)

    module = WithConv(drifting)
    module.conv.generator = random.Random(0)
    module.conv.tally = MetricAccumulator()
    with pytest.raises(JaxsegError, match="different outputs for the same input"):
        jaxseg.from_torch(module, SHAPE)


def test_a_tensor_that_was_computed_from_a_weight_is_not_trained_as_a_constant():
    module = WithConv(lambda conv, x: conv(x) * conv.gain)
    module.conv.gain = module.conv.bias[:, None, None]
    assert import_module(module, SHAPE).program.training.refusal


def test_a_lazy_layer_is_refused_and_stays_lazy():
    module = nn.LazyConv2d(2, 1)
    with pytest.raises(JaxsegError, match="lazy layers"):
        jaxseg.from_torch(module, SHAPE)
    assert module.has_uninitialized_params()
