"""A few hundred varied programs for tools/snapshot.py. They use only the public API, so other commits plan them too."""

import random
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

import gemmweave as gw
from gemmweave.compat import cublaslt

ACTIVATIONS = (gw.relu, gw.gelu, gw.silu, gw.tanh, gw.sigmoid, gw.leaky_relu, lambda z: gw.clamp(z, -6, 6))
ENDINGS = (
    gw.absmax,
    lambda z: z.sum(-1),
    lambda z: z.sum(-2),
    lambda z: z.to("fp32"),
    lambda z: z.T,
    lambda z: gw.packbits(z > 0),
)
CHAIN_PINS = (
    {"cuts": []},
    {"warpgroups": 2, "slice": 32},
    {"overlap": True, "slice": 64},
    {"stages": 0},
    {"run_time_k": True},
    {"stagger": True, "warpgroups": 2},
    {"cluster": 2},
)
GEMM_PINS = (
    {"schedule": "pingpong"},
    {"schedule": "multistage"},
    {"split_k": 2},
    {"swap": True},
    {"cluster_m": 2, "cluster_n": 2},
    {"run_time_k": True},
    {"staging": 0},
)


class Case(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Any]
    options: dict[str, Any]


def cases() -> Iterator[tuple[str, Case]]:
    yield from _named()
    for m in (16, 256, 8192):
        yield from ((f"{name}-{m}", case) for name, case in _model_layers(m))
    for seed in range(110):
        yield f"gemm-{seed}", _gemm(random.Random(seed))
        yield f"layers-{seed}", _layers(random.Random(seed))


def _specs(dtype: str, *shapes: tuple[int, ...]) -> list[gw.Spec]:
    return [gw.Spec(shape, dtype) for shape in shapes]


