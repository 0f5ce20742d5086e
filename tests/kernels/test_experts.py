"""Routing, gathering and groups: every pipeline, and the cases that have broken other libraries."""

import ctypes
import mmap

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.ir.dtypes import BF16
from tests.support.experts import ROUTINGS, moe, moe_arrays, routed
from tests.support.harness import ARCHS, PATHS, Data, assert_same, laid_out, poisoned, wide

TILE = {"swap": False, "tile_m": 64, "tile_n": 32, "cluster_m": 1, "cluster_n": 1, "stages": 2, "staging": 2048}
PLANS = {
    "cooperative": TILE | {"schedule": "cooperative", "warpgroups": 2, "tile_m": 128},
    "pingpong": TILE | {"schedule": "pingpong"},
    "clusters": TILE | {"schedule": "pingpong", "cluster_m": 2},
    "swapped": TILE | {"schedule": "cooperative", "warpgroups": 1, "swap": True, "tile_m": 16, "tile_n": 64},
    "multistage": TILE | {"schedule": "multistage", "warpgroups": 1, "staging": 0},
}
ENDS = np.array([0, 1, 150, 150, 171, 299], np.int32)  # of 330 rows


def grouped(x, w, b, ends):
    by = gw.groups(ends)
    return x @ w[by].T + b[by]


def gathered(x, w, b, ids):
    by = gw.route(ids, len(w))
    return by.dispatch(x) @ w[by].T + b[by]


def linear_experts(x, w, ids, weights):
    by = gw.route(ids, len(w))
    return by.combine(by.dispatch(x) @ w[by].T, weights)


def by_groups(x, w, b, ends):
    y = np.zeros((len(x), w.shape[1]))
    for e, rows in enumerate(map(slice, [0, *ends], ends)):
        y[rows] = wide(x[rows]) @ wide(w[e]).T + wide(b[e])
    return y


