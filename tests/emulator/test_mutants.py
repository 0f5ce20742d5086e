"""Proof that the emulator catches faults: each mutant of the device library must fail, and for its own reason."""

import re
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import gemmweave as gw
from gemmweave.emulator import compiler, emulator
from gemmweave.runtime.nvrtc import library_headers
from tests.support import scaling
from tests.support.harness import Bench, Data, laid_out
from tests.support.programs import biased_chain, biased_integers, layers_with, relu_chain

PATHS = {
    "tma": {"arch": "sm_90", "copy": "tma"},
    "cp_async": {"arch": "sm_90", "copy": "cp_async"},
    "sync": {"arch": "sm_90", "copy": "sync"},
    "mma.sync": {"arch": "sm_80", "copy": "cp_async"},
    "ring": {"arch": "sm_90", "plan": {"streamed": [0, 1], "slots": 2, "slice": 16, "paired": [0]}},
    "ldmatrix": {"arch": "sm_120", "copy": "tma", "plan": {"streamed": [], "staging": 0}},
    "ldmatrix ring": {"arch": "sm_120", "plan": {"streamed": [0, 1], "slots": 2, "slice": 16, "paired": [0]}},
    "cover": {"arch": "sm_90", "plan": {"input_copy": "cover", "realign": "none"}},
}
ONE_WARPGROUP = {"schedule": "cooperative", "warpgroups": 1, "swap": False, "cluster_m": 1, "cluster_n": 1}
GEMM_PATHS = {
    "multistage": {"arch": "sm_120", "copy": "tma", "plan": {"stages": 2}},
    "input sums": {"arch": "sm_90", "copy": "tma", "plan": {"stages": 2, "schedule": "cooperative"}},
    "row store": {"arch": "sm_90", "plan": ONE_WARPGROUP | {"stage_rows": True, "staging": 2048, "stream_k": 0}},
    "stream-K": {"arch": "sm_90", "plan": ONE_WARPGROUP | {"stream_k": 1}},
}
FORMAT_PATHS = {
    "block scales": ONE_WARPGROUP | {"stages": 2, "staging": 0},
    "fp32": ONE_WARPGROUP | {"warpgroups": 2, "stages": 2, "staging": 0},
    "fp32 chain": {"warp_rows": 16, "warpgroups": 2, "stages": 0, "staging": 0},
}
RACE = "nothing written there|still reading|not been waited for|proxy fence"
FENCE, UNFENCED = "ptx::fence_async_proxy();", "no proxy fence after the read"


class Mutant(NamedTuple):
    path: str
    header: str
    old: str
    new: str
    report: str


