"""PyTorch's autograd through a fused function."""

import copy
import math
import re
from functools import reduce

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gemmweave as gw
from gemmweave.api import training
from gemmweave.transforms.saving import Saving
from tests.support.harness import capturing
from tests.support.ranks import on_each_rank

X, A, B = [[1, 2], [3, -1]], [[1, 0], [1, 1]], [[2, 1]]
DX, DA, DB = [[3, 1], [3, 1]], [[8, 2], [4, 1]], [[4, 5]]


def two_layers(x, a, b):
    return gw.relu(x @ a.T) @ b.T


class Place:
    """Where tensors live, and how functions are fused for them."""

    def __init__(self, name):
        self.device, self.options = "cuda" if name == "gpu" else "cpu", {"device": name} if name == "emulator" else {}

    def fuse(self, function, **options):
        return gw.fuse(function, **self.options | options)

    def tensor(self, values, dtype=torch.half):
        return torch.as_tensor(values).to(self.device, dtype)

    def leaves(self, *values, dtype=torch.half):
        return [self.tensor(each, dtype).clone().requires_grad_() for each in values]


@pytest.fixture(params=["numpy", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    return Place(request.param)


@pytest.fixture(autouse=True)
def grad_mode(fresh_dynamo):
    with torch.enable_grad():
        yield


def grads(*leaves):
    return [None if each.grad is None else each.grad.tolist() for each in leaves]


def times(factor, *values):
    return [(torch.tensor(each) * factor).tolist() for each in values]


@pytest.mark.parametrize("recompute", ["auto", "all"])
def test_each_call_gives_the_gradients(place, recompute):
    fused = place.fuse(two_layers, recompute=recompute)
    for _ in range(3):  # the later ones take the route
        leaves = place.leaves(X, A, B)
        fused(*leaves).sum().backward()
        assert grads(*leaves) == [DX, DA, DB]
    with torch.no_grad():
        assert not fused(*leaves).requires_grad
    assert not fused(*(each.detach() for each in leaves)).requires_grad


def test_a_gradient_has_a_gradient(place):
    x, a, b = place.leaves(X, A, B)
    (dx,) = torch.autograd.grad(place.fuse(two_layers)(x, a, b).sum(), x, create_graph=True)
    loss = dx.square().sum()
    loss.backward()
    assert (loss.item(), *grads(a, b)) == (20, [[24, 8], [12, 4]], [[12, 16]])


def test_the_third_derivative():
    def third(function, dtype):
        x, w = (torch.linspace(-1, 1, 12).view(3, 4).half().to(dtype).requires_grad_() for _ in range(2))
        value = function(x, w)
        for _ in range(2):
            (value,) = torch.autograd.grad(value.square().sum(), x, create_graph=True)
        return torch.autograd.grad(value.sum(), w)[0].double()

    def function(x, w):
        return torch.tanh(x @ w.T)

    wanted = third(function, torch.double)
    assert (third(gw.fuse(function), torch.half) - wanted).norm() < 0.01 * wanted.norm()


def test_backward_twice(place):
    leaves = place.leaves(X, A, B)
    loss = place.fuse(two_layers)(*leaves).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert grads(*leaves) == times(2, DX, DA, DB)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_last_backward_pass_writes_over_what_was_saved(place, monkeypatch, batch):
    monkeypatch.setattr(training.Step, "_fastest", lambda step, _: Saving.LAYERS)

    def layers(x, *weights):
        for each in weights:
            x = gw.relu(x @ each.T)
        return x

    fused, generator = place.fuse(layers, arch="sm_80"), torch.Generator().manual_seed(0)
    leaves = place.leaves(*(torch.randn(shape, generator=generator) for shape in [(*batch, 70, 16), *[(16, 16)] * 3]))
    y = fused(*leaves)
    result, dy = y.detach().clone(), torch.ones_like(y)
    kept, again = (torch.autograd.grad(y, leaves, dy, retain_graph=True) for _ in range(2))
    last = torch.autograd.grad(y, leaves, dy)
    assert all(map(torch.equal, kept, again)) and all(map(torch.equal, kept, last)) and torch.equal(y, result)


def gated_block(x, residual, gate, up, down, bias):
    return residual + (functional.silu(x @ gate.T + bias) * (x @ up.T)) @ down.T


@pytest.mark.parametrize(("saving", "arrays"), [(Saving.LAYERS, 3), (Saving.PRODUCTS, 2), (Saving.SMALL, 0)])
def test_each_way_to_save_a_gated_block(place, monkeypatch, saving, arrays):
    monkeypatch.setattr(training.Step, "_fastest", lambda step, _: saving)
    monkeypatch.setattr("gemmweave.transforms.products.HIDING_DEPTH", 16)
    shapes, generator = [(70, 16), (70, 16), (40, 16), (40, 16), (16, 40), (40,)], torch.Generator().manual_seed(0)
    leaves = place.leaves(*(torch.randn(shape, generator=generator) / 2 for shape in shapes))
    y, exact = place.fuse(gated_block)(*leaves), [each.detach().double().requires_grad_() for each in leaves]
    assert sum(each.shape == (70, 40) for each in y.grad_fn.saved_tensors) == arrays
    dy = torch.randn(y.shape, generator=generator).to(y)
    found = torch.autograd.grad(y, leaves, dy)
    assert found[1].data_ptr() == dy.data_ptr()
    for got, wanted in zip(found, torch.autograd.grad(gated_block(*exact), exact, dy.double()), strict=True):
        assert (got - wanted).norm() <= 2**-9 * wanted.norm()


def test_a_saved_product_is_rounded_after_its_bias(monkeypatch):
    """The product is 257, which bf16 cannot hold, and the bias takes away 256."""
    monkeypatch.setattr(training.Step, "_fastest", lambda step, _: Saving.PRODUCTS)
    x, w, bias = torch.ones(2, 512), torch.zeros(8, 512), torch.full((8,), -256.0)
    w[:, :257] = 1
    leaves = [each.bfloat16().requires_grad_() for each in (x, w, bias, torch.ones(2, 8))]
    y = gw.fuse(lambda x, w, bias, v: gw.square(x @ w.T + bias) @ v.T)(*leaves)
    assert sum(each.shape == (2, 8) for each in y.grad_fn.saved_tensors) == 2  # v, and the product
    assert torch.autograd.grad(y.sum(), leaves[2])[0].tolist() == [8] * 8


@pytest.mark.sample(1)
@pytest.mark.usefixtures("plans_only")
@pytest.mark.parametrize(("recompute", "arrays"), [("auto", 3), ("activations", 2)])
def test_large_layers_are_gemms_only(recompute, arrays):
    shapes = [(8192, 1024), (8192, 1024), (4096, 1024), (4096, 1024), (1024, 4096), (4096,)]
    compiled = gw.fuse(gated_block, recompute=recompute).compile(*(gw.Spec(each, "bf16") for each in shapes))
    text = compiled.explain(backward=True)
    assert f"in {arrays} arrays" in text
    assert [each for each in re.findall(r"(?m)^([a-z]+)_\w+, on ", text) if each != "sums"] == ["gemm"] * 7


@pytest.mark.usefixtures("plans_only")
def test_a_deep_backward_pass_needs_no_workspace_for_its_rows():
    def layers(x, weights):
        return reduce(lambda h, w: gw.relu(h) @ w.T, weights[1:], x @ weights[0].T)

    x, weights = gw.Spec((1 << 19, 128), "fp16"), [gw.Spec((128, 128), "fp16")] * 5
    text = gw.fuse(layers).compile(x, weights).explain(backward=True)
    assert int(re.search(r"Backward: .* with (\d+) bytes of workspace", text)[1]) < x.nbytes / 10


def test_a_strided_gradient_is_read_and_left_alone(place):
    leaves, given = place.leaves(X, A, B), place.tensor([[1, 99], [3, 99]])
    place.fuse(two_layers)(*leaves).backward(given[:, :1])
    assert grads(leaves[1]) == [[[20, -2], [10, -1]]]
    assert (given.tolist(), leaves[0].tolist()) == ([[1, 99], [3, 99]], X)


def test_a_frozen_argument_costs_no_matmul(place):
    fused, (x, a, b) = place.fuse(two_layers), place.leaves(X, A, B)
    fused(x, a, b)
    fused(x.detach(), a.detach(), b).sum().backward()
    assert grads(x, a, b) == [None, None, DB]
    backward = fused.compile(x.detach(), a.detach(), b).explain(backward=True).partition("Backward:")[2]
    assert "d_b = " in backward and not any(each in backward for each in ("d_x", "d_a", "@ b", "@ a)"))


def test_tied_weights_add_their_gradients(place):
    x, a = place.leaves(X, A)
    place.fuse(two_layers)(x, a, a).sum().backward()
    place.fuse(lambda x, a: two_layers(x, a, a))(x, a).sum().backward()
    assert grads(a) == times(2, [[12, 7], [8, 6]])


@pytest.mark.parametrize("scale", [1024, 2**14])
def test_autocast_and_checkpointing_give_unrounded_gradients(place, scale):
    leaves = place.leaves(X, A, B, dtype=torch.float32)
    with torch.autocast(place.device, torch.half):
        y = checkpoint(place.fuse(two_layers), *leaves, use_reentrant=False)
    (y.float().sum() * scale).backward()
    assert grads(*leaves) == times(scale, DX, DA, DB)


def test_a_gradient_that_overflows_on_the_way_is_infinite(place):
    leaves = place.leaves(X, A, B, dtype=torch.float32)
    with torch.autocast(place.device, torch.half):
        y = place.fuse(two_layers)(*leaves)
    (y.float().sum() * 2**15).backward()
    assert leaves[1].grad[0].isfinite().tolist() == [False, False]


def test_a_weight_that_changes_before_backward_is_noticed(place):
    x, a, b = place.leaves(X, A, B)
    y = place.fuse(two_layers)(x, a, b)
    with torch.no_grad():
        a.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_no_rows_give_zeros(place):
    leaves = place.leaves(torch.zeros(0, 2), A, B)
    place.fuse(two_layers)(*leaves).sum().backward()
    assert grads(*leaves) == [[], *times(0, DA, DB)]


def test_a_norm(place):
    x, weight = place.leaves([1, 7], [0, 1], dtype=torch.float32)
    place.fuse(lambda x, weight: gw.rms_norm(x, weight, eps=0))(x, weight).sum().backward()
    assert grads(x, weight) == [pytest.approx([-0.028, 0.004], rel=1e-4), pytest.approx([0.2, 1.4], rel=1e-4)]


def test_hooks_and_results_without_a_gradient(place):
    (x, a), seen = place.leaves(X, A), []
    y, unused, ids = place.fuse(lambda x, a: (x @ a.T, gw.exp(x @ a.T), (x @ a.T).argmax(-1)))(x, a)
    y.register_hook(lambda gradient: 2 * gradient)
    a.register_hook(seen.append)
    y.sum().backward()
    assert unused.requires_grad and not ids.requires_grad
    assert [each.tolist() for each in seen] == [[[8, 2], [8, 2]]]


def test_an_operand_that_starts_to_broadcast_gets_its_sum(place):
    fused = place.fuse(lambda x, a, c: x @ a.T + c)
    for rows in (2, 2, 1, 2):
        x, a, c = place.leaves(X, A, torch.ones(rows, 2))
        fused(x, a, c).sum().backward()
        assert grads(c) == [[[2 / rows] * 2] * rows]


def test_kinks_follow_pytorch():
    def kinks(x):
        pieces = [functional.relu(x), functional.relu6(x), x.clamp(0, 6), functional.leaky_relu(x, 0.5), x.abs()]
        pieces += [torch.maximum(x, x * 0), functional.hardswish(x), functional.elu(x, 2), functional.hardtanh(x)]
        return *pieces, x.amax(-1), x.max(-1).values, x.min(-1).values, x * x.detach()

    x = torch.tensor([[0.0, 6, 6, -3, 3, 1, -1, -3]], requires_grad=True)
    for ours, theirs in zip(gw.fuse(kinks)(x), kinks(x), strict=True):
        got, wanted = (torch.autograd.grad(each.sum(), x, retain_graph=True)[0] for each in (ours, theirs))
        torch.testing.assert_close(got, wanted)


def without_gradients(x, a):
    with torch.no_grad():
        scale = x.sum(-1, keepdim=True)
    return x @ a.T * scale


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x, a: gw.fuse(lambda x, a: x @ a.T)(x, a, out=torch.empty_like(x)), "out= has none"),
        (lambda x, a: gw.fuse(lambda x, a: x @ a.T)(x.detach(), a.detach(), out=x), "out requires a gradient"),
        (lambda x, a: gw.fuse(lambda x, a: x @ a.T)(*(each.to(torch.float8_e4m3fn) for each in (x, a))), "`x` is e4m3"),
        (lambda x, a: gw.fuse(without_gradients)(x, a), "use .detach"),
        (lambda x, a: gw.fuse(lambda x, a: x @ a.T * torch.no_grad()(torch.sin)(x))(x, a), "use .detach"),
        (lambda x, a: gw.fuse(lambda x, a: x @ a.T)(x.detach().numpy(), a), "all arrays must be of its library"),
    ],
)
def test_what_has_no_gradient_is_refused(call, cause):
    with pytest.raises(gw.Error, match=cause):
        call(*Place("numpy").leaves(X, A))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_compiled_code_trains_in_one_graph(place, backend):
    fused = place.fuse(lambda x, layers, scale: {"y": two_layers(x, *layers) * scale, "ids": x.argmax(-1)})
    compiled = torch.compile(lambda x, a, b: fused(x * 1, [a, b], 2.0)["y"].sum(), backend=backend, fullgraph=True)
    for repeats in (1, 2, 3):
        leaves = place.leaves(X * repeats, A, B)
        compiled(*leaves).backward()
        assert grads(*leaves) == [*times(2, DX * repeats), *times(2 * repeats, DA, DB)]


