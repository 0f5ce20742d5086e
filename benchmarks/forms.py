"""The kinds of workload. Each is written for gemmweave, for its peers in PyTorch, and as a reference in fp32."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self, TypeVar

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

import gemmweave as gw

Tensors = list[torch.Tensor]
FP16, BF16, E4M3 = torch.half, torch.bfloat16, torch.float8_e4m3fn


@dataclass(frozen=True, kw_only=True)
class Program:
    name: str
    description: str
    program: Callable[..., Any]  # for gw.fuse
    inputs: Callable[[], Tensors]
    flops: int
    options: Mapping[str, Any] = field(default_factory=dict)
    recipe: Mapping[str, Any] = field(default_factory=dict)  # what `from_recipe` makes it again from, as JSON

    def specs(self) -> list[gw.Spec]:
        """The inputs' shapes and types. This needs no GPU."""
        with FakeTensorMode():
            return [gw.Spec(each.shape, each.dtype) for each in self.inputs()]

    def at(self, m: int) -> Self:
        return from_recipe({**self.recipe, "m": m})


@dataclass(frozen=True, kw_only=True)
class Workload(Program):
    reference: Callable[..., Any]  # takes the inputs as they are, and computes in fp32
    peers: Mapping[str, Callable[..., Any]]  # in PyTorch; the first is also given to torch.compile
    # Other tools' microseconds, recorded on an H100 80GB HBM3 with CUDA 13.0, PyTorch 2.11 and Triton 3.6.
    recorded: Mapping[str, float] = field(default_factory=dict)
    bare: Callable[..., Any] | None = None  # cuBLASLt on the matmul alone
    roundings: int = 1  # how often a value is rounded to 16 bits between the inputs and an output
    fp8: bool = False


Made = TypeVar("Made", bound=Program)
FORMS: dict[str, Callable[..., Any]] = {}


def form(make: Callable[..., Made]) -> Callable[..., Made]:
    """Marks a function that makes programs, and has each remember its arguments."""

    @functools.wraps(make)
    def remembering(*args: Any, **kwargs: Any) -> Made:
        given = inspect.signature(make).bind(*args, **kwargs).arguments
        recipe = {"form": make.__name__, **given, **given.get("fields", {})}
        recipe = {name: value for name, value in recipe.items() if name not in ("fields", "recorded")}
        if "dtype" in recipe:
            recipe["dtype"] = str(recipe["dtype"]).removeprefix("torch.")
        return replace(make(*args, **kwargs), recipe=recipe)

    FORMS[make.__name__] = remembering
    return remembering


def from_recipe(recipe: Mapping[str, Any]) -> Any:
    arguments = dict(recipe)
    if "dtype" in arguments:
        arguments["dtype"] = getattr(torch, arguments["dtype"])
    return FORMS[arguments.pop("form")](**arguments)


def normal(*shape: int, dtype: torch.dtype, scale: float = 1) -> torch.Tensor:
    return (torch.randn(shape, device="cuda") * scale).to(dtype)


def weight(n: int, k: int, dtype: torch.dtype) -> torch.Tensor:
    return normal(n, k, dtype=dtype, scale=(2 / k) ** 0.5)


