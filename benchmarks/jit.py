"""Times a chain inside jax.jit, beside its kernel's own time in a CUDA graph, and beside XLA's code for it."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import numpy as jnp

import gemmweave as gw
from benchmarks.forms import FP16, normal, weight
from benchmarks.measure import ROUNDS, CapturedCalls, require_gpu
from benchmarks.report import table_header, table_row

CALLS = 200


def chain(relu: Callable[..., Any], x: Any, a: Any, b: Any, c: Any) -> Any:
    return relu(relu(x @ a.T) @ b.T) @ c.T


def microseconds(function: Callable[..., Any], arrays: list[Any]) -> float:
    """By the host's clock, with the calls queued, so that the slower of the host and the GPU counts."""
    function(*arrays).block_until_ready()
    started = time.perf_counter()
    for _ in range(CALLS):
        result = function(*arrays)
    result.block_until_ready()
    return (time.perf_counter() - started) * 1e6 / CALLS


def main() -> int:
    require_gpu()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    fused, unfused = gw.fuse(partial(chain, gw.relu)), jax.jit(partial(chain, jax.nn.relu))
    print(table_header("M", "In `jit`", "The kernel", "Outside `jit`", "XLA"))
    right = []
    for m in (1024, 1 << 16, 1 << 20):
        tensors = [normal(m, 32, dtype=FP16), weight(256, 32, FP16), weight(128, 256, FP16), weight(64, 128, FP16)]
        arrays, captured = list(map(jnp.from_dlpack, tensors)), CapturedCalls(fused, [tensors])
        kernel, contenders = captured.microseconds(), (jax.jit(fused), fused, unfused)
        jitted, *others = (statistics.median(microseconds(f, arrays) for _ in range(ROUNDS)) for f in contenders)
        got, wanted = contenders[0](*arrays), unfused(*(each.astype("float32") for each in arrays))
        right.append(bool(jnp.abs(got - wanted).max() <= 2**-8 * jnp.abs(wanted).max()))
        cells = (f"{each:.1f}" for each in (kernel, *others))
        print(table_row(str(m), f"**{jitted:.1f}**" if right[-1] else "WRONG", *cells), flush=True)
    return int(not all(right))


if __name__ == "__main__":
    sys.exit(main())
