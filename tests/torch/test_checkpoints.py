"""Block-scaled FP8 checkpoints, as transformers loads them."""

import copy

import pytest
import torch
from torch import nn

import gemmweave as gw
from tests.support.backend import assert_within, block_scaled, fp8_product, restored

transformers = pytest.importorskip("transformers")

from transformers.integrations import finegrained_fp8  # noqa: E402

from gemmweave.torch.transformers import register, switch_linears  # noqa: E402

BF16, E4M3, E8M0 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu
WHOLE, TILES = (None, None), (128, 128)
# Each width ends in a partial block. All but the experts' are one, so that the layers share their kernels.
SIZES = {"hidden_size": 144, "intermediate_size": 144, "num_attention_heads": 3, "num_key_value_heads": 3}
SIZES |= {"head_dim": 48, "num_hidden_layers": 1, "vocab_size": 50, "use_cache": False, "initializer_range": 0.1}
EXPERTS = {"moe_intermediate_size": 128, "num_experts": 3, "num_experts_per_tok": 2}


def quantized(x, block, power_of_two=False):
    """Codes and scales of a matrix, by a plain loop over its blocks."""
    height, width = (each or size for each, size in zip(block, x.shape, strict=True))
    largest = [[each.abs().max() for each in rows.split(width, 1)] for rows in x.detach().float().split(height)]
    scales = (torch.tensor(largest).clamp(min=1e-12) / 448).to(x.device)
    scales = 2 ** scales.double().log2().ceil().float() if power_of_two else scales
    return (x.detach().float() / restored(torch.ones_like(x), scales, block).float()).to(E4M3), scales


def as_multiplied(x, module, weight_scales, static_scale):
    """The activations once they are quantised, in float64. The gradient passes through."""
    if module.activation_scheme == "static":
        rounded = (x.detach().float() / static_scale).clamp(-448, 448).to(E4M3).double() * static_scale.detach()
    else:
        block = 1, 128 if module.block_size else None
        rows = x.reshape(-1, x.shape[-1])
        rounded = restored(*quantized(rows, block, weight_scales.dtype is E8M0), block).view(x.shape)
    return rounded + (x - x.detach()).double()


def operands(layer, x):
    scales = layer.weight_scale_inv
    weight = restored(layer.weight, torch.atleast_2d(scales.float()), layer.block_size or WHOLE)
    return as_multiplied(x, layer, scales, layer.activation_scale), weight


def assert_right(layer, x, y):
    assert y.dtype is x.dtype
    assert_within(y, *fp8_product(*operands(layer, x), layer.bias))


@pytest.fixture
def load(place, tmp_path, monkeypatch):
    """Quantises a new model, saves it as its makers would, and loads that."""
    from safetensors.torch import load_file, save_file

    if place[0] == "cpu":  # where transformers would dequantise it
        quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
        monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)

    def load(config, **keywords):
        transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).save_pretrained(tmp_path)
        tensors = load_file(tmp_path / "model.safetensors")
        for name in [each for each in tensors if each.endswith("_proj.weight")]:
            tensors[name], tensors[f"{name}_scale_inv"] = quantized(tensors[name], TILES)
        tensors |= {name: torch.randn_like(each) for name, each in tensors.items() if name.endswith(".bias")}
        save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
        config.quantization_config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": TILES}
        config.save_pretrained(tmp_path)
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=BF16, device_map=place[0], **keywords)

    return load


def calls_of(model, kind):
    """Fills with each such module, its inputs and its result, as the model runs."""
    calls = []
    for module in model.modules():
        if isinstance(module, kind):
            module.register_forward_hook(lambda module, inputs, y: calls.append((module, *inputs, y)))
    return calls


