"""The values of a program. Each has an element type and a shape, which follow from its inputs.

Nodes are interned: to build one that exists already gives that very object. So `is` compares what two nodes compute,
and whatever a program writes twice is computed once. The last two axes of a shape are its rows and columns, and any
before them are batches.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from typing import Any, ClassVar, Self, dataclass_transform
from weakref import WeakValueDictionary

import numpy as np

from gemmweave.ir.dtypes import FP32, DType, Numbers
from gemmweave.ir.ops import Op
from gemmweave.ir.shapes import Dim, SymbolicShape, broadcast
from gemmweave.ir.spec import Shape, swap_last
from gemmweave.ir.views import View


@dataclass(frozen=True)
class Argument:
    """An array that the program takes."""

    index: int
    name: str
    dtype: DType
    shape: SymbolicShape

    @classmethod
    def of_any_size(cls, index: int, name: str, dtype: DType, rank: int) -> Self:
        return cls(index, name, dtype, tuple(Dim.of(index, axis) for axis in range(rank)))

    def accepts(self, shape: Shape) -> bool:
        """Whether an array of this shape has each size that is fixed. The ranks must agree."""
        return all(isinstance(wanted, Dim) or wanted == size for wanted, size in zip(self.shape, shape, strict=True))


class Over(Enum):
    """What a contraction or a reduction runs along, as NumPy's `axis`."""

    COLS = -1
    ROWS = -2
    LEADING = "leading"  # the rows of all batches, as the gradient of a bias does
    ALL = None

    def axes(self, rank: int) -> tuple[int, ...]:
        if isinstance(self.value, int):
            return (rank + self.value,)
        return tuple(range(rank if self is Over.ALL else rank - 1))

    @property
    def takes_rows(self) -> bool:
        """Whether it sums a program's rows and leaves the columns."""
        return self in (Over.ROWS, Over.LEADING)


@dataclass(frozen=True)
class Monoid:
    """A way to combine many values into one, in any order."""

    name: str
    numpy: Callable[..., Numbers] = field(repr=False)  # takes an array, `axis` and `keepdims`
    cuda: str = ""  # its type in include/epilogue/monoids.cuh
    words: int = 1  # the floats that a partial result takes


def _logsumexp(values: Numbers, axis: int, keepdims: bool) -> Any:
    largest = np.nan_to_num(values.max(axis, keepdims=True, initial=-np.inf))
    result = largest + np.log(np.exp(values - largest).sum(axis, keepdims=True))
    return result if keepdims else result.squeeze(axis)


SUM = Monoid("sum", np.sum, "gw::Sum")
MAX = Monoid("amax", np.max, "gw::Max")
ARGMAX = Monoid("argmax", np.argmax, "gw::Largest<1>", words=2)  # the first of equals, and NaN is the largest
LOGSUMEXP = Monoid("logsumexp", _logsumexp, "gw::LogSumExp", words=2)
ABSMAX = Monoid("absmax", lambda values, **axes: np.abs(values).max(initial=0, **axes))


_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_interning = threading.Lock()


