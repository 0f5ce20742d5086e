"""A batched graph computes what a loop over the batch does."""

import random
from contextlib import suppress

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.api.fused import TracedFunction
from gemmweave.frontend.trace import Trace
from gemmweave.transforms.batching import batched
from tests.support.gradients import unrounded
from tests.support.random_language import random_steps

BATCH = 3


def is_batched(seed):
    """Checks a random function, with some of its arrays mapped. Returns False if it has no batched form."""
    (steps, arrays), choices = random_steps(seed), random.Random(seed)
    fused = gw.fuse(lambda *arrays: steps(arrays, lambda h: h.half()))
    graph = fused._traces.find(fused._read(arrays, {})).written
    slots = {slot for slot in range(len(arrays)) if choices.random() < (0.3 if slot else 0.8)}
    examples = [
        [np.roll(each, at) if slot in slots else each for slot, each in enumerate(arrays)] for at in range(BATCH)
    ]
    stacked = [np.stack(each) if slot in slots else each[0] for slot, each in enumerate(zip(*examples, strict=True))]
    wanted, got = [unrounded(fused, *each) for each in examples], None
    with suppress(gw.Error):
        whole = TracedFunction(Trace.of(batched(graph, slots), len(arrays)), fused._options)
        whole.outputs(*stacked)
        got = unrounded(whole, *stacked)
    for ours, theirs in zip(got or (), zip(*wanted, strict=True), strict=False):
        assert ours.shape in (theirs[0].shape, (BATCH, *theirs[0].shape)), seed
        np.testing.assert_allclose(
            *np.broadcast_arrays(ours, np.stack(theirs)), rtol=1e-5, atol=1e-6, err_msg=str(seed)
        )
    return got is not None


@pytest.mark.parametrize("first", [0, *(pytest.param(each, marks=pytest.mark.sweep) for each in range(50, 1500, 50))])
def test_random_functions(first):
    assert sum(map(is_batched, range(first, first + 50))) >= 35
