"""The arrays and numbers that a fused function sees while it is traced."""

import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self, cast

import numpy as np

from gemmweave.errors import ProgramError
from gemmweave.frontend.answers import OwnDevice, TypeName, WatchedShape, is_array_class
from gemmweave.frontend.codes import is_dequantized, product_of_codes
from gemmweave.frontend.recorder import Recorder, advice_for_several
from gemmweave.frontend.types import eager_type, has_own_type, integer_type
from gemmweave.ir import nodes, ops
from gemmweave.ir.check import check_factors
from gemmweave.ir.dtypes import BF16, E8M0, FP32, UINT8, DType, as_dtype
from gemmweave.ir.formula import formula
from gemmweave.ir.nodes import Apply, Cast, Load, Node, Scalar, transposed
from gemmweave.ir.shaping import Viewed
from gemmweave.ir.views import View
from gemmweave.transforms.views import viewed


def _spelled(name: str, reflected: bool = False) -> Callable[..., Any]:
    """An operator that is PyTorch's function of this name."""

    def call(self: "Tensor", *other: object) -> Any:
        return self.recorder.spelling.pytorch(name, (*other, self) if reflected else (self, *other), {})

    return call


def _in_place(op: ops.Op) -> Callable[["Tensor", object], Any]:
    return lambda self, other: self.overwrite(self._apply(op, (self, other)))


