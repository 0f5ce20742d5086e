"""Random functions over the whole language, written as PyTorch has them, so that they also run unfused."""

import math
import random

import numpy as np
import torch
from torch.nn import functional

from tests.support.harness import Data

WIDTHS = (1, 2, 3, 5, 8, 16, 24, 40, 64, 300)
BOUNDED = [
    torch.sin,
    torch.cos,
    torch.erf,
    torch.tanh,
    torch.abs,
    functional.mish,
    functional.hardswish,
    lambda h: functional.softplus(h, beta=3),
    lambda h: functional.elu(h, alpha=0.5),
    lambda h: torch.log(h.square() + 0.5),
    lambda h: (1 + abs(h)).sqrt().log1p(),
    lambda h: torch.rsqrt(h**2 + 1),
    lambda h: (h.sigmoid() + 0.5) ** 1.5 - h.tanh() ** 3,
]

COMMON = [
    functional.relu,
    functional.silu,
    functional.gelu,
    functional.leaky_relu,
    functional.relu6,
    lambda h: functional.gelu(h, approximate="tanh"),
    lambda h: h.clamp(-0.7, 0.9) * (-h.square()).exp(),
    lambda h: torch.where(h > 0.3, h, 2 * h) * h.detach().cos(),
    lambda h: h - h.max(-1, keepdim=True).values,
]


class Writer:
    """Writes a function a step at a time. Each step is tried on zeros, to learn the next one's shape."""

    def __init__(self, seed):
        self.random, self.data = random.Random(seed), Data(seed)
        self.arrays, self.steps = [], []
        leading = self.random.choice([(7,), (70,), (1,), (2, 9), (3, 1), (2, 2, 3)])
        self.shapes = [self.arrays[self.array(*leading, self.random.choice(WIDTHS))].shape]

    def array(self, *shape):
        self.arrays.append(
            self.data.weight(*shape) if len(self.arrays) and len(shape) == 2 else self.data.normal(*shape)
        )
        return len(self.arrays) - 1

    def integers(self, values):
        self.arrays.append(values)
        return len(self.arrays) - 1

    def add(self, step):
        """A step takes the values so far, the arrays, and a function that rounds a matmul's operand."""
        zeros = [torch.zeros(each, dtype=torch.float64) for each in self.shapes]
        self.shapes.append(tuple(step(zeros, as_float64(self.arrays), lambda h: h).shape))
        self.steps.append(step)

    def linear(self, *leading, width):
        n = self.random.choice(WIDTHS)
        w, b = self.array(n, width), self.array(n)
        self.add(lambda v, a, rounded: functional.linear(rounded(v[-1]), a[w], a[b]))

    def computed_weight(self, *leading, width):
        n = self.random.choice(WIDTHS)
        w, g = self.array(n, width), self.array(n)
        self.add(lambda v, a, rounded: rounded(v[-1]) @ rounded(a[g][:, None] * functional.normalize(a[w] + 0.01)).t())

    def activation(self, *leading, width):
        function = self.random.choice(BOUNDED)
        self.add(lambda v, a, _: function(v[-1]))

    def columns(self, *leading, width):
        start = self.random.randrange(width)
        part = slice(start, self.random.randint(start + 1, width), self.random.choice([1, 1, 2, 3]))
        self.add(lambda v, a, _: v[-1][..., part])

    def gate(self, *leading, width):
        if width % 2 == 0:
            self.add(lambda v, a, _: functional.glu(v[-1]))

    def rows(self, *leading, width):
        key = self.random.choice([(slice(1, None),), (slice(None, None, 2),), (0,), (None,)])
        if leading[0] > 1 and (key != (0,) or len(leading) > 1) and len(leading) < 4:
            self.add(lambda v, a, _: v[-1][key])

    def concat(self, *leading, width):
        alike = [place for place, shape in enumerate(self.shapes) if shape[:-1] == leading]
        places = self.random.sample([alike[-1], *self.random.choices(alike, k=self.random.randint(1, 2))], 2)
        self.add(lambda v, a, _: torch.cat([v[-1], *(v[each] for each in places)], dim=-1))

    def encoding(self, *leading, width):
        t = self.array(*leading, self.random.randint(1, 3))
        waves = [(f, 2.0**power) for power in range(self.random.randint(1, 4)) for f in (torch.sin, torch.cos)]
        self.add(lambda v, a, _: torch.cat([a[t], *(f(a[t] * scale) for f, scale in waves), v[-1]], -1))

    def reshape(self, *leading, width):
        rows = math.prod(leading)
        first = self.random.choice([each for each in range(1, rows + 1) if rows % each == 0])
        shape = self.random.choice([(-1, width), (first, -1, width)])
        self.add(lambda v, a, _: v[-1].reshape(shape))

    def along_rows(self, *leading, width):
        function = self.random.choice(
            [
                lambda h: h.softmax(-1),
                lambda h: functional.log_softmax(h, dim=-1).tanh(),
                lambda h: h - h.mean(-1, keepdim=True),
                lambda h: h - torch.logsumexp(h, -1).unsqueeze(-1),
                lambda h: h / (1 + h.abs().amax(-1)[..., None]),
                lambda h: h * h.amin(dim=-1, keepdim=True).sigmoid(),
                lambda h: functional.rms_norm(h, [width], eps=0.1),
                lambda h: h.topk(min(width, 3)).values,
                lambda h: h - h.mean(-2, keepdim=True),
            ]
        )
        self.add(lambda v, a, _: function(v[-1]))

    def mask(self, *leading, width):
        shape = self.random.choice([(*leading, width), (*leading, 1), (width,)])
        dtype = self.random.choice([np.bool_, np.int32, np.int64])
        mask = self.integers(self.data.random.integers(0, 2, shape).astype(dtype))
        self.add(lambda v, a, _: v[-1].masked_fill(~(a[mask] != 0) | (a[mask] > 5), -1.0) + a[mask])

    def modulation(self, *leading, width):
        if len(leading) == 2:
            c, w = self.array(leading[0], 8), self.array(2 * width, 8)

            def modulated(v, a, _):
                shift, scale = functional.linear(a[c], a[w]).chunk(2, dim=1)
                return v[-1] * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)

            self.add(modulated)

    # These matter only to gradients.

    def broadcast(self, *leading, width):
        shape = [self.random.choice([size, 1]) for size in (*leading, width)]
        other = self.array(*shape[self.random.randint(0, len(shape)) :])
        function = self.random.choice([torch.add, torch.mul, torch.maximum, lambda h, c: h / (2 + c * c)])
        self.add(lambda v, a, _: function(v[-1], a[other]))

    def norm(self, *leading, width):
        scale, shift = self.array(width), self.array(width)
        self.add(lambda v, a, _: functional.layer_norm(v[-1], [width], a[scale], a[shift], eps=0.1))

    def common_activation(self, *leading, width):
        function = self.random.choice(COMMON)
        self.add(lambda v, a, _: function(v[-1]))

    def tied(self, *leading, width):
        w = self.array(self.random.choice(WIDTHS), width)
        self.add(lambda v, a, rounded: v[-1] + rounded(functional.linear(rounded(v[-1]), a[w]).tanh()) @ a[w])

    def batched(self, *leading, width):
        if len(leading) > 1:
            w = self.array(*(self.random.choice([size, 1]) for size in leading[:-1]), 5, width)
            self.add(lambda v, a, rounded: rounded(v[-1]) @ a[w].mT / 4)

    def part_of_a_weight(self, *leading, width):
        w, half = self.array(12, 2 * width), self.random.randrange(2)
        view = self.random.choice(
            [
                lambda w: w[2:9, half::2],
                lambda w: w.view(6, 2, 2 * width)[:, half, width:],
                lambda w: w.view(24, width)[1::5],
                lambda w: w[:1, :width].expand(3, width),
            ]
        )
        self.add(lambda v, a, rounded: functional.linear(rounded(v[-1]), view(a[w])))

    def ending(self, *leading, width):
        labels = self.data.random.integers(0, width, leading)
        labels = self.integers(np.where(self.data.random.random(leading) < 0.2, -100, labels))
        options = {"reduction": self.random.choice(["none", "sum"]), "label_smoothing": self.random.choice([0.0, 0.1])}
        function = self.random.choice(
            [
                lambda h, y: functional.cross_entropy(h.reshape(-1, width), y.view(-1), **options),
                lambda h, y: h.mean(),
                lambda h, y: h.sum(-1) * (y >= 0),
                lambda h, y: h.logsumexp(-1, keepdim=True),
                lambda h, y: h[..., 0],
                lambda h, y: h.flatten(),
                lambda h, y: h.mT,
                lambda h, y: (h + torch.cat([h[..., :0], h], -1)).argmax(-1) >= 0,
            ]
        )
        self.add(lambda v, a, _: function(v[-1], a[labels]))


