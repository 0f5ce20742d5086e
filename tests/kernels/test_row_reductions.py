"""Reductions along a row: whole in a chain or a rows kernel, and tile by tile in a GEMM. Also the cross-entropy."""

import math
import re

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.partition import plan as plans
from tests.support.harness import ARCHS, FUSED, laid_out, wide

INF, NAN = np.inf, np.nan


def reductions(h):
    return h.sum(-1, keepdims=True), h.amax(-1), h.amin(-1), h.argmax(-1)


@pytest.mark.parametrize(
    ("arch", "width", "plan"),
    [
        ("sm_90", 37, FUSED),
        ("sm_75", 64, FUSED),
        ("sm_90", 700, {}),
        ("sm_90", 700, {"split_k": 2}),
        ("sm_80", 321, {}),
    ],
)
def test_reductions_of_a_product_with_many_ties(bench, data, arch, width, plan):
    x, w = data.integers(2, 70, 256, density=0.05), data.integers(width, 256)
    *_, ids = bench.check(lambda x, w: reductions(x @ w.T - 99), x, w, exact=True, arch=arch, plan=plan)
    np.testing.assert_array_equal(ids, (wide(x) @ wide(w).T).argmax(-1))


SPECIAL = np.array(
    [
        [1, 3, 3, -2, 0],
        [-INF, 2, -INF, -INF, -INF],
        [-INF, -INF, -INF, -INF, -INF],
        [1, INF, 2, INF, 0],
        [1, 5, NAN, 2, NAN],
        [3e38, -3e38, 3e38, 0, 0],
    ],
    np.float32,
)


@pytest.mark.parametrize(
    ("width", "multiplies", "plan"),
    [(5, True, FUSED), (300, True, {}), (5, False, {"lanes": 4}), (1100, False, {"lanes": 128})],
)
def test_rows_with_infinities_and_nan_are_as_in_pytorch(bench, torch, width, multiplies, plan):
    def program(rows, x, w):
        h = rows + x @ w.T if multiplies else rows
        whole = (gw.softmax(h).float(), gw.log_softmax(h).float(), *gw.topk(h, 3)) if width != 300 else ()
        return gw.logsumexp(h), h.amax(-1), h.argmax(-1), *whole

    rows = np.full((len(SPECIAL), width), -INF, np.float32)
    rows[:, np.linspace(0, width - 1, 5).astype(int)] = SPECIAL
    arrays, h = (rows, np.zeros((len(rows), 16), np.float16), np.zeros((width, 16), np.float16)), torch.tensor(rows)
    ordered = h.sort(descending=True, stable=True)
    wanted = (
        h.logsumexp(-1),
        h.amax(-1),
        h.argmax(-1),
        h.softmax(-1),
        h.log_softmax(-1),
        *(each[:, :3] for each in ordered),
    )
    on_the_host = gw.fuse(program)(*arrays)
    outs = tuple(np.zeros_like(each) for each in on_the_host)
    bench.run(bench.fuse(program, plan=plan), arrays, outs)
    for results in (on_the_host, outs):
        for got, each in zip(results, wanted, strict=False):
            np.testing.assert_allclose(got, each.numpy(), rtol=1e-5)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_softmax_between_two_layers_is_one_kernel(bench, data, arch):
    def program(x, w, v):
        h = x @ w.T
        return gw.softmax(h) @ v.T + gw.logsumexp(h, keepdims=True)

    bench.check(program, data.normal(150, 32), data.normal(50, 32), data.weight(24, 50), arch=arch, plan=FUSED)


@pytest.mark.parametrize("dtype", ["bool", "int32", "int64"])
def test_integers_and_bools_are_read_and_written_by_every_family(bench, data, dtype):
    def program(x, w, v, matrix, column, row):
        h = x @ w.T * matrix + column + row
        return h.to(dtype), (h @ v.T).to(dtype), (matrix * row - 1.5).to(dtype)

    shapes = (40, 24), (40, 1), (24,)
    integers = [data.random.integers(-3, 4, shape).astype(dtype) for shape in shapes]
    for cuts in ([], [1, 2]):
        arrays = data.integers(40, 16), data.integers(24, 16), data.integers(8, 24), *integers
        bench.check(program, *arrays, exact=True, plan={"cuts": cuts})


