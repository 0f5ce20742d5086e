"""The frozen graph that both front ends produce.

Nodes keep the shapes that they were traced with, but only the last axis (a weight's last two) is compiled
in. `Graph.patterns` says which axes of each argument may change from call to call.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from gemmweave.ir.dtypes import DType
from gemmweave.ir.ops import Op
from gemmweave.ir.spec import Shape
from gemmweave.ir.views import View

Pattern = tuple[int | None, ...]  # a shape with None for each run-time size


@dataclass(frozen=True)
class Argument:
    """An array that the program takes."""

    index: int
    name: str
    dtype: DType
    shape: Shape


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    shape: Shape

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def inputs(self) -> tuple["Node", ...]:
        return ()


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    value: float


@dataclass(frozen=True, eq=False, repr=False)
class Scalar(Node):
    """A Python number passed as an argument."""

    index: int
    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Load(Node):
    """A view of an argument."""

    argument: Argument
    view: View

    @property
    def dtype(self) -> DType:
        return self.argument.dtype

    @property
    def label(self) -> str:
        return self.argument.name + self.view.describe(len(self.argument.shape))

    @property
    def cols(self) -> int:
        """The array's elements that a row of it takes."""
        return self.width


class Operand(Load):
    """A load whose axes line up with the program's: (..., M or 1, width or 1)."""


class Bits(Operand):
    """The first `width` bits of each row of a view of bytes, lowest first, as 0 or 1."""

    @property
    def label(self) -> str:
        return f"unpackbits({super().label}, {self.width})"

    @property
    def cols(self) -> int:
        return -(-self.width // 8)


class Weight(Load):
    """A matmul's right operand, seen as (..., N, K) however it is stored."""

    @property
    def nbytes(self) -> int:
        """Of one batch."""
        return self.shape[-2] * self.width * self.dtype.size


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Node):
    op: Op
    operands: tuple[Node, ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.operands


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Node):
    value: Node
    dtype: DType

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Node):
    """`left @ weight.T`, summed in fp32."""

    left: Operand | Cast
    weight: Weight

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.left, self.weight)


@dataclass(frozen=True, eq=False, repr=False)
class Norm(Node):
    """Each row scaled to a mean square of 1, after losing its mean if `centered`."""

    value: Node
    eps: Node
    centered: bool

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.value, self.eps)


# The value of left_sums and right_sums is a matmul, and they sum its left operand or its weight along K.
Reduction = Literal["absmax", "row_sums", "column_sums", "left_sums", "right_sums", "packbits"]


@dataclass(frozen=True, eq=False, repr=False)
class Output:
    value: Node  # before it is reduced or rounded
    dtype: DType
    reduction: Reduction | None = None
    transposed: bool = False  # returned with its last two axes swapped
    order: str = "row"  # of the array that a call allocates
    name: str = ""  # where its place among the outputs does not say it

    @property
    def has_rows(self) -> bool:
        return self.reduction not in ("absmax", "column_sums", "right_sums")

    @property
    def has_columns(self) -> bool:
        return self.reduction not in ("absmax", "row_sums", "left_sums")

    @property
    def cols(self) -> int:
        """The array's elements that a row of the value takes."""
        return 1 if not self.has_columns else -(-self.value.width // (8 if self.reduction == "packbits" else 1))

    @property
    def summed_input(self) -> Node | None:
        """Such an output comes from the mainloop, and not from the epilogue."""
        if self.reduction in ("left_sums", "right_sums"):
            return self.value.inputs[self.reduction == "right_sums"]
        return None

    @property
    def source(self) -> Node:
        """What is reduced or rounded."""
        return self.summed_input or self.value


Port = Load | Scalar | Output  # whatever a call binds to memory or to a number


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    name: str
    outputs: tuple[Output, ...]
    returns_tuple: bool
    inspected: frozenset[tuple[Argument, int]]  # the axes whose size the traced function read

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return ancestors(output.value for output in self.outputs)

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Load))

    @cached_property
    def matmuls(self) -> tuple[Matmul, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Matmul))

    @cached_property
    def ports(self) -> tuple[Port, ...]:
        return (*self.loads, *(node for node in self.nodes if isinstance(node, Scalar)), *self.outputs)

    @cached_property
    def patterns(self) -> Mapping[Argument, Pattern]:
        """Leading axes are run-time sizes, unless they broadcast, are sliced or were inspected."""
        pinned = set(self.inspected)
        for load in self.loads:
            leading = load.view.axes[: -2 if isinstance(load, Weight) else -1]
            free = {axis.source for axis in leading if axis.span is None}
            pinned |= {(load.argument, axis) for axis in range(len(load.argument.shape)) if axis not in free}
        # A left operand's rows are M even when there is one, so a first call at M=1 fixes nothing.
        lefts = {matmul.left.argument for matmul in self.matmuls if isinstance(matmul.left, Operand)}
        arguments = [*(load.argument for load in self.loads), *(argument for argument, _ in self.inspected)]
        return {
            argument: tuple(
                size if (argument, axis) in pinned or (size == 1 and argument not in lefts) else None
                for axis, size in enumerate(argument.shape)
            )
            for argument in arguments
        }

    @cached_property
    def row_axes(self) -> Mapping[Argument, int]:
        """The axis that is M, in each argument that has one. Empty if the program fixes M."""
        axes = {load.argument: load.view.axes[-2].source or 0 for load in self.loads if self.by_row(load)}
        return axes if all(self.patterns[argument][axis] is None for argument, axis in axes.items()) else {}

    def name_of(self, output: Output) -> str:
        return output.name or (f"y{self.outputs.index(output)}" if len(self.outputs) > 1 else "y")

    def accepts(self, shapes: Mapping[int, Shape]) -> bool:
        """Whether arguments of these shapes, by index, would trace to this graph. Ranks and types must agree."""
        return all(
            fixed in (None, size)
            for argument, pattern in self.patterns.items()
            for fixed, size in zip(pattern, shapes[argument.index], strict=True)
        )

    def by_row(self, load: Node) -> bool:
        """Whether each of the program's rows reads a row of its own."""
        return isinstance(load, Operand) and len(load.shape) > 1 and self._varies(load, -2)

    def by_batch(self, load: Load) -> bool:
        return any(self._varies(load, axis) for axis in range(len(load.shape) - 2))

    def _varies(self, load: Load, axis: int) -> bool:
        source = load.view.axes[axis].source
        return source is not None and (load.shape[axis] != 1 or self.patterns[load.argument][source] is None)


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> tuple[Node, ...]:
    """The roots and all that they need, each after its inputs. The inputs of a `stop` node are left out."""
    ordered: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:  # not recursive: a long chain would pass Python's limit
        node, ready = stack.pop()
        if ready or stop(node):
            ordered.setdefault(node)
        elif node not in ordered:
            stack.append((node, True))
            stack.extend((child, False) for child in reversed(node.inputs))
    return tuple(ordered)
