"""The result of `compile`."""

from collections.abc import Sequence
from typing import Any

from gemmweave.api.explain import explain
from gemmweave.plan.program import Plan
from gemmweave.runtime.executable import Executable
from gemmweave.runtime.geometry import Geometry
from gemmweave.runtime.launcher import Dispatcher


class Compiled(Dispatcher):
    """A fused function, with the kernels that it has for one set of arguments. Call it as you would the function."""

    def __init__(self, function: Any, arguments: Sequence[Any], executable: Executable, geometry: Geometry) -> None:
        self._function, self._arguments = function, arguments
        self._executable, self._geometry = executable, geometry
        self._variant = executable.variant(geometry)
        self._routes, self._call_slowly = function._routes, function._call_slowly

    def __repr__(self) -> str:
        return f"<compiled {self._executable.graph.name}: {self.plan}>"

    @property
    def plan(self) -> Plan:
        """The frozen choices."""
        return self._variant.plan

    @property
    def source(self) -> str:
        """The generated CUDA C++."""
        return "\n".join(kernel.source for kernel in self._variant.kernels)

    def explain(self) -> str:
        """What was fused, and how: tiles, copies, shared memory and registers."""
        return explain(self._variant, self._geometry)
