"""Experts in PyTorch: autograd, compiled graphs, the back end, and transformers' models."""

import copy
import inspect
import io
import itertools

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.api import traces
from tests.support.backend import Backend
from tests.support.experts import moe, moe_arrays, token_by_token
from tests.support.harness import Data, capturing

SMALL = {
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 99,
}
MODELS = {
    "Qwen3Moe": {"moe_intermediate_size": 48, "num_experts": 8, "num_experts_per_tok": 3},
    "Mixtral": {"intermediate_size": 96, "num_local_experts": 4},
    "GptOss": {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
}
FLAGS = ("is_transposed", "has_gate", "has_bias", "is_concatenated", "has_post_expert_norm")


def tensors(torch, device, **sizes):
    return [torch.tensor(each, device=device) for each in moe_arrays(Data(), **sizes)]


def by_a_loop(x, gate, up, down, ids, weights):
    import torch

    def expert(row, e):
        return (torch.nn.functional.silu(row @ gate[e].T) * (row @ up[e].T)) @ down[e].T

    return token_by_token(expert, x, ids, weights, len(gate))


def step(torch, function, arrays, dtype=None):
    """The result and all gradients."""
    with torch.enable_grad():
        given = [
            each.to(dtype or each.dtype).detach().requires_grad_() if each.is_floating_point() else each
            for each in arrays
        ]
        y = function(*given)
        floats = [each for each in given if each.requires_grad]
        return [y, *torch.autograd.grad(y, floats, torch.linspace(-1, 1, y.numel()).view(y.shape).half().to(y))]


def error(got, wanted):
    return float((got.double() - wanted).norm() / wanted.norm())


def assert_close(got, wanted, most=2e-3):
    assert max(map(error, got, wanted)) < most and len(got) == len(wanted)


@pytest.mark.sample(1)
@pytest.mark.parametrize("recompute", ["auto", "all"])
def test_a_layer_trains(torch, place, recompute):
    (device, options), sizes = place, {"width": 64, "hidden": 288}
    fused = gw.fuse(moe, recompute=recompute, **options)
    for tokens in (40, 1) if recompute == "auto" else (9,):
        arrays = tensors(torch, device, tokens=tokens, routing="dropped" if tokens > 1 else "even", **sizes)
        assert_close(step(torch, fused, arrays), step(torch, by_a_loop, arrays, torch.float64))


def test_a_compiled_step_takes_any_number_of_tokens(torch):
    fused, backend = gw.fuse(moe), Backend()
    compiled = torch.compile(lambda *arrays: fused(*arrays), backend=backend, fullgraph=True, dynamic=True)
    for tokens in (40, 23):
        arrays = tensors(torch, "cpu", tokens=tokens)
        assert_close(step(torch, compiled, arrays), step(torch, by_a_loop, arrays, torch.float64))
    assert backend.graphs == 1


def test_fp32_master_weights_train_under_autocast(torch):
    arrays = [each.float() if each.is_floating_point() else each for each in tensors(torch, "cpu")]
    with torch.autocast("cpu", torch.float16):
        got = step(torch, gw.fuse(moe), arrays)
    assert [each.dtype for each in got] == [torch.float16, *[torch.float32] * 5]
    assert_close(got, step(torch, by_a_loop, arrays, torch.float64))


def test_an_exported_module_keeps_its_experts(torch):
    fused, arrays, file = gw.fuse(moe), tensors(torch, "cpu"), io.BytesIO()
    module = type("Layer", (torch.nn.Module,), {"forward": lambda self, *arrays: fused(*arrays)})()
    torch.export.save(torch.export.export(module, tuple(arrays)), file)
    assert torch.equal(torch.export.load(file).module()(*arrays), fused(*arrays))


@pytest.mark.gpu
def test_a_captured_graph_follows_the_ids(torch):
    fused, arrays, graph = gw.fuse(moe), tensors(torch, "cuda", tokens=700, routing="even"), torch.cuda.CUDAGraph()
    fused(*arrays)
    with capturing(torch, graph):
        y = fused(*arrays)
    arrays[4].fill_(3)
    graph.replay()
    assert error(y, by_a_loop(*(each.double() if each.is_floating_point() else each for each in arrays))) < 2e-3


@pytest.mark.usefixtures("fuses_all")
def test_the_back_end_fuses_grouped_matmuls_and_keeps_what_is_selected_past_the_end(torch, place):
    def layer(x, gate_up, down, ends, product=torch._grouped_mm):
        gate, up = product(x, gate_up.mT, ends).chunk(2, -1)
        y = product(torch.nn.functional.silu(gate) * up, down.mT, ends)
        return y.masked_fill(is_past, 5.0)

    def product(x, w, ends):
        starts = [0, *ends.tolist()]
        return torch.cat([*(x[starts[e] : starts[e + 1]] @ w[e] for e in range(3)), 0 * x[starts[-1] :] @ w[0]])

    device, backend = place[0], Backend(**place[1])
    arrays = [(torch.randn(*each, device=device) / 4).bfloat16() for each in ((40, 64), (3, 96, 64), (3, 64, 48))]
    arrays.append(torch.tensor([9, 9, 31], dtype=torch.int32, device=device))
    is_past = torch.arange(40, device=device)[:, None] >= 31
    wanted = step(torch, lambda *given: layer(*given, product), arrays, torch.float64)
    assert_close(step(torch, torch.compile(layer, backend=backend), arrays), wanted, most=1e-2)
    assert backend.runs == [2]


@pytest.fixture
def implementation(place):
    """The name of gemmweave's experts, on the test's device."""
    from gemmweave.torch.transformers import register

    register("tested", **place[1])
    return "tested"


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", MODELS)
def test_a_small_model_is_as_near_to_float64_as_eager(torch, place, implementation, name):
    import transformers

    config = getattr(transformers, f"{name}Config")(**SMALL, **MODELS[name], initializer_range=0.1, use_cache=False)
    exact = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    exact, tokens = exact.to(place[0], torch.bfloat16).double(), torch.randint(99, (2, 48), device=place[0])
    routings = []

    def same_routing(module, arguments):
        """The first model's ids for all, since a near tie may fall either way. Their weights keep their gradient."""
        routings.append(arguments[1])
        return arguments[0], routings[0], *arguments[2:]

    def results(model):
        model.model.layers[0].mlp.experts.register_forward_pre_hook(same_routing)
        with torch.enable_grad():
            logits = model(tokens).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).double(), tokens.roll(1).flatten())
            return logits, torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    eager, ours = (copy.deepcopy(exact).bfloat16() for _ in range(2))
    ours.set_experts_implementation(implementation)
    for wanted, theirs, got in zip(*map(results, (exact, eager, ours)), strict=True):
        assert error(got, wanted) <= 1.1 * error(theirs, wanted)
    assert any(isinstance(each, gw.Fused) for each in vars(ours.model.layers[0].mlp.experts).values())


