"""Kernels compute in fp32, which holds every integer only up to 2^24. What that could make wrong is refused.

A larger integer is rounded, as PyTorch rounds it where it meets a float. That is harmless in `ids * 0.5`. It is also
harmless in `ids + 1 == 7`, since a large integer stays large. But two large ones may compare equal or cancel, and one
that is returned would have lost its low digits.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from gemmweave.errors import ProgramError
from gemmweave.frontend.types import COMPARISONS, PRODUCTS, SUMS, integer_operands, is_sum
from gemmweave.ir.composites import Composite
from gemmweave.ir.dtypes import BOOL, INTEGERS
from gemmweave.ir.formula import formula
from gemmweave.ir.graph import Graph
from gemmweave.ir.nodes import ARGMAX, Apply, Cast, Constant, Iota, Load, Node, Reduce, Scalar, ancestors
from gemmweave.ir.routing import Routed

EXACT_INTEGERS = 1 << 24
SMALL_INTEGERS = 1 << 22  # a trace that counts on an int argument being exact serves those up to here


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
    beside_arrays: list[Node] = []
    for node in graph.nodes:
        inputs = integer_operands(node) or node.inputs
        known[node] = _integer(node, [known[each] for each in inputs], ints)
        if any((each := known[child]) and each.is_array for child in inputs):
            beside_arrays += inputs
    for output in graph.outputs:
        if output.dtype in INTEGERS and (returned := known[output.value]) and not returned.is_exact:
            _refuse(output.value)
    return {each.index for each in ancestors(beside_arrays, inputs_of=integer_operands) if isinstance(each, Scalar)}


def _integer(node: Node, inputs: Sequence[_Integer | None], ints: Mapping[int, Any]) -> _Integer | None:
    given = [each for each in inputs if each]
    match node:
        case Constant() if node.value.is_integer():
            return _Integer(abs(node.value), is_exact=abs(node.value) <= EXACT_INTEGERS)
        case Iota():
            return _Integer(node.count)
        case Scalar() if node.index in ints:
            return _Integer(SMALL_INTEGERS) if abs(ints[node.index]) <= SMALL_INTEGERS else _Integer(math.inf, False)
        case Routed() if inputs[0] and inputs[0].exact_below < node.experts and not inputs[0].is_exact:
            _refuse(node.ids)
        case Cast() if node.dtype is BOOL and inputs[0] and not (inputs[0].is_exact or inputs[0].exact_below):
            _refuse(node.value)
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
        case Apply() if node.op in COMPARISONS:
            if len(given) == len(inputs):
                _check_apart(node, given)
            return _Integer(1)
    if not integer_operands(node) or len(given) < len(inputs):
        return None
    if isinstance(node, Apply) and node.op in PRODUCTS:
        return _product(given[0], given[-1])
    if isinstance(node, Apply) and node.op in SUMS:
        _check_apart(node, given)
        return _sum(given)
    return _total(node, given[0]) if isinstance(node, Reduce) and is_sum(node) else _one_of(given)


def _gives_columns(node: Reduce | Composite) -> bool:
    return node.monoid is ARGMAX if isinstance(node, Reduce) else node.op.gives_ids


def _one_of(values: Sequence[_Integer]) -> _Integer:
    largest, is_exact, exact_below, is_array = zip(*values, strict=True)
    return _Integer(max(largest), all(is_exact), min(exact_below), any(is_array))


def _product(first: _Integer, second: _Integer) -> _Integer:
    either = _one_of([first, second])
    largest = first.largest * second.largest if first.largest and second.largest else 0
    return either._replace(largest=largest, is_exact=either.is_exact and largest <= EXACT_INTEGERS)


def _by_size(operands: Sequence[_Integer]) -> list[_Integer]:
    return sorted(operands, key=lambda each: (not each.is_exact, each.largest))


def _check_apart(node: Apply, operands: Sequence[_Integer]) -> None:
    """Raises if a rounded operand may be so near the other that they compare wrongly, or cancel."""
    small, large = _by_size(operands)
    room = large.exact_below if node.op in COMPARISONS else large.exact_below / 2  # so that little can cancel
    if _one_of(operands).is_array and not (large.is_exact or (small.is_exact and small.largest < room)):
        _refuse(node)


def _sum(operands: Sequence[_Integer]) -> _Integer:
    either, (small, large) = _one_of(operands), _by_size(operands)
    largest = small.largest + large.largest
    if not either.is_array:
        return either._replace(largest=largest)
    if large.is_exact:
        return either._replace(largest=largest, is_exact=largest <= EXACT_INTEGERS)
    return either._replace(largest=largest, exact_below=large.exact_below - small.largest)


def _total(node: Reduce, term: _Integer) -> _Integer:
    """Large terms may cancel, and then even a small total is wrong. It may still meet a float, as in a mean."""
    sizes = (node.value.shape[axis] for axis in node.over.axes(len(node.value.shape)))
    count = math.prod(size if isinstance(size, int) else EXACT_INTEGERS for size in sizes)  # there are hardly more rows
    bound = _product(term, _Integer(count))
    return bound if bound.is_exact else bound._replace(exact_below=0)


def _refuse(node: Node) -> NoReturn:
    raise ProgramError(
        f"`{formula(node)}` would be computed in fp32, which is exact only up to 2^24; if the integers are that small, "
        "write .float()"
    )
