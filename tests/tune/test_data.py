"""The tuner's own arrays, and how it judges results on them."""

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.ir.accuracy import Precision
from gemmweave.ir.meaning import evaluate
from gemmweave.ir.tolerance import estimates
from gemmweave.tune import data as tuner_data

SUMS = {
    "columns": lambda x, w: (x @ w.T).sum(-2),
    "everything": lambda x, w: (x @ w.T).sum(),
    "gradients": lambda x, w: gw.vjp(lambda x, w: gw.gelu(x @ w.T), ("x", "w")).__wrapped__(x, w, grad=x),
}


@pytest.mark.parametrize("rows", [67, 68, 134, 300])
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_of_rows_that_repeat_is_judged_by_one_period(name, rows, monkeypatch):
    monkeypatch.setattr(tuner_data, "SUM_PERIOD", 67)
    fused, values = gw.fuse(SUMS[name]), [gw.Spec((2, rows, 16), "bf16"), gw.Spec((16, 16), "bf16")]
    call = fused._calls(fused._traces.find(values), values)[0]
    blanks, outs = ([tuner_data.Blank.of(each) for each in own] for own in (call.values, call.outs))
    data = tuner_data.Data(call.graph, blanks, outs, fused._options.precision, scale=1)

    def is_right(arguments):
        memories = [out.new_memory() for out in outs]
        for out, memory, result in zip(outs, memories, evaluate(call.graph, arguments), strict=True):
            out.view(memory)[...] = result
        return data.is_right(memories)

    x, w = data.arguments()
    assert (x[:, 67:] == x[:, :-67]).all() and is_right([x, w])
    for output, own, whole in zip(
        call.graph.outputs, data.expected, estimates(call.graph, [x, w], Precision()), strict=True
    ):
        if not output.has_rows:
            np.testing.assert_allclose(own.value, whole.value, rtol=1e-9, atol=1e-9)
    without_a_strip = x.copy()
    without_a_strip[1, -16:] = 0
    assert not is_right([without_a_strip, w])