def test_a_cast_to_an_integer_truncates_and_saturates(bench):
    values = np.array([[2.7, -2.7, NAN, INF, -INF, 3e9, -0.0, 1e19]], np.float32)
    outs = np.zeros((1, 8), np.int32), np.zeros((1, 8), np.int64)
    bench.run(bench.fuse(lambda x: (x.int(), x.long())), [values], outs)
    assert outs[0].tolist() == [[2, -2, 0, 2**31 - 1, -(2**31), 2**31 - 1, 0, 2**31 - 1]]
    assert outs[1].tolist() == [[2, -2, 0, 2**63 - 1, -(2**63), 3_000_000_000, 0, 2**63 - 1]]
    assert [each.tolist() for each in gw.fuse(lambda x: (x.int(), x.long()))(values)] == [
        each.tolist() for each in outs
    ]


def loss(h, w, labels, reduction="mean", cap=None, smoothing=None):
    logits = h @ w.T if cap is None else cap * gw.tanh(h @ w.T / cap)
    return gw.cross_entropy(
        logits, labels, reduction=reduction, label_smoothing=0.0 if smoothing is None else smoothing
    )


def half(values):
    return np.array(values, np.float16)


H, W, LN2 = half([[1], [2], [3]]), half([[0], [0]]), math.log(2)
LOSSES = {
    "the mean": ((H, W, [-100, 0, 1]), LN2),
    "unreduced": ((H, W, [-100, 0, 1], "none"), [0, LN2, LN2]),
    "the mean of none": ((H, W, [-100] * 3), NAN),
    "the sum of none": ((H, W, [-100] * 3, "sum"), 0),
    "labels out of range": ((H, W, [2, -1, 2**40], "none"), [NAN] * 3),
    "padding never enters": ((H[:1], half([[-20]] * 129), [5], "none"), [4.859812]),
    "nor in a last tile": ((H[:1], half([[-20]] * 300), [299], "none"), [math.log(300)]),
    "nor under a soft cap": ((H[:1], half([[0]] * 3), [1], "none", 30.0), [1.098612]),
    "logits stay fp32": ((half([[256]]), half([[256], [255]]), [1], "none"), [256]),
    "many rows": ((half([[2**15], *[[1]] * 1024, [-(2**15)]]), W, [0] * 1026, "sum"), 1026 * LN2),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_cross_entropy_with_a_known_value(bench, name):
    (h, w, labels, *options), wanted = LOSSES[name]
    got = bench.check(loss, h, w, np.array(labels, np.int64), *options)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, wanted, rtol=1e-6)


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_a_smoothed_cross_entropy_of_many_classes_is_pytorchs(bench, data, torch, arch):
    h, w, labels = data.normal(3, 50, 32), data.normal(777, 32), data.random.integers(-1, 777, (3, 50), np.int32)
    labels[labels % 5 == 4] = -100
    logits, flat = torch.tensor(wide(h) @ wide(w).T).view(-1, 777), torch.tensor(labels).long().view(-1)
    wanted = torch.nn.functional.cross_entropy(logits, flat, label_smoothing=0.1)
    assert bench.check(loss, h, w, labels, "mean", None, 0.1, arch=arch) == pytest.approx(float(wanted), rel=1e-5)


@pytest.mark.parametrize(
    ("batch", "rows", "layout"), [(2, 300, {}), (5, 100, {}), (2, 300, {"order": "col", "pad": 4})]
)
def test_wide_rows_are_reduced_in_rounds(bench, data, monkeypatch, batch, rows, layout):
    monkeypatch.setattr(plans, "MOST_PARTIAL_BYTES", 1)
    x, w = laid_out(data.integers(batch, rows, 16), **layout), data.integers(batch, 1500, 16)
    bias, scale = data.integers(1500), data.integers(batch, rows, 1)

    def program(x, w, bias, scale):
        logits = (x @ w.mT + bias) * scale
        return logits.amax(-1), logits.argmax(-1)

    bench.check(program, x, w, bias, scale, exact=True)
    assert bench.fuse(program).compile(x, w, bias, scale).plan.round_rows == 256


@pytest.mark.usefixtures("plans_only")
@pytest.mark.parametrize("leading", [(1 << 20,), (4096, 256)])
def test_a_loss_has_bounded_scratch(leading):
    specs = gw.Spec((*leading, 2048), "bf16"), gw.Spec((128256, 2048), "bf16"), gw.Spec(leading, "int64")
    compiled = gw.fuse(lambda h, w, labels: gw.cross_entropy(h @ w.T, labels), recompute="all").compile(*specs)
    forward, _, backward = compiled.explain(backward=True).partition("Backward: ")
    for text, most in ((compiled.explain(), 140e6), (forward, 140e6), (backward, 256e6)):
        assert max(map(int, re.findall(r"(\d+) bytes of workspace", text))) < most
