"""The kernels of one fused function, and the routes by which C reaches them."""

import functools
import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from gemmweave.api.traces import REMEMBERED
from gemmweave.errors import ArgumentError
from gemmweave.ir.graph import Graph
from gemmweave.kernels.planning.options import Options
from gemmweave.kernels.planning.problem import Layout
from gemmweave.runtime import cuda
from gemmweave.runtime.arrays import HOST, Array
from gemmweave.runtime.device import Device, Target
from gemmweave.runtime.executable import Executable
from gemmweave.runtime.geometry import Geometry, fold
from gemmweave.runtime.route import Example, Route, learn_route
from gemmweave.tune.data import Blank, at_m
from gemmweave.tune.saved import Entry, recall

REMEMBERED_ROUTES = 64
_NO_GPU = Target()


class Kernels:
    """An Executable for each graph, layout and target that has been called, and the latest routes to them."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.routes: tuple[Route, ...] = ()  # the newest first. Replaced whole, since other threads may be reading it
        self.tuned: list[Entry] = []
        self.followers: WeakSet[Kernels] = WeakSet()  # other functions' kernels, which take this one's tunings too
        new = functools.partial(Executable, options=options, recall=functools.partial(recall, recent=self.tuned))
        self._executables = functools.lru_cache(REMEMBERED)(new)
        self._lock = threading.Lock()

    def learn(self, example: Example) -> Route | None:
        """Loads the kernels, and remembers a route to them. An empty call needs neither, and is finished here."""
        graph, lead, like = example.graph, example.values[example.lead], example.arguments[example.lead]
        executable, geometry = self.prepare(graph, example.values, example.outs, lead)
        if geometry.is_empty:
            assert isinstance(executable.target, Device)
            for array in (array for array in example.outs if 0 not in array.shape):
                executable.target.zero(array, 0 if lead.device == HOST else lead.library.stream(like))
            if lead.library.finish:
                lead.library.finish(like)
            return None
        executable.load(geometry)
        return self.remember(learn_route(example, executable, geometry))

    def remember(self, route: Route) -> Route:
        with self._lock:
            others = (each for each in self.routes if (each.trace, each.key) != (route.trace, route.key))
            self.routes = (route, *others)[:REMEMBERED_ROUTES]
        return route

    def prepare(
        self, graph: Graph, values: Sequence[Any], outs: Sequence[Any], lead: Array | None
    ) -> tuple[Executable, Geometry]:
        target, geometry = self.target(lead), fold(graph, values, outs)
        layouts = geometry.layouts([getattr(each, "address", 0) for each in (*values, *outs)])
        return self.executable(graph, layouts, target), geometry

    def build_ahead(
        self, graph: Graph, values: Sequence[Any], outs: Sequence[Blank], lead: Array | None, max_m: int
    ) -> None:
        """Compiles and loads the kernels for these arguments with any M up to `max_m`."""
        # A single row has no pitch, and so may have other layouts than all larger sizes.
        for rows, most in ((3, max_m), (1, 1)):
            executable, geometry = self.prepare(graph, *at_m(graph, values, outs, rows), lead)
            executable.prepare(geometry, most)

    def executable(self, graph: Graph, layouts: Sequence[Layout], target: Target) -> Executable:
        with self._lock:  # so that threads which call at once get the same one, and compile once
            return self._executables(graph, layouts, target=target)

    def share_tunings(self, follower: "Kernels") -> None:
        """The follower takes this one's tunings, and all later ones."""
        if follower not in self.followers:
            self.followers.add(follower)
            for entry in self.tuned:
                follower.adopt(entry)

    def adopt(self, entry: Entry) -> None:
        """From now on, plans are chosen again with this tuning, whichever file it went to."""
        with self._lock:
            self.tuned.append(entry)
            self._executables.cache_clear()
            self.routes = ()
        for each in list(self.followers):
            each.adopt(entry)

    def target(self, lead: Array | None) -> Target:
        return self.target_on(HOST if lead is None else lead.device)

    def target_on(self, ordinal: int) -> Target:
        """The target for arrays on this GPU, or on the host."""
        if ordinal != HOST:
            if self.options.device == "emulator":
                raise ArgumentError(f"device='emulator' takes host arrays, and these are on cuda:{ordinal}")
            return cuda.cuda_device(ordinal)
        if self.options.device == "emulator":
            from gemmweave.emulator import emulator

            return emulator()
        if cuda.why_no_gpu():
            return _NO_GPU
        device = cuda.cuda_device(cuda.current_ordinal())
        # Without GPU arrays, another architecture is meant for another card.
        return device if self.options.arch in (None, device.gpu(None).arch) else _NO_GPU
