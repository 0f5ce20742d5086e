"""Whether a run is faster fused, by the planner's cost model. In training, the whole step counts.

Without gemmweave each matmul is a GEMM of cuBLAS's, taken to be as fast as a plain one of ours. Inductor makes one
kernel of each connected group of the other steps, which takes a launch and the time to move its tensors.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from torch.fx import Node

import gemmweave as gw
from gemmweave.api.training import Saved
from gemmweave.target.costs import costs_for
from gemmweave.torch.compiler.axes import sizes_of
from gemmweave.torch.compiler.effects import example
from gemmweave.torch.compiler.program import Program
from gemmweave.torch.compiler.readers import read_step
from gemmweave.torch.compiler.runs import Run, connected
from gemmweave.torch.compiler.steps import Kind, name_of
from gemmweave.torch.operator import hint_of

WORTHWHILE = 0.99  # of the time without gemmweave. A tie is not worth the compiling
STEP = 6000  # clocks that a run must gain in training, where its calls take the host longer than Inductor's do

_PASS_GRADIENTS_ON = ("add", "iadd", "sub", "isub")


def relative_time(program: Program, options: dict[str, Any]) -> float:
    """The program's time, over that of the run as PyTorch would compile it."""
    run, trains = program.run, bool(program.wanted)
    gpu = program.stored._kernels.target(None).gpu(options.get("arch"))

    def kernel(nbytes: int) -> float:
        return float(costs_for(gpu.arch).small_kernel + nbytes / gpu.bytes_per_clock) if nbytes else 0

    ours = sum(_clocks(function, tuple(specs)) for function, specs in program.passes)
    ours += STEP if trains else 0
    ours += sum(kernel(_elements(each.node)) for each in program.inputs if each.kept)  # PyTorch draws the masks

    theirs = 0.0
    for node in run.matmuls:
        x, weight, *bias = run.steps[node].nodes
        (k, n), dtype = (int(sizes_of(each, run.orders[node])[-1]) for each in (x, node)), example(node).dtype
        wanted = tuple(place for place, each in enumerate((x, weight)) if trains and example(each).requires_grad)
        groups = [int(example(weight).shape[0])] if run.steps[node].is_grouped else []
        specs = gw.Spec((hint_of(program.row_count), k), dtype), gw.Spec((*groups, n, k), dtype)
        plain = _plain_gemm(options.get("arch"), options.get("device", "auto"))
        theirs += _gemm_clocks(plain, (*specs, *(gw.Spec((each,), "int32") for each in groups)), wanted)
        theirs += sum(kernel(_bytes([node])) for each in bias if trains and example(each).requires_grad)
    if trains:  # a gradient for each matmul on one input, which are then added
        lefts = Counter(run.steps[node].nodes[0] for node in run.matmuls)
        theirs += sum((n - 1) * _bytes([x]) for x, n in lefts.items() if example(x).requires_grad) / gpu.bytes_per_clock
    for group in connected(run.steps.keys() - run.matmuls, lambda node: run.steps[node].nodes):
        theirs += sum(map(kernel, _traffic(run, group, trains)))
    return ours / theirs


@lru_cache(1024)
def _clocks(function: gw.Fused, specs: tuple[Any, ...]) -> float:
    return function._clocks(specs, None)


@lru_cache
def _plain_gemm(arch: str | None, device: str) -> gw.Fused:
    def product(x: Any, w: Any, *ends: Any) -> Any:
        return x @ (w[gw.groups(*ends)] if ends else w).T

    return gw.fuse(product, arch=arch, device=device, recompute="all")


def _gemm_clocks(plain: gw.Fused, specs: tuple[gw.Spec, ...], wanted: tuple[int, ...]) -> float:
    """A GEMM for the product, and one for each gradient."""
    steps = (plain._step(plain._traces.find(specs), (place,), specs) for place in wanted)
    backward = (each.passes(specs, Saved.KEEPS)[1] for each in steps)
    return _clocks(plain, specs) + sum(_clocks(each.function, tuple(given)) for each, given in backward)


def _traffic(run: Run, group: Collection[Node], trains: bool) -> tuple[int, int]:
    """The bytes that the group's kernel moves in the forward pass, and in the backward one."""
    computing = [node for node in group if not run.steps[node].moves_data_only]
    if not computing:
        return 0, 0
    reads = {each for node in group for each in run.steps[node].nodes if each not in group}
    lefts = {run.steps[each].nodes[0] for each in run.matmuls}
    results = {node for node in group if node in lefts or node in run.outputs}
    # Inductor would join it to a neighbour outside the run. Its own traffic with that one then costs nothing.
    joined = {node for node in results - lefts if any(_is_inductors(each, run) for each in node.users)}
    forward = _bytes(reads) + _bytes(results - joined)
    only_adds = all(name_of(each) in _PASS_GRADIENTS_ON or run.steps[each].kind is Kind.CAST for each in computing)
    if not trains or only_adds:
        return forward, 0
    return forward, forward + _bytes(each for each in reads if example(each).requires_grad)


def _is_inductors(node: Node, run: Run) -> bool:
    step = None if node in run.steps else read_step(node)
    return step is not None and step.kind is not Kind.MATMUL and not step.moves_data_only


def _elements(node: Node) -> int:
    return math.prod(map(hint_of, example(node).shape))


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(_elements(each) * example(each).dtype.itemsize for each in nodes)
