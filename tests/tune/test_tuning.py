"""The tuner, on the emulator."""

import ml_dtypes
import numpy as np
import pytest

import gemmweave as gw
from gemmweave.tune import search, trial
from tests.support.harness import Bench, Data, laid_out, problem_of
from tests.support.programs import chain_specs, relu_chain
from tests.support.tuning import WIDTHS, compiled_chain, entries, is_tuned


@pytest.fixture
def runs(monkeypatch):
    """Each plan that is run is given to the functions that are added, which may change its time or its results."""
    hooks, really = [], trial._OnHost.run

    def run(self, timed, replays):
        outcome = really(self, timed, replays)
        for hook in hooks:
            outcome = hook(timed._options, *outcome)
        return outcome

    monkeypatch.setattr(trial._OnHost, "run", run)
    return hooks


def sync_wins(options, _, results):
    return 1 if options.copy == "sync" else 2, results


def test_the_fastest_plan_is_used_at_once_and_by_later_functions(runs, tuning_file, capsys):
    runs.append(sync_wins)
    compiled = compiled_chain()
    assert "copy sync" not in compiled.explain()
    assert compiled.tune() is compiled and "copy sync" in compiled.explain()
    assert "2.00" in capsys.readouterr().out and len(entries(tuning_file)) == 1

    def renamed(rows, first, second):
        return gw.relu(rows @ first.T) @ second.T

    assert "copy sync" in compiled_chain(110, renamed).explain()
    data = Data()
    Bench("emulator").check(renamed, data.integers(120, 32), data.integers(64, 32), data.integers(16, 64), exact=True)


def test_a_plan_that_wins_only_by_noise_or_only_once_leaves_the_default(runs):
    seen = set()

    def lucky_at_first(options, _, results):
        first = str(options) not in seen
        seen.add(str(options))
        return 100 if not options.plan else 50 if first else 99.5, results

    runs.append(lucky_at_first)
    compiled = compiled_chain()
    default = compiled.plan.choices
    (tuning,) = compiled.tune(quiet=True).tunings
    assert len(tuning.timed) > 2 and tuning.best == tuning.default == 100
    assert compiled.plan.choices == default


@pytest.mark.parametrize("byte", [1, -1], ids=["the first row", "the last"])
def test_a_fast_plan_with_one_wrong_element_is_dropped(runs, byte):
    def spoil(options, microseconds, results):
        if options.copy == "sync":
            results[0][byte] ^= 0x40
        return microseconds, results

    runs += [sync_wins, spoil]
    with pytest.warns(UserWarning, match="gave a wrong result.*dropped"):
        assert "copy sync" not in compiled_chain().tune(quiet=True).explain()


def test_stream_k_may_round_equal_rows_differently():
    x, w = gw.Spec((64 * 5 - 9, 1500), "fp16"), gw.Spec((32, 1500), "fp16")
    plan = {"schedule": "pingpong", "swap": False, "tile_m": 64, "tile_n": 32, "cluster_m": 1, "stream_k": 2}
    fused = gw.fuse(lambda x, w: (x @ w.T).to("fp32"), device="emulator", plan=plan | {"realign": "all", "stages": 3})
    assert is_tuned(fused.compile(x, w).tune(quiet=True, budget=1))


def test_tuning_never_touches_the_users_arrays_or_changes_fast_accum(tuning_file):
    x, w, c = (np.ones((64, 64), kind) for kind in (ml_dtypes.float8_e4m3fn,) * 2 + (ml_dtypes.bfloat16,))
    compiled = gw.fuse(lambda x, w, c: x @ w.T + c, device="emulator").compile(x, w, c, out=c).tune(quiet=True)
    assert (compiled(x, w, c, out=c) == 65).all()
    assert "promoted" in compiled.explain() and entries(tuning_file)[0]["options"]["fast_accum"] is False


@pytest.mark.sample(2)
@pytest.mark.parametrize("layout", [{"order": "col"}, {"pad": 3}, {"shift": 1}, {"pad": 8, "step": 2}], ids=str)
def test_the_tuning_is_for_the_arrays_own_layout(layout):
    def program(x, w, c):
        y = x @ w[4:].T + c
        return y.T, y.sum(-1), gw.absmax(y)

    arrays = [laid_out(Data().normal(*shape), **layout) for shape in ((2, 80, 24), (20, 24), (80, 16))]
    assert is_tuned(gw.fuse(program, device="emulator").compile(*arrays).tune(quiet=True))
    assert not is_tuned(gw.fuse(program, device="emulator").compile(*(each.copy() for each in arrays)))


