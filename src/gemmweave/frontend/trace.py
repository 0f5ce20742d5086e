"""Runs a Python function on traced values, and freezes what it did into a graph. It knows nothing of kernels."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Self

from gemmweave.errors import ProgramError
from gemmweave.frontend import calls
from gemmweave.frontend.answers import is_torch_type
from gemmweave.frontend.grouping import with_groups_checked
from gemmweave.frontend.guards import Guard
from gemmweave.frontend.integers import SMALL_INTEGERS, check_integers
from gemmweave.frontend.mistakes import explaining_mistakes
from gemmweave.frontend.recorder import Caller, Recorder
from gemmweave.frontend.signature import Branch, Signature, check_result, flattened, leaves, mapped, unflattened
from gemmweave.frontend.tensor import Number, Tensor
from gemmweave.frontend.types import has_own_type, returned_type
from gemmweave.ir.graph import Graph, Output, fingerprint
from gemmweave.ir.nodes import Argument, Load, Scalar, ancestors
from gemmweave.ir.shapes import Shapes
from gemmweave.ir.spec import Spec
from gemmweave.ir.views import View
from gemmweave.transforms.arguments import specialize
from gemmweave.transforms.marks import unmarked
from gemmweave.transforms.phases import Phase, phases_of
from gemmweave.transforms.rewrite import rewrite

Static = str | bool | Branch | None  # arguments that choose what is traced, and reach no kernel
Nesting = tuple[Branch | int | None, ...]  # what a function returns, flattened, with each output's index in its place


class Given(float):
    """A number that was passed as an argument, which remembers the object that it was."""

    def __init__(self, original: Any) -> None:
        self.original = original


@dataclass(frozen=True, eq=False)
class Trace:
    """A graph, and what must stay as it was for the function to give that graph again."""

    graph: Graph
    guards: tuple[Guard, ...] = ()
    types: Mapping[int, type] = field(default_factory=dict)  # of the numbers that it asked about, by their index
    pinned: Mapping[int, int] = field(default_factory=dict)  # the integers that it used as sizes
    small: frozenset[int] = frozenset()  # the integers that must stay within SMALL_INTEGERS
    follows_autocast: bool = False
    dialect: str | None = None  # of the arrays that it was made for, if it used a method that depends on that
    phases: tuple[Phase, ...] = ()  # if there are several. Otherwise the graph is the one phase, and can be lowered
    nesting: Nesting = ()  # empty for one result, or a plain tuple of them
    written: Graph | None = None  # as the function wrote it, to differentiate. None if it turns gradients off
    is_gradient: bool = False  # then it serves no call in which a run-time size is 1, and so might broadcast

    @classmethod
    def of(
        cls, graph: Graph, argument_count: int, *, is_gradient: bool = False, is_chunk: bool = False, **fields: Any
    ) -> Self:
        """The trace of a graph that is not yet split into phases."""
        phases, fields = phases_of(graph, argument_count, is_gradient, is_chunk), {"written": graph} | fields
        if len(phases) == 1 and not phases[0].chunks:
            return cls(phases[0].graph, is_gradient=is_gradient, **fields)
        return cls(graph, phases=phases, is_gradient=is_gradient, **fields)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.graph)

    def changed(self) -> Guard | None:
        """The first value that the function read and that is now another."""
        return next((guard for guard in self.guards if not guard.holds()), None)

    def takes(self, arguments: Sequence[Any]) -> bool:
        """Whether these arguments select the trace. Their ranks and element types must be the traced ones."""
        same_types = (type(arguments[index].original) is kind for index, kind in self.types.items())
        same_sizes = (arguments[index] == value for index, value in self.pinned.items())
        still_small = (abs(arguments[index]) <= SMALL_INTEGERS for index in self.small)
        shapes = shapes_of(arguments)
        if self.is_gradient and any(shapes[index][axis] < 2 for index, axis in self.graph.free_axes):
            return False
        return self.graph.accepts(shapes) and all(same_types) and all(same_sizes) and all(still_small)

    @cached_property
    def _only_branch(self) -> Branch | None:
        """The list, dict or named tuple that holds just the outputs, if one does. A call then needs no walk."""
        first, *members = self.nesting or [None]
        return first if isinstance(first, Branch) and all(isinstance(each, int) for each in members) else None

    def returned(self, results: Sequence[Any]) -> Any:
        """The outputs' arrays, as the function returns them."""
        if self._only_branch:
            return self._only_branch.rebuilt(results)
        if self.nesting:
            return nested(self.nesting, results)
        return tuple(results) if self.graph.returns_tuple else results[0]


def nested(nesting: Nesting, results: Sequence[Any]) -> Any:
    return unflattened([results[each] if isinstance(each, int) else each for each in nesting])[0]