MUTANTS = {
    "scales that are handed over before they land": Mutant(
        "block scales",
        "gemm/specialized.cuh",
        "ptx::copy_async_arrive(barrier);",
        "ptx::barrier_arrive(barrier);",
        RACE,
    ),
    "no meeting after a stage is converted": Mutant(
        "fp32", "gemm/converting.cuh", "if (strip == 0) Converted<Plan>::Team::sync();", "", RACE
    ),
    "no proxy fence after a stage is converted": Mutant("fp32", "gemm/converting.cuh", FENCE, "", "proxy fence"),
    "no meeting after a weight is split": Mutant("fp32 chain", "chain/weights.cuh", "Team::sync();", "", RACE),
    "no proxy fence after a weight is split": Mutant("fp32 chain", "chain/weights.cuh", FENCE, "", "proxy fence"),
    "no proxy fence after a gather": Mutant(
        "experts", "gemm/specialized.cuh", "(gathered_bytes > 0), Gather,", "false, Gather,", "proxy fence"
    ),
    "a gather that is handed over before it lands": Mutant(
        "experts", "gemm/specialized.cuh", "ptx::copy_async_arrive(barrier);", "ptx::barrier_arrive(barrier);", RACE
    ),
    "no arrival for the thread that loads the weights": Mutant(
        "experts",
        "gemm/specialized.cuh",
        "Plan::Producers::size + all_load",
        "Plan::Producers::size",
        f"{RACE}|arriv|deadlock",
    ),
    "no sync before the groups' tiles are read": Mutant(
        "experts", "gemm/grouped.cuh", "count); }); } ptx::sync_block();", "count); }); }", RACE
    ),
    "no sync before the groups' ends are read": Mutant(
        "experts", "gemm/grouped.cuh", "ptx::sync_block(); if (warp_index() == 0)", "if (warp_index() == 0)", RACE
    ),
    "no sync after the ids are counted": Mutant(
        "experts", "route/kernel.cuh", "int) {}); ptx::sync_block();", "int) {});", RACE
    ),
    "no TMA wait": Mutant("tma", "pipeline/copy.cuh", "ptx::barrier_wait(barrier, phase);", "", "not been waited for"),
    "no cp.async wait": Mutant(
        "mma.sync", "pipeline/copy.cuh", "ptx::barrier_wait(barrier, phase);", "", "not been waited for"
    ),
    "a stale phase": Mutant("tma", "pipeline/ring.cuh", "phase ^= 1", "phase ^= 0", "not been waited for|deadlock"),
    "no wgmma wait": Mutant("tma", "mma/multiply.cuh", "ptx::wgmma_wait<Pending>();", "", "wgmma"),
    "no wgmma fence": Mutant("tma", "mma/multiply.cuh", "ptx::wgmma_fence();", "", "fence"),
    "no wait to reuse a store's box": Mutant(
        "tma", "epilogue/store.cuh", "ptx::tma_store_wait<Plan::stages - 1>()", "", "store that is still reading"
    ),
    "no wait for the last store": Mutant(
        "tma", "epilogue/store.cuh", "ptx::tma_store_wait<0>()", "", "TMA store has not been waited for"
    ),
    "no proxy fence before a store": Mutant(
        "tma", "epilogue/store.cuh", "ptx::fence_async_proxy();", "", "proxy fence"
    ),
    "no proxy fence after cp.async": Mutant(
        "cp_async", "pipeline/copy.cuh", "ptx::fence_async_proxy();", "", "proxy fence"
    ),
    "no proxy fence after a plain copy": Mutant(
        "sync", "pipeline/copy.cuh", "ptx::fence_async_proxy();", "", "proxy fence"
    ),
    "no proxy fence before a slot is freed": Mutant("ldmatrix ring", "chain/weight_ring.cuh", FENCE, ";", UNFENCED),
    "no proxy fence before rows are refilled": Mutant("ldmatrix", "chain/inputs.cuh", FENCE, ";", UNFENCED),
    "no proxy fence before a stage is refilled": Mutant(
        "multistage", "gemm/multistage.cuh", "by_wgmma || tma_follows_ldmatrix", "by_wgmma", UNFENCED
    ),
    "no proxy fence between batches": Mutant("ldmatrix", "chain/kernel.cuh", FENCE, ";", UNFENCED),
    "no proxy fence after an input is summed": Mutant("input sums", "gemm/input_sums.cuh", FENCE, "", UNFENCED),
    "no block sync after barriers are made": Mutant(
        "mma.sync", "chain/kernel.cuh", "sync_cluster<Plan::cluster>();", "", "never initialised"
    ),
    "no block sync after a table is written": Mutant(
        "tma", "epilogue/table.cuh", "Team::sync();", "", "nothing written there"
    ),
    "no block sync between batches": Mutant(
        "tma", "chain/kernel.cuh", "Block<32 * Plan::warps>::sync()", "", "races|arrivals"
    ),
    "no sync after a plain copy": Mutant("sync", "pipeline/copy.cuh", "Team::sync();", "", "nothing written there"),
    "an arrival that does not wait for a covering copy": Mutant(
        "cover", "chain/unaligned.cuh", "copy_async_arrive(barrier)", "barrier_arrive(barrier)", "not been waited for"
    ),
    "a covering copy beyond the matrix": Mutant(
        "cover",
        "chain/unaligned.cuh",
        "source < first_ || source + 16 > end",
        "false",
        r"read.*global.*out of bounds, at chain/unaligned.cuh:\d+",
    ),
    "no sync before a row store reads its box": Mutant(
        "row store",
        "epilogue/store.cuh",
        "Warp::sync(); const int rows_left",
        "const int rows_left",
        "nothing written there",
    ),
    "a slot freed while it is multiplied": Mutant(
        "ring", "chain/weight_ring.cuh", "Plan::Mma::template wait<1>();", "", "wgmma"
    ),
    "a slot that is never freed": Mutant("ring", "chain/layer.cuh", "walk.ring.release();", "", "deadlock"),
    "no meeting before an outer sum": Mutant(
        "backward", "backward/kernel.cuh", "if constexpr (!Plan::meets_first) walk.meet();", "", RACE
    ),
    "no meeting before a tile's memory is reused": Mutant(
        "backward",
        "backward/kernel.cuh",
        "if constexpr (Plan::is_first) Wgmma::wait<(sizeof...(acc) > 0)>();",
        "",
        RACE,
    ),
    "no proxy fence after a level": Mutant(
        "backward", "backward/tiles.cuh", "ptx::fence_async_proxy();", "", "proxy fence"
    ),
    "a barrier count too low": Mutant(
        "mma.sync",
        "pipeline/copy.cuh",
        "(barrier, Team::size)",
        "(barrier, Team::size - 1)",
        "not been waited for|deadlock",
    ),
    "a barrier count too high": Mutant(
        "tma",
        "pipeline/copy.cuh",
        "barrier_init(barrier, 1)",
        "barrier_init(barrier, 2)",
        r"deadlock.*barrier at pipeline/copy.cuh:\d+",
    ),
    "too many bytes expected": Mutant(
        "tma", "pipeline/copy.cuh", "(barrier, Tile::bytes)", "(barrier, Tile::bytes + 16)", r"deadlock.*copy.cuh:\d+"
    ),
    "a shared index past the end": Mutant(
        "mma.sync",
        "tile/shared.cuh",
        "registers, address_ +",
        "registers, 65536 + address_ +",
        r"shared.*out of bounds, at tile/shared.cuh:\d+",
    ),
    "a shifted global read": Mutant(
        "mma.sync",
        "pipeline/copy.cuh",
        "o < outer_left",
        "o <= outer_left",
        r"read.*global.*out of bounds, at pipeline/copy.cuh:\d+",
    ),
    "a shifted global write": Mutant(
        "mma.sync",
        "epilogue/store.cuh",
        "row < patch.rows",
        "row <= patch.rows",
        r"write.*global.*out of bounds, at epilogue/store.cuh:\d+",
    ),
}


