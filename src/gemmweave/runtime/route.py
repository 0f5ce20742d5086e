"""Routes in the memory layout of native/dispatch.h: what C needs to serve a kind of call by itself."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from ctypes import POINTER, c_int64, c_void_p, py_object
from functools import partial
from typing import Any, NamedTuple

from gemmweave.errors import UnsupportedError
from gemmweave.frontend.integers import SMALL_INTEGERS
from gemmweave.frontend.signature import Branch, Place
from gemmweave.frontend.trace import Trace
from gemmweave.ir.graph import Graph
from gemmweave.ir.spec import Spec
from gemmweave.runtime.aliasing import may_lie_on
from gemmweave.runtime.arrays import Array
from gemmweave.runtime.device import Device
from gemmweave.runtime.executable import Executable
from gemmweave.runtime.geometry import Geometry
from gemmweave.runtime.libraries.dlpack import DLPACK_TYPES
from gemmweave.runtime.symbolic import MAX_VARIABLES, Term, formulas_of

MAX_SLOTS, MAX_RANK = 1024, 64
_CONSTANT, _NUMBER, _ARRAY, _BRANCH = range(4)
_ANY_SIZE, _TWO_OR_MORE = Term(-1), Term(-2)
_TYPE_CODES = {dtype: code for (code, _), dtype in DLPACK_TYPES.items()}


class Example(NamedTuple):
    """A call that has passed every check."""

    trace: Trace
    graph: Graph  # lowered, unless the trace has phases
    arguments: Sequence[Any]  # as the caller gave them
    places: Sequence[Place]
    values: Sequence[Any]  # as they were read
    names: Sequence[str]  # of the arguments, then the outputs
    results: tuple[Any, ...] = ()
    outs: Sequence[Array] = ()
    allocates: bool = True  # the results are new arrays
    defaults: Sequence[Any] = ()  # of the named arguments
    wanted: Sequence[int] = ()  # the arguments that need a gradient

    @property
    def lead(self) -> int:
        """The index of the first array, whose library gives the stream, the workspace and the results."""
        return next(index for index, value in enumerate(self.values) if isinstance(value, Array))


class Route(NamedTuple):
    """A gw_route and its owner. C reads only the address."""

    address: int
    trace: Trace
    key: Hashable  # a trace's routes with equal keys serve the same calls
    keeps_alive: object  # never the example's arrays


def _int64s(*names: str) -> list[tuple[str, type]]:
    return [(name, c_int64) for name in names]


class _Term(ctypes.Structure):
    _fields_ = _int64s(*Term._fields)


class _Slot(ctypes.Structure):
    _fields_ = (
        *((name, py_object) for name in ("keyword", "fallback", "type", "expected", "read")),
        ("reader", c_void_p),
        *((name, py_object) for name in ("allocate", "before_write")),
        ("axes", POINTER(_Term)),
        *_int64s("parent", "position", "kind", "rank", "type_code", "type_bits", "device", "misalignment", "alias"),
        *_int64s("largest", "wants_gradient"),
    )


class _Binding(ctypes.Structure):
    _fields_ = (("slot", c_int64), ("terms", _Term * 4))


class _Route(ctypes.Structure):
    _fields_ = (
        ("slots", POINTER(_Slot)),
        ("ports", POINTER(_Binding)),
        ("shifts", POINTER(c_int64)),
        *((name, c_void_p) for name in ("driver", "recipe")),
        *((name, py_object) for name in ("guards", "stream", "workspace", "fail", "launch", "finish", "phases")),
        ("nest", py_object),
        *((name, _Term) for name in ("rows", "batches")),
        *_int64s("positional_count", "keyword_count", "argument_count", "output_count"),
        *_int64s("port_count", "launch_count", "lead", "returns_tuple", "trains"),
        ("units", c_int64 * MAX_VARIABLES),
    )


def learn_route(example: Example, executable: Executable, geometry: Geometry) -> Route:
    """The route for all calls that differ from the example only in addresses, numbers and run-time sizes."""
    graph, device, library = example.graph, executable.target, example.values[example.lead].library
    assert isinstance(device, Device)
    values = [*example.values, *example.outs]
    formulas = formulas_of(geometry, values)
    members = [_slot(example, index, formulas.arrays.get(index, ())) for index in range(len(values))]
    rows, batches, *terms = formulas.geometry
    ports = [
        _Binding(geometry.holder(port) % len(values), tuple(terms[4 * index : 4 * index + 4]))
        for index, port in enumerate(graph.ports)
    ]
    hooks = {
        "stream": library.stream,
        "workspace": library.workspace,
        "fail": executable.fail,
        "launch": device.around_launch(geometry),
        "finish": library.finish,
    }
    return _route(
        example,
        members,
        (executable, *formulas.arrays.values(), formulas.units),
        ports=_array(_Binding, ports),
        shifts=_array(c_int64, [shift for launch in geometry.launches for shift in launch]),
        driver=ctypes.addressof(device.driver),
        recipe=ctypes.addressof(executable.recipe),
        **{name: hook for name, hook in hooks.items() if hook},
        rows=rows,
        batches=batches,
        port_count=len(ports),
        launch_count=len(geometry.launches),
        units=formulas.units,
    )


def route_to_phases(example: Example, run: Callable[..., tuple[Any, ...]]) -> Route:
    """The route for all calls that select the example's trace. It leads to `run(arguments, outs or None)`."""
    fixed = {each.index: each.shape for each in example.graph.arguments}
    loaded = {index for index, _ in example.graph.free_axes}
    members = []
    for index, value in enumerate(example.values):
        sizes = fixed.get(index, [None] * len(getattr(value, "shape", ())))
        free = _TWO_OR_MORE if example.trace.is_gradient and index in loaded else _ANY_SIZE
        members.append(_slot(example, index, [Term(size) if isinstance(size, int) else free for size in sizes]))
    return _route(example, [each | {"misalignment": 0} for each in members], (), phases=run)