def shapes_of(arguments: Sequence[Any]) -> Shapes:
    return {index: each.shape for index, each in enumerate(arguments) if hasattr(each, "strides")}


def trace(
    signature: Signature,
    arguments: Sequence[Spec | Given | Static],
    caller: Caller = Caller(),  # noqa: B008
    torch_types: bool = False,
) -> Trace:
    """Every size of every array starts as a run-time size, and stays one unless the function reads it."""
    recorder = Recorder(shapes_of(arguments), calls, caller, torch_types)
    names = signature.names(arguments)
    values: list[Any] = list(arguments)
    for index, each in enumerate(arguments):
        if isinstance(each, Spec):
            argument = Argument.of_any_size(index, names[index], each.dtype, len(each.shape))
            values[index] = Tensor(recorder, Load(argument, View.whole(len(each.shape))))
        elif isinstance(each, Given):
            values[index] = Number(recorder, Scalar(index, names[index]), example=each.original)
    args, kwargs = signature.unflatten(values)
    with explaining_mistakes(signature, args, kwargs):
        returned = recorder.watcher.run(signature.function, args, kwargs)
    _check_unchanged(signature, values, signature.flatten(args, kwargs))
    if recorder.gave_type_names and recorder.watcher.has_seen(is_torch_type):  # in a function that it called later
        return trace(signature, arguments, caller, torch_types=True)

    numbers = {index: each.original for index, each in enumerate(arguments) if isinstance(each, Given)}
    ints = {index: int(each) for index, each in numbers.items() if isinstance(each, Integral)}
    outputs, nesting = _outputs(signature.name, recorder, returned, ints)
    if not recorder.takes_gradient:  # whose forward values are checked already
        checked = with_groups_checked([each.value for each in outputs], recorder)
        outputs = tuple(replace(each, value=value) for each, value in zip(outputs, checked, strict=True))
    inspected = tuple(values[index].made.argument for index in sorted({index for index, _ in recorder.read_axes}))
    graph = Graph(signature.name, outputs, returns_tuple=not isinstance(returned, Tensor), inspected=inspected)
    graph = specialize(graph, recorder.read_axes, recorder.shapes)
    beside_integers = check_integers(rewrite(graph, unmarked), ints)
    return Trace.of(
        graph,
        len(arguments),
        guards=recorder.watcher.guards,
        types={index: type(numbers[index]) for index in recorder.typed | recorder.pinned | beside_integers},
        pinned={index: numbers[index] for index in recorder.pinned},
        small=frozenset(index for index in beside_integers & ints.keys() if abs(ints[index]) <= SMALL_INTEGERS),
        follows_autocast=recorder.asked_for_autocast,
        dialect=caller.dialect if recorder.asked_for_dialect else None,
        nesting=nesting,
        written=None if recorder.stops_gradients else graph,
        is_gradient=recorder.takes_gradient,
    )


def _check_unchanged(signature: Signature, before: Sequence[Any], after: Sequence[Any]) -> None:
    """The function gets copies of the caller's lists and dicts, so the caller would miss a change."""
    for name, old, new in zip(signature.names(before), before, after, strict=False):
        if old is not new and not (type(old) is type(new) is Branch and old == new):
            raise ProgramError(f"{signature.name} changes `{name}`, which is its caller's; let it change a copy")


def _outputs(
    name: str, recorder: Recorder, returned: object, ints: Collection[int]
) -> tuple[tuple[Output, ...], Nesting]:
    """The outputs in the order in which they are written, and how they are nested unless they are one plain tuple."""
    check_result(name, returned)
    results: list[Any] = leaves(returned)
    given = [each for each in results if each is not None]
    is_traced = all(isinstance(each, Tensor) and each.recorder is recorder for each in given)
    if not (given and is_traced and any(isinstance(node, Load) for node in ancestors(each.node for each in given))):
        raise ProgramError(f"{name} returned {returned!r}; return a value computed from the arguments")

    def output(result: Tensor, field_name: str) -> Output:
        value = result.untransposed.node
        keeps_type = result.keeps_type if isinstance(value, Load) else has_own_type(value)
        dtype = value.dtype if keeps_type else returned_type(value, recorder.first_matmul, ints)
        return Output(result.node, dtype, order=result.order, name=field_name)

    members = returned if isinstance(returned, tuple | list) else [returned]
    is_flat, names = all(isinstance(each, Tensor) for each in members), [""] * len(given)
    outputs = tuple(map(output, given, getattr(returned, "_fields", names) if is_flat else names))  # a named tuple's
    if is_flat and (type(returned) is tuple or isinstance(returned, Tensor)):
        return outputs, ()
    places = iter(range(len(given)))
    nesting = tuple(flattened([mapped(returned, lambda each: None if each is None else next(places))]))
    return outputs, nesting
