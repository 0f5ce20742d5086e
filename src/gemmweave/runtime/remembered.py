"""The planner's choices in the disk cache: a search takes longer than all the rest of a warm start."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from gemmweave.kernels.planning.problem import Problem
from gemmweave.partition.key import key_of
from gemmweave.partition.repertoire import repertoire
from gemmweave.partition.search import Candidate, Ranked, partition
from gemmweave.runtime.cache import cached


def remembered_repertoire(problem: Problem) -> list[tuple[int, dict[str, Any]]]:
    """What `repertoire` gives, with each plan as its choices."""
    return list(remembered(_key(problem), lambda: [(last, plan.choices) for last, plan in repertoire(problem)]))


def remembered_clocks(problem: Problem) -> float:
    """The time of the best plan at the problem's very sizes."""
    return float(remembered(["clocks", *_key(problem)], lambda: partition(problem).clocks))


def _key(problem: Problem) -> list[str]:
    return [json.dumps(key_of(problem)), repr((problem.gpu, problem.rows, problem.batches, problem.options))]


def remembered(key: Sequence[str], decide: Callable[[], Any]) -> Any:
    """What the planner decides, which must be JSON. The key is all that it depends on, but for the planner itself."""
    return json.loads(cached([*key, *_planner_source()], lambda: json.dumps(decide()).encode()))


def replayed(problem: Problem, choices: dict[str, Any]) -> Ranked:
    """The plan that has these choices. It gets the caller's options back, so that nothing takes it for pinned."""
    rankings = []
    for (clocks, plan), *_ in partition(replace(problem, options=problem.options.changed(plan=choices))).rankings:
        unpinned = replace(plan, problem=replace(plan.problem, options=problem.options))
        rankings.append([Candidate(clocks, unpinned)])
    return Ranked(problem, rankings)


@cache
def _planner_source() -> list[str]:
    """The planner's own code, which is part of the key: another version may choose otherwise."""
    package = Path(__file__).parents[1]
    folders = (package / name for name in ("ir", "target", "transforms", "kernels", "partition"))
    paths = sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".json"))
    return [path.read_text() for path in paths]
