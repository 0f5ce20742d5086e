"""A traced program as JSON text, which stands for it in the graphs of PyTorch and JAX.

The text is all of the program. So their caches can never confuse two programs, and a saved graph runs in any process.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from gemmweave.api.fused import Fused, TracedFunction
from gemmweave.errors import ArgumentError, ConfigError
from gemmweave.frontend.stored import read_graph, write_graph
from gemmweave.frontend.trace import Trace
from gemmweave.ir.graph import Graph
from gemmweave.kernels.planning.options import Options
from gemmweave.transforms.arguments import load_scalars

VERSION = 1
RECENT_PROGRAMS = 1024  # far more than one model has, which would otherwise read each of them again on every call

_alive: WeakValueDictionary[str, "StoredFunction"] = WeakValueDictionary()


class StoredFunction(TracedFunction):
    """What a text stands for. It holds nothing of the user's.

    It lives while it is among the recent ones, or while the trace that it was stored from does, whose function's
    tunings it takes. After that the text makes it again. No compiled code misses it: loaded kernels stay on their
    device, and jax/ffi.py keeps what XLA points to.
    """

    def __init__(self, text: str, graph: Graph, trace: Trace, options: Options) -> None:
        super().__init__(trace, options)
        self.text, self.graph = text, graph
        self.arrays = sorted(each.index for each in self.graph.arguments)  # their slots
        self.numbers = sorted({each.index for each in self.graph.scalars})
        self.slot_count = max(self.graph.slots_read) + 1

    def arguments(self, arrays: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
        """Each in its slot, with None in the others."""
        if (len(arrays), len(numbers)) != (len(self.arrays), len(self.numbers)):
            raise ArgumentError(f"{self.graph.name} takes {len(self.arrays)} arrays and {len(self.numbers)} numbers")
        if len(arrays) == self.slot_count:
            return list(arrays)
        given = dict(zip((*self.arrays, *self.numbers), (*arrays, *numbers), strict=True))
        return list(map(given.get, range(self.slot_count)))


def store(function: Fused, trace: Trace, changing: Collection[int] = ()) -> str:
    """The text of one of the function's traces. It takes the numbers in the `changing` slots as arrays without axes."""
    programs, key = _stored_from(function).setdefault(trace, {}), frozenset(changing)
    if key not in programs:
        defaults = asdict(Options())
        stored = {
            "version": VERSION,
            "options": {name: value for name, value in asdict(function._options).items() if value != defaults[name]},
            "is_gradient": trace.is_gradient,
            "has_gradient": trace.written is not None,
            **write_graph(load_scalars(trace.written or trace.graph, changing)),
        }
        text = json.dumps(stored, separators=(",", ":"), default=repr)  # the planner refuses such a pin
        programs[key] = stored_function(text)
        function._kernels.share_tunings(programs[key]._kernels)
    return programs[key].text


def _stored_from(function: Fused) -> WeakKeyDictionary[Trace, dict[frozenset[int], StoredFunction]]:
    """The function holds these itself. A global would never let go of a program whose own pass has the same text."""
    return vars(function).setdefault("_stored", WeakKeyDictionary())  # type: ignore[no-any-return]


@lru_cache(RECENT_PROGRAMS)
def stored_function(text: str) -> StoredFunction:
    return _alive.get(text) or _alive.setdefault(text, _read(text))


def _read(text: str) -> StoredFunction:
    try:
        stored = json.loads(text)
        if stored["version"] != VERSION:
            raise ConfigError(
                f"a stored program has version {stored['version']!r}, and this gemmweave reads {VERSION}; upgrade it"
            )
        graph, options = read_graph(stored), Options().changed(**stored["options"])
        written = graph if stored["has_gradient"] else None
        trace = Trace.of(graph, max(graph.slots_read) + 1, is_gradient=bool(stored["is_gradient"]), written=written)
    except (ValueError, TypeError, LookupError, ArgumentError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise ConfigError(f"a stored program is damaged: {cause}; export it again") from error
    return StoredFunction(text, graph, trace, options)