@form
def chain(name: str, m: int, widths: list[int], slope: float | None = None, **fields: Any) -> Workload:
    """A chain of fp16 layers without biases: a leaky ReLU on every layer if there is a slope, else ReLUs between."""

    def layers(multiply: Callable[..., Any], ops: Any, x: Any, weights: Any, slope: Any) -> Any:
        for index, w in enumerate(weights):
            x = multiply(x, w)
            if slope is not None:
                x = ops.leaky_relu(x, slope)
            elif index + 1 < len(weights):
                x = ops.relu(x)
        return x

    def program(x: Any, *weights: Any, slope: float | None = slope) -> Any:  # a run-time slope, as a config's is
        return layers(lambda x, w: x @ w.T, gw, x, weights, slope)

    def eager(x: Any, *weights: Any) -> Any:
        return layers(functional.linear, functional, x, weights, slope)

    def reference(x: Any, *weights: Any) -> Any:
        return layers(lambda x, w: x.half().float() @ w.float().T, functional, x, weights, slope)

    zeros: dict[int, torch.Tensor] = {}

    def epilogues(x: Any, *weights: Any) -> Any:
        for w in weights[:-1]:
            if len(w) not in zeros:
                zeros[len(w)] = w.new_zeros(len(w))
            x = torch._addmm_activation(zeros[len(w)], x, w.T)
        return x @ weights[-1].T

    return Workload(
        name=name,
        description=f"M={m}, {'-'.join(map(str, widths))}, fp16, {'leaky ReLU' if slope else 'ReLU'}",
        program=program,
        inputs=lambda: [normal(m, widths[0], dtype=FP16), *(weight(n, k, FP16) for k, n in pairwise(widths))],
        reference=reference,
        peers={"eager": eager} if slope else {"eager": eager, "cuBLASLt epilogues": epilogues},
        flops=2 * m * sum(k * n for k, n in pairwise(widths)),
        roundings=len(widths) - 1,
        **fields,
    )


@form
def mlp(
    name: str, m: int, widths: list[int], dtype: torch.dtype, activation: str, every_layer: bool = False, **fields: Any
) -> Workload:
    """An MLP with biases. The activation is "GELU" (tanh) or "ReLU"."""
    activated = len(widths) - (1 if every_layer else 2)
    form = f"{activation} on every layer" if every_layer else activation

    def layers(layer: Callable[..., Any], x: Any, parameters: Any) -> Any:
        for index, (w, b) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
            x = layer(x, w, b, index < activated)
        return x

    def activate(ops: Any, z: Any, active: bool) -> Any:
        if not active:
            return z
        return ops.gelu(z, approximate="tanh") if activation == "GELU" else ops.relu(z)

    def program(x: Any, *parameters: Any) -> Any:
        return layers(lambda x, w, b, active: activate(gw, x @ w.T + b, active), x, parameters)

    def eager(x: Any, *parameters: Any) -> Any:
        return layers(lambda x, w, b, active: activate(functional, functional.linear(x, w, b), active), x, parameters)

    def reference(x: Any, *parameters: Any) -> Any:
        return layers(lambda x, w, b, active: activate(functional, product(x.to(dtype), w) + b, active), x, parameters)

    def with_epilogue(x: Any, w: Any, b: Any, active: bool) -> Any:
        return torch._addmm_activation(b, x, w.T, use_gelu=activation == "GELU") if active else torch.addmm(b, x, w.T)

    def inputs() -> Tensors:
        pairs = ((weight(n, k, dtype), normal(n, dtype=dtype)) for k, n in pairwise(widths))
        return [normal(m, widths[0], dtype=dtype), *(each for pair in pairs for each in pair)]

    return Workload(
        name=name,
        description=f"M={m}, {'-'.join(map(str, widths))}, {'bf16' if dtype is BF16 else 'fp16'}, biases, {form}",
        program=program,
        inputs=inputs,
        reference=reference,
        peers={"eager": eager, "cuBLASLt epilogues": lambda x, *parameters: layers(with_epilogue, x, parameters)},
        flops=2 * m * sum(k * n for k, n in pairwise(widths)),
        roundings=len(widths) - 1,
        **fields,
    )


@form
def gated_mlp(name: str, m: int, c: int, hidden: int, **fields: Any) -> Workload:
    return Workload(
        name=name,
        description=f"M={m}, {c}-2x{hidden}-{c}, bf16, SwiGLU",
        program=lambda x, w, down: (gw.silu(x @ w[:hidden].T) * (x @ w[hidden:].T)) @ down.T,
        inputs=lambda: [normal(m, c, dtype=BF16), weight(2 * hidden, c, BF16), weight(c, hidden, BF16)],
        reference=lambda x, w, down: product(gate(product(x, w)).to(BF16), down),
        peers={"eager": lambda x, w, down: gate(x @ w.T) @ down.T},
        flops=6 * m * c * hidden,
        roundings=2,
        **fields,
    )


