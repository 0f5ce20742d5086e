"""PaddleNLP's FP8 operators, against their formulas in float64."""

import math
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import Data, wide

import gemmweave as gw
from gemmweave.compat import paddle as operators
from gemmweave.compat.paddle import cutlass_fp8_fp8_fp8_dual_gemm_fused as dual
from gemmweave.compat.paddle import cutlass_fp8_fp8_half_gemm_fused as half
from gemmweave.tune import tuner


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
    assert np.array_equal(bench.check(operators.half_gemm, *arguments, fast_accum=True), wanted)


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
    for got in (dual(*arguments), bench.check(operators.dual_gemm, *arguments, fast_accum=True)):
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


def test_the_example_tunes_each_shape(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(tuner, "PROPOSALS", 2)
    monkeypatch.setattr(tuner, "NEIGHBOURS", 0)
    words = f"--m_min 10 --m_max 20 --n 32 64 --k 32 32 --emulator --output {tmp_path / 'tuning.json'}"
    monkeypatch.setattr(sys, "argv", ["tune_paddle.py", *words.split()])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "tune_paddle.py"), run_name="__main__")
    text = (tmp_path / "tuning.json").read_text()
    assert text.count('"half_gemm"') == text.count('"dual_gemm"') == 4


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
