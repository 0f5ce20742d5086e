"""Runs a Python function on traced values, and freezes what it did into a graph. It knows nothing of kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any

from gemmweave.errors import ProgramError
from gemmweave.frontend import calls
from gemmweave.frontend.answers import is_torch_type
from gemmweave.frontend.guards import Guard
from gemmweave.frontend.integers import SMALL_INTEGERS, check_integers
from gemmweave.frontend.recorder import Caller, Recorder
from gemmweave.frontend.signature import Branch, Signature
from gemmweave.frontend.tensor import Number, Tensor
from gemmweave.frontend.types import has_own_type, returned_type
from gemmweave.ir.graph import Graph, Output, fingerprint
from gemmweave.ir.nodes import Argument, Load, Scalar, ancestors
from gemmweave.ir.shapes import Shapes
from gemmweave.ir.spec import Spec
from gemmweave.ir.views import View
from gemmweave.transforms.arguments import specialize
from gemmweave.transforms.phases import Phase, phases_of

Static = str | bool | Branch | None  # arguments that choose what is traced, and reach no kernel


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
        return self.graph.accepts(shapes_of(arguments)) and all(same_types) and all(same_sizes) and all(still_small)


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
    returned = recorder.watcher.run(signature.function, args, kwargs)
    _check_unchanged(signature, values, signature.flatten(args, kwargs))
    if recorder.gave_type_names and recorder.watcher.has_seen(is_torch_type):  # in a function that it called later
        return trace(signature, arguments, caller, torch_types=True)

    inspected = tuple(values[index].made.argument for index in sorted({index for index, _ in recorder.read_axes}))
    several = isinstance(returned, tuple | list)
    graph = Graph(signature.name, _outputs(signature.name, recorder, returned), several, inspected)
    numbers = {index: each.original for index, each in enumerate(arguments) if isinstance(each, Given)}
    ints = {index: int(each) for index, each in numbers.items() if isinstance(each, Integral)}
    graph = specialize(graph, recorder.read_axes, recorder.shapes)
    beside_integers = check_integers(graph, ints)
    phases = phases_of(graph, len(arguments))
    if len(phases) == 1:
        graph, phases = phases[0].graph, ()
    return Trace(
        graph,
        recorder.watcher.guards,
        types={index: type(numbers[index]) for index in recorder.typed | recorder.pinned | beside_integers},
        pinned={index: numbers[index] for index in recorder.pinned},
        small=frozenset(index for index in beside_integers & ints.keys() if abs(ints[index]) <= SMALL_INTEGERS),
        follows_autocast=recorder.asked_for_autocast,
        dialect=caller.dialect if recorder.asked_for_dialect else None,
        phases=phases,
    )


def _check_unchanged(signature: Signature, before: Sequence[Any], after: Sequence[Any]) -> None:
    """The function gets copies of the caller's lists and dicts, so the caller would miss a change."""
    for name, old, new in zip(signature.names(before), before, after, strict=False):
        if old is not new and not (type(old) is type(new) is Branch and old == new):
            raise ProgramError(f"{signature.name} changes `{name}`, which is its caller's; let it change a copy")


def _outputs(name: str, recorder: Recorder, returned: object) -> tuple[Output, ...]:
    results: list[Any] = list(returned) if isinstance(returned, tuple | list) else [returned]
    is_traced = all(isinstance(each, Tensor) and each.recorder is recorder for each in results)
    if not (results and is_traced and any(isinstance(node, Load) for node in ancestors(each.node for each in results))):
        raise ProgramError(f"{name} returned {returned!r}; return a value computed from the arguments")

    def output(result: Tensor, field_name: str) -> Output:
        value = result.untransposed.node
        keeps_type = result.keeps_type if isinstance(value, Load) else has_own_type(value)
        dtype = value.dtype if keeps_type else returned_type(value, recorder.first_matmul)
        return Output(result.node, dtype, order=result.order, name=field_name)

    return tuple(map(output, results, getattr(returned, "_fields", [""] * len(results))))  # a named tuple's
