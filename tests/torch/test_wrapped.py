"""However PyTorch traces, transforms or wraps a tensor, a call gives the right result or a gw.Error."""

import copy
import io
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import gemmweave as gw


def integers(*shape, device="cpu"):
    return torch.randint(-2, 3, shape).to(device, torch.half)


@pytest.fixture(params=["first call", "fast path"])
def call(request, place):
    """A fused relu(x @ w.T), and its arguments."""
    device, options = place
    fused = gw.fuse(lambda x, w: gw.relu(x @ w.T), **options)
    x, w = integers(16, 16, device=device), integers(16, 16, device=device)
    if request.param == "fast path":
        fused(x, w), fused(x, w, out=torch.empty_like(x)), fused(x, torch.nn.Parameter(w))
    return fused, x, w


def test_jit_trace_is_refused(call):
    fused, x, w = call
    with pytest.raises(gw.ArgumentError, match="torch.jit.trace cannot see"):
        torch.jit.trace(lambda x: x + fused(x, w), x)


def test_a_tangent_is_refused(call):
    fused, x, w = call
    with forward_ad.dual_level():
        assert torch.equal(fused(x, w), (x @ w.T).relu())
        with pytest.raises(gw.ArgumentError, match="x has a forward-mode tangent"):
            fused(forward_ad.make_dual(x, x), w)


def test_a_negated_view_is_refused(call):
    fused, x, w = call
    with pytest.raises(gw.ArgumentError, match="w is .* a view whose sign is not in its memory"):
        fused(x, torch._neg_view(w))
    with pytest.raises(gw.ArgumentError, match="out is .* a view whose sign"):
        fused(x, w, out=torch._neg_view(torch.empty_like(x)))


@pytest.mark.parametrize("offset", [0, 16])
@pytest.mark.parametrize("left", [0, 256])
def test_freed_or_shrunk_storage_is_refused(call, offset, left):
    fused, x, w = call
    weight = w.new_zeros(offset + 256)[offset:].view(16, 16)
    weight.untyped_storage().resize_(left)
    with pytest.raises(gw.ArgumentError, match="w has no memory for its elements: its storage was freed"):
        fused(x, weight)


def test_a_wrapper_subclass_is_refused(call):
    fused, x, w = call
    with pytest.raises(gw.ArgumentError, match="w is a TwoTensor, which has no memory of its own"):
        fused(x, TwoTensor(w, w))


def test_a_dtensor_is_refused():
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

    fused, x = gw.fuse(lambda x, w: x @ w.T, device="emulator"), integers(16, 16)
    fused(x, x)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(gw.ArgumentError, match=r"w is a DTensor.*\.to_local\(\)"):
            fused(x, DTensor.from_local(x, init_device_mesh("cpu", (1,)), [Replicate()]))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    "transformed",
    [
        lambda f, x: torch.func.vmap(f)(x[None]),
        lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.func.functionalize(f)(x),
    ],
    ids=["vmap", "grad", "jvp", "functionalize"],
)
def test_a_transform_is_refused(call, transformed):
    fused, x, w = call
    with pytest.raises(gw.ArgumentError, match="x is wrapped by a transform of torch.func"):
        transformed(lambda x: fused(x, w), x)


@pytest.mark.parametrize("kind", ["meta", "sparse", "zero"])
def test_a_tensor_without_plain_memory_is_refused(call, kind):
    fused, x, w = call
    zero = torch._efficientzerotensor(w.shape, dtype=w.dtype, device=w.device)
    with pytest.raises(gw.ArgumentError, match=r"w (is not a plain dense|has no memory)"):
        fused(x, {"meta": w.to("meta"), "sparse": w.to_sparse(), "zero": zero}[kind])


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic", "pre-dispatch"])
def test_make_fx_records_the_call(call, mode):
    fused, x, w = call

    def function(x, w):
        out = torch.empty_like(x)
        fused(x, w, out=out)
        return x + fused(x, w) + out

    options = {"pre_dispatch": True} if mode == "pre-dispatch" else {"tracing_mode": mode}
    graph, other = make_fx(function, **options)(x, w), integers(16, 16, device=x.device)
    assert torch.equal(graph(other, w), other + 2 * (other @ w.T).relu())


def test_fake_tensors_give_a_fake_result(call):
    fused, x, w = call
    with FakeTensorMode() as mode:
        result = fused(mode.from_tensor(x)[:5], mode.from_tensor(w))
    assert (type(result).__name__, result.shape, result.dtype) == ("FakeTensor", (5, 16), torch.half)


