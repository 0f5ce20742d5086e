"""A trace holds for any sizes that the function did not read, and lowering fixes those that kernels compile in."""

import pytest

import gemmweave as gw
from gemmweave.ir.shapes import Dim
from tests.support.harness import assert_same, graph_of, wide
from tests.support.tuned_programs import TUNED_WITH_A_STEP_TWICE, norm_twice


@pytest.mark.parametrize("device", ["auto", "emulator"])
def test_a_weights_gradient_is_traced_once_for_all_numbers_of_rows(data, device):
    traces = []

    @gw.fuse(device=device)
    def gradient(dz, h):
        traces.append(1)
        return dz.T @ h

    for rows in (16, 1, 40, 24, 0, 16):
        dz, h = data.integers(rows, 16), data.integers(rows, 24)
        assert_same(gradient(dz, h), wide(dz).T @ wide(h))
    assert len(traces) == 1
    with pytest.raises(gw.ProgramError, match="the inner sizes 5 and 6 differ"):
        gradient(data.integers(5, 16), data.integers(6, 24))


def test_what_is_written_twice_costs_what_it_does_once(plans_only):
    def once(x, gate, up, down):
        h = gw.rms_norm(x)
        return (gw.silu(h @ gate.T) * (h @ up.T)) @ down.T

    once.__name__ = norm_twice.__name__
    first, second = (gw.fuse(each).compile(*TUNED_WITH_A_STEP_TWICE[norm_twice]) for each in (once, norm_twice))
    assert first.source == second.source and first.explain() == second.explain()


def test_only_rows_and_batches_stay_run_time_sizes():
    fused = gw.fuse(lambda x, w, bias, gate: (x @ w.T + bias) * gate)
    graph = graph_of(fused, *(gw.Spec(shape, "fp16") for shape in [(3, 1, 8), (4, 8), (1, 4), (3, 7, 1)]))
    shapes = [tuple("any" if isinstance(size, Dim) else size for size in each.shape) for each in graph.arguments]
    assert shapes == [("any", "any", 8), (4, 8), (1, 4), ("any", "any", 1)]


def test_a_computed_values_rows_can_be_read(data):
    fused, w = gw.fuse(lambda x, w, c: x @ w.T * (x @ w.T + c).shape[0]), data.integers(3, 8)
    x = data.integers(1, 8)
    for rows in (2, 5, 1):
        assert_same(fused(x, w, data.integers(rows, 3)), wide(x) @ wide(w).T * rows)
