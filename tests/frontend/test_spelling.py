"""A function that is written for PyTorch or NumPy gives, fused, what it gives by itself."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import gemmweave as gw
from gemmweave.frontend import spelling
from gemmweave.frontend.answers import TypeName
from tests.support.harness import as_tuple

FREQUENCIES = 2.0 ** torch.linspace(0, 2, 3)


def in_place(x):
    h = x * 2
    before = h[..., :2].clone()
    F.relu(h, inplace=True)
    h.mul_(3).sigmoid_()
    h **= 2
    return h, h[0], before


# Functions of a (2, 3, 8) array.
PYTORCH = {
    "arithmetic": lambda x: torch.add(x, x.sin(), alpha=2).sub(1).div(3) * torch.neg(x).reciprocal().clamp(-9, 9),
    "clamps": lambda x: (x.clamp(min=0), x.clip(max=0), x.clamp_min(1), x.clamp_max(1), F.hardtanh(x), F.relu6(9 * x)),
    "activations": lambda x: (F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.2), F.logsigmoid(x), torch.nn.SiLU()(x)),
    "powers": lambda x: (x**0, x**1, x**-3, x.pow(7), abs(x) ** 0.5, abs(x) ** -0.5, abs(x) ** -1.3, 2**x, x.square()),
    "conditions": lambda x: (torch.where((x > 0) & ~(x > 1) | x.lt(-1), x, 2.0), x.where((x > 0) ^ (x < 1), -x)),
    "logic": lambda x: x * torch.logical_or(x.relu(), torch.logical_not(x < -1)) + x.masked_fill(x.eq(x), 3),
    "casts": lambda x: (
        x.half().float(),
        x.bfloat16().type_as(x),
        (x * 3).long(),
        (x * 3).int() * 0.5,
        x.relu().bool(),
    ),
    "sums": lambda x: (x.sum(-1), x.sum(dim=1, keepdim=True), x.sum(), x.mean(), x.mean(2), x.mean((0, 1, 2), True)),
    "sums of sums": lambda x: (x.sum(-1).sum(-1), x.sum(-1).mean(), x / x.sum().abs(), x.amax(-1).sum(0)),
    "extremes": lambda x: (
        *x.max(dim=-1),
        *torch.min(x, -1, True),
        x.argmin(-1),
        torch.max(x, -x),
        x.amin(2),
        x.max(x.mean()),
        *x.max(axis=2),
    ),
    "top k": lambda x: (*x.topk(3), *torch.topk(x, 8, largest=False), x.topk(2).indices[..., 1]),
    "softmax": lambda x: (F.softmax(x, dim=-1), x.log_softmax(2), x.logsumexp(-1), x.softmax(-1)[..., 2:5]),
    "gather": lambda x: x.gather(-1, x.argmin(-1, keepdim=True)),
    "norms": lambda x: (
        F.layer_norm(x, (8,), x[0, 0], x[1, 1]),
        F.rms_norm(x, [8]),
        x.norm(dim=-1),
        F.normalize(x, dim=2),
    ),
    "parts": lambda x: (*(x + 1).chunk(3, -1), *torch.split(x * 2, [1, 2], dim=1), *x.exp().unbind(), F.glu(x)),
    "joins": lambda x: (torch.cat([x, x.sin(), x], -1), torch.cat([x + 1, x], 1), torch.stack([x[0, 0], -x[1, 1]])),
    "a joined norm": lambda x: F.layer_norm(torch.cat([x.softmax(-1), x], 2), [16]),
    "interleaving": lambda x: torch.stack([x.sin(), x.cos()], -1).flatten(-2),
    "an encoding": lambda x: (x[..., :3, None] * x[0, 0, :4]).flatten(2).sin(),
    "constants of the host": lambda x: torch.cat([(each * x).sin() for each in FREQUENCIES], -1),
    "reshapes": lambda x: (
        (x + 1).view(-1, 8),
        x.relu().reshape(3, 2, 8) + 1,
        x.exp().unflatten(-1, (2, 4)),
        x.flatten(1),
    ),
    "axes": lambda x: (x.exp().transpose(0, 1), x.exp().permute(2, 0, 1), (x[0] + 1).t(), (-x).unsqueeze(0).squeeze()),
    "sizes": lambda x: x.view_as(x).contiguous().detach() * x.size(-1) + x.dim() + x.numel() + len(x) + x.size()[1],
    "iteration": lambda x: sum(row * 2 for row in x),
    "variances": lambda x: (x.var(-1), x.var(dim=1, unbiased=False), torch.std(x, 2, keepdim=True)),
    "expanding": lambda x: (torch.cat([x[:, :1].expand(-1, 3, -1), x], -1), x.sum(-1)[..., None].expand_as(x)),
    "devices": lambda x: x.to(x.device).to(device=x.device, dtype=torch.half, non_blocking=True),
    "indices stay integers": lambda x: torch.where(x[..., 0] > 0, x.argmax(-1) * 1001 + 4099, -1),
    "a copy": lambda x: ((h := x + 1).mT.contiguous(), h.add_(1)),
    "in place": in_place,
    "idle dropout": lambda x: F.dropout(x + 1, 0.5, training=False) + F.dropout(x, 0.0),
}
NUMPY = {
    "ufuncs": lambda x: np.sqrt(np.abs(x)) + np.log1p(np.square(x)) * np.cos(x) - np.power(np.maximum(x, 0), 2),
    "choices": lambda x: np.where(np.logical_and(x > 0, np.less(x, 1)), np.clip(x, None, 0.5), np.float32(2) * x),
    "softmax": lambda x: (e := np.exp(x - x.max(axis=-1, keepdims=True))) / np.sum(e, axis=-1, keepdims=True),
    "reductions": lambda x: (
        np.mean(x),
        np.max(x, -1),
        np.argmax(x, axis=-1),
        x.mean(axis=-2),
        x.min(2),
        x.var(-1),
        x.sum(1, np.float32),
    ),
    "parts": lambda x: (*np.split(x + 1, 2, axis=-1), *np.split(-x, [1], 1), np.concatenate([x, x * x], axis=-1)),
    "axes": lambda x: (
        np.transpose(x + 1, (1, 0, 2)),
        np.expand_dims(-x, 1),
        np.reshape(x * 2, (6, 8)),
        (-x).transpose(),
    ),
    "methods": lambda x: x.astype(np.float16).copy().swapaxes(1, 2).astype(np.float32)[..., ::-1],
}


def assert_alike(function, x):
    for got, wanted in zip(as_tuple(gw.fuse(function)(x)), as_tuple(function(x)), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", PYTORCH)
def test_pytorchs_spelling(data, name):
    assert_alike(PYTORCH[name], torch.tensor(data.normal(2, 3, 8, dtype="fp32")))


@pytest.mark.parametrize("name", NUMPY)
def test_numpys_spelling(data, name):
    assert_alike(NUMPY[name], data.normal(2, 3, 8, dtype="fp32"))


def test_each_name_is_one_of_its_librarys():
    homes = torch, F, torch.Tensor
    assert [name for name in spelling.PYTORCH if not any(hasattr(each, name) for each in homes)] == [
        "truediv",
        "log_sigmoid",
    ]
    assert [name for name in spelling.NUMPY if not hasattr(np, name)] == []


def test_spelling_changes_no_kernel(plans_only):
    specs = [gw.Spec(shape, "bf16") for shape in [(999, 64), (128, 64), (128,), (32, 128)]]
    ours = gw.fuse(lambda x, w, b, v: gw.gelu(x @ w.T + b) @ v.T).compile(*specs)
    assert (
        gw.fuse(lambda x, w, b, v: torch.matmul(F.gelu(F.linear(x, w, b)), v.t())).compile(*specs).source == ours.source
    )


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, ids: F.dropout(x), "dropout in training .* pass mask = "),
        (lambda x, ids: torch.cumsum(x, -1), "PyTorch's cumsum is not supported"),
        (lambda x, ids: torch.div(x, 2, rounding_mode="floor"), "takes only input, other, .*'rounding_mode'"),
        (lambda x, ids: F.cross_entropy(x, ids, weight=x[0]), "unexpected keyword argument 'weight'"),
        (lambda x, ids: F.cross_entropy(x[None], ids[None]), "second axis for the classes"),
        (lambda x, ids: F.layer_norm(x, (4, 8)), "a norm runs over the last axis"),
        (lambda x, ids: x * (ids == ids[:1])[:, None], "exact only up to 2\\^24"),
        (lambda x, ids: (x * 2, torch.cat([ids, ids + 1]).long()), "exact only up to 2\\^24"),
        (lambda x, ids: torch.where(x[:, 0] > 0, ids, -100), "exact only up to 2\\^24"),
        (lambda x, ids: x[ids], "is indexed by an array"),
        (lambda x, ids: x * (x.device.type == "cuda"), "device is not known"),
        (lambda x, ids: (x + 1).t_(), ".t_ is not supported"),
        (lambda x, ids: x + torch.ones(8), "got a Tensor; .* pass the array as an argument"),
    ],
)
def test_what_has_no_meaning_here_is_named(function, cause):
    with pytest.raises(gw.ProgramError, match=cause):
        gw.fuse(function)(torch.ones(4, 8), torch.arange(4))


def test_a_view_that_was_made_before_a_write_is_never_stale():
    def function(x):
        h = x + 1
        part = h[:, :2]
        h *= 2
        return part

    with pytest.raises(gw.ProgramError, match="was changed in place"):
        gw.fuse(function)(torch.ones(4, 8))


def test_an_int_is_pinned_as_an_exponent_or_an_axis_and_nowhere_else():
    traces = []
    fused = gw.fuse(lambda x, n, axis, k: traces.append(1) or (x**n).sum(axis) * k)
    x = torch.arange(6.0).view(2, 3)
    for n, axis, k in [(2, 0, 1), (2, 0, 5), (3, 0, 5), (3, 1, 7)]:
        assert torch.equal(fused(x, n, axis, k), (x**n).sum(axis) * k)
    assert len(traces) == 3


def test_one_function_gives_each_library_its_own_max():
    fused, x = gw.fuse(lambda x: x.max(-1)[0]), torch.arange(6.0).view(2, 3)
    assert fused(x).tolist() == [2, 5] and fused(x.numpy()).tolist() == 2


def test_a_value_that_is_cast_back_to_a_computed_ones_type_can_be_multiplied():
    def attend(x, w):
        h = F.linear(x, w)
        return F.linear(F.softmax(h, -1, dtype=torch.float32).to(h.dtype), w)

    x, w = torch.ones(3, 4).half(), torch.ones(4, 4).half()
    assert torch.equal(gw.fuse(attend)(x, w), attend(x, w))


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: x.shape + (1,),  # noqa: RUF005
        lambda x: (1,) + x.shape,  # noqa: RUF005
        lambda x: x.shape + x.shape,
        lambda x: (2 * x.shape, x.shape * 2),
        lambda x: (x.shape < (2, 4), x.shape >= x.shape, (3,) > x.shape),  # noqa: SIM300
        lambda x: (x.dtype.kind, x.dtype.type, x.dtype.char),
    ],
)
def test_a_shape_and_a_dtype_answer_as_real_ones_do(ask):
    x, answers = np.ones((2, 3), np.float16), []
    gw.fuse(lambda x: answers.append(ask(x)) or x * 2)(x)
    assert answers == [ask(x)]


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "int64", "uint8", "bool"])
def test_each_name_of_pytorchs_dtype_is_answered_truly_or_refused(name):
    real, ours = getattr(torch, name), TypeName(name)
    assert ours.is_floating_point == real.is_floating_point
    for attribute in (each for each in dir(real) if not each.startswith("_")):
        with suppress(gw.ProgramError):
            assert getattr(ours, attribute) == getattr(real, attribute)
