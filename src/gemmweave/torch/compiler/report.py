"""What became of each matmul of a model, in words."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode

import gemmweave as gw
from gemmweave.kernels.codegen.outline import Outline
from gemmweave.partition.plan import PhasedPlan
from gemmweave.torch.compiler.effects import matmuls_in
from gemmweave.torch.compiler.rewrite import Outcome

OUTSIDE = "Left to PyTorch, since Dynamo traces no graph there; TORCH_LOGS=graph_breaks says why"


class Tally(TorchDispatchMode):  # type: ignore[misc]
    """Counts a graph's matmuls each time that it runs, and those that run outside all graphs."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._outcomes: list[Outcome] = []
        self._outside: list[str] = []  # the operator of each matmul
        self._is_in_a_graph = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Dynamo would otherwise trace nothing under this mode

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._is_in_a_graph:
            self._outside += [str(operator)] * matmuls_in(operator, args)
        return operator(*args, **kwargs or {})

    def counted(self, module: Any, outcomes: Sequence[Outcome]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            self._outcomes += outcomes
            self._is_in_a_graph = True
            try:
                return module(*inputs)
            finally:
                self._is_in_a_graph = False

        return run

    def report(self) -> str:
        """Layers with the same fate are listed together."""
        groups: dict[str, list[str]] = {}
        for each in self._outcomes:
            groups.setdefault(_fate(each), []).append(" + ".join(dict.fromkeys(map(_label, each.matmuls))))
        groups |= {OUTSIDE: self._outside} if self._outside else {}
        fused = sum(len(each.matmuls) for each in self._outcomes if each.passes)
        total = sum(len(each.matmuls) for each in self._outcomes) + len(self._outside)
        parts = (
            "\n".join([fate, *(f"  in {name}" for name in dict.fromkeys(names))]) for fate, names in groups.items()
        )
        return "\n\n".join([f"{fused} of {total} matmuls are fused.", *parts])


def _fate(outcome: Outcome) -> str:
    if not outcome.passes:
        return f"Left to PyTorch, since {outcome.reason}"
    forward, *backward = outcome.passes
    plans = forward.plan.phases if isinstance(forward.plan, PhasedPlan) else [forward.plan]
    graphs = [each.problem.graph for each in plans]
    widths = ", ".join(f"{each.weight.width} -> {each.width}" for graph in graphs for each in graph.matmuls)
    heading = f"Fused into {_kernels(forward)}{''.join(f', and {_kernels(each)} backward' for each in backward)}"
    return "\n".join([f"{heading}: {widths}", *(f"    {line}" for each in graphs for line in Outline(each).formulas())])


def _kernels(compiled: gw.Compiled) -> str:
    count = len(compiled.plan.kernels)
    return f"{count} kernel{'s' if count > 1 else ''}"


def _label(node: Node) -> str:
    """The module's path, as in named_modules(), or else the node's name."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    words = re.findall(r"\w+", re.sub(r"^L\['args'\]\[0\]|^[LG]\[[^]]*\]|_modules", "", paths[-1])) if paths else []
    return ".".join(words) or str(node.name)
