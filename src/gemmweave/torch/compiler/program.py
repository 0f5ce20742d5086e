"""A run as a fused function, with the tensors that it takes."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

import gemmweave as gw
from gemmweave.api.stored import store, stored_function
from gemmweave.api.traces import lists, remember
from gemmweave.api.training import Saved
from gemmweave.ir.dtypes import as_dtype
from gemmweave.torch.compiler.actions import Kept, Kind, same
from gemmweave.torch.compiler.axes import Order, Rows, equal, row_count, rows_of, sizes_of
from gemmweave.torch.compiler.effects import example, symbol
from gemmweave.torch.compiler.precision import is_fp32, precision_options
from gemmweave.torch.compiler.runs import Run
from gemmweave.torch.operator import hint_of

_functions: Callable[[str], list[gw.Fused]] = lists()  # by their lines, so that like layers share their traces


class Value(NamedTuple):
    """The result of an earlier line."""

    place: int


class Input(NamedTuple):
    """A tensor or a number from outside a run, and the array that the run takes it as."""

    node: Node
    dtype: Any
    shape: tuple[int, ...]  # after the axes of its rows
    rows: Rows = Rows.ONE
    order: Order | None = None  # of its axes, once it has as many as its user
    kept: Kept | None = None  # then it is the mask of the node, which is a dropout
    keeps_strides: bool = False  # the kernels read it at any, so it is not made contiguous


class Compilation(NamedTuple):
    """A function to compile, and the arguments to compile it for."""

    function: Any
    specs: list[Any]


class Program:
    """Its lines refer to nothing in PyTorch's graph. It raises a gw.Error if the language has no such function."""

    def __init__(self, run: Run, options: Mapping[str, Any]) -> None:
        self.run, self._values = run, dict[Node, Value]()
        self._inputs: dict[Input, Value] = {}
        self._lines: list[tuple[Callable[..., Any] | None, tuple[Any, ...]]] = []
        for node, action in run.actions.items():
            operands = [self._operand(node, each, at) for at, each in enumerate(action.operands)]
            if action.kind is Kind.ELEMENTWISE and example(node).dtype is torch.bool:
                operands = [self._compared(*pair, action.nodes) for pair in zip(operands, action.operands, strict=True)]
            if action.kind is Kind.MATMUL and is_fp32(node, action) and action.nodes[0] in run.actions:
                operands[0] = self._rounded(operands[0], node)  # it may have been widened from 16 bits
            value = self._line(action.function, *operands)
            self._values[node] = self._rounded(value, node) if self._is_rounded(node) else value
        self._results = [self._rounded(self._values[node], node) for node in run.outputs]

        self.inputs, first = list(self._inputs), next(iter(run.actions))
        self.device, self.row_count = example(first).device, row_count(first, run.orders[first])
        asked = precision_options({node: run.actions[node] for node in run.matmuls})
        function, specs = self._function({**asked, **options}), self._specs()
        self.text = store(function, function._traces.find(specs))
        self.stored = stored_function(self.text)
        trains = any(example(each).requires_grad for each in run.outputs)
        self.wanted = tuple(slot for slot in self.stored.arrays if trains and self._requires_grad(self.inputs[slot]))
        self.step = self.stored._step(self.stored.trace, self.wanted, specs) if self.wanted else None
        passes = self.step.passes(specs, Saved.KEEPS) if self.step else []
        self.passes = [Compilation(each.function, given) for each, given in passes] or [Compilation(self.stored, specs)]

    @property
    def saved(self) -> list[Node]:
        """The tensors of PyTorch's graph that the backward pass may read."""
        if not self.step:
            return []
        inputs = (self.inputs[slot] for slot in self.step.needed_later)
        results = (node for place, node in enumerate(self.run.outputs) if place in self.step.forward.targets)
        return [*(each.node for each in inputs if not each.kept), *results]

    def _function(self, options: Mapping[str, Any]) -> gw.Fused:
        lines, results = self._lines, self._results

        def run(*x: Any) -> tuple[Any, ...]:
            values, arguments = list[Any](), iter(x)
            for function, operands in lines:
                given = (values[each.place] if isinstance(each, Value) else each for each in operands)
                values.append(function(*given) if function else next(arguments))
            return tuple(values[each.place] for each in results)

        named = [(getattr(each, "name", None) or getattr(each, "__name__", ""), rest) for each, rest in lines]
        text = repr((named, results, sorted(options.items())))
        run.__name__ = f"run_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        known = _functions(text)
        return known[0] if known else remember(known, gw.fuse(run, **options))

    def _specs(self) -> list[Any]:
        """The inputs, at the sizes of this call. With one that has a row for each batch, all have an axis for those."""
        counts = [row_count(each.node, each.order or ()) for each in self.inputs if each.rows is Rows.BY_BATCH]
        if not all(equal([each], counts[:1]) for each in counts):
            raise gw.UnsupportedError("its operands divide the rows into batches in different ways")
        rows, batches = hint_of(self.row_count), hint_of(counts[0]) if counts else None
        if batches == 0:
            raise gw.UnsupportedError("it has no batches")
        whole = (batches, rows // batches) if batches else (rows,)
        leading = {Rows.ALL: whole, Rows.BY_BATCH: (batches, 1), Rows.ONE: ()}
        return [gw.Spec((*leading[each.rows], *each.shape), each.dtype) for each in self.inputs]

    @staticmethod
    def _requires_grad(given: Input) -> bool:
        return not given.kept and example(given.node) is not None and example(given.node).requires_grad

    def _line(self, function: Callable[..., Any] | None, *operands: Any) -> Value:
        if function is same:
            return Value(*operands[0])
        self._lines.append((function, operands))
        return Value(len(self._lines) - 1)

    def _rounded(self, value: Value, node: Node) -> Value:
        return self._line(_to, value, str(example(node).dtype).removeprefix("torch."))

    def _compared(self, value: Any, operand: Any, tensors: Sequence[Node]) -> Any:
        """PyTorch rounds a single number to the type of the tensor that it is compared with."""
        tensor = next((each for each in tensors if example(each).ndim and example(each).is_floating_point()), None)
        if tensor is None or (example(operand) is not None and example(operand).ndim):
            return value
        if isinstance(value, Value):
            return self._rounded(value, tensor)
        return float(as_dtype(example(tensor).dtype).round(np.asarray(float(value))))

    def _is_rounded(self, node: Node) -> bool:
        """PyTorch rounds every value. Here a written cast does, and what is compared or may go through memory."""
        actions, dtype = self.run.actions, example(node).dtype
        readers = [each for each, action in actions.items() if node in action.nodes]
        kinds = [actions[each].kind for each in readers]
        is_shared = Kind.MATMUL in kinds and len(kinds) > 1
        is_logical = any(example(each).dtype is torch.bool for each in (node, *readers))
        rounds = actions[node].kind is Kind.CAST or Kind.NORM in kinds or is_shared or is_logical
        return rounds and dtype is not torch.float32

    def _operand(self, user: Node, operand: Any, place: int) -> Any:
        action, order = self.run.actions[user], self.run.orders[user]
        if isinstance(operand, Kept):
            return self._input(Input(user, torch.bool, _channels(user, order), Rows.ALL, kept=operand))
        if not isinstance(operand, Node):
            return operand
        if symbol(operand) is not None:
            return self._input(Input(operand, torch.float32, ()))
        is_flowing, tensor = place == 0 or not action.has_parameters, example(operand)
        if is_flowing and operand in self.run.actions:
            return self._values[operand]
        follows_autocast = action.kind is Kind.MATMUL and place < 2 and not action.is_scaled
        dtype = example(user).dtype if follows_autocast else tensor.dtype
        if is_flowing:
            rows = Rows.ALL if action.axis is not None else rows_of(operand, user, order)
            assert rows
            return self._input(Input(operand, dtype, _channels(operand, order), rows, order))
        if action.kind is Kind.REDUCTION:  # labels
            return self._input(Input(operand, dtype, (), Rows.ALL, order=(0,)))
        if action.has_row_scales_at(place):
            return self._input(Input(operand, dtype, _channels(operand, order), Rows.ALL, order, keeps_strides=True))
        sizes = tensor.shape if action.is_grouped else tensor.shape[:2]  # a convolution's has more axes
        return self._input(Input(operand, dtype, tuple(map(int, sizes))))

    def _input(self, given: Input) -> Value:
        return self._inputs.get(given) or self._inputs.setdefault(given, self._line(None))


def _channels(node: Node, order: Order) -> tuple[int]:
    return (int(sizes_of(node, order)[-1]),)


def _to(x: Any, dtype: str) -> Any:
    return x.to(dtype)
