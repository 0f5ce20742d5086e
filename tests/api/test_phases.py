"""Programs of several phases are called, compiled, pinned and copied as any other."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import gemmweave as gw
from tests.support.harness import assert_same, wide


def scaled(x, w, scale=2.0):
    return x @ (w * scale).T


def centered(x, w):
    h = x @ w.T
    return h, h * 4 - h.sum(0)


PHASED = {
    "computed factors over rows": (lambda x, w: (x @ w.T).T @ (x * 2), 3),
    "a sum over the rows goes on": (lambda x, w: (x @ w.T) - (x @ w.T).sum(0), 2),
    "both operands are products": (lambda x, w: (x @ w.T) @ (w @ w.T), 2),
    "a wide concatenation": (lambda x, w: np.concatenate([x @ w.T, x, x @ w.T], -1), 2),
    "a total": (lambda x, w: (x @ w.T).sum() * 2, 2),
}


@pytest.mark.parametrize("name", PHASED)
def test_what_needs_an_array_of_its_own_gets_a_phase(bench, data, name):
    (function, count), arrays = PHASED[name], (data.integers(21, 8), data.integers(20, 8))
    assert_same(bench.check(function, *arrays), np.asarray(function(*map(wide, arrays))))
    assert len(bench.fuse(function).compile(*arrays).plan.choices["phases"]) == count


def test_nothing_is_multiplied_twice(plans_only):
    plan = gw.fuse(centered).compile(gw.Spec((99, 64), "fp16"), gw.Spec((32, 64), "fp16")).plan
    assert [len(each.problem.graph.matmuls) for each in plan.phases] == [1, 0]


def test_a_temporary_is_freed_after_its_last_use(data):
    x, w = data.normal(4096, 32), data.weight(32, 32)

    def peak_bytes(layers):
        @gw.fuse
        def whitened(x, w):
            for _ in range(layers):
                x = (x @ w.T - (x @ w.T).mean(0)).to("fp16")
            return x

        whitened(x, w)
        tracemalloc.start()
        whitened(x, w)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    assert peak_bytes(12) < peak_bytes(4) + x.nbytes


def test_later_calls_of_any_size_reach_the_phases_from_c(data, monkeypatch):
    fused, w = gw.fuse(scaled, device="emulator"), data.integers(16, 8)
    fused(data.integers(9, 8), w, 2.0)
    monkeypatch.setattr(fused, "_call_slowly", None)
    for m, scale in [(9, 3.0), (30, -1.0), (0, 1.0)]:
        x, out = data.integers(m, 8), np.zeros((m, 16), np.float16)
        assert_same(fused(x, w, scale), wide(x) @ wide(w).T * scale)
        assert fused(x, w, scale, out=out) is out
        assert_same(out, wide(x) @ wide(w).T * scale)


@pytest.mark.parametrize("device", ["auto", "emulator"])
def test_an_out_that_an_early_phase_writes_is_checked_before_any_runs(data, device):
    fused, x, w = gw.fuse(centered, device=device), data.integers(8, 8), data.integers(8, 8)
    outs, before = (np.zeros((8, 8), np.float16), np.zeros((8, 8), np.float16)), x.copy()
    for _ in range(2):
        with pytest.raises(gw.ArgumentError, match=r"out\[0\] overlaps x"):
            fused(x, w, out=(x, outs[1]))
        with pytest.raises(gw.ArgumentError, match=r"out\[1\] is fp16 of shape \(4, 8\)"):
            fused(x, w, out=(outs[0], outs[1][:4]))
        assert np.array_equal(x, before) and not outs[0].any()
        for got, wanted in zip(fused(x, w, out=outs), centered(wide(x), wide(w)), strict=True):
            assert_same(got, wanted)
        outs[0][:] = 0


def test_a_compiled_program_of_phases(data, tmp_path):
    x, w = data.integers(40, 16), data.integers(24, 16)
    compiled = gw.fuse(scaled, device="emulator").compile(x, w)
    assert isinstance(compiled, gw.Compiled) and isinstance(compiled.plan, gw.Plan) and len(compiled.plan.kernels) == 2
    assert "runs in 2 phases" in compiled.explain() and "temporary0 = w * scale" in compiled.explain()
    assert gw.fuse(scaled, device="emulator", plan=compiled.plan.choices).compile(x, w).source == compiled.source
    for twin in (compiled, copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert_same(twin(x, w), 2 * wide(x) @ wide(w).T)
    assert [each.m for each in compiled.tune(m=33, budget=0.5, quiet=True).tunings] == [33]
    with pytest.raises(gw.UnsupportedError, match="has 2 phases, which an export for oneDNN cannot hold"):
        compiled.export(tmp_path / "project", "onednn")


def test_max_m_leaves_out_a_phase_that_makes_a_weight(plans_only):
    compiled = gw.fuse(scaled).compile(gw.Spec((4, 64), "fp16"), gw.Spec((5000, 64), "fp16"), max_m=300)
    assert [each.call.rows_per_m for each in compiled._phases] == [0, 1]


def test_max_m_is_refused_where_every_phase_has_a_fixed_m(plans_only):
    with pytest.raises(gw.ArgumentError, match=r"M cannot change in .*mean\(0\)"):
        gw.fuse(lambda x, w: (x @ w.T).mean(0)).compile(gw.Spec((4, 64), "fp16"), gw.Spec((8, 64), "fp16"), max_m=9)


def test_compile_checks_out_and_plans_for_its_layout(plans_only, data):
    fused, x, w = gw.fuse(scaled), data.integers(40, 16), data.integers(24, 16)
    with pytest.raises(gw.ArgumentError, match=r"out is fp16 of shape \(3, 3\)"):
        fused.compile(x, w, out=np.ones((3, 3), np.float16))
    compiled = fused.compile(x, w, out=np.ones((24, 40), np.float16).T)
    for each in (compiled, copy.deepcopy(compiled)):
        problem = each.plan.problem
        assert problem.layouts[problem.graph.outputs[0]].order == "col"


def test_results_are_of_the_first_arrays_library(torch, data):
    fused, x, w = gw.fuse(lambda w, x: scaled(x, w)), data.integers(40, 16), data.integers(24, 16)
    assert isinstance(fused(torch.from_numpy(w), x), torch.Tensor)
    assert_same(fused(w, torch.from_numpy(x)), 2 * wide(x) @ wide(w).T)
    assert isinstance(fused(w, torch.from_numpy(x)), np.ndarray)
