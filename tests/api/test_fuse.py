"""What gw.fuse takes, when it traces again, and what it returns."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmweave as gw
from gemmweave.emulator import Emulator, emulator
from tests.support.harness import assert_same, wide
from tests.support.programs import block, both, chain_arrays, chain_specs, product, relu_chain


def counted(function, **options):
    """The fused function, and a list that grows with each trace."""
    traces = []

    def program(*args):
        traces.append(args)
        return function(*args)

    return gw.fuse(program, **options), traces


# Arguments


def test_fuse_works_bare_and_with_options_and_keeps_the_name(data):
    x, w = data.integers(5, 8), data.integers(3, 8)
    for fused in (gw.fuse(product), gw.fuse()(product), gw.fuse(arch="sm_80", fast_accum=True)(product)):
        assert fused.__name__ == "product"
        assert_same(fused(x, w), wide(x) @ wide(w).T)


def test_any_number_of_weights_as_star_args(data):
    fused = gw.fuse(relu_chain)
    x, a, b = data.integers(5, 8), data.integers(6, 8), data.integers(3, 6)
    assert_same(fused(x, a), wide(x) @ wide(a).T)
    assert_same(fused(x, a, b), np.maximum(wide(x) @ wide(a).T, 0) @ wide(b).T)
    with pytest.raises(gw.ArgumentError, match="weights1.*float64"):
        fused(x, a, wide(b))


def test_keywords_and_defaults(data):
    @gw.fuse
    def scaled(x, w, shift=1, *, scale=2):
        return x @ w.T * scale + shift

    x, w = data.integers(5, 8), data.integers(3, 8)
    sums = wide(x) @ wide(w).T
    assert_same(scaled(x, w), sums * 2 + 1)
    assert_same(scaled(x, w, 5), sums * 2 + 5)
    assert_same(scaled(scale=-1, w=w, shift=0, x=x), -sums)


def test_none_flags_and_strings_choose_what_is_traced(data):
    @gw.fuse
    def layer(x, w, b=None, rectify=False, dtype="fp16"):
        z = x @ w.T if b is None else x @ w.T + b
        return (gw.relu(z) if rectify else z).to(dtype)

    x, w, b = data.integers(5, 8), data.integers(3, 8), data.integers(3)
    sums = wide(x) @ wide(w).T
    assert_same(layer(x, w), sums)
    assert_same(layer(x, w, b), sums + b)
    assert_same(layer(x, w, None, np.True_), np.maximum(sums, 0))
    assert layer(x, w, dtype="fp32").dtype == np.float32


def test_a_number_argument_is_a_run_time_scalar(data):
    fused, traces = counted(lambda x, w, scale: x @ w.T * scale)
    x, w = data.integers(5, 8), data.integers(3, 8)
    for scale in (2, 0.5, np.float32(-3), np.float16(4), np.int64(1)):
        assert_same(fused(x, w, scale), wide(x) @ wide(w).T * float(scale))
    assert len(traces) == 1


def test_only_literals_are_compiled_in():
    fused = gw.fuse(lambda x, a, b, scale: relu_chain(x, a, b) * scale + 0.8125)
    first, second = (fused.compile(*chain_specs(64, (16, 16, 16)), scale).source for scale in (0.4375, 7))
    assert first == second
    assert "0.8125" in first
    assert "0.4375" not in first


VIEWS = {
    "rows": (lambda x, w: x @ w[:3].T, (5, 8), (6, 8)),
    "halves": (lambda x, w: (x @ w[:3].T) * (x @ w[3:].T), (5, 8), (6, 8)),
    "steps": (lambda x, w: x[:, ::2] @ w[1::2, 4:].T, (5, 8), (6, 8)),
    "reversed": (lambda x, w: x[::-1] @ w[::-1, ::-1].T, (5, 8), (6, 8)),
    "slice of a slice": (lambda x, w: x @ w[1:][1:-1].T, (5, 8), (6, 8)),
    "slice of a transpose": (lambda x, w: x @ w.T[:, 2:], (5, 8), (6, 8)),
    "one of a stack": (lambda x, w: x @ w[-1].T, (5, 8), (2, 6, 8)),
    "ellipsis": (lambda x, w: x[..., :4] @ w[..., 4:].mT, (2, 5, 8), (2, 6, 8)),
    "new axis": (lambda x, w: x @ w[:, None], (5, 8), (8,)),
    "no transpose": (lambda x, w: x @ w, (5, 8), (8, 6)),
    "transposed x": (lambda x, w: x.T @ w.T.T, (8, 5), (8, 6)),
    "transposed result": (lambda x, w: (x @ w.T).T, (5, 8), (6, 8)),
    "vector x": (lambda x, w: x @ w.T, (8,), (6, 8)),
    "leading axes": (lambda x, w: x @ w.T, (2, 3, 5, 8), (6, 8)),
    "shared x": (lambda x, w: x @ w.mT, (5, 8), (2, 6, 8)),
    "unary plus": (lambda x, w: +(x @ w.T), (5, 8), (6, 8)),
    "half by shape": (lambda x, w: x @ w[: w.shape[0] // 2].T, (5, 8), (6, 8)),
}


@pytest.mark.parametrize(("program", "x_shape", "w_shape"), VIEWS.values(), ids=VIEWS)
def test_views_mean_what_they_do_in_numpy(data, program, x_shape, w_shape):
    x, w = data.integers(*x_shape), data.integers(*w_shape)
    assert_same(gw.fuse(program)(x, w), program(wide(x), wide(w)))


def test_t_swaps_only_the_last_two_axes(data):
    x, w = data.integers(2, 5, 8), data.integers(2, 3, 8)
    assert_same(gw.fuse(product)(x, w), wide(x) @ wide(w).mT)


def test_operands_broadcast_as_in_numpy(data):
    fused = gw.fuse(lambda x, w, c: x @ w.T + c)
    x, w = data.integers(2, 4, 8), data.integers(4, 8)  # M equals N
    for shape in [(), (1,), (1, 1), (4,), (1, 4), (4, 1), (4, 4), (2, 1, 4), (2, 4, 1), (2, 4, 4), (3, 1, 1, 1)]:
        c = data.integers(*shape)
        assert_same(fused(x, w, c), wide(x) @ wide(w).T + c)


def test_weights_are_read_again_on_every_call(data):
    fused, x, w = gw.fuse(product), data.integers(5, 8), data.integers(3, 8)
    before = fused(x, w)
    w *= 2
    assert_same(fused(x, w), 2 * wide(before))


# What is traced and compiled again


def test_a_new_m_or_batch_is_not_traced_again(data):
    fused, traces = counted(product)
    w = data.integers(3, 8)
    for batch, m in [(1, 1), (1, 7), (4, 1), (2, 300), (3, 0)]:
        x = data.integers(batch, m, 8)
        assert_same(fused(x, w), wide(x) @ wide(w).T)
    assert len(traces) == 1


def test_a_new_type_is_traced_again_and_a_new_width_is_not(data):
    fused, traces = counted(product)
    for k, dtype in [(8, "fp16"), (16, "fp16"), (8, "bf16"), (8, "fp16")]:
        x, w = data.integers(5, k, dtype=dtype), data.integers(3, k, dtype=dtype)
        assert_same(fused(x, w), wide(x) @ wide(w).T)
    assert len(traces) == 2


def test_a_size_that_the_function_reads_holds_only_for_that_size(data):
    fused, w = gw.fuse(lambda x, w: x @ w.T * x.shape[0]), data.integers(3, 8)
    for m in (2, 5, 2):
        x = data.integers(m, 8)
        assert_same(fused(x, w), wide(x) @ wide(w).T * m)


@pytest.mark.parametrize("device", ["auto", "emulator"])
def test_a_first_call_with_one_row_fixes_nothing(data, device):
    fused = gw.fuse(lambda x, a, b, c: relu_chain(x, a, b) + c, device=device)
    a, b = data.integers(16, 16), data.integers(16, 16)
    for m, c_rows in [(1, 1), (9, 9), (9, 1), (1, 1)]:
        x, c = data.integers(m, 16), data.integers(c_rows, 16)
        assert_same(fused(x, a, b, c), np.maximum(wide(x) @ wide(a).T, 0) @ wide(b).T + c)


def test_many_values_of_m_share_a_few_kernels_and_launch_once_each(data, monkeypatch):
    sources, real = set(), Emulator.compile
    monkeypatch.setattr(Emulator, "compile", lambda self, kernel: sources.add(kernel.source) or real(self, kernel))
    fused, traces = counted(relu_chain, device="emulator")
    a, b, sizes = data.integers(16, 16), data.integers(16, 16), range(1, 250, 7)
    launches = emulator().launches
    for m in sizes:
        x = data.integers(m, 16)
        assert_same(fused(x, a, b), np.maximum(wide(x) @ wide(a).T, 0) @ wide(b).T)
    assert len(traces) == 1
    assert 1 <= len(sources) <= 3
    assert emulator().launches - launches == len(sizes)


def test_threads_share_one_function_past_the_size_of_its_memory(data):
    fused, x, w = gw.fuse(product), data.integers(600, 8), data.integers(3, 8)
    with ThreadPoolExecutor(4) as pool:
        for m, y in enumerate(pool.map(lambda m: fused(x[:m], w), range(600))):
            assert_same(y, wide(x[:m]) @ wide(w).T)


# Results


def test_out_is_written_and_returned(data):
    x, w, buffer = data.integers(5, 8), data.integers(3, 8), np.full((5, 7), 99, np.float16)
    out = buffer[:, 1::2]
    assert gw.fuse(product)(x, w, out=out) is out
    assert_same(out, wide(x) @ wide(w).T)
    assert (buffer[:, ::2] == 99).all()


def test_several_results_come_and_go_as_tuples(data):
    x, w = data.integers(5, 8), data.integers(3, 8)
    outs = np.empty((5, 3), np.float16), np.empty((5, 3), np.float32)
    fused = gw.fuse(both)
    for results in (fused(x, w), fused(x, w, out=outs)):
        assert isinstance(results, tuple)
        assert_same(results[0], np.maximum(wide(x) @ wide(w).T, 0))
        assert_same(results[1], wide(x) @ wide(w).T)
    assert all(result is out for result, out in zip(results, outs, strict=True))
    assert isinstance(gw.fuse(lambda x, w: (x @ w.T,))(x, w), tuple)


def test_compile_takes_specs_or_arrays_and_its_result_is_callable(data):
    fused, arrays = gw.fuse(relu_chain), chain_arrays(data, 64, (16, 32, 16))
    compiled = fused.compile(*chain_specs(64, (16, 32, 16)), arch="sm_80")
    assert compiled.plan.arch == "sm_80"
    assert compiled.source == fused.compile(*arrays, arch="sm_80").source
    np.testing.assert_array_equal(compiled(arrays[0][:7], *arrays[1:]), fused(*arrays)[:7])


def test_a_block_names_its_own_arguments_in_explain():
    shapes = [(64, 16), (32, 16), (32,), (16, 32), (16,)]
    text = gw.fuse(block).compile(*(gw.Spec(shape, "fp16") for shape in shapes)).explain()
    assert "fused into 1 kernel" in text
    assert "gelu(x @ w1.T + b1)" in text


def test_threads_that_make_the_first_call_together_trace_once(data):
    traced, x = [], data.integers(8, 8)

    @gw.fuse
    def slow(x):
        traced.append(time.sleep(0.05))
        return x @ x.T

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(slow, [x] * 4))
    assert len(traced) == 1


def test_a_fused_function_is_fused_again_with_other_options():
    x, w = np.full((1, 1024), 1 + 3 * 2**-12, np.float32), np.ones((1, 1024), np.float32)
    exact = gw.fuse(lambda x, w: x @ w.T)
    rounded = gw.fuse(exact, tf32=True)
    assert (exact(x, w), rounded(x, w), gw.fuse(arch="sm_80")(rounded)(x, w)) == (1024.75, 1025, 1025)
