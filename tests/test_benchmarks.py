"""The parts of benchmarks/ that need no GPU: the sweep's shapes, the stored timings, and the cost model's fitter."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

import gemmweave as gw
from benchmarks import collect, families, fit, forms, profiles, sweep
from benchmarks.workloads import WORKLOADS, select
from gemmweave.emulator import emulator
from gemmweave.kernels.families import FAMILIES, family_of
from gemmweave.partition.cost import plan_clocks
from gemmweave.partition.search import partition
from gemmweave.runtime.device import Target
from gemmweave.target.costs import Costs, costs_for
from gemmweave.tune.data import Data

pytestmark = pytest.mark.usefixtures("plans_only")


def test_a_seed_always_draws_the_same_shapes_and_another_draws_others():
    def drawn(seed):
        return [(kind, workload.recipe) for kind, workload in sweep.draw(seed)]

    first = drawn(0)
    assert len(first) == sum(sweep.COUNTS.values()) and drawn(0) == first
    assert sum(mine == other for mine, other in zip(first, drawn(1), strict=True)) < len(first) // 10


@pytest.fixture(scope="module")
def timings():
    return collect.read(fit.TIMINGS / "sm_90.json.gz")


def test_every_stored_plan_has_a_time_for_each_size(timings):
    assert timings["records"]
    for record in timings["records"]:
        times = np.array(record["microseconds"])
        assert times.shape == (len(record["plans"]), len(record["sizes"])) and (times > 0).all()


def test_the_stored_plans_of_each_form_still_give_the_kernels_that_were_timed(timings):
    records = list({record["recipe"]["form"]: record for record in timings["records"]}.values())
    for record, shape in zip(records, fit.shapes_in(timings | {"records": records}), strict=True):
        for stored, plan in zip(record["plans"], shape.plans, strict=True):
            assert [steps.start for steps in plan.steps[1:]] == stored["cuts"]
            for fields, kernel in zip(stored["kernels"], plan.main_kernels, strict=True):
                chosen = json.loads(json.dumps(kernel.choices))
                assert {name: chosen[name] for name in fields} == fields


@pytest.mark.parametrize("factor", [0.5, 2])
def test_the_fit_moves_a_wrong_cost_back_toward_the_truth(timings, factor):
    records = [each for each in timings["records"] if each["recipe"]["form"] == "linear"]
    small = sorted(records, key=lambda each: np.median(each["microseconds"]))[:3]
    truth = costs_for("sm_90")
    shapes = [
        shape._replace(clocks=np.array([plan_clocks(plan, shape.rows, 1, truth) for plan in shape.plans]))
        for shape in fit.shapes_in(timings | {"records": small})
    ]
    wrong = replace(truth, gemm_start=factor * truth.gemm_start)
    fitted = fit.fit(shapes, wrong, evaluations=8)

    def error(cost):
        return max(np.abs(fit.log_errors(shape, cost)).max() for shape in shapes)

    assert abs(np.log(fitted.gemm_start / truth.gemm_start)) < abs(np.log(factor)) / 2
    assert error(fitted) < error(wrong) / 4


@pytest.mark.sweep
def test_the_programs_for_the_fit_reach_every_family():
    drawn = [*families.draw(fit.FIRST_SEED)[:6], *select(["ex44-1k", "dgelu-128"], WORKLOADS)]
    drawn.append(forms.linear("unaligned", 4096, 2730, 1024))
    calls = (call for program in drawn for call in collect.calls_of(program))
    plans = (partition(collect.problem_of(call, Target().gpu("sm_90")).at(4096, 1)).best for call in calls)
    reached = [family_of(kernel) for plan in plans for kernel in plan.kernels]
    assert not [each.plan_type for each in FAMILIES if each not in reached]


SMALL = {
    "gradients": families.gradients("", 200, [16, 32, 16], "ReLU"),
    "experts": families.expert_layer("", 24, (64, 32, 4, 2), fp8=False),
    "experts in FP8": families.expert_layer("", 24, (128, 128, 4, 2), fp8=True),
    "block scales": families.block_scaled("", 40, 128, 128, gated=True),
    "fp32": families.fp32_mlp("", 100, [16, 32, 16], tf32=False),
    "rows": families.row_function("", 20, 96, "softmax"),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", SMALL)
def test_each_phase_is_timed_checked_and_read_back_for_the_fit(name, timings, monkeypatch, tmp_path):
    for constant, value in {"PLANS": 2, "SIZES": 2, "MOST_FLOPS": SMALL[name].flops}.items():
        monkeypatch.setattr(collect, constant, value)

    def collected():
        return list(collect.time_plans(SMALL[name].recipe, emulator(), tmp_path / "lock", deadline=math.inf))

    records = json.loads(json.dumps(collected()))
    assert [each["phase"] for each in records] == list(range(len(collect.calls_of(SMALL[name]))))
    two_sets = Costs(**{name: np.array([[cost], [1.1 * cost]]) for name, cost in vars(costs_for("sm_90")).items()})
    for record, shape in zip(records, fit.shapes_in(timings | {"records": records}), strict=True):
        errors = fit.log_errors(shape, two_sets, count=2)
        assert errors.shape == (2, len(record["plans"]), len(record["sizes"])) and (errors[1] > errors[0]).all()
    monkeypatch.setattr(Data, "is_right", lambda *_: False)
    with pytest.raises(gw.DeviceError, match="a wrong result"):
        collected()


def test_a_models_reference_in_parts_is_that_of_the_whole_batch(torch):
    from benchmarks import models

    model, x = models.DiT(width=16, heads=2, depth=1), torch.randn(3 * models.CHECKED, 6, 16)
    for run in (models.infer, models.train):
        assert 0 <= models.error(run(model, x), models.in_fp32(run, model, x)) < 1e-5
    assert models.error(models.train(model, x[:4]), models.in_fp32(models.train, model, x)) > 0.1


def test_the_three_spellings_of_an_expert_layer_agree(torch):
    from benchmarks import experts

    x, gate_up, down = ((torch.randn(*shape) / 4).bfloat16() for shape in ((9, 32), (4, 32, 32), (4, 32, 16)))
    weights, ids = torch.rand(9, 4).bfloat16().topk(2)
    wanted = experts.expert_by_expert(x.float(), gate_up.float(), down.float(), ids, weights.float())
    for function in (gw.fuse(experts.fused), experts.by_grouped_mm):
        assert (function(x, gate_up, down, ids, weights) - wanted).norm() < 0.02 * wanted.norm()
    assert [each.description for each in experts.steps(8, 1)] != [each.description for each in experts.steps(8, 2)]


def test_a_profile_gives_each_launch_to_the_row_whose_marker_came_last():
    marker = "at::<unnamed>::spin_kernel(long)"
    launches = [(marker, "1,664"), ("gemm_a", "715,040"), ("gemm_a", "7,616"), (marker, "1,696"), ("chain_b", "900")]
    lines = ["==PROF== Connected to process 1", '"ID","Kernel Name","Metric Name","Metric Value"']
    for number, (kernel, time) in enumerate(launches):
        busy = {metric: 10 * number + place + 0.2 for place, metric in enumerate(profiles.UNITS.values())}
        found = {profiles.NANOSECONDS: time, profiles.HERTZ: "1,526,213,557.88", **busy}
        lines += [f'"{number}","{kernel}","{metric}","{value}"' for metric, value in sorted(found.items())]
    assert list(profiles.table(["first", "second"], "\n".join(lines)))[1:] == [
        "| first | gemm_a | 715.0 | 1.53 | 10% | 11% | 12% | 13% | 14% |",
        "| first | gemm_a | 7.6 | 1.53 | 20% | 21% | 22% | 23% | 24% |",
        "| second | chain_b | 0.9 | 1.53 | 40% | 41% | 42% | 43% | 44% |",
    ]
