"""What `gw.route` and `gw.groups` mean, and what they refuse."""

import numpy as np
import pytest

import gemmweave as gw
from tests.support.experts import moe, moe_arrays
from tests.support.harness import Data, assert_same, wide

DATA = Data()
X, W, B = DATA.integers(6, 8), DATA.integers(3, 8, 8), DATA.integers(3, 8)
IDS, ENDS = np.array([[2], [0], [1], [0], [7], [2]]), np.array([2, 2, 5])
EXPERT = np.array([0, 0, 2, 2, 2])  # of each row before the last end


def on_groups(function):
    return gw.fuse(lambda x, w, b, ends: function(x, w, b, gw.groups(ends)))(X, W, B, ENDS)


def on_a_route(function):
    return gw.fuse(lambda x, w, b, ids: function(x, w, b, gw.route(ids, 3), ids))(X, W, B, IDS)


def test_rows_past_the_last_end_are_zero_whatever_the_epilogue():
    y, sums, columns = on_groups(lambda x, w, b, by: (h := x @ w[by].T + b[by] + x + 1, h.sum(-1), h.T))
    wanted = np.einsum("rk,rnk->rn", wide(X[:5]), wide(W[EXPERT])) + wide(B[EXPERT]) + wide(X[:5]) + 1
    wanted = np.concatenate([wanted, np.zeros((1, 8))])
    for got, own in ((y, wanted), (sums, wanted.sum(-1)), (columns, wanted.T)):
        assert_same(got, own)


def test_a_view_may_come_before_or_after_the_index():
    views = on_groups(
        lambda x, w, b, by: [x @ each.T for each in (w[:, :4][by], w[by][:4], w[by, :4], w[by].T[:, :4].T)]
    )
    for each in views:
        assert_same(each, wide(on_groups(lambda x, w, b, by: x @ w[by].T))[:, :4])


def test_a_slice_of_grouped_rows_keeps_each_rows_group():
    whole = wide(on_groups(lambda x, w, b, by: x @ w[by].T + b[by]))
    assert_same(on_groups(lambda x, w, b, by: (x @ w[by].T + b[by])[1:4]), whole[1:4])


def test_the_router_a_shared_expert_and_a_balancing_loss_are_one_function():
    def block(x, router, gate, up, down, shared):
        scores = gw.softmax(x @ router.T)
        weights, ids = gw.topk(scores, 2)
        by = gw.route(ids, len(gate))
        loss = (scores.mean(0) * by.counts).sum()
        return moe(x, gate, up, down, ids, weights) + x @ shared.T, by.counts, loss, ids, weights.to("fp32")

    (x, *experts, _, _), router, shared = moe_arrays(DATA), DATA.weight(5, 64), DATA.weight(64, 64)
    y, counts, loss, ids, weights = gw.fuse(block)(x, router, *experts, shared)
    np.testing.assert_allclose(
        wide(y), wide(gw.fuse(moe)(x, *experts, ids, weights)) + wide(x) @ wide(shared).T, atol=4e-3
    )
    assert counts.dtype == np.int32 and counts.tolist() == np.bincount(ids.ravel(), minlength=5).tolist()
    scores = np.exp(wide(x) @ wide(router).T)
    assert loss == pytest.approx((scores / scores.sum(1, keepdims=True)).mean(0) @ counts, rel=2e-3)


REFUSED = {
    "dispatch it first": [lambda x, w, b, by, ids: x @ w[by].T, lambda x, w, b, by, ids: by.dispatch(x) + x],
    "mixes the rows of two routes": [lambda x, w, b, by, ids: by.dispatch(x) @ w[gw.route(ids + 1, 3)].T],
    "in the order of other groups": [lambda x, w, b, by, ids: gw.route(ids + 1, 3).combine(by.dispatch(x))],
    "can only be the right operand": [
        lambda x, w, b, by, ids: by.dispatch(x)[:1] * w[by],
        lambda x, w, b, by, ids: by.dispatch(x)[None] @ w[by],
    ],
    "must first meet rows": [
        lambda x, w, b, by, ids: b[by] * 2,
        lambda x, w, b, by, ids: by.dispatch(x) * b[:, 0][by][:, None],
        lambda x, w, b, by, ids: b[by] @ w[0],
    ],
    "has 2 entries, and there are 3 groups": [lambda x, w, b, by, ids: by.dispatch(x) @ w[:2][by]],
    "a row for each of 6 tokens": [
        lambda x, w, b, by, ids: by.dispatch(x[:5]),
        lambda x, w, b, by, ids: by.dispatch(w),
    ],
    r"have shape \(6, 8\), and the ids \(6, 1\)": [lambda x, w, b, by, ids: by.combine(by.dispatch(x), x)],
    "holds no int32 or int64": [lambda x, w, b, by, ids: gw.route(x, 3), lambda x, w, b, by, ids: gw.groups(x[0])],
    "from 1 to 2048": [lambda x, w, b, by, ids: gw.route(ids, 0), lambda x, w, b, by, ids: gw.route(ids, 2049)],
    r"reshape it to \(tokens, choices\)": [lambda x, w, b, by, ids: gw.route(ids[None], 3)],
    "one number for each group": [lambda x, w, b, by, ids: gw.groups(ids)],
}


@pytest.mark.parametrize(("cause", "function"), [(cause, each) for cause, some in REFUSED.items() for each in some])
def test_a_mistake_is_named(cause, function):
    with pytest.raises(gw.ProgramError, match=cause):
        on_a_route(function)


def test_a_layer_is_tuned_and_built_ahead_by_its_tokens():
    fused, arrays = gw.fuse(moe, device="emulator"), moe_arrays(DATA, tokens=8, k=3)
    compiled = fused.compile(*arrays, max_m=8)
    assert max(sizes.max_rows for sizes in compiled._phases[1].executable._variants) >= 24
    assert [each.m for each in compiled.tune(m=5, budget=0.2, quiet=True).tunings] == [15]
    np.testing.assert_allclose(wide(compiled(*arrays)), wide(gw.fuse(moe)(*arrays)), atol=4e-3)
