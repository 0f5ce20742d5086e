"""Programs that several tests use."""

from itertools import pairwise

import gemmweave as gw


def product(x, w):
    return x @ w.T


def both(x, w):
    z = x @ w.T
    return gw.relu(z), z.to("fp32")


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


def swin_block(x, gamma, beta, w1, b1, w2, b2, scale):
    return x + scale * (gw.gelu(gw.layer_norm(x, gamma, beta) @ w1.T + b1) @ w2.T + b2)


def convnext_block(x, skip, gamma, beta, w1, b1, w2, b2, scale):
    return skip + scale * (gw.gelu(gw.layer_norm(x, gamma, beta, 1e-6) @ w1.T + b1) @ w2.T + b2)


def transition(x, gamma, beta, gate, up, down):
    h = gw.layer_norm(x, gamma, beta)
    return (gw.silu(h @ gate.T) * (h @ up.T)) @ down.T


def swiglu_mlp(x, gate, up, down):
    return (gw.silu(x @ gate.T) * (x @ up.T)) @ down.T


def fp8_chain(x, w1, w2, first, between, last):
    return (gw.relu(x @ w1.T * first) * between).to("e4m3") @ w2.T * last


def skip_connection(x, w1, w2, from_hidden, from_input):
    return gw.relu(gw.relu(x @ w1.T) @ w2.T) @ from_hidden.T + x @ from_input.T


def hidden_outputs(x, w1, w2):
    h = gw.relu(x @ w1.T)
    return h @ w2.T, h


def normed_layers(x, w1, gamma, w2, beta):
    return gw.layer_norm(gw.rms_norm(x @ w1.T, gamma) @ w2.T, None, beta)


def _mlp(c):
    return [(c,), (c,), (4 * c, c), (4 * c,), (c, 4 * c), (c,), (c,)]


def forms(m):
    """By name: a program that is one kernel, its arguments' shapes, and the type of its matrices."""
    named = {
        "gated": (swiglu_mlp, [(m, 128), (512, 128), (512, 128), (128, 512)], "bf16"),
        "fp8": (fp8_chain, [(m, 192), (640, 192), (96, 640), (), (), ()], "e4m3"),
        "residual": (block, [(m, 192), (768, 192), (768,), (192, 768), (192,)], "fp16"),
        "skip": (skip_connection, [(m, 64), (256, 64), (256, 256), (128, 256), (128, 64)], "fp16"),
        "hidden outputs": (hidden_outputs, [(m, 128), (1024, 128), (128, 1024)], "bf16"),
        "norms": (normed_layers, [(m, 72), (200, 72), (200,), (120, 200), (120,)], "fp16"),
        "low rank": (relu_chain, [(m, 2048), (32, 2048), (2048, 32)], "bf16"),
        "any first K": (relu_chain, [(m, 4096), (128, 4096), (3, 128)], "fp16"),
        "any last N": (relu_chain, [(m, 13), (64, 13), (4096, 64)], "fp16"),
        "one column": (relu_chain, [(m, 576), (192, 576), (1, 192)], "fp16"),
    }
    for c in (96, 128, 192, 256):
        named[f"swin {c}"] = swin_block, [(m, c), *_mlp(c)], "fp16"
        named[f"convnext {c}"] = convnext_block, [(m, c), (m, c), *_mlp(c)], "bf16"
        named[f"transition {c}"] = transition, [(m, c), (c,), (c,), (4 * c, c), (4 * c, c), (c, 4 * c)], "bf16"
    return named


def branching_source():
    @gw.fuse
    def branching(x, gate, up, down, bias, scale):
        h = gw.silu(x @ gate.T + bias) * (x @ up.T)
        return h @ down.T * scale + x, h

    shapes = [(4096, 32), (32, 32), (32, 32), (32, 32), (32,)]
    return branching.compile(*(gw.Spec(shape, "fp16") for shape in shapes), 2.0).source


def layers_with(activation):
    """An MLP with this activation between its layers. `biases` may be None."""

    def layers(x, weights, biases):
        for index, w in enumerate(weights):
            x = (activation(x) if index else x) @ w.T
            x = x + biases[index] if biases else x
        return x

    return layers
