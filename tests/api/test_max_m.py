"""`compile(..., max_m=)` builds ahead all that later calls need."""

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.emulator import emulator
from gemmweave.runtime.device import Target
from tests.support.harness import assert_same, wide
from tests.support.programs import chain_specs, product


def counted(monkeypatch, target, method):
    """The kernels that this method is given from now on."""
    kernels, really = [], getattr(target, method)

    def counting(self, kernel, *rest):
        kernels.append(kernel)
        return really(self, kernel, *rest)

    monkeypatch.setattr(target, method, counting)
    return kernels


@pytest.mark.parametrize(("example", "max_m"), [(1, 300), (200, 129), (40, np.int64(65))])
def test_no_m_up_to_it_compiles_anything(plans_only, monkeypatch, example, max_m):
    fused, widths = gw.fuse(product), [256, 512]
    fused.compile(*chain_specs(example, widths), max_m=max_m)
    compiled = counted(monkeypatch, Target, "compile")
    for m in range(1, max_m + 1):
        fused.compile(*chain_specs(m, widths))
    assert not compiled
    fused.compile(*chain_specs(1 << 20, widths))
    assert compiled


@pytest.mark.parametrize(
    "function",
    [lambda x, w, c: x @ w.T + c, lambda x, w, c: gw.rms_norm(x), lambda x, w, c: gw.softmax(x) @ (w * 2).T],
    ids=["residual", "rows", "phases"],
)
def test_one_row_is_refused_as_an_example_where_it_could_be_broadcast(plans_only, monkeypatch, function):
    def specs(m):
        return [gw.Spec(shape, "fp16") for shape in ((m, 16), (16, 16), (m, 16))]

    fused = gw.fuse(function)
    with pytest.raises(gw.ArgumentError, match="max_m needs an example of 2 rows or more"):
        fused.compile(*specs(1), max_m=40)
    fused.compile(*specs(2), max_m=40)
    compiled = counted(monkeypatch, Target, "compile")
    for m in (1, 3, 40):
        fused.compile(*specs(m))
    assert not compiled


def test_calls_find_their_kernels_loaded(monkeypatch, data):
    x, w = data.integers(70, 32), data.integers(24, 32)
    compiled = gw.fuse(product, device="emulator").compile(x[:20], w, max_m=70)
    built, loaded = (counted(monkeypatch, type(emulator()), method) for method in ("compile", "function"))
    for m in range(1, 71):
        assert_same(compiled(x[:m], w), wide(x[:m]) @ wide(w).T)
    assert not built and not loaded


@pytest.mark.parametrize("max_m", [0, -1, 1 << 31, 64.0, "64", [64]], ids=repr)
def test_a_bad_value_is_named(plans_only, max_m):
    with pytest.raises(gw.ArgumentError, match="max_m is .*; give a number of rows from 1 to"):
        gw.fuse(product).compile(*chain_specs(8, [16, 16]), max_m=max_m)


def test_a_parameter_of_that_name_stays_the_programs(plans_only):
    fused = gw.fuse(lambda x, w, max_m: gw.minimum(x @ w.T, max_m))
    assert "max_m" in fused.compile(*chain_specs(8, [16, 16]), max_m=0.5).explain()
