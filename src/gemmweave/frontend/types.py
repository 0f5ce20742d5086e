"""Which type a traced value has: by itself, as PyTorch would see it, and when it is returned."""

from collections.abc import Sequence

from gemmweave.ir import ops
from gemmweave.ir.composites import Composite
from gemmweave.ir.dtypes import BF16, BOOL, FP32, INTEGERS, DType
from gemmweave.ir.nodes import Apply, Cast, Constant, Contract, Load, Node, Reduce, Transpose, ancestors
from gemmweave.ir.routing import Dispatch, Grouped
from gemmweave.ir.scaling import Quantized, dequantized_in, multiplied_type
from gemmweave.ir.shaping import Concat, Merge, Viewed

COMPARISONS = (ops.less, ops.less_equal, ops.greater, ops.greater_equal, ops.equal, ops.not_equal)
_KEEP_INTEGERS = (ops.add, ops.subtract, ops.multiply, ops.negative, ops.where, ops.maximum, ops.minimum, ops.clamp)


def rearranged(node: Node) -> Sequence[Node]:
    """The inputs whose elements the node only moves, if that is all that it does."""
    if isinstance(node, Dispatch | Grouped):
        return [node.table]
    return node.inputs if isinstance(node, Transpose | Viewed | Merge | Concat) else ()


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


def returned_type(value: Node, first_matmul: Contract | None) -> DType:
    """The type of an output that has none of its own."""

    def reduces(node: Node) -> bool:
        return isinstance(node, Reduce) or (isinstance(node, Composite) and node.op.reduces)

    if integer := integer_type(value):
        return integer
    behind = ancestors([value], stop=reduces)
    is_exact = any(reduces(node) or node.dtype in INTEGERS for node in behind)
    if is_exact and not any(isinstance(node, Load) and node.dtype.is_float for node in behind):
        return FP32
    dtype = multiplied_type(first_matmul.left) if first_matmul else eager_type(value)
    return BF16 if dtype.is_fp8 else dtype


def _terms(value: Node) -> list[Node]:
    """What the value is added up, multiplied or selected from. Conditions are left out."""

    def operands(node: Node) -> Sequence[Node]:
        if isinstance(node, Apply) and node.op in _KEEP_INTEGERS:
            return node.inputs[1:] if node.op is ops.where else node.inputs
        is_among_integers = isinstance(node, Cast) and node.dtype in INTEGERS and integer_type(node.value)
        return node.inputs if is_among_integers else rearranged(node)

    return [node for node in ancestors([value], inputs_of=operands) if not operands(node)]


def integer_type(value: Node) -> DType | None:
    """The value's type in PyTorch, if that is an integer's."""
    terms = [node for node in _terms(value) if not is_condition(node)]
    types = {node.dtype for node in terms if not (isinstance(node, Constant) and node.value.is_integer())}
    return max(types, key=lambda each: each.size) if types and types <= set(INTEGERS) else None


def is_condition(value: Node) -> bool:
    """Whether PyTorch would take the value for bools. Here `&` is a product of those, and `|` their maximum."""

    def passed_on(node: Node) -> Sequence[Node]:
        return node.inputs if isinstance(node, Apply) and node.op in (ops.multiply, ops.maximum) else rearranged(node)

    def is_bool(node: Node) -> bool:
        is_comparison = isinstance(node, Apply) and node.op in COMPARISONS
        return is_comparison or node.dtype is BOOL or (isinstance(node, Constant) and node.value in (0, 1))

    return all(is_bool(node) or passed_on(node) for node in ancestors([value], inputs_of=passed_on))
