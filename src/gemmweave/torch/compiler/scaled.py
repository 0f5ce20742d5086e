"""Reads `torch._scaled_mm` and `F.scaled_mm`: products of FP8 codes, with fp32 scales by tensor, row or block."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from gemmweave.frontend.quantization import Block
from gemmweave.ir.scaling import BLOCK, blocks_in
from gemmweave.torch.compiler.actions import MATMUL_TYPES, Action, Kind, Scaling, scaled_product
from gemmweave.torch.compiler.effects import example
from gemmweave.torch.operator import hint_of

WHOLE, BY_ROW, ROW_BLOCKS, TILES = (None, None), (1, None), (1, BLOCK), (BLOCK, BLOCK)
_RECIPES: dict[str, Block] = {
    "TensorWise": WHOLE,
    "RowWise": BY_ROW,
    "BlockWise1x128": ROW_BLOCKS,
    "BlockWise128x128": TILES,
}


class _Side(NamedTuple):
    scales: Node
    scaling: Scaling | None  # None for a kind that gemmweave lacks


def scaled_mm(
    input: Node,
    mat2: Node,
    scale_a: Node,
    scale_b: Node,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: Any = False,
) -> Action | None:
    """As in PyTorch, the scales' shapes say what they are for. Where two kinds have one shape, they mean the same."""
    if any(example(each) is None for each in (input, mat2, scale_a, scale_b)):
        return None

    def side(scales: Node, shape: Any, is_transposed: bool) -> _Side:
        kinds = (Scaling(block, is_transposed) for block in _RECIPES.values())
        return _Side(scales, next((each for each in kinds if _fits(scales, each, shape)), None))

    left, right = side(scale_a, example(input).shape, False), side(scale_b, example(mat2).shape[::-1], True)
    action = _action(input, mat2, left, right, bias, out_dtype, use_fast_accum)
    return action if scale_result is None else action._replace(refusal="it has a scale_result, which is not read")


def scaled_mm_v2(
    input: Node,
    mat2: Node,
    scale_a: Any,
    recipe_a: Any,
    swizzle_a: Any,
    scale_b: Any,
    recipe_b: Any,
    swizzle_b: Any,
    bias: Any,
    out_dtype: Any,
    contraction_dim: Any = (),
    use_fast_accum: Any = False,
) -> Action | None:
    """What `F.scaled_mm` calls. A recipe names each kind, and the scales of 128 x 128 blocks are padded along K."""
    if contraction_dim or any(example(each) is None for each in (input, mat2, *scale_a, *scale_b)):
        return None

    def side(scales: Any, recipes: Any, swizzles: Any, shape: Any, is_right: bool) -> _Side:
        block = _RECIPES.get(torch.nn.functional.ScalingType(recipes[0]).name)
        if not block or len(scales) > 1 or any(swizzles):
            return _Side(scales[0], None)
        scaling = Scaling(block, is_transposed=block == TILES or (is_right and block == BY_ROW))
        is_padded = block == TILES
        return _Side(scales[0], scaling if _fits(scales[0], scaling, shape, is_padded) else None)

    left = side(scale_a, recipe_a, swizzle_a, example(input).shape, is_right=False)
    right = side(scale_b, recipe_b, swizzle_b, example(mat2).shape[::-1], is_right=True)
    return _action(input, mat2, left, right, bias, out_dtype, use_fast_accum)


def _fits(scales: Node, scaling: Scaling, shape: Any, is_padded: bool = False) -> bool:
    """Whether there is an fp32 scale for each block of codes that are (rows, K).

    This call's sizes decide, since PyTorch's own check of them guards the kind.
    """
    given = [hint_of(each) for each in example(scales).shape]
    if example(scales).dtype is not torch.float32:
        return False
    if scaling.block == WHOLE:
        return set(given) <= {1}
    if len(given) != 2:
        return False
    sides = zip(shape, scaling.block, strict=True)
    rows, depth = (blocks_in(hint_of(size), block) if block else 1 for size, block in sides)
    given_rows, given_depth = given[::-1] if scaling.is_transposed else given
    return bool(given_rows == rows and (given_depth >= depth if is_padded else given_depth == depth))


def _action(x: Node, w: Node, left: _Side, right: _Side, bias: Any, out_dtype: Any, fast_accum: Any) -> Action:
    operands = x, w, bias, left.scales, right.scales, left.scaling, right.scaling
    refusal = None
    if not {example(x).dtype, example(w).dtype} <= {torch.float8_e4m3fn, torch.float8_e5m2}:
        refusal = f"it multiplies {example(x).dtype} by {example(w).dtype}; use float8_e4m3fn or float8_e5m2"
    elif not (left.scaling and right.scaling):
        refusal = f"its scales are not fp32 ones by tensor, by row, or by blocks of {ROW_BLOCKS} or {TILES}"
    elif left.scaling.block == TILES and has_free_symbols(example(x).shape[0]):
        refusal = f"its left operand has blocks of {TILES}, and a dynamic number of rows"
    elif out_dtype not in MATMUL_TYPES:
        refusal = "its result is FP8; give it a wider out_dtype"
    return Action(
        Kind.MATMUL,
        scaled_product,
        operands,
        axis=1,
        has_parameters=True,
        fast_accum=fast_accum is True,
        refusal=refusal,
    )
