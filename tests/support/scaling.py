"""Block-scaled programs, and their arrays as a checkpoint stores them."""

import random
from itertools import pairwise
from typing import NamedTuple

import numpy as np

import gemmweave as gw
from gemmweave.ir.dtypes import as_dtype
from tests.support.harness import Data, laid_out
from tests.support.random_programs import random_layout

ROWS, TILES = (1, 128), (128, 128)
BLOCKS = [ROWS, TILES, (1, None), (None, None)]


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


class RandomScaled:
    """One or two layers with random blocks, layouts, gates and ways to give their operands, perhaps with experts."""

    def __init__(self, seed):
        choose, data = random.Random(seed), Data(seed, "bf16")
        self.options = {"arch": choose.choice(["sm_90"] * 3 + ["sm_89", "sm_120"]), "fast_accum": choose.random() < 0.2}
        self._experts, unit = choose.choice([0, 0, 3]), choose.choice([1, 16, 128])
        rows = (*choose.choice([(), () if self._experts else (2,)]), choose.choice([1, 20, choose.randint(2, 200)]))
        widths = [unit * choose.randint(1, 400 // unit) for _ in range(choose.randint(2, 3))]
        self._layers, weights = [], []
        for k, n in pairwise(widths):
            left = choose.choice([ROWS, ROWS, ROWS, (1, None), None, *([] if self._experts else BLOCKS)])
            right, is_gated = choose.choice([TILES, TILES, *BLOCKS]), choose.random() < 0.4
            by_columns, is_e8m0 = right is TILES and choose.random() < 0.2, choose.random() < 0.2
            shape = (k, n * (1 + is_gated))[:: 1 if by_columns else -1]
            codes, scales = uneven(data, *[3] * bool(self._experts), *shape, block=right, power_of_two=is_e8m0)
            scales = laid_out(as_dtype("e8m0").round(scales) if is_e8m0 else scales, **random_layout(choose))
            weights.append((laid_out(codes, **random_layout(choose) if choose.random() < 0.3 else {}), scales))
            self._layers.append(_Layer(left, right, is_gated, by_columns, power_of_two=choose.random() < 0.3))
        ids = data.random.integers(-1, 3, (rows[-1], 2)) if self._experts else None
        self.arguments = data.normal(*rows, widths[0]), weights, ids
        self.grad = data.normal(*rows, widths[-1])

    def program(self, x, weights, ids):
        by = self._experts and gw.route(ids, self._experts)
        h = by.dispatch(x) if by else x
        for layer, weight in zip(self._layers, weights, strict=True):
            if layer.left:
                h = gw.dequantize(*gw.quantize(h, "e4m3", layer.left, layer.power_of_two), layer.left)
            w = gw.dequantize(*weight, layer.right)
            w = w[by] if by else w
            h = _activated(h @ (w if layer.by_columns else w.T), layer, gw.tanh)
        return by.combine(h) if by else h

    def by_a_loop(self, torch):
        """The result and x's gradient in float64, where each quantised value is what a plain loop makes of it."""
        x, weights, ids = self.arguments
        x = torch.tensor(x.astype(np.float64), requires_grad=True)
        y = 0
        for expert in range(self._experts or 1):
            h = x
            for layer, (codes, scales) in zip(self._layers, weights, strict=True):
                if layer.left:
                    codes_of_h = quantized(h.detach(), layer.left, power_of_two=layer.power_of_two)
                    h = h + (torch.tensor(restored(*codes_of_h, layer.left)) - h).detach()
                w = torch.tensor(restored(codes, scales, layer.right))
                w = w[expert] if self._experts else w
                if not layer.left:
                    h, w = h + (h.bfloat16() - h).detach(), w.bfloat16().double()
                h = _activated(h @ (w if layer.by_columns else w.T), layer, torch.tanh)
            y = y + (h * torch.tensor((ids == expert).sum(-1, keepdims=True)) if self._experts else h)
        return y.detach().numpy(), torch.autograd.grad(y, x, torch.tensor(self.grad.astype(np.float64)))[0].numpy()


class _Layer(NamedTuple):
    left: tuple | None  # the blocks of each operand
    right: tuple
    is_gated: bool
    by_columns: bool
    power_of_two: bool


def _activated(z, layer, activation):
    gate, *up = z.chunk(1 + layer.is_gated, -1)
    return activation(gate / 4) * (up[0] if up else 1)
