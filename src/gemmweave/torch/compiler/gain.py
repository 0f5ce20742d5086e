"""Whether a run is faster fused, by the planner's cost model. In training, the whole step counts.

Without gemmweave each matmul is a GEMM of cuBLAS's, taken to be as fast as a plain one of ours. The exception is
exact fp32, which cuBLAS computes on the CUDA cores. Inductor makes one kernel of each connected group of the other
actions, which takes a launch and the time to move its tensors.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from torch.fx import Node

import gemmweave as gw
from gemmweave.api.training import Saved
from gemmweave.target.architectures import Gpu
from gemmweave.target.costs import costs_for
from gemmweave.torch.compiler.actions import Kind, name_of
from gemmweave.torch.compiler.axes import sizes_of
from gemmweave.torch.compiler.effects import example
from gemmweave.torch.compiler.precision import is_fp32, is_on_cuda_cores
from gemmweave.torch.compiler.program import Program
from gemmweave.torch.compiler.readers import read_action
from gemmweave.torch.compiler.runs import Run, connected
from gemmweave.torch.operator import hint_of

WORTHWHILE = 0.99  # of the time without gemmweave. A tie is not worth the compiling
STEP = 6000  # clocks that a run must gain in training, where its calls take the host longer than Inductor's do

SGEMM_EFFICIENCY = 0.86  # of the CUDA cores' peak, which cuBLAS reaches in a large fp32 GEMM on an H100

_PASS_GRADIENTS_ON = ("add", "iadd", "sub", "isub")


def relative_time(program: Program, options: dict[str, Any]) -> float:
    """The program's time, over that of the run as PyTorch would compile it."""
    run, trains = program.run, bool(program.wanted)
    gpu = program.stored._kernels.target(None).gpu(options.get("arch"))

    def kernel(nbytes: int) -> float:
        return float(costs_for(gpu.arch).small_kernel + nbytes / gpu.bytes_per_clock) if nbytes else 0

    ours = _program_clocks(program) + (STEP if trains else 0)
    ours += sum(kernel(_elements(each.node)) for each in program.inputs if each.kept)  # PyTorch draws the masks

    theirs = 0.0
    for node in run.matmuls:
        theirs += _cublas_clocks(program, node, gpu, options)
        if trains and (bias := run.actions[node].bias) and example(bias).requires_grad:
            theirs += kernel(_bytes([node]))
    if trains:  # a gradient for each matmul on one input, which are then added
        lefts = Counter(run.actions[node].nodes[0] for node in run.matmuls)
        theirs += sum((n - 1) * _bytes([x]) for x, n in lefts.items() if example(x).requires_grad) / gpu.bytes_per_clock
    for group in connected(run.actions.keys() - run.matmuls, lambda node: run.actions[node].nodes):
        theirs += sum(map(kernel, _traffic(run, group, trains)))
    return ours / theirs


def _cublas_clocks(program: Program, node: Node, gpu: Gpu, options: dict[str, Any]) -> float:
    """A GEMM for the product, and one for each gradient."""
    action, orders = program.run.actions[node], program.run.orders
    target: dict[str, Any] = {name: options[name] for name in ("arch", "device") if name in options}
    if action.is_scaled:  # it has no gradient
        return _program_clocks(Program(Run({node: action}, orders, [node]), target))
    x, weight, *_ = action.nodes
    m, dtype = hint_of(program.row_count), example(node).dtype
    k, n = (int(sizes_of(each, orders[node])[-1]) for each in (x, node))
    wanted = [place for place, each in enumerate((x, weight)) if program.wanted and example(each).requires_grad]
    groups = [int(example(weight).shape[0])] if action.is_grouped else []
    specs = gw.Spec((m, k), dtype), gw.Spec((*groups, n, k), dtype), *(gw.Spec((each,), "int32") for each in groups)
    gemms = _gemm_clocks(_plain_gemm(tf32=is_fp32(node, action), **target), specs, wanted)
    # On the CUDA cores a GEMM moves the bytes that it does with TF32, so only its arithmetic can take longer.
    least = 2 * m * n * k / _sgemm_flops_per_clock(gpu) if is_on_cuda_cores(node, action) else 0
    return sum(max(each, least) for each in gemms)


def _sgemm_flops_per_clock(gpu: Gpu) -> float:
    lanes = 64 if gpu.version <= 80 else 128  # the fp32 multiply-adds of one SM
    return SGEMM_EFFICIENCY * 2 * lanes * gpu.sms


def _program_clocks(program: Program) -> float:
    return sum(_clocks(function, tuple(specs)) for function, specs in program.passes)


@lru_cache(1024)
def _clocks(function: gw.Fused, specs: tuple[Any, ...]) -> float:
    return function._clocks(specs, None)


@lru_cache
def _plain_gemm(**options: Any) -> gw.Fused:
    def product(x: Any, w: Any, *ends: Any) -> Any:
        return x @ (w[gw.groups(*ends)] if ends else w).T

    return gw.fuse(product, **options, recompute="all")


def _gemm_clocks(plain: gw.Fused, specs: tuple[gw.Spec, ...], wanted: Iterable[int]) -> list[float]:
    steps = (plain._step(plain._traces.find(specs), (place,), specs) for place in wanted)
    backward = (each.passes(specs, Saved.KEEPS)[1] for each in steps)
    return [_clocks(plain, specs), *(_clocks(each.function, tuple(given)) for each, given in backward)]


def _traffic(run: Run, group: Collection[Node], trains: bool) -> tuple[int, int]:
    """The bytes that the group's kernel moves in the forward pass, and in the backward one."""
    computing = [node for node in group if not run.actions[node].moves_data_only]
    if not computing:
        return 0, 0
    reads = {each for node in group for each in run.actions[node].nodes if each not in group}
    lefts = {run.actions[each].nodes[0] for each in run.matmuls}
    results = {node for node in group if node in lefts or node in run.outputs}
    # Inductor would join it to a neighbour outside the run. Its own traffic with that one then costs nothing.
    joined = {node for node in results - lefts if any(_is_inductors(each, run) for each in node.users)}
    forward = _bytes(reads) + _bytes(results - joined)
    only_adds = all(name_of(each) in _PASS_GRADIENTS_ON or run.actions[each].kind is Kind.CAST for each in computing)
    if not trains or only_adds:
        return forward, 0
    return forward, forward + _bytes(each for each in reads if example(each).requires_grad)


def _is_inductors(node: Node, run: Run) -> bool:
    action = None if node in run.actions else read_action(node)
    return action is not None and action.kind is not Kind.MATMUL and not action.moves_data_only


def _elements(node: Node) -> int:
    return math.prod(map(hint_of, example(node).shape))


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(_elements(each) * example(each).dtype.itemsize for each in nodes)
