"""The block scales of a gemm kernel's operands, as each stage holds them. See include/gemm/block_scales.cuh."""

import math
from typing import NamedTuple

from gemmweave.ir.scaling import Scales


class ScaleFactor(NamedTuple):
    scales: Scales
    lines: int  # of its operand's tile
    left: bool  # it scales the accumulators' rows
    place: int  # among a stage's scales, in bytes

    @property
    def span(self) -> int:
        """How many neighbouring lines are sure to share a scale, wherever their tile starts."""
        return math.gcd(self.lines, self.scales.block_rows)

    @property
    def entries(self) -> int:
        return self.lines // self.span

    @property
    def bytes(self) -> int:
        return 4 * self.entries
