"""Expert layers, random routings, and the same layers as a plain loop in float64."""

import numpy as np
import torch
from torch.nn import functional

import gemmweave as gw
from tests.support.harness import Data

ROUTINGS = ("even", "skewed", "one expert", "dropped", "repeated", "none")


def moe(x, gate, up, down, ids, weights):
    by = gw.route(ids, experts=len(gate))
    rows = by.dispatch(x)
    hidden = gw.silu(rows @ gate[by].T) * (rows @ up[by].T)
    return by.combine(hidden @ down[by].T, weights)


def moe_arrays(data, tokens=40, width=64, hidden=48, experts=5, k=2, routing="dropped"):
    gate, up = (data.weight(experts, hidden, width) for _ in range(2))
    ids, weights = routed(data, tokens, k, experts, routing), data.normal(tokens, k, dtype="fp32")
    return data.normal(tokens, width), gate, up, data.weight(experts, width, hidden), ids, weights


def routed(data, tokens, k, experts, routing):
    random, shape = data.random, (tokens, k)
    ids = {
        "even": random.integers(0, experts, shape),
        "skewed": np.minimum(random.geometric(0.6, shape) - 1, experts - 1),
        "one expert": np.full(shape, random.integers(experts)),
        "dropped": random.choice([*range(experts), -1, experts, 2**32], shape),
        "repeated": random.integers(0, experts, (tokens, 1)).repeat(k, 1),
        "none": np.full(shape, -1),
    }
    return ids[routing].astype(np.int64)


def by_route(expert, x, ids, weights, experts):
    by = gw.route(ids, experts)
    return by.combine(expert(by.dispatch(x), by), weights)


def by_groups(expert, x, ends, weights, experts):
    return expert(x, gw.groups(ends))


def token_by_token(expert, x, ids, weights, experts):
    nothing, sums = expert(x[:1], 0) * 0, []
    for token, choices in enumerate(ids.tolist()):
        chosen = [(slot, each) for slot, each in enumerate(choices) if 0 <= each < experts]
        scales = [1 if weights is None else weights[token, slot] for slot, _ in chosen]
        terms = (scale * expert(x[token : token + 1], each) for scale, (_, each) in zip(scales, chosen, strict=True))
        sums.append(sum(terms, nothing))
    return torch.cat(sums)


def group_by_group(expert, x, ends, weights, experts):
    starts = [0, *ends.tolist()]
    parts = [expert(x[starts[each] : starts[each + 1]], each) for each in range(experts)]
    return torch.cat([*parts, 0 * expert(x[starts[-1] :], 0)])


