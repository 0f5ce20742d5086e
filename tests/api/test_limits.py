"""The limits in docs/python.md: past each comes a refusal before any compiling, and below it the program is planned."""

import pytest

import gemmweave as gw
from gemmweave.frontend import recorder
from gemmweave.transforms import temporaries

pytestmark = pytest.mark.usefixtures("plans_only")

X, W, W32 = gw.Spec((4096, 64), "fp16"), gw.Spec((64, 64), "fp16"), gw.Spec((64, 64), "fp32")
SWEEP = pytest.mark.sweep


def stack(x, weights):
    for w in weights:
        x = gw.relu(x @ w.to("fp16").T)
    return x


@pytest.mark.parametrize("most", [100, pytest.param(recorder.MOST_OPERATIONS, marks=SWEEP)])
def test_an_endless_loop_is_refused(monkeypatch, most):
    monkeypatch.setattr(recorder, "MOST_OPERATIONS", most)

    def endless(x):
        while True:
            x = gw.tanh(x)

    with pytest.raises(gw.UnsupportedError, match=f"more than {most} operations.*fuse the loop's body"):
        gw.fuse(endless).outputs(X)


@pytest.mark.parametrize("most", [4, pytest.param(temporaries.MOST_TEMPORARIES, marks=SWEEP)])
def test_the_most_temporaries(monkeypatch, most):
    monkeypatch.setattr(temporaries, "MOST_TEMPORARIES", most)
    assert len(gw.fuse(stack).compile(X, [W32] * most).plan.kernels) > most
    with pytest.raises(gw.UnsupportedError, match=f"stack needs more than {most} temporary arrays"):
        gw.fuse(stack).compile(X, [W32] * (most + 1))


def test_too_many_operands_are_refused_before_planning():
    with pytest.raises(gw.UnsupportedError, match="has 1025 operands and results, and a call takes 1024"):
        gw.fuse(lambda x, scales: sum(scales, x)).compile(X, [1.0] * 1023)


@SWEEP
def test_a_thousand_layers_are_planned():
    assert len(gw.fuse(stack).compile(X, [W] * 1000).plan.kernels) >= 1000 / 24


def test_a_step_with_too_many_matrices_says_so():
    fused = gw.fuse(lambda x, w, residuals: sum(residuals, x @ w.T))
    assert len(fused.compile(X, W, [X] * 12).plan.kernels) == 1
    with pytest.raises(gw.UnsupportedError, match="registers.*One step has 67 operands and results; move some"):
        fused.compile(X, W, [X] * 64)
