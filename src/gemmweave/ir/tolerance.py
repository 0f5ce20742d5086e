"""Judges every element of a result against float64.

One fixed tolerance is too tight where terms cancel and too loose everywhere else. So each node carries a
slack beside its float64 value: how far a correct kernel can be from it, given fp32 arithmetic and the
roundings that may fall the other way. The slack goes through the same operations as the value.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gemmweave.ir.accuracy import ARITHMETIC, FULL_PRECISION, Estimate, Precision, spacing
from gemmweave.ir.composites import ROW_REDUCTIONS, Composite
from gemmweave.ir.dtypes import BOOL, TF32, UINT8, DType, Numbers
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.meaning import as_stored, compute, interpret, multiplies_fp32, operands_of, product, row_count
from gemmweave.ir.nodes import ABSMAX, SUM, Apply, Cast, Contract, Node, OuterSum, Reduce
from gemmweave.ir.probes import widened
from gemmweave.ir.scaling import BlockCodes, BlockScales, Rescaled, ScaledContract, block_absmax, scales_for, spread

SUM_STEP = 2.0**-23  # tensor cores truncate their running sum once in each step of K
FP8_BLOCK = 2.0**-9  # FP8 ones cut each term to 14 bits of the largest; this is for 128 terms


@dataclass(frozen=True)
class Verdict:
    elements: int = 0
    mismatches: int = 0
    max_error: float = 0.0
    max_value: float = 0.0

    def __add__(self, other: "Verdict") -> "Verdict":
        elements, mismatches = self.elements + other.elements, self.mismatches + other.mismatches
        return Verdict(elements, mismatches, max(self.max_error, other.max_error), max(self.max_value, other.max_value))


def judge(
    graph: Graph, arguments: Sequence[Any], results: Sequence[Numbers], precision: Precision = FULL_PRECISION
) -> Verdict:
    def verdict(probed: bool) -> Verdict:
        triples = zip(results, estimates(graph, arguments, precision, probed), graph.outputs, strict=True)
        return sum((compare(result, expected, output.dtype) for result, expected, output in triples), Verdict())

    quick = verdict(probed=False)
    return verdict(probed=True) if quick.mismatches else quick


@np.errstate(all="ignore")
def estimates(graph: Graph, arguments: Sequence[Any], precision: Precision, probed: bool = False) -> list[Estimate]:
    """An estimate of each output of a lowered graph. Probes are slow, and no slack is smaller for them."""
    rows = row_count(graph, arguments)

    def estimate(node: Node, inputs: list[Estimate]) -> Estimate:
        if precision.tf32 and multiplies_fp32(node):
            inputs[:2] = map(_as_tf32, inputs[:2])
        value = compute(node, [each.value for each in inputs], arguments, np.float64, rows)
        return Estimate(value, _slack(node, value, inputs, arguments, precision.fast_accum))

    found = [each for _, each in interpret(graph, estimate)]
    if probed:
        found = widened(found, graph, arguments, precision)
    return list(map(_as_stored, graph.outputs, found))


@np.errstate(all="ignore")
def repeated_sum(output: Output, period: Estimate, times: int, rest: Estimate, depth: int) -> Estimate:
    """A sum of `depth` rows that repeat: so many times a period's, and the rest's. Errors that repeat do not cancel."""
    value, slack = (times * each + other for each, other in zip(period, rest, strict=True))
    return Estimate(value, slack + _sum_error(output.value, value, np.zeros(()), depth))


def _as_tf32(operand: Estimate) -> Estimate:
    value = TF32.round(operand.value).astype(np.float64)
    return Estimate(value, np.where(operand.slack > 0, operand.slack + spacing(value, TF32), 0))


def _slack(node: Node, value: Numbers, inputs: list[Estimate], arguments: Sequence[Any], fast_accum: bool) -> Any:
    match node:
        case Apply():
            own = node.op.accuracy.relative * np.abs(value) + node.op.accuracy.absolute
            slack = own + sum(_sensitivity(node, value, inputs, moved) for moved in range(len(inputs)))
            return np.where(np.isinf(value), 0, slack)  # such as a logit that is masked out
        case Cast():
            before = inputs[0]
            if node.dtype is BOOL:
                return _may_flip(before).astype(np.float64)
            return np.where(before.slack > 0, before.slack + spacing(value, node.dtype), 0)
        case Contract():
            scaled, weight = operands_of(node, [each.value for each in inputs])
            left, times = inputs[0]._replace(value=scaled), partial(product, node, arguments=arguments)
            depth = weight.shape[-1]
            own = _sum_error(node, value, times(np.abs(left.value), np.abs(weight)), depth)
            if node.weight.dtype.is_fp8:
                blocks = max(depth / 128, 1) if fast_accum and not isinstance(node, ScaledContract) else 1
                own = own + FP8_BLOCK * (np.sqrt(blocks * times(left.value**2, weight**2)) + blocks * np.abs(value))
            # The terms' errors are independent. Adding them outright would grow tenfold with each layer.
            return own + np.sqrt(times(left.slack**2, weight**2)) if left.slack.any() else own
        case OuterSum():
            (a, a_slack), (b, b_slack) = (
                (each.value, np.broadcast_to(each.slack, each.value.shape)) for each in inputs[:2]
            )
            depth = math.prod(np.broadcast_shapes(a.shape[:-1], b.shape[:-1]))
            outer_sum = partial(product, node, arguments=arguments)
            own = _sum_error(node, value, outer_sum(np.abs(a), np.abs(b)), depth)
            return own + np.sqrt(outer_sum(a_slack**2, b**2)) + np.sqrt(outer_sum(a**2, b_slack**2))
        case Reduce(monoid=monoid) if monoid not in (SUM, ABSMAX):
            return ROW_REDUCTIONS[monoid].allowance(value[..., None], inputs[0])[..., 0]
        case Reduce():
            slack = inputs[0].slack + 4 * ARITHMETIC.relative * np.abs(inputs[0].value)
            return compute(node, [slack], (), np.float64)
        case Composite():
            return node.op.allowance(value, *inputs)
        case BlockScales():
            low, high = _scale_bounds(node, inputs[0])
            return np.maximum(high - value, value - low) + ARITHMETIC.relative * value
        case BlockCodes():
            low, high = (spread(each, 1, value.shape) for each in _scale_bounds(node.scales, inputs[0]))
            size, slack, own = np.abs(inputs[0].value), inputs[0].slack, np.abs(value)
            return np.maximum((size + slack) / low - own, own - (size - slack) / high) + ARITHMETIC.relative * own
        case Rescaled():
            return ARITHMETIC.relative * np.abs(value)
    return np.zeros(())


def _sum_error(node: Node, value: Numbers, magnitude: Numbers, depth: int) -> Any:
    """What the tensor cores' truncation adds to a sum of so many terms, whose total magnitude is given."""
    step = 8 if multiplies_fp32(node) else 16
    return SUM_STEP * (depth / step * np.abs(value) + 8 * magnitude)


