"""The back end agrees with eager PyTorch on results, on what a program does to its inputs, and on what aliases."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.backend import Backend, integers

pytestmark = pytest.mark.usefixtures("fuses_all", "in_numpy")


def squeezes_a_gate(x, w):
    gate = x[:, :1].clone()
    y = functional.linear(x, w) * gate
    gate.squeeze_(1)
    return y.relu(), gate


def adds_to_an_alias(x, w):
    h = functional.linear(x, w).relu()
    alias = h.to(x.dtype)
    h += functional.linear(alias, w).relu()
    return alias


def changes_what_dropout_returned(x, w):
    h = functional.linear(x, w) + 1
    same = functional.dropout(h, training=False)
    h.relu_()
    return same @ w + 1


def transposes_a_weight(x, w):
    w = w.clone()
    y = x @ w
    w.t_()
    return y.relu() + (x @ w).relu()


def writes_with_out(x, w):
    scale = x.clone()
    y = functional.linear(x, w) * scale
    torch.add(scale, 1, out=scale)
    return y.relu() + scale


def updates_statistics(x, w):
    mean, variance = torch.zeros(32), torch.ones(32)
    y = functional.linear(x, w) + mean
    functional.batch_norm(torch.ones(4, 32), mean, variance, training=True, momentum=1.0)
    return y.relu(), mean


def rounds_as_written(x, w):
    return (functional.linear(x * 0, w) + 257).bfloat16() + torch.full((32,), -255.0)


@pytest.mark.parametrize(
    "function",
    [
        squeezes_a_gate,
        adds_to_an_alias,
        changes_what_dropout_returned,
        transposes_a_weight,
        writes_with_out,
        updates_statistics,
        rounds_as_written,
    ],
)
def test_a_trap(function):
    inputs = integers(32, 32), integers(32, 32)
    got = torch.compile(function, backend=Backend(), fullgraph=True)(*inputs)
    torch.testing.assert_close(got, function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("changing", ["a size", "a float", "an attribute"])
def test_a_changing_number_needs_no_more_graphs_than_under_inductor(changing):
    layer = nn.Linear(32, 32).half()

    def function(x, scale):
        scale = {"a size": x.shape[0] ** -0.5, "a float": scale, "an attribute": layer.scale}[changing]
        return layer(x).relu() * scale

    ours = Backend("inductor")
    compiled = torch.compile(function, backend=ours, fullgraph=True)
    for rows in range(4, 16):
        x, layer.scale = integers(rows if changing == "a size" else 4, 32), rows / 8
        torch.testing.assert_close(compiled(x, rows / 4), function(x, rows / 4), rtol=2**-9, atol=2**-10)
    assert (ours.graphs, len(ours.runs) >= 2) == (2, True)  # the first for one value, and the second for all


@torch.enable_grad()
def test_a_model_that_needs_gradients_is_fused():
    model, ours = nn.Sequential(nn.Linear(32, 32), nn.ReLU()).half().eval(), Backend()
    assert torch.compile(model, backend=ours)(integers(5, 32)).requires_grad and ours.runs == [1]


# The fuzzer. Each line keeps values small integers or halves, so that no order of rounding changes a result.

MATMULS = ["functional.linear({a}, w)", "{a} @ w", "functional.linear({a}, w, self.bias)", "{a} @ w.T"]
VALUES = [
    *("{a}.relu()", "-{a}", "{a} + {b}", "{a} - {b}", "torch.maximum({a}, {b})", "{a} + self.bias", "{a}.clone()"),
    *("{a} * scale", "{a} + x.shape[0]", "{a} * {b}[:, :1].clamp(-1, 1)", "{a}.float().half()", "{a}.flip(0)"),
    "({a}.float() * 129).bfloat16().half() - {a} * 128",  # the cast to bf16 rounds
    *("torch.cat({a}.chunk(2, -1)[::-1], -1)", "torch.cat([{a}[:, ::2], {b}[:, 8:]], 1)", "{a} * ({b} > 0)"),
    *("torch.where({a} >= {b}, {a}, 1)", "{a} - {a}.sum(-1, keepdim=True)", "functional.dropout({a}, 0.5)"),
]
ALIASES = [
    *("{a}", "{a}.to(x.dtype)", "{a}.half()", "{a}.contiguous()", "{a}.detach()", "{a}[:]", "{a}.type_as(x)"),
    *("{a}.view(-1, 16)", "{a}.reshape(-1, 4, 4).flatten(1)", "{a}.T.T", "{a}[None].squeeze(0)"),
    *("functional.dropout({a}, 0.5, False)", "torch.ops.aten.alias({a})", "{a}.expand_as({b})", "+{a}"),
]
WRITES = [
    *("{a} += {b}.clone()", "{a} -= 1", "{a} *= -1", "{a}.relu_()", "{a}.clamp_(-1, 1)", "{a}.copy_({b} + 1)"),
    *("{a}[:, :8] = 1", "{a}[0].zero_()", "{a}.masked_fill_({b} > 0, 2)", "torch.neg({b}.clone(), out={a})"),
    *("functional.relu({a}, inplace=True)", "functional.hardtanh({a}, -1, 1, True)", "torch._foreach_add_([{a}], 1)"),
    *("w.neg_()", "self.bias.add_(1).clamp_(-2, 2)", "self.bias.copy_({a}[0])", "{a}.tril_()"),
    "g = {b}[:, :1].clamp(-1, 1); {a} = {a} * g; g.squeeze_(1)",
]


def random_source(seed, odds_of_a_write=3):
    choices, names, lines = random.Random(seed), ["x", "y"], []
    for index in range(choices.randint(4, 12)):
        kind = choices.choices([MATMULS, VALUES, ALIASES, WRITES], [3, 4, 3, odds_of_a_write])[0] if index else MATMULS
        # Most lines continue from the last, so that runs form.
        line = choices.choice(kind).format(a=choices.choice(names[-1:] * 2 + names[-3:]), b=choices.choice(names))
        if kind is not WRITES:
            names.append(f"v{index}")
            grows = kind is MATMULS or "*" in line or "+ " in line or " - " in line
            line = f"{names[-1]} = ({line}).clamp(-4, 4)" if grows and kind is not ALIASES else f"{names[-1]} = {line}"
        # Compilers may drop or reorder a draw, so only a single one is sure to be eager's.
        lines.append(line.replace("0.5)", "0.0)") if any("0.5)" in each for each in lines) else line)
    results = [names[-1], *choices.sample(names, choices.randint(0, 2))]
    return "\n    ".join(["def forward(self, x, y, w, scale):", *lines, f"return {', '.join(results)},"])


def module_of(source):
    scope = {"torch": torch, "functional": functional}
    exec(source, scope)
    module = type("Random", (nn.Module,), {"forward": scope["forward"]})()
    module.register_buffer("bias", torch.arange(16).half() % 3 - 1)
    return module


def observed(module, function, seed, rows, scale):
    """The results, the inputs afterwards, and which of them share memory."""
    torch.manual_seed(seed + rows)
    inputs = integers(rows, 16), integers(rows, 16), nn.Parameter(integers(16, 16), requires_grad=False)
    tensors = [*function(*inputs, scale), *inputs, module.bias]
    sharing = [a.untyped_storage() is b.untyped_storage() for a, b in itertools.combinations(tensors, 2)]
    return [each.clone() for each in tensors], sharing


def check_random_program(seed):
    """Returns how many matmuls were fused."""
    torch.compiler.reset()
    source, counting = random_source(seed), Backend("eager" if seed % 2 else "aot_eager")
    eager, module = module_of(source), module_of(source)
    compiled = torch.compile(module, backend=counting, fullgraph=True)
    for rows, scale in ((16, 2.0), (5, -1.0), (9, 1.0), (16, -2.0)):
        (got, shared), (wanted, sharing) = (
            observed(*each, seed, rows, scale) for each in ((module, compiled), (eager, eager))
        )
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, msg=lambda text: f"{source}\n{text}")
        assert shared == sharing, source
    return sum(counting.runs)


def gradients(module, function, seed, rows):
    """The results, and the gradient of each leaf. Some leaves are frozen."""
    torch.manual_seed(seed + rows)
    leaves = [integers(rows, 16), integers(rows, 16), nn.Parameter(integers(16, 16)), module.bias]
    for each, is_wanted in zip(leaves, random.Random(seed).choices([True, False], [3, 1], k=4), strict=True):
        each.requires_grad_(is_wanted).grad = None
    results = function(leaves[0] * 1, leaves[1] * 1, leaves[2], 2.0)
    torch.manual_seed(seed)
    losses = [(each * integers(*each.shape)).sum() for each in results]
    if any(each.requires_grad for each in losses):
        sum(losses).backward()
    return results, [torch.zeros_like(each) if each.grad is None else each.grad for each in leaves]


@torch.enable_grad()
def check_random_gradients(seed):
    """Returns how many matmuls were fused. A program that PyTorch's own compiler cannot train has none."""
    # A product with 129 would round its gradient in eager mode, where a fused cast passes it through.
    source, ours = random_source(seed, odds_of_a_write=1).replace("129", "2").replace("128", "1"), Backend()

    def steps(backend):
        torch.compiler.reset()
        module = module_of(source)
        function = torch.compile(module, backend=backend, fullgraph=True) if backend else module
        return [gradients(module, function, seed, rows) for rows in (16, 5)]

    try:
        torch.testing.assert_close(steps("aot_eager"), wanted := steps(None), rtol=0, atol=0)
    except (RuntimeError, AssertionError):  # it changes in place a leaf, or what autograd has saved
        return 0
    got = steps(ours)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, msg=lambda text: f"{source}\n{text}")
    return sum(ours.runs)


def batches(count, size):
    first, *others = (range(start, start + size) for start in range(0, count, size))
    return [first, *(pytest.param(each, marks=pytest.mark.sweep) for each in others)]


@pytest.mark.parametrize("seeds", batches(2000, 10))
def test_random_programs(seeds):
    assert sum(map(check_random_program, seeds)) > 0


@pytest.mark.parametrize("seeds", batches(1000, 8))
def test_random_programs_have_eagers_gradients(seeds):
    assert sum(map(check_random_gradients, seeds)) > 0
