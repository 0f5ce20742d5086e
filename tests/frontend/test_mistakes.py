"""What newcomers get wrong. Each message names the cause, and says what would work."""

from dataclasses import fields

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.frontend.signature import OPTIONS
from gemmweave.ir.dtypes import E4M3, E8M0, as_dtype
from gemmweave.kernels.planning.options import Options
from tests.support.harness import Data, assert_same, graph_of, wide
from tests.support.programs import product

DATA = Data()
X, W, EXPERTS = DATA.integers(6, 8), DATA.integers(8, 8), DATA.integers(3, 8, 8)
IDS, P = np.arange(12).reshape(6, 2) % 3, np.ones((6, 2), np.float32)
PRODUCT = gw.fuse(product)


def dense(function, *more):
    return lambda: gw.fuse(function)(X, W, *more)


def routed(function, x=X, w=EXPERTS):
    return lambda: gw.fuse(lambda x, w, ids, p: function(x, w, ids, p, gw.route(ids, 3)))(x, w, IDS, P)


class Layer:
    @gw.fuse
    def forward(layer, x):
        return x


NO_SHAPE = "no normalized_shape.*eps goes by keyword"
MISTAKES = [
    (NO_SHAPE, dense(lambda x, w: gw.layer_norm(x, 8))),
    (NO_SHAPE, dense(lambda x, w: gw.layer_norm(x, (8,), w[0]))),
    (NO_SHAPE, dense(lambda x, w: gw.layer_norm(x, x.shape[-1:]))),
    (NO_SHAPE, dense(lambda x, w: gw.rms_norm(x, 1e-6))),
    (NO_SHAPE, dense(lambda x, w, eps: gw.rms_norm(x, eps), 1e-6)),
    ("too large for a float", dense(lambda x, w: x * 10**400)),
    # Lists where arrays belong.
    ("w is a list, and product fails on it .*pass one", lambda: PRODUCT(X, [1])),
    ("w is a tuple.*gw.Spec", lambda: PRODUCT.compile((6, 8), (8, 8))),
    ("x or w is a tuple.*gw.Spec", lambda: gw.fuse(lambda x, w: x @ w).compile((6, 8), (8, 8))),
    # Keywords and counts.
    (r"gw.softmax\(x, axis=-1\): .* keyword argument 'dim'", dense(lambda x, w: gw.softmax(x, dim=-1))),
    (r"gw.clamp\(x, low=-inf, high=inf\): .*'min'", dense(lambda x, w: gw.clamp(x, min=0))),
    (r"gw.dequantize\(codes, scales, block\): missing", dense(lambda x, w: gw.dequantize(x, w))),
    (r"by.dispatch\(x\): too many", routed(lambda x, w, ids, p, by: by.dispatch(x, p))),
    (r"wrt is \('<array>', '<array>'\); give the name", lambda: gw.vjp(product, (X, W))),
    ("has a number for the result.*an array of its shape", lambda: gw.vjp(product, "w")(X, W, grad=1.0)),
    ("max_m belongs to .compile", lambda: PRODUCT(X, W, max_m=16)),
    (r"write gw.fuse\(function, tf32=", lambda: PRODUCT(X, W, tf32=True)),
    ("gets no `self`.*@staticmethod", lambda: Layer().forward(X)),
    # Experts.
    ("`ids` are integers; give the routing weights", routed(lambda x, w, ids, p, by: by.combine(by.dispatch(x), ids))),
    (r"holds no int32.*gw.topk\(scores, k\)\[1\]", dense(lambda x, w: gw.route(x @ w.T, 4))),
    (r"one of its arrays, as gw.topk\(scores, k\)\[1\]", dense(lambda x, w: gw.route(gw.topk(x, 2), 8))),
    ("gw.groups got a list; pass an array", dense(lambda x, w: gw.groups([3, 6]))),
    ("gw.groups got a list; pass an array", dense(lambda x, w, ends: gw.groups(ends), [3, 6])),
    (r"Is by.dispatch\(x\) missing", routed(lambda x, w, ids, p, by: by.combine(x @ w[by].T, p))),
    (r"missing in w\[by\]", routed(lambda x, w, ids, p, by: by.combine(by.dispatch(x) @ w.T, p))),
    ("index it with gw.route", routed(lambda x, w, ids, p, by: w[ids])),
    ("weights go to by.combine", routed(lambda x, w, ids, p, by: by.dispatch(x) * p.reshape(-1, 1))),
    ("stack a list of experts", routed(lambda x, w, ids, p, by: w[by], w=list(EXPERTS))),
    (r"experts is the array `w`.*len\(w\)", routed(lambda x, w, ids, p, by: gw.route(ids, w))),
    (r"`dispatch\(x\)` is fp32", routed(lambda x, w, ids, p, by: by.dispatch(x) @ w[by].T, x=X.astype("f4"))),
    # Losses and FP8.
    ("no class weights", dense(lambda x, w, labels: gw.cross_entropy(x, labels, w[0]), IDS[:, 0])),
    ("write dim=-1", dense(lambda x, w: x.softmax(None))),
    ("write gw.dequantize", dense(lambda x, w: gw.quantize(x, "e4m3", (1, None)) @ w)),
    ("write gw.dequantize", dense(lambda x, w: x @ gw.quantize(w, "e4m3", (1, None)))),
    ("dtype is int8; use 'e4m3' or 'e5m2'$", dense(lambda x, w: gw.quantize(x, "int8", (1, 128)))),
    ("block is 128; use", dense(lambda x, w: gw.quantize(x, "e4m3", 128))),
    ("detach it or set requires_grad=False", lambda: gw.vjp(lambda x: x * 2, "x")(E4M3.round(X), grad=X)),
    # Functions that are not in the language.
    ("dot is not supported.*with @", dense(lambda x, w: np.dot(x, w))),
    ("zeros_like is not supported.*the number 0", dense(lambda x, w: np.zeros_like(x))),
]