def experts_with(torch, **flags):
    from transformers import PreTrainedConfig
    from transformers.integrations.moe import use_experts_implementation

    class Norm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(3, 32))

        def forward(self, rows, ids):
            return torch.nn.functional.rms_norm(rows, (32,), eps=1e-3) * self.weight[ids]

    known = inspect.signature(use_experts_implementation).parameters  # older releases lack some

    @use_experts_implementation(**{name: value for name, value in flags.items() if name in known})
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.limit, self.act_fn, self.post_expert_norm = 3, 1.0, torch.nn.GELU(), Norm()
            first = ("gate_up_proj", 48) if flags["has_gate"] else ("up_proj", 24)
            for name, n, k in ((*first, 32), ("down_proj", 32, 24)):
                weight = torch.randn(3, n, k) / k**0.5
                setattr(self, name, torch.nn.Parameter(weight.mT.contiguous() if flags["is_transposed"] else weight))
                setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(3, n)))

        def _apply_gate(self, both):
            gate, up = both.chunk(2, -1) if flags["is_concatenated"] else (both[..., ::2], both[..., 1::2])
            return self.act_fn(gate) * up.clamp(max=self.limit)

        def _apply_post_expert_norm(self, rows, ids):
            return self.post_expert_norm(rows, ids)

    return Experts(PreTrainedConfig()).half()


def run(module, name, *arrays):
    module.config._experts_implementation_internal = name
    return module(*arrays)


@pytest.fixture
def layer_inputs(torch):
    import gemmweave.torch.transformers  # noqa: F401

    return torch.randn(11, 32).half(), torch.randint(3, (11, 2)), torch.rand(11, 2).half()


def test_every_flag_means_what_it_does_in_transformers(torch, layer_inputs):
    x, ids, weights = layer_inputs
    for values in itertools.product((False, True), repeat=len(FLAGS)):
        module = experts_with(torch, **dict(zip(FLAGS, values, strict=True)))
        wanted = run(copy.deepcopy(module).double(), "batched_mm", x.double(), ids, weights.double())
        assert error(run(module, "gemmweave", *layer_inputs), wanted) < 2e-3, values


def test_a_layer_follows_changes_and_copies_and_compiles_whole(torch, layer_inputs):
    module = experts_with(torch, **dict.fromkeys(FLAGS, True))
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    module.config._experts_implementation_internal = "gemmweave"
    before, twin = compiled(*layer_inputs), copy.deepcopy(module)
    module.limit, module.act_fn = -0.5, torch.nn.Tanh()
    for each in (module, compiled):
        assert error(each(*layer_inputs), run(copy.deepcopy(module), "batched_mm", *layer_inputs).double()) < 4e-3
    assert np.array_equal(twin(*layer_inputs), before) and error(module(*layer_inputs), before.double()) > 0.1


def test_a_weight_may_be_parametrized_or_pruned(torch, layer_inputs, monkeypatch):
    from torch.nn.utils import parametrize, prune

    module = experts_with(torch, **dict.fromkeys(FLAGS, True))
    parametrize.register_parametrization(module, "gate_up_proj", torch.nn.Linear(48, 48).half())
    prune.l1_unstructured(module, "down_proj", 0.5)

    def results(name):
        with torch.enable_grad():
            y = run(module, name, *layer_inputs)
            return [each.double() for each in (y, *torch.autograd.grad(y.square().sum(), list(module.parameters())))]

    assert_close(results("gemmweave"), results("batched_mm"), most=1e-2)
    module.limit = -0.5
    assert_close(results("gemmweave"), results("batched_mm"), most=1e-2)
    module.parametrizations = copy.deepcopy(module.parametrizations)  # peft makes them anew for each call
    monkeypatch.setattr(traces, "trace", None)  # so that another trace would fail
    assert_close(results("gemmweave"), results("batched_mm"), most=1e-2)


def test_register_takes_only_a_name_of_ones_own(torch):
    from gemmweave.torch.transformers import register

    for name in ("eager", "batched_mm"):
        with pytest.raises(gw.ArgumentError, match="one of transformers' own"):
            register(name)
    with pytest.raises(gw.ArgumentError, match="got a ReLU; give it a name"):
        register(torch.nn.ReLU())
