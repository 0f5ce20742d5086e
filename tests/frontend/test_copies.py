"""Copies and pickles of fused functions that wrap another function."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest

import gemmweave as gw

X = np.ones((2, 4), np.float32)
COPIERS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@gw.fuse
def tripled(x):
    return x * 3


def with_an_empty_cell(has_scale=False):
    if has_scale:
        scale = 2
    return lambda x: x * scale if has_scale else x * 3


def closing_over(function):
    return lambda x: function(x)


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize(
    "function",
    [
        tripled,
        lambda x: x * 3,
        partial(lambda x, scale: x * scale, scale=3),
        closing_over(partial(lambda x, scale: x * scale, scale=3)),
        with_an_empty_cell(),
    ],
)
def test_a_function_and_its_vjp_can_be_copied(copier, function):
    fused = function if isinstance(function, gw.Fused) else gw.fuse(function)
    assert (copier(fused)(X) == 3).all()
    assert (copier(gw.vjp(fused, "x"))(X, grad=X)[0] == 3).all()


class Scaled:
    def __init__(self):
        self.scale = 2
        self.forward = gw.fuse(partial(lambda x, shift: x * self.scale + shift, shift=0))
        self.backward = gw.vjp(self.forward, "x")


@pytest.mark.parametrize("copier", COPIERS)
def test_a_wrapped_lambda_reads_the_copy_of_its_object(copier):
    original = Scaled()
    twin = copier(original)
    twin.scale = 5
    for each in (original, twin):
        assert (each.forward(X) == each.scale).all() and (each.backward(X, grad=X)[0] == each.scale).all()