@pytest.mark.parametrize(("cause", "call"), MISTAKES, ids=[cause for cause, _ in MISTAKES])
def test_a_mistake_is_explained(cause, call):
    with pytest.raises(gw.Error, match=cause):
        call()


def test_an_error_that_is_not_about_an_argument_stays_as_it_is():
    with pytest.raises(AttributeError):
        gw.fuse(lambda x, sizes: x * [].T)(X, [1])
    with pytest.raises(TypeError):
        gw.fuse(lambda x, sizes: x * len(3))(X, [1])


def test_the_advice_knows_all_options():
    assert set(OPTIONS) == {each.name for each in fields(Options)}


def test_equal_types_are_one_object():
    assert_same(gw.fuse(lambda x, w: x * (x.dtype is w.dtype) * (x.dtype is not (x @ w).dtype))(X, W), wide(X))


def test_e8m0_goes_by_its_long_name_too():
    assert as_dtype("float8_e8m0fnu") is E8M0


def test_a_numpy_number_compares_as_a_python_number_does():
    def compared(two):
        return gw.fuse(lambda x: (two < x, two <= x, two > x, two >= x, two == x, two != x))

    graphs = [graph_of(compared(two), X) for two in (2, np.float16(2))]
    assert [each.value for each in graphs[0].outputs] == [each.value for each in graphs[1].outputs]


@pytest.mark.parametrize("axes", [(0, 1), (1, 0), (-2, -1)])
def test_the_axes_of_transpose_are_an_order_for_a_numpy_matrix(axes):
    assert_same(gw.fuse(lambda x, w: x @ w.transpose(*axes))(X, W), wide(X) @ wide(W).transpose(*axes))


def test_the_axes_of_transpose_are_swapped_for_a_spec():
    assert gw.fuse(lambda x: x.transpose(0, 1) + 1).outputs(gw.Spec((6, 8), "fp16"))[0].shape == (8, 6)


def test_a_number_may_be_the_gradient_of_a_result_without_axes():
    backward = gw.vjp(lambda x, w: (x @ w.T).sum() + w.sum(), "w")
    for grad in (1.0, 2):
        assert_same(backward(X, W, grad=grad)[0], grad * np.broadcast_to(wide(X).sum(0) + 1, W.shape))
