"""The linear layers of an FP8 checkpoint."""

from types import MethodType
from typing import Any

import torch
from transformers.integrations.finegrained_fp8 import FP8Linear

import gemmweave as gw
from gemmweave.kernels.planning.options import Options
from gemmweave.torch.transformers.fp8 import Format, frozen, is_quantized


class FusedFP8Linear(FP8Linear):  # type: ignore[misc]
    """What `switch_linears` makes of an FP8Linear."""

    fused: gw.Fused

    def forward(self, input: Any) -> Any:
        codes, scales, x_scale = map(frozen, (self.weight, self.weight_scale_inv, self.activation_scale))
        return self.fused(input, codes, scales, x_scale, self.bias)


class _Layer:
    def __init__(self, format: Format) -> None:
        self.format = format

    def linear(self, x: Any, weight: Any, weight_scale_inv: Any, activation_scale: Any, bias: Any) -> Any:
        product = self.format.product(x, weight, weight_scale_inv, activation_scale)
        return (product if bias is None else product + bias).to(x.dtype)


def switch_linears(model: Any, **options: Any) -> None:
    """Makes each FP8Linear of the model run as a fused function, which has these options of `gw.fuse`.

    A layer stays the same object with the same parameters, so its hooks, its adapters and `state_dict` see no change.
    If any layer is refused, none is switched.
    """
    if not isinstance(model, torch.nn.Module):
        raise gw.ArgumentError(f"switch_linears got a {type(model).__name__}; give it a torch.nn.Module")
    Options().changed(**options)
    linears = ((name, each) for name, each in model.named_modules() if isinstance(each, FP8Linear))
    formats = {each: _format(each, name or "the layer") for name, each in linears if is_quantized(each.weight)}
    if not formats:
        raise gw.ArgumentError(
            f"the {type(model).__name__} has no FP8Linear with FP8 weights; transformers dequantises a checkpoint "
            "as it loads under dequantize=True, or without a GPU of sm_89 or later"
        )
    functions = {each: gw.fuse(_Layer(each).linear, **options) for each in set(formats.values())}
    for layer, format in formats.items():
        layer.__class__, layer.fused = FusedFP8Linear, functions[format]
        # Under a device_map, accelerate's hooks hold the method that they wrap, in the layer's own attributes.
        for name in [
            name for name, each in vars(layer).items() if getattr(each, "__func__", None) is FP8Linear.forward
        ]:
            setattr(layer, name, MethodType(FusedFP8Linear.forward, layer))


def _format(layer: Any, name: str) -> Format:
    if type(layer) not in (FP8Linear, FusedFP8Linear):
        raise gw.UnsupportedError(
            f"{name} is a {type(layer).__name__}, which may compute more than an FP8Linear; call switch_linears on the "
            "model's other parts"
        )
    return Format.of(layer, layer.weight, name)
