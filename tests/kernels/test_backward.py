"""The kernels of a backward pass: the family that keeps weights' gradients on the chip, and the gemm's outer sums."""

import gc
import random
import weakref
from itertools import pairwise

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.kernels.backward.schedule import schedule_of
from gemmweave.partition import plan as plans
from tests.support.harness import PATHS, Data, graph_of, laid_out
from tests.support.programs import layers_with
from tests.support.random_programs import seeds


def kernel_names(fused, *args, **kwargs):
    return [type(each).__name__.removesuffix("Plan") for each in fused.compile(*args, **kwargs).plan.kernels]


def check_layers(bench, data, leading, widths, activation, wrt=("x", "weights", "biases"), **plan):
    x, dy = data.normal(*leading, widths[0]), data.normal(*leading, widths[-1])
    weights = [data.weight(n, k) for k, n in pairwise(widths)]
    biases = [data.normal(n) for n in widths[1:]] if "biases" in wrt else None
    backward = gw.vjp(layers_with(activation), wrt)
    return bench.check(backward, x, weights, biases, keywords={"grad": dy}, plan={"cuts": [], **plan})


@pytest.mark.parametrize("in_registers", [True, False])
@pytest.mark.parametrize(("rows", "warpgroups"), [(1, 2), (1000, 1), (1100, 3)])
def test_a_narrow_chain_with_a_ragged_last_tile(bench, data, rows, warpgroups, in_registers):
    check_layers(bench, data, [rows], [32, 64, 48, 16], gw.relu, warpgroups=warpgroups, in_registers=in_registers)


def test_a_deep_chain_reuses_its_tiles(bench, data):
    check_layers(bench, data, [900], [32] * 8, gw.tanh, wrt=("x", "weights"), warpgroups=2)


@pytest.mark.parametrize("widths", [(3, 64, 40, 1), (13, 100, 7), (1, 20, 130)])
def test_odd_widths(bench, widths):
    check_layers(bench, Data(dtype="bf16"), [333], widths, gw.softplus, warpgroups=2)


@pytest.mark.parametrize("copy", ["tma", "cp_async", "sync"])
def test_each_copy_with_batches_that_do_not_fold(bench, data, copy):
    x, dy = data.normal(3, 300, 32)[:, :270], data.normal(3, 270, 16)
    weights = [laid_out(data.weight(48, 32), "col"), data.weight(16, 48)]
    backward, plan = gw.vjp(layers_with(gw.silu), ("x", "weights")), {"cuts": [], "warpgroups": 2, "stages": 1}
    bench.check(backward, x, weights, None, keywords={"grad": dy}, plan=plan, copy=copy)


@pytest.mark.parametrize(("hidden", "cols"), [(192, 64), (200, 48), (72, 32)])
def test_blocks_share_a_wide_hidden_layer(bench, data, hidden, cols):
    check_layers(bench, data, [500], [64, hidden, 40], gw.gelu, wrt=("weights", "biases"), slice=cols)


@pytest.mark.parametrize("seed", seeds(3, 300))
def test_a_random_chain_with_a_random_plan(bench, seed):
    rng = random.Random(seed)
    widths = rng.choices([1, 3, 8, 16, 24, 32, 40, 64, 72], k=rng.randint(2, 4))
    leading = rng.choice([[rng.randint(2, 1500)], [rng.randint(2, 5), rng.randint(2, 200)]])
    plan = {"warpgroups": rng.randint(1, 2), "in_registers": rng.random() < 0.5, "stages": rng.randint(1, 2)}
    wrt = ["weights", *(each for each in ("x", "biases") if rng.random() < 0.7)]
    activation = rng.choice([gw.relu, gw.gelu, gw.sin, gw.softmax, lambda z: gw.rms_norm(z, eps=0.1)])
    data = Data(seed, rng.choice(["fp16", "bf16"]))
    try:
        check_layers(bench, data, leading, widths, activation, wrt, staging=rng.choice([0, 2048]), **plan)
    except gw.UnsupportedError as error:
        assert "no backward kernel fits this plan: it would need" in str(error)


def block(x, scale, gate, up, down):
    h = gw.layer_norm(x, scale)
    return x + (gw.silu(h @ gate.T) * (h @ up.T)) @ down.T