@pytest.mark.gpu
def test_a_cuda_graph_holds_a_whole_step():
    fused, graph = gw.fuse(two_layers), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        leaves = Place("gpu").leaves(times(2, X)[0], A, B)
        torch.autograd.grad(fused(*leaves).sum(), leaves)
        with capturing(torch, graph, stream=torch.cuda.current_stream()):
            found = torch.autograd.grad(fused(*leaves).sum(), leaves)
        leaves[0].detach().copy_(torch.tensor(X))
        graph.replay()
        assert [each.tolist() for each in found] == [DX, DA, DB]


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(torch.tensor(each).half()) for each in (A, B))
        self.fused = gw.fuse(two_layers)

    def forward(self, x):
        return self.fused(x, self.a, self.b)


def check_the_average(rank):
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(Layers()))
    model(torch.tensor(X[rank : rank + 1]).half()).sum().backward()
    assert grads(model.module.a) == [[[4, 1], [2, 0.5]]]


def test_two_processes_average_their_gradients(tmp_path):
    on_each_rank(check_the_average, tmp_path)


# The cross-entropy.


def head(reduction):
    return lambda h, w, labels: gw.cross_entropy(h @ w.T, labels, reduction=reduction)


def test_the_loss_with_an_ignored_label(place):
    labels = place.tensor([-100, 0, 1], torch.long)
    h, w = place.leaves([[1], [2], [3]], [[0], [0]])
    loss = place.fuse(head("mean"))(h, w, labels)
    assert (loss.item(), torch.autograd.grad(loss, w)[0].tolist()) == (pytest.approx(math.log(2)), [[0.25], [-0.25]])
    place.fuse(head("none"))(h, w, labels).backward(place.tensor([0, 1, 2], torch.float32))
    assert grads(w) == [[[2], [-2]]]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_with_every_label_ignored_the_gradients_are_zero(place, reduction):
    h, w = place.leaves([[1], [2], [3]], [[1], [0]])
    place.fuse(head(reduction))(h, w, place.tensor([-100] * 3, torch.long)).backward()
    assert grads(h, w) == [[[0]] * 3, [[0]] * 2]


def test_logits_stay_fp32(place):
    h, w = place.leaves([[256]], [[256], [255]])
    loss = place.fuse(head("mean"))(h, w, place.tensor([1], torch.long))
    loss.backward()
    assert (loss.item(), *grads(h, w)) == (256, [[1]], [[256], [-256]])


def test_nothing_is_rounded_between_rows(place):
    h, w = place.leaves([[2**20], *[[1]] * 1024, [-(2**20)]], [[0], [0]], dtype=torch.bfloat16)
    place.fuse(head("sum"))(h, w, place.tensor([0] * 1026, torch.long)).backward()
    assert grads(w) == [[[-512], [512]]]


@pytest.mark.sample(0)
@pytest.mark.parametrize("name", ["numpy", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_nothing_underflows_before_the_loss_scale_applies(name):
    place = Place(name)
    h, w = place.leaves(torch.ones(4096, 1), torch.zeros(32768, 1))
    (place.fuse(head("mean"))(h, w, place.tensor([0] * 4096, torch.long)) * 1024).backward()
    assert w.grad[1:].unique().tolist() == [2**-5]
