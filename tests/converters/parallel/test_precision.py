"""Each op has the precision that autocast and PyTorch's settings give it."""

import re

import pytest

torch = pytest.importorskip("torch")

import jaxseg
from tests.converters.parallel.helpers import X, assert_alike, gradients, step, tiny_twins, twins

pytestmark = pytest.mark.tiny


def with_a_float32_block(net, x):
    y = net.other(x)
    with torch.autocast("cpu", enabled=False):
        return y, net.conv(x) - net.conv(x.roll(1, 2))


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_a_block_without_autocast_stays_in_float32(precision):
    """Its result is a small difference of large numbers, which 16 bits would lose."""
    x = 1000 + 20 * X.float()
    models = tiny_twins(with_a_float32_block, dtype=torch.float32, precision=precision)
    with torch.autocast("cpu", torch.bfloat16):
        theirs, ours = (model(x) for model in models)
    assert [y.dtype for y in ours] == [torch.bfloat16, torch.float32]
    assert_alike(ours[0], theirs[0], 0.01)
    assert_alike(ours[1], theirs[1], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_a_scaler_that_overflows(dtype):
    plain, wrapped = twins(dtype=torch.float32)
    optimizer = torch.optim.SGD(wrapped.parameters(), 0)
    scaler = torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2**-16)
    overflowed = []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            y = wrapped(X.float())
        scaler.scale(y.float().square().mean()).backward()
        overflowed.append(not wrapped.head.weight.grad.isfinite().all())
        scaler.step(optimizer)
        scaler.update()
    assert y.dtype == dtype and overflowed == [dtype == torch.float16, False]
    assert_alike(y.float(), step(plain, X.float()), 0.03)
    assert_alike(gradients(wrapped), gradients(plain), 0.05)


@pytest.fixture
def _tf32_settings_are_restored():
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    yield
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = before


@pytest.mark.usefixtures("_tf32_settings_are_restored")
@pytest.mark.parametrize(
    ("precision", "convolutions", "products", "expected"),
    [
        (None, True, False, ("HIGH", "HIGHEST")),
        (None, False, True, ("HIGHEST", "HIGH")),
        ("float32", True, True, ("HIGHEST", "HIGHEST")),
        ("tf32", False, False, ("HIGH", "HIGH")),
    ],
)
def test_tf32_follows_pytorch_unless_a_precision_is_given(
    precision, convolutions, products, expected, runs
):
    def code(net, x):
        return net.conv(x).movedim(1, -1) @ net.other.weight.flatten(1)

    torch.backends.cudnn.allow_tf32 = convolutions
    torch.backends.cuda.matmul.allow_tf32 = products
    with jaxseg.halos("xla"):
        step(tiny_twins(code, dtype=torch.float32, precision=precision)[1], X.float())
    for program in runs[0].executables:
        text = program.lowered.as_text()
        found = [
            set(re.findall(rf"stablehlo\.{op}.*(HIGH\w*)", text))
            for op in ("convolution", "dot_general")
        ]
        assert found == [{name} for name in expected]