class _Interning(type):
    """The one builder, through which every node is made. It keeps none alive."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        node = super().__call__(*args, **kwargs)
        # Floats go by their bits, since NaN is not equal to itself and -0.0 is equal to 0.0.
        key = (cls, *(each.hex() if isinstance(each, float) else each for each in node.members.values()))
        with _interning:
            return _interned.setdefault(key, node)


@dataclass_transform(eq_default=False, frozen_default=True)
@dataclass(frozen=True, eq=False, repr=False)
class Node(metaclass=_Interning):
    """A value. Each subclass is a frozen dataclass, whose fields are what the value is built from."""

    dtype: DType = field(init=False)
    shape: SymbolicShape = field(init=False)
    inputs: tuple["Node", ...] = field(init=False)  # the members that are nodes, or else the `operands`
    _member_names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)
        cls._member_names = tuple(each.name for each in fields(cls) if each.init)

    def __post_init__(self) -> None:
        nodes = tuple(each for each in self.members.values() if isinstance(each, Node))
        vars(self)["inputs"] = self.members.get("operands", nodes)
        vars(self)["dtype"], vars(self)["shape"] = self._typed()

    def _typed(self) -> tuple[DType, SymbolicShape]:
        """The node's type and shape. Unless a node says otherwise, it computes in fp32 on inputs that broadcast."""
        return FP32, broadcast(*(each.shape for each in self.inputs))

    @property
    def members(self) -> dict[str, Any]:
        """What the node was built from."""
        return {name: getattr(self, name) for name in self._member_names}

    def with_inputs(self, inputs: Iterable["Node"]) -> "Node":
        """The same operation on other values."""
        if (inputs := tuple(inputs)) == self.inputs:
            return self
        rest = iter(inputs)
        changes: dict[str, Any] = {name: next(rest) for name, each in self.members.items() if isinstance(each, Node)}
        if "operands" in self.members:
            changes["operands"] = tuple(rest)
        return replace(self, **changes)

    def own_transpose(self) -> "Node | None":
        """The value with its rows and columns swapped, if that needs no Transpose."""
        return None

    @property
    def width(self) -> int:
        """The number of columns, which is a constant once a graph is lowered."""
        width = self.shape[-1] if self.shape else 1
        assert isinstance(width, int)
        return width


class Constant(Node):
    value: float


class Iota(Node):
    """A row that holds each column's index."""

    count: int

    def _typed(self) -> tuple[DType, SymbolicShape]:
        return FP32, (self.count,)

    @property
    def values(self) -> Numbers:
        return np.arange(self.count, dtype=np.float32)


class Literal(Node):
    """A row of constants. Build it with `of`."""

    data: bytes

    @staticmethod
    def of(values: Any) -> Node:
        row = FP32.round(np.asarray(values))
        return Constant(float(row[0])) if len(row) == 1 else Literal(row.tobytes())

    def _typed(self) -> tuple[DType, SymbolicShape]:
        return FP32, self.values.shape

    @property
    def values(self) -> Numbers:
        return np.frombuffer(self.data, np.float32)


class Scalar(Node):
    """A Python number that is passed as an argument."""

    index: int
    name: str


class Load(Node):
    """A view of an argument."""

    argument: Argument
    view: View
    bits: int | None = None  # for a mask: the columns are each row's first bits, lowest first, as 0 or 1
    lookups: tuple["Load", ...] = field(default=(), init=False)  # what says where its rows lie. See routing.py

    def _typed(self) -> tuple[DType, SymbolicShape]:
        shape = self.view.shape(self.argument.shape)
        return self.argument.dtype, shape if self.bits is None else (*shape[:-1], self.bits)

    def own_transpose(self) -> Node | None:
        return Load(self.argument, self.view.transposed()) if self.bits is None else None

    @property
    def label(self) -> str:
        label = self.argument.name + self.view.describe(len(self.argument.shape))
        return label if self.bits is None else f"unpackbits({label}, {self.bits})"

    @property
    def cols(self) -> int:
        """The elements of the array that one row takes."""
        return self.dtype.elements_for(self.width)

    @property
    def by_row(self) -> bool:
        """Whether each of the program's rows reads a row of its own."""
        return len(self.shape) > 1 and self.shape[-2] != 1

    @property
    def by_batch(self) -> bool:
        """Whether each batch reads a matrix of its own."""
        return any(size != 1 for size in self.shape[:-2])


class Weight(Load):
    """In a lowered graph, a contraction's right operand, as (..., N, K). Its rows are not the program's rows."""

    @property
    def by_row(self) -> bool:
        return False

    @property
    def height(self) -> int:
        assert isinstance(self.shape[-2], int)
        return self.shape[-2]

    @property
    def nbytes(self) -> int:
        """The weight's bytes in one batch."""
        return self.height * self.width * self.dtype.size


class Apply(Node):
    """An elementwise operation."""

    op: Op
    operands: tuple[Node, ...]