@pytest.mark.parametrize(("wrt", "cols"), [(("x", "scale", "gate", "up", "down"), 0), (("gate", "up", "down"), 16)])
def test_a_block_with_a_norm_and_a_gate(bench, data, wrt, cols):
    arrays = data.normal(300, 32), data.normal(32), data.weight(48, 32), data.weight(48, 32), data.weight(32, 48)
    bench.check(gw.vjp(block, wrt), *arrays, keywords={"grad": data.normal(300, 32)}, plan={"cuts": [], "slice": cols})


@pytest.mark.sample(1)
@pytest.mark.parametrize(("hidden", "cols"), [(200, 48), (128, 64), (40, 0)])
def test_a_hidden_layers_gradient_is_stored_from_its_tile(bench, data, hidden, cols):
    arrays = data.normal(3, 210, 64)[:, :200], [data.weight(hidden, 64), data.weight(32, hidden)], None
    backward, dy = gw.vjp(layers_with(gw.silu), ("x", "weights")), data.normal(3, 200, 32)
    plan = {"cuts": [4], "kernels": [{"slice": cols, "warpgroups": 2}, {}]}
    bench.check(backward, *arrays, keywords={"grad": dy}, plan=plan)
    assert "gw::TileStore" in backward.compile(*arrays, grad=dy, plan=plan, arch="sm_90").source


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("dtype", "leading", "plan"),
    [
        ("fp16", (600,), {"cuts": [5], "kernels": [{"slice": 0}, {}]}),
        ("fp16", (3, 100), {"cuts": [1, 2, 3, 4, 5], "kernels": [{}, {}, {}, {"split_k": 2}, {"split_k": 3}, {}]}),
        (
            "fp32",
            (600,),
            {"cuts": [1, 2, 3, 4, 5], "kernels": [{}, {}, {}, *[{"split_k": 1, "realign": "all"}] * 2, {}]},
        ),
        ("fp32", (2, 300), {"cuts": [1, 2, 3, 4, 5], "kernels": [{}, {}, {}, {"split_k": 1}, {"split_k": 1}, {}]}),
    ],
)
def test_gradients_add_up_over_rounds_of_rows(bench, data, monkeypatch, dtype, leading, plan):
    monkeypatch.setattr(plans, "ROUND_BYTES", 1)
    monkeypatch.setattr(plans, "FEWEST_ROWS", 256)
    x, dy = data.integers(*leading[:-1], leading[-1] + 8, 24)[..., 8:, :], data.integers(*leading, 18)
    parameters = [data.integers(*shape, dtype=dtype) for shape in [(40, 24), (40,), (18, 40), (18,)]]

    def layers(x, parameters):
        w1, b1, w2, b2 = (each.to("fp16") for each in parameters)
        return gw.relu(x @ w1.T + b1) @ w2.T + b2

    backward = gw.vjp(layers, ("x", "parameters"))
    bench.check(backward, x, parameters, keywords={"grad": dy}, exact=True, plan=plan)
    assert "in rounds of 256" in backward.compile(x, parameters, grad=dy, plan=plan, arch="sm_90").explain()


WEIGHTS_GRADIENT = gw.vjp(lambda x, w: x @ w.T, "w")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("leading", "split_k"), [((700,), 1), ((3, 130), 2), ((100,), 17)])
def test_the_gemm_sums_one_weights_gradient(bench, data, path, leading, split_k):
    x, dy = data.integers(*leading[:-1], leading[-1] + 8, 72)[..., 8:, :], data.integers(*leading, 136)
    keywords, plan = {"grad": dy}, {"split_k": split_k, "tile_m": 64, "tile_n": 64}
    bench.check(WEIGHTS_GRADIENT, x, data.weight(136, 72), keywords=keywords, exact=True, plan=plan, **path)


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
@pytest.mark.parametrize(("leading", "split_k"), [((300,), 1), ((3, 130), 2)])
def test_the_gemm_sums_the_biass_gradient_too(bench, data, arch, leading, split_k):
    x, dy = data.integers(*leading[:-1], leading[-1] + 8, 264)[..., 8:, :], data.integers(*leading, 272)
    backward, plan = gw.vjp(lambda x, w, b: x @ w.T + b, ("w", "b")), {"split_k": split_k, "tile_m": 128, "tile_n": 96}
    arrays = x, data.weight(272, 264), data.normal(272)
    bench.check(backward, *arrays, keywords={"grad": dy}, exact=True, plan=plan, arch=arch)


