"""A vocabulary's gradient, a chunk of the classes or a round of the rows at a time."""

import re

import pytest
import torch
from torch.nn import functional

import gemmweave as gw
from gemmweave.api import chunks, training
from gemmweave.partition import plan as plans
from gemmweave.transforms import chunks as transform
from gemmweave.transforms.saving import Saving

ROWS, DEPTH, CLASSES = 24, 16, 1001


def plain(h, w, bias, scale, labels):
    return functional.cross_entropy(h @ w.T, labels)


def with_everything(h, w, bias, scale, labels):
    logits = functional.rms_norm(h, (DEPTH,)) @ w.T + bias
    return functional.cross_entropy(30 * torch.tanh(logits / 30), labels, label_smoothing=0.1)


def with_a_scale_for_each_row(h, w, bias, scale, labels):
    return functional.cross_entropy(h @ w.T * scale, labels, reduction="none")


def with_a_temperature(h, w, bias, scale, labels):
    return functional.cross_entropy(h @ w.T * scale[0], labels, reduction="sum")


def with_a_padded_weight(h, w, bias, scale, labels):
    return functional.cross_entropy(h @ w[:-1].T, labels)


def with_a_computed_weight(h, w, bias, scale, labels):
    return functional.cross_entropy(h @ (w * bias[:, None]).T, labels)


def with_a_tied_weight(h, w, bias, scale, labels):
    return functional.cross_entropy(torch.tanh(h @ w[:DEPTH].T) @ w.T, labels)


def with_two_heads(h, w, bias, scale, labels):
    return functional.cross_entropy(h @ w.T, labels) + torch.logsumexp((h * scale) @ w.T + bias, -1).square().mean()


def with_shifted_sequences(h, w, bias, scale, labels):
    logits = h.view(2, -1, DEPTH) @ w.T
    return functional.cross_entropy(logits[:, :-1].reshape(-1, CLASSES), labels.view(2, -1)[:, 1:].reshape(-1))


LOSSES = [value for name, value in list(globals().items()) if name.startswith("with_")]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(transform, "FEWEST_CLASSES", 512)
    monkeypatch.setitem(chunks.MOST_LOGITS, "auto", ROWS * 256)


def gradients(loss, device, dtype, order=1, rounded=torch.half, rows=ROWS):
    generator = torch.Generator().manual_seed(0)
    shapes = [(rows, DEPTH), (CLASSES, DEPTH), (CLASSES,), (rows, 1)]
    arrays = [(torch.randn(each, generator=generator) / 2).to(rounded) for each in shapes]
    leaves = [each.to(device, dtype).requires_grad_() for each in arrays]
    labels = torch.tensor([-100, 0, 255, 256, 511, 512, 768, CLASSES - 2] * (rows // 8), device=device)
    with torch.enable_grad():
        value = loss(*leaves, labels).sum() * 16
        if order == 2:
            value = torch.autograd.grad(value, leaves[0], create_graph=True)[0].float().square().sum()
        return [each.double().cpu() for each in torch.autograd.grad(value, leaves, materialize_grads=True)]


def check(loss, place="cpu", order=1, **options):
    found = gradients(gw.fuse(loss, **options), place, torch.half, order)
    for got, wanted in zip(found, gradients(loss, "cpu", torch.double, order), strict=True):
        assert (got - wanted).norm() <= order * 2**-9 * wanted.norm()


@pytest.mark.parametrize("loss", [plain, *LOSSES])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gradients_match_float64(small_chunks, monkeypatch, loss, device):
    ran, run = [], chunks.ChunkedPhase.run
    monkeypatch.setattr(chunks.ChunkedPhase, "run", lambda *arguments: ran.append(1) or run(*arguments))
    check(loss, device)
    assert ran


def test_on_the_emulator(small_chunks):
    check(plain, device="emulator")


@pytest.fixture
def gradients_first(small_chunks, monkeypatch):
    """Lists how each step saves. Where the forward pass can make the gradients, it does."""
    taken = []

    def fastest(step, _):
        taken.append(Saving.GRADIENTS if step._whole.saved(Saving.GRADIENTS) else Saving.SMALL)
        return taken[-1]

    monkeypatch.setattr(training.Step, "_fastest", fastest)
    monkeypatch.setattr(plans, "ROUND_BYTES", 1)
    monkeypatch.setattr(plans, "FEWEST_ROWS", 256)
    return taken


def check_in_bf16(loss, place, order=1, **options):
    sizes = {"rounded": torch.bfloat16, "rows": 264}
    found = gradients(gw.fuse(loss, **options), place, torch.bfloat16, order, **sizes)
    for got, wanted in zip(found, gradients(loss, "cpu", torch.double, order, **sizes), strict=True):
        assert (got - wanted).norm() <= order * 2**-7 * wanted.norm()


@pytest.mark.parametrize("loss", [plain, *LOSSES])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_forward_pass_makes_the_gradients_of_one_loss(gradients_first, loss, device):
    check_in_bf16(loss, device)
    assert (gradients_first == [Saving.GRADIENTS]) == (loss not in (with_a_scale_for_each_row, with_two_heads))


def test_that_on_the_emulator(gradients_first):
    check_in_bf16(plain, "cpu", device="emulator")


def test_that_with_a_second_derivative(gradients_first):
    check_in_bf16(plain, "cpu", order=2)


@torch.enable_grad()
def test_a_confident_row_keeps_its_small_gradient(gradients_first):
    """Its largest logit is 20.0625, which bf16 rounds by 6% of a probability."""
    h, w = torch.ones(2, 2).bfloat16().requires_grad_(), torch.zeros(CLASSES, 2).bfloat16()
    w[7] = torch.tensor([20, 0.0625])
    loss = gw.fuse(lambda h, w, labels: gw.cross_entropy(h @ w.T, labels))(h, w, torch.tensor([7, 7]))
    loss.backward()
    assert gradients_first == [Saving.GRADIENTS] and h.grad.abs().max() < 1e-4


@pytest.mark.parametrize(("dtype", "matmuls"), [("bf16", 3), ("fp16", 4)])
def test_a_step_takes_three_gemms_unless_a_loss_scale_may_follow(plans_only, dtype, matmuls):
    specs = [gw.Spec((65536, 2048), dtype), gw.Spec((128256, 2048), dtype), gw.Spec((65536,), "int64")]
    text = gw.fuse(lambda h, w, labels: gw.cross_entropy(h @ w.T, labels)).compile(*specs).explain(backward=True)
    assert text.count(", on wgmma") == matmuls
    assert max(map(int, re.findall(r"(\d+) bytes of workspace", text))) < 1.2e9


def test_a_second_derivative(small_chunks):
    check(plain, order=2)


@pytest.mark.parametrize(("recompute", "most"), [("auto", 600e6), ("all", 100e6)])
@pytest.mark.parametrize("rows", [8192, 65536])
def test_the_scratch_does_not_grow_with_the_rows(plans_only, recompute, most, rows):
    loss = gw.fuse(lambda h, w, labels: gw.cross_entropy(h @ w.T, labels), recompute=recompute)
    specs = [gw.Spec((rows, 2048), "bf16"), gw.Spec((128256, 2048), "bf16"), gw.Spec((rows,), "int64")]
    text = gw.vjp(loss, ("h", "w")).compile(*specs, grad=gw.Spec((), "fp32")).explain()
    assert int(re.search(r"chunks of the classes.*? (\d+) bytes of workspace", text)[1]) < most