def check(name, path):
    """Runs enough tiles and batches to wrap every ring. The name makes it a kernel that is not loaded yet."""
    if path in GEMM_PATHS:
        check_gemm(name, path)
    elif path == "experts":
        check_experts(name)
    elif path in FORMAT_PATHS:
        check_format(name, path)
    elif path == "backward":
        check_backward(name)
    else:
        check_chain(name, path)


def check_chain(name, path):
    def program(*arrays):
        # A table of biases brings a block sync, which would hide the lack of the plain copy's own.
        return relu_chain(arrays[0], *arrays[1::2]) if path == "sync" else biased_chain(*arrays)

    program.__name__ = name
    arrays = biased_integers(Data(), 300, (32, 64, 32), batch=(3,))
    if path == "cover":
        arrays[0] = laid_out(arrays[0], pad=1, shift=1)
    plan = {"warpgroups": 2, "blocks_per_sm": 1, "share": 0, "warp_rows": 16, "stages": 1, "staging": 1024}
    options = PATHS[path] | {"plan": plan | PATHS[path].get("plan", {})}
    Bench("emulator").check(program, *arrays, exact=True, **options)


def check_gemm(name, path):
    def program(x, w):
        if path == "row store":  # 16-bit values are staged by stmatrix, which would hide the lack of a sync
            return (x @ w.T).to("fp32")
        return (x @ w.T, x.sum(-1)) if path == "input sums" else x @ w.T

    program.__name__ = name
    data, options = Data(), GEMM_PATHS[path]
    # Stores from registers bring no fence of their own, which would hide the lack of another.
    plan = {"tile_m": 64, "tile_n": 64, "split_k": 1, "staging": 0, "blocks_per_sm": 1} | options["plan"]
    # On the emulator's four SMs, five tiles are streamed and one is split four ways. Rows of 127 are unaligned.
    for m, n in {"stream-K": [(300, 64), (60, 64)], "row store": [(300, 127)]}.get(path, [(300, 128)]):
        arrays = data.integers(m, 320), data.integers(n, 320)
        Bench("emulator").check(program, *arrays, exact=True, **options | {"plan": plan})


