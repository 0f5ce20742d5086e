"""Random programs in fp32 and with block scales."""

import numpy as np
import pytest

import gemmweave as gw
from tests.support.harness import Data, wide
from tests.support.random_programs import random_chain, random_gemm, seeds
from tests.support.scaling import RandomScaled


def with_low_bits(arrays, seed):
    """The same layouts, with numbers that TF32 cannot hold."""
    data = Data(seed)
    for each in arrays:
        each *= 1 + data.normal(*each.shape, dtype="fp32", scale=0.1)
    return arrays


@pytest.mark.parametrize("seed", seeds(6, 300))
def test_a_random_gemm_in_fp32(bench, seed):
    program, arrays, options = random_gemm(seed, fp32=True)
    bench.check(program, *with_low_bits(arrays, seed), **options)


@pytest.mark.parametrize("seed", seeds(4, 300))
def test_a_random_chain_in_fp32(bench, seed):
    program, arrays, options = random_chain(seed, fp32=True)
    bench.check(program, *with_low_bits(arrays, seed), tf32=seed % 4 > 1, **options)


@pytest.mark.parametrize("seed", seeds(20, 400))
def test_scaled_layers_and_their_gradients_mean_what_a_loop_does(torch, seed):
    """The two differ by the roundings of the results, and of the backward pass's operands, to bf16."""
    case = RandomScaled(seed)
    ours = gw.fuse(case.program)(*case.arguments), *gw.vjp(case.program, "x")(*case.arguments, grad=case.grad)
    for got, wanted in zip(ours, case.by_a_loop(torch), strict=True):
        assert np.linalg.norm(wide(got) - wanted) <= 0.01 * np.linalg.norm(wanted)


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", seeds(4, 300))
def test_the_kernels_of_scaled_layers_are_right(bench, seed):
    case = RandomScaled(seed)
    bench.check(lambda *arguments: case.program(*arguments), *case.arguments, **case.options)
    if seed % 4 == 0:
        bench.check(gw.vjp(case.program, "x"), *case.arguments, keywords={"grad": case.grad}, **case.options)
