"""What the kernels' cost models share."""

from gemmweave.ir.graph import Graph
from gemmweave.plan.kernel import KernelPlan

LAUNCH = 2000  # clocks that a kernel takes at least, right behind another
SLACK_REGISTERS = 32  # that ptxas takes beyond the estimate, where it may


def bytes_a_row(graph: Graph) -> tuple[int, int]:
    """Loaded and stored."""
    loaded = sum(load.cols * load.dtype.size for load in graph.loads if graph.by_row(load))
    return loaded, sum(each.cols * each.dtype.size for each in graph.outputs if each.has_rows and each.has_columns)


def late_start(plan: KernelPlan, blocks: int) -> float:
    """From 0 to 1. A launch is hidden if its blocks find room beside those of a like kernel before, or on idle SMs."""
    gpu, together = plan.problem.gpu, plan.blocks_per_sm + 1
    registers = plan.registers + SLACK_REGISTERS <= gpu.register_limit(together * plan.threads) or plan.threads == 128
    beside = registers and not plan.regrouped and plan.shared_bytes <= gpu.shared_limit(together)
    return 0 if beside or not gpu.has_tma else min(1, max(0, 16 * blocks / gpu.sms - 8))


def joined(*bounds: float, order: float) -> float:
    """A maximum with a round corner: bounds that are close cost more than the largest, more so at a low order."""
    return float(sum(bound**order for bound in bounds) ** (1 / order))