def check_format(name, path):
    def program(*arrays):
        return scaling.product(*arrays) if path == "block scales" else arrays[0] @ arrays[1].T

    program.__name__, data = name, Data(dtype="fp32")
    arrays = data.normal(300, 96), data.normal(64, 96)
    if path == "block scales":
        arrays = *scaling.uneven(data, 300, 384, block=scaling.ROWS), *scaling.uneven(data, 64, 384)
    Bench("emulator").check(program, *arrays, plan=FORMAT_PATHS[path] | ({} if "chain" in path else {"tile_n": 64}))


def check_backward(name):
    layers, data = layers_with(gw.relu), Data()
    layers.__name__ = name
    arrays = data.normal(700, 32), [data.weight(32, 32) for _ in range(3)], None
    keywords, plan = {"grad": data.normal(700, 32)}, {"cuts": [], "warpgroups": 1, "stages": 1, "staging": 0}
    Bench("emulator").check(gw.vjp(layers, ("x", "weights")), *arrays, keywords=keywords, plan=plan)


def check_experts(name):
    def program(x, w, ids):
        by = gw.route(ids, len(w))
        return by.dispatch(x) @ w[by].T

    program.__name__, data = name, Data()
    arrays = data.integers(600, 192), data.integers(70, 32, 192), data.random.integers(-1, 3, (600, 1))
    gemm = ONE_WARPGROUP | {"tile_m": 64, "stages": 2, "staging": 0, "realign": "none"}
    Bench("emulator").check(program, *arrays, exact=True, plan={"phases": [{"blocks": 2, "warps": 2}, gemm]})


def mutate(monkeypatch, header, old, new):
    headers = dict(library_headers())
    headers[header], count = re.subn(r"\s*".join(map(re.escape, old.split())), new, headers[header])
    assert count, f"{header} no longer holds `{old}`"
    monkeypatch.setattr(compiler, "library_headers", lambda: headers)


@pytest.mark.parametrize("path", [*PATHS, *GEMM_PATHS, *FORMAT_PATHS, "backward", "experts"])
def test_the_library_itself_passes(path):
    check("unchanged", path)


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_reported_with_its_cause(monkeypatch, name):
    path, header, old, new, report = MUTANTS[name]
    mutate(monkeypatch, header, old, new)
    with pytest.raises(gw.DeviceError, match=f"the emulator found a fault: .*({report})"):
        check(name, path)


