"""The back end on common layers, in inference and in training."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support.backend import Backend, integers

pytestmark = pytest.mark.usefixtures("fuses_all")
WIDTH = 32


@pytest.fixture(autouse=True)
def grad_mode(fresh_dynamo):
    with torch.enable_grad():
        yield


class Layer(nn.Module):
    """A forward function, with whatever parameters it may want."""

    def __init__(self, function):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(1 + torch.randn(WIDTH) / 4)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.square, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(2 * WIDTH).eval()
        self.norm.running_mean.normal_(), self.norm.running_var.uniform_(0.5, 2)
        self.a, self.b = nn.Linear(WIDTH, 8, bias=False), nn.Linear(8, WIDTH, bias=False)
        self.convolutions = nn.Sequential(
            nn.Conv2d(WIDTH, 16, 1), nn.BatchNorm2d(16).eval(), nn.SiLU(), nn.Conv2d(16, 8, 1)
        )

    def forward(self, x):
        return self.function(self, x)


def t5_block(self, x):
    variance = x.to(torch.float32).pow(2).mean(-1, keepdim=True)
    normal = (x * torch.rsqrt(variance + 1e-6)).to(self.gain.dtype)
    return x + self.down(functional.silu(self.up(self.gain * normal)))


def adaptive_block(self, x):
    shift, scale, gate = (x[:, index] / 2 for index in range(3))
    modulated = functional.layer_norm(x, [WIDTH]) * (1 + scale[:, None]) + shift[:, None]
    return x + gate.unsqueeze(1) * self.down(functional.gelu(self.up(modulated), approximate="tanh"))


def slices_of_a_weight(self, x):
    return self.square(functional.silu(x @ self.up.weight[:WIDTH].T) * functional.linear(x, self.up.weight[WIDTH:]))


def slices_of_a_result(self, x):
    both = self.up(x)
    return self.square(functional.silu(both[..., ::2]) * both[..., 1::2])


def head(self, x):
    """As transformers writes it."""
    logits = self.up(x[:, 0:, :]).float()
    labels = functional.pad(x.new_ones(x.shape[:2], dtype=torch.long).cumsum(1), (0, 1), value=-100)[..., 1:]
    return functional.cross_entropy(logits.view(-1, 2 * WIDTH), labels.contiguous().view(-1), ignore_index=-100)


LAYERS = {  # each with its matmuls, all in one run, and what its formulas must show
    "T5's block": (t5_block, 2, "rms_norm"),
    "adaLN": (adaptive_block, 2, "layer_norm"),
    "slices of a weight": (slices_of_a_weight, 3, "silu"),
    "slices of a result": (slices_of_a_result, 2, "silu"),
    "glu": (lambda self, x: self.square(functional.glu(self.up(x))), 2, "sigmoid"),
    "a batch norm": (lambda self, x: self.down(self.norm(self.up(x.flatten(0, 1))).tanh()), 2, "rsqrt"),
    "convolutions": (lambda self, x: self.convolutions(x[:, None].permute(0, 3, 1, 2)), 2, "silu"),
    "LoRA": (lambda self, x: (self.square(x) + self.b(self.a(x)) * 2).to(x.dtype), 3, " @ "),
    "a router": (lambda self, x: self.a(x).float().softmax(-1), 1, "softmax"),
    "a head": (head, 1, "logsumexp"),
    "tied weights": (lambda self, x: self.up(x).tanh() @ self.up.weight, 2, "tanh"),
    "a checkpoint": (lambda self, x: checkpoint(t5_block, self, x, use_reentrant=False), 2, "rms_norm"),
}


def step(model, x, seed=0):
    """The result, and the gradients of x and of every parameter that has one."""
    torch.manual_seed(seed)
    x = x.detach().requires_grad_()
    y = model(x)
    leaves = [x, *(each for each in model.parameters() if each.requires_grad)]
    dy = torch.linspace(-1, 2, y.numel()).sin().view(y.shape).bfloat16().to(y)
    return [y.detach(), *(each for each in torch.autograd.grad(y, leaves, dy, allow_unused=True) if each is not None)]


def assert_as_accurate(got, eager, exact):
    """Each tensor's error is within eager's own, but for the chance in so few elements. And no element is far off."""
    assert [(each.dtype, each.shape) for each in got] == [(each.dtype, each.shape) for each in eager]
    for ours, theirs, wanted in zip(got, eager, exact, strict=True):
        rounding = 2**-9 * wanted.norm()
        assert (ours - wanted).norm() <= 1.5 * (theirs - wanted).norm() + rounding
        assert (ours - wanted).abs().max() <= 2**-5 * wanted.abs().max()


def case(name, device="cpu", dtype=torch.bfloat16):
    exact = Layer(LAYERS[name][0]).to(device, torch.bfloat16).double()
    return copy.deepcopy(exact).to(dtype), exact, torch.randn(3, 20, WIDTH, device=device).bfloat16()


@pytest.mark.sample(4)
@pytest.mark.usefixtures("in_numpy")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_one_run_and_trains(name):
    (model, exact, x), ours, (_, matmuls, word) = case(name), Backend(), LAYERS[name]
    compiled = torch.compile(model, backend=ours, fullgraph=True)
    for rows in (x, x[:2, :7].contiguous()):  # the second makes both sizes dynamic
        assert_as_accurate(step(compiled, rows), step(model, rows), step(exact, rows.double()))
    with torch.no_grad():
        assert_as_accurate([compiled(x)], [model(x)], [exact(x.double())])
    assert (ours.runs, ours.reasons) == ([matmuls] * 3, [])
    assert all(word in each.passes[0].explain() for each in ours.outcomes)


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=() if each == "glu" else pytest.mark.sweep) for each in LAYERS]
)
def test_a_layer_trains_on_kernels_with_fp32_weights(place, name):
    (model, exact, x), (device, options) = case(name, place[0], torch.float32), place
    compiled = torch.compile(model, backend="gemmweave", options=options, fullgraph=True)
    with torch.autocast(device, torch.bfloat16):
        got, eager = step(compiled, x.float()), step(model, x.float())
    assert_as_accurate(got, eager, step(exact, x.double()))


@pytest.mark.usefixtures("in_numpy")
def test_a_frozen_layer_gets_no_gradient_and_costs_no_matmul():
    (model, exact, x), ours = case("LoRA"), Backend()
    model.square.requires_grad_(False), exact.square.requires_grad_(False)
    assert_as_accurate(step(torch.compile(model, backend=ours), x), step(model, x), step(exact, x.double()))
    assert len(ours.outcomes[0].passes[1]._function.trace.graph.outputs) == 3  # x, a and b


def dropped_twice(self, x):
    hidden = functional.dropout(self.up(x).relu(), 0.5)
    hidden.flip(0)  # nothing uses this, so it must not keep a draw of its own alive
    return x + functional.dropout(self.down(hidden), 0.25)


@pytest.mark.usefixtures("in_numpy")
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("rest", ["aot_eager", "inductor"])
def test_dropout_stays_random_and_its_gradient_has_the_same_mask(rest, checkpoints):
    def layer(x, w):
        return functional.dropout(x @ w, 0.25)

    ours, x, w = Backend(rest), torch.ones(200, 32).half().requires_grad_(), torch.eye(32).half() * 3
    function = (lambda x, w: checkpoint(layer, x, w, use_reentrant=False)) if checkpoints else layer
    compiled, results = torch.compile(function, backend=ours, fullgraph=True), []
    for _ in range(2):
        results.append(y := compiled(x, w))
        assert y.unique().tolist() == [0, 4] and 0.22 < (y == 0).float().mean() < 0.28
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert ours.runs == [1] and not torch.equal(*results)


@pytest.mark.usefixtures("in_numpy")
def test_dropout_draws_what_eager_draws():
    model, x, ours = Layer(dropped_twice).half(), torch.randn(3, 20, WIDTH).half(), Backend("eager")
    torch.testing.assert_close(step(torch.compile(model, backend=ours), x), step(model, x), rtol=0.01, atol=0.02)
    assert ours.runs == [2]


@pytest.mark.usefixtures("in_numpy")
def test_what_a_backward_pass_would_read_may_still_change():
    def function(x, w, b):
        bias = b * 1
        y = functional.linear(x, w, bias).relu()
        return y, bias.mul_(2)

    ours, tensors = Backend(), [integers(*shape).requires_grad_() for shape in [(5, 32), (32, 32), (32,)]]
    compiled = torch.compile(function, backend=ours)
    got, wanted = (torch.autograd.grad(sum(each(*tensors)).sum(), tensors) for each in (compiled, function))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    assert ours.reasons == ["`mul_` later changes in place what its backward pass would read"]


@pytest.mark.gpu
def test_cuda_graphs_hold_both_passes():
    model, exact, _ = case("T5's block", "cuda")
    compiled = torch.compile(model, backend="gemmweave", mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(3, 200, WIDTH, device="cuda").bfloat16()
        assert_as_accurate(step(compiled, x), step(model, x), step(exact, x.double()))
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots
