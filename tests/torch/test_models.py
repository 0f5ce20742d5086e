"""Models that others wrote, unchanged, through the back end and Inductor."""

import copy
import re

import pytest

from tests.support.backend import Backend

pytestmark = pytest.mark.usefixtures("fuses_all")

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 99,
}
MODELS = {  # the class, its config, and what the names of its MLPs' layers have in them
    "Llama": ("LlamaModel", SMALL | {"use_cache": False}, "mlp"),
    "Bert": ("BertModel", SMALL, r"intermediate|\d\.output"),
    "ConvNext": (
        "ConvNextModel",
        {"num_stages": 2, "hidden_sizes": [24, 48], "depths": [1, 1], "layer_scale_init_value": 0.5},
        "pwconv",
    ),
    "Swin": (
        "SwinModel",
        {"image_size": 32, "embed_dim": 24, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
        r"mlp|intermediate|\d\.output",
    ),
}


@pytest.mark.parametrize(
    "name", ["ConvNext", *(pytest.param(each, marks=pytest.mark.sweep) for each in ("Bert", "Llama", "Swin"))]
)
def test_a_tiny_model_gives_pytorchs_output_with_its_mlps_fused(torch, place, name):
    import transformers

    from gemmweave.torch import explain

    (device, options), (kind, sizes, pattern) = place, MODELS[name]
    exact = getattr(transformers, kind)(getattr(transformers, f"{name}Config")(**sizes, initializer_range=0.1))
    exact = exact.eval().to(device, torch.bfloat16).float()
    x = torch.randint(99, (2, 24)) if "vocab_size" in sizes else torch.randn(2, 3, 32, 32).bfloat16()
    model, x = copy.deepcopy(exact).bfloat16(), x.to(device)

    wanted = exact(x.float() if x.is_floating_point() else x).last_hidden_state
    eager, got = (
        each(x).last_hidden_state.float()
        for each in (model, torch.compile(model, backend="gemmweave", options=options))
    )
    # No element is further from fp32 than PyTorch's own worst, with room for other roundings.
    assert (got - wanted).abs().max() <= 2 * (eager - wanted).abs().max()
    assert (got - wanted).norm() <= 1.1 * (eager - wanted).norm()

    fused = " ".join(each for each in explain(model, x, options=options).split("\n\n") if each.startswith("Fused"))
    layers = [
        path for path, each in model.named_modules() if isinstance(each, torch.nn.Linear) and re.search(pattern, path)
    ]
    assert len(layers) >= 4 and [path for path in layers if path not in fused] == []


@pytest.mark.sample(0)
@pytest.mark.usefixtures("in_numpy")
def test_a_language_model_trains_with_its_head_fused(torch):
    import transformers

    config = transformers.LlamaConfig(**MODELS["Llama"][1], initializer_range=0.1, tie_word_embeddings=True)
    model, x, ours = transformers.LlamaForCausalLM(config), torch.randint(99, (2, 24)), Backend()

    def loss(x):
        return model(x, labels=x).loss

    def gradients(function, autocasts=True):
        with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
            value = function(x)
        return torch.cat([each.flatten() for each in torch.autograd.grad(value, list(model.parameters()))])

    got, eager, wanted = gradients(torch.compile(loss, backend=ours)), gradients(loss), gradients(loss, autocasts=False)
    assert (got - wanted).norm() <= 1.1 * (eager - wanted).norm()
    assert sum(ours.runs) == 2 * 7 + 1, ours.reasons


TEXT = "The tide comes in twice a day, and each time it leaves a line of weed and shells along the beach."


@pytest.mark.sweep
def test_a_pretrained_model_follows_eagers_losses(torch, place):
    """It downloads DistilGPT2."""
    import transformers

    (device, options), name = place, "distilbert/distilgpt2"
    start = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False).to(device).eval()
    x, ours = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids, Backend(**options)

    def losses(compiled):
        model = copy.deepcopy(start)
        optimizer, run = torch.optim.SGD(model.parameters(), lr=1e-3), compiled(model)
        for _ in range(4):
            with torch.enable_grad(), torch.autocast(device, torch.bfloat16):
                loss = run(x.to(device), labels=x.to(device)).loss
            loss.backward(), optimizer.step(), optimizer.zero_grad()
            yield loss.item()

    got, wanted = list(losses(lambda model: torch.compile(model, backend=ours))), list(losses(lambda model: model))
    assert got == pytest.approx(wanted, abs=0.1) and wanted[-1] < wanted[0] - 1 and sum(ours.runs) >= 12
