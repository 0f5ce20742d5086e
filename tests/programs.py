"""Programs that several tests use."""

from itertools import pairwise

import gemmweave as gw


def relu_chain(x, *weights):
    for w in weights[:-1]:
        x = gw.relu(x @ w.T)
    return x @ weights[-1].T


def biased_chain(x, *parameters):
    for w, b in zip(parameters[::2], parameters[1::2], strict=True):
        x = gw.leaky_relu(x @ w.mT + b, 0.5)
    return x


def block(x, w1, b1, w2, b2):
    return x + gw.gelu(x @ w1.T + b1) @ w2.T + b2


def chain_arrays(data, m, widths):
    return [data.normal(m, widths[0]), *(data.weight(n, k) for k, n in pairwise(widths))]


def chain_specs(m, widths, dtype="fp16"):
    return [gw.Spec((m, widths[0]), dtype), *(gw.Spec((n, k), dtype) for k, n in pairwise(widths))]


def biased_integers(data, m, widths, batch=()):
    """Arguments of biased_chain on which every device gives the same bits."""
    arrays = [data.integers(*batch, m, widths[0])]
    for k, n in pairwise(widths):
        arrays += [
            data.integers(*batch, n, k, density=4 / max(k, 1)),
            data.integers(*batch, *[1] * len(batch), n),
        ]
    return arrays


def linear(x, w, b):
    return gw.relu(x @ w.mT + b)


def gated(x, gate, up, gate_bias, up_bias):
    return gw.clamp(x @ gate.mT + gate_bias, -8, 8) * (x @ up.mT + up_bias)


def linear_integers(data, m, n, k, batch=()):
    bias_type = "bf16" if data.dtype in ("e4m3", "e5m2") else None
    bias = data.integers(*batch, *[1] * len(batch), n, dtype=bias_type)
    return [data.integers(*batch, m, k), data.integers(*batch, n, k), bias]


def gated_integers(data, m, n, k):
    (x, gate, gate_bias), (_, up, up_bias) = (linear_integers(data, m, n, k) for _ in range(2))
    return [x, gate, up, gate_bias, up_bias]
