"""Checks and times layers of SwiGLU experts beside PyTorch's grouped GEMMs, from a router's ids to the result."""

import random
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import gemmweave as gw
from benchmarks import training
from benchmarks.forms import BF16, Tensors, normal, weight
from benchmarks.steps import Step, first_derivatives

# Each model's hidden width, its experts' width, their number, and a token's choices.
MODELS = {
    "Qwen3-30B-A3B": (2048, 768, 128, 8),
    "Mixtral-8x7B": (4096, 14336, 8, 2),
    "OLMoE": (2048, 1024, 64, 8),
    "DeepSeek-V2-Lite": (2048, 1408, 64, 6),
    "GPT-OSS-20B": (2880, 2880, 32, 4),
    "Granite-3B": (1536, 512, 40, 8),
}
MOST_FLOPS = 3e12


def gated(both: Any) -> Any:
    gate, up = both.chunk(2, -1)
    return functional.silu(gate) * up


def fused(x: Any, gate_up: Any, down: Any, ids: Any, weights: Any) -> Any:
    by = gw.route(ids, experts=len(down))
    return by.combine(gated(by.dispatch(x) @ gate_up[by].T) @ down[by].T, weights)


def by_grouped_mm(x: Any, gate_up: Any, down: Any, ids: Any, weights: Any, gated: Any = gated) -> Any:
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    hidden = gated(torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends))
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    rows = torch._grouped_mm(hidden, down.mT, ends)[places].unflatten(0, ids.shape)
    return (rows * weights[..., None]).sum(1)


def expert_by_expert(x: Any, gate_up: Any, down: Any, ids: Any, weights: Any, gated: Any = gated) -> Any:
    y = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        tokens, slots = torch.where(ids == expert)
        y = y.index_add(0, tokens, gated(x[tokens] @ first.T) @ second.T * weights[tokens, slots, None])
    return y


def result(function: Callable[..., Any], arguments: Tensors, given: Tensors) -> tuple[torch.Tensor, ...]:
    with torch.no_grad():
        return (function(*arguments),)


def layer(name: str, tokens: int, sizes: tuple[int, ...], skew: float = 0, trains: bool = False) -> Step:
    """The ids are the largest of normal scores. Each expert's are moved by `skew` times a normal number of its own."""
    width, hidden, experts, k = sizes

    def arguments() -> Tensors:
        own, shared = normal(tokens, experts, dtype=torch.float32), normal(experts, dtype=torch.float32)
        scores, ids = (own + skew * shared).topk(k)
        gate_up, down = weight(experts * 2 * hidden, width, BF16), weight(experts * width, hidden, BF16)
        matrices = gate_up.view(experts, -1, width), down.view(experts, width, hidden)
        return [normal(tokens, width, dtype=BF16), *matrices, ids, scores.softmax(-1).to(BF16)]

    form = ", ".join([f"{k} of {experts} experts", *["skewed"] * bool(skew), *["with gradients"] * trains])
    return Step(
        name,
        f"{tokens} tokens, {width}-2x{hidden}-{width}, bf16, {form}",
        fused,
        arguments,
        given=lambda: [normal(tokens, width, dtype=BF16)] * trains,
        flops=(18 if trains else 6) * tokens * k * width * hidden,
        differentiate=first_derivatives if trains else result,
        unfused=by_grouped_mm,
        exact=expert_by_expert,
    )


QWEN = MODELS["Qwen3-30B-A3B"]
LAYERS = [
    *(layer(f"moe-qwen-{tokens}", tokens, QWEN) for tokens in (4, 256, 8192)),
    layer("moe-qwen-skewed", 8192, QWEN, skew=1),
    layer("moe-mixtral-4096", 4096, MODELS["Mixtral-8x7B"]),
    layer("moe-fine", 24576, (1536, 256, 128, 8)),
    layer("moe-qwen-train", 8192, QWEN, trains=True),
]


def random_layers(count: int, seed: int) -> list[Step]:
    """The models' layers, with a log-uniform number of tokens."""
    rng, layers = random.Random(seed), list[Step]()
    while len(layers) < count:
        tokens, sizes = round(20_000 ** rng.random()), rng.choice(list(MODELS.values()))
        drawn = layer(f"random{len(layers)}", tokens, sizes, skew=rng.choice([0, 0.5, 1]), trains=rng.random() < 0.25)
        layers += [drawn] * (drawn.flops <= MOST_FLOPS)
    return layers


def steps(count: int, seed: int | None) -> list[Step]:
    return LAYERS if seed is None else random_layers(count, seed)


if __name__ == "__main__":
    sys.exit(training.main("experts", __doc__, steps))
