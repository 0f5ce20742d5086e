"""What the kernels' cost models share."""

from gemmweave.ir.graph import Graph

LAUNCH = 2000  # clocks that a kernel takes at least, right behind another


def bytes_a_row(graph: Graph) -> tuple[int, int]:
    """Loaded and stored."""
    loaded = sum(load.width * load.dtype.size for load in graph.loads if graph.by_row(load))
    return loaded, sum(output.value.width * output.dtype.size for output in graph.outputs if not output.reduction)


def joined(*bounds: float, order: float) -> float:
    """A maximum with a round corner: bounds that are close cost more than the largest, more so at a low order."""
    return float(sum(bound**order for bound in bounds) ** (1 / order))
