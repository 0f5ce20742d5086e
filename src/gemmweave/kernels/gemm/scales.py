"""How a gemm kernel holds the block scales of its operands. See include/gemm/block_scales.cuh."""

import math
from typing import NamedTuple

from gemmweave.ir.scaling import Scales, blocks_in


class ScaleSource(NamedTuple):
    """One operand's scales, for a warp's part of a tile."""

    scales: Scales
    of_rows: bool  # of the accumulators
    extent: int  # the warp's strips, or else its columns

    @property
    def span(self) -> int:
        """How many neighbouring columns are sure to share a scale."""
        return math.gcd(self.extent, self.scales.block_rows)

    @property
    def cuda(self) -> str:
        return "gw::RowScales" if self.of_rows else "gw::SpanScales" if self.span > 1 else "gw::ColumnScales"

    @property
    def registers(self) -> int:
        """A line has its place, and its scales in this round and in the next. Then come the current ones."""
        if self.of_rows or self.span == 1:
            return 4 * (2 * self.extent if self.of_rows else self.extent // 4)
        spans = self.extent // self.span
        return 3 * blocks_in(spans, 8) + spans

    @property
    def k_blocks(self) -> int:
        return self.scales.load.width