def _route(example: Example, members: Sequence[dict[str, Any]], key: tuple[Hashable, ...], **fields: Any) -> Route:
    """Adds to these fields of a gw_route the slots, and what all routes check."""
    arrays = [each for each in (*example.values, *example.outs) if isinstance(each, Array)]
    if len(members) > MAX_SLOTS or any(len(each.shape) > MAX_RANK for each in arrays):
        limits = f"at most {MAX_SLOTS} arrays, numbers and lists with its results, and arrays of {MAX_RANK} axes"
        raise UnsupportedError(f"{example.graph.name}: a call takes {limits}")
    libraries = dict.fromkeys(each.library for each in arrays)
    guards = (*example.trace.guards, *(guard for each in libraries for guard in each.guards))
    if example.wanted:
        guards += arrays[0].library.training_guards
    if example.trace.follows_autocast:
        guards += arrays[0].library.autocast_guards(arrays[0].device)
    if example.trace.nesting:
        fields["nest"] = example.trace.returned
    slots = [_Slot(**each) for each in members]
    route = _Route(
        slots=_array(_Slot, slots),
        guards=guards,
        positional_count=sum(isinstance(place, int) for place in example.places),
        keyword_count=sum(isinstance(place, str) for place in example.places),
        argument_count=len(example.values),
        output_count=len(example.outs),
        lead=example.lead,
        returns_tuple=example.graph.returns_tuple,
        trains=bool(example.wanted),
        **fields,
    )
    checks = tuple(
        each.get(name) for each in members for name in ("type", "expected", "device", "misalignment", "alias")
    )
    key = (*key, example.allocates, tuple(example.places), checks)
    return Route(ctypes.addressof(route), example.trace, key, (route, slots, members, fields, guards))


def _slot(example: Example, index: int, axes: Sequence[Term]) -> dict[str, Any]:
    """The members of the gw_slot for one argument or output. Those that are absent stay NULL or 0."""
    given, array = (*example.arguments, *example.results)[index], (*example.values, *example.outs)[index]
    slot: dict[str, Any] = {"type": type(given), "alias": -1, "parent": -1, "position": -1}
    match example.places[index : index + 1]:
        case [(parent, key)]:
            slot |= {"parent": parent, "position": example.values[parent].keys.index(key)}
        case [None]:
            slot["fallback"] = example.defaults[index]
        case [place]:
            slot["position" if isinstance(place, int) else "keyword"] = place
    if isinstance(array, Branch):
        keys = {"expected": array.keys} if array.is_mapping else {}
        return slot | {"kind": _BRANCH, "type": array.kind, "rank": len(array.keys), **keys}
    if isinstance(array, float):
        slot["largest"] = SMALL_INTEGERS if index in example.trace.small else 0
        return slot | {"kind": _NUMBER} | ({"expected": given} if index in example.trace.pinned else {})
    if not isinstance(array, Array):
        return slot | {"kind": _CONSTANT, "expected": given}

    graph, library, name, count = example.graph, array.library, example.names[index], len(example.values)
    slot |= {"kind": _ARRAY, "rank": len(array.shape), "axes": _array(_Term, axes), "device": array.device}
    slot |= {"expected": array.dtype, "type_code": _TYPE_CODES[array.dtype], "type_bits": 8 * array.dtype.size}
    slot |= {"read": partial(library.read, name=name), "reader": library.reader(given)}
    slot |= {"misalignment": array.address % 16, "wants_gradient": index in example.wanted}
    if index < count:
        outs = enumerate(zip(graph.outputs, example.outs, strict=False), count)  # phases have none
        aliases = (at for at, (output, out) in outs if may_lie_on(graph, output, out, index, array))
        return slot | {"alias": next(aliases, -1)}
    if example.allocates:
        spec = Spec(array.shape, array.dtype, graph.outputs[index - count].order)
        slot["allocate"] = library.allocator(example.arguments[example.lead], spec)
    return slot | {"before_write": partial(library.before_write, name)}


def _array(element: Any, items: Sequence[Any]) -> Any:
    return (element * len(items))(*items)
