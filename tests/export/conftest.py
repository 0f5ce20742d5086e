from functools import partial

import pytest
from projects import ExportBench, needs_nvcc, needs_onednn

from gemmweave.ir import ops, tolerance


def with_onednns_gelu(slack, node, value, inputs, fast_accum):
    """It adds 1 to erf or tanh, so its error goes by the size of x, as docs/export.md states."""
    cancels = getattr(node, "op", None) in (ops.gelu_erf, ops.gelu_tanh)
    return slack(node, value, inputs, fast_accum) + (2**-21 * abs(inputs[0].value) if cancels else 0)


@pytest.fixture(
    params=[pytest.param("onednn", marks=needs_onednn), pytest.param("cuda", marks=[pytest.mark.gpu, needs_nvcc])]
)
def exports(request, tmp_path, monkeypatch):
    """Every test that takes this runs a oneDNN export on the CPU, and a CUDA export on the GPU."""
    if request.param == "onednn":
        monkeypatch.setattr(tolerance, "_slack", partial(with_onednns_gelu, tolerance._slack))
    return ExportBench(request.param, tmp_path)
