"""Times whole models, with random weights, under the back end beside eager PyTorch and default torch.compile."""

import argparse
import copy
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._inductor.utils import fresh_cache
from torch.nn import functional

from benchmarks.dit import DiT
from benchmarks.measure import PAUSE, ROUNDS, require_gpu
from benchmarks.report import table_header, table_row
from benchmarks.training import megabytes
from gemmweave.torch import backend

CALLS = 10
MOST_ERROR = 1.1  # times eager's
CHECKED = 4  # samples of the batch, which fit in fp32 too


class Case(NamedTuple):
    model: Any
    x: torch.Tensor


def vision(name: str, **options: Any) -> Case:
    import timm

    model = timm.create_model(name, **options).to(memory_format=torch.channels_last)
    return Case(model, torch.randn(128, 3, 224, 224).bfloat16().contiguous(memory_format=torch.channels_last))


def language(name: str, shape: tuple[int, int], kind: str = "Model", **config: Any) -> Case:
    import transformers

    model = getattr(transformers, f"{name}{kind}")(getattr(transformers, f"{name}Config")(**config))
    return Case(model, torch.randint(30000, shape))


def llama() -> Case:
    return language("Llama", (4, 2048), num_hidden_layers=4, use_cache=False)


def with_lora(case: Case) -> Case:
    import peft

    # An adapter's second matrix usually starts as zeros, which would leave the first without a gradient.
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return case._replace(model=peft.get_peft_model(case.model, config))


MODELS: dict[str, Callable[[], Case]] = {
    # With its usual layer scale of 1e-6, an untrained ConvNeXt's MLPs would not show in its output.
    "ConvNeXt-T": lambda: vision("convnext_tiny", ls_init_value=0.5),
    "Swin-T": lambda: vision("swin_tiny_patch4_window7_224"),
    "Llama": llama,
    "BERT": lambda: language("Bert", (32, 512)),
    "ViT-B": lambda: vision("vit_base_patch16_224"),
    "T5": lambda: language("T5", (32, 512), "EncoderModel", d_model=768, d_ff=3072, num_layers=12, num_heads=12),
    "DiT-B": lambda: Case(DiT(width=768, heads=12, depth=12), torch.randn(64, 1 + 256, 768).bfloat16()),
    "Llama-LoRA": lambda: with_lora(llama()),
}


def output(model: Any, x: torch.Tensor) -> torch.Tensor:
    """BERT gets an attention mask, as its users give one."""
    masked = type(getattr(model, "config", None)).__name__ == "BertConfig"
    result = model(x, attention_mask=torch.ones_like(x)) if masked else model(x)
    return getattr(result, "last_hidden_state", result)


def infer(model: Any, x: torch.Tensor) -> list[torch.Tensor]:
    with torch.no_grad():
        return [output(model, x)]


def train(model: Any, x: torch.Tensor) -> list[torch.Tensor]:
    """A step without an optimiser. The loss takes each row of the output for logits."""
    logits = output(model, x).flatten(0, -2)
    labels = torch.arange(len(logits) // len(x), device=x.device).repeat(len(x)) % logits.shape[-1]
    parameters = [each for each in model.parameters() if each.requires_grad]
    return list(torch.autograd.grad(functional.cross_entropy(logits, labels), parameters, materialize_grads=True))


def error(got: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> float:
    """The norm of all differences, over that of all elements."""
    differences = [(ours - exact).norm() for ours, exact in zip(got, wanted, strict=True)]
    return float(torch.stack(differences).norm() / torch.stack([each.norm() for each in wanted]).norm())


def in_fp32(run: Callable[..., Any], model: Any, x: torch.Tensor) -> list[torch.Tensor]:
    """What `run` gives in fp32, a few samples at a time."""
    exact, parts = copy.deepcopy(model).float(), (x.float() if x.is_floating_point() else x).split(CHECKED)
    if run is infer:
        return [torch.cat([infer(exact, each)[0] for each in parts])]
    total = train(exact, parts[0])
    for part in parts[1:]:
        torch._foreach_add_(total, train(exact, part))
    return [each / len(parts) for each in total]


def seconds(step: Callable[[], Any], calls: int) -> float:
    """By the host's clock, so that the host's work counts too."""
    torch.cuda.synchronize()
    time.sleep(PAUSE)
    started = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / calls


def compare(name: str, run: Callable[..., Any]) -> bool:
    """Prints a row, and returns whether the result is right."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, x = MODELS[name]()
    model = model.eval().bfloat16()  # in training too: with dropout, no result could be checked
    contenders = torch.compile(model, backend=backend), torch.compile(model), model
    steps, compiling = [partial(run, each, x) for each in contenders], []
    for step in steps[:2]:
        with fresh_cache(), TemporaryDirectory() as empty, patch.dict(os.environ, GEMMWEAVE_CACHE=empty):
            compiling.append(seconds(step, calls=1))
    wanted = in_fp32(run, model, x)
    errors = [error(step(), wanted) for step in steps]
    del wanted
    rounds = [[1000 * seconds(step, CALLS) for step in steps] for _ in range(ROUNDS)]
    ours, default, eager = map(statistics.median, zip(*rounds, strict=True))
    is_right = errors[0] <= MOST_ERROR * errors[2]
    cells = (
        *(f"**{ours:.2f}**" if is_right else "WRONG", f"{default:.2f}", f"{eager:.2f}", f"{default / ours:.2f}"),
        ", ".join(f"{100 * each:.2f}" for each in errors),
        ", ".join(f"{megabytes(each):.0f}" for each in steps[:2]),
        ", ".join(f"{each:.0f}" for each in compiling),
    )
    print(table_row(name, " x ".join(map(str, x.shape)), *cells), flush=True)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; by default, all")
    parser.add_argument("--train", action="store_true", help="time a forward pass, a loss and a backward pass")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"unknown model {unknown[0]!r}; use any of {', '.join(MODELS)}")
    require_gpu()
    times = "gemmweave", "`torch.compile`", "Eager", "Speed-up"
    print(table_header("Model", "Input", *times, "Errors, in %", "Peaks, in MB", "Compiling, in s"))
    right = []
    for name in options.models or MODELS:
        torch.compiler.reset()
        right.append(compare(name, train if options.train else infer))
    return int(not all(right))


if __name__ == "__main__":
    sys.exit(main())
