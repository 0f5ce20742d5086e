"""PaddleNLP's FP8 operators, against their formulas in float64."""

import json
import math
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.compat import paddle as operators
from gemmweave.compat.paddle import cutlass_fp8_fp8_fp8_dual_gemm_fused as dual
from gemmweave.compat.paddle import cutlass_fp8_fp8_half_gemm_fused as half
from gemmweave.runtime.libraries import paddle as library
from gemmweave.tune import tuner
from tests.support import ROOT
from tests.support.harness import Data, wide


def gelu(x):
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def silu(x):
    return x / (1 + np.exp(-x))


def stored(array, transposed):
    return np.ascontiguousarray(array.mT) if transposed else array


@pytest.mark.parametrize("transpose_x", [False, True])
@pytest.mark.parametrize("transpose_y", [False, True])
@pytest.mark.parametrize("batches", [((), ()), ((3,), ()), ((3,), (3,))], ids=str)
def test_every_transpose_and_batch(bench, transpose_x, transpose_y, batches):
    data = Data(dtype="e4m3")
    x, y, bias = data.integers(*batches[0], 20, 48), data.integers(*batches[1], 48, 32), data.integers(32, dtype="fp16")
    arguments = stored(x, transpose_x), stored(y, transpose_y), bias, transpose_x, transpose_y, 0.5, "float16", "relu"
    wanted = np.maximum(0.5 * wide(x) @ wide(y) + bias, 0)
    assert np.array_equal(half(*arguments), wanted)
    assert np.array_equal(bench.check(operators.half_gemm, *arguments), wanted)


@pytest.mark.parametrize(("act", "function"), [("", lambda x: x), ("noact", lambda x: x), ("gelu", gelu)])
def test_each_activation_and_output_type(act, function):
    data = Data(dtype="e5m2")
    x, y = data.normal(9, 32), data.normal(16, 32)
    got = half(x, y, None, False, True, 0.25, "bfloat16", activation_type=act)
    assert got.dtype.name == "bfloat16"
    np.testing.assert_allclose(wide(got), function(0.25 * wide(x) @ wide(y).T), rtol=2**-8, atol=2**-20)