@pytest.mark.parametrize("plan", [{"realign": "none"}, {"realign": "all", "cluster_m": 2}])
def test_the_gemm_takes_unaligned_and_column_major_operands(bench, data, plan):
    x, dy = data.integers(304, 13), laid_out(data.integers(304, 200), "col")
    bench.check(WEIGHTS_GRADIENT, x, data.weight(200, 13), keywords={"grad": dy}, exact=True, plan=plan)


@pytest.mark.parametrize("pin", [{"schedule": "pingpong"}, {"schedule": "multistage"}, {"staging": 0}], ids=str)
def test_a_pin_that_a_weights_gradient_cannot_meet_is_refused(plans_only, pin):
    x, w = gw.Spec((4096, 512), "bf16"), gw.Spec((512, 512), "bf16")
    with pytest.raises(gw.UnsupportedError, match=f"runs only with {{'{next(iter(pin))}'"):
        WEIGHTS_GRADIENT.compile(x, w, grad=x, plan={"tile_k": 64, **pin})


def test_a_tied_weights_plan_is_not_remembered_for_two_weights(plans_only, monkeypatch, tmp_path):
    """A weight and its transpose share a tile, so the first plan would not fit the second program."""
    monkeypatch.setenv("GEMMWEAVE_CACHE", str(tmp_path))
    x, u, w, dy = (gw.Spec(shape, "bf16") for shape in [(65536, 128), (96, 128), (128, 96), (65536, 96)])

    def layers(x, u, w, last):
        return gw.relu(gw.relu(x @ u.T) @ w.T) @ (u if last is None else last).T

    tied, apart = (gw.vjp(layers, "w").compile(x, u, w, last, grad=dy).plan for last in (None, u))
    assert tied.choices != apart.choices


def test_a_planned_graph_is_freed_with_what_was_derived_from_it():
    x = gw.Spec((1000, 32), "bf16")
    graph = graph_of(gw.vjp(lambda x, w: gw.relu(x @ w.T), "w"), x, gw.Spec((32, 32), "bf16"), grad=x)
    assert schedule_of(graph).levels
    graph = weakref.ref(graph)
    gc.collect()
    assert graph() is None


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [(32, 64, 64, 16), (128, 512, 128), (768, 1024, 768)])
def test_a_step_gives_the_same_bits_each_time(torch, widths):
    x, dy = (torch.randn(50_001, each, device="cuda").bfloat16() for each in (widths[0], widths[-1]))
    weights = [torch.randn(n, k, device="cuda").bfloat16() / k**0.5 for k, n in pairwise(widths)]
    arguments = x, weights, [each[:, 0].clone() for each in weights]
    backward = gw.vjp(layers_with(gw.gelu), ("weights", "biases"))
    first, *others = ([*ws, *bs] for ws, bs in (backward(*arguments, grad=dy) for _ in range(5)))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.usefixtures("plans_only")
def test_the_planner_keeps_gradients_on_the_chip_where_they_fit():
    def names(widths, **options):
        weights = [gw.Spec((n, k), "bf16") for k, n in pairwise(widths)]
        x, dy = (gw.Spec((1 << 18, each), "bf16") for each in (widths[0], widths[-1]))
        return kernel_names(gw.vjp(layers_with(gw.gelu), ("x", "weights")), x, weights, None, grad=dy, **options)

    assert names([32, 64, 64, 16]) == ["Backward", "AddParts"]
    assert names([128, 512, 128])[:2] == ["Backward", "AddParts"]
    assert set(names([1024, 4096, 1024])) <= {"Gemm", "Outer", "AddParts"}
    assert "Backward" not in names([32, 64, 64, 16], arch="sm_80")


def test_one_kernel_serves_every_m_of_a_band(data):
    backward, w = gw.vjp(gw.fuse(lambda x, w: x @ w.T, device="emulator", arch="sm_80"), "w"), data.integers(8, 8)
    sources = set()
    for rows in (17, 30, 64):
        x, dy = data.integers(rows, 8), data.integers(rows, 8)
        np.testing.assert_array_equal(backward(x, w, grad=dy)[0], dy.T @ x)
        sources.add(backward.compile(x, w, grad=dy).source)
    assert len(sources) == 1
