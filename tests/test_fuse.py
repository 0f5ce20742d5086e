"""The tracer and the public API."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import Data
from programs import block, chain_arrays, chain_specs, relu_chain

import gemmweave as gw
from gemmweave.emulator import Emulator, emulator


@pytest.fixture
def data():
    return Data()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def wide(array):
    return array.astype(np.float64)


def assert_same(got, wanted):
    """On small integers nothing rounds, so results are exact."""
    assert got.shape == wanted.shape
    np.testing.assert_array_equal(wide(got), wanted)


def linear(x, w):
    return x @ w.T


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
    for fused in (gw.fuse(linear), gw.fuse()(linear), gw.fuse(arch="sm_80", fast_accum=True)(linear)):
        assert fused.__name__ == "linear"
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
    assert_same(gw.fuse(linear)(x, w), wide(x) @ wide(w).mT)


def test_operands_broadcast_as_in_numpy(data):
    fused = gw.fuse(lambda x, w, c: x @ w.T + c)
    x, w = data.integers(2, 4, 8), data.integers(4, 8)  # M equals N
    for shape in [(), (1,), (1, 1), (4,), (1, 4), (4, 1), (4, 4), (2, 1, 4), (2, 4, 1), (2, 4, 4), (3, 1, 1, 1)]:
        c = data.integers(*shape)
        assert_same(fused(x, w, c), wide(x) @ wide(w).T + c)


def test_weights_are_read_again_on_every_call(data):
    fused, x, w = gw.fuse(linear), data.integers(5, 8), data.integers(3, 8)
    before = fused(x, w)
    w *= 2
    assert_same(fused(x, w), 2 * wide(before))


# What is traced and compiled again


def test_a_new_m_or_batch_is_not_traced_again(data):
    fused, traces = counted(linear)
    w = data.integers(3, 8)
    for batch, m in [(1, 1), (1, 7), (4, 1), (2, 300), (3, 0)]:
        x = data.integers(batch, m, 8)
        assert_same(fused(x, w), wide(x) @ wide(w).T)
    assert len(traces) == 1


def test_a_new_width_or_type_is_traced_again(data):
    fused, traces = counted(linear)
    for k, dtype in [(8, "fp16"), (16, "fp16"), (8, "bf16"), (8, "fp16")]:
        x, w = data.integers(5, k, dtype=dtype), data.integers(3, k, dtype=dtype)
        assert_same(fused(x, w), wide(x) @ wide(w).T)
    assert len(traces) == 3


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
    fused, x, w = gw.fuse(linear), data.integers(600, 8), data.integers(3, 8)
    with ThreadPoolExecutor(4) as pool:
        for m, y in enumerate(pool.map(lambda m: fused(x[:m], w), range(600))):
            assert_same(y, wide(x[:m]) @ wide(w).T)


# Results


@gw.fuse
def both(x, w):
    z = x @ w.T
    return gw.relu(z), z.to("fp32")


def test_out_is_written_and_returned(data):
    x, w, buffer = data.integers(5, 8), data.integers(3, 8), np.full((5, 7), 99, np.float16)
    out = buffer[:, 1::2]
    assert gw.fuse(linear)(x, w, out=out) is out
    assert_same(out, wide(x) @ wide(w).T)
    assert (buffer[:, ::2] == 99).all()


def test_several_results_come_and_go_as_tuples(data):
    x, w = data.integers(5, 8), data.integers(3, 8)
    outs = np.empty((5, 3), np.float16), np.empty((5, 3), np.float32)
    for results in (both(x, w), both(x, w, out=outs)):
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


# Array libraries


@pytest.mark.parametrize(
    ("name", "result"),
    [("float16", "float16"), ("bfloat16", "bfloat16"), ("float8_e4m3fn", "bfloat16"), ("float8_e5m2", "bfloat16")],
)
def test_pytorch_tensors_give_pytorch_tensors(data, torch, name, result):
    x, w = (torch.from_numpy(data.integers(*shape)).to(getattr(torch, name)) for shape in [(8, 5), (3, 8)])
    y = gw.fuse(linear)(x.T, w)
    assert y.dtype is getattr(torch, result)
    assert torch.equal(y.float(), x.T.float() @ w.float().T)


def test_pytorch_types_name_casts_and_specs(data, torch):
    x, w = torch.from_numpy(data.integers(5, 4)), torch.from_numpy(data.integers(3, 4))
    out = torch.empty(5, 3, dtype=torch.float8_e4m3fn)
    assert gw.fuse(lambda x, w: (x @ w.T).to(torch.float8_e4m3fn))(x, w, out=out) is out
    assert torch.equal(out.float(), x.float() @ w.float().T)
    assert gw.Spec((2, 2), torch.bfloat16) == gw.Spec((2, 2), "bf16")


def test_a_tensor_that_needs_a_gradient_is_refused_while_grad_mode_is_on(torch):
    x, w = torch.ones(5, 8, dtype=torch.half), torch.nn.Parameter(torch.ones(3, 8, dtype=torch.half))
    with pytest.raises(gw.ArgumentError, match="w requires a gradient.*no_grad"):
        gw.fuse(linear)(x, w)
    with torch.no_grad():
        assert (gw.fuse(linear)(x, w) == 8).all()


def test_pytorch_functions_and_other_devices_are_refused(torch):
    x = torch.ones(8, 8, dtype=torch.half)
    with pytest.raises(gw.ProgramError, match="PyTorch's softmax"):
        gw.fuse(lambda x, w: torch.softmax(x @ w.T, -1))(x, x)
    with pytest.raises(gw.ArgumentError, match="w is not a plain dense tensor"):
        gw.fuse(linear)(x, x.to("meta"))


class Foreign:
    """An array of a library that offers only DLPack."""

    def __init__(self, array):
        self.__array = array

    def __dlpack__(self, **options):
        return self.__array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.__array.__dlpack_device__()


def test_any_dlpack_array(data):
    x, w, out = data.integers(10, 8)[1::2], data.integers(8, 3).T, np.empty((5, 3), np.float16)
    gw.fuse(linear)(Foreign(x), Foreign(w), out=Foreign(out))
    assert_same(out, wide(x) @ wide(w).T)
    with pytest.raises(gw.ArgumentError, match="cannot make a fp16 Foreign.*out="):
        gw.fuse(linear)(Foreign(x), Foreign(w))


def test_importing_and_running_on_numpy_loads_no_framework():
    script = """
