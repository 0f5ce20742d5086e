"""The format of transformers' FP8 checkpoints, and a product with such a weight."""

from typing import Any, NamedTuple, Self

import torch

import gemmweave as gw
from gemmweave.frontend.quantization import Block
from gemmweave.ir.dtypes import E8M0
from gemmweave.ir.scaling import BLOCK
from gemmweave.torch.plain import wants_gradient

WHOLE: Block = (None, None)
_BLOCK_SIZES = ((BLOCK, BLOCK), (1, BLOCK))


class Format(NamedTuple):
    block: Block  # of a weight that is (N, K)
    is_static: bool  # the checkpoint has the activations' scale

    @classmethod
    def of(cls, module: Any, weight: Any, name: str) -> Self:
        """The module's own, which it has from the config. A small weight's shapes would fit several."""
        if weight.dtype is not torch.float8_e4m3fn:
            kind = "FP4, packed as torch.int8" if weight.dtype is torch.int8 else weight.dtype
            raise gw.UnsupportedError(f"{name}: the weight is {kind}, and gemmweave reads torch.float8_e4m3fn")
        if module.block_size is not None and tuple(module.block_size) not in _BLOCK_SIZES:
            raise gw.UnsupportedError(
                f"{name}: weight_block_size is {tuple(module.block_size)}, and gemmweave reads "
                f"{', '.join(map(str, _BLOCK_SIZES))} or None"
            )
        if module.activation_scheme not in ("dynamic", "static"):
            raise gw.UnsupportedError(
                f"{name}: activation_scheme is {module.activation_scheme!r}, and gemmweave reads 'dynamic' or 'static'"
            )
        rows, cols = module.block_size or WHOLE
        return cls((rows, cols), module.activation_scheme == "static")

    def product(self, x: Any, codes: Any, scales: Any, x_scale: Any, by: Any = None) -> Any:
        """`x @ weight.T` on traced values, with x quantised. With `by`, all but x have an entry for each expert."""
        weight = gw.dequantize(codes, scales, self.block)
        weight = weight if by is None else weight[by]
        if self.is_static:
            x_scale = x_scale if by is None else x_scale[by]
            return (x / x_scale).to("e4m3") @ weight.T * x_scale
        block = 1, self.block[1]
        quantized = gw.quantize(x, "e4m3", block, power_of_two=scales.node.dtype is E8M0)
        return gw.dequantize(*quantized, block) @ weight.T


def is_quantized(weight: Any) -> bool:
    """An FP8 module may hold a wider weight that the checkpoint did not quantise, and then ignores its scales."""
    return bool(weight.element_size() == 1)


def frozen(tensor: Any) -> Any:
    """transformers marks codes and scales as requiring a gradient, though it gives them none."""
    return tensor.detach() if wants_gradient(tensor) else tensor