def _refusal(what: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(self: "Tensor", *_: object, **__: object) -> NoReturn:
        raise ProgramError(f"{what} is not supported on the traced value `{self}`; {advice}")

    return refuse


def _needs_the_value(what: str, advice: str) -> Callable[..., NoReturn]:
    """jax.jit turns a Python int or bool into an array without axes, before gemmweave sees it."""

    def refuse(self: "Tensor") -> NoReturn:
        may_be_jitted = isinstance(self.node, Load) and not self.node.shape and "jax" in sys.modules
        _refusal(what, f"{advice}, or under jax.jit list it in static_argnums" if may_be_jitted else advice)(self)

    return refuse


OPERATIONS = "gemmweave's docs/python.md lists what a fused function may use"
NOT_FOR_JAX = "JAX's functions cannot take a traced value; use gemmweave's or NumPy's, such as gw.gelu or np.tanh"
_MIRRORED = {"less": "greater", "less_equal": "greater_equal", "equal": "equal", "not_equal": "not_equal"}
_MIRRORED |= {mirror: name for name, mirror in _MIRRORED.items()}


class Selector:
    """An index that is no constant, as the groups of frontend/routing.py are."""

    def select(self, table: "Tensor") -> "Tensor":
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class Tensor(ops.Symbolic):
    """A traced array. As in PyTorch, its views share its memory, and see what `+=` does to it."""

    recorder: Recorder
    made: Node  # its value before any write
    # The writes to its memory, each as the `made` of the view that was written, and that view's new value.
    writes: list[tuple[Node, Node | None]] = field(default_factory=list)
    seen: int = 0  # how many of those `made` has already
    cast_to: DType | None = None  # after a `.to` that rounds here, but would return the same tensor in PyTorch
    is_transposed: bool = False  # it is the `.T` of a computed value
    # These say how it is returned.
    order: str = "row"
    keeps_type: bool = False  # an input after a `.to` that changed nothing

    def __repr__(self) -> str:
        return formula(self.node)

    @property
    def node(self) -> Node:
        """The tensor's value now."""
        value = self._stored()
        if self.cast_to and not (isinstance(value, Cast) and value.dtype is self.cast_to):
            value = Cast(value, self.cast_to)
        return transposed(value) if self.is_transposed else value

    @property
    def untransposed(self) -> "Tensor":
        """The view of the tensor's memory that has the rows and columns as they were computed."""
        return self.alias(is_transposed=False)

    def _stored(self) -> Node:
        for written, value in reversed(self.writes[self.seen :]):
            if written is self.made and value:
                return value
            if _overlap(written, self.made):
                raise ProgramError(
                    f"`{formula(self.made)}` is used after `{formula(written)}` was changed in place, in another "
                    "shape; write h = h + ... there, and not h += ..."
                )
        return self.made

    def alias(self, **changes: Any) -> Self:
        """Another name for the same memory."""
        return type(self)(**vars(self) | changes)

    def rearranged(self, node: Node) -> "Tensor":
        """The view of the tensor's memory that holds this value now."""
        return Tensor(self.recorder, node, self.writes, seen=len(self.writes), keeps_type=self.keeps_type)

    def seen_as(self, view: View) -> "Tensor":
        if self.node.dtype is UINT8 and not isinstance(self.node, Load):
            raise ProgramError("packbits can only be returned, but here it goes on into a view")
        for axis in view.cut_axes:
            self.recorder.read_size(self.node.shape[axis])
        return self.rearranged(viewed(self.node, view) if isinstance(self.node, Load) else Viewed(self.node, view))

    def overwrite(self, result: "Tensor") -> "Tensor":
        before, after = (self.recorder.shape_now(each.node) for each in (self, result))
        if after != before:  # the result does not fit, so only the new name is of use
            for size in (*self.node.shape, *result.node.shape):
                self.recorder.read_size(size)
            self.writes.append((self.made, None))
            return result
        if isinstance(self.untransposed.node, Cast) or self.node.dtype is not FP32:
            result = result.to(self.node.dtype)
        self.writes.append((self.made, transposed(result.node) if self.is_transposed else result.node))
        return self

    # Questions.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this. To claim a library's class would crash its C code, so that question is refused."""
        watcher, caller = self.recorder.watcher, sys._getframe(1)
        is_asked = not {"isinstance", "__class__"}.isdisjoint(caller.f_code.co_names)  # and not by PyTorch's C code
        if is_asked and watcher.watches(caller) and watcher.has_seen(is_array_class):
            if caller.f_globals.get("__name__", "").startswith("jax."):
                raise ProgramError(NOT_FOR_JAX)
            raise ProgramError(f"the class of `{self}` is not known while it is traced; ask `is None`, or pass a bool")
        return type(self)

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def shape(self) -> Sequence[int]:
        if self.node.dtype is UINT8 and not isinstance(self.node, Load):
            raise ProgramError("packbits can only be returned, but here it goes on into .shape")
        return WatchedShape(self.node.shape, self.recorder.read_size)

    @property
    def dtype(self) -> Any:
        return self.recorder.type_for_user(self.node.dtype)

    @property
    def device(self) -> OwnDevice:
        return OwnDevice()

    # Operations.

    @property
    def T(self) -> "Tensor":
        if self.ndim < 2:
            return self
        if isinstance(self.node, Load):
            return self.alias(made=transposed(self.node))
        # As in NumPy, the elements stay where they are.
        return self.alias(is_transposed=not self.is_transposed, order="row" if self.order == "col" else "col")

    mT = T

    def __getitem__(self, key: object) -> "Tensor":
        items = key if isinstance(key, tuple) else (key,)
        if items and issubclass(type(items[0]), Selector):
            return cast(Selector, items[0]).select(self[(slice(None), *items[1:])])
        if any(type(each) is Tensor for each in items):
            raise ProgramError(
                f"`{self}` is indexed by an array; index it before the call, or select with gw.where. To choose "
                "experts, index it with gw.route(ids, experts)"
            )
        return self.seen_as(View.of(key, self.recorder.shape_now(self.node), name=self))

    def __len__(self) -> int:
        if not self.node.shape:
            raise TypeError(f"`{self}` has no axes, and so no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return iter([self[index] for index in range(len(self))])

    def to(self, *args: Any, non_blocking: bool = False, **kwargs: Any) -> "Tensor":
        """Takes a type, or a value that has it. PyTorch's code may also name the device that it is on already."""
        given = [each for each in (*args, *kwargs.values()) if type(each) is not OwnDevice]
        if len(given) > 1 or kwargs.keys() - {"dtype", "other", "device"}:
            raise ProgramError(f"`{self}`.to takes only a type, and the device of a traced value")
        return self._rounded(*given) if given else self

    def _rounded(self, dtype: object) -> "Tensor":
        dtype = eager_type(dtype.node) if isinstance(dtype, Tensor) else dtype
        wanted, value = as_dtype(dtype, ".to"), self.untransposed.node
        if wanted is UINT8:
            raise ProgramError(f"`{self}`.to: {wanted} is not supported here; use gw.packbits for a mask")
        if wanted is E8M0 and value.dtype is not E8M0:
            raise ProgramError(f"`{self}`.to: e8m0 can only be read; gw.quantize(power_of_two=True) gives such scales")
        if has_own_type(value):
            if value.dtype is wanted:
                return self.alias(keeps_type=True)
        elif wanted is eager_type(value) or (isinstance(dtype, TypeName) and wanted is FP32):
            return self.alias(cast_to=wanted)
        return self.alias(made=Cast(value, wanted), writes=[], seen=0, cast_to=None)

    def __matmul__(self, other: Any) -> "Tensor":
        check_factors(self.node, self.recorder.node_of(other, "@"), self.recorder.shapes)
        if integer_type(other.node) and integer_type(self.node):
            raise ProgramError(f"the product of the integers `{self}` and `{other}` would not be exact; write .float()")
        if is_dequantized(other.node) or (is_dequantized(self.node) and eager_type(other.node).is_fp8):
            return self._times_codes(other)
        # A computed value is fp32 already, so to say so, as `.to(h.dtype)` does, settles nothing.
        value = self.untransposed.node
        is_typed = has_own_type(value) and not (isinstance(value, Cast) and value.dtype is FP32)
        types = value.dtype if is_typed else None, eager_type(other.node)
        left, right = _autocast(*types, self.recorder) if FP32 in types else types
        if left and left is not right and right.size == 2 and (left.size == 2 or left is FP32):
            raise ProgramError(
                f"`{self}` is {left} and `{_weight_name(other)}` is {right}; "
                f"convert the left one with .to({right.name!r})"
            )
        if left and left is not FP32 and right is FP32:
            raise ProgramError(
                f"the weight `{_weight_name(other)}` is fp32, and `{self}` is {left}; convert the weight with "
                f".to({left.name!r}) or by autocast, or else the left one with .float()"
            )
        product = nodes.matmul(self.to(left or right).node, other.to(right).node)
        return Tensor(self.recorder, self.recorder.checked(product))

    def _times_codes(self, other: "Tensor") -> "Tensor":
        """The product where an operand is dequantised. Unless both are FP8, the weight takes the left one's type."""
        if is_dequantized(self.node) or (has_own_type(self.node) and self.node.dtype.is_fp8):
            right = other.node if is_dequantized(other.node) else other.to(eager_type(other.node)).node
            return Tensor(self.recorder, product_of_codes(self.node, right, self.recorder))
        dtype = eager_type(self.node)
        dtype = BF16 if dtype.is_fp8 else self.recorder.autocast() or FP32 if dtype is FP32 else dtype
        return Tensor(self.recorder, self.recorder.checked(nodes.matmul(self.to(dtype).node, other.to(dtype).node)))

    def __rmatmul__(self, other: object) -> NoReturn:
        advice = advice_for_several(other) or "pass an array as an argument"
        raise ProgramError(f"the left operand of @ is a {type(other).__name__}; {advice}")

    def _apply(self, op: ops.Op, operands: Sequence[object]) -> "Tensor":
        node = self.recorder.checked(Apply(op, tuple(self.recorder.node_of(each, op.name) for each in operands)))
        if all(isinstance(each, Number) or not isinstance(each, Tensor) for each in operands):
            return Number(self.recorder, node, example=_example(op, operands))
        return Tensor(self.recorder, node)

    def __pos__(self) -> "Tensor":
        return self

    __iadd__, __isub__ = _in_place(ops.add), _in_place(ops.subtract)
    __imul__, __itruediv__ = _in_place(ops.multiply), _in_place(ops.divide)
    __eq__, __ne__ = ops.as_method(ops.equal), ops.as_method(ops.not_equal)

    __pow__, __rpow__, __ipow__ = _spelled("pow"), _spelled("pow", reflected=True), _spelled("pow_")
    __and__ = __rand__ = _spelled("bitwise_and")
    __or__ = __ror__ = _spelled("bitwise_or")
    __xor__ = __rxor__ = _spelled("bitwise_xor")
    __iand__, __ior__, __ixor__ = _spelled("bitwise_and_"), _spelled("bitwise_or_"), _spelled("bitwise_xor_")
    __abs__, __invert__ = _spelled("abs"), _spelled("bitwise_not")

    __bool__ = _needs_the_value("`if`, `and`, `or` or `not`", "its value is not known yet, so use gw.where")
    __float__ = __int__ = __index__ = _needs_the_value("conversion to a Python number", "write a literal there")
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _refusal("// or %", OPERATIONS)
    __lshift__ = __rshift__ = _refusal("a shift", "multiply by a power of two")
    __round__ = _refusal("round", "use .to for a narrower type")
    __setitem__ = _refusal("assignment", "return the new value")
    __array__ = _refusal("conversion to a NumPy array", OPERATIONS)

    # PyTorch's and NumPy's functions and methods.

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        # Python turns `2 < h` into `h > 2`, and tunings are stored under that. NumPy may pass its number as an array.
        if name in _MIRRORED and isinstance(operands[0], np.generic | np.ndarray):
            name, operands = _MIRRORED[name], operands[::-1]
        return self.recorder.spelling.numpy(name, operands, options)

    def __array_function__(self, function: Any, _: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.recorder.spelling.numpy(function.__name__, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, _: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        given = (*args, *(kwargs or {}).values())
        flat = (each for arg in given for each in (arg if type(arg) in (list, tuple) else [arg]))
        recorder = next(each.recorder for each in flat if issubclass(type(each), Tensor))
        return recorder.spelling.pytorch(function.__name__, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.recorder.spelling.method(self, name)


def _weight_name(right: Tensor) -> str:
    return str(right).removesuffix(".T")


def _autocast(left: DType | None, right: DType, recorder: Recorder) -> tuple[DType | None, DType]:
    """The types of a matmul's operands, once autocast has rounded those in fp32."""
    narrow = recorder.autocast() or FP32
    return narrow if left is FP32 else left, narrow if right is FP32 else right


def _on_integers(function: Callable[[int, int], Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    def compute(self: "Number", other: object) -> Any:
        examples = (self.example, other.example if isinstance(other, Number) else other)
        if all(not isinstance(each, Tensor) and isinstance(each, numbers.Integral) for each in examples):
            return function(operator.index(self), operator.index(cast(int, other)))
        return otherwise(self, other)

    return compute


@dataclass(eq=False, repr=False)
class Number(Tensor):
    """A traced Python number. It stays a run-time scalar, unless it is an integer used as a size or an index."""

    example: Any = math.nan  # its value in this call. Of a float, only the type is ever used

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if not self.recorder.watcher.watches(sys._getframe(1)):
            return Number
        self.recorder.typed |= self._arguments()
        return type(self.example)

    def _arguments(self) -> set[int]:
        return {node.index for node in nodes.ancestors([self.node]) if isinstance(node, Scalar)}

    def overwrite(self, result: Tensor) -> Tensor:
        return result  # Python's numbers never change

    def __index__(self) -> int:  # type: ignore[override]
        if not isinstance(self.example, numbers.Integral):
            raise ProgramError(f"`{self}` is a run-time number and no int, so it cannot be a size, an index or a count")
        self.recorder.pinned |= self._arguments()
        return int(self.example)

    __floordiv__ = _on_integers(operator.floordiv, Tensor.__floordiv__)
    __mod__ = _on_integers(operator.mod, Tensor.__mod__)
    __rfloordiv__ = _on_integers(lambda a, b: b // a, Tensor.__floordiv__)
    __rmod__ = _on_integers(lambda a, b: b % a, Tensor.__mod__)

    def __getattr__(self, name: str) -> Any:
        """NumPy's numbers have a shape, and Python's have none."""
        if name not in ("shape", "ndim", "dtype"):
            return super().__getattr__(name)
        self.recorder.typed |= self._arguments()
        return getattr(self.example, name)

    shape = ndim = dtype = property()  # without a getter, so that __getattr__ answers


def _example(op: ops.Op, operands: Sequence[object]) -> Any:
    """What Python would compute from these numbers, wherever that may be an int."""
    examples = [each.example if isinstance(each, Number) else each for each in operands]
    return op.numpy(*examples) if op in (ops.add, ops.subtract, ops.multiply, ops.negative) else math.nan


def _overlap(first: Node, second: Node) -> bool:
    """Whether two views of one memory have an element in common."""
    if isinstance(first, Load) and isinstance(second, Load):
        return first.view.meets(second.view)
    if isinstance(first, Viewed) and isinstance(second, Viewed) and first.value is second.value:
        return first.view.meets(second.view)
    return True
