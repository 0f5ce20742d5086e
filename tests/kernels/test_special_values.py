"""Every elementwise operation has one meaning at infinities, NaN, signed zeros and the ends of fp32."""

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.ir import ops
from tests.support.harness import ARCHS
from tests.support.special_values import INF, NAN, all_pairs, assert_one_meaning, every_operation

pytestmark = pytest.mark.sample(None)


@pytest.mark.parametrize("arch", ARCHS)
def test_kernels_agree_with_numpy(bench, arch):
    assert_one_meaning(bench, bench.fuse(every_operation, arch=arch))


# At NaN, +inf, -inf, +0 and -0.
MEANINGS = {
    "gelu": (ops.gelu_erf, [NAN, INF, -0.0, 0.0, -0.0]),
    "gelu by tanh": (ops.gelu_tanh, [NAN, INF, -0.0, 0.0, -0.0]),
    "silu": (gw.silu, [NAN, INF, -0.0, 0.0, -0.0]),
    "relu": (gw.relu, [NAN, INF, 0.0, 0.0, 0.0]),
    "leaky_relu": (gw.leaky_relu, [NAN, INF, -INF, 0.0, -0.0]),
    "sigmoid": (gw.sigmoid, [NAN, 1, 0.0, 0.5, 0.5]),
    "tanh": (gw.tanh, [NAN, 1, -1, 0.0, -0.0]),
    "exp": (gw.exp, [NAN, INF, 0.0, 1, 1]),
    "softplus": (gw.softplus, [NAN, INF, 0.0, np.float32(np.log(2)), np.float32(np.log(2))]),
    "elu": (gw.elu, [NAN, INF, -1, 0.0, -0.0]),
    "mish": (gw.mish, [NAN, INF, -0.0, 0.0, -0.0]),
    "hardswish": (gw.hardswish, [NAN, INF, -0.0, 0.0, -0.0]),
    "erf": (gw.erf, [NAN, 1, -1, 0.0, -0.0]),
    "sin": (gw.sin, [NAN, NAN, NAN, 0.0, -0.0]),
    "log": (gw.log, [NAN, INF, NAN, -INF, -INF]),
    "maximum": (lambda v: gw.maximum(v, -v), [NAN, INF, INF, 0.0, 0.0]),
    "minimum": (lambda v: gw.minimum(v, -v), [NAN, -INF, -INF, -0.0, -0.0]),
    "clamp": (lambda v: gw.clamp(v, 0, 6), [NAN, 6, 0.0, 0.0, 0.0]),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_numpy_gives_the_limits(name):
    function, wanted = MEANINGS[name]
    got = gw.fuse(lambda a, b, x, w: function(a - x @ w.T).to("fp32"))(*all_pairs())[0, :5]
    assert list(map(repr, got.tolist())) == [repr(float(each)) for each in wanted]


def test_sin_and_cos_keep_their_accuracy_for_large_arguments(bench, data):
    sizes = np.concatenate([np.geomspace(1e-3, 1e6, 2048), np.geomspace(1e5, 3.4e38, 2048)])
    angles = (sizes * data.random.choice([-1, 1], 4096)).astype(np.float32).reshape(-1, 64)
    x, w = np.zeros((64, 16), np.float16), np.zeros((64, 16), np.float16)
    results = bench.check(lambda a, x, w: [f(a + x @ w.T).to("fp32") for f in (gw.sin, gw.cos)], angles, x, w)
    for got, function in zip(results, (np.sin, np.cos), strict=True):
        assert np.abs(got - function(angles.astype(np.float64))).max() < 2**-18
