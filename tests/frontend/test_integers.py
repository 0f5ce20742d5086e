"""Arithmetic on integers beyond 2^24 gives NumPy's result, or is refused."""

import random
from contextlib import suppress

import numpy as np
import pytest

import gemmweave as gw

EDGE = 1 << 24
IDS = np.array([[0, 1, -3, 7, EDGE - 1, EDGE, EDGE + 1, -EDGE - 1, (1 << 40) + 1, 1 << 40, 4097, 2 * EDGE + 1]])
OTHERS = IDS[:, ::-1].copy()
ONES = np.ones(IDS.shape, np.float32)
INEXACT = "exact only up to 2\\^24"


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: x * ((a + 1) == b),
        lambda x, a, b: x * (a + -b),
        lambda x, a, b: x * (a - (EDGE - 1)),
        lambda x, a, b: x * (a * 2 < b * 2),
        lambda x, a, b: x * (gw.maximum(a, 0) == EDGE),
        lambda x, a, b: x * (a.amax(-1, keepdims=True) == b),
        lambda x, a, b: a.argmax(-1),
        lambda x, a, b: x.argmax(-1) * (EDGE // 4),
        lambda x, a, b: x.to("int32") + 1,
        lambda x, a, b: gw.where(x > 0, abs(a), 0),
        lambda x, a, b: gw.relu(a),
        lambda x, a, b: np.square(a),
        lambda x, a, b: a.clamp(min=0),
        lambda x, a, b: a.relu6(),
        lambda x, a, b: (a + 1).detach(),
        lambda x, a, b: x * (a.clip(0) == b),
        lambda x, a, b: a.sum(-1) == 8 * EDGE,
        lambda x, a, b: a.sum(0) == 1,
        lambda x, a, b: a.sum(-1).bool(),
        lambda x, a, b: a.sum(),
        lambda x, a, b: a.amin(-1),
        lambda x, a, b: gw.topk(a, 2).values,
        lambda x, a, b: gw.topk(a, 2).values == b[:, :2],
        lambda x, a, b: a.gather(-1, b[:, :1]),
        lambda x, a, b: gw.concat([abs(a), b]).T,
        lambda x, a, b: gw.route(a.sum(-1), 4).counts,
    ],
)
def test_what_large_integers_would_break_is_refused(function):
    with pytest.raises(gw.ProgramError, match=INEXACT):
        gw.fuse(function)(ONES, IDS, OTHERS)


@pytest.mark.parametrize("device", ["auto", "emulator"])
def test_an_int_argument_is_never_rounded_beside_integers(device):
    fused = gw.fuse(lambda x, ids, n: x * (ids == n), device=device)
    for n in (7.0, 7, -3, 4097):
        np.testing.assert_array_equal(fused(ONES, IDS, n), n == IDS)
    with pytest.raises(gw.ProgramError, match=INEXACT):
        fused(ONES, IDS, EDGE + 1)


def test_random_comparisons_are_exact_or_refused():
    def expression(rng, depth, a, b):
        if depth == 0:
            return rng.choice([a, a, b])
        value = expression(rng, depth - 1, a, b)
        other = rng.choice([1, -2, 3, 4097, 1, 7, EDGE // 4, EDGE - 1, EDGE, b])
        return rng.choice([np.add, np.subtract, np.maximum, np.minimum, lambda v, _: v * 3])(value, other)

    def program(seed):
        def function(x, a, b):
            rng = random.Random(seed)
            value = expression(rng, rng.randint(0, 3), a, b)
            return x * rng.choice([np.equal, np.less])(value, rng.choice([0, 8, EDGE // 2, EDGE - 1, EDGE]))

        return function

    accepted = 0
    for function in map(program, range(300)):
        with suppress(gw.ProgramError):
            np.testing.assert_array_equal(gw.fuse(function)(ONES, IDS, OTHERS), function(ONES, IDS, OTHERS))
            accepted += 1
    assert accepted > 100


@pytest.mark.parametrize("function", [lambda a, b: 2**a, lambda a, b: (a + 1) @ (b + 1).T])
def test_powers_and_products_of_integers_are_refused(function):
    with pytest.raises(gw.ProgramError, match="would not be exact"):
        gw.fuse(function)(IDS, OTHERS)


X, W = np.ones((2, 8), np.float16), np.ones((3, 8), np.float16)
SCORES = np.tile(np.arange(3002, dtype=np.float32), (2, 1))  # its last index, 3001, is no fp16


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda ids, n: abs(-ids[:, :1]), 3001),
        (lambda ids, n: gw.relu(ids[:, :1]), 3001),
        (lambda ids, n: np.square(ids[:, :1]), 3001**2),
        (lambda ids, n: ids[:, :1].clamp(min=0), 3001),
        (lambda ids, n: ids.sum(-1, keepdims=True), 6001),
        (lambda ids, n: ids.amax(-1, keepdims=True), 3001),
        (lambda ids, n: ids.gather(-1, ids[:, :1] - 3001), 3001),
        (lambda ids, n: ids[:, :1] + n, 3003),
    ],
)
def test_arithmetic_on_indices_stays_exact_beside_a_matmul(function, wanted):
    fused = gw.fuse(lambda x, w, scores, n: gw.where(x @ w.T > 0, function(gw.topk(scores, 2).indices, n), 0))
    np.testing.assert_array_equal(fused(X, W, SCORES, 2), np.full((2, 3), wanted, np.int64), strict=True)


def test_a_number_decides_anew_whether_the_result_is_an_integer():
    fused = gw.fuse(lambda s, n: s.argmax(-1, keepdims=True) + gw.where(s[:, :1] == 0, n, 0))
    assert [(y.dtype, y[0, 0]) for y in (fused(SCORES, 2), fused(SCORES, 0.5))] == [("int64", 3003), ("f4", 3001.5)]


def test_a_count_is_not_rounded_to_16_bits():
    fused = gw.fuse(lambda x, w, scores: gw.where(x @ w.T > 0, (scores > 0).sum(-1, keepdims=True), 0))
    assert fused(X, W, SCORES).tolist() == [[3001] * 3] * 2


def test_a_sum_of_integers_may_meet_a_float():
    pooled = gw.fuse(lambda x, mask: (x * mask).sum(-1) / mask.sum(-1).clamp(min=1))
    assert pooled(3 * ONES, np.ones_like(IDS)).tolist() == [3]
