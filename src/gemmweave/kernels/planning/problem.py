"""Everything that a plan depends on."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

from gemmweave.ir.dtypes import FP32, TF32, DType
from gemmweave.ir.graph import Graph, Port
from gemmweave.ir.nodes import Contract, Load, Node
from gemmweave.ir.routing import Gathered
from gemmweave.ir.scaling import ScaledContract
from gemmweave.kernels.planning.options import Options
from gemmweave.target.architectures import Gpu
from gemmweave.target.instructions import Mma


class Layout(NamedTuple):
    """What a kernel may assume about a port's memory. The strides themselves are run-time values."""

    order: Literal["row", "col", "any"] = "any"  # which of the last two axes is contiguous, if either
    alignment: int = 1  # bytes: of the address and the other strides, and of an output's contiguous extent


PADDED = Layout("row", 32)  # of what kernels leave in the workspace. A caller's array is never taken for more than 16


@dataclass(frozen=True, eq=False)
class Problem:
    graph: Graph  # lowered
    layouts: Mapping[Port, Layout]
    gpu: Gpu
    options: Options
    # The plan is chosen for these sizes, and is right for any.
    rows: int
    batches: int
    fewest_rows: int = 0  # of the calls that it serves, if that is fewer
    realigned: Mapping[Load, Layout] = field(default_factory=dict)  # the given layouts of those that are copied first
    gathered_along_k: Collection[Load] = ()  # in the GEMM that stands for a weight's gradient

    def at(self, rows: int, batches: int) -> Self:
        """The same problem, for exactly these sizes."""
        return replace(self, rows=rows, batches=batches, fewest_rows=0)

    def is_contiguous(self, port: Port, alignment: int) -> bool:
        """Whether the port's rows are contiguous, and start at multiples of this many bytes."""
        return self.layouts[port].order == "row" and self.layouts[port].alignment >= alignment

    def gathers(self, load: Node) -> bool:
        """Whether the kernel that multiplies the operand also gathers it."""
        return load in self.gathered_along_k or (isinstance(load, Gathered) and load not in self.realigned)

    def splits_sectors(self, load: Load) -> bool:
        """Whether its rows, if they are packed, start amid the sectors of 32 bytes in which L2 is read."""
        return self.layouts[load] == ("row", 16) and load.width * load.dtype.size % 32 != 0

    def operand_type(self, operand: Node) -> DType:
        """The type that a kernel holds an operand of a product in."""
        return TF32 if operand.dtype is FP32 and self.options.tf32 else operand.dtype

    @property
    def stays_in_fp32(self) -> bool:
        """Whether no operand of a product, and no result, has fewer bits."""
        types = [
            *map(self.operand_type, self.graph.factors),
            *(y.dtype for y in self.graph.outputs if y.dtype.is_float),
        ]
        return set(types) == {FP32}

    def mma(self, matmul: Contract) -> Mma:
        row = self.gpu.instruction.row_for(self.operand_type(matmul.left), self.operand_type(matmul.right))
        assert row  # lowering has checked the pair
        return row

    def promotes(self, matmul: Contract) -> bool:
        """Whether the tensor cores may sum only a part of K, so that fp32 adds up the parts."""
        may_be_fast = self.options.fast_accum and matmul.left.dtype.is_fp8 and not isinstance(matmul, ScaledContract)
        return self.mma(matmul).needs_promotion and not may_be_fast

    def splits(self, matmul: Contract) -> bool:
        """Whether its fp32 operands are multiplied in two parts each."""
        return self.mma(matmul).products > 1

    def fold(self, matmul: Contract) -> str:
        """How the sums over a part of K reach the accumulators, as a type of include/mma/."""
        return "gw::Split" if self.splits(matmul) else "gw::Promote" if self.promotes(matmul) else "gw::Direct"
