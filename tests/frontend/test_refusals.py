"""Bad programs and bad calls get an error that names the cause."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gemmweave as gw
from tests.support.harness import Data, wide
from tests.support.programs import both, chain_arrays, product, relu_chain

CAPTURED = np.ones(4, np.float16)

OUTSIDE_THE_LANGUAGE = {
    "inner sizes 8 and 4 differ; is a .T missing": lambda x, w: x @ w,
    "a weight needs two axes": lambda x, w: x @ w[0],
    "bf16 and `w` is fp16.*to\\('fp16'\\)": lambda x, w: x.to("bf16") @ w.T,
    "`x @ w.T` of shape \\(5, 4\\) and `x` of shape \\(5, 8\\) do not broadcast": lambda x, w: x @ w.T + x,
    "w: index 9 is outside": lambda x, w: x @ w.T + w[9],
    "w: too many indices": lambda x, w: x @ w[:, :, :],
    "w: an index must be a constant": lambda x, w: x @ w[[0, 1]].T,
    "x: an index must be .* not True": lambda x, w: x[True],
    "x: an index must be .* not np.False_": lambda x, w: x[:, np.False_],
    "`if`.*gw.where": lambda x, w: x @ w.T if x > 0 else x,
    "round is not supported": lambda x, w: round(x @ w.T),
    "conversion to a Python number": lambda x, w: x @ w.T * float(x),
    "ndarray.*pass the array as an argument": lambda x, w: x @ w.T + CAPTURED,
    "approximate is 'fast'": lambda x, w: gw.gelu(x @ w.T, approximate="fast"),
    "gw.maximum.*missing": lambda x, w: gw.maximum(x @ w.T),
    "a single number for eps": lambda x, w: gw.rms_norm(x @ w.T, eps=x),
    "sum: axis is 2, and `x @ w.T` has 2 axes": lambda x, w: (x @ w.T).sum(2),
    "only one of the last two axes can be summed": lambda x, w: (x[None] @ w.T).sum(0),
    "amax of `x` runs over all axes": lambda x, w: x.max(),
    "softmax of `x` runs over axis 0": lambda x, w: gw.softmax(x, 0),
    "topk: k is 9; give a number from 1 to 8": lambda x, w: gw.topk(x, 9),
    "the exponent `x` is no constant": lambda x, w: x**x,
    "takes only comparisons and bool arrays": lambda x, w: (x > 0) & x,
    "differ in more than the axis that is joined": lambda x, w: gw.concat([x, w]),
    "only the last two axes can be joined": lambda x, w: gw.concat([x[None], x[None]], 0),
    "sizes \\(5, 8\\), which cannot become \\(3, -1\\)": lambda x, w: x.reshape(3, -1),
    "do not add up to the 8": lambda x, w: x.split([3, 4], -1),
    "the labels `x\\[:, 0\\]` are no int32 or int64": lambda x, w: gw.cross_entropy(x @ w.T, x[:, 0]),
    "the weight `w.to.* is fp32": lambda x, w: x @ w.float().T,
    "\\.cumsum is not supported": lambda x, w: x.cumsum(-1),
    "did you mean 'softmax'": lambda x, w: x.sofmax(-1),
    "NumPy's sort is not supported": lambda x, w: np.sort(x @ w.T),
    "NumPy's add.reduce is not supported": lambda x, w: np.add.reduce(x),
    "takes only input, and here: .* 'out'": lambda x, w: np.exp(x, out=x),
    "returned None": lambda x, w: None,
    "one program has one M": lambda x, w: (x @ w.T, w @ x.T),
}


@pytest.mark.parametrize("cause", OUTSIDE_THE_LANGUAGE)
def test_programs_outside_the_language_are_refused_by_name(data, cause):
    with pytest.raises(gw.ProgramError, match=cause):
        gw.fuse(OUTSIDE_THE_LANGUAGE[cause])(data.normal(5, 8), data.normal(4, 8))


X, W = np.ones((5, 8), np.float16), np.ones((3, 8), np.float16)
PRODUCT, BOTH = gw.fuse(product), gw.fuse(both)

BAD_CALLS = {
    "x: the type 'float64' is not supported": lambda: PRODUCT(wide(X), W),
    "w: the type 'int8' is not supported": lambda: PRODUCT(X, W.astype(np.int8)),
    "x: the type '>f2' is not supported": lambda: PRODUCT(X.astype(">f2"), W),
    "the weight `w` is fp32": lambda: PRODUCT(X, W.astype(np.float32)),
    "`x` is fp32 and `w` is fp16": lambda: PRODUCT(X.astype(np.float32), W),
    "w is a set; pass an array, a number, or a plain list": lambda: PRODUCT(X, {1}),
    "product\\(x, w\\): missing a required argument: 'w'": lambda: PRODUCT(X),
    "unexpected keyword argument 'bias'": lambda: PRODUCT(X, W, bias=1),
    "gw.Spec serves only compile": lambda: PRODUCT(X, gw.Spec((3, 8), "fp16")),
    "out is fp32 of shape \\(5, 3\\), but the result is fp16": lambda: PRODUCT(X, W, out=np.empty((5, 3), "f4")),
    "out is fp16 of shape \\(3, 5\\)": lambda: PRODUCT(X, W, out=np.empty((3, 5), "f2")),
    "out is read-only": lambda: PRODUCT(X, W, out=np.broadcast_to(np.float16(0), (5, 3))),
    "pass a tuple of 2 arrays": lambda: BOTH(X, W, out=np.empty((5, 3), "f2")),
    "out\\[1\\] is a NoneType": lambda: BOTH(X, W, out=(np.empty((5, 3), "f2"), None)),
    "unknown option 'arc'; did you mean 'arch'": lambda: gw.fuse(arc="sm_90"),
    "arch is 'sm90'; did you mean 'sm_90'": lambda: gw.fuse(arch="sm90"),
    "copy is 'async'.*cp_async": lambda: PRODUCT.compile(X, W, copy="async"),
    "device is 'cuda'": lambda: gw.fuse(device="cuda"),
    "fast_accum is 'yes'": lambda: gw.fuse(fast_accum="yes"),
    "plan is 3; give a dict": lambda: gw.fuse(plan=3),
    "got a str; give it a function": lambda: gw.fuse("sm_90"),
    "cannot read the parameters of max; wrap it, as in lambda": lambda: gw.fuse(max),
    "a parameter named `out`": lambda: gw.fuse(lambda x, out: x),
    "cannot take \\*\\*kwargs": lambda: gw.fuse(lambda **arrays: None),
    "gw.relu got no traced value": lambda: gw.relu(X),
    "gw.layer_norm got a ndarray": lambda: gw.layer_norm(X),
    "the type 'fp61'.*did you mean": lambda: gw.Spec((2, 2), "fp61"),
    "sizes cannot be negative": lambda: gw.Spec((-1, 2), "fp16"),
    "shape is 4; give a tuple": lambda: gw.Spec(4, "fp16"),
    "order is 'F'": lambda: gw.Spec((2, 2), "fp16", "F"),
}


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_bad_calls_are_refused_by_name(cause):
    with pytest.raises(gw.Error, match=cause):
        BAD_CALLS[cause]()


def test_arguments_that_disagree_on_m_are_refused_after_a_good_call_too(data):
    fused = gw.fuse(lambda x, w, c: x @ w.T + c)
    fused(X, W, data.normal(5, 3))
    with pytest.raises(gw.ArgumentError, match="disagree on M.*x is \\(5, 8\\).*c is \\(6, 3\\)"):
        fused(X, W, data.normal(6, 3))


def test_a_value_from_another_trace_is_refused():
    kept = []
    gw.fuse(lambda x, w: kept.append(x) or x @ w.T)(X, W)
    with pytest.raises(gw.ProgramError, match="kept from another trace"):
        gw.fuse(lambda x, w: (x + kept[0]) @ w.T)(X, W)


def test_what_no_kernel_covers_is_refused_and_never_computed_another_way():
    with pytest.raises(gw.UnsupportedError, match="e4m3, which needs sm_89"):
        gw.fuse(relu_chain, device="emulator", arch="sm_80")(*chain_arrays(Data(dtype="e4m3"), 8, (16, 16, 16)))


def test_hasattr_denies_only_what_real_values_lack():
    assert (gw.fuse(lambda x: x * (3 if hasattr(x, "bias") else getattr(x, "scale", 2)))(X) == 2).all()
    with pytest.raises(gw.ProgramError, match="strides is not supported"):
        gw.fuse(lambda x: x * hasattr(x, "strides"))(X)
    with pytest.raises(gw.ProgramError, match="is_integer is not supported"):
        gw.fuse(lambda x, n: x * hasattr(n, "is_integer"))(X, 2.0)


def test_hasattr_is_asked_again_once_another_library_is_loaded(monkeypatch):
    fused = gw.fuse(lambda x: x * (1 + hasattr(x, "novelty")))
    assert (fused(X) == 1).all()
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=type("ndarray", (), {"novelty": 1})))
    with pytest.raises(gw.ProgramError, match="novelty is not supported"):
        fused(X)
