"""The programs that mutants are tried on. Their plans are pinned, so that each keeps reaching the lines that it is for.

Each has enough tiles and k-blocks to wrap its rings on the emulator's few SMs. Few have more in them than they need,
since one synchronisation readily hides the lack of another.
"""

from functools import partial

import ml_dtypes
import numpy as np

import gemmweave as gw
from tests.support import scaling
from tests.support.harness import Bench, Data, laid_out
from tests.support.programs import biased_chain, biased_integers, layers_with, product, relu_chain

check = partial(Bench("emulator").check, arch="sm_90")

CHAIN = {"warpgroups": 2, "blocks_per_sm": 1, "share": 0, "warp_rows": 16, "stages": 1, "staging": 1024}
CHAIN |= {"streamed": [], "paired": [], "slice": 64, "overlap": False, "stagger": False, "parked": False, "cluster": 1}
RING = {"streamed": [0, 1], "slots": 2, "slice": 16, "paired": [0], "staging": 0}
DEEP = {"deep": True, "staging": 0}

# Stores from registers bring no fence of their own.
GEMM = {"schedule": "cooperative", "warpgroups": 1, "blocks_per_sm": 1, "tile_m": 64, "tile_n": 64, "swap": False}
GEMM |= {"cluster_m": 1, "cluster_n": 1, "split_k": 1, "stream_k": 0, "stages": 2, "staging": 0}
TWO_WARPGROUPS = {"warpgroups": 2, "tile_m": 128}
PING_PONG = {"schedule": "pingpong", "warpgroups": 2}
MULTISTAGE = {"schedule": "multistage"}

BACKWARD = {"warpgroups": 1, "stages": 1, "staging": 0, "slice": 0, "in_registers": True}


def chain(pins=None, *, m=300, widths=(32, 64, 32), biased=False, dtype="fp16", layout=None, **options):
    """Three batches, each with its own weights. A table of biases brings a block sync."""

    def unbiased(x, *weights):
        for w in weights:
            x = gw.clamp(x @ w.mT, -8, 8)
        return x

    x, *parameters = biased_integers(Data(dtype=dtype), m, widths, batch=(3,))
    program, parameters = (biased_chain, parameters) if biased else (unbiased, parameters[::2])
    check(program, laid_out(x, **layout or {}), *parameters, exact=True, plan=CHAIN | (pins or {}), **options)


def mixed_copies():
    """TMA can load only the first weight, so a whole warpgroup produces."""
    data = Data()
    arrays = data.integers(300, 32), data.integers(64, 32), laid_out(data.integers(32, 64), pad=2)
    check(relu_chain, *arrays, exact=True, plan=CHAIN | RING | {"realign": "none"})


def fp32_chain(k, **options):
    """Rows have a pitch of 96, so a K of 95 cuts their last chunk."""
    data = Data(dtype="fp32")
    arrays = data.normal(300, 96)[:, :k], data.normal(64, 96)[:, :k]
    check(relu_chain, *arrays, plan=CHAIN | {"stages": 0, "staging": 0, "realign": "none"}, **options)


def gemm(pins=None, *, program=product, m=300, n=128, k=320, dtype="fp16", **options):
    data = Data(dtype=dtype)
    check(program, data.integers(m, k), data.integers(n, k), exact=True, plan=GEMM | (pins or {}), **options)


def stream_k():
    """On the emulator's four SMs, five tiles are streamed and one is split four ways."""
    for m in (300, 60):
        gemm({"stream_k": 1}, m=m, n=64)


def counters_used_again():
    """The workspace is poisoned before each call. Within this one, the second kernel gets the first one's scratch."""
    data = Data()
    arrays = data.integers(60, 320), *(data.integers(320, 320, density=0.02) for _ in range(2))
    check(relu_chain, *arrays, exact=True, plan={"cuts": [1], "kernels": [GEMM | {"stream_k": 1}] * 2})


def fp32_gemm(pins, order="row", **options):
    data = Data(dtype="fp32")
    arrays = data.normal(300, 96), laid_out(data.normal(64, 96), order)
    check(product, *arrays, plan=GEMM | pins | {"realign": "none"}, **options)


def scaled_term():
    data = Data()
    arrays = (data.integers(*shape) for shape in [(100, 128), (64, 128), (100, 16), (64, 16)])
    check(lambda x, w, t, b: x @ w.T + (t @ b.T) * 0.5, *arrays, exact=True, plan=GEMM)


