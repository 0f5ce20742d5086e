"""Proof that the emulator catches faults: each mutant of the device library must fail, and for its own reason."""

import re
from types import SimpleNamespace

import pytest

import gemmweave as gw
from gemmweave.emulator import compiler, device, emulator
from gemmweave.runtime.nvrtc import library_headers
from tests.emulator.mutants import BY_HEADER, TOO_EARLY, WRONG
from tests.emulator.programs import PROGRAMS, check
from tests.support.programs import product

MUTANTS = {(header, name): mutant for header, named in BY_HEADER.items() for name, mutant in named.items()}

# One or two for each family. All others are in the sweep.
QUICK = [
    ("pipeline/ring.cuh", "no wait for an empty stage"),
    ("pipeline/copy.cuh", "no wait for a group of cp.async"),
    ("gemm/specialized.cuh", "one lane speaks for all that read scales"),
    ("gemm/partial_sums.cuh", "no wait for the last part"),
    ("epilogue/store.cuh", "no proxy fence before a store"),
    ("chain/kernel.cuh", "no sync between batches"),
    ("chain/weight_ring.cuh", "a slot freed while it is multiplied"),
    ("backward/kernel.cuh", "no meeting before an outer sum"),
    ("backward/kernel.cuh", "no wait for earlier kernels"),
    ("route/kernel.cuh", "no sync after the ids are counted"),
    ("rows/kernel.cuh", "no sync after the warps' results"),
    ("sums/kernel.cuh", "no sync before the warps' states are read"),
]
QUICK_PROGRAMS = {MUTANTS[each].program for each in QUICK}


def sweep_unless(is_quick):
    return () if is_quick else pytest.mark.sweep


def places(header, text):
    return list(re.finditer(r"\s*".join(map(re.escape, text.split())), library_headers()[header]))


def mutate(monkeypatch, header, mutant):
    (place,) = places(header, mutant.old)
    changed = place.string[: place.start()] + mutant.new + place.string[place.end() :]
    monkeypatch.setattr(compiler, "library_headers", lambda: {**library_headers(), header: changed})
    # Loaded kernels are known by their source, which a mutant shares with the original.
    monkeypatch.setattr(emulator(), "_functions", {})


@pytest.fixture(autouse=True)
def usual_completion_afterwards():
    yield
    emulator().completion = "late"


def test_each_mutant_changes_one_place_and_each_program_has_a_mutant():
    counts = {(header, name): len(places(header, mutant.old)) for (header, name), mutant in MUTANTS.items()}
    assert {key: count for key, count in counts.items() if count != 1} == {}
    assert {mutant.program for mutant in MUTANTS.values()} == set(PROGRAMS)


@pytest.mark.parametrize("name", [pytest.param(each, marks=sweep_unless(each in QUICK_PROGRAMS)) for each in PROGRAMS])
def test_the_library_itself_passes(name):
    PROGRAMS[name]()


@pytest.mark.parametrize(
    ("header", "name"), [pytest.param(*each, marks=sweep_unless(each in QUICK)) for each in MUTANTS]
)
def test_a_mutant_is_caught(monkeypatch, header, name):
    mutant = MUTANTS[header, name]
    mutate(monkeypatch, header, mutant)
    with pytest.raises(AssertionError if mutant.report == WRONG else gw.DeviceError, match=mutant.report):
        PROGRAMS[mutant.program]()


@pytest.mark.sweep
def test_the_realign_kernel_must_wait_for_earlier_kernels(monkeypatch, data):
    """Its wait is in the generated source, and so has no row."""

    def build_without_it(kernel):
        source = kernel.source.replace("gw::ptx::wait_for_earlier_kernels();", "")
        return compiler.build_kernel(SimpleNamespace(name=kernel.name, source=source))

    arrays, plan = (data.integers(64, 63), data.integers(64, 63)), {"realign": "all"}
    check(product, *arrays, plan=plan)
    monkeypatch.setattr(device, "build_kernel", build_without_it)
    monkeypatch.setattr(emulator(), "_functions", {})
    with pytest.raises(gw.DeviceError, match=f"{TOO_EARLY}, at realign/kernel.cuh"):
        check(product, *arrays, plan=plan)


def test_a_fault_names_the_very_line_and_the_next_kernel_runs(monkeypatch):
    header = "pipeline/copy.cuh"
    mutant = MUTANTS[header, "a barrier count too high"]
    with monkeypatch.context() as patch, pytest.raises(gw.DeviceError, match="the emulator found a fault") as caught:
        mutate(patch, header, mutant)
        PROGRAMS[mutant.program]()
    line = int(re.search(r"copy.cuh:(\d+)", str(caught.value))[1])
    assert "barrier_wait" in library_headers()[header].splitlines()[line - 1]
    PROGRAMS[mutant.program]()