import sys, numpy, gemmweave
ones = numpy.ones((4, 4), numpy.float16)
gemmweave.fuse(lambda x, w: x @ w.T)(ones, ones)
print(sorted({"torch", "jax", "cupy", "typer"} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == "[]\n"


# Refusals

CAPTURED = np.ones(4, np.float16)

OUTSIDE_THE_LANGUAGE = {
    "right operand of @.*never computed": lambda x, w: x @ (w * 2).T,
    "right operand of @ is `w.to": lambda x, w: x @ w.to("bf16"),
    "inner sizes 8 and 4 differ; is a .T missing": lambda x, w: x @ w,
    "a weight needs two axes": lambda x, w: x @ w[0],
    "bf16 and `w` is fp16.*to\\('fp16'\\)": lambda x, w: x.to("bf16") @ w.T,
    "`x @ w.T` of shape \\(5, 4\\) and `x` of shape \\(5, 8\\) do not broadcast": lambda x, w: x @ w.T + x,
    "only an input can be sliced": lambda x, w: (x @ w.T)[:2],
    "w: index 9 is outside": lambda x, w: x @ w.T + w[9],
    "w: too many indices": lambda x, w: x @ w[:, :, :],
    "w: an index must be a constant": lambda x, w: x @ w[[0, 1]].T,
    "absmax can only be returned.*into /": lambda x, w: x @ w.T / gw.absmax(x),
    ".sum can only be returned.*into \\+": lambda x, w: (x @ w.T).sum(0) + 1,
    ".sum can only be returned.*into .T": lambda x, w: (x @ w.T, x.sum(-1).T),
    ".T of a computed value can only be returned": lambda x, w: (x @ w.T).T @ x,
    "axis is 2; only one of the last two": lambda x, w: (x @ w.T).sum(2),
    "axis is None": lambda x, w: (x @ w.T).sum(),
    "sum takes no keepdims": lambda x, w: (x @ w.T).sum(-1, keepdims=True),
    "`if`.*gw.where": lambda x, w: x @ w.T if x > 0 else x,
    "\\*\\* is not supported": lambda x, w: (x @ w.T) ** 2,
    "abs is not supported": lambda x, w: abs(x @ w.T),
    "round is not supported": lambda x, w: round(x @ w.T),
    "bitwise": lambda x, w: True & (x @ w.T > 0),
    "conversion to a Python number": lambda x, w: x @ w.T * float(x),
    "iteration or len": lambda x, w: x @ w.T / len(x),
    "\\.reshape is not supported": lambda x, w: (x @ w.T).reshape(-1),
    "a NumPy function": lambda x, w: np.mean(x @ w.T),
    "ndarray.*pass the array as an argument": lambda x, w: x @ w.T + CAPTURED,
    "approximate is 'fast'": lambda x, w: gw.gelu(x @ w.T, approximate="fast"),
    "gw.maximum.*missing": lambda x, w: gw.maximum(x @ w.T),
    "a single number for eps": lambda x, w: gw.rms_norm(x @ w.T, eps=x),
    "leading sizes.*run-time": lambda x, w: x @ w.T / (x @ w.T).shape[0],
    "no matmul": lambda x, w: x + 1,
    "returned None": lambda x, w: None,
    "one program has one M": lambda x, w: (x @ w.T, w @ x.T),
}


@pytest.mark.parametrize("cause", OUTSIDE_THE_LANGUAGE)
def test_programs_outside_the_language_are_refused_by_name(data, cause):
    with pytest.raises(gw.ProgramError, match=cause):
        gw.fuse(OUTSIDE_THE_LANGUAGE[cause])(data.normal(5, 8), data.normal(4, 8))


X, W = np.ones((5, 8), np.float16), np.ones((3, 8), np.float16)
LINEAR = gw.fuse(linear)

BAD_CALLS = {
    "x: the type 'float64' is not supported": lambda: LINEAR(wide(X), W),
    "w: the type 'int8' is not supported": lambda: LINEAR(X, W.astype(np.int8)),
    "x: the type '>f2' is not supported": lambda: LINEAR(X.astype(">f2"), W),
    "the weight `w` is fp32": lambda: LINEAR(X, W.astype(np.float32)),
    "`x` is fp32 and `w` is fp16": lambda: LINEAR(X.astype(np.float32), W),
    "w is a list.*\\*args": lambda: LINEAR(X, [W]),
    "linear\\(x, w\\): missing a required argument: 'w'": lambda: LINEAR(X),
    "unexpected keyword argument 'bias'": lambda: LINEAR(X, W, bias=1),
    "gw.Spec serves only compile": lambda: LINEAR(X, gw.Spec((3, 8), "fp16")),
    "out is fp32 of shape \\(5, 3\\), but the result is fp16": lambda: LINEAR(X, W, out=np.empty((5, 3), "f4")),
    "out is fp16 of shape \\(3, 5\\)": lambda: LINEAR(X, W, out=np.empty((3, 5), "f2")),
    "out is read-only": lambda: LINEAR(X, W, out=np.broadcast_to(np.float16(0), (5, 3))),
    "pass a tuple of 2 arrays": lambda: both(X, W, out=np.empty((5, 3), "f2")),
    "out\\[1\\] is a NoneType": lambda: both(X, W, out=(np.empty((5, 3), "f2"), None)),
    "unknown option 'arc'; did you mean 'arch'": lambda: gw.fuse(arc="sm_90"),
    "arch is 'sm90'; did you mean 'sm_90'": lambda: gw.fuse(arch="sm90"),
    "copy is 'async'.*cp_async": lambda: LINEAR.compile(X, W, copy="async"),
    "device is 'cuda'": lambda: gw.fuse(device="cuda"),
    "fast_accum is 'yes'": lambda: gw.fuse(fast_accum="yes"),
    "plan is 3; give a dict": lambda: gw.fuse(plan=3),
    "got a str; give it a function": lambda: gw.fuse("sm_90"),
    "a parameter named `out`": lambda: gw.fuse(lambda x, out: x),
    "cannot take \\*\\*kwargs": lambda: gw.fuse(lambda **arrays: None),
    "gw.relu got no traced value": lambda: gw.relu(X),
    "gw.layer_norm got a ndarray": lambda: gw.layer_norm(X),
    "the type 'fp61'.*did you mean": lambda: gw.Spec((2, 2), "fp61"),
    "sizes cannot be negative": lambda: gw.Spec((-1, 2), "fp16"),
    "shape is 4; give a tuple": lambda: gw.Spec(4, "fp16"),
    "order is 'F'": lambda: gw.Spec((2, 2), "fp16", "F"),
}


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_bad_calls_are_refused_by_name(cause):
    with pytest.raises(gw.Error, match=cause):
        BAD_CALLS[cause]()


def test_arguments_that_disagree_on_m_are_refused_after_a_good_call_too(data):
    fused = gw.fuse(lambda x, w, c: x @ w.T + c)
    fused(X, W, data.normal(5, 3))
    with pytest.raises(gw.ArgumentError, match="disagree on M.*x is \\(5, 8\\).*c is \\(6, 3\\)"):
        fused(X, W, data.normal(6, 3))


def test_a_value_from_another_trace_is_refused():
    kept = []
    gw.fuse(lambda x, w: kept.append(x) or x @ w.T)(X, W)
    with pytest.raises(gw.ProgramError, match="kept from another trace"):
        gw.fuse(lambda x, w: (x + kept[0]) @ w.T)(X, W)


def test_what_no_kernel_covers_is_refused_and_never_computed_another_way():
    with pytest.raises(gw.UnsupportedError, match="e4m3, which needs sm_89"):
        gw.fuse(relu_chain, device="emulator", arch="sm_80")(*chain_arrays(Data(dtype="e4m3"), 8, (16, 16, 16)))


def test_a_block_names_its_own_arguments_in_explain():
    shapes = [(64, 16), (32, 16), (32,), (16, 32), (16,)]
    text = gw.fuse(block).compile(*(gw.Spec(shape, "fp16") for shape in shapes)).explain()
    assert "fused into 1 kernel" in text
    assert "gelu(x @ w1.T + b1)" in text