def test_each_linear_layer_of_a_checkpoint_matches_float64(place, load):
    model = load(transformers.Qwen2Config(**SIZES))
    before, calls = model.state_dict(), calls_of(model, finegrained_fp8.FP8Linear)
    switch_linears(model, **place[1])
    assert [(name, each.data_ptr()) for name, each in model.state_dict().items()] == [
        (name, each.data_ptr()) for name, each in before.items()
    ]
    model(torch.randint(50, (2, 9), device=place[0]))
    assert len(calls) == 7 and sum(layer.bias is not None for layer, *_ in calls) == 3
    for call in calls:
        assert_right(*call)


def error(got, wanted):
    return float((got.double() - wanted).norm() / wanted.norm())


def test_a_lora_adapter_trains_on_top(place, load):
    peft = pytest.importorskip("peft")
    model, tokens = load(transformers.LlamaConfig(**SIZES)), torch.randint(50, (2, 9), device=place[0])
    switch_linears(model, **place[1])
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["v_proj", "up_proj"]))
    adapters = [each for each in model.parameters() if each.requires_grad]
    optimizer, losses = torch.optim.Adam(adapters, lr=0.01), []
    with torch.enable_grad():
        for _ in range(4):
            loss = model(tokens, labels=tokens).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert len(adapters) == 4 and losses == sorted(losses, reverse=True) and losses[-1] < 0.8 * losses[0]

        # The twin multiplies the codes that the model did, since a last bit of an input may change a code.
        twin, calls = copy.deepcopy(model), calls_of(model, finegrained_fp8.FP8Linear)
        got = torch.autograd.grad(model(tokens, labels=tokens).loss, adapters)
        for layer in (each for each in twin.modules() if isinstance(each, finegrained_fp8.FP8Linear)):
            layer.forward = lambda x: in_float64(*calls.pop(0), x)
        loss = twin.double()(tokens, labels=tokens).loss
        wanted = torch.autograd.grad(loss, [each for each in twin.parameters() if each.requires_grad])
    assert not calls and max(map(error, got, wanted)) < 2**-6  # the rest of the model is in bf16


def in_float64(layer, given, _, x):
    rows, weight = operands(layer, given.detach())
    return (rows + x - x.detach()) @ weight.T


def linear(block=TILES, scheme="dynamic", scale_type=torch.float32, device="cpu"):
    layer = finegrained_fp8.FP8Linear(200, 136, block_size=block, activation_scheme=scheme, has_bias=True)
    codes, scales = block_scaled(136, 200, block=block or WHOLE)
    layer.weight.data, layer.bias.data = codes, torch.randn(136).to(BF16)
    layer.weight_scale_inv.data = scales.to(scale_type).view(layer.weight_scale_inv.shape)
    if scheme == "static":
        layer.activation_scale.data.fill_(0.005)  # so that some codes saturate
    return layer.to(device)


FORMATS = {
    "blocks": {},
    "e8m0": {"scale_type": E8M0},
    "static": {"scheme": "static"},
    "rows of blocks": {"block": (1, 128)},
    "one scale": {"block": None},
    "one static scale": {"block": None, "scheme": "static"},
}


def check_step(layer, x, compiled=None):
    with torch.enable_grad():
        y = (compiled if compiled is not None else layer)(x.requires_grad_())
        y.backward(grad := torch.randn_like(y))
    assert_right(layer, x, y)
    # The weight is rounded to 16 bits for this product, and so is the result.
    assert error(x.grad, grad.double() @ operands(layer, x)[1]) < 2**-8
    assert error(layer.bias.grad, grad.double().reshape(-1, 136).sum(0)) < 2**-8
    assert layer.weight.grad is None and layer.weight_scale_inv.grad is None
    layer.zero_grad()


@pytest.mark.parametrize("name", FORMATS)
def test_a_layer_of_each_format_takes_any_input(name):
    switch_linears(layer := linear(**FORMATS[name]))
    for shape, dtype in (((2, 5, 200), BF16), ((200,), torch.half), ((2, 1, 3, 200), torch.float32)):
        x = torch.randn(shape).to(dtype)
        assert_right(layer, x, layer(x))


