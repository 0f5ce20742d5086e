"""What the plan of every kernel provides."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from gemmweave.ir.graph import Output
from gemmweave.kernels.planning.pins import Pins
from gemmweave.kernels.planning.problem import Problem

ALL_ROWS = (1 << 31) - 1  # as a tile's height: the whole of M, whatever it is
ADDED_LATER = {"added later": True}  # a field's metadata, if stored tunings may lack it


class Grid(NamedTuple):
    """How the launcher counts blocks for any M. Its members are those of gw_kernel in launcher.h."""

    tile_rows: int
    tiles_across: int  # for each tile_rows of each batch
    max_blocks: int  # up to here each tile gets a block; beyond, blocks take several
    share: int = 0  # if not 0, there are as many whole waves of blocks as leave each at least this many tiles
    cluster: int = 1
    is_exact: int = 0  # the kernel counts on these numbers, so an export keeps them on a card with other SMs


class Scratch(NamedTuple):
    """A region of a call's workspace, as gw_scratch in launcher.h. Its contents start out undefined."""

    owner: object
    fixed_bytes: int = 0
    unit_bytes: int = 0  # for each unit_rows of each batch
    unit_rows: int = 1
    most_units: int = ALL_ROWS
    restarts: bool = False  # it takes the place of the regions since the first that does, which are no longer needed

    def bytes(self, rows: int, batches: int) -> int:
        return self.fixed_bytes + self.unit_bytes * min(-(-rows // self.unit_rows), self.most_units) * batches


class RegisterSplit(NamedTuple):
    """Each thread's registers after setmaxnreg."""

    producer: int
    consumer: int


@dataclass(frozen=True, repr=False, kw_only=True)
class KernelPlan:
    """A subclass's fields are its choices, which `plan={...}` can pin. Everything else follows from them."""

    problem: Problem
    blocks_per_sm = 1  # a choice only where a subclass makes it a field

    @classmethod
    def field_names(cls) -> list[str]:
        return [each.name for each in fields(cls) if each.name != "problem"]

    @classmethod
    def completed(cls, pins: Mapping[str, Any]) -> Pins:
        """Pins on all of a plan's older fields are a whole plan, from before the later ones. Those then stay off."""
        later = {each.name: each.default for each in fields(cls) if each.metadata == ADDED_LATER}
        is_whole = all(name in pins or name in later for name in cls.field_names())
        return Pins(later | dict(pins) if is_whole else pins)

    @property
    def choices(self) -> dict[str, Any]:
        """The fields that, given as `plan=`, reproduce the kernel."""
        return {name: getattr(self, name) for name in self.field_names()}

    @property
    def grid(self) -> Grid:
        raise NotImplementedError

    @property
    def shared_bytes(self) -> int:
        raise NotImplementedError

    @property
    def registers(self) -> int:
        """An estimate of a thread's peak. The compiler's report has the last word."""
        raise NotImplementedError

    @property
    def threads(self) -> int:
        return 128

    @property
    def launch_registers(self) -> int:
        """The registers that every thread starts with."""
        return self.problem.gpu.register_limit(self.threads * self.blocks_per_sm)

    @property
    def register_split(self) -> RegisterSplit | None:
        """None where all threads keep the registers that they start with."""
        return None

    @property
    def register_limit(self) -> int:
        return self.register_split.consumer if self.register_split else self.launch_registers

    @property
    def spare_registers(self) -> int:
        return self.register_limit - self.registers

    @property
    def scratch(self) -> tuple[Scratch, ...]:
        return ()

    @property
    def totals(self) -> Mapping[Output, Scratch]:
        """The sums that it finishes, each with the region that would carry it from one round of rows to the next."""
        return {}

    def kernels(self) -> tuple["KernelPlan", ...]:
        """This kernel, with those that prepare and finish its work, in launch order."""
        return (self,)

    def suits(self, rows: int, batches: int) -> bool:
        """Whether to use it at these sizes, which it was not planned for. It is right at any."""
        return True

    def shortage(self) -> str | None:
        """What the plan needs more of than the GPU has."""
        gpu = self.problem.gpu
        for what, needed, limit in (
            ("threads on an SM", self.threads * self.blocks_per_sm, gpu.threads_per_sm),
            ("threads in a block", self.threads, 1024),
            ("registers a thread", self.registers, self.register_limit),
            ("bytes of shared memory", self.shared_bytes, gpu.shared_limit(self.blocks_per_sm)),
        ):
            if needed > limit:
                return f"it would need {needed} {what}, and {gpu.arch} has {limit}"
        return None