class Cast(Node):
    """The value, rounded. As a mask it is 1 wherever the value is not 0."""

    value: Node
    to: DType

    def _typed(self) -> tuple[DType, SymbolicShape]:
        return self.to, self.value.shape


class Transpose(Node):
    """The value with its rows and columns swapped. Build it with `transposed`."""

    value: Node

    def _typed(self) -> tuple[DType, SymbolicShape]:
        return self.value.dtype, swap_last(self.value.shape)

    def own_transpose(self) -> Node:
        return self.value


class Reduce(Node):
    value: Node
    monoid: Monoid
    over: Over
    keeps_axis: bool = False

    def _typed(self) -> tuple[DType, SymbolicShape]:
        shape = self.value.shape
        reduced = self.over.axes(len(shape))
        if self.keeps_axis:
            return FP32, tuple(1 if axis in reduced else size for axis, size in enumerate(shape))
        return FP32, tuple(size for axis, size in enumerate(shape) if axis not in reduced)


class Contract(Node):
    """A matrix product, summed in fp32: `left @ right.T` over columns, and `left.T @ right` over rows."""

    left: Node
    right: Node
    over: Over = Over.COLS

    def _typed(self) -> tuple[DType, SymbolicShape]:
        left, right = (each.shape if self.over is Over.COLS else swap_last(each.shape) for each in self.inputs[:2])
        return FP32, (*broadcast(left[:-2], right[:-2]), *left[-2:-1], right[-2])

    @property
    def factors(self) -> tuple[Node, Node]:
        """The two sides of its `@`."""
        if self.over is Over.COLS:
            return self.left, transposed(self.right)
        return transposed(self.left), self.right

    @property
    def weight(self) -> Weight:
        """The right operand, in a lowered graph."""
        assert isinstance(self.right, Weight)
        return self.right


class OuterSum(Node):
    """`left.T @ right` over the rows of all batches, in fp32: the gradient of a weight that all rows share.

    A contraction over rows multiplies two whole arrays. This is rather a reduction, of each row's outer product. So M
    stays a run-time size, and the kernel that makes the two operands can sum it as it goes.
    """

    left: Node
    right: Node

    def _typed(self) -> tuple[DType, SymbolicShape]:
        return FP32, (self.left.shape[-1], self.right.shape[-1])

    def own_transpose(self) -> Node:
        return replace(self, left=self.right, right=self.left)


def transposed(node: Node) -> Node:
    return node if len(node.shape) < 2 else node.own_transpose() or Transpose(node)


def matmul(left: Node, right: Node) -> Contract:
    """`left @ right`. It runs over rows if it is written `a.T @ b`, as a weight's gradient is."""

    def is_transposed(node: Node) -> bool:
        return node.view.is_transposed if isinstance(node, Load) else isinstance(node, Transpose)

    if is_transposed(left) and not is_transposed(right):
        return Contract(transposed(left), right, Over.ROWS)
    return Contract(left, transposed(right), Over.COLS)


def ancestors(
    roots: Iterable[Node],
    stop: Callable[[Node], bool] = lambda _: False,
    inputs_of: Callable[[Node], Sequence[Node]] = lambda node: node.inputs,
) -> tuple[Node, ...]:
    """The roots and all that they need, each after its inputs. The inputs of a `stop` node are left out."""
    ordered: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:  # not recursive: a long chain would pass Python's limit
        node, ready = stack.pop()
        if ready or stop(node):
            ordered.setdefault(node)
        elif node not in ordered:
            stack.append((node, True))
            stack.extend((child, False) for child in reversed(inputs_of(node)))
    return tuple(ordered)


def descendants(nodes: Iterable[Node], is_source: Callable[[Node], bool]) -> set[Node]:
    """The sources among the nodes, and all that are computed from one. Each node must come after its inputs."""
    found: set[Node] = set()
    for node in nodes:
        if is_source(node) or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def from_matmuls(nodes: Iterable[Node]) -> set[Node]:
    """The matmuls among the nodes, and all that are computed from one."""
    return descendants(nodes, lambda node: isinstance(node, Contract))
