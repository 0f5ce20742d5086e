"""The seam between a kind of kernel and the rest: the partitioner, `explain`, the tuner and the exports."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Generic, TypeVar

from gemmweave.ir.dtypes import Numbers
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import Load, Node
from gemmweave.kernels.codegen.outline import Outline
from gemmweave.kernels.codegen.source import KernelSource
from gemmweave.kernels.planning.outputs import Store
from gemmweave.kernels.planning.pins import Pins
from gemmweave.kernels.planning.plan import KernelPlan
from gemmweave.kernels.planning.problem import Problem
from gemmweave.target.copies import Copy
from gemmweave.target.costs import Clocks, Costs

P = TypeVar("P", bound=KernelPlan)

Description = list[tuple[str, str]]  # labels, each with its text


@dataclass(frozen=True)
class Family(Generic[P]):
    name: str  # starts its kernels' names, and is their folder in include/
    plan_type: type[P]
    _: KW_ONLY
    on_tensor_cores: bool = False
    # Why it cannot do a segment of a program, or None if it can.
    refusal: Callable[[Graph], str | None] = lambda graph: "it only finishes what another kernel began"
    # Every plan that fits and agrees with the pins. Raises UnsupportedError if there is none.
    plans: Callable[[Problem, Pins], Sequence[P]] = lambda problem, pins: ()
    # Whether the later families that accept the segment may be faster, and so should be asked too.
    has_rivals: Callable[[Graph], bool] = lambda graph: False
    # How long a plan takes with each of these numbers of rows, in clocks. It must broadcast over the costs too.
    clocks: Callable[[P, Numbers, Costs], Clocks]
    # Fills in a plan's CUDA file.
    emit: Callable[[P, KernelSource], None]
    # What `explain` says of a plan.
    describe: Callable[[P, Outline], Description]
    # For the partitioner's first guess, before anything is planned: the rows that the busiest SM would multiply,
    # given the anchors of some steps, all rows, and the number of SMs. None if it would not take those steps.
    rows_per_sm: Callable[[Sequence[Node | Output], Numbers, int], Numbers | None] = lambda anchors, rows, sms: None
    # The fields that `plans` derives and does not search. From a field's value, the others that the tuner may try.
    buffers: Mapping[str, Callable[[int], Sequence[int]]] = field(default_factory=dict)


def describe_copy(load: Load, copy: Copy, use: str) -> tuple[str, str]:
    unit = "" if copy.kind.by_map else f" of {copy.bytes} bytes"
    order = ", column-major" if copy.transposed else ""
    reason = f" ({copy.reason})" if copy.reason else ""
    return load.argument.name, f"copy {copy.kind.name}{unit}{order}, {use}{reason}"


def describe_fp32(problem: Problem) -> tuple[str, str]:
    how = "rounded to TF32" if problem.options.tf32 else "split into three TF32 products"
    return "fp32", f"{how}, by {problem.gpu.instruction.name}"


def describe_store(store: Store, outline: Outline) -> tuple[str, str]:
    how = "from registers" if store.aligned else "from registers, an element at a time"
    if store.tile:
        how = "by tma" if store.by_tma else "through shared memory, along its unaligned rows"
    return outline.names[store.output], f"{store.output.dtype}, stored {how}"
