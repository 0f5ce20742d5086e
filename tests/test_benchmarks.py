"""The parts of benchmarks/ that need no GPU: the sweep's shapes, the stored timings, and the cost model's fitter."""

import json
from dataclasses import replace

import numpy as np
import pytest

import gemmweave as gw
from benchmarks import collect, fit, sweep
from gemmweave.partition.cost import plan_clocks
from gemmweave.target.costs import costs_for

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
