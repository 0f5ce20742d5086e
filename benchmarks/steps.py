"""Training steps. Each function is written once, in PyTorch, and runs fused, eagerly and compiled."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional

from benchmarks.forms import BF16, FP16, Tensors, normal, weight
from benchmarks.sweep import CHAIN_WIDTHS

ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "ReLU": functional.relu,
    "tanh GELU": partial(functional.gelu, approximate="tanh"),
    "sin": torch.sin,
    "softplus": functional.softplus,
}


def first_derivatives(function: Callable[..., Any], arguments: Tensors, given: Tensors) -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(function(*arguments), [each for each in arguments if each.requires_grad], given or None)


def eikonal(function: Callable[..., Any], arguments: Tensors, given: Tensors) -> tuple[torch.Tensor, ...]:
    """A loss on the distance and on its gradient, whose length should be 1."""
    distance = function(*arguments)
    (normals,) = torch.autograd.grad(distance, arguments[0], given, create_graph=True)
    loss = distance.float().square().sum() + (normals.float().norm(dim=-1) - 1).square().sum()
    return torch.autograd.grad(loss, arguments[1:])


@dataclass(frozen=True)
class Step:
    name: str
    description: str
    function: Callable[..., Any]
    arguments: Callable[[], Tensors]
    given: Callable[[], Tensors]  # the gradient of its result, unless that is a loss
    flops: int
    needs_dx: bool = True
    differentiate: Callable[..., tuple[torch.Tensor, ...]] = first_derivatives
    unfused: Callable[..., Any] | None = None  # what PyTorch runs, where it cannot run the function itself
    exact: Callable[..., Any] | None = None  # the same, for the reference
    exact_type: torch.dtype = torch.float32
    most_error: float = 1.5  # times eager's, for each result
    options: Mapping[str, Any] = field(default_factory=dict)
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # beside eager and torch.compile
    recorded: Mapping[str, float] = field(default_factory=dict)  # as in forms.py

    def run(self, function: Callable[..., Any], count: int, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The gradients. The first `count` inputs are the arguments."""
        needs = [each.is_floating_point() and (place > 0 or self.needs_dx) for place, each in enumerate(inputs[:count])]
        leaves = [each.detach().requires_grad_(flag) for each, flag in zip(inputs, needs, strict=False)]
        return self.differentiate(function, leaves, list(inputs[count:]))


def mlp(name: str, m: int, widths: list[int], dtype: torch.dtype, activation: str, biases: bool, **fields: Any) -> Step:
    layers, activate = len(widths) - 1, ACTIVATIONS[activation]

    def function(x: Any, *parameters: Any) -> Any:
        for index in range(layers):
            x = functional.linear(activate(x) if index else x, *parameters[index::layers])
        return x

    def arguments() -> Tensors:
        weights = [weight(n, k, dtype) for k, n in pairwise(widths)]
        return [normal(m, widths[0], dtype=dtype), *weights, *(normal(n, dtype=dtype) for n in widths[1:] if biases)]

    form = ", ".join(["bf16" if dtype is BF16 else "fp16", *["biases"] * biases, activation])
    return Step(
        name,
        f"M={m}, {'-'.join(map(str, widths))}, {form}" + ("" if fields.get("needs_dx", True) else ", no dx"),
        function,
        arguments,
        given=lambda: [normal(m, widths[-1], dtype=dtype, scale=1 / 16)],
        flops=6 * m * sum(k * n for k, n in pairwise(widths)),
        **fields,
    )


def swiglu(name: str, m: int, c: int, hidden: int) -> Step:
    def block(multiply: Callable[..., Any], x: Any, gate: Any, up: Any, down: Any) -> Any:
        return multiply(x @ gate.T, x @ up.T) @ down.T

    peers = {}
    if find_spec("liger_kernel"):
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction

        peers["Liger"] = partial(block, LigerSiLUMulFunction.apply)
    return Step(
        name,
        f"M={m}, {c}-2x{hidden}-{c}, bf16, SwiGLU",
        lambda x, gate, up, down: block(lambda g, u: functional.silu(g) * u, x, gate, up, down),
        lambda: [normal(m, c, dtype=BF16), weight(hidden, c, BF16), weight(hidden, c, BF16), weight(c, hidden, BF16)],
        given=lambda: [normal(m, c, dtype=BF16)],
        flops=18 * m * c * hidden,
        peers=peers,
    )


def loss(name: str, m: int, k: int, classes: int) -> Step:
    peers = {}
    if find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        peers["Liger"] = liger_fused_linear_cross_entropy
    return Step(
        name,
        f"M={m}, {k}-{classes}, bf16, mean cross-entropy",
        lambda h, w, labels: functional.cross_entropy(functional.linear(h, w).float(), labels),
        lambda: [normal(m, k, dtype=BF16), weight(classes, k, BF16), torch.randint(classes, (m,), device="cuda")],
        given=list,
        flops=6 * m * k * classes,
        peers=peers,
    )


STEPS = [
    mlp("train-ngp", 1 << 20, [32, 64, 64, 16], FP16, "ReLU", biases=False, recorded={"tiny-cuda-nn": 1078}),
    mlp("train-w64", 1 << 20, [64] * 6, FP16, "ReLU", biases=False, recorded={"tiny-cuda-nn": 2161}),
    mlp("train-w128", 1 << 19, [128] * 6, FP16, "ReLU", biases=False, recorded={"tiny-cuda-nn": 2453}),
    mlp("train-siren", 1 << 18, [2, 256, 256, 256, 256, 3], BF16, "sin", biases=True, needs_dx=False),
    mlp("train-eikonal", 1 << 18, [3, 64, 64, 64, 1], BF16, "softplus", biases=True, differentiate=eikonal),
    mlp("train-dlrm", 65536, [13, 512, 256, 128], FP16, "ReLU", biases=True, needs_dx=False),
    mlp("train-block128", 200704, [128, 512, 128], BF16, "tanh GELU", biases=True),
    swiglu("train-transition", m=147456, c=128, hidden=512),
    mlp("train-vit", 25216, [768, 3072, 768], BF16, "tanh GELU", biases=True),
    swiglu("train-ffn", m=8192, c=2048, hidden=8192),
    loss("loss-llama", m=8192, k=2048, classes=128256),
    loss("loss-small", m=16384, k=896, classes=151936),
]


def random_steps(count: int, seed: int) -> list[Step]:
    """Chains as the sweep draws them."""
    rng, steps = random.Random(seed), list[Step]()
    for index in range(count):
        m, hidden = round(300 * (400_000 / 300) ** rng.random()), rng.choices(CHAIN_WIDTHS[4:], k=rng.randint(1, 4))
        widths = [rng.choice(CHAIN_WIDTHS), *hidden, rng.choice(CHAIN_WIDTHS)]
        dtype, activation = rng.choice([FP16, BF16]), rng.choice(["ReLU", "tanh GELU"])
        steps.append(mlp(f"random{index}", m, widths, dtype, activation, biases=rng.random() < 0.7))
    return steps
