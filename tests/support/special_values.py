"""Every elementwise operation at infinities, NaN, signed zeros and the ends of fp32."""

import numpy as np

import gemmweave as gw
from gemmweave.ir import ops
from gemmweave.ir.accuracy import APPROXIMATE, PERIODIC
from tests.support.harness import OPERATIONS, poisoned

INF, NAN = np.inf, np.nan
POINTS = np.array([NAN, INF, -INF, 0.0, -0.0, 1, -1, 2.5, -3, 20, -20, 200, -200, 1e20, -1e20, 3e38, -3e38], np.float32)


def every_operation(a, b, x, w):
    """Each row of the table, on every pair of points. A third operand is 2.5."""
    a = a - x @ w.T  # subtracting +0 changes nothing, not even -0
    operands = {ops.power: (a, 1.5), ops.softplus: (a, 2, 20)}
    results = (op(*operands.get(op, (a, b, 2.5)[: op.numpy.__code__.co_argcount])) for op in OPERATIONS.values())
    return tuple(each.to("fp32") for each in results)


def all_pairs():
    zeros = np.zeros((len(POINTS), 16), np.float16)
    return *map(np.ascontiguousarray, np.meshgrid(POINTS, POINTS)), zeros, zeros


def assert_one_meaning(bench, fused):
    """Finite results are within the check's allowance for an activation. All others, and zeros' signs, are exact."""
    arrays = all_pairs()
    outs = tuple(poisoned(arrays[0].shape, np.float32) for _ in OPERATIONS)
    bench.run(fused, arrays, outs)
    for name, got, wanted in zip(OPERATIONS, outs, gw.fuse(every_operation)(*arrays), strict=True):
        accuracy = PERIODIC if OPERATIONS[name].accuracy is PERIODIC else APPROXIMATE
        np.testing.assert_allclose(got, wanted, rtol=accuracy.relative, atol=accuracy.absolute, err_msg=name)
        zero = wanted == 0
        np.testing.assert_array_equal(got[zero].view(np.uint32), wanted[zero].view(np.uint32), err_msg=name)
