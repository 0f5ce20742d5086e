"""The backward kernel: a chain's layers again and then their gradients, with the weights' gradients kept on the chip.

schedule.py orders the work of one tile of rows, plan.py adds registers, shared memory and the grid, search.py lists the
choices that fit, and cost.py ranks them.
"""

from gemmweave.kernels.backward.cost import clocks
from gemmweave.kernels.backward.emit import emit
from gemmweave.kernels.backward.plan import BackwardPlan
from gemmweave.kernels.backward.search import plans, refusal
from gemmweave.kernels.codegen.outline import Outline
from gemmweave.kernels.family import Description, Family, describe_copy, describe_store


def describe(plan: BackwardPlan, outline: Outline) -> Description:
    lines = [
        ("blocks", f"up to {plan.grid.max_blocks}, persistent, of {plan.warpgroups} x 128 threads with 64 rows each")
    ]
    if plan.slice:
        lines.append(("slices", f"{plan.slices} of {plan.slice} columns of the hidden layer, one to a block"))
    lines += [describe_copy(load, plan.copy(load), "resident") for load in plan.resident]
    lines += [describe_copy(load, plan.copy(load), f"{plan.stages_of(load)} stages") for load in plan.schedule.inputs]
    lines += [(outline.names[each.output], "summed in registers, across a block's tiles") for each in plan.partial_sums]
    lines += [(outline.names[each], "stored by TMA, from its outer sum's tile") for each in plan.stored_tiles]
    return lines + [describe_store(store, outline) for store in plan.stores]


FAMILY = Family(
    "backward",
    BackwardPlan,
    on_tensor_cores=True,
    refusal=refusal,
    plans=plans,
    clocks=clocks,
    emit=emit,
    describe=describe,
    buffers={"stages": lambda now: (now - 1, now + 1), "staging": lambda now: (0, 2048, 4096)},
)
