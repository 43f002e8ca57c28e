"""Calls at many sizes share a few programs, and each gets PyTorch's answer for its own size."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F

from tests.converters.parallel.helpers import (
    Small,
    assert_alike,
    assert_same_run,
    gradients,
    image,
    step,
    tiny_twins,
    twins,
)

pytestmark = pytest.mark.tiny


def crops(count, seed=0):
    spread = np.random.default_rng(seed).uniform(0.85, 1.15, (count, 2))
    return (spread * (64, 48)).round().astype(int).tolist()


def at_each(sizes):
    def loop(model):
        inputs = [image(2, 2, *size).requires_grad_() for size in sizes]
        return [(step(model, x), x.grad) for x in inputs]

    return loop


def test_thirty_crop_sizes_take_at_most_four_programs(runs):
    assert_same_run(at_each(crops(30)), *tiny_twins(lambda net, x: net.conv(x).tanh()))
    assert len(runs) == 30 and len(set(runs)) <= 4


@pytest.mark.parametrize(
    "tail",
    [
        lambda net, x: F.instance_norm(F.max_pool2d(net.conv(x), 2)),
        lambda net, x: x.mean() * F.conv2d(x.amax(3, keepdim=True), net.conv.weight[..., :1, :1]),
    ],
    ids=["a pool and a norm", "amax and a conv"],
)
def test_the_infinite_padding_of_a_maximum_reaches_no_gradient(tail, runs):
    assert_same_run(at_each([(32, 32), (34, 30), (30, 33)]), *tiny_twins(tail))
    assert len(set(runs)) == 2


def skip(net, y):
    up = F.interpolate(F.max_pool2d(y, 2), scale_factor=2, mode="bilinear", align_corners=True)
    tall, wide = y.shape[2] - up.shape[2], y.shape[3] - up.shape[3]
    return net.head(y + F.pad(up, [wide // 2, wide - wide // 2, tall // 2, tall - tall // 2]))


def padded_to_eight(net, y):
    height, width = y.shape[2:]
    coarse = F.avg_pool2d(F.pad(y, [0, -width % 8, 0, -height % 8]), 8)
    return net.head(y + F.interpolate(coarse, scale_factor=8)[..., :height, :width])


def pyramid(net, y):
    pooled = F.interpolate(F.adaptive_avg_pool2d(y, 3), y.shape[2:], mode="bilinear")
    return net.head(F.avg_pool2d(F.pad(y, [1] * 4, "reflect"), 3, 1) * pooled / y.shape[2])


def roots(net, y):
    """Its derivative is infinite at 0, which is what pads the input."""
    return net.head(y / y.square().sum(1, keepdim=True).sqrt()).mean((2, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "tail",
    [
        skip,
        *(pytest.param(t, marks=pytest.mark.exhaustive) for t in (pyramid, padded_to_eight, roots)),
    ],
)
def test_networks_that_follow_their_size_share_programs_too(tail, runs):
    assert_same_run(at_each(crops(30, seed=1)), *twins(lambda: Small(tail)))
    assert len(set(runs)) <= 4


def test_dropout_draws_the_same_whether_or_not_its_program_is_shared():
    def last_step(sizes):
        model = tiny_twins(lambda net, x: F.dropout(net.conv(x)))[1]
        for size in sizes:
            torch.manual_seed(0)
            model.zero_grad()
            y = step(model, image(2, 2, *size))
        assert ("share" in model.plan(image(2, 2, *size)).reason) == (len(sizes) > 1)
        return [y, gradients(model)]

    assert_alike(last_step([(20, 24), (19, 21)]), last_step([(19, 21)]))
