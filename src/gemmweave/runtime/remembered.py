"""The planner's choices in the disk cache: a search takes longer than all the rest of a warm start."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from gemmweave.errors import UnsupportedError
from gemmweave.kernels.families import clocks_of, plans_for
from gemmweave.kernels.planning.problem import Problem
from gemmweave.partition.key import key_of
from gemmweave.partition.repertoire import repertoire
from gemmweave.partition.search import Candidate, Ranked, least_clocks, partition
from gemmweave.runtime.cache import cached
from gemmweave.target.costs import costs_for


def remembered_repertoire(problem: Problem) -> list[tuple[int, dict[str, Any]]]:
    """What `repertoire` gives, with each plan as its choices."""
    return list(remembered(_key(problem), lambda: [(last, plan.choices) for last, plan in repertoire(problem)]))


def remembered_clocks(problem: Problem) -> float:
    """The time of the best plan at the problem's very sizes."""
    return float(remembered(["clocks", *_key(problem)], lambda: least_clocks(problem, _segment_clocks)))


def _segment_clocks(segment: Problem) -> float:
    """The same for one kernel. A model's layers, and the ways to fuse or to save each, share most of theirs."""

    def least() -> float | str:
        rows, cost = np.array(segment.rows, float), costs_for(segment.gpu.arch)
        try:
            return min(float(clocks_of(plan, rows, cost)) for plan in plans_for(segment))
        except UnsupportedError as error:
            return str(error)

    if isinstance(found := remembered(["segment", *_key(segment)], least), str):
        raise UnsupportedError(found)
    return float(found)


def _key(problem: Problem) -> list[str]:
    return [json.dumps(key_of(problem)), repr((problem.gpu, problem.rows, problem.batches, problem.options))]


def remembered(key: Sequence[str], decide: Callable[[], Any]) -> Any:
    """What the planner decides, which must be JSON. The key is all that it depends on, but for the planner itself."""
    return json.loads(cached([*key, _planner_source()], lambda: json.dumps(decide()).encode()))


def replayed(problem: Problem, choices: dict[str, Any]) -> Ranked:
    """The plan that has these choices. It gets the caller's options back, so that nothing takes it for pinned."""
    rankings = []
    for (clocks, plan), *_ in partition(replace(problem, options=problem.options.changed(plan=choices))).rankings:
        unpinned = replace(plan, problem=replace(plan.problem, options=problem.options))
        rankings.append([Candidate(clocks, unpinned)])
    return Ranked(problem, rankings)


@cache
def _planner_source() -> str:
    """A hash of the planner's own code, which is part of the key: another version may choose otherwise."""
    package = Path(__file__).parents[1]
    folders = (package / name for name in ("ir", "target", "transforms", "kernels", "partition"))
    paths = sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".json"))
    return hashlib.sha256(repr([path.read_text() for path in paths]).encode()).hexdigest()
