"""Norms of the rows whose statistics fp32 gets wrong most easily: constant ones, large means and outliers."""

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.ir.tolerance import judge
from tests.support.harness import FUSED, graph_of
from tests.support.norms import (
    CONSTANTS,
    EPS,
    after_a_matmul,
    arguments_for,
    assert_accurate,
    constant_rows,
    difficult_rows,
)

pytestmark = pytest.mark.sample(None)

CUT = {"cuts": [1]}  # the norm gets a rows kernel


KERNELS = [
    *(pytest.param(width, {"plan": CUT}, id=f"rows-{width}") for width in (3, 96, 1001, 12288)),
    pytest.param(1000, {"plan": CUT | {"kernels": [{}, {"lanes": 4}]}}, id="rows-few-lanes"),
    *(pytest.param(width, {"plan": FUSED}, id=f"chain-{width}") for width in (7, 96, 250)),
    pytest.param(96, {"plan": FUSED, "arch": "sm_75"}, id="chain-sm_75"),
]


@pytest.mark.parametrize(("width", "options"), KERNELS)
def test_constant_rows_give_zero(bench, width, options):
    assert not bench.check(after_a_matmul, *arguments_for(constant_rows(width)), **options).any()


@pytest.mark.parametrize(("width", "options"), KERNELS)
def test_large_means_and_outliers_cost_no_digits(bench, width, options):
    rows = difficult_rows(width)
    assert_accurate(bench.check(after_a_matmul, *arguments_for(rows), **options), rows)


@pytest.mark.parametrize("plan", [FUSED, CUT], ids=["chain", "rows"])
def test_a_constant_row_of_products_gives_zero(bench, plan):
    """Fused with the subtraction of the mean, a product would keep the digits that the mean has lost."""

    def program(rows, x, w, scale):
        return gw.layer_norm(rows * scale, eps=EPS).to("fp32"), x @ w.T

    y, _ = bench.check(program, *arguments_for(constant_rows(96)[len(CONSTANTS) :]), 1.1, plan=plan)
    assert not y.any()


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("width", [3, 96, 12288])
def test_numpys_meaning(width, order):
    def normed(rows):
        return gw.fuse(after_a_matmul)(*arguments_for(np.asarray(rows, order=order)))

    assert not normed(constant_rows(width)).any()
    assert_accurate(normed(difficult_rows(width)), difficult_rows(width))


def test_the_check_refuses_a_constant_row_that_is_not_zero():
    arguments = arguments_for(np.full((1, 96), 3.3, np.float32))
    fused = gw.fuse(lambda rows, x, w: (gw.layer_norm(rows, eps=EPS).to("fp32"), x @ w.T))
    y, zeros = fused(*arguments)
    assert [judge(graph_of(fused, *arguments), arguments, [y + off, zeros]).mismatches for off in (0, 1e-3)] == [0, 96]