def test_a_dispatch_mode_sees_the_call(call):
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **kwargs or {})

    (fused, x, w), seen = call, []
    with Noting():
        result = fused(x, w)
    assert seen == ["gemmweave.call.default"] and torch.equal(result, (x @ w.T).relu())


def test_torch_fx_is_refused(call):
    fused, _, w = call
    with pytest.raises(gw.ArgumentError, match="x is a Proxy"):
        torch.fx.symbolic_trace(lambda x: fused(x, w))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = torch.nn.Parameter(integers(16, 16)), 2
        self.fused = gw.fuse(lambda x, w: x @ w.T * self.scale)

    def forward(self, x):
        return self.fused(x, self.weight)


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded])
def test_a_copied_module_reads_its_own_attributes(clone):
    block, x = Block(), integers(5, 16)
    block(x)
    twin = clone(block)
    twin.scale = 3
    assert torch.equal(twin(x), x @ block.weight.T * 3) and torch.equal(block(x), x @ block.weight.T * 2)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_follows_what_a_fused_function_reads(backend):
    block, x = Block(), integers(5, 16)
    other = gw.fuse(lambda x, w: x @ w.T + 1)
    compiled = torch.compile(lambda x: block(x) + other(x, block.weight), backend=backend, fullgraph=True)
    for block.scale in (2, 3, 2):
        assert torch.equal(compiled(x), x @ block.weight.T * (block.scale + 1) + 1)


def test_a_fused_function_may_itself_be_compiled():
    fused, x, w = gw.fuse(lambda x, w: x @ w.T), integers(5, 16), integers(16, 16)
    for function in (fused, fused.compile(x, w)):
        assert torch.equal(torch.compile(function, backend="aot_eager", fullgraph=True)(x, w), x @ w.T)


def test_layers_with_functions_of_their_own_are_not_confused():
    blocks, x = [Block(), Block()], integers(5, 16)
    blocks[1].scale = 3
    for block in blocks:
        assert torch.equal(torch.compile(block, backend="eager", fullgraph=True)(x), x @ block.weight.T * block.scale)


def test_a_changing_float_reaches_a_fused_function_without_new_graphs():
    fused, x, w = gw.fuse(lambda x, w, scale: x @ w.T * scale), integers(5, 16), integers(16, 16)
    compiled = torch.compile(lambda scale: fused(x, w, scale) + 1, fullgraph=True)
    for count, scale in enumerate((0.5, 1.5, 2.5, 3.5, 4.5)):
        with torch._dynamo.config.patch(error_on_recompile=count > 1):
            assert torch.equal(compiled(scale), x @ w.T * scale + 1)


EDITED = """
import sys, torch, gemmweave as gw
layer = gw.fuse(lambda x, w: (x @ w.T).to(sys.argv[1]))
x = torch.ones(16, 16).half()
print(*torch.compile(lambda x: layer(x, x) * 2)(x).unique().tolist())
"""


@pytest.mark.sample(0)
def test_inductors_cache_does_not_serve_an_edited_function(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    for dtype in ("fp16", "bf16"):
        ran = subprocess.run([sys.executable, "-c", EDITED, dtype], capture_output=True, text=True)
        assert ran.stdout == "32.0\n", ran.stderr


def test_an_old_pytorch_is_told_the_lowest():
    script = "import torch, gemmweave as gw; torch.__version__ = '2.7.1'; x = torch.ones(8, 8).half()\n"
    for use in ("gw.fuse(lambda x: x @ x)(x)", "from gemmweave.torch import backend"):
        ran = subprocess.run([sys.executable, "-c", script + use], capture_output=True, text=True)
        assert "gemmweave needs PyTorch 2.8 or later, and this is 2.7.1" in ran.stderr


def test_compiled_code_gets_the_results_in_the_functions_own_containers():
    fused, x = gw.fuse(lambda x: [gw.topk(x, 2), OrderedDict(twice=x * 2)]), torch.tensor([[1.0, 3.0, 2.0]])
    assert repr(torch.compile(lambda x: fused(x), backend="eager", fullgraph=True)(x)) == repr(fused(x))
    assert make_fx(lambda x: fused(x)[0].indices)(x)(x).tolist() == [[1, 2]]


def test_compiled_code_whose_witness_was_dropped_is_not_trusted(monkeypatch):
    monkeypatch.setattr("gemmweave.torch.dynamo.REMEMBERED", 1)
    settings, x = {}, torch.ones(1, 2)
    fused = gw.fuse(lambda x: x * settings["scale"])
    compiled = torch.compile(lambda x: fused(x), backend="eager", fullgraph=True)
    for settings["scale"] in (2, 3, 2):
        assert compiled(x).tolist() == [[settings["scale"]] * 2]
    assert len(vars(fused._witnesses)) == 1
