"""The tensor cores' instructions: a row for each pair of operand types that an instruction takes."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from gemmweave.ir.dtypes import BF16, E4M3, E5M2, FP16, FP32, TF32, DType


class Mma(NamedTuple):
    left: DType
    right: DType
    since: int  # the first architecture that has it
    k: int  # the depth of one instruction
    transposes: bool = True  # it can read an operand that is not contiguous along K
    needs_promotion: bool = False  # it keeps too few bits of a running sum, so long sums go on in fp32 outside it
    products: int = 1  # the instructions that one step takes. See include/mma/tf32.cuh

    @property
    def issued(self) -> "Mma":
        """The row of the instruction itself."""
        return self._replace(left=TF32, right=TF32, needs_promotion=False, products=1) if self.products > 1 else self


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    cuda: str  # its type in include/mma/multiply.cuh
    rows: tuple[Mma, ...]

    def row_for(self, left: DType, right: DType) -> Mma | None:
        return next((row for row in self.rows if (row.left, row.right) == (left, right)), None)


def _rows(fp16: int, bf16: int, fp8: int) -> tuple[Mma, ...]:
    """An instruction's rows, given the architecture that each type came with. TF32 came with bf16."""
    pairs = product((E4M3, E5M2), repeat=2)
    narrow = (Mma(left, right, since=fp8, k=32, transposes=False, needs_promotion=True) for left, right in pairs)
    rounded = Mma(TF32, TF32, since=bf16, k=8, transposes=False)
    split = rounded._replace(left=FP32, right=FP32, needs_promotion=True, products=3)
    return Mma(FP16, FP16, since=fp16, k=16), Mma(BF16, BF16, since=bf16, k=16), *narrow, rounded, split


MMA_SYNC = Instruction("mma.sync", "gw::MmaSync", _rows(fp16=75, bf16=80, fp8=89))
WGMMA = Instruction("wgmma", "gw::Wgmma", _rows(fp16=90, bf16=90, fp8=90))
MMAS = (*MMA_SYNC.rows, *WGMMA.rows)
WIDEST_MMA = 256  # the columns of one wgmma, and all the accumulators that a thread's registers hold beside the rest


def first_architecture_with(dtype: DType) -> int:
    """A type's conversions came with its tensor cores. Types that those do not take are on every architecture."""
    return min((row.since for row in MMAS if row.left is dtype), default=0)
