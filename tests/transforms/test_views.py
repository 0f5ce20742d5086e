"""Views and concatenations of computed values move to the arguments, and change no result."""

import math
import random
from functools import reduce

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.ir.nodes import Apply
from gemmweave.ir.ops import sin
from tests.support.harness import as_tuple, assert_same, graph_of, wide
from tests.support.random_language import random_function
from tests.support.random_programs import seeds


def assert_near(results, wanted):
    """Two fp32 sums may round to neighbouring fp16 operands, which is what the tolerance is for."""
    for got, each in zip(as_tuple(results), wanted, strict=True):
        assert got.shape == each.shape
        np.testing.assert_allclose(got, each, rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_functions_mean_what_they_do_in_pytorch(first):
    for seed in range(first, first + 50):
        function, arrays, wanted = random_function(seed)
        assert_near(gw.fuse(function)(arrays), wanted)


@pytest.mark.parametrize("seed", seeds(9, 700))
def test_a_random_function_as_kernels(bench, seed):
    function, arrays, wanted = random_function(seed)
    assert_near(bench.check(function, arrays, arch=["sm_90", "sm_80", "sm_75"][seed % 3]), wanted)


def random_rearrangement(rng, shape):
    """A function that only moves and adds the elements of an array of this shape, so that its results are exact."""
    axis, other = rng.randrange(len(shape)), rng.randrange(len(shape))
    count, lead = math.prod(shape), (slice(None),) * axis
    first = rng.choice([each for each in range(1, count + 1) if count % each == 0] or [0])
    second = rng.choice([each for each in range(1, count + 1) if count // first % each == 0] or [3])
    part = slice(*(rng.choice([None, rng.randint(-4, 4)]) for _ in range(2)), rng.choice([None, 2, -1]))
    index, w = rng.randrange(max(shape[axis], 1)), rng.randint(1, 3)
    return rng.choice(
        [
            lambda h, _: h[(*lead, part)],
            lambda h, _: h[(*lead, index)] if len(shape) > 1 and count else h,
            lambda h, _: h[(*lead, None)],
            lambda h, _: h.reshape(first, second, count // max(first * second, 1)),
            lambda h, _: h.reshape(first, count // max(first, 1)),
            lambda h, _: h.reshape(math.prod(shape[:-1]), shape[-1]),
            lambda h, _: h.reshape(count),
            lambda h, _: h.swapaxes(axis, other),
            lambda h, _: np.broadcast_to(h, (2, *shape)),
            lambda h, _: np.concatenate([h, h * 2], -1),
            lambda h, _: np.stack([h + 1, h], -1),
            lambda h, _: h + h[..., :1] if shape[-1] else -h,
            lambda h, _: h.sum(-1, keepdims=True),
            lambda h, _: h.sum(-2, keepdims=True) if len(shape) > 1 else h,
            lambda h, ws: np.clip(h, -99, 99) @ ws[:w, : shape[-1]].T if shape[-1] <= 64 else h,
        ]
    )


def in_turn(steps):
    return lambda x, ws: reduce(lambda h, step: step(h, ws), steps, x).astype(np.float32)


@pytest.mark.parametrize("seed", seeds(4, 100))
def test_random_rearrangements_are_numpys(data, seed):
    rng, ws = random.Random(seed), data.integers(3, 64)
    for _ in range(100):
        x = data.integers(*rng.choices([1, 2, 3, 4], k=rng.randint(1, 3)))
        steps, wanted = [], wide(x)
        for _ in range(rng.randint(2, 5)):
            steps.append(random_rearrangement(rng, wanted.shape))
            wanted = steps[-1](wanted, wide(ws))
        assert_same(gw.fuse(in_turn(steps))(x, ws), wanted)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(1, 2, 4)[0][:, ::-1][1],
        lambda x: x.flatten()[::2].reshape(2, -1)[1],
        lambda x: x.sum(-2, keepdims=True)[:, 1:],
        lambda x: x[:0].reshape(-1, 2) * 2,
    ],
)
def test_views_of_a_split_axis_and_of_nothing(data, function):
    x = np.arange(8, dtype=np.float16).reshape(1, 4, 2)
    assert_same(gw.fuse(function)(x), function(wide(x)))


def specs(*shapes):
    return [gw.Spec(shape, "fp16") for shape in shapes]


def test_a_slice_and_a_concatenation_beside_a_matmul_are_slices_of_its_weight(plans_only):
    def joined(x, y, w, b):
        return gw.relu(gw.concat([x, y]) @ w.T + b)[:, 8:40:2]

    def apart(x, y, w, b):
        return gw.relu(x @ w[8:40:2, :32].T + y @ w[8:40:2, 32:].T + b[8:40:2])

    apart.__name__ = joined.__name__
    arguments = specs((999, 32), (999, 64), (48, 96), (48,))
    assert gw.fuse(joined).compile(*arguments).source == gw.fuse(apart).compile(*arguments).source


def test_an_encoding_is_one_left_operand_with_one_sine():
    def program(x, w):
        return gw.concat([x, *(wave(x * 2**power) for power in range(10) for wave in (gw.sin, gw.cos))]) @ w.T

    graph = graph_of(gw.fuse(program), *specs((99, 3), (64, 63)))
    assert len(graph.matmuls) == 1 and sum(isinstance(node, Apply) and node.op is sin for node in graph.nodes) == 1


def test_a_merge_of_arguments_that_are_not_contiguous_costs_no_copy(bench, data):
    def program(x, w, c):
        return x[:, 1:].reshape(-1, 16) @ w.T + c

    arrays = data.integers(3, 8, 16), data.integers(24, 16), data.integers(21, 24)
    assert_same(bench.check(program, *arrays), program(*map(wide, arrays)))
    assert len(bench.fuse(program).compile(*arrays).plan.kernels) == 1


def test_a_trace_holds_only_for_the_sizes_that_its_views_depend_on(data):
    def program(x, y, w, b):
        return (np.concatenate([x, y], -1) @ w.T + b)[:, 1:3].reshape(-1, 2)

    traces = []
    fused = gw.fuse(lambda *arrays: traces.append(1) or program(*arrays))
    for m, k, biases in [(5, 20, 4), (9, 20, 4), (9, 20, 1), (9, 24, 1)]:
        arrays = data.integers(m, k), data.integers(m, 40 - k), data.integers(4, 40), data.integers(biases)
        assert_same(fused(*arrays), program(*map(wide, arrays)))
    assert len(traces) == 3
    with pytest.raises(gw.ProgramError, match="the inner sizes 40 and 48 differ"):
        fused(*arrays[:2], data.integers(4, 48), arrays[3])


def test_a_slice_of_an_operand_that_may_broadcast_reads_only_its_rows(data):
    def program(x, c):
        return np.concatenate([x[:, : x.shape[0]] + c, x], -1)[1:3]

    fused = gw.fuse(program)
    for rows in (4, 1):
        arrays = data.integers(4, 20), data.integers(rows, 4)
        assert_same(fused(*arrays), program(*map(wide, arrays)))
