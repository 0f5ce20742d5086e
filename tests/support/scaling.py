"""Block-scaled programs, and their arrays as a checkpoint stores them."""

import numpy as np

import gemmweave as gw
from gemmweave.ir.dtypes import as_dtype

ROWS, TILES = (1, 128), (128, 128)


def quantized(array, block, dtype="e4m3", power_of_two=False):
    """Codes and scales by a plain loop over the blocks."""
    array, to = np.asarray(array, np.float32), as_dtype(dtype)
    height, width = (size or whole for size, whole in zip(block, array.shape[-2:], strict=True))
    codes = np.empty(array.shape, to.numpy)
    scales = np.empty((*array.shape[:-2], -(-array.shape[-2] // height), -(-array.shape[-1] // width)), np.float32)
    for *batch, row, col in np.ndindex(scales.shape):
        own = (*batch, slice(row * height, (row + 1) * height), slice(col * width, (col + 1) * width))
        scale = max(np.abs(array[own]).max(), np.float32(1e-12)) / np.float32(to.limits.max)
        scales[*batch, row, col] = scale = np.float32(2 ** np.ceil(np.log2(float(scale)))) if power_of_two else scale
        codes[own] = to.round(array[own] / scale)
    return codes, scales


def restored(codes, scales, block):
    """In float64."""
    height, width = (size or whole for size, whole in zip(block, codes.shape[-2:], strict=True))
    spread = np.repeat(np.repeat(scales.astype(np.float64), height, -2), width, -1)
    return codes.astype(np.float64) * spread[..., : codes.shape[-2], : codes.shape[-1]]


def uneven(data, *shape, block=TILES, **options):
    """Quantised normal numbers whose blocks differ in size, so that a wrong block's scale shows."""
    codes, scales = quantized(data.weight(*shape, dtype="fp32"), block, **options)
    return codes, scales * (2.0 ** data.random.integers(-2, 3, scales.shape)).astype(np.float32)


def fake_quantized(x, block=ROWS):
    return gw.dequantize(*gw.quantize(x, "e4m3", block=block), block=block)


def product(x, x_scales, w, w_scales):
    return gw.dequantize(x, x_scales, ROWS) @ gw.dequantize(w, w_scales, TILES).T


def linear(x, w, w_scales):
    return fake_quantized(x) @ gw.dequantize(w, w_scales, TILES).T


def swiglu(x, gain, gate, up, down):
    h = fake_quantized(gw.rms_norm(x, gain))
    gate, up, down = (gw.dequantize(*each, TILES) for each in (gate, up, down))
    return x + fake_quantized(gw.silu(h @ gate.T) * (h @ up.T)) @ down.T


def experts(x, gate_up, down, ids, weights):
    by = gw.route(ids, experts=len(down[0]))
    gate, up = (fake_quantized(by.dispatch(x)) @ gw.dequantize(*gate_up, TILES)[by].T).chunk(2, -1)
    return by.combine(fake_quantized(gw.silu(gate) * up) @ gw.dequantize(*down, TILES)[by].T, weights)
