"""Rows that TMA cannot take: aligned copies of operands, a chain's covering copy, and stores along the rows."""

import pytest

import gemmweave as gw
from tests.support.harness import ARCHS, FUSED, Data, laid_out
from tests.support.programs import biased_chain, biased_integers, linear, linear_integers

LAYOUTS = [{}, {"pad": 3, "shift": 1}, {"order": "col", "pad": 1}, {"step": 2}]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(("dtype", "k", "batch"), [("fp16", 63, ()), ("bf16", 138, (2,)), ("e4m3", 100, ())])
def test_a_gemm_takes_aligned_copies_by_tma(bench, layout, dtype, k, batch):
    arrays = [laid_out(each, **layout) for each in linear_integers(Data(dtype=dtype), 150, 72, k, batch=batch)]
    options = {"arch": "sm_90", "plan": {"realign": "all", "schedule": "pingpong"}}
    bench.check(linear, *arrays, exact=True, **options)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_chain_streams_aligned_copies_of_its_weights(bench, arch):
    arrays = biased_integers(Data(), 150, (39, 77, 50, 3), batch=(2,))
    bench.check(biased_chain, *arrays, exact=True, arch=arch, plan={"realign": "weights", "streamed": [0, 1, 2]})


def test_an_input_that_is_copied_can_be_a_residual_and_the_out(bench, data):
    x, w = data.integers(70, 45), data.integers(45, 45, density=0.2)
    bench.check(lambda x, w: x + x @ w.T, x, w, exact=True, plan={"realign": "all"})
    bench.check(lambda x, w: x + (x @ w.T) @ w.T, x, w, exact=True, out=x, plan={"realign": "all", "cuts": [1]})


@pytest.mark.parametrize(
    ("arch", "dtype", "k", "layout", "warp_rows"),
    [
        ("sm_90", "fp16", 13, {}, 16),
        ("sm_90", "bf16", 63, {"shift": 3}, 32),
        ("sm_90", "e4m3", 39, {"shift": 7, "pad": 2}, 16),
        ("sm_90", "fp16", 3, {}, 16),
        ("sm_80", "fp16", 39, {"pad": 20, "shift": 1}, 16),
        ("sm_80", "fp16", 250, {}, 16),
    ],
)
def test_a_chain_covers_its_unaligned_rows(bench, arch, dtype, k, layout, warp_rows):
    """Poison lies between and around the rows, and the emulator refuses a read outside the array."""
    x, *parameters = biased_integers(Data(dtype=dtype), 1100, (k, 32, 16), batch=(2,))
    arrays, plan = [laid_out(x, **layout), *parameters], {"stages": 2, "warp_rows": warp_rows, "realign": "none"}
    bench.check(biased_chain, *arrays, exact=True, arch=arch, plan=plan | {"warpgroups": 1})
    assert "copy cover" in gw.fuse(biased_chain, arch=arch, plan=plan).compile(*arrays).explain()


@pytest.mark.parametrize("arch", ["sm_90", "sm_89"])
@pytest.mark.parametrize(("n", "dtype"), [(100, "fp16"), (157, "bf16"), (70, "fp32"), (101, "e4m3"), (76, "e5m2")])
def test_a_gemm_stores_along_unaligned_rows(bench, data, arch, n, dtype):
    def program(x, w):
        return (x @ w.T).to(dtype)

    arrays = data.integers(2, 75, 32), data.integers(n, 32)
    options = {"arch": arch, "plan": {"staging": 2048, "swap": False}}
    bench.check(program, *arrays, exact=True, **options)
    assert "along its unaligned rows" in gw.fuse(program, **options).compile(*arrays).explain()


@pytest.mark.parametrize(("arch", "warp_rows"), [("sm_90", 32), ("sm_75", 16)])
def test_a_chain_stores_along_unaligned_rows(bench, arch, warp_rows):
    arrays, plan = biased_integers(Data(), 150, (32, 32, 57)), FUSED | {"staging": 2048, "warp_rows": warp_rows}
    bench.check(biased_chain, *arrays, exact=True, arch=arch, plan=plan, out_layout={"pad": 2, "shift": 1})


@pytest.mark.usefixtures("plans_only")
@pytest.mark.parametrize(("k", "n", "word"), [(2730, 1024, "copied to rows"), (768, 50257, "along its unaligned rows")])
def test_large_unaligned_gemms_take_them_unasked(k, n, word):
    text = gw.fuse(lambda x, w: x @ w.T).compile(gw.Spec((1173, k), "bf16"), gw.Spec((n, k), "bf16")).explain()
    assert word in text and "copy sync" not in text and "copy cp_async" not in text


def test_two_kernels_that_realign_one_input_each_have_their_own_copy(bench, data):
    x, narrow, wide_one = data.integers(50, 13), data.integers(8, 13), data.integers(200, 13)
    plan = {"cuts": [1], "realign": "all"}
    bench.check(lambda x, a, b: (x @ a.T, x @ b.T), x, narrow, wide_one, exact=True, plan=plan)
