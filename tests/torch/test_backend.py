"""What the back end fuses, what it leaves, and that neither changes a result."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

import gemmweave as gw
from gemmweave.compat import cublaslt
from gemmweave.torch import explain
from tests.support.backend import Backend, integers

EMULATED = {"device": "emulator"}
pytestmark = pytest.mark.usefixtures("fuses_all")


def rewritten(function, *inputs, dynamic=None, exact=True):
    """Checks the rewritten graph against the function. Returns how many matmuls each fused run has."""
    ours, copies = Backend("eager"), [each.clone() for each in inputs]
    for each in copies[1:]:
        torch._dynamo.mark_static(each)
    got = torch.compile(function, backend=ours, fullgraph=True, dynamic=dynamic)(*copies)
    originals = [each.clone() for each in inputs]
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 4e-3, "atol": 2e-2}
    torch.testing.assert_close((got, copies), (function(*originals), originals), **tolerance, check_stride=True)
    return ours.runs


def rms(x, eps=1e-6):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def halves(x, w, v, b):
    gate, up = functional.linear(x, torch.cat([w, v]), torch.cat([b, b])).chunk(2, dim=-1)
    return (gate.relu() * up) @ v


def in_place(x, w, v, b):
    h = functional.relu(x @ w.T, inplace=True)
    h += b
    return h.clamp_(-4, 4) @ v


def mutates_an_input(x, w, v, b):
    h = x @ w.T + b
    w.mul_(2)
    return h.relu() + (x @ w.T).relu()


def mutates_a_shared_value(x, w, v, b):
    h = (x @ w.T).relu()
    alias = h.view(-1, 32)
    alias += b
    return h @ v, alias


def channels_first(x, w, v, b):
    return (x @ w.T).relu().permute(0, 2, 1) * b[:, None] + x.transpose(1, 2)


def reads_early(x, w, v, b):
    h = (x @ w.T).relu()
    early = h.flip(0)
    return (h @ v).relu(), early


def leaves_and_returns(x, w, v, b):
    h = (x @ w.T).relu()
    return (h.flip(0) @ v).relu() + h


def mutates_before_the_halves(x, w, v, b):
    h = x @ w
    x += b
    gate, up = h.chunk(2, -1)
    return gate.relu() * up


@torch.library.custom_op("gemmweave_tests::double", mutates_args=["x"])
def double(x: torch.Tensor) -> torch.Tensor:
    return x.mul_(2).clone()


double.register_fake(torch.empty_like)


def mutates_in_an_operator(x, w, v, b):
    h = x @ w
    return h.relu() + torch.ops.gemmweave_tests.double(x)


def is_its_own_weight(x, w, v, b):
    h = (w @ v).relu()
    return functional.linear(h, h) * 0.5, h


FORMS = {
    "mutates before the halves": (mutates_before_the_halves, []),
    "mutates in an operator": (mutates_in_an_operator, [1]),
    "is its own weight": (is_its_own_weight, [1, 1]),
    "keywords": (
        lambda x, w, v, b: torch.chunk(input=x @ w, chunks=2, dim=-1)[1] * torch.rsqrt(input=b[16:] * 0 + 4),
        [1],
    ),
    "an empty k": (lambda x, w, v, b: x[..., :0] @ w[:0] + 1, []),
    "an mlp with a residual": (lambda x, w, v, b: x + functional.linear(x, w, b).relu() @ v, [2]),
    "a bare layer": (lambda x, w, v, b: functional.linear(x, w, b), []),
    "reshapes": (lambda x, w, v, b: torch.addmm(b, x.view(-1, 32), w).view(3, 5, 32).relu().flatten(0, 1) @ v, [2]),
    "a reshape of the channels": (lambda x, w, v, b: (x @ w).relu().view(3, 10, 16) + 1, [1]),
    "a gate": (lambda x, w, v, b: functional.hardtanh(x @ w, -2, 2) * (x @ v) / 2 - b, [2]),
    "a partial broadcast": (lambda x, w, v, b: (x @ w).relu() + x[:1], [1]),
    "a value for each row": (lambda x, w, v, b: (x @ w) * x[..., :1], [1]),
    "a batch of weights": (lambda x, w, v, b: (x @ x.mT).relu(), []),
    "fp32": (lambda x, w, v, b: (x.float() @ w.float()).relu(), [1]),
    "widened": (lambda x, w, v, b: ((x @ w).bfloat16().float() @ v.float()).relu().half() @ w, [3]),
    "fp64": (lambda x, w, v, b: (x.double() @ w.double()).relu(), []),
    "an alpha": (lambda x, w, v, b: torch.add((x @ w).relu(), x, alpha=2), [1]),
    "halves": (halves, [2]),
    "a slice beside the whole": (lambda x, w, v, b: ((h := x @ w)[..., :8].relu(), h), []),
    "a slice of the rows": (lambda x, w, v, b: (x @ w)[:, 1:].relu(), []),
    "a sum over the rows": (lambda x, w, v, b: (x @ w).sum(1), []),
    "conditions": (lambda x, w, v, b: (h := x @ w).where(~(h > 1) & (x != 0), b).masked_fill(x == 1, 3), [1]),
    "a rounded number": (lambda x, w, v, b: torch.where((x @ w) * 0 + 0.3 == 0.3, x, b), [1]),
    "a mask alone": (lambda x, w, v, b: x @ w > 0, []),
    "the largest": (lambda x, w, v, b: ((x @ w).max(-1)[0], (x @ v).argmax(2), (x @ v.T).topk(2)[0]), [1, 1, 1]),
    "a skip connection": (lambda x, w, v, b: torch.cat([(x @ w[:, :8]).relu(), x[..., 8:]], -1) @ v, [2]),
    "two kinds of batch": (lambda x, w, v, b: ((x @ w) * x[:, :1]).view(5, 3, 32).relu() * v[:5, None], []),
    "in place": (in_place, [2]),
    "mutates an input": (mutates_an_input, [1, 1]),
    "mutates a shared value": (mutates_a_shared_value, [1]),
    "channels first": (channels_first, [1]),
    "reads early": (reads_early, [2]),
    "leaves and returns": (leaves_and_returns, [1, 1]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.usefixtures("in_numpy")
def test_a_form(name, dynamic):
    function, runs = FORMS[name]
    assert (
        rewritten(function, integers(3, 5, 32), integers(32, 32), integers(32, 32), integers(32), dynamic=dynamic)
        == runs
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: functional.gelu(functional.layer_norm(x, (32,), b, b) @ w),
        lambda x, w, b: functional.silu((b * rms(x)) @ w),
        lambda x, w, b: functional.rms_norm(x @ w + x, [32], b, 1e-3),
        lambda x, w, b: torch.tanh(0.1 * torch.pow(x @ w, 3.0)),
    ],
)
@pytest.mark.usefixtures("in_numpy")
def test_norms_and_activations_are_part_of_the_run(function):
    inputs = torch.randn(7, 32).half(), torch.randn(32, 32).half() / 6, torch.randn(32).half()
    assert rewritten(function, *inputs, exact=False) == [1]
    report = explain(function, *inputs)
    assert "_norm(" in report or "tanh(" in report


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.usefixtures("in_numpy")
def test_a_written_out_rms_norm_sees_what_changes_in_place(early):
    def function(x, w, b):
        h = x.float()
        h = h.add_(b) if early else h
        scale = torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        return ((h * scale if early else h.mul_(scale)).half() @ w).relu(), h

    inputs = 3 * torch.randn(7, 32).half(), torch.randn(32, 32).half() / 6, torch.randn(32).half()
    assert rewritten(function, *inputs, exact=False) == [1]


@pytest.mark.usefixtures("in_numpy")
def test_a_float_that_pytorch_has_fixed_stops_nothing():
    options = {"label_smoothing": 0.5}

    def function(x, w):
        return functional.cross_entropy((x @ w).relu() @ w, x.new_zeros(len(x), dtype=torch.long), **options)

    assert rewritten(function, integers(5, 32), integers(32, 32), dynamic=True, exact=False) == [2]


def after_a_stride(x, w):
    """The sizes of the image are then no inputs of the graph."""
    image = x[:, :, ::2, ::2]
    return image + (image.permute(0, 2, 3, 1) @ w.T).relu().permute(0, 3, 1, 2)


@pytest.mark.sample(0)
def test_images_of_any_size_share_one_graph():
    ours, w = Backend("inductor", **EMULATED), integers(32, 32)
    torch._dynamo.mark_static(w)
    compiled = torch.compile(after_a_stride, backend=ours, fullgraph=True, dynamic=True)
    for size in ((3, 10, 14), (2, 6, 18)):  # PyTorch has a graph of its own for odd sizes
        x = integers(*size, 32).permute(0, 3, 1, 2)
        assert torch.equal(compiled(x, w), after_a_stride(x, w))
    assert (ours.runs, ours.reasons) == ([1], [])


def test_a_dynamic_right_operand_is_left_and_needs_no_new_graph():
    compiled = torch.compile(lambda q, k: q @ k.T / 8, backend=Backend("eager", **EMULATED))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for keys in (9, 20):
            q, k = integers(5, 32), integers(keys, 32)
            torch._dynamo.mark_dynamic(k, 0)
            assert torch.equal(compiled(q, k), q @ k.T / 8)


@pytest.mark.usefixtures("in_numpy")
def test_tangents_survive():
    def function(x, w):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual((forward_ad.make_dual(x, x) @ w).relu()).tangent

    assert rewritten(function, integers(5, 32), integers(32, 32)) == []


def test_cublaslts_matmul_runs_inside_compiled_code():
    a, b = integers(16, 32), integers(32, 8)
    compiled = torch.compile(lambda a, b: cublaslt.matmul(a + a, b, epilog="relu") + 1, backend="eager")
    assert torch.equal(compiled(a, b), (2 * a @ b).relu() + 1)


@pytest.mark.usefixtures("in_numpy")
def test_a_norm_stays_outside_if_runs_with_other_rows_read_it():
    def function(x, w, one):
        normal = functional.layer_norm(one, (32,))
        return (normal @ w).relu(), (x @ w).relu() + normal

    inputs = torch.randn(7, 32).half(), torch.randn(32, 32).half() / 6, torch.randn(1, 32).half()
    assert rewritten(function, *inputs, exact=False) == [1, 1]


def mlp(device):
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Softsign(), nn.Linear(32, 8)).to(device)


def test_autocast_and_any_batch_size_with_one_graph(place):
    (device, options), model = place, mlp(place[0])
    compiled = torch.compile(model, backend="gemmweave", options=options, dynamic=True)
    with torch.autocast(device, torch.bfloat16), torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (9, 300, 2):
            x = torch.randn(rows, 3, 32, device=device)
            torch.testing.assert_close(compiled(x), model(x), rtol=2**-6, atol=2**-9)
    with torch.autocast(device, torch.bfloat16):
        assert explain(model, x, options=options).startswith("2 of 3")


@pytest.mark.gpu
def test_cuda_graphs_see_new_inputs():
    model = mlp("cuda").half()
    compiled = torch.compile(model, backend="gemmweave", mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(500, 32, device="cuda").half()
        torch.testing.assert_close(compiled(x), model(x), rtol=2**-9, atol=2**-10)
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


def scaled(x, w, scale=1.0, bias=None, *, both=False):
    y = gw.relu(x @ w.T) * scale
    y = y if bias is None else y + bias
    return (y.T, y.sum(-1)) if both else y


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_fused_function_causes_no_graph_break(place, backend):
    device, options = place
    fused, w = gw.fuse(scaled, **options), integers(24, 32, device=device)
    ahead = fused.compile(gw.Spec((5, 32), "fp16"), gw.Spec((24, 32), "fp16"))

    def function(x, out):
        transposed, sums = fused(x + 1, w, 0.5, both=True)
        fused(x, w, bias=w[:, 0], out=out)
        return transposed.T * 2 + ahead(x, w), sums

    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (5, 70):
            x, outs = integers(rows, 32, device=device), [integers(rows, 24, device=device) for _ in range(2)]
            torch.testing.assert_close((compiled(x, outs[0]), outs[0]), (function(x, outs[1]), outs[1]), rtol=0, atol=0)


def test_a_numpy_number_reaches_a_fused_function():
    fused, x, w = gw.fuse(scaled), integers(5, 32), integers(24, 32)
    compiled = torch.compile(lambda scale: fused(x, w, scale), backend="aot_eager")
    assert torch.equal(compiled(np.float32(2)), fused(x, w, 2))