KINDS = "linear computed_weight activation columns gate rows concat encoding reshape along_rows mask modulation"
ODDS = [6, 1, 3, 2, 1, 1, 2, 1, 2, 3, 1, 1]


def as_float64(arrays):
    return [torch.tensor(each).double() if each.dtype == np.float16 else torch.tensor(each) for each in arrays]


def random_steps(seed, more_kinds=""):
    """A function of a list of arrays and of what rounds a matmul's operand, and that list."""
    writer, more = Writer(seed), more_kinds.split()
    kinds = writer.random.choices([*KINDS.split(), *more], [*ODDS, *[2] * len(more)], k=writer.random.randint(2, 6))
    for kind in [*kinds, *["ending"] * (writer.random.random() < 0.5)]:
        *leading, width = writer.shapes[-1]
        getattr(writer, kind)(*leading, width=width)
    steps, also = tuple(writer.steps), writer.random.randrange(-6, len(writer.shapes))

    def function(arrays, rounded):
        values = [arrays[0]]
        for step in steps:
            values.append(step(values, arrays, rounded))
        return tuple(each * 1 for each in (values[-1], *([values[also]] if also > 0 else [])))

    return function, writer.arrays


def random_function(seed):
    """A function of a list of arrays, that list, and the results of the function when it runs unfused in float64."""
    function, arrays = random_steps(seed)
    wanted = [each.float().numpy() for each in function(as_float64(arrays), lambda h: h.half().double())]
    return (lambda arrays: tuple(each.float() for each in function(arrays, lambda h: h.half()))), arrays, wanted