def block_scales(dtype):
    data = Data(dtype="fp32")
    x, x_scales = scaling.uneven(data, 300, 384, block=scaling.ROWS, power_of_two=True)
    w, w_scales = scaling.uneven(data, 64, 384, power_of_two=True)
    check(scaling.product, x, x_scales.astype(dtype), w, w_scales.astype(dtype), plan=GEMM)


def grouped(x, w, ends):
    return x @ w[gw.groups(ends)].T


def groups():
    """The second warpgroup has no rows in the tiles of the short groups."""
    data, ends = Data(), np.array([10, 30, *range(160, 230)], np.int32)
    arrays = data.integers(240, 192), data.integers(len(ends), 32, 192), ends
    check(grouped, *arrays, exact=True, plan=GEMM | TWO_WARPGROUPS | {"tile_n": 32})


def groups_gradients():
    """Idle groups come before busy ones."""
    data, ends = Data(), np.array([0] * 6 + [20, 40, 60, 80], np.int32)
    arrays, grad = (data.integers(80, 64), data.integers(len(ends), 64, 64), ends), data.integers(80, 64)
    plan = PING_PONG | {"tile_m": 64, "tile_n": 64, "blocks_per_sm": 1, "cluster_m": 1, "cluster_n": 1, "staging": 0}
    check(gw.vjp(grouped, "w"), *arrays, keywords={"grad": grad}, exact=True, plan=plan)


def gather():
    def program(x, w, ids):
        by = gw.route(ids, len(w))
        return by.dispatch(x) @ w[by].T

    data = Data()
    arrays = data.integers(400, 192), data.integers(3, 32, 192), data.random.integers(-1, 3, (400, 1))
    phases = [{"blocks": 1, "warps": 2}, GEMM | {"tile_n": 32, "realign": "none"}]
    check(program, *arrays, exact=True, plan={"phases": phases})


def route():
    def program(x, ids):
        return gw.route(ids, 70).dispatch(x)

    data = Data()
    arrays = data.integers(600, 8), data.random.integers(-1, 70, (600, 1))
    check(program, *arrays, exact=True, plan={"phases": [{"blocks": 1, "warps": 2}, {"lanes": 1}]})


def rows(width, lanes):
    check(lambda x: gw.layer_norm(x), Data().normal(2, width), plan={"lanes": lanes})


def weights_gradient():
    """There are so many parts that warps share them, and so many elements that a block takes several turns."""
    data = Data()
    arrays, keywords = (data.integers(1024, 96), data.integers(96, 96)), {"grad": data.integers(1024, 96)}
    plan = {"schedule": "cooperative", "warpgroups": 2, "tile_m": 128, "tile_n": 96, "split_k": 16, "staging": 0}
    check(gw.vjp(product, "w"), *arrays, keywords=keywords, exact=True, plan=plan)


def backward(pins=None, wrt=("x", "weights"), **options):
    data = Data()
    arrays, grad = (data.normal(700, 32), [data.weight(32, 32) for _ in range(3)], None), data.normal(700, 32)
    plan = {"cuts": []} | BACKWARD | (pins or {})
    check(gw.vjp(layers_with(gw.relu), wrt), *arrays, keywords={"grad": grad}, plan=plan, **options)


def backward_with_a_stored_tile():
    data = Data()
    arrays, grad = (data.normal(700, 64), [data.weight(128, 64), data.weight(32, 128)], None), data.normal(700, 32)
    plan = {"cuts": [4], "kernels": [BACKWARD | {"slice": 64, "staging": 2048}, GEMM]}
    check(gw.vjp(layers_with(gw.silu), ("x", "weights")), *arrays, keywords={"grad": grad}, plan=plan)