def _scale_bounds(node: BlockScales, value: Estimate) -> list[Numbers]:
    sizes = (np.maximum(np.abs(value.value) + sign * value.slack, 0) for sign in (-1, 1))
    return [scales_for(block_absmax(each), node) for each in sizes]


def _sensitivity(node: Apply, value: Numbers, inputs: list[Estimate], moved: int) -> Any:
    """How far the result moves when one operand moves by its slack."""
    if not inputs[moved].slack.any():
        return 0
    changes = []
    for sign in (-1, 1):
        operands = [each.value + sign * each.slack if at == moved else each.value for at, each in enumerate(inputs)]
        changes.append(np.abs(node.op.numpy(*operands) - value))
    return np.fmax(np.fmax(*changes), 0)


def _as_stored(output: Output, estimate: Estimate) -> Estimate:
    slack = np.broadcast_to(estimate.slack, estimate.value.shape)
    if output.dtype is UINT8:  # the slack becomes a mask of the bits that may fall either way
        slack = _may_flip(estimate)
    return Estimate(as_stored(output, estimate.value), as_stored(output, slack))


def _may_flip(estimate: Estimate) -> Any:
    """Where a right value may be 0, and may not be."""
    return (estimate.slack > 0) & (estimate.slack >= np.abs(estimate.value))


@np.errstate(all="ignore")
def compare(result: Numbers, expected: Estimate, dtype: DType) -> Verdict:
    if result.shape != expected.value.shape:
        return Verdict(expected.value.size, expected.value.size, np.inf)
    if dtype is UINT8:
        return Verdict(result.size, int(np.count_nonzero((result ^ expected.value) & ~expected.slack)))
    if dtype is BOOL:
        return Verdict(result.size, int(np.count_nonzero((result != (expected.value != 0)) & ~_may_flip(expected))))
    got = result.astype(np.float64)
    # Rounding keeps order, so a right result lies between the rounded ends of the interval.
    slack = np.nan_to_num(expected.slack)
    low, nearest, high = (dtype.round(expected.value + sign * slack).astype(np.float64) for sign in (-1, 0, 1))
    right = ((low <= got) & (got <= high)) | (np.isnan(got) & np.isnan(nearest))
    finite = np.isfinite(nearest)
    exact = np.clip(expected.value, -float(dtype.limits.max), float(dtype.limits.max))
    error = np.nan_to_num(np.abs(got - exact), nan=np.inf, posinf=np.inf)
    max_error, max_value = (float(np.max(each, initial=0, where=finite)) for each in (error, np.abs(nearest)))
    return Verdict(got.size, int(np.count_nonzero(~right)), max_error, max_value)