@pytest.mark.parametrize(
    ("path", "header", "old", "new"),
    [
        ("mma.sync", "tile/shared.cuh", "(lane() & 7)", "((lane() + 1) & 7)"),
        ("tma", "mma/multiply.cuh", "swizzle << 62", "(swizzle % 3 + 1) << 62"),
        ("row store", "epilogue/store.cuh", "Warp::sync(); // the box before has been read", ""),
    ],
    ids=["a shifted shared index", "a descriptor with another swizzle", "no sync before a row store refills its box"],
)
def test_a_mutant_that_stays_in_bounds_gives_wrong_numbers(monkeypatch, path, header, old, new):
    mutate(monkeypatch, header, old, new)
    with pytest.raises(AssertionError, match="mismatches=[1-9]"):
        check(f"wrong numbers from {header}", path)


STREAM_K_MUTANTS = {
    "no wait for the last part": ("gemm/partial_sums.cuh", "is_last_of(unit.parts)", "is_last_of(unit.parts - 1)"),
    "the end of K takes the others for done": ("gemm/partial_sums.cuh", "&& arrivals.has_counted(unit.parts - 1)", ""),
    "a counter that is never opened": ("gemm/partial_sums.cuh", "arrivals.finish_opening(found);", ""),
    "one counter for all tiles": ("gemm/stream_k.cuh", "first_slot = 2 * first", "first_slot = 0"),
}


@pytest.mark.parametrize("name", STREAM_K_MUTANTS)
def test_a_mutant_of_stream_k_gives_wrong_numbers_in_some_order_of_the_blocks(monkeypatch, name):
    """The emulator tracks no races in global memory. It poisons the workspace, and runs the blocks in both orders."""
    mutate(monkeypatch, *STREAM_K_MUTANTS[name])
    with pytest.raises(AssertionError, match="mismatches=[1-9]"):
        check(name, "stream-K")


def test_a_fault_names_the_very_line_and_the_next_kernel_runs(monkeypatch):
    mutate(monkeypatch, *MUTANTS["a barrier count too high"][1:4])
    with pytest.raises(gw.DeviceError) as caught:
        check("a barrier count too high", "tma")
    line = int(re.search(r"copy.cuh:(\d+)", str(caught.value))[1])
    assert "barrier_wait" in library_headers()["pipeline/copy.cuh"].splitlines()[line - 1]
    monkeypatch.undo()
    check("unchanged", "tma")


@pytest.fixture(autouse=True)
def usual_completion_afterwards():
    yield
    emulator().completion = "late"


# Conversions

TYPES = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def converted(values, dtype):
    """Through a kernel, as the operand of a product that is zero."""
    values = np.resize(values, (-(-values.size // 64), 64))
    x, a, b = (np.zeros(shape, np.float16) for shape in [(len(values), 16), (16, 16), (64, 16)])
    convert = gw.fuse(lambda x, a, b, v: gw.where(x @ a.T @ b.T, 0, v).to(dtype), device="emulator")
    return values, convert(x, a, b, values)


def every_value(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


def assert_same_numbers(got, wanted):
    with np.errstate(invalid="ignore"):  # signalling NaNs
        got, wanted = got.astype(np.float32), wanted.astype(np.float32)
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("dtype", TYPES)
def test_every_bit_pattern_widens_as_in_ml_dtypes(dtype):
    values, widened = converted(every_value(dtype), "fp32")
    assert_same_numbers(widened, values)


@pytest.mark.parametrize("dtype", TYPES)
@np.errstate(over="ignore", invalid="ignore")
def test_every_tie_and_its_neighbours_round_as_in_ml_dtypes(dtype):
    exact = np.unique(every_value(dtype).astype(np.float64))
    exact = exact[np.isfinite(exact)]
    beyond = 2 * exact[-1] - exact[-2]
    ties = ((np.append(-beyond, exact) + np.append(exact, beyond)) / 2).astype(np.float32)
    special = [np.inf, -np.inf, np.nan, -0.0, 1e-45, 3.4e38]
    points = np.concatenate([exact, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf), special])
    values, rounded = converted(points.astype(np.float32), dtype)
    saturated = np.clip(values, exact[0], exact[-1]) if rounded.itemsize == 1 else values
    assert_same_numbers(rounded, saturated.astype(dtype))
