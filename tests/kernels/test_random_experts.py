"""Random expert layers and routings, against a plain loop in float64."""

import numpy as np
import pytest

from tests.support.experts import RandomLayer
from tests.support.gradients import unrounded
from tests.support.harness import ARCHS
from tests.support.random_programs import seeds


@pytest.mark.parametrize("seed", seeds(5, 400))
def test_a_layer_and_its_derivatives_mean_what_a_loop_does(seed):
    layer = RandomLayer(seed)
    arguments = layer.floats, layer.index
    ours = (
        unrounded(layer.forward, *arguments),
        unrounded(layer.first, *arguments, grad=layer.grad),
        unrounded(layer.second, *arguments, grad=layer.grad, second_grad=layer.second_grad),
    )
    for found, expected in zip(ours, layer.by_a_loop(), strict=True):
        for got, wanted in zip(found, expected, strict=True):
            assert got.shape == wanted.shape
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5 * max(np.abs(wanted).max(), 1))


@pytest.mark.parametrize("seed", seeds(1, 200))
def test_the_kernels_of_a_layer_and_its_gradients_are_right(bench, seed):
    layer, arch = RandomLayer(seed), [*ARCHS, "sm_90", "sm_120"][seed % 5]
    bench.check(layer.forward, layer.floats, layer.index, arch=arch)
    bench.check(layer.first, layer.floats, layer.index, keywords={"grad": layer.grad}, arch=arch)