@form
def convnext(name: str, m: int, c: int, **fields: Any) -> Workload:
    """The part of a ConvNeXt block after its depthwise convolution."""

    def program(x: Any, skip: Any, gamma: Any, beta: Any, w1: Any, b1: Any, w2: Any, b2: Any, scale: Any) -> Any:
        return skip + scale * (gw.gelu(gw.layer_norm(x, gamma, beta, 1e-6) @ w1.T + b1) @ w2.T + b2)

    def eager(x: Any, skip: Any, gamma: Any, beta: Any, w1: Any, b1: Any, w2: Any, b2: Any, scale: Any) -> Any:
        hidden = functional.gelu(functional.linear(functional.layer_norm(x, (c,), gamma, beta, 1e-6), w1, b1))
        return torch.addcmul(skip, scale, functional.linear(hidden, w2, b2))

    def inputs() -> Tensors:
        x, skip, gamma, beta, b1, b2, scale = (
            normal(*shape, dtype=BF16) for shape in ((m, c), (m, c), (c,), (c,), (4 * c,), (c,), (c,))
        )
        return [x, skip, gamma, beta, weight(4 * c, c, BF16), b1, weight(c, 4 * c, BF16), b2, scale]

    return Workload(
        name=name,
        description=f"M={m}, {c}-{4 * c}-{c}, bf16, layer norm, biases, erf GELU, scale, residual",
        program=program,
        inputs=inputs,
        reference=lambda *inputs: eager(*(each.float() for each in inputs)),
        peers={"eager": eager},
        flops=16 * m * c * c,
        roundings=3,
        **fields,
    )


@form
def gemm(name: str, m: int, k: int, n: int, **fields: Any) -> Workload:
    return Workload(
        name=name,
        description=f"M={m}, {k}-{n}, bf16",
        program=lambda x, w: x @ w.T,
        inputs=lambda: [normal(m, k, dtype=BF16), weight(n, k, BF16)],
        reference=product,
        peers={"eager": functional.linear},
        flops=2 * m * n * k,
        **fields,
    )


@form
def linear(name: str, m: int, k: int, n: int, **fields: Any) -> Workload:
    return Workload(
        name=name,
        description=f"M={m}, {k}-{n}, bf16, bias",
        program=lambda x, w, b: x @ w.T + b,
        inputs=lambda: [normal(m, k, dtype=BF16), weight(n, k, BF16), normal(n, dtype=BF16)],
        reference=lambda x, w, b: product(x, w) + b,
        peers={"eager": functional.linear},
        flops=2 * m * n * k,
        **fields,
    )


@form
def lora(name: str, m: int, k: int, n: int, rank: int, **fields: Any) -> Workload:
    def inputs() -> Tensors:
        return [normal(m, k, dtype=BF16), weight(n, k, BF16), weight(rank, k, BF16), weight(n, rank, BF16)]

    return Workload(
        name=name,
        description=f"M={m}, {k}-{n}, bf16, LoRA of rank {rank}",
        program=lambda x, w, a, b, s=0.5: x @ w.T + (x @ a.T) @ b.T * s,
        inputs=inputs,
        reference=lambda x, w, a, b: product(x, w) + product(product(x, a).to(BF16), b) * 0.5,
        peers={"eager": lambda x, w, a, b: (x @ w.T).addmm_(x @ a.T, b.T, alpha=0.5)},
        bare=lambda x, w, a, b: x @ w.T,
        flops=2 * m * (n * k + rank * (n + k)),
        roundings=2,
        **fields,
    )


