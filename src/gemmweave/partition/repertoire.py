"""The few plans that together serve a band of M, and which of them each M takes.

The best plan changes with every few rows, but a kernel takes a second to compile. So the cost model rates each plan at
each cell of the band, and a few are picked whose fastest is near the best everywhere. Nothing but the problem enters
into that, so an M gets the same plan, and the same bits, whatever was called before.
"""

from itertools import groupby

import numpy as np

from gemmweave.ir.dtypes import Numbers
from gemmweave.kernels.planning.problem import Problem
from gemmweave.partition.plan import Plan
from gemmweave.partition.search import Search
from gemmweave.partition.sizes import BANDS, band_of, cells_of
from gemmweave.partition.steps import steps_of

WORTH_A_KERNEL = 1.005  # what one more must gain over the band
WORTH_OTHER_CUTS = 1.02  # what those must gain in a cell
POWER_OF_TWO_SHARE = 0.5  # of all calls, whose M is one
AVERSION = 4  # the order of the mean over the cells, which makes one large loss count more than several small ones
FEWER_FROM = 2048  # from this band on, a program of several kernels gets one fewer of each, for its compile time


def repertoire(problem: Problem) -> list[tuple[int, Plan]]:
    """For the band from `problem.fewest_rows` to `problem.rows`: each stretch's last M, and its plan."""
    cells = cells_of(problem.fewest_rows, problem.rows)
    search = Search(problem, cells)
    # The cuts are searched for at a few sizes. In a long program one search takes long enough.
    anchors = [len(cells) // 2] + ([len(cells) - 1, len(cells) // 8] if len(steps_of(problem.graph)) <= 8 else [])
    paths = list(dict.fromkeys(tuple(search.best_path(cell)) for cell in anchors))

    totals, choices = [], []
    for path in paths:
        most = BANDS[band_of(problem.rows)[1]]
        if len(path) > 1 and problem.rows >= FEWER_FROM:
            most = max(most - 1, 1)
        tables = [search.planned[steps].clocks for steps in path]
        picks = [np.array(_pick(table, _shares(cells), most)) for table in tables]
        totals.append(sum(table[picked].min(0) for table, picked in zip(tables, picks, strict=True)))
        choices.append([picked[table[picked].argmin(0)] for table, picked in zip(tables, picks, strict=True)])
    usual = np.argmin(np.log(totals) @ _shares(cells))
    taken = np.argmin([each if at == usual else WORTH_OTHER_CUTS * each for at, each in enumerate(totals)], 0)

    def choice(cell: int) -> tuple[int, ...]:
        return taken[cell], *(each[cell] for each in choices[taken[cell]])

    stretches = []
    for (which, *indices), members in groupby(range(len(cells)), choice):
        kernels = (search.planned[steps].plans[index] for steps, index in zip(paths[which], indices, strict=True))
        stretches.append((int(cells[max(members)]), Plan(problem, tuple(kernels))))
    return stretches


def _shares(cells: Numbers) -> Numbers:
    """The share of calls that each cell is taken to get: the same for each doubling of M, and more at round sizes."""
    is_round = np.log2(cells) % 1 == 0
    shares = (1 - POWER_OF_TWO_SHARE) / cells / np.sum(1 / cells) + POWER_OF_TWO_SHARE * is_round / max(
        is_round.sum(), 1
    )
    return np.asarray(shares / shares.sum())


def _pick(clocks: Numbers, shares: Numbers, most: int) -> list[int]:
    """The rows of a table of plans by cells whose least is near the whole table's. It adds one, then tries swaps."""
    losses = (clocks / clocks.min(0)) ** AVERSION

    def best_beside(others: list[int]) -> tuple[int, float]:
        means = np.minimum(losses, losses[others].min(0, initial=np.inf)) @ shares
        return int(means.argmin()), float(means.min() ** (1 / AVERSION))

    picked: list[int] = []
    loss = np.inf
    while len(picked) < most:
        more = [*picked, best_beside(picked)[0]]
        for place in 2 * list(range(len(more))):
            more[place], new_loss = best_beside(more[:place] + more[place + 1 :])
        if new_loss * WORTH_A_KERNEL > loss:
            break
        picked, loss = more, new_loss
    return picked
