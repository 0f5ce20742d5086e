"""Checks and times block-scaled FP8 beside cuBLASLt, and DeepGEMM where it is installed; and fp32 beside cuBLAS."""

import random
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional

import gemmweave as gw
from benchmarks import experts, training
from benchmarks.experts import gated, result
from benchmarks.forms import BF16, E4M3, Tensors, normal, weight
from benchmarks.steps import Step, first_derivatives

ROWS, TILES = (1, 128), (128, 128)
FP32 = torch.float32
Quantized = tuple[torch.Tensor, torch.Tensor]


def quantize_rows(x: torch.Tensor) -> Quantized:
    """The scales lie along M, as both peers want them."""
    blocks = x.float().unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1).clamp(min=1e-12) / 448
    return (blocks / scales.unsqueeze(-1)).flatten(-2).to(E4M3), scales.T.clone(memory_format=torch.contiguous_format).T


def quantized_weight(*shape: int) -> Quantized:
    *groups, n, k = shape
    blocks = normal(*groups, n // 128, 128, k // 128, 128, dtype=FP32, scale=(2 / k) ** 0.5)
    scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
    return (blocks / scales).view(shape).to(E4M3), scales.squeeze((-3, -1))


def restored(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    by_column = scales.repeat_interleave(128, -1)
    return codes.float() * by_column.repeat_interleave(codes.shape[-2] // scales.shape[-2], -2)


def by_cublaslt(x: Any, x_scales: Any, w: Any, w_scales: Any) -> Any:
    return torch._scaled_mm(x, w.T, x_scales, w_scales.T, out_dtype=BF16)


def by_deep_gemm(x: Any, x_scales: Any, w: Any, w_scales: Any, groups: Any = None) -> Any:
    library, y = import_module("deep_gemm"), x.new_empty((len(x), w.shape[-2]), dtype=BF16)
    if groups is None:
        library.fp8_gemm_nt((x, x_scales), (w, w_scales), y)
    else:
        library.m_grouped_fp8_gemm_nt_contiguous((x, x_scales), (w, w_scales), y, groups)
    return y


def exactly(x: Any, x_scales: Any, w: Any, w_scales: Any) -> Any:
    return restored(x, x_scales) @ restored(w, w_scales).T


@cache
def compiled_passes() -> tuple[Callable[..., Quantized], Callable[..., Quantized]]:
    """What DeepGEMM needs before each of a SwiGLU's GEMMs, by Inductor."""
    return torch.compile(quantize_rows, dynamic=False), torch.compile(lambda x: quantize_rows(gated(x)), dynamic=False)


def rounded(x: Any) -> Any:
    return gw.dequantize(*gw.quantize(x, "e4m3", ROWS), ROWS)


def _fp8_step(name: str, shape: str, deep_gemm: Callable[..., Any], **fields: Any) -> Step:
    peers = {"DeepGEMM": deep_gemm} if find_spec("deep_gemm") else {}
    return Step(name, f"{shape}, block-scaled FP8", given=list, differentiate=result, peers=peers, **fields)


def linear(name: str, m: int, k: int, n: int, **fields: Any) -> Step:
    def function(x: Any, x_scales: Any, w: Any, w_scales: Any) -> Any:
        return gw.dequantize(x, x_scales, ROWS) @ gw.dequantize(w, w_scales, TILES).T

    def arguments() -> Tensors:
        return [*quantize_rows(normal(m, k, dtype=BF16)), *quantized_weight(n, k)]

    fields |= {"function": function, "arguments": arguments, "unfused": by_cublaslt, "exact": exactly}
    return _fp8_step(name, f"M={m}, {k}-{n}", by_deep_gemm, flops=2 * m * k * n, **fields)


def ffn(name: str, m: int, width: int, hidden: int, **fields: Any) -> Step:
    def function(x: Any, *weights: Any) -> Any:
        both = rounded(x) @ gw.dequantize(*weights[:2], TILES).T
        return rounded(gated(both)) @ gw.dequantize(*weights[2:], TILES).T

    def unfused(multiply: Callable[..., Any], x: Any, *weights: Any) -> Any:
        return multiply(*quantize_rows(gated(multiply(*quantize_rows(x), *weights[:2]))), *weights[2:])

    def deep_gemm(x: Any, *weights: Any) -> Any:
        first, second = compiled_passes()
        return by_deep_gemm(*second(by_deep_gemm(*first(x), *weights[:2])), *weights[2:])

    def arguments() -> Tensors:
        return [normal(m, width, dtype=BF16), *quantized_weight(2 * hidden, width), *quantized_weight(width, hidden)]

    fields |= {"unfused": partial(unfused, by_cublaslt), "exact": partial(unfused, exactly), "arguments": arguments}
    shape = f"M={m}, {width}-2x{hidden}-{width}"
    return _fp8_step(name, shape, deep_gemm, function=function, flops=6 * m * width * hidden, **fields)


def moe(name: str, tokens: int, sizes: tuple[int, ...], **fields: Any) -> Step:
    """cuBLASLt has no grouped form, so PyTorch's dequantises the weights, and multiplies in bf16."""
    width, hidden, count, k = sizes

    def function(x: Any, ids: Any, shares: Any, *weights: Any) -> Any:
        by = gw.route(ids, experts=count)
        both = rounded(by.dispatch(x)) @ gw.dequantize(*weights[:2], TILES)[by].T
        return by.combine(rounded(gated(both)) @ gw.dequantize(*weights[2:], TILES)[by].T, shares)

    def unfused(layer: Callable[..., Any], x: Any, ids: Any, shares: Any, *weights: Any) -> Any:
        def through_fp8(rows: Any) -> Any:
            return restored(*quantize_rows(rows)).to(x.dtype) if len(rows) else rows

        matrices = (restored(*pair).to(x.dtype) for pair in (weights[:2], weights[2:]))
        return layer(through_fp8(x), *matrices, ids, shares, lambda both: through_fp8(gated(both)))

    def deep_gemm(x: Any, ids: Any, shares: Any, *weights: Any) -> Any:
        (first, second), (sources, groups, places) = compiled_passes(), padded_groups(ids, count)
        both = by_deep_gemm(*first(x[sources]), *weights[:2], groups)
        return combined(by_deep_gemm(*second(both), *weights[2:], groups), places, shares)

    def arguments() -> Tensors:
        scores, ids = normal(tokens, count, dtype=FP32).topk(k)
        weights = *quantized_weight(count, 2 * hidden, width), *quantized_weight(count, width, hidden)
        return [normal(tokens, width, dtype=BF16), ids, scores.softmax(-1).to(BF16), *weights]

    fields |= {"unfused": partial(unfused, experts.by_grouped_mm), "exact": partial(unfused, experts.expert_by_expert)}
    shape, flops = (
        f"{tokens} tokens, {width}-2x{hidden}-{width}, {k} of {count} experts",
        6 * tokens * k * width * hidden,
    )
    return _fp8_step(name, shape, deep_gemm, function=function, arguments=arguments, flops=flops, **fields)


def padded_groups(ids: Any, count: int) -> tuple[Any, Any, Any]:
    """With each expert's rows padded to 128: each row's token and its expert, or -1, and each choice's row."""
    chosen, order = ids.flatten().sort()
    bounds = torch.searchsorted(chosen, torch.arange(count + 1, device=ids.device))
    padding = -bounds.diff() % 128
    rows = torch.arange(len(order), device=ids.device) + (padding.cumsum(0) - padding)[chosen]
    sources = ids.new_zeros((len(order) // 128 + count + 1) * 128)
    groups = torch.full_like(sources, -1).scatter(0, rows, chosen).int()
    return sources.scatter(0, rows, order // ids.shape[1]), groups, rows.scatter(0, order, rows).view_as(ids)


@torch.compile(dynamic=False)
def combined(rows: Any, places: Any, shares: Any) -> Any:
    return (rows[places] * shares[..., None]).sum(1)


def fp32_mlp(name: str, m: int, widths: list[int], tf32: bool, trains: bool = False) -> Step:
    def function(x: Any, *parameters: Any) -> Any:
        for index, (w, b) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
            x = functional.linear(functional.silu(x) if index else x, w, b)
        return x

    def arguments() -> Tensors:
        layers = ((weight(n, k, FP32), normal(n, dtype=FP32)) for k, n in pairwise(widths))
        return [normal(m, widths[0], dtype=FP32), *(each for layer in layers for each in layer)]

    form = ["TF32" if tf32 else "fp32", *["SiLU"] * (len(widths) > 2), *["with gradients"] * trains]
    return Step(
        name,
        f"M={m}, {'-'.join(map(str, widths))}, {', '.join(form)}",
        function,
        arguments,
        given=lambda: [normal(m, widths[-1], dtype=FP32)] * trains,
        flops=(6 if trains else 2) * m * sum(k * n for k, n in pairwise(widths)),
        differentiate=first_derivatives if trains else result,
        options={"tf32": tf32},
        exact_type=torch.float64,
        most_error=1.5 if tf32 else 4,
    )


NARROW, SQUARE, WIDE = [64, 128, 128, 128, 16], [4096, 4096], [1024, 4096, 1024]
STEPS = [
    *(linear(f"fp8b-{m}", m, 7168, 4096) for m in (16, 256, 4096)),
    linear("fp8b-short", 4096, 2048, 7168),
    *(ffn(f"fp8b-ffn-{m}", m, 4096, 12288) for m in (16, 4096)),
    moe("fp8b-moe-256", 256, experts.QWEN, recorded={"DeepGEMM's GEMMs alone": 279}),
    moe("fp8b-moe-8192", 8192, experts.QWEN, recorded={"DeepGEMM's GEMMs alone": 637}),
    *(
        step
        for kind in ("fp32", "tf32")
        for step in (
            fp32_mlp(f"{kind}-mlp", 1 << 18, NARROW, kind == "tf32"),
            fp32_mlp(f"{kind}-gemm", 4096, SQUARE, kind == "tf32"),
            fp32_mlp(f"{kind}-train", 8192, WIDE, kind == "tf32", trains=True),
        )
    ),
]


def random_steps(count: int, seed: int) -> list[Step]:
    """Each kind in turn, with log-uniform sizes."""
    rng, steps = random.Random(seed), list[Step]()

    def size(low: int, high: int, unit: int) -> int:
        return unit * round(low * (high / low) ** rng.random() / unit)

    for index in range(count):
        name, m, k, n = f"random{index}", size(4, 8192, 4), size(512, 8192, 512), size(512, 8192, 512)
        widths = [size(16, 256, 8) for _ in range(rng.randint(3, 5))]
        kinds = [
            linear(name, m, k, n),
            fp32_mlp(name, m, [k, n], tf32=rng.random() < 0.5),
            ffn(name, m, k, n),
            fp32_mlp(name, size(2000, 1 << 19, 1), widths, tf32=rng.random() < 0.5),
        ]
        steps.append(kinds[index % len(kinds)])
    return steps


def steps(count: int, seed: int | None) -> list[Step]:
    return STEPS if seed is None else random_steps(count, seed)


if __name__ == "__main__":
    sys.exit(training.main("formats", __doc__, steps))
