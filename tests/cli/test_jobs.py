"""`gemmweave run` on programs that are more than a chain: groups, several phases, and nested results."""

from pathlib import Path

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.cli import run as running
from gemmweave.cli.data import with_random_arrays
from gemmweave.cli.job import Job, load_job


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


X, W = gw.Spec((40, 16), "fp16"), gw.Spec((3, 16, 16), "fp16")
OTHERS = {
    "grouped": (lambda x, w, ends: x @ w[gw.groups(ends[1:])].T, (X, W, gw.Spec((4,), "int32"))),
    "merged": (lambda x, w: gw.softmax(x @ w[0].T).amax(-1) * 2, (X, W)),
    "ids": (lambda x, w: {"ids": (x @ w[0].T).argmax(-1), "none": None, "signs": [(x @ w[0].T > 0).bool()]}, (X, W)),
}


@pytest.fixture
def job_of(monkeypatch):
    """Makes a job of OTHERS, which is never compiled and is checked 16 rows at a time."""
    monkeypatch.setattr(running, "_compile", lambda *_, **__: None)
    monkeypatch.setattr(running, "CHECKED_AT_ONCE", 16)

    def make(name):
        function, specs = OTHERS[name]
        return Job(gw.fuse(function), dict(zip(("x", "w", "ends"), specs, strict=False)))

    return make


@pytest.mark.parametrize("name", ["grouped", "merged"])
def test_rows_whose_place_matters_are_checked_together(job_of, name):
    assert running.run_job(job_of(name), "cpu", inputs=None, output=None, sized=False)


def test_the_ends_cover_random_rows_and_follow_a_cap(job_of, monkeypatch):
    monkeypatch.setattr(running, "EMULATED_ROWS", 20)
    whole = with_random_arrays(job_of("grouped"))
    capped = running._capped(whole)
    assert (whole.arguments["ends"][-1], capped.arguments["ends"][-1]) == (40, 20)
    np.testing.assert_array_equal(capped()[0], whole()[0][:20])


PHASED = """
import gemmweave as gw

def moe(x, ids, shares, w):
    by = gw.route(ids, experts=len(w))
    return by.combine(gw.relu(by.dispatch(x) @ w[by].T), shares)

def scaled(temporary0, w):
    return temporary0 @ (w * 2).T

x, w = gw.Spec((40, 16), "fp16"), gw.Spec((5, 16, 16), "fp16")
experts = gw.fuse(moe).compile(x, gw.Spec((40, 2), "int64"), gw.Spec((40, 2), "fp16"), w)
weight = gw.fuse(scaled).compile(x, gw.Spec((40, 16), "fp16"))
"""


def test_a_program_of_several_phases_runs_at_any_m(cli):
    Path("phased.py").write_text(PHASED)
    done = cli("run phased.py:weight --m 9 --output y.npy")
    assert done.status == 0 and done.line("program") == "scaled, M=9, 2 phases, random data"
    assert "emulator" in done.line("device") and np.load("y.npy").shape == (9, 40)
    assert "at M=18:" in cli("explain phased.py:experts --m 9").out


def test_random_ids_reach_every_expert_and_each_phase_is_judged(cli, monkeypatch):
    Path("phased.py").write_text(PHASED)
    assert set(with_random_arrays(load_job("phased.py:experts", None, None)).arguments["ids"].flat) == set(range(5))
    assert cli("run phased.py:experts --device cpu").status == 0

    def with_a_wrong_weight(job, emulated):  # which the matmul after it would agree with
        return [each + (not job.calls[0].graph.matmuls) for each in job()], 1

    monkeypatch.setattr(running, "_on_host", with_a_wrong_weight)
    assert cli("run phased.py:weight --device cpu").line("check").startswith("FAILED: 640 of 2240")


def test_nested_results_of_integers_and_bools_are_saved_in_their_types(job_of):
    assert running.run_job(job_of("ids"), "cpu", inputs=None, output=Path("y.npz"), sized=False)
    with np.load("y.npz") as saved:
        assert [saved[name].dtype for name in saved] == [np.int64, np.bool_]
