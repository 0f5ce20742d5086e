"""FP8 with scales in PyTorch: the back end on `_scaled_mm`, and fused functions that quantise."""

import io

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

import gemmweave as gw
from gemmweave.torch import explain
from tests.support import scaling
from tests.support.backend import Backend, assert_within, block_scaled, fp8_product, restored

WHOLE, BY_ROW, ROWS, TILES = (None, None), (1, None), scaling.ROWS, scaling.TILES
RECIPES = {WHOLE: "TensorWise", BY_ROW: "RowWise", ROWS: "BlockWise1x128", TILES: "BlockWise128x128"}
PAIRS = [(WHOLE, WHOLE), (BY_ROW, BY_ROW), (ROWS, TILES), (ROWS, ROWS), (TILES, ROWS)]
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


def by_columns(matrix):
    return matrix.T.contiguous().T


def as_pytorch_wants(scales, block):
    return by_columns(scales) if block == ROWS else scales


def activated(x, x_scales, w, w_scales, bias=None, **keywords):
    return torch._scaled_mm(x, w.T, x_scales, w_scales.T, bias, **{"out_dtype": BF16} | keywords).relu()


def accumulates_fast(backend):
    return backend.outcomes[0].passes[0].plan.problem.options.fast_accum


def check(function, left, right, device="cpu", sizes=(136, 144, 400), stored=as_pytorch_wants):
    """Against float64, since PyTorch has no block scales on the CPU."""
    m, n, k = sizes
    x, w = block_scaled(m, k, block=left, device=device), block_scaled(n, k, block=right, device=device)
    bias = torch.randn(n, device=device).to(BF16)
    got = function(x[0], stored(x[1], left), w[0], stored(w[1], right), bias)
    value, slack = fp8_product(restored(*x, left), restored(*w, right), bias)
    assert got.dtype is BF16
    assert_within(got, value.relu(), slack)


@pytest.mark.sample(3)
@pytest.mark.usefixtures("fuses_all", "in_numpy")
@pytest.mark.parametrize(("left", "right"), PAIRS, ids=str)
def test_each_kind_of_scales_is_read(left, right):
    backend = Backend("eager")
    check(torch.compile(activated, backend=backend, fullgraph=True), left, right)
    assert backend.runs == [1] and not accumulates_fast(backend)


@pytest.mark.usefixtures("fuses_all", "in_numpy")
@pytest.mark.parametrize(("left", "right"), [(BY_ROW, BY_ROW), (ROWS, TILES), (TILES, ROWS)], ids=str)
@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo does not trace F.scaled_mm")
def test_each_recipe_is_read(left, right):
    def stored(scales, block):
        padded = functional.pad(scales, (0, 1), value=torch.nan).T  # three blocks of K become four
        return padded if block == TILES else as_pytorch_wants(scales, block)

    def named(x, x_scales, w, w_scales, bias):
        w_scales = w_scales.T if right == BY_ROW else w_scales
        return functional.scaled_mm(x, w.T, x_scales, recipes[0], w_scales, recipes[1], bias=bias).relu()

    backend, recipes = Backend("eager"), [getattr(functional.ScalingType, RECIPES[each]) for each in (left, right)]
    check(torch.compile(named, backend=backend, fullgraph=True), left, right, sizes=(256, 384, 384), stored=stored)
    assert backend.runs == [1]


@pytest.mark.usefixtures("fuses_all")
def test_one_graph_runs_any_number_of_rows_on_kernels(place):
    def marked(x, x_scales, w, *others):
        torch._dynamo.mark_static(w)
        return compiled(x, x_scales, w, *others)

    backend = Backend("inductor", **place[1])
    compiled = torch.compile(activated, backend=backend, fullgraph=True, dynamic=True)
    for rows in (40, 24):
        check(marked, ROWS, TILES, place[0], sizes=(rows, 144, 512))
    assert backend.runs == [1]


@pytest.mark.usefixtures("fuses_all", "in_numpy")
def test_a_gate_and_what_follows_it_are_one_run():
    def scaled(x, w):
        return torch._scaled_mm(x[0], w[0].T, x[1], w[1].T, out_dtype=torch.float32)

    def exact(x, w):
        return (restored(*x, BY_ROW) @ restored(*w, BY_ROW).T).float()

    def block(product, x, gate, up, down, modulation):
        g, u = product(x, gate), product(x, up)
        return ((functional.silu(g) * u).view(2, 8, 32) * modulation) @ down.T

    x, gate, up = (block_scaled(rows, 64, block=BY_ROW) for rows in (16, 32, 32))
    inputs, backend = (x, gate, up, torch.randn(8, 32), torch.randn(2, 1, 32)), Backend()
    torch.testing.assert_close(torch.compile(block, backend=backend)(scaled, *inputs), block(exact, *inputs))
    assert backend.runs == [3]


