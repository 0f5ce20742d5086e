"""The ways in which a tile reaches shared memory. A new one is a row here, and a type in include/pipeline/copy.cuh."""

from dataclasses import dataclass

from gemmweave.target.architectures import Gpu


@dataclass(frozen=True, eq=False)
class CopyKind:
    name: str  # as the `copy` option has it
    cuda: str  # its type, which may use the tile's {box}, and the copy's {bytes} and {aligned}
    since: int  # the first architecture that has it
    alignment: int  # that it needs of the address and the strides, in bytes. At 1 it needs no contiguous axis
    by_map: bool = False  # TMA does the work, from a tensor map
    blocking: bool = False  # the threads wait for their loads


# The fastest first.
COPY_KINDS = (
    CopyKind("tma", "gw::Tma<{box}>", since=90, alignment=16, by_map=True),
    CopyKind("cp_async", "gw::CpAsync<{bytes}>", since=80, alignment=4),
    CopyKind("sync", "gw::Sync<{aligned}>", since=75, alignment=1, blocking=True),
)
# Only for a chain's input in registers: the aligned chunks that cover each row. See include/chain/unaligned.cuh.
COVER = CopyKind("cover", "gw::Cover", since=80, alignment=1)
# Only for a gemm's input whose rows are gathered. See include/pipeline/gather.cuh.
GATHER = CopyKind("gather", "gw::Gather", since=80, alignment=16)


@dataclass(frozen=True)
class Copy:
    """How one operand is loaded."""

    kind: CopyKind
    bytes: int  # moved at a time
    transposed: bool  # whether the tile keeps a column-major operand's order
    reason: str = ""  # why "auto" took no faster kind


def kinds_on(gpu: Gpu) -> list[CopyKind]:
    return [kind for kind in COPY_KINDS if gpu.version >= kind.since]
