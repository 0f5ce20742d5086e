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
