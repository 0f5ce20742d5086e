"""What things cost on a card. `python -m benchmarks.fit` fits these to timings, and writes them into fitted/."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from gemmweave.target.architectures import DEFAULT_ARCH

FITTED = Path(__file__).parent / "fitted"
VERSION = 1
CLOCKS_PER_MICROSECOND = 1755  # the unit of all times here, whatever a card's real clock is

Clocks = Any  # a number, or an array with one for each size


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Clocks, unless a name says otherwise. A line is up to 128 contiguous bytes."""

    # Starting a kernel.
    small_kernel: float  # all that one takes which has next to no work
    rows_start: float  # of a rows or a route kernel, whose loads are counted apart
    gemm_start: float  # from the launch to the first stage's arrival
    chain_start: float  # the same, to a chain's first rows
    backward_starts: float  # in a chain's: its code is longer, and runs cold for a first tile
    scales_start: float  # on top of a GEMM's, with block scales
    lookup: float  # a load that others need for their addresses: of the groups' ends, or of gathered rows' numbers
    cluster_start: float
    exposed_launch: float  # where the kernel before leaves no room to start beside it

    # Device memory and L2.
    load_latency: float
    stored_byte: float  # in loaded ones
    split_store: float  # on top of that, where rows end amid a sector of 32 bytes
    cut_row_bytes: float  # on top, wherever a row of a result passes from one tile to the next
    unstaged_byte: float  # on top of a loaded one, for a chain's rows that go straight into registers
    with_share: float  # a factor, where blocks make way for new ones and so faster SMs get more
    crowded: float  # a factor, where an SM has many loads in flight
    exposed_rows: float  # the share of a chain's first loads and last stores that nothing hides
    intermediate_share: float  # of an intermediate's traffic, which counts again: it shares L2 and the power limit
    realign_passes: float  # what copying an operand to aligned rows is worth in reads of it
    l2_bytes: float  # that it holds of what all SMs read
    l2_bytes_per_clock: float  # for each SM of the chip
    shared_reads: float  # n neighbouring SMs that want a line cause n to this power fewer reads
    input_multicast: float  # the same for the n blocks of a cluster, which share a tile of the input
    weight_multicast: float  # or one of a weight
    streamed_misses: float  # the share of stream-K's repeated reads that are too far apart for L2
    drifted_share: float  # of a group's weights, which its second tile reads from device memory again

    # Loading into an SM.
    line: float
    split_sectors: float  # a factor, for rows that start amid a sector
    filled_line: float  # on top of that, for one past the end of M
    strip: float  # one box of 16 rows
    cluster_latency: float  # on top of a load's, where the blocks of a cluster all have to free its stage
    resident_line: float  # of a chain's weight, which all SMs load at once
    ring_line: float  # what a chain waits for one of a streamed weight, with one free slot
    ring_coupling: float  # a factor, since warpgroups that share a ring cannot drift apart
    ring_multicast: float  # a cluster of n blocks waits n to this power less
    copy: float  # one instruction of cp.async in a GEMM's ring
    chain_copy: float  # the same, or a plain load, in a chain
    cover: float  # the same, by the copy for unaligned rows
    blocking_load: float  # the wait for a few plain loads

    # Multiplying.
    shared_bytes_per_clock: float  # as the tensor cores' operands
    stage: float  # the least that one takes: barriers, and issuing
    lone_warpgroup: float  # a factor, for the tensor cores' time where each wgmma waits for the last
    drain: float  # from a wgmma's end to the next instruction that needs it
    wgmma: float  # on the tensor cores, beyond its arithmetic
    slice: float  # the fences around one of a chain's
    lockstep: float  # a factor, where a chain's warpgroups get in each other's way
    split_waits: float  # a factor, for converting and folding split products
    warp_split: float  # one element of an fp32 weight that every warp splits for itself
    column_scale: float  # a strip's wait for one column's block scale
    tensor_power: float  # the clocks that the power limit allows for one of the tensor cores'
    l2_power: float  # the same, for a byte from L2
    shared_power: float  # and for one from shared memory
    handover: float  # the fences and the counter, where blocks share a tile
    partial_bytes_per_clock: float  # of its partial sums
    stream_k_unit: float  # finding the next part of a tile

    # Epilogues.
    tile: float  # a GEMM's bookkeeping
    instruction: float
    special: float  # one instruction of the special-function units
    overlapped_share: float  # of a chain's epilogue, which its own warpgroup's wgmma can cover
    tma_store: float  # one box
    stored_line: float  # from the SM to L2
    direct_column: float  # of a strip that is stored from registers
    row_store: float  # one instruction that stores along an unaligned row
    operand_subtile: float  # the wait for one of a matrix in device memory
    chain_instruction: float
    chain_special: float
    slice_wait: float  # for a slice's wgmma, if no other is queued
    beside_mainloop: float  # a factor, for an epilogue that shares the SM with another warpgroup's mainloop
    idle_epilogues: float  # how many of them device memory is idle for

    # Kernels on CUDA cores.
    round_of_loads: float
    span: float  # one pass over a span of a row
    ranking: float  # each of 16 warps ranks 32 ids

    # Where two bounds are close, the time exceeds both. These are the orders of the p-norms that say by how much.
    units_order: float  # the units that a GEMM's stage needs
    turns_order: float  # the two warpgroups of a pingpong GEMM
    power_order: float
    memory_order: float
    streamed_order: float  # stream-K's work, and its reads
    chain_memory_order: float
    contention_order: float  # a chain's warpgroups


@cache
def costs_for(arch: str) -> Costs:
    """An architecture that nobody has fitted takes Hopper's, beside its own rates from architectures.py."""
    path = FITTED / f"{arch}.json"
    return Costs(**json.loads((path if path.exists() else FITTED / f"{DEFAULT_ARCH}.json").read_text())["costs"])
