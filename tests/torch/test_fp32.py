"""The back end on fp32 matmuls, at the precision that PyTorch is set to."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from gemmweave.torch import explain
from gemmweave.torch.compiler import gain
from tests.support.backend import Backend

MATMUL = torch.backends.cuda.matmul
EXACT, ROUNDED = 1024.75, 1025  # what `layer` makes of `terms`


@pytest.fixture(autouse=True)
def default_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.fp32_precision = MATMUL.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


def layer(x, w):
    return (x @ w.T).relu()


def terms(device):
    return torch.full((2, 1024), 1 + 3 * 2**-12, device=device), torch.ones(8, 1024, device=device)


@pytest.mark.usefixtures("fuses_all")
def test_it_follows_each_spelling_of_the_setting_between_calls(place):
    backend, inputs = Backend(**place[1]), terms(place[0])
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    for switch, wanted in [
        (lambda: None, EXACT),
        (lambda: setattr(torch.backends, "fp32_precision", "tf32"), ROUNDED),
        (lambda: setattr(MATMUL, "fp32_precision", "ieee"), EXACT),
        (lambda: setattr(MATMUL, "fp32_precision", "tf32"), ROUNDED),  # now `allow_tf32` raises if it is read
        (lambda: setattr(MATMUL, "allow_tf32", False), EXACT),
        (lambda: setattr(MATMUL, "allow_tf32", True), ROUNDED),
        (lambda: torch.set_float32_matmul_precision("highest"), EXACT),
        (lambda: torch.set_float32_matmul_precision("high"), ROUNDED),
    ]:
        switch()
        assert compiled(*inputs).unique().tolist() == [wanted]
    assert backend.runs == [1, 1]


@pytest.mark.usefixtures("fuses_all", "in_numpy")
@pytest.mark.parametrize(("setting", "tf32", "wanted"), [("tf32", False, EXACT), ("ieee", True, ROUNDED)])
def test_the_option_overrules_the_setting(setting, tf32, wanted):
    MATMUL.fp32_precision = setting
    assert torch.compile(layer, backend=Backend(tf32=tf32))(*terms("cpu")).unique().tolist() == [wanted]


@pytest.mark.usefixtures("fuses_all", "in_numpy")
def test_the_backward_pass_has_the_setting_too():
    compiled, (grad, w) = torch.compile(layer, backend=Backend()), terms("cpu")
    MATMUL.fp32_precision, x = "tf32", torch.ones(2, 8, requires_grad=True)
    with torch.enable_grad():
        assert torch.autograd.grad(compiled(x, w.T), x, grad)[0].unique().tolist() == [ROUNDED]


@pytest.mark.usefixtures("fuses_all")
def test_a_layer_trains_as_accurately_as_fp32(place):
    def step(module, x):
        with torch.enable_grad():
            y = module(x := x.detach().requires_grad_())
            return y, *torch.autograd.grad(y, [x, *module.parameters()], grad.to(y))

    device, backend = place[0], Backend(**place[1])
    model = nn.Sequential(nn.Linear(40, 24), nn.ReLU()).to(device)
    x, grad = torch.randn(3, 11, 40, device=device), torch.randn(3, 11, 24, device=device)
    exact = step(copy.deepcopy(model).double(), x.double())
    for got, wanted in zip(step(torch.compile(model, backend=backend), x), exact, strict=True):
        assert (got - wanted).norm() < 2**-20 * wanted.norm()  # TF32 would be 2^-11 away
    assert (backend.runs, backend.reasons) == ([1], [])


def chosen(function, **options):
    backend = Backend("eager", **options)
    with FakeTensorMode():
        torch.compile(function, backend=backend, fullgraph=True)(torch.empty(4096, 4096), torch.empty(4096, 4096))
    return backend


@pytest.mark.usefixtures("in_numpy")
def test_a_bare_matmul_gains_only_where_cublas_is_on_slower_cuda_cores(monkeypatch):
    def bare(x, w):
        return x @ w.T

    ratios, rate = [], gain.relative_time
    monkeypatch.setattr(gain, "relative_time", lambda *given: ratios.append(rate(*given)) or ratios[-1])
    assert chosen(bare, arch="sm_90").runs == [1] and ratios[0] < 0.65
    (reason,) = chosen(bare, arch="sm_89").reasons  # its CUDA cores have half the rate of TF32, and ours is a third
    assert "in gemmweave's kernels, it is expected to take" in reason
    MATMUL.fp32_precision = "tf32"
    (reason,) = chosen(bare, arch="sm_90").reasons
    assert "cuBLAS is as fast" in reason
    assert chosen(layer, arch="sm_90").runs == [1] and 0.8 < ratios[-1] < 1


@pytest.mark.usefixtures("fuses_all", "in_numpy")
def test_explain_says_why_fp32_stays():
    report = explain(layer, *terms("cpu"), options={"arch": "sm_75"})
    assert report.startswith("0 of 1") and "fp32" in report and "needs sm_80 or later, and arch is sm_75" in report
    image = torch.ones(2, 8, 4, 4).to(memory_format=torch.channels_last)
    report = explain(nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU()), image)
    assert report.startswith("0 of 1") and "cuDNN's own setting" in report
