"""Which type a traced value has: by itself, as PyTorch would see it, and when it is returned."""

import math
from collections.abc import Collection, Sequence

from gemmweave.ir import ops
from gemmweave.ir.composites import Composite
from gemmweave.ir.dtypes import BF16, BOOL, FP32, INTEGERS, DType
from gemmweave.ir.nodes import (
    MAX,
    SUM,
    Apply,
    Cast,
    Constant,
    Contract,
    Load,
    Node,
    Reduce,
    Scalar,
    Transpose,
    ancestors,
)
from gemmweave.ir.routing import Dispatch, Grouped
from gemmweave.ir.scaling import Quantized, dequantized_in, multiplied_type
from gemmweave.ir.shaping import Concat, Merge, Viewed
from gemmweave.transforms import marks

COMPARISONS = (ops.less, ops.less_equal, ops.greater, ops.greater_equal, ops.equal, ops.not_equal)
# The operations that give integers for integers. A selection's result has an operand's magnitude, or is 0.
_CLAMPS = (ops.clamp, marks.hardtanh)
_SELECTIONS = (ops.negative, ops.absolute, ops.relu, ops.maximum, ops.minimum, ops.where, marks.detach, *_CLAMPS)
SUMS = (ops.add, ops.subtract)
PRODUCTS = (ops.multiply, ops.square)


def rearranged(node: Node) -> Sequence[Node]:
    """The inputs whose elements the node only moves, if that is all that it does."""
    if isinstance(node, Dispatch | Grouped):
        return [node.table]
    return node.inputs if isinstance(node, Transpose | Viewed | Merge | Concat) else ()


def integer_operands(node: Node) -> Sequence[Node]:
    """The inputs that make the node an integer if they all are. It has none if it never follows from them."""
    match node:
        case Apply() if node.op is ops.where:
            return node.inputs[1:]
        case Apply() if node.op in _CLAMPS:  # a bound that was left out is infinite
            return [each for each in node.inputs if not (isinstance(each, Constant) and math.isinf(each.value))]
        case Apply() if node.op in (*_SELECTIONS, *SUMS, *PRODUCTS):
            return node.inputs
        case Reduce() if node.monoid in (SUM, MAX, marks.FIRST_MAX):
            return node.inputs
        case Composite() if node.op.k and not node.op.gives_ids:
            return [node.rows]
    return rearranged(node)


def is_sum(node: Node) -> bool:
    return isinstance(node, Reduce) and node.monoid is SUM


def _origins(value: Node) -> list[Node]:
    """The values whose elements this one has, in whatever arrangement."""
    return [node for node in ancestors([value], inputs_of=rearranged) if not rearranged(node)]


def has_own_type(value: Node) -> bool:
    """Whether the value's type is settled. Other values are fp32 only until a matmul or an output rounds them."""
    return all(isinstance(node, Load | Cast | Quantized) and node.dtype is value.dtype for node in _origins(value))


def eager_type(value: Node) -> DType:
    """The type that PyTorch would give the value. A computed one is fp32 here."""
    if has_own_type(value):
        return value.dtype
    settled = Load | Cast | Contract | Quantized
    behind = (node for node in ancestors([value], lambda node: isinstance(node, settled)) if isinstance(node, settled))
    typed = [_typed_like(node) if isinstance(node, Contract) else node for node in behind]
    floats = [node for node in typed if node.dtype.is_float]
    types = {node.dtype for node in floats if node.shape} or {node.dtype for node in floats}
    return types.pop() if len(types) == 1 else FP32


def _typed_like(matmul: Contract) -> Node:
    """A value of the type that the product counts as."""
    return Cast(matmul, BF16) if dequantized_in(matmul.right) else matmul.right


def returned_type(value: Node, first_matmul: Contract | None, ints: Collection[int] = ()) -> DType:
    """The type of an output that has none of its own. `ints` has the indices of the arguments that are Python ints."""

    def reduces(node: Node) -> bool:
        return isinstance(node, Reduce) or (isinstance(node, Composite) and node.op.reduces)

    if integer := integer_type(value, ints):
        return integer
    if any(map(is_sum, _arithmetic(value, ints))) and not _term_types(value, ints):  # counts, which 16 bits would round
        return FP32
    behind = ancestors([value], stop=reduces)
    is_exact = any(reduces(node) or node.dtype in INTEGERS for node in behind)
    if is_exact and not any(isinstance(node, Load) and node.dtype.is_float for node in behind):
        return FP32
    dtype = multiplied_type(first_matmul.left) if first_matmul else eager_type(value)
    return BF16 if dtype.is_fp8 else dtype


def _arithmetic(value: Node, ints: Collection[int]) -> dict[Node, Sequence[Node]]:
    """The value and all that it is added up, multiplied or selected from, each with its operands."""
    found: dict[Node, Sequence[Node]] = {}

    def operands(node: Node) -> Sequence[Node]:
        if node not in found:
            is_among_integers = isinstance(node, Cast) and node.dtype in INTEGERS and integer_type(node.value, ints)
            found[node] = node.inputs if is_among_integers else integer_operands(node)
        return found[node]

    return {node: operands(node) for node in ancestors([value], inputs_of=operands)}


def _term_types(value: Node, ints: Collection[int]) -> set[DType]:
    """The types that the value's arithmetic starts from. Conditions and whole numbers go with any, and are left out."""

    def goes_with_any(node: Node) -> bool:
        if isinstance(node, Scalar):
            return node.index in ints
        return node.value.is_integer() if isinstance(node, Constant) else is_condition(node)

    terms = (node for node, operands in _arithmetic(value, ints).items() if not operands)
    return {node.dtype for node in terms if not goes_with_any(node)}


def integer_type(value: Node, ints: Collection[int] = ()) -> DType | None:
    """The value's type in PyTorch, if it is made from integer arrays or indices, and from no float."""
    types = _term_types(value, ints)
    if not (types and types <= set(INTEGERS)):
        return None
    return max(types, key=lambda each: each.size)


def is_condition(value: Node) -> bool:
    """Whether PyTorch would take the value for bools. Here `&` is a product of those, and `|` their maximum."""

    def passed_on(node: Node) -> Sequence[Node]:
        return node.inputs if isinstance(node, Apply) and node.op in (ops.multiply, ops.maximum) else rearranged(node)

    def is_bool(node: Node) -> bool:
        is_comparison = isinstance(node, Apply) and node.op in COMPARISONS
        return is_comparison or node.dtype is BOOL or (isinstance(node, Constant) and node.value in (0, 1))

    return all(is_bool(node) or passed_on(node) for node in ancestors([value], inputs_of=passed_on))
