"""What the planner knows about each architecture. A new one is a row here."""

from dataclasses import dataclass, replace

from gemmweave.target.instructions import MMA_SYNC, WGMMA, Instruction

KIB = 1024
REGISTERS_PER_SM = 64 * KIB


@dataclass(frozen=True)
class Gpu:
    """The rates only rank plans, so a typical card's serve for the whole architecture."""

    arch: str
    sms: int
    shared_per_block: int  # bytes
    shared_per_sm: int
    threads_per_sm: int
    flops_per_clock: int  # on one SM: dense 16-bit with fp32 accumulators, by `instruction`
    bytes_per_clock: int  # from device memory, for the whole chip
    # What its plans may use, which can be less than the hardware has.
    instruction: Instruction = MMA_SYNC
    has_tma: bool = False  # also stmatrix and dependent launch, which came with it
    has_clusters: bool = False
    has_setmaxnreg: bool = False  # so a producer warpgroup can give its registers to the consumers
    runs_on_later_cards: bool = True

    @property
    def version(self) -> int:
        return int(self.arch.removeprefix("sm_"))

    @property
    def has_wgmma(self) -> bool:
        return self.instruction is WGMMA

    def without_wgmma(self) -> "Gpu":
        """The same card for a kernel on mma.sync, which on Hopper reaches about five eighths of wgmma's rate."""
        rate = self.flops_per_clock * 5 // 8 if self.has_wgmma else self.flops_per_clock
        return replace(self, instruction=MMA_SYNC, flops_per_clock=rate, has_clusters=False)

    def shared_limit(self, blocks_per_sm: int = 1) -> int:
        reserved = self.shared_per_sm - self.shared_per_block  # the driver keeps this much for each block
        return self.shared_per_sm // blocks_per_sm - reserved

    def register_limit(self, threads_per_sm: int) -> int:
        return min(255, REGISTERS_PER_SM // threads_per_sm // 8 * 8)


_HOPPER = {"has_tma": True, "has_clusters": True, "has_setmaxnreg": True, "runs_on_later_cards": False}
GPUS = {
    gpu.arch: gpu
    for gpu in (
        # SMs; shared memory per block and per SM; threads; FLOPs and bytes per clock
        Gpu("sm_75", 40, 64 * KIB, 64 * KIB, 1024, 1024, 200),  # T4
        Gpu("sm_80", 108, 163 * KIB, 164 * KIB, 2048, 2048, 1250),  # A100
        Gpu("sm_86", 72, 99 * KIB, 100 * KIB, 1536, 1024, 330),  # A10
        Gpu("sm_89", 142, 99 * KIB, 100 * KIB, 1536, 1024, 330),  # L40S
        Gpu("sm_90", 132, 227 * KIB, 228 * KIB, 2048, 4096, 1750, WGMMA, **_HOPPER),  # H100 SXM
        Gpu("sm_100", 148, 227 * KIB, 228 * KIB, 2048, 2048, 3800, has_tma=True),  # B200
        Gpu("sm_120", 170, 99 * KIB, 100 * KIB, 1536, 512, 680, has_tma=True),  # RTX 5090
    )
}
DEFAULT_ARCH = "sm_90"


def gpu_for(version: int) -> Gpu | None:
    """The row whose plans a card of this compute capability gets: sm_86's for 87. Cards before Turing have none."""
    earlier = (gpu for gpu in reversed(GPUS.values()) if gpu.version <= version)
    return next((gpu for gpu in earlier if gpu.version == version or gpu.runs_on_later_cards), None)
