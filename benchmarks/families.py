"""Programs that reach the kernels which the workloads and the sweep do not. They are timed only for the cost model."""

import random
from typing import Any

import gemmweave as gw
from benchmarks import experts, formats, steps
from benchmarks.forms import BF16, Program, form, normal
from benchmarks.sweep import ALIGNED, CHAIN_WIDTHS

# The width, the experts' width, their number and a token's choices. They are small, since no row of their float64
# reference repeats, and still too large for L2.
EXPERTS = [(1024, 384, 64, 8), (1536, 256, 64, 4), (2048, 1024, 8, 2), (768, 512, 32, 4)]
EACH = 4  # programs of each form, for a seed


def _forward(step: steps.Step) -> Program:
    fields = {"name": step.name, "description": step.description, "flops": step.flops, "options": step.options}
    return Program(program=step.function, inputs=step.arguments, **fields)


@form
def gradients(name: str, m: int, widths: list[int], activation: str) -> Program:
    step = steps.mlp(name, m, widths, BF16, activation, biases=True)
    backward = gw.vjp(step.function, ("x", "parameters")).__wrapped__
    return Program(
        name=name,
        description=f"{step.description}, backward",
        program=lambda grad, *arguments: backward(*arguments, grad=grad),
        inputs=lambda: [*step.given(), *step.arguments()],
        flops=step.flops,
    )


@form
def expert_layer(name: str, m: int, sizes: tuple[int, ...], fp8: bool) -> Program:
    return _forward(formats.moe(name, m, sizes) if fp8 else experts.layer(name, m, sizes))


@form
def block_scaled(name: str, m: int, k: int, n: int, gated: bool) -> Program:
    return _forward((formats.ffn if gated else formats.linear)(name, m, k, n))


@form
def fp32_mlp(name: str, m: int, widths: list[int], tf32: bool) -> Program:
    return _forward(formats.fp32_mlp(name, m, widths, tf32))


@form
def row_function(name: str, m: int, width: int, function: str) -> Program:
    def program(x: Any) -> Any:
        return getattr(gw, function)(x)

    return Program(
        name=name,
        description=f"M={m}, {width}, bf16, {function}",
        program=program,
        inputs=lambda: [normal(m, width, dtype=BF16)],
        flops=m * width,
    )


# The dense rows of benchmarks/formats.py.
WORKLOADS = [
    *(block_scaled(f"fp8b-{m}", m, 7168, 4096, gated=False) for m in (16, 256, 4096)),
    block_scaled("fp8b-short", 4096, 2048, 7168, gated=False),
    *(block_scaled(f"fp8b-ffn-{m}", m, 4096, 12288, gated=True) for m in (16, 4096)),
    *(fp32_mlp("fp32-mlp", 1 << 18, formats.NARROW, tf32) for tf32 in (False, True)),
    *(fp32_mlp("fp32-gemm", 4096, formats.SQUARE, tf32) for tf32 in (False, True)),
]


def draw(seed: int) -> list[Program]:
    """Each form in turn. M is log-uniform."""
    rng, drawn = random.Random(seed), list[Program]()

    def rows(low: int, high: int) -> int:
        return round(low * (high / low) ** rng.random())

    def layers(least: int, most: int) -> list[int]:
        return rng.choices([each for each in CHAIN_WIDTHS if least <= each <= most], k=rng.randint(3, 5))

    in_blocks = [pair for pair in ALIGNED if not (pair[0] % 128 or pair[1] % 128) and pair[0] * pair[1] < 3e7]
    for index in range(EACH):
        name, is_odd = f"family{index}", index % 2 == 1
        widths = list(rng.choice(in_blocks)) if is_odd else layers(16, 256)
        trained = layers(256, 1024)[:3] if is_odd else layers(16, 128)  # by GEMMs, or by one backward kernel
        drawn += [
            gradients(name, rows(2000, 400_000), trained, rng.choice(["ReLU", "tanh GELU"])),
            expert_layer(name, rows(4, 2048), rng.choice(EXPERTS), fp8=is_odd),
            block_scaled(name, rows(4, 8192), *rng.choice(in_blocks), gated=is_odd),
            fp32_mlp(name, rows(100, 4096 if is_odd else 400_000), widths, tf32=rng.random() < 0.5),
            row_function(name, rows(100, 20_000), rng.choice(ALIGNED)[0], rng.choice(["layer_norm", "softmax"])),
        ]
    return drawn
