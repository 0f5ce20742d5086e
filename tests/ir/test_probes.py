"""The judge, where the errors of a matmul's terms are not independent."""

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.ir.accuracy import Precision, spacing
from gemmweave.ir.dtypes import BF16, FP16, TF32
from gemmweave.ir.tolerance import compare, estimates, judge
from gemmweave.tune import data as tuner_data
from tests.support.harness import Data, graph_of, wide
from tests.support.programs import chain_arrays, relu_chain


def tied(x, v, w):
    """A weight and then its transpose, which gather an error in `x @ v.T` into one column of the result."""
    return gw.relu(x @ v.T @ w.T) @ w


def given_twice(x, v, w, transposed):
    return gw.relu(x @ v.T @ w.T) @ transposed.T


def with_one_rounding_the_other_way(x, v, w, dtype):
    """`tied` in float64, but for the largest of each row of the first layer."""
    x, v, w = (wide(dtype.round(each)) for each in (x, v, w))
    exact = x @ v.T
    h = wide(dtype.round(exact))
    largest = np.arange(len(h)), np.abs(h).argmax(1)
    step = 2 ** np.floor(np.log2(spacing(exact[largest], dtype)))
    h[largest] += np.sign((exact - h)[largest]) * step
    return wide(dtype.round(np.maximum(h @ w.T, 0))) @ w


@pytest.mark.parametrize("dtype", [FP16, BF16, TF32], ids=str)
@pytest.mark.parametrize("program", [tied, given_twice])
def test_any_rounding_may_fall_the_other_way(program, dtype):
    data, precision = Data(dtype="fp32" if dtype is TF32 else dtype.name), Precision(tf32=dtype is TF32)
    x, v, w = data.normal(40, 24), data.weight(16, 24), data.weight(1024, 16)
    arguments = [x, v, w] if program is tied else [x, v, w, w.T.copy()]
    graph = graph_of(gw.fuse(program, tf32=precision.tf32), *arguments)
    right = with_one_rounding_the_other_way(x, v, w, dtype).astype(x.dtype)
    assert compare(right, estimates(graph, arguments, precision)[0], graph.outputs[0].dtype).mismatches > 0
    assert judge(graph, arguments, [right], precision).mismatches == 0

    wrong = right.copy()
    wrong[33, 7] += 4 * spacing(np.abs(wide(right[33])).max(), dtype)
    assert judge(graph, arguments, [wrong], precision).mismatches == 1


def test_the_tuner_probes_too():
    fused, values = gw.fuse(tied), [gw.Spec(shape, "fp16") for shape in ((200, 24), (16, 24), (1024, 16))]
    call = fused._calls(fused._traces.find(values), values)[0]
    blanks, (out,) = ([tuner_data.Blank.of(each) for each in own] for own in (call.values, call.outs))
    data, memory = tuner_data.Data(call.graph, blanks, [out], Precision(), scale=1), out.new_memory()
    result = out.view(memory)
    result[...] = with_one_rounding_the_other_way(*data.arguments(), FP16)
    (quick,) = data.expected
    assert compare(result[: len(quick.value)], quick, FP16).mismatches > 0 and data.is_right([memory])
    result[150, 7] += 4 * spacing(np.abs(wide(result[150])).max(), FP16)
    assert not data.is_right([memory])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("layers", "most"), [(1, 1), (2, 1), (3, 1.02), (6, 1.02)])
def test_independent_weights_gain_next_to_no_slack(layers, most, seed):
    data = Data(seed)
    arguments = chain_arrays(data, 30, data.random.integers(32, 200, layers + 1))
    graph = graph_of(gw.fuse(relu_chain), *arguments)
    (plain,), (probed,) = (estimates(graph, arguments, Precision(), probed) for probed in (False, True))
    assert (probed.slack >= plain.slack).all() and probed.slack.sum() <= most * plain.slack.sum()


def test_a_probe_that_overflows_excuses_nothing():
    x, one = np.array([[65504, 1]], np.float16), np.eye(2, dtype=np.float16)
    graph = graph_of(gw.fuse(tied), x, one, one)
    assert [judge(graph, [x, one, one], [each]).mismatches for each in (x, x / 2)] == [0, 2]
