"""The plans that are worth timing, the most promising first. Each is given as its choices, with `copy`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gemmweave.errors import Error
from gemmweave.kernels.families import FAMILIES, family_of
from gemmweave.kernels.planning.problem import Problem
from gemmweave.partition.plan import Plan
from gemmweave.partition.search import Candidate, Ranked, partition
from gemmweave.partition.steps import steps_of
from gemmweave.target.copies import kinds_on

Choices = dict[str, Any]

TRUSTED = 10  # of a kernel's best candidates, before those that differ from all of them in some field
HOPELESS = 1.6  # times the best time, by the cost model
MAX_TOGGLES = 8


def pinned(problem: Problem, choices: Mapping[str, Any]) -> Problem:
    fields = {name: value for name, value in choices.items() if name != "copy"}
    return replace(problem, options=problem.options.changed(copy=choices.get("copy", "auto"), plan=fields))


def choices_of(plan: Plan) -> Choices:
    return plan.choices | {"copy": plan.problem.options.copy}


def proposals(problem: Problem, count: int) -> list[Choices]:
    """The best of each partition and copy kind, and then plans that differ from one of those in one kernel.

    Those are ordered by the kernel's place in its ranking, times `rivals`. So a partition with many kernels, or one
    that the cost model expects to be slower, has fewer of each kernel's candidates tried.
    """
    first = partition(problem)
    others = (each for each in _alternatives(problem, first) if each.clocks < HOPELESS * first.clocks)
    ordered: list[tuple[float, Plan]] = []
    for ranked in (first, *others):
        handicap, best = ranked.clocks / first.clocks, ranked.best.main_kernels
        rivals = len(ranked.rankings) * (1 if ranked is first else 4 * handicap**4)
        ordered.append((0, ranked.best))
        for index, ranking in enumerate(ranked.rankings):
            for place, (_, kernel) in enumerate(_spread(ranking)[1 : count + 1], 1):
                ordered.append((place * rivals, Plan(ranked.problem, (*best[:index], kernel, *best[index + 1 :]))))
    return [choices_of(plan) for _, plan in sorted(ordered, key=lambda each: each[0])[:count]]


def neighbours(best: Choices, others: Sequence[Choices], fixed: Mapping[str, Any]) -> Iterator[Choices]:
    """The fastest plan so far, with a kernel of a runner-up or with another buffer. Some of these will not fit."""
    kernels = best.get("kernels") or [best]

    def changed(index: int, fields: Mapping[str, Any]) -> Choices:
        if "kernels" not in best:
            return best | dict(fields)
        return best | {"kernels": [*kernels[:index], kernels[index] | fields, *kernels[index + 1 :]]}

    for other in others:
        if "kernels" in best and (other.get("cuts"), other["copy"]) == (best["cuts"], best["copy"]):
            yield from (changed(index, fields) for index, fields in enumerate(other["kernels"]))
    for index, kernel in enumerate(kernels):
        family = next(each for each in FAMILIES if set(each.plan_type.field_names()) == kernel.keys() - {"copy"})
        for name, values_near in family.buffers.items():
            if name not in fixed and "kernels" not in fixed:
                yield from (changed(index, {name: value}) for value in values_near(kernel[name]))


def _alternatives(problem: Problem, first: Ranked) -> Iterator[Ranked]:
    """The partitions with no cut, with every cut and with one cut toggled, and those with another copy kind."""
    cuts, places = {steps.start for steps in first.best.steps[1:]}, range(1, len(steps_of(problem.graph)))
    toggled = (cuts ^ {place} for place in places[:: 1 + len(places) // MAX_TOGGLES])
    options: list[dict[str, Any]] = []
    if not problem.options.plan:
        distinct = dict.fromkeys(tuple(sorted(each)) for each in (set(), set(places), *toggled) if each != cuts)
        options += [{"plan": {"cuts": each}} for each in distinct]
    if problem.options.copy == "auto":
        options += [{"copy": kind.name} for kind in kinds_on(problem.gpu)[1:]]
    for each in options:
        with suppress(Error):
            yield partition(replace(problem, options=problem.options.changed(**each)))


def _spread(ranking: Sequence[Candidate]) -> list[Candidate]:
    """The hopeful candidates, reordered for variety.

    The cost model is most often wrong about one value of one field, so each value's best candidate comes early.
    """
    hopeful = [each for each in ranking if each.clocks < HOPELESS * ranking[0].clocks]
    seen: set[tuple[str, Any]] = set()
    early, late = list[Candidate](), list[Candidate]()
    for place, candidate in enumerate(hopeful):
        buffers = family_of(candidate.plan).buffers
        fields = {field for field in candidate.plan.choices.items() if field[0] not in buffers}
        (early if place < TRUSTED or fields - seen else late).append(candidate)
        seen |= fields
    return early + late