def test_a_sum_over_the_rows_and_overlapping_rows_are_checked_whole():
    windows = np.lib.stride_tricks.sliding_window_view(Data().normal(2, 16000)[:, :200], 16, -1)
    w = Data().normal(8, 16)
    for program, x in ((lambda x, w: (x @ w.T).sum(-2), windows.copy()), (lambda x, w: x @ w.T, windows)):
        assert is_tuned(gw.fuse(program, device="emulator").compile(x, w).tune(quiet=True))


def test_pins_hold_while_tuning_and_belong_to_the_key():
    (tuning,) = compiled_chain(plan={"slice": 32}, copy="cp_async").tune(quiet=True).tunings
    assert {(choices["slice"], choices["copy"]) for choices, _ in tuning.timed} == {(32, "cp_async")}
    assert is_tuned(compiled_chain(plan={"slice": 32}, copy="cp_async")) and not is_tuned(compiled_chain())


def test_ctrl_c_keeps_what_was_found(runs, tuning_file):
    won = []

    def interrupt(options, microseconds, results):
        if won:
            raise KeyboardInterrupt
        won.extend([True] * (options.copy == "sync"))
        return microseconds, results

    runs += [sync_wins, interrupt]
    compiled = compiled_chain()
    with pytest.raises(KeyboardInterrupt):
        compiled.tune([100, 1000], quiet=True)
    assert [each["plan"]["copy"] for each in entries(tuning_file)] == ["sync"]
    assert "copy sync" in compiled.explain()


def test_a_short_tuning_does_not_lose_a_better_saved_plan(runs, tuning_file):
    runs.append(sync_wins)
    compiled_chain().tune(quiet=True)
    compiled_chain().tune(budget=1e-6, quiet=True)
    assert [each["plan"]["copy"] for each in entries(tuning_file)] == ["sync"]


def test_scalars_that_overflow_on_unit_data():
    def program(x, w, scale):
        return gw.exp(x @ w.T * scale) / (1 + gw.exp(x @ w.T * scale))

    fused = gw.fuse(program, device="emulator")
    assert is_tuned(fused.compile(*chain_specs(100, [16, 16]), 60.0).tune(quiet=True))
    with pytest.raises(gw.ArgumentError, match="overflows fp32"):
        fused.compile(*chain_specs(100, [16, 16]), 2e4).tune(quiet=True)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((2, 32, 16), {"pad": 1}), ((1, 16), {"shift": 1}), ((32, 16), {"order": "col", "pad": 4})],
    ids=str,
)
def test_another_m_keeps_the_layout(shape, layout):
    fused, w = gw.fuse(lambda x, w: x @ w.T, device="emulator"), Data().normal(16, 16)
    fused.compile(laid_out(Data().normal(*shape), **layout), w).tune(64, quiet=True)
    assert is_tuned(fused.compile(laid_out(Data().normal(*shape[:-2], 64, 16), **layout), w))


def test_a_spent_budget_times_only_the_default():
    assert len(compiled_chain().tune(budget=1e-6, quiet=True).tunings[0].timed) == 1


def test_an_ordinary_call_never_tunes(runs, tuning_file):
    runs.append(lambda *_: pytest.fail("a plan was timed"))
    compiled_chain()(*(np.zeros(spec.shape, np.float16) for spec in chain_specs(100, WIDTHS)))
    assert not tuning_file.parent.exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"m": 0}, "m is 0"), ({"m": "7"}, "m is '7'"), ({"m": []}, "m is"), ({"budget": "1"}, "budget is")],
    ids=str,
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(gw.ArgumentError, match=cause):
        compiled_chain().tune(**arguments)


def test_the_search_covers_every_kind_of_choice(plans_only):
    def values(widths, m):
        problem = problem_of(gw.fuse(relu_chain), *chain_specs(m, widths))
        plans = search.proposals(problem, 32)
        return {name for plan in plans for name, value in plan.items() if value != plans[0].get(name)}

    assert {"cuts", "warpgroups", "slice", "cluster"} <= values([256, 1024, 256], 12000)
    assert {"schedule", "swap", "split_k", "tile_n", "cluster_m", "copy"} <= values([4096, 512], 256) | values(
        [64, 64], 256
    )
