"""The values that a fused function sees while it is traced."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeVar, cast, overload

import numpy as np

from gemmweave.errors import ProgramError
from gemmweave.ir import ops
from gemmweave.ir.dtypes import FP32, UINT8, DType, as_dtype
from gemmweave.ir.formula import formula
from gemmweave.ir.graph import Apply, Argument, Cast, Constant, Matmul, Node, Operand, Reduction, Weight
from gemmweave.ir.spec import Shape, swap_last
from gemmweave.ir.views import View

AnyNode = TypeVar("AnyNode", bound=Node)


@dataclass
class Recorder:
    """What one trace has seen."""

    nodes: dict[object, Node] = field(default_factory=dict)
    inspected: set[tuple[Argument, int]] = field(default_factory=set)

    def add(self, node: AnyNode) -> AnyNode:
        """The first node like this one, so that what is written twice is computed once."""
        return cast(AnyNode, self.nodes.setdefault((type(node), *vars(node).values()), node))

    def load(self, argument: Argument, view: View) -> "Tensor":
        return Tensor(self, self.add(Operand(view.shape(argument.shape), argument, view)))

    def node_of(self, value: object, use: str) -> Node:
        """The node of a value that goes on into `use`."""
        if isinstance(value, numbers.Real):
            return Constant((), float(value))
        if not isinstance(value, Tensor):
            raise ProgramError(
                f"{use} got a {type(value).__name__}; use a number, or pass the array as an argument of the function"
            )
        if value.recorder is not self:
            raise ProgramError(f"{use} got a value kept from another trace; pass it as an argument")
        if value.reduction or value.transposed:
            ending = ".sum" if value.is_sum else value.reduction or ".T of a computed value"
            raise ProgramError(f"{ending} can only be returned, but here it goes on into {use}")
        return value.node


def _operator(op: ops.Op, reflected: bool = False) -> Callable[["Tensor", object], Any]:
    return lambda self, other: self._apply(op, (other, self) if reflected else (self, other))


def _refusal(what: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(self: "Tensor", *_: object, **__: object) -> NoReturn:
        raise ProgramError(f"{what} is not supported on the traced value `{self}`; {advice}")

    return refuse


_OPERATIONS = "use @, + - * /, comparisons, .T, .to, .sum and gemmweave's own functions"


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(ops.Symbolic):
    recorder: Recorder
    node: Node
    # These say how the value is returned. Nothing can be computed from a transposed or reduced one.
    transposed: bool = False
    reduction: Reduction | None = None
    order: str = "row"
    sum_type: DType = FP32
    keeps_type: bool = False  # an input after a `.to` that changed nothing

    __array_ufunc__ = None  # so that `np.float32(2) * tensor` reaches __rmul__

    def __repr__(self) -> str:
        return formula(self.node)

    @property
    def is_sum(self) -> bool:
        return self.reduction in ("row_sums", "column_sums")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def shape(self) -> Sequence[int]:
        return _WatchedShape(self)

    @property
    def dtype(self) -> DType:
        return self.node.dtype if isinstance(self.node, Operand | Cast) else FP32

    @property
    def T(self) -> "Tensor":
        if self.reduction not in (None, "packbits"):
            self.recorder.node_of(self, ".T")
        if len(self.node.shape) < 2:
            return self
        if isinstance(self.node, Operand) and not self.reduction:
            return replace(self, node=self.recorder.load(self.node.argument, self.node.view.transposed()).node)
        # As in NumPy, the elements stay where they are.
        return replace(self, transposed=not self.transposed, order="row" if self.order == "col" else "col")

    mT = T

    def __getitem__(self, key: object) -> "Tensor":
        if not isinstance(self.node, Operand) or self.reduction:
            raise ProgramError(f"`{self}` is computed, and only an input can be sliced; slice its weight instead")
        argument = self.node.argument
        view = self.node.view.indexed(key, argument.shape, self.node.label)
        return replace(self, node=self.recorder.load(argument, view).node)

    def to(self, dtype: object) -> "Tensor":
        wanted = as_dtype(dtype, f"`{self}`.to")
        if wanted is UINT8 or (self.is_sum and wanted.is_fp8):
            advice = "use gw.packbits for a mask" if wanted is UINT8 else "a sum is fp32, fp16 or bf16"
            raise ProgramError(f"`{self}`.to: {wanted} is not supported here; {advice}")
        if self.is_sum:
            return replace(self, sum_type=wanted)
        value = self.recorder.node_of(replace(self, transposed=False), ".to")
        if isinstance(value, Operand | Cast) and value.dtype is wanted:
            return replace(self, keeps_type=True)
        return replace(self, node=self.recorder.add(Cast(value.shape, value, wanted)))

    def sum(self, axis: int | None = None, **others: object) -> "Tensor":
        rank = len(self.recorder.node_of(self, ".sum").shape)
        if others:
            raise ProgramError(f"`{self}`.sum takes no {', '.join(others)}; give it only an axis, as in .sum(-1)")
        if not isinstance(axis, int) or axis not in (-1, -2, rank - 1, rank - 2) or not -rank <= axis < rank:
            raise ProgramError(f"`{self}`.sum: axis is {axis!r}; only one of the last two axes can be summed")
        return replace(self, reduction="row_sums" if axis in (-1, rank - 1) else "column_sums")

    def __matmul__(self, other: object) -> "Tensor":
        left = self.recorder.node_of(self, "@")
        if not (isinstance(other, Tensor) and isinstance(other.node, Operand)):
            self.recorder.node_of(replace(other, transposed=False) if isinstance(other, Tensor) else other, "@")
            raise ProgramError(
                f"the right operand of @ is `{other}`; it must be an input, perhaps transposed or sliced, "
                "never computed"
            )
        self.recorder.node_of(other, "@")
        right = other.node
        shape = _product_shape(left, right)
        if not isinstance(left, Operand | Cast):
            left = self.recorder.add(Cast(left.shape, left, right.dtype))
        _check_types(left, right)
        weight = self.recorder.add(Weight(swap_last(right.shape), right.argument, right.view.transposed()))
        return Tensor(self.recorder, self.recorder.add(Matmul(shape, left, weight)))

    def __rmatmul__(self, other: object) -> NoReturn:
        raise ProgramError(f"the left operand of @ is a {type(other).__name__}; pass an array as an argument")

    def _apply(self, op: ops.Op, operands: Sequence[object]) -> "Tensor":
        nodes = tuple(self.recorder.node_of(operand, op.name) for operand in operands)
        try:
            shape = np.broadcast_shapes(*(node.shape for node in nodes))
        except ValueError:
            shapes = " and ".join(f"`{formula(node)}` of shape {node.shape}" for node in nodes if node.shape)
            raise ProgramError(f"{op.name}: {shapes} do not broadcast") from None
        return Tensor(self.recorder, self.recorder.add(Apply(shape, op, nodes)))

    def __neg__(self) -> "Tensor":
        return self._apply(ops.negative, (self,))

    def __pos__(self) -> "Tensor":
        return self

    __add__, __radd__ = _operator(ops.add), _operator(ops.add, reflected=True)
    __sub__, __rsub__ = _operator(ops.subtract), _operator(ops.subtract, reflected=True)
    __mul__, __rmul__ = _operator(ops.multiply), _operator(ops.multiply, reflected=True)
    __truediv__, __rtruediv__ = _operator(ops.divide), _operator(ops.divide, reflected=True)
    __lt__, __le__ = _operator(ops.less), _operator(ops.less_equal)
    __gt__, __ge__ = _operator(ops.greater), _operator(ops.greater_equal)
    __eq__, __ne__ = _operator(ops.equal), _operator(ops.not_equal)

    __bool__ = _refusal("`if`, `and`, `or` or `not`", "its value is not known yet, so use gw.where")
    __float__ = __int__ = __index__ = _refusal("conversion to a Python number", "write a literal there")
    __pow__ = __rpow__ = _refusal("**", "multiply it out, or use gw.exp")
    __abs__ = _refusal("abs", "use gw.maximum(x, -x)")
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _refusal("// or %", _OPERATIONS)
    __and__ = __or__ = __xor__ = __invert__ = _refusal("a bitwise operator", "comparisons give 0 or 1, so use *")
    __rand__ = __ror__ = __rxor__ = __lshift__ = __rshift__ = __and__
    __round__ = _refusal("round", "use .to for a narrower type")
    __setitem__ = _refusal("assignment", "return the new value")
    __iter__ = __len__ = _refusal("iteration or len", "use .shape and constant indices")
    __array__ = __array_function__ = _refusal("a NumPy function", _OPERATIONS)

    @classmethod
    def __torch_function__(cls, function: Any, *_: object, **__: object) -> NoReturn:
        raise ProgramError(f"PyTorch's {function.__name__} is not supported on a traced value; {_OPERATIONS}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ProgramError(f".{name} is not supported on the traced value `{self}`; {_OPERATIONS}")


class _WatchedShape(Sequence[int]):
    """A shape that notes which sizes are read: the trace then holds only for those sizes."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __len__(self) -> int:
        return len(self._tensor.node.shape)

    @overload
    def __getitem__(self, axis: int) -> int: ...
    @overload
    def __getitem__(self, axis: slice) -> Shape: ...
    def __getitem__(self, axis: int | slice) -> int | Shape:
        if isinstance(axis, slice):
            return tuple(self[each] for each in range(len(self))[axis])
        node, recorder = self._tensor.node, self._tensor.recorder
        recorder.node_of(self._tensor, ".shape")
        size = node.shape[axis]
        if isinstance(node, Operand):
            if (source := node.view.axes[axis].source) is not None:
                recorder.inspected.add((node.argument, source))
        elif axis not in (-1, len(self) - 1):
            raise ProgramError(f"the leading sizes of `{self._tensor}` are run-time values; read an input's shape")
        return size

    def __iter__(self) -> Iterator[int]:
        return iter(self[:])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self[:] == tuple(other)

    def __repr__(self) -> str:
        return repr(self[:])


