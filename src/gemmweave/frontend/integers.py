"""Kernels compute in fp32, which holds every integer only up to 2^24. What that could make wrong is refused.

A larger integer is rounded, as PyTorch rounds it where it meets a float. That is harmless in `ids * 0.5`. It is also
harmless in `ids + 1 == 7`, since a large integer stays large. But two large ones may compare equal or cancel, and one
that is returned would have lost its low digits.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from gemmweave.errors import ProgramError
from gemmweave.frontend.types import COMPARISONS, rearranged
from gemmweave.ir import ops
from gemmweave.ir.composites import Composite
from gemmweave.ir.dtypes import BOOL, INTEGERS
from gemmweave.ir.formula import formula
from gemmweave.ir.graph import Graph
from gemmweave.ir.nodes import ARGMAX, MAX, Apply, Cast, Constant, Iota, Load, Node, Reduce, Scalar, ancestors
from gemmweave.ir.routing import Routed

EXACT_INTEGERS = 1 << 24
SMALL_INTEGERS = 1 << 22  # a trace that counts on an int argument being exact serves those up to here
_SELECTIONS = (ops.negative, ops.absolute, ops.relu, ops.maximum, ops.minimum, ops.clamp, ops.where)


class _Integer(NamedTuple):
    """What is known of a value that is an integer in PyTorch."""

    largest: float  # no magnitude is greater
    is_exact: bool = True
    exact_below: float = EXACT_INTEGERS  # smaller magnitudes are exact, and the others come out no smaller than this
    is_array: bool = False  # it is computed from an array of integers


def check_integers(graph: Graph, ints: Mapping[int, Any]) -> set[int]:
    """Raises if the graph could be wrong. Returns the numbers that meet an array of integers, by their index.

    `ints` has the arguments that are Python ints. The verdict holds while those numbers keep their types, and the
    small ones stay small.
    """
    known: dict[Node, _Integer | None] = {}
    met: set[int] = set()
    for node in graph.nodes:
        is_where = isinstance(node, Apply) and node.op is ops.where
        inputs = node.inputs[1:] if is_where else rearranged(node) or node.inputs
        known[node] = _integer(node, [known[each] for each in inputs], ints)
        if isinstance(node, Apply) and any((each := known[child]) and each.is_array for child in inputs):
            behind = ancestors(inputs, stop=lambda each: bool(each.shape))
            met |= {each.index for each in behind if isinstance(each, Scalar)}
    for output in graph.outputs:
        if output.dtype in INTEGERS and (returned := known[output.value]) and not returned.is_exact:
            _refuse(output.value)
    return met


def _integer(node: Node, inputs: Sequence[_Integer | None], ints: Mapping[int, Any]) -> _Integer | None:
    given = [each for each in inputs if each]
    match node:
        case Constant() if node.value.is_integer():
            return _Integer(abs(node.value), is_exact=abs(node.value) <= EXACT_INTEGERS)
        case Iota():
            return _Integer(node.count)
        case Scalar() if node.index in ints:
            return _Integer(SMALL_INTEGERS) if abs(ints[node.index]) <= SMALL_INTEGERS else _Integer(math.inf, False)
        case Routed():  # a kernel of its own stores it exactly, and it counts rows, of which there are hardly 2^24
            return _Integer(EXACT_INTEGERS, is_array=True)
        case Load() if node.dtype in INTEGERS:
            return _Integer(math.inf, is_exact=False, is_array=True)
        case Load() | Cast() if node.dtype is BOOL:
            return _Integer(1)
        case Cast() if node.dtype in INTEGERS:
            return (inputs[0] or _Integer(math.inf))._replace(is_array=True)
        case Reduce() | Composite() if _gives_columns(node):
            if inputs[0] and not inputs[0].is_exact:
                _refuse(node)
            return _Integer(node.inputs[0].width)
        case Apply() if len(given) < len(inputs):
            return _Integer(1) if node.op in COMPARISONS else None
        case Apply():
            return _applied(node, given)
    selects = rearranged(node) or (isinstance(node, Reduce) and node.monoid is MAX)
    return _one_of(given) if selects and len(given) == len(inputs) else None


def _gives_columns(node: Reduce | Composite) -> bool:
    return node.monoid is ARGMAX if isinstance(node, Reduce) else node.op.gives_ids


def _one_of(values: Sequence[_Integer]) -> _Integer:
    largest, is_exact, exact_below, is_array = zip(*values, strict=True)
    return _Integer(max(largest), all(is_exact), min(exact_below), any(is_array))


def _applied(node: Apply, operands: Sequence[_Integer]) -> _Integer | None:
    any_of, first, last = _one_of(operands), operands[0], operands[-1]
    if node.op in _SELECTIONS:
        return any_of
    if node.op in (ops.multiply, ops.square):
        largest = first.largest * last.largest if first.largest and last.largest else 0
        return any_of._replace(largest=largest, is_exact=any_of.is_exact and largest <= EXACT_INTEGERS)
    if node.op not in (*COMPARISONS, ops.add, ops.subtract):
        return None
    if not any_of.is_array:
        return _Integer(1) if node.op in COMPARISONS else _Integer(first.largest + last.largest, any_of.is_exact)

    small, large = sorted(operands, key=lambda each: (not each.is_exact, each.largest))
    room = large.exact_below if node.op in COMPARISONS else large.exact_below / 2  # so that little can cancel
    if not (large.is_exact or (small.is_exact and small.largest < room)):
        _refuse(node)
    if node.op in COMPARISONS:
        return _Integer(1)
    largest = small.largest + large.largest
    if large.is_exact:
        return any_of._replace(largest=largest, is_exact=largest <= EXACT_INTEGERS)
    return any_of._replace(largest=largest, exact_below=large.exact_below - small.largest)


def _refuse(node: Node) -> NoReturn:
    raise ProgramError(
        f"`{formula(node)}` would be computed in fp32, which is exact only up to 2^24; if the integers are that small, "
        "write .float()"
    )
