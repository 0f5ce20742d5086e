"""What `explain` says of a model, and where the back end's cost model declines."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gemmweave as gw
from gemmweave.torch import backend, explain
from tests.support.backend import Backend, integers

pytestmark = pytest.mark.usefixtures("in_numpy")


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Softsign(), nn.Linear(32, 8)).half()


def count(model, *inputs):
    return explain(model, *inputs).partition(" matmuls are fused.")[0]


def test_it_says_what_fused_what_did_not_and_why():
    model, x = mlp(), integers(9, 32)
    report = explain(model, x)
    assert report.startswith("2 of 3 matmuls are fused.\n\nFused into 1 kernel: 32 -> 64, 64 -> 32")
    assert "gelu(" in report and "in 0 + 2" in report
    assert "goes to the graph's output; there is nothing to fuse with it, so cuBLAS is as fast\n  in 4" in report
    assert "does not read this form of `einsum`" in explain(lambda x: torch.einsum("ik,jk", x, x), x)
    assert "torch.float64; use float16" in explain(mlp().double(), x.double())
    assert "needs sm_80" in explain(mlp().bfloat16(), x.bfloat16(), options={"arch": "sm_75"})
    with torch.enable_grad():
        assert "kernels backward: 32 -> 64, 64 -> 32" in explain(model, x)


def test_it_does_not_depend_on_earlier_calls():
    for width in (32, 48):
        assert count(lambda x, w: (x @ w.T).relu(), integers(5, width), integers(16, width)) == "1 of 1"


def test_it_names_the_operation_that_stopped_a_matmul():
    def attention(x, w):
        q, k, v = (x @ w.T).view(1, 4, 3, 16).unbind(2)
        return functional.scaled_dot_product_attention(q, k, v), (x @ w[:8].T).float().cumsum(-1)

    report = explain(attention, integers(4, 32), integers(48, 32))
    assert report.startswith("0 of 2") and "goes to `scaled_dot_product_attention`;" in report and "`cumsum`;" in report
    report = explain(nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU()).half(), integers(2, 8, 4, 4))
    assert report.startswith("0 of 1") and "use torch.channels_last" in report


@pytest.mark.usefixtures("fuses_all")
def test_a_chunked_matmul_counts_once_and_a_cast_has_its_brackets():
    x, w = integers(5, 32), integers(96, 32)
    assert count(lambda x, w: sum(each.relu() for each in (x @ w.T).chunk(6, -1)), x, w) == "1 of 1"
    assert "(x0 @ x1.T).to('bf16')" in explain(lambda x, w: functional.linear(x, w).bfloat16().relu(), x, w)


def test_experts_count():
    x, w, ends = integers(16, 32).bfloat16(), integers(2, 32, 32).bfloat16(), torch.tensor([8, 16], dtype=torch.int32)
    assert count(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends).relu(), x, w, ends) == "1 of 1"
    report = explain(lambda x, w: torch._grouped_mm(x, w.mT).relu(), x.view(2, 8, 32), w)
    assert report.startswith("0 of 1") and "`_grouped_mm`" in report


@pytest.mark.usefixtures("fuses_all")
def test_an_encoder_layer_has_four_matmuls():
    layer, x = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True).half(), integers(2, 5, 32)
    assert count(layer, x) == "2 of 4"
    report = explain(layer.eval(), x)
    assert report.startswith("0 of 4") and "`_transformer_encoder_layer_fwd`" in report


@pytest.mark.usefixtures("fuses_all")
def test_every_matmul_counts_each_time_that_it_runs():
    def layer(x, w):
        torch._dynamo.graph_break()
        return (x @ w).relu()

    def model(x, w):
        x = layer(layer(x, w), w)
        x = checkpoint(lambda x: (x @ w).relu(), x, use_reentrant=False)
        return torch.compiler.disable(torch.mm)(x, w)

    report = explain(model, integers(5, 32), integers(32, 32))
    assert report.startswith("3 of 4") and "Dynamo traces no graph there" in report


def chosen(function, *shapes, trains):
    """What the back end does with tensors that have no memory."""
    ours = Backend("eager")
    with FakeTensorMode(), torch.set_grad_enabled(trains):
        tensors = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        torch.compile(function, backend=ours, fullgraph=True, dynamic=False)(*tensors)
    return ours


def loss(h, w):
    return functional.cross_entropy((h @ w.T).float(), h.new_zeros(len(h), dtype=torch.long))


@pytest.mark.parametrize("trains", [False, True])
def test_a_narrow_block_is_worth_fusing(trains):
    block = lambda x, w, v: x + functional.gelu(x @ w.T) @ v.T  # noqa: E731
    assert chosen(block, (200_000, 128), (512, 128), (128, 512), trains=trains).runs == [2]


def test_a_loss_is_fused_only_where_that_costs_less_than_the_logits():
    assert chosen(loss, (8192, 64), (50_000, 64), trains=True).runs == [1]
    assert chosen(loss, (8192, 4096), (50_000, 4096), trains=False).runs == [1]
    (reason,) = chosen(loss, (8192, 4096), (50_000, 4096), trains=True).reasons
    assert "`cross_entropy`, it is expected to take 1." in reason


def test_an_option_is_gemmweaves_or_inductors():
    with pytest.raises(gw.ArgumentError, match="unknown option 'devcie'; did you mean 'device'"):
        explain(mlp(), integers(9, 32), options={"devcie": "emulator"})
    with pytest.raises(gw.ArgumentError, match="did you mean 'max_autotune'"):
        backend(None, [], options={"max_autotun": True})
    assert explain(torch.relu, integers(9, 32), options={"triton.cudagraphs": False, "tf32": True}).startswith("0 of 0")