class RandomLayer:
    """One to three expert matmuls with random epilogues and layouts, behind a router or on sorted rows."""

    def __init__(self, seed, dtype="fp16"):
        self.data, self.floats = Data(seed, dtype), []
        self._pick = lambda *options: options[self.data.random.integers(len(options))]
        self.experts, self.is_sorted = self._pick(1, 2, 3, 5, 9, 40), self._pick(False, False, False, True)
        self.tokens, k, routing = self._pick(1, 2, 7, 33, 70), self._pick(1, 2, 3, 8), self._pick(*ROUTINGS, "even")
        self.index = routed(self.data, self.tokens, k, self.experts, routing)
        if self.is_sorted:
            self.tokens, counts = self.index.size, (self.index.reshape(-1, 1) == np.arange(self.experts)).sum(0)
            self.index = counts.cumsum().astype(np.int32)
        first = self.width = self._width()
        self._x = self._add(self.data.normal(self.tokens, first))
        self._before = self._pick(None, None, self._shared_scale)
        self._before = self._before and self._before()
        self._steps = [step() for _ in range(self._pick(1, 2, 2, 3)) for step in (self._matmul, self._epilogue)]
        weights = self.data.normal(self.tokens, k, dtype=self._pick(dtype, "fp32"))
        self._weights = None if self.is_sorted or self._pick(0, 1, 1, 1) == 0 else self._add(weights)
        has_shared = not self.is_sorted and self._pick(False, False, True)
        self._shared = self._add(self.data.weight(self.width, first)) if has_shared else None

        self.forward = gw.fuse(
            lambda floats, index: self._run(floats, index, by_groups if self.is_sorted else by_route)
        )
        self.first = gw.vjp(self.forward, "floats")
        self.second = gw.vjp(self.first, "floats", grad_name="second_grad")
        self.grad = self.data.normal(self.tokens, self.width)
        self.second_grad = ([self.data.normal(*each.shape, dtype=each.dtype.name) for each in self.floats],)

    def _run(self, floats, index, through):
        def expert(h, by):
            for step in self._steps:
                h = step(h, floats, by)
            return h

        x = floats[self._x]
        x = self._before(x, floats, None) if self._before else x
        y = through(expert, x, index, None if self._weights is None else floats[self._weights], self.experts)
        return y if self._shared is None else y + x @ floats[self._shared].T

    def by_a_loop(self):
        """The result and both derivatives, by PyTorch in float64."""
        floats = [torch.tensor(each.astype(np.float64), requires_grad=True) for each in self.floats]
        y = self._run(floats, self.index, group_by_group if self.is_sorted else token_by_token)

        def gradients(values, given):
            total = sum((a * torch.tensor(b.astype(np.float64))).sum() for a, b in zip(values, given, strict=True))
            return torch.autograd.grad(total + 0 * floats[0].sum(), floats, create_graph=True, materialize_grads=True)

        first = gradients([y], [self.grad])
        return (
            [each.detach().numpy() for each in found] for found in ([y], first, gradients(first, *self.second_grad))
        )

    def _add(self, array):
        self.floats.append(array)
        return len(self.floats) - 1

    def _width(self):
        return self._pick(8, 13, 24, 64, 64, 72, 128, 264)

    def _matmul(self):
        k, n, experts = self.width, self._width(), self.experts
        kind = self._pick("plain", "plain", "transposed", "gated", "sliced", "interleaved", "strided", "shared", "lora")
        shape = {
            "transposed": (experts, k, n),
            "sliced": (experts, 2 * n, k),
            "interleaved": (experts, k, 2 * n),
            "strided": (experts, n, 2 * k),
        }.get(kind, (experts, n, k))
        w, self.width = self._add(self.data.normal(*shape, scale=k**-0.5)), n
        other = self._add(self.data.weight(*(shape if kind == "gated" else (n, k)))) if kind in _WITH_TWO else None
        first = self._add(self.data.weight(experts, k, k)) if kind == "shared" else None

        def chunked(h, f, by):
            gate, up = (h @ f[w][by].T).chunk(2, -1)
            return functional.silu(gate) * up

        def interleaved(h, f, by):
            both = h @ f[w][by]
            return functional.silu(both[:, ::2]) * both[:, 1::2]

        return {
            "plain": lambda h, f, by: h @ f[w][by].T,
            "transposed": lambda h, f, by: h @ f[w][by],
            "gated": lambda h, f, by: functional.silu(h @ f[w][by].T) * (h @ f[other][by].T),
            "sliced": chunked,
            "interleaved": interleaved,
            "strided": lambda h, f, by: h @ f[w][:, :, ::2][by].T,
            "shared": lambda h, f, by: (h @ f[first][by].T) @ f[other].T,
            "lora": lambda h, f, by: h @ f[other].T + 0.5 * (h @ f[w][by].T),
        }[kind]

    def _shared_scale(self):
        scale = self._add(self.data.normal(self.width))
        return lambda h, f, by: torch.tanh(h) * f[scale]

    def _epilogue(self):
        width, kind = self.width, self._pick("none", "bias", "bias", "scale", "norm", "softmax", "sigmoid", "shared")
        if kind == "shared":
            return self._shared_scale()
        shape = {"bias": (self.experts, width), "norm": (self.experts, width), "scale": (self.experts,)}.get(kind)
        own = shape and self._add(self.data.normal(*shape))
        return {
            "none": lambda h, f, by: h,
            "bias": lambda h, f, by: functional.gelu(h + f[own][by]),
            "scale": lambda h, f, by: h * f[own][by],
            "norm": lambda h, f, by: functional.rms_norm(h, (width,), eps=1e-2) * f[own][by],
            "softmax": lambda h, f, by: h.softmax(-1),
            "sigmoid": lambda h, f, by: torch.sigmoid(h),
        }[kind]


_WITH_TWO = ("gated", "shared", "lora")
