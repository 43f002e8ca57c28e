import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn

from jaxseg import JaxsegError
from jaxseg.converters.checks import reference
from tests.converters.networks import assert_same_bits


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.stem = nn.Conv2d(7, 2, 1), nn.Conv2d(5, 7, 1)

    def forward(self, x):
        assert x.shape[2] == x.shape[3], "square only"
        return self.head(self.stem(x))


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.Conv2d(4, 1, 3), (4, 192, 256)),
        (nn.Conv3d(1, 2, 1), (1, 64, 96, 128)),
        (HeadFirst(), (5, 256, 256)),
    ],
)
def test_the_input_shape_is_found_by_trial(module, shape):
    assert reference.first_run(module, None)[0] == shape


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((5, 8, 9), "5x8x9 .*square only.*--input-shape"),
        ((8, 8), "channels and then"),
        ((5, 8, 0), "channels and then"),
    ],
)
def test_a_wrong_shape(shape, message):
    with pytest.raises(JaxsegError, match=message):
        reference.first_run(HeadFirst(), shape)


@pytest.mark.parametrize(
    ("last", "expected"),
    [(nn.Sigmoid(), True), (nn.Softmax(1), True), (nn.Hardsigmoid(), True), (nn.Identity(), False)],
)
def test_probabilities_are_told_from_logits_that_happen_to_be_small(last, expected):
    module, shape = nn.Sequential(nn.Conv2d(1, 2, 1), last), (1, 8, 8)
    module.load_state_dict({"0.weight": torch.full((2, 1, 1, 1), 0.1), "0.bias": torch.ones(2) / 2})
    x = reference.probe(shape)
    values = reference.run(module, x)
    assert 0 < values.min() <= values.max() < 1
    assert reference.gives_probabilities(lambda gain: reference.run(module, x, gain)) == expected


def test_a_run_leaves_no_trace_on_the_module():
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = self.again = nn.Conv2d(1, 1, 1).half()
            self.register_buffer("calls", torch.zeros(()))
            self.register_buffer("last", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            self.last, self.seen = x.sum(), x
            return self.again(self.first(x))

    module = Restless()
    before, weight = copy.deepcopy(module.state_dict()), module.first.weight
    reference.run(module, reference.probe((1, 4, 4)), gain=-2)
    assert_same_bits(module.state_dict(), before)
    assert module.first.weight is weight
    assert module.training
    assert not hasattr(module, "seen")
