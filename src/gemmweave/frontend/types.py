"""Which type a traced value has: by itself, as PyTorch would see it, and when it is returned."""

from collections.abc import Sequence

from gemmweave.ir import ops
from gemmweave.ir.composites import Composite
from gemmweave.ir.dtypes import BF16, BOOL, FP32, INTEGERS, DType
from gemmweave.ir.nodes import Apply, Cast, Constant, Contract, Load, Node, Reduce, Transpose, ancestors
from gemmweave.ir.shaping import Concat, Merge, Viewed

COMPARISONS = (ops.less, ops.less_equal, ops.greater, ops.greater_equal, ops.equal, ops.not_equal)
_KEEP_INTEGERS = (ops.add, ops.subtract, ops.multiply, ops.negative, ops.where, ops.maximum, ops.minimum, ops.clamp)


def rearranges(node: Node) -> bool:
    return isinstance(node, Transpose | Viewed | Merge | Concat)


def _origins(value: Node) -> list[Node]:
    """The values whose elements this one has, in whatever arrangement."""
    return [node for node in ancestors([value], stop=lambda node: not rearranges(node)) if not rearranges(node)]


def has_own_type(value: Node) -> bool:
    """Whether the value's type is settled. Other values are fp32 only until a matmul or an output rounds them."""
    return all(isinstance(node, Load | Cast) and node.dtype is value.dtype for node in _origins(value))


def eager_type(value: Node) -> DType:
    """The type that PyTorch would give the value. A computed one is fp32 here."""
    if has_own_type(value):
        return value.dtype
    behind = ancestors([value], stop=lambda node: isinstance(node, Load | Cast | Contract))
    typed = [
        node.right if isinstance(node, Contract) else node
        for node in behind
        if isinstance(node, Load | Cast | Contract)
    ]
    floats = [node for node in typed if node.dtype.is_float]
    types = {node.dtype for node in floats if node.shape} or {node.dtype for node in floats}
    return types.pop() if len(types) == 1 else FP32


def returned_type(value: Node, first_matmul: Contract | None) -> DType:
    """The type of an output that has none of its own."""

    def reduces(node: Node) -> bool:
        return isinstance(node, Reduce) or (isinstance(node, Composite) and node.op.reduces)

    if integer := _integer_type(value):
        return integer
    behind = ancestors([value], stop=reduces)
    is_exact = any(reduces(node) or node.dtype in INTEGERS for node in behind)
    if is_exact and not any(isinstance(node, Load) and node.dtype.is_float for node in behind):
        return FP32
    dtype = first_matmul.left.dtype if first_matmul else eager_type(value)
    return BF16 if dtype.is_fp8 else dtype


def _terms(value: Node) -> list[Node]:
    """What the value is added up, multiplied or selected from. Conditions are left out."""

    def operands(node: Node) -> Sequence[Node]:
        if isinstance(node, Apply) and node.op in _KEEP_INTEGERS:
            return node.inputs[1:] if node.op is ops.where else node.inputs
        is_among_integers = isinstance(node, Cast) and node.dtype in INTEGERS and _integer_type(node.value)
        return node.inputs if rearranges(node) or is_among_integers else ()

    return [node for node in ancestors([value], inputs_of=operands) if not operands(node)]


def _integer_type(value: Node) -> DType | None:
    """The value's type in PyTorch, if that is an integer's."""
    terms = [node for node in _terms(value) if not is_condition(node)]
    types = {node.dtype for node in terms if not (isinstance(node, Constant) and node.value.is_integer())}
    return max(types, key=lambda each: each.size) if types and types <= set(INTEGERS) else None


def is_condition(value: Node) -> bool:
    """Whether PyTorch would take the value for bools. Here `&` is a product of those, and `|` their maximum."""

    def passes_on(node: Node) -> bool:
        return rearranges(node) or (isinstance(node, Apply) and node.op in (ops.multiply, ops.maximum))

    def is_bool(node: Node) -> bool:
        is_comparison = isinstance(node, Apply) and node.op in COMPARISONS
        return is_comparison or node.dtype is BOOL or (isinstance(node, Constant) and node.value in (0, 1))

    return all(is_bool(node) or passes_on(node) for node in ancestors([value], stop=lambda node: not passes_on(node)))