@pytest.mark.usefixtures("plans_only")
@pytest.mark.parametrize("name", ["static", "one scale"])
def test_a_layer_trains(name):
    switch_linears(layer := linear(**FORMATS[name]))
    check_step(layer, torch.randn(2, 5, 200).to(BF16))


@pytest.mark.parametrize("name", ["e8m0", "static"])
def test_a_format_runs_on_kernels(place, name):
    switch_linears(layer := linear(**FORMATS[name], device=place[0]), **place[1])
    x = torch.randn(9, 200, device=place[0]).to(BF16)
    assert_right(layer, x, layer(x))


@pytest.mark.usefixtures("plans_only")
def test_a_layer_compiles_whole_and_works_under_the_hooks_of_a_device_map():
    hooks, x = pytest.importorskip("accelerate.hooks"), torch.randn(9, 200).to(BF16)
    switch_linears(layer := linear())
    check_step(layer, x.clone(), torch.compile(layer, backend="aot_eager", fullgraph=True))
    switch_linears(layer := hooks.add_hook_to_module(linear(), hooks.AlignDevicesHook("cpu")))
    assert_right(layer, x, layer(x))


def test_what_it_cannot_read_is_refused_by_name_and_nothing_is_switched():
    class Doubled(finegrained_fp8.FP8Linear):
        pass

    packed = linear()
    packed.weight = nn.Parameter(packed.weight.view(torch.int8), requires_grad=False)
    for layer, message in [
        (finegrained_fp8.FP8Linear(32, 32, block_size=[64, 64]), r"1: weight_block_size is \(64, 64\)"),
        (linear(scheme="tensor"), "1: activation_scheme is 'tensor'"),
        (packed, "1: the weight is FP4"),
        (Doubled(32, 32), "1 is a Doubled"),
    ]:
        with pytest.raises(gw.UnsupportedError, match=message):
            switch_linears(model := nn.Sequential(linear(), layer))
        assert type(model[0]) is finegrained_fp8.FP8Linear
    with pytest.raises(gw.ArgumentError, match="the Linear has no FP8Linear"):
        switch_linears(nn.Linear(8, 8))
    with pytest.raises(gw.ArgumentError, match="got a str"):
        switch_linears("a/model")
    with pytest.raises(gw.ArgumentError, match="unknown option 'devise'"):
        switch_linears(linear(), devise="emulator")


# Experts.


def by_a_loop(module, x, ids, weights, gate_up=None):
    """In float64. `gate_up` is that weight, if its scales are not simply those of its blocks."""

    def projected(rows, name, expert):
        codes, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
        whole = gate_up if gate_up is not None and name == "gate_up_proj" else None
        weight = (restored(codes, scales, module.block_size or WHOLE) if whole is None else whole)[expert]
        static = getattr(module, f"{'down_proj' if name == 'down_proj' else 'gate_up_proj'}_activation_scale", None)
        product = as_multiplied(rows, module, scales, None if static is None else static[expert]) @ weight.T
        return product + getattr(module, f"{name}_bias")[expert] if module.has_bias else product

    result = 0
    for expert in range(module.num_experts):
        hidden = projected(x, "gate_up_proj" if module.has_gate else "up_proj", expert)
        rows = projected((module._apply_gate if module.has_gate else module.act_fn)(hidden), "down_proj", expert)
        result = result + rows * (weights * (ids == expert)).double().sum(1, keepdim=True)
    return result


def test_the_experts_of_a_checkpoint_match_float64(place, load):
    register("tested", **place[1])
    model = load(transformers.Qwen3MoeConfig(**SIZES, **EXPERTS), experts_implementation="tested")
    switch_linears(model, **place[1])
    linears, experts = (calls_of(model, each) for each in (finegrained_fp8.FP8Linear, finegrained_fp8.FP8Experts))
    model(torch.randint(50, (2, 9), device=place[0]))
    ((module, *inputs, y),) = experts
    # The first product is within 2^-9, so one hidden value in 2^6 may take the next code, which is 2^-3 away.
    assert error(y, by_a_loop(module, *inputs)) < 2**-6 and len(linears) == 4
    for call in linears:
        assert_right(*call)


