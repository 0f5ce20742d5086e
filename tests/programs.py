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
