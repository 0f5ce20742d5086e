"""Measures how far roundings move a result through two or more matmuls.

tolerance.py adds the errors of a matmul's terms as if they were independent. Those that stem from one rounding are
not, and where a weight is followed by its own transpose they all pull the same way. No rule for one node can see that.
So the graph is evaluated again with its rounded operands a step off, up or down at random.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gemmweave.ir.accuracy import Estimate, Precision, spacing
from gemmweave.ir.dtypes import TF32, DType, Numbers
from gemmweave.ir.graph import Graph
from gemmweave.ir.meaning import compute, interpret, multiplies_fp32, row_count
from gemmweave.ir.nodes import Contract, Load, Node, ancestors

PROBES = 32
MARGIN = 1.5  # one rounding may cause all of the movement, and the later ones add theirs


def nudged_products(graph: Graph, precision: Precision) -> dict[Node, DType]:
    """The matmuls of a computed value that feed another matmul, each with the type which that value is rounded to."""
    products = [node for node in graph.nodes if isinstance(node, Contract)]
    feeding = set(ancestors(each.left for each in products))
    return {
        each: TF32 if precision.tf32 and multiplies_fp32(each) else each.left.dtype
        for each in products
        if each in feeding and not isinstance(each.left, Load)
    }


def widened(found: list[Estimate], graph: Graph, arguments: Sequence[Any], precision: Precision) -> list[Estimate]:
    """The outputs' estimates, with at least the slack that the root mean square of their movement calls for."""
    rows, nudged = row_count(graph, arguments), nudged_products(graph, precision)
    if not nudged:
        return found

    def value_of(probe: int, node: Node, inputs: list[Numbers]) -> Numbers:
        if precision.tf32 and multiplies_fp32(node):
            inputs[:2] = (TF32.round(each).astype(np.float64) for each in inputs[:2])
        if node in nudged:
            inputs[0] = inputs[0] + _signs(probe, inputs[0].shape[-1]) * spacing(inputs[0], nudged[node])
        return compute(node, inputs, arguments, np.float64, rows)

    squares = [np.zeros(each.value.shape) for each in found]
    for probe in range(PROBES):
        for total, (_, moved), each in zip(squares, interpret(graph, partial(value_of, probe)), found, strict=True):
            total += np.nan_to_num((moved - each.value) ** 2, posinf=0)  # an overflow must not excuse every result
    return [
        Estimate(each.value, np.maximum(each.slack, MARGIN * np.sqrt(total / PROBES)))
        for each, total in zip(found, squares, strict=True)
    ]


def _signs(probe: int, columns: int) -> Numbers:
    """1 or -1 for each column, by a hash that an export's sample shares."""
    keys = np.arange(columns, dtype=np.uint64) * PROBES + probe + 1
    return np.where(keys * keys * np.uint64(0x9E3779B97F4A7C15) >> 63, -1.0, 1.0)