def _named() -> Iterator[tuple[str, Case]]:
    def mlp(x: Any, *weights: Any) -> Any:
        for w in weights[:-1]:
            x = gw.relu(x @ w.T)
        return x @ weights[-1].T

    def block(x: Any, gamma: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
        return x + gw.gelu(gw.layer_norm(x, gamma) @ w1.T + b1) @ w2.T + b2

    def swiglu(x: Any, gate: Any, up: Any, down: Any) -> Any:
        h = gw.rms_norm(x)
        return (gw.silu(h @ gate.T) * (h @ up.T)) @ down.T

    for m in (16, 4096, 1 << 20):
        for widths in ((32, 256, 128, 64), (128,) * 6, (64, 256, 256, 256, 4), (13, 512, 256, 128), (2048, 32, 2048)):
            shapes = [(m, widths[0]), *((n, k) for k, n in pairwise(widths))]
            yield f"mlp-{m}-{'-'.join(map(str, widths))}", Case(mlp, _specs("fp16", *shapes), {})
        for c in (96, 256, 2048):
            wide, narrow = (4 * c, c), (c, 4 * c)
            yield f"block-{m}-{c}", Case(block, _specs("fp16", (m, c), (c,), wide, (4 * c,), narrow, (c,)), {})
            yield f"swiglu-{m}-{c}", Case(swiglu, _specs("bf16", (m, c), wide, wide, narrow), {})

    a, b = gw.Spec((512, 256), "fp16"), gw.Spec((256, 1024), "fp16", "col")
    for epilog in ("BGRADA", "BGRADB", "RELU_AUX", "GELU_AUX"):
        yield f"cublaslt-{epilog}", Case(cublaslt.program(epilog).__wrapped__, [a, b], {})
    forms = {
        "weight-gradient": (lambda dz, h: (dz.T @ h, dz.sum(0)), [(4096, 256), (4096, 128)]),
        "gram": (lambda x: x @ x.T, [(256, 64)]),
        "slices": (lambda x, w: gw.silu(x @ w[:64].T) * (x @ w[64:].T), [(1000, 96), (128, 96)]),
        "vector": (lambda x, w: gw.relu(x @ w), [(128,), (128, 64)]),
        "one-row": (lambda x, w, c: x @ w.T + c, [(1, 128), (64, 128), (1, 64)]),
        "shared-row": (lambda x, w, c: x @ w.T + c, [(1, 128), (64, 128), (500, 64)]),
        "fixed-rows": (lambda x, w: x[:100] @ w.T / x.shape[0], [(500, 128), (64, 128)]),
        "input-sums": (lambda x, w: (w.sum(-1), x @ w.T, x.sum(-1)), [(500, 128), (64, 128)]),
        "gate-column": (lambda x, w, g: x @ w.T * gw.sigmoid(x @ g.T), [(9000, 64), (64, 64), (1, 64)]),
        "sum-of-an-operand": (lambda x, w, c: (x @ w.T, c.sum(-1), c.sum(0)), [(500, 64), (64, 64), (500, 96)]),
    }
    for name, (function, shapes) in forms.items():
        yield name, Case(function, _specs("fp16", *shapes), {})
    masked = [*_specs("fp16", (500, 128), (100, 128)), gw.Spec((500, 13), "uint8")]
    yield "mask", Case(lambda x, w, mask: x @ w.T * gw.unpackbits(mask, 100), masked, {})
    yield "mask-in-a-norm", Case(lambda x, w, mask: gw.rms_norm(x @ w.T * gw.unpackbits(mask, 100)), masked, {})


def _backward(case: Case, wrt: tuple[str, ...], grad: gw.Spec) -> Case:
    backward = gw.vjp(case.function, wrt).__wrapped__
    return Case(lambda grad, *arguments: backward(*arguments, grad=grad), [grad, *case.arguments], case.options)


def _model_layers(m: int) -> Iterator[tuple[str, Case]]:
    """Gradients, losses, experts, block scales and fp32."""

    def mlp(x: Any, w1: Any, b1: Any, w2: Any) -> Any:
        return gw.gelu(x @ w1.T + b1) @ w2.T

    def loss(h: Any, w: Any, labels: Any) -> Any:
        return gw.cross_entropy(h @ w.T, labels)

    def experts(x: Any, up: Any, down: Any, ids: Any, shares: Any) -> Any:
        by = gw.route(ids, experts=len(down))
        return by.combine(gw.silu(by.dispatch(x) @ up[by].T) @ down[by].T, shares)

    def block_scaled(x: Any, w: Any, scales: Any) -> Any:
        return gw.dequantize(*gw.quantize(x, "e4m3", (1, 128)), (1, 128)) @ gw.dequantize(w, scales, (128, 128)).T

    for c in (64, 768):
        shapes = (m, c), (4 * c, c), (4 * c,), (c, 4 * c)
        forward = Case(mlp, _specs("bf16", *shapes), {})
        yield f"gradients-{c}", _backward(forward, ("x", "w1", "b1", "w2"), forward.arguments[0])
        yield f"fp32-{c}", Case(mlp, _specs("fp32", *shapes), {})
        yield f"tf32-{c}", Case(mlp, _specs("fp32", *shapes), {"tf32": True})
    head = Case(loss, [*_specs("bf16", (m, 1024), (50257, 1024)), gw.Spec((m,), "int64")], {})
    yield "loss", head
    yield "loss-gradients", _backward(head, ("h", "w"), gw.Spec((), "fp32"))
    arrays = _specs("bf16", (m, 2048), (128, 768, 2048), (128, 2048, 768))
    layer = Case(experts, [*arrays, gw.Spec((m, 8), "int64"), gw.Spec((m, 8), "bf16")], {})
    yield "experts", layer
    yield "experts-gradients", _backward(layer, ("x", "up", "down", "shares"), arrays[0])
    scaled = [gw.Spec((m, 7168), "bf16"), gw.Spec((4096, 7168), "e4m3"), gw.Spec((32, 56), "fp32")]
    yield "block-scaled", Case(block_scaled, scaled, {})


def _array(choose: random.Random, shape: tuple[int, ...], dtype: str) -> Any:
    """Mostly packed. A view of one element stands for any other layout, since planning reads no memory."""
    spec = gw.Spec(shape, dtype, choose.choice(["row"] * 5 + ["col"]))
    strides = [stride * spec.dtype.size * choose.choice([1] * 19 + [3]) for stride in spec.strides]
    memory = np.zeros(32, np.uint8)
    start = -memory.ctypes.data % 16 + spec.dtype.size * choose.choice([0] * 9 + [1])
    first = memory[start : start + spec.dtype.size].view(f"u{spec.dtype.size}")
    return np.lib.stride_tricks.as_strided(first, shape, strides).view(spec.dtype.numpy)


def _options(choose: random.Random, pins: tuple[dict[str, Any], ...]) -> dict[str, Any]:
    return {
        "plan": choose.choice(pins) if choose.random() < 0.4 else {},
        "copy": choose.choice(["auto"] * 9 + ["sync"]),
        "fast_accum": choose.random() < 0.3,
    }


def _gemm(choose: random.Random) -> Case:
    dtype, batch = choose.choice(["fp16"] * 3 + ["bf16", "e4m3", "e5m2"]), choose.choice([(), (), (), (3,)])
    m = choose.choice([1, 16, 200, 4096, 50_000])
    n, k = (choose.choice([100, 1001, 64, 256, 768, 1024, 4096, 4096]) for _ in range(2))
    weights = [_array(choose, (*choose.choice([(), batch]), n, k), dtype) for _ in range(choose.choice([1, 1, 2]))]
    operand = _array(choose, choose.choice([(n,), (m, 1), (m, n), ()]), choose.choice(["fp16", "fp32"]))
    activation, ending = choose.choice(ACTIVATIONS), choose.choice([None] * 6 + list(ENDINGS))

    def function(x: Any, operand: Any, scale: Any, first: Any, *others: Any) -> Any:
        z = activation(x @ first.T * scale + operand)
        for w in others:
            z = z * (x @ w.T)
        return z if ending is None else (z, ending(z))

    return Case(function, [_array(choose, (*batch, m, k), dtype), operand, 0.5, *weights], _options(choose, GEMM_PINS))


def _layers(choose: random.Random) -> Case:
    dtype, batch = choose.choice(["fp16"] * 4 + ["bf16", "e4m3"]), choose.choice([(), (), (), (4,)])
    m, sizes = choose.choice([7, 1000, 30_000, 1 << 18]), [3, 16, 37, 64, 64, 96, 128, 128, 256, 512, 1024]
    widths, layers = [choose.choice(sizes)], []
    arrays = [_array(choose, (*batch, m, widths[0]), dtype)]
    for _ in range(choose.randint(2, 4)):
        join = choose.choice(["", "", "", "gate", "skip", "residual"])
        widths.append(widths[-1] if join == "residual" else choose.choice(sizes))
        depths = {"gate": [widths[-2]], "skip": [widths[0]]}.get(join, [])
        arrays += [_array(choose, (*choose.choice([(), batch]), widths[-1], k), dtype) for k in (widths[-2], *depths)]
        arrays.append(_array(choose, (widths[-1],), "fp32"))
        layers.append((join, choose.choice([*ACTIVATIONS, gw.layer_norm, gw.rms_norm])))
    ending = choose.choice([None] * 12 + list(ENDINGS))

    def function(x: Any, *parameters: Any) -> Any:
        values, rest = [x], iter(parameters)
        for join, activation in layers:
            z = values[-1] @ next(rest).T
            if join == "gate":
                z = gw.silu(z) * (values[-1] @ next(rest).T)
            elif join:
                z = z + (x @ next(rest).T if join == "skip" else values[-1])
            values.append(activation(z + next(rest)))
        return values[-1] if ending is None else (values[-1], ending(values[-2]))

    return Case(function, arrays, _options(choose, CHAIN_PINS))