def _product_shape(left: Node, right: Operand) -> Shape:
    def refuse(reason: str) -> NoReturn:
        raise ProgramError(
            f"`{formula(left)}` of shape {left.shape} @ `{right.label}` of shape {right.shape}: {reason}"
        )

    if len(right.shape) < 2:
        refuse("a weight needs two axes; for one column write w[:, None]")
    if len(left.shape) < (1 if len(right.shape) == 2 else 2):
        refuse("the left operand needs another axis")
    if left.width != right.shape[-2]:
        hint = "; is a .T missing or extra?" if left.width == right.shape[-1] else ""
        refuse(f"the inner sizes {left.width} and {right.shape[-2]} differ{hint}")
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        refuse("the batch axes do not broadcast")
    return (*batch, *left.shape[-2:-1], right.width)


def _check_types(left: Operand | Cast, right: Operand) -> None:
    if right.dtype is FP32:
        raise ProgramError(f"the weight `{right.argument.name}` is fp32; convert it to fp16, bf16, e4m3 or e5m2")
    if left.dtype is not right.dtype and not (left.dtype.is_fp8 and right.dtype.is_fp8):
        raise ProgramError(
            f"`{formula(left)}` is {left.dtype} and `{right.argument.name}` is {right.dtype}; a matmul's inputs "
            f"share one 16-bit type or are both FP8, so convert the left one with .to({right.dtype.name!r})"
        )
