"""Random programs give NumPy's very bits."""

import pytest

import gemmweave as gw
from tests.support.harness import poisoned
from tests.support.random_programs import random_chain, random_gemm, random_program, seeds

CHAINS, GEMMS, PROGRAMS = 24, 30, 3  # outside the sweep


@pytest.mark.parametrize("seed", seeds(CHAINS, 700))
def test_a_random_chain(bench, seed):
    program, arrays, options = random_chain(seed)
    bench.check(program, *arrays, exact=True, **options)


@pytest.mark.parametrize("seed", seeds(GEMMS, 700))
def test_a_random_gemm(bench, seed):
    program, arrays, options = random_gemm(seed)
    bench.check(program, *arrays, exact=True, **options)


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", seeds(PROGRAMS, 700))
def test_a_random_program(bench, seed):
    program, arrays, options = random_program(seed)
    bench.check(program, *arrays, exact=True, **options)


IN_BOTH = {"copied to rows", "along its unaligned rows"}


@pytest.mark.parametrize(
    ("kind", "count", "wanted"),
    [(random_chain, CHAINS, {*IN_BOTH, "copy cover"}), (random_gemm, GEMMS, {*IN_BOTH, "stream-K", "matmuls in turn"})],
    ids=["chains", "gemms"],
)
def test_the_quick_seeds_reach_the_rare_paths(plans_only, kind, count, wanted):
    missing = wanted
    for seed in range(count):
        program, arrays, options = kind(seed)
        layout, fused = options.pop("out_layout"), gw.fuse(program, **options)
        outs = tuple(poisoned(each.shape, each.dtype.numpy, **layout) for each in fused.outputs(*arrays))
        text = fused.compile(*arrays, out=outs).explain()
        if not (missing := {words for words in missing if words not in text}):
            break
    assert not missing
