"""What the traced values of one trace share."""

import numbers
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from types import FrameType
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from gemmweave.errors import ProgramError, UnsupportedError
from gemmweave.frontend.answers import is_torch_type, type_name
from gemmweave.frontend.guards import Watcher
from gemmweave.frontend.reads import identity_questions
from gemmweave.ir import ops
from gemmweave.ir.check import check_shapes
from gemmweave.ir.dtypes import DType
from gemmweave.ir.nodes import Constant, Contract, Load, Node
from gemmweave.ir.scaling import Rescaled
from gemmweave.ir.shapes import ArgumentAxis, Dim, Shapes, Size, concrete
from gemmweave.ir.spec import Shape
from gemmweave.transforms.arguments import specializing
from gemmweave.transforms.rewrite import rewrite_nodes

MOST_OPERATIONS = 10_000  # so that a training loop which is fused by mistake ends in seconds


class Spelling(Protocol):
    """What PyTorch's and NumPy's names mean: frontend/calls.py, which is built on the traced values."""

    def method(self, tensor: Any, name: str) -> Callable[..., Any]: ...
    def pytorch(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...
    def numpy(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...


class Caller(NamedTuple):
    """What a trace may ask about the arrays' library."""

    autocast: Callable[[], DType | None] = lambda: None  # the type that it rounds to now, if it is on
    dialect: str = ""  # "torch" or "numpy", where their methods differ. Specs have none
    trains: bool = False  # its autograd is on, so the trace can tell where the function turns that off


class Recorder:
    """What one trace knows about its arguments, and what the function has asked about them."""

    def __init__(self, shapes: Shapes, spelling: Spelling, caller: Caller, torch_types: bool) -> None:
        self.shapes = shapes  # in the call that is traced
        self.spelling, self._caller = spelling, caller
        self.asked_for_autocast = self.asked_for_dialect = False
        self.watcher = Watcher(self._refuse_identity_questions)
        self._operations = 0
        self.first_matmul: Contract | None = None
        self.read_axes: set[ArgumentAxis] = set()  # those whose size was read
        self.typed: set[int] = set()  # the numbers whose Python type was read, by their index
        self.pinned: set[int] = set()  # the numbers whose value was read
        self.torch_types = torch_types  # whether `.dtype` gives PyTorch's own objects
        self.gave_type_names = False
        self.zeroed_ends: set[Node] = set()  # of the groups past which results are made zero
        self.takes_gradient = False  # then no size that stays a run-time one may be 1
        self.changed_grad_mode, self._grad_mode = False, _grad_mode()

    def checked(self, node: Node) -> Node:
        """Raises at once if the node's inputs do not go together, so that the traceback shows the user's line."""
        check_shapes(node, self.shapes)
        self._operations += 1
        if self._operations > MOST_OPERATIONS:
            raise UnsupportedError(
                f"the function has more than {MOST_OPERATIONS} operations, since its loops are unrolled; "
                "fuse the loop's body, and call that in the loop"
            )
        self.changed_grad_mode |= _grad_mode() != self._grad_mode
        if isinstance(node, Contract):
            self.first_matmul = self.first_matmul or node
            left, right = node.factors
            self._read_beside_a_constant([left.shape[-1], right.shape[-2]])
        elif not isinstance(node, Rescaled):
            for sizes in zip_longest(*(reversed(each.shape) for each in node.inputs), fillvalue=1):
                self._read_beside_a_constant(sizes)
        return node

    def _read_beside_a_constant(self, sizes: Sequence[Size]) -> None:
        """A size that must match a constant is one too. So a slice of the result knows which operands broadcast."""
        if any(isinstance(size, int) and size != 1 for size in sizes):
            for size in sizes:
                self.read_size(size)

    def fixed(self, node: Node, axes: Iterable[int]) -> Node:
        """The same value, with constants for the sizes of these axes."""
        for axis in axes:
            self.read_size(node.shape[axis])
        return rewrite_nodes([node], specializing(self.read_axes, self.shapes))[node]

    @property
    def stops_gradients(self) -> bool:
        """Whether the function may have computed something under `torch.no_grad`, which a graph does not show."""
        return self.changed_grad_mode or self.watcher.has_seen(_is_grad_mode)

    def autocast(self) -> DType | None:
        self.asked_for_autocast = True
        return self._caller.autocast()

    def dialect(self) -> str:
        self.asked_for_dialect = True
        return self._caller.dialect

    def node_of(self, value: Any, use: str) -> Node:
        """The node of a value that goes on into `use`."""
        if not isinstance(value, ops.Symbolic):
            if isinstance(value, numbers.Real | np.bool_) or is_host_number(value):
                try:
                    return Constant(float(value))
                except OverflowError:
                    raise ProgramError(f"{use} got a number that is too large for a float") from None
            advice = advice_for_several(value) or "use a number, or pass the array as an argument of the function"
            raise ProgramError(f"{use} got a {type(value).__name__}; {advice}")
        traced: Any = value
        if traced.recorder is not self:
            raise ProgramError(f"{use} got a value kept from another trace; pass it as an argument")
        return cast(Node, traced.node)

    def shape_now(self, node: Node) -> Shape:
        """The node's shape in the call that is traced. Nothing may be built on it that another shape would break."""
        return concrete(node.shape, self.shapes)

    def read_size(self, size: Size) -> int:
        """The size's value in this call. The trace then holds only for calls in which it is the same."""
        if isinstance(size, Dim):
            self.read_axes |= size.sources
        return concrete((size,), self.shapes)[0]

    def type_for_user(self, dtype: DType) -> Any:
        """Only PyTorch's own object makes `x.dtype is torch.float16` true, so code that names one gets those."""
        if self.torch_types or self.watcher.has_seen(is_torch_type):
            return getattr(sys.modules["torch"], dtype.long_name)
        self.gave_type_names = True
        return type_name(dtype)

    def _refuse_identity_questions(self, frame: FrameType) -> None:
        for names in identity_questions(frame.f_code):
            values = [frame.f_locals.get(name) for name in names]
            traced: list[Any] = [each for each in values if issubclass(type(each), ops.Symbolic)]
            if len(names) == len(traced) == 1:
                raise ProgramError(f"type({names[0]}) is not known while a function is traced; use isinstance")
            if len({each.made.argument for each in traced if isinstance(each.made, Load)}) == 2:
                raise ProgramError(f"`{' is '.join(names)}` is not known while a function is traced; pass a bool")


def advice_for_several(value: Any) -> str | None:
    """What to do with a list or a tuple that stands where one array should. None for any other value."""
    if not isinstance(value, tuple | list):
        return None
    members: list[Any] = [each for each in value if isinstance(each, ops.Symbolic)]
    if not any(each.node.shape for each in members):
        return "pass an array with these numbers as an argument of the fused function"
    if len(members) == 2 and members[0].node.dtype.is_fp8:
        return "for gw.quantize's codes and scales, write gw.dequantize(codes, scales, block)"
    return "give one of its arrays, as gw.topk(scores, k)[1] gives the ids"


def _grad_mode() -> bool:
    torch = sys.modules.get("torch")
    return torch is None or bool(torch.is_grad_enabled())


def _is_grad_mode(value: Any) -> bool:
    return issubclass(type(value), type) and value.__module__ == "torch.autograd.grad_mode"


def is_host_number(value: Any) -> bool:
    """Whether it is an array without axes whose value can be guarded, such as one of an encoding's frequencies."""
    is_on_host = type(value) is np.ndarray or (getattr(value, "is_cpu", False) and not value.requires_grad)
    return bool(is_on_host and value.ndim == 0)