@pytest.mark.parametrize(("act", "function"), [("", silu), ("swiglu", silu), ("geglu", gelu)])
@pytest.mark.parametrize("biased", [(0, 0), (1, 0), (0, 1), (1, 1)], ids=str)
def test_the_dual_gemm_with_either_bias(bench, act, function, biased):
    data = Data(dtype="e4m3")
    x, y0, y1 = data.integers(2, 20, 64), data.integers(32, 64), data.integers(32, 64)
    biases = [data.integers(32, dtype="bf16") if each else None for each in biased]
    gate, up = (
        scale * wide(x) @ wide(y).T + (0 if b is None else wide(b))
        for scale, y, b in zip((0.25, 2), (y0, y1), biases, strict=True)
    )
    arguments = x, y0, y1, *biases, False, True, 0.25, 2.0, 4.0, act
    for got in (dual(*arguments), bench.check(operators.dual_gemm, *arguments)):
        assert got.dtype == x.dtype and wide(got).max() == 448
        np.testing.assert_allclose(wide(got), np.clip(4 * function(gate) * up, -448, 448), rtol=2**-4, atol=2**-9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"act": "silu"}, "act is 'silu'"),
        ({"output_dtype": "float32"}, "float16, bfloat16"),
        ({"x": np.ones((2, 16), np.float16)}, "x is fp16"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    data = Data(dtype="e4m3")
    with pytest.raises(gw.ArgumentError, match=message):
        half(**{"x": data.normal(2, 16), "y": data.normal(8, 16)} | changes)


@pytest.mark.parametrize(("keywords", "sums"), [({}, "promoted to fp32"), ({"fast_accum": True}, "not promoted")])
def test_sums_are_promoted_unless_fast_accum_is_asked_for(plans_only, monkeypatch, keywords, sums):
    explained = []

    def explain(function, *arguments):
        explained.append(function.compile(*arguments).explain())

    monkeypatch.setattr(gw.Fused, "__call__", explain)
    x, y = gw.Spec((128, 16384), "e4m3"), gw.Spec((256, 16384), "e4m3")
    half(x, y, **keywords)
    dual(x, y, y, **keywords)
    assert [sums in each for each in explained] == [True, True]


@pytest.mark.gpu
def test_a_long_sum_of_positive_terms_is_accurate(torch):
    x, y = (torch.rand(256, 16384, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
    torch.testing.assert_close(half(x, y).double(), x.double() @ y.double().T, rtol=2e-3, atol=0)


@pytest.mark.sample(1)
@pytest.mark.parametrize("fast_accum", [False, True])
def test_the_example_tunes_each_shape(monkeypatch, tmp_path, fast_accum):
    monkeypatch.setattr(tuner, "PROPOSALS", 2)
    monkeypatch.setattr(tuner, "NEIGHBOURS", 0)
    words = f"--m_min 10 --m_max 20 --n 32 64 --k 32 32 --emulator --output {tmp_path / 'tuning.json'}"
    monkeypatch.setattr(sys, "argv", ["tune_paddle.py", *words.split(), *["--fast_accum"] * fast_accum])
    runpy.run_path(str(ROOT / "examples" / "tune_paddle.py"), run_name="__main__")
    text = (tmp_path / "tuning.json").read_text()
    assert text.count('"half_gemm"') == text.count('"dual_gemm"') == 4
    assert {each["options"]["fast_accum"] for each in json.loads(text)["entries"]} == {fast_accum}


class Parameter:
    """What gemmweave sees of a Paddle tensor, for the tests that run without Paddle."""

    def __init__(self, stop_gradient=False):
        self.stop_gradient, self.shape = stop_gradient, (2, 8)

    def __dlpack__(self, **keywords):
        if not self.stop_gradient:
            raise BufferError("Can't get __dlpack__ from Tensor that requires gradients")
        return np.ones(self.shape, np.float16).__dlpack__(**keywords)

    def __dlpack_device__(self):
        return 1, None

    def detach(self):
        return Parameter(stop_gradient=True)

    def is_dist(self):
        return False

    def _is_initialized(self):
        return True


def test_a_parameter_is_read_only_where_no_gradient_is_lost(monkeypatch):
    paddle = SimpleNamespace(__version__="3.2.0", is_grad_enabled=lambda: False)
    monkeypatch.setitem(sys.modules, "paddle", paddle)
    assert library.Paddle().read(Parameter(), "w").as_numpy().sum() == 16
    paddle.is_grad_enabled = lambda: True
    with pytest.raises(gw.ArgumentError, match="w requires a gradient.*paddle.no_grad"):
        library.Paddle().read(Parameter(), "w")


def test_an_older_paddle_is_told_the_lowest_version(monkeypatch):
    for version in ("0.0.0", "3.2.0", "3.10.0.dev20260101"):
        monkeypatch.setitem(sys.modules, "paddle", SimpleNamespace(__version__=version))
        library.Paddle()
    monkeypatch.setitem(sys.modules, "paddle", SimpleNamespace(__version__="3.1.1"))
    with pytest.raises(gw.ArgumentError, match="Paddle 3.1.1 is too old.*3.2 or later"):
        library.Paddle()


@pytest.mark.paddle
@pytest.mark.parametrize("device", ["auto", "emulator"])
def test_paddles_own_tensors(device):
    import paddle

    data = Data(dtype="e4m3")
    arrays = data.integers(2, 20, 48), data.integers(32, 48), data.integers(32, dtype="bf16")
    x, y, bias = (paddle.to_tensor(each.astype(np.float32)).astype(each.dtype.name) for each in arrays)
    on_device = gw.fuse(operators.half_gemm.__wrapped__, device=device)
    for got in (half(x, y, bias, scale=0.5), on_device(x, y, bias, False, True, 0.5, "float16", "")):
        assert isinstance(got, paddle.Tensor) and np.array_equal(got.numpy(), half(*arrays, scale=0.5))
    got = dual(x, y, y, None, bias, scale0=0.125)
    assert got.dtype == paddle.float8_e4m3fn
    assert np.array_equal(
        got.astype("float32").numpy(), wide(dual(*arrays[:2], *arrays[1:2], None, arrays[2], scale0=0.125))
    )
    assert np.array_equal(
        gw.fuse(lambda x, y: (x @ y.T).to("fp32").T, device=device)(x, y).numpy(),
        (wide(arrays[0]) @ wide(arrays[1]).T).mT,
    )


@pytest.mark.paddle
@pytest.mark.parametrize("device", ["auto", "emulator"])
def test_a_layers_parameters(device):
    import paddle

    layer, x = paddle.nn.Linear(16, 8), paddle.ones([4, 16], "float16")
    layer.weight.set_value(np.arange(128, dtype=np.float32).reshape(16, 8) % 5)
    layer.to(dtype="float16")
    linear = gw.fuse(lambda w, x, bias: x @ w + bias, device=device)
    with paddle.no_grad():
        for _ in range(2):  # the second call takes the route that the first has learnt
            y = linear(layer.weight, x, layer.bias)
            assert y.stop_gradient and np.array_equal(y.numpy(), x.numpy() @ layer.weight.numpy())
    assert not layer.weight.stop_gradient
    with pytest.raises(gw.ArgumentError, match="w requires a gradient.*paddle.no_grad"):
        linear(layer.weight, x, layer.bias)


@pytest.mark.paddle
@pytest.mark.parametrize("device", ["auto", "emulator"])
def test_paddle_notices_a_write_and_a_freed_tensor_is_refused(device):
    import paddle

    product = gw.fuse(lambda x, w: (x @ w.T).to("fp32"), device=device)
    x, saved, leaf = paddle.ones([8, 8], "float16"), paddle.ones([8, 8]), paddle.ones([8, 8])
    leaf.stop_gradient = False
    for _ in range(2):
        loss = (leaf * saved).sum()
        assert (product(x, x, out=saved).numpy() == 8).all()
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()
    assert tuple(product(x[:0], x).shape) == (0, 8)
    x._clear_data()
    with pytest.raises(gw.ArgumentError, match="has no memory"):
        product(x, x)