def fp8_experts(width=128, block=TILES, scheme="dynamic", scale_type=torch.float32, by_halves=False, **flags):
    """With its gate_up_proj in float64, if its halves were quantised apart."""
    from transformers.integrations.moe import use_experts_implementation

    class Experts(finegrained_fp8.FP8Experts):
        pass

    config = transformers.Qwen3MoeConfig(**SIZES, **EXPERTS | {"moe_intermediate_size": width})
    config._experts_implementation_internal = "gemmweave"
    use_experts_implementation(Experts, experts_interface=finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS, **flags)
    module, gate_up = Experts(config, block, scheme, has_gate=flags.get("has_gate", True)), None
    for name, parameter in list(module.named_parameters()):
        if name.endswith("_proj"):
            count, (_, n, k) = 2 if by_halves and name == "gate_up_proj" else 1, parameter.shape
            parts = [block_scaled(3, n // count, k, block=block or WHOLE) for _ in range(count)]
            codes, scales = (torch.cat(each, 1) for each in zip(*parts, strict=True))
            parameter.data, getattr(module, f"{name}_scale_inv").data = codes, scales.to(scale_type)
            gate_up = torch.cat([restored(*each, block or WHOLE) for each in parts], 1) if count == 2 else gate_up
            if module.has_bias:
                setattr(module, f"{name}_bias", nn.Parameter(torch.randn(3, n).to(BF16)))
        elif name.endswith("activation_scale"):
            parameter.data = torch.tensor([0.01, 0.02, 0.05]) * (10 if name.startswith("down") else 1)
    return module, gate_up


def routed():
    return torch.randn(11, 144).to(BF16), torch.rand(11, 4).argsort()[:, :2], torch.rand(11, 2).to(BF16)  # 3 is none


EXPERT_FORMATS = {
    "blocks across the halves": {"width": 48, "has_bias": True},
    "blocks by halves": {"width": 48, "by_halves": True},
    "e8m0": {"scale_type": E8M0},
    "static": {"scheme": "static"},
    "one scale": {"block": None},
    "one scale for each half": {"block": None, "by_halves": True, "scheme": "static"},
    "ungated": {"has_gate": False, "width": 80, "scheme": "static"},
}


@pytest.mark.parametrize("name", EXPERT_FORMATS)
def test_experts_of_each_format(name):
    (module, gate_up), inputs = fp8_experts(**EXPERT_FORMATS[name]), routed()
    assert error(module(*inputs), by_a_loop(module, *inputs, gate_up)) < 2**-8  # two roundings to bf16


@pytest.mark.usefixtures("plans_only")
def test_gradients_pass_through_compiled_experts():
    def gradients(function):
        with torch.enable_grad():
            y = function(x.requires_grad_(), ids, weights.requires_grad_())
            return torch.autograd.grad(y, (x, weights), grad.to(y))

    (module, _), (x, ids, weights), grad = fp8_experts(), routed(), torch.randn(11, 144).to(BF16)
    got = gradients(torch.compile(module, backend="aot_eager", fullgraph=True))
    assert max(map(error, got, gradients(lambda *given: by_a_loop(module, *given)))) < 2**-7


def test_experts_that_it_cannot_read_are_refused_by_name():
    with pytest.raises(gw.UnsupportedError, match=r"Experts: weight_block_size is \(64, 64\)"):
        fp8_experts(block=(64, 64))[0](*routed())
    with pytest.raises(gw.UnsupportedError, match="scales may be those of each half or of the whole"):
        fp8_experts(width=96)[0](*routed())