PROGRAMS = {
    # Chains whose weights are resident.
    "chain": partial(chain, copy="tma"),
    "chain, biases": partial(chain, biased=True, copy="tma"),
    "chain, cp.async": partial(chain, copy="cp_async"),
    "chain, plain copy": partial(chain, copy="sync"),
    "chain, cover": partial(chain, {"input_copy": "cover", "realign": "none"}, layout={"pad": 1, "shift": 1}),
    "chain, sm_80": partial(chain, {"staging": 0}, arch="sm_80", copy="cp_async"),
    "chain, idle warps": partial(chain, {"staging": 0}, m=40, arch="sm_80", copy="cp_async"),
    "chain, sm_120": partial(chain, {"staging": 0}, arch="sm_120", copy="tma"),
    "chain, overlap": partial(chain, {"overlap": True, "slice": 32}, widths=(32, 32, 320)),
    "chain, parked": partial(chain, {"parked": True, "paired": [1], "staging": 0}, widths=(32, 32, 64, 32)),
    "chain, parked input": partial(chain, {"parked": True, "paired": [0], "staging": 0}),
    "chain, deep": partial(chain, DEEP, widths=(320, 32, 32)),
    "chain, deep, sm_120": partial(chain, DEEP, widths=(320, 32, 32), arch="sm_120"),
    "chain, fp8": partial(chain, {"staging": 0}, widths=(160, 32, 32), dtype="e4m3"),
    "chain, fp32": partial(fp32_chain, 96),
    "chain, cut chunks": partial(fp32_chain, 95, arch="sm_80", copy="cp_async"),
    # Chains whose weights come through the ring.
    "ring": partial(chain, RING),
    "ring, overlap": partial(chain, RING | {"overlap": True}),
    "ring, cp.async": partial(chain, RING, copy="cp_async"),
    "ring, plain copy": partial(chain, RING, copy="sync"),
    "ring, mixed copies": mixed_copies,
    "ring, cluster": partial(chain, RING | {"cluster": 2}),
    "ring, turns": partial(chain, RING | {"stagger": True, "slots": 4, "slice": 32}),
    "ring, deep": partial(chain, DEEP | {"streamed": [0], "slots": 2}, widths=(320, 32, 32)),
    "ring, sm_120": partial(chain, RING, arch="sm_120"),
    # GEMMs with a producer.
    "gemm": gemm,
    "gemm, cluster": partial(gemm, {"cluster_m": 2}),
    "gemm, ping-pong": partial(gemm, PING_PONG, m=600),
    "gemm, fp8": partial(gemm, dtype="e4m3"),
    "gemm, fp32": partial(fp32_gemm, TWO_WARPGROUPS),
    "gemm, fp32, ping-pong": partial(fp32_gemm, PING_PONG),
    "gemm, tf32": partial(fp32_gemm, TWO_WARPGROUPS, order="col", tf32=True),
    "gemm, scaled term": scaled_term,
    "gemm, block scales": partial(block_scales, np.float32),
    "gemm, e8m0 scales": partial(block_scales, ml_dtypes.float8_e8m0fnu),
    "gemm, groups": groups,
    "gemm, gather": gather,
    "gemm, stream-K": stream_k,
    "gemm, split-K": partial(gemm, {"split_k": 3}, m=100),
    "gemm, counters used again": counters_used_again,
    "gemm, input sums": partial(gemm, program=lambda x, w: (x @ w.T, x.sum(-1))),
    "gemm, absmax": partial(gemm, program=lambda x, w: gw.absmax(x @ w.T), k=64),
    # 16-bit values are staged by stmatrix, at which a warp meets anyway. Rows of 127 are unaligned.
    "gemm, TMA store": partial(gemm, {"staging": 2048}, program=lambda x, w: (x @ w.T).to("fp32"), k=64),
    "gemm, row store": partial(
        gemm, {"staging": 2048, "stage_rows": True}, program=lambda x, w: (x @ w.T).to("fp32"), n=127, k=64
    ),
    # GEMMs without one.
    "multistage": partial(gemm, MULTISTAGE | {"stages": 3}, copy="cp_async"),
    "multistage, sm_120": partial(gemm, MULTISTAGE, arch="sm_120", copy="tma"),
    # The other families.
    "backward": backward,
    "backward, from tiles": partial(backward, {"in_registers": False}),
    "backward, weights only": partial(backward, wrt="weights"),
    "backward, stored tile": backward_with_a_stored_tile,
    "groups' gradients": groups_gradients,
    "route": route,
    "rows": partial(rows, 1024, lanes=128),
    "rows, kept": partial(rows, 8192, lanes=1024),
    "sums of rows": partial(gemm, program=lambda x, w: (x @ w.T).to("fp32").sum(-1), n=1024, k=16),
    "sums of parts": weights_gradient,
}