@pytest.mark.usefixtures("in_numpy")
def test_an_activation_is_worth_fusing_and_fast_accum_is_passed_on():
    backend = Backend("eager")
    with FakeTensorMode():
        inputs = [each for _ in range(2) for each in (torch.empty(4096, 4096, dtype=E4M3), torch.empty(4096, 1))]
        torch.compile(activated, backend=backend)(*inputs, use_fast_accum=True)
    assert backend.runs == [1] and accumulates_fast(backend)


@pytest.mark.usefixtures("fuses_all", "in_numpy")
def test_explain_says_why_one_stays():
    def reason(function, *inputs, **options):
        backend = Backend("eager", **options)
        with FakeTensorMode() as mode:
            torch.compile(function, backend=backend)(*map(mode.from_tensor, inputs))
        (found,) = backend.reasons
        return found

    def scaled_result(*given):
        return activated(*given, scale_result=given[1])

    def in_fp8(x, x_scales, w, w_scales):
        return torch._scaled_mm(x, w.T, x_scales, w_scales).float().relu()

    x, w = (block_scaled(128, 128, block=WHOLE) for _ in range(2))
    microscales = torch.ones(512).to(torch.float8_e8m0fnu)
    assert "scale_result" in reason(scaled_result, *x, *w)
    assert "its result is FP8" in reason(in_fp8, *x, *w)
    assert "its scales are not fp32" in reason(activated, x[0], microscales[:, None], w[0], microscales[:, None])
    assert "float8_e4m3fnuz" in reason(activated, x[0].to(torch.float8_e4m3fnuz), x[1], *w)
    assert "needs sm_89" in reason(activated, *x, *w, arch="sm_80")
    with torch.enable_grad():
        assert "needs a gradient" in reason(activated, *x, *w, torch.ones(128, dtype=BF16, requires_grad=True))
    report = explain(lambda x, s, w, t: torch._scaled_mm(x, w.T, s, t, out_dtype=BF16), *x, *w)
    assert report.startswith("0 of 1") and "nothing to fuse" in report


# Fused functions.


def test_e8m0_scales_are_arguments_on_the_fast_path_too(place, monkeypatch):
    fused = gw.fuse(scaling.product, **place[1])
    for _ in range(2):
        x, w = block_scaled(9, 272, block=ROWS, device=place[0]), block_scaled(136, 272, device=place[0])
        got = fused(x[0], x[1].to(torch.float8_e8m0fnu), w[0], w[1].to(torch.float8_e8m0fnu))
        assert_within(got, *fp8_product(restored(*x, ROWS), restored(*w)))
        monkeypatch.setattr(gw.Fused, "_run", lambda *_: pytest.fail("the second call took no route"))


class Adapted(torch.nn.Module):
    def __init__(self, scale_type):
        super().__init__()
        codes, scales = block_scaled(136, 144)
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales.to(scale_type))
        self.head = torch.nn.Parameter(torch.randn(8, 136))
        self.fused = gw.fuse(self.layer, tf32=True)

    @staticmethod
    def layer(x, codes, scales, head):
        return scaling.linear(x, codes, scales).float() @ head.T, *gw.quantize(x, "e5m2", ROWS)

    def forward(self, x):
        return self.fused(x, self.codes, self.scales, self.head)


def exported(module, x):
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim("m")}]), file)
    return torch.export.load(file).module()


@pytest.mark.parametrize(
    ("traced", "scale_type"),  # PyTorch 2.11 cannot save e8m0
    [(exported, torch.float32), (lambda module, _: torch.compile(module, fullgraph=True), torch.float8_e8m0fnu)],
    ids=["export", "compile"],
)
def test_a_function_that_quantises_trains_in_a_graph_as_it_does_outside(traced, scale_type):
    def step(module):
        with torch.enable_grad():
            y, codes, scales = module(x)
            return y, codes.float(), scales, *torch.autograd.grad(y, [x, *module.parameters()], grad)

    module, x, grad = Adapted(scale_type), torch.randn(7, 144).to(BF16).requires_grad_(), torch.randn(7, 8)
    eager, wanted = step(module), grad.double() @ module.head.double() @ restored(module.codes, module.scales)
    assert (eager[3] - wanted).norm() < 2**-7 * wanted.norm()  # three roundings to bf16
    torch.testing.assert_close(step(traced(module, torch.ones(5, 144, dtype=BF16))), eager, rtol=0, atol=0)
