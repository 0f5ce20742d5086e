"""A traced program as JSON text, which stands for it in the graphs of PyTorch and JAX.

The text is all of the program. So their caches can never confuse two programs, and a saved graph runs in any process.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from gemmweave.api.fused import Fused, TracedFunction
from gemmweave.errors import ArgumentError, ConfigError
from gemmweave.frontend.stored import read_graph, write_graph
from gemmweave.frontend.trace import Trace
from gemmweave.ir.graph import Graph
from gemmweave.kernels.planning.options import Options
from gemmweave.transforms.arguments import load_scalars

VERSION = 1

_texts: WeakKeyDictionary[Trace, dict[frozenset[int], str]] = WeakKeyDictionary()


class StoredFunction(TracedFunction):
    """What a text stands for. It holds nothing of the user's, and lives as long as the process."""

    def __init__(self, graph: Graph, trace: Trace, options: Options) -> None:
        super().__init__(trace, options)
        self.graph = graph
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
    texts, key = _texts.setdefault(trace, {}), frozenset(changing)
    if key not in texts:
        defaults = asdict(Options())
        stored = {
            "version": VERSION,
            "options": {name: value for name, value in asdict(function._options).items() if value != defaults[name]},
            "is_gradient": trace.is_gradient,
            "has_gradient": trace.written is not None,
            **write_graph(load_scalars(trace.written or trace.graph, changing)),
        }
        texts[key] = json.dumps(stored, separators=(",", ":"), default=repr)  # the planner refuses such a pin
        function._kernels.share_tunings(stored_function(texts[key])._kernels)
    return texts[key]


@cache
def stored_function(text: str) -> StoredFunction:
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
    return StoredFunction(graph, trace, options)