@form
def skip_mlp(name: str, m: int, k: int, width: int, depth: int, **fields: Any) -> Workload:
    """NeRF's trunk: ReLU layers with biases, of which the one after the middle also takes the input again."""
    skip = depth // 2 + 1

    def layers(layer: Callable[..., Any], joining: Callable[..., Any], x: Any, parameters: Any) -> Any:
        h = x
        for index, (w, b) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
            h = joining(x, h, w, b) if index == skip else layer(h, w, b)
        return h

    def program(x: Any, *parameters: Any) -> Any:
        def joining(x: Any, h: Any, w: Any, b: Any) -> Any:
            return gw.relu(x @ w[:, :k].T + h @ w[:, k:].T + b)

        return layers(lambda h, w, b: gw.relu(h @ w.T + b), joining, x, parameters)

    def in_pytorch(layer: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, *rest: layers(layer, lambda x, h, w, b: layer(torch.cat([x, h], -1), w, b), x, rest)

    ks = [k if index == 0 else width + k if index == skip else width for index in range(depth)]

    def inputs() -> Tensors:
        pairs = ((weight(width, each, FP16), normal(width, dtype=FP16)) for each in ks)
        return [normal(m, k, dtype=FP16), *(each for pair in pairs for each in pair)]

    return Workload(
        name=name,
        description=f"M={m}, {k} to {depth} layers of {width} with a skip, fp16, biases, ReLU",
        program=program,
        inputs=inputs,
        reference=in_pytorch(lambda h, w, b: (product(h.half(), w) + b).relu()),
        peers={"eager": in_pytorch(lambda h, w, b: functional.linear(h, w, b).relu())},
        flops=2 * m * width * sum(ks),
        roundings=depth,
        **fields,
    )


@form
def encoded_mlp(name: str, m: int, frequencies: int, width: int, depth: int, **fields: Any) -> Workload:
    """The same trunk, from fp32 coordinates. Their positional encoding is part of the work."""
    trunk = skip_mlp(name, m, 3 + 6 * frequencies, width, depth)

    def from_points(function: Callable[..., Any]) -> Callable[..., Any]:
        def encoding_first(points: Any, *parameters: Any) -> Any:
            waves = [wave(points * 2.0**power) for power in range(frequencies) for wave in (torch.sin, torch.cos)]
            return function(torch.cat([points, *waves], -1).half(), *parameters)

        return encoding_first

    return replace(
        trunk,
        description=f"{trunk.description}, from 3 coordinates",
        program=from_points(trunk.program),
        inputs=lambda: [normal(m, 3, dtype=torch.float32), *trunk.inputs()[1:]],
        reference=from_points(trunk.reference),
        peers={name: from_points(peer) for name, peer in trunk.peers.items()},
        roundings=depth + 1,
        **fields,
    )


@form
def loss(name: str, m: int, k: int, classes: int, **fields: Any) -> Workload:
    """A language model's head, and the mean of its cross-entropy."""

    def program(h: Any, w: Any, labels: Any) -> Any:
        return functional.cross_entropy(functional.linear(h, w).float(), labels)

    def inputs() -> Tensors:
        return [normal(m, k, dtype=BF16), weight(classes, k, BF16), torch.randint(classes, (m,), device="cuda")]

    return Workload(
        name=name,
        description=f"M={m}, {k}-{classes}, bf16, mean cross-entropy",
        program=program,
        inputs=inputs,
        reference=lambda h, w, labels: functional.cross_entropy(product(h, w), labels),
        peers={"eager": program},
        flops=2 * m * k * classes,
        roundings=k // 16,  # the result is fp32, and each step of the tensor cores truncates the sums
        **fields,
    )


@form
def gelu_gradient(name: str, m: int, k: int, n: int, **fields: Any) -> Workload:
    """The gradient that goes into a layer with a tanh GELU, and its column sums, which are that of the bias."""
    linear, cubic = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715

    def program(dy: Any, w: Any, z: Any) -> Any:
        square = gw.minimum(z * z, 400)
        sigmoid = gw.sigmoid(z * (linear + cubic * square))
        dz = (dy @ w) * (sigmoid + (sigmoid - sigmoid * sigmoid) * (z * (linear + 3 * cubic * square)))
        return dz, dz.sum(0).to("bf16")

    def eager(dy: Any, w: Any, z: Any) -> Any:
        dz = torch.ops.aten.gelu_backward(dy @ w, z, approximate="tanh")
        return dz, dz.sum(0)

    return Workload(
        name=name,
        description=f"M={m}, {k}-{n}, bf16, times GELU's slope, with column sums",
        program=program,
        inputs=lambda: [normal(m, k, dtype=BF16), weight(k, n, BF16), normal(m, n, dtype=BF16)],
        reference=lambda *inputs: eager(*(each.float() for each in inputs)),
        peers={"eager": eager},
        bare=lambda dy, w, z: dy @ w,
        flops=2 * m * n * k,
        **fields,
    )


@form
def gelu_aux(name: str, m: int, k: int, n: int, **fields: Any) -> Workload:
    def both(gelu: Callable[..., Any], z: Any) -> Any:
        return gelu(z, approximate="tanh"), z

    return Workload(
        name=name,
        description=f"M={m}, {k}-{n}, bf16, bias, tanh GELU and its input",
        program=lambda x, w, b: both(gw.gelu, x @ w.T + b),
        inputs=lambda: [normal(m, k, dtype=BF16), weight(n, k, BF16), normal(n, dtype=BF16)],
        reference=lambda x, w, b: both(functional.gelu, product(x, w) + b),
        peers={"eager": lambda x, w, b: both(functional.gelu, functional.linear(x, w, b))},
        bare=lambda x, w, b: x @ w.T,
        flops=2 * m * n * k,
        **fields,
    )


@form
def swiglu(name: str, m: int, k: int, n: int, **fields: Any) -> Workload:
    return Workload(
        name=name,
        description=f"M={m}, {k}-2x{n}, bf16, SwiGLU",
        program=lambda x, w: gw.silu(x @ w[:n].T) * (x @ w[n:].T),
        inputs=lambda: [normal(m, k, dtype=BF16), weight(2 * n, k, BF16)],
        reference=lambda x, w: gate(product(x, w)),
        peers={"eager": lambda x, w: gate(x @ w.T)},
        bare=lambda x, w: x @ w.T,
        flops=4 * m * n * k,
        **fields,
    )


@form
def fp8(name: str, m: int, k: int, n: int, gated: bool = False, fast_accum: bool = True, **fields: Any) -> Workload:
    """An FP8 GEMM with per-tensor scales. `last` is the bias of a bf16 output, or the scale of a gated e4m3 one."""

    def inputs() -> Tensors:
        scales = [torch.full((), value, device="cuda") for value in (1.0, k**-0.5)]
        last = torch.full((), 8.0, device="cuda") if gated else normal(n, dtype=BF16)
        return [normal(m, k, dtype=E4M3), normal(2 * n if gated else n, k, dtype=E4M3), *scales, last]

    def program(x: Any, w: Any, sx: Any, sw: Any, last: Any) -> Any:
        if not gated:
            return x @ w.T * (sx * sw) + last
        return (gw.silu(x @ w[:n].T * (sx * sw)) * (x @ w[n:].T * (sx * sw)) * last).to("e4m3")

    def reference(x: Any, w: Any, sx: Any, sw: Any, last: Any) -> Any:
        accumulators = product(x, w) * sx * sw
        return (gate(accumulators) * last).clamp(-448, 448) if gated else accumulators + last

    def bare(x: Any, w: Any, sx: Any, sw: Any, last: Any) -> Any:
        return torch._scaled_mm(x, w.T, sx, sw, None if gated else last, out_dtype=BF16, use_fast_accum=fast_accum)

    def eager(*inputs: Any) -> Any:
        return (gate(bare(*inputs)) * inputs[-1]).clamp(-448, 448).to(E4M3) if gated else bare(*inputs)

    form = f"2x{n}, e4m3, SwiGLU" if gated else f"{n}, e4m3 to bf16, bias"
    return Workload(
        name=name,
        description=f"M={m}, {k}-{form}" + ("" if fast_accum else ", promoted"),
        program=program,
        inputs=inputs,
        reference=reference,
        peers={"eager": eager},
        bare=bare if gated else None,
        flops=2 * m * n * k * (2 if gated else 1),
        fp8=True,
        options={"fast_accum": fast_accum},
        **fields,
    )


def product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x.float() @ w.float().T


def gate(accumulators: torch.Tensor) -> torch.Tensor:
    gates, ups = accumulators.chunk(2, -1)
    return functional.silu(gates) * ups