@pytest.mark.parametrize(("blocks", "experts", "dtype"), [(1, 3, np.int64), (3, 70, np.int32), (16, 2048, np.int64)])
def test_ids_are_sorted_stably(bench, data, blocks, experts, dtype):
    def sort(x, ids):
        by = gw.route(ids, experts)
        return by.dispatch(x), by.counts

    fused = bench.fuse(sort, plan={"phases": [{"blocks": blocks}, {}]})
    for tokens, routing in zip((1500, 1, 700, 77, 33, 5), ROUTINGS, strict=True):
        ids = routed(data, tokens, 3, experts, routing)
        ids = laid_out(np.where(ids == 2**32, -7, ids).astype(dtype) if dtype is np.int32 else ids, order="col")
        outs = poisoned((3 * tokens, 1), np.float32), poisoned((experts,), np.int32)
        bench.run(fused, (np.arange(1, tokens + 1, dtype=np.float32)[:, None], ids), outs)
        chosen = [(each, 1 + place // 3) for place, each in enumerate(ids.flat) if 0 <= each < experts]
        assert outs[0].ravel().tolist() == [token for _, token in sorted(chosen)] + [0] * (ids.size - len(chosen))
        assert_same(outs[1], np.bincount([each for each, _ in chosen], minlength=experts))


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_every_pipeline_groups_and_gathers(bench, data, plan):
    x, w, b = data.integers(330, 136), data.integers(6, 40, 136), data.integers(6, 40)
    x[299:] = np.nan
    assert_same(bench.check(grouped, x, w, b, ENDS, arch="sm_90", plan=plan), by_groups(x, w, b, ENDS))
    ids = routed(data, 150, 2, 6, "dropped")
    bench.check(gathered, x[:150], w, b, ids, exact=True, arch="sm_90", plan=plan | {"realign": "none"})


@pytest.mark.parametrize("options", PATHS)
def test_every_copy_gives_the_groups_gradients(bench, data, options):
    x, w, b, dy = data.integers(330, 72), data.integers(6, 40, 72), data.integers(6, 40), data.integers(330, 40)
    x[299:] = dy[299:] = np.nan
    dx, dw, db = bench.check(gw.vjp(grouped, ("x", "w", "b")), x, w, b, ENDS, keywords={"grad": dy}, **options)
    assert_same(dx, by_groups(dy, w.mT, np.zeros((6, 72)), ENDS))
    for e, rows in enumerate(map(slice, [0, *ENDS], ENDS)):
        assert_same(dw[e], wide(dy[rows]).T @ wide(x[rows]))
        assert_same(db[e], wide(dy[rows]).sum(0))


@pytest.mark.sample(1)
@pytest.mark.parametrize("schedule", ["cooperative", "pingpong", "multistage"])
def test_the_weights_gradients_gather_either_side_along_k(bench, data, schedule):
    """The gradient of `first` gathers its right side and that of `last` its left."""

    def layer(x, first, last, ids, weights):
        by = gw.route(ids, len(first))
        return by.combine(by.dispatch(x) @ first[by].T @ last[by].T, weights)

    x, dy, ids = data.normal(200, 136), data.normal(200, 200), routed(data, 200, 3, 3, "dropped")
    arguments = x, data.weight(3, 72, 136), data.weight(3, 200, 72), ids, data.normal(200, 3, dtype="fp32")
    options = {"arch": "sm_80" if schedule == "multistage" else "sm_90"}
    for name in ("first", "last"):
        gradient = gw.vjp(layer, name)
        plan = gw.vjp(gw.fuse(layer, **options), name).compile(*arguments, grad=dy).plan.choices
        for kernel in (each for phase in plan["phases"] for each in phase.get("kernels", [phase])):
            if "schedule" in kernel and "swap" not in kernel:
                kernel.clear()
                kernel.update(schedule=schedule, realign="none", stages=2)
        assert str(plan).count("'stages': 2}") == 1
        bench.check(gradient, *arguments, keywords={"grad": dy}, plan=plan, **options)


@pytest.mark.sample(2)
@pytest.mark.parametrize("arch", ARCHS)
def test_a_layer_takes_every_routing(bench, arch):
    for routing in ROUTINGS:
        bench.check(moe, *moe_arrays(Data(), routing=routing), arch=arch)


def test_reductions_masks_and_a_residual_go_with_groups(bench, data):
    def program(x, w, scale, c, ends):
        by = gw.groups(ends)
        h = x @ w[by].T * scale[by] + c
        return h, gw.packbits(h > 0), gw.logsumexp(h), gw.absmax(h), h.sum(0)

    bench.check(program, data.normal(330, 64), data.weight(6, 272, 64), data.normal(6), data.normal(330, 272), ENDS)


def test_any_layout_goes_with_groups(bench, data):
    x, w, b = data.integers(330, 39), data.integers(6, 21, 39), data.integers(6, 21)
    given = laid_out(x, order="col", pad=6), laid_out(w, step=2), laid_out(b, order="col"), laid_out(ENDS, step=3)
    for realign in ("none", "all"):
        y = bench.check(grouped, *given, plan={"realign": realign}, out_layout={"order": "col", "pad": 6})
        assert_same(y, by_groups(x, w, b, ENDS))


def test_fp8_experts(bench, data):
    def layer(x, w, scale, ids):
        by = gw.route(ids, len(w))
        return by.combine(by.dispatch(x).to("e4m3") @ w[by].T * scale[by])

    w, scale = data.normal(4, 48, 160, dtype="e4m3"), data.normal(4, 48, dtype="fp32")
    assert bench.check(layer, data.normal(50, 160), w, scale, routed(data, 50, 2, 4, "dropped")).dtype == BF16.numpy


def test_ends_that_make_no_sense_reach_no_other_memory(bench, data):
    x, w, b = data.integers(330, 136), data.integers(6, 40, 136), data.integers(6, 40)
    fused, ends = bench.fuse(grouped, plan=PLANS["pingpong"]), np.array([-5, 100, 20, 2**31 - 1, 300, 400], np.int32)
    y = poisoned((330, 40), np.float16)
    bench.run(fused, (x, w, b, ends), (y,))
    assert_same(y[:20], wide(x[:20]) @ wide(w[1]).T + wide(b[1]))
    with pytest.raises(gw.ArgumentError, match="must never fall"):
        gw.fuse(grouped)(x, w, b, ends)


# Three experts, which are 1, 10 and 100 times the identity.
EXPERTS = (np.array([1, 10, 100])[:, None, None] * np.eye(2)).astype(np.float16)
X = np.array([[1, 2], [3, 4]], np.float16)


@pytest.mark.parametrize(
    ("ids", "weights", "wanted"),
    [
        ([[0], [2]], [[1], [1]], [[1, 2], [300, 400]]),
        ([[1, -1], [-1, -1]], [[0.5, 0.5]] * 2, [[5, 10], [0, 0]]),
        ([[1, 3], [2**32, 3]], [[0.5, np.nan], [np.inf, np.nan]], [[5, 10], [0, 0]]),
        ([[1, 1], [1, 1]], [[0.25, 0.75]] * 2, [[10, 20], [30, 40]]),
    ],
)
def test_idle_dropped_and_repeated_ids(bench, ids, weights, wanted):
    given = np.array(ids)
    assert_same(bench.check(linear_experts, X, EXPERTS, given, np.array(weights, np.float32)), np.array(wanted))
    assert given.tolist() == ids


def test_an_idle_expert_and_a_dropped_row_of_nan_have_zero_gradients(bench):
    x, ids, ones = np.array([*X, [np.nan] * 2], np.float16), np.array([[0], [2], [-1]]), np.ones((3, 2), np.float16)
    arguments = x, EXPERTS, ids, np.ones((3, 1), np.float32)
    assert_same(bench.check(linear_experts, *arguments), np.array([[1, 2], [300, 400], [0, 0]]))
    dx, dw, d_weights = bench.check(gw.vjp(linear_experts, ("x", "w", "weights")), *arguments, keywords={"grad": ones})
    assert_same(dx, np.array([[1, 1], [100, 100], [0, 0]]))
    assert_same(dw, np.array([[[1, 2]] * 2, [[0, 0]] * 2, [[3, 4]] * 2]))
    assert_same(d_weights, np.array([[3], [700], [0]]))


def test_the_choices_are_added_in_fp32(bench):
    x, w = BF16.round(np.ones((1, 1))), BF16.round(np.array([256, 1, 1]).reshape(3, 1, 1))
    for order in ([0, 1, 2], [1, 0, 2], [2, 1, 0]):
        assert bench.check(linear_experts, x, w, np.array([order]), np.ones((1, 3), np.float32)).item() == 258


@pytest.mark.parametrize("copy", ["auto", "sync"])
def test_the_last_expert_may_start_at_2_to_the_31(bench, data, copy):
    """A corner of each of 65 experts of 4096 x 8192. The host touches no other page."""
    memory = np.frombuffer(mmap.mmap(-1, 2 * 65 * 4096 * 8192, flags=mmap.MAP_PRIVATE), np.float16)
    w = memory.reshape(65, 4096, 8192)[:, :16, :64]
    w[64], x, y = data.integers(16, 64), data.integers(3, 64), poisoned((3, 16), np.float16)
    bench.run(bench.fuse(linear_experts, copy=copy), (x, w, np.full((3, 1), 64), np.ones((3, 1), np.float32)), (y,))
    assert_same(y, wide(x) @ wide(w[64]).T)


@pytest.mark.parametrize("width", [64, 63], ids=["in place", "realigned"])
def test_a_decoding_step_reads_only_the_chosen_experts(data, width):
    """The others lie on pages that cannot be read."""
    memory, libc = mmap.mmap(-1, 4 * 16384), ctypes.CDLL(None)
    w = np.frombuffer(memory, np.float16).reshape(4, -1)[:, : 16 * width].reshape(4, 16, width)
    w[2], x = data.integers(16, width), data.integers(1, width)
    for idle in (0, 1, 3):
        assert libc.mprotect(w[idle].ctypes.data_as(ctypes.c_void_p), 16384, 0) == 0
    fused = gw.fuse(linear_experts, device="emulator", plan={"realign": "none" if width == 64 else "all"})
    assert_same(fused(x, w, np.array([[2, -1]]), np.ones((1, 2), np.float32)), wide(x) @ wide(w[2]).T)


def test_one_route_serves_any_number_of_tokens_and_none(bench):
    fused = bench.fuse(moe)
    for tokens in (40, 39, 38, 0):
        arrays = moe_arrays(Data(tokens), tokens=tokens)
        y = poisoned((tokens, 64), np.float16)
        bench.run(fused, arrays, (y,))
        np.testing.assert_allclose(wide(y), wide(gw.fuse(moe)(*arrays)), atol=4e-3)
    with pytest.raises(gw.ArgumentError, match="x has 37 rows, and its route has 38"):
        bench.run(fused, (Data().normal(37, 64), *moe_arrays(Data(), 38)[1:]), (poisoned((38, 64), np.float16),))


@pytest.mark.usefixtures("plans_only")
@pytest.mark.parametrize(("tokens", "kernels"), [(4, 4), (8192, 5)])
def test_a_layer_is_a_route_two_gemms_and_a_combination(tokens, kernels):
    up, down = gw.Spec((128, 768, 2048), "bf16"), gw.Spec((128, 2048, 768), "bf16")
    by_choice = (gw.Spec((tokens, 8), dtype) for dtype in ("int64", "fp32"))
    compiled = gw.fuse(moe).compile(gw.Spec((tokens, 2048), "bf16"), up, up, down, *by_choice)
    assert len(compiled.plan.kernels) == kernels and "copy gather" in compiled.explain()
